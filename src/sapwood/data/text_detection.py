"""Decides which string columns are free text, and encodes them."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sapwood.data.adapters import RawColumn
from sapwood.data.encoding import factorize_column
from sapwood.data.schema import Column, Kind
from sapwood.data.text import NO_TEXT, TextColumn

# A word has at least two letters. In scripts that are written without spaces, every two letters count as a word.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
WORD_PATTERN = rf"[{UNSPACED_SCRIPTS}]{{2}}|\pL[\pL\pM][^\s{UNSPACED_SCRIPTS}]*"
ASCII_WORD_PATTERN = r"[A-Za-z]{2}\S*"  # The same for ASCII text. The Unicode classes take milliseconds to compile.
MAX_SAMPLED_TEXTS, MAX_SAMPLED_CHARACTERS = 256, 400
MIN_MEAN_WORDS = 1.5
MIN_SENTENCE_WORDS = 6  # Strings with this many words on average are not categories, even if they repeat.
MIN_DISTINCT_SENTENCES, MIN_DISTINCT_PHRASES = 50, 100  # With fewer, each string is better learned as a category.


def detect_words(column: Column, distinct: pa.Array) -> Column:
    """Return an inferred `column` of the strings `distinct` as free text, as categories with words, or unchanged."""
    if column.kind is Kind.UNUSED and not column.is_blank:
        return create_text_column(column.name) if compute_mean_word_count(distinct) >= MIN_MEAN_WORDS else column
    if column.kind is not Kind.TEXT or column.order or len(column.categories) < MIN_DISTINCT_SENTENCES:
        return column
    if (word_count := compute_mean_word_count(column.category_array)) >= MIN_SENTENCE_WORDS:
        return create_text_column(column.name)
    is_phrase = word_count >= MIN_MEAN_WORDS and len(column.categories) >= MIN_DISTINCT_PHRASES
    return replace(column, has_words=True) if is_phrase else column


def create_text_column(name: str) -> Column:
    return Column(name, Kind.FREE_TEXT, has_words=True)


def encode_texts(raw: RawColumn | None, n_rows: int) -> TextColumn:
    """Convert values of any type to strings. `raw` is None if the column is absent."""
    if raw is None:
        return TextColumn(pa.array([], pa.large_string()), np.full(n_rows, NO_TEXT))
    distinct, indices = factorize_column(raw, in_order=False)
    return TextColumn(distinct.cast(pa.large_string()), indices)


def compute_mean_word_count(distinct: pa.Array) -> float:
    """Estimate the mean number of words of distinct strings. Numbers are not words: "order 17" has one.

    >>> [compute_mean_word_count(pa.array([text])) for text in ("order 17", "3f-a9c", "head chef", "电池没电了")]
    [1.0, 0.0, 2.0, 2.0]
    """
    sample = distinct.take(np.arange(0, len(distinct), 1 + len(distinct) // MAX_SAMPLED_TEXTS))
    sample = pc.utf8_slice_codeunits(sample, 0, MAX_SAMPLED_CHARACTERS)
    pattern = WORD_PATTERN if pc.string_is_ascii(sample).false_count else ASCII_WORD_PATTERN
    return pc.mean(pc.count_substring_regex(sample, pattern)).as_py()
