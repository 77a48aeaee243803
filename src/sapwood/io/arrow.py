"""Parquet and Arrow files, whose columns are already typed."""

import struct
from collections.abc import Buffer, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.types import is_floating, is_integer

from sapwood.data.adapters import convert_to_column, get_index_names
from sapwood.io.raw_table import Block, RawTable
from sapwood.parsing.frames import TEXT_TYPES
from sapwood.runtime.errors import SapwoodError
from sapwood.runtime.limits import validate_decoded_size, validate_expansion

if TYPE_CHECKING:
    from pyarrow.parquet import ColumnChunkMetaData, ParquetFile

PANDAS_INDEX_PREFIX = "__index_level_"
BATCH_ROWS, VALUE_BYTES = 1 << 17, 8
MAX_SINGLE_BATCH_BYTES = 1 << 30  # The offsets of a string array have 32 bits.
# Fields of the tables in the Arrow format's File.fbs and Message.fbs.
FOOTER_DICTIONARIES, FOOTER_BATCHES = 2, 3
MESSAGE_HEADER, DICTIONARY_DATA = 2, 1
BATCH_LENGTH, BATCH_BUFFERS, BATCH_COMPRESSION = 0, 2, 3
TRAILER = struct.Struct("<I6x")


def open_parquet(file: BinaryIO | Path, **options: object) -> ParquetFile:
    """INT96 timestamps are read in microseconds, since nanoseconds overflow outside the years 1677 to 2262."""
    from pyarrow import parquet

    return parquet.ParquetFile(file, coerce_int96_timestamp_unit="us", pre_buffer=False, **options)


def read_parquet(file: BinaryIO, holds_rows: bool) -> RawTable:
    reader, file_bytes = open_parquet(file), file.seek(0, 2)
    metadata, schema = reader.metadata, reader.schema_arrow
    row_groups = [*map(metadata.row_group, range(metadata.num_row_groups))]
    validate_expansion(file_bytes, page_bytes := sum(group.total_byte_size for group in row_groups))
    fixed_bytes = VALUE_BYTES * len(schema) * sum(group.num_rows for group in row_groups)
    validate_decoded_size(file_bytes, fixed_bytes)
    # Text stays dictionary-encoded, so that its decoded size is known before anything decodes it.
    types, encoded, byte_types = schema.types, list[str](), (*TEXT_TYPES, pa.binary())
    byte_columns = {name: index for index, name in enumerate(schema.names) if types[index] in byte_types}
    for leaf, column in enumerate(reader.schema) if byte_columns else ():
        if (index := byte_columns.get(column.path)) is not None:
            if column.logical_type.type == "ENUM":  # The specification makes it text, but Arrow reads it as bytes.
                types[index] = pa.string()
            elif types[index] in TEXT_TYPES and all(_is_dictionary_encoded(group.column(leaf)) for group in row_groups):
                encoded.append(column.path)
    if encoded:
        reader = open_parquet(file, metadata=metadata, read_dictionary=encoded)

    def generate_batches() -> Iterator[pa.RecordBatch]:
        is_single = holds_rows and max(page_bytes, fixed_bytes) < MAX_SINGLE_BATCH_BYTES  # This avoids a copy.
        decoded_bytes = fixed_bytes
        for batch in reader.read().combine_chunks().to_batches() if is_single else reader.iter_batches(BATCH_ROWS):
            for column in batch.select(encoded).columns:
                decoded_bytes += pc.sum(pc.binary_length(column.dictionary).take(column.indices), min_count=0).as_py()
            validate_decoded_size(file_bytes, decoded_bytes)
            yield batch

    return _create_table(schema, types, generate_batches())


def _is_dictionary_encoded(chunk: ColumnChunkMetaData) -> bool:
    return chunk.has_dictionary_page and not any(encoding.startswith("DELTA") for encoding in chunk.encodings)


def read_arrow(file: BinaryIO, is_stream: bool) -> RawTable:
    row_count, decompressed_bytes = _read_declared_sizes(file, is_stream)
    validate_expansion(file_bytes := file.seek(0, 2), decompressed_bytes)
    file.seek(0)
    reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
    validate_decoded_size(file_bytes, VALUE_BYTES * len(reader.schema) * row_count)
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    return _create_table(reader.schema, reader.schema.types, batches)


def _create_table(schema: pa.Schema, types: list[pa.DataType], batches: Iterable[pa.RecordBatch]) -> RawTable:
    names = schema.names
    kept = [index for index, name in enumerate(names) if not name.startswith(PANDAS_INDEX_PREFIX)]
    complex_indices = [index for index in kept if not (is_integer(types[index]) or is_floating(types[index]))]

    def generate_blocks() -> Iterator[Block]:
        first_number = 1
        for batch in batches:
            batch.validate(full=True)  # Otherwise Arrow trusts the file's offsets.
            columns = batch.columns
            for index in complex_indices:
                is_enum = columns[index].type == pa.binary() != types[index]
                columns[index] = _normalize_column(columns[index].cast(pa.string()) if is_enum else columns[index])
            yield Block([columns[index] for index in kept], np.arange(first_number, first_number + len(batch)))
            first_number += len(batch)

    normalized = {index: _normalize_column(pa.nulls(0, types[index])).type for index in complex_indices}
    kept_types = [normalized.get(index, types[index]) for index in kept]
    kept_names, index_names = [names[index] for index in kept], get_index_names(schema)
    return RawTable(kept_names, generate_blocks(), has_types=True, types=kept_types, index_names=index_names)


