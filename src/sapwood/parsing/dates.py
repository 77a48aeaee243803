"""Dates and timestamps in text. One without a time zone is taken as UTC."""

import re
from collections.abc import Set
from contextlib import suppress
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sapwood.parsing.buffers import get_buffers, get_kernel_buffers
from sapwood.parsing.fast_path import count_days
from sapwood.parsing.shapes import encode_shapes
from sapwood.parsing.vector_numbers import ZERO
from sapwood.runtime.jit import inlined, kernel, unsigned
from sapwood.runtime.types import BoolArray, IntArray

TIMESTAMP = pa.timestamp("us")
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH_SUFFIX = r"(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
MONTH_NAME = rf"(?P<month_name>{'|'.join(MONTHS)}){MONTH_SUFFIX}"
WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
WEEKDAY = r"(?:(?:" + "|".join(WEEKDAYS) + r")[a-z]*,? )?"
DAY, YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<year>\d{4}|\d\d)"
TIME = (
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.(?P<fraction>\d+))?)?"
    "(?: |\u202f)?(?P<meridiem>[ap]m)? ?"
    r"(?:z|utc|gmt)?(?:(?P<zone_sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
DATES = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    rf"{DAY}\.?[- /]?{MONTH_NAME},?[- /]?{YEAR}",
    rf"{MONTH_NAME}[- ]{DAY},?[- ]{YEAR}",
    # The day and the month, in either order. Dots need a full year or padded fields, unlike in the version 1.2.10.
    rf"(?P<first>\d\d?)(?P<slash>[-/])(?P<last>\d\d?)[-/]{YEAR}",
    rf"(?P<first>\d\d)\.(?P<last>\d\d)\.{YEAR}",
    r"(?P<first>\d\d?)\. ?(?P<last>\d\d?)\. ?(?P<year>\d{4})",
    # A month is read as its first day.
    r"(?P<year>\d{4})[-/](?P<month>\d\d)",
    rf"{MONTH_NAME}[- ](?P<year>\d{{4}})",
)
# So is a week (2026-01-05/2026-01-11) or a quarter (2026q1), as pandas writes them.
PERIODS = (r"(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)/\d{4}-\d\d-\d\d", r"(?P<year>\d{4})[- ]?q(?P<quarter>\d)")
PIVOT_YEAR = 1969  # As in POSIX: 69 is 1969, and 68 is 2068.
MIN_PERIOD_YEAR, MAX_PERIOD_YEAR = 1900, 2099  # Other numbers such as 4711-03 are codes.
OFFSET_SUFFIX = re.compile(r":\d\d.*[+-]\d\d:?(\d\d)?\s*$")
UTC_NAME_SUFFIX = re.compile(r"(?i)(z|utc|gmt)\s*$")

# A layout describes a shape: the start and the stop of each numeric field, and then the values of its words.
FIELDS = ("year", "month", "quarter", "day", "hour", "minute", "second", "fraction", "zone_hour", "zone_minute")
YEAR_SPAN, MONTH_SPAN, QUARTER_SPAN, DAY_SPAN, HOUR_SPAN, MINUTE_SPAN, SECOND_SPAN = range(0, 14, 2)
FRACTION_SPAN, ZONE_HOUR_SPAN, ZONE_MINUTE_SPAN = range(14, 20, 2)
NAMED_MONTH, MERIDIEM, ZONE_SIGN, LACKS_ORDER = range(20, 24)
NO_LAYOUT = [0] * 24  # Its month is 0, so it gives no date.
MERIDIEM_HOURS = {b"am": 0, b"pm": 12, None: -1}


