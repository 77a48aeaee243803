"""Exact k-nearest-neighbor search. Among equidistant rows, the earlier comes first."""

from math import gcd
from typing import NamedTuple

import numpy as np

from sapwood.neighbors.distance import compute_powered_distance, compute_squared_distance, take_root
from sapwood.neighbors.index import SearchIndex
from sapwood.neighbors.lower_bound import (
    BAND_PAIRS,
    BLOCK_SIZE,
    FIRST_PAIR,
    MAX_BOUND,
    N_FIELDS,
    compute_band_bounds,
    compute_box_bound,
    compute_max_bound,
    encode_query,
    set_missing_penalty,
)
from sapwood.runtime.arrays import CACHE_LINE, round_up
from sapwood.runtime.intrinsics import count_trailing_zeros, prefetch, stack_array
from sapwood.runtime.jit import inlined, kernel, subroutine, unsigned
from sapwood.runtime.simd import LANES, convert, load, pack_mask, reduce_min, reduce_sum, splat, store
from sapwood.runtime.threads import parallel_map, split_range
from sapwood.runtime.types import BoolArray, FloatArray, IntArray

MAX_BATCH_SIZE = 128  # The queries that scan a block while it is in the L1 cache.
MIN_DEDUPLICATED_QUERIES = 32
MAX_TASK_COMPARISONS = 2**31
# The bounds of a span of blocks are computed before any exact distance, so that the best candidates come first.
MAX_SPAN_BLOCKS = 128
PREFETCHED_VALUES, VALUES_PER_LINE = 128, CACHE_LINE // 8
MAX_STACK_DEPTH = 64
# Shifted, it rejects the lanes before or after a range. LLVM would keep a mask from a comparison as 64 scalars.
OUTSIDE_BLOCK = np.repeat(np.array([MAX_BOUND + 1, 0, MAX_BOUND + 1], np.int32), BLOCK_SIZE)
NO_ROW = NO_LEAF = -1


class NeighborTargets(NamedTuple):
    """Each training row's vote. A regression has one class, 0, and a classification has no values."""

    classes: IntArray
    weights: FloatArray  # Empty if all are equal.
    values: FloatArray  # Rows x targets.
    n_classes: int


class ExclusionRanges(NamedTuple):
    """Query q excludes the rows whose rank is from `ranges[q, 0]` to `ranges[q, 1]`, inclusive."""

    ranks: IntArray
    ranges: IntArray


class SearchResult(NamedTuple):
    """Queries x neighbors, nearest first. If too few rows are eligible, the rest are NO_ROW, at infinity."""

    distances: FloatArray
    rows: IntArray
    tied_votes: FloatArray  # For unlisted rows that tie with the last: the sums of their votes, then their count.


class _Batch(NamedTuple):
    """One task's inputs, output and scratch arrays. The scratch arrays hold a batch of queries, its `members`."""

    queries: FloatArray
    targets: NeighborTargets
    exclusions: ExclusionRanges
    result: SearchResult
    encoded: IntArray
    encoded_pairs: IntArray  # The same memory, as int32.
    plans: IntArray
    missing_fractions: FloatArray  # As returned by `encode_query`.
    penalties: FloatArray  # As last passed to `set_missing_penalty`.
    max_bounds: IntArray  # The largest bound that a neighbor could still have.
    has_candidates: BoolArray  # In the current span.
    min_bounds: IntArray  # Members x blocks of the current span.
    bounds: IntArray  # Members x rows of the current span. Only blocks with a candidate are valid.
    partial_bounds: IntArray  # Members x rows of the current block, summed over the bands so far.
    candidates: IntArray  # Offsets in the current span.


NO_TARGETS = NeighborTargets(np.zeros(0, np.int32), np.zeros(0), np.zeros((0, 0)), 0)
NO_EXCLUSIONS = ExclusionRanges(np.zeros(0, np.int64), np.zeros((0, 2), np.int64))


