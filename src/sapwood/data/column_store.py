"""A table's encoded columns, as kernels read them.

Each column is described by its address and stride, so one compiled kernel reads float32 and float64, either memory
order, slices, read-only and sparse data without a copy. Kernels receive every value as a float64: a number, a
category code, or NaN if it is missing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sapwood.data.text import TextColumn
from sapwood.runtime.intrinsics import load_from_address, stack_array
from sapwood.runtime.jit import inlined, kernel, subroutine, unsigned
from sapwood.runtime.simd import Vector, convert, load, load_contiguous, load_strided

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array, sparray

Code = np.int32  # Categories are encoded as 0, 1, 2, ... Two billion of them would not fit in memory.
NO_CATEGORY = -1
COLUMN_BLOCK_ROWS, ROW_BLOCK_ROWS = 256, 128  # Rows per step when copying to a column- or row-major matrix.
VALUES_PER_CHUNK = 1 << 16
VECTOR_ROWS = 32  # As float64, they take 8 of AVX2's 16 registers.

# The fields of a column's view, and the storage types.
STORAGE, ADDRESS, STRIDE, ROWS_ADDRESS, N_STORED = range(5)
FLOAT64, FLOAT32, INT64, BYTE, CODE, SPARSE = range(6)
STORAGE_BY_DTYPE = {
    np.dtype(np.float64): FLOAT64,
    np.dtype(np.float32): FLOAT32,
    np.dtype(np.int64): INT64,
    np.dtype(np.uint8): BYTE,
    np.dtype(np.bool_): BYTE,
    np.dtype(Code): CODE,
}


@dataclass(frozen=True)
class SparseColumn:
    """A column that is 0 except at `rows` (int32, ascending), where it holds `values` (float64)."""

    n_rows: int
    rows: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return self.n_rows

    def to_dense(self) -> np.ndarray:
        dense = np.zeros(self.n_rows)
        dense[self.rows] = self.values
        return dense

    def tolist(self) -> list[float]:
        return self.to_dense().tolist()

    def take(self, rows: np.ndarray) -> SparseColumn:
        entries = np.searchsorted(self.rows, rows)
        stored = np.flatnonzero(np.append(self.rows, -1)[entries] == rows)
        return SparseColumn(len(rows), stored.astype(np.int32), self.values[entries[stored]])


class CompressedArrays(NamedTuple):
    """A matrix in CSR or CSC layout. The indices within a row or column are ascending and unique."""

    starts: np.ndarray  # int64
    indices: np.ndarray  # int32
    values: np.ndarray  # float64

    @classmethod
    def from_scipy(cls, matrix: csr_array | csc_array) -> CompressedArrays:
        arrays = (matrix.indptr, np.int64), (matrix.indices, np.int32), (matrix.data, np.float64)
        return cls(*(np.require(array, dtype, ["C", "W"]) for array, dtype in arrays))


class SparseMatrix(Sequence[SparseColumn]):
    """Sparse columns in one object, so that a wide table needs no Python object per column.

    It keeps the input's layout. Transposing costs more than many a prediction, so each layout is built on first use.
    """

    def __init__(self, matrix: csr_array | csc_array) -> None:
        """`matrix` must have sorted indices and no duplicates."""
        self._matrix, self.n_rows = matrix, matrix.shape[0]

    @classmethod
    def from_scipy(cls, matrix: sparray) -> SparseMatrix:
        """Wrap a SciPy matrix of any format. A canonical CSR or CSC matrix is not copied."""
        from scipy.sparse import csc_array, csr_array

        wrapped = csc_array(matrix) if matrix.format == "csc" else csr_array(matrix)
        wrapped.check_format()
        if not _is_canonical(wrapped):
            wrapped = wrapped.copy()
            wrapped.sum_duplicates()
        return cls(wrapped)

    def __reduce__(self) -> tuple[object, ...]:
        return SparseMatrix, (self._matrix,)

    @property
    def density(self) -> float:
        """The fraction of the values that are stored."""
        return self._matrix.nnz / max(1, self.n_rows * len(self))

    @cached_property
    def by_row(self) -> CompressedArrays:
        return CompressedArrays.from_scipy(self._matrix.tocsr())

    @cached_property
    def by_column(self) -> CompressedArrays:
        # Views hold the addresses of these arrays, so threads that race here must all get the same ones.
        return vars(self).setdefault("by_column", CompressedArrays.from_scipy(self._matrix.tocsc()))

    @property
    def starts(self) -> np.ndarray:
        return self.by_column.starts

    @property
    def rows(self) -> np.ndarray:
        return self.by_column.indices

    @property
    def values(self) -> np.ndarray:
        return self.by_column.values

    def __len__(self) -> int:
        return self._matrix.shape[1]

    def __getitem__(self, column: Any) -> Any:
        starts, rows, values = self.by_column
        start, stop = starts[:-1][column], starts[1:][column]
        return SparseColumn(self.n_rows, rows[start:stop], values[start:stop])

    def take(self, rows: np.ndarray | slice) -> SparseMatrix:
        subset = self._matrix[rows]
        if subset.format == "csc":
            subset.sort_indices()
        return SparseMatrix(subset)

    def clip(self, lower: np.ndarray, upper: np.ndarray) -> SparseMatrix:
        """Return a copy whose finite stored values are clipped to each column's bounds."""
        matrix = self._matrix.tocsr().astype(np.float64)
        values, columns = matrix.data, matrix.indices
        np.clip(values, lower[columns], upper[columns], out=values, where=np.isfinite(values))
        return SparseMatrix(matrix)


