"""Fits on worker processes. The last tests kill the workers."""

import itertools
import os
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pyarrow as pa
import pytest
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from partitions import assert_identical, make_mixed_frame, split_rows
from pyarrow import parquet
from sklearn.base import clone

import sapwood as sw
from sapwood.boosting import state
from sapwood.cli.fit import fit
from sapwood.distributed import actors, backend, booster, forest, peers
from sapwood.distributed.client import wait_for_workers
from sapwood.runtime.errors import ClusterError

FRAME = make_mixed_frame(3000)
INPUTS = list(FRAME.columns[:-3])


def make_dask_frame(cuts, frame=FRAME):
    return dd.from_delayed([dask.delayed(part) for part in split_rows(frame, cuts)], meta=frame[:0])


def fit_clone(model, frame, target, **options):
    return clone(model).fit(frame[INPUTS], frame[target], frame["weight"], **options)


def assert_actors_released(client):
    deadline = time.monotonic() + 10
    while any(client.run(lambda dask_worker: len(dask_worker.state.actors)).values()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("n_workers", "cuts", "model", "target"),
    [
        (1, [1500], sw.BoostingClassifier(n_estimators=4, subsample=0.7, max_features=0.5), "label"),
        (2, [0, 1001], sw.BoostingClassifier(n_estimators=4, multi_strategy="multi_output_tree"), "label"),
        (3, [3, 3, 1001, 2003], sw.BoostingRegressor(n_estimators=3, loss="absolute_error", subsample=0.8), "amount"),
        (3, [999, 2001], sw.BoostingRegressor(n_estimators=3, max_leaf_nodes=40, min_samples_leaf=20), "amount"),
        (2, [1203], sw.BoostingRegressor(effort="low", learning_rate=0.5, max_depth=2), "amount"),
    ],
)
def test_cluster_fit_matches_single_process(client, monkeypatch, n_workers, cuts, model, target):
    monkeypatch.setattr(backend, "wait_for_workers", lambda client: wait_for_workers(client)[:n_workers])
    assert_identical(fit_clone(model, make_dask_frame(cuts), target), fit_clone(model, FRAME, target))
    assert_actors_released(client)


def test_arrays_with_wide_histograms_and_early_stopping(client):
    random = np.random.default_rng(0)
    X = random.normal(size=(120_000, 3)).astype(np.float32)
    y = X[:, 0] + random.logistic(size=len(X)) > 0
    model, test = sw.BoostingClassifier(n_estimators=30, learning_rate=0.8, n_iter_no_change=2), (X[:900], ~y[:900])
    expected = clone(model).fit(X, y, eval_set=test)
    for eval_set in (test, tuple(da.from_array(each, chunks=400) for each in test)):
        assert_identical(
            model.fit(da.from_array(X, (25_001, 2)), da.from_array(y, 70_000), eval_set=eval_set), expected
        )
    assert model.n_estimators_ < 30


@pytest.mark.parametrize("channel_class", [peers.SocketChannel, peers.CommChannel])
def test_split_sample_on_threaded_workers_matches_single_process(monkeypatch, channel_class):
    """These workers are in this process, so the patches apply to them."""
    monkeypatch.setattr(peers, "_create_channel", channel_class)
    monkeypatch.setattr(state, "SAMPLE_ROWS_PER_LEAF", 1000)
    random = np.random.default_rng(0)
    X = random.normal(size=(60_000, 3))
    y, model = X[:, 0] + 5 * random.normal(size=len(X)), sw.BoostingRegressor(n_estimators=5, max_depth=3)
    options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with Client(processes=False, n_workers=4, threads_per_worker=2, protocol="tcp", host="127.0.0.1", **options):
        assert_identical(clone(model).fit(da.from_array(X, (15_000, 3)), da.from_array(y, 15_000)), model.fit(X, y))


