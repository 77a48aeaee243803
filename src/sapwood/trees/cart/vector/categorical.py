"""Replacing a lane's categories by their ranks in order of mean target, after which the lane is searched as a number.

With more than two classes, the order is that of one random class.
"""

import numpy as np

from sapwood.runtime.intrinsics import count_trailing_zeros, stack_array
from sapwood.runtime.jit import inlined, signed, subroutine, unsigned
from sapwood.runtime.simd import LANES, convert, load, splat, store
from sapwood.trees.cart.state import CHANNEL, COUNT, WEIGHT
from sapwood.trees.cart.vector.state import (
    MAX_LABEL,
    PAYLOAD_BITS,
    PAYLOAD_MASK,
    PLANE_SIZE,
    SET_KEYS,
    VectorScratch,
    get_label,
    get_weight,
)

MEAN_RANGE = 2**24  # A mean in this range and a key fit in an int32.


@subroutine
def _rank_categories(search: np.record, sums: np.ndarray, present: int, ranks: np.ndarray) -> None:
    """Rank the keys in the mask `present` from 1, and clear their `sums`: a channel's sum above 32 bits of weight."""
    orders, n_below, n_present = stack_array(np.int32, SET_KEYS), stack_array(np.int32, LANES), 0
    scale = MEAN_RANGE / (1 if search.n_classes else MAX_LABEL + 1)
    while present:
        key = count_trailing_zeros(present)
        total, sums[unsigned(key)] = sums[unsigned(key)], 0
        orders[unsigned(n_present)] = int((total >> 32) * scale / np.int32(total)) * SET_KEYS + key
        n_present, present = n_present + 1, present & (present - 1)
    for first in range(0, n_present, LANES):
        vector, counts = load(orders, first, LANES), splat(np.int32(1), LANES)
        for other in range(unsigned(n_present)):
            counts += convert(vector > orders[other], np.int32)
        store(n_below, 0, counts)
        for index in range(min(LANES, n_present - first)):
            ranks[unsigned(orders[unsigned(first + index)] & SET_KEYS - 1)] = n_below[unsigned(index)]


@inlined
def rank_entries(
    search: np.record, sums: np.ndarray, entries: np.ndarray, lane: int, label: int, ranks: np.ndarray
) -> int:
    """Replace the keys of one lane of `entries` by their `ranks`, and return the mask of those keys."""
    present = 0
    for row in range(search.n_rows):
        entry = signed(entries[unsigned(row * LANES + lane)])
        value = signed(get_label(entry) == label) if search.n_classes else get_label(entry)
        sums[unsigned(entry >> PAYLOAD_BITS)] += ((value << 32) + 1) * get_weight(entry)
        present |= 1 << (entry >> PAYLOAD_BITS)
    _rank_categories(search, sums, present, ranks)
    for row in range(search.n_rows):
        entry = signed(entries[unsigned(row * LANES + lane)])
        rank = signed(ranks[unsigned(entry >> PAYLOAD_BITS)])
        entries[unsigned(row * LANES + lane)] = rank << PAYLOAD_BITS | entry & PAYLOAD_MASK
    return present


@inlined
def rank_bins(search: np.record, scratch: VectorScratch, n_keys: int, lane: int, label: int, ranks: np.ndarray) -> int:
    """Move the bins of one lane of the histogram to their `ranks`, and return the mask of the occupied keys."""
    histogram, moved, present = scratch.histogram, stack_array(np.int32, SET_KEYS), 0
    for key in range(n_keys):
        weight = signed(histogram[unsigned(WEIGHT * PLANE_SIZE + key * LANES + lane)])
        total = signed(histogram[unsigned((CHANNEL + label) * PLANE_SIZE + key * LANES + lane)])
        scratch.category_sums[unsigned(key)], ranks[unsigned(key)] = total << 32 | weight, 0
        present |= signed(weight > 0) << key
    _rank_categories(search, scratch.category_sums, present, ranks)
    for index in range(COUNT if search.min_leaf > 1 else WEIGHT, CHANNEL + search.n_channels):
        plane = index if index < CHANNEL else CHANNEL + signed(scratch.labels[unsigned(index - CHANNEL)])
        for key in range(n_keys):
            bin_offset = unsigned(plane * PLANE_SIZE + key * LANES + lane)
            moved[unsigned(key)], histogram[bin_offset] = histogram[bin_offset], 0
        for key in range(n_keys):
            histogram[unsigned(plane * PLANE_SIZE + ranks[unsigned(key)] * LANES + lane)] = moved[unsigned(key)]
    return present
