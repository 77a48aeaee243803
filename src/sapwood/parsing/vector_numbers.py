"""Parse a tile of decimal numbers with vector instructions.

Each lane holds 8 bytes of one number. The numbers are aligned at their ends and read from left to right, so no
branch depends on the length of a number or on the position of its point.
"""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from sapwood.runtime.intrinsics import load_from_address, stack_array
from sapwood.runtime.jit import inlined, subroutine, unsigned
from sapwood.runtime.simd import (
    LANES,
    Vector,
    convert,
    gather,
    load,
    maximum,
    multiply_add,
    multiply_add_pairs,
    pack_mask,
    reduce_max,
    reinterpret,
    splat,
    store,
    where,
)
from sapwood.runtime.types import IntArray

TILE_SIZE, MAX_WORDS = 128, 4
TILE_WORDS, LANES_OF_32_BITS = TILE_SIZE * MAX_WORDS, 2 * LANES
PLUS, MINUS, ZERO = b"+-0"
EACH_BYTE = 0x0101010101010101
MAX_INTEGER_DIGITS = 18  # Longer ones are codes.

MAX_POWER = 250
_POWERS = [Fraction(10) ** power for power in range(-MAX_POWER, MAX_POWER + 1)]
POWERS = np.array([float(power) for power in _POWERS])
POWER_ERRORS = np.array([float(power - Fraction(float(power))) for power in _POWERS])


class Spans(NamedTuple):
    """For each lane of a tile, the offsets of a text and the power of ten by which to multiply it."""

    starts: IntArray
    stops: IntArray
    exponents: IntArray


@inlined
def load_word(text: np.ndarray, start: int) -> int:
    """Load 8 bytes, the first as the lowest. Those outside `text` are 0."""
    if unsigned(start) < unsigned(max(len(text) - 7, 0)):
        return load_from_address(np.int64(text.ctypes.data) + start, np.int64)
    return _load_partial_word(text, start)


@subroutine
def _load_partial_word(text: np.ndarray, start: int) -> int:
    word = 0
    for index in range(max(start, 0), min(start + 8, len(text))):
        word |= text[index] << 8 * (index - start)
    return word


@subroutine
def parse_number_tile(
    text: np.ndarray, spans: Spans, is_integer: bool, point: int, values: IntArray, is_parsed: np.ndarray
) -> bool:
    """Fill the first TILE_SIZE `values` with integers or the bits of floats. Return whether any text is left."""
    heads, lengths = stack_array(np.int64, TILE_SIZE), stack_array(np.int64, TILE_SIZE)
    for lane in range(TILE_SIZE):
        heads[lane] = load_word(text, spans.starts[lane])
    max_lengths = splat(0, LANES)
    for lane in range(0, TILE_SIZE, LANES):
        first_byte = load(heads, lane, LANES) & 0xFF
        length = load(spans.stops, lane, LANES) - load(spans.starts, lane, LANES)
        length = where((first_byte == PLUS) | (first_byte == MINUS), length - 1, length)
        store(lengths, lane, length)
        max_lengths = maximum(max_lengths, length)
    word_count, words = min((reduce_max(max_lengths) + 7) >> 3, MAX_WORDS), stack_array(np.int64, TILE_WORDS)
    for index in range(word_count):
        for lane in range(TILE_SIZE):
            words[unsigned(index * TILE_SIZE + lane)] = load_word(text, spans.stops[lane] - 8 * (index + 1))

    unparsed_lanes, powers = 0, stack_array(np.int64, LANES)
    for lane in range(0, TILE_SIZE, LANES):
        length, head = load(lengths, lane, LANES), load(heads, lane, LANES)
        integer, high, low = splat(0, LANES), splat(0.0, LANES), splat(0.0, LANES)  # The mantissa is high + low.
        errors, fraction_bytes, seen_point = splat(0, LANES), splat(0, LANES), splat(0, LANES)
        for index in range(word_count - 1, -1, -1):
            shift = maximum(splat(64 * (index + 1), LANES) - (length << 3), 0)
            digits = load(words, index * TILE_SIZE + lane, LANES) ^ ZERO * EACH_BYTE
            digits = where(shift < 64, digits & (splat(-1, LANES) << shift), 0)
            if is_integer:
                errors |= _flag_non_digits(digits)
                integer = integer * 100_000_000 + convert(_combine_digits(digits), np.int64)
                continue
            digits, has_point, after_point = _remove_point(digits, point)
            errors |= _flag_non_digits(digits) | (has_point & seen_point)
            fraction_bytes += (after_point | seen_point) & EACH_BYTE
            seen_point |= has_point
            factor = where(has_point < 0, splat(1e7, LANES), 1e8)
            suffix = convert(_combine_digits(digits), np.float64)
            total = multiply_add(high, factor, suffix)
            high, low = total, multiply_add(low, factor, multiply_add(high, factor, 0.0 - total) + suffix)
        is_negative = head & 0xFF == MINUS
        is_valid = (errors == 0) & (length + seen_point > 0)
        if is_integer:
            first_digit = where(is_negative | (head & 0xFF == PLUS), head >> 8, head) & 0xFF
            is_valid &= (length <= MAX_INTEGER_DIGITS) & ((first_digit != ZERO) | (length == 1))  # 007 is a code.
            store(values, lane, where(is_negative, 0 - integer, integer))
        else:
            power = load(spans.exponents, lane, LANES) - _sum_bytes(fraction_bytes) + MAX_POWER
            is_valid &= (length <= 8 * MAX_WORDS) & (power >= 0) & (power <= 2 * MAX_POWER)
            store(powers, 0, where(is_valid, power, 0))
            number, is_certain = _scale_mantissa(high, low, powers)
            is_valid &= is_certain
            store(values, lane, reinterpret(where(is_negative, number * -1.0, number), np.int64))
        store(is_parsed, lane, convert(is_valid, np.uint8))
        unparsed_lanes |= pack_mask(is_valid ^ (load(spans.stops, lane, LANES) > load(spans.starts, lane, LANES)))
    return unparsed_lanes != 0


