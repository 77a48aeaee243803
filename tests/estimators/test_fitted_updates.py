"""Continuing, forgetting and changing parameters once a model has been fitted."""

from dataclasses import replace

import dask.array
import numpy as np
import pytest
from msgspec import UNSET, structs
from numpy.testing import assert_allclose, assert_array_equal

import sapwood as sw
from sapwood.cli.main import main
from sapwood.serialization.ensemble_records import EnsembleRecord, NodesRecord

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 2))
LABELS = X[:, 0] > 0


@pytest.mark.parametrize("n_categories", [3, 400])
def test_continued_booster_learns_new_categories(n_categories, tmp_path):
    old, new = [f"m{row % n_categories}" for row in range(4000)], ["m0", "a", "z"] * 100
    model = sw.BoostingRegressor(n_estimators=20, warm_start=True).fit({"c": old}, np.arange(4000) % n_categories % 2)
    before = model.predict({"c": new})
    model.set_params(n_estimators=150).fit({"c": new}, [0, 100, 10] * 100).save(tmp_path / "model")
    assert_allclose(sw.load(tmp_path / "model").predict({"c": new[:3]}), [0, 100, 10], atol=0.5)
    assert_allclose(list(model.staged_predict({"c": new}))[19], before)


@pytest.mark.parametrize("estimator", [sw.BoostingClassifier, sw.ForestClassifier])
def test_warm_start_must_add_trees_and_marks_fingerprint_partial(estimator):
    model = estimator(n_estimators=3, warm_start=True).fit(X, LABELS)
    with pytest.raises(sw.SapwoodError, match="n_estimators above the 3"):
        model.fit(X + 1, LABELS)
    model = estimator(n_estimators=3, warm_start=True).fit(X, LABELS)
    assert model.set_params(n_estimators=5).fit(X + 1, LABELS).footprint_.is_partial


def test_the_command_fits_all_rows_even_with_a_warm_start(tmp_path):
    settings = ["--set", "n_estimators=2", "--set", "warm_start=True", "--output", str(tmp_path / "model")]
    main(["fit", "examples/penguins.csv", "--target", "species", *settings])
    assert sw.load(tmp_path / "model").model_.weight[0] == 344


def test_quantiles_keep_the_names_of_the_fit(tmp_path):
    model = sw.BoostingRegressor(n_estimators=2, loss="quantile", quantile=[0.1, 0.9]).fit(X, X[:, 0])
    assert "quantile 0.9" in model.to_text(tree=1)
    assert model.set_params(quantile=[0.2, 0.8]).output_names_ == ["0.1", "0.9"]
    with pytest.raises(sw.SapwoodError, match="changed after the fit"):
        model.save(tmp_path / "model")


def test_loaded_model_with_custom_loss_saves_again(tmp_path):
    model = sw.BoostingRegressor(n_estimators=2, loss=lambda y, scores: (scores - y, np.ones_like(scores))).fit(
        X, X[:, 0]
    )
    model.save(tmp_path / "first")
    sw.load(tmp_path / "first").save(tmp_path / "second")
    assert_array_equal(sw.load(tmp_path / "second").predict(X), model.predict(X))


def test_invalid_parameters_are_rejected_on_every_call():
    with pytest.raises(sw.SapwoodError, match="k must"):
        sw.NaiveBayes().fit(X, LABELS).set_params(k=-5).predict(X)
    tree = sw.StreamingTreeClassifier().fit(X, LABELS).set_params(max_megabytes=1e-9)
    for _ in range(2):
        with pytest.raises(sw.SapwoodError, match="max_megabytes"):
            tree.partial_fit(X, LABELS)


