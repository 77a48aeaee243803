"""Encodes a raw column as its `Column` prescribes: numbers, seconds or category codes."""

from collections.abc import Iterable
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sapwood.data.adapters import (
    NO_TEXT_FORMAT,
    TICKS_PER_SECOND,
    RawColumn,
    build_unique_index,
    combine_chunks,
    fold_text,
    get_value_type,
    is_dictionary,
)
from sapwood.data.column_store import NO_CATEGORY, Code, EncodedColumn, SparseColumn, cast_to_storage, densify_column
from sapwood.data.schema import Column, Kind
from sapwood.parsing.buffers import convert_to_numpy
from sapwood.parsing.dates import parse_dates
from sapwood.parsing.formats import MISSING_MARKERS_AMONG_VALUES, TextFormat
from sapwood.parsing.frames import is_plain_text, is_untyped_text, parse_text_column
from sapwood.parsing.numbers import parse_numbers
from sapwood.runtime.errors import SapwoodError, format_values
from sapwood.runtime.threads import split_range

TIMES_PER_CHUNK = 8192  # Intermediate arrays stay in the CPU cache.
UNIT_SAMPLE_SIZE = 32
MAX_FRACTION = 2  # Growth rates and similar fractions often exceed 100%.
SECONDS_PER_DAY = 86_400
UTC_NAMES = ("UTC", "Etc/UTC", "+00:00")
# By the unit at fit and the unit of later input. A workbook stores 30% as 0.3, but "30%" in a CSV file is read as 30.
# A time without a zone is read as UTC.
UNIT_ERRORS = {
    ("percent", "fraction"): "held percentages such as 30% at fit, but here may hold fractions. Add a % sign.",
    ("fraction", "percent"): "held fractions at fit, but here holds percentages. Write 30% as 0.3.",
    ("zoned", "zoneless"): "had a time zone at fit, but here has none. Give each time its zone or offset.",
    ("zoneless", "zoned"): "had no time zone at fit, but here has one. Drop it, or convert the times to UTC.",
    ("zoned", "zoned and dates"): "had a time zone at fit, but here some values have none. Give each its offset.",
    ("zoned", "zoned and zoneless"): "had a time zone at fit, but here some values have none. Give each its offset.",
    ("zoneless", "zoned and dates"): "had no time zone at fit, but here some values have one. Convert them to UTC.",
    ("zoneless", "zoned and zoneless"): "had no time zone at fit, but here some values have one. Convert them to UTC.",
    ("duration", ""): "held durations at fit, but here holds plain numbers. Convert them to durations.",
    ("", "duration"): "held plain numbers at fit, but here holds durations. Convert them to the same numbers.",
}


def encode_column(
    column: Column, raw: RawColumn, text_format: TextFormat = NO_TEXT_FORMAT
) -> tuple[EncodedColumn, int]:
    """Encode `raw` as at fit. Also return the count of unseen categories, which become missing values."""
    if column.accepts_any_number and type(raw) is np.ndarray:
        return cast_to_storage(raw), 0
    if (
        column.kind is Kind.TEXT
        and isinstance(raw, pa.Array | pa.ChunkedArray)
        and (codes := _match_exact_text(column, raw)) is not None
    ):
        unmatched, n_unseen = np.flatnonzero(codes == NO_CATEGORY), 0
        if len(unmatched) > raw.null_count:
            codes[unmatched], n_unseen = _encode_categories(column, raw.take(unmatched))
        return codes, n_unseen
    if column.is_categorical:
        return _encode_categories(column, raw)
    kind = infer_kind(column.name, raw)
    if kind is not column.kind and not (column.kind is Kind.NUMBER and kind in (Kind.BOOLEAN, Kind.CODE)):
        if not is_untyped_text(raw):
            distinct, indices = factorize_column(raw, in_order=False)
            raw = distinct.cast(pa.large_string()).take(pa.array(indices, mask=indices == NO_CATEGORY))
        if column.kind is Kind.NUMBER:
            raw, text_format = parse_text_column(column.name, _replace_booleans(raw), "number", column.text_format)
        else:
            raw, text_format = parse_text_column(column.name, raw, "date", column.text_format)
    numbers = cast_to_numbers(raw)
    unit = infer_unit(raw, None) if text_format.unit is None else text_format.unit
    _require_same_unit(column, unit, numbers)
    return numbers, 0


def convert_to_numbers(name: str, raw: RawColumn) -> np.ndarray:
    """Return `raw` as dense numbers, in whatever unit it has."""
    return densify_column(encode_column(Column(name, unit=infer_unit(raw, None)), raw)[0])


