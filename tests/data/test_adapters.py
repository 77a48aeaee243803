"""The containers and data types that a Table accepts."""

import datetime
import pickle
import sys
from types import ModuleType

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import sapwood as sw

MATRIX = np.random.default_rng(0).integers(0, 3, (600, 4)) * 7


def to_matrix(table):
    return np.column_stack([table.store.read_column(index) for index in range(len(table.schema))])


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", ">f8", "i8", "i4", "i1", "u1", "u8", "O"])
def test_every_array_layout_and_dtype_gives_the_same_values(dtype):
    read_only = MATRIX.astype(dtype)
    read_only.flags.writeable = False
    for variant in (read_only, np.asfortranarray(read_only), read_only[::-1].repeat(2, axis=1)[::-1, ::2]):
        assert_array_equal(to_matrix(sw.Table(variant)), MATRIX)


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_absent_sparse_entry_is_zero(kind):
    table = sw.Table(kind(MATRIX))
    assert_array_equal(to_matrix(table), MATRIX)
    assert_array_equal(to_matrix(table.take([5, 3])), MATRIX[[5, 3]])


def test_floats_are_not_copied_except_by_pickle():
    matrix = MATRIX.astype(np.float32)
    table = sw.Table(matrix, target=-1)
    copy = pickle.loads(pickle.dumps(table))
    matrix[0, 0] = -1
    assert (to_matrix(table)[0, 0], to_matrix(copy)[0, 0]) == (-1, MATRIX[0, 0])


def test_every_missing_value_type_is_equivalent():
    day = datetime.datetime(1970, 1, 2)
    columns = {"number": [2.5, None], "text": ["oak", None], "flag": [True, None], "day": [day, None]}
    variants = [
        {name: [known[0], missing] for name, known in columns.items()} for missing in (None, np.nan, pd.NA, pd.NaT)
    ]
    for variant in [*variants, pa.table(columns), pl.DataFrame(columns), pd.DataFrame(columns).convert_dtypes()]:
        table = sw.Table(variant)
        assert [column.kind for column in table.schema.columns] == ["number", "text", "boolean", "date"]
        assert_array_equal(to_matrix(table), [[2.5, 0, 1, 86400], [np.nan] * 4])


def test_number_coded_categories_match_in_any_type():
    schema = sw.Table({"zone": [30, 4, 30]}, categorical="zone").schema
    assert schema.columns[0].categories == (4, 30)
    for zones in ([30.0, 5.0, 4.0], ["30", "5", "4"], pd.Categorical([30, 5, 4])):
        table = sw.Table.from_schema(schema, {"zone": zones})
        assert_array_equal(to_matrix(table)[:, 0], [1, np.nan, 0])
        assert table.n_unseen == 1


def test_ignored_and_group_columns_are_not_inputs():
    table = sw.Table(pd.DataFrame(MATRIX, columns=list("abcd")), target="d", ignore="a", groups="b")
    assert table.schema.names == ["c"]
    model = sw.BoostingRegressor(n_estimators=2).fit(sw.Table(MATRIX, target=3, ignore=0))
    assert_array_equal(model.predict(MATRIX), model.predict(MATRIX[:, 1:3]))


def test_rows_without_target_are_predicted_but_not_fitted():
    table = sw.Table({"x": [1, 2, 3, 4], "y": ["a", None, "b", "b"]}, target="y")
    model = sw.BoostingClassifier().fit(table)
    assert (model.classes_.tolist(), len(model.predict(table)), model.score(table)) == (["a", "b"], 4, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sw.Table({"height": [1]}, target="hieght"), "Did you mean 'height'"),
        (lambda: sw.Table({"a": [1], "b": [1, 2]}), "'a' has 1 values, but 'b' has 2"),
        (lambda: sw.Table(pd.DataFrame([[1, 2]], columns=["a", "a"])), "2 columns are called 'a'"),
        (lambda: sw.Table("penguins.csv"), "use sapwood.read"),
        (lambda: sw.Table.from_schema(sw.Table({"a": [1]}).schema, {"a": ["1", "tall"]}), "row 2 is 'tall'"),
        (lambda: sw.BoostingRegressor().fit([[1], [2]], ["a", "b"]), "Use a classifier"),
        (lambda: sw.BoostingRegressor().fit([[1], [2]], [1, 2], [1, -1]), "weight of row 2 is -1"),
    ],
)
def test_error_names_the_cause(call, message):
    with pytest.raises(sw.SapwoodError, match=message):
        call()


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix])
def test_sparse_layouts_sum_duplicates_and_leave_the_input_unchanged(kind):
    X = kind((np.arange(1.0, 7), [2, 0, 2, 1, 1, 0], [0, 3, 3, 6]), shape=(3, 3))
    X.has_canonical_format = True  # As after an edit of the indices.
    expected, rows = X.toarray(), np.array([2, 0, 2, 1])
    matrix = sw.Table(X).store.columns
    for each, dense in (
        (matrix, expected),
        (matrix.take(rows), expected[rows]),
        (matrix.take(slice(1, 3)), expected[1:]),
    ):
        for arrays, reference in (each.by_row, sparse.csr_array(dense)), (each.by_column, sparse.csc_array(dense)):
            assert [*map(list, arrays)] == [*map(list, (reference.indptr, reference.indices, reference.data))]
    assert X.indices.tolist() == [2, 0, 2, 1, 1, 0]


def test_csr_input_is_neither_copied_nor_transposed_until_columns_are_read():
    X = sparse.random_array((20, 10), density=0.2, rng=0, format="csr")
    store = sw.Table(X).store
    assert np.shares_memory(store.columns.by_row.values, X.data)
    assert "by_column" not in vars(store.columns)
    assert np.array_equal(store.to_matrix().T, X.toarray())


@pytest.mark.parametrize("library", ["pandas", "scipy.sparse"])
def test_a_library_that_another_thread_is_importing_is_ignored(monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, ModuleType(library))
    assert len(sw.Table(np.ones((3, 2)))) == 3
