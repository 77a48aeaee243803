from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from public_estimators import make_mixed_table
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

import sapwood as sw
from sapwood.cli.main import main


def make_blobs(n_rows=600, n_columns=8):
    y_true = np.arange(n_rows) % 3
    return np.random.default_rng(0).normal(8 * ((y_true[:, None] + np.arange(n_columns)) % 3)), y_true


def test_distances_match_aha_on_present_values():
    X = make_mixed_table(sw.KMeans)[0].drop(columns="planted")
    model, table = sw.KMeans(n_clusters=4, column_weights=None).fit(X), sw.Table(X)
    for row in range(25):
        present = list(X.columns[X.iloc[row].notna()])
        assert_allclose(model.transform(X)[row], [table.distance(row, center, present) for center in model.centers_])
    assert_array_equal(model.labels_, model.predict(X))


@pytest.mark.parametrize("algorithm", ["full", "mini-batch"])
def test_clusters_are_found_with_missing_values_and_noise_categories(algorithm):
    (X, y_true), rng = make_blobs(3000), np.random.default_rng(1)
    frame = pd.DataFrame(X).mask(rng.random(X.shape) < 0.3)
    frame = frame.assign(**{name: rng.choice(["a", "b"], len(X)) for name in "stuv"})
    serial, parallel = (
        sw.KMeans(n_clusters=3, algorithm=algorithm, batch_size=500, n_jobs=n).fit(frame) for n in (1, 2)
    )
    assert adjusted_rand_score(y_true, serial.labels_) > 0.99
    assert serial.centers_ == parallel.centers_


def test_too_few_distinct_rows_warns():
    with pytest.warns(ConvergenceWarning, match="only 2 clusters"):
        model = sw.KMeans(n_clusters=4).fit(np.array([[0.1, 1], [0.7, 5]] * 10))
    assert sorted(model.cluster_centers_.tolist()) == [[0.1, 1], [0.7, 5]]


def test_dict_stream_accepts_new_categories_and_columns(tmp_path):
    (X, y_true), model = make_blobs(150, 2), sw.KMeans(n_clusters=3, n_init=2)
    for row, (x, y) in enumerate(X):
        model.partial_fit({"x": x, "y": y} | ({"late": f"level {y_true[row]}"} if row > 110 else {}))
        if row == 5:
            model.save(tmp_path / "model")
            model = sw.load(tmp_path / "model")
    assert adjusted_rand_score(y_true, model.predict({"x": X[:, 0], "y": X[:, 1], "late": [None] * 150})) == 1
    assert len({center["late"] for center in model.centers_}) == 3


@pytest.mark.parametrize("shape", ["blobs", "one column", "uniform", "correlated", "skewed", "categorical"])
def test_selection_detects_only_real_clusters(shape, tmp_path):
    rng = np.random.default_rng(0)
    X = {
        "blobs": make_blobs()[0],
        "one column": make_blobs(n_columns=1)[0],
        "uniform": rng.random((600, 2)),
        "correlated": rng.normal(size=(600, 1)) + rng.normal(0, 0.3, (600, 4)),
        "skewed": rng.lognormal(size=(600, 3)),
        "categorical": rng.choice(["a", "b"], (600, 3)),
    }[shape]
    sw.KMeans(n_clusters=range(2, 5)).fit(X).save(tmp_path / "model")
    model = sw.load(tmp_path / "model")
    assert model.n_clusters == range(2, 5)
    assert model.choice_.has_real_clusters == (shape in ("blobs", "one column"))
    assert model.n_clusters_ == 3 if model.choice_.has_real_clusters else "no real clusters" in str(model.choice_)


def test_cluster_describe_and_fit_commands(tmp_path, capsys):
    data, output, saved = "examples/penguins.csv", tmp_path / "out.csv", str(tmp_path / "model")
    options = ["--clusters", "3", "--target", "species", "--keep", "year", "--output", str(output), "--save", saved]
    assert main(["cluster", data, *options]) == 0
    assert "Cluster 2" in capsys.readouterr().out
    assert main(["predict", saved, data, "--output", str(tmp_path / "again.csv")]) == 0
    assert_array_equal(pd.read_csv(output)["cluster"], pd.read_csv(tmp_path / "again.csv")["prediction"])
    assert main(["cluster", data, "--clusters", "few"]) == 1
    assert main(["describe", data]) == 0
    assert "2700 to 6300" in capsys.readouterr().out
    assert main(["fit", data, "--maximize", "body_mass_g", "--model", "neighbors"]) == 0
    assert "Regression of 'distance to ideal'" in capsys.readouterr().out


@pytest.mark.parametrize("n_flags", [0, 5])
def test_clusters_are_found_with_discrete_numeric_columns(n_flags):
    penguins = sw.read(Path(__file__).parents[2] / "examples/penguins.csv")
    columns = {name: penguins.raw(name) for name in penguins.source.names if name != "species"}
    flags = np.random.default_rng(0).integers(2, size=(n_flags, len(penguins)))
    model = sw.KMeans(n_clusters=range(2, 5)).fit(columns | {f"flag {index}": each for index, each in enumerate(flags)})
    assert model.choice_.has_real_clusters
    is_gentoo = np.array(penguins.raw("species").to_pylist()) == "Gentoo"
    assert np.mean((model.labels_ == np.bincount(model.labels_[is_gentoo]).argmax()) == is_gentoo) > 0.95


def test_zero_tolerance_ends_with_each_center_at_its_mean():
    X = np.random.default_rng(0).normal(size=(3000, 4))
    model = sw.KMeans(n_clusters=5, n_init=1, tol=0).fit(X)
    assert_allclose(model.cluster_centers_, [X[model.labels_ == cluster].mean(axis=0) for cluster in range(5)])
    assert [sw.KMeans(n_clusters=5, max_iter=count).fit(X).n_iter_ for count in (1, 9, 10)] == [1, 9, 10]


@pytest.mark.parametrize("offset", [-60, 1e4])
def test_small_distant_group_is_a_cluster_but_a_sentinel_is_not(offset):
    X = np.random.default_rng(0).normal(size=(5000, 1))
    X[:15] += offset
    X[15:20] = np.sign(offset) * 9999999
    model = sw.KMeans(n_clusters=2).fit(X)
    assert_array_equal(np.flatnonzero(model.labels_), np.arange(20))
    assert model.cluster_centers_[1, 0] == pytest.approx(offset, abs=1)


@pytest.mark.parametrize("tail", ["scattered", "long"])
def test_tail_without_a_group_is_clipped(tail):
    rng = np.random.default_rng(0)
    X = (
        rng.pareto(1, (9000, 1))
        if tail == "long"
        else rng.normal(size=(9000, 1)) * np.repeat([[1], [1e4]], [8950, 50], 0)
    )
    low, high = np.quantile(X, [0.009, 0.991])
    assert sw.KMeans(n_clusters=2).fit(X).model_.space.hi[0] < high + 4 * (high - low)
