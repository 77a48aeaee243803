"""Scalar instructions that Numba does not expose, for use inside kernels."""

from collections.abc import Callable

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import extending, types

from sapwood.runtime.numba_internals import (
    Context,
    Intrinsic,
    Lowering,
    NumbaType,
    Signature,
    Values,
    allocate_on_stack,
    build_array,
    call_llvm,
    get_element_pointer,
)

INT32, BOOLEAN = ir.IntType(32), ir.IntType(1)


def intrinsic(definition: Callable[..., Lowering]) -> Intrinsic:
    """Define a function by the LLVM IR that it emits. Constant arguments arrive as literals."""
    return extending.intrinsic(prefer_literal=True)(definition)


@intrinsic
def prefetch(typing: object, array: NumbaType, index: NumbaType) -> Lowering:
    """Start fetching an element of a flat view of `array` into the cache. Any index is safe."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> None:
        pointer = builder.bitcast(
            get_element_pointer(context, builder, array, values[0], values[1], count=0), ir.IntType(8).as_pointer()
        )
        for_reading, every_cache_level, as_data = INT32(0), INT32(3), INT32(1)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, every_cache_level, as_data)

    return types.void(array, types.intp), emit


@intrinsic
def load_from_address(typing: object, address: NumbaType, dtype: NumbaType) -> Lowering:
    """Read a value of a NumPy scalar type from an address."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        element = context.get_value_type(dtype.instance_type)
        return builder.load(builder.inttoptr(values[0], element.as_pointer()), align=1)

    return dtype.instance_type(types.intp, dtype), emit


@intrinsic
def stack_array(typing: object, dtype: NumbaType, size: NumbaType) -> Lowering:
    """Return a small array of constant size. It is uninitialized, and is valid until the function returns."""
    array_type = types.Array(dtype.instance_type, 1, "C")

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        data = allocate_on_stack(builder, context.get_data_type(array_type.dtype), size.literal_value)
        data.align = 64
        return build_array(context, builder, array_type, data, [values[1]])

    return array_type(dtype, size), emit


@intrinsic
def view_from(typing: object, array: NumbaType, start: NumbaType) -> Lowering:
    """Return `array.reshape(-1)[start:]`, without the function call and the branches. `start` must be in range."""
    view_type = types.Array(array.dtype, 1, "C")

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        data = get_element_pointer(context, builder, array, values[0], values[1], count=0)
        size = context.make_array(array)(context, builder, values[0]).nitems
        return build_array(context, builder, view_type, data, [builder.sub(size, values[1])])

    return view_type(array, types.intp), emit


def _define_bit_count(name: str, *flags: Value) -> Intrinsic:
    @intrinsic
    def count(typing: object, bits: NumbaType) -> Lowering:
        def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
            return call_llvm(builder, f"llvm.{name}.i64", values[0].type, *values, *flags)

        return types.int64(types.int64), emit

    return count


count_ones, count_trailing_zeros = _define_bit_count("ctpop"), _define_bit_count("cttz", BOOLEAN(0))
count_leading_zeros = _define_bit_count("ctlz", BOOLEAN(0))
