"""Delimited text, such as CSV and TSV. Arrow splits each chunk of rows into columns of text."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec, module_from_spec
from itertools import islice
from types import ModuleType

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from sapwood.io.cleanup import find_header_rows, format_footer_note, is_footer
from sapwood.io.decoding import count_lines, prepend_chunk, take_bytes
from sapwood.io.dialect import QUOTE_PLACEHOLDER, SAMPLE_LINES, SEPARATORS, find_open_quote, normalize_quoting
from sapwood.io.header import HEAD_ROWS, RULE, SAMPLE_ROWS, VALUE, Header, find_header, find_value_columns, format_count
from sapwood.io.raw_table import Block, RawTable, create_block
from sapwood.parsing.formats import ESCAPED_FORMULA
from sapwood.runtime.errors import SapwoodError
from sapwood.runtime.limits import MAX_ROW_BYTES, validate_column_count
from sapwood.runtime.threads import map_with_prefetch

UNIT_SEPARATOR = "\x1f"  # Replaces a separator of several bytes, since Arrow splits at one.
# Every block has a fixed cost per column, so a wide table needs larger blocks.
BLOCK_BYTES_PER_COLUMN, MAX_BLOCK_BYTES = 2 << 10, 64 << 20
MAX_HEAD_FIELDS, MIN_SHAPE_SAMPLE = 20_000, 10


def _load_private_csv() -> ModuleType:
    """Load a second instance of the csv module's parser, since `field_size_limit` is the state of an instance."""
    spec = find_spec("_csv")
    assert spec and spec.loader
    spec.loader.exec_module(module := module_from_spec(spec))
    module.field_size_limit(2 * MAX_ROW_BYTES)
    return module


csv = _load_private_csv()


def read_delimited(
    head: bytes,
    rest: Iterator[bytes],
    separator: str,
    header_row: int | None,
    expected_names: list[str],
    notes: list[str],
    prefetch_count: int,
    is_pipe: bool,
) -> RawTable:
    chunks = prepend_chunk(head, rest)
    delimiter = separator if len(separator.encode()) == 1 else UNIT_SEPARATOR
    if delimiter != separator:
        chunks = (chunk.replace(separator.encode(), delimiter.encode()) for chunk in chunks)
    chunks = normalize_quoting(head.split(b"\n", SAMPLE_LINES)[:-1], chunks, delimiter.encode(), notes)
    text = io.BytesIO(first := next(chunks, b""))
    rows, row_ends = [], [0]
    for row in islice(csv.reader(map(bytes.decode, text), delimiter=delimiter), HEAD_ROWS + (header_row or 0)):
        validate_column_count(len(row))
        row = [field.replace(QUOTE_PLACEHOLDER, '"') for field in row] if QUOTE_PLACEHOLDER in "".join(row) else row
        rows.append([] if _is_comment(row) else row)
        row_ends.append(text.tell())
        if len(rows) > SAMPLE_ROWS + (header_row or 0) and sum(map(len, rows[header_row:])) > MAX_HEAD_FIELDS:
            break
    if header_row != 0 and _has_row_names(rows) and (separator != "," or first.startswith(b'"')):
        rows[0].insert(0, "")
    header = find_header(rows, header_row, expected_names, notes)
    body = rows[header.data_start :]
    names = _adjust_names(header.names, body)
    if separator != ",":
        notes.append(f"Fields are separated by {SEPARATORS.get(separator, repr(separator))}.")
    chunks = filter(None, prepend_chunk(first[row_ends[header.data_start] :], chunks))
    if not is_pipe:
        block_bytes = min(len(names) * BLOCK_BYTES_PER_COLUMN, MAX_BLOCK_BYTES)
        chunks = iter(partial(lambda source: b"".join(take_bytes(source, block_bytes)), chunks), b"")
    if len(names) == 1:
        chunks = _drop_final_empty_lines(chunks)
    splitter = _Splitter(delimiter, len(names), separator, body, header)
    splits = map_with_prefetch(splitter.split_chunk, chunks, prefetch_count)
    return RawTable(names, splitter.generate_blocks(splits, notes), notes, separator, header=header)


