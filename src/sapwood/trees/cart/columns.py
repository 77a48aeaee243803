"""Features as the grower reads them: each value is an order-preserving integer key, and 0 is a missing value.

A key is a bin (a byte) or, for the exact search, a rank among the feature's distinct values. A category's key is its
code plus one. Keys are stored column-major, which suits large nodes, and often row-major too, so that each scattered
row of a small node takes a cache line or two. For a sparse matrix, only the keys that differ from that of 0 are stored.
"""

from typing import NamedTuple

import numpy as np

from sapwood.data.column_store import ColumnStore, SparseMatrix
from sapwood.runtime.arrays import compute_offsets, concatenate_arrays
from sapwood.runtime.jit import inlined, kernel, unsigned
from sapwood.runtime.threads import parallel_map, split_range_for_threads
from sapwood.trees.binning import bin_columns, compute_bin_indices, compute_midpoint, learn_bins, make_bin_mapper

MISSING_KEY = 0
NO_POINT, INFINITY = np.array([np.nan]), np.array([np.inf])
MAX_DENSITY = 0.1  # A sparse matrix with a higher density is faster as a dense one.
CACHED_BYTES = 1 << 19
MAX_ROW_BYTES = 256
MIN_ROWS_FOR_THREADS = 4096
DECIMAL_DIGITS = 15  # The precision of a float64.
POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # Those that are exact.


class SparseKeys(NamedTuple):
    """Keys in CSC form. A row with no entry has the feature's default key."""

    default_keys: np.ndarray
    starts: np.ndarray
    rows: np.ndarray
    keys: np.ndarray


NO_BINS, NO_RANKS, NO_KEYS = np.zeros((0, 0), np.uint8), np.zeros((0, 0), np.uint32), np.zeros(0, np.uint32)
NO_SPARSE_KEYS = SparseKeys(NO_KEYS, np.zeros(1, np.int64), NO_KEYS, NO_KEYS)


class FeatureKeys(NamedTuple):
    """Only one of the first three holds the keys. `bins` or `ranks` is column-major, and maybe row-major too."""

    bins: np.ndarray
    ranks: np.ndarray
    sparse: SparseKeys
    are_ranks: bool
    n_categories: np.ndarray  # 0 for a numeric feature.
    point_starts: np.ndarray
    points: np.ndarray  # For each numeric key: its value if it is a rank, or its upper edge if it is a bin.


def build_binned_keys(
    store: ColumnStore, n_categories: list[int], max_bins: int, seed: int, n_threads: int
) -> FeatureKeys:
    """No feature may have more than 255 categories."""
    axes = [bins.axis for bins in learn_bins(store, n_categories, max_bins, seed, n_threads)]
    points = [np.concatenate([NO_POINT, axis, INFINITY]) for axis in axes]
    if (matrix := _get_sparse_matrix(store)) is not None:
        return _assemble_keys(NO_BINS, NO_RANKS, _build_sparse_keys(matrix, axes), False, n_categories, points)
    layouts = _allocate_layouts(store, np.uint8)
    bin_columns(make_bin_mapper(axes), store, layouts[0].reshape(len(axes), -1), n_threads)
    _fill_row_major(layouts, len(axes), n_threads)
    return _assemble_keys(layouts, NO_RANKS, NO_SPARSE_KEYS, False, n_categories, points)


def build_ranked_keys(store: ColumnStore, n_categories: list[int], n_threads: int) -> FeatureKeys:
    if (matrix := _get_sparse_matrix(store)) is not None:
        axes = [np.unique(np.append(column.values[column.values == column.values], 0.0)) for column in matrix]
        points = [np.concatenate([NO_POINT, axis]) for axis in axes]
        return _assemble_keys(NO_BINS, NO_RANKS, _build_sparse_keys(matrix, axes), True, n_categories, points)
    layouts = _allocate_layouts(store, np.uint32)
    ranks = layouts[0].reshape(len(n_categories), -1)

    def rank_feature(feature: int) -> np.ndarray:
        values = store.read_column(feature)
        if n_categories[feature]:
            ranks[feature] = np.nan_to_num(values + 1, nan=MISSING_KEY)
            return np.zeros(0)
        points = np.empty(len(values) + 1)
        order = np.argsort(np.where(np.isnan(values), -np.inf, values))  # A NaN would turn off NumPy's vector sort.
        return points[: _fill_ranks(values, order, ranks[feature], points)].copy()

    n_threads = n_threads if store.n_rows > MIN_ROWS_FOR_THREADS else 1
    points = parallel_map(rank_feature, range(len(n_categories)), n_threads)
    _fill_row_major(layouts, len(n_categories), n_threads)
    return _assemble_keys(NO_BINS, layouts, NO_SPARSE_KEYS, True, n_categories, points)


