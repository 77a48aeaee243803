"""A table that is never in memory as a whole, and the inference of its schema from its partitions.

The schema equals that of the whole table. A column that is numeric in every partition, or dates in every partition,
needs one pass. For any other, the value counts are merged into a short representative column for `infer_column`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from sapwood.data.adapters import NO_TEXT_FORMAT, RawColumn, Source, convert_to_source, is_dictionary
from sapwood.data.column_store import Matrix, SparseColumn, densify_column
from sapwood.data.dataset import SAMPLE_STREAM, concatenate_columns, concatenate_sources
from sapwood.data.encoding import encode_column, factorize_column, get_sample_step, infer_number_unit
from sapwood.data.inference import IDENTIFIER_NAME, MIN_COMMON_COUNT, get_category_order, infer_column
from sapwood.data.lookup import Category
from sapwood.data.partitions import Partitions
from sapwood.data.schema import Column, Kind, Schema
from sapwood.data.table import Table, TableLike
from sapwood.data.text_detection import create_text_column, detect_words
from sapwood.parsing.formats import TextFormat
from sapwood.parsing.frames import is_untyped_text
from sapwood.runtime.arrays import compute_offsets
from sapwood.runtime.errors import SapwoodError, format_values
from sapwood.runtime.random import draw_row_uniforms

MAX_CATEGORIES = 1_000_000  # Counting stops here. Values that have not repeated by then are treated as identifiers.


class FitInputs(NamedTuple):
    """The arguments of `fit`, or one partition of each."""

    X: Any
    y: Any = None
    sample_weight: Any = None
    offset: Any = None
    qid: Any = None


@dataclass(frozen=True, eq=False, repr=False)
class LargeTable:
    """The partitioned table that `sapwood.scan` returns.

    Attributes
    ----------
    roles : dict
        The keyword arguments of `Table`, such as `target`.
    notes : list of str
        The decisions that were made while reading the data.
    """

    partitions: Partitions[FitInputs]
    roles: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    text_formats: dict[str, TextFormat] = field(default_factory=dict)
    labels: list[str] | None = None  # Each partition's name in errors, whose row numbers count from its start.

    is_partitioned = True

    def __repr__(self) -> str:
        return f"LargeTable({len(self.partitions):,} partitions)"

    @property
    def partition_names(self) -> list[str]:
        """The name of each partition in error messages."""
        return self.labels or [f"partition {index}" for index in range(len(self.partitions))]

    def sample(self, sample_size: int, seed: int = 0) -> tuple[Table, int]:
        """Load about `sample_size` random rows into memory, in order. Also return the total row count."""
        sizes = list(self.partitions.collect(lambda inputs: convert_to_source(inputs.X).n_rows))
        *first_rows, n_rows = compute_offsets(sizes).tolist()

        def copy_sampled_rows(inputs: FitInputs, first_row: int) -> Source:
            source = convert_to_source(inputs.X)
            uniforms = draw_row_uniforms(seed, SAMPLE_STREAM, source.n_rows, first_row)
            return concatenate_sources([source.take(np.flatnonzero(uniforms * n_rows < sample_size))])

        source = concatenate_sources(list(self.partitions.collect(copy_sampled_rows, first_rows)))
        return Table(replace(source, text_formats=self.text_formats), **self.roles), n_rows


def create_untyped_table(data: TableLike, roles: dict[str, Any]) -> Table:
    """Return a table with the rows of `data` and its columns' roles, but without an inferred schema."""
    source = convert_to_source(data)
    table = Table(replace(source, columns=[np.zeros(0)] * len(source.names), n_rows=0, text_formats={}), **roles)
    table.source = source
    return table


@contextmanager
def prefix_errors_with_partition(partition_name: str) -> Iterator[None]:
    try:
        yield
    except SapwoodError as error:
        raise SapwoodError(f"In {partition_name}: {error}") from None