def _is_canonical(matrix: csr_array | csc_array) -> bool:
    """Like SciPy's `has_canonical_format`, which is slower, and is cached although the indices may be edited."""
    is_ascending = np.ones(len(matrix.indices) + 1, bool)
    np.less(matrix.indices[:-1], matrix.indices[1:], out=is_ascending[1:-1])
    is_ascending[matrix.indptr.astype(np.intp)] = True  # Other index types take a slower path.
    return bool(is_ascending.all())


def densify_column[T](column: T | SparseColumn) -> T | np.ndarray:
    return column.to_dense() if isinstance(column, SparseColumn) else column


EncodedColumn = np.ndarray | SparseColumn
Matrix = np.ndarray | SparseMatrix  # Numeric columns in one object. An array is columns x rows.


def cast_to_storage(numbers: np.ndarray) -> np.ndarray:
    """Return `numbers` in a dtype that kernels read as numbers, not as codes. Copy only if necessary."""
    return numbers if STORAGE_BY_DTYPE.get(numbers.dtype, CODE) != CODE else numbers.astype(np.float64)


def _make_view(column: EncodedColumn) -> tuple[int, int, int, int, int]:
    if isinstance(column, SparseColumn):
        return SPARSE, column.values.ctypes.data, 0, column.rows.ctypes.data, len(column.rows)
    return STORAGE_BY_DTYPE[column.dtype], column.ctypes.data, column.strides[0], 0, 0


class ColumnStore:
    """Owns the encoded columns. `views` holds their addresses, and is valid only while the store is alive.

    `texts` holds the strings of the columns whose words are read, by column index.
    """

    def __init__(
        self, columns: Sequence[EncodedColumn] | Matrix, n_rows: int, texts: dict[int, TextColumn] | None = None
    ) -> None:
        self.columns, self.n_rows, self.texts = columns, n_rows, texts or {}

    @cached_property
    def views(self) -> np.ndarray:
        """Columns x fields. A kernel that can read `SparseMatrix.by_row` avoids the transposition that this needs."""
        columns, views = self.columns, np.zeros((len(self.columns), 5), np.int64)
        if isinstance(columns, np.ndarray):
            address, (step, stride) = columns.ctypes.data, columns.strides
            views[:, STORAGE], views[:, STRIDE] = STORAGE_BY_DTYPE[columns.dtype], stride
            views[:, ADDRESS] = np.arange(address, address + step * len(columns), step) if step else address
        elif isinstance(columns, SparseMatrix):
            starts, rows, values = columns.by_column
            views[:, STORAGE], views[:, N_STORED] = SPARSE, np.diff(starts)
            for field, array in (ADDRESS, values), (ROWS_ADDRESS, rows):
                views[:, field] = array.ctypes.data + starts[:-1] * array.itemsize
        elif columns:
            views[:] = [_make_view(column) for column in columns]
        return views

    def __reduce__(self) -> tuple[object, ...]:
        return ColumnStore, (self.columns, self.n_rows, self.texts)  # Addresses are invalid in a copy.

    def read_column(self, index: int) -> np.ndarray:
        """Return a float64 copy of one column."""
        return _copy_columns(self.views[index][None], self.n_rows)[0]

    def to_matrix(self) -> np.ndarray:
        """Return a float64 copy, columns x rows."""
        return _copy_columns(self.views, self.n_rows)

    def take(self, rows: np.ndarray) -> ColumnStore:
        """Copy the rows with these indices."""
        if isinstance(self.columns, Matrix):
            return ColumnStore(take_matrix_rows(self.columns, rows), len(rows))
        columns = [c.take(rows) if isinstance(c, SparseColumn) else c[rows] for c in self.columns]
        return ColumnStore(columns, len(rows), self.take_texts(rows))

    def take_texts(self, rows: np.ndarray | slice) -> dict[int, TextColumn]:
        return {index: texts[rows] for index, texts in self.texts.items()}