def _is_comment(row: list[str]) -> bool:
    return len(row) == 1 and row[0].startswith("# ")


def _has_row_names(rows: list[list[str]]) -> bool:
    """Whether every row has a unique first field for which the header has no name, as R writes them."""
    header, *body = [row for row in rows if row] or [[]]
    if not body or header is not rows[0] or any(len(row) != len(header) + 1 for row in body):
        return False
    return len(header) > 1 and len({row[0] for row in body}) == len(body) and any(row[-1].strip() for row in body)


def _adjust_names(names: list[str], rows: list[list[str]]) -> list[str]:
    """Allow for a separator that ends the header but not the rows, or the rows but not the header."""
    width = Counter(len(row) for row in rows if row).most_common(1)[0][0] if any(rows) else len(names)
    excess = names[width:] + [field for row in rows for field in row[min(width, len(names)) :]]
    return names if "".join(excess).strip() else (names + [""] * width)[:width]


def _drop_final_empty_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """In a file of one column, an empty line is a missing value only if a row follows it."""
    pending = b""
    for chunk in chunks:
        pending += chunk
        if content := pending.rstrip(b"\n"):
            yield pending[: len(content) + 1]
            pending = pending[len(content) + 1 :]


def _get_shape(text: str) -> str:
    """Reduce a number to the length of its integer part and whether it has a fraction: -12.75 becomes 99."""
    return re.sub(r"\d", "9", re.sub(r"(?<=[.,])\d+|^-", "", text.strip()))


def _is_blank(block: Block) -> bool:
    return not any(text.strip() for column in block.columns for text in column.drop_null().unique().to_pylist())


@dataclass(frozen=True)
class _Split:
    """The fields of a chunk. Rows are indexed from 0 within the chunk."""

    columns: list[pa.Array]
    ragged_rows: dict[int, str]  # The text of each row that `columns` lacks.
    unclosed_row: int | None = None