class ValueCounts(NamedTuple):
    values: pa.Array
    counts: np.ndarray

    @classmethod
    def from_column(cls, raw: RawColumn, weights: np.ndarray | None = None) -> ValueCounts:
        values, indices = factorize_column(raw, in_order=False)
        if isinstance(raw, np.ndarray):
            values = values.cast(pa.from_numpy_dtype(raw.dtype))
        elif is_dictionary(raw) and not is_untyped_text(raw):
            values = values.dictionary_encode()
        return cls(values, np.bincount(indices + 1, weights, len(values) + 1)[1:].astype(np.int64))

    @classmethod
    def merge(cls, parts: Sequence[ValueCounts]) -> ValueCounts:
        values, counts = zip(*parts, strict=True)
        return cls.from_column(concatenate_columns(values), np.concatenate(counts))

    def build_representative_column(self) -> pa.Array:
        max_repeats = max(MIN_COMMON_COUNT, MAX_CATEGORIES // max(len(self.counts), 1))
        return self.values.take(np.arange(len(self.counts)).repeat(np.minimum(self.counts, max_repeats)))


def count_values[T](partitions: Partitions[T], get_columns: Callable[[T], Sequence[RawColumn]]) -> list[ValueCounts]:
    """Count the values of some columns. A result with over MAX_CATEGORIES values covers only the first rows."""

    def count_partition(partition: T) -> list[ValueCounts]:
        return [
            ValueCounts(pa.concat_arrays([values[: MAX_CATEGORIES + 1]]), counts[: MAX_CATEGORIES + 1])
            for values, counts in map(ValueCounts.from_column, get_columns(partition))
        ]

    pending: list[list[ValueCounts]] = []
    for counts_by_column in partitions.collect(count_partition):
        pending = pending or [[] for _ in counts_by_column]
        for parts, new_part in zip(pending, counts_by_column, strict=True):
            if not parts or len(parts[0].counts) <= MAX_CATEGORIES:
                parts.append(new_part)
            if sum(len(part.counts) for part in parts[1:]) > MAX_CATEGORIES:
                parts[:] = [ValueCounts.merge(parts)]
        if all(len(parts[0].counts) > MAX_CATEGORIES for parts in pending):
            break
    return [ValueCounts.merge(parts) for parts in pending]


class PartitionProfile(NamedTuple):
    """What one partition shows about each column, by name."""

    kinds: dict[str, set[Kind | None]]  # Empty for a blank column, and None if the partition is inconclusive.
    numeric_columns: dict[str, Column]  # Numbers and dates.
    orders: dict[str, tuple[Category, ...]]
    unit_samples: dict[str, RawColumn]
    schema: Schema
    categorical: list[str]
    text_formats: Mapping[str, TextFormat]
    text: list[str] | Literal[False]


def infer_schema(tables: Partitions[Table], sizes: Sequence[int]) -> Schema:
    """`tables` come from `create_untyped_table` with the same roles, and `sizes` are their row counts."""
    kinds: dict[str, set[Kind | None]] = {}
    numeric_columns: dict[str, Column] = {}
    orders: dict[str, tuple[Category, ...]] = {}
    unit_samples: dict[str, list[RawColumn]] = {}
    profile_partition = partial(_profile_partition, get_sample_step(sum(sizes)))
    for index, profile in enumerate(tables.collect(profile_partition, compute_offsets(sizes)[:-1].tolist())):
        if index and (difference := sorted(profile.kinds.keys() ^ kinds.keys())):
            raise SapwoodError(f"The partitions differ in the columns {format_values(difference)}.")
        kinds = {name: kinds.get(name, set()) | profile.kinds[name] for name in kinds or profile.kinds}
        orders = profile.orders | orders
        for name, column in profile.numeric_columns.items():
            if _get_format(numeric_columns.setdefault(name, column)) != _get_format(column):
                kinds[name].add(None)
        for name, sample in profile.unit_samples.items():
            unit_samples.setdefault(name, []).append(sample)
    columns = {name: Column(name, Kind.UNUSED, is_blank=True) for name in kinds}
    passes: list[list[str]] = [[]]
    for name, seen in kinds.items():
        if name in (profile.text or ()):
            columns[name] = create_text_column(name)
        elif Kind.UNUSED in seen or (seen and IDENTIFIER_NAME.fullmatch(name)):
            passes.append([name])  # A possible identifier gets its own pass, which can stop early.
        elif seen in ({Kind.NUMBER}, {Kind.DATE}):
            columns[name] = numeric_columns[name]
        elif seen:
            passes[0].append(name)
    for names in filter(None, passes):
        for name, counts in zip(names, count_values(tables, partial(_get_raw_columns, names)), strict=True):
            raw, text_format = counts.build_representative_column(), profile.text_formats.get(name, NO_TEXT_FORMAT)
            column, _, texts = infer_column(name, raw, name in profile.categorical, text_format)
            column = replace(column, order=orders.get(name, ())) if column.is_categorical else column
            if texts is not None and profile.text is not False and name not in profile.categorical:
                column = detect_words(column, texts.values)
            if len(column.categories) > MAX_CATEGORIES:
                raise SapwoodError(
                    f"Column {name!r} has over {MAX_CATEGORIES:,} categories, the limit for a table in partitions. "
                    "Ignore it, or merge its rare categories."
                )
            columns[name] = column
    with_units = (_infer_unit(column, unit_samples.get(name, [])) for name, column in columns.items())
    return replace(profile.schema, columns=tuple(with_units))


def _get_raw_columns(names: list[str], table: Table) -> list[RawColumn]:
    return [table.raw(name) for name in names]


def _get_format(column: Column) -> tuple[str, str, str]:
    """Return what partitions must agree on for a column to need no second pass. `_infer_unit` decides "fraction"."""
    return column.text_format, "" if column.unit == "fraction" else column.unit, column.time_zone


def _infer_unit(column: Column, samples: list[RawColumn]) -> Column:
    """Decide whether numbers are fractions from the same rows as in the whole table."""
    if not column.accepts_any_number:
        return column
    sample = densify_column(encode_column(column, concatenate_columns(samples))[0]).tolist() if samples else []
    return replace(column, unit=infer_number_unit(sample))


def _profile_partition(sample_step: int, table: Table, first_row: int) -> PartitionProfile:
    source = table.source
    profile = PartitionProfile({}, {}, {}, {}, table.schema, table.categorical, source.text_formats, table.text)
    # The columns of a matrix without names or roles have no unit, nor has a sparse column.
    has_metadata = source.has_names or table.schema.excluded_names or table.categorical
    has_units = has_metadata or not isinstance(source.columns, Matrix)
    sample_rows = np.arange(-first_row % sample_step, len(table), sample_step)
    for name in table.schema.names:
        raw = table.raw(name)
        if len(sample_rows) and has_units and not isinstance(raw, SparseColumn):
            profile.unit_samples[name] = concatenate_columns([raw.take(sample_rows)])
        try:
            text_format = source.text_formats.get(name, NO_TEXT_FORMAT)
            column = infer_column(name, raw, name in table.categorical, text_format).column
        except SapwoodError:
            profile.kinds[name] = {None}
            continue
        profile.kinds[name] = set() if column.is_blank else {column.kind}
        if column.kind in (Kind.NUMBER, Kind.DATE):
            profile.numeric_columns[name] = column
        elif order := get_category_order(raw):
            profile.orders[name] = order
    return profile
