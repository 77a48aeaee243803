"""The search index: quantized rows in blocks and, if it would prune, a k-d tree over them.

The tree is complete, with the children of node i at 2i and 2i + 1. Its splits come from a sample; each node then
gets the exact bounding box of its rows, so the splits affect only speed. Without a tree there is one leaf.
"""

from typing import NamedTuple

import numpy as np

from sapwood.neighbors.distance import PackedMetric
from sapwood.neighbors.lower_bound import (
    BAND_PAIRS,
    BLOCK_SIZE,
    MISSING,
    Quantizer,
    create_quantizer,
    fill_blocks,
    quantize_rows,
)
from sapwood.runtime.arrays import allocate_aligned, round_up
from sapwood.runtime.jit import kernel, unsigned
from sapwood.runtime.simd import LANES
from sapwood.runtime.threads import parallel_map, split_range_for_threads
from sapwood.runtime.types import FloatArray, IntArray

LEAF_SIZE, SAMPLE_SIZE_PER_LEAF = 256, 8
MIN_LEAVES, MAX_DEEP_CATEGORIES = 16, 32


class SearchIndex(NamedTuple):
    metric: PackedMetric
    quantizer: Quantizer
    has_missing: bool
    rows: np.ndarray  # As returned by `MetricSpace.pack`.
    order: np.ndarray  # The row at each position in the blocks.
    blocks: np.ndarray
    norms: np.ndarray  # Blocks x bands x rows: the sums of the squared codes.
    starts: np.ndarray  # The position at which each leaf starts.
    boxes: np.ndarray  # Nodes x (min, max) x columns, padded to whole vectors.


