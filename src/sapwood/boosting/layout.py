"""The memory layout of binned rows.

Building a histogram reads whole rows and applying a split reads one column, so bins are stored both row-major and
column-major. The row-major copy is divided into blocks of 32 bytes, whose counters about fit the L1 cache. Columns
that are nearly constant form a final, sparse block, which stores only the entries outside their default bin.

A histogram costs one addition for each byte of a row, so columns with few bins are *bundled*: they share a byte, as
the digits of a mixed-radix number.

For a very large table, the column-major copy is a cache of the quarter of the columns that recent trees split most.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from sapwood.data.column_store import ColumnStore
from sapwood.runtime.arrays import allocate_aligned, compute_offsets, concatenate_arrays, round_up
from sapwood.runtime.jit import kernel, unsigned
from sapwood.runtime.simd import BLOCK_ROWS, LANES
from sapwood.runtime.threads import parallel_map, split_range_for_threads
from sapwood.trees.binning import Bins, bin_columns, compute_bin_indices, find_nondominant_rows, make_bin_mapper

GROUP_SIZE, MAX_GROUPS = 4, 10  # A dense block's row is padded to whole groups of bytes.
# Half a cache line, so that a row never spans two. The last block may be wider, since each block costs a pass.
BLOCK_BYTES, MAX_BLOCK_BYTES = 32, GROUP_SIZE * MAX_GROUPS
# A little over 256, so that the first bins of different columns fall in different sets of the cache.
COUNTER_STRIDE = 264
BYTE_COUNTERS = MAX_BLOCK_BYTES * COUNTER_STRIDE
# A sparse block costs about as much per row as this many dense columns.
MIN_SPARSE_COLUMNS = 32
# Separating a bundle's columns takes a pass over its counters at each node, which needs this many rows to amortize.
MIN_ROWS_PER_BUNDLE_BIN = 128
DENSE = ROW_MAJOR_ONLY = -1
MAX_CACHED_VALUES = 1 << 29

COLUMN = np.dtype(
    [
        ("feature", np.int64),
        ("n_bins", np.int64),
        ("first_bin", np.int64),  # In a histogram, where each column is padded to whole vectors.
        ("first_counter", np.int64),  # Among its block's counters.
        ("default_bin", np.int64),  # DENSE for a dense column.
        ("is_categorical", np.int64),
        ("position", np.int64),  # In `by_column`, or ROW_MAJOR_ONLY; for a sparse column, among the sparse ones.
        ("block", np.int64),
        ("byte", np.int64),  # In a row of its dense block. That byte is the sum of its columns' bin x multiplier.
        ("multiplier", np.int64),
    ]
)
BLOCK = np.dtype(
    [
        ("first_column", np.int64),
        ("end_column", np.int64),
        ("row_bytes", np.int64),  # 0 for the sparse block.
        ("used_bytes", np.int64),  # Of a row, excluding the padding.
        ("first_byte", np.int64),
    ]
)


class Layout(NamedTuple):
    """Dense columns come first."""

    columns: np.ndarray
    blocks: np.ndarray
    by_column: np.ndarray
    by_row: np.ndarray
    column_starts: np.ndarray  # The sparse entries by column: their rows and bins.
    column_rows: np.ndarray
    column_bins: np.ndarray
    row_starts: np.ndarray  # The sparse entries by row: the counters that they add to.
    row_counters: np.ndarray


def compute_histogram_size(layout: Layout) -> int:
    return int(round_up(layout.columns["n_bins"], LANES).sum())


class BinnedChunk(NamedTuple):
    """A range of binned rows, before it is copied into a Layout."""

    n_rows: int
    by_column: np.ndarray  # The dense columns, padded to whole vectors.
    sparse_entries: list[tuple[np.ndarray, np.ndarray]]  # Each sparse column's rows and bins.


def plan_columns(bins: Sequence[Bins], features: list[int]) -> np.ndarray:
    """Return the COLUMN records, without the fields that `plan_blocks` sets."""
    dominant = {feature: value for feature in features if (value := bins[feature].dominant_value) is not None}
    dense, sparse = [feature for feature in features if feature not in dominant], list(dominant)
    if len(sparse) < MIN_SPARSE_COLUMNS:
        dense, sparse = features, []
    columns = np.zeros(len(features), COLUMN)
    columns["feature"] = dense + sparse
    columns["n_bins"] = [bins[feature].n_bins for feature in dense + sparse]
    columns["is_categorical"] = [bins[feature].is_categorical for feature in dense + sparse]
    columns["first_bin"] = compute_offsets(round_up(columns["n_bins"], LANES))[:-1]
    default_bins = [compute_bin_indices(bins[feature].axis, dominant[feature]) for feature in sparse]
    columns["default_bin"] = [DENSE] * len(dense) + default_bins
    return columns


def bin_chunk(store: ColumnStore, bins: Sequence[Bins], columns: np.ndarray, n_threads: int) -> BinnedChunk:
    """`store` has a column for every feature."""
    is_dense = columns["default_bin"] == DENSE
    dense, sparse = columns["feature"][is_dense].tolist(), columns["feature"][~is_dense].tolist()
    by_column = allocate_aligned((len(dense), round_up(store.n_rows, LANES)), np.uint8)
    dense_store = ColumnStore([store.columns[i] for i in dense], store.n_rows) if len(dense) < len(bins) else store
    bin_columns(make_bin_mapper([bins[feature].axis for feature in dense]), dense_store, by_column, n_threads)

    def bin_sparse_column(feature: int) -> tuple[np.ndarray, np.ndarray]:
        dominant_value = bins[feature].dominant_value
        assert dominant_value is not None
        rows, values = find_nondominant_rows(store.columns[feature], dominant_value)
        return rows.astype(np.uint32), compute_bin_indices(bins[feature].axis, values).astype(np.uint8)

    entries = parallel_map(bin_sparse_column, sparse, n_threads if store.n_rows > 65536 else 1)
    return BinnedChunk(store.n_rows, by_column, entries)


def plan_blocks(columns: np.ndarray, n_padded: int, n_cached: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the completed COLUMN records and the BLOCK records. The first `n_cached` columns are column-major too."""
    columns, n_dense = columns.copy(), int(np.count_nonzero(columns["default_bin"] == DENSE))
    dense, sparse = columns[:n_dense], columns[n_dense:]
    dense["position"][:n_cached], dense["position"][n_cached:] = range(n_cached), ROW_MAJOR_ONLY
    sparse["position"] = range(len(sparse))
    # A column that is only row-major must be readable without decoding.
    _assign_bytes(dense, min(256, n_padded // MIN_ROWS_PER_BUNDLE_BIN) if n_cached == n_dense else 0)
    sparse["block"] = dense["block"].max(initial=-1) + 1
    blocks = np.zeros(columns["block"][-1] + 1, BLOCK)
    blocks["first_column"] = columns["block"].searchsorted(range(len(blocks)))
    blocks["end_column"] = columns["block"].searchsorted(range(len(blocks)), "right")
    np.maximum.at(blocks["used_bytes"], dense["block"], dense["byte"] + 1)
    blocks["row_bytes"] = round_up(blocks["used_bytes"], GROUP_SIZE)
    blocks["first_byte"] = compute_offsets(blocks["row_bytes"])[:-1] * n_padded
    # The first column of a byte uses that byte's counters. The other columns' counters follow those.
    columns["first_counter"] = np.where(
        columns["multiplier"] == 1, columns["byte"] * COUNTER_STRIDE, BYTE_COUNTERS + columns["first_bin"]
    )
    return columns, blocks


def build_layout(columns: np.ndarray, chunks: Iterable[BinnedChunk], n_rows: int, n_threads: int) -> Layout:
    """Concatenate chunks of `n_rows` rows in total, holding one in memory at a time."""
    n_dense, n_padded = int(np.count_nonzero(columns["default_bin"] == DENSE)), round_up(n_rows, LANES)
    n_cached = n_dense if n_dense * n_padded <= MAX_CACHED_VALUES else n_dense // 4
    columns, blocks = plan_blocks(columns, n_padded, n_cached)
    by_column = allocate_aligned((n_cached, n_padded), np.uint8)
    by_row, first_row, entries = allocate_aligned(int(blocks["row_bytes"].sum()) * n_padded, np.uint8), 0, []
    for chunk in chunks:
        if chunk.n_rows == n_rows and n_cached == n_dense:
            by_column = np.require(chunk.by_column, requirements=["C", "W"])
        else:
            by_column[:, first_row : first_row + chunk.n_rows] = chunk.by_column[:n_cached, : chunk.n_rows]
        _add_by_row(blocks, columns[:n_dense], chunk, by_row, first_row, n_threads)
        entries.append([(rows + np.uint32(first_row), bins) for rows, bins in chunk.sparse_entries])
        first_row += chunk.n_rows
    return Layout(columns, blocks, by_column, by_row, *_concatenate_sparse_entries(columns[n_dense:], entries, n_rows))


def get_dense_column(layout: Layout, column: int) -> np.ndarray:
    """Return a view of one dense column's bins."""
    record = layout.columns[column]
    if record["position"] != ROW_MAJOR_ONLY:
        return layout.by_column[record["position"]]
    block = layout.blocks[record["block"]]
    first_byte = block["first_byte"] + record["byte"]
    return layout.by_row[first_byte :: block["row_bytes"]][: layout.by_column.shape[1]]


def update_column_cache(layout: Layout, usage: np.ndarray) -> None:
    """Evict from `by_column` the columns whose `usage`, in rows split, is far below that of an uncached one."""
    positions, by_usage = layout.columns["position"], np.argsort(usage)
    by_usage = by_usage[layout.columns["default_bin"][by_usage] == DENSE]
    is_cached = positions[by_usage] != ROW_MAJOR_ONLY
    for loaded, evicted in zip(by_usage[~is_cached][::-1], by_usage[is_cached], strict=False):
        if usage[loaded] > 1.5 * usage[evicted] + layout.by_column.shape[1]:
            layout.by_column[positions[evicted]] = get_dense_column(layout, loaded)
            positions[loaded], positions[evicted] = positions[evicted], ROW_MAJOR_ONLY


def _assign_bytes(columns: np.ndarray, max_bundle_bins: int) -> None:
    """Put each column in the first byte of the current block that has capacity for it."""
    block, byte_sizes, fields = 0, list[int](), []
    for index, n_bins in enumerate(columns["n_bins"].tolist()):
        max_size = max_bundle_bins // n_bins
        byte = next((byte for byte, size in enumerate(byte_sizes if max_size > 1 else ()) if size <= max_size), None)
        if byte is None:
            if len(byte_sizes) == BLOCK_BYTES and BLOCK_BYTES + len(columns) - index > MAX_BLOCK_BYTES:
                block, byte_sizes = block + 1, []
            byte = len(byte_sizes)
            byte_sizes.append(1)
        fields.append((block, byte, byte_sizes[byte]))
        byte_sizes[byte] *= n_bins
    columns[["block", "byte", "multiplier"]] = fields


def _add_by_row(
    blocks: np.ndarray, columns: np.ndarray, chunk: BinnedChunk, by_row: np.ndarray, first_row: int, n_threads: int
) -> None:
    by_column = np.require(chunk.by_column, requirements=["C", "W"])
    spans = split_range_for_threads(chunk.n_rows, len(by_column) / 3, n_threads, BLOCK_ROWS)
    parallel_map(lambda span: _transpose(blocks, columns, by_column, *span, by_row, first_row), spans, n_threads)


@kernel
def _transpose(
    blocks: np.ndarray,
    columns: np.ndarray,
    by_column: np.ndarray,
    start: int,
    stop: int,
    by_row: np.ndarray,
    offset: int,
) -> None:
    for first_row in range(start, stop, BLOCK_ROWS):
        for index, column in enumerate(columns):
            bins, row_bytes, multiplier = by_column[index], blocks[column.block].row_bytes, column.multiplier
            first_byte = blocks[column.block].first_byte + offset * row_bytes + column.byte
            for row in range(first_row, min(first_row + BLOCK_ROWS, stop)):
                byte = unsigned(first_byte + row * row_bytes)
                by_row[byte] = bins[unsigned(row)] * multiplier + (by_row[byte] if multiplier > 1 else 0)


def _concatenate_sparse_entries(
    columns: np.ndarray, by_chunk: list[list[tuple[np.ndarray, np.ndarray]]], n_rows: int
) -> tuple[np.ndarray, ...]:
    """Return the last five fields of a Layout."""
    by_column = [[entries[index] for entries in by_chunk] for index in range(len(columns))]
    starts = compute_offsets([sum(len(rows) for rows, _ in column) for column in by_column])
    rows = concatenate_arrays((rows for column in by_column for rows, _ in column), np.uint32)
    row_bins = concatenate_arrays((bins for column in by_column for _, bins in column), np.uint8)
    if not len(columns):
        return starts, rows, row_bins, starts, rows
    counters = (np.repeat(columns["first_counter"], np.diff(starts)) + row_bins).astype(np.uint32)
    by_row = scipy.sparse.csc_array((counters, rows, starts), shape=(n_rows, len(columns))).tocsr()
    return starts, rows, row_bins, by_row.indptr.astype(np.int64), by_row.data
