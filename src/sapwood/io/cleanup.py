"""Drop the rows of a manually edited table that are not data: blank rows, repeated headers and footers."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sapwood.data.adapters import fold_text
from sapwood.io.header import RULE, VALUE, Header, Row, count_fields, format_count
from sapwood.io.raw_table import Block
from sapwood.parsing.buffers import get_buffers
from sapwood.parsing.formats import MISSING_MARKERS_AMONG_VALUES, TOTAL_WORD
from sapwood.runtime.types import IntArray

SUMMARY_LABEL = re.compile(rf"(?i)({TOTAL_WORD}|average|mean)( ?\(.*\))?:?")
FOOTNOTE = re.compile(r"(?i)#|\*|\(?\d+ (rows|records)|(source|notes?|generated|exported|printed|end of)\b|©")
MAX_FOOTER_ROWS, MAX_ROWS_BELOW_RULE, MIN_RULE_LENGTH = 20, 1000, 4
SAMPLE_FIELDS = 30


def is_footer(row: Row, follows_blank: bool) -> bool:
    """Whether a row at the end of a table is a total or a footnote."""
    label, *rest = [text.strip() for text in row if text.strip()] or [""]
    if SUMMARY_LABEL.fullmatch(label):
        return all(VALUE.fullmatch(text) or text in MISSING_MARKERS_AMONG_VALUES for text in rest)
    if rest or len(row) == 1:
        return len(row) > 1 and RULE.fullmatch("".join(row)) is not None
    is_sentence = follows_blank and " " in label and not VALUE.fullmatch(label)
    return bool(FOOTNOTE.match(label)) or _is_rule(row) or is_sentence


def format_footer_note(row_number: int, row: Row) -> str:
    label = next(text.strip() for text in row if text.strip())
    return f"Skipped row {row_number} ({label[:40]!r}), a total or a footnote below the table."


def drop_blank_rows(blocks: Iterator[Block], notes: list[str]) -> Iterator[Block]:
    blank_count = 0
    for block in blocks:
        indices = _find_equal_rows(block, [""] * len(block.columns))
        blank_count += len(indices)
        yield _drop_rows(block, indices)
    if blank_count:
        notes.append(f"Skipped {format_count(blank_count, 'blank row')}.")


def drop_footer(
    blocks: Iterator[Block], categories: frozenset[str], keeps_totals: bool, notes: list[str]
) -> Iterator[Block]:
    """Rows that look like a footer are buffered, and are data if more data follows."""
    pending: list[Block] = []
    previous: Block | None = None
    for block in blocks:
        is_below_rule = any(_is_rule(_read_row(part, index)) for part in pending for index in range(len(part)))
        if start := _find_footer_start(block, previous, categories, keeps_totals, is_below_rule):
            yield from pending
            pending, previous = [], block[:start]
            yield previous
        if start < len(block):
            pending.append(block[start:])
    rows = {number: _read_row(block, index) for block in pending for index, number in enumerate(block.row_numbers)}
    footer_notes = [format_footer_note(number, row) for number, row in rows.items() if count_fields(row)]
    notes.extend(footer_notes)
    if not footer_notes:
        yield from pending


def drop_repeated_headers(blocks: Iterator[Block], header: Header, notes: list[str]) -> Iterator[Block]:
    """Drop each repetition of the header, and of the titles above it. Rows that may be titles are buffered."""
    pending: Block | None = None
    repeat_count = 0

    def find_title_start(block: Block, stop: int, header_number: int) -> int:
        max_field_count = min(header.title_width, len(block.columns) - 1)
        while stop and block.row_numbers[stop - 1] >= header_number - header.title_row_count:
            texts = [*filter(str.strip, _read_row(block, stop - 1, max_field_count + 1))]
            if len(texts) > max_field_count or (texts and VALUE.fullmatch(texts[0])):
                break
            stop -= 1
        return stop

    for block in filter(len, blocks):
        if pending:
            columns = [*map(pa.concat_arrays, zip(pending.columns, block.columns, strict=True))]
            block = Block(columns, np.append(pending.row_numbers, block.row_numbers))
        if repeats := find_header_rows(header, block).tolist():
            spans = [range(find_title_start(block, index, block.row_numbers[index]), index + 1) for index in repeats]
            block, repeat_count = _drop_rows(block, np.concatenate(spans)), repeat_count + len(repeats)
        stop = find_title_start(block, len(block), block.row_numbers[-1] + 1) if len(block) else 0
        pending = block[stop:] if stop < len(block) else None
        yield block[:stop]
    if pending:
        yield pending
    if repeat_count:
        notes.append(f"Skipped {format_count(repeat_count, 'repeated header row')}.")


def find_header_rows(header: Header, block: Block) -> IntArray:
    """Return the indices of the rows of `block` that repeat a row of the header."""
    width = len(block.columns)
    rows = ([*map(str.strip, row[:width])] + [""] * (width - len(row)) for row in header.rows)
    return np.concatenate([np.arange(0), *(_find_equal_rows(block, row) for row in rows if any(row))])


def _drop_rows(block: Block, indices: IntArray) -> Block:
    return block[~np.isin(np.arange(len(block)), indices)] if len(indices) else block


def _is_rule(row: Row) -> bool:
    """Fewer dashes are a missing value."""
    return max(map(len, row)) >= MIN_RULE_LENGTH and RULE.fullmatch("".join(row)) is not None


def _read_row(block: Block, index: int, max_field_count: int = SAMPLE_FIELDS) -> list[str]:
    """Return a row up to its first `max_field_count` non-empty fields, since each column costs a Python call."""
    row = []
    for column in block.columns:
        row.append(text := column[index].as_py() or "")
        if (max_field_count := max_field_count - bool(text.strip())) == 0:
            break
    return row


def _find_equal_rows(block: Block, row: Row) -> IntArray:
    """The first bytes of a few columns exclude nearly every row, so whole fields are seldom compared."""
    indices = np.arange(len(block))
    for text, column in zip(row, block.columns, strict=True):
        data, offsets = get_buffers(column)
        starts, stops = offsets[:-1], offsets[1:]
        if len(indices) < len(block):
            starts, stops = starts[indices], stops[indices]
        first_bytes = data.take(starts, mode="clip") if len(data) else starts
        is_equal = (starts < stops) & ((first_bytes <= ord(" ")) | (first_bytes == (text or " ").encode()[0]))
        if is_equal.any():
            trimmed = pc.ascii_trim_whitespace(column.take(indices[is_equal]))
            is_equal[is_equal] = pc.equal(trimmed, text).fill_null(not text).to_numpy(zero_copy_only=False)
        if len(indices := indices[is_equal if text else is_equal | (starts == stops)]) == 0:
            break
    return indices


def _find_footer_start(
    block: Block, previous: Block | None, categories: frozenset[str], keeps_totals: bool, is_below_rule: bool
) -> int:
    """Below a rule, every row of one field is a footnote. Blank rows belong to the footer that follows them."""
    first, start = max(len(block) - MAX_ROWS_BELOW_RULE, int(previous is None)), len(block)
    for index in reversed(range(first, len(block))) if len(block.columns) > 1 else ():
        if _is_rule(row := _read_row(block, index)):
            start = index
        elif count_fields(row) > 1:
            break
    else:
        start = 0 if is_below_rule and first == 0 else start
    for index in reversed(range(max(first, start - MAX_FOOTER_ROWS), start)):
        if count_fields(row := _read_row(block, index)):
            follows_skipped = bool((np.diff(block.row_numbers[max(index - 3, 0) : index + 1]) > 1).any())
            if not is_footer(row, follows_skipped or (index > 0 and not count_fields(_read_row(block, index - 1, 1)))):
                break
            column, label = next((column, text) for column, text in enumerate(row) if text.strip())
            if keeps_totals and SUMMARY_LABEL.fullmatch(label.strip()):
                break
            earlier = [block.columns[column][:index], *([previous.columns[column]] if previous else [])]
            if fold_text(label) in categories or any(pc.index(texts, label).as_py() >= 0 for texts in earlier):
                break  # A label that is also in the data, such as "Total" beside "Men" and "Women", is a category.
        start = index
    return start
