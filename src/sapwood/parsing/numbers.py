"""Numbers as people write them: 1,234.5 or 1.234,5 or $12 or 12 % or (12)."""

import re
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from sapwood.parsing.shapes import copy_digits, encode_shapes

CURRENCY = r"(?:US\$|R\$|[$€£¥₹₩₽₺]|USD|EUR|GBP|CHF)"
SPACES = " \u00a0\u202f\u2009"
# Units of measurement that are recognized without a space or brackets to mark them.
UNIT = (
    r"(?:[kcmµμnd]?(?:m|g|l|L|s|V|W|Wh|Pa|Hz|mol)|[hM]Pa|[MG](?:W|Wh|Hz)|[kKMGT]i?B|[°º] ?[CF]?|deg ?[CF]?|ha|sq ?ft|"
    r"ft|in|mi|lbs?|oz|h|hrs?|min|sec|days?|yrs?|years?|mph|kmh|rpm|b?hp|cc|k?cal|kJ|m?bar|psi|pp[mb]|mmHg|bpm|dB|px)"
    r"[²³23]?(?:/[a-zA-Zµμ]{1,4}[²³23]?)?"
)
# After a space, any one word is a unit.
QUANTITY = re.compile(
    rf"[-+−]?(?:0|[1-9][\d.,'’{SPACES}]*?|0?[.,]\d+)(?:[{SPACES}]?({UNIT})|(?<=\d)[{SPACES}]([^\W\d][^\s\d]{{0,11}}[23]?))"
)
# An integer in one convention and a fraction in the other: 1.234 or 12,500.
AMBIGUOUS_NUMBER = r"^[^\d.,]*[1-9]\d{0,2}[.,]\d{3}[^\d.,eE]*$"
# Digits that a number would lose: leading zeros, or more than 64 bits hold.
DIGIT_CODE = r"^(0\d+|\d{19,})$"
ACCOUNTING_ZERO = rf"^{CURRENCY}[{SPACES}]*[-−]$|^[-−][{SPACES}]*{CURRENCY}$"
# Arrow is slow to fail on a whole column, so a cast is tried on this many values first.
PROBE_SIZE = 64


def _build_number_pattern(decimal: str) -> str:
    point, group = re.escape(decimal), f"[{',' if decimal == '.' else '.'}'’{SPACES}]"
    integer = (
        rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}})"  # Last, the Indian 12,34,567.
    )
    return rf"^[+-]?(({integer}({point}\d*)?|{point}\d+)([eE][+-]?\d+)?|(?i:inf|infinity))$"


def parse_numbers(texts: pa.Array, decimal: str = ".") -> pa.Array:
    """Return float64, with null for any text that is not a number. Currency and percent signs are dropped.

    While the `decimal` mark is unknown (""), no text with a point or a comma is a number.

    >>> parse_numbers(pa.array(["1.234,5 €", "(7)", "12%", "1,2,3"]), decimal=",").to_pylist()
    [1234.5, -7.0, 12.0, None]
    """
    if not decimal:
        return parse_numbers(pc.if_else(pc.match_substring_regex(texts, "[.,]"), None, texts))
    if decimal == ".":
        with suppress(pa.ArrowInvalid):
            texts[:PROBE_SIZE].cast(pa.float64())
            return texts.cast(pa.float64())
    shapes = encode_shapes(texts, keeps_leading_zeros=True)
    templates = _simplify_numbers(shapes.dictionary, decimal).take(shapes.indices)
    is_number = templates.is_valid()
    values = copy_digits(texts.filter(is_number), templates.drop_null()).cast(pa.float64())
    is_zero = pc.match_substring_regex(shapes.dictionary, ACCOUNTING_ZERO).take(shapes.indices)
    return pc.replace_with_mask(pc.if_else(is_zero, 0.0, None), is_number, values)


def _simplify_numbers(texts: pa.Array, decimal: str) -> pa.Array:
    """Rewrite numbers as Arrow parses them, keeping their digits. Other texts become null."""
    stripped = pc.replace_substring(texts, "−", "-")
    stripped = pc.replace_substring_regex(stripped, rf"^([(+-]?){CURRENCY}[{SPACES}]*", r"\1")
    stripped = pc.replace_substring_regex(stripped, rf"[{SPACES}]*(?:{CURRENCY}|%)(\)?)$", r"\1")
    stripped = pc.replace_substring_regex(stripped, r"^\((.*)\)$|^(.*\d)-$", r"-\1\2")
    stripped = pc.if_else(pc.match_substring_regex(stripped, _build_number_pattern(decimal)), stripped, None)
    stripped = pc.replace_substring_regex(stripped, f"[{',' if decimal == '.' else '.'}'’{SPACES}]", "")
    return pc.replace_substring(stripped, ",", ".")


def parse_integers(texts: pa.Array, decimal: str = ".") -> pa.Array:
    """Return int64, with null for fractions, for words and for codes such as 007."""
    numbers = parse_numbers(texts, decimal)
    is_non_integer = pc.match_substring_regex(texts, rf"{DIGIT_CODE}|{re.escape(decimal or '.')}|\d[eE][+-]?\d")
    return pc.if_else(pc.and_not(pc.less(pc.abs(numbers), 2.0**53), is_non_integer), numbers, None).cast(pa.int64())
