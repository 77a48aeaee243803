"""Moments and category counts for every column in every group of rows. A group is a class or a cluster.

Rows are summed in chunks of a fixed size, which are merged in order, so the thread count does not affect the result.
"""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import count, product
from typing import NamedTuple

import numpy as np

from sapwood.data.column_store import (
    SPARSE,
    STORAGE,
    Code,
    ColumnStore,
    count_entries_before,
    get_stored_row,
    get_stored_value,
    read_values,
)
from sapwood.data.lookup import MIN_SHARED_CATEGORIES
from sapwood.data.schema import Column, Schema
from sapwood.data.summaries import ROUNDING_TOLERANCE, merge_moments, subtract_moments
from sapwood.runtime import simd
from sapwood.runtime.arrays import compute_offsets, require_array, require_offsets
from sapwood.runtime.jit import kernel, subroutine, unsigned
from sapwood.runtime.simd import LANES
from sapwood.runtime.threads import parallel_map, split_range, split_range_for_threads

N, MEAN, M2, LO, HI = range(5)
BLOCK_ROWS = 1024
ROWS_PER_CHUNK = 1 << 15
MIN_COLUMNS_FOR_THREADS = 32
MAX_ROW_MAGNITUDE = 1e140  # Beyond this a square could overflow, which only the batch path checks.
NO_WEIGHTS, ONE_GROUP = np.zeros(0), np.zeros(0, Code)
type Sums = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # `sizes`, `moments`, `counts` and `starts`.