def create_missing_column(n_rows: int) -> np.ndarray:
    return np.broadcast_to(np.nan, n_rows)


def infer_kind(name: str, raw: RawColumn) -> Kind:
    """Return the kind that the data type of `raw` implies."""
    if isinstance(raw, np.ndarray | SparseColumn):
        return Kind.BOOLEAN if isinstance(raw, np.ndarray) and raw.dtype == np.bool_ else Kind.NUMBER
    value_type = get_value_type(raw)
    if pa.types.is_boolean(value_type):
        return Kind.BOOLEAN
    if pa.types.is_timestamp(value_type) or pa.types.is_date(value_type):
        return Kind.DATE
    if pa.types.is_string(value_type) or pa.types.is_large_string(value_type) or pa.types.is_null(value_type):
        return Kind.TEXT
    if pa.types.is_primitive(value_type) or pa.types.is_decimal(value_type):
        return Kind.CODE if is_dictionary(raw) else Kind.NUMBER
    raise SapwoodError(f"Column {name!r} holds {value_type}, not numbers, text or dates. Convert it or ignore it.")


def factorize_column(raw: RawColumn, in_order: bool = True) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct values, sorted if `in_order`, and each row's index among them or NO_CATEGORY."""
    column = densify_column(raw)
    column = pa.array(column) if isinstance(column, np.ndarray) else column
    if pa.types.is_floating(column.type):
        column = pc.add(column.cast(pa.float64()), 0.0)  # Adding zero turns -0.0 into 0.0.
    encoded = combine_chunks(column.dictionary_encode())
    values = encoded.dictionary
    indices = encoded.indices.cast(pa.int64())  # NumPy would convert narrower indices at each use.
    indices = (indices.fill_null(len(values)) if indices.null_count else indices).to_numpy()
    # A frame's own categories may be unused, repeated or null, and their order is arbitrary.
    occurs = np.zeros(len(values) + 1, bool)
    occurs[indices] = True
    kept = np.flatnonzero(occurs[:-1] & ~values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False))
    if len(kept) == 0:
        return values[:0], np.full(len(indices), NO_CATEGORY, Code)
    kept = kept[pc.array_sort_indices(values.take(kept))] if in_order else kept
    distinct = values.take(kept) if in_order or len(kept) < len(values) else values
    new_indices = np.full(len(values) + 1, NO_CATEGORY, Code)
    new_indices[kept] = np.arange(len(kept))
    if is_dictionary(column):
        merged = distinct.dictionary_encode()
        distinct, new_indices[kept] = merged.dictionary, merged.indices
    return distinct, new_indices.take(indices)


