"""Binning: choosing each feature's bin edges from the training rows, and mapping values to one byte each.

Bin 0 is for missing values. A number's bin is 1 + the count of edges below it, so `value <= edges[b - 1]` holds for
bins 1 to b. A value's *key* is its position on a scale that is linear where edges are densest and logarithmic beyond.
The key's high bits select a bucket, whose entry gives the bin unless the bucket has several edges or an edge has the
same key. A short binary search decides those few values. A category's bin is looked up; rare categories share bin 0.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple

import numpy as np

from sapwood.data.column_store import ColumnStore, EncodedColumn, SparseColumn, densify_column, read_values
from sapwood.data.dataset import VALUE_SAMPLE_ROWS, VALUE_SAMPLE_STREAM, select_sample_rows
from sapwood.data.partitions import InMemoryPartitions, Partitions
from sapwood.runtime.arrays import compute_offsets
from sapwood.runtime.intrinsics import count_leading_zeros, count_trailing_zeros, stack_array
from sapwood.runtime.jit import inlined, kernel, signed, subroutine, unsigned
from sapwood.runtime.random import draw_row_uniforms
from sapwood.runtime.simd import (
    BLOCK_ROWS,
    LANES,
    Vector,
    convert,
    extract_lane,
    load,
    lookup,
    maximum,
    minimum,
    pack_mask,
    reinterpret,
    splat,
    store,
    where,
)
from sapwood.runtime.threads import parallel_map, split_range_for_threads

MISSING_BIN = 0
MAX_BINS = 255  # Excluding MISSING_BIN.
BUCKETS_PER_EDGE = 8
KEY_BITS, KEYS_PER_BUCKET = 7, 128
# A bucket's entry is 256 x its first bin, plus one of these or else 255 - the low bits of its only edge's key. Adding
# the low bits of a higher key then carries into the bin.
SEVERAL_EDGES, NO_EDGE = 0, 1
ENTRY_LANES, FILL_LANES = 32, 16
MAX_AXIS_KEYS = MAX_BINS + LANES
AXES_PER_PASS = 32  # Their buckets stay in the L2 cache.
ONE_BITS, INFINITY_BITS = np.array([1, np.inf], np.float32).view(np.int32).tolist()
SET_BYTES = 32  # A set of bins has a bit for each.
BIT_OF = np.tile(1 << np.arange(8, dtype=np.uint8), SET_BYTES // 8)

AXIS = np.dtype(
    [(name, np.int64) for name in ("is_categorical", "size", "first_edge", "first_bucket", "search_depth")]
    + [(name, np.float64) for name in ("center", "inverse_range", "lowest", "keys_per_unit")]
)
# A column has a dominant value if at most this fraction of its rows differ from it.
MAX_NONDOMINANT_FRACTION = 0.1
MAX_COUNT = float(np.finfo(np.float64).max)


def choose_edges(ordered: np.ndarray, max_bins: int, isolated: float = np.nan) -> np.ndarray:
    """A value that fills two bins gets one to itself. So does `isolated`, which must not be among the values.

    >>> choose_edges(np.array([1.0, 2, 2, 4, np.nan]), 255).tolist()
    [1.5, 3.0]
    """
    runs, edges = np.empty((2, len(ordered) + 1)), np.empty(max_bins)
    return edges[: _fill_edges(ordered.astype(np.float64, copy=False), int(max_bins), float(isolated), runs, edges)]


@inlined
def compute_midpoint(lower: float, upper: float) -> float:
    """Return a threshold t with lower <= t < upper: halfway, where floats and infinities allow."""
    middle = lower / 2 + upper / 2
    return middle if lower <= middle < upper else lower


@inlined
def _cut_evenly(ordered: np.ndarray, n_values: int, max_bins: int, edges: np.ndarray) -> bool:
    """The fast path, for many values and few ties. Return False if some value may fill two bins."""
    for edge in range(max_bins - 1):
        last = (edge + 1) * n_values // max_bins - 1
        if ordered[last] == ordered[(edge + 2) * n_values // max_bins - 1]:
            return False
        while ordered[last + 1] == ordered[last]:
            last += 1
        edges[edge] = compute_midpoint(ordered[last], ordered[last + 1])
    return True


@inlined
def _count_runs(ordered: np.ndarray, n_values: int, isolated: float, values: np.ndarray, counts: np.ndarray) -> int:
    """List the distinct values, and `isolated` with an infinite count. Return how many there are."""
    n_runs, start = 0, 0
    for index in range(unsigned(n_values)):
        stop: Any = np.int64(index) + 1
        values[unsigned(n_runs)], counts[unsigned(n_runs)] = ordered[index], stop - start
        has_ended = stop == n_values or ordered[unsigned(stop)] != ordered[index]
        n_runs, start = n_runs + has_ended, stop if has_ended else start
    if np.isnan(isolated):
        return n_runs
    position = n_runs
    while position and values[position - 1] > isolated:
        values[position], counts[position], position = values[position - 1], counts[position - 1], position - 1
    values[position], counts[position] = isolated, np.inf
    return n_runs + 1


@inlined
def _size_bins(counts: np.ndarray, n_runs: int, max_bins: int) -> tuple[float, float, int]:
    """Return the rows per bin, the count above which a value is frequent, and how many edges the other values get.

    A frequent value takes two edges. Excluding it shrinks the bins, which may make more values frequent.
    """
    frequent_above, rows_per_bin, n_frequent, n_frequent_before = MAX_COUNT, 0.0, -1, -2
    while n_frequent != n_frequent_before:
        n_other, n_frequent, n_frequent_before = 0.0, 0, n_frequent
        for run in range(unsigned(n_runs)):
            n_other += counts[run] if counts[run] <= frequent_above else 0.0
            n_frequent += counts[run] > frequent_above
        rows_per_bin = n_other / max(max_bins - 2 * n_frequent, 1)
        frequent_above = min(frequent_above, 2 * rows_per_bin)
    return rows_per_bin, frequent_above, max_bins - 2 * n_frequent - 1


@kernel
def _fill_edges(ordered: np.ndarray, max_bins: int, isolated: float, runs: np.ndarray, edges: np.ndarray) -> int:
    n_values, values, counts = len(ordered), runs[0], runs[1]
    while n_values and np.isnan(ordered[n_values - 1]):
        n_values -= 1
    if np.isnan(isolated) and n_values > max_bins and _cut_evenly(ordered, n_values, max_bins, edges):
        return max_bins - 1
    n_runs = _count_runs(ordered, n_values, isolated, values, counts)
    rows_per_bin, frequent_above, n_even = _size_bins(counts, n_runs, max_bins) if n_runs > max_bins else (0.0, 0.0, 0)
    n_edges, n_other_seen, next_even = 0, 0.0, 1
    for run in range(n_runs - 1):
        is_cut = max(counts[run], counts[run + 1]) > frequent_above
        n_other_seen += counts[run] if counts[run] <= frequent_above else 0.0
        while next_even <= n_even and n_other_seen >= next_even * rows_per_bin:
            is_cut, next_even = True, next_even + 1
        if is_cut and n_edges < max_bins - 1:
            edges[n_edges], n_edges = compute_midpoint(values[run], values[run + 1]), n_edges + 1
    return n_edges


class BinMapper(NamedTuple):
    """An axis has `size` edges, or categories if it is categorical."""

    axes: np.ndarray
    edges: np.ndarray  # Each axis's edges, then enough infinities for a search to overshoot.
    buckets: np.ndarray  # For each axis, its buckets' entries, of which NaN has the last; or each category's bin.


def make_bin_mapper(axes: Sequence[np.ndarray]) -> BinMapper:
    """Each axis is ascending float64 edges, or the uint8 bin of each category."""
    records = np.zeros(len(axes), AXIS)
    records["is_categorical"] = are_categorical = np.array([axis.dtype == np.uint8 for axis in axes], bool)
    records["size"] = sizes = np.array([len(axis) for axis in axes], np.int64)
    edge_starts = compute_offsets(np.where(are_categorical, 0, 2 * sizes + 1)) + 1
    bucket_starts = compute_offsets(np.where(are_categorical, sizes, BUCKETS_PER_EDGE * sizes + 4 + FILL_LANES))
    records["first_edge"], records["first_bucket"] = edge_starts[:-1], bucket_starts[:-1]
    mapper = BinMapper(records, np.full(edge_starts[-1] + LANES, np.inf), np.zeros(bucket_starts[-1], np.uint16))
    for index, axis in enumerate(axes):
        output, starts = (mapper.buckets, bucket_starts) if are_categorical[index] else (mapper.edges, edge_starts)
        output[starts[index] :][: len(axis)] = axis
    _fill_buckets(mapper)
    return mapper


@inlined
def _scale_values(axis: np.record, values: Vector) -> Vector:
    """A float's bits grow like its logarithm. Correctness needs only that the result is monotone."""
    bits = reinterpret(convert((values - axis.center) * axis.inverse_range, np.float32), np.int32)
    magnitudes = bits & 0x7FFFFFFF
    distances = convert(reinterpret(reinterpret(magnitudes, np.float32) + 1, np.int32) - ONE_BITS, np.float32)
    # The sign is that of the offset, and a NaN offset sets every bit, which is NaN again.
    sign_or_nan = (bits ^ magnitudes) | (INFINITY_BITS - magnitudes) >> 31
    return reinterpret(reinterpret(distances, np.int32) | sign_or_nan, np.float32)


