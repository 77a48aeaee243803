"""Infer the ColumnFormat of a column from its texts."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sapwood.parsing.buffers import get_valid_mask
from sapwood.parsing.dates import MONTH_SUFFIX, MONTHS, WEEKDAY, WEEKDAYS, find_zone_notations, get_zone_unit
from sapwood.parsing.fast_path import parse_plain
from sapwood.parsing.formats import (
    ESCAPED_MARKER,
    MISSING_MARKERS,
    MISSING_MARKERS_AMONG_VALUES,
    ColumnFormat,
    ValueKind,
    match_pattern,
    nullify_markers,
    remove_suffix,
    trim_texts,
)
from sapwood.parsing.numbers import AMBIGUOUS_NUMBER, CURRENCY, DIGIT_CODE, QUANTITY
from sapwood.runtime.errors import SapwoodError
from sapwood.runtime.types import BoolArray, IntArray

# Up to this many numbers beside a common word are an ordinal scale, such as 1, 2, 3, "more".
MAX_SCALE_STEPS = 12
# Digit strings in a typed source are codes, unless most are distinct or there are more than this many.
MAX_DIGIT_CODES = 1000
# With fewer distinct values than this, text that never repeats may be a short list of categories.
MIN_IDENTIFIER_COUNT = 50
# A code such as V57 or E880.9. A letter after the digits is more often a unit or a typing error.
PREFIXED_CODE, MIN_PREFIXED_CODES = r"^[A-Za-z]{1,3}-?\d+(\.\d+)?$", 3
# A number or a date has a digit, and no letters but these.
VALUE_TOKEN = rf"(?:[^a-z]|{CURRENCY}|(?:{'|'.join(MONTHS)}){MONTH_SUFFIX}|st|nd|rd|th|days?|[ap]m|utc|gmt|[eqtz])"
POSSIBLE_VALUE = rf"(?i)^({WEEKDAY}{VALUE_TOKEN}*\d{VALUE_TOKEN}*|p-?\d+dt[\dhms.]+|true|false|[+-]?inf(inity)?)$"
VALUE_PREFIX = re.compile(
    f"(?i)[^a-z]|p[-0-9]|(r|us)\\$|usd|eur|gbp|chf|tru|fal|inf|{'|'.join(MONTHS + WEEKDAYS)}".encode()
)
PLAIN_SAMPLE_SIZE, QUANTITY_SAMPLE_SIZE = 24, 8
PLAIN_FORMATS = {
    "fraction": ColumnFormat("number", MISSING_MARKERS_AMONG_VALUES, ".", is_conclusive=True),
    "date": ColumnFormat("date", MISSING_MARKERS_AMONG_VALUES, unit="zoneless"),  # Plain dates have no zone suffix.
    **{kind: ColumnFormat(kind, MISSING_MARKERS_AMONG_VALUES) for kind in ("number", "integer", "boolean")},
}
# A date from 1927 to 2091, as a spreadsheet shows it in a cell without a date format.
SERIAL_DATE = r"^[1-6]\d{4}([.,]\d+)?$"
DOTTED_DATE = r"^\D*\d\d?\. ?\d\d?\."


@dataclass(frozen=True)
class FormatHints:
    """What is known about a column apart from its texts."""

    decimal: str | None = None  # These two are the user's options, and override the texts.
    day_first: bool | None = None
    default_decimal: str | None = None  # These two apply only where the texts are ambiguous.
    default_day_first: bool | None = None
    is_point_ambiguous: bool = False  # Whether 1.234 may be an integer, as 1,234 always may.
    missing: frozenset[str] = frozenset()
    categories: frozenset[str] = frozenset()  # Known categories, which are never missing values.
    required_kind: ValueKind | None = None
    has_nulls: bool = False  # The source has its own nulls, so among words, NA is a category.
    has_types: bool = False  # The source has its own numbers and nulls, so its text is literal.


class InvalidValueError(SapwoodError):
    """A column holds numbers or dates, except for a few texts."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(kind, text)
        self.kind, self.text = "number" if kind == "integer" else kind, text

    def format_message(self, column: str, location: str, hints: FormatHints, remedy: str) -> str:
        expected = f"held {self.kind}s at fit" if hints.required_kind == self.kind else f"holds {self.kind}s"
        cause = f"Column {column!r} {expected}, but {location} is {self.text[:60]!r}."
        if self.kind == "date" and re.match(SERIAL_DATE, self.text):  # Workbooks count from 1900 or from 1904.
            return f"{cause} That may be a spreadsheet's count of days. Format the column as dates, and save it again."
        return f"{cause} Fix it, or {remedy}."


