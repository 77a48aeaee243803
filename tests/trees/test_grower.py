"""The grower against an exhaustive search of every node, and against scikit-learn."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import tree as sklearn_tree

import sapwood as sw
from sapwood.trees.ensemble import LEAF

CLASSIFICATION_CRITERIA = ["gini", "entropy", "misclassification"]
REGRESSION_CRITERIA = ["squared_error", "absolute_error", "poisson"]


def compute_cost(criterion, y, weights):
    """Impurity times weight."""
    if criterion in CLASSIFICATION_CRITERIA:
        fractions = np.bincount(y, weights) / weights.sum()
        fractions = fractions[fractions > 0]
        impurities = [1 - fractions @ fractions, -fractions @ np.log2(fractions), 1 - fractions.max()]
        return weights.sum() * impurities[CLASSIFICATION_CRITERIA.index(criterion)]
    if criterion == "absolute_error":
        return np.mean([(np.abs(each - each[:, None]) @ weights).min() for each in y.T])
    mean = weights @ y / weights.sum()
    return np.mean(weights @ ((y - mean) ** 2 if criterion == "squared_error" else y * np.log(y / mean)))


def iter_splits(column):
    is_missing = column.isna().to_numpy()
    if column.dtype.kind == "f":
        for value in column.dropna().unique():
            yield (column <= value).to_numpy()
            if is_missing.any():
                yield (column <= value).to_numpy() | is_missing
        return
    categories = column.dropna().unique()
    for size in range(1, len(categories) + 1):
        yield from (column.isin(subset).to_numpy() for subset in combinations(categories, size))


def make_mixed_table(criterion, width, n_rows):
    random = np.random.default_rng(width)
    X = pd.DataFrame(
        {
            "many": random.normal(size=n_rows),
            "some": random.integers(30, size=n_rows) * 1.0,
            "few": random.integers(3, size=n_rows) * 1.0,
            "tree": random.choice(["ash", "elm", "oak", "yew"], n_rows),
        }
    )
    signal = (X["many"] + X["some"] / 15 + X["few"] + (X["tree"] == "elm")).to_numpy()[:, None]
    y = np.exp((signal + random.normal(size=(n_rows, width))) / 3)
    if criterion in CLASSIFICATION_CRITERIA:
        y = pd.qcut(y[:, 0], width + 1, labels=False)
    X = X.drop(columns="tree") if criterion == "absolute_error" or (width > 1 and y.ndim == 2) else X
    return X.mask(random.random(X.shape) < 0.1), y, random.uniform(0.5, 2, n_rows)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("criterion", CLASSIFICATION_CRITERIA + REGRESSION_CRITERIA)
def test_every_node_takes_the_best_split_and_matches_a_recount(criterion, width):
    X, y, weights = make_mixed_table(criterion, width, 320)
    estimator_class, min_leaf = sw.TreeClassifier if criterion in CLASSIFICATION_CRITERIA else sw.TreeRegressor, width
    model = estimator_class(criterion=criterion, min_samples_leaf=min_leaf, max_leaf_nodes=16).fit(X, y, weights)
    tree, visits = model.model_, model.decision_path(X).toarray().astype(bool)
    tree.validate(model.schema_, tree.values.shape[1])
    assert_allclose(tree.weight, weights @ visits)
    assert model.get_n_leaves() == 16
    for node in np.flatnonzero(tree.feature != LEAF):
        node_X, node_y, node_weights = X[visits[:, node]], y[visits[:, node]], weights[visits[:, node]]

        def compute_gain(left, node_y=node_y, node_weights=node_weights):
            sides = sum(compute_cost(criterion, node_y[side], node_weights[side]) for side in (left, ~left))
            return compute_cost(criterion, node_y, node_weights) - sides

        splits = [
            left
            for name in node_X
            for left in iter_splits(node_X[name])
            if min_leaf <= left.sum() <= len(left) - min_leaf
        ]
        assert tree.gain[node] == pytest.approx(max(map(compute_gain, splits)), abs=1e-6)
        assert tree.gain[node] == pytest.approx(compute_gain(visits[visits[:, node], tree.left[node]]), abs=1e-6)


@pytest.mark.parametrize(
    "limit",
    [
        {"max_depth": 4},
        {"min_samples_split": 0.1},
        {"max_leaf_nodes": 20},
        {"min_impurity_decrease": 0.004},
        {"min_weight_fraction_leaf": 0.05},
        {"ccp_alpha": 0.004},
    ],
    ids=lambda limit: next(iter(limit)),
)
@pytest.mark.parametrize("criterion", ["gini", "entropy", *REGRESSION_CRITERIA])
def test_splits_are_scikit_learns(criterion, limit):
    random = np.random.default_rng(1)
    X, X_test = random.normal(size=(2, 900, 4)).astype(np.float32)
    y, weights = np.exp((X[:, 0] * X[:, 1] + X[:, 2] + random.normal(size=900)) / 3), random.uniform(1, 2, 900)
    task, y = ("Regressor", y) if criterion in REGRESSION_CRITERIA else ("Classifier", np.digitize(y, [0.8, 1.3]))
    params = {"criterion": criterion, "min_samples_leaf": 12, **limit}  # In smaller nodes, gains tie.
    actual = getattr(sw, f"Tree{task}")(**params).fit(X, y, weights)
    expected = getattr(sklearn_tree, f"DecisionTree{task}")(**params).fit(X, y, weights)
    is_split, is_expected_split = actual.model_.feature != LEAF, expected.tree_.feature >= 0
    assert_allclose(
        sorted(zip(actual.model_.feature[is_split], actual.model_.threshold[is_split], strict=True)),
        sorted(
            zip(expected.tree_.feature[is_expected_split], expected.tree_.threshold[is_expected_split], strict=True)
        ),
    )
    method = "predict" if task == "Regressor" else "predict_proba"
    assert_allclose(getattr(actual, method)(X_test), getattr(expected, method)(X_test))
    assert_allclose(actual.feature_importances_, expected.feature_importances_, atol=1e-8)


@pytest.mark.parametrize("criterion", REGRESSION_CRITERIA)
@pytest.mark.parametrize("splitter", ["best", "random"])
def test_a_full_tree_fits_every_row_with_many_categories(criterion, splitter):
    random = np.random.default_rng(0)
    codes = random.integers(700, size=3000)
    X, y = (
        {"code": [None if code < 5 else f"c{code}" for code in codes]},
        random.uniform(1, 2, 700)[codes * (codes > 4)],
    )
    model = sw.TreeRegressor(criterion=criterion, splitter=splitter).fit(X, y)
    model.model_.validate(model.schema_, 1)
    assert_array_equal(model.predict(X), y)


def test_many_categories_and_many_classes():
    codes = np.random.default_rng(0).integers(40, size=2000)
    model = sw.TreeClassifier().fit({"code": codes.astype(str)}, codes % 5)
    assert model.get_n_leaves() == 5
    assert_array_equal(model.predict({"code": codes.astype(str)}), codes % 5)


@pytest.mark.parametrize("splitter", ["best", "random"])
@pytest.mark.parametrize("max_bins", [255, 16, None])
def test_a_forests_nodes_match_a_recount(max_bins, splitter):
    X, y, weights = make_mixed_table("gini", 2, 2000)
    model = sw.ForestClassifier(n_estimators=3, bootstrap=False, shrinkage=0.0, max_bins=max_bins, splitter=splitter)
    visits, forest = model.fit(X, y, weights).decision_path(X)[0], model.model_
    forest.validate(model.schema_, 3)
    assert_allclose(forest.weight, visits.T @ weights)
    assert_allclose(3 * forest.values * forest.weight[:, None], visits.T @ (np.eye(3)[y] * weights[:, None]))


def test_column_major_and_row_major_keys_agree():
    random = np.random.default_rng(0)
    X = random.integers(400, size=(30_000, 20)).astype(np.float32)
    y = (X[:, 3] + X[:, 17] + random.normal(0, 30, len(X)) > 400).astype(int)
    assert sw.TreeClassifier().fit(X, y).score(X, y) == 1
    assert sw.ForestClassifier(n_estimators=1, bootstrap=False, shrinkage=0.0).fit(X, y).score(X, y) == 1


def test_category_split_among_many_classes_isolates_the_heaviest():
    rng = np.random.default_rng(0)
    codes = rng.integers(200, size=4000)
    y = np.where(codes % 3 == 0, 99, rng.integers(99, size=len(codes)))
    model = sw.TreeClassifier(max_depth=1).fit(pd.DataFrame({"code": pd.Categorical(codes)}), y)
    assert model.model_.values[1:, 99].tolist() in ([0, 1], [1, 0])


@pytest.mark.parametrize("seed", range(10))
def test_category_split_among_many_classes_is_the_best_prefix_of_any_order(seed):
    rng = np.random.default_rng(seed)
    codes, y, weights = np.arange(900) % 150, rng.permutation(900) % 60, rng.uniform(0.5, 2, 900)
    counts = np.zeros((150, 60))
    np.add.at(counts, (codes, y), weights)
    totals = counts.sum(axis=0)

    def compute_score(left):
        return sum((side**2).sum(axis=-1) / side.sum(axis=-1) for side in (left, totals - left))

    orders = [np.argsort(counts[:, label] / counts.sum(axis=1), kind="stable") for label in np.argsort(-totals)[:32]]
    # Categories without the class tie in an order, so only the prefixes that hold all of them are defined.
    starts = [np.count_nonzero(counts[:, label] == 0) - 1 for label in np.argsort(-totals)[:32]]
    prefixes = [counts[order].cumsum(axis=0)[start:-1] for order, start in zip(orders, starts, strict=True)]
    model = sw.TreeClassifier(max_depth=1, categorical=["code"]).fit({"code": codes}, y, sample_weight=weights)
    probabilities = model.predict_proba({"code": np.arange(150)})
    actual = compute_score(counts[(probabilities == probabilities[0]).all(axis=1)].sum(axis=0))
    assert actual >= max(compute_score(prefix).max() for prefix in prefixes) * (1 - 1e-12)