@inlined
def _remove_point(digits: Vector, point: int) -> tuple[Vector, Vector, Vector]:
    """Move the digits before the first point up by one byte. Also mask the lanes with one, and the bytes after it."""
    points = reinterpret(convert(reinterpret(digits, np.uint8) == point ^ ZERO, np.uint8), np.int64)
    has_point = where(points == 0, 0, splat(-1, LANES))
    through_point = (((points & (0 - points)) << 8) - 1) & has_point
    return digits ^ ((digits ^ (digits << 8)) & through_point), has_point, through_point ^ has_point


@inlined
def _flag_non_digits(digits: Vector) -> Vector:
    """Return 0 in the lanes that have no byte above 9."""
    return (digits | (digits + 6 * EACH_BYTE)) & ~(0x0F * EACH_BYTE)


@inlined
def _combine_digits(digits: Vector) -> Vector:
    """Return the int32 value of each lane's 8 decimal digits, one per byte."""
    pairs = reinterpret(reinterpret(digits, np.uint16) * (1 + (10 << 8)) >> 8, np.int16)
    quads = multiply_add_pairs(pairs, reinterpret(splat(np.int32(100 + (1 << 16)), LANES_OF_32_BITS), np.int16))
    weights = reinterpret(splat(np.int32(10_000 + (1 << 16)), LANES), np.int16)
    return multiply_add_pairs(convert(quads, np.int16), weights)


@inlined
def _sum_bytes(counts: Vector) -> Vector:
    counts += counts << 32
    counts += counts << 16
    return reinterpret(reinterpret(counts + (counts << 8), np.uint64) >> 56, np.int64)


@inlined
def _scale_mantissa(high: Vector, low: Vector, powers: IntArray) -> tuple[Vector, Vector]:
    """Multiply to about 100 bits, which decides the rounding unless the product is almost halfway between floats."""
    scale, scale_error = gather(POWERS, powers, 0, LANES), gather(POWER_ERRORS, powers, 0, LANES)
    head = high * scale
    tail = multiply_add(high, scale, 0.0 - head) + multiply_add(high, scale_error, low * scale)
    error_bound = head * 2.0**-95
    return head + tail, head + (tail - error_bound) == head + (tail + error_bound)
