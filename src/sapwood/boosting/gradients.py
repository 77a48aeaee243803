"""Computing each row's derivatives, and packing them into integers for a tree.

A row's gradient, hessian and count share one int64, so that adding the row to a bin is one instruction:

    | gradient: 25 bits, signed | hessian: 24 bits | count: 15 bits |

Integer sums do not depend on order, so the model is the same on any number of threads. A row's *load* is the most
that it uses of any field's capacity. Rows whose loads total at most MAX_LOAD can be summed in packed form. Larger
sums wrap around, but their differences are still correct, so the histogram of a *wide* node keeps the wrapped sums
beside unpacked sums of the gradient and the hessian.
"""

import numpy as np

from sapwood.boosting.split_sample import compute_min_hessian, compute_probability
from sapwood.boosting.state import NONE, SAMPLED, STANDALONE, UNSAMPLED, GrowerState, Plan, Reports, Rows
from sapwood.objectives.kernels import compute_loss_derivatives
from sapwood.objectives.links import apply_link
from sapwood.runtime.intrinsics import stack_array
from sapwood.runtime.jit import inlined, subroutine, unsigned
from sapwood.runtime.random import draw_bits_unsigned
from sapwood.runtime.simd import (
    BLOCK_ROWS,
    LANES,
    Vector,
    absolute,
    ceil,
    convert,
    floor,
    gather,
    iota,
    load,
    maximum,
    minimum,
    pack_mask,
    reduce_max,
    reduce_sum,
    reinterpret,
    splat,
    store,
    where,
)
from sapwood.runtime.simd_math import convert_to_float64, round_to_int64
from sapwood.runtime.types import Record
from sapwood.trees.partition import partition_vector

GRADIENT_SHIFT, HESSIAN_SHIFT = 39, 15
FIELD_CAPACITY = 1 << 24
COUNT_MASK = (1 << HESSIAN_SHIFT) - 1
COUNT_LOAD = FIELD_CAPACITY >> HESSIAN_SHIFT
MAX_ROW_LOAD = 1 << 22
# Leaves capacity for the row that exceeds the limit, and for its rounding.
MAX_LOAD = FIELD_CAPACITY - MAX_ROW_LOAD - 2
# Magnitudes and losses are summed at a scale that an earlier update set, and may have grown by this factor.
HEADROOM = 1024.0
MIN_IMPROVEMENT = 1e-6  # Of the test loss, relative to its initial value.


@inlined
def pack_sums(gradient: Vector, hessian: Vector, count: Vector) -> Vector:
    return (gradient << GRADIENT_SHIFT) + (hessian << HESSIAN_SHIFT) + count


@inlined
def unpack_gradient(packed: Vector) -> Vector:
    return packed >> GRADIENT_SHIFT


@inlined
def unpack_hessian(packed: Vector) -> Vector:
    return (packed >> HESSIAN_SHIFT) & (FIELD_CAPACITY - 1)


@inlined
def compute_load(packed: int) -> int:
    return max(abs(unpack_gradient(packed)), unpack_hessian(packed), COUNT_LOAD)


@inlined
def draw_rank(bits: Vector, weight: Vector, subsample: float) -> Vector:
    """Return a number that is below 1 if the tree uses the row, and below its probability if the split sample does."""
    uniform = convert_to_float64(reinterpret(bits >> np.uint64(32), np.int64)) * (2.0**-32 / subsample)
    return where(weight > 0.0, uniform, 1.0)


@inlined
def quantize_derivatives(gradient: Vector, hessian: Vector, bits: Vector) -> tuple[Vector, Vector]:
    """Round scaled derivatives. Stochastic rounding keeps sums of tiny gradients unbiased; hessians stay positive."""
    dither = convert_to_float64(reinterpret(bits & np.uint64(0xFFFFFF), np.int64)) * 2.0**-24
    return floor(gradient + dither), maximum(ceil(hessian - 0.5), 1.0)


@inlined
def quantize_loss(loss: Vector, scale: float, limit: float) -> Vector:
    return round_to_int64(maximum(minimum(loss * scale, limit), -limit))


@inlined
def quantize_magnitudes(gradient: Vector, hessian: Vector, limit: float) -> tuple[Vector, Vector, Vector]:
    """Return the addends of a plane's gradient, square and hessian sums, from scaled derivatives."""
    magnitude = minimum(absolute(gradient), limit)
    return (
        round_to_int64(magnitude),
        round_to_int64(magnitude * magnitude * (1 / limit)),
        round_to_int64(minimum(hessian, limit)),
    )


