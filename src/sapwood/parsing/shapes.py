"""The shape of a text is the text with its digits made equal: $1,234.50 has the shape $1,111.11.

A column of numbers or dates has few shapes, so a slow pattern runs once per shape instead of once per row.
"""

import numpy as np
import pyarrow as pa

from sapwood.parsing.buffers import get_buffers, get_valid_mask, pack_bits
from sapwood.parsing.vector_numbers import ZERO
from sapwood.runtime.types import BoolArray

ONE = ZERO + 1


def encode_shapes(texts: pa.Array, keeps_leading_zeros: bool = False) -> pa.DictionaryArray:
    """Return the shape of each text.

    >>> encode_shapes(pa.array(["$1,234.50", None, "$9,000.05"]), keeps_leading_zeros=True).to_pylist()
    ['$1,111.11', None, '$1,011.01']
    """
    data, offsets = _get_slice_buffers(texts)
    is_replaced = is_digit = _find_digits(data)
    if keeps_leading_zeros:
        follows_digit = np.append(False, is_digit)
        follows_digit[offsets] = False
        is_replaced = is_digit & ((data != ZERO) | follows_digit[:-1])
    return _replace_bytes(texts, data + is_replaced * (ONE - data), offsets).dictionary_encode()


def copy_digits(texts: pa.Array, templates: pa.Array) -> pa.Array:
    """Fill each template with the digits of its text, which has as many. Neither may be null.

    >>> copy_digits(pa.array(["($1,234.50)"]), pa.array(["-1111.11"])).to_pylist()
    ['-1234.50']
    """
    source, (data, offsets) = _get_slice_buffers(texts)[0], _get_slice_buffers(templates)
    filled = data.copy()
    filled[_find_digits(data)] = source[_find_digits(source)]
    return _replace_bytes(templates, filled, offsets)


def _find_digits(data: np.ndarray) -> BoolArray:
    return data - ZERO < 10


def _get_slice_buffers(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Like `get_buffers`, without the rest of the array of which `texts` may be a slice."""
    data, offsets = get_buffers(texts)
    return data[offsets[0] : offsets[-1]], offsets - offsets[0]


def _replace_bytes(texts: pa.Array, data: np.ndarray, offsets: np.ndarray) -> pa.Array:
    validity = pack_bits(get_valid_mask(texts)) if texts.null_count else None
    return pa.Array.from_buffers(texts.type, len(texts), [validity, pa.py_buffer(offsets), pa.py_buffer(data)])
