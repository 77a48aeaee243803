"""Aha's distance (1991), vectorized over columns.

Rows are packed as float64 in their original units, clipped to each column's range, with NaN for a missing value.
Values are subtracted before they are scaled, so equal differences in a column give exactly equal distances.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sapwood.data.adapters import Source
from sapwood.data.column_store import ColumnStore, SparseMatrix, read_values
from sapwood.data.group_stats import HI, LO, GroupStats, N
from sapwood.data.schema import Schema
from sapwood.data.table import Table, TableLike
from sapwood.runtime.arrays import require_array, round_up
from sapwood.runtime.errors import SapwoodError
from sapwood.runtime.jit import inlined, kernel, unsigned
from sapwood.runtime.simd import LANES, Vector, absolute, load, maximum, minimum, multiply_add, reduce_sum, splat, where
from sapwood.runtime.simd_math import vector_exp, vector_log
from sapwood.runtime.threads import parallel_map, resolve_thread_count, split_range, split_range_for_threads
from sapwood.runtime.types import FloatArray, IntArray

ColumnWeights = Mapping[str, float] | Mapping[int, float] | Iterable[float] | None
BLOCK_SIZE = 128
TILE_ROWS = 128
MAX_TASK_VALUES = 1 << 24
MAX_DENSIFIED_VALUES = 1 << 28
# Sums keep 42 bits, so that the order in which columns are added cannot break a tie.
TIE_SPLITTER = 2.0**11 + 1
# Both bounds of a categorical column. It is below every code, so a missing value is at distance 1 from any category.
CATEGORY_BOUND = -2.0


class PackedMetric(NamedTuple):
    """The columns in use, in packed order and padded to whole vectors."""

    width: int
    p: float
    lo: np.ndarray
    hi: np.ndarray
    inverse_range: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class MetricSpace:
    """Each input column's range and weight. A column that had no values has weight 0."""

    lo: np.ndarray
    hi: np.ndarray
    is_categorical: np.ndarray
    weights: np.ndarray
    p: float = 2.0

    @classmethod
    def from_stats(
        cls, schema: Schema, stats: GroupStats, weights: ColumnWeights = None, p: float = 2.0
    ) -> MetricSpace:
        overall, is_categorical = stats.compute_overall_moments(), np.diff(stats.starts) > 0
        lo, hi = np.where(overall[N] > 0, overall[[LO, HI]], 0.0)
        if not (is_finite := hi / 2 - lo / 2 < np.finfo(float).max / 2).all():
            raise SapwoodError(f"The range of column {schema.names[is_finite.argmin()]!r} overflows. Rescale it.")
        resolved = resolve_column_weights(schema, weights) * (is_categorical | (overall[N] > 0))
        return cls(lo, hi, is_categorical, resolved, float(p))

    @cached_property
    def columns(self) -> np.ndarray:
        """The columns in use, numeric ones first."""
        order = np.argsort(self.is_categorical, kind="stable")
        return order[self.weights[order] > 0]

    @cached_property
    def inverse_range(self) -> np.ndarray:
        return np.where(self.is_categorical, 1.0, 1 / np.where(self.hi > self.lo, self.hi - self.lo, np.inf))

    @cached_property
    def metric(self) -> PackedMetric:
        width = len(self.columns)
        lo, hi = np.where(self.is_categorical, CATEGORY_BOUND, [self.lo, self.hi])
        padded = np.zeros((4, round_up(width + 1, LANES)))
        weights = self.weights / (self.weights.max() or 1)
        padded[:, :width] = np.array([lo, hi, self.inverse_range, weights])[:, self.columns]
        return PackedMetric(width, self.p, *padded)

    def pack(self, data: ColumnStore, n_threads: int) -> np.ndarray:
        """Return the rows concatenated, with enough padding that a vector load may start at any value."""
        n_values = data.n_rows * len(self.columns)
        if isinstance(data.columns, SparseMatrix) and n_values > MAX_DENSIFIED_VALUES:
            raise SapwoodError(
                f"Distances need a dense copy of the sparse matrix, which would have {n_values:,} values; the limit is "
                f"{MAX_DENSIFIED_VALUES:,}. Use fewer rows or columns, or another estimator."
            )
        rows = np.empty(n_values + LANES)
        rows[-LANES:] = 0

        def pack_range(row_range: tuple[int, int]) -> None:
            _pack_rows(data.views, self.columns, self.metric, *row_range, rows, np.empty(BLOCK_SIZE))

        row_ranges = split_range_for_threads(data.n_rows, len(self.columns), n_threads, BLOCK_SIZE)
        parallel_map(pack_range, row_ranges, n_threads)
        return rows

    def validate(self, schema: Schema) -> None:
        for array in (self.lo, self.hi, self.weights):
            require_array(array, np.float64, (len(schema),), (-np.finfo(float).max, np.inf))
        require_array(self.is_categorical, np.bool_, (len(schema),))
        if not (self.p > 0 and (self.weights >= 0).all()):
            raise ValueError(f"p={self.p} is not positive, or a column weight is negative")


