"""ColumnFormat, which converts a column of text to values, and the words that have a reserved meaning in text."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sapwood.parsing.buffers import get_valid_mask, pack_bits
from sapwood.parsing.dates import TIMESTAMP, parse_dates
from sapwood.parsing.durations import parse_durations
from sapwood.parsing.fast_path import parse_plain
from sapwood.parsing.numbers import SPACES, parse_integers, parse_numbers
from sapwood.runtime.types import BoolArray, IntArray

type ValueKind = Literal["empty", "integer", "number", "duration", "boolean", "date", "text"]
ARROW_TYPES = {
    **{"integer": pa.int64(), "number": pa.float64(), "duration": pa.float64()},
    **{"boolean": pa.bool_(), "date": TIMESTAMP},
}

MISSING_MARKERS = frozenset({"", "?", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "<NA>", "#N/A", "\\N"})
# These could be categories, so they are missing values only among numbers, dates and booleans.
MISSING_MARKERS_AMONG_VALUES = MISSING_MARKERS | {
    *("na", "N/a", "n.a.", "N.A.", "Null", "None", "none", "NAN", "-nan", "NaT", "-", "--", "–", "—", "."),
    *("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"),
}
SUBTOTAL_WORD = r"sub[- ]?totals?|grand total|sous-total|zwischensumme"
TOTAL_WORD = rf"{SUBTOTAL_WORD}|totals?|totaa?le?|sum|summe|gesamt"
TOTAL_LABEL, SUBTOTAL_LABEL = rf"(?i)^({TOTAL_WORD}):?$", rf"(?i)^({SUBTOTAL_WORD})\b|\b({SUBTOTAL_WORD}):?$"
PADDING = " \t\n\r\0\u00a0\u2009\u200b\u202f\u3000\ufeff"
# Output has an apostrophe before text that a spreadsheet would run as a formula, or that would be read as missing.
FORMULA_START = r"'*[=+\-@\t\r]"
ESCAPED_FORMULA = f"^'({FORMULA_START})"
ESCAPABLE_MARKERS = MISSING_MARKERS_AMONG_VALUES - {"", "-", "--", "-nan"}  # The last two are escaped as formulas.
ESCAPED_MARKER = "^'('*(?:" + "|".join(map(re.escape, sorted(ESCAPABLE_MARKERS))) + "))$"


class TextFormat(NamedTuple):
    """The properties of a column's text that its parsed values no longer show."""

    convention: str = ""  # The date order or the decimal mark, if the values depend on one.
    unit: str | None = None  # A `Column.unit`, or None to infer it from the values.


