"""Assigning rows to their nearest centers, by Aha's distance with p = 2, skipping missing values.

A number is clipped and scaled; two different categories add their column's weight. There are three kernels: dense
(rows along the vector lanes), sparse (centers along the lanes) and single-row, which can also update the center.
If only labels are needed, `screening` finds those of most dense rows.
"""

from typing import NamedTuple

import numpy as np

from sapwood.cluster.screening import NO_SCREEN, Screen, allocate_screen_tile, create_screen, screen_rows
from sapwood.data.column_store import VECTOR_ROWS, Code, ColumnStore, CompressedArrays, SparseMatrix, read_vector
from sapwood.data.group_stats import M2, MAX_ROW_MAGNITUDE, MEAN, GroupStats, N, add_to_sums
from sapwood.data.summaries import merge_moments
from sapwood.neighbors.distance import MetricSpace
from sapwood.runtime.arrays import allocate_aligned, round_up
from sapwood.runtime.intrinsics import count_trailing_zeros, stack_array
from sapwood.runtime.jit import inlined, kernel, subroutine, unsigned
from sapwood.runtime.simd import (
    LANES,
    Vector,
    convert,
    extract_lane,
    load,
    maximum,
    minimum,
    multiply_add,
    pack_mask,
    reduce_min,
    reduce_sum,
    splat,
    store,
    where,
)
from sapwood.runtime.threads import parallel_map, split_range_for_threads
from sapwood.runtime.types import BoolArray, FloatArray, IntArray

TILE_ROWS, TILE_COLUMNS = VECTOR_ROWS, 64  # A tile fits in the L1 cache.
HALF_TILE_ROWS = TILE_ROWS // 2
# A tile's lines after those of its columns. From SUMS on, each center has one for its sums so far.
PRESENT_WEIGHTS, ZEROS, SUMS = range(TILE_COLUMNS, TILE_COLUMNS + 3)
MIN_SCREENED_ROWS = 256
CANCELLATION_TOLERANCE = 1e-13  # A sparse sum below this fraction of its initial value is rounding error.
NO_MATRIX = np.zeros((0, 0))
NO_CLUSTER = -1


class Assignment(NamedTuple):
    labels: IntArray  # The nearest center; in a tie, the first.
    squared_distances: FloatArray  # The weighted sum of squared differences from it.
    present_weights: FloatArray  # The total weight of the row's non-missing columns.


class Scaler(NamedTuple):
    """The columns in use. A value becomes (value - lo) * scale, clipped from 0 to its maximum."""

    columns: IntArray
    lo: FloatArray
    scales: FloatArray
    maxima: FloatArray  # Infinite for a categorical column.
    weights: FloatArray

    @classmethod
    def from_space(cls, space: MetricSpace) -> Scaler:
        columns = space.columns
        weights = space.weights[columns]
        maxima = np.where(space.is_categorical[columns], np.inf, weights**0.5)
        return cls(columns, space.lo[columns], space.inverse_range[columns] * weights**0.5, maxima, weights)

    def assign(
        self, data: ColumnStore, centers: FloatArray, n_threads: int = 1, matrix: FloatArray = NO_MATRIX
    ) -> Assignment:
        """`centers` is centers x all columns, encoded. `matrix` receives centers x rows of squared distances."""
        size = round_up(data.n_rows, TILE_ROWS)
        result = Assignment(np.empty(size, Code), np.empty(size), np.empty(size))
        self._fill_assignment(data, centers, result, matrix, n_threads)
        return Assignment._make(array[: data.n_rows] for array in result)

    def find_labels(self, data: ColumnStore, centers: FloatArray, n_threads: int) -> IntArray:
        """Like `assign`, without the distances."""
        result = Assignment(np.empty(round_up(data.n_rows, TILE_ROWS), Code), np.empty(0), np.empty(0))
        self._fill_assignment(data, centers, result, NO_MATRIX, n_threads)
        return result.labels[: data.n_rows]

    def _fill_assignment(
        self, data: ColumnStore, centers: FloatArray, result: Assignment, matrix: FloatArray, n_threads: int
    ) -> None:
        scaled = np.minimum(np.maximum((centers.take(self.columns, axis=1) - self.lo) * self.scales, 0), self.maxima)
        if isinstance(data.columns, SparseMatrix):
            _assign_sparse(self, data.columns, scaled, result, matrix, n_threads)
        else:
            _assign_dense(self, data, scaled, result, matrix, n_threads)

    def compute_squared_distances(
        self, data: ColumnStore, centers: FloatArray, n_threads: int = 1
    ) -> tuple[FloatArray, FloatArray]:
        """Return centers x rows of squared distances, and each row's present weight."""
        matrix = np.empty((len(centers), data.n_rows))
        return matrix, self.assign(data, centers, n_threads, matrix).present_weights