def resolve_column_weights(schema: Schema, column_weights: ColumnWeights) -> np.ndarray:
    """Return each column's weight, from a list or from a dict in which an absent column has weight 1."""
    weights, indices = np.ones(len(schema)), list(range(len(schema)))
    if column_weights is None:
        return weights
    if isinstance(column_weights, Mapping):
        indices = [Source(schema.names, [], 0).get_column_index(key, "column_weights") for key in column_weights]
    try:
        values = list(column_weights.values() if isinstance(column_weights, Mapping) else column_weights)
        weights[indices] = np.array(values, float).reshape(len(indices))
    except TypeError, ValueError:
        raise SapwoodError(
            f"`column_weights` must be 'auto', None, a dict by column or {len(schema)} numbers, not {column_weights!r}."
        ) from None
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise SapwoodError(f"`column_weights` must be finite, not negative and not all zero: {column_weights!r}.")
    return weights


@kernel
def _pack_rows(
    views: IntArray,
    columns: IntArray,
    metric: PackedMetric,
    start: int,
    stop: int,
    rows: FloatArray,
    values: FloatArray,
) -> None:
    for block_start in range(start, stop, BLOCK_SIZE):
        n_rows = min(BLOCK_SIZE, stop - block_start)
        for column in range(metric.width):
            read_values(views, columns[column], block_start, n_rows, values)
            lo, hi = (metric.lo[column], metric.hi[column]) if not is_categorical(metric, column) else (0.0, np.inf)
            for row in range(n_rows):
                value = values[unsigned(row)]
                value = lo if value < lo else value
                rows[unsigned((block_start + row) * metric.width + column)] = hi if value > hi else value


@inlined
def is_categorical(metric: PackedMetric, column: int) -> bool:
    return (metric.lo[column] == metric.hi[column]) & (metric.inverse_range[column] > 0)


@inlined
def compute_terms(metric: PackedMetric, column: int, x: Vector, y: Vector) -> Vector:
    """Return dist ** p for the columns from `column` onward, or NaN where both values are missing."""
    present = where(x == x, x, y)
    max_diffs = maximum(present - load(metric.lo, column, LANES), load(metric.hi, column, LANES) - present)
    diffs = minimum(absolute(x - y), max_diffs) * load(metric.inverse_range, column, LANES)
    diffs = minimum(splat(1.0, LANES), diffs)
    if metric.p == 2:
        return diffs * diffs
    if metric.p == 1:
        return diffs
    return where(diffs > 0, vector_exp(vector_log(diffs) * metric.p), diffs)


@inlined
def compute_powered_distance(metric: PackedMetric, rows: FloatArray, row: int, others: FloatArray, other: int) -> float:
    """Return the distance to the power p, which sorts as the distance does."""
    sums = present_weights = splat(0.0, LANES)
    for column in range(0, metric.width, LANES):
        x, y = load(rows, row * metric.width + column, LANES), load(others, other * metric.width + column, LANES)
        terms, weights = compute_terms(metric, column, x, y), load(metric.weights, column, LANES)
        sums = multiply_add(maximum(terms, 0.0), weights, sums)
        present_weights += where(terms == terms, weights, 0.0)
    return _compute_mean(sums, present_weights)