def test_forget_rejects_outlier_after_variance_is_lost_to_rounding():
    model = sw.NaiveBayes().fit(X, LABELS)
    before = model.predict_proba(X)
    model.partial_fit([[1e3, 0.0]], [True]).forget([[1e3, 0.0]], [True])
    assert_allclose(model.predict_proba(X), before, atol=1e-8)
    model.partial_fit([[1e8, 0.0]], [True]).forget([[1e8, 0.0]], [True])  # Accumulated separately, as an outlier.
    assert_allclose(model.predict_proba(X), before, atol=1e-8)
    model = sw.NaiveBayes().partial_fit([[1e8, 0.0]], [True]).partial_fit(X, LABELS).forget([[1e8, 0.0]], [True])
    assert_allclose(model.predict_proba(X), before, atol=1e-8)
    first_rows = [[1e8, 0.0], *[[np.nan, 0.0]] * 40]  # The column has too few values for an outlier to be detected.
    model = sw.NaiveBayes().partial_fit(first_rows, [True] * 41).partial_fit(X, LABELS)
    with pytest.raises(sw.SapwoodError, match="lost to rounding"):
        model.forget([[1e8, 0.0]], [True])


def test_lazy_predictions_use_state_at_call_time():
    model = sw.NaiveBayes().fit(X, LABELS)
    before, lazy = model.predict_proba(X), model.predict_proba(dask.array.from_array(X))
    for _ in range(50):
        model.partial_fit({"x0": -3.0, "x1": 0.0}, True)
    assert_array_equal(lazy.compute(), before)


def test_a_window_keeps_the_latest_rows_by_time():
    table = sw.Table({"day": np.arange(200)[::-1], "is_new": np.arange(200) < 100}, target="is_new", time="day")
    assert sw.NaiveBayes(window=50).fit(table).class_count_[0] == 0


def test_decay_applies_to_initial_rows_and_unvisited_leaves():
    means = sw.KMeans(n_clusters=1, decay=0.5)
    for value in [0.0] * 14 + [10.0] * 18:
        means.partial_fit({"x": value})
    assert means.centers_[0]["x"] == pytest.approx(10, abs=0.01)
    tree = sw.StreamingTreeRegressor(decay=0.99).fit(X, 10.0 * LABELS).partial_fit(np.ones((5000, 2)), [10.0] * 5000)
    assert tree.model_.values[0, 0] == pytest.approx(10, abs=0.01)


def test_cost_ties_are_independent_of_batch_size():
    model = sw.TreeClassifier(costs={(0, 1): 1.0}).fit(X, np.arange(200) % 10)
    probabilities = RANDOM.multinomial(10, [0.1] * 10, 500) / 10
    assert model.decide(probabilities).tolist() == [model.decide(row[None])[0] for row in probabilities]


def test_a_printed_leaf_shows_the_decision():
    model = sw.TreeClassifier(positive="yes", threshold=0.2).fit({"x": [1] * 10}, ["no"] * 7 + ["yes"] * 3)
    assert "yes (30%)" in model.to_text()


@pytest.mark.parametrize("fault", ["order", "leaf", "features"])
def test_inconsistent_ensemble_is_rejected_at_load(fault, tmp_path, monkeypatch):
    categories = np.array(list("abcdefgh"))[np.arange(80) % 8]
    model = sw.TreeRegressor().fit({"c": categories, "unused": np.zeros(80)}, np.arange(80) % 2)
    trees = model.model_
    features = replace(trees.features, is_column_categorical=np.ones(2, bool))
    changes = {
        "order": {"set_categories": trees.set_categories[::-1].copy()},
        "leaf": {"category_set": trees.category_set.clip(0)},
        "features": {"features": features},
    }
    model.model_ = replace(trees, **changes[fault])
    monkeypatch.setattr(sw.TreeRegressor, "_find_used_categories", lambda _: np.ones(8, bool))  # It needs valid trees.
    if fault == "leaf":  # Only the layout of format 1 stores a set for each node.
        record = EnsembleRecord.encode(trees)
        fields = {name: getattr(trees, name) for name in NodesRecord.__struct_fields__ if name != "set_index"}
        nodes = NodesRecord(**fields, set_index=model.model_.category_set)
        monkeypatch.setattr(
            EnsembleRecord, "encode", lambda _: structs.replace(record, nodes=nodes, packed_nodes=UNSET)
        )
    model.save(tmp_path / "model")
    with pytest.raises(sw.ModelFileError, match="sets do not match" if fault == "leaf" else None):
        sw.load(tmp_path / "model")
