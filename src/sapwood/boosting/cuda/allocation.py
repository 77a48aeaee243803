"""Sizing and allocating a booster's device arrays."""

from typing import NamedTuple

import numpy as np

from sapwood.boosting.cuda.device import Device
from sapwood.boosting.cuda.gradients import TOTAL_COUNT
from sapwood.boosting.cuda.histogram import MAX_TASK_ROWS
from sapwood.boosting.cuda.state import CANDIDATE, PROGRESS, ROW_TASK, TILE_COLUMNS, DeviceLayout, Workspace
from sapwood.boosting.dataset import BinnedDataset
from sapwood.boosting.state import (
    JOB,
    MAGNITUDES,
    NODE,
    RADIX,
    REPORT,
    SCALES,
    STATUS,
    SUM_FIELDS,
    GrowerState,
    Plan,
    Reports,
    Rows,
)

HISTOGRAM_BYTES = 1 << 30
MAX_SLOTS = 4096
NODE_CAPACITY = 1 << 16  # Finished trees stay on the device until they may have this many nodes.
INITIAL_ROUND_CAPACITY = 1 << 12  # Of the loss history.
TASKS_PER_MULTIPROCESSOR = 2


class DeviceState(NamedTuple):
    """The CPU booster's arrays for one shard, of which those that the device does not use are empty, and its own."""

    rows: Rows
    plan: Plan
    reports: Reports
    grower: GrowerState
    workspace: Workspace


def allocate_state(
    device: Device, data: BinnedDataset, layout: DeviceLayout, settings: np.ndarray, bin_count: int
) -> tuple[DeviceState, int | None]:
    """Also return the maximum number of steps in a tree, if that is known. `bin_count` is summed over tiles."""
    params, allocate, upload = settings[0], device.allocate, device.upload
    row_count, column_count, output_count = len(data.weights), len(layout.columns), int(params["n_outputs"])
    plane_count, value_count = (output_count + 1, output_count) if params["shares_trees"] else (output_count, 1)
    max_leaves, max_depth = int(params["max_leaves"]), int(params["max_depth"])
    max_nodes, histogram_size = 2 * max_leaves, bin_count * TILE_COLUMNS

    # Each job takes a new slot. If they cannot all be cached, half of the slots are reused by every step.
    slot_budget = int(np.clip(HISTOGRAM_BYTES // (3 * 8 * histogram_size), 4, MAX_SLOTS))
    slot_count = cached_count = batch_size = min(max_leaves, 2 ** min(max_depth - 1, 62))
    max_steps: int | None = min(max_depth, max_leaves)
    if slot_count > slot_budget:
        slot_count, cached_count, batch_size, max_steps = slot_budget, slot_budget // 2, slot_budget // 4, None
    if params["is_best_first"]:
        batch_size, max_steps = 1, max_leaves - 1
    job_count = 2 * batch_size
    search_count = 2 * min(job_count, slot_count)

    progress, target_task_count = np.zeros(1, PROGRESS), TASKS_PER_MULTIPROCESSOR * device.multiprocessor_count
    progress["cached_slot_capacity"], progress["target_task_count"] = cached_count, target_task_count
    task_capacity = job_count + 2 * target_task_count + row_count // MAX_TASK_ROWS
    unused = allocate((0,), np.int64)
    rows = Rows(
        shard_starts=unused,
        targets=upload(data.targets)
        if data.objective.is_fused
        else allocate((3 * output_count, row_count), np.float32),
        weights=upload(data.weights),
        scores=allocate((output_count, row_count), np.float64),
        best_scores=allocate((output_count, row_count if params["n_iter_no_change"] else 0), np.float64),
        derivatives=allocate((plane_count, row_count, 2), np.float32),
        packed=allocate((row_count,), np.int64),
        order=allocate((2, row_count), np.uint32),
        leaves=allocate((row_count,), np.uint32),
        spans=unused,
    )
    plan = Plan(
        settings=upload(settings),
        status=allocate((1,), STATUS),
        loss_params=upload(np.full(output_count, data.objective.loss_params, np.float64)),
        sketch_signs=allocate((output_count,), np.float64),
        scales=allocate((plane_count,), SCALES),
        nodes=allocate((max(max_nodes, NODE_CAPACITY),), NODE),
        values=allocate((value_count, max(max_nodes, NODE_CAPACITY)), np.float64),
        batch=unused,
        jobs=allocate((job_count,), JOB),
        tasks=unused,
        tree_columns=allocate((column_count,), np.bool_),
        allowed=upload(np.ones((search_count, column_count), bool)),
        monotone_constraints=upload(data.monotone_constraints),
    )
    reports = Reports(
        totals=allocate((1,), REPORT),
        magnitudes=allocate((1, plane_count), MAGNITUDES),
        leaf_sums=allocate((1, value_count, max_nodes, SUM_FIELDS), np.int64),
        digit_weights=allocate((1, max_nodes if params["has_quantile_leaves"] else 0, RADIX), np.int64),
    )
    grower = GrowerState(
        open_leaves=allocate((max_leaves,), np.int64),
        free_slots=unused,
        column_usage=allocate((plane_count, column_count), np.int64),
        interaction_groups=upload(data.interaction_groups),
        losses=allocate((INITIAL_ROUND_CAPACITY, 2), np.float64),
    )
    workspace = Workspace(
        progress=upload(progress),
        plane_totals=allocate((plane_count, TOTAL_COUNT), np.int64),
        row_scratch=allocate((4, row_count if output_count > 1 else 0), np.float64),
        root_cursors=allocate((2,), np.int64),
        node_starts=allocate((max_nodes,), np.int64),
        child_cursors=allocate((max_nodes, 2), np.int64),
        routes=allocate((max_nodes,), np.int64),
        histogram_tasks=allocate((task_capacity,), ROW_TASK),
        partition_tasks=allocate((task_capacity,), ROW_TASK),
        histograms=allocate((slot_count, 3, histogram_size), np.int64),
        category_orders=allocate((search_count, histogram_size if len(layout.categorical_columns) else 0), np.uint8),
        candidates=allocate((search_count, column_count), CANDIDATE),
        node_scores=allocate((search_count,), np.float64),
    )
    return DeviceState(rows, plan, reports, grower, workspace), max_steps
