"""A sorting network whose elements are vectors, so that it sorts each lane independently and without branches."""

import numpy as np

from sapwood.runtime.arrays import compute_offsets
from sapwood.runtime.intrinsics import stack_array
from sapwood.runtime.jit import inlined, signed, subroutine, unsigned
from sapwood.runtime.simd import LANES, load, maximum, minimum, store

BLOCK = 8  # Two blocks of vectors fill AVX2's registers.
MAX_BLOCKS = 20
PAIR_SIZE = 2 * BLOCK * LANES


def _list_comparisons(n_items: int) -> list[tuple[int, int]]:
    """Return Batcher's odd-even merge sort. It also sorts blocks, if a comparison merges two and splits them again.

    >>> _list_comparisons(4)
    [(0, 1), (2, 3), (0, 2), (1, 3), (1, 2)]
    """
    sizes = [1 << power for power in range((n_items - 1).bit_length())]
    return [
        (lower, lower + distance)
        for size in sizes
        for distance in reversed(sizes[: size.bit_length()])
        for lower in range(n_items - distance)
        if bool(lower & distance) == (distance < size) and lower ^ (lower + distance) < 2 * size
    ]


_NETWORKS = [_list_comparisons(n_blocks) for n_blocks in range(MAX_BLOCKS + 1)]
MERGES = np.array([pair for network in _NETWORKS for pair in network], np.uint8)
MERGE_STARTS = compute_offsets([len(network) for network in _NETWORKS])


@inlined
def _order_pair(entries: np.ndarray, lower: int, upper: int) -> None:
    first, second = load(entries, lower * LANES, LANES), load(entries, upper * LANES, LANES)
    store(entries, lower * LANES, minimum(first, second))
    store(entries, upper * LANES, maximum(first, second))


@inlined
def _sort_bitonic_block(entries: np.ndarray, start: int) -> None:
    for index in range(4):
        _order_pair(entries, start + index, start + index + 4)
    for index in range(4):
        _order_pair(entries, start + index + (index & 2), start + index + (index & 2) + 2)
    for index in range(4):
        _order_pair(entries, start + 2 * index, start + 2 * index + 1)


@inlined
def _copy_block(source: np.ndarray, source_start: int, output: np.ndarray, output_start: int) -> None:
    for index in range(BLOCK):
        store(output, (output_start + index) * LANES, load(source, (source_start + index) * LANES, LANES))


@subroutine
def sort_lanes(entries: np.ndarray, n_vectors: int) -> None:
    """Sort `entries[vector, lane]` along its first axis. It must be padded to whole blocks with a maximal value."""
    n_blocks, pair = (n_vectors + BLOCK - 1) // BLOCK, stack_array(np.int32, PAIR_SIZE)  # This stays in registers.
    for block in range(n_blocks):
        start = block * BLOCK
        _sort_bitonic_block(entries, start)  # With the next seven comparisons, this is an optimal network for eight.
        _order_pair(entries, start + 2, start + 4)
        _order_pair(entries, start + 3, start + 5)
        _order_pair(entries, start + 1, start + 4)
        _order_pair(entries, start + 3, start + 6)
        for index in range(1, BLOCK - 1, 2):
            _order_pair(entries, start + index, start + index + 1)
    for merge in range(MERGE_STARTS[unsigned(n_blocks)], MERGE_STARTS[unsigned(n_blocks + 1)]):
        lower, upper = MERGES[unsigned(merge), 0] * BLOCK, MERGES[unsigned(merge), 1] * BLOCK
        for index in range(BLOCK):
            first, second = (
                load(entries, (lower + index) * LANES, LANES),
                load(entries, (upper + BLOCK - 1 - index) * LANES, LANES),
            )
            store(pair, index * LANES, minimum(first, second))
            store(pair, (BLOCK + index) * LANES, maximum(first, second))
        _sort_bitonic_block(pair, signed(0))
        _copy_block(pair, signed(0), entries, lower)
        _sort_bitonic_block(pair, signed(BLOCK))
        _copy_block(pair, signed(BLOCK), entries, upper)
