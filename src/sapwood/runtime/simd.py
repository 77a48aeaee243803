"""A Numba type for LLVM's vectors, with its operators and functions, for use inside kernels.

    total = splat(0.0, 8)
    for start in range(0, len(values), 8):  # Callers pad their arrays to whole vectors.
        total += load(values, start, 8)
    return reduce_sum(total)

Arithmetic, bit and comparison operators work lane by lane. A scalar operand is cast to the vector's element type and
broadcast, so nothing is widened by accident. Comparisons give vectors of booleans. A lane count is a constant. An array
is C-contiguous, and is indexed as if it were flat. LLVM splits a vector to fit the CPU's registers, so the same code
runs on AVX-512, AVX2 and NEON.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import lower_builtin, models, register_model

from sapwood.runtime.intrinsics import BOOLEAN, intrinsic
from sapwood.runtime.numba_internals import (
    Context,
    Intrinsic,
    Lowering,
    NumbaType,
    Signature,
    Values,
    call_llvm,
    get_element_pointer,
    register_typing_rule,
)

LANES = 8  # The default vector length: 512 bits of float64.
BLOCK_ROWS = 256  # Rows that a kernel processes together, so that their values stay in the L1 cache.
LANE_INDEX = ir.IntType(32)

type Vector = Any  # A value of VectorType, which exists only in compiled code.


class VectorType(types.Type):
    def __init__(self, element: NumbaType, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(name=f"Vector({element}x{lanes})")

    @property
    def is_float(self) -> bool:
        return isinstance(self.element, types.Float)

    @property
    def is_signed(self) -> bool:
        return self.element in types.signed_domain

    @property
    def bitwidth(self) -> int:
        return 1 if self.element == types.boolean else self.element.bitwidth

    @property
    def llvm_suffix(self) -> str:
        """This type's suffix in the name of an LLVM intrinsic."""
        return f"v{self.lanes}{'f' if self.is_float else 'i'}{self.bitwidth}"


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Context, vector: VectorType) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def shuffle(builder: IRBuilder, first: Value, second: Value, indices: list[int]) -> Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(LANE_INDEX, len(indices)), indices))


def broadcast(context: Context, builder: IRBuilder, value: Value, value_type: NumbaType, vector: VectorType) -> Value:
    """Return `value` as a vector, filling every lane with it if it is a scalar."""
    if isinstance(value_type, VectorType):
        return value
    scalar = context.cast(builder, value, value_type, vector.element)
    empty = ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, scalar, LANE_INDEX(0)), empty, [0] * vector.lanes)


def find_vector_type(*operands: NumbaType) -> NumbaType:
    """Return the one vector type among the operands, or None if there is none or they disagree."""
    vectors = {operand for operand in operands if isinstance(operand, VectorType)}
    return vectors.pop() if len(vectors) == 1 else None


def compare(builder: IRBuilder, symbol: str, vector: VectorType, left: Value, right: Value) -> Value:
    if vector.is_float:  # As in Python, NaN is unequal to everything, and neither above nor below.
        return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, left, right)
    return (builder.icmp_signed if vector.is_signed else builder.icmp_unsigned)(symbol, left, right)


def _define_operator(function: Callable[..., object], emit: Callable[..., Value], returns_mask: bool = False) -> None:
    def infer_signature(*operands: NumbaType) -> Signature:
        if vector := find_vector_type(*operands):
            result = VectorType(types.boolean, vector.lanes) if returns_mask else vector
            return result(*operands)
        return None

    def lower(context: Context, builder: IRBuilder, signature: Signature, operands: Values) -> Value:
        vector = find_vector_type(*signature.args)
        pairs = zip(operands, signature.args, strict=True)
        return emit(builder, vector, *(broadcast(context, builder, *pair, vector) for pair in pairs))

    register_typing_rule(function, infer_signature)
    for other in (VectorType, types.Number, types.Boolean):
        for operand_types in {(VectorType, other), (other, VectorType)}:
            lower_builtin(function, *operand_types)(lower)
    lower_builtin(function, VectorType)(lower)


def _make_instruction_emitter(for_floats: str, for_signed: str, for_unsigned: str) -> Callable[..., Value]:
    def emit(builder: IRBuilder, vector: VectorType, *operands: Value) -> Value:
        name = for_floats if vector.is_float else for_signed if vector.is_signed else for_unsigned
        return getattr(builder, name)(*operands)

    return emit


def _make_comparison_emitter(symbol: str) -> Callable[..., Value]:
    return lambda builder, vector, left, right: compare(builder, symbol, vector, left, right)


for _name, _instructions in {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "truediv": ("fdiv", "", ""),
    "and": ("", "and_", "and_"),
    "or": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "lshift": ("", "shl", "shl"),
    "rshift": ("", "ashr", "lshr"),
}.items():
    _define_operator(vars(operator)[f"__{_name}__"], _make_instruction_emitter(*_instructions))
    _define_operator(vars(operator)[f"__i{_name}__"], _make_instruction_emitter(*_instructions))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_operator(vars(operator)[_name], _make_comparison_emitter(_symbol), returns_mask=True)


