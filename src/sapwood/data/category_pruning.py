"""Schemas without the categories that a model does not use. A mask has the order of `Schema.category_offsets`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import numpy as np

from sapwood.data.adapters import fold_text
from sapwood.data.encoding import format_categories
from sapwood.data.lookup import is_redacted, redact_category
from sapwood.data.schema import Column, Kind, Schema
from sapwood.parsing.dates import parse_dates
from sapwood.parsing.formats import MISSING_MARKERS, SUBTOTAL_LABEL, TOTAL_LABEL, match_pattern
from sapwood.parsing.numbers import parse_numbers


def add_required_categories(schema: Schema, is_used: np.ndarray) -> np.ndarray:
    """Extend `is_used` by the categories on which the parsing and matching of input depend."""
    is_required = is_used.copy()
    for column, is_kept in _split_by_column(schema, is_required):
        if column.kind is Kind.BOOLEAN or column.order:  # These come from the dtype, not from the rows.
            is_kept[:] = True
        elif column.kind is Kind.TEXT and not is_kept.all():
            is_kept |= _find_ambiguous_categories(column, is_kept) | _find_reserved_words(column)
        elif column.kind is Kind.CODE and not is_kept.all():
            # One code that a float cannot hold exactly decides the column's input type in exports.
            is_long = np.array([not is_redacted(code) and abs(float(code)) >= 2**53 for code in column.categories])
            is_kept[is_long.argmax()] |= is_long.any() and not (is_long & is_kept).any()
    return is_required


def redact_categories(schema: Schema, is_kept: np.ndarray) -> Schema:
    """Replace each unmarked category by its digest. Codes do not change."""
    columns = []
    for column, flags in _split_by_column(schema, is_kept):
        pairs = zip(column.list_categories(), flags.tolist(), strict=True)
        categories = tuple(category if flag else redact_category(category) for category, flag in pairs)
        columns.append(column.with_categories(categories) if categories else column)
    return replace(schema, columns=tuple(columns))


def drop_categories(schema: Schema, is_kept: np.ndarray) -> Schema:
    """Remove the unmarked categories, which renumbers the others."""
    columns = (
        column.with_categories(tuple(compress(column.list_categories(), flags))) if column.categories else column
        for column, flags in _split_by_column(schema, is_kept)
    )
    return replace(schema, columns=tuple(columns))


def _split_by_column(schema: Schema, flags: np.ndarray) -> Iterator[tuple[Column, np.ndarray]]:
    return zip(schema.columns, np.split(flags, schema.category_offsets[1:-1]), strict=True)


def _find_ambiguous_categories(column: Column, is_used: np.ndarray) -> np.ndarray:
    """Mark those that equal a used one as folded text, number or date. Without them, inputs would match that one."""
    texts, is_ambiguous = format_categories(column), np.zeros(len(is_used), bool)
    numbers, dates = parse_numbers(texts).to_pylist(), parse_dates(texts, day_first=True).cast("int64").to_pylist()
    for keys in ([fold_text(str(category)) for category in column.categories], numbers, dates):
        used_keys = set(compress(keys, is_used)) - {None}
        is_ambiguous |= [key in used_keys for key in keys]
    return is_ambiguous


def _find_reserved_words(column: Column) -> np.ndarray:
    """Mark words such as "NA" and "Total", which a file reader treats as data only if the model knows them."""
    texts = format_categories(column)
    is_total = [match_pattern(texts, pattern) for pattern in (TOTAL_LABEL, SUBTOTAL_LABEL)]
    return np.any(is_total, axis=0) | np.array([category in MISSING_MARKERS for category in column.categories])