@inlined
def compute_packing_scale(total: float, max_value: float, n_rows: float) -> float:
    """Return the factor that converts values, whose magnitudes have this sum and maximum, to packable integers.

    An average row gets 128 steps, or more on a small table. Scaling by the maximum alone would let one outlier round
    every other row to zero.
    """
    return min(max(128.0 * n_rows, MAX_ROW_LOAD) / total, MAX_ROW_LOAD / max_value) if max_value > 0 else 1.0


@inlined
def set_packing_scales(plan: Plan) -> None:
    """Set the units in which the next tree's derivatives are packed."""
    settings, status = plan.settings[0], plan.status[0]
    scales, sample_size = plan.scales[status.plane], status.sample_fraction * settings.n_rows
    # The split sample raises no magnitude above its share of the total, divided by the sample's size.
    scales.gradient = compute_packing_scale(scales.gradient_total, scales.max_gradient, sample_size)
    scales.hessian = compute_packing_scale(scales.hessian_total, scales.max_hessian, sample_size)
    margin = 1 << status.n_rejections if status.sample_fraction < 1 else 1
    scales.min_hessian = compute_min_hessian(settings, scales) * margin * scales.hessian
    packed_squares = scales.square_total * scales.gradient * scales.gradient
    packed_total = scales.gradient_total * scales.gradient
    sampling_variance = packed_total * packed_total * (1 - status.sample_fraction) / sample_size
    scales.noise_gain = (packed_squares + sampling_variance) / max(scales.hessian_total * scales.hessian, 1.0)


@inlined
def _compute_sum_scale(max_value: float, exact_range: float) -> float:
    return exact_range / max(max_value, 1e-200)


@subroutine
def reduce_gradient_reports(plan: Plan, reports: Reports, grower: GrowerState) -> bool:
    """Total the shards' reports, set the scales and record the losses.

    Return False after the very first update, which only finds the scales to sum at and must be repeated.
    """
    settings, status, totals = plan.settings[0], plan.status[0], reports.totals[0]
    is_first = status.loss_scale == 0
    for shard in range(1, len(reports.totals)):
        totals.training_loss += reports.totals[shard].training_loss
        totals.test_loss += reports.totals[shard].test_loss
        totals.max_loss = max(totals.max_loss, reports.totals[shard].max_loss)
    for plane in range(len(plan.scales)):
        stats, scales = reports.magnitudes[0, plane], plan.scales[plane]
        for shard in range(1, len(reports.totals)):
            shard_stats = reports.magnitudes[shard, plane]
            stats.gradient_sum += shard_stats.gradient_sum
            stats.square_sum += shard_stats.square_sum
            stats.hessian_sum += shard_stats.hessian_sum
            stats.max_gradient = max(stats.max_gradient, shard_stats.max_gradient)
            stats.max_hessian = max(stats.max_hessian, shard_stats.max_hessian)
        scales.exact_gradient = _compute_sum_scale(stats.max_gradient, settings.exact_range)
        scales.exact_hessian = _compute_sum_scale(stats.max_hessian, settings.exact_range)
        if not is_first:
            scales.gradient_total = stats.gradient_sum / scales.gradient_magnitude
            square_scale = scales.gradient_magnitude / settings.exact_range
            scales.square_total = stats.square_sum / scales.gradient_magnitude / square_scale
            scales.hessian_total = stats.hessian_sum / scales.hessian_magnitude
            scales.max_gradient, scales.max_hessian = stats.max_gradient, stats.max_hessian
        if is_first or status.round < status.last_round:  # A pause repeats the update, which must be idempotent.
            scales.gradient_magnitude = scales.exact_gradient / HEADROOM
            scales.hessian_magnitude = scales.exact_hessian / HEADROOM
    if is_first:
        status.loss_scale = _compute_sum_scale(totals.max_loss, settings.exact_range / HEADROOM)
        return False
    test_loss = totals.test_loss / status.loss_scale
    grower.losses[status.round, 0], grower.losses[status.round, 1] = totals.training_loss / status.loss_scale, test_loss
    if status.round <= 1 or test_loss < status.best_loss - MIN_IMPROVEMENT * abs(grower.losses[0, 1]):
        status.best_round, status.best_loss = status.round, test_loss
    return True


@inlined
def _store_pairs(pairs: np.ndarray, position: int, firsts: Vector, seconds: Vector) -> None:
    low = convert(reinterpret(convert(firsts, np.float32), np.uint32), np.uint64)
    high = convert(reinterpret(convert(seconds, np.float32), np.uint32), np.uint64)
    store(pairs, 2 * position, reinterpret(low | (high << 32), np.float32))


