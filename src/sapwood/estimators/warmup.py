"""Calls every kernel once, on small synthetic tables, so that all are compiled and cached."""

import io
from collections.abc import Callable

import numpy as np
from scipy import sparse

from sapwood.boosting.booster import CpuBooster
from sapwood.boosting.dataset import build_dataset
from sapwood.boosting.histogram_message import copy_histograms
from sapwood.boosting.problem import BoosterParams, Problem
from sapwood.boosting.state import create_settings
from sapwood.data.dataset import Dataset
from sapwood.data.table import Table
from sapwood.estimators.base import Estimator
from sapwood.estimators.boosting import BoostingClassifier, BoostingRegressor
from sapwood.estimators.forest import ForestClassifier, ForestRegressor
from sapwood.estimators.isolation_forest import IsolationForest
from sapwood.estimators.kmeans import KMeans
from sapwood.estimators.naive_bayes import NaiveBayes
from sapwood.estimators.neighbors import NeighborsClassifier, NeighborsRegressor
from sapwood.estimators.ranking import BoostingRanker
from sapwood.estimators.streaming_tree import StreamingTreeClassifier
from sapwood.estimators.survival import BoostingSurvival
from sapwood.estimators.tree import TreeClassifier
from sapwood.io.reader import read
from sapwood.neighbors.distance import distances
from sapwood.objectives.pointwise import LogLoss

ROW_INDICES = np.arange(600)
CATEGORIES = np.char.add("category ", (ROW_INDICES % 300).astype(str))
ROW = {"number": 1.5, "text": "category 1"}


def _create_table() -> Table:
    return Table({"number": ROW_INDICES % 7 + 0.5, "text": CATEGORIES, "label": ROW_INDICES % 3}, target="label")


def _predict_each_size(ensemble: Estimator, table: Table) -> None:
    for rows in (table, table.take(slice(2)), ROW):  # Each size has its own kernel.
        ensemble.predict(rows)


def _warm_up_boosting() -> None:
    table = _create_table()
    _predict_each_size(BoostingRegressor(effort="low").fit(table, eval_set=table), table)
    BoostingClassifier(effort="low").fit(table).predict(table, offset=np.zeros((len(table), 3)))
    BoostingRanker(n_estimators=1).fit(table, qid=ROW_INDICES // 10)
    times, events = ROW_INDICES + 1, ROW_INDICES % 2
    for survival in (BoostingSurvival(n_estimators=1), BoostingSurvival(n_estimators=1, loss="aft")):
        survival.fit(table, times, event=events).score(table, times, event=events)
    _warm_up_cluster()


def _warm_up_cluster() -> None:
    """Call the kernel that only Dask workers run, on a booster that has no histograms yet."""
    dataset = Dataset(_create_table(), ROW_INDICES % 2, None, ROW_INDICES >= 0)
    data = build_dataset(Problem(dataset, LogLoss(dataset, 2), seed=0, n_threads=1))
    state = CpuBooster(data, create_settings(data, BoosterParams()), 0, 1).state
    copy_histograms(data.layout.columns, state.plan, state.histograms.sums, np.zeros(0, np.int64), False)


def _warm_up_neighbors() -> None:
    table = _create_table()
    NeighborsClassifier().fit(table).predict(table)
    NeighborsRegressor(text=["text"]).fit({"text": CATEGORIES}, ROW_INDICES % 300).predict(ROW)
    column = np.arange(5000.0)[:, None]  # Enough rows for a tree index.
    NeighborsRegressor(n_neighbors=1).fit(column, column[:, 0])
    distances(column[:2])


def _warm_up_trees() -> None:
    table = _create_table()
    _predict_each_size(ForestClassifier(n_estimators=2, shrinkage=1.0).fit(table), table)
    _predict_each_size(TreeClassifier(ccp_alpha="auto").fit(table), table)
    ForestClassifier(n_estimators=2).fit(table)
    TreeClassifier(max_depth=2).fit(table).explain(table, interactions=True)
    column = np.arange(600.0)[:, None]  # Its tree is too large for the bitvector kernel.
    ForestRegressor(n_estimators=1, max_bins=None, max_samples=0.7).fit(column, column[:, 0]).predict(
        column.repeat(4, 0)
    )
    IsolationForest(n_estimators=2).fit(table)


def _warm_up_streaming_tree() -> None:
    table = _create_table()
    StreamingTreeClassifier().fit(table).predict(table)


def _warm_up_kmeans() -> None:
    KMeans(n_clusters=2, n_init=1).fit(_create_table()).partial_fit(ROW).predict(ROW)
    KMeans(n_clusters=2, n_init=1).fit(sparse.eye_array(64, format="csr"))


def _warm_up_naive_bayes() -> None:
    table = _create_table()
    NaiveBayes(numeric="bins", n_bins=2).fit(table).predict(table)
    NaiveBayes().fit(table).partial_fit(ROW, 1).predict(ROW)


def _warm_up_reading() -> None:
    _create_table().store.read_column(0)
    read(io.BytesIO(b"number,text,date\n1.5,category 1,31/1/2026\n"))


# Independent, so that processes can share them. The longest start first, and adjacent ones have few kernels in common.
WARMUP_TASKS: tuple[Callable[[], None], ...] = (
    _warm_up_boosting,
    _warm_up_neighbors,
    _warm_up_trees,
    _warm_up_streaming_tree,
    _warm_up_kmeans,
    _warm_up_naive_bayes,
    _warm_up_reading,
)
