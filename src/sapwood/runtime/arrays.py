"""Array allocation, validation and exact summation."""

import mmap
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fractions import Fraction
from math import prod

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sapwood.runtime.jit import kernel

CACHE_LINE = 64
MOVED_BYTES = 1 << 22
N_EXPONENTS, MANTISSA_BITS, LOW_BITS = 2048, 52, 26
# The value of the last bit of a float whose exponent field is 1 is 2 ** (1 - this).
EXPONENT_BIAS = 1075


def round_up[Number: (int, np.ndarray)](number: Number, multiple: int) -> Number:
    return -(-number // multiple) * multiple


def allocate_aligned(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros that start on a cache line. Pages that are never written cost no memory."""
    n_bytes = (prod(shape) if isinstance(shape, tuple) else shape) * np.dtype(dtype).itemsize
    memory = np.zeros(n_bytes + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + n_bytes].view(dtype).reshape(shape)


def allocate_lazily(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `allocate_aligned`, for an array of which little is used. NumPy would ask for huge pages, and fill each."""
    memory = mmap.mmap(-1, max(1, prod(shape) * np.dtype(dtype).itemsize), access=mmap.ACCESS_COPY)
    return np.ndarray(shape, dtype, memory)


def allocate_movable(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an array whose memory `move_array` can release."""
    array = allocate_lazily(shape, dtype)
    if sys.platform == "linux" and isinstance(array.base, mmap.mmap):
        with suppress(OSError):  # The kernel may be built without huge pages.
            array.base.madvise(mmap.MADV_HUGEPAGE)
    return array


def move_array(source: np.ndarray, destination: np.ndarray) -> None:
    """Copy `source`, which becomes undefined. If it is the start of a movable array, the two never both take memory.

    >>> source, destination = allocate_movable((1 << 20,), np.int64), np.zeros(999_999)
    >>> source[:] = 2
    >>> move_array(source[:999_999], destination)
    >>> float(destination.sum())
    1999998.0
    """
    memory = source.base.base if isinstance(source.base, np.ndarray) else source.base
    if sys.platform != "linux" or not isinstance(memory, mmap.mmap):
        destination[:] = source
        return
    step = MOVED_BYTES // source.itemsize
    for start in range(0, source.size, step):
        destination.reshape(-1, copy=False)[start : start + step] = source.reshape(-1)[start : start + step]
        memory.madvise(mmap.MADV_DONTNEED, start * source.itemsize, MOVED_BYTES)


def compute_offsets(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the start of each segment in the concatenation of segments of `sizes`, then the total size.

    >>> compute_offsets([2, 0, 3]).tolist()
    [0, 2, 2, 5]
    """
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def concatenate_arrays(arrays: Iterable[ArrayLike], dtype: DTypeLike) -> np.ndarray:
    """Concatenate any number of arrays, including none."""
    return np.concatenate([np.zeros(0, dtype), *arrays], dtype=dtype, casting="unsafe")


def require_array(
    array: np.ndarray, dtype: DTypeLike, shape: tuple[int, ...], within: tuple[float, float | np.ndarray] | None = None
) -> None:
    """Check an array from a file before a kernel trusts it. `within` is a half-open range for its values."""
    if array.dtype != dtype or array.shape != shape:
        raise ValueError(f"expected {np.dtype(dtype)}{list(shape)}, found {array.dtype}{list(array.shape)}")
    if within is not None and not ((within[0] <= array) & (array < within[1])).all():
        raise ValueError("an index is out of range")


def require_offsets(offsets: np.ndarray, n_segments: int, total: int, min_size: int = 0) -> None:
    """Check that `offsets` could have come from `compute_offsets`."""
    require_array(offsets, np.int64, (n_segments + 1,), (0, total + 1))
    if offsets[0] != 0 or offsets[-1] != total or (np.diff(offsets) < min_size).any():
        raise ValueError("offsets are out of order")


@kernel
def _add_by_exponent(bits: np.ndarray, groups: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(bits)):
        exponent = (bits[row] >> MANTISSA_BITS) & (N_EXPONENTS - 1)
        mantissa = (bits[row] & ((1 << MANTISSA_BITS) - 1)) | (min(exponent, 1) << MANTISSA_BITS)
        mantissa *= 1 | (bits[row] >> 63)
        halves = sums[groups[row] if len(groups) else 0, max(exponent, 1)]
        halves[0] += mantissa >> LOW_BITS
        halves[1] += mantissa & ((1 << LOW_BITS) - 1)


def compute_exact_sums(values: np.ndarray, groups: np.ndarray | None = None, n_groups: int = 1) -> np.ndarray:
    """Return each group's sum as a Fraction, so that it is independent of order. `values` must be finite.

    >>> float(compute_exact_sums(np.array([1e100, -0.5, -1e100]))[0])
    -0.5
    """
    sums, numerators = np.zeros((n_groups, N_EXPONENTS, 2), np.int64), [0] * n_groups
    groups = np.require(() if groups is None else groups, np.int32, ["C", "W"])
    _add_by_exponent(np.require(values, np.float64, ["C", "W"]).view(np.int64), groups, sums)
    for index in np.unique(np.flatnonzero(sums) >> 1).tolist():
        group, exponent = divmod(index, N_EXPONENTS)
        high, low = sums[group, exponent].tolist()
        numerators[group] += ((high << LOW_BITS) + low) << exponent
    return np.array([Fraction(numerator, 1 << EXPONENT_BIAS) for numerator in numerators])


def round_for_exact_sum(values: np.ndarray, max_value: float, n_values: int) -> np.ndarray:
    """Round values just enough that any sum of up to `n_values` of them, none above `max_value`, is exact."""
    step = np.ldexp(1.0, np.frexp(max_value)[1] + n_values.bit_length() - MANTISSA_BITS)
    return np.rint(values * (1 / step)) * step
