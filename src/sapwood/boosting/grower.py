"""The grower: a state machine that reads the shards' reports and plans the next request. It never reads a row.

A round is UPDATE_GRADIENTS and then, for each tree, PACK_GRADIENTS, BUILD_HISTOGRAMS, any number of (APPLY_SPLITS,
BUILD_HISTOGRAMS), SUM_LEAVES and, for quantile leaves, SUM_DIGITS. Execution can pause between any two requests.
"""

import numpy as np

from sapwood.boosting.column_usage import record_column_usage, select_columns
from sapwood.boosting.gradients import MAX_LOAD, reduce_gradient_reports, set_packing_scales
from sapwood.boosting.leaf_values import N_DIGITS, choose_digits, reduce_leaf_sums, set_values
from sapwood.boosting.split_sample import plan_split_sample, verify_tree
from sapwood.boosting.state import (
    APPLY_SPLITS,
    BUILD_HISTOGRAMS,
    DONE,
    NONE,
    PACK_GRADIENTS,
    START,
    SUM_DIGITS,
    SUM_LEAVES,
    UPDATE_GRADIENTS,
    GrowerState,
    Histograms,
    Plan,
    Reports,
)
from sapwood.runtime.jit import inlined, subroutine
from sapwood.runtime.random import draw_bits, draw_uniform
from sapwood.runtime.simd import load, store
from sapwood.runtime.types import Record

TREES_STREAM, SKETCH_STREAM = 3, 5
# A tree's seed samples its rows, and a node's key its columns. These draws precede row or column 0.
LEFT_DRAW, RIGHT_DRAW, COLUMNS_DRAW = -2, -3, -4
# Below this many rows, merging two threads' histograms costs more than it saves.
MIN_ROWS_PER_PART = 1024


@inlined
def start_node(node: Record, parent: int, depth: int, key: int, n_rows: int, is_wide: bool) -> None:
    node.parent, node.depth, node.key, node.n_rows, node.is_wide = parent, depth, key, n_rows, is_wide
    node.left = node.column = node.slot = NONE
    node.is_marked, node.digits, node.gain = False, 0, 0.0


@inlined
def start_root(plan: Plan, n_rows: int, is_wide: bool) -> None:
    status = plan.status[0]
    start_node(plan.nodes[status.first_node], NONE, 0, draw_bits(status.tree_seed, LEFT_DRAW), n_rows, is_wide)


@inlined
def start_children(settings: Record, nodes: np.ndarray, parent: int, left: int, n_leaves: int) -> None:
    """Split node `parent` into `left` and `left + 1`, which brings the tree to `n_leaves`."""
    node = nodes[parent]
    node.left, right_rows = left, node.n_rows - node.left_rows
    node.is_last_split = (
        node.depth + 1 >= settings.max_depth
        or n_leaves == settings.max_leaves
        or max(node.left_rows, right_rows) < 2 * settings.min_leaf_rows
    )
    for side in range(2):
        child, n_rows = nodes[left + side], right_rows if side else node.left_rows
        key = draw_bits(node.key, RIGHT_DRAW if side else LEFT_DRAW)
        start_node(child, parent, node.depth + 1, key, n_rows, node.load > MAX_LOAD)
        child.is_marked = node.is_last_split


@inlined
def unscale_gain(gain: float, scales: Record) -> float:
    return gain * scales.hessian / scales.gradient / scales.gradient


@inlined
def is_finished(settings: Record, status: Record) -> bool:
    return 0 < settings.n_iter_no_change <= status.round - status.best_round or status.round >= status.last_round


@inlined
def plan_sketch(plan: Plan) -> None:
    seed = draw_bits(draw_bits(plan.settings[0].seed, SKETCH_STREAM), plan.status[0].round)
    while True:  # The classes' gradients sum to zero, so the signs must differ.
        n_positive = 0
        for output in range(len(plan.sketch_signs)):
            plan.sketch_signs[output] = 1.0 if draw_uniform(seed, output) < 0.5 else -1.0
            n_positive += plan.sketch_signs[output] > 0
        if 0 < n_positive < len(plan.sketch_signs):
            return
        seed = draw_bits(seed, LEFT_DRAW)


@subroutine
def sample_columns(n_requested: int, seed: int, chosen: np.ndarray) -> None:
    """Keep a uniform random subset of `n_requested` of the `chosen` columns."""
    n_remaining = 0
    for column in range(len(chosen)):
        n_remaining += chosen[column]
    for column in range(len(chosen) if n_requested < n_remaining else 0):
        is_kept = chosen[column] & (draw_uniform(seed, column) * n_remaining < n_requested)
        n_remaining -= chosen[column]
        n_requested -= is_kept
        chosen[column] = is_kept


