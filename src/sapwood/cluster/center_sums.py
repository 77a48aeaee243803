"""The sums that define the centers while k-means iterates.

Unlike `GroupStats`, they hold no variances or ranges, so a row can be subtracted. An iteration of Lloyd's algorithm
then reads only the few rows that changed cluster.
"""

from typing import NamedTuple

import numpy as np

from sapwood.data.column_store import ColumnStore, CompressedArrays, SparseMatrix, gather_values
from sapwood.data.group_stats import fill_modes
from sapwood.data.schema import Schema
from sapwood.data.summaries import ROUNDING_TOLERANCE
from sapwood.runtime.intrinsics import stack_array
from sapwood.runtime.jit import inlined, kernel, unsigned
from sapwood.runtime.simd import BLOCK_ROWS
from sapwood.runtime.threads import parallel_map, split_range_for_threads
from sapwood.runtime.types import FloatArray, IntArray

# The fields of `numbers`: the weighted sum of differences from the origin, the weight of the values that are not
# finite, and the weight of a sparse matrix's stored entries.
ORIGIN, DEVIATION, MISSING_WEIGHT, STORED_WEIGHT = range(4)


class _Moves(NamedTuple):
    """Each of `rows` leaves its cluster in `old_labels`, unless that is empty, and joins its cluster in `labels`."""

    rows: IntArray
    weights: FloatArray
    old_labels: IntArray
    labels: IntArray


class CenterSums:
    """The sums of no rows at first. Deviations are from `centers`, so a cluster of equal rows stays exactly on them."""

    def __init__(self, schema: Schema, centers: FloatArray) -> None:
        self.sizes = np.zeros(len(centers))
        self._max_sizes = np.zeros(len(centers))  # The scale of the rounding error that subtracted rows leave.
        self._numbers, self._is_sparse = np.zeros((4, len(schema), len(centers))), False
        self._numbers[ORIGIN] = centers.T
        self._starts = schema.category_offsets
        self._counts = np.zeros((self._starts[-1], len(centers)))

    def add_rows(self, data: ColumnStore, weights: FloatArray | None, labels: IntArray, n_threads: int) -> None:
        weights = np.ones(data.n_rows) if weights is None else np.require(weights, np.float64, ["C", "W"])
        self._apply_moves(data, _Moves(np.arange(data.n_rows), weights, labels[:0], labels), n_threads)

    def move_rows(
        self, data: ColumnStore, weights: FloatArray | None, old_labels: IntArray, labels: IntArray, n_threads: int
    ) -> int:
        """Move each row from its cluster in `old_labels` to that in `labels`. Return how many changed cluster."""
        rows = (labels != old_labels).nonzero()[0]
        weights = np.ones(len(rows)) if weights is None else weights[rows]
        self._apply_moves(data, _Moves(rows, weights, old_labels[rows], labels[rows]), n_threads)
        return len(rows)

    def apply_decay(self, factor: float) -> None:
        """Multiply the weight of every row so far."""
        for sums in (self.sizes, self._max_sizes, self._numbers[DEVIATION:], self._counts):
            sums *= factor

    def may_have_empty_cluster(self) -> bool:
        return bool((self.sizes <= ROUNDING_TOLERANCE * self._max_sizes).any())

    def compute_centers(self) -> FloatArray:
        """Return clusters x columns of means and modes. A mean of no values is the origin."""
        origins, deviations, missing_weights, stored_weights = self._numbers
        if self._is_sparse:
            deviations = deviations - (self.sizes - stored_weights) * origins
        weights = self.sizes - missing_weights
        has_values = weights > ROUNDING_TOLERANCE * self._max_sizes
        centers = (origins + deviations / np.where(has_values, weights, np.inf)).T.copy()
        if len(self._counts):
            fill_modes(self._counts, self._starts, np.empty(len(centers)), centers)
        return centers

    def _apply_moves(self, data: ColumnStore, moves: _Moves, n_threads: int) -> None:
        def add_columns(column_range: tuple[int, int]) -> None:
            _add_dense_moves(data.views, *column_range, moves, self._numbers, self._counts, self._starts)

        self.sizes += np.bincount(moves.labels, moves.weights, len(self.sizes))
        self._max_sizes = np.maximum(self._max_sizes, self.sizes)
        self.sizes -= np.bincount(moves.old_labels, moves.weights[: len(moves.old_labels)], len(self.sizes))
        if isinstance(data.columns, SparseMatrix):
            self._is_sparse = True
            _add_sparse_moves(data.columns.by_row, moves, self._numbers)
        else:
            parallel_map(add_columns, split_range_for_threads(len(data.views), len(moves.rows), n_threads), n_threads)


@inlined
def _add_number(numbers: FloatArray, column: int, cluster: int, value: float, weight: float) -> None:
    if abs(value) < np.inf:
        numbers[DEVIATION, column, cluster] += weight * (value - numbers[ORIGIN, column, cluster])
    else:
        numbers[MISSING_WEIGHT, column, cluster] += weight


@kernel
def _add_dense_moves(
    views: IntArray, start: int, stop: int, moves: _Moves, numbers: FloatArray, counts: FloatArray, starts: IntArray
) -> None:
    values = stack_array(np.float64, BLOCK_ROWS)
    for first in range(0, len(moves.rows), BLOCK_ROWS):
        rows, weights = moves.rows[first : first + BLOCK_ROWS], moves.weights[first:]
        for column in range(start, stop):
            gather_values(views, column, rows, values)
            first_code, is_numeric = starts[column], starts[column] == starts[column + 1]
            for sign, labels in (1.0, moves.labels[first:]), (-1.0, moves.old_labels[first:]):
                for move in range(unsigned(min(len(rows), len(labels)))):
                    cluster, value, weight = unsigned(labels[move]), values[move], sign * weights[move]
                    if is_numeric:
                        _add_number(numbers, unsigned(column), cluster, value, weight)
                    elif value >= 0:
                        counts[unsigned(first_code + int(value)), cluster] += weight


@kernel
def _add_sparse_moves(matrix: CompressedArrays, moves: _Moves, numbers: FloatArray) -> None:
    for sign, labels in (1.0, moves.labels), (-1.0, moves.old_labels):
        for move in range(len(labels)):
            row, cluster, weight = moves.rows[move], unsigned(labels[move]), sign * moves.weights[move]
            for entry in range(unsigned(matrix.starts[row]), unsigned(matrix.starts[row + 1])):
                column = unsigned(matrix.indices[entry])
                _add_number(numbers, column, cluster, matrix.values[entry], weight)
                numbers[STORED_WEIGHT, column, cluster] += weight
