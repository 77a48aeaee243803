"""Building a node's histogram from its rows, and its sibling's by subtraction."""

import numpy as np

from sapwood.boosting.gradients import MAX_LOAD, compute_load, unpack_gradient, unpack_hessian
from sapwood.boosting.layout import COUNTER_STRIDE, DENSE, GROUP_SIZE, MAX_GROUPS, Layout
from sapwood.boosting.state import LOAD, LOCK, N_ADDED, N_PARTS_DONE, PREFETCH_ROWS, SAMPLED, Histograms, Plan, Rows
from sapwood.runtime.intrinsics import prefetch
from sapwood.runtime.jit import inlined, subroutine, unsigned
from sapwood.runtime.simd import LANES, Vector, extract_lane, load, prefix_sum, reduce_sum, reinterpret, splat, store
from sapwood.runtime.task_queue import acquire_lock, atomic_add, release_lock
from sapwood.runtime.types import Record


@subroutine
def _add_dense_rows(
    bins: np.ndarray,
    block: Record,
    byte_mask: int,
    packed: np.ndarray,
    order: np.ndarray,
    index: int,
    stop: int,
    held_load: int,
    counters: np.ndarray,
) -> tuple[int, int]:
    """Add the bytes in `byte_mask` of rows until they end or the counters are full. Return the index and the load."""
    row_bytes = block.row_bytes
    while index < stop and held_load <= MAX_LOAD:
        # Below the root, rows are scattered, and memory latency dominates.
        next_row = order[unsigned(index + PREFETCH_ROWS)]
        prefetch(bins, next_row * row_bytes)
        prefetch(bins, next_row * row_bytes + row_bytes - 1)
        prefetch(packed, next_row)
        row = order[unsigned(index)]
        first_byte, addend = row * row_bytes, packed[row]
        for group in range(MAX_GROUPS):  # Constant bounds let LLVM unroll both loops.
            if group * GROUP_SIZE == row_bytes:
                break
            # One load and three shifts, since the additions saturate the load units.
            word = extract_lane(reinterpret(load(bins, first_byte + group * GROUP_SIZE, GROUP_SIZE), np.uint32), 0)
            for byte in range(GROUP_SIZE):
                position = group * GROUP_SIZE + byte
                if byte_mask >> position & 1:
                    counters[unsigned(position * COUNTER_STRIDE + (word >> 8 * byte & 255))] += addend
        held_load += compute_load(addend)
        index += 1
    return index, held_load


@subroutine
def _add_sparse_rows(
    layout: Layout, packed: np.ndarray, order: np.ndarray, index: int, stop: int, held_load: int, counters: np.ndarray
) -> tuple[int, int, int]:
    """Like `_add_dense_rows`, and also return the sum of the rows."""
    starts, row_counters, total = layout.row_starts, layout.row_counters, 0
    while index < stop and held_load <= MAX_LOAD:
        row = order[unsigned(index)]
        addend = packed[row]
        for entry in range(unsigned(starts[row]), unsigned(starts[row + 1])):
            counters[row_counters[entry]] += addend
        total += addend
        held_load += compute_load(addend)
        index += 1
    return index, held_load, total


@inlined
def _unbundle_counters(columns: np.ndarray, byte_mask: int, counters: np.ndarray) -> None:
    """Sum the counters of shared bytes by each column's bin, eliminating the most significant column first."""
    for index in range(len(columns) - 1, -1, -1):
        column = columns[index]
        first, multiplier = unsigned(column.byte * COUNTER_STRIDE), unsigned(column.multiplier)
        for bin_index in range(unsigned(column.n_bins if multiplier > 1 and byte_mask >> column.byte & 1 else 0)):
            total, source = 0, first + bin_index * multiplier
            for offset in range(multiplier):
                addend, counters[source + offset] = counters[source + offset], 0
                counters[first + offset] += addend
                total += addend
            counters[unsigned(column.first_counter) + bin_index] = total


@inlined
def _accumulate_sums(sums: np.ndarray, index: int, addends: Vector, is_first: bool) -> None:
    store(sums, index, addends if is_first else addends + load(sums, index, LANES))