@inlined
def _load_half(pairs: np.ndarray, position: int, half: int) -> Vector:
    both = reinterpret(load(pairs, 2 * position, 16), np.uint64)
    return convert(reinterpret(convert(both >> (32 * half), np.uint32), np.float32), np.float64)


@subroutine
def _add_pending_tree(rows: Rows, plan: Plan, start: int, stop: int) -> None:
    status = plan.status[0]
    for position in range(0 if status.pending_tree == NONE else len(plan.values)):
        values, scores = plan.values[position][status.pending_tree :], rows.scores[status.pending_output + position]
        for row in range(start, stop, 4):
            store(scores, row, load(scores, row, 4) + gather(values, rows.leaves, row, 4))


@subroutine
def _store_derivatives(
    gradients: np.ndarray, hessians: np.ndarray, scales: Record, limit: float, pairs: np.ndarray, stats: Record
) -> None:
    """Write a block of one plane's weighted derivatives to `pairs`, and add their magnitudes to `stats`."""
    gradient_sum = square_sum = hessian_sum = splat(0, LANES)
    max_gradient = max_hessian = splat(0.0, LANES)
    gradient_scale, hessian_scale = scales.gradient_magnitude, scales.hessian_magnitude
    for index in range(0, len(gradients), LANES):
        gradient, hessian = load(gradients, index, LANES), load(hessians, index, LANES)
        _store_pairs(pairs, index, gradient, hessian)
        max_gradient, max_hessian = maximum(max_gradient, absolute(gradient)), maximum(max_hessian, hessian)
        addends = quantize_magnitudes(gradient * gradient_scale, hessian * hessian_scale, limit)
        gradient_sum += addends[0]
        square_sum += addends[1]
        hessian_sum += addends[2]
    stats.gradient_sum += reduce_sum(gradient_sum)
    stats.square_sum += reduce_sum(square_sum)
    stats.hessian_sum += reduce_sum(hessian_sum)
    stats.max_gradient = max(stats.max_gradient, reduce_max(max_gradient))
    stats.max_hessian = max(stats.max_hessian, reduce_max(max_hessian))


@subroutine
def update_gradients(rows: Rows, plan: Plan, reports: Reports, shard: int, predictions: np.ndarray) -> None:
    """Update the scores, compute every plane's derivatives, and report their magnitudes and the loss."""
    settings, totals, n_rows = plan.settings[0], reports.totals[shard], len(rows.weights)
    loss_scale, limit, n_outputs = plan.status[0].loss_scale, settings.exact_range, settings.n_outputs
    sketch_gradients, sketch_hessians = stack_array(np.float64, BLOCK_ROWS), stack_array(np.float64, BLOCK_ROWS)
    losses, gradients = stack_array(np.float64, BLOCK_ROWS), stack_array(np.float64, BLOCK_ROWS)
    hessians = stack_array(np.float64, BLOCK_ROWS)
    for stats in reports.magnitudes[shard]:
        stats.gradient_sum = stats.square_sum = stats.hessian_sum = 0
        stats.max_gradient = stats.max_hessian = 0.0
    training_loss = test_loss = splat(0, LANES)
    max_loss = zeros = splat(0.0, LANES)
    for first_row in range(rows.shard_starts[shard], rows.shard_starts[shard + 1], BLOCK_ROWS):
        block_rows = min(BLOCK_ROWS, rows.shard_starts[shard + 1] - first_row)
        _add_pending_tree(rows, plan, first_row, first_row + block_rows)
        for output in range(n_outputs):
            for index in range(0, block_rows, LANES):
                store(
                    predictions,
                    output * BLOCK_ROWS + index,
                    load(rows.scores, output * n_rows + first_row + index, LANES),
                )
        apply_link(settings.link, predictions, block_rows)
        for plane in range(len(plan.scales)):
            # Separate loops keep dependency chains short, so that the CPU overlaps their iterations.
            for index in range(0, block_rows if plane < n_outputs else 0, LANES):
                prediction = load(predictions, plane * BLOCK_ROWS + index, LANES)
                second = load(predictions, BLOCK_ROWS + index, LANES)
                loss, gradient, hessian = compute_loss_derivatives(
                    settings, plan.loss_params[plane], rows.targets, first_row + index, plane, prediction, second
                )
                store(losses, index, loss)
                store(gradients, index, gradient)
                store(hessians, index, hessian)
            for index in range(0, block_rows if plane < n_outputs else 0, LANES):
                signed_weight = convert(load(rows.weights, first_row + index, LANES), np.float64)
                weight, loss = maximum(signed_weight, 0.0), load(losses, index, LANES) * absolute(signed_weight)
                store(gradients, index, load(gradients, index, LANES) * weight)
                store(hessians, index, load(hessians, index, LANES) * weight)
                max_loss = maximum(max_loss, absolute(loss))
                integer_loss = quantize_loss(loss, loss_scale, limit)
                training_loss += where(signed_weight > 0.0, integer_loss, 0)
                test_loss += where(signed_weight < 0.0, integer_loss, 0)
            for index in range(0, block_rows if settings.shares_trees and plane < n_outputs else 0, LANES):
                sign = plan.sketch_signs[plane]
                partial_sum = load(sketch_gradients, index, LANES) if plane else zeros
                store(sketch_gradients, index, partial_sum + load(gradients, index, LANES) * sign)
                partial_sum = load(sketch_hessians, index, LANES) if plane else zeros
                store(sketch_hessians, index, partial_sum + load(hessians, index, LANES) * (sign * sign))
            _store_derivatives(
                (gradients if plane < n_outputs else sketch_gradients)[:block_rows],
                hessians if plane < n_outputs else sketch_hessians,
                plan.scales[plane],
                limit,
                rows.derivatives[plane][first_row:],
                reports.magnitudes[shard, plane],
            )
    totals.training_loss, totals.test_loss = reduce_sum(training_loss), reduce_sum(test_loss)
    totals.max_loss = reduce_max(max_loss)


