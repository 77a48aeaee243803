"""Infers a column's kind and categories at fit, and what a stream's later batches add to them."""

import math
import re
import warnings
from collections.abc import Container
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sapwood.data.adapters import NO_TEXT_FORMAT, RawColumn, Source, combine_chunks, is_dictionary
from sapwood.data.column_store import NO_CATEGORY, Code, EncodedColumn, SparseColumn
from sapwood.data.encoding import (
    are_utc_midnights,
    cast_to_numbers,
    convert_to_numbers,
    create_missing_column,
    encode_column,
    factorize_column,
    get_time_zone,
    infer_kind,
    infer_unit,
    list_numbers,
    match_categories,
)
from sapwood.data.lookup import Category
from sapwood.data.schema import Column, Kind, Schema
from sapwood.data.text import TextColumn
from sapwood.parsing.buffers import convert_to_numpy
from sapwood.parsing.formats import TextFormat
from sapwood.parsing.frames import is_plain_text, is_untyped_text, parse_text_column
from sapwood.parsing.inference import MIN_IDENTIFIER_COUNT
from sapwood.runtime.errors import SapwoodError

# Text is an identifier or free text if at most this fraction of its values are repeats, and no value is common.
MAX_REPEATED_FRACTION, MIN_COMMON_COUNT = 0.05, 5
# In a stream, text that has not repeated is an identifier or free text only beyond one of these limits.
MAX_UNREPEATED_VALUES, MAX_WORDS_PER_CATEGORY = 10_000, 4
MAX_STREAM_CATEGORIES = 100_000  # A stream appends no categories to a column that has this many.
ROW_KEY_NAMES = frozenset({"id", "uuid", "guid", "index"})
# What pandas and Dask call an unnamed row index in Arrow and Parquet, and what pandas calls it in a CSV file.
STORED_INDEX_NAME = re.compile(r"__index_level_\d+__|__null_dask_index__")
CSV_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)?")
IDENTIFIER_NAME = re.compile(
    r"(?i:(.*[ _.-])?id|index|idx|row[ _.]?(names?|n[or]|num(ber)?)?|unnamed: 0(\.\d+)?|#)|.*[a-z]I[dD]"
)


class InferredColumn(NamedTuple):
    column: Column
    encoded: EncodedColumn
    texts: TextColumn | None = None  # Set for strings that are not numbers or dates, in case their words are read.


def infer_column(
    name: str, raw: RawColumn, is_categorical: bool = False, text_format: TextFormat = NO_TEXT_FORMAT
) -> InferredColumn:
    """Infer a column and encode it. Of the unused columns, only a blank one can come into use later."""
    if STORED_INDEX_NAME.fullmatch(name) and not is_categorical:
        return InferredColumn(Column(name, Kind.UNUSED), create_missing_column(len(raw)))
    if isinstance(raw, pa.DoubleArray | pa.Int64Array) and not is_categorical:
        raw = convert_to_numpy(raw)  # Each test of an Arrow type below is slow, for a wide table.
    elif is_untyped_text(raw) and not is_categorical:
        raw, text_format = parse_text_column(name, raw)
    kind = infer_kind(name, raw)
    if kind in (Kind.NUMBER, Kind.DATE) and not is_categorical:
        numbers = cast_to_numbers(raw)
        if kind is Kind.NUMBER and _is_identifier(name, numbers):
            return InferredColumn(Column(name, Kind.UNUSED), create_missing_column(len(numbers)))
        unit = infer_unit(raw, numbers) if text_format.unit is None else text_format.unit
        if unit == "zoned and zoneless":
            raise SapwoodError(f"Column {name!r} has times with and without a time zone. Give each its zone or offset.")
        if unit == "zoneless" and (isinstance(raw, pa.Date32Array) or are_utc_midnights(numbers)):
            unit = "calendar date"
        is_blank = isinstance(numbers, np.ndarray) and _are_missing(numbers)
        kind, time_zone = Kind.UNUSED if is_blank else kind, get_time_zone(raw)
        return InferredColumn(Column(name, kind, (), is_blank, text_format.convention, unit, time_zone), numbers)
    if isinstance(raw, pa.BooleanArray) and raw.null_count < len(raw):
        return InferredColumn(Column(name, kind, (False, True)), np.array(raw.cast(pa.int32()).fill_null(NO_CATEGORY)))
    return _infer_categories(name, raw, kind, is_categorical)


