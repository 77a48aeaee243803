"""The split sample and the leaf scan, on tables that a lower SAMPLE_ROWS_PER_LEAF makes large enough."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from partitions import assert_identical
from sklearn.base import clone

import sapwood as sw
from sapwood.boosting import booster, leaf_scan, state
from sapwood.trees.ensemble import LEAF

ROW_COUNT = 40_000


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(state, "SAMPLE_ROWS_PER_LEAF", 1000)


def make_table(noise=5.0, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(ROW_COUNT, 5))
    y = X[:, 0] + np.abs(X[:, 1]) + noise * random.normal(size=ROW_COUNT)
    X[:, ::2][random.random((ROW_COUNT, 3)) < 0.1] = np.nan
    return X, y


def iterate_nodes(trees, X):
    """Yield each node's index, the first node of its tree, and a mask of its rows."""
    for root, stop in zip(trees.tree_starts[:-1], trees.tree_starts[1:], strict=True):
        masks = {root: np.ones(len(X), bool)}
        for node in range(root, stop):
            if trees.feature[node] != LEAF:
                column, left = X[:, trees.feature[node]], root + trees.left[node]
                goes_left = np.where(np.isnan(column), trees.missing_go_left[node], column <= trees.threshold[node])
                masks[left], masks[left + 1] = masks[node] & goes_left, masks[node] & ~goes_left
            yield node, root, masks


def test_values_counts_gains_and_constraints_are_those_of_all_rows(boosters):
    X, y = make_table()
    weights = np.tile([1, 0.5, 1, 2], ROW_COUNT // 4)
    X[:, 3] = np.arange(ROW_COUNT) < 10
    weights[:10], y[:10] = 0.01, 120  # These rows are too light for a leaf, but a sample can overestimate them.
    model = sw.BoostingRegressor(
        n_estimators=20, max_depth=3, min_child_weight=0.11, min_samples_leaf=2, l2_regularization=0
    )
    trees = model.fit(X, y, weights).model_
    assert boosters[0].status["sample_fraction"] < 0.7
    assert boosters[0].status["n_rejections"] > 0
    predictions = np.full(ROW_COUNT, trees.base[0])

    def compute_score(mask):
        return residuals[mask].sum() ** 2 / weights[mask].sum()

    for node, root, masks in iterate_nodes(trees, X):
        if node == root:
            residuals = (y - predictions) * weights
        mask, left = masks[node], root + trees.left[node]
        assert trees.weight[node] == mask.sum() >= 2
        assert weights[mask].sum() >= 0.11
        assert trees.values[node, 0] == pytest.approx(0.1 * residuals[mask].sum() / weights[mask].sum(), abs=1e-6)
        if trees.feature[node] == LEAF:
            predictions[mask] += trees.values[node, 0]
        elif root > 0:  # The first tree has no sample, so its gains are those of rounded gradients.
            gain = compute_score(masks[left]) + compute_score(masks[left + 1]) - compute_score(mask)
            gain_unit = 0.1 * (2 - 0.1) / boosters[0].data.objective.gradient_unit ** 2
            assert trees.gain[node] == pytest.approx(max(gain, 0) * gain_unit, rel=1e-3, abs=1e-6)


def test_sample_keeps_rare_informative_rows_and_the_test_loss(boosters, monkeypatch):
    (X, y), (test_X, test_y) = make_table(), make_table(seed=1)
    for table, target in (X, y), (test_X, test_y):
        table[:, 3] = np.arange(ROW_COUNT) % 4000 == 0
        target += 40 * table[:, 3]
    model = sw.BoostingRegressor(n_estimators=60, max_depth=3)
    sampled = clone(model).fit(X, y).predict(test_X)
    monkeypatch.setattr(state, "MAX_SAMPLE_FRACTION", 0)
    unsampled = clone(model).fit(X, y).predict(test_X)
    assert [each.status["sample_fraction"] < 0.3 for each in boosters] == [True, False]
    assert np.std(sampled - test_y) == pytest.approx(np.std(unsampled - test_y), rel=0.003)
    assert_allclose(sampled[::4000].mean(), unsampled[::4000].mean(), rtol=0.1)


@pytest.mark.parametrize(("noise", "params"), [(0, {}), (5, {"min_split_gain": 1}), (5, {"min_samples_leaf": 100})])
def test_all_rows_are_searched_with_low_noise_or_strict_constraints(monkeypatch, noise, params):
    X, y = make_table(noise)
    model = sw.BoostingRegressor(n_estimators=8, max_depth=3, **params)
    actual = clone(model).fit(X, y)
    monkeypatch.setattr(state, "MAX_SAMPLE_FRACTION", 0)
    assert_identical(actual, model.fit(X, y))


@pytest.mark.parametrize(
    "params", [{"max_depth": 3, "subsample": 0.8}, {"max_depth": 3, "loss": "absolute_error"}, {"max_leaf_nodes": 256}]
)
def test_threads_and_leaf_scan_do_not_change_model(boosters, monkeypatch, params):
    X, y = make_table()
    X[:, 3] = np.digitize(y + 20 * X[:, 3], np.arange(-40, 40)) * 37 % 81
    model = sw.BoostingRegressor(n_estimators=6, categorical=[3], **params)
    expected = clone(model).set_params(n_jobs=3).fit(X, y).model_
    monkeypatch.setattr(booster, "can_scan_leaves", lambda *_: False)
    actual = model.set_params(n_jobs=1).fit(X, y).model_
    assert [each.settings["scans_leaves"] for each in boosters] == [True, False]
    assert np.diff(actual.tree_starts).max() == 2 * params.get("max_leaf_nodes", 8) - 1 < 2 * leaf_scan.MAX_LEAVES
    for field in ("feature", "threshold", "gain", "values", "weight"):
        assert_array_equal(getattr(actual, field), getattr(expected, field))