@subroutine
def pack_gradients(rows: Rows, plan: Plan, reports: Reports, shard: int) -> None:
    """Sample rows for a new tree, pack their derivatives, and put every row in the root."""
    settings, status = plan.settings[0], plan.status[0]
    start, stop = rows.shard_starts[shard], rows.shard_starts[shard + 1]
    is_best_round = settings.n_iter_no_change > 0 and status.best_round == status.round and status.output == 0
    if is_best_round and status.stage == STANDALONE:  # Nothing reads a worker's scores.
        for output in range(settings.n_outputs):
            for row in range(start, stop, LANES):
                store(rows.best_scores[output], row, load(rows.scores[output], row, LANES))
    _add_pending_tree(rows, plan, start, stop)
    pairs, packed, order = rows.derivatives[status.plane], rows.packed, rows.order[0]
    seed, subsample = unsigned(status.tree_seed), settings.subsample
    scales, has_split_sample = plan.scales[status.plane], status.sample_fraction < 1
    gradient_scale, hessian_scale = scales.gradient, scales.hessian
    gradient_factor, hessian_factor = scales.gradient_probability, scales.hessian_probability
    loads, front, back, row_offset = splat(0, LANES), start, stop, settings.first_row
    random_bits = stack_array(np.uint64, BLOCK_ROWS)
    for first_row in range(start, stop, BLOCK_ROWS):
        block_rows = min(BLOCK_ROWS, stop - first_row)
        for index in range(0, block_rows, LANES):  # A separate loop, as in `update_gradients`.
            counters = reinterpret(iota(LANES) + (row_offset + first_row + index), np.uint64)
            store(random_bits, index, draw_bits_unsigned(seed, counters))
        for index in range(0, block_rows, LANES):
            row, bits = first_row + index, load(random_bits, index, LANES)
            rank = draw_rank(bits, load(rows.weights, row, LANES), subsample)
            gradient, hessian, is_sampled = _load_half(pairs, row, 0), _load_half(pairs, row, 1), rank < 1.0
            if has_split_sample:
                probability = compute_probability(gradient, hessian, gradient_factor, hessian_factor)
                inverse, is_sampled = 1.0 / probability, rank < probability
                gradient, hessian = gradient * inverse, hessian * inverse
            gradient, hessian = quantize_derivatives(gradient * gradient_scale, hessian * hessian_scale, bits)
            store(packed, row, where(rank < 1.0, pack_sums(round_to_int64(gradient), round_to_int64(hessian), 1), 0))
            row_load = maximum(maximum(absolute(gradient), hessian), COUNT_LOAD)
            loads += where(is_sampled, round_to_int64(row_load), 0)
            indices = convert(iota(LANES), np.uint32) + row
            front, back = partition_vector(order, front, back, indices, pack_mask(is_sampled))
    span = rows.spans[shard, 0]
    span[SAMPLED], span[SAMPLED + 1] = start, front
    span[UNSAMPLED], span[UNSAMPLED + 1] = front, front if settings.scans_leaves else stop
    reports.totals[shard].n_sampled, reports.totals[shard].load = front - start, reduce_sum(loads)