def parse_dates(texts: pa.Array, day_first: bool | None) -> pa.Array:
    """Return timestamps, with null for any text that is not a date or that depends on a `day_first` of None.

    >>> [str(date) for date in parse_dates(pa.array(["3/4/26 1:30 PM", "4 March 2026", "30/2/26"]), True)]
    ['2026-04-03 13:30:00', '2026-03-04 00:00:00', 'None']
    """
    for iso_type in (TIMESTAMP, pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            texts.drop_null()[:1].cast(iso_type)  # Arrow is slow to fail on a whole column.
            return texts.cast(iso_type).cast(TIMESTAMP)
    shapes, layouts = encode_shapes(texts), [NO_LAYOUT]
    layout_indices = np.zeros(len(shapes.dictionary) + 1, np.int64)
    for index, shape in enumerate(pc.ascii_lower(shapes.dictionary).cast(pa.large_binary()).to_pylist()):
        if match := next(filter(None, (pattern.fullmatch(shape) for pattern in _compile_patterns())), None):
            layout_indices[index] = len(layouts)
            layouts.append(_build_layout(match, day_first))
    layout_indices = layout_indices[shapes.indices.fill_null(-1).to_numpy()]
    values, is_valid = np.zeros(len(texts), np.int64), np.zeros(len(texts), bool)
    if len(layouts) > 1:
        _convert_dates(*get_kernel_buffers(texts), np.array(layouts), layout_indices, values, is_valid)
    return pa.array(values, TIMESTAMP, mask=~is_valid)


@cache
def _compile_patterns() -> list[re.Pattern[bytes]]:
    return [re.compile(pattern.encode()) for pattern in (*(WEEKDAY + date + TIME for date in DATES), *PERIODS)]


def _build_layout(match: re.Match[bytes], day_first: bool | None) -> list[int]:
    words = match.groupdict()
    spans = {name: match.span(name) for name, text in words.items() if text}
    if "first" in spans:
        spans["day"], spans["month"] = (spans["first"], spans["last"])[:: -1 if day_first is False else 1]
    return [
        *(offset for name in FIELDS for offset in spans.get(name, (0, 0))),
        MONTHS.index(words["month_name"].decode()) + 1 if "month_name" in words else 0,
        MERIDIEM_HOURS[words.get("meridiem")],
        -1 if words.get("zone_sign") == b"-" else 1,
        day_first is None and "slash" in words,
    ]


@kernel
def _convert_dates(
    text: np.ndarray, offsets: IntArray, layouts: IntArray, indices: IntArray, values: IntArray, is_valid: BoolArray
) -> None:
    for row, index in enumerate(indices):
        date, layout = text[offsets[row] :], layouts[index]
        year, day, is_date = _read_field(date, layout, YEAR_SPAN), _read_field(date, layout, DAY_SPAN), True
        month = layout[NAMED_MONTH] + _read_field(date, layout, MONTH_SPAN)
        if layout[YEAR_SPAN + 1] - layout[YEAR_SPAN] == 2:
            year = PIVOT_YEAR + (year - PIVOT_YEAR) % 100
        if layout[QUARTER_SPAN + 1]:
            month = 3 * _read_field(date, layout, QUARTER_SPAN) - 2
        if not layout[DAY_SPAN + 1]:
            day, is_date = 1, layout[NAMED_MONTH] > 0 or MIN_PERIOD_YEAR <= year <= MAX_PERIOD_YEAR
        days, exists = count_days(year, month, day)
        hour, minute = _read_field(date, layout, HOUR_SPAN), _read_field(date, layout, MINUTE_SPAN)
        second = _read_field(date, layout, SECOND_SPAN)
        is_date &= exists and (day == month or not layout[LACKS_ORDER])
        is_valid[row] = is_date and hour <= 24 and minute < 60 and second <= 60
        hour = hour if layout[MERIDIEM] < 0 else hour % 12 + layout[MERIDIEM]
        zone_minutes = 60 * _read_field(date, layout, ZONE_HOUR_SPAN) + _read_field(date, layout, ZONE_MINUTE_SPAN)
        minutes = (days * 24 + hour) * 60 + minute - layout[ZONE_SIGN] * zone_minutes
        ticks, tick_weight = 5, 1_000_000  # In tenths of a microsecond. The 5 rounds them.
        for offset in range(layout[FRACTION_SPAN], layout[FRACTION_SPAN + 1]):
            ticks, tick_weight = ticks + tick_weight * (date[offset] - ZERO), tick_weight // 10
        values[row] = (minutes * 60 + second) * 1_000_000 + ticks // 10


@inlined
def _read_field(date: np.ndarray, layout: IntArray, span: int) -> int:
    """An absent field is 0."""
    number = 0
    for offset in range(layout[span], layout[span + 1]):
        number = 10 * number + date[unsigned(offset)] - ZERO
    return number


def find_zone_notations(texts: pa.Array) -> frozenset[str]:
    """Return which of "date" (no time of day), "naive", "utc" and "offset" occur. Parsing to UTC discards this.

    >>> sorted(find_zone_notations(pa.array(["2026-03-14", "2026-03-14T01:00+01:00", "NA", None])))
    ['date', 'offset']
    """
    data, offsets = get_buffers(texts)
    lengths = np.diff(offsets)
    is_date, has_seconds = lengths == len("2026-03-14"), lengths == len("2026-03-14 09:30:00")
    if (is_date | has_seconds | (lengths == 0)).all():  # These need no patterns.
        starts = offsets[:-1][has_seconds]
        if (data[starts + 13] == ord(":")).all() and (data[starts + 16] == ord(":")).all():
            return frozenset(["date"] * int(is_date.any()) + ["naive"] * int(has_seconds.any()))
    shapes = encode_shapes(texts)
    by_shape = [_get_zone_notation(shape) for shape in shapes.dictionary.to_pylist()]
    notations = {*by_shape} - {"", "offset"}
    if "offset" in by_shape:
        zoned = texts.filter(pa.array([notation == "offset" for notation in by_shape]).take(shapes.indices))
        suffixes = pc.binary_slice(pc.ascii_rtrim_whitespace(zoned).cast(pa.large_binary()), -len("+00:00"), 2**31)
        notations |= {"utc" if re.search(rb"[+-]00:?(00)?$", end) else "offset" for end in suffixes.unique().tolist()}
    return frozenset(notations)


def _get_zone_notation(shape: str) -> str:
    if ":" not in shape:
        return "date" if "1" in shape else ""
    return "utc" if UTC_NAME_SUFFIX.search(shape) else "offset" if OFFSET_SUFFIX.search(shape) else "naive"


def get_zone_unit(notations: Set[str]) -> str:
    """Return the `Column.unit` of a column with these notations. UTC is compatible with all others."""
    if "offset" not in notations:
        return "zoneless" if notations & {"date", "naive"} else ""
    return "zoned and zoneless" if "naive" in notations else "zoned and dates" if "date" in notations else "zoned"
