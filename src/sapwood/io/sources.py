"""Open a file, a directory or a pipe as a RawTable. The format is detected from the first bytes, not the name."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast
from urllib.parse import unquote

import pyarrow as pa

from sapwood.data.adapters import Source
from sapwood.io import arff, arrow, cleanup, decoding, fixed_width, libsvm, records
from sapwood.io.csv import read_delimited
from sapwood.io.decoding import SIGNATURE_BYTES, ZIP, count_lines, find_codec, prepend_chunk, take_bytes
from sapwood.io.dialect import SAMPLE_CHARACTERS, SAMPLE_LINES, SEPARATOR_LINE, find_separator
from sapwood.io.excel import read_workbook
from sapwood.io.options import FileOptions
from sapwood.io.raw_table import Block, RawTable
from sapwood.runtime.errors import SapwoodError, format_values

XLS, PARQUET, ARROW_FILE, ARROW_STREAM = b"\xd0\xcf\x11\xe0", b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff"
CHUNK_BYTES = 1 << 20
PIPE_HEAD_LINES = 10
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
MAX_IN_MEMORY_BYTES, TYPICAL_COMPRESSION_RATIO = 1 << 29, 5


class FileError(SapwoodError):
    """An error whose message already names its file."""


@contextmanager
def prefix_errors_with_file(file: str) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except SapwoodError as error:
        raise FileError(f"{file}: {error}") from None
    except (*decoding.DECOMPRESSION_ERRORS, struct.error, OSError, pa.ArrowException) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        cause = " ".join(str(error).split())[:200]
        raise FileError(f"{file}: It is truncated or corrupt ({cause}). Copy or save it again.") from None


@dataclass(frozen=True)
class Origin:
    """A file, a directory, bytes in memory, or a pipe, which can be read only once; and how to read it."""

    name: str
    data: Path | bytes | io.BufferedIOBase
    options: FileOptions
    expected_names: list[str]  # Columns that are known to exist.
    categories: frozenset[str]  # Folded texts that are known to be data.
    prefetch_count: int
    head_lines: int  # How many lines of a pipe to wait for before inferring anything.
    keeps_blank_rows: bool
    holds_rows: bool  # The caller keeps every row, so a format need not bound its memory.

    @property
    def is_pipe(self) -> bool:
        return not isinstance(self.data, Path | bytes)

    @contextmanager
    def open_table(self) -> Iterator[RawTable]:
        if isinstance(self.data, Path) and self.data.is_dir():
            yield self._read_directory(self.data)
            return
        with ExitStack() as stack:
            with prefix_errors_with_file(self.name):
                table = self._read_file(stack)
            table.blocks = self._clean_blocks(table, table.blocks)
            yield table

    def _clean_blocks(self, table: RawTable, blocks: Iterator[Block]) -> Iterator[Block]:
        if table.header:
            blocks = cleanup.drop_repeated_headers(blocks, table.header, table.notes)
            blocks = blocks if self.keeps_blank_rows else cleanup.drop_blank_rows(blocks, table.notes)
            blocks = cleanup.drop_footer(blocks, self.categories, self.options.keep_totals, table.notes)
        with prefix_errors_with_file(self.name):
            yield from (replace(block, file=self.name) for block in blocks if len(block))

    def _open_chunks(self, stack: ExitStack) -> tuple[bytes, Iterator[bytes], BinaryIO | None]:
        """Return the first decompressed chunk, the later ones, and the file if it is uncompressed and seekable."""
        file = io.BytesIO(self.data) if isinstance(self.data, bytes) else self.data
        file = stack.enter_context(file.open("rb")) if isinstance(file, Path) else file
        chunks = iter(partial(file.read1, CHUNK_BYTES), b"")
        head, seekable = b"".join(take_bytes(chunks, SIGNATURE_BYTES)), None if self.is_pipe else cast(BinaryIO, file)
        content = None
        if codec := find_codec(head):
            content = decoding.decompress_chunks(codec, prepend_chunk(head, chunks), CHUNK_BYTES)
        elif head.startswith(ZIP):
            seekable = seekable or io.BytesIO(b"".join([head, *chunks]))
            content = decoding.extract_member(seekable, CHUNK_BYTES)
        return (b"".join(take_bytes(content, SIGNATURE_BYTES)), content, None) if content else (head, chunks, seekable)

    def _read_file(self, stack: ExitStack) -> RawTable:
        head, rest, file = self._open_chunks(stack)
        if not head.startswith((ZIP, XLS)) and self.options.sheet is not None:
            raise SapwoodError("It is not a workbook, so it has no sheets. Drop `sheet`.")
        if not head.startswith((ZIP, XLS, PARQUET, ARROW_FILE, ARROW_STREAM)):
            table = self._read_text(head, rest, stack)
            if file and len(head) == CHUNK_BYTES and not table.estimated_row_count:
                file_bytes = len(self.data) if isinstance(self.data, bytes) else os.fstat(file.fileno()).st_size
                table.estimated_row_count = count_lines(head) * file_bytes // len(head)
            return table
        file = file or io.BytesIO(b"".join([head, *rest]))
        file.seek(0)
        if head.startswith((ZIP, XLS)):
            return read_workbook(file, self.options, self.expected_names, is_zip=head.startswith(ZIP))
        if head.startswith(PARQUET):
            if isinstance(self.data, Path) and isinstance(file, io.BufferedReader):  # Arrow then reads without the GIL.
                file = stack.enter_context(pa.OSFile(os.fsencode(self.data)))
            return arrow.read_parquet(file, self.holds_rows)
        return arrow.read_arrow(file, is_stream=head.startswith(ARROW_STREAM))

    def _read_text(self, first_chunk: bytes, later_chunks: Iterator[bytes], stack: ExitStack) -> RawTable:
        def reread_bytes() -> Iterator[bytes]:
            """Start another pass. Of a pipe, only the first chunk is available."""
            head, rest = (first_chunk, ()) if self.is_pipe else self._open_chunks(stack)[:2]
            yield from prepend_chunk(head, rest)

        while self.is_pipe and first_chunk.count(b"\n") < self.head_lines and len(first_chunk) < 4 * CHUNK_BYTES:
            if not (chunk := next(later_chunks, b"")):
                break
            first_chunk += chunk
        notes: list[str] = []
        encoding = decoding.resolve_encoding(self.options.encoding, reread_bytes(), notes)
        rest = decoding.decode_lines(prepend_chunk(first_chunk, later_chunks), encoding)
        head = next(rest, b"")
        if not self.is_pipe and (len(head) < CHUNK_BYTES // 2 or len(head.split(b"\n", SAMPLE_LINES)) <= SAMPLE_LINES):
            head += b"".join(take_bytes(rest, CHUNK_BYTES))
        first_pass = iter([head]) if self.is_pipe else decoding.decode_lines(reread_bytes(), encoding)
        if arff.ARFF_START.match(head):
            return arff.read_arff(prepend_chunk(head, rest), notes)
        if records.JSON_START.match(head):
            return records.read_json(first_pass, prepend_chunk(head, rest), self.is_pipe, notes)
        separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(self.options.separator or "", self.options.separator)
        if declaration := SEPARATOR_LINE.match(head):
            separator, head = separator or declaration[1].decode(), head[declaration.end() :]
        if separator is None and libsvm.is_libsvm(head):
            index_pass = None if self.is_pipe or self.holds_rows else first_pass
            return libsvm.read_libsvm(index_pass, prepend_chunk(head, rest), self.expected_names, notes)
        if separator in (None, " "):
            head = fixed_width.uncomment_header(head)
        sample, is_aligned = head[: 8 * SAMPLE_CHARACTERS].decode(errors="ignore"), separator == " "
        if separator in (None, " ") and fixed_width.is_space_delimited(sample):
            separator, is_aligned = " ", False
        elif separator is None:
            separator = find_separator(sample)
            is_aligned = fixed_width.is_aligned(sample, separator, ".csv" in self.name.lower(), self.expected_names)
        elif not separator or any(char in '"\r\n' or (char.isalnum() and separator[1:]) for char in separator):
            raise SapwoodError(f"`separator` takes punctuation such as ';' or '::', tab or space, not {separator!r}.")
        header_row, names = self.options.header_row, self.expected_names
        if is_aligned:
            return fixed_width.read_aligned(head, rest, header_row, names, notes)
        return read_delimited(head, rest, separator or ",", header_row, names, notes, self.prefetch_count, self.is_pipe)

    def _read_directory(self, directory: Path) -> RawTable:
        """Concatenate the files in the order of their names. A subdirectory called name=value adds that column."""
        paths = list_data_files(directory)

        @contextmanager
        def open_file(path: Path) -> Iterator[tuple[RawTable, list[pa.Scalar], list[int]]]:
            """Yield a file's table, its partition values, and the index among both of each of `names`."""
            with replace(self, name=str(path), data=path).open_table() as table:
                keys = parse_partition_keys(path, directory)
                keys = {key: value for key, value in keys.items() if key not in table.names}
                own = Source([*table.names, *keys], [], 0)
                order = [index for index in map(own.find_column, names) if index is not None]
                if not len(order) == len(names) == len(own.names):
                    difference = format_values(sorted({*names} ^ {*own.names}))
                    raise SapwoodError(f"{path} and {paths[0]} differ in the columns {difference}. Move one away.")
                yield table, list(keys.values()), order

        def generate_blocks() -> Iterator[Block]:
            for path in paths:
                with open_file(path) as (table, keys, order), prefix_errors_with_file(str(path)):
                    for block in table.blocks:
                        columns = block.columns + [pa.repeat(value, len(block)) for value in keys]
                        columns = [columns[index] for index in order]
                        if table.types and types:
                            columns = [*map(arrow.cast_exactly, names, columns, types, strict=True)]
                        yield replace(block, columns=columns)
                    notes.extend(note for note in table.notes if note not in notes)

        with replace(self, name=str(paths[0]), data=paths[0]).open_table() as first:
            names = [*dict.fromkeys([*first.names, *parse_partition_keys(paths[0], directory)])]
        notes, types = [f"Read {len(paths):,} files."], [pa.null()] * len(names) if first.types else None
        for path in paths if types else ():
            with open_file(path) as (table, keys, order), prefix_errors_with_file(str(path)):
                if table.types and types:
                    own_types = map((table.types + [value.type for value in keys]).__getitem__, order)
                    types = [*map(arrow.promote_types, names, types, own_types, strict=True)]
        return replace(first, names=names, blocks=generate_blocks(), notes=notes, types=types, sparse_source=None)


