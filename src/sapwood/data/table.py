"""The Table: the user's columns, their roles, and the inputs encoded for kernels."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike

from sapwood.data.adapters import (
    ColumnKey,
    RawColumn,
    Source,
    convert_row,
    convert_to_source,
    is_dictionary,
    normalize_keys,
)
from sapwood.data.column_store import ColumnStore, EncodedColumn, Matrix, slice_columns
from sapwood.data.describe import Description, Summaries, describe_column, render_table_html, summarize_column
from sapwood.data.encoding import create_missing_column, encode_column, infer_kind, require_same_type
from sapwood.data.inference import InferredColumn, find_schema_changes, infer_column, may_repeat_later
from sapwood.data.schema import Column, Goal, Kind, Schema, make_matrix_schema
from sapwood.data.summaries import Num, Sym
from sapwood.data.targets import IDEAL_TARGET, compute_goals, compute_ideal_distances, holds_classes
from sapwood.data.text import TextColumn
from sapwood.data.text_detection import create_text_column, detect_words, encode_texts
from sapwood.parsing.frames import is_plain_text
from sapwood.runtime.errors import SapwoodError, format_values, suggest_name
from sapwood.runtime.threads import parallel_map, resolve_thread_count

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

MIN_ROWS_FOR_THREADS = 20_000
ColumnKeys = ColumnKey | Iterable[ColumnKey] | None
TextKeys = Literal[False] | ColumnKeys


class ArrowStream(Protocol):
    """A pandas, Polars, Arrow or DuckDB frame."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


type Row = int | Mapping[str, object] | Sequence[object]
type TableLike = (
    Table | Source | ArrowStream | np.ndarray | sparray | spmatrix | Mapping[str, object] | Sequence[object]
)


