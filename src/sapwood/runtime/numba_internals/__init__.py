"""Every use of Numba's private interfaces. Check this package before raising Numba's bound in pyproject.toml.

This module has the helpers of intrinsics, `target.py` and `front_end.py` the compiler, and `code_store.py` its cache.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global

NO_REFERENCE_COUNTING = {"_nrt": False}

# Numba builds these objects' attributes dynamically, so its annotations do not describe them.
type NumbaType = Any
type Context = Any
type Signature = Any
type Values = Sequence[Value]
type Lowering = tuple[Signature, Callable[..., Value | None]]  # What the definition of an intrinsic returns.
type Intrinsic = Callable[..., Any]


class ArrayFields:
    """Reads the fields of an array from its LLVM value. Numba's proxy copies the value to the stack at each access."""

    def __init__(self, context: Context, builder: IRBuilder, array_type: NumbaType, array: Value) -> None:
        self._get_field = partial(context.data_model_manager[array_type].get, builder, array)

    def __getattr__(self, name: str) -> Value:
        value = vars(self)[name] = self._get_field(name)
        return value


def register_typing_rule(function: Callable[..., object], infer_signature: Callable[..., Signature]) -> None:
    """Type calls of `function` by `infer_signature(*argument_types)`, which returns None for types that it rejects."""

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, argument_types: Sequence[NumbaType], keyword_types: object) -> Signature:
            return infer_signature(*argument_types)


def call_llvm(builder: IRBuilder, name: str, result_type: ir.Type, *arguments: Value) -> Value:
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def get_element_pointer(
    context: Context, builder: IRBuilder, array_type: NumbaType, array: Value, index: Value, count: int
) -> Value:
    """Point at `count` elements of a flat view of an array, checking them when Numba checks bounds."""
    if array_type.layout != "C":
        raise TypeError(f"Expected a C-contiguous array, not {array_type}.")
    parts = ArrayFields(context, builder, array_type, array)
    if context.enable_boundscheck and count:
        for end in (index, builder.add(index, index.type(count - 1))):
            cgutils.do_boundscheck(context, builder, end, parts.nitems)
    return builder.gep(parts.data, [index])


def allocate_on_stack(builder: IRBuilder, item_type: ir.Type, item_count: int) -> Value:
    """Return a pointer to stack memory that is allocated once per call of the function, even inside a loop."""
    return cgutils.alloca_once(builder, item_type, size=item_count)


def build_array(context: Context, builder: IRBuilder, array_type: types.Array, data: Value, shape: Values) -> Value:
    """Return a C-contiguous array of one or two dimensions over the pointer `data`, which it does not own."""
    array = context.make_array(array_type)(context, builder)
    item_size = context.get_constant(types.intp, context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
    strides = [*(builder.mul(item_size, length) for length in shape[1:]), item_size]
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=item_size, meminfo=None)
    return array._getvalue()