@inlined
def compute_squared_distance(metric: PackedMetric, rows: FloatArray, row: int, others: FloatArray, other: int) -> float:
    """`compute_powered_distance` for p = 2, in fewer steps. A missing value in or just after a row gives NaN."""
    sums = total_weights = splat(0.0, LANES)
    for column in range(0, metric.width, LANES):
        x, y = load(rows, row * metric.width + column, LANES), load(others, other * metric.width + column, LANES)
        diffs, weights = (x - y) * load(metric.inverse_range, column, LANES), load(metric.weights, column, LANES)
        sums = multiply_add(minimum(splat(1.0, LANES), diffs * diffs), weights, sums)
        total_weights += weights
    return _compute_mean(sums, total_weights)


@inlined
def _compute_mean(sums: Vector, weights: Vector) -> float:
    total = reduce_sum(weights)
    mean = reduce_sum(sums) / total if total > 0 else 1.0
    split = mean * TIE_SPLITTER
    return split - (split - mean)


@inlined
def take_root(powered: float, p: float) -> float:
    return np.sqrt(powered) if p == 2 else powered if p == 1 else powered ** (1 / p)


def distances(
    a: TableLike,
    b: TableLike | None = None,
    *,
    p: float = 2,
    column_weights: ColumnWeights = None,
    n_jobs: int | None = None,
) -> FloatArray:
    """Compute Aha's distance, from 0 to 1, between each pair of rows.

    Parameters
    ----------
    a : table-like
        The query rows.
    b : table-like, optional
        The reference rows; by default, `a`. They define the columns, categories and ranges, so
        `distances(new, known)` is on the scale of `distances(known)`.
    p : float, default=2
        The Minkowski exponent, above 0.
    column_weights : list or dict, optional
        Each column's weight. A column that is absent from a dict has weight 1.
    n_jobs : int, optional
        The number of threads; by default, one for each usable core.

    Returns
    -------
    ndarray of shape (rows of a, rows of b)

    Examples
    --------
    >>> known = [{"size": 100, "tree": "oak"}, {"size": 110, "tree": "elm"}]
    >>> distances({"size": 105, "tree": "oak"}, known, p=1).tolist()
    [[0.25, 0.75]]
    """
    if not 0 < p < np.inf:
        raise SapwoodError(f"`p` must be a number above 0, not {p!r}.")
    source, n_threads = a if b is None else b, resolve_thread_count(n_jobs)
    reference = source if isinstance(source, Table) else Table(source)
    if len(reference.schema) == 0:
        raise SapwoodError("The table has no input columns to measure distances on.")
    queries = reference if b is None else Table.from_schema(reference.schema, a, "distances")
    stats = GroupStats.from_rows(reference.schema, reference.store, n_threads=n_threads)
    space = MetricSpace.from_stats(reference.schema, stats, column_weights, p)
    rows, others = space.pack(queries.store, n_threads), space.pack(reference.store, n_threads)
    matrix = np.empty((len(queries), len(reference)))
    row_ranges = split_range(len(queries), min(TILE_ROWS, 1 + MAX_TASK_VALUES // len(others)))
    parallel_map(lambda bounds: _fill_distances(space.metric, rows, *bounds, others, matrix), row_ranges, n_threads)
    if b is None:
        np.fill_diagonal(matrix, 0)  # Even for a row of missing values, as other libraries require.
    return matrix


@kernel
def _fill_distances(
    metric: PackedMetric, rows: FloatArray, start: int, stop: int, others: FloatArray, matrix: FloatArray
) -> None:
    for tile_start in range(0, matrix.shape[1], TILE_ROWS):
        for row in range(start, stop):
            for other in range(tile_start, min(tile_start + TILE_ROWS, matrix.shape[1])):
                matrix[row, other] = take_root(compute_powered_distance(metric, rows, row, others, other), metric.p)