@subroutine
def _flush_counters(
    columns: np.ndarray,
    byte_mask: int,
    counters: np.ndarray,
    total: int,
    node: Record,
    sums: np.ndarray,
    is_first: bool,
) -> None:
    """Move the counters to a node's histogram, as cumulative sums along each column."""
    plane, slot_start, is_wide = sums.size // 3, node.slot * sums.shape[2], node.is_wide
    for column in columns:
        if not byte_mask >> column.byte & 1:
            continue
        first_counter, first_bin = column.first_counter, slot_start + column.first_bin
        if column.default_bin != DENSE:
            entry_sums = splat(0, LANES)
            for offset in range(0, column.n_bins, LANES):
                entry_sums += load(counters, first_counter + offset, LANES)
            counters[first_counter + column.default_bin] += total - reduce_sum(entry_sums)
        carry = splat(0, LANES)
        for offset in range(0, column.n_bins, LANES):
            vector_sums = prefix_sum(load(counters, first_counter + offset, LANES))
            store(counters, first_counter + offset, splat(0, LANES))
            cumulative = vector_sums + carry
            carry += extract_lane(vector_sums, LANES - 1)
            _accumulate_sums(sums, first_bin + offset, cumulative, is_first)
            if is_wide:
                _accumulate_sums(sums, plane + first_bin + offset, unpack_gradient(cumulative), is_first)
                _accumulate_sums(sums, 2 * plane + first_bin + offset, unpack_hessian(cumulative), is_first)


@subroutine
def build_histogram(
    layout: Layout, rows: Rows, plan: Plan, histograms: Histograms, task: Record, counters: np.ndarray
) -> bool:
    """Add some shards' rows to one block of a job's histogram. Return whether that completed the block."""
    job, block = plan.jobs[task.job], layout.blocks[task.block]
    node, merge = plan.nodes[plan.status[0].first_node + job.node], histograms.merges[task.job, task.block]
    order, columns = rows.order[node.depth & 1], layout.columns[block.first_column : block.end_column]
    shard, held_load, total, n_stripes = task.part, 0, 0, min(job.n_parts, len(merge))
    index = rows.spans[shard, job.node, SAMPLED]
    byte_mask = 0  # The sparse block's columns all count as byte 0, and are always added.
    for column in range(block.first_column, block.end_column):
        byte_mask |= np.int64(plan.tree_columns[column] or not block.row_bytes) << layout.columns[column].byte
    while shard < len(rows.spans):
        stop = rows.spans[shard, job.node, SAMPLED + 1]
        if block.row_bytes:
            bins = layout.by_row[block.first_byte :]
            index, held_load = _add_dense_rows(
                bins, block, byte_mask, rows.packed, order, index, stop, held_load, counters
            )
        else:
            index, held_load, added = _add_sparse_rows(layout, rows.packed, order, index, stop, held_load, counters)
            total += added
        if index == stop:
            shard += job.n_parts
            if shard < len(rows.spans):
                index = rows.spans[shard, job.node, SAMPLED]
        if held_load > MAX_LOAD or shard >= len(rows.spans):
            _unbundle_counters(columns, byte_mask, counters)
            for step in range(n_stripes):  # Threads start at different stripes, so they seldom wait for a lock.
                stripe = (task.part + step) % n_stripes
                striped = columns[stripe * len(columns) // n_stripes : (stripe + 1) * len(columns) // n_stripes]
                acquire_lock(merge[stripe], LOCK)
                is_first = merge[stripe, N_ADDED] == 0
                _flush_counters(striped, byte_mask, counters, total, node, histograms.sums, is_first)
                merge[stripe, N_ADDED] += 1
                merge[stripe, LOAD] += held_load
                release_lock(merge[stripe], LOCK)
            held_load = total = 0
    if atomic_add(merge[0], N_PARTS_DONE, 1) + 1 < job.n_parts:
        return False
    if task.block == 0:
        node.load = merge[0, LOAD]
    for stripe in range(n_stripes):
        merge[stripe, N_ADDED] = merge[stripe, N_PARTS_DONE] = merge[stripe, LOAD] = 0
    return True


@subroutine
def subtract_histogram(sums: np.ndarray, column: Record, node: Record, sibling: Record) -> None:
    """Convert one column of the parent's histogram, which is in the sibling's slot, to the sibling's."""
    for plane in range(3 if sibling.is_wide else 1):
        node_start = (plane * sums.shape[1] + node.slot) * sums.shape[2] + column.first_bin
        sibling_start = (plane * sums.shape[1] + sibling.slot) * sums.shape[2] + column.first_bin
        for offset in range(0, column.n_bins, LANES):
            store(
                sums,
                sibling_start + offset,
                load(sums, sibling_start + offset, LANES) - load(sums, node_start + offset, LANES),
            )