def test_predictions_stay_lazy(client):
    model, rows = fit_clone(sw.BoostingClassifier(n_estimators=3), FRAME, "label"), make_dask_frame([0, 1001])
    for method in (model.predict, model.predict_proba):
        assert isinstance(method(rows), da.Array)
        assert_array_equal(method(rows).compute(), method(FRAME))
    X, y = FRAME[["size", "rare"]].to_numpy(), FRAME["amount"].to_numpy()
    model = sw.BoostingRegressor(effort="low").fit(X, y, offset=y / 2)
    lazy = model.predict_interval(da.from_array(X, (700, 1)), 0.5, offset=da.from_array(y, 1000))
    assert lazy.shape == (3000, 2)
    assert_array_equal(lazy.compute(), model.predict_interval(X, 0.5, offset=y))


def test_dask_without_a_cluster():
    model = sw.BoostingRegressor(n_estimators=3)
    assert_identical(fit_clone(model, make_dask_frame([0, 1001]), "amount"), fit_clone(model, FRAME, "amount"))


def test_workers_read_the_files(client, tmp_path):
    for index, part in enumerate(split_rows(FRAME, [1001])):
        (tmp_path / f"year={2020 + index}").mkdir()
        part.to_parquet(tmp_path / f"year={2020 + index}" / "part.parquet", row_group_size=400)
    model, roles = sw.BoostingClassifier(n_estimators=3), {"target": "label", "ignore": "amount"}
    assert_identical(
        clone(model).fit(sw.scan(tmp_path, on_workers=True, **roles)), model.fit(sw.read(tmp_path, **roles))
    )
    with pytest.raises(sw.SapwoodError, match="The workers find no"):
        sw.scan(tmp_path / "absent", on_workers=True)


def test_a_column_that_is_text_in_one_file_is_text_in_all(client, tmp_path):
    (tmp_path / "a.csv").write_text("version,land,y\n1.10,NA,1\n1.1,NA,2\n")
    (tmp_path / "b.csv").write_text("version,land,y\n1.10,US,3\nbeta,NA,4\n")
    model = sw.BoostingRegressor(n_estimators=2).fit(sw.scan(tmp_path, on_workers=True, target="y"))
    assert_identical(model, clone(model).fit(sw.read(tmp_path, target="y")))
    assert model.schema_.columns[0].categories == ("1.1", "1.10", "beta")


def test_workers_default_groups_to_query_ids(client, tmp_path):
    (path := tmp_path / "rows.svm").write_text("".join(f"{row % 3} qid:{row // 5} 1:{row % 7}\n" for row in range(60)))
    model = sw.BoostingRegressor(n_estimators=2)
    assert_identical(
        clone(model).fit(sw.scan(path, on_workers=True, target="label")), model.fit(sw.read(path, target="label"))
    )


def test_workers_decode_int96_and_partition_keys(client, tmp_path):
    for key, year in (("A%2FB", 1500), ("__HIVE_DEFAULT_PARTITION__", 9000)):
        (tmp_path / f"key={key}").mkdir()
        rows = pa.table({"day": np.full(30, f"{year}-01-01", "M8[us]"), "y": [year + 0.5] * 30})
        parquet.write_table(
            rows, tmp_path / f"key={key}/part", use_deprecated_int96_timestamps=True, store_schema=False
        )
    model = sw.BoostingRegressor(n_estimators=2).fit(sw.scan(tmp_path, on_workers=True, target="y"))
    assert_identical(model, clone(model).fit(sw.read(tmp_path, target="y")))
    sample = sw.scan(tmp_path, on_workers=True, target="y").sample(60)[0]
    assert sample.schema.columns[1].categories == ("A/B",)
    assert {day.year for day in sample.raw("day").to_pylist()} == {1500, 9000}


def test_the_command_with_a_scheduler(cluster, tmp_path):
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    for name, address in (("local", None), ("remote", cluster.scheduler_address)):
        options = {"target": "label", "settings": ("n_estimators=3",), "scheduler": address}
        fit(tmp_path / "rows.csv", output=tmp_path / name, **options)
    assert (tmp_path / "remote").read_bytes() == (tmp_path / "local").read_bytes()


def test_forest_distributes_trees(client, monkeypatch):
    model, rows = sw.ForestClassifier(n_estimators=7), make_dask_frame([0, 1001])
    assert_identical(fit_clone(model, rows, "label"), fit_clone(model, FRAME, "label"))
    monkeypatch.setattr(forest, "BYTES_PER_VALUE", 10**10)
    with pytest.raises(sw.SapwoodError, match="every row on every worker"):
        fit_clone(model, rows, "label")


