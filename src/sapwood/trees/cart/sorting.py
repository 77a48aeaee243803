"""Sorting inside kernels."""

import numpy as np

from sapwood.runtime.jit import inlined, signed, subroutine, unsigned
from sapwood.trees.cart.state import DIGIT_BITS

KEY_SHIFT = np.uint64(32)


@inlined
def get_key(entry: np.uint64) -> int:
    return signed(entry >> KEY_SHIFT)


@inlined
def get_position(entry: np.uint64) -> np.uint32:
    return np.uint32(entry)


@inlined
def _count_bits(number: int) -> int:
    length = 0
    while number >> length:
        length += 1
    return length


@subroutine
def sort_keys(keys: np.ndarray, n_keys: int, highest: int, sorting: np.ndarray) -> int:
    """Radix-sort (key, position) entries. Return the index of the buffer of `sorting` that holds the result."""
    entries, buffer, starts = sorting[0], sorting[1], sorting[2]
    for position in range(unsigned(n_keys)):
        entries[position] = unsigned(keys[position]) << KEY_SHIFT | position
    n_bits, max_width = _count_bits(highest | 1), min(DIGIT_BITS, _count_bits(n_keys | 8))
    n_passes = (n_bits + max_width - 1) // max_width
    width = (n_bits + n_passes - 1) // n_passes
    mask, shift = unsigned((1 << width) - 1), KEY_SHIFT
    for _ in range(n_passes):
        for digit in range(mask + unsigned(1)):
            starts[digit] = 0
        for position in range(unsigned(n_keys)):
            starts[entries[position] >> shift & mask] += unsigned(1)
        cumulative = unsigned(0)
        for digit in range(mask + unsigned(1)):
            starts[digit], cumulative = cumulative, cumulative + starts[digit]
        for position in range(unsigned(n_keys)):
            entry = entries[position]
            index = starts[entry >> shift & mask]
            buffer[index], starts[entry >> shift & mask] = entry, index + unsigned(1)
        entries, buffer, shift = buffer, entries, shift + unsigned(width)
    return n_passes % 2


@subroutine
def sort_by_value(values: np.ndarray, items: np.ndarray, n_items: int) -> None:
    """Shell-sort the start of `values`, and permute `items` with them."""
    step = 1
    while step < n_items // 9:
        step = 3 * step + 1
    while step:
        for end in range(step, n_items):
            value, item, index = values[end], items[end], end
            while index >= step and values[unsigned(index - step)] > value:
                values[unsigned(index)] = values[unsigned(index - step)]
                items[unsigned(index)] = items[unsigned(index - step)]
                index -= step
            values[unsigned(index)], items[unsigned(index)] = value, item
        step //= 3
