"""The vector grower against an exhaustive search of every node."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sapwood as sw
from sapwood.runtime.jit import kernel
from sapwood.runtime.simd import LANES
from sapwood.trees.cart import builder
from sapwood.trees.cart.state import draw_bag
from sapwood.trees.cart.vector.sorting import BLOCK, MAX_BLOCKS, sort_lanes
from sapwood.trees.ensemble import LEAF

ROW_COUNT = 700


@pytest.fixture(autouse=True)
def forbid_general_grower(monkeypatch):
    monkeypatch.delattr(builder, "grow_nodes")


def make_table(class_count):
    """Every value has a bin of its own, and there are more columns than lanes."""
    random = np.random.default_rng(class_count)
    X = pd.DataFrame(
        {f"x{size}": random.integers(size, size=ROW_COUNT) * 1.0 for size in (2, 3, 5, 9, 17, 30, 60, 250)}
    )
    X["constant"] = 1.0
    X["tree"] = random.choice([f"tree {index}" for index in range(32)], ROW_COUNT)
    y = X["x3"] + X["x250"] / 100 + X["tree"].str.len() + random.normal(size=ROW_COUNT)
    X = X.mask((random.random(X.shape) < 0.1) & (np.arange(X.shape[1]) % 2 == 1))
    if class_count > 2:  # The search of a categorical column is then not exhaustive.
        X = X.drop(columns="tree")
    return X, pd.qcut(y, class_count, labels=False).to_numpy() if class_count else y.to_numpy() + 1e6


def list_splits(X, targets, weights):
    """Return candidates x rows. The best set of categories is a prefix in order of their means."""
    splits = []
    for _, column in X.items():
        if column.dtype.kind != "f":
            codes = pd.factorize(column, use_na_sentinel=False)[0]
            means = np.bincount(codes, weights * targets[:, 0]) / np.bincount(codes, weights)
            column = means.argsort().argsort()[codes]
        values = np.asarray(column, float)
        is_below = values <= np.unique(values)[:, None]
        splits += [is_below, is_below | np.isnan(values)]
    return np.vstack(splits)


def compute_gains(splits, targets, weights):
    centered = targets - np.average(targets, axis=0, weights=weights)
    left_weights = splits @ weights
    squares = np.square(splits @ (centered * weights[:, None])).sum(axis=1)
    return squares * weights.sum() / (left_weights * (weights.sum() - left_weights))


@pytest.mark.parametrize("limits", [{}, {"min_samples_leaf": 7}, {"min_weight_fraction_leaf": 0.03}], ids=str)
@pytest.mark.parametrize("class_count", [0, 2, 5])
def test_every_node_takes_the_best_split_and_matches_a_recount(class_count, limits):
    X, y = make_table(class_count)
    X = X.drop(columns="tree", errors="ignore") if limits else X  # Under a limit, the best set need not be a prefix.
    estimator_class = sw.ForestClassifier if class_count else sw.ForestRegressor
    model = estimator_class(n_estimators=1, max_features=None, shrinkage=0.0, random_state=3, **limits).fit(X, y)
    tree, draws = model.model_, np.zeros(ROW_COUNT + 1, np.int32)
    tree.validate(model.schema_, max(1, class_count))
    draw_bag(3, 0, ROW_COUNT, 1, draws)
    weights, targets = draws[:-1] * 1.0, np.eye(class_count)[y] if class_count else y[:, None]
    visits = model.decision_path(X)[0].toarray().astype(bool) & (weights > 0)[:, None]
    assert_array_equal(tree.weight, weights @ visits)
    assert_allclose(tree.values, visits.T @ (targets * weights[:, None]) / tree.weight[:, None], rtol=1e-13)
    min_rows, min_weight = limits.get("min_samples_leaf", 1), limits.get("min_weight_fraction_leaf", 0) * ROW_COUNT
    for node, is_member in enumerate(visits.T):
        node_targets, node_weights = targets[is_member], weights[is_member]
        if not np.ptp(node_targets, axis=0).any():
            assert tree.feature[node] == LEAF
            continue
        splits = list_splits(X[is_member], node_targets, node_weights)
        for _ in range(2):
            splits = ~splits[(splits.sum(axis=1) >= min_rows) & (splits @ node_weights >= min_weight)]
        assert (tree.feature[node] != LEAF) == (len(splits) > 0)
        if len(splits):
            actual = compute_gains(visits[is_member, tree.left[node]][None], node_targets, node_weights)[0]
            expected = compute_gains(splits, node_targets, node_weights).max()
            assert actual == pytest.approx(expected, rel=1e-5 if class_count else 1e-3)


def test_gains_are_the_decrease_in_squared_error(monkeypatch):
    monkeypatch.setattr("sapwood.estimators.forest.rescale_gains", lambda *_: None)
    X, y = make_table(0)
    model = sw.ForestRegressor(n_estimators=1, bootstrap=False, shrinkage=0.0).fit(X, y, np.full(ROW_COUNT, 0.3))
    assert_allclose(model.predict(X), y, rtol=1e-15)
    assert model.model_.gain.sum() == pytest.approx(0.3 * ROW_COUNT * y.var())


def test_categories_of_many_classes_are_separated():
    codes = np.random.default_rng(0).integers(30, size=2000)
    X = {"code": [f"c{code}" if code else None for code in codes]}
    model = sw.ForestClassifier(n_estimators=1, bootstrap=False, shrinkage=0.0, min_samples_leaf=2).fit(X, codes % 7)
    assert_array_equal(model.predict_proba(X), np.eye(7)[codes % 7])


def test_an_outlier_does_not_hide_the_signal():
    x = np.random.default_rng(0).integers(200, size=5000) * 1.0
    y = np.where(x == 0, 1e15, x > 120)
    model = sw.ForestRegressor(n_estimators=1, bootstrap=False, shrinkage=0.0).fit(x[:, None], y)
    assert model.model_.threshold[model.model_.feature != LEAF].tolist() == [0.5, 120.5]


@kernel
def sort_vectors(entries, vector_count):
    sort_lanes(entries, vector_count)


def test_the_network_sorts_every_size():
    random = np.random.default_rng(0)
    for size in range(1, MAX_BLOCKS * BLOCK + 1):
        entries = np.full((size + BLOCK, LANES), 2**31 - 1, np.int32)
        entries[:size] = random.integers(1000, size=(size, LANES))
        expected = np.sort(entries, axis=0)
        sort_vectors(entries, size)
        assert_array_equal(entries, expected)


def test_wide_values_are_moved_whole():
    """Each tree's values are several of `move_array`'s steps, and its buffer is used again."""
    y = np.arange(1200) % 600
    X = np.column_stack(np.divmod(y, 200)) * 1.0
    model = sw.ForestClassifier(n_estimators=4, bootstrap=False, shrinkage=0.0, n_jobs=2).fit(X, y)
    assert_array_equal(model.predict_proba(X), np.eye(600)[y])
    assert_allclose(model.model_.values.sum(axis=1), 1 / 4)
