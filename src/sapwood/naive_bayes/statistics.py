"""The sufficient statistics of Naive Bayes. They add and subtract, so rows may come in any order or partition."""

from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from sapwood.data.category_pruning import drop_categories
from sapwood.data.column_store import ColumnStore
from sapwood.data.group_stats import M2, GroupStats, N, subtract_weights
from sapwood.data.outliers import extend_inlier_range, get_extremes
from sapwood.data.schema import Column, Kind, Schema
from sapwood.data.summaries import ROUNDING_TOLERANCE
from sapwood.naive_bayes.initial_rows import MAX_INITIAL_ROWS, InitialRows
from sapwood.naive_bayes.outliers import GAUSSIAN_RULE, release_outliers, split_outlier_stats
from sapwood.naive_bayes.sketch import Sketch, add_to_sketches, count_in_bins
from sapwood.naive_bayes.words import WordCounts
from sapwood.runtime.errors import SapwoodError

MIN_RELEVANT_VARIANCE = 1e-6  # As a fraction of the column's variance.
N_PANES = 10


@dataclass(eq=False)
class ClassStatistics:
    stats: GroupStats
    sketches: list[Sketch]  # One for each column if numeric="bins", and otherwise none.
    outliers: GroupStats | None = None  # The moments of the extreme values that `stats` excludes.
    words: dict[int, WordCounts] = field(default_factory=dict)  # By the index of a column of free text.
    initial_rows: InitialRows | None = None  # Every row so far, if this is the start of a stream.

    @classmethod
    def create_empty(cls, schema: Schema, n_classes: int, is_binned: bool) -> ClassStatistics:
        sketches = [Sketch.create_empty(n_classes)] * len(schema) if is_binned else []
        return cls(GroupStats.create_empty(schema, n_classes), sketches)

    def add_rows(
        self,
        schema: Schema,
        data: ColumnStore,
        classes: np.ndarray,
        weights: np.ndarray | None,
        n_threads: int,
        reference: GroupStats | None = None,
    ) -> ClassStatistics:
        """If these statistics are one term of a sum, `reference` is that sum, and defines the outliers."""
        initial_rows = None
        if self.initial_rows is None or reference is not None:
            stats, outliers = self._add_to_stats(schema, data, classes, weights, n_threads, reference)
        else:
            stats, outliers, initial_rows = self._recompute_stats(
                self.initial_rows, schema, data, classes, weights, n_threads
            )
        if not self.sketches and not (is_finite := np.isfinite(stats.moments[M2]).all(axis=1)).all():
            name = schema.names[is_finite.argmin()]
            raise SapwoodError(f"The variance of column {name!r} overflows. Rescale it, or pass `numeric='bins'`.")
        columns = (index for index, column in enumerate(schema.columns) if column.kind in (Kind.NUMBER, Kind.DATE))
        numeric = {column: self.sketches[column] for column in columns} if self.sketches else {}
        updated = add_to_sketches(numeric, data, classes, weights, n_threads)
        sketches = [updated.get(column, sketch) for column, sketch in enumerate(self.sketches)]
        words = _add_words(self.words, _count_words(schema, data, classes, weights))
        return ClassStatistics(stats, sketches, outliers, words, initial_rows)

    def _add_to_stats(
        self,
        schema: Schema,
        data: ColumnStore,
        classes: np.ndarray,
        weights: np.ndarray | None,
        n_threads: int,
        reference: GroupStats | None = None,
    ) -> tuple[GroupStats, GroupStats | None]:
        outliers = None
        with np.errstate(over="ignore", invalid="ignore"):
            batch = GroupStats.from_rows(schema, data, classes, len(self.stats.sizes), weights, n_threads)
            if not self.sketches:
                extremes = get_extremes(batch)
                bounds = extend_inlier_range(reference or self.stats, data, extremes, GAUSSIAN_RULE, n_threads)
                batch, outliers = split_outlier_stats(schema, data, classes, weights, batch, bounds, n_threads)
        return _add_stats(self, ClassStatistics(batch, [], outliers), may_release=reference is None)

    def _recompute_stats(
        self,
        earlier: InitialRows,
        schema: Schema,
        data: ColumnStore,
        classes: np.ndarray,
        weights: np.ndarray | None,
        n_threads: int,
    ) -> tuple[GroupStats, GroupStats | None, InitialRows | None]:
        """Like `_add_to_stats`, with new moments of the earlier rows too. Also return the rows to keep."""
        base = ClassStatistics.create_empty(schema, len(self.stats.sizes), False)
        if data.n_rows < MAX_INITIAL_ROWS:
            rows = earlier.extend(InitialRows.from_rows(schema, data, classes, weights))
        else:  # The batch defines the outliers.
            rows, (base.stats, base.outliers) = earlier, base._add_to_stats(schema, data, classes, weights, n_threads)
        store = ColumnStore(rows.values, len(rows.classes))
        recomputed, outliers = base._add_to_stats(schema, store, rows.classes, rows.weights, n_threads)
        counted = self._add_to_stats(schema, data, classes, weights, n_threads)[0]
        is_kept = len(earlier.classes) + data.n_rows < MAX_INITIAL_ROWS
        return replace(counted, moments=recomputed.moments), outliers, rows if is_kept else None

    def remove_rows(
        self, schema: Schema, data: ColumnStore, classes: np.ndarray, weights: np.ndarray | None, n_threads: int
    ) -> ClassStatistics | None:
        """Return None if these rows cannot have been added."""
        removed = GroupStats.from_rows(schema, data, classes, len(self.stats.sizes), weights, n_threads)
        sketches, outliers = [], self.outliers
        if outliers is not None:
            bounds = get_extremes(self.stats)
            removed, removed_outliers = split_outlier_stats(schema, data, classes, weights, removed, bounds, n_threads)
            if removed_outliers is not None:
                if not replace(outliers, sizes=self.stats.sizes).contains(removed_outliers):
                    return None
                outliers -= removed_outliers
        all_counts = count_in_bins(dict(enumerate(self.sketches)), data, classes, weights, n_threads)[0]
        for sketch, counts in zip(self.sketches, all_counts, strict=True):
            if (counts > sketch.counts + ROUNDING_TOLERANCE * self.stats.sizes).any():
                return None
            sketches.append(replace(sketch, counts=subtract_weights(sketch.counts, counts)))
        words = {}
        for column, removed_words in _count_words(schema, data, classes, weights).items():
            if (remainder := self.words[column].subtract(removed_words, ROUNDING_TOLERANCE)) is None:
                return None
            words[column] = remainder
        if not self.stats.contains(removed):
            return None
        remaining = self.stats - removed
        if not sketches and (is_lost := _has_lost_variance(self.stats, remaining)).any():
            raise SapwoodError(
                f"In column {schema.names[is_lost.argmax()]!r}, these rows are so extreme that the variance of the "
                "other rows was lost to rounding. The model is unchanged. Fit it again without them."
            )
        if outliers is not None:
            remaining, outliers = release_outliers(remaining, outliers)
        return ClassStatistics(remaining, sketches, outliers, words)

    def __add__(self, other: ClassStatistics) -> ClassStatistics:
        sketches = list(map(Sketch.__add__, self.sketches, other.sketches, strict=True))
        stats, outliers = _add_stats(self, other, may_release=True)
        return ClassStatistics(stats, sketches, outliers, _add_words(self.words, other.words))

    def apply_decay(self, factor: float) -> ClassStatistics:
        sketches = [replace(sketch, counts=sketch.counts * factor) for sketch in self.sketches]
        outliers = self.outliers and self.outliers.apply_decay(factor)
        words = {column: counts.scale(factor) for column, counts in self.words.items()}
        rows = self.initial_rows and self.initial_rows._replace(weights=self.initial_rows.weights * factor)
        return ClassStatistics(self.stats.apply_decay(factor), sketches, outliers, words, rows)

    def reindex(self, schema: Schema, new_schema: Schema, classes: np.ndarray, n_classes: int) -> ClassStatistics:
        """Convert the statistics to `new_schema`, a superset of `schema`, and move class c to `classes[c]`."""
        stats = self.stats.reindex(schema, new_schema, classes, n_classes)
        text_indices = {new_schema.names[index]: index for index in new_schema.free_text_columns}
        named_words = ((schema.names[index], counts) for index, counts in self.words.items())
        words = {text_indices[name]: counts.reindex(classes) for name, counts in named_words if name in text_indices}
        if stats is self.stats or not self.sketches:
            outliers = self.outliers and self.outliers.reindex(schema, new_schema, classes, n_classes)
            rows = self.initial_rows and self.initial_rows.reindex(schema, new_schema, classes)
            return ClassStatistics(stats, self.sketches, outliers, words, rows)
        by_name = {name: self.sketches[index].reindex(classes, n_classes) for index, name in enumerate(schema.names)}
        return ClassStatistics(
            stats, [by_name.get(name, Sketch.create_empty(n_classes)) for name in new_schema.names], words=words
        )

    def validate(self, schema: Schema, n_classes: int) -> None:
        self.stats.validate(schema, n_classes)
        if self.outliers is not None:
            self.outliers.validate(schema, n_classes)
        if self.initial_rows is not None:
            self.initial_rows.validate(schema, n_classes)
        if len(self.sketches) not in (0, len(schema)):
            raise ValueError(f"expected {len(schema)} sketches, found {len(self.sketches)}")
        for sketch in self.sketches:
            sketch.validate(n_classes)
        if sorted(self.words) != schema.free_text_columns:
            raise ValueError("the word counts are not those of the columns of free text")
        for counts in self.words.values():
            counts.validate(n_classes)


