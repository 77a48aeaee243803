"""Kernels that run between trees: update the scores, compute the derivatives, and quantize them for a tree."""

import numpy as np
from numba import cuda

from sapwood.boosting.cuda.histogram import clear_histograms
from sapwood.boosting.cuda.partition import THREAD_ROWS, reserve_positions
from sapwood.boosting.cuda.state import BLOCK_THREADS, Workspace, int64
from sapwood.boosting.cuda.threads import (
    get_block_count,
    get_block_index,
    get_grid_index,
    get_grid_size,
    get_thread_index,
)
from sapwood.boosting.gradients import (
    draw_rank,
    pack_sums,
    quantize_derivatives,
    quantize_loss,
    quantize_magnitudes,
    reduce_gradient_reports,
)
from sapwood.boosting.grower import is_finished, plan_sketch, plan_tree
from sapwood.boosting.split_sample import compute_probability
from sapwood.boosting.state import DONE, NONE, PACK_GRADIENTS, UPDATE_GRADIENTS, GrowerState, Plan, Reports, Rows
from sapwood.objectives.kernels import compute_loss_derivatives
from sapwood.objectives.links import Link, compute_logistic
from sapwood.runtime.random import draw_bits
from sapwood.runtime.simd_math import vector_exp

# The columns of `plane_totals`: sums, then maxima. The bits of non-negative floats order as the floats do.
GRADIENT_SUM, SQUARE_SUM, HESSIAN_SUM, TRAINING_LOSS, TEST_LOSS, MAX_GRADIENT, MAX_HESSIAN, MAX_LOSS = range(8)
TOTAL_COUNT = 8
MAX_SCORE, INVERSE_SUM, SKETCH_GRADIENT, SKETCH_HESSIAN = range(4)  # The rows of `row_scratch`.


def _add_pending_tree(rows: Rows, plan: Plan, row: int) -> None:
    status = plan.status[0]
    for position in range(0 if status.pending_tree == NONE else len(plan.values)):
        rows.scores[status.pending_output + position, row] += plan.values[
            position, status.pending_tree + rows.leaves[row]
        ]


def _store_softmax_normalizers(scores: np.ndarray, row: int, scratch: np.ndarray) -> None:
    max_score, total = scores[0, row], 0.0
    for output in range(1, len(scores)):
        max_score = max(max_score, scores[output, row])
    for output in range(len(scores)):
        total += vector_exp(scores[output, row] - max_score)
    scratch[MAX_SCORE, row], scratch[INVERSE_SUM, row] = max_score, 1.0 / total


def _compute_derivatives(
    rows: Rows, plan: Plan, scratch: np.ndarray, plane: int, row: int
) -> tuple[float, float, float]:
    """Return the weighted loss, gradient and hessian. A row's planes must be computed in order."""
    settings = plan.settings[0]
    if plane == settings.n_outputs:
        return 0.0, scratch[SKETCH_GRADIENT, row], scratch[SKETCH_HESSIAN, row]
    if plane == 0:
        _add_pending_tree(rows, plan, row)
    prediction, second = rows.scores[plane, row], 0.0
    if settings.link == Link.LOGISTIC.value:
        prediction, second = compute_logistic(prediction)
    elif settings.link == Link.SOFTMAX.value:
        if plane == 0:
            _store_softmax_normalizers(rows.scores, row, scratch)
        prediction = vector_exp(prediction - scratch[MAX_SCORE, row]) * scratch[INVERSE_SUM, row]
    loss, gradient, hessian = compute_loss_derivatives(
        settings, plan.loss_params[plane], rows.targets, row, plane, prediction, second
    )
    signed_weight = np.float64(rows.weights[row])
    gradient, hessian = gradient * max(0.0, signed_weight), hessian * max(0.0, signed_weight)
    if settings.shares_trees:
        factor = plan.sketch_signs[plane]
        scratch[SKETCH_GRADIENT, row] = (scratch[SKETCH_GRADIENT, row] if plane else 0.0) + gradient * factor
        scratch[SKETCH_HESSIAN, row] = (scratch[SKETCH_HESSIAN, row] if plane else 0.0) + hessian * (factor * factor)
    return loss * abs(signed_weight), gradient, hessian


def _reduce_totals(partials: np.ndarray, totals: np.ndarray) -> None:
    """Combine the column that each thread has written in `partials` into `totals`."""
    thread, width = get_thread_index(), BLOCK_THREADS >> 1
    while width:
        cuda.syncthreads()
        if thread < width:
            for field in range(TOTAL_COUNT):
                first, second = partials[field, thread], partials[field, thread + width]
                partials[field, thread] = first + second if field < MAX_GRADIENT else max(first, second)
        width >>= 1
    cuda.syncthreads()
    if thread < MAX_GRADIENT:
        cuda.atomic.add(totals, thread, partials[thread, 0])
    elif thread < TOTAL_COUNT:
        cuda.atomic.max(totals, thread, partials[thread, 0])
    cuda.syncthreads()


def start_update(plan: Plan) -> None:
    """Only a booster whose outputs share trees needs this kernel."""
    if get_thread_index() == 0:
        plan_sketch(plan)


