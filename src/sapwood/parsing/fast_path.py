"""Kernels for plain values, as programs write them: -12, 3.25e-7, true, 2026-03-14 09:30:00.

One pass validates and converts. Any other text is only reported, and left to the patterns in numbers.py and
dates.py.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sapwood.parsing.buffers import get_kernel_buffers, get_valid_mask
from sapwood.parsing.vector_numbers import EACH_BYTE, MINUS, PLUS, TILE_SIZE, ZERO, Spans, load_word, parse_number_tile
from sapwood.runtime.intrinsics import stack_array
from sapwood.runtime.jit import inlined, kernel, unsigned
from sapwood.runtime.types import BoolArray, IntArray

INTEGER, NUMBER, BOOLEAN, DATE = range(4)
KIND_CODES = {"integer": INTEGER, "number": NUMBER, "boolean": BOOLEAN, "date": DATE}
SPACE, COLON, LOWER_E, UPPER_T, LOWER_CASE_BIT = *b" :eT", 0x20
TRUE, FALSE = (int.from_bytes(word, "little") for word in (b"true", b"false"))
NO_POINT = 0xFF  # UTF-8 has no such byte.
DAYS_BEFORE_MONTH = np.cumsum([0, 0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
DAYS_BEFORE_1970 = 719_162


class PlainValues(NamedTuple):
    values: np.ndarray  # float64 for numbers, and otherwise int64. Dates are in microseconds.
    is_parsed: BoolArray
    unparsed: IntArray  # The indices of the texts that are neither plain nor empty.


def parse_plain(texts: pa.Array, kind: str, decimal: str = "") -> PlainValues:
    """Parse the plain values among `texts`. Numbers are rounded exactly as `float` rounds them.

    >>> plain = parse_plain(pa.array(["1.5", "", "$2"]), "number", ".")
    >>> plain.values[plain.is_parsed].tolist(), plain.unparsed.tolist()
    ([1.5], [2])
    """
    (text, offsets), count = get_kernel_buffers(texts), len(texts)
    values = np.empty(count + TILE_SIZE, np.int64)
    flags, unparsed = np.empty(count + TILE_SIZE, np.uint8), np.empty(count, np.int64)
    point = ord(decimal) if decimal else NO_POINT
    unparsed = unparsed[: _parse_texts(text, offsets, KIND_CODES[kind], point, values, flags, unparsed)]
    values, is_parsed = values[:count], flags[:count].view(np.bool_)
    if texts.null_count:  # Arrow may leave text under a null.
        is_valid = get_valid_mask(texts)
        is_parsed, unparsed = is_parsed & is_valid, unparsed[is_valid[unparsed]]
    return PlainValues(values.view(np.float64) if kind == "number" else values, is_parsed, unparsed)


@kernel
def _parse_texts(
    text: np.ndarray,
    offsets: IntArray,
    kind: int,
    point: int,
    values: IntArray,
    is_parsed: np.ndarray,
    unparsed: IntArray,
) -> int:
    starts, stops = stack_array(np.int64, TILE_SIZE), stack_array(np.int64, TILE_SIZE)
    spans, unparsed_count = Spans(starts, stops, stack_array(np.int64, TILE_SIZE)), 0
    for first in range(0, len(offsets) - 1, TILE_SIZE):
        count, is_numeric = min(TILE_SIZE, len(offsets) - 1 - first), kind in (NUMBER, INTEGER)
        tile_values, is_tile_parsed = values[first:], is_parsed[first:]
        for lane in range(TILE_SIZE):
            starts[lane] = stops[lane] = spans.exponents[lane] = 0
        for lane in range(count):
            starts[lane], stops[lane] = offsets[unsigned(first + lane)], offsets[unsigned(first + lane + 1)]
        if is_numeric and not parse_number_tile(text, spans, kind == INTEGER, point, tile_values, is_tile_parsed):
            continue
        needs_retry = False
        for lane in range(count):
            if is_numeric and is_tile_parsed[lane]:
                continue
            start, stop = _trim_spaces(text, starts[lane], stops[lane])
            if kind == NUMBER:
                stop, spans.exponents[lane] = _split_exponent(text, start, stop)
            elif kind == BOOLEAN:
                tile_values[lane], is_tile_parsed[lane] = _parse_boolean(text, start, stop)
            elif kind == DATE:
                tile_values[lane], is_tile_parsed[lane] = _parse_timestamp(text, start, stop)
            needs_retry |= stop - start < stops[lane] - starts[lane]
            starts[lane], stops[lane] = start, stop
        if is_numeric and needs_retry:
            parse_number_tile(text, spans, kind == INTEGER, point, tile_values, is_tile_parsed)
        for lane in range(count):
            if not is_tile_parsed[lane] and starts[lane] < stops[lane]:
                unparsed[unparsed_count] = first + lane
                unparsed_count += 1
    return unparsed_count


@inlined
def _trim_spaces(text: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    while start < stop and text[unsigned(start)] == SPACE:
        start += 1
    while start < stop and text[unsigned(stop - 1)] == SPACE:
        stop -= 1
    return start, stop


@inlined
def _split_exponent(text: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """Return the end of the mantissa and the exponent, or `stop` and 0 if there is no exponent of 1 to 3 digits."""
    index, exponent, weight = stop - 1, 0, 1
    while index > start and weight < 1000 and text[unsigned(index)] ^ ZERO <= 9:
        index, exponent, weight = index - 1, exponent + weight * (text[unsigned(index)] - ZERO), 10 * weight
    if index <= start or weight == 1:
        return stop, 0
    sign = text[unsigned(index)]
    index -= (sign == PLUS) | (sign == MINUS)
    if index > start and text[unsigned(index)] | LOWER_CASE_BIT == LOWER_E:
        return index, -exponent if sign == MINUS else exponent
    return stop, 0


@inlined
def _parse_boolean(text: np.ndarray, start: int, stop: int) -> tuple[int, bool]:
    word = (load_word(text, start) | LOWER_CASE_BIT * EACH_BYTE) & ((1 << 8 * min(stop - start, 6)) - 1)
    return int(word == TRUE), (word == TRUE) | (word == FALSE)


@inlined
def _parse_two_digits(text: np.ndarray, index: int) -> int:
    """Any other bytes give a number that is too large for every field of a date."""
    tens, units = text[unsigned(index)] ^ ZERO, text[unsigned(index + 1)] ^ ZERO
    return 10 * tens + units if max(tens, units) <= 9 else 10_000


@inlined
def _parse_timestamp(text: np.ndarray, start: int, stop: int) -> tuple[int, bool]:
    if stop - start not in (10, 19) or text[unsigned(start + 4)] != MINUS or text[unsigned(start + 7)] != MINUS:
        return 0, False
    year = 100 * _parse_two_digits(text, start) + _parse_two_digits(text, start + 2)
    month, day = _parse_two_digits(text, start + 5), _parse_two_digits(text, start + 8)
    days, is_valid = count_days(year, month, day)
    is_valid, seconds = is_valid and 1 <= year <= 9999, days * 86_400
    if stop - start == 19:
        hour, minute = _parse_two_digits(text, start + 11), _parse_two_digits(text, start + 14)
        second = _parse_two_digits(text, start + 17)
        is_valid &= text[start + 10] in (SPACE, UPPER_T) and text[start + 13] == text[start + 16] == COLON
        is_valid &= hour < 24 and minute < 60 and second < 60
        seconds += (hour * 60 + minute) * 60 + second
    return seconds * 1_000_000, is_valid


@inlined
def count_days(year: int, month: int, day: int) -> tuple[int, bool]:
    """Return the days since 1970 in the Gregorian calendar, and whether the date exists."""
    if not 1 <= month <= 12:
        return 0, False
    is_leap = (year % 4 == 0) & ((year % 100 != 0) | (year % 400 == 0))
    days_before = DAYS_BEFORE_MONTH[unsigned(month)]
    is_valid = 1 <= day <= DAYS_BEFORE_MONTH[unsigned(month + 1)] - days_before + (is_leap & (month == 2))
    years = year - 1
    days = 365 * years + years // 4 - years // 100 + years // 400 + days_before + (is_leap & (month > 2)) + day - 1
    return days - DAYS_BEFORE_1970, is_valid