def slice_columns(columns: Sequence[EncodedColumn] | Matrix, start: int, stop: int) -> Sequence[EncodedColumn] | Matrix:
    if isinstance(columns, Matrix):
        return columns.take(slice(start, stop)) if isinstance(columns, SparseMatrix) else columns[:, start:stop]
    return [
        column.take(np.arange(start, stop)) if isinstance(column, SparseColumn) else column[start:stop]
        for column in columns
    ]


def take_matrix_rows(matrix: Matrix, rows: np.ndarray) -> Matrix:
    if isinstance(matrix, SparseMatrix):
        return matrix.take(rows)
    if matrix.flags.f_contiguous or matrix.flags.c_contiguous:  # `take` would copy any other array whole.
        return matrix.T.take(rows, axis=0).T if matrix.flags.f_contiguous else matrix.take(rows, axis=1)
    return matrix.T[rows].T


@inlined
def get_stored_row(views: np.ndarray, column: int, entry: int) -> int:
    return load_from_address(views[column, ROWS_ADDRESS] + 4 * entry, np.int32)


@inlined
def get_stored_value(views: np.ndarray, column: int, entry: int) -> float:
    return load_from_address(views[column, ADDRESS] + 8 * entry, np.float64)


@inlined
def count_entries_before(views: np.ndarray, column: int, row: int) -> int:
    """Count the stored entries of a sparse column before `row`, by branchless binary search."""
    entry, count = 0, views[column, N_STORED]
    while count > 1:
        half = count >> 1
        entry, count = entry + half * (get_stored_row(views, column, entry + half - 1) < row), count - half
    return entry + (count > 0 and get_stored_row(views, column, entry) < row)


@subroutine
def read_values(views: np.ndarray, column: int, first_row: int, n_rows: int, values: np.ndarray) -> None:
    """Fill the start of `values` with `n_rows` values of one column. The rows must exist."""
    storage, stride = views[column, STORAGE], views[column, STRIDE]
    start = views[column, ADDRESS] + first_row * stride
    if storage == FLOAT64:
        for row in range(n_rows):
            values[unsigned(row)] = load_from_address(start + row * stride, np.float64)
    elif storage == FLOAT32:
        for row in range(n_rows):
            values[unsigned(row)] = load_from_address(start + row * stride, np.float32)
    elif storage == INT64:
        for row in range(n_rows):
            values[unsigned(row)] = load_from_address(start + row * stride, np.int64)
    elif storage == BYTE:
        for row in range(n_rows):
            values[unsigned(row)] = load_from_address(start + row * stride, np.uint8)
    elif storage == CODE:
        for row in range(n_rows):
            code = load_from_address(start + row * stride, np.int32)
            values[unsigned(row)] = np.nan if code == NO_CATEGORY else code
    else:
        for row in range(n_rows):
            values[unsigned(row)] = 0.0
        for entry in range(count_entries_before(views, column, first_row), views[column, N_STORED]):
            row = get_stored_row(views, column, entry) - first_row
            if row >= n_rows:
                break
            values[unsigned(row)] = get_stored_value(views, column, entry)