def infer_format(texts: pa.Array, hints: FormatHints, counts: IntArray | None = None) -> ColumnFormat:
    """Return the format under which all `texts` are valid, or raise InvalidValueError. `counts` are frequencies."""
    if hints.required_kind == "text":
        return create_text_format(texts, hints)
    if (plain_format := infer_plain_format(texts, hints)) is not None:
        return plain_format
    markers = MISSING_MARKERS_AMONG_VALUES | hints.missing
    present = nullify_markers(trim_texts(texts), markers)
    counts = np.ones(len(texts), np.int64) if counts is None else counts
    counts, present = counts[get_valid_mask(present)], present.drop_null()
    if len(present) == 0:
        if hints.required_kind:
            return ColumnFormat("empty", markers)
        text_format = create_text_format(texts, hints)
        is_empty = text_format.parse(texts)[0].null_count == len(texts)
        return ColumnFormat("empty", text_format.markers) if is_empty else text_format
    if hints.required_kind != "date" and (quantity_format := _infer_quantity_format(present, hints, counts)):
        return quantity_format
    if not hints.required_kind and not could_hold_values(present):
        return create_text_format(texts, hints)

    valid_masks: dict[ColumnFormat, BoolArray] = {}
    for candidate in _list_candidates(hints, markers):
        valid_masks[candidate] = get_valid_mask(candidate.parse(present)[0])
        if not valid_masks[candidate].all():
            continue
        if candidate.kind == "date" and (hints.required_kind or not _are_seasons(present)):
            candidate = replace(candidate, unit=get_zone_unit(find_zone_notations(present)))
            return _resolve_date_order(candidate, present, hints)
        if candidate.kind == "number" and (hints.required_kind or not _are_codes(present, counts, hints, len(texts))):
            return _resolve_decimal_mark(candidate, present, hints)
        if candidate.kind == "duration" and match_pattern(present, r"^\d:\d\d:").any():
            for text in present.filter(match_pattern(present, r"^\d+:\d\d$")):
                raise InvalidValueError("duration", text.as_py())  # Beside 1:02:03, 19:30 may be minutes and seconds.
        return candidate if candidate.kind in ("boolean", "duration") else create_text_format(texts, hints)
    for candidate, is_valid in valid_masks.items():
        if candidate.kind == "date" and is_valid.any() and match_pattern(present.filter(~is_valid), SERIAL_DATE).all():
            raise InvalidValueError("date", present[int(is_valid.argmin())].as_py())
    best, is_valid = max(valid_masks.items(), key=lambda item: item[1].sum())
    if hints.required_kind or (best.kind != "boolean" and _are_invalid_values(present, counts, is_valid)):
        raise InvalidValueError(hints.required_kind or best.kind, present[int(is_valid.argmin())].as_py())
    return create_text_format(texts, hints)


def infer_plain_format(texts: pa.Array, hints: FormatHints) -> ColumnFormat | None:
    """Infer most formats without patterns: the first texts suggest one, and the fast path verifies it."""
    if hints.missing or hints.decimal or hints.day_first is not None:
        return None
    head = (texts.drop_null() if texts.null_count else texts)[:PLAIN_SAMPLE_SIZE].to_pylist()
    if not (sample := [text for text in head if text.strip() not in MISSING_MARKERS_AMONG_VALUES]):
        return None
    if any("." in text for text in sample):
        key = "fraction"
    elif sample[0][4:5] == "-":
        key = "date"
    elif hints.has_types:
        return None
    elif sample[0].lower() in ("true", "false"):
        key = "boolean"
    else:
        key = "number" if hints.required_kind else "integer"
    if hints.required_kind not in (None, "date" if key == "date" else "number"):
        return None
    candidate = PLAIN_FORMATS[key]
    _, is_parsed, unparsed = parse_plain(texts, candidate.kind, candidate.decimal)
    if len(unparsed) and not candidate.markers.issuperset(texts.take(unparsed).unique().to_pylist()):
        return None
    if key == "fraction" and all("." not in text or re.match(AMBIGUOUS_NUMBER, text) for text in sample):
        return _resolve_decimal_mark(replace(candidate, is_conclusive=False), texts.filter(is_parsed), hints)
    return candidate


