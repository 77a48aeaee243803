import numpy as np
import pytest
from numpy.testing import assert_allclose
from public_estimators import make_mixed_table
from pytest import approx
from scipy.special import softmax

import sapwood as sw

DAY = {"outlook": "sunny", "temperature": "cool", "humidity": None, "windy": True}
parametrize_numeric = pytest.mark.parametrize("numeric", ["gaussian", "bins"])


@pytest.mark.parametrize(
    ("options", "yes", "no", "p_no"),
    [
        ({"k": 0, "m": 0}, 0.015873, 0.025714, 0.6183),
        ({}, 0.017558, 0.024613, 0.5837),
        ({"prior": "class"}, 0.027565, 0.026905, 0.4939),
    ],
)
def test_weather_example_matches_manual_calculation(options, yes, no, p_no):
    model = sw.NaiveBayes(**options).fit(sw.read("tests/data/weather.csv", target="play"))
    assert model.working(DAY).products == approx([no, yes], abs=1e-6)
    assert model.predict_proba(DAY)[0, 0] == approx(p_no, abs=1e-4)
    assert all(part in str(model.working(DAY)) for part in ("(3/5)", "(2/9)", "skipped", f"{p_no:.4f}"))
    unsmoothed = model.set_params(k=0, m=0).predict_proba(DAY | {"humidity": "high"})
    assert unsmoothed[0, 0] == approx(0.7954, abs=1e-4)


def test_likelihoods_match_num():
    X, y = make_mixed_table(sw.NaiveBayes)
    model = sw.NaiveBayes().fit(X, y)
    likelihoods = np.column_stack([sw.Num(X["size"][y == label]).like(X["size"]) for label in model.classes_])
    assert_allclose(np.exp(model.evidence(X)[:, 0]), likelihoods)
    assert_allclose(softmax(model.evidence(X).sum(axis=1) + model.class_log_prior_, axis=1), model.predict_proba(X))


@parametrize_numeric
def test_row_order_and_batching_do_not_affect_model(numeric):
    X, y = make_mixed_table(sw.NaiveBayes, n_rows=30)
    expected, rows = sw.NaiveBayes(numeric=numeric).fit(X, y).predict_proba(X), X.to_dict("records")
    for order in (range(30), np.argsort(y)):
        model = sw.NaiveBayes(numeric=numeric)
        for row in order:
            model.partial_fit(rows[row], y[row])
        assert_allclose(model.predict_proba(X), expected, atol=1e-9)
    parts = [sw.NaiveBayes(numeric=numeric).fit(X[y == label], y[y == label]) for label in ("middle", "low", "high")]
    assert_allclose(parts[0].merge(parts[1]).merge(parts[2]).predict_proba(X), expected, atol=1e-9)


@parametrize_numeric
def test_forget_inverts_fit(numeric):
    X, y = make_mixed_table(sw.NaiveBayes, n_rows=200)
    model = sw.NaiveBayes(numeric=numeric).fit(X, y).forget(X[:80], y[:80])
    with pytest.raises(sw.SapwoodError, match="never learned"):
        model.forget(X, y)
    assert_allclose(
        model.predict_proba(X), sw.NaiveBayes(numeric=numeric).fit(X[80:], y[80:]).predict_proba(X), atol=1e-9
    )


def test_decay_adapts_to_drift():
    model = sw.NaiveBayes(decay=0.9).fit([{"leaf": "lobed"}] * 100, ["oak"] * 100)
    assert model.partial_fit([{"leaf": "lobed"}] * 30, ["maple"] * 30).predict({"leaf": "lobed"}) == ["maple"]


def test_scale_invariance_with_column_constant_in_one_class():
    rng, y = np.random.default_rng(0), np.arange(200) % 2
    X = np.column_stack([(y + rng.normal(0, 0.1, 200)) * 1e-6, rng.normal(0, 1e6, 200), y * rng.random(200)])
    model = sw.NaiveBayes().fit(X, y)
    assert model.score(X, y) == 1
    rescaled = X * [1e9, 1e-9, 3] + [0, 0, 100]
    assert_allclose(sw.NaiveBayes().fit(rescaled, y).predict_proba(rescaled), model.predict_proba(X), atol=1e-9)
    assert np.isfinite(model.predict_proba(np.array([[np.inf, -1e300, np.nan]]))).all()


@pytest.mark.parametrize("weights", [np.r_[1e9, np.ones(199)], np.full(200, 1e-12)])
@pytest.mark.parametrize("estimator_class", [sw.NaiveBayes, sw.NeighborsClassifier])
@pytest.mark.parametrize("dtype", [float, bool])
def test_extreme_weights(estimator_class, dtype, weights):
    y = np.arange(200) % 2
    X = {"flag": y.astype(dtype)}
    assert_allclose(estimator_class().fit(X, y, sample_weight=weights).predict_proba(X)[:, 1], y, atol=0.03)


def test_bins_outperform_gaussian_on_skewed_column():
    y = np.arange(60_000) % 2
    X = np.exp(np.random.default_rng(0).normal(3 * y, 1) ** 3 / 5)[:, None]
    assert sw.NaiveBayes(numeric="bins").fit(X, y).score(X, y) > 0.92 > sw.NaiveBayes().fit(X, y).score(X, y)


def test_bins_of_a_sampled_table_count_every_row():
    rng, n_rows = np.random.default_rng(0), 60_000
    X, y, weights = rng.normal(size=(n_rows, 3)), rng.integers(3, size=n_rows), rng.random(n_rows) + 0.5
    X[:, 1] = X[:, 1].round()
    X[1, 1] = 0.25  # The sample takes every second row, so it misses this value,
    X[::2, 2] = np.nan  # and all of this column.
    sketches = sw.NaiveBayes(numeric="bins").fit(X, y, sample_weight=weights).model_.sketches
    assert sketches[1].upper_edges.tolist() == np.unique(X[:, 1]).tolist()
    for values, sketch in zip(X.T, sketches, strict=True):
        expected, rows = np.zeros_like(sketch.counts), ~np.isnan(values)
        np.add.at(expected, (np.searchsorted(sketch.upper_edges[:-1], values[rows]), y[rows]), weights[rows])
        assert_allclose(sketch.counts, expected)
    assert len(sketches[0].upper_edges) == len(sketches[2].upper_edges) == 256


@pytest.mark.parametrize("sentinel_row", [0, 1, 7, 15, 40])
@pytest.mark.parametrize("n_single_rows", [20, 100])
def test_stream_excludes_an_early_sentinel_as_fit_does(sentinel_row, n_single_rows, tmp_path):
    y = ["b", "a", "a"] * 34
    rows = [{"x": x, "kind": f"k{x:.0f}"} for x in np.random.default_rng(0).normal(np.equal(y, "a") * 3).tolist()]
    rows[sentinel_row]["x"], model = 9999999.0, sw.NaiveBayes()
    for index in range(n_single_rows):
        model.partial_fit(rows[index], y[index])
        if index == 8:
            model.save(tmp_path / "model")
            model = sw.load(tmp_path / "model")
    model.partial_fit(rows[n_single_rows:], y[n_single_rows:])
    assert_allclose(model.predict_proba(rows), sw.NaiveBayes().fit(rows, y).predict_proba(rows))
    assert model.model_.outliers.moments[0].sum() == 1
    assert model.model_.initial_rows is None
