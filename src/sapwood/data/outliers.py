"""Detects and clips the few extreme values of a numeric column, such as a sentinel of 9999999.

A column's core is what remains after trimming a few values from each end. An outlier lies beyond a fence, which is
a multiple of the core's width away from the core.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sapwood.data.column_store import ColumnStore, EncodedColumn, SparseColumn, SparseMatrix, gather_values
from sapwood.data.dataset import sample_rows
from sapwood.data.group_stats import HI, LO, M2, GroupStats
from sapwood.runtime.arrays import compute_offsets
from sapwood.runtime.intrinsics import stack_array
from sapwood.runtime.jit import kernel, unsigned
from sapwood.runtime.threads import parallel_map, split_range_for_threads

ROWS_PER_TRIMMED_ROW = 10
MIN_TRIMMED_DISTINCT_VALUES = 5
MIN_GROUP_FRACTION = 0.25  # Of the distinct values beyond a fence. A long tail is more scattered.
SCREENING_ROW_COUNT, N_SCREENING_BINS = 512, 256
MAX_ZEROS_PER_STORED_VALUE = 100
# A stream's range is its core once the sum of squared deviations is this multiple of the squared range. One value
# that differs from all others gives at most 1.
MIN_RANGE_SUPPORT = 1.2


class OutlierRule(NamedTuple):
    fence_widths: float  # The distance from the core to each fence, in widths of the core.
    distinct_fraction: float  # A tail with more distinct values than this fraction of the rows belongs to the core.
    keeps_groups: bool = False  # Whether a fence moves out to include a compact group of distinct values.


def get_extremes(stats: GroupStats) -> np.ndarray:
    """Return the minimum and maximum x columns, over all groups. Without finite numbers they are inf and -inf."""
    lo, hi = stats.moments[LO:].transpose(0, 2, 1).copy()  # NumPy reduces a short last axis slowly.
    return np.array([lo.min(axis=0), hi.max(axis=0)])


def compute_inlier_range(store: ColumnStore, extremes: np.ndarray, rule: OutlierRule, n_threads: int = 1) -> np.ndarray:
    """Return `extremes` (minimum and maximum x columns) without outliers. `store` may be a sample of the rows."""
    inlier_range = extremes.copy()
    with np.errstate(over="ignore", invalid="ignore"):
        for column in _screen_columns(store, extremes, rule, n_threads).tolist():
            values = _sort_finite_values(store, column)
            if len(values) < ROWS_PER_TRIMMED_ROW or values[0] == values[-1]:
                continue
            lower, upper = compute_fences(values, rule)
            if extremes[0, column] < lower:
                inlier_range[0, column] = values[values.searchsorted(lower)]
            if extremes[1, column] > upper:
                inlier_range[1, column] = values[values.searchsorted(upper, "right") - 1]
    return inlier_range


def extend_inlier_range(
    learned: GroupStats, store: ColumnStore, extremes: np.ndarray, rule: OutlierRule, n_threads: int
) -> np.ndarray:
    """Return the range of `learned`, extended by the inliers of a stream's next `store`, which has `extremes`."""
    with np.errstate(over="ignore", invalid="ignore"):
        m2, lo, hi = learned.compute_overall_moments()[[M2, LO, HI]]
        is_supported = (hi > lo) & (m2 >= MIN_RANGE_SUPPORT * (hi - lo) ** 2)
        lower, upper = lo - rule.fence_widths * (hi - lo), hi + rule.fence_widths * (hi - lo)
    batch_range = compute_inlier_range(store, np.where(is_supported, 0.0, extremes), rule, n_threads)
    inlier_range = np.where(is_supported, extremes, batch_range)
    for column in np.flatnonzero(is_supported & ((extremes[0] < lower) | (extremes[1] > upper))).tolist():
        values = store.read_column(column)
        values = values[(values >= lower[column]) & (values <= upper[column])]
        inlier_range[:, column] = values.min(initial=np.inf), values.max(initial=-np.inf)
    return np.array([np.minimum(inlier_range[0], lo), np.maximum(inlier_range[1], hi)])


