"""The kernels that finish a tree: route every row to its leaf, sum the derivatives there, and set the values."""

import numpy as np
from numba import cuda

from sapwood.boosting.cuda.partition import LEFT_SHIFT, choose_side
from sapwood.boosting.cuda.state import BLOCK_THREADS, DeviceLayout, Workspace, int64
from sapwood.boosting.cuda.threads import get_grid_index, get_grid_size, get_thread_index
from sapwood.boosting.grower import end_tree, plan_tree
from sapwood.boosting.leaf_values import apply_bounds, compute_residual_key, compute_value
from sapwood.boosting.state import NONE, PACK_GRADIENTS, RADIX, ROW_COUNT, GrowerState, Plan, Reports, Rows
from sapwood.runtime.simd_math import round_to_int64

SHARED_NODES = 1024  # A block sums this many nodes in shared memory, and any others in global memory.
PLANE_COUNT = ROW_COUNT + 1


def _find_leaf(words: np.ndarray, nodes: np.ndarray, routes: np.ndarray, row: int) -> np.uint64:
    node_index = np.uint64(0)
    while routes[node_index]:
        route = routes[node_index]
        side = choose_side(words, row, route, nodes[node_index])
        node_index = np.uint64((route >> LEFT_SHIFT & 0xFFFFFFFF) + side)
    return node_index


def _add_int64(halves: np.ndarray, index: np.uint64, addend: int) -> None:
    """Add to an int64 that is held as two uint32, for which shared memory has fast atomics."""
    low = np.uint32(addend)
    carry = np.uint32(cuda.atomic.add(halves, (0, index), low) + low) < low
    cuda.atomic.add(halves, (1, index), np.uint32((addend >> 32) + carry))


def sum_by_leaf(layout: DeviceLayout, rows: Rows, plan: Plan, reports: Reports, workspace: Workspace) -> None:
    """Store every row's leaf, count the tree's rows by leaf, and sum their derivatives at full precision."""
    halves = cuda.shared.array((PLANE_COUNT, 2, SHARED_NODES), np.uint32)
    thread, status = get_thread_index(), plan.status[0]
    nodes, shared_count = plan.nodes[status.first_node :], min(status.n_nodes, SHARED_NODES)
    for position in range(len(plan.values) if status.request == PACK_GRADIENTS else 0):
        scales, sums = plan.scales[status.output + position], reports.leaf_sums[0, position]
        derivatives = rows.derivatives[status.output + position]
        factors = scales.exact_gradient, scales.exact_hessian, 1.0
        for leaf in range(thread, shared_count, BLOCK_THREADS):
            for plane in range(PLANE_COUNT):
                halves[plane, 0, leaf] = halves[plane, 1, leaf] = 0
        cuda.syncthreads()
        for row in range(get_grid_index(), len(rows.weights), get_grid_size()):
            addends = derivatives[row, 0], derivatives[row, 1], np.float32(1)
            leaf_index = (
                np.uint64(rows.leaves[row]) if position else _find_leaf(layout.words, nodes, workspace.routes, row)
            )
            rows.leaves[row] = leaf_index
            if rows.packed[row]:
                for plane in range(PLANE_COUNT):
                    addend = round_to_int64(np.float64(addends[plane]) * factors[plane])
                    if int64(leaf_index) < SHARED_NODES:
                        _add_int64(halves[plane], leaf_index, addend)
                    else:
                        cuda.atomic.add(sums, (leaf_index, plane), addend)
        cuda.syncthreads()
        for leaf in range(thread, shared_count, BLOCK_THREADS):
            for plane in range(PLANE_COUNT):
                total = int64(halves[plane, 1, leaf]) << 32 | int64(halves[plane, 0, leaf])
                if total:
                    cuda.atomic.add(sums, (leaf, plane), total)


def sum_by_digit(rows: Rows, plan: Plan, reports: Reports) -> None:
    """Sum the weights of each leaf's residuals that start with its digits so far, by their next digit."""
    status = plan.status[0]
    scale, shift = plan.scales[status.output].exact_hessian, 24 - 8 * status.digit
    for row in range(get_grid_index(), len(rows.weights) if status.request == PACK_GRADIENTS else 0, get_grid_size()):
        leaf = int64(rows.leaves[row])
        key = (
            compute_residual_key(np.float64(rows.targets[status.output, row]) - rows.scores[status.output, row])
            >> shift
        )
        if rows.packed[row] and key >> 8 == plan.nodes[status.first_node + leaf].digits:
            weight = round_to_int64(np.float64(rows.weights[row]) * scale)
            cuda.atomic.add(reports.digit_weights, (0, leaf, key & 255), weight)


def choose_digits(plan: Plan, reports: Reports) -> None:
    """Extend each leaf's digits by the one at which the weight passes its rank."""
    status = plan.status[0]
    if status.request != PACK_GRADIENTS:
        return
    for index in range(get_thread_index(), status.n_nodes, BLOCK_THREADS):
        node, weights = plan.nodes[status.first_node + index], reports.digit_weights[0, index]
        if node.left != NONE:
            continue
        rank, digit = (
            node.rank if status.digit else int(plan.loss_params[status.output] * reports.leaf_sums[0, 0, index, 1]),
            0,
        )
        while digit + 1 < RADIX and weights[digit] <= rank:
            rank, digit = rank - weights[digit], digit + 1
        node.rank, node.digits = rank, node.digits * RADIX + digit
        for digit in range(RADIX):
            weights[digit] = 0
    cuda.syncthreads()
    if get_thread_index() == 0:
        status.digit += 1


def finish_tree(plan: Plan, reports: Reports, grower: GrowerState, workspace: Workspace, is_monotone: int) -> None:
    """Set the values from the deepest level up, bound them from the root down, and plan the next tree."""
    thread, settings, status, tree_depth = (
        get_thread_index(),
        plan.settings[0],
        plan.status[0],
        workspace.progress[0].tree_depth,
    )
    if status.request != PACK_GRADIENTS:
        return
    nodes, node_count = plan.nodes[status.first_node :], status.n_nodes
    for depth in range(tree_depth, -1, -1):
        for index in range(thread, node_count, BLOCK_THREADS):
            node = nodes[index]
            for position in range(len(plan.values) if node.depth == depth else 0):
                sums, values = reports.leaf_sums[0, position], plan.values[position][status.first_node :]
                for plane in range(0 if node.left == NONE else PLANE_COUNT):
                    sums[index, plane] = sums[node.left, plane] + sums[node.left + 1, plane]
                values[index] = compute_value(
                    settings, plan.scales[status.output + position], node, index, sums, values
                )
        cuda.syncthreads()
    for depth in range(tree_depth + 1 if is_monotone else 0):
        for index in range(thread, node_count, BLOCK_THREADS):
            if nodes[index].depth == depth:
                apply_bounds(plan.monotone_constraints, nodes, index, plan.values[0][status.first_node :])
        cuda.syncthreads()
    if thread == 0:
        end_tree(plan, reports, grower)
        if status.request == PACK_GRADIENTS:
            plan_tree(plan, grower)
    cuda.syncthreads()
    for index in range(thread, node_count, BLOCK_THREADS):
        for position in range(len(plan.values)):
            for plane in range(PLANE_COUNT):
                reports.leaf_sums[0, position, index, plane] = 0