def test_naive_bayes_and_kmeans_merge_statistics(client):
    rows = make_dask_frame([0, 1001])
    merged, whole = (fit_clone(sw.NaiveBayes(), frame, "label") for frame in (rows, FRAME))
    assert_allclose(merged.predict_proba(rows).compute(), whole.predict_proba(FRAME), atol=1e-9)
    labels = (clusters := sw.KMeans(n_clusters=3, n_init=1)).fit_predict(rows[INPUTS]).compute()
    assert_array_equal(np.bincount(labels), clusters.model_.stats.sizes)


def test_partitions_are_never_gathered_implicitly(client):
    rows = make_dask_frame([1500])
    for call in (
        lambda: sw.TreeRegressor().fit(rows[INPUTS], rows["amount"]),
        lambda: sw.TreeRegressor().fit(FRAME[INPUTS], rows["amount"]),
        lambda: sw.Table(rows),
    ):
        with pytest.raises(sw.SapwoodError, match="in partitions"):
            call()
    with pytest.raises(sw.SapwoodError, match="y must be a Dask array or series"):
        sw.BoostingRegressor().fit(rows[INPUTS], FRAME["amount"])
    with pytest.raises(sw.SapwoodError, match="X has 2 partitions but y has 1"):
        sw.BoostingRegressor().fit(rows[INPUTS], make_dask_frame([])["amount"])


def test_worker_error_names_worker_and_releases_actors(client, monkeypatch):
    """The other worker is waiting for the one that fails."""
    monkeypatch.setattr(booster, "_run_rounds", lambda actor, _: actor.booster.run_rounds(1 // actor.peer.rank))
    with pytest.raises(ClusterError, match=r"Worker tcp://127\.0\.0\.1:\d+ failed with ZeroDivisionError"):
        fit_clone(sw.BoostingRegressor(n_estimators=1), make_dask_frame([1500]), "amount")
    assert_actors_released(client)


def test_connections_that_keep_failing_end_the_fit(client, monkeypatch):
    monkeypatch.setattr(booster, "_run_rounds", lambda actor, _: actor.peer.close() or actor.booster.run_rounds())
    with pytest.raises(ClusterError, match="cannot stay connected to each other"):
        fit_clone(sw.BoostingRegressor(n_estimators=1), make_dask_frame([1500]), "amount")
    assert_actors_released(client)


def test_recovery_from_worker_killed_mid_tree(client, monkeypatch, caplog):
    monkeypatch.setattr(state, "MIN_VALUES_TO_SKIP_COLUMNS", 0)  # Column usage is a part of the checkpoint.
    model = sw.BoostingClassifier(n_estimators=8, subsample=0.8, max_leaf_nodes=50)

    def schedule_exit(actor):
        reduce, counter = actor.peer.reduce_arrays, itertools.count()
        if actor.peer.rank == 1:
            actor.peer.reduce_arrays = lambda *arguments: os._exit(1) if next(counter) == 30 else reduce(*arguments)

    def open_pool(*arguments):
        pools.append(actors.ActorPool(*arguments))
        return pools[0]

    def kill_worker(record):
        if record.number == 6:
            pools[0].call(schedule_exit)

    pools = []
    monkeypatch.setattr(actors, "REPLACEMENT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(backend, "ActorPool", open_pool)
    actual = fit_clone(model, make_dask_frame([999, 2001]), "label", callback=kill_worker)
    assert_identical(actual, fit_clone(model, FRAME, "label"))
    assert "Its rows are being rebuilt" in caplog.text


def test_timeout_without_workers(cluster, client, monkeypatch):
    monkeypatch.setattr("sapwood.distributed.client.WORKER_TIMEOUT_SECONDS", 0.5)
    with pytest.raises(ClusterError, match=r"no workers for 0\.5 s"):
        fit_clone(
            sw.BoostingRegressor(n_estimators=500),
            make_dask_frame([1500]),
            "amount",
            callback=lambda _: cluster.scale(0),
        )