class Table:
    """Rows of numbers, text, booleans, dates and missing values, ready for any estimator.

    Parameters
    ----------
    data : table-like
        A pandas, Polars or Arrow frame, a NumPy array, a SciPy sparse matrix, a list of dicts, a dict of columns
        or one dict. The other parameters select its columns by name or index.
    target : str, int or list, optional
        The column to predict, or several for regression.
    ignore : str, int or list, optional
        Columns to exclude.
    categorical : str, int or list, optional
        Columns to treat as categories, whatever their type.
    text : str, int, list or False, optional
        Columns to treat as free text, besides those that are detected. False turns the detection off.
    time : str or int, optional
        Rows are held out by this column, latest first. It remains an input.
    groups : str or int, optional
        Rows with the same value in this column are held out together. It is not an input.
    maximize, minimize : str, int or list, optional
        Numeric objectives, which are not inputs. Without `target`, estimators predict `distance_to_ideal`.
    n_jobs : int, optional
        The maximum number of threads that encode text.

    Attributes
    ----------
    schema : Schema
        The input columns.
    notes : list of str
        The decisions that were made while reading the data.
    unseen : dict of str to int
        For each column, the number of values whose category is not in `schema`.

    Examples
    --------
    >>> Table([{"tree": "oak", "age": 80, "tall": True}, {"tree": "elm", "tall": False}], target="tall")
    Table(2 rows: tree (text), age (number); target tall)
    """

    schema: Schema

    def __init__(
        self,
        data: TableLike,
        *,
        target: ColumnKeys = None,
        ignore: ColumnKeys = None,
        categorical: ColumnKeys = None,
        text: TextKeys = None,
        time: ColumnKey | None = None,
        groups: ColumnKey | None = None,
        maximize: ColumnKeys = None,
        minimize: ColumnKeys = None,
        n_jobs: int | None = None,
    ) -> None:
        self.source: Source = data.source if isinstance(data, Table) else convert_to_source(data)
        self.n_jobs = n_jobs
        self.targets = self._resolve_names(target, "target")
        self.ignored = self._resolve_names(ignore, "ignore")
        self.categorical = self._resolve_names(categorical, "categorical")
        self.text: list[str] | Literal[False] = False if text is False else self._resolve_names(text, "text")
        self.time = next(iter(self._resolve_names(time, "time")), None)
        self.groups = next(iter(self._resolve_names(groups, "groups")), None)
        self.maximized = self._resolve_names(maximize, "maximize")
        self.minimized = self._resolve_names(minimize, "minimize")
        if conflicts := set(self.maximized) & set(self.minimized):
            raise SapwoodError(f"Column {min(conflicts)!r} is in both `maximize` and `minimize`. Choose one.")
        self.notes: list[str] = []
        assigned = {*self.ignored, *self.categorical, *(self.text or ()), *self._get_roles()}
        if index_names := [name for name in self.source.index_names if name not in assigned]:
            self.ignored += index_names
            self.notes.append(f"Ignored the stored pandas index {format_values(index_names)}.")
        self._derived: dict[str, np.ndarray] = {}  # Not in `source`: the distance to the ideal, and `qid`.
        self._goals: tuple[Goal, ...] = ()  # Fixed here, so that every subset of the table has the same scale.
        self._infer_schema()
        if (
            (self.maximized or self.minimized)
            and (goals := compute_goals(self.objs, self.maximized))
            and not self.targets
        ):
            self.schema = replace(self.schema, goals=goals)
            self._set_ideal_target(goals)

    @classmethod
    def from_schema(
        cls, schema: Schema, data: TableLike, model_name: str = "the model", n_jobs: int | None = None
    ) -> Table:
        """Return `data` encoded with `schema`. Errors refer to the schema's owner as `model_name`."""
        if isinstance(data, Table):
            if data.schema is schema:
                return data
            table = copy(data)
        else:
            table = cls(Source([], [], 0), n_jobs=n_jobs)
            table.source = convert_to_source(data)
        table.source = schema.resolve_keys(table.source)
        table._apply_schema(schema, model_name)
        return table

    @classmethod
    def from_growing_schema(
        cls,
        schema: Schema,
        data: TableLike,
        categorical: ColumnKeys = None,
        model_name: str = "the model",
        targets: Iterable[str] = (),
    ) -> Table:
        """Like `from_schema`, for a stream's next batch: the result's schema is `schema` extended to cover `data`.

        Unseen categories are appended, and a blank column takes the kind of its first values. New keys in dict rows
        become columns, unless they are `targets` or were excluded at fit.
        """
        is_one_row = isinstance(data, Mapping) and not any(map(np.ndim, data.values()))  # type: ignore[arg-type]
        rows = [data] if is_one_row else data
        if isinstance(rows, list | tuple) and rows and isinstance(rows[0], Mapping) and schema.array_width is None:
            keys = convert_to_source([{key: None for row in rows for key in row}])
            absent = dict.fromkeys(name for name in schema.names if keys.find_column(name) is None)
            data = convert_to_source([{**rows[0], **absent}, *rows[1:]])
            known = {*schema.locate_columns(data), *map(data.find_column, (*schema.excluded_names, *targets))}
            new = (Column(name, Kind.UNUSED, is_blank=True) for i, name in enumerate(data.names) if i not in known)
            schema = schema.merge(Schema(tuple(new)))
        table = cls.from_schema(schema, data, model_name)
        if table.n_unseen or schema.blank_names:
            marked = {*table.categorical, *table._resolve_names(categorical, "categorical")}
            return cls.from_schema(schema.merge(find_schema_changes(table.source, schema, marked)), table, model_name)
        return table

    def __len__(self) -> int:
        return self.source.n_rows

    def __repr__(self) -> str:
        shown = [f"{column.name} ({column.kind})" for column in self.schema.columns[:8]]
        rest = f" and {len(self.schema) - len(shown):,} more" if len(self.schema) > len(shown) else ""
        target = f"; target {', '.join(self.targets)}" if self.targets else ""
        return f"Table({len(self):,} rows: {', '.join(shown)}{rest}{target})"

    def _repr_html_(self) -> str:
        captions = {column.name: str(column.kind) for column in self.schema.columns}
        captions |= dict.fromkeys(self.ignored, "ignored") | self._get_roles()
        return render_table_html(self.source, captions, self.notes)

    @property
    def n_unseen(self) -> int:
        """The number of values whose category is not in `schema`."""
        return sum(self.unseen.values())

    def raw(self, name: str) -> RawColumn:
        """Return the column `name`, input or not, as a NumPy or Arrow array of unencoded values."""
        if name in self._derived:
            return self._derived[name]
        return self.source.columns[self.source.get_column_index(name, "a name")]

    def holds_numbers(self, name: str) -> bool:
        """Return whether the column `name` has a numeric data type."""
        return infer_kind(name, self.raw(name)) is Kind.NUMBER

    def take(self, rows: ArrayLike | slice, keep_schema: bool = False) -> Table:
        """Return a table with a copy of some rows.

        Parameters
        ----------
        rows : array-like or slice
            Row indices, a boolean mask or a slice.
        keep_schema : bool, default=False
            Whether to keep this table's schema. By default it is inferred from the selected rows.
        """
        subset, indices = copy(self), np.arange(len(self))[rows]  # type: ignore[index]
        subset.source = self.source.take(indices)
        subset._derived = {name: values[indices] for name, values in self._derived.items()}
        if keep_schema:
            subset._apply_schema(self.schema)
        else:
            subset._infer_schema()
        return subset

    def slice_rows(self, start: int, stop: int) -> Table:
        """Return a view of the rows from `start` up to `stop`, with the same schema."""
        view, stop = copy(self), min(stop, len(self))
        view.source, view.notes, view._summary_cache = self.source.slice_rows(start, stop), [], {}
        view._derived = {name: values[start:stop] for name, values in self._derived.items()}
        view.store = ColumnStore(
            slice_columns(self.store.columns, start, stop), stop - start, self.store.take_texts(slice(start, stop))
        )
        if self.unseen:
            view._apply_schema(self.schema)
        return view

    def with_categorical(self, columns: ColumnKeys) -> Table:
        """Return a copy in which `columns` are categorical too."""
        table = copy(self)
        table.categorical = self.categorical + self._resolve_names(columns, "categorical")
        table._infer_schema()
        return table

    def with_text(self, columns: TextKeys) -> Table:
        """Return a table in which `columns` are free text too or, if `columns` is False, no column is."""
        table = copy(self)
        table.text = False if columns is False else [*(self.text or ()), *self._resolve_names(columns, "text")]
        if columns is False and not self.schema.word_columns:
            return table
        table._infer_schema()
        return table

    def _with_groups(self, name: str, values: np.ndarray | None = None) -> Table:
        """Return a copy, with the same inputs, whose groups are `values` or else the column `name`."""
        table = copy(self)
        table.groups, table._derived = name, self._derived | ({} if values is None else {name: values})
        return table

    def with_model_targets(self, schema: Schema, names: list[str]) -> Table:
        """Return a copy with the targets `names` of a model with `schema`, if the table has their columns."""
        table, is_ideal = copy(self), bool(schema.goals) and names == [IDEAL_TARGET]
        if is_ideal and self.targets in ([], names) and self.source.find_column(IDEAL_TARGET) is None:
            table._set_ideal_target(schema.goals)
        elif not self.targets and None not in map(self.source.find_column, names):
            table.targets = names
        return table

    @property
    def cols(self) -> Summaries:
        """A `Num` or `Sym` for every column that is not ignored. Each is computed on first use."""
        return self._get_summaries(name for name in self.source.names if name not in self.ignored)

    @property
    def decs(self) -> Summaries:
        """The summaries of the inputs (decisions), which estimators and distances use."""
        return self._get_summaries(column.name for column in self.schema.columns if column.has_values)

    @property
    def klass(self) -> Num | Sym | None:
        """The summary of the first target, or None."""
        return self._get_summary(self.targets[0]) if self.targets and not self._derived else None

    @property
    def objs(self) -> Summaries:
        """The summaries of the objectives: those to maximize, then those to minimize."""
        return self._get_summaries([*self.maximized, *self.minimized])

    @property
    def deps(self) -> Summaries:
        """The summaries of the dependent columns: targets and objectives."""
        return self._get_summaries([*(() if self._derived else self.targets), *self.maximized, *self.minimized])

    def distance(self, first: Row, second: Row, columns: ColumnKeys = None, p: float = 2) -> float:
        """Return the distance (Aha 1991) between two rows, from 0 to 1.

        Parameters
        ----------
        first, second : int or dict
            A row index, or a row.
        columns : str, int or list, optional
            The inputs to compare. By default, all.
        p : float, default=2
            The Minkowski exponent.
        """
        if not 0 < p < np.inf:
            raise SapwoodError(f"p must be a number above 0, not {p!r}.")
        inputs = self.decs.names
        names = inputs if columns is None else self._resolve_names(columns, "columns")
        for name in names:
            if name not in inputs:
                raise SapwoodError(f"Distances use only inputs, and {name!r} is not one. {suggest_name(name, inputs)}")
        schema = replace(self.schema, columns=tuple(column for column in self.schema.columns if column.name in names))
        pairs = zip(schema.names, self._encode_row(first, schema), self._encode_row(second, schema), strict=True)
        distances = [self._get_summary(name).dist(*pair) for name, *pair in pairs if not np.isnan(pair).all()]
        return float(np.mean(np.power(np.array(distances), p)) ** (1 / p)) if distances else 1.0

    def distance_to_ideal(self) -> np.ndarray:
        """Return each row's RMS distance from the best of every objective: 0 to 1, or NaN if one is missing."""
        if not self.objs:
            raise SapwoodError("The table has no objectives. Pass `maximize` or `minimize`.")
        return compute_ideal_distances(compute_goals(self.objs, self.maximized), self.raw)

    def describe(self) -> Description:
        """Return each column's kind, missing-value count, center, dispersion and histogram, as a printable object."""
        roles = self._get_roles()
        columns = [
            describe_column(*self._read_column(summary.name), summary, roles.get(summary.name, ""))
            for summary in self.cols
        ]
        return Description(len(self), columns)

    def _get_roles(self) -> dict[str, str]:
        roles = {name: role for name, role in ((self.groups, "groups"), (self.time, "time")) if name is not None}
        roles |= dict.fromkeys(self.targets, "target")
        return roles | dict.fromkeys(self.maximized, "maximize") | dict.fromkeys(self.minimized, "minimize")

    def _set_ideal_target(self, goals: tuple[Goal, ...]) -> None:
        self.targets, self._goals = [IDEAL_TARGET], goals
        self._derived = {IDEAL_TARGET: compute_ideal_distances(goals, self.raw)}

    def _encode_row(self, row: Row, schema: Schema) -> np.ndarray:
        if not isinstance(row, int | np.integer):
            return Table.from_schema(schema, [convert_row(row)], "the table").store.to_matrix()[:, 0]
        if not -len(self) <= row < len(self):
            raise SapwoodError(f"There is no row {row}: the table has {len(self):,}, numbered from 0.")
        values = self.store.take(np.array([row % len(self)])).to_matrix()[:, 0]
        return values[[self.schema.names.index(name) for name in schema.names]]

    def _read_column(self, name: str) -> tuple[Column, np.ndarray]:
        """Return any column with its encoded values. Unused text is encoded too, so that it can be described."""
        if name in self.schema.names:
            index = self.schema.names.index(name)
            if (column := self.schema.columns[index]).has_values:
                return column, self.store.read_column(index)
            categories, encoded, _ = infer_column(name, self.raw(name), is_categorical=True)
            column = replace(categories, kind=column.kind)
        else:
            is_target = self.targets == [name] and name not in self.maximized + self.minimized
            has_classes = is_target and holds_classes(Source([name], [self.raw(name)], len(self)))
            column, encoded, _ = infer_column(name, self.raw(name), has_classes or name in self.categorical)
        return column, ColumnStore([encoded], len(self)).read_column(0)

    def _get_summary(self, name: str) -> Num | Sym:
        if name not in self._summary_cache:
            self._summary_cache[name] = summarize_column(*self._read_column(name))
        return self._summary_cache[name]

    def _get_summaries(self, names: Iterable[str]) -> Summaries:
        return Summaries(map(self._get_summary, dict.fromkeys(names)))

    def _resolve_names(self, keys: ColumnKeys, parameter: str) -> list[str]:
        return [self.source.names[self.source.get_column_index(key, parameter)] for key in normalize_keys(keys)]

    def _infer_schema(self) -> None:
        source, categorical = self.source, set(self.categorical)
        self._summary_cache: dict[str, Num | Sym] = {}
        self.unseen: dict[str, int] = {}
        excluded = {*self.targets, *self.ignored, *self.maximized, *self.minimized, self.groups} - {None}
        if conflicts := categorical.intersection(text := self.text or ()):
            raise SapwoodError(f"Column {min(conflicts)!r} is in both `categorical` and `text`. Choose one.")
        has_metadata = source.has_names or excluded or categorical or text
        if isinstance(source.columns, Matrix) and source.names and not has_metadata:
            self.schema, self.store = make_matrix_schema(len(source.names)), ColumnStore(source.columns, source.n_rows)
            return

        def infer_input(index: int) -> InferredColumn:
            name, raw = source.names[index], source.columns[index]
            if name in text:
                return InferredColumn(create_text_column(name), missing, encode_texts(raw, source.n_rows))
            inferred = infer_column(name, raw, name in categorical, source.get_text_format(index))
            if inferred.texts is None or self.text is False or name in categorical:
                return inferred
            column = detect_words(inferred.column, inferred.texts.values)
            return InferredColumn(
                column, missing if column.kind is Kind.FREE_TEXT else inferred.encoded, inferred.texts
            )

        missing = create_missing_column(source.n_rows)
        inputs = [index for index, name in enumerate(source.names) if name not in excluded]
        results = parallel_map(infer_input, inputs, self._count_threads())
        excluded_names = tuple(name for name in source.names if name in excluded)
        array_width = None if source.has_names else len(source.names)
        self.schema = Schema(tuple(result.column for result in results), array_width, self._goals, excluded_names)
        texts = {
            index: result.texts
            for index, result in enumerate(results)
            if result.column.has_words and result.texts is not None
        }
        self.store = ColumnStore([result.encoded for result in results], source.n_rows, texts)

    def _apply_schema(self, schema: Schema, model_name: str = "the model") -> None:
        source = self.source
        indices = schema.locate_columns(source, model_name)
        self.schema, self.unseen, self._summary_cache = schema, {}, {}
        if isinstance(source.columns, Matrix) and schema.accepts_any_matrix and indices == [*range(len(source.names))]:
            self.store = ColumnStore(source.columns, source.n_rows)
            return

        def encode_input(pair: tuple[Column, int | None]) -> tuple[EncodedColumn, int]:
            column, index = pair
            if index is None or not column.has_values:
                return create_missing_column(source.n_rows), 0
            encoded, n_unseen = encode_column(column, source.columns[index], source.get_text_format(index))
            if n_unseen:
                require_same_type(column, source.columns[index])
            return encoded, n_unseen

        results = parallel_map(encode_input, list(zip(schema.columns, indices, strict=True)), self._count_threads())
        self.store = ColumnStore([encoded for encoded, _ in results], source.n_rows, self._encode_texts(indices))
        self.unseen = {name: count for name, (_, count) in zip(schema.names, results, strict=True) if count}

    def _encode_texts(self, source_indices: Sequence[int | None]) -> dict[int, TextColumn]:
        indices = {column: source_indices[column] for column in self.schema.word_columns}
        return {
            column: encode_texts(None if index is None else self.source.columns[index], len(self))
            for column, index in indices.items()
        }

    def _count_threads(self) -> int:
        """Only long categorical columns spend their time outside the GIL."""
        if len(self) < MIN_ROWS_FOR_THREADS:
            return 1
        text_count = sum(is_plain_text(raw) or is_dictionary(raw) for raw in self.source.columns)
        return resolve_thread_count(self.n_jobs) if text_count > 1 else 1


def mark_unrepeated_categories(table: Table) -> Table:
    """Return a stream's first batch with the unused text columns whose values may recur marked as categorical.

    A stream reads free text only on request, since an update then takes time in proportion to the vocabulary.
    """
    table = table if table.text else table.with_text(False)
    unused_names = [column.name for column in table.schema.columns if not column.has_values]
    unused_names = [name for name in unused_names if name not in (table.text or ())]
    names = [name for name in unused_names if name in table.source.names and may_repeat_later(name, table.raw(name))]
    return table.with_categorical(names) if names else table
