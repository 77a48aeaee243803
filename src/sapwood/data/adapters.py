"""Converts user input to a `Source`: named columns that are not yet typed or encoded.

This is the only module that inspects the objects of other libraries.
"""

import os
import sys
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from datetime import date, datetime, timedelta
from functools import cached_property, lru_cache
from itertools import chain, starmap
from operator import itemgetter
from struct import Struct
from struct import error as StructError
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sapwood.data.column_store import (
    Matrix,
    SparseColumn,
    SparseMatrix,
    cast_to_storage,
    slice_columns,
    take_matrix_rows,
)
from sapwood.parsing.formats import TextFormat
from sapwood.parsing.frames import is_plain_text, take_text_rows
from sapwood.runtime.errors import SapwoodError, suggest_name
from sapwood.runtime.threads import split_range

if TYPE_CHECKING:
    import pandas as pd

type RawColumn = np.ndarray | SparseColumn | pa.Array | pa.ChunkedArray  # NumPy holds only numbers and booleans.
type RowDict = Mapping[Hashable, object]
ColumnKey = str | int
MAX_COPIED_ROWS = 16_384  # pandas takes as long to return one column as to copy this many values.
UNIFORM_FLOAT_DTYPES = ({np.dtype(np.float32)}, {np.dtype(np.float64)})
NO_TEXT_FORMAT = TextFormat()
DICTS_PER_CHUNK = 256  # They stay in the CPU cache while each of their columns is read.
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # By Arrow time unit.
INTERVAL_FIELDS = np.dtype([("months", np.int32), ("days", np.int32), ("nanoseconds", np.int64)])
DAYS_PER_MONTH = 30  # As in DuckDB and PostgreSQL.


@dataclass(frozen=True)
class Source:
    """Named columns. Those of an array are called x0, x1, and so on, and `has_names` is False."""

    names: Sequence[str]
    columns: Sequence[RawColumn] | Matrix
    n_rows: int
    has_names: bool = True
    text_formats: Mapping[str, TextFormat] = field(default_factory=dict)  # Of the columns that a file held as text.
    index: pd.Index | None = None  # That of a pandas frame, until rows are selected.
    # The input dicts, in which an absent key is a missing value. Empty in a subset of such rows.
    records: Sequence[RowDict] | None = field(default=None, repr=False)
    index_names: tuple[str, ...] = ()  # The columns that hold a named pandas index.

    def __post_init__(self) -> None:
        if self.has_names and len(self._index_by_name) < len(self.names):
            name, count = Counter(self.names).most_common(1)[0]
            raise SapwoodError(f"{count} columns are called {name!r}. Give each column a unique name.")

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _index_by_folded_name(self) -> dict[str, int | None]:
        return build_unique_index((fold_text(name), index) for index, name in enumerate(self.names))

    def find_column(self, name: str) -> int | None:
        """Return the index of the column with this name, or else of the only one that matches after `fold_text`."""
        index = self._index_by_name.get(name)
        return self._index_by_folded_name.get(fold_text(name)) if index is None else index

    def get_column_index(self, key: ColumnKey, parameter: str) -> int:
        """Return the index of a column that the user passed as `parameter`, by name or by index."""
        if (index := self.find_column(str(key))) is not None:
            return index
        if isinstance(key, int | np.integer) and not isinstance(key, bool) and abs(key + 0.5) < len(self.names):
            return int(key) % len(self.names)
        raise SapwoodError(f"There is no column {key!r} (given as {parameter}). {suggest_name(str(key), self.names)}")

    def get_text_format(self, index: int) -> TextFormat:
        return self.text_formats.get(self.names[index], NO_TEXT_FORMAT)

    def slice_rows(self, start: int, stop: int) -> Source:
        """Return a row range. Dense columns are not copied."""
        stop = min(stop, self.n_rows)
        columns = slice_columns(self.columns, start, stop)
        return replace(self, columns=columns, n_rows=stop - start, index=None, records=self.records and ())

    def take(self, rows: np.ndarray, unparsed: Container[str] = ()) -> Source:
        """Copy the rows with these indices. Text in `unparsed` columns is copied without reading its other rows."""
        if isinstance(self.columns, Matrix):
            return replace(self, columns=take_matrix_rows(self.columns, rows), n_rows=len(rows))
        columns = [
            column.take(rows) if name in unparsed else take_column_rows(column, rows)
            for name, column in zip(self.names, self.columns, strict=True)
        ]
        return replace(self, columns=columns, n_rows=len(rows), index=None, records=self.records and ())


