"""Which input values match which category. The library's own encoder decides, so exports agree with `predict`."""

from collections.abc import Iterable
from functools import cache

import numpy as np
import pyarrow as pa

from sapwood.data.column_store import NO_CATEGORY
from sapwood.data.encoding import encode_column, format_categories
from sapwood.data.schema import Column, Kind
from sapwood.parsing.dates import parse_dates
from sapwood.parsing.numbers import parse_numbers
from sapwood.runtime.errors import SapwoodError

# What `str.strip` removes. The ideographic space is the last.
WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
BOOLEAN_CODES = {"false": 0, "0": 0, "0.0": 0, "true": 1, "1": 1, "1.0": 1}


def find_folded_text_codes(column: Column) -> dict[str, int]:
    """Return the code that a trimmed and case-folded text matches, if it is not itself a category."""
    if column.kind is Kind.BOOLEAN:
        return BOOLEAN_CODES
    integers = [number for number in find_number_codes(column) if number >= 0 and number.is_integer()]
    integer_texts = [f"{number:.{decimal_count}f}" for number in integers for decimal_count in (0, 1)]
    variants = list(dict.fromkeys([*column.code_by_folded_category, *integer_texts]))
    # A longer pad than any category has keeps a variant from matching exactly.
    pad = " " * (1 + max(len(str(category)) - len(str(category).lstrip()) for category in column.categories))
    return _find_codes(column, variants, pa.array([pad + variant for variant in variants], pa.large_string()))


def find_number_codes(column: Column) -> dict[float, int]:
    """Return the code of the text category that each number matches, as 7 matches 007."""
    numbers = parse_numbers(format_categories(column)).drop_null().cast(pa.float64(), safe=False).unique()
    return _find_codes(column, numbers.to_pylist(), numbers)


def find_boolean_codes(column: Column) -> dict[str, int]:
    """Return the code of the text category that each boolean matches, keyed by the boolean as text."""
    return _find_codes(column, ["false", "true"], pa.array([False, True]))


def find_timestamp_codes(column: Column) -> dict[float, int]:
    """Return the code of the text category that each date matches, keyed by its seconds."""
    timestamps = parse_dates(format_categories(column), day_first=True).drop_null().unique()
    return _find_codes(column, (timestamps.cast(pa.int64()).to_numpy() / 1e6).tolist(), timestamps)


def has_long_codes(column: Column) -> bool:
    """Whether numbers that name categories must be compared as 64-bit integers, since floats lack the digits."""
    if all(abs(float(category)) < 2**53 for category in column.categories):
        return False
    if all(isinstance(category, int) and abs(category) < 2**63 for category in column.categories):
        return True
    if len(set(map(float, column.categories))) < len(column.categories):
        raise SapwoodError(f"The codes in column {column.name!r} are too long to export. Make it text, and fit again.")
    return False


def find_case_foldings(variants: Iterable[str]) -> dict[str, str]:
    """Return each character that case-folds into some part of these variants, and what it becomes."""
    text = "\n".join(variants)
    alphabet = set(text)
    return {
        character: fold for character, fold in _list_case_foldings().items() if fold[0] in alphabet and fold in text
    }


@cache
def _list_case_foldings() -> dict[str, str]:
    characters = map(chr, range(0x20000))  # The later planes have no cased letters.
    return {character: fold for character in characters if (fold := character.casefold()) != character}


def _find_codes[Key](column: Column, keys: list[Key], values: pa.Array) -> dict[Key, int]:
    codes = np.asarray(encode_column(column, values)[0]).tolist() if keys else []
    return {key: code for key, code in zip(keys, codes, strict=True) if code != NO_CATEGORY}