@subroutine
def gather_values(views: np.ndarray, column: int, rows: np.ndarray, values: np.ndarray) -> None:
    """Like `read_values` for `rows`, which are strictly ascending and not empty."""
    storage, address, stride = views[column, STORAGE], views[column, ADDRESS], views[column, STRIDE]
    if storage == FLOAT32:
        for index in range(unsigned(len(rows))):
            values[index] = load_from_address(address + rows[index] * stride, np.float32)
    elif storage == FLOAT64:
        for index in range(unsigned(len(rows))):
            values[index] = load_from_address(address + rows[index] * stride, np.float64)
    else:
        run_length = len(rows) if rows[-1] - rows[0] < len(rows) else 1
        for index in range(0, len(rows), run_length):
            read_values(views, column, rows[index], run_length, values[index:])


@inlined
def read_vector(
    views: np.ndarray, column: int, first_row: int, n_rows: int, scratch: np.ndarray, dtype: type[np.floating]
) -> Vector:
    """Like `read_values` for up to VECTOR_ROWS rows, but faster for floats. Further lanes come from `scratch`."""
    storage, stride = views[unsigned(column), STORAGE], views[unsigned(column), STRIDE]
    start = views[unsigned(column), ADDRESS] + first_row * stride
    if n_rows >= VECTOR_ROWS and storage == FLOAT32:
        if stride == 4:
            return convert(load_contiguous(start, np.float32, VECTOR_ROWS), dtype)
        return convert(load_strided(start, stride, np.float32, VECTOR_ROWS), dtype)
    if n_rows >= VECTOR_ROWS and storage == FLOAT64:
        if stride == 8:
            return convert(load_contiguous(start, np.float64, VECTOR_ROWS), dtype)
        return convert(load_strided(start, stride, np.float64, VECTOR_ROWS), dtype)
    read_values(views, column, first_row, min(n_rows, VECTOR_ROWS), scratch)
    return convert(load(scratch, 0, VECTOR_ROWS), dtype)


def _copy_columns(views: np.ndarray, n_rows: int) -> np.ndarray:
    matrix = np.empty((len(views), n_rows))
    _read_columns(views, matrix)
    return matrix


@kernel
def _read_columns(views: np.ndarray, matrix: np.ndarray) -> None:
    for first_row in range(0, matrix.shape[1], COLUMN_BLOCK_ROWS):
        for column in range(len(views)):
            n_rows = min(COLUMN_BLOCK_ROWS, matrix.shape[1] - first_row)
            read_values(views, column, first_row, n_rows, matrix[column][first_row:])


def iter_row_chunks(store: ColumnStore) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield float64 chunks (rows x columns), each with the slice that it covers."""
    n_columns = len(store.views)
    step = max(ROW_BLOCK_ROWS, VALUES_PER_CHUNK // max(n_columns, 1))
    for first_row in range(0, store.n_rows, step):
        rows = np.empty((min(step, store.n_rows - first_row), n_columns))
        _read_rows(store.views, first_row, rows)
        yield slice(first_row, first_row + len(rows)), rows


def copy_rows(store: ColumnStore, indices: np.ndarray) -> np.ndarray:
    """Return a float64 copy of the rows with these indices."""
    rows = np.zeros((len(indices), len(store.columns)))
    for position, index in enumerate(indices.tolist()):
        if isinstance(store.columns, SparseMatrix):
            starts, columns, values = store.columns.by_row
            entries = slice(starts[index], starts[index + 1])
            rows[position, columns[entries]] = values[entries]
        else:
            _read_rows(store.views, index, rows[position : position + 1])
    return rows


@kernel
def _read_rows(views: np.ndarray, first_row: int, rows: np.ndarray) -> None:
    values = stack_array(np.float64, ROW_BLOCK_ROWS)
    for start in range(0, len(rows), ROW_BLOCK_ROWS):
        n_rows = min(ROW_BLOCK_ROWS, len(rows) - start)
        for column in range(len(views)):
            read_values(views, column, first_row + start, n_rows, values)
            for row in range(n_rows):
                rows[unsigned(start + row), unsigned(column)] = values[unsigned(row)]
