import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

import sapwood as sw
from sapwood.trees.bagging import make_bags


def make_noisy_data(n_rows=600, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, 6))
    return X, X[:, 0] + X[:, 1] * X[:, 2] + random.normal(size=n_rows)


def predict_by_tree(model, X):
    forest = model.model_
    return forest.values[model.apply(X) + forest.tree_starts[:-1]] * forest.n_trees


def test_as_accurate_as_scikit_learn_at_its_settings():
    (X, y), test = make_noisy_data(2000), make_noisy_data(2000, seed=1)
    ours = sw.ForestRegressor(n_estimators=40, max_features=2, shrinkage=0.0).fit(X, y)
    assert ours.score(*test) > RandomForestRegressor(40, max_features=2, random_state=0).fit(X, y).score(*test) - 0.02
    assert set(np.argsort(ours.feature_importances_)[3:]) == {0, 1, 2}
    assert sw.ForestRegressor(splitter="random", bootstrap=False).fit(X, y).score(*test) > 0.55


def test_bagging_every_row_and_column_gives_the_tree():
    X, y = make_noisy_data()
    forest = sw.ForestRegressor(n_estimators=2, bootstrap=False, max_features=None, max_bins=None, shrinkage=0.0)
    new, tree = make_noisy_data(seed=1)[0], sw.TreeRegressor(min_samples_leaf=15).fit(X, y)
    assert_allclose(forest.set_params(min_samples_leaf=15).fit(X, y).predict(new), tree.predict(new))


@pytest.mark.parametrize(("bootstrap", "max_samples", "drawn"), [(True, None, 600), (True, 50, 50), (False, 0.5, 300)])
def test_each_tree_draws_max_samples_rows(bootstrap, max_samples, drawn):
    forest = (
        sw.ForestRegressor(n_estimators=5, bootstrap=bootstrap, max_samples=max_samples).fit(*make_noisy_data()).model_
    )
    assert_array_equal(forest.weight[forest.tree_starts[:-1]], drawn)
    assert bootstrap or (np.diff(forest.tree_starts) >= 2 * drawn - 9).all()


def test_hard_voting_counts_votes():
    X, y = make_noisy_data()
    settings = {"n_estimators": 7, "max_depth": 3, "shrinkage": 0.0}
    votes = predict_by_tree(sw.ForestClassifier(**settings).fit(X, y > 0), X).argmax(axis=2)
    assert_allclose(sw.ForestClassifier(**settings, voting="hard").fit(X, y > 0).predict_proba(X)[:, 1], votes.mean(1))


def test_out_of_bag_predictions_come_from_the_trees_that_lack_the_row():
    X, y = make_noisy_data()
    model = sw.ForestRegressor(n_estimators=30, oob_score=True).fit(X, y)
    is_out = make_bags(sw.Table(X), 1.0, True).mark_out_of_bag(0, range(30), np.arange(600)).T
    assert_allclose(model.oob_prediction_, np.average(predict_by_tree(model, X)[..., 0], axis=1, weights=is_out))
    assert model.oob_score_ == pytest.approx(model.score(*make_noisy_data(5000, seed=1)), abs=0.1)


def test_out_of_bag_predictions_follow_input_row_order():
    X, y = make_noisy_data()
    model = sw.ForestClassifier(oob_score=True).fit(X, y > 0, sample_weight=np.arange(600) != 5)
    assert np.flatnonzero(np.isnan(model.oob_decision_function_[:, 0])).tolist() == [5]
    assert 0.65 < model.oob_score_ < 0.8


def test_out_of_bag_score_follows_groups_and_is_rejected_with_time():
    random = np.random.default_rng(0)
    person = np.arange(600) // 6
    rows = {"height": random.random(100)[person], "person": person, "y": random.normal(size=100)[person]}
    model = sw.ForestRegressor(oob_score=True)
    assert model.fit(sw.Table(rows, target="y", ignore="person")).oob_score_ > 0.9
    assert model.fit(sw.Table(rows, target="y", groups="person")).oob_score_ < 0.1
    with pytest.raises(sw.SapwoodError, match="ordered by 'person'"):
        model.fit(sw.Table(rows, target="y", time="person"))
    assert sw.ForestRegressor().fit(sw.Table(rows, target="y", time="person")).shrinkage_ > 0
    with pytest.raises(sw.SapwoodError, match="none is out of the bag"):
        sw.ForestRegressor(oob_score=True, bootstrap=False).fit(*make_noisy_data())