def create_text_format(texts: pa.Array, hints: FormatHints) -> ColumnFormat:
    if hints.has_types:
        return ColumnFormat("text", hints.missing, trims=False)
    if hints.has_nulls:
        return ColumnFormat("text", hints.missing | {""}, known_categories=hints.categories)
    markers = MISSING_MARKERS - hints.categories
    words = nullify_markers(trim_texts(texts.unique()), MISSING_MARKERS).drop_null()
    if not hints.categories and len(words) and len(words[0].as_py()) == 2 and match_pattern(words, "^[A-Z]{2}$").all():
        markers -= {"NA"}  # Namibia, or North America.
    return ColumnFormat("text", markers | hints.missing, known_categories=hints.categories)


def could_hold_values(texts: pa.Array) -> bool:
    """Return False for a column of words. The first 3 bytes, which have few distinct values, usually suffice."""
    prefixes = pc.binary_slice(texts.cast(pa.large_binary()), 0, 3).unique().drop_null()
    return any(map(VALUE_PREFIX.match, prefixes.to_pylist())) and bool(match_pattern(texts, POSSIBLE_VALUE).any())


def apply_fitted_convention(hints: FormatHints, convention: str, ambiguous_text: str = "") -> FormatHints:
    """Fill the unset defaults from the `convention` at fit. Without one, dates with dots have the day first."""
    decimal = {"decimal comma": ",", "decimal point": "."}.get(convention)
    day_first = {"day first": True, "month first": False}.get(convention)
    day_first = True if day_first is None and re.match(DOTTED_DATE, ambiguous_text) else day_first
    return replace(
        hints,
        default_decimal=hints.default_decimal or decimal,
        default_day_first=day_first if hints.default_day_first is None else hints.default_day_first,
    )


def _infer_quantity_format(texts: pa.Array, hints: FormatHints, counts: IntArray) -> ColumnFormat | None:
    """Return the format of numbers that share one unit, such as 187 m², or None for any other texts."""
    matches = (QUANTITY.fullmatch(text[:64]) for text in texts[:QUANTITY_SAMPLE_SIZE].to_pylist())
    match = next(filter(None, matches), None)
    if match is None or re.fullmatch(rf"(?i){CURRENCY}|[ap]m", suffix := match[1] or match[2]):
        return None
    magnitudes = remove_suffix(texts, suffix)
    has_suffix = pc.not_equal(magnitudes, texts).to_numpy(zero_copy_only=False)
    if 2 * has_suffix.sum() <= len(texts) or match_pattern(magnitudes, DIGIT_CODE).any():
        return None
    other = next((text for text in texts.filter(~has_suffix).to_pylist() if QUANTITY.fullmatch(text[:64])), None)
    if other is not None:  # Measurements in several units, or labels such as 1 star and 2 stars.
        if hints.required_kind or (len(texts) > MAX_SCALE_STEPS and _are_invalid_values(texts, counts, has_suffix)):
            raise InvalidValueError("number", other)
        return None
    magnitude_format = infer_format(magnitudes, replace(hints, has_types=False), counts)
    if magnitude_format.kind not in ("integer", "number") or magnitude_format.suffix:
        return None
    return replace(magnitude_format, suffix=suffix, unit=f"suffix {suffix}")


def _list_candidates(hints: FormatHints, markers: frozenset[str]) -> list[ColumnFormat]:
    orders = (True, False) if hints.day_first is None else (hints.day_first,)
    dates = [ColumnFormat("date", markers, day_first=order) for order in orders]
    numbers = [ColumnFormat("number", markers, decimal) for decimal in hints.decimal or ".,"]
    booleans = [] if hints.has_types and not hints.required_kind else [ColumnFormat("boolean", markers)]
    numeric = [*numbers, *booleans, ColumnFormat("duration", markers, unit="duration")]
    return {"date": dates, "number": numeric}.get(hints.required_kind or "", numeric + dates)


def _are_codes(texts: pa.Array, counts: IntArray, hints: FormatHints, count_with_missing: int) -> bool:
    if not pc.all(pc.ascii_is_decimal(texts)).as_py():
        return False
    distinct_count = len(texts.filter(counts > 0).unique())
    is_mostly_distinct = distinct_count >= MIN_IDENTIFIER_COUNT and counts.sum() < 2 * distinct_count
    has_markers = len(texts) < count_with_missing
    if hints.has_types and not (has_markers or is_mostly_distinct) and len(texts.unique()) <= MAX_DIGIT_CODES:
        return True
    return bool(match_pattern(texts, DIGIT_CODE).any())