def build_index(metric: PackedMetric, rows: np.ndarray, n_rows: int, n_threads: int) -> SearchIndex:
    quantizer = create_quantizer(metric)
    row_ranges = split_range_for_threads(n_rows, metric.width, n_threads, BLOCK_SIZE)
    codes = np.zeros((n_rows, round_up(max(metric.width, 1), 2)), np.int16)

    def quantize_range(row_range: tuple[int, int]) -> IntArray:
        max_codes = np.zeros_like(quantizer.max_codes)
        quantize_rows(metric, quantizer, rows, row_range[0], codes[slice(*row_range)], max_codes)
        return max_codes

    quantizer = quantizer._replace(max_codes=np.stack(parallel_map(quantize_range, row_ranges, n_threads)).max(axis=0))
    n_leaves = 1 << (n_rows // LEAF_SIZE).bit_length()
    sample = codes[:: LEAF_SIZE // SAMPLE_SIZE_PER_LEAF]
    # Different categories are a whole range apart, however close their codes are.
    category_scales = np.where(quantizer.cutoffs == 0, quantizer.scales, 0)[: codes.shape[1]]
    if n_leaves >= MIN_LEAVES and _would_prune(sample, quantizer, n_leaves):
        order, starts = _sort_into_leaves(codes, sample.copy(), category_scales, n_leaves, n_threads)
    else:
        order, starts = np.arange(n_rows), np.array([0, n_rows])
    blocks = allocate_aligned((-(-n_rows // BLOCK_SIZE), codes.shape[1] // 2, BLOCK_SIZE), np.int32)
    norms = allocate_aligned((len(blocks), -(-blocks.shape[1] // BAND_PAIRS), BLOCK_SIZE), np.int32)
    parallel_map(lambda span: fill_blocks(codes.view(np.int32), order, *span, blocks, norms), row_ranges, n_threads)
    boxes = np.zeros((2 * (len(starts) - 1), 2, round_up(codes.shape[1], LANES)), np.int16)
    if len(starts) > 2:
        _fill_boxes(blocks.view(np.int16), starts, boxes)
    return SearchIndex(
        metric, quantizer, bool(quantizer.max_codes.max() == MISSING), rows, order, blocks, norms, starts, boxes
    )


def _would_prune(sample: np.ndarray, quantizer: Quantizer, n_leaves: int) -> bool:
    """A tree helps if it is deep enough to split on every informative column. A mostly missing one counts for less."""
    sample, width = sample[:: 1 + len(sample) // 512].astype(float), sample.shape[1]
    first, second = sample[: len(sample) // 2], sample[len(sample) - len(sample) // 2 :]
    scales, diffs = quantizer.scales[:width], first - second
    diffs = np.where((first == MISSING) != (second == MISSING), scales / 2, diffs)
    variances = (np.where(quantizer.cutoffs[:width] == 0, (diffs != 0) * scales, diffs) ** 2).mean(axis=0)
    order = variances.argsort()
    informative = order[np.cumsum(variances[order]) > 0.01 * variances.sum()]
    n_dimensions = np.minimum(1.5 * (sample[:, informative] != MISSING).mean(axis=0), 1).sum()
    return bool(0 < n_dimensions <= n_leaves.bit_length() - 2)


def _sort_into_leaves(
    codes: np.ndarray, sample: np.ndarray, category_scales: np.ndarray, n_leaves: int, n_threads: int
) -> tuple[np.ndarray, np.ndarray]:
    splits, leaves = np.zeros((n_leaves, 2), np.int32), np.empty(len(codes), np.int32)
    nodes, sums = np.ones(len(sample), np.int64), np.zeros((n_leaves, 3, codes.shape[1]))
    _choose_splits(sample, category_scales, splits, nodes, sums)
    row_ranges = split_range_for_threads(len(codes), n_leaves.bit_length(), n_threads, BLOCK_SIZE)
    parallel_map(lambda row_range: _find_leaves(codes, splits, *row_range, leaves), row_ranges, n_threads)
    order, starts = np.empty(len(codes), np.int64), np.zeros(n_leaves + 2, np.int64)
    _sort_by_leaf(leaves, starts, order)
    return order, starts[:-1]


@kernel
def _choose_splits(
    sample: IntArray, category_scales: FloatArray, splits: IntArray, nodes: IntArray, sums: FloatArray
) -> None:
    """Split each node's highest-variance column at its mean, which separates codes however many are equal.

    A high-cardinality column would win at every depth, so it is eligible only in the top third of the tree.
    """
    n_nodes = 1
    while n_nodes < len(splits):
        for row in range(len(sample)):
            node = unsigned(nodes[row])
            for column in range(sample.shape[1]):
                code = float(sample[row, column])
                sums[node, 0, column] += 1
                sums[node, 1, column] += code
                sums[node, 2, column] += code * code
        for node in range(n_nodes, 2 * n_nodes):
            max_variance = 0.0
            for column in range(sample.shape[1]):
                mean = sums[node, 1, column] / max(sums[node, 0, column], 1)
                variance = sums[node, 2, column] / max(sums[node, 0, column], 1) - mean * mean
                if category_scales[column]:
                    is_excluded = variance > MAX_DEEP_CATEGORIES**2 / 12 and n_nodes**3 > len(splits)
                    variance = 0.0 if is_excluded else min(variance, 0.25) * category_scales[column] ** 2
                if variance > max_variance:
                    max_variance, splits[node, 0], splits[node, 1] = variance, column, int(np.floor(mean))
        for row in range(len(sample)):
            node = nodes[row]
            nodes[row] = 2 * node + (sample[row, splits[node, 0]] > splits[node, 1])
        n_nodes *= 2


@kernel
def _find_leaves(codes: IntArray, splits: IntArray, start: int, stop: int, leaves: IntArray) -> None:
    """Advance a block of rows one depth at a time, so that consecutive loads are independent."""
    for block_start in range(start, stop, BLOCK_SIZE):
        end, n_nodes = min(block_start + BLOCK_SIZE, stop), 1
        for row in range(block_start, end):
            leaves[unsigned(row)] = 1
        while n_nodes < len(splits):
            for row in range(block_start, end):
                node = unsigned(leaves[unsigned(row)])
                goes_right = codes[unsigned(row), unsigned(splits[node, 0])] > splits[node, 1]
                leaves[unsigned(row)] = node + node + goes_right
            n_nodes *= 2
        for row in range(block_start, end):
            leaves[unsigned(row)] -= len(splits)


@kernel
def _sort_by_leaf(leaves: IntArray, starts: IntArray, order: IntArray) -> None:
    for leaf in leaves:
        starts[unsigned(leaf + 2)] += 1
    for leaf in range(2, len(starts)):
        starts[leaf] += starts[leaf - 1]
    for row in range(len(leaves)):
        slot = unsigned(leaves[row] + 1)
        order[unsigned(starts[slot])] = row
        starts[slot] += 1


@kernel
def _fill_boxes(blocks: IntArray, starts: IntArray, boxes: IntArray) -> None:
    n_leaves = len(starts) - 1
    for node in range(2 * n_leaves - 1, 0, -1):
        for column in range(2 * blocks.shape[1]):
            if node < n_leaves:
                lo = min(boxes[2 * node, 0, column], boxes[2 * node + 1, 0, column])
                hi = max(boxes[2 * node, 1, column], boxes[2 * node + 1, 1, column])
            else:
                lo, hi = np.int16(MISSING), np.int16(-MISSING)
                for position in range(starts[node - n_leaves], starts[node - n_leaves + 1]):
                    block, lane = unsigned(position // BLOCK_SIZE), unsigned(2 * (position % BLOCK_SIZE) + (column & 1))
                    code = blocks[block, unsigned(column >> 1), lane]
                    lo, hi = min(lo, code), max(hi, code)
            boxes[node, 0, column], boxes[node, 1, column] = lo, hi
