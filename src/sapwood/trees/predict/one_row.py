"""Predicting one row, in a call whose arguments cost as little as possible to pass."""

from collections.abc import Callable
from functools import cache

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba import typeof, types

from sapwood.features.opcodes import read_row_feature
from sapwood.runtime.intrinsics import intrinsic, stack_array
from sapwood.runtime.jit import kernel, unsigned
from sapwood.runtime.numba_internals import (
    Context,
    Lowering,
    NumbaType,
    Signature,
    Values,
    build_array,
    get_element_pointer,
)
from sapwood.runtime.simd import LANES
from sapwood.trees.predict.packing import LEAF_TEST, NODE, PackedTrees
from sapwood.trees.predict.traversal import add_leaves, write_predictions

MAX_ROW_FEATURES, MAX_ROW_SUMS = 2048, 256 * LANES  # Both are kept on the stack.
ROW_BLOCK_SIZE = 2 * (MAX_ROW_FEATURES + 1)
ADDRESS, LENGTH, WIDTH = range(3)
N_ARRAYS = len(PackedTrees._fields)


def make_descriptors(packed: PackedTrees, n_predictions: int) -> np.ndarray | None:
    """Return the addresses and shapes of the arrays of `packed`, or None if it is too wide for `predict_one_row`.

    Passing an array to a kernel costs as much as traversing twenty trees, so the one-row kernel takes only the address
    of this. It is valid for as long as `packed` lives.
    """
    if len(packed.used_features) > MAX_ROW_FEATURES or n_predictions * LANES > MAX_ROW_SUMS:
        return None
    return np.array([(array.ctypes.data, len(array), array.shape[-1]) for array in packed], np.int64)


@intrinsic
def _view_array(typing: object, address: NumbaType, dtype: NumbaType, shape: NumbaType) -> Lowering:
    element = dtype.dtype  # Of a scalar type or of a record's dtype.
    array_type, sizes = types.Array(element, len(shape), "C"), types.UniTuple(types.intp, len(shape))

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        data = builder.inttoptr(values[0], context.get_data_type(array_type.dtype).as_pointer())
        lengths = [builder.extract_value(values[2], axis) for axis in range(array_type.ndim)]
        return build_array(context, builder, array_type, data, lengths)

    return array_type(types.intp, dtype, sizes), emit


@intrinsic
def _get_address(typing: object, buffer: NumbaType) -> Lowering:
    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        index = context.get_constant(types.intp, 0)
        return builder.ptrtoint(get_element_pointer(context, builder, buffer, values[0], index, 0), index.type)

    return types.intp(buffer), emit


@kernel
def predict_one_row(descriptors_address: int, link: int, row: bytes, item_size: int, predictions: np.ndarray) -> None:
    """`row` holds float32 or float64 values. As bytes, rows of every dtype and layout share one compilation."""
    descriptors = _view_array(descriptors_address, np.int64, (N_ARRAYS, WIDTH + 1))
    address, length, width = descriptors[:, ADDRESS], descriptors[:, LENGTH], descriptors[:, WIDTH]
    packed = PackedTrees(
        used_features=_view_array(address[0], np.int64, (length[0],)),
        ops=_view_array(address[1], np.int64, (length[1], width[1])),
        parameters=_view_array(address[2], np.float64, (length[2],)),
        trees=_view_array(address[3], np.int64, (length[3], width[3])),
        nodes=_view_array(address[4], NODE, (length[4],)),
        values=_view_array(address[5], np.float64, (length[5], width[5])),
        set_starts=_view_array(address[6], np.int64, (length[6],)),
        set_categories=_view_array(address[7], np.int32, (length[7],)),
        bitmap_starts=_view_array(address[8], np.int64, (length[8],)),
        bitmaps=_view_array(address[9], np.int64, (length[9],)),
        base=_view_array(address[10], np.float64, (length[10],)),
    )
    # Each slot has two values, so that one comparison also routes a missing value: NaN to go right, and -inf to go
    # left. A node's test is the index of the one to read.
    block = stack_array(np.float64, ROW_BLOCK_SIZE)
    block[LEAF_TEST] = -np.inf
    sums = _view_array(stack_array(np.float64, MAX_ROW_SUMS).ctypes.data, np.float64, (predictions.size, LANES))
    for output in range(len(sums)):
        for lane in range(LANES):
            sums[output, lane] = 0.0
    singles = _view_array(_get_address(row), np.float32, (1, len(row) // 4))
    doubles = _view_array(_get_address(row), np.float64, (1, len(row) // 8))
    for slot in range(length[0]):
        if item_size == 4:
            value = read_row_feature(singles, packed.ops, packed.parameters, packed.used_features[unsigned(slot)])
        else:
            value = read_row_feature(doubles, packed.ops, packed.parameters, packed.used_features[unsigned(slot)])
        block[unsigned(2 * slot + 2)], block[unsigned(2 * slot + 3)] = value, value if value == value else -np.inf
    add_leaves(packed, block, 1, sums)
    write_predictions(link, sums, 0, 1, predictions)


@cache
def get_row_kernel() -> Callable[[int, int, bytes, int, np.ndarray], None]:
    """Return `predict_one_row` without Numba's dispatch on argument types, which is a twentieth of a one-row call."""
    signature = types.int64, types.int64, typeof(b""), types.int64, types.float64[:, ::1]
    return predict_one_row.compile(signature)  # type: ignore[attr-defined]