def normalize_keys(keys: object) -> list[Any]:
    """Return an argument that accepts None, one key or several as a list."""
    if keys is None:
        return []
    return list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]


def fold_text(text: str) -> str:
    """Normalize a name or a category, so that it matches regardless of case and padding."""
    return text.strip().casefold()


def build_unique_index[Key](pairs: Iterable[tuple[Key, int]]) -> dict[Key, int | None]:
    """Return `pairs` as a dict in which a repeated, and so ambiguous, key maps to None."""
    index: dict[Key, int | None] = {}
    for key, value in pairs:
        index[key] = None if key in index else value
    return index


@lru_cache(4)
def make_array_names(width: int) -> Sequence[str]:
    return [f"x{index}" for index in range(width)]


def take_column_rows(column: RawColumn, rows: np.ndarray) -> RawColumn:
    if isinstance(column, np.ndarray):
        return column[rows]
    return take_text_rows(column, rows) if is_plain_text(column) else column.take(rows)


def get_value_type(column: pa.Array | pa.ChunkedArray) -> pa.DataType:
    """Return the type of the values, whether or not they are dictionary-encoded."""
    return column.type.value_type if is_dictionary(column) else column.type


def is_dictionary(column: RawColumn) -> TypeGuard[pa.Array]:
    return isinstance(column, pa.Array | pa.ChunkedArray) and pa.types.is_dictionary(column.type)


