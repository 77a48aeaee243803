"""The values of a grown tree: Newton steps or quantiles of the residuals, clipped to the monotone constraints.

A quantile is found by radix selection, without sorting or gathering rows. A residual's float32 bits map to a key
that sorts as it does. Shards sum weights by the key's next byte, and the grower picks the byte that holds the rank.
"""

import numpy as np

from sapwood.boosting.state import NONE, RADIX, ROW_COUNT, SUM_FIELDS, Plan, Reports, Rows
from sapwood.runtime.intrinsics import stack_array
from sapwood.runtime.jit import inlined, subroutine, unsigned
from sapwood.runtime.simd import (
    LANES,
    Vector,
    convert,
    extract_lane,
    iota,
    load,
    reduce_sum,
    reinterpret,
    splat,
    store,
    where,
)
from sapwood.runtime.simd_math import round_to_int64
from sapwood.runtime.types import Record

# Two bytes give a quantile to 0.4%, and later rounds correct the remainder.
N_DIGITS = 2
SIGN_BIT = -(1 << 31)


@subroutine
def sum_by_leaf(rows: Rows, plan: Plan, reports: Reports, shard: int) -> None:
    """Count the tree's rows by leaf, and sum their derivatives at full precision."""
    status, leaves, packed = plan.status[0], rows.leaves, rows.packed
    for position in range(len(plan.values)):
        pairs, sums = rows.derivatives[status.output + position], reports.leaf_sums[shard, position]
        scales = plan.scales[status.output + position]
        factors = where(iota(2) == 0, splat(scales.exact_gradient, 2), scales.exact_hessian)
        for leaf in range(status.n_nodes):
            store(sums, SUM_FIELDS * leaf, splat(0, SUM_FIELDS))
        for row in range(rows.shard_starts[shard], rows.shard_starts[shard + 1]):
            integers = round_to_int64(convert(load(pairs, 2 * row, 2), np.float64) * factors)
            count = packed[unsigned(row)] & 1
            offset = SUM_FIELDS * leaves[unsigned(row)]
            store(sums, offset, load(sums, offset, 2) + (integers & -count))
            store(sums, offset + ROW_COUNT, load(sums, offset + ROW_COUNT, 1) + count)


@inlined
def _flip_negatives(bits: Vector) -> Vector:
    return convert(bits ^ ((bits >> 31) & 0x7FFFFFFF), np.int32)


@inlined
def compute_residual_key(residuals: Vector) -> Vector:
    """Return 32-bit keys that sort as the residuals do."""
    return convert(_flip_negatives(reinterpret(convert(residuals, np.float32), np.int32)), np.int64) - SIGN_BIT


@subroutine
def sum_by_digit(rows: Rows, plan: Plan, reports: Reports, shard: int) -> None:
    """Sum the weights of each leaf's residuals that start with its digits so far, by their next digit."""
    status, digit_weights = plan.status[0], reports.digit_weights[shard]
    nodes, keys, weights = plan.nodes[status.first_node :], stack_array(np.int64, LANES), stack_array(np.int64, LANES)
    targets, scores = rows.targets[status.output], rows.scores[status.output]
    scale, shift = plan.scales[status.output].exact_hessian, 24 - 8 * status.digit
    for leaf in range(status.n_nodes):
        for digit in range(0, RADIX * (nodes[leaf].left == NONE), LANES):
            store(digit_weights, leaf * RADIX + digit, splat(0, LANES))
    for row in range(rows.shard_starts[shard], rows.shard_starts[shard + 1], LANES):
        residuals = convert(load(targets, row, LANES), np.float64) - load(scores, row, LANES)
        store(keys, 0, compute_residual_key(residuals) >> shift)
        integers = round_to_int64(convert(load(rows.weights, row, LANES), np.float64) * scale)
        store(weights, 0, where(load(rows.packed, row, LANES) == 0, 0, integers))
        for offset in range(LANES):
            leaf = rows.leaves[unsigned(row + offset)]
            digit_weights[leaf, unsigned(keys[offset] & 255)] += weights[offset] * (
                keys[offset] >> 8 == nodes[leaf].digits
            )


