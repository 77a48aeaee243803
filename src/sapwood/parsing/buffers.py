"""NumPy views of the buffers of Arrow arrays."""

import numpy as np
import pyarrow as pa

from sapwood.runtime.types import BoolArray, IntArray


def get_buffers(texts: pa.Array) -> tuple[np.ndarray, IntArray]:
    """Return the bytes of a string array, and the offset of each text followed by that of the end."""
    _, offset_buffer, data = texts.buffers()
    offsets: np.ndarray = np.frombuffer(offset_buffer, np.int32 if texts.type == pa.string() else np.int64)
    text = np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8)
    return text, offsets[texts.offset : texts.offset + len(texts) + 1]


def get_kernel_buffers(texts: pa.Array) -> tuple[np.ndarray, IntArray]:
    """Like `get_buffers`, with the same types for nearly every array, since each type is compiled separately."""
    text, offsets = get_buffers(texts)
    offsets = offsets.astype(np.int32, copy=False) if len(text) < 2**31 else offsets
    offsets.flags.writeable = False
    return text, offsets


def get_valid_mask(values: pa.Array) -> BoolArray:
    """NumPy unpacks bits several times as fast as Arrow."""
    is_valid = values.is_valid()
    bits = np.frombuffer(is_valid.buffers()[1] or b"", np.uint8)
    return np.unpackbits(bits, count=is_valid.offset + len(values), bitorder="little")[is_valid.offset :].view(bool)


def convert_to_numpy(numbers: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return integers or floats as `to_numpy` does, which branches on each null and so is several times as slow."""
    if not numbers.null_count or isinstance(numbers, pa.ChunkedArray):
        return numbers.to_numpy(zero_copy_only=False)
    values = pa.Array.from_buffers(numbers.type, len(numbers), [None, numbers.buffers()[1]], 0, numbers.offset)
    floats = values.to_numpy().astype(np.float32 if numbers.type == pa.float32() else np.float64)
    floats[np.flatnonzero(~get_valid_mask(numbers))] = np.nan
    return floats


def pack_bits(mask: BoolArray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(mask, bitorder="little"))