def _are_seasons(texts: pa.Array) -> bool:
    """Beside 2010-11, 2011-12 is not December 2011."""
    if not match_pattern(texts, r"^\d{4}[-/]\d\d$").all():
        return False
    return all((int(text[:4]) + 1) % 100 == int(text[5:]) for text in texts.unique().to_pylist())


def _are_invalid_values(texts: pa.Array, counts: IntArray, is_valid: BoolArray) -> bool:
    """Distinguish measurements with a few invalid values from categories of which some look like numbers."""
    value_count, word_count = len(texts.filter(is_valid).unique()), len(texts.filter(~is_valid).unique())
    is_code = match_pattern(texts, PREFIXED_CODE) & ~is_valid  # Beside V57, 428 and 250.01 are codes too.
    code_count = len(texts.filter(is_code).unique())
    are_repeated = counts[is_code].sum() > 1 and counts[is_valid].sum() >= 2 * value_count
    are_codes = 2 * code_count >= word_count and (code_count >= MIN_PREFIXED_CODES or are_repeated)
    if are_codes or match_pattern(texts, ESCAPED_MARKER).any():
        return False
    if value_count > MAX_SCALE_STEPS:
        return word_count <= max(3, value_count // 10)
    are_rare = int(counts[~is_valid].sum()) <= max(1, int(counts.sum()) // 200)
    return value_count > word_count and int(counts[is_valid].sum()) >= 4 and are_rare


def _resolve_date_order(candidate: ColumnFormat, texts: pa.Array, hints: FormatHints) -> ColumnFormat:
    if hints.day_first is not None:
        return candidate
    swapped = replace(candidate, day_first=not candidate.day_first).parse(texts)[0]
    if swapped.null_count:
        return replace(candidate, is_conclusive=True)
    is_dotted = pc.match_substring_regex(texts, DOTTED_DATE)
    is_ambiguous = pc.and_not(pc.not_equal(swapped, candidate.parse(texts)[0]), is_dotted)
    if not (is_ambiguous.true_count or is_dotted.true_count):
        return replace(candidate, day_first=None)
    if hints.default_day_first is not None:
        return replace(candidate, day_first=hints.default_day_first)
    ambiguous = texts.filter(is_ambiguous if is_ambiguous.true_count else is_dotted)
    return replace(candidate, ambiguous_text=ambiguous[0].as_py())


def _resolve_decimal_mark(candidate: ColumnFormat, texts: pa.Array, hints: FormatHints) -> ColumnFormat:
    marked = texts.filter(match_pattern(texts, "[.,]"))
    if hints.decimal is None:
        if len(marked) == 0:
            candidate = replace(candidate, decimal="")
        elif not match_pattern(marked, AMBIGUOUS_NUMBER).all():
            candidate = replace(candidate, is_conclusive=True)
        elif hints.default_decimal:
            candidate = replace(candidate, decimal=hints.default_decimal)
        elif hints.is_point_ambiguous or _may_be_thousands(marked, texts):
            candidate = replace(candidate, ambiguous_text=marked[0].as_py())
    if len(prices := texts.filter(match_pattern(texts, CURRENCY))):
        signs = pc.extract_regex(prices, f"(?P<sign>{CURRENCY})").field("sign")
        if len(foreign := prices.filter(pc.not_equal(signs, signs[0]))):
            raise InvalidValueError("number", foreign[0].as_py())
    if (is_percent := match_pattern(texts, "%")).any():
        candidate, unsigned = replace(candidate, unit="percent"), texts.filter(~is_percent)
        # Beside 12%, 15 only lacks its percent sign, but 0.15 may be a fraction.
        magnitudes = abs(candidate.parse(unsigned)[0].to_numpy(zero_copy_only=False))
        if not (magnitudes > 1).any() and (is_fraction := magnitudes % 1 > 0).any():
            raise InvalidValueError("percentage", unsigned[int(is_fraction.argmax())].as_py())
    if hints.required_kind or pc.match_substring(marked, candidate.decimal).true_count:
        return candidate
    integer_format = replace(candidate, kind="integer")
    return candidate if integer_format.parse(texts)[0].null_count else integer_format


def _may_be_thousands(marked: pa.Array, texts: pa.Array) -> bool:
    """A comma always may. Prices seldom have three decimals, and 1.740 and 1.380 seldom occur beside 750."""
    has_hundreds = len(marked) > 1 and match_pattern(texts, r"^[^\d.]*[1-9]\d\d[^\d.]*$").any()
    return bool(has_hundreds or match_pattern(marked, f",|{CURRENCY}").any())