@subroutine
def reduce_leaf_sums(plan: Plan, reports: Reports) -> None:
    """Store every node's sums over all shards in the first shard's report."""
    status = plan.status[0]
    for position in range(len(plan.values)):
        sums = reports.leaf_sums[0, position]
        for index in range(status.n_nodes - 1, -1, -1):
            left, total = plan.nodes[status.first_node + index].left, load(sums, SUM_FIELDS * index, SUM_FIELDS)
            for shard in range(1, len(reports.leaf_sums)):
                total += load(reports.leaf_sums[shard, position], SUM_FIELDS * index, SUM_FIELDS)
            if left != NONE:
                total = load(sums, SUM_FIELDS * left, SUM_FIELDS) + load(sums, SUM_FIELDS * (left + 1), SUM_FIELDS)
            store(sums, SUM_FIELDS * index, total)


@subroutine
def choose_digits(plan: Plan, reports: Reports) -> None:
    """Extend each leaf's digits by the one at which the weight passes its rank."""
    status = plan.status[0]
    for index in range(status.n_nodes):
        node, weights = plan.nodes[status.first_node + index], reports.digit_weights[0, index]
        if node.left != NONE:
            continue
        if status.digit == 0:
            node.rank = int(plan.loss_params[status.output] * reports.leaf_sums[0, 0, index, 1])
        for shard in range(1, len(reports.digit_weights)):
            for offset in range(0, RADIX, LANES):
                store(
                    weights,
                    offset,
                    load(weights, offset, LANES) + load(reports.digit_weights[shard, index], offset, LANES),
                )
        digit = 0
        while digit + LANES < RADIX and reduce_sum(load(weights, digit, LANES)) <= node.rank:
            node.rank -= reduce_sum(load(weights, digit, LANES))
            digit += LANES
        while digit + 1 < RADIX and weights[digit] <= node.rank:
            node.rank -= weights[digit]
            digit += 1
        node.digits = node.digits * RADIX + digit


@inlined
def _decode_residual(digits: int) -> float:
    """Return the middle of the residuals that start with these digits."""
    key = splat(((2 * digits + 1) << (31 - 8 * N_DIGITS)) + SIGN_BIT, 2)
    return extract_lane(convert(reinterpret(_flip_negatives(convert(key, np.int32)), np.float32), np.float64), 0)


@inlined
def compute_value(
    settings: Record, scales: Record, node: Record, index: int, sums: np.ndarray, values: np.ndarray
) -> float:
    """Return the value of node `index`. Under the quantile loss, those of its children must be in `values`."""
    left, hessian = node.left, max(sums[index, 1], 1)
    if not settings.has_quantile_leaves:
        gradient = sums[index, 0] / scales.exact_gradient
        magnitude = max(abs(gradient) - settings.l1, 0.0) / (hessian / scales.exact_hessian + settings.l2)
        step = min(settings.learning_rate * magnitude, settings.max_step)
        return -step if gradient > 0 else step
    if left == NONE:
        return settings.learning_rate * _decode_residual(node.digits) * (sums[index, 1] > 0)
    return (values[left] * sums[left, 1] + values[left + 1] * sums[left + 1, 1]) / hessian


@inlined
def apply_bounds(constraints: np.ndarray, nodes: np.ndarray, index: int, values: np.ndarray) -> None:
    """Clip a node's value, and bound its children: under a constrained split, by the midpoint of their values."""
    node = nodes[index]
    if index == 0:
        node.lower_bound, node.upper_bound = -np.inf, np.inf
    values[index] = min(max(values[index], node.lower_bound), node.upper_bound)
    if node.left == NONE:
        return
    direction, middle = constraints[node.column], 0.0
    for child in range(node.left, node.left + 2):
        nodes[child].lower_bound, nodes[child].upper_bound = node.lower_bound, node.upper_bound
        middle += min(max(values[child], node.lower_bound), node.upper_bound) / 2
    if direction != 0:
        nodes[node.left + (direction < 0)].upper_bound = nodes[node.left + (direction > 0)].lower_bound = middle


@subroutine
def set_values(plan: Plan, reports: Reports) -> None:
    settings, status = plan.settings[0], plan.status[0]
    nodes = plan.nodes[status.first_node :]
    for position in range(len(plan.values)):
        sums, scales = reports.leaf_sums[0, position], plan.scales[status.output + position]
        values = plan.values[position][status.first_node :]
        for index in range(status.n_nodes - 1, -1, -1):
            values[index] = compute_value(settings, scales, nodes[index], index, sums, values)
    for index in range(status.n_nodes):
        apply_bounds(plan.monotone_constraints, nodes, index, plan.values[0][status.first_node :])