@kernel
def may_have_outlier(moments: np.ndarray, row: np.ndarray, fence_widths: float) -> bool:
    """Return whether `extend_inlier_range` could exclude a value of `row` (1 x columns), given `moments`."""
    for column in range(row.shape[1]):
        lo, hi = np.inf, -np.inf
        for group in range(moments.shape[2]):
            lo, hi = min(lo, moments[LO, column, group]), max(hi, moments[HI, column, group])
        if lo < hi and max(lo - row[0, column], row[0, column] - hi) > fence_widths * (hi - lo):
            return True
    return False


def find_exceeding_columns(extremes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the indices of the columns whose `extremes` lie outside `bounds`."""
    return np.flatnonzero((extremes[0] < bounds[0]) | (extremes[1] > bounds[1]))


def is_outside(values: np.ndarray, lower: float | np.ndarray, upper: float | np.ndarray) -> np.ndarray:
    return np.isfinite(values) & ((values < lower) | (values > upper))


def compute_fences(values: np.ndarray, rule: OutlierRule) -> tuple[float, float]:
    """Return the lower and upper fence of sorted, finite `values` that are not all equal."""
    distinct = values[np.append(True, values[1:] > values[:-1])]
    median_index = int(distinct.searchsorted(values[len(values) // 2]))
    row_limit = len(values) // ROWS_PER_TRIMMED_ROW
    distinct_limit = max(MIN_TRIMMED_DISTINCT_VALUES, int(rule.distinct_fraction * len(values)))
    # The core keeps half the distinct values on each side, so that of a mostly constant column has a width.
    low = min(values[row_limit], distinct[min(distinct_limit, (median_index + 1) // 2)])
    high = max(values[-1 - row_limit], distinct[-1 - min(distinct_limit, (len(distinct) - median_index) // 2)])
    width = high - low or np.abs(distinct[distinct != low] - low).min()
    lower, upper = low - rule.fence_widths * width, high + rule.fence_widths * width
    if not rule.keeps_groups:
        return lower, upper
    lower = -_include_groups(-distinct[distinct <= low][::-1], -lower, width)
    return lower, _include_groups(distinct[distinct >= high], upper, width)


def _include_groups(tail: np.ndarray, fence: float, width: float) -> float:
    """Return `fence`, or the end of the last group beyond it. `tail` holds the distinct values from the core's end.

    Gaps of over `width` separate the groups. Unlike a sentinel, a group has many distinct values, and unlike a part
    of a long tail, it is narrower than the gap before it.
    """
    bounds = np.append(np.flatnonzero(np.diff(tail) > width) + 1, len(tail))
    previous, first, last = tail[bounds[:-1] - 1], tail[bounds[:-1]], tail[bounds[1:] - 1]
    min_size = max(MIN_TRIMMED_DISTINCT_VALUES + 1, MIN_GROUP_FRACTION * int(np.count_nonzero(tail > fence)))
    return last[(np.diff(bounds) >= min_size) & (last - first < first - previous)].max(initial=fence)


def clip_columns(store: ColumnStore, bounds: np.ndarray, columns: np.ndarray) -> ColumnStore:
    """Return `store` with the finite values of `columns` clipped to `bounds` (lower and upper x all columns)."""
    if len(columns) == 0:
        return store
    matrix = store.columns
    if isinstance(matrix, SparseMatrix) and bounds[0, columns].max() <= 0 <= bounds[1, columns].min():
        limits = np.repeat([[-np.inf], [np.inf]], len(matrix), axis=1)
        limits[:, columns] = bounds[:, columns]
        return ColumnStore(matrix.clip(*limits), store.n_rows)
    replaced: list[EncodedColumn] = list(matrix)
    for column in columns:
        values = store.read_column(column)
        replaced[column] = np.where(np.isinf(values), values, values.clip(*bounds[:, column]))
    return ColumnStore(replaced, store.n_rows)


def _screen_columns(store: ColumnStore, extremes: np.ndarray, rule: OutlierRule, n_threads: int) -> np.ndarray:
    """Return the columns that may have outliers, so that the others need no sorting."""
    lo, hi = extremes
    if store.n_rows < ROWS_PER_TRIMMED_ROW or not (lo < hi).any():
        return np.zeros(0, np.int64)
    if isinstance(matrix := store.columns, SparseMatrix):
        stored_counts, (low, high) = np.diff(matrix.starts), _find_smallest_cores(matrix)
        magnitudes = np.append(np.abs(matrix.values), np.nan)
        # If most values are 0, the core contains 0 and is at least as wide as the smallest other value.
        margin = rule.fence_widths * np.fmax(high - low, np.fmin.reduceat(magnitudes, matrix.starts[:-1]))
        low, high, margin = np.where(2 * stored_counts < store.n_rows, [low, high, margin], 0.0)
    else:
        rows = sample_rows(store.n_rows, SCREENING_ROW_COUNT, np.random.default_rng(0))
        low, high = cores = extremes.copy()
        column_ranges = split_range_for_threads(len(lo), len(rows), n_threads)
        parallel_map(lambda span: _narrow_to_cores(store.views, rows, *span, cores), column_ranges, n_threads)
        margin = np.nan_to_num(rule.fence_widths * (high - low), posinf=0)
    return np.flatnonzero((lo < hi) & ~((lo >= low - margin) & (hi <= high + margin)))


@kernel
def _narrow_to_cores(views: np.ndarray, rows: np.ndarray, start: int, stop: int, bounds: np.ndarray) -> None:
    """Replace each column's extremes in `bounds` by a range within its core, from a histogram of `rows`."""
    values, counts = stack_array(np.float64, SCREENING_ROW_COUNT), stack_array(np.int16, N_SCREENING_BINS)
    for column in range(start, stop):
        lo, bin_width = bounds[0, column], (bounds[1, column] - bounds[0, column]) / (N_SCREENING_BINS - 1)
        if not bin_width > 0:
            continue
        for index in range(len(counts)):
            counts[index] = 0
        gather_values(views, column, rows, values)
        inverse_width, n_known = 1 / bin_width, 0
        for index in range(unsigned(len(rows))):
            position = (values[index] - lo) * inverse_width
            is_known = 0 <= position < N_SCREENING_BINS
            counts[unsigned(int(position if is_known else 0.0))] += is_known
            n_known += is_known
        trimmed_count = n_known // (ROWS_PER_TRIMMED_ROW // 2)  # Twice the limit, to allow for sampling error.
        first, last, below, above = 0, N_SCREENING_BINS, 0, 0
        while below <= trimmed_count and first < len(counts):
            first, below = first + 1, below + int(counts[first])
        while above <= trimmed_count and last > 0:
            last, above = last - 1, above + int(counts[last - 1])
        bounds[0, column], bounds[1, column] = lo + first * bin_width, lo + last * bin_width


def _find_smallest_cores(matrix: SparseMatrix) -> tuple[np.ndarray, np.ndarray]:
    """Return the range that each column's core contains if its median is 0: half the distinct values of each sign."""
    values, columns = matrix.values.copy(), np.repeat(np.arange(len(matrix)), np.diff(matrix.starts))
    for start, stop in pairwise(matrix.starts.tolist()):
        values[start:stop].sort()
    is_distinct = np.isfinite(values) & (values != 0)
    is_distinct[1:] &= (values[1:] != values[:-1]) | (columns[1:] != columns[:-1])
    distinct, columns = np.append(values[is_distinct], 0.0), columns[is_distinct]
    starts = columns.searchsorted(np.arange(len(matrix) + 1))
    n_negative = np.diff(compute_offsets(distinct < 0)[starts])
    n_positive = np.diff(starts) - n_negative
    low = distinct[np.where(n_negative > 1, starts[:-1] + (n_negative + 1) // 2, -1)]
    high = distinct[np.where(n_positive > 1, starts[1:] - 1 - (n_positive + 1) // 2, -1)]
    return low, high


def _sort_finite_values(store: ColumnStore, column: int) -> np.ndarray:
    if isinstance(stored := store.columns[column], SparseColumn):
        # More zeros than this would not change the core, so the time is proportional to the stored values.
        zero_count = min(store.n_rows - len(stored.values), MAX_ZEROS_PER_STORED_VALUE * len(stored.values))
        values = np.append(stored.values, np.zeros(zero_count))
    else:
        values = store.read_column(column)
    return np.sort(values[np.isfinite(values)])