def _count_words(
    schema: Schema, data: ColumnStore, classes: np.ndarray, weights: np.ndarray | None
) -> dict[int, WordCounts]:
    return {column: WordCounts.from_rows(data.texts[column], classes, weights) for column in schema.free_text_columns}


def _add_words(first: dict[int, WordCounts], second: dict[int, WordCounts]) -> dict[int, WordCounts]:
    return first | second | {column: first[column] + second[column] for column in first.keys() & second.keys()}


def _add_stats(
    first: ClassStatistics, second: ClassStatistics, may_release: bool
) -> tuple[GroupStats, GroupStats | None]:
    """Return the sum of the inlier statistics, and that of the outlier statistics."""
    parts = [term.outliers for term in (first, second) if term.outliers is not None]
    with np.errstate(over="ignore", invalid="ignore"):
        stats, outliers = first.stats + second.stats, reduce(GroupStats.__add__, parts) if parts else None
        return release_outliers(stats, outliers) if outliers and may_release else (stats, outliers)


def _has_lost_variance(before: GroupStats, after: GroupStats) -> np.ndarray:
    """Mark the columns in which a class appears constant, although rounding could hide a relevant variance."""
    column_m2 = after.compute_overall_moments()[M2][:, None]
    appears_constant = (after.moments[M2] == 0) & (after.moments[N] > 1)
    is_within_rounding = ROUNDING_TOLERANCE * before.moments[M2] > MIN_RELEVANT_VARIANCE * column_m2
    return (appears_constant & (column_m2 > 0) & is_within_rounding).any(axis=1)