def find_nearest(
    index: SearchIndex,
    queries: FloatArray,
    n_queries: int,
    k: int,
    n_threads: int,
    targets: NeighborTargets = NO_TARGETS,
    exclusions: ExclusionRanges = NO_EXCLUSIONS,
) -> SearchResult:
    """Categories and missing values make queries repeat and distances tie, so each distinct query is searched once."""
    width, may_repeat = index.metric.width, index.has_missing or not index.quantizer.cutoffs.all()
    if n_queries < MIN_DEDUPLICATED_QUERIES or len(exclusions.ranks) or not may_repeat:
        return _search_all(index, queries, n_queries, k, n_threads, targets, exclusions)
    distinct, inverse = np.unique(queries[: n_queries * width].view(f"V{8 * width}"), return_inverse=True)
    queries = np.append(distinct.view(np.float64), np.zeros(LANES))
    result = _search_all(index, queries, len(distinct), k, n_threads, targets, exclusions)
    return SearchResult._make(array[inverse] for array in result)


def _search_all(
    index: SearchIndex,
    queries: FloatArray,
    n_queries: int,
    k: int,
    n_threads: int,
    targets: NeighborTargets,
    exclusions: ExclusionRanges,
) -> SearchResult:
    tied_votes = np.zeros((n_queries, targets.n_classes + targets.values.shape[1] + 1))
    result = SearchResult(np.full((n_queries, k), np.inf), np.full((n_queries, k), NO_ROW), tied_votes)
    n_blocks, n_pairs, _ = index.blocks.shape
    plan_shape = -(-n_pairs // BAND_PAIRS), FIRST_PAIR + min(n_pairs, BAND_PAIRS)
    spans = _plan_spans(len(index.order))
    span_blocks, batch_size = min(n_blocks, MAX_SPAN_BLOCKS), 1 if len(index.starts) > 2 else MAX_BATCH_SIZE

    def search_range(query_range: tuple[int, int]) -> None:
        size = min(batch_size, query_range[1] - query_range[0])
        encoded = np.empty((size, N_FIELDS, round_up(2 * n_pairs, LANES)), np.int16)
        batch = _Batch(
            queries,
            targets,
            exclusions,
            result,
            encoded,
            encoded_pairs=encoded.view(np.int32),
            plans=np.empty((size, *plan_shape), np.int32),
            missing_fractions=np.empty(size),
            penalties=np.empty(size),
            max_bounds=np.empty(size, np.int64),
            has_candidates=np.zeros(size, bool),
            min_bounds=np.empty((size, span_blocks + BLOCK_SIZE), np.int32),
            bounds=np.empty((size, (span_blocks | 1) * BLOCK_SIZE), np.int32),  # Odd, to spread over the cache sets.
            partial_bounds=np.empty((size, BLOCK_SIZE), np.int32),
            candidates=np.empty(span_blocks * BLOCK_SIZE, np.int32),
        )
        _search_queries(index, batch, spans, *query_range)

    size = n_queries
    if n_queries * index.blocks.size >= 2**20:  # A few tasks for each thread, unless that leaves batches short.
        size = max(-(-n_queries // (4 * n_threads)), min(MAX_BATCH_SIZE, -(-n_queries // n_threads)))
    size = min(size, MAX_TASK_COMPARISONS // index.blocks.size)
    parallel_map(search_range, split_range(n_queries, max(size, 1)), n_threads)
    return result


def _plan_spans(n_rows: int) -> IntArray:
    """Return row ranges in a scattered order, since in a sorted table each would be nearer than the last."""
    spans = split_range(n_rows, MAX_SPAN_BLOCKS * BLOCK_SIZE)
    stride = next(step for step in range(int(len(spans) * 0.618), len(spans) + 2) if gcd(step, len(spans)) == 1)
    return np.array([spans[step * stride % len(spans)] for step in range(len(spans))])


@kernel
def _search_queries(index: SearchIndex, batch: _Batch, spans: IntArray, start_query: int, stop_query: int) -> None:
    """With a k-d tree, each query scans the leaves that may hold a neighbor. Without, each batch scans `spans`."""
    nodes, node_bounds = stack_array(np.int64, MAX_STACK_DEPTH), stack_array(np.int64, MAX_STACK_DEPTH)
    for first_query in range(start_query, stop_query, len(batch.encoded)):
        size = min(len(batch.encoded), stop_query - first_query)
        for member in range(size):
            encoded, plans = batch.encoded[member], batch.plans[member]
            fraction = encode_query(index.metric, index.quantizer, batch.queries, first_query + member, encoded, plans)
            batch.max_bounds[member], batch.missing_fractions[member], batch.penalties[member] = MAX_BOUND, fraction, 0
        nodes[0], node_bounds[0], depth, step, start, stop = 1, 0, 1, 0, 0, 0
        n_scanned = 0 if index.has_missing else 2 * MAX_SPAN_BLOCKS
        while True:
            if start >= stop and len(index.starts) > 2:
                leaf, depth = _pop_leaf(index, batch, nodes, node_bounds, depth)
                if leaf == NO_LEAF:
                    break
                start, stop = index.starts[leaf], index.starts[leaf + 1]
            elif start >= stop:
                if step == len(spans):
                    break
                start, stop, step = spans[step, 0], spans[step, 1], step + 1
            first_block = start // BLOCK_SIZE
            # With missing values, a bound is only as tight as the k-th distance so far, so the first spans are short.
            n_blocks = min((stop + BLOCK_SIZE - 1) // BLOCK_SIZE - first_block, MAX_SPAN_BLOCKS, 1 + n_scanned // 2)
            for slot in range(n_blocks):
                first_row = (first_block + slot) * BLOCK_SIZE
                _fill_bounds(index, batch, size, first_block + slot, slot, (start - first_row, stop - first_row))
            for member in range(size):
                if batch.has_candidates[unsigned(member)]:
                    _refine_span(index, batch, member, first_query + member, first_block * BLOCK_SIZE, n_blocks)
            start, n_scanned = (first_block + n_blocks) * BLOCK_SIZE, n_scanned + n_blocks
        for query in range(first_query, first_query + size):
            _sort_heap(batch.result.distances[query], batch.result.rows[query], index.metric.p)


@inlined
def _pop_leaf(index: SearchIndex, batch: _Batch, nodes: IntArray, bounds: IntArray, depth: int) -> tuple[int, int]:
    """Continue a depth-first search, nearer child first. Return the next leaf, and the stack's new depth."""
    n_leaves, encoded = len(index.starts) - 1, batch.encoded[0]
    while depth:
        depth -= 1
        node = nodes[depth]
        if batch.missing_fractions[0]:  # The penalty may have fallen since.
            bounds[depth] = compute_box_bound(index.quantizer, encoded, index.boxes, node)
        if bounds[depth] > batch.max_bounds[0]:
            continue
        if node >= n_leaves:
            return node - n_leaves, depth
        left = compute_box_bound(index.quantizer, encoded, index.boxes, 2 * node)
        right = compute_box_bound(index.quantizer, encoded, index.boxes, 2 * node + 1)
        nodes[depth], bounds[depth] = 2 * node + (left <= right), max(left, right)
        nodes[depth + 1], bounds[depth + 1] = 2 * node + (left > right), min(left, right)
        depth += 2
    return NO_LEAF, 0


@inlined
def _fill_bounds(
    index: SearchIndex, batch: _Batch, size: int, block: int, slot: int, lane_range: tuple[int, int]
) -> None:
    """Write one block's minimum bound for each member, and all its bounds if it has a candidate."""
    n_bands = batch.plans.shape[1]
    for band in range(n_bands):
        for member in range(size):
            plan = batch.plans[unsigned(member), unsigned(band)]
            bounds = compute_band_bounds(index.blocks, index.norms, block, band, batch.encoded_pairs, member, plan)
            if n_bands > 1:
                bounds >>= index.quantizer.shift
                bounds = bounds + load(batch.partial_bounds, member * BLOCK_SIZE, BLOCK_SIZE) if band else bounds
                if band + 1 < n_bands:
                    store(batch.partial_bounds, member * BLOCK_SIZE, bounds)
                    continue
            min_bound = reduce_min(bounds)
            if min_bound <= batch.max_bounds[unsigned(member)]:
                if lane_range[0] > 0 or lane_range[1] < BLOCK_SIZE:
                    bounds |= load(OUTSIDE_BLOCK, BLOCK_SIZE - max(lane_range[0], 0), BLOCK_SIZE)
                    bounds |= load(OUTSIDE_BLOCK, 2 * BLOCK_SIZE - min(lane_range[1], BLOCK_SIZE), BLOCK_SIZE)
                    min_bound = reduce_min(bounds)
                store(batch.bounds, member * batch.bounds.shape[1] + slot * BLOCK_SIZE, bounds)
                batch.has_candidates[unsigned(member)] = True
            batch.min_bounds[unsigned(member), unsigned(slot)] = min_bound


@inlined
def _refine_span(index: SearchIndex, batch: _Batch, member: int, query: int, start: int, n_blocks: int) -> None:
    """Measure about k candidates with the lowest bounds, and then those that the new k-th distance does not reject."""
    min_bounds, bounds, heap = batch.min_bounds[member], batch.bounds[member], batch.result.distances[query]
    limit, worst, distance, k = batch.max_bounds[member], heap[0], np.inf, len(heap)
    store(min_bounds, n_blocks, splat(np.int32(MAX_BOUND + 1), BLOCK_SIZE))
    lower, upper = -1, limit
    if n_blocks >= 2 * k:  # Few blocks hold two of the k lowest bounds.
        upper = _find_threshold(min_bounds, n_blocks, limit, k)
    elif limit == MAX_BOUND:
        upper = _find_threshold(bounds, n_blocks * BLOCK_SIZE, limit, k)
    while lower < upper:
        for candidate in range(_list_candidates(index, batch, member, start, n_blocks, lower, upper)):
            offset = unsigned(batch.candidates[unsigned(candidate)])
            if bounds[offset] <= limit:
                _push_candidate(index, batch, query, index.order[unsigned(start) + offset])
            if heap[0] < worst:
                worst, distance = heap[0], take_root(heap[0], index.metric.p)
                # These bounds include the penalty of an earlier, larger distance.
                excess = batch.missing_fractions[member] * max(batch.penalties[member] ** 2 - distance**2, 0.0)
                limit = compute_max_bound(index.quantizer, np.sqrt(distance**2 + excess))
        lower, upper = upper, limit
    batch.has_candidates[member] = False
    if distance < np.inf:
        batch.max_bounds[member], batch.penalties[member] = compute_max_bound(index.quantizer, distance), distance
        if batch.missing_fractions[member]:
            set_missing_penalty(index.quantizer, batch.encoded[member], distance)


@subroutine
def _find_threshold(bounds: IntArray, n_bounds: int, limit: int, count: int) -> int:
    """Return a value that `count` or a few more of `bounds` do not exceed, or `limit` if that is lower."""
    lo, hi, middle = -1, limit, limit
    while hi - lo > 1:
        counts = splat(np.int32(0), BLOCK_SIZE)
        for offset in range(0, n_bounds, BLOCK_SIZE):
            counts += convert(load(bounds, offset, BLOCK_SIZE) <= middle, np.int32)
        excess = reduce_sum(counts) - count
        if 0 <= excess <= count >> 3:
            return middle
        lo, hi = middle if excess < 0 else lo, hi if excess < 0 else middle
        middle = (lo + hi) >> 1
    return hi


@inlined
def _list_candidates(
    index: SearchIndex, batch: _Batch, member: int, start: int, n_blocks: int, lower: int, upper: int
) -> int:
    """Fill `batch.candidates` with the rows whose bound is above `lower` and at most `upper`. Return their count."""
    count, width = 0, index.metric.width
    for first_slot in range(0, n_blocks, BLOCK_SIZE):
        slots = pack_mask(load(batch.min_bounds[member], first_slot, BLOCK_SIZE) <= upper)
        while slots:
            offset = (first_slot + count_trailing_zeros(slots)) * BLOCK_SIZE
            bounds = load(batch.bounds[member], offset, BLOCK_SIZE)
            lanes = pack_mask((bounds > lower) & (bounds <= upper))
            while lanes:
                batch.candidates[unsigned(count)] = candidate = offset + count_trailing_zeros(lanes)
                first_value = index.order[unsigned(start + candidate)] * width
                for column in range(0, min(width, PREFETCHED_VALUES), VALUES_PER_LINE):
                    prefetch(index.rows, first_value + column)
                count, lanes = count + 1, lanes & (lanes - 1)
            slots &= slots - 1
    return count


@inlined
def _push_candidate(index: SearchIndex, batch: _Batch, query: int, row: int) -> None:
    exclusions, result, powered = batch.exclusions, batch.result, np.nan
    if len(exclusions.ranks) and exclusions.ranges[query, 0] <= exclusions.ranks[row] <= exclusions.ranges[query, 1]:
        return
    if index.metric.p == 2 and not index.has_missing:
        powered = compute_squared_distance(index.metric, index.rows, row, batch.queries, query)
    if powered != powered:
        powered = compute_powered_distance(index.metric, index.rows, row, batch.queries, query)
    heap, rows, tied_votes = result.distances[query], result.rows[query], result.tied_votes[query]
    worst, worst_row = heap[0], rows[0]
    if powered > worst:
        return
    if _is_nearer(powered, row, worst, worst_row):
        _replace_heap_root(heap, rows, len(heap), powered, row)
        row = worst_row
    if heap[0] < worst:
        for entry in range(len(tied_votes)):
            tied_votes[entry] = 0.0
    elif row != NO_ROW and batch.targets.n_classes:
        add_vote(batch.targets, row, 1.0, tied_votes)
        tied_votes[-1] += 1


@inlined
def add_vote(targets: NeighborTargets, row: int, factor: float, totals: FloatArray) -> None:
    """Add a row's vote to `totals`: a weight for each class, and then a weighted sum for each target."""
    weight = factor * targets.weights[row] if len(targets.weights) else factor
    totals[targets.classes[row]] += weight
    for target in range(targets.values.shape[1]):
        totals[targets.n_classes + target] += weight * targets.values[row, target]


@inlined
def _is_nearer(distance: float, row: int, other_distance: float, other_row: int) -> bool:
    return (distance < other_distance) | ((distance == other_distance) & (row < other_row))


@subroutine
def _replace_heap_root(heap: FloatArray, rows: IntArray, size: int, distance: float, row: int) -> None:
    parent, child = 0, 1
    while child < size:
        if child + 1 < size:
            child += _is_nearer(heap[child], rows[child], heap[child + 1], rows[child + 1])
        if not _is_nearer(distance, row, heap[child], rows[child]):
            break
        heap[parent], rows[parent] = heap[child], rows[child]
        parent, child = child, 2 * child + 1
    heap[parent], rows[parent] = distance, row


@subroutine
def _sort_heap(heap: FloatArray, rows: IntArray, p: float) -> None:
    """Sort a max-heap of powered distances, and take their roots."""
    for last in range(len(heap) - 1, -1, -1):
        farthest, farthest_row = heap[0], rows[0]
        _replace_heap_root(heap, rows, last, heap[last], rows[last])
        heap[last], rows[last] = take_root(farthest, p), farthest_row
