"""Scoring the candidate splits of eight features, in float32.

A scan steps through vectors in order of key. They are the bins of a histogram, or a node's rows as sorted *entries*:
a key above the row's payload.
"""

import numpy as np

from sapwood.runtime.intrinsics import stack_array
from sapwood.runtime.jit import boolean, inlined, signed
from sapwood.runtime.simd import (
    LANES,
    Vector,
    convert,
    load,
    maximum,
    minimum,
    reinterpret,
    splat,
    store,
    where,
)
from sapwood.trees.cart.state import CHANNEL, COUNT, WEIGHT
from sapwood.trees.cart.vector.state import (
    LABEL_BITS,
    MAX_WEIGHT,
    PAYLOAD_BITS,
    PAYLOAD_MASK,
    PLANE_SIZE,
    VectorScratch,
)

NO_GAIN = -1  # Gains are compared as the bits of a float32, which are ordered like its non-negative values.
GAIN, STEP, LEFT_WEIGHT = (field * LANES for field in range(3))
CANDIDATE_SIZE = 3 * LANES


@inlined
def _read_step(
    source: np.ndarray, step: int, label: int, is_sorted: bool, is_regression: bool, skips_missing: bool
) -> tuple[Vector, Vector]:
    """Return what one step adds to the weight of the left side, and to its sum in the channel of `label`."""
    if not is_sorted:
        weights = load(source, WEIGHT * PLANE_SIZE + step * LANES, LANES)
        return weights, load(source, (CHANNEL + label) * PLANE_SIZE + step * LANES, LANES)
    entries = load(source, step * LANES, LANES)
    weights, labels = entries & MAX_WEIGHT, entries << 32 - PAYLOAD_BITS >> 32 - LABEL_BITS
    if skips_missing:
        weights = where(entries > PAYLOAD_MASK, weights, 0)
    return weights, weights * labels if is_regression else where(labels == label, weights, 0)


@inlined
def scan_steps(
    search: np.record,
    scratch: VectorScratch,
    source: np.ndarray,
    n_steps: int,
    is_sorted: bool,
    skips_missing: bool,
    best: np.ndarray,
) -> None:
    """Fill `best` with each lane's best candidate: its gain up to a factor, its last step and its left weight."""
    squares, zeros = stack_array(np.float32, PLANE_SIZE), splat(np.int32(0), LANES)
    first_step = 1 if skips_missing and not is_sorted else 0
    has_several_channels = search.n_channels > 2  # The second of two classes mirrors the first.
    for channel in range(1, search.n_channels if has_several_channels else 0):
        label, mean, left, total = signed(scratch.labels[channel]), scratch.means[channel], zeros, zeros
        for step in range(first_step, n_steps):
            weights, addends = _read_step(source, step, label, is_sorted, boolean(False), skips_missing)
            left, total = left + weights, total + addends
            excess = convert(total, np.float32) - convert(left, np.float32) * mean
            earlier = load(squares, step * LANES, LANES) if channel > 1 else splat(np.float32(0), LANES)
            store(squares, step * LANES, earlier + excess * excess)

    label, mean, left, total, count = signed(scratch.labels[0]), scratch.means[0], zeros, zeros, zeros
    best_gain, best_step, best_left, steps = zeros + NO_GAIN, zeros, zeros, zeros + first_step
    weight, min_weight, is_regression = search.weight, search.min_side_weight, search.n_classes == 0
    n_rows, min_leaf = search.n_rows, search.min_leaf
    for step in range(first_step, n_steps):
        weights, addends = _read_step(source, step, label, is_sorted, is_regression, skips_missing)
        left, total = left + weights, total + addends
        left_weight, right = convert(left, np.float32), weight - left
        excess = convert(total, np.float32) - left_weight * mean
        square = excess * excess + load(squares, step * LANES, LANES) if has_several_channels else excess * excess
        gain = reinterpret(square / (left_weight * convert(right, np.float32)), np.int32)
        lighter = minimum(left, right)
        if is_sorted:
            changed_bits = load(source, step * LANES, LANES) ^ load(source, (step + 1) * LANES, LANES)
            lighter = where(changed_bits > PAYLOAD_MASK, lighter, 0)
        if min_leaf > 1:
            count += minimum(weights, 1) if is_sorted else load(source, COUNT * PLANE_SIZE + step * LANES, LANES)
            lighter = where(minimum(count, n_rows - count) < min_leaf, 0, lighter)
        gain |= lighter - min_weight >> 31  # An invalid candidate gets NO_GAIN.
        is_better = gain > best_gain
        best_gain, best_step = maximum(gain, best_gain), where(is_better, steps, best_step)
        best_left, steps = where(is_better, left, best_left), steps + 1
    store(best, GAIN, best_gain)
    store(best, STEP, best_step)
    store(best, LEFT_WEIGHT, best_left)
