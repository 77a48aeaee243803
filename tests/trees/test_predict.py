"""Binning, calendar parts and the prediction kernels, against naive reference implementations."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from public_estimators import make_mixed_table
from scipy import sparse
from scipy.special import softmax

import sapwood as sw
from sapwood.data.column_store import ColumnStore
from sapwood.trees.binning import bin_columns, choose_edges, make_bin_mapper
from sapwood.trees.ensemble import LEAF, NO_SET
from sapwood.trees.predict.packing import pack_trees
from sapwood.trees.predict.predictor import Predictor

RANDOM = np.random.default_rng(0)
SAMPLES = [
    RANDOM.normal(size=5000),
    RANDOM.lognormal(0, 30, 5000) * RANDOM.choice([-1, 1], 5000),
    1e9 + RANDOM.integers(0, 400, 5000) * 2.0**-23,
    np.where(RANDOM.random(5000) < 0.6, 0, RANDOM.normal(size=5000)),
    np.array([-np.inf, -1e308, 0, 5e-324, 1e308, np.inf]),
    np.array([-np.inf, 1.0]),
    np.array([3.0]),
    RANDOM.normal(size=5000) ** 9 * 1e-200,
]


def add_adjacent_floats(values):
    return np.concatenate(
        [values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf), [np.nan, np.inf, -np.inf]]
    )


@pytest.mark.parametrize("extra_edges", [[], [np.inf]])
@pytest.mark.parametrize("sample", SAMPLES)
def test_bins_match_a_binary_search(sample, extra_edges):
    edges = choose_edges(np.sort(sample), 255)
    assert min(len(np.unique(sample)), 200) - 1 <= len(edges) <= 254
    edges = np.append(edges[:253], extra_edges)
    values = add_adjacent_floats(np.append(sample, edges))
    bins = np.zeros((2, len(values)), np.uint8)
    bin_columns(make_bin_mapper([edges, edges]), ColumnStore([values, values], len(values)), bins, 1)
    assert_array_equal(bins[1], np.where(np.isnan(values), 0, 1 + np.searchsorted(edges, values)))


def predict_naively(trees, table):
    features = np.column_stack(
        [trees.features.compute_values(table, feature) for feature in range(len(trees.features))]
    )
    outputs = np.tile(trees.base, (len(table), 1))
    for row, output in zip(features, outputs, strict=True):
        for root, first in zip(trees.tree_starts, trees.tree_outputs, strict=False):
            node = root
            while trees.feature[node] != LEAF:
                value = row[trees.feature[node]]
                if trees.category_set[node] != NO_SET:
                    goes_left = value in trees.get_left_categories(node).tolist()
                else:
                    goes_left = trees.missing_go_left[node] if np.isnan(value) else value <= trees.threshold[node]
                node = root + trees.left[node] + (not goes_left)
            output[first : first + trees.values.shape[1]] += trees.values[node]
    return outputs


def assert_kernels_match(trees, table, expected):
    """Force each form of the trees that can hold them. Return the names of those forms."""
    predictor = Predictor(trees)
    forms = [None, *filter(None, [predictor._scan, predictor._binned_trees])]
    for form in forms:
        predictor._select_trees = lambda *_, form=form: form
        assert_array_equal(predictor.predict_raw(table, 2), expected)
        assert_array_equal(predictor.predict_batch(table, 1, are_fractions=True), expected.clip(0, 1))
    return [type(form).__name__ for form in forms[1:]]


@pytest.mark.parametrize(
    "params",
    [{}, {"max_depth": None, "min_child_weight": 0, "l2_regularization": 0}, {"multi_strategy": "multi_output_tree"}],
)
def test_every_kernel_matches_a_naive_traversal(params):
    X, y = make_mixed_table(sw.BoostingClassifier, n_rows=3000)
    X["many"] = [f"level {category}" for category in np.random.default_rng(0).zipf(1.2, 3000) % 700]
    model = sw.BoostingClassifier(n_estimators=4, **params).fit(X, y)
    table = sw.Table.from_schema(model.schema_, X[:300])
    expected = predict_naively(model.model_, table)
    assert assert_kernels_match(model.model_, table, expected) or params.get("max_depth", 0) is None
    batch = model.predict_proba(table)
    assert_allclose(batch, softmax(expected, axis=1), rtol=1e-12)
    assert_array_equal(model.predict_proba(X[:9]), batch[:9])


def test_values_at_and_adjacent_to_thresholds(monkeypatch):
    monkeypatch.setattr("sapwood.trees.predict.predictor.MAX_SCANNED_DENSITY", 1)
    X = RANDOM.normal(size=(2000, 1))
    model = sw.BoostingRegressor(n_estimators=12).fit(X, np.sin(9 * X[:, 0]))
    # More thresholds on one column than a byte can index.
    trees = replace(model.model_, threshold=model.model_.threshold + RANDOM.random(len(model.model_.feature)) / 100)
    values = add_adjacent_floats(trees.threshold[trees.feature != LEAF])[:, None]
    assert len(values) > 3 * 300
    table, predictor = sw.Table(values), Predictor(trees)
    expected = predict_naively(trees, table)
    for each in (table, sw.Table(sparse.csr_array(values))):
        assert assert_kernels_match(trees, each, expected) == ["ScanTrees", "BinnedTrees"]
    assert_array_equal(np.vstack([predictor.predict_row(row[None].copy()) for row in values]), expected)


@pytest.mark.parametrize(
    "model",
    [sw.ForestClassifier(n_estimators=5), sw.ForestRegressor(n_estimators=5, max_bins=None), sw.TreeRegressor()],
)
def test_binned_traversal_reaches_the_same_leaves(model):
    def make_table(seed, n_rows):
        X, y = make_mixed_table(type(model), seed, n_rows)
        return X.assign(
            shop=[f"shop {category}" for category in np.random.default_rng(seed).integers(90, size=n_rows)]
        ), y

    trees = model.fit(*make_table(0, 2500)).model_
    X = make_table(1, 7001)[0]
    thresholds = trees.threshold[trees.feature == 0]
    edges = np.r_[thresholds, np.nextafter(thresholds, np.inf), np.nextafter(thresholds, -np.inf), np.inf, -np.inf]
    X.loc[: len(edges[-5000:]) - 1, "size"] = edges[-5000:]
    table = sw.Table.from_schema(model.schema_, X)
    leaves = model.apply(X).reshape(len(X), -1) + trees.tree_starts[:-1]
    assert "BinnedTrees" in assert_kernels_match(trees, table, sum(trees.values[by_row] for by_row in leaves.T))


@pytest.mark.parametrize("layout", ["csr", "csc", "float32", "float32 reversed", "mixed"])
def test_every_kernel_reads_every_layout(layout):
    random = np.random.default_rng(0)
    X = random.choice([0, -2, -1, 1, 2, np.nan], (700, 40), p=[0.85, *[0.03] * 5]).astype(np.float32)
    X[300:310], X[500] = 0, 1
    model = sw.ForestRegressor(n_estimators=3, max_depth=6).fit(X, np.nan_to_num(X[:, :9], nan=3).sum(axis=1))
    inputs = {
        "csr": sparse.csr_array(X),
        "csc": sparse.csc_array(X),
        "float32": X,
        "float32 reversed": X[::-1].copy()[::-1],
        "mixed": {
            name: X[:, index].astype("f8" if index % 2 else "f4") for index, name in enumerate(model.schema_.names)
        },
    }
    expected = predict_naively(model.model_, sw.Table(X))
    table = sw.Table.from_schema(model.schema_, inputs[layout])
    assert assert_kernels_match(model.model_, table, expected) == ["ScanTrees", "BinnedTrees"]


def test_large_and_sparse_category_sets():
    random = np.random.default_rng(0)
    codes = random.integers(5000, size=12_000)
    X = {"code": [f"c{code}" for code in codes], "x": random.normal(size=len(codes))}
    model = sw.TreeRegressor(max_depth=9).fit(X, np.sin(codes) + X["x"])
    has_bitmap = np.diff(pack_trees(model.model_).bitmap_starts) > 0
    assert 0 < has_bitmap.sum() < len(has_bitmap)
    table = sw.Table.from_schema(model.schema_, {"code": [None, "unseen", *X["code"][2:200]], "x": X["x"][:200]})
    assert_kernels_match(model.model_, table, predict_naively(model.model_, table))


def test_repeated_small_batches_reach_the_scan():
    X = RANDOM.normal(size=(2000, 3))
    model = sw.BoostingRegressor(n_estimators=5, max_depth=6).fit(X, X.sum(axis=1))
    predictor = Predictor(model.model_)
    forms = [type(predictor._select_trees(100, False)).__name__ for _ in range(12)]
    assert (forms[0], forms[-1]) == ("NoneType", "ScanTrees")


@pytest.mark.parametrize("sign", [1, -1])
def test_chain_of_256_leaves_fits_the_stack(sign):
    X = sign * np.arange(256.0)[:, None]
    model = sw.TreeClassifier().fit(X, np.arange(256) % 2)
    assert model.get_depth() == 255
    assert assert_kernels_match(model.model_, sw.Table(X), np.eye(2)[np.arange(256) % 2])[0] == "ScanTrees"


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ">f8"])
def test_one_row_of_any_dtype_and_layout_matches_its_batch(dtype):
    X = np.where(RANDOM.random((300, 4)) < 0.2, np.nan, RANDOM.normal(size=(300, 4))).astype(dtype, order="F")
    model = sw.BoostingRegressor(n_estimators=5).fit(X, np.nan_to_num(X, nan=3).sum(axis=1, dtype=float))
    X.flags.writeable = False
    assert_array_equal(np.concatenate([model.predict(row[None]) for row in X]), model.predict(X))


def test_one_row_too_wide_for_the_stack():
    X, y = np.arange(600.0)[:, None] // 2, np.arange(600) // 2
    model = sw.TreeClassifier().fit(X, y)
    assert model.predict(X[-1:]) == [299]