def _normalize_column(column: pa.Array) -> pa.Array:
    """Convert UUIDs to text, and widen dictionary indices so that the dictionaries of batches can be merged."""
    if column.type == pa.uuid():
        return pa.array([key and str(key) for key in column.to_pylist()], pa.string())
    column = convert_to_column(column.storage if isinstance(column.type, pa.JsonType) else column)
    is_dictionary = pa.types.is_dictionary(column.type)
    return column.cast(pa.dictionary(pa.int32(), column.type.value_type)) if is_dictionary else column


def promote_types(name: str, earlier: pa.DataType, later: pa.DataType) -> pa.DataType:
    """Return the type that holds the values of column `name` in both the `earlier` files and a `later` one."""
    if earlier == later or pa.null() in (earlier, later):
        return earlier if later == pa.null() else later
    pair = [member.value_type if pa.types.is_dictionary(member) else member for member in (earlier, later)]
    schemas = [pa.schema({name: pa.timestamp("ms") if pa.types.is_date(member) else member}) for member in pair]
    try:
        promoted = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        raise SapwoodError(f"Column {name!r} holds {later}, but {earlier} in an earlier file. Use one type.") from None
    return pa.float64() if is_floating(promoted) else promoted


def cast_exactly(name: str, column: pa.Array, promoted: pa.DataType) -> pa.Array:
    if pa.types.is_decimal(column.type) and is_floating(promoted):
        column = column.cast(pa.string())  # Arrow's direct cast does not round to the nearest float.
    try:
        return column if column.type == promoted else column.cast(promoted)
    except pa.ArrowException as error:
        raise SapwoodError(f"Column {name!r} holds {promoted} in another file ({error}). Use one type.") from None


def _read_declared_sizes(file: BinaryIO, is_stream: bool) -> tuple[int, int]:
    """Return an Arrow file's row count and decompressed size. PyArrow reports them only after decompressing it."""
    row_count = byte_count = 0
    file.seek(0)
    for message in pa.ipc.MessageReader.open_stream(file) if is_stream else _read_indexed_messages(file):
        if message.type == "schema":
            continue
        batch = _FlatTable.from_root(message.metadata).get_table(MESSAGE_HEADER)
        if message.type == "dictionary":
            batch = batch.get_table(DICTIONARY_DATA)
        elif offset := batch.find_field(BATCH_LENGTH):
            row_count += _unpack_integer("<Q", batch.data, offset)
        if batch.find_field(BATCH_COMPRESSION):  # Each buffer starts with its full length, or -1 if it is uncompressed.
            buffers = batch.get_structs(BATCH_BUFFERS, "<qq")
            byte_count += sum(max(_unpack_integer("<q", message.body, start), 0) for start, size in buffers if size)
    return row_count, byte_count


def _read_indexed_messages(file: BinaryIO) -> Iterator[pa.Message]:
    pa.ipc.open_file(file)  # This validates the footer.
    end = file.seek(-TRAILER.size, 2)
    [footer_bytes] = TRAILER.unpack(file.read())
    file.seek(end - footer_bytes)
    footer = _FlatTable.from_root(file.read(footer_bytes))
    for [start] in footer.get_structs(FOOTER_DICTIONARIES, "<q16x") + footer.get_structs(FOOTER_BATCHES, "<q16x"):
        file.seek(start)
        yield pa.ipc.read_message(file)


def _unpack_integer(layout: str, data: Buffer, offset: int) -> int:
    return struct.unpack_from(layout, data, offset)[0]


@dataclass(frozen=True)
class _FlatTable:
    """A FlatBuffers table, in which Arrow writes its metadata."""

    data: Buffer
    start: int

    @classmethod
    def from_root(cls, data: Buffer) -> _FlatTable:
        return cls(data, _unpack_integer("<I", data, 0))

    def find_field(self, field: int) -> int:
        """Return the offset of a field, or 0 if it is absent."""
        vtable, entry = self.start - _unpack_integer("<i", self.data, self.start), 4 + 2 * field
        is_listed = entry < _unpack_integer("<H", self.data, vtable)
        offset = _unpack_integer("<H", self.data, vtable + entry) if is_listed else 0
        return offset and self.start + offset

    def get_table(self, field: int) -> _FlatTable:
        return _FlatTable(self.data, (offset := self.find_field(field)) + _unpack_integer("<I", self.data, offset))

    def get_structs(self, field: int, layout: str) -> list[tuple[int, ...]]:
        if not self.find_field(field):
            return []
        start = self.get_table(field).start
        byte_count = _unpack_integer("<I", self.data, start) * struct.calcsize(layout)
        return list(struct.iter_unpack(layout, memoryview(self.data)[start + 4 :][:byte_count]))