@intrinsic
def multiply_add_pairs(typing: object, first: NumbaType, second: NumbaType) -> Lowering:
    """Multiply int16 lanes and add neighbouring products, giving half as many int32 lanes (x86's pmaddwd)."""
    result = VectorType(types.int32, first.lanes // 2)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        wide = ir.VectorType(ir.IntType(32), first.lanes)
        products = builder.mul(*(builder.sext(value, wide) for value in values))
        return builder.add(
            *(shuffle(builder, products, products, list(range(parity, first.lanes, 2))) for parity in (0, 1))
        )

    return result(first, first), emit


@intrinsic
def integer_abs(typing: object, vector: NumbaType) -> Lowering:
    """Return the absolute value of each integer lane."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        return call_llvm(builder, f"llvm.abs.{vector.llvm_suffix}", values[0].type, values[0], BOOLEAN(0))

    return vector(vector), emit


def _make_vector_type(element: NumbaType, lanes: NumbaType) -> VectorType:
    return VectorType(types.unliteral(element), lanes.literal_value)


@intrinsic
def load(typing: object, array: NumbaType, start: NumbaType, lanes: NumbaType) -> Lowering:
    """Read `lanes` elements, starting at `start`."""
    vector = _make_vector_type(array.dtype, lanes)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        pointer = get_element_pointer(context, builder, array, values[0], values[1], vector.lanes)
        return builder.load(pointer, typ=context.get_value_type(vector), align=1)

    return vector(array, types.intp, lanes), emit


@intrinsic
def load_strided(typing: object, address: NumbaType, stride: NumbaType, dtype: NumbaType, lanes: NumbaType) -> Lowering:
    """Read `lanes` values of a NumPy scalar type from an address, `stride` bytes apart."""
    vector = _make_vector_type(dtype.instance_type, lanes)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        loaded = context.get_value_type(vector)(ir.Undefined)
        for lane in range(vector.lanes):
            offset = builder.mul(values[1], values[1].type(lane))
            pointer = builder.inttoptr(builder.add(values[0], offset), loaded.type.element.as_pointer())
            loaded = builder.insert_element(loaded, builder.load(pointer, align=1), LANE_INDEX(lane))
        return loaded

    return vector(types.intp, types.intp, dtype, lanes), emit


@intrinsic
def load_contiguous(typing: object, address: NumbaType, dtype: NumbaType, lanes: NumbaType) -> Lowering:
    """Read `lanes` adjacent values of a NumPy scalar type from an address."""
    vector = _make_vector_type(dtype.instance_type, lanes)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        return builder.load(builder.inttoptr(values[0], context.get_value_type(vector).as_pointer()), align=1)

    return vector(types.intp, dtype, lanes), emit


@intrinsic
def store(typing: object, array: NumbaType, start: NumbaType, vector: NumbaType) -> Lowering:
    """Write a vector's lanes, starting at `start`."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> None:
        pointer = get_element_pointer(context, builder, array, values[0], values[1], vector.lanes)
        builder.store(values[2], builder.bitcast(pointer, values[2].type.as_pointer()), align=1)

    return types.void(array, types.intp, VectorType(array.dtype, vector.lanes)), emit


@intrinsic
def gather(typing: object, table: NumbaType, indices: NumbaType, start: NumbaType, lanes: NumbaType) -> Lowering:
    """Read `table[indices[start + lane]]` into each lane. Plain loads are faster than gather instructions."""
    vector = _make_vector_type(table.dtype, lanes)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        first = get_element_pointer(context, builder, indices, values[1], values[2], vector.lanes)
        gathered = context.get_value_type(vector)(ir.Undefined)
        for lane in map(LANE_INDEX, range(vector.lanes)):
            index = context.cast(builder, builder.load(builder.gep(first, [lane])), indices.dtype, types.intp)
            element = builder.load(get_element_pointer(context, builder, table, values[0], index, 1))
            gathered = builder.insert_element(gathered, element, lane)
        return gathered

    return vector(table, indices, types.intp, lanes), emit


@intrinsic
def splat(typing: object, value: NumbaType, lanes: NumbaType) -> Lowering:
    """Fill every lane with `value`."""
    vector = _make_vector_type(value, lanes)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        return broadcast(context, builder, values[0], value, vector)

    return vector(value, lanes), emit


@intrinsic
def iota(typing: object, lanes: NumbaType) -> Lowering:
    """Return the int64 lanes 0, 1, 2 and so on."""
    vector = _make_vector_type(types.int64, lanes)
    return vector(lanes), lambda context, *_: context.get_value_type(vector)(list(range(vector.lanes)))


@intrinsic
def extract_lane(typing: object, vector: NumbaType, index: NumbaType) -> Lowering:
    """Return one lane."""
    return vector.element(vector, types.intp), lambda _, builder, __, values: builder.extract_element(*values)


@intrinsic
def where(typing: object, mask: NumbaType, if_true: NumbaType, if_false: NumbaType) -> Lowering:
    """Select lane by lane. One of the two operands may be a scalar."""
    vector = find_vector_type(if_true, if_false)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        choices = zip(values[1:], (if_true, if_false), strict=True)
        return builder.select(values[0], *(broadcast(context, builder, *pair, vector) for pair in choices))

    return vector(mask, if_true, if_false), emit


def _define_min_max(symbol: str) -> Intrinsic:
    @intrinsic
    def select(typing: object, vector: NumbaType, other: NumbaType) -> Lowering:
        def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
            first, second = values[0], broadcast(context, builder, values[1], other, vector)
            return builder.select(compare(builder, symbol, vector, first, second), first, second)

        return vector(vector, other), emit

    return select


# Where either lane is NaN these give the second, which lets each be one instruction.
minimum, maximum = _define_min_max("<"), _define_min_max(">")


def _define_unary(name: str) -> Intrinsic:
    @intrinsic
    def apply(typing: object, vector: NumbaType) -> Lowering:
        def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
            return call_llvm(builder, f"llvm.{name}.{vector.llvm_suffix}", values[0].type, *values)

        return vector(vector), emit

    return apply


absolute, floor, ceil, square_root = map(_define_unary, ["fabs", "floor", "ceil", "sqrt"])


@intrinsic
def multiply_add(typing: object, factor: NumbaType, other_factor: NumbaType, addend: NumbaType) -> Lowering:
    """Return factor * other_factor + addend, rounded once. Any but one may be a scalar."""
    vector = find_vector_type(factor, other_factor, addend)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        terms = [broadcast(context, builder, *pair, vector) for pair in zip(values, signature.args, strict=True)]
        return call_llvm(builder, f"llvm.fma.{vector.llvm_suffix}", terms[0].type, *terms)

    return vector(factor, other_factor, addend), emit


@intrinsic
def convert(typing: object, vector: NumbaType, dtype: NumbaType) -> Lowering:
    """Cast each lane to a NumPy scalar type. Floats become integers by truncation, and must fit."""
    result = VectorType(dtype.instance_type, vector.lanes)
    width_change = result.bitwidth - vector.bitwidth
    if vector.is_float and result.is_float:
        instruction = "fpext" if width_change > 0 else "fptrunc"
    elif vector.is_float:
        instruction = "fptosi" if result.is_signed else "fptoui"
    elif result.is_float:
        instruction = "sitofp" if vector.is_signed else "uitofp"
    else:
        instruction = "trunc" if width_change < 0 else "sext" if vector.is_signed else "zext"

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        return getattr(builder, instruction)(values[0], context.get_value_type(result))

    return result(vector, dtype), emit


@intrinsic
def reinterpret(typing: object, vector: NumbaType, dtype: NumbaType) -> Lowering:
    """Read the same bits as lanes of another type."""
    element = dtype.instance_type
    result = VectorType(element, vector.lanes * vector.element.bitwidth // element.bitwidth)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(vector, dtype), emit


def _emit_add(builder: IRBuilder, vector: VectorType, first: Value, second: Value) -> Value:
    return (builder.fadd if vector.is_float else builder.add)(first, second)


def _make_select_emitter(symbol: str) -> Callable[..., Value]:
    return lambda builder, vector, *pair: builder.select(compare(builder, symbol, vector, *pair), *pair)


def _define_reduction(combine: Callable[..., Value]) -> Intrinsic:
    @intrinsic
    def reduce(typing: object, vector: NumbaType) -> Lowering:
        def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
            rest = values[0]
            while half := rest.type.count // 2:
                halves = (shuffle(builder, rest, rest, list(range(start, start + half))) for start in (0, half))
                rest = combine(builder, vector, *halves)
            return builder.extract_element(rest, LANE_INDEX(0))

        return vector.element(vector), emit

    return reduce


reduce_sum, reduce_min, reduce_max = (
    _define_reduction(_emit_add),
    _define_reduction(_make_select_emitter("<")),
    _define_reduction(_make_select_emitter(">")),
)


@intrinsic
def prefix_sum(typing: object, vector: NumbaType) -> Lowering:
    """Give each lane the sum of itself and the lanes before it."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        sums, lanes = values[0], vector.lanes
        for power in range(lanes.bit_length() - 1):
            shifted = list(range(lanes - 2**power, 2 * lanes - 2**power))
            sums = _emit_add(builder, vector, sums, shuffle(builder, sums.type(None), sums, shifted))
        return sums

    return vector(vector), emit


@intrinsic
def pack_mask(typing: object, mask: NumbaType) -> Lowering:
    """Return a mask of up to 64 lanes as the bits of an int64, with lane 0 the lowest."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.lanes)), ir.IntType(64))

    return types.int64(mask), emit


@intrinsic
def lookup(typing: object, table: NumbaType, indices: NumbaType) -> Lowering:
    """Give each lane the lane of `table` that it names. LLVM makes a shuffle of this where it can."""
    result = VectorType(table.element, indices.lanes)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        gathered = context.get_value_type(result)(ir.Undefined)
        for lane in map(LANE_INDEX, range(indices.lanes)):
            index = builder.extract_element(values[1], lane)
            gathered = builder.insert_element(gathered, builder.extract_element(values[0], index), lane)
        return gathered

    return result(table, indices), emit
