"""Finding a node's best split among up to eight features: by sorting a small node, or from a large one's histogram."""

import numpy as np

from sapwood.runtime.intrinsics import count_trailing_zeros, stack_array, view_from
from sapwood.runtime.jit import boolean, inlined, signed, unsigned
from sapwood.runtime.simd import (
    LANES,
    convert,
    gather,
    iota,
    load,
    pack_mask,
    reduce_max,
    splat,
    store,
    where,
)
from sapwood.trees.cart.columns import MISSING_KEY, FeatureKeys
from sapwood.trees.cart.state import BYTE_KEYS, WEIGHT
from sapwood.trees.cart.vector.categorical import rank_bins, rank_entries
from sapwood.trees.cart.vector.histogram import clear_histogram, fill_histogram, sum_class_planes
from sapwood.trees.cart.vector.scan import CANDIDATE_SIZE, GAIN, LEFT_WEIGHT, NO_GAIN, STEP, scan_steps
from sapwood.trees.cart.vector.sorting import BLOCK, MAX_BLOCKS, sort_lanes
from sapwood.trees.cart.vector.state import (
    PAYLOAD_BITS,
    PAYLOAD_MASK,
    PLANE_SIZE,
    SET_KEYS,
    VectorScratch,
    draw_index,
    get_weight,
)

MAX_SORTED_ROWS = MAX_BLOCKS * BLOCK
MAX_ENTRIES = (MAX_BLOCKS + 1) * BLOCK * LANES
PADDING_ENTRY = np.int32(2**31 - 1)
TIED_ULPS = 16  # Gains that differ by this many units in the last place are tied.
ALL_RANKS = SET_KEYS * LANES


@inlined
def _gather_entries(
    search: np.record, bins: np.ndarray, starts: np.ndarray, rows: np.ndarray, payloads: np.ndarray, entries: np.ndarray
) -> None:
    n_rows, row_stride = search.n_rows, search.row_stride
    for position in range(n_rows):
        keys = convert(gather(view_from(bins, rows[unsigned(position)] * row_stride), starts, 0, LANES), np.int32)
        store(entries, position * LANES, keys << PAYLOAD_BITS | payloads[unsigned(position)])
    for position in range(BLOCK):
        store(entries, (n_rows + position) * LANES, splat(PADDING_ENTRY, LANES))


@inlined
def _record_set(search: np.record, present: int, members: int) -> None:
    """A value outside the set goes right, so the set is the side without missing values, or else the lighter one."""
    is_swapped = members & 1 == 1 if present & 1 else 2 * search.left_weight > search.weight
    search.key = present ^ members if is_swapped else members
    search.left_weight = search.weight - search.left_weight if is_swapped else search.left_weight


@inlined
def _exchange_missing_side(search: np.record) -> None:
    """No threshold sends only missing values left, so such a split sends only them right."""
    if search.key == MISSING_KEY:
        search.key, search.next_key, search.missing_go_left = BYTE_KEYS - 1, BYTE_KEYS, 0
        search.left_weight = search.weight - search.left_weight


@inlined
def search_pair(search: np.record, columns: FeatureKeys, scratch: VectorScratch, start: int, feature: int) -> bool:
    """Record the split of a node with two rows, if `feature` separates them. All such splits have the same gain."""
    column = view_from(columns.bins, search.origin + feature * search.feature_stride)
    rows, payloads = view_from(scratch.rows, start), view_from(scratch.payloads, start)
    first = signed(column[unsigned(rows[0] * search.row_stride)])
    second = signed(column[unsigned(rows[1] * search.row_stride)])
    search.key, search.next_key = min(first, second), max(first, second)
    search.left_weight = get_weight(payloads[unsigned(second < first)])
    if first == second or min(search.left_weight, search.weight - search.left_weight) < search.min_side_weight:
        return False
    search.feature, search.has_missing, search.missing_go_left = feature, search.key == MISSING_KEY, 1
    if columns.n_categories[unsigned(feature)]:
        _record_set(search, 1 << first | 1 << second, 1 << search.key)
    else:
        _exchange_missing_side(search)
    return True