def convert_to_distances(squared_distances: FloatArray, present_weights: FloatArray) -> FloatArray:
    ones = np.ones(squared_distances.shape)
    return np.sqrt(np.divide(squared_distances, present_weights, out=ones, where=present_weights > 0))


def _assign_dense(
    scaler: Scaler, data: ColumnStore, centers: FloatArray, result: Assignment, matrix: FloatArray, n_threads: int
) -> None:
    views, has_complete_centers = data.views, not np.isnan(centers).any()
    is_screened = has_complete_centers and not len(result.squared_distances) and data.n_rows >= MIN_SCREENED_ROWS
    screen = create_screen(scaler.lo, scaler.scales, scaler.maxima, centers) if is_screened else NO_SCREEN

    def assign_range(row_range: tuple[int, int]) -> None:
        tile = allocate_aligned((SUMS + len(centers), TILE_ROWS), float)
        tiles = tile, allocate_screen_tile(screen)
        _assign_dense_rows(scaler, screen, views, *row_range, centers, has_complete_centers, result, matrix, *tiles)

    work_per_row = (len(scaler.columns) + 1) * (4 + len(centers)) / 16
    parallel_map(assign_range, split_range_for_threads(data.n_rows, work_per_row, n_threads, TILE_ROWS), n_threads)


@kernel
def _assign_dense_rows(
    scaler: Scaler,
    screen: Screen,
    views: IntArray,
    start: int,
    stop: int,
    centers: FloatArray,
    has_complete_centers: bool,
    result: Assignment,
    matrix: FloatArray,
    tile: FloatArray,
    screen_tile: np.ndarray,
) -> None:
    width, flags = len(scaler.columns), stack_array(np.bool_, TILE_COLUMNS)
    scratch, first_row, n_measured = stack_array(np.float64, TILE_ROWS), start, 0
    store(scratch, 0, splat(0.0, TILE_ROWS))
    while first_row < stop:
        # Screening pauses while it fails on most tiles, as it does if they have missing values.
        if len(screen.slopes) and 2 * n_measured <= first_row - start + 4 * TILE_ROWS:
            first_row = screen_rows(screen, views, scaler.columns, first_row, stop, screen_tile, scratch, result.labels)
            if first_row == stop:
                break
        n_rows = min(TILE_ROWS, stop - first_row)
        for first_column in range(0, max(width, 1), TILE_COLUMNS):
            is_complete = flags[: width - first_column]
            is_tile_complete = _read_tile(scaler, views, first_row, n_rows, first_column, tile, is_complete)
            if len(result.present_weights):
                _add_present_weights(scaler, first_column, tile, is_complete)
            for center in range(len(centers)):
                if is_tile_complete and has_complete_centers:
                    _add_complete_tile(first_column, len(is_complete), tile, centers, center)
                else:
                    _add_tile(scaler, first_column, tile, is_complete, centers, center)
        _select_nearest(tile, first_row, result)
        for center in range(len(matrix)):
            distances, sums = matrix[center][first_row:], tile[SUMS + center]
            for lane in range(unsigned(n_rows)):
                distances[lane] = sums[lane]
        first_row, n_measured = first_row + TILE_ROWS, n_measured + TILE_ROWS