def combine_chunks(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def get_shape(data: object) -> tuple[int, ...] | None:
    return getattr(data, "shape", None)


def get_numpy_kind(data: object) -> str:
    """Return the kind character of the NumPy dtype of `data`, or "O" if it has none."""
    return dtype.kind if isinstance(dtype := getattr(data, "dtype", None), np.dtype) else "O"


def is_missing(value: object) -> bool:
    """Return whether a Python object is None, NaN, NaT or pandas' NA."""
    if isinstance(value, float | np.generic):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def get_index_names(schema: pa.Schema) -> tuple[str, ...]:
    """Return the columns in which pandas stored a named index. An unnamed one is recognized by its column name."""
    stored = (schema.pandas_metadata or {}).get("index_columns", ())  # A RangeIndex is a dict, with no column.
    return tuple(name for name in schema.names if name in stored and not name.startswith("__"))


def is_partitioned(data: object) -> bool:
    """Return whether `data` is a Dask collection or a scanned table."""
    return any(hasattr(type(data), name) for name in ("__dask_graph__", "is_partitioned"))


def require_in_memory(data: object) -> None:
    """Reject partitioned data, which NumPy would silently load whatever its size."""
    if is_partitioned(data):
        raise SapwoodError(
            "This needs its rows in memory, but they are in partitions. Take a sample, or call compute() on a Dask "
            "collection. docs/large-tables.md lists what works on partitions."
        )


def copy_to_host(data: Any) -> Any:
    """Return a NumPy copy of an array in GPU memory, such as CuPy's or PyTorch's, and any other object unchanged."""
    is_on_gpu = hasattr(data, "__cuda_array_interface__") and hasattr(data, "__dlpack__")
    return np.from_dlpack(data, device="cpu") if is_on_gpu else data


def require_same_order(X: object, values: object, parameter: str) -> None:
    """Reject `values` whose pandas index is a permutation of that of `X` (the input or its Table, with all rows).

    pandas would pair the rows by label and scikit-learn by position, so neither is safe.
    """
    left, right = _get_pandas_index(getattr(X, "source", X)), _get_pandas_index(values)
    if left is None or right is None or len(left) != len(right) or left.equals(right):
        return
    if left.nlevels == right.nlevels and left.isin(right).all() and right.isin(left).all():
        raise SapwoodError(
            f"X and {parameter} have the same index in different orders. To pair them by index, pass "
            f"{parameter}.loc[X.index]; to pair them by position, pass {parameter}.to_numpy()."
        )


def _get_pandas_index(data: object) -> pd.Index | None:
    return index if _is_instance(index := getattr(data, "index", None), "pandas.Index") else None


def _is_instance(value: object, class_name: str) -> bool:
    return isinstance(value, _get_class(class_name))


def _get_class(class_name: str) -> Any:
    """Return a class of an optional library, or () if that is not imported or another thread is still importing it."""
    module, _, name = class_name.rpartition(".")
    return getattr(sys.modules.get(module), name, ())


def convert_to_source(data: Any) -> Source:
    """Convert a frame, an Arrow stream, an array, a sparse matrix, rows as dicts or lists, or a dict."""
    if isinstance(data, Source):
        return data
    require_in_memory(data)
    if _is_instance(data, "pandas.DataFrame"):
        return _convert_pandas(data)
    if _is_instance(data, "scipy.sparse.sparray") or _is_instance(data, "scipy.sparse.spmatrix"):
        _require_real_matrix(data)
        return _create_unnamed_source(SparseMatrix.from_scipy(data), data.shape[0])
    if isinstance(data, Mapping):
        has_columns = all(isinstance(value, Sized) and not isinstance(value, str | bytes) for value in data.values())
        return _convert_columns(data) if has_columns else _convert_dicts([data])
    if isinstance(data, list | tuple) and data and all(issubclass(kind, Mapping) for kind in set(map(type, data))):
        return _convert_dicts(data)
    if hasattr(data, "__arrow_c_stream__") and len(get_shape(data) or (0, 0)) == 2:
        table = pa.table(data)
        columns = [convert_to_column(column) for column in table.columns]
        return Source(table.column_names, columns, table.num_rows, index_names=get_index_names(table.schema))
    if isinstance(data, str | os.PathLike):
        raise SapwoodError(f"Expected a table, but got the text {str(data)!r}. To read a file, use sapwood.read.")
    if _is_instance(data, "polars.LazyFrame"):
        raise SapwoodError("A LazyFrame has no rows yet. Call collect() on it.")
    return _convert_matrix(copy_to_host(data))


def convert_target(y: Any) -> Source:
    """Convert the argument `y`, which holds one target column or several."""
    if isinstance(y := copy_to_host(y), Source):
        return y
    if isinstance(y, np.ndarray) and y.dtype.names:
        return _convert_columns({name: np.ascontiguousarray(y[name]) for name in y.dtype.names})
    y = np.asarray(y) if not isinstance(y, Sized) and get_shape(y) is None else y
    is_nested = isinstance(y, list | tuple) and len(y) > 0 and isinstance(y[0], list | tuple | np.ndarray)
    if is_nested or len(get_shape(y) or ()) > 1:
        return convert_to_source(y)
    if isinstance(y, str) or get_shape(y) == ():
        raise SapwoodError(f"y should hold a value for each row, not {y!r}. To name a column, use Table(target=).")
    return Source([str(getattr(y, "name", None) or "y")], [convert_to_column(y)], len(y))


def convert_row(row: Any) -> RowDict | list[object]:
    """Convert one row to a dict if it has keys, as a pandas Series does, and otherwise to a list."""
    return dict(row) if hasattr(row, "keys") else list(row)


def convert_single_row_frame(data: Any) -> dict[Hashable, object] | None:
    """Return a pandas frame of one row as a dict, several times as fast as `convert_to_source` reads it."""
    if not _is_instance(data, "pandas.DataFrame") or len(data) != 1 or not data.columns.is_unique:
        return None
    values = (None if is_missing(value) else value for value in data.to_numpy(object)[0])
    return dict(zip(data.columns.tolist(), values, strict=True))


def _create_unnamed_source(columns: Sequence[RawColumn] | Matrix, n_rows: int) -> Source:
    return Source(make_array_names(len(columns)), columns, n_rows, has_names=False)


def _convert_pandas(frame: pd.DataFrame) -> Source:
    is_copied = len(frame) <= MAX_COPIED_ROWS and set(frame.dtypes.tolist()) in UNIFORM_FLOAT_DTYPES
    columns = list(frame.to_numpy().T) if is_copied else [convert_to_column(series) for _, series in frame.items()]
    return Source([str(name) for name in frame.columns.tolist()], columns, len(frame), index=frame.index)


def _convert_columns(columns: Mapping[str, Sized]) -> Source:
    lengths = {str(name): len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
        raise SapwoodError(f"Column {short!r} has {lengths[short]} values, but {long!r} has {lengths[long]}.")
    names = [str(name) for name in columns]
    return Source(names, [convert_to_column(values) for values in columns.values()], max(lengths.values(), default=0))


def _convert_dicts(rows: Sequence[RowDict]) -> Source:
    keys, floats = dict.fromkeys(rows[0]), _read_float_columns(rows)
    if len(floats) < max(map(len, rows)):
        keys |= dict.fromkeys(chain.from_iterable(rows))
    others: dict[Hashable, list[object]] = {key: [] for key in keys if key not in floats}
    for start, stop in split_range(len(rows), DICTS_PER_CHUNK):
        for key, values in others.items():
            values += [row.get(key) for row in rows[start:stop]]
    columns = [floats[key] if key in floats else convert_to_column(others[key]) for key in keys]
    return Source([str(key) for key in keys], columns, len(rows), records=rows)


def _read_float_columns(rows: Sequence[RowDict]) -> dict[Hashable, np.ndarray]:
    """Read in one pass the columns that start with a float, if every row has a number for each."""
    keys = [key for key, value in rows[0].items() if type(value) is float and value == value]
    if len(keys) < 2 or set(map(type, rows)) != {dict}:
        return {}
    try:
        packed = b"".join(starmap(Struct(f"{len(keys)}d").pack, map(itemgetter(*keys), rows)))
    except KeyError, StructError:
        return {}
    matrix = np.frombuffer(packed).reshape(len(rows), -1)
    is_inexact = (np.abs(matrix) >= 2**53).any(axis=0)  # A later value may be a long integer code.
    return {key: column for key, column, skip in zip(keys, matrix.T, is_inexact, strict=True) if not skip}


def _convert_matrix(data: object) -> Source:
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(float if data.dtype.kind in "biuf" else object), np.nan)
    # NumPy would convert the numbers in a list of mixed rows to text.
    matrix = np.array(data, dtype=object) if isinstance(data, list | tuple) else np.asarray(data)
    if matrix.dtype.names:
        return _convert_columns({name: matrix[name] for name in matrix.dtype.names})
    _require_real_matrix(matrix)
    if matrix.dtype.kind in "biuf":
        return _create_unnamed_source(cast_to_storage(matrix).T, len(matrix))
    return _create_unnamed_source([convert_to_column(column) for column in matrix.T], len(matrix))


def _require_real_matrix(matrix: np.ndarray) -> None:
    if matrix.ndim != 2:
        raise SapwoodError(
            f"Expected rows of equal length (a 2D array), but got shape {matrix.shape}. Reshape your data: "
            "reshape(-1, 1) makes it one column, and reshape(1, -1) one row. "
            "From a frame, take X.iloc[[0]] or X[[name]]."
        )
    _reject_complex(matrix.dtype.kind)


def _reject_complex(dtype_kind: str) -> None:
    if dtype_kind == "c":
        raise SapwoodError("Complex data not supported. Pass the real and imaginary parts as two columns.")


def convert_to_column(values: Any) -> RawColumn:
    """Return one column as NumPy numbers or as Arrow, without a copy where possible."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _normalize_arrow_type(values)
    if _is_instance(values, "polars.Series"):
        return _normalize_arrow_type(values.to_arrow())
    if _is_instance(values, "pandas.Series") and _is_instance(values.dtype, "pandas.SparseDtype"):
        values = values.sparse.to_dense()
    dtype, kind = getattr(values, "dtype", None), get_numpy_kind(values)
    _reject_complex(kind)
    if kind in "biuf" and not isinstance(values, np.ma.MaskedArray):
        return np.asarray(values)
    if kind in "mM" and type(values) is np.ndarray:
        values = _cast_to_arrow_unit(values)
    if type(values) is list and set(map(type, values)) - {type(None)} == {float}:
        return np.array(values, np.float64)  # Several times as fast as Arrow's type inference.
    try:
        column = pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError, TypeError, ValueError:
        return _convert_unsupported_values(values, dtype)
    if isinstance(get_value_type(column), pa.ExtensionType):
        return _convert_unsupported_values(values, dtype)
    is_inferred = dtype is None or dtype == np.object_
    if is_inferred and pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type):
        return column if _are_uniform_times(values) else _convert_objects(values)
    return _normalize_arrow_type(column)


def _convert_unsupported_values(values: Iterable[object], dtype: object) -> pa.Array:
    """Convert a categorical by its categories: iterating over it turns (0, 18] into (0.0, 18.0] if it has a NaN."""
    if not _is_instance(dtype, "pandas.CategoricalDtype") and not _is_instance(dtype, "pandas.PeriodDtype"):
        return _convert_objects(values)
    categorical = sys.modules["pandas"].Categorical(values)
    categories = _convert_objects(categorical.categories)
    indices = pa.array(categorical.codes, pa.int32(), mask=categorical.codes < 0)
    if _is_instance(categorical.categories, "pandas.PeriodIndex") or is_dictionary(categories):
        return categories.take(indices)  # Periods stay plain text, which is parsed as dates.
    return pa.DictionaryArray.from_arrays(indices, categories, ordered=categorical.ordered)


def _normalize_arrow_type(column: pa.Array | pa.ChunkedArray) -> RawColumn:
    """Replace the types that lack compute functions: string views, intervals, run-end and extension arrays."""
    value_type = get_value_type(column)
    if pa.types.is_string_view(value_type):
        text = pa.large_string()
        return column.cast(pa.dictionary(pa.int32(), text, column.type.ordered) if is_dictionary(column) else text)
    if pa.types.is_interval(column.type):
        return _convert_intervals(combine_chunks(column))
    if pa.types.is_run_end_encoded(column.type):
        return _normalize_arrow_type(pc.run_end_decode(column))
    if not isinstance(value_type, pa.BaseExtensionType):
        return column
    if not value_type.extension_name.startswith("pandas."):
        return _convert_objects(column.to_pylist())
    if not is_dictionary(column := combine_chunks(column)):
        return convert_to_column(pa.chunked_array([column]).to_pandas())
    codes, categories = column.indices.fill_null(-1).to_numpy(), pa.chunked_array([column.dictionary]).to_pandas()
    return convert_to_column(sys.modules["pandas"].Categorical.from_codes(codes, categories, column.type.ordered))


def _convert_intervals(intervals: pa.Array) -> pa.Array:
    """Convert SQL intervals (Arrow's month_day_nano_interval) to durations."""
    if len(intervals) == 0:
        return pa.array([], pa.duration("us"))
    fields = np.frombuffer(intervals.buffers()[1], INTERVAL_FIELDS, intervals.offset + len(intervals))
    fields = fields[intervals.offset :]
    days = fields["months"].astype(np.int64) * DAYS_PER_MONTH + fields["days"]
    microseconds = days * 86_400_000_000 + fields["nanoseconds"] // 1000
    return pa.array(microseconds, pa.duration("us"), mask=intervals.is_null().to_numpy(zero_copy_only=False))


def _convert_objects(objects: Iterable[object]) -> pa.Array:
    """Convert each object on its own terms. Arrow infers one type from the first, and coerces the others to it."""
    values = [None if is_missing(value) else _convert_numpy_time(value) for value in objects]
    present = [value for value in values if value is not None]
    if not present:
        return pa.nulls(len(values), pa.string())
    period = _get_class("pandas.Period")
    if all(isinstance(value, period) and value.freqstr[0] == "Y" for value in present):
        return pa.array([None if value is None else int(str(value)) for value in values])
    if all(isinstance(value, date) for value in present):
        timestamps = [_convert_date(value) for value in values]
        if len({str(value.tzinfo) for value in timestamps if isinstance(value, datetime)}) == 1:
            return _convert_with_nanoseconds(timestamps)
    if all(isinstance(value, timedelta) for value in present):
        return _convert_with_nanoseconds(values)
    # Text preserves each value's time zone, and allows numbers beside words.
    texts = pa.array([None if value is None else format_object(value) for value in values], pa.string())
    # A column that holds containers is categorical, whatever its other values are.
    return texts.dictionary_encode() if any(isinstance(value, Mapping | list) for value in present) else texts


def format_object(value: object) -> str:
    """Return `str(value)`, except that an integral float is formatted as an integer."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _are_uniform_times(values: Iterable[object]) -> bool:
    """Return whether all values have one standard-library type and one time zone, which Arrow converts exactly."""
    types = set(map(type, values)) - {type(None)}
    if types == {datetime}:
        return len({value.tzinfo for value in values if isinstance(value, datetime)}) == 1
    return len(types) == 1 and types.pop().__module__ == "datetime"


def _cast_to_arrow_unit(times: np.ndarray) -> np.ndarray:
    """Cast datetime64 or timedelta64 values whose unit Arrow lacks, such as hours, to seconds."""
    is_supported = np.datetime_data(times.dtype)[0] in TICKS_PER_SECOND or times.dtype == np.dtype("M8[D]")
    return times if is_supported else times.astype(f"{times.dtype.kind}8[s]")


def _convert_numpy_time(value: object) -> object:
    is_time = isinstance(value, np.datetime64 | np.timedelta64)
    return pa.array(_cast_to_arrow_unit(np.array([value])))[0].as_py() if is_time else value


def _convert_date(value: object) -> object:
    if isinstance(value, date) and not isinstance(value, datetime):
        return datetime(value.year, value.month, value.day)
    return value


def _convert_with_nanoseconds(values: list[object]) -> pa.Array:
    """Arrow infers microseconds, which truncates pandas' Timestamp and Timedelta."""
    column, timestamp, duration = pa.array(values), _get_class("pandas.Timestamp"), _get_class("pandas.Timedelta")
    if any(isinstance(value, timestamp) and value.nanosecond for value in values):
        return pa.array(values, pa.timestamp("ns", column.type.tz))
    if any(isinstance(value, duration) and value.nanoseconds for value in values):
        return pa.array(values, pa.duration("ns"))
    return column
