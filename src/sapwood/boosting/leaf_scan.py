"""Finding every row's leaf in a small tree, by applying each split to a vector of rows.

That is cheaper than partitioning the rows that no histogram needs. Each row holds a one-byte *label*: 0 at the root.
A left child keeps its parent's label, and the right child of split number n takes n + 1.
"""

import numpy as np

from sapwood.boosting.layout import Layout
from sapwood.boosting.state import NONE, Plan, Rows
from sapwood.runtime.arrays import CACHE_LINE
from sapwood.runtime.intrinsics import prefetch, stack_array
from sapwood.runtime.jit import subroutine, unsigned
from sapwood.runtime.simd import LANES, gather, load, reinterpret, splat, store, where
from sapwood.trees.binning import SET_BYTES, is_in_set

MAX_LEAVES = 256
SCAN_ROWS = 256  # Their labels stay in registers.


def can_scan_leaves(layout: Layout, max_leaves: int) -> bool:
    column_count, row_count = layout.by_column.shape
    return max_leaves <= MAX_LEAVES and column_count == len(layout.columns) and row_count >= SCAN_ROWS


@subroutine
def scan_leaves(layout: Layout, rows: Rows, plan: Plan, shard: int) -> None:
    status, by_column, leaves = plan.status[0], layout.by_column, rows.leaves
    nodes, n_splits = plan.nodes[status.first_node :], status.n_nodes >> 1
    label_nodes, node_labels = stack_array(np.uint32, MAX_LEAVES), stack_array(np.uint8, 512)
    parents, starts = stack_array(np.int64, MAX_LEAVES), stack_array(np.int64, MAX_LEAVES)
    sources, shifts = stack_array(np.uint8, MAX_LEAVES), stack_array(np.uint8, MAX_LEAVES)
    thresholds, row_labels = stack_array(np.int8, MAX_LEAVES), stack_array(np.uint8, SCAN_ROWS)
    label_nodes[0] = node_labels[0] = 0
    for split in range(n_splits):
        left = 2 * split + 1
        parent = nodes[left].parent
        node, column = nodes[parent], layout.columns[nodes[parent].column]
        sources[split] = node_labels[left] = node_labels[parent]
        node_labels[left + 1], label_nodes[node_labels[left]], label_nodes[split + 1] = split + 1, left, left + 1
        parents[split], starts[split] = parent if column.is_categorical else NONE, column.position * by_column.shape[1]
        # The shift makes the comparison signed, and wraps the bin of missing values around if they go right.
        shifts[split] = 128 - np.int64(node.right_bins[0] & np.uint64(1))
        thresholds[split] = node.last_left_bin + shifts[split]
    for block_start in range(rows.shard_starts[shard], rows.shard_starts[shard + 1], SCAN_ROWS):
        first_row, labels = min(block_start, len(leaves) - SCAN_ROWS), splat(np.uint8(0), SCAN_ROWS)
        for split in range(unsigned(n_splits)):
            start, label = starts[split] + first_row, np.uint8(split + 1)
            if parents[split] == NONE:
                for offset in range(SCAN_ROWS, 2 * SCAN_ROWS, CACHE_LINE):
                    prefetch(by_column, start + offset)
                goes_right = reinterpret(load(by_column, start, SCAN_ROWS) + shifts[split], np.int8) > thresholds[split]
                labels = where(goes_right & (labels == sources[split]), label, labels)
            else:
                right_bins = reinterpret(load(nodes[parents[split]].right_bins, 0, 4), np.uint8)
                store(row_labels, 0, labels)
                for offset in range(0, SCAN_ROWS, SET_BYTES):
                    held = load(row_labels, offset, SET_BYTES)
                    is_member = is_in_set(right_bins, load(by_column, start + offset, SET_BYTES))
                    store(row_labels, offset, where(is_member & (held == sources[split]), label, held))
                labels = load(row_labels, 0, SCAN_ROWS)
        store(row_labels, 0, labels)
        for row in range(block_start, min(block_start + SCAN_ROWS, rows.shard_starts[shard + 1]), LANES):
            store(leaves, row, gather(label_nodes, row_labels, row - first_row, LANES))