@inlined
def _read_tile(
    scaler: Scaler,
    views: IntArray,
    start: int,
    n_rows: int,
    first_column: int,
    tile: FloatArray,
    is_complete: BoolArray,
) -> bool:
    """Scale columns into the lines of `tile`. Mark the numeric ones with no missing value, and return if all are."""
    is_tile_complete = True
    for line in range(unsigned(len(is_complete))):
        column = unsigned(first_column) + line
        values = read_vector(views, scaler.columns[column], start, n_rows, tile[line], np.float64)
        values, hi = (values - scaler.lo[column]) * scaler.scales[column], scaler.maxima[column]
        values = minimum(splat(hi, TILE_ROWS), maximum(splat(0.0, TILE_ROWS), values))
        store(tile[line], 0, values)
        is_complete[line] = reduce_sum(values) + hi < np.inf
        is_tile_complete &= is_complete[line]
    return is_tile_complete


@inlined
def _add_present_weights(scaler: Scaler, first_column: int, tile: FloatArray, is_complete: BoolArray) -> None:
    sums = load(tile, (PRESENT_WEIGHTS if first_column else ZEROS) * TILE_ROWS, TILE_ROWS)
    for line in range(len(is_complete)):
        weights = splat(scaler.weights[unsigned(first_column + line)], TILE_ROWS)
        if is_complete[unsigned(line)]:
            sums += weights
        else:
            values = load(tile, line * TILE_ROWS, TILE_ROWS)
            sums += where(values == values, weights, 0.0)
    store(tile, PRESENT_WEIGHTS * TILE_ROWS, sums)


@inlined
def _select_nearest(tile: FloatArray, first_row: int, result: Assignment) -> None:
    for lane in range(0, TILE_ROWS, HALF_TILE_ROWS):
        min_sums, labels = load(tile, SUMS * TILE_ROWS + lane, HALF_TILE_ROWS), splat(0.0, HALF_TILE_ROWS)
        for center in range(1, len(tile) - SUMS):
            sums = load(tile, (SUMS + center) * TILE_ROWS + lane, HALF_TILE_ROWS)
            labels, min_sums = where(sums < min_sums, float(center), labels), minimum(sums, min_sums)
        store(result.labels, first_row + lane, convert(labels, np.int32))
        if len(result.squared_distances):
            present_weights = load(tile, PRESENT_WEIGHTS * TILE_ROWS + lane, HALF_TILE_ROWS)
            store(result.squared_distances, first_row + lane, min_sums)
            store(result.present_weights, first_row + lane, present_weights)


@inlined
def _add_complete_tile(first_column: int, n_lines: int, tile: FloatArray, centers: FloatArray, center: int) -> None:
    """Like `_add_tile` without branches."""
    # As one vector, the differences of a whole line would be live at once, and spill.
    offset = (SUMS + center if first_column else ZEROS) * TILE_ROWS
    first, second = load(tile, offset, HALF_TILE_ROWS), load(tile, offset + HALF_TILE_ROWS, HALF_TILE_ROWS)
    for line in range(n_lines):
        coordinate = splat(centers[unsigned(center), unsigned(first_column + line)], HALF_TILE_ROWS)
        diffs = coordinate - load(tile, line * TILE_ROWS, HALF_TILE_ROWS)
        first = multiply_add(diffs, diffs, first)
        diffs = coordinate - load(tile, line * TILE_ROWS + HALF_TILE_ROWS, HALF_TILE_ROWS)
        second = multiply_add(diffs, diffs, second)
    store(tile, (SUMS + center) * TILE_ROWS, first)
    store(tile, (SUMS + center) * TILE_ROWS + HALF_TILE_ROWS, second)


@subroutine
def _add_tile(
    scaler: Scaler, first_column: int, tile: FloatArray, is_complete: BoolArray, centers: FloatArray, center: int
) -> None:
    """Both numeric branches give the same bits, so a row's result does not depend on the rest of its tile."""
    sums = load(tile, (SUMS + center if first_column else ZEROS) * TILE_ROWS, TILE_ROWS)
    for line in range(len(is_complete)):
        column = unsigned(first_column + line)
        coordinate = centers[unsigned(center), column]
        diffs = load(tile, line * TILE_ROWS, TILE_ROWS) - coordinate
        if is_complete[line] and coordinate == coordinate:
            sums = multiply_add(diffs, diffs, sums)
        elif scaler.maxima[column] < np.inf:
            sums = where(diffs == diffs, multiply_add(diffs, diffs, sums), sums)
        else:
            sums += where(diffs * diffs > 0, splat(scaler.weights[column], TILE_ROWS), 0.0)
    store(tile, (SUMS + center) * TILE_ROWS, sums)