def _infer_categories(name: str, raw: RawColumn, kind: Kind, is_categorical: bool) -> InferredColumn:
    distinct, codes = factorize_column(raw, in_order=False)
    texts = TextColumn(distinct.cast(pa.large_string()), codes) if kind is Kind.TEXT else None
    if len(distinct) == 0 or (kind is Kind.TEXT and not is_categorical and _is_nearly_unique(len(distinct), codes)):
        column = Column(name, Kind.UNUSED, is_blank=len(distinct) == 0)
        return InferredColumn(column, create_missing_column(len(codes)), texts)
    order = pc.array_sort_indices(distinct)  # Sorting is slow for identifiers, and so comes after the test.
    ranks = np.full(len(distinct) + 1, NO_CATEGORY, Code)
    ranks[order] = np.arange(len(distinct))
    distinct, codes = distinct.take(order), ranks.take(codes)
    if kind is Kind.BOOLEAN:
        column = Column(name, kind, (False, True))
    elif kind is Kind.DATE:
        column = Column(name, Kind.TEXT, tuple(distinct.cast(pa.string()).to_pylist()))
    else:
        kind = Kind.TEXT if kind is Kind.TEXT else Kind.CODE
        column = Column(name, kind, _convert_to_categories(distinct), order=get_category_order(raw))
        return InferredColumn(column, codes, texts)
    return InferredColumn(column, match_categories(column, distinct, codes))


def _are_missing(numbers: np.ndarray) -> bool:
    return len(numbers) == 0 or (math.isnan(numbers[0]) and bool(np.isnan(numbers).all()))


def _convert_to_categories(values: pa.Array) -> tuple[Category, ...]:
    if is_plain_text(values):
        return tuple(values.to_pylist())
    return tuple(int(number) if float(number).is_integer() else float(number) for number in list_numbers(values))


def get_category_order(raw: RawColumn) -> tuple[Category, ...]:
    """Return the categories of an ordered categorical, lowest first, or () for any other column."""
    is_ordered = is_dictionary(raw) and raw.type.ordered
    return _convert_to_categories(combine_chunks(raw).dictionary.drop_null()) if is_ordered else ()


def is_row_index_name(name: str) -> bool:
    return bool(STORED_INDEX_NAME.fullmatch(name) or CSV_INDEX_NAME.fullmatch(name))


def _is_nearly_unique(category_count: int, codes: np.ndarray) -> bool:
    if category_count < MIN_IDENTIFIER_COUNT:
        return False
    if category_count < (1 - MAX_REPEATED_FRACTION) * np.count_nonzero(is_present := codes != NO_CATEGORY):
        return False
    return bool(np.bincount(codes[is_present]).max() < MIN_COMMON_COUNT)


def _is_identifier(name: str, numbers: EncodedColumn) -> bool:
    """Distinct integers are identifiers only if their name says so: years and prices are not."""
    if isinstance(numbers, SparseColumn) or not IDENTIFIER_NAME.fullmatch(name) or (numbers != np.floor(numbers)).any():
        return False
    # A row index repeats once frames have been concatenated.
    return is_row_index_name(name) or (len(numbers) >= MIN_IDENTIFIER_COUNT and bool(np.diff(np.sort(numbers)).all()))


def may_repeat_later(name: str, raw: RawColumn) -> bool:
    """Return whether a stream should treat an unused column as categorical: a daily batch may list each store once."""
    if name.casefold() in ROW_KEY_NAMES or infer_kind(name, raw) is not Kind.TEXT:
        return False
    values = factorize_column(raw, in_order=False)[0]
    if not 0 < len(values) <= MAX_UNREPEATED_VALUES:
        return False
    return bool(np.median(pc.count_substring_regex(values, r"\S+")) <= MAX_WORDS_PER_CATEGORY)


def find_schema_changes(source: Source, schema: Schema, categorical: Container[str]) -> Schema:
    """Return the columns of `schema` with the new categories or first values in `source`, for `Schema.merge`."""
    columns = []
    for column, index in zip(schema.columns, schema.locate_columns(source), strict=True):
        if index is not None and column.is_blank:
            raw, text_format = source.columns[index], source.get_text_format(index)
            inferred = infer_column(column.name, raw, source.names[index] in categorical, text_format).column
            if inferred.kind is Kind.UNUSED and may_repeat_later(column.name, raw):
                inferred = infer_column(column.name, raw, True, text_format).column
            columns.append(inferred)
        elif index is not None and column.is_categorical and len(column.categories) < MAX_STREAM_CATEGORIES:
            columns.append(_append_unseen_categories(column, source.columns[index]))
    return Schema(tuple(columns))


def _append_unseen_categories(column: Column, raw: RawColumn) -> Column:
    distinct = factorize_column(raw)[0]
    new = distinct.filter(np.asarray(encode_column(column, distinct)[0]) == NO_CATEGORY) if len(distinct) else distinct
    if len(new) == 0:
        return column
    if len(column.categories) + len(new) >= MAX_STREAM_CATEGORIES:
        message = f"Column {column.name!r} has reached {MAX_STREAM_CATEGORIES:,} categories."
        warnings.warn(f"{message} Further new ones are treated as missing values.", stacklevel=2)
    if column.kind is Kind.TEXT:
        return column.append_categories(new.cast(pa.large_string()).to_pylist())
    if column.kind is Kind.BOOLEAN:
        raise SapwoodError(f"Column {column.name!r} held booleans, but now holds {new[0].as_py()!r}. Pass it as text.")
    numbers = new if pa.types.is_integer(new.type) else convert_to_numbers(column.name, new)
    return column.append_categories(infer_column(column.name, numbers, is_categorical=True).column.categories)