@dataclass(frozen=True)
class ColumnFormat:
    """Two formats are equal if they give the same values."""

    kind: ValueKind
    markers: frozenset[str] = frozenset()  # The texts that are missing values.
    # These two stay unset until a text depends on them. That text is then invalid, which forces the decision.
    decimal: str = ""
    day_first: bool | None = None
    suffix: str = ""  # A unit of measurement that follows the numbers.
    trims: bool = True
    known_categories: frozenset[str] = frozenset()
    is_conclusive: bool = field(default=False, compare=False)  # The texts prove `decimal` or `day_first`.
    ambiguous_text: str | None = field(default=None, compare=False)  # One that has two values, while undecided.
    unit: str | None = field(default=None, compare=False)

    @property
    def text_format(self) -> TextFormat:
        if self.kind == "date":
            return TextFormat({True: "day first", False: "month first", None: ""}[self.day_first], self.unit)
        return TextFormat({",": "decimal comma", ".": "decimal point", "": ""}[self.decimal], self.unit)

    def parse(self, texts: pa.Array) -> tuple[pa.Array, IntArray]:
        """Return the values, and the indices of the invalid texts, whose values are null."""
        if self.kind == "text":
            return self._encode_categories(texts), np.arange(0)
        if self.kind in ("empty", "duration"):
            texts = self._clean(texts)
            values = parse_durations(texts) if self.kind == "duration" else pa.nulls(len(texts), pa.float64())
            return values, np.flatnonzero(get_valid_mask(texts) & ~get_valid_mask(values))
        if not self.markers <= MISSING_MARKERS_AMONG_VALUES:  # A user's marker may be a plain value, as -999 is.
            texts = self._clean(texts)
        if self.suffix:
            texts = remove_suffix(texts, self.suffix)
        values, is_parsed, unparsed = parse_plain(texts, self.kind, self.decimal)
        if len(unparsed):
            remaining = self._clean(texts if len(unparsed) == len(texts) else texts.take(unparsed))
            unparsed, remaining = unparsed[get_valid_mask(remaining)], remaining.drop_null()
        if len(unparsed):
            is_valid = get_valid_mask(parsed := self._parse_with_patterns(remaining))
            values[unparsed[is_valid]] = parsed.drop_null().to_numpy().view(values.dtype)
            is_parsed[unparsed[is_valid]], unparsed = True, unparsed[~is_valid]
        data = pack_bits(values != 0) if self.kind == "boolean" else pa.py_buffer(values)
        validity = None if is_parsed.all() else pack_bits(is_parsed)
        return pa.Array.from_buffers(ARROW_TYPES[self.kind], len(values), [validity, data]), unparsed

    def _clean(self, texts: pa.Array) -> pa.Array:
        return nullify_markers(trim_texts(texts) if self.trims else texts, self.markers)

    def _parse_with_patterns(self, texts: pa.Array) -> pa.Array:
        """Parse trimmed texts to 64-bit values."""
        if self.kind == "date":
            return parse_dates(texts, self.day_first)
        if self.kind == "boolean":
            return pc.index_in(pc.utf8_lower(texts), pa.array(["false", "true"])).cast(pa.int64())
        return (parse_integers if self.kind == "integer" else parse_numbers)(texts, self.decimal)

    def _encode_categories(self, texts: pa.Array) -> pa.DictionaryArray:
        encoded = texts.dictionary_encode()
        categories = self._clean(encoded.dictionary)
        if self.markers & ESCAPABLE_MARKERS and pc.starts_with(categories, "'").true_count:
            categories = pc.replace_substring_regex(categories, ESCAPED_MARKER, r"\1")
        if self.known_categories:
            categories = _match_unicode_forms(categories, self.known_categories)
        if categories.equals(encoded.dictionary):
            return encoded
        merged = categories.dictionary_encode()
        return pa.DictionaryArray.from_arrays(merged.indices.take(encoded.indices), merged.dictionary)


def _match_unicode_forms(texts: pa.Array, categories: frozenset[str]) -> pa.Array:
    """Replace a text by the category from which it differs only in Unicode form, as with a no-break space."""
    if categories.issuperset(filter(None, strings := texts.to_pylist())):
        return texts
    by_form = _index_by_unicode_form(categories)
    matches = (
        text if not text or text in categories else by_form.get(unicodedata.normalize("NFKC", text), text)
        for text in strings
    )
    return pa.array(matches, texts.type)


@lru_cache
def _index_by_unicode_form(categories: frozenset[str]) -> dict[str, str]:
    forms = {category: unicodedata.normalize("NFKC", category) for category in categories}
    counts = Counter(forms.values())
    return {form: category for category, form in forms.items() if counts[form] == 1}


def trim_texts(texts: pa.Array) -> pa.Array:
    return pc.utf8_trim(texts, PADDING)


def remove_suffix(texts: pa.Array, suffix: str) -> pa.Array:
    return pc.replace_substring_regex(trim_texts(texts), rf"(\d)[{SPACES}]?\Q{suffix}\E$", r"\1")


def nullify_markers(texts: pa.Array, markers: frozenset[str]) -> pa.Array:
    marker_array, max_length = _convert_markers(markers)
    if not markers or (pc.min(pc.binary_length(texts)).as_py() or 0) > max_length:  # Hashing long texts is slow.
        return texts
    is_marker = pc.is_in(texts, marker_array)
    return pc.if_else(is_marker, None, texts) if is_marker.true_count else texts


@lru_cache
def _convert_markers(markers: frozenset[str]) -> tuple[pa.Array, int]:
    """Return the markers as an array, and the maximum length of one in bytes."""
    return pa.array(list(markers), pa.string()), max((len(marker.encode()) for marker in markers), default=0)


def match_pattern(texts: pa.Array, pattern: str) -> BoolArray:
    """Return the mask of the texts that contain a match. A null has none."""
    return pc.match_substring_regex(texts, pattern).fill_null(False).to_numpy(zero_copy_only=False)