class _SparseCenters(NamedTuple):
    """A sparse row starts at the sums of an all-zero row, which each stored entry then corrects.

    The arrays cover all columns, with zeros for the unused ones, and centers are padded to whole vectors.
    """

    scaling: FloatArray  # Columns x (lo, scale, maximum, scaled 0).
    weights: FloatArray
    total_weight: float
    coordinates: FloatArray  # Columns x centers, scaled.
    zero_sums: FloatArray  # Infinite for the padding.


def _assign_sparse(
    scaler: Scaler, data: SparseMatrix, centers: FloatArray, result: Assignment, matrix: FloatArray, n_threads: int
) -> None:
    width, rows = round_up(len(centers), LANES), data.by_row
    scaling, coordinates = allocate_aligned((len(data), 4), float), allocate_aligned((len(data), width), float)
    zeros, zero_sums = np.clip(-scaler.lo * scaler.scales, 0, scaler.maxima), np.full(width, np.inf)
    scaling.T[:, scaler.columns] = scaler.lo, scaler.scales, scaler.maxima, zeros
    coordinates.T[: len(centers), scaler.columns] = centers
    zero_sums[: len(centers)] = np.fmax((scaling[:, 3:] - coordinates) ** 2, 0).sum(axis=0)[: len(centers)]
    weights = np.bincount(scaler.columns, scaler.weights, len(data)).astype(float)
    packed = _SparseCenters(scaling, weights, float(scaler.weights.sum()), coordinates, zero_sums)

    def assign_range(row_range: tuple[int, int]) -> None:
        _assign_sparse_rows(packed, rows, *row_range, result, matrix)

    work_per_row = (len(rows.values) / max(data.n_rows, 1) + 4) * width / 4
    parallel_map(assign_range, split_range_for_threads(data.n_rows, work_per_row, n_threads), n_threads)


@inlined
def _square_diffs(coordinates: Vector, value: float) -> Vector:
    return maximum((coordinates - value) * (coordinates - value), 0.0)  # NaN on either side gives 0.


@kernel
def _assign_sparse_rows(
    centers: _SparseCenters, rows: CompressedArrays, start: int, stop: int, result: Assignment, matrix: FloatArray
) -> None:
    width, scaling = len(centers.zero_sums), centers.scaling
    for row in range(unsigned(start), unsigned(stop)):
        min_sum, nearest = np.inf, 0
        for first_center in range(0, width, LANES):
            sums, present_weight = splat(0.0, LANES), centers.total_weight
            for entry in range(unsigned(rows.starts[row]), unsigned(rows.starts[row + unsigned(1)])):
                column = unsigned(rows.indices[entry])
                value, hi = (rows.values[entry] - scaling[column, 0]) * scaling[column, 1], scaling[column, 2]
                if value != value:
                    present_weight -= centers.weights[column]
                value = 0.0 if value < 0 else value
                coordinates = load(centers.coordinates, np.int64(column) * width + first_center, LANES)
                squares = _square_diffs(coordinates, hi if value > hi else value)
                sums += squares - _square_diffs(coordinates, scaling[column, 3])
            zero_sums = load(centers.zero_sums, first_center, LANES)
            sums += zero_sums
            sums = where(sums < zero_sums * CANCELLATION_TOLERANCE, 0.0, sums)
            smallest = reduce_min(sums)
            if smallest < min_sum:
                min_sum, nearest = smallest, first_center + count_trailing_zeros(pack_mask(sums == smallest))
            for center in range(first_center, min(first_center + LANES, len(matrix))):
                matrix[unsigned(center), row] = extract_lane(sums, center - first_center)
        result.labels[row] = nearest
        if len(result.squared_distances):
            result.squared_distances[row], result.present_weights[row] = min_sum, present_weight


def find_nearest_center(space: MetricSpace, centers: FloatArray, row: FloatArray) -> tuple[int, float]:
    """Return one row's label and squared distance, as `Scaler.assign` would."""
    return _assign_row(space.lo, space.hi, space.weights, space.is_categorical, centers, row)