@inlined
def _contains_branch(group: np.ndarray, nodes: np.ndarray, node: Record) -> bool:
    while node.parent != NONE:
        node = nodes[node.parent]
        if not group[node.column]:
            return False
    return True


@subroutine
def choose_columns(plan: Plan, grower: GrowerState, index: int, allowed: np.ndarray) -> None:
    n_requested, nodes = plan.settings[0].columns_per_node, plan.nodes[plan.status[0].first_node :]
    is_unconstrained = len(grower.interaction_groups) == 0
    if is_unconstrained and n_requested == len(allowed) and not plan.settings[0].n_skippable_columns:
        return
    for column in range(len(allowed)):
        allowed[column] = is_unconstrained & plan.tree_columns[column]
    for group in range(len(grower.interaction_groups)):
        for column in range(len(allowed) * _contains_branch(grower.interaction_groups[group], nodes, nodes[index])):
            allowed[column] |= grower.interaction_groups[group, column] & plan.tree_columns[column]
    sample_columns(n_requested, nodes[index].key, allowed)


@inlined
def plan_tree(plan: Plan, grower: GrowerState) -> None:
    settings, status = plan.settings[0], plan.status[0]
    status.plane = settings.n_outputs if settings.shares_trees else status.output
    plan_split_sample(plan)
    set_packing_scales(plan)
    tree_index = status.round * settings.n_outputs + status.output
    status.tree_seed = draw_bits(draw_bits(settings.seed, TREES_STREAM), tree_index)
    select_columns(plan, grower)
    seed = np.int64(draw_bits(status.tree_seed, COLUMNS_DRAW))
    sample_columns(settings.columns_per_tree, int(seed), plan.tree_columns)
    status.n_nodes = status.n_leaves = 1
    status.n_open, status.n_free, status.digit = 0, len(grower.free_slots), 0
    for slot in range(status.n_free):
        grower.free_slots[slot] = status.n_free - 1 - slot


@subroutine
def _add_job(plan: Plan, grower: GrowerState, built: int, sibling: int) -> None:
    status = plan.status[0]
    plan.jobs[status.n_jobs].node, plan.jobs[status.n_jobs].sibling = built, sibling
    status.n_free -= 1
    plan.nodes[status.first_node + built].slot = grower.free_slots[status.n_free]
    for side in range(1 if sibling == NONE else 2):
        choose_columns(plan, grower, sibling if side else built, plan.allowed[2 * status.n_jobs + side])
    status.n_jobs += 1


