"""The form to which every format is converted: named columns, in blocks of rows, before and after parsing."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sapwood.data.adapters import Source
from sapwood.io.header import Header
from sapwood.parsing.buffers import get_valid_mask, pack_bits
from sapwood.parsing.dates import TIMESTAMP
from sapwood.runtime.errors import SapwoodError
from sapwood.runtime.limits import validate_column_count
from sapwood.runtime.types import BoolArray, IntArray

UNNAMED_PREFIX = "unnamed_"
BLOCK_VALUES = 1 << 20  # The size of a block, for the formats that Python parses.
TYPES_OF_64_BITS = (pa.int64(), pa.float64(), TIMESTAMP)


@dataclass(frozen=True)
class Block:
    columns: list[pa.Array]
    row_numbers: IntArray  # As an editor or a spreadsheet shows them.
    file: str = ""

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __getitem__(self, rows: slice | BoolArray) -> Block:
        if len(row_numbers := self.row_numbers[rows]) == len(self):
            return self
        columns = [column[rows] if isinstance(rows, slice) else column.filter(rows) for column in self.columns]
        return Block(columns, row_numbers, self.file)


@dataclass
class RawTable:
    names: list[str]
    blocks: Iterator[Block]
    notes: list[str] = field(default_factory=list)  # Complete once `blocks` is exhausted.
    separator: str | None = None
    has_types: bool = False  # These two are as in FormatHints.
    has_nulls: bool = False
    types: list[pa.DataType] | None = None  # Of Parquet and Arrow. Blocks may hold their text dictionary-encoded.
    sparse_source: Source | None = None  # All the rows of a sparse format, if they are held in memory.
    groups: str | None = None  # The column that the format itself defines as the rows' groups.
    index_names: tuple[str, ...] = ()  # As in Source.
    estimated_row_count: int = 0
    header: Header | None = None  # Set for the formats to which people add blank rows, totals and footnotes.

    def __post_init__(self) -> None:
        if self.sparse_source is None:
            validate_column_count(len(self.names))
        self.names = [name.strip() or f"{UNNAMED_PREFIX}{number}" for number, name in enumerate(self.names, 1)]
        if len(set(self.names)) < len(self.names):
            duplicate = Counter(self.names).most_common(1)[0][0]
            first, second, *_ = (number for number, name in enumerate(self.names, 1) if name == duplicate)
            raise SapwoodError(f"Columns {first} and {second} are both called {duplicate!r}. Give each its own name.")


class ColumnGroup(NamedTuple):
    """Columns of one type, end to end in one array, so that a wide table needs few Python calls."""

    indices: list[int]
    values: pa.Array

    def split_columns(self) -> list[pa.Array]:
        if len(self.indices) == 1:
            return [self.values]
        row_count = len(self.values) // len(self.indices)
        return [self.values.slice(index * row_count, row_count) for index in range(len(self.indices))]


@dataclass(frozen=True)
class ParsedBlock:
    block: Block
    groups: list[ColumnGroup]
    invalid_rows: dict[int, int] = field(default_factory=dict)  # By column, the index of the first invalid text.
    total_rows: list[int] = field(default_factory=list)  # Those with the label of a total instead of a value.

    def __getitem__(self, rows: BoolArray) -> ParsedBlock:
        groups = [ColumnGroup(indices, values.filter(np.tile(rows, len(indices)))) for indices, values in self.groups]
        return ParsedBlock(self.block[rows], groups)


class GroupBuilder:
    """Concatenates the blocks of one ColumnGroup.

    64-bit values are copied into a matrix, so that each block can reuse the memory of the last. Its unused capacity
    is never touched, and so takes no physical memory.
    """

    def __init__(self, group: ColumnGroup, capacity: int) -> None:
        self.indices, self.type, self.row_count = group.indices, group.values.type, 0
        self.chunks: list[list[pa.Array]] = []
        self.uses_matrix = (capacity > 0 or len(self.indices) > 1) and self.type in TYPES_OF_64_BITS
        if self.uses_matrix:
            self.matrix, self.is_null = self._allocate(capacity)

    def _allocate(self, capacity: int) -> tuple[IntArray, BoolArray]:
        shape = len(self.indices), capacity
        return np.empty(shape, np.int64), np.zeros(shape, bool)

    def append(self, group: ColumnGroup) -> None:
        if not self.uses_matrix:
            self.chunks.append(group.split_columns())
            return
        values, start = group.values, self.row_count
        self.row_count += len(values) // len(self.indices)
        if self.row_count > self.matrix.shape[1]:
            matrix, is_null = self._allocate(max(self.row_count, 2 * start))
            matrix[:, :start], is_null[:, :start] = self.matrix[:, :start], self.is_null[:, :start]
            self.matrix, self.is_null = matrix, is_null
        if len(values):
            target = self.matrix[:, start : self.row_count]
            target[:] = np.ndarray(target.shape, np.int64, values.buffers()[1], 8 * values.offset)
            if values.null_count:
                self.is_null[:, start : self.row_count] = ~get_valid_mask(values).reshape(target.shape)

    def build_columns(self) -> list[pa.Array]:
        if not self.uses_matrix:
            if len(self.chunks) == len(self.indices) == 1:
                return self.chunks[0]
            return [*map(pa.concat_arrays, zip(*self.chunks, strict=True))]
        values, is_null = self.matrix[:, : self.row_count], self.is_null[:, : self.row_count]
        validity = {index: pack_bits(~is_null[index]) for index in np.flatnonzero(is_null.any(axis=1)).tolist()}
        return [
            pa.Array.from_buffers(self.type, self.row_count, [validity.get(index), pa.py_buffer(column)])
            for index, column in enumerate(values)
        ]


def create_block(rows: Sequence[Sequence[str | None]], row_numbers: Iterable[int], column_count: int) -> Block:
    columns = zip(*rows, strict=True) if rows else [()] * column_count
    return Block([pa.array(texts, pa.string()) for texts in columns], np.fromiter(row_numbers, np.int64))


def format_value(value: object) -> str:
    """Convert a typed value to text that parses to the same value, whatever the conventions of the text around it."""
    if isinstance(value, float):
        text = repr(value).removesuffix(".0")
        return text + "0" if text[-4:-3] == "." and "e" not in text else text  # 1.234 would be ambiguous.
    return "" if value is None else value.isoformat() if isinstance(value, date) else str(value)