def list_data_files(directory: Path) -> list[Path]:
    """List the files that are not hidden. A partition such as `_year=2026` is not hidden, unlike `_SUCCESS`."""

    def is_hidden(part: str) -> bool:
        return part.startswith((".", "~$")) or (part.startswith("_") and "=" not in part)

    files = filter(Path.is_file, sorted(directory.rglob("*")))
    if not (paths := [path for path in files if not any(map(is_hidden, path.relative_to(directory).parts))]):
        raise SapwoodError(f"The directory {directory} holds no files.")
    return paths


def parse_partition_keys(path: Path, directory: Path) -> dict[str, pa.Scalar]:
    """Return the Hive partition values in `path`. Hive percent-encodes both names and values."""
    pairs = (map(unquote, part.split("=", 1)) for part in path.relative_to(directory).parts[:-1] if "=" in part)
    return {name: pa.scalar(None if value == HIVE_NULL else value, pa.string()) for name, value in pairs}


def is_large(path: Path) -> bool:
    """Whether to scan rather than read. A pipe is never large: only reading it whole types it from all its rows."""
    path = path.expanduser()
    files = list_data_files(path) if path.is_dir() else [path] * path.is_file()
    return sum(map(_estimate_memory, files)) > MAX_IN_MEMORY_BYTES


def _estimate_memory(path: Path) -> int:
    with path.open("rb") as file:
        if (head := file.read(SIGNATURE_BYTES)).startswith(PARQUET):
            with suppress(OSError, pa.ArrowException):  # The reader reports the error.
                metadata = arrow.open_parquet(file).metadata
                return arrow.VALUE_BYTES * metadata.num_rows * metadata.num_columns
    return path.stat().st_size * (TYPICAL_COMPRESSION_RATIO if find_codec(head) or path.suffix == ".zip" else 1)