def _replace_booleans(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Replace "True" and "False" by digits. A list that mixes booleans and numbers arrives as text."""
    indices = pc.index_in(texts, pa.array(["False", "True"]))
    return texts if indices.null_count == len(texts) else pc.coalesce(indices.cast(pa.large_string()), texts)


def _match_exact_text(column: Column, raw: pa.Array | pa.ChunkedArray) -> np.ndarray | None:
    """Look texts up in Arrow, which hashes every category first. Return None if a Python lookup is faster."""
    is_encoded = isinstance(raw, pa.DictionaryArray)
    texts = raw.dictionary if is_encoded else raw
    if not is_plain_text(texts) or 4 * len(texts) < len(column.categories) or not column.categories:
        return None
    codes = pc.index_in(texts, column.category_array.cast(texts.type))
    codes = codes.take(raw.indices) if is_encoded else codes
    return np.asarray(codes.fill_null(NO_CATEGORY) if codes.null_count else codes).astype(Code)


def _encode_categories(column: Column, raw: RawColumn) -> tuple[np.ndarray, int]:
    distinct, indices = factorize_column(raw, in_order=False)
    codes = match_categories(column, distinct, indices)
    return codes, int(np.count_nonzero(codes == NO_CATEGORY) - np.count_nonzero(indices == NO_CATEGORY))


def match_categories(column: Column, distinct: pa.Array, indices: np.ndarray) -> np.ndarray:
    """Return the codes of a factorized column. Values match exactly, by digest, by folded text or as numbers."""
    if column.kind is Kind.TEXT:
        values = distinct.cast(pa.large_string()).to_pylist()
    else:
        values = list_numbers(distinct) if pa.types.is_temporal(distinct.type) else distinct.to_pylist()
    codes = np.fromiter(map(column.code_by_category.get, values, repeat(NO_CATEGORY)), Code, len(values))
    for index in np.flatnonzero(codes == NO_CATEGORY).tolist():
        code = column.redacted.find_code(values[index]) if column.redacted else None
        if code is None and isinstance(values[index], str):
            code = column.code_by_folded_category.get(fold_text(values[index]))
        codes[index] = NO_CATEGORY if code is None else code
    if len(unmatched := np.flatnonzero(codes == NO_CATEGORY)) and column.categories:
        codes[unmatched] = _match_parsed_values(column, distinct.take(unmatched))
    if (
        pa.types.is_decimal(distinct.type)
        and len(unmatched := np.flatnonzero(codes == NO_CATEGORY))
        and column.categories
    ):
        # The categories in a format-1 model file came from Arrow's inexact cast.
        codes[unmatched] = _match_parsed_values(column, distinct.take(unmatched).cast(pa.float64()))
    return np.append(codes, Code(NO_CATEGORY)).take(indices)  # A missing value has the index -1.


def _match_parsed_values(column: Column, values: pa.Array) -> list[int]:
    """Match values that were parsed on one side only: 7 matches the category 007, if no other category is 7."""
    if column.kind is Kind.CODE and pa.types.is_integer(values.type):  # The exact lookup was conclusive.
        return [NO_CATEGORY] * len(values)
    if is_plain_text(values):
        texts = pc.utf8_trim_whitespace(values)
        if column.kind is Kind.TEXT:  # Only leading zeros are restored: version 1.1 is not version 1.10.
            texts = pc.if_else(pc.match_substring_regex(texts, r"^(0|[1-9]\d*)(\.0)?$"), texts, None)
        else:
            texts = _replace_booleans(texts)
        if texts.null_count == len(texts):
            return [NO_CATEGORY] * len(texts)
        values = parse_numbers(texts)
    texts = format_categories(column)
    parsed = parse_dates(texts, day_first=True) if pa.types.is_temporal(values.type) else parse_numbers(texts)
    # From 2**53, different integers can be the same float.
    codes = build_unique_index((key, code) for code, key in enumerate(list_numbers(parsed)) if abs(key) < 2**53)
    return [NO_CATEGORY if code is None else code for code in map(codes.get, list_numbers(values))]


def format_categories(column: Column) -> pa.Array:
    """Return the categories as text for parsing. Booleans are 0 and 1."""
    texts = ("0", "1") if column.kind is Kind.BOOLEAN else map(str, column.categories)
    return pc.utf8_trim_whitespace(pa.array(texts, pa.string()))


def require_same_type(column: Column, raw: RawColumn) -> None:
    """Reject `yes` in a boolean column, and the reverse: that is a change of type, not an unseen category."""
    if {column.kind, infer_kind(column.name, raw)} == {Kind.BOOLEAN, Kind.TEXT}:
        distinct = factorize_column(raw)[0]
        unmatched = distinct.filter(_encode_categories(column, distinct)[0] == NO_CATEGORY)
        if is_plain_text(unmatched):  # A number is an unseen category, whether or not its batch made it text.
            unmatched = unmatched.filter(parse_numbers(unmatched).is_null())
        if values := [
            value for value in unmatched.to_pylist() if str(value).strip() not in MISSING_MARKERS_AMONG_VALUES
        ]:
            raise SapwoodError(
                f"Column {column.name!r} held {format_values(column.categories)} at fit, but here holds "
                f"{format_values(values)}. Write them the same way."
            )


def list_numbers(numbers: pa.Array) -> list[int | float]:
    """Return Python numbers. Integers stay exact, since long codes differ in digits that a float lacks."""
    return numbers.to_pylist() if pa.types.is_integer(numbers.type) else cast_to_numbers(numbers).tolist()


def cast_to_numbers(raw: RawColumn) -> EncodedColumn:
    """Cast numbers, booleans, dates or durations to numbers. Times are in seconds."""
    if isinstance(raw, SparseColumn):
        return raw
    if isinstance(raw, np.ndarray):
        return cast_to_storage(raw)
    if pa.types.is_dictionary(raw.type):
        raw = raw.cast(raw.type.value_type)
    if pa.types.is_temporal(raw.type):
        return _convert_to_seconds(raw)
    if pa.types.is_decimal(raw.type):
        raw = raw.cast(pa.string())  # Arrow's direct cast gives 0.07000000000000001 for 0.07, depending on the scale.
    if not (pa.types.is_integer(raw.type) or pa.types.is_floating(raw.type)):
        raw = raw.cast(pa.float64())
    return cast_to_storage(convert_to_numpy(raw))


def _convert_to_seconds(times: pa.Array | pa.ChunkedArray) -> np.ndarray:
    if times.type == pa.date32():
        return times.cast(pa.int32()).to_numpy(zero_copy_only=False) * np.float64(SECONDS_PER_DAY)
    if pa.types.is_date(times.type):
        times = times.cast(pa.timestamp("ms"))
    elif pa.types.is_time(times.type):
        times = times.cast(pa.time64("ns"))
    # Whole seconds are split off first, so that a timestamp gives the same float in every unit.
    ticks, ticks_per_second = times.cast(pa.int64()), TICKS_PER_SECOND[times.type.unit]
    ticks, seconds = (ticks.fill_null(0) if times.null_count else ticks).to_numpy(), np.empty(len(times))
    for start, stop in split_range(len(ticks), TIMES_PER_CHUNK):
        whole = ticks[start:stop] // ticks_per_second
        seconds[start:stop] = whole + (ticks[start:stop] - whole * ticks_per_second) / ticks_per_second
    if times.null_count:
        seconds[times.is_null().to_numpy(zero_copy_only=False)] = np.nan
    return seconds


def get_time_zone(raw: RawColumn) -> str:
    if isinstance(raw, np.ndarray | SparseColumn) or not pa.types.is_timestamp(value_type := get_value_type(raw)):
        return ""
    return value_type.tz or ""


def infer_unit(raw: RawColumn, numbers: EncodedColumn | None) -> str:
    """Return the unit of a column that is not text. `numbers` is the same column, encoded."""
    if isinstance(raw, pa.Array | pa.ChunkedArray):
        value_type = get_value_type(raw)
        if pa.types.is_duration(value_type) or pa.types.is_time(value_type):
            return "duration"
        if pa.types.is_timestamp(value_type) or pa.types.is_date(value_type):
            return "zoneless" if not (zone := get_time_zone(raw)) else "" if zone in UTC_NAMES else "zoned"
    if not isinstance(numbers, np.ndarray) or numbers.dtype.kind != "f":
        return ""
    return infer_number_unit(numbers[:: get_sample_step(len(numbers))].tolist())


def get_sample_step(row_count: int) -> int:
    """Return the stride of the rows, counted from the first, from which a numeric column's unit is inferred."""
    return 1 + row_count // UNIT_SAMPLE_SIZE


def infer_number_unit(sample: Iterable[float]) -> str:
    values = [value for value in sample if value == value]
    small = [value for value in values if -MAX_FRACTION <= value <= MAX_FRACTION]
    return "fraction" if 2 * len(small) > len(values) and not all(float(value).is_integer() for value in values) else ""


def are_utc_midnights(seconds: EncodedColumn) -> bool:
    if not isinstance(seconds, np.ndarray):
        return False
    chunks = (seconds[start:stop] for start, stop in split_range(len(seconds), TIMES_PER_CHUNK))
    return not any((np.floor(chunk / SECONDS_PER_DAY) * SECONDS_PER_DAY < chunk).any() for chunk in chunks)


def _require_same_unit(column: Column, unit: str, numbers: EncodedColumn) -> None:
    if unit.startswith("suffix ") and unit != column.unit:
        suffix, actual = column.unit.removeprefix("suffix "), unit.removeprefix("suffix ")
        expected = "plain numbers" if suffix == column.unit else f"numbers in {suffix!r}"
        raise SapwoodError(f"Column {column.name!r} must hold {expected}, but has the unit {actual!r}. Convert it.")
    if column.unit == "percent" and not unit:  # Every value is checked, so that the other rows have no effect.
        values = np.abs(numbers.values if isinstance(numbers, SparseColumn) else numbers, dtype=np.float64)
        unit = "fraction" if ((values <= MAX_FRACTION) & (values != np.floor(values))).any() else ""
    units = column.unit, unit
    if column.unit == "calendar date":
        # Databases print a date in the session's zone. At exactly midnight UTC, it is still that date.
        units = "" if unit == "zoneless" or are_utc_midnights(numbers) else "zoneless", unit
    if "duration" in units:
        units = ("duration" * (column.unit == "duration"), "duration" * (unit == "duration"))
    if units in UNIT_ERRORS and not (isinstance(numbers, np.ndarray) and np.isnan(numbers).all()):
        raise SapwoodError(f"Column {column.name!r} {UNIT_ERRORS[units]}")