def update_centers_with_row(
    space: MetricSpace, centers: FloatArray, stats: GroupStats, row: FloatArray, decay: float, is_balanced: bool
) -> tuple[int, float] | None:
    """Update `space`, `centers` and `stats` in place. Return None, with no change, if `row` needs the batch path."""
    space_arrays = space.lo, space.hi, space.weights, space.is_categorical
    stats_arrays = stats.sizes, stats.moments, stats.counts, stats.starts
    row_count, stats.n_rows = stats.n_rows, stats.n_rows * decay + 1  # First, as in `add_row`.
    assignment = _update_with_row(*space_arrays, *stats_arrays, centers, row, decay, is_balanced)
    if assignment[0] == NO_CLUSTER:
        stats.n_rows = row_count
        return None
    return assignment


@kernel
def _assign_row(
    lo: FloatArray, hi: FloatArray, weights: FloatArray, is_categorical: BoolArray, centers: FloatArray, row: FloatArray
) -> tuple[int, float]:
    nearest, min_sum = 0, np.inf
    for center in range(len(centers)):
        total = 0.0
        for column in range(len(lo)):
            value, coordinate, low, high = row[0, column], centers[center, column], lo[column], hi[column]
            if value != value or coordinate != coordinate:
                continue
            if is_categorical[column]:
                total += weights[column] * (value != coordinate)
            elif high > low:
                diff = (min(max(value, low), high) - min(max(coordinate, low), high)) / (high - low)
                total += weights[column] * diff * diff
        if total < min_sum:
            nearest, min_sum = center, total
    return nearest, min_sum


@kernel
def _update_with_row(
    lo: FloatArray,
    hi: FloatArray,
    weights: FloatArray,
    is_categorical: BoolArray,
    sizes: FloatArray,
    moments: FloatArray,
    counts: FloatArray,
    starts: IntArray,
    centers: FloatArray,
    row: FloatArray,
    decay: float,
    is_balanced: bool,
) -> tuple[int, float]:
    for column in range(len(lo)):
        if abs(row[0, column]) > MAX_ROW_MAGNITUDE or (weights[column] == 0 and not np.isnan(row[0, column])):
            return NO_CLUSTER, 0.0
    variance_sum, n_varying = 0.0, 0
    for column in range(len(lo)):
        if is_categorical[column] or weights[column] == 0:
            continue
        value = row[0, column]
        if value == value:
            lo[column], hi[column] = min(lo[column], value), max(hi[column], value)
        n, m2 = _pool_moments(moments, column, lo[column], value, decay)
        if m2 > 0 and hi[column] > lo[column]:
            variance_sum += weights[column] * m2 / n / (hi[column] - lo[column]) ** 2
            n_varying += 1
    for column in range(len(lo) * is_balanced):  # As in `balance_column_weights`.
        if is_categorical[column] and n_varying:
            weights[column] = variance_sum / n_varying
    cluster, squared_distance = _assign_row(lo, hi, weights, is_categorical, centers, row)
    add_to_sums(sizes, moments, counts, starts, row, cluster, decay)
    for column in range(row.shape[1]):
        if np.isnan(row[0, column]):
            continue
        start = mode = starts[column]
        for entry in range(start, starts[column + 1]):
            mode = entry if counts[entry, cluster] > counts[mode, cluster] else mode
        centers[cluster, column] = mode - start if start < starts[column + 1] else moments[MEAN, column, cluster]
    return cluster, squared_distance


@inlined
def _pool_moments(moments: FloatArray, column: int, lo: float, value: float, decay: float) -> tuple[float, float]:
    """Return a column's weight and sum of squared deviations over all clusters, decayed and including `value`."""
    weights, means = moments[N, column], moments[MEAN, column]
    n = mean = m2 = 0.0
    for cluster in range(len(weights)):
        n, mean = n + weights[cluster], mean + weights[cluster] * (means[cluster] - lo)
    mean = lo + mean / n
    for cluster in range(len(weights)):
        m2 += moments[M2, column, cluster] + weights[cluster] * (means[cluster] - mean) ** 2
    n, m2 = n * decay, m2 * decay
    if value == value:
        n, _, m2 = merge_moments(n, mean, m2, 1.0, value, 0.0)
    return n, m2