@dataclass(eq=False)
class Window:
    """A sliding window that stores no rows. Its panes cover from 90% to 100% of its size, and expire whole."""

    panes: list[ClassStatistics] = field(default_factory=list)  # Oldest first.

    def has_capacity(self, size: int | None) -> bool:
        """Return whether one more row would neither open a pane nor drop one."""
        sizes = [pane.stats.n_rows for pane in self.panes]
        return size is not None and bool(sizes) and sizes[-1] < _get_pane_size(size) and sum(sizes) < size

    def slide(
        self,
        total: ClassStatistics,
        size: int,
        schema: Schema,
        data: ColumnStore,
        classes: np.ndarray,
        weights: np.ndarray | None,
    ) -> ClassStatistics:
        """Add rows to the panes whose sum is `total`, and return their new sum."""
        panes = [*self.panes] or [total] * (total.stats.n_rows > 0)  # Rows fitted without a window form one pane.
        empty = ClassStatistics.create_empty(schema, len(total.stats.sizes), bool(total.sketches))
        start, pane_size = 0, _get_pane_size(size)
        while start < data.n_rows:
            pane = panes.pop() if panes and panes[-1].stats.n_rows <= pane_size - 1 else empty
            rows = np.arange(start, min(start + int(pane_size - pane.stats.n_rows), data.n_rows))
            row_weights = None if weights is None else weights[rows]
            panes.append(pane.add_rows(schema, data.take(rows), classes[rows], row_weights, 1, total.stats))
            while sum(pane.stats.n_rows for pane in panes) > size:
                del panes[0]
            start += len(rows)
        self.panes = panes
        return reduce(ClassStatistics.__add__, panes, empty)


def _get_pane_size(window_size: int) -> int:
    return max(1, window_size // N_PANES)


def drop_empty_categories(counts: ClassStatistics, schema: Schema) -> tuple[ClassStatistics, Schema, bool]:
    """Return `counts` and `schema` without the categories that no row has, and whether any other code changed."""
    masks = [
        counts.stats.get_category_counts(index)[: len(column.categories)].any(axis=1) | (column.kind is Kind.BOOLEAN)
        for index, column in enumerate(schema.columns)
    ]
    if (is_kept := np.concatenate(masks)).all():
        return counts, schema, False
    columns = tuple(
        Column(column.name, Kind.UNUSED, is_blank=True) if column.is_categorical and not column.categories else column
        for column in drop_categories(schema, is_kept).columns
    )
    schema = replace(schema, columns=columns)

    def select_categories(stats: GroupStats) -> GroupStats:
        tables = [stats.get_category_counts(index)[: len(mask)][mask] for index, mask in enumerate(masks)]
        return replace(stats, counts=np.concatenate(tables), starts=schema.category_offsets)

    outliers = counts.outliers and select_categories(counts.outliers)
    is_renumbered = any(not mask[: mask.sum()].all() for mask in masks)
    return replace(counts, stats=select_categories(counts.stats), outliers=outliers), schema, is_renumbered