@inlined
def _compute_keys(axis: np.record, values: Vector) -> Vector:
    """The edges span bucket 1 to the third from last, so values beyond them have buckets with no edge."""
    keys = (_scale_values(axis, values) - axis.lowest) * axis.keys_per_unit + KEYS_PER_BUCKET
    max_key = (BUCKETS_PER_EDGE * axis.size + 2) * KEYS_PER_BUCKET
    return convert(where(keys == keys, minimum(maximum(keys, 0), max_key), max_key + KEYS_PER_BUCKET), np.int32)


@inlined
def _choose_linear_range(axis: np.record, edges: np.ndarray, n_edges: int) -> None:
    """Take the narrowest range that holds a sixteenth of the edges, or five of them."""
    window = max(n_edges // 16, min(n_edges - 1, 4))
    center, width = edges[0], np.inf if window else abs(edges[0])
    for first in range(n_edges - window if window else 0):
        if edges[first + window] - edges[first] < width:
            center, width = edges[first + window // 2], edges[first + window] - edges[first]
    axis.center = center if abs(center) < np.inf else 0.0
    axis.inverse_range = 1 / width if 1e-300 < width < np.inf else 1.0


@kernel
def _fill_buckets(mapper: BinMapper) -> None:
    keys = stack_array(np.int32, MAX_AXIS_KEYS)
    for axis in mapper.axes:
        if axis.is_categorical:
            continue
        edges, buckets = mapper.edges[axis.first_edge :], mapper.buckets[axis.first_bucket :]
        n_buckets = BUCKETS_PER_EDGE * axis.size + 3
        n_edges = axis.size - (axis.size > 0 and edges[axis.size - 1] == np.inf)  # No value exceeds infinity.
        _choose_linear_range(axis, edges, n_edges)
        axis.lowest = extract_lane(_scale_values(axis, splat(edges[0], LANES)), 0)
        highest = extract_lane(_scale_values(axis, splat(edges[max(n_edges - 1, 0)], LANES)), 0)
        axis.keys_per_unit = (n_buckets - 3) * KEYS_PER_BUCKET / max(highest - axis.lowest, 1.0)
        for first in range(0, n_edges, LANES):  # Both arrays are padded for whole vectors.
            store(keys, first, _compute_keys(axis, load(edges, first, LANES)))
        bucket, first_edge, axis.search_depth = 0, 0, 0
        for edge in range(n_edges):
            key = keys[unsigned(edge)]
            if key >> KEY_BITS < bucket:
                buckets[unsigned(bucket - 1)] = 256 * (first_edge + 1) + SEVERAL_EDGES
            else:
                for first in range(bucket, key >> KEY_BITS, FILL_LANES):
                    store(buckets, first, splat(np.uint16(256 * (edge + 1) + NO_EDGE), FILL_LANES))
                bucket, first_edge = (key >> KEY_BITS) + 1, edge
                buckets[unsigned(bucket - 1)] = 256 * (edge + 1) + 255 - (key & KEYS_PER_BUCKET - 1)
            axis.search_depth += (edge + 1 - first_edge) >> axis.search_depth
        for index in range(unsigned(bucket), unsigned(n_buckets)):
            buckets[index] = 256 * (n_edges + 1) + NO_EDGE
        buckets[n_buckets] = 256 * MISSING_BIN + NO_EDGE


@subroutine
def bin_values(mapper: BinMapper, axis_index: int, values: np.ndarray, n_values: int, bins: np.ndarray) -> None:
    """Fill the start of `bins` from the start of `values`, which has capacity for a block."""
    axis = mapper.axes[axis_index]
    buckets, edges, n_categories = mapper.buckets[axis.first_bucket :], mapper.edges[axis.first_edge - 1 :], axis.size
    if axis.is_categorical:
        for row in range(unsigned(n_values)):
            bins[row] = buckets[unsigned(int(values[row]))] if values[row] < n_categories else MISSING_BIN
        return
    keys, entries = stack_array(np.uint32, BLOCK_ROWS), stack_array(np.uint16, BLOCK_ROWS)
    for first in range(0, n_values, LANES):
        store(keys, first, reinterpret(_compute_keys(axis, load(values, first, LANES)), np.uint32))
    for row in range(unsigned(n_values)):
        entries[row] = buckets[unsigned(keys[row] >> KEY_BITS)]
    for first in range(0, n_values, ENTRY_LANES):
        if first + ENTRY_LANES <= n_values:
            entry = load(entries, first, ENTRY_LANES)
            total = entry + convert(load(keys, first, ENTRY_LANES) & KEYS_PER_BUCKET - 1, np.uint16)
            store(bins, first, convert(total >> 8, np.uint8))
            undecided = pack_mask((total & 255 == 255) | (entry & 255 == SEVERAL_EDGES))
        else:
            undecided = (1 << n_values - first) - 1
        while undecided:
            row = unsigned(first + count_trailing_zeros(undecided))
            bin_index = np.int64(entries[row]) >> 8  # NaN stays in bin 0, since no edge is below it.
            for shift in range(axis.search_depth - 1, -1, -1):  # With a product, LLVM would emit a branch.
                bin_index += np.int64(edges[unsigned(bin_index + (1 << shift) - 1)] < values[row]) << shift
            bins[row] = bin_index
            undecided &= undecided - 1


@inlined
def bin_value(mapper: BinMapper, axis_index: int, value: float) -> int:
    """Return the bin of one number, by a binary search without branches."""
    axis, n_below = mapper.axes[axis_index], 0
    for shift in range(63 - count_leading_zeros(axis.size), -1, -1):
        n_below += signed(mapper.edges[unsigned(axis.first_edge + n_below + (1 << shift) - 1)] < value) << shift
    return n_below + 1 if value == value else MISSING_BIN


@inlined
def get_bit_in_byte(bins: Vector) -> Vector:
    return lookup(load(BIT_OF, 0, SET_BYTES), bins & 7)


@inlined
def is_in_set(bin_set: Vector, bins: Vector) -> Vector:
    return (lookup(bin_set, bins >> 3) & get_bit_in_byte(bins)) != 0


@kernel
def _bin_rows(mapper: BinMapper, views: np.ndarray, start: int, stop: int, bins: np.ndarray, offset: int) -> None:
    values = stack_array(np.float64, BLOCK_ROWS)
    for first_axis in range(0, len(views), AXES_PER_PASS):
        for first_row in range(start, stop, BLOCK_ROWS):
            n_rows = min(BLOCK_ROWS, stop - first_row)
            for axis in range(first_axis, min(first_axis + AXES_PER_PASS, len(views))):
                read_values(views, axis, first_row, n_rows, values)
                bin_values(mapper, axis, values, n_rows, bins[axis][offset + first_row :])


def bin_columns(mapper: BinMapper, data: ColumnStore, bins: np.ndarray, n_threads: int, offset: int = 0) -> None:
    """Write the bins of column c, on axis c, to `bins[c, offset:]`."""

    def bin_range(span: tuple[int, int]) -> None:
        _bin_rows(mapper, data.views, span[0], span[1], bins, offset)

    parallel_map(bin_range, split_range_for_threads(data.n_rows, len(data.views), n_threads, BLOCK_ROWS), n_threads)


@dataclass(frozen=True, eq=False)
class Bins:
    """One feature's bins. `axis` holds its edges, or each category's bin, as `make_bin_mapper` takes them."""

    axis: np.ndarray
    dominant_value: float | None = None  # The value of nearly every row, if there is one. It may be NaN.

    @property
    def is_categorical(self) -> bool:
        return self.axis.dtype == np.uint8

    @property
    def n_bins(self) -> int:
        """The number of bins, including MISSING_BIN."""
        return int(self.axis.max(initial=0)) + 1 if self.is_categorical else len(self.axis) + 2


def learn_bins(data: ColumnStore, n_categories: list[int], max_bins: int, seed: int, n_threads: int) -> list[Bins]:
    """Bin each column. Those with no categories are numeric."""
    return learn_partitioned_bins(InMemoryPartitions([data]), [data.n_rows], n_categories, max_bins, seed, n_threads)


def learn_partitioned_bins(
    partitions: Partitions[ColumnStore],
    sizes: Sequence[int],
    n_categories: list[int],
    max_bins: int,
    seed: int,
    n_threads: int,
) -> list[Bins]:
    """Only counts and bounded samples leave a partition, and the bins do not depend on the partitioning."""
    *first_rows, n_rows = compute_offsets(sizes).tolist()
    n_threads = n_threads if n_rows > 4096 else 1  # Short columns spend their time holding the GIL.
    partition_threads = partitions.get_threads_per_partition(n_threads)

    def map_columns[T](
        columns: list[int], make_function: Callable[[ColumnStore, int], Callable[[int], T]]
    ) -> Iterable[list[T]]:
        """Yield, for each partition, its result for each column."""

        def map_partition(data: ColumnStore, first_row: int) -> list[T]:
            return parallel_map(make_function(data, first_row), columns, partition_threads)

        return partitions.collect(map_partition, first_rows) if columns else ()

    def sum_counts(columns: list[int], count: Callable[[EncodedColumn, int], Any]) -> dict[int, Any]:
        totals = [0] * len(columns)
        for counts in map_columns(columns, lambda data, _: lambda index: count(data.columns[index], index)):
            totals = list(map(add, totals, counts, strict=True))
        return dict(zip(columns, totals, strict=True))

    def make_sampler(data: ColumnStore, first_row: int) -> Callable[[int], np.ndarray]:
        rows = select_sample_rows(data.n_rows, seed, first_row, n_rows)
        return lambda index: densify_column(data.columns[index])[rows]

    def choose_bins(samples: tuple[np.ndarray, ...]) -> Bins:
        dominant = _find_dominant_value(values := _merge_samples(samples))
        return Bins(choose_edges(values, max_bins)) if dominant is None else Bins(np.zeros(0), dominant)

    def count_stored(column: EncodedColumn, _: int) -> int:
        return int(np.count_nonzero(column.values)) if isinstance(column, SparseColumn) else len(column)

    numeric = [index for index, count in enumerate(n_categories) if not count]
    n_stored = sum_counts(numeric, count_stored)
    dense = [index for index in numeric if n_stored[index] > MAX_NONDOMINANT_FRACTION * n_rows]
    dense_bins = parallel_map(choose_bins, [*zip(*map_columns(dense, make_sampler), strict=True)], n_threads)
    bins = dict.fromkeys(numeric, Bins(np.zeros(0), 0.0)) | dict(zip(dense, dense_bins, strict=True))

    # A sample would miss the few rows that differ from a dominant value, so those are sampled separately.
    dominants = {index: dominant for index in numeric if (dominant := bins[index].dominant_value) is not None}
    oversized = [index for index in dominants if n_stored[index] > VALUE_SAMPLE_ROWS]
    totals = sum_counts(oversized, lambda column, index: len(find_nondominant_rows(column, dominants[index])[0]))

    def make_nondominant_sampler(data: ColumnStore, first_row: int) -> Callable[[int], np.ndarray]:
        uniforms = draw_row_uniforms(seed, VALUE_SAMPLE_STREAM, data.n_rows * bool(oversized), first_row)

        def sample_column(index: int) -> np.ndarray:
            rows, values = find_nondominant_rows(data.columns[index], dominants[index])
            return values[uniforms[rows] * totals[index] < VALUE_SAMPLE_ROWS] if index in totals else values

        return sample_column

    samples_by_column = zip(*map_columns([*dominants], make_nondominant_sampler), strict=True)
    for (index, dominant), samples in zip(dominants.items(), samples_by_column, strict=True):
        bins[index] = Bins(choose_edges(_merge_samples(samples), max_bins, isolated=dominant), dominant)

    def count_categories(codes: EncodedColumn, index: int) -> np.ndarray:
        return np.bincount(np.asarray(codes) + 1, minlength=n_categories[index] + 1)[1:]

    counts = sum_counts([index for index, count in enumerate(n_categories) if count > MAX_BINS], count_categories)
    bins |= {index: Bins(_bin_frequent_categories(each)) for index, each in counts.items()}
    return [bins.get(index) or Bins(np.arange(1, n + 1, dtype=np.uint8)) for index, n in enumerate(n_categories)]


def _merge_samples(samples: Sequence[np.ndarray]) -> np.ndarray:
    values = np.concatenate(samples)
    values.sort()
    return values


def find_nondominant_rows(column: EncodedColumn, dominant: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows at which a numeric column is not `dominant`, and its values there."""
    if isinstance(column, SparseColumn):
        if dominant == 0:
            return column.rows[column.values != 0], column.values[column.values != 0]
        column = column.to_dense()
    rows = np.flatnonzero(column == column if np.isnan(dominant) else column != dominant)
    return rows, column[rows].astype(np.float64)


def _bin_frequent_categories(counts: np.ndarray) -> np.ndarray:
    """When there are too many categories, the most frequent get a bin each, and one seen once gets none."""
    frequent = np.argsort(-counts, kind="stable")[:MAX_BINS]
    frequent = np.sort(frequent[counts[frequent] > 1])
    bins = np.full(len(counts), MISSING_BIN, np.uint8)
    bins[frequent] = np.arange(1, len(frequent) + 1)
    return bins


def _find_dominant_value(ordered: np.ndarray) -> float | None:
    middle, lower_quartile, upper_quartile = (
        ordered[len(ordered) // 2],
        ordered[len(ordered) // 4],
        ordered[len(ordered) * 3 // 4],
    )
    if lower_quartile < upper_quartile:
        return None
    count = ordered.searchsorted(middle, "right") - ordered.searchsorted(middle, "left")
    return float(middle) if count >= (1 - MAX_NONDOMINANT_FRACTION) * len(ordered) else None


def compute_bin_indices(axis: np.ndarray, values: np.ndarray | float) -> np.ndarray:
    """Return each value's bin, given the edges; or its rank from 1, given all the values. NaN gets 0."""
    return (1 + axis.searchsorted(values)) * (values == values)