@dataclass
class GroupStats:
    n_rows: float
    sizes: np.ndarray  # Each group's total weight.
    moments: np.ndarray  # (N, MEAN, M2, LO, HI) x columns x groups, over the finite values of numeric columns.
    counts: np.ndarray  # The categories of all columns x groups.
    starts: np.ndarray  # The offset of each column's categories in `counts`. See `reindex` for padding.

    @classmethod
    def create_empty(cls, schema: Schema, n_groups: int) -> GroupStats:
        starts = schema.category_offsets
        moments = np.zeros((5, len(schema), n_groups))
        moments[LO], moments[HI] = np.inf, -np.inf
        return cls(0.0, np.zeros(n_groups), moments, np.zeros((starts[-1], n_groups)), starts)

    @classmethod
    def from_rows(
        cls,
        schema: Schema,
        store: ColumnStore,
        groups: np.ndarray = ONE_GROUP,
        n_groups: int = 1,
        weights: np.ndarray | None = None,
        n_threads: int = 1,
    ) -> GroupStats:
        """Summarize rows. `groups` holds each row's group, an index below `n_groups`."""
        groups, weights = np.require(groups, Code, ["C", "W"]), NO_WEIGHTS if weights is None else weights
        # Each chunk has its own counts, so many categories call for few chunks.
        chunk_size = max(ROWS_PER_CHUNK, 4 * n_groups * int(schema.category_offsets[-1]))
        chunks = split_range(store.n_rows, chunk_size) or [(0, 0)]
        parts = [cls.create_empty(schema, n_groups) for _ in chunks]

        def run_task(task: tuple[int, tuple[int, int]]) -> None:
            part, rows, sizes = parts[task[0]], chunks[task[0]], np.zeros(n_groups)
            sums, scratch = (sizes, part.moments, part.counts, part.starts), Scratch.allocate(store.n_rows, n_groups)
            _accumulate_rows(store.views, rows, task[1], groups, weights, sums, scratch)
            part.n_rows, part.sizes = float(rows[1] - rows[0]), sizes

        is_wide = len(chunks) < 2 * n_threads and len(schema) > MIN_COLUMNS_FOR_THREADS
        columns = split_range_for_threads(len(schema), chunks[0][1], n_threads) if is_wide else [(0, len(schema))]
        parallel_map(run_task, list(product(range(len(chunks)), columns)), n_threads)
        return reduce(cls.__add__, parts)

    def get_category_counts(self, column: int) -> np.ndarray:
        return self.counts[self.starts[column] : self.starts[column + 1]]

    def compute_centers(self) -> np.ndarray:
        """Return groups x columns of means and modes. A group with no values gets the overall one."""
        n, means = self.moments[N], self.moments[MEAN]
        centers = (means if n.all() else np.where(n > 0, means, self.compute_overall_moments()[MEAN][:, None])).T.copy()
        if len(self.counts):
            fill_modes(self.counts, self.starts, np.empty(len(self.sizes)), centers)
        return centers

    def compute_overall_moments(self) -> np.ndarray:
        """Return the moments of each column over all groups."""
        n, mean, m2, lo, hi = self.moments
        total, minimum, maximum = n.sum(axis=1), lo.min(axis=1), hi.max(axis=1)
        overall = (n / np.where(total > 0, total, 1)[:, None] * mean).sum(axis=1)
        overall = np.where(total > 0, np.clip(overall, minimum, maximum), 0)
        return np.array([total, overall, (m2 + n * (mean - overall[:, None]) ** 2).sum(axis=1), minimum, maximum])

    def merge_groups(self) -> GroupStats:
        """Merge all groups into one."""
        sizes, counts = self.sizes.sum(keepdims=True), self.counts.sum(axis=1, keepdims=True)
        return replace(self, sizes=sizes, moments=self.compute_overall_moments()[:, :, None], counts=counts)

    def __add__(self, other: GroupStats) -> GroupStats:
        left, right = self.moments, other.moments
        extremes = np.minimum(left[LO], right[LO]), np.maximum(left[HI], right[HI])
        moments = [*merge_moments(*left[:LO], *right[:LO]), *extremes]
        starts, left_counts, right_counts = self._align_counts(other)
        sizes, counts = self.sizes + other.sizes, left_counts + right_counts
        return GroupStats(self.n_rows + other.n_rows, sizes, np.array(moments), counts, starts)

    def contains(self, other: GroupStats) -> bool:
        """Return whether the rows of `other` could be among these."""
        pairs = (self.sizes, other.sizes), self._align_counts(other)[1:], (self.moments[N], other.moments[N])
        in_range = (other.moments[LO] >= self.moments[LO]).all() and (other.moments[HI] <= self.moments[HI]).all()
        return bool(in_range) and all((right <= left + ROUNDING_TOLERANCE * self.sizes).all() for left, right in pairs)

    def __sub__(self, other: GroupStats) -> GroupStats:
        moments = np.concatenate([subtract_moments(self.moments[:LO], other.moments[:LO]), self.moments[LO:]])
        starts, left_counts, right_counts = self._align_counts(other)
        sizes, counts = subtract_weights(self.sizes, other.sizes), subtract_weights(left_counts, right_counts)
        return GroupStats(max(self.n_rows - other.n_rows, 0.0), sizes, moments, counts, starts)

    def apply_decay(self, factor: float) -> GroupStats:
        """Multiply the weight of every row so far."""
        moments = self.moments.copy()
        moments[[N, M2]] *= factor
        return GroupStats(self.n_rows * factor, self.sizes * factor, moments, self.counts * factor, self.starts)

    def select_groups(self, groups: np.ndarray) -> GroupStats:
        """Keep these groups, in this order."""
        moments, counts = self.moments.take(groups, axis=2), self.counts.take(groups, axis=1)
        return replace(self, sizes=self.sizes[groups], moments=moments, counts=counts)

    def reindex(self, schema: Schema, grown: Schema, groups: np.ndarray, n_groups: int) -> GroupStats:
        """Convert from `schema` to `grown`, which covers it, and move group g to `groups[g]`.

        A large column that has grown is padded with counts of zero, so that its next categories need no copy.
        """
        has_same_groups = n_groups == len(groups) and (groups == np.arange(n_groups)).all()
        if has_same_groups and grown is schema:
            return self
        has_same_shape = has_same_groups and len(grown) == len(schema)
        if has_same_shape and all(map(Column.starts_with, grown.columns, schema.columns, strict=True)):
            category_counts, capacities = np.diff(grown.category_offsets), np.diff(self.starts)
            if (category_counts <= capacities).all():
                return self
            padding = (category_counts >= MIN_SHARED_CATEGORIES) * (category_counts // 4)
            starts = compute_offsets(np.where(category_counts <= capacities, capacities, category_counts + padding))
            return replace(self, counts=self._pad_counts(starts), starts=starts)
        result, positions = GroupStats.create_empty(grown, n_groups), dict(zip(grown.names, count()))
        result.n_rows, result.sizes[groups] = self.n_rows, self.sizes
        for old, column in enumerate(schema.columns):
            new = positions[column.name]
            result.moments[:, new, groups] = self.moments[:, old]
            if grown.columns[new].is_categorical:
                codes = np.array([grown.columns[new].code_by_category[key] for key in column.categories], int)
                result.get_category_counts(new)[np.ix_(codes, groups)] = self.get_category_counts(old)[: len(codes)]
        return result

    def validate(self, schema: Schema, n_groups: int) -> None:
        require_array(self.sizes, np.float64, (n_groups,), (0, np.inf))
        require_array(self.moments, np.float64, (5, len(schema), n_groups))
        require_array(self.counts, np.float64, (len(self.counts), n_groups), (0, np.inf))
        require_offsets(self.starts, len(schema), len(self.counts))
        category_counts, capacities = np.diff(schema.category_offsets), np.diff(self.starts)
        is_padded = (capacities > category_counts) & (category_counts > 0)
        has_zero_padding = not any(
            self.get_category_counts(i)[category_counts[i] :].any() for i in np.flatnonzero(is_padded).tolist()
        )
        if n_groups == 0 or (capacities != category_counts)[~is_padded].any() or not has_zero_padding:
            raise ValueError("the counts do not match the columns")

    def _align_counts(self, other: GroupStats) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return common `starts`, and both `counts` under them. The two may differ only in padding."""
        if self.starts is other.starts or np.array_equal(self.starts, other.starts):
            return self.starts, self.counts, other.counts
        starts = compute_offsets(np.maximum(np.diff(self.starts), np.diff(other.starts)))
        return starts, self._pad_counts(starts), other._pad_counts(starts)

    def _pad_counts(self, starts: np.ndarray) -> np.ndarray:
        if np.array_equal(starts, self.starts):
            return self.counts
        counts = np.zeros((starts[-1], self.counts.shape[1]))
        for column in np.flatnonzero(np.diff(self.starts)).tolist():
            column_counts = self.get_category_counts(column)
            counts[starts[column] :][: len(column_counts)] = column_counts
        return counts


def subtract_weights(counts: np.ndarray, removed: np.ndarray) -> np.ndarray:
    """Subtract weights, leaving exactly 0 where only rounding error remains."""
    return np.where(counts - removed > ROUNDING_TOLERANCE * counts, counts - removed, 0.0)


def add_row(stats: GroupStats, row: np.ndarray, label: int, decay: float) -> bool:
    """Apply `decay` and add one row, in place. Return False without a change if a number is too large."""
    # Ctrl-C during the kernel is raised as it returns, so the row is counted first.
    row_count, stats.n_rows = stats.n_rows, stats.n_rows * decay + 1
    if add_to_sums(stats.sizes, stats.moments, stats.counts, stats.starts, row, label, decay):
        return True
    stats.n_rows = row_count
    return False


@kernel
def add_to_sums(
    sizes: np.ndarray,
    moments: np.ndarray,
    counts: np.ndarray,
    starts: np.ndarray,
    row: np.ndarray,
    label: int,
    decay: float,
) -> bool:
    for value in row[0]:
        if abs(value) > MAX_ROW_MAGNITUDE:
            return False
    if decay < 1:
        for other in range(len(sizes)):
            sizes[other] *= decay
            for entry in range(len(counts)):
                counts[entry, other] *= decay
            for column in range(row.shape[1]):
                moments[N, column, other] *= decay
                moments[M2, column, other] *= decay
    sizes[label] += 1
    for column in range(row.shape[1]):
        value, sums = row[0, column], moments[:, column, label]
        if value == value and starts[column] < starts[column + 1]:
            counts[starts[column] + int(value), label] += 1
        elif value == value:
            sums[N], sums[MEAN], sums[M2] = merge_moments(sums[N], sums[MEAN], sums[M2], 1.0, value, 0.0)
            sums[LO], sums[HI] = min(sums[LO], value), max(sums[HI], value)
    return True


class Scratch(NamedTuple):
    values: np.ndarray
    sorted_block: np.ndarray  # A block's weights and values by group, with each group padded to whole vectors.
    order: np.ndarray
    ends: np.ndarray
    by_group: np.ndarray  # The row count; then the count and the weight of a sparse column's implicit zeros.

    @classmethod
    def allocate(cls, n_rows: int, n_groups: int) -> Scratch:
        capacity = min(BLOCK_ROWS, n_rows) + LANES * min(BLOCK_ROWS, n_groups)
        by_group = np.empty(n_groups + 1, Code), np.zeros((3, n_groups))
        return cls(np.empty(BLOCK_ROWS + 1), np.empty((2, capacity)), np.empty(capacity, Code), *by_group)


@kernel
def _accumulate_rows(
    views: np.ndarray,
    rows: tuple[int, int],
    columns: tuple[int, int],
    groups: np.ndarray,
    weights: np.ndarray,
    sums: Sums,
    scratch: Scratch,
) -> None:
    """Sort each block of rows by group once, so that every column is then summed in whole vectors."""
    (first, stop), (sizes, moments, counts, starts), (values, _, _, ends, by_group) = rows, sums, scratch
    values[BLOCK_ROWS] = np.nan  # The padding of each group points here.
    for block in range(first, stop, BLOCK_ROWS):
        n_rows = min(BLOCK_ROWS, stop - block)
        _sort_by_group(block, n_rows, groups, weights, sizes, scratch)
        for column in range(columns[0], columns[1]):
            if views[column, STORAGE] == SPARSE:
                continue
            read_values(views, column, block, n_rows, values)
            if starts[column] < starts[column + 1]:
                _add_categories(values[:n_rows], groups[block:], weights[block:], counts[starts[column] :])
                continue
            start = 0
            for group in range(len(sizes)):
                if start < ends[group]:
                    _add_numbers(scratch, start, ends[group], moments, column, group)
                start = ends[group]
    for column in range(columns[0], columns[1]):
        if views[column, STORAGE] == SPARSE:
            _add_sparse(views, column, first, stop, groups, weights, sizes, by_group, moments)


@subroutine
def _sort_by_group(
    block: int, n_rows: int, groups: np.ndarray, weights: np.ndarray, sizes: np.ndarray, scratch: Scratch
) -> None:
    order, ends, counts, sorted_weights = scratch.order, scratch.ends, scratch.by_group[0], scratch.sorted_block[0]
    for group in range(len(sizes)):
        ends[group] = 0
    for row in range(block, block + n_rows):
        ends[groups[row] if len(groups) else 0] += 1
    start = 0
    for group in range(len(sizes)):
        counts[group] += ends[group]
        ends[group], start = start, start + (ends[group] + LANES - 1) // LANES * LANES
    for row in range(block, block + n_rows):
        group, weight = groups[row] if len(groups) else 0, weights[row] if len(weights) else 1.0
        order[ends[group]], sorted_weights[ends[group]] = row - block, weight
        ends[group] += 1
        sizes[group] += weight
    for group in range(len(sizes)):
        while ends[group] % LANES:
            order[ends[group]], sorted_weights[ends[group]] = BLOCK_ROWS, 0.0
            ends[group] += 1


@subroutine
def _add_categories(codes: np.ndarray, groups: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> None:
    for row in range(unsigned(len(codes))):
        if codes[row] >= 0:
            group, weight = groups[row] if len(groups) else 0, weights[row] if len(weights) else 1.0
            counts[unsigned(int(codes[row])), unsigned(group)] += weight


@subroutine
def _add_numbers(scratch: Scratch, start: int, stop: int, moments: np.ndarray, column: int, group: int) -> None:
    values, order = scratch.values, scratch.order
    weights, finite_values = scratch.sorted_block[0], scratch.sorted_block[1]
    totals = sums = squares = simd.splat(0.0, LANES)
    minima, maxima = simd.splat(np.inf, LANES), simd.splat(-np.inf, LANES)
    for index in range(start, stop, LANES):
        vector = simd.gather(values, order, index, LANES)
        is_finite = simd.absolute(vector) < np.inf
        finite_weights = simd.where(is_finite, simd.load(weights, index, LANES), 0.0)
        totals = totals + finite_weights
        sums = simd.multiply_add(finite_weights, simd.where(is_finite, vector, 0.0), sums)
        vector = simd.where(is_finite, vector, np.nan)
        minima, maxima = simd.minimum(vector, minima), simd.maximum(vector, maxima)
        simd.store(finite_values, index, vector)
    n, lo, hi = simd.reduce_sum(totals), simd.reduce_min(minima), simd.reduce_max(maxima)
    if n == 0:
        return
    mean = min(max(simd.reduce_sum(sums) / n, lo), hi)  # Clipping makes a constant column's variance exactly 0.
    for index in range(start, stop, LANES):
        deviations = simd.load(finite_values, index, LANES) - mean
        squared = simd.maximum(deviations * deviations, 0.0)  # This also turns NaN into 0.
        squares = simd.multiply_add(squared, simd.load(weights, index, LANES), squares)
    old_n, old_mean, old_m2 = moments[N, column, group], moments[MEAN, column, group], moments[M2, column, group]
    merged = merge_moments(old_n, old_mean, old_m2, n, mean, simd.reduce_sum(squares))
    moments[N, column, group], moments[MEAN, column, group], moments[M2, column, group] = merged
    moments[LO, column, group] = min(moments[LO, column, group], lo)
    moments[HI, column, group] = max(moments[HI, column, group], hi)


@subroutine
def _add_sparse(
    views: np.ndarray,
    column: int,
    first: int,
    stop: int,
    groups: np.ndarray,
    weights: np.ndarray,
    sizes: np.ndarray,
    by_group: np.ndarray,
    moments: np.ndarray,
) -> None:
    """Sum the stored entries in two passes, and then merge each group's zeros with them."""
    totals, means, squares = moments[N, column], moments[MEAN, column], moments[M2, column]
    minima, maxima, zeros = moments[LO, column], moments[HI, column], by_group[1:]
    for group in range(len(sizes)):
        zeros[0, group], zeros[1, group] = by_group[0, group], sizes[group]
    entries = range(count_entries_before(views, column, first), count_entries_before(views, column, stop))
    for entry in entries:
        row, value = unsigned(get_stored_row(views, column, entry)), get_stored_value(views, column, entry)
        slot, weight = unsigned(groups[row] if len(groups) else 0), weights[row] if len(weights) else 1.0
        zeros[0, slot], zeros[1, slot] = zeros[0, slot] - 1, zeros[1, slot] - weight
        if abs(value) < np.inf:
            totals[slot], means[slot] = totals[slot] + weight, means[slot] + weight * value
            minima[slot], maxima[slot] = min(minima[slot], value), max(maxima[slot], value)
    for group in range(len(sizes)):
        means[group] = min(max(means[group] / totals[group], minima[group]), maxima[group]) if totals[group] else 0.0
    for entry in entries:
        row, value = unsigned(get_stored_row(views, column, entry)), get_stored_value(views, column, entry)
        slot, weight = unsigned(groups[row] if len(groups) else 0), weights[row] if len(weights) else 1.0
        squares[slot] += weight * (value - means[slot]) ** 2 if abs(value) < np.inf else 0.0
    for group in range(len(sizes)):
        if zeros[0, group] > 0 and zeros[1, group] > 0:
            totals[group], means[group], squares[group] = merge_moments(
                totals[group], means[group], squares[group], zeros[1, group], 0.0, 0.0
            )
            minima[group], maxima[group] = min(minima[group], 0.0), max(maxima[group], 0.0)


@kernel
def fill_modes(counts: np.ndarray, starts: np.ndarray, max_counts: np.ndarray, centers: np.ndarray) -> None:
    """Write each group's mode, or the overall mode if it has no values. Ties go to the lowest code."""
    for column in range(len(starts) - 1):
        first, overall, max_total = starts[column], 0, 0.0
        for group in range(len(max_counts)):
            max_counts[group] = 0.0
        for code in range(starts[column + 1] - first):
            by_group, total = counts[first + code], 0.0
            for group in range(unsigned(len(max_counts))):
                total += by_group[group]
                if by_group[group] > max_counts[group]:
                    max_counts[group], centers[group, column] = by_group[group], code
            if total > max_total:
                overall, max_total = code, total
        for group in range(len(max_counts) * (starts[column + 1] > first)):
            if max_counts[group] == 0:
                centers[group, column] = overall