def update_gradients(rows: Rows, plan: Plan, workspace: Workspace) -> None:
    """Update the scores, compute every plane's derivatives, and reduce their magnitudes and the loss."""
    partials = cuda.shared.array((TOTAL_COUNT, BLOCK_THREADS), np.int64)
    thread, limit, loss_scale = get_thread_index(), plan.settings[0].exact_range, plan.status[0].loss_scale
    for plane in range(len(plan.scales) if plan.status[0].request == UPDATE_GRADIENTS else 0):
        gradient_scale, hessian_scale = plan.scales[plane].gradient_magnitude, plan.scales[plane].hessian_magnitude
        gradient_sum = square_sum = hessian_sum = training_loss = test_loss = 0
        max_gradient = max_hessian = max_loss = 0.0
        for row in range(get_grid_index(), len(rows.weights), get_grid_size()):
            loss, gradient, hessian = _compute_derivatives(rows, plan, workspace.row_scratch, plane, row)
            rows.derivatives[plane, row, 0], rows.derivatives[plane, row, 1] = gradient, hessian
            addends = quantize_magnitudes(gradient * gradient_scale, hessian * hessian_scale, limit)
            gradient_sum += addends[0]
            square_sum += addends[1]
            hessian_sum += addends[2]
            quantized_loss = quantize_loss(loss, loss_scale, limit)
            training_loss += quantized_loss if rows.weights[row] > 0 else 0
            test_loss += quantized_loss if rows.weights[row] < 0 else 0
            max_gradient, max_hessian = max(max_gradient, abs(gradient)), max(max_hessian, hessian)
            max_loss = max(max_loss, abs(loss))
        partials[GRADIENT_SUM, thread], partials[SQUARE_SUM, thread] = gradient_sum, square_sum
        partials[HESSIAN_SUM, thread] = hessian_sum
        partials[TRAINING_LOSS, thread], partials[TEST_LOSS, thread] = training_loss, test_loss
        partials[MAX_GRADIENT, thread] = np.float64(max_gradient).view(np.int64)
        partials[MAX_HESSIAN, thread] = np.float64(max_hessian).view(np.int64)
        partials[MAX_LOSS, thread] = np.float64(max_loss).view(np.int64)
        _reduce_totals(partials, workspace.plane_totals[plane])


def finish_update(plan: Plan, reports: Reports, grower: GrowerState, workspace: Workspace) -> None:
    """Report the totals as the CPU's only shard would, and decide whether another round follows."""
    status, report = plan.status[0], reports.totals[0]
    if get_thread_index() != 0 or status.request != UPDATE_GRADIENTS:
        return
    report.training_loss, report.test_loss, report.max_loss = 0, 0, 0.0
    for plane in range(len(plan.scales)):
        totals, magnitudes = workspace.plane_totals[plane], reports.magnitudes[0, plane]
        magnitudes.gradient_sum, magnitudes.square_sum = totals[GRADIENT_SUM], totals[SQUARE_SUM]
        magnitudes.hessian_sum = totals[HESSIAN_SUM]
        magnitudes.max_gradient = np.int64(totals[MAX_GRADIENT]).view(np.float64)
        magnitudes.max_hessian = np.int64(totals[MAX_HESSIAN]).view(np.float64)
        report.training_loss += totals[TRAINING_LOSS]
        report.test_loss += totals[TEST_LOSS]
        report.max_loss = max(report.max_loss, np.int64(totals[MAX_LOSS]).view(np.float64))
        for field in range(TOTAL_COUNT):
            totals[field] = 0
    status.pending_tree = NONE
    if reduce_gradient_reports(plan, reports, grower):
        status.request = DONE if is_finished(plan.settings[0], status) else PACK_GRADIENTS
    if status.request == PACK_GRADIENTS:
        plan_tree(plan, grower)


def _pack_row(rows: Rows, plan: Plan, row: int) -> int:
    """Store the row's packed derivatives. Return 1 if histograms include it, and otherwise 0."""
    status = plan.status[0]
    scales, bits = plan.scales[status.plane], draw_bits(status.tree_seed, row)
    gradient = np.float64(rows.derivatives[status.plane, row, 0])
    hessian = np.float64(rows.derivatives[status.plane, row, 1])
    rank, probability = draw_rank(bits, rows.weights[row], plan.settings[0].subsample), 1.0
    if status.sample_fraction < 1:
        probability = compute_probability(gradient, hessian, scales.gradient_probability, scales.hessian_probability)
        inverse = 1.0 / probability
        gradient, hessian = gradient * inverse, hessian * inverse
    gradient, hessian = quantize_derivatives(gradient * scales.gradient, hessian * scales.hessian, bits)
    rows.packed[row] = pack_sums(int64(gradient), int64(hessian), 1) if rank < 1.0 else 0
    return int64(rank < probability)


def pack_gradients(rows: Rows, plan: Plan, workspace: Workspace) -> None:
    """Sample the rows for a new tree, pack their derivatives, and list them in the root."""
    settings, status, row_count = plan.settings[0], plan.status[0], len(rows.weights)
    if status.request != PACK_GRADIENTS:
        return
    clear_histograms(workspace, 0, 1)
    is_best_round = settings.n_iter_no_change > 0 and status.best_round == status.round and status.output == 0
    for row in range(get_grid_index(), row_count if is_best_round or status.output else 0, get_grid_size()):
        for output in range(settings.n_outputs if is_best_round else 0):
            rows.best_scores[output, row] = rows.scores[output, row]
        _add_pending_tree(rows, plan, row)
    block_rows = BLOCK_THREADS * THREAD_ROWS
    for block_start in range(get_block_index() * block_rows, row_count, get_block_count() * block_rows):
        first_row, sampled_mask, sampled_count = block_start + get_thread_index() * THREAD_ROWS, 0, 0
        for offset in range(THREAD_ROWS):
            if first_row + offset < row_count:
                is_sampled = _pack_row(rows, plan, first_row + offset)
                sampled_mask |= is_sampled << offset
                sampled_count += is_sampled
        position, _ = reserve_positions(workspace.root_cursors, sampled_count, 0)
        for offset in range(THREAD_ROWS):
            if sampled_mask >> offset & 1:
                rows.order[0, position] = first_row + offset
                position += 1