@inlined
def search_features(
    search: np.record, columns: FeatureKeys, scratch: VectorScratch, start: int, first: int, n_lanes: int
) -> None:
    """Update the best split if one of `n_lanes` features from `scratch.features[first]` has a better one.

    Beyond `max_features`, the first feature that can split the node wins.
    """
    starts, entries = stack_array(np.uint64, LANES), stack_array(np.int32, MAX_ENTRIES)
    ranks, present = stack_array(np.uint8, ALL_RANKS), stack_array(np.int64, LANES)
    bins, features = view_from(columns.bins, search.origin), view_from(scratch.features, first)
    histogram = scratch.histogram
    rows, payloads = view_from(scratch.rows, start), view_from(scratch.payloads, start)
    is_sorted, n_steps, categorical_lanes = search.n_rows <= MAX_SORTED_ROWS, 0, 0
    for lane in range(LANES):
        starts[lane] = features[lane] * unsigned(search.feature_stride * (lane < n_lanes))
    for lane in range(unsigned(n_lanes)):
        categorical_lanes |= signed(columns.n_categories[features[lane]] > 0) << signed(lane)
    if is_sorted:
        n_steps = search.n_rows
        _gather_entries(search, bins, starts, rows, payloads, entries)
    else:
        for lane in range(unsigned(n_lanes)):
            n_steps = max(n_steps, scratch.n_keys[features[lane]])
        fill_histogram(search, bins, starts, n_lanes, rows, payloads, histogram)
        if search.n_classes:
            sum_class_planes(search, scratch, n_steps)
    unranked = categorical_lanes
    while unranked:
        index, unranked = count_trailing_zeros(unranked), unranked & (unranked - 1)
        label = signed(scratch.labels[draw_index(search, search.n_channels) if search.n_channels > 2 else 0])
        lane_ranks = view_from(ranks, index * SET_KEYS)
        if is_sorted:
            present[index] = rank_entries(search, scratch.category_sums, entries, index, label, lane_ranks)
        else:
            present[index] = rank_bins(search, scratch, scratch.n_keys[features[index]], index, label, lane_ranks)
    used_lanes = (1 << n_lanes) - 1
    if is_sorted:
        sort_lanes(entries, n_steps)
        missing_lanes = pack_mask(load(entries, 0, LANES) <= PAYLOAD_MASK) & used_lanes
    else:
        missing_lanes = pack_mask(load(histogram, WEIGHT * PLANE_SIZE, LANES) > 0)

    # Missing values have the lowest key, so they are on the left. Skipping them tries them on the right.
    best, other, right_lanes = stack_array(np.int32, CANDIDATE_SIZE), stack_array(np.int32, CANDIDATE_SIZE), 0
    if is_sorted:
        scan_steps(search, scratch, entries, n_steps, boolean(True), boolean(False), best)
    else:
        scan_steps(search, scratch, histogram, n_steps, boolean(False), boolean(False), best)
    if missing_lanes:
        scan_steps(search, scratch, entries if is_sorted else histogram, n_steps, is_sorted, boolean(True), other)
        is_right = load(other, GAIN, LANES) > load(best, GAIN, LANES)
        for field in range(0, CANDIDATE_SIZE, LANES):
            store(best, field, where(is_right, load(other, field, LANES), load(best, field, LANES)))
        right_lanes = pack_mask(is_right)

    gains = where(convert(iota(LANES), np.int32) < np.int32(n_lanes), load(best, GAIN, LANES), NO_GAIN)
    gain = reduce_max(gains)
    if gain > NO_GAIN and (search.gain_bits == NO_GAIN or gain > search.gain_bits + TIED_ULPS):
        index = count_trailing_zeros(
            pack_mask(gains >= (max(0, gain - TIED_ULPS) if first < search.max_features else 0))
        )
        step, search.left_weight = signed(best[unsigned(STEP + index)]), best[unsigned(LEFT_WEIGHT + index)]
        search.gain_bits, search.feature = gain, features[unsigned(index)]
        search.has_missing, search.missing_go_left = missing_lanes >> index & 1, ~right_lanes >> index & 1
        if is_sorted:
            search.key = entries[unsigned(step * LANES + index)] >> PAYLOAD_BITS
            search.next_key = entries[unsigned((step + 1) * LANES + index)] >> PAYLOAD_BITS
        else:
            search.key, step = step, step + 1
            while step < n_steps and not histogram[unsigned(WEIGHT * PLANE_SIZE + step * LANES + index)]:
                step += 1
            search.next_key = step if step < n_steps else BYTE_KEYS
        if categorical_lanes >> index & 1:
            is_left = load(ranks, index * SET_KEYS, SET_KEYS) <= search.key
            _record_set(search, present[index], pack_mask(is_left) & present[index])
        else:
            _exchange_missing_side(search)
    if not is_sorted:
        clear_histogram(search, scratch, n_steps)