def test_high_cardinality_column_is_learned_without_target_leak():
    random = np.random.default_rng(0)
    codes = random.integers(400, size=2000)
    X, model = {"shop": codes.astype(str)}, sw.ForestRegressor(oob_score=True)
    assert model.fit(X, random.normal(size=2000)).oob_score_ < 0.05
    assert model.fit(X, random.normal(size=400)[codes]).oob_score_ > 0.8


def test_shrinkage_follows_its_formula():
    X, y = make_noisy_data()
    unshrunk = sw.ForestRegressor(n_estimators=3, shrinkage=0.0).fit(X, y).model_
    expected = unshrunk.values.copy()
    for node, parent in enumerate(unshrunk.compute_parents()):
        expected[node] = expected[parent] + (unshrunk.values[node] - unshrunk.values[parent]) / (
            1 + 7 / unshrunk.weight[parent]
        )
    assert_allclose(sw.ForestRegressor(n_estimators=3, shrinkage=7).fit(X, y).model_.values, expected, atol=1e-12)


def test_noise_is_shrunk_and_signal_is_not():
    X, y = make_noisy_data()
    assert sw.ForestClassifier().fit(X[:, 3:], y > 0).shrinkage_ >= 50
    assert sw.ForestClassifier().fit(X, X[:, 0] > 0).shrinkage_ <= 1


def test_a_warm_start_gives_the_forest_of_one_fit():
    X, y = make_noisy_data()
    model = sw.ForestRegressor(n_estimators=10, warm_start=True, oob_score=True).fit(X, y)
    single_fit = sw.ForestRegressor(n_estimators=25, shrinkage=model.shrinkage_, oob_score=True).fit(X, y)
    assert_allclose(model.set_params(n_estimators=25).fit(X, y).predict(X), single_fit.predict(X))
    assert model.oob_score_ == pytest.approx(single_fit.oob_score_)
    for n_trees, rows, cause in [
        (5, (X, y), "only adds"),
        (30, (X[:, :3], y), "columns"),
        (30, make_noisy_data(seed=1), "rows"),
    ]:
        with pytest.raises(sw.SapwoodError, match=cause):
            model.set_params(n_estimators=n_trees).fit(*rows)
        assert_allclose(model.predict(X), single_fit.predict(X))


def test_a_saved_forest_is_small_and_exact(tmp_path):
    X, y = make_noisy_data(5000)
    model = sw.ForestClassifier(n_estimators=10, shrinkage=0.0).fit(X, y > 0)
    model.save(tmp_path / "forest")
    assert 5 * (tmp_path / "forest").stat().st_size < len(pickle.dumps(RandomForestClassifier(10).fit(X, y > 0)))
    for name, array in vars(sw.load(tmp_path / "forest").model_).items():
        if isinstance(array, np.ndarray):
            assert_array_equal(array, getattr(model.model_, name), strict=True)


@pytest.mark.parametrize("class_count", [2, 3])
def test_oob_score_matches_held_out_score_with_rare_categories(class_count):
    random = np.random.default_rng(0)
    X = {name: random.integers(1000, size=4000).astype(str).astype(object) + " id" for name in "abc"}
    y = random.integers(class_count, size=4000)
    model = sw.ForestClassifier(n_estimators=30, oob_score=True).fit({name: X[name][:2000] for name in X}, y[:2000])
    assert model.oob_score_ == pytest.approx(model.score({name: X[name][2000:] for name in X}, y[2000:]), abs=0.04)
    assert model.shrinkage_ >= 50


def test_warm_start_keeps_the_calendar_parts_of_earlier_trees():
    hours = np.arange(2000) * 7
    dates, y = np.datetime64("2024-01-01T00", "us") + hours * np.timedelta64(1, "h"), hours // 24 % 7 * 1.0
    model = sw.ForestRegressor(n_estimators=3, warm_start=True).fit({"date": dates}, y)
    expected = model.apply({"date": dates})
    model.set_params(n_estimators=4).fit({"date": dates[:300]}, y[:300])  # Too short a span for a month feature.
    np.testing.assert_array_equal(model.apply({"date": dates})[:, :3], expected)
