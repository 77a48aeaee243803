"""Skipping columns, on tables that a lower MIN_VALUES_TO_SKIP_COLUMNS makes large enough."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from partitions import assert_identical
from sklearn.base import clone

import sapwood as sw
from sapwood.boosting import state
from sapwood.trees.ensemble import LEAF

COLUMN_COUNT = 60  # Two blocks, in which some bytes hold several columns.


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(state, "MIN_VALUES_TO_SKIP_COLUMNS", 0)


def make_table(seed=0):
    random = np.random.default_rng(seed)
    X = random.integers(0, np.resize([2, 100, 50, 200, 4], COLUMN_COUNT), (10_000, COLUMN_COUNT)) + 0.0
    return X, ((X - X.mean(axis=0)) / X.std(axis=0)) @ np.resize([0.02, 1, 0.1, 0, 0.3, 0, 0], COLUMN_COUNT)


def test_trees_use_the_columns_of_a_reference_and_count_their_rows():
    X, y = make_table()
    model = sw.BoostingRegressor(n_estimators=16, n_jobs=3).fit(X, y)
    trees, usage, skipped_counts = model.model_, np.zeros(COLUMN_COUNT), []
    for round_index, (root, stop) in enumerate(zip(trees.tree_starts[:-1], trees.tree_starts[1:], strict=True)):
        is_active = (usage >= 0.6 * usage.mean()) | (round_index < 6) | (round_index % 4 == 0)
        splits, masks = root + np.flatnonzero(trees.feature[root:stop] != LEAF), {0: np.ones(len(X), bool)}
        assert is_active[trees.feature[splits]].all()
        for node in splits:
            goes_left, left = X[:, trees.feature[node]] <= trees.threshold[node], trees.left[node]
            masks[left], masks[left + 1] = masks[node - root] & goes_left, masks[node - root] & ~goes_left
        assert_array_equal(trees.weight[root:stop], [masks[node].sum() for node in range(stop - root)])
        lefts = root + trees.left[splits]
        gains = np.maximum(trees.gain[splits], trees.gain[lefts] + trees.gain[lefts + 1])
        shares = np.bincount(trees.feature[splits], np.sqrt(gains), COLUMN_COUNT)
        usage = np.where(is_active, 0.8 * usage + shares / shares.sum(), usage)
        skipped_counts.append(np.count_nonzero(~is_active))
    assert max(skipped_counts) > COLUMN_COUNT / 2
    assert_identical(model.model_, clone(model).set_params(n_jobs=1).fit(X, y).model_)


def test_skipping_keeps_the_test_loss(monkeypatch):
    (X, y), (test_X, test_y) = make_table(), make_table(1)
    noise, model = np.random.default_rng(2).normal(size=(2, len(y))) * 2, sw.BoostingRegressor(n_estimators=60)
    actual = np.std(clone(model).fit(X, y + noise[0]).predict(test_X) - test_y - noise[1])
    monkeypatch.setattr(state, "MIN_VALUES_TO_SKIP_COLUMNS", np.inf)
    expected = np.std(model.fit(X, y + noise[0]).predict(test_X) - test_y - noise[1])
    assert expected != actual < 1.003 * expected


@pytest.mark.parametrize(
    "params", [{"max_depth": 5}, {"max_features": 0.9}, {"splitter": "random"}, {"interaction_constraints": [[0, 1]]}]
)
def test_small_or_restricted_trees_skip_no_columns(monkeypatch, params):
    X, y = make_table()
    model = sw.BoostingRegressor(n_estimators=8, **params)
    actual = clone(model).fit(X, y)
    monkeypatch.setattr(state, "MIN_VALUES_TO_SKIP_COLUMNS", np.inf)
    assert_identical(actual, model.fit(X, y))