def _get_sparse_matrix(store: ColumnStore) -> SparseMatrix | None:
    return store.columns if isinstance(store.columns, SparseMatrix) and store.columns.density < MAX_DENSITY else None


def _build_sparse_keys(matrix: SparseMatrix, axes: list[np.ndarray]) -> SparseKeys:
    default_keys = np.array([1 + axis.searchsorted(0.0) for axis in axes], np.uint32)
    keys = concatenate_arrays(
        (compute_bin_indices(axis, column.values) for axis, column in zip(axes, matrix, strict=True)), np.uint32
    )
    differs = keys != default_keys.repeat(np.diff(matrix.starts))
    return SparseKeys(
        default_keys, compute_offsets(differs)[matrix.starts], matrix.rows[differs].astype(np.uint32), keys[differs]
    )


def _allocate_layouts(store: ColumnStore, dtype: type) -> np.ndarray:
    row_bytes = len(store.views) * np.dtype(dtype).itemsize
    has_row_major = row_bytes <= MAX_ROW_BYTES and row_bytes * store.n_rows > CACHED_BYTES
    return np.empty((1 + has_row_major, len(store.views) * store.n_rows), dtype)


def _fill_row_major(layouts: np.ndarray, n_features: int, n_threads: int) -> None:
    if len(layouts) == 2:
        by_column, by_row = layouts[0].reshape(n_features, -1), layouts[1].reshape(-1, n_features)
        blocks = [slice(*span) for span in split_range_for_threads(len(by_row), n_features, n_threads)]
        parallel_map(lambda block: np.copyto(by_row[block], by_column[:, block].T), blocks, n_threads)


def _assemble_keys(
    bins: np.ndarray,
    ranks: np.ndarray,
    sparse: SparseKeys,
    are_ranks: bool,
    n_categories: list[int],
    points: list[np.ndarray],
) -> FeatureKeys:
    starts = compute_offsets([len(each) for each in points])
    return FeatureKeys(
        bins, ranks, sparse, are_ranks, np.array(n_categories, np.int64), starts, concatenate_arrays(points, np.float64)
    )


def get_dense_keys(columns: FeatureKeys, n_rows: int) -> np.ndarray:
    """Return features x rows, which is a view unless the keys are sparse."""
    default_keys, starts, rows, keys = columns.sparse
    if not len(default_keys):
        return (columns.ranks if columns.are_ranks else columns.bins)[0].reshape(-1, n_rows)
    dense = default_keys[:, None].repeat(n_rows, axis=1)
    dense[np.arange(len(default_keys)).repeat(np.diff(starts)), rows] = keys
    return dense


def count_keys(columns: FeatureKeys) -> np.ndarray:
    """Return the number of possible keys of each feature, including the missing-value key."""
    return np.where(columns.n_categories, columns.n_categories + 1, np.diff(columns.point_starts))


def mark_nonconstant_features(columns: FeatureKeys, n_rows: int) -> np.ndarray:
    """Mark the features that are not constant."""
    default_keys, starts, _, keys = columns.sparse
    if not len(default_keys):
        return np.ptp(get_dense_keys(columns, n_rows), axis=1) > 0
    is_nonconstant = np.diff(starts) > 0
    for feature in np.flatnonzero(np.diff(starts) == n_rows):
        is_nonconstant[feature] = np.ptp(keys[starts[feature] : starts[feature + 1]]) > 0
    return is_nonconstant


@kernel
def _fill_ranks(values: np.ndarray, order: np.ndarray, ranks: np.ndarray, points: np.ndarray) -> int:
    """Return the number of keys, including the missing-value key."""
    key, points[MISSING_KEY] = 0, np.nan
    for row in order:
        value = values[unsigned(row)]
        if np.isnan(value):
            ranks[unsigned(row)] = MISSING_KEY
        else:
            key += value != points[key]
            ranks[unsigned(row)], points[key] = key, value
    return key + 1


@inlined
def compute_threshold(points: np.ndarray, are_ranks: bool, lower: int, upper: int) -> float:
    """Return a threshold midway between two keys of the feature whose points these are."""
    if not are_ranks:
        return points[(lower + upper - 1) >> 1]
    middle = compute_midpoint(points[lower], points[upper])
    decimals = DECIMAL_DIGITS - 1 - np.floor(np.log10(abs(middle)))
    if 0 <= decimals < len(POWERS_OF_TEN):  # So that it prints as 42.35, and not as 42.349999999999994.
        rounded = np.rint(middle * POWERS_OF_TEN[int(decimals)]) / POWERS_OF_TEN[int(decimals)]
        middle = rounded if points[lower] <= rounded < points[upper] else middle
    return middle