@subroutine
def _plan_tasks(plan: Plan, n_blocks: int, n_shards: int) -> int:
    """Divide the jobs into tasks. Large jobs come first, divided by shard, so that each thread reads its own rows."""
    status, n_rows, n_tasks = plan.status[0], 0, 0
    for job in range(status.n_jobs):
        n_rows += plan.nodes[status.first_node + plan.jobs[job].node].n_rows
    rows_per_part = max(MIN_ROWS_PER_PART, n_rows * n_blocks // (8 * n_shards))
    for are_large in (True, False):
        for job in range(status.n_jobs):
            n_parts = max(1, min(n_shards, plan.nodes[status.first_node + plan.jobs[job].node].n_rows // rows_per_part))
            plan.jobs[job].n_parts = n_parts
            for index in range(n_blocks * n_parts if (n_parts > 1) == are_large else 0):
                task = plan.tasks[n_tasks]
                task.job, task.block, task.part = job, index // n_parts, index % n_parts
                n_tasks += 1
    status.work += (n_rows + 1024 * status.n_jobs) * plan.allowed.shape[1]
    return n_tasks


@inlined
def _free_slot(status: Record, grower: GrowerState, node: Record) -> None:
    if node.slot != NONE:
        grower.free_slots[status.n_free] = node.slot
        status.n_free += 1
        node.slot = NONE


@subroutine
def _end_build(plan: Plan, histograms: Histograms, grower: GrowerState) -> None:
    """Give each searched node its best candidate, and open the node if the gain exceeds `min_gain`."""
    settings, status, scales = plan.settings[0], plan.status[0], plan.scales[plan.status[0].plane]
    for job in range(status.n_jobs):
        built, sibling = plan.jobs[job].node, plan.jobs[job].sibling
        for side in range(1 if sibling == NONE else 2):
            index = sibling if side else built
            node, candidates = plan.nodes[status.first_node + index], histograms.candidates[2 * job + side]
            if side:
                node.load -= plan.nodes[status.first_node + built].load
            best = candidates[0]
            for candidate in candidates:
                if candidate.score > best.score:
                    best = candidate
            gain = unscale_gain(best.gain, scales)
            is_open = best.column != NONE and gain > settings.min_gain
            if is_open:
                node.column, node.last_left_bin, node.left_rows = best.column, best.last_left_bin, best.left_rows
                node.gain = gain
                store(node.right_bins, 0, load(best.right_bins, 0, 4))
                grower.open_leaves[status.n_open] = index
                status.n_open += 1
            if not is_open or node.depth + 1 >= settings.max_depth or status.n_free < 2 * settings.batch_size:
                _free_slot(status, grower, node)
    status.n_jobs = 0


@subroutine
def _plan_splits(plan: Plan, grower: GrowerState) -> None:
    """Choose the next batch of leaves to split, and the histograms that their children need."""
    settings, status, open_leaves = plan.settings[0], plan.status[0], grower.open_leaves
    nodes, status.n_batch = plan.nodes[status.first_node :], 0
    while status.n_open and status.n_batch < settings.batch_size and status.n_leaves < settings.max_leaves:
        status.n_open -= 1
        chosen = status.n_open
        for position in range(status.n_open if settings.is_best_first else 0):
            if nodes[open_leaves[position]].gain > nodes[open_leaves[chosen]].gain:
                chosen = position
        parent = plan.batch[status.n_batch] = open_leaves[chosen]
        node = nodes[parent]
        open_leaves[chosen] = open_leaves[status.n_open]
        status.n_batch += 1
        status.n_leaves += 1
        start_children(settings, nodes, parent, status.n_nodes, status.n_leaves)
        status.n_nodes += 2
        smaller = node.left + (node.n_rows < 2 * node.left_rows)
        larger = 2 * node.left + 1 - smaller
        if node.is_last_split:
            _free_slot(status, grower, node)
            continue
        nodes[larger].slot, nodes[larger].load = node.slot, node.load
        for built in (smaller, larger):  # The larger child is built too only if the parent's histogram is gone.
            if built == smaller or node.slot == NONE:
                _add_job(plan, grower, built, NONE if node.slot == NONE else larger)


@inlined
def end_tree(plan: Plan, reports: Reports, grower: GrowerState) -> None:
    """Keep the tree, unless it must be grown again, and set the next request."""
    status = plan.status[0]
    if not verify_tree(plan, reports):
        status.request, status.pending_tree = PACK_GRADIENTS, NONE
        return
    record_column_usage(plan, grower)
    status.pending_tree, status.pending_output = status.first_node, status.output
    status.first_node += status.n_nodes
    status.output = (status.output + len(plan.values)) % plan.settings[0].n_outputs
    status.round += status.output == 0
    status.request = PACK_GRADIENTS if status.output else UPDATE_GRADIENTS


@subroutine
def plan_next_request(plan: Plan, reports: Reports, histograms: Histograms, grower: GrowerState) -> None:
    """Process the reports of the completed request, and set the next one."""
    settings, status = plan.settings[0], plan.status[0]
    completed = status.request
    if completed == START:
        status.request = UPDATE_GRADIENTS
    elif completed == UPDATE_GRADIENTS:
        status.pending_tree = NONE
        if reduce_gradient_reports(plan, reports, grower):
            status.request = DONE if is_finished(settings, status) else PACK_GRADIENTS
    elif completed == PACK_GRADIENTS:
        status.pending_tree, n_rows, root_load = NONE, 0, 0
        for totals in reports.totals:
            n_rows, root_load = n_rows + totals.n_sampled, root_load + totals.load
        start_root(plan, n_rows, root_load > MAX_LOAD)
        _add_job(plan, grower, 0, NONE)
        status.request = BUILD_HISTOGRAMS
    elif completed == APPLY_SPLITS and status.n_jobs:
        status.request = BUILD_HISTOGRAMS
    elif completed <= APPLY_SPLITS:
        _end_build(plan, histograms, grower)
        _plan_splits(plan, grower)
        status.request = APPLY_SPLITS if status.n_batch else SUM_LEAVES
    else:
        if completed == SUM_LEAVES:
            reduce_leaf_sums(plan, reports)
        else:
            choose_digits(plan, reports)
            status.digit += 1
        status.request = SUM_DIGITS
        if not settings.has_quantile_leaves or status.digit == N_DIGITS:
            set_values(plan, reports)
            end_tree(plan, reports, grower)
    if status.request == UPDATE_GRADIENTS and settings.shares_trees:
        plan_sketch(plan)
    if status.request == PACK_GRADIENTS:
        plan_tree(plan, grower)


@inlined
def count_tasks(plan: Plan, n_blocks: int, n_shards: int) -> int:
    """Divide the request into tasks for the shards of this process, and return their number."""
    status = plan.status[0]
    if status.request == BUILD_HISTOGRAMS:
        return _plan_tasks(plan, n_blocks, n_shards)
    status.work += plan.settings[0].n_rows * len(plan.values)
    return 0 if status.request == DONE else n_shards
