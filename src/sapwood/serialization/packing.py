"""Lossless encodings of numeric arrays: a dictionary in a byte order that deflates well, or a narrower dtype."""

from functools import partial

import numpy as np
import pyarrow as pa
from msgspec import UNSET, UnsetType, field
from numpy.typing import DTypeLike

from sapwood.runtime.arrays import require_array
from sapwood.runtime.threads import split_range
from sapwood.serialization.schema import Deferred, Record, StoredArray

# Encoding needs several times a block's size, so a large array is processed in this many blocks, one at a time.
BLOCK_COUNT = 16
MIN_BLOCK_SIZE = 1 << 17
MAX_STORED_VALUES = 1 << 16  # Up to this many, compression costs more time than its bytes are worth.


class PackedBlock(Record):
    """Each distinct value once, and a code for each element. Both are in byte planes: all first bytes, all second...

    Without `codes`, `values` is the elements themselves.
    """

    values: np.ndarray = field(name="distinct")
    codes: np.ndarray | UnsetType = field(name="codes", default=UNSET)


type PackedArray = list[Deferred[PackedBlock]]


def pack_array(array: np.ndarray, uses_dictionary: bool = True) -> PackedArray:
    values, pack_block = array.reshape(-1), _encode_dictionary if uses_dictionary else _narrow_dtype
    block_size = max(MIN_BLOCK_SIZE, len(values) // BLOCK_COUNT + 1)
    return [Deferred(partial(pack_block, values[start:stop])) for start, stop in split_range(len(values), block_size)]


def unpack_array(blocks: PackedArray, size: int, dtype: DTypeLike) -> np.ndarray:
    """Raise ValueError unless `blocks` hold `size` values that `dtype` represents exactly."""
    array, start = np.empty(size, dtype), 0
    for block in blocks:
        start += _unpack_block(block.compute(), array[start:])
    if start != size:
        raise ValueError(f"expected {size} packed values, found {start}")
    return array


def _narrow_dtype(values: np.ndarray) -> PackedBlock:
    low, high = values.min(), values.max()
    for limits in np.iinfo("int8"), np.iinfo("int16"), np.iinfo("int32"):
        if limits.dtype.itemsize < values.itemsize and limits.min <= low and high <= limits.max:
            narrowed = values.astype(limits.dtype)
            if narrowed.astype(values.dtype).tobytes() == values.tobytes():  # Unlike ==, this keeps -0.0.
                values = narrowed
            break
    return PackedBlock(values.view(StoredArray) if len(values) <= MAX_STORED_VALUES else values)


def _encode_dictionary(values: np.ndarray) -> PackedBlock:
    encoded = pa.array(values.astype("<f8", copy=False).view("<u8")).dictionary_encode()
    dictionary, codes = encoded.dictionary.to_numpy(), encoded.indices.to_numpy()
    # The first occurrence of a value always has the next unused code, so 0 can represent it.
    is_first = np.append(True, codes[1:] > np.maximum.accumulate(codes[:-1]))
    codes = np.where(is_first, 0, codes + 1).astype("<u4")
    plane_count = (len(dictionary).bit_length() + 7) // 8
    return PackedBlock(_split_planes(dictionary), _split_planes(codes)[:plane_count])


def _unpack_block(block: PackedBlock, output: np.ndarray) -> int:
    """Write the block's values to the start of `output`, and return their count."""
    if block.codes is UNSET:
        require_array(block.values, block.values.dtype, (min(block.values.size, len(output)),))
        np.copyto(output[: len(block.values)], block.values, casting="safe")
        return len(block.values)
    size = min(block.codes.shape[-1], len(output))
    require_array(block.values, np.uint8, (8, block.values.shape[-1]))
    require_array(block.codes, np.uint8, (min(max(len(block.codes), 1), 4), size))
    dictionary, code_bytes = block.values.T.copy().view("<f8")[:, 0], np.zeros((size, 4), np.uint8)
    code_bytes[:, : len(block.codes)] = block.codes.T
    codes = code_bytes.view("<u4")[:, 0].astype(np.int64) - 1
    codes[codes < 0] = np.arange(np.count_nonzero(codes < 0))
    require_array(codes, np.int64, (size,), (0, len(dictionary)))
    with np.errstate(invalid="ignore"):
        converted = dictionary.astype(output.dtype)
    if not np.array_equal(converted, dictionary, equal_nan=True):
        raise ValueError(f"a packed value is not representable as {output.dtype}")
    output[:size] = converted[codes]
    return size


def _split_planes(values: np.ndarray) -> np.ndarray:
    return values.view(np.uint8).reshape(len(values), values.itemsize).T.copy()
