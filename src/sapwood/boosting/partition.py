"""Applying splits: each shard partitions a node's rows between its children.

A node's span is filled from both ends, so one pass suffices, with no counting and no copy back.
"""

import numpy as np

from sapwood.boosting.layout import DENSE, ROW_MAJOR_ONLY, Layout
from sapwood.boosting.state import NONE, SAMPLED, UNSAMPLED, Plan, Rows
from sapwood.runtime.intrinsics import stack_array
from sapwood.runtime.jit import subroutine, unsigned
from sapwood.runtime.simd import BLOCK_ROWS, LANES, convert, load, pack_mask, reinterpret, store
from sapwood.trees.binning import SET_BYTES, is_in_set
from sapwood.trees.partition import partition_vector


@subroutine
def _densify_column(layout: Layout, column: int, start: int, stop: int, bins: np.ndarray) -> None:
    """Expand a sparse column into `bins`, for one shard's rows."""
    default_bin, sparse = np.uint8(layout.columns[column].default_bin), layout.columns[column].position
    for row in range(unsigned(start), unsigned(stop)):
        bins[row] = default_bin
    for entry in range(layout.column_starts[sparse], layout.column_starts[sparse + 1]):
        if start <= layout.column_rows[entry] < stop:
            bins[layout.column_rows[entry]] = layout.column_bins[entry]


@subroutine
def apply_splits(layout: Layout, rows: Rows, plan: Plan, shard: int, densified_column: np.ndarray) -> None:
    """Move the rows of each node in the batch to its children."""
    spans, leaves, gathered = rows.spans[shard], rows.leaves, stack_array(np.uint8, BLOCK_ROWS)
    for position in range(plan.status[0].n_batch):
        parent = plan.batch[position]
        node = plan.nodes[plan.status[0].first_node + parent]
        if node.is_last_split and plan.settings[0].scans_leaves:
            continue
        column, stride = layout.columns[node.column], unsigned(1)
        if column.default_bin != DENSE:
            bins = densified_column
            _densify_column(layout, node.column, rows.shard_starts[shard], rows.shard_starts[shard + 1], bins)
        elif column.position == ROW_MAJOR_ONLY:
            block = layout.blocks[column.block]
            bins = layout.by_row[block.first_byte + column.byte :]
            stride = unsigned(block.row_bytes)
        else:
            bins = layout.by_column[column.position]
        source, destination = rows.order[node.depth & 1], rows.order[1 - (node.depth & 1)]
        right_bins, left = reinterpret(load(node.right_bins, 0, 4), np.uint8), node.left
        for field in range(SAMPLED, UNSAMPLED + 1, UNSAMPLED):
            start, stop = spans[parent, field], spans[parent, field + 1]
            front, back, first = start, stop, start
            while first < stop:
                n_rows = (stop - first - 1) % BLOCK_ROWS + 1  # Remainder first, to leave whole vectors.
                for index in range(unsigned(first), unsigned(first + n_rows)):
                    gathered[index - unsigned(first)] = bins[source[index] * stride]
                for index in range(0, n_rows, SET_BYTES):
                    store(gathered, index, convert(is_in_set(right_bins, load(gathered, index, SET_BYTES)), np.uint8))
                if node.is_last_split:
                    for index in range(unsigned(first), unsigned(first + n_rows)):
                        leaves[source[index]] = left + gathered[index - unsigned(first)]
                else:
                    for index in range(n_rows % LANES):
                        destination[front] = destination[back - 1] = source[first + index]
                        front, back = front + 1 - gathered[index], back - gathered[index]
                    for index in range(n_rows % LANES, n_rows, LANES):
                        goes_left = pack_mask(load(gathered, index, LANES) == 0)
                        front, back = partition_vector(
                            destination, front, back, load(source, first + index, LANES), goes_left
                        )
                first += n_rows
            spans[left, field], spans[left, field + 1] = start, front
            spans[left + 1, field], spans[left + 1, field + 1] = front, stop


@subroutine
def mark_leaves(rows: Rows, plan: Plan, shard: int) -> None:
    """Record the leaf of each row for which `apply_splits` has not."""
    status, spans, leaves = plan.status[0], rows.spans[shard], rows.leaves
    for leaf in range(status.n_nodes):
        node = plan.nodes[status.first_node + leaf]
        if node.left == NONE and not node.is_marked:
            order = rows.order[node.depth & 1]
            for field in range(SAMPLED, UNSAMPLED + 1, UNSAMPLED):
                for index in range(unsigned(spans[leaf, field]), unsigned(spans[leaf, field + 1])):
                    leaves[order[index]] = leaf
