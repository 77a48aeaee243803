"""Read a file, a directory or a pipe as Arrow batches that all have the same column types, or as a Table."""

import io
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sapwood.data.adapters import ColumnKey, RawColumn, Source, fold_text, normalize_keys
from sapwood.data.schema import Kind, Schema
from sapwood.data.table import ColumnKeys, Table
from sapwood.io.index_columns import drop_index_columns
from sapwood.io.options import FileOptions
from sapwood.io.raw_table import ColumnGroup, GroupBuilder, ParsedBlock, RawTable, create_block
from sapwood.io.sources import PIPE_HEAD_LINES, Origin
from sapwood.io.total_rows import drop_totals
from sapwood.io.type_inference import BlockParser, TextColumn
from sapwood.parsing.formats import TextFormat, ValueKind
from sapwood.parsing.frames import is_plain_text
from sapwood.parsing.inference import FormatHints
from sapwood.runtime.errors import SapwoodError, format_values
from sapwood.runtime.limits import MAX_VALUES_IN_MEMORY
from sapwood.runtime.threads import count_usable_cores, map_with_prefetch, parallel_map
from sapwood.runtime.types import FilePath

type Readable = FilePath | io.BufferedIOBase
VERBATIM_PREFIX = "\0"  # Starts the name of the additional column that holds a column as it was written.
MAX_PREFETCH_COUNT, MIN_PARALLEL_BYTES = 8, 1 << 20
CAPACITY_FACTOR = 1.1
REQUIRED_KINDS: dict[Kind, ValueKind] = {Kind.NUMBER: "number", Kind.DATE: "date"}
REQUIRED_KINDS |= dict.fromkeys((Kind.TEXT, Kind.FREE_TEXT, Kind.UNUSED), "text")


