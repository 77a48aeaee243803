"""Partitioning row indices a vector at a time, by filling their range from both ends."""

import numpy as np

from sapwood.runtime.intrinsics import count_ones
from sapwood.runtime.jit import inlined, unsigned
from sapwood.runtime.simd import LANES, Vector, convert, iota, lookup, store


def _encode_permutation(mask: int) -> int:
    """Order the lanes: those set in `mask`, then the others reversed. Each lane index takes 4 bits."""
    lanes = sorted(range(LANES), key=lambda index: index if mask >> index & 1 else 2 * LANES - index)
    return sum(index << 4 * position for position, index in enumerate(lanes))


PERMUTATIONS = np.array([_encode_permutation(mask) for mask in range(2**LANES)], np.uint32)


@inlined
def partition_vector(order: np.ndarray, front: int, back: int, rows: Vector, to_front: int) -> tuple[int, int]:
    """Write the rows whose bits are set in `to_front` from `front` on, and the others just before `back`.

    Return the new front and back. All the rows are written to both ends, and later calls overwrite the wrong ones,
    so `back - front` must be a multiple of LANES.
    """
    permuted = lookup(rows, (PERMUTATIONS[unsigned(to_front)] >> convert(iota(LANES) * 4, np.uint32)) & 7)
    store(order, front, permuted)
    store(order, back - LANES, permuted)
    return front + count_ones(to_front), back - LANES + count_ones(to_front)