class _Splitter:
    def __init__(self, delimiter: str, width: int, separator: str, body: list[list[str]], header: Header) -> None:
        self.delimiter, self.width, self.separator, self.body, self.header = delimiter, width, separator, body, header
        names = list(map(str, range(width)))
        self.read_options = arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 30)
        self.convert_options = arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False, null_values=[""], strings_can_be_null=True
        )
        self.get_value_columns = cache(partial(find_value_columns, body))

    def split_chunk(self, chunk: bytes) -> _Split:
        if (has_quotes := b'"' in chunk) and find_open_quote(chunk, len(chunk), self.delimiter.encode()) is not None:
            return _Split([], {}, self._find_unclosed_row(chunk) or 0)
        ragged_rows: dict[int, str] = {}

        def skip_row(row: arrow_csv.InvalidRow) -> str:
            ragged_rows[row.number - 1] = row.text
            return "skip"

        # Quoted line breaks work without `newlines_in_values`, which only makes Arrow search for the end of a block.
        parse_options = arrow_csv.ParseOptions(delimiter=self.delimiter, invalid_row_handler=skip_row)
        parse_options.quote_char, parse_options.ignore_empty_lines = has_quotes and '"', False
        table = arrow_csv.read_csv(pa.BufferReader(chunk), self.read_options, parse_options, self.convert_options)
        batches = table.combine_chunks().to_batches()
        columns = batches[0].columns if batches else [pa.nulls(0, pa.string())] * self.width
        row_count = len(table) + len(ragged_rows)
        has_line_breaks = has_quotes and count_lines(chunk) > row_count
        if self.width > 1 and all(column.null_count for column in columns):  # Arrow reads an empty line as ",,".
            lines = chunk.split(b"\n")[:-1]
            rows = csv.reader(io.StringIO(chunk.decode()), delimiter=self.delimiter) if has_line_breaks else lines
            if empty_rows := {index: "" for index, row in enumerate(rows) if not row}:
                is_kept = ~np.isin(np.delete(np.arange(row_count), list(ragged_rows)), list(empty_rows))
                columns = [column.filter(is_kept) for column in columns]
                ragged_rows = dict(sorted((ragged_rows | empty_rows).items()))
        unclosed_row = self._find_unclosed_row(chunk) if has_line_breaks else None
        return _Split(self._restore_fields(columns, chunk), ragged_rows, unclosed_row)

    def _restore_fields(self, columns: list[pa.Array], chunk: bytes) -> list[pa.Array]:
        """Undo the escapes and substitutions in `chunk`, the text of `columns`."""
        if b"'" in chunk:
            unescape = partial(pc.replace_substring_regex, pattern=ESCAPED_FORMULA, replacement=r"\1")
            columns = [unescape(texts) if pc.starts_with(texts, "'").true_count else texts for texts in columns]
        if QUOTE_PLACEHOLDER.encode()[:1] in chunk and QUOTE_PLACEHOLDER.encode() in chunk:
            columns = [pc.replace_substring(texts, QUOTE_PLACEHOLDER, '"') for texts in columns]
        if self.delimiter != self.separator:
            columns = [pc.replace_substring(texts, self.delimiter, self.separator) for texts in columns]
        return columns

    def _find_unclosed_row(self, chunk: bytes) -> int | None:
        """Find a quote that spans lines until the end, until another field's opening quote, or over complete rows."""
        delimiter, inner_line_count = self.delimiter.encode(), 0
        escaped = re.escape(delimiter)
        for field in re.finditer(rb'(?<![^%b\n])"(?:[^"]++|"")*+("(?=[%b\n]))?' % (escaped, escaped), chunk):
            if b"\n" not in field[0]:
                continue
            lines = chunk[chunk.rfind(b"\n", 0, field.start()) + 1 : chunk.find(b"\n", field.end())].split(b"\n")
            are_rows = min(len(lines), self.width) > 2 and {line.count(delimiter) for line in lines} == {self.width - 1}
            if field[1] is None or are_rows:
                return chunk.count(b"\n", 0, field.start()) - inner_line_count
            inner_line_count += field[0].count(b"\n")
        return None

    def generate_blocks(self, splits: Iterable[_Split], notes: list[str]) -> Iterator[Block]:
        """Number the rows. A ragged row is padded, or is blank, a comment, a title or a footer, or is an error."""
        skipped: dict[int, list[str]] = {}  # Ragged rows that are valid only above a repeated header or at the end.
        footer_start: int | None = None
        first_number, last_number, last_blank = self.header.data_start + 1, 0, -1
        short_count, last_short = 0, (0, list[str]())
        for split in splits:
            if split.unclosed_row is not None:
                number = first_number + split.unclosed_row
                raise SapwoodError(f"A quote that opens in row {number} is never closed. Close it or remove it.")
            row_count = len(split.ragged_rows) + len(split.columns[0])
            block = Block(split.columns, np.delete(first_number + np.arange(row_count), list(split.ragged_rows)))
            padded: dict[int, list[str | None]] = {}
            shapes: dict[int, Counter[str]] = {}
            for ragged_count, (index, text) in enumerate(split.ragged_rows.items()):
                number, row = first_number + index, next(csv.reader([text], delimiter=self.delimiter), list[str]())
                if not "".join(row).strip() or _is_comment(row):
                    last_blank = number
                    continue
                previous = block[max(index - ragged_count - 1, 0) : index - ragged_count]
                follows_blank = last_blank == number - 1 or (number - 1 in previous.row_numbers and _is_blank(previous))
                if not skipped and self._could_be_footer(row, follows_blank):
                    footer_start = number
                if number - 1 in skipped or footer_start is not None or not self._can_pad(row, block, shapes):
                    skipped[number] = row
                else:
                    padded[number] = [field or None for field in row[: self.width]] + [None] * (self.width - len(row))
                    if len(row) < self.width:
                        short_count, last_short = short_count + 1, (number, row)
            if padded:
                block = self._insert_rows(block, padded, "".join(split.ragged_rows.values()).encode())
            if skipped and not _is_blank(later := block[block.row_numbers > min(skipped)]):
                self._drop_titles(skipped, later)
                footer_start = footer_start if footer_start in skipped else None
            first_number, last_number = first_number + row_count, block.row_numbers[-1] if len(block) else last_number
            yield block
        if skipped and min(skipped) != footer_start:
            raise self._build_length_error(*next(iter(skipped.items())))
        if short_count == 1 and last_short[0] == last_number:  # The file may be truncated.
            raise self._build_length_error(*last_short)
        if short_count:
            notes.append(f"Read the absent last fields of {format_count(short_count, 'short row')} as missing values.")
        notes.extend(format_footer_note(number, row) for number, row in skipped.items())

    def _can_pad(self, row: list[str], block: Block, shapes: dict[int, Counter[str]]) -> bool:
        """Whether `row` differs from a complete row only in empty fields at its end. `shapes` is a cache."""
        if len(row) > self.width:
            return not "".join(row[self.width :]).strip()
        last = len(row) - 1
        if last == 0 and (self.width > 2 or " " in row[0]):  # A heading.
            return False
        if not VALUE.fullmatch(row[last]):
            return True
        if last not in self.get_value_columns() and last + 1 in self.get_value_columns():
            return False
        # If a middle field is absent, the last value has the shape of a later column's values, not of its own.
        for column in {last, self.width - 1} - shapes.keys():
            texts = [other[column] for other in self.body if len(other) == self.width]
            shapes[column] = Counter(map(_get_shape, filter(None, texts + block.columns[column].to_pylist())))
        shape, own = _get_shape(row[last]), shapes[last]
        return shape in own or shape not in shapes[self.width - 1] or own.total() < MIN_SHAPE_SAMPLE * (1 + len(own))

    def _insert_rows(self, block: Block, rows: dict[int, list[str | None]], text: bytes) -> Block:
        added = create_block(list(rows.values()), rows, self.width)
        order = np.argsort(row_numbers := np.append(block.row_numbers, added.row_numbers))
        pairs = zip(block.columns, self._restore_fields(added.columns, text), strict=True)
        return Block([pa.concat_arrays(pair).take(order) for pair in pairs], row_numbers[order])

    def _drop_titles(self, skipped: dict[int, list[str]], later: Block) -> None:
        """Remove from `skipped` rules and the titles of a repeated header. Raise if data follows any other row."""
        header_numbers = later.row_numbers[find_header_rows(self.header, later)]
        for number, row in list(skipped.items()):
            if ((header_numbers > number) & (header_numbers - self.header.title_row_count <= number)).any():
                del skipped[number]
            elif not _is_blank(later[later.row_numbers > number]):
                if not RULE.fullmatch("".join(row)):
                    raise self._build_length_error(number, row)
                del skipped[number]

    def _could_be_footer(self, row: list[str], follows_blank: bool) -> bool:
        is_footnote = len(row) < self.width and " " in row[0] and (follows_blank or is_footer([row[0], ""], False))
        is_sentence = is_footnote and not any(map(VALUE.fullmatch, row[1:]))
        return is_footer([" ".join(row), ""] if is_sentence else [*row, ""], follows_blank)

    def _build_length_error(self, number: int, row: list[str]) -> SapwoodError:
        remedy = "Quote any field that holds" if len(row) > self.width else "Add the absent fields, each after a"
        return SapwoodError(
            f"Row {number} has {format_count(len(row), 'field')}, but the header has {self.width:,}: "
            f"{self.separator.join(row)[:60]!r}. {remedy} {self.separator!r}, or pass `header_row`."
        )