class Reader:
    """Read any supported format as Arrow data. Categorical text is returned as dictionary arrays.

    Parameters
    ----------
    source
        A path, "-" for standard input, or a binary file.
    options
        How to read the file. By default, everything is inferred.
    schema
        A model's `schema_`. Its columns are read as the kinds that they had at fit.
    labels
        The target columns, whose dates stay text.
    categorical
        Columns that are read as text if parsing would fail, or would merge distinct values.
    ignore
        Columns in which no value is an error.
    verbatim
        Columns that are also returned as they were written, under their name prefixed by a NUL character.
    keeps_blank_rows
        Keep rows of empty fields, so that each input row gets a prediction.

    Attributes
    ----------
    name : str
        The name of the source in messages.
    notes : list of str
        What was inferred about the file. It is complete once all rows have been read.
    index_names : tuple of str
        The columns that hold a named pandas index, once reading has begun.
    groups : str or None
        The column that the format defines as the rows' groups, once reading has begun.
    """

    def __init__(
        self,
        source: Readable,
        options: FileOptions | None = None,
        *,
        schema: Schema | None = None,
        labels: Iterable[ColumnKey] = (),
        categorical: Iterable[ColumnKey] = (),
        ignore: Iterable[ColumnKey] = (),
        verbatim: Iterable[ColumnKey] = (),
        keeps_blank_rows: bool = False,
    ) -> None:
        self.options, self.schema = options or FileOptions(), schema
        if self.options.day_first and self.options.month_first:
            raise SapwoodError("Pass `day_first=True` or `month_first=True`, not both.")
        if self.options.decimal not in (None, ".", ","):
            raise SapwoodError(f"`decimal` is '.' or ',', not {self.options.decimal!r}.")
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else getattr(source, "name", "The input")
        self.name = "Standard input" if name == "-" else str(name)
        self.notes: list[str] = []
        self.groups: str | None = None
        self.index_names: tuple[str, ...] = ()
        self._roles = {"target": [*labels], "categorical": [*categorical], "ignore": [*ignore], "keep": [*verbatim]}
        self._source, self._keeps_blank_rows = source, keeps_blank_rows
        self._parser: BlockParser | None = None
        self._names: list[str] = []
        self._verbatim_indices: list[int] = []
        self._files_with_leading_total: set[str] = set()
        self._needs_pass = True

    @property
    def text_formats(self) -> dict[str, TextFormat]:
        """The date order or decimal mark, and the unit, of each column that the file held as text."""
        columns = self._parser.text_columns.values() if self._parser else ()
        return {column.name: column.get_text_format() for column in columns}

    def batches(self, head_lines: int = PIPE_HEAD_LINES) -> Iterator[pa.RecordBatch]:
        """Yield the rows in bounded memory. The types of a file are inferred in a first pass.

        Parameters
        ----------
        head_lines
            The minimum number of lines from which the types of a pipe are inferred.

        Yields
        ------
        pyarrow.RecordBatch
        """
        origin = self._create_origin(head_lines, holds_rows=False)
        while not origin.is_pipe and self._needs_pass:
            with origin.open_table() as table:
                deque(self._parse_blocks(origin, table, can_revise=True), maxlen=0)
        with origin.open_table() as table:
            for parsed in self._parse_blocks(origin, table, can_revise=False):
                columns = self._name_columns((group.indices, group.split_columns()) for group in parsed.groups)
                yield pa.record_batch(columns)

    def read_all(self) -> pa.Table:
        """Read every row. This takes one pass, unless late rows change the type of a column.

        Returns
        -------
        pyarrow.Table
        """
        return pa.table(self._read_columns(accepts_sparse=False))

    def add_default_roles(self, roles: dict[str, Any]) -> dict[str, Any]:
        """Return `roles`, the arguments of `Table`, with the format's `groups` unless they set `time` or `groups`."""
        is_set = roles.get("time") is not None or roles.get("groups") is not None
        return roles if is_set or self.groups is None else roles | {"groups": self.groups}

    def _create_origin(self, head_lines: int, holds_rows: bool) -> Origin:
        data: Path | bytes | io.BufferedIOBase
        if isinstance(self._source, str | os.PathLike):
            data = Path(self._source).expanduser()
            if not (data.is_file() or data.is_dir()) or str(data) == "-":
                data = sys.stdin.buffer if str(data) == "-" else open(data, "rb")  # type: ignore[assignment]  # noqa: SIM115
        elif not hasattr(data := self._source, "read1"):
            raise SapwoodError(f"Expected a path or a binary file, not a {type(data).__name__}. For data, use Table.")
        if holds_rows and not isinstance(data, Path | bytes):
            data = data.read()
        if isinstance(data, Path):
            is_parallel = data.is_dir() or data.stat().st_size > MIN_PARALLEL_BYTES
        else:  # Prefetching would delay the rows of a pipe.
            is_parallel = isinstance(data, bytes) and len(data) > MIN_PARALLEL_BYTES
        columns = self.schema.columns if self.schema else ()
        return Origin(
            self.name,
            data,
            self.options,
            expected_names=[*map(str, self._roles["target"]), *(column.name for column in columns)],
            categories=frozenset(fold_text(str(category)) for column in columns for category in column.categories),
            prefetch_count=min(2 * (count_usable_cores() - 1), MAX_PREFETCH_COUNT) if is_parallel else 0,
            head_lines=head_lines,
            keeps_blank_rows=self._keeps_blank_rows,
            holds_rows=holds_rows,
        )

    def _read_columns(self, accepts_sparse: bool) -> dict[str, pa.Array] | Source:
        origin = self._create_origin(PIPE_HEAD_LINES, holds_rows=True)
        while True:
            builders, value_count = list[GroupBuilder](), 0
            with origin.open_table() as table:
                if accepts_sparse and table.sparse_source:
                    self.groups, self.notes = table.groups, table.notes
                    return table.sparse_source
                capacity = int(CAPACITY_FACTOR * table.estimated_row_count)
                for parsed in self._parse_blocks(origin, table, can_revise=True):
                    if (value_count := value_count + len(parsed.block) * len(self._names)) > MAX_VALUES_IN_MEMORY:
                        raise SapwoodError(f"{self.name} has over {MAX_VALUES_IN_MEMORY:,} values, the limit.")
                    builders = builders or [GroupBuilder(group, capacity) for group in parsed.groups]
                    for builder, group in zip(builders, parsed.groups, strict=True):
                        builder.append(group)
            if not self._needs_pass:
                columns = parallel_map(GroupBuilder.build_columns, builders, 1 + origin.prefetch_count // 2)
                return self._name_columns(zip((builder.indices for builder in builders), columns, strict=True))

    def _name_columns(self, groups: Iterable[tuple[list[int], list[pa.Array]]]) -> dict[str, pa.Array]:
        by_index = dict(chain.from_iterable(zip(*group, strict=True) for group in groups))
        return {name: by_index[index] for index, name in enumerate(self._names)}

    def _parse_blocks(self, origin: Origin, table: RawTable, can_revise: bool) -> Iterator[ParsedBlock]:
        """Make one pass over the rows."""
        self.index_names = table.index_names
        self.groups, drops_totals = table.groups, not (table.has_types or self.options.keep_totals)
        first = next(table.blocks, None) or create_block([], (), len(table.names))
        if (parser := self._parser) is None:
            parser = self._parser = BlockParser(table, self._create_columns(table, drops_totals), first)
            self._names = table.names + [VERBATIM_PREFIX + table.names[index] for index in self._verbatim_indices]
            if origin.is_pipe:
                parser.freeze(first)
                self.notes = table.notes + parser.get_notes()
        parse = parser.parse_and_widen if origin.is_pipe else parser.parse
        # Splitting is half of the work, so on two cores the other thread does only that, which saves memory.
        blocks = map_with_prefetch(parse, chain([first], table.blocks), origin.prefetch_count // 3)
        blocks = map(parser.validate, self._revise_formats(parser, blocks) if can_revise else blocks)
        leading_total_count = len(self._files_with_leading_total)
        if drops_totals:
            blocks = drop_totals(blocks, origin.categories, table.notes, self._files_with_leading_total, can_revise)
        for parsed in blocks:
            verbatim = enumerate((parsed.block.columns[index] for index in self._verbatim_indices), len(table.names))
            copies = [ColumnGroup([index], _decode_dictionary(column)) for index, column in verbatim]
            yield replace(parsed, groups=parsed.groups + copies)
        self._needs_pass |= len(self._files_with_leading_total) > leading_total_count
        self.notes = table.notes + parser.get_notes()

    def _revise_formats(self, parser: BlockParser, blocks: Iterable[ParsedBlock]) -> Iterator[ParsedBlock]:
        """Update `parser` from every block. Once a format changes, yield no more: the rows need another pass."""
        formats, self._needs_pass = parser.get_formats(), False
        for parsed in blocks:
            self._needs_pass |= parser.update(parsed)
            if not self._needs_pass:
                yield parsed
        parser.resolve_ambiguities(replace(parsed.block, file=self.name))
        self._needs_pass |= parser.get_formats() != formats

    def _create_columns(self, table: RawTable, drops_totals: bool) -> list[TextColumn]:
        options, header = self.options, Source(table.names, [], 0)
        roles = {role: [header.get_column_index(key, role) for key in keys] for role, keys in self._roles.items()}
        self._verbatim_indices = list(dict.fromkeys(roles["keep"]))
        hints = FormatHints(
            decimal=options.decimal,
            day_first=True if options.day_first else False if options.month_first else None,
            is_point_ambiguous=not table.has_types,
            missing=frozenset(map(str, options.missing)),
            has_nulls=table.has_nulls,
            has_types=table.has_types,
        )
        labels, optional = {*roles["target"], *roles["categorical"]}, {*roles["ignore"], *roles["categorical"]}
        may_be_text = [self.schema is not None or index in optional for index in range(len(table.names))]
        columns = [
            TextColumn(name, hints, may_be_text[index], index in labels, drops_totals and index not in labels)
            for index, name in enumerate(table.names)
        ]
        if self.schema is not None:
            for index, fitted in zip(self.schema.locate_columns(header), self.schema.columns, strict=True):
                if index is not None:
                    column, kind = columns[index], REQUIRED_KINDS.get(fitted.kind)
                    column.hints = replace(hints, required_kind=kind, categories=frozenset(map(str, fitted.categories)))
                    column.may_be_text, column.fitted_convention = kind is None, fitted.text_format
        return columns


def _decode_dictionary(column: pa.Array) -> pa.Array:
    """Each batch has its own dictionary, and an Arrow file may have only one."""
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


def read(path: Readable, *, schema: Schema | None = None, verbatim: ColumnKeys = None, **arguments: Any) -> Table:
    """Read CSV, TSV, aligned text, a workbook, Parquet, Arrow, JSON, ARFF or libsvm, or a directory of such files.

    Parameters
    ----------
    path
        A path, "-" for standard input, or a binary file. The content may be compressed.
    schema
        A model's `schema_`. Columns are then read and encoded as they were at fit.
    verbatim
        Columns that `Table.raw` returns as they were written.
    **arguments
        The arguments of `Table`, such as `target`, and the file options: `sheet`, `encoding`, `separator`,
        `header_row`, `missing`, `decimal`, `day_first`, `month_first` and `keep_totals`.

    Returns
    -------
    Table
        Its `notes` say what was inferred about the file.
    """
    reader = create_reader(path, arguments, schema, verbatim, keeps_blank_rows=schema is not None)
    source, copies = reader._read_columns(accepts_sparse=True), dict[str, pa.Array]()
    if isinstance(source, dict):
        source, copies = create_source(reader, drop_index_columns(source) if schema is None else source)
    arguments, notes = reader.add_default_roles(arguments), reader.notes
    if schema is None:
        if source.n_rows == 0:
            raise SapwoodError(f"{reader.name} has a header but no rows.")
        table = Table(source, **arguments)
        notes += list_column_notes(table)
    else:
        # This table only resolves the roles, since the schema says which columns are inputs.
        roles = Table(source, **dict[str, Any](arguments, ignore=source.names))
        roles.ignored = []
        table = Table.from_schema(schema, roles)
    if copies:
        table.source = replace(source, columns=[*map(copies.get, source.names, source.columns, strict=True)])
    table.notes = notes + table.notes
    return table


def read_in_batches(
    path: Readable, schema: Schema, verbatim: Sequence[str], options: FileOptions, notes: list[str]
) -> Iterator[tuple[Table, dict[str, pa.Array]]]:
    """Yield each batch encoded by `schema`, and its `verbatim` columns as written. At the end, extend `notes`."""
    reader = Reader(path, options, schema=schema, verbatim=verbatim, keeps_blank_rows=True)
    for batch in reader.batches():
        source, copies = create_source(reader, dict(zip(batch.column_names, batch.columns, strict=True)))
        kept = {key: copies[source.names[source.get_column_index(key, "keep")]] for key in verbatim}
        yield Table.from_schema(schema, source), kept
    notes[:0] = reader.notes


def create_reader(
    path: Readable,
    arguments: dict[str, Any],
    schema: Schema | None,
    verbatim: ColumnKeys = None,
    keeps_blank_rows: bool = False,
) -> Reader:
    """Remove the file options from `arguments`, which leaves those of `Table`."""
    options = {field.name: arguments.pop(field.name) for field in fields(FileOptions) if field.name in arguments}
    options["missing"] = tuple(map(str, normalize_keys(options.get("missing"))))
    text_keys = [key for key in normalize_keys(arguments.get("text")) if key is not False]
    return Reader(
        path,
        FileOptions(**options),
        schema=schema,
        labels=normalize_keys(arguments.get("target")),
        categorical=normalize_keys(arguments.get("categorical")) + normalize_keys(arguments.get("groups")) + text_keys,
        ignore=normalize_keys(arguments.get("ignore")),
        verbatim=normalize_keys(verbatim),
        keeps_blank_rows=keeps_blank_rows,
    )


def create_source(reader: Reader, columns: dict[str, pa.Array]) -> tuple[Source, dict[str, pa.Array]]:
    """Return the parsed `columns` as a Source, and the verbatim copies by their original names."""
    copies = {name[1:]: column for name, column in columns.items() if name.startswith(VERBATIM_PREFIX)}
    names = [name for name in columns if not name.startswith(VERBATIM_PREFIX)]
    row_count = len(columns[names[0]]) if names else 0
    source = Source(names, [columns[name] for name in names], row_count, text_formats=reader.text_formats)
    return replace(source, index_names=reader.index_names), copies


def list_column_notes(table: Table) -> list[str]:
    unused = {column.name: table.raw(column.name) for column in table.schema.columns if column.kind is Kind.UNUSED}
    empty = [name for name, raw in unused.items() if isinstance(raw, pa.Array) and raw.null_count == len(raw)]
    identifiers = [name for name in unused if name not in empty]
    reasons = (("empty", empty), ("identifiers, with a different value in every row", identifiers))
    notes = [f"Left out as {reason}: {format_values(names)}." for reason, names in reasons if names]
    texts = [column.name for column in table.schema.columns if column.kind is Kind.TEXT] + table.targets
    pairs = [f"{format_values(pair)} in {name!r}" for name in texts if (pair := _find_near_duplicates(table.raw(name)))]
    if pairs:
        notes.append(f"Kept apart categories that are nearly equal: {'; '.join(pairs[:3])}. If they are one, fix that.")
    return notes


def _find_near_duplicates(column: RawColumn) -> list[str]:
    """Find two categories that differ only in case, width or a final period. That may be intended, as in AA and Aa."""
    if not (isinstance(column, pa.DictionaryArray) and is_plain_text(column.dictionary)):
        return []
    keys = pc.ascii_rtrim(pc.utf8_lower(pc.utf8_normalize(column.dictionary, "NFKD")), ".")
    if len(histogram := keys.value_counts()) == len(keys):
        return []
    return column.dictionary.filter(pc.equal(keys, histogram.field(0)[np.argmax(histogram.field(1))]))[:2].to_pylist()
