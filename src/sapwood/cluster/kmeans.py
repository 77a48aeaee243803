"""k-means with modes for categories (k-prototypes; Huang 1998): Lloyd's algorithm, mini-batch and partitioned."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from math import log
from operator import add
from typing import NamedTuple

import numpy as np

from sapwood.cluster.assignment import Assignment, Scaler
from sapwood.cluster.center_sums import CenterSums
from sapwood.data.column_store import ColumnStore, copy_rows
from sapwood.data.dataset import BaseDataset, Dataset, sample_rows
from sapwood.data.group_stats import M2, GroupStats, N
from sapwood.data.outliers import OutlierRule, clip_columns, compute_inlier_range, find_exceeding_columns, get_extremes
from sapwood.data.schema import Schema
from sapwood.neighbors.distance import MetricSpace
from sapwood.neighbors.scaling import compute_column_stats
from sapwood.runtime.threads import parallel_map

MIN_INIT_ROWS, INIT_ROWS_PER_CLUSTER = 2048, 64
INIT_ITERATIONS = 8
# While many rows change cluster, a mean keeps drifting one way, so its center steps past it by this fraction of the
# step (over-relaxation). Below 1, the inertia still falls.
OVER_RELAXATION, MIN_MOVES_TO_OVER_RELAX = 0.9, 16
MAX_BATCHES = 100
MAX_BATCH_GROWTH = 8  # As a multiple of the first batch's size.
MAX_DISCRETE_VALUES, CARDINALITY_SAMPLE_SIZE = 20, 128
BATCH_DECAY = 0.5  # The factor by which each batch multiplies the weight of earlier ones.

type Clip = Callable[[ColumnStore], ColumnStore]


@dataclass(eq=False)
class KMeansModel:
    space: MetricSpace
    centers: np.ndarray  # Clusters x columns, encoded like the table's values.
    stats: GroupStats  # One group for each cluster.
    # A stream's first rows, as columns x rows with their weights last. They are reclustered until there are enough.
    initial_rows: np.ndarray
    # Each column's fraction of outliers among a stream's recent rows. Absent entries are 0.
    outlier_rates: np.ndarray = field(default_factory=lambda: np.zeros(0))


def mark_discrete_columns(data: ColumnStore) -> np.ndarray:
    """Mark the columns with few distinct values, such as years, ratings and flags."""
    rows = sample_rows(data.n_rows, CARDINALITY_SAMPLE_SIZE, np.random.default_rng(0))
    ordered = np.sort(data.take(rows).to_matrix())
    return np.count_nonzero(ordered[:, 1:] > ordered[:, :-1], axis=1) < MAX_DISCRETE_VALUES


def downweight_discrete_columns(space: MetricSpace, stats: GroupStats, data: ColumnStore) -> MetricSpace:
    """Cap a discrete column's variance at the mean of the others, since its rows lie at the ends of its range."""
    variances = _compute_variances(space, stats)
    is_continuous = (variances > 0) & ~mark_discrete_columns(data)
    if not is_continuous.any():
        return space
    mean_variance = variances[is_continuous].mean()
    factors = np.where(is_continuous, 1, mean_variance / np.maximum(variances, mean_variance))
    return replace(space, weights=space.weights * factors)


def balance_column_weights(space: MetricSpace, stats: GroupStats) -> MetricSpace:
    """Make a category mismatch cost as much as one standard deviation of the average numeric column."""
    variances = _compute_variances(space, stats)
    if not (variances > 0).any():
        return space
    return replace(space, weights=np.where(space.is_categorical, variances[variances > 0].mean(), space.weights))


def _compute_variances(space: MetricSpace, stats: GroupStats) -> np.ndarray:
    overall = stats.compute_overall_moments()
    return overall[M2] / np.where(overall[N] > 0, overall[N], 1) * space.inverse_range**2 * space.weights


class Clustering(NamedTuple):
    centers: np.ndarray
    assignment: Assignment
    inertia: float
    n_iter: int


@dataclass(frozen=True)
class Points:
    """The rows to cluster, with their weights and scaler."""

    schema: Schema
    scaler: Scaler
    fill_values: np.ndarray  # Replaces the missing values of a row that becomes a center.
    data: ColumnStore
    weights: np.ndarray | None
    n_threads: int

    def sample(self, max_rows: int, rng: np.random.Generator) -> Points:
        if self.data.n_rows <= max_rows:
            return self
        return self.take(sample_rows(self.data.n_rows, max_rows, rng))

    def take(self, rows: np.ndarray) -> Points:
        return replace(self, data=self.data.take(rows), weights=None if self.weights is None else self.weights[rows])

    def apply_weights(self, values: np.ndarray) -> np.ndarray:
        return values if self.weights is None else values * self.weights

    def convert_to_centers(self, rows: np.ndarray) -> np.ndarray:
        values = copy_rows(self.data, rows)
        return np.where(np.isnan(values), self.fill_values, values)

    def compute_group_stats(self, labels: np.ndarray, n_clusters: int) -> GroupStats:
        return GroupStats.from_rows(self.schema, self.data, labels, n_clusters, self.weights, self.n_threads)

    def assign(self, centers: np.ndarray, n_iter: int = 0) -> Clustering:
        result = self.scaler.assign(self.data, centers, self.n_threads)
        return Clustering(centers, result, float(self.apply_weights(result.squared_distances).sum()), n_iter)

    def assign_nonempty(self, centers: np.ndarray, n_clusters: int, n_iter: int = 0) -> Clustering:
        """Move each empty cluster to the row farthest from its center, or drop it if the inertia is 0."""
        for _ in range(2 * n_clusters + 1):
            result = self.assign(centers, n_iter)
            centers = centers[np.bincount(result.assignment.labels, minlength=len(centers)) > 0]
            if len(centers) == len(result.centers) == n_clusters:
                return result
            if result.inertia == 0:
                break
            distances = result.assignment.squared_distances
            farthest = np.argsort(-distances, kind="stable")[: n_clusters - len(centers)]
            centers = np.concatenate([centers, self.convert_to_centers(farthest[distances[farthest] > 0])])
        return self.assign(centers[np.unique(self.assign(centers).assignment.labels)], n_iter)


def _init_kmeans_plus_plus(points: Points, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Greedy k-means++ (Arthur and Vassilvitskii 2007): sample a few rows by squared distance, and keep the best."""
    n_rows, centers = points.data.n_rows, np.zeros((0, len(points.fill_values)))
    nearest, potentials = np.full(n_rows, np.inf), points.apply_weights(np.ones(n_rows))
    while len(centers) < n_clusters and (totals := potentials.cumsum())[-1] > 0:
        draws = rng.random(2 + int(log(n_clusters)) if len(centers) else 1)
        candidates = points.convert_to_centers(np.minimum(totals.searchsorted(draws * totals[-1], "right"), n_rows - 1))
        distances = points.scaler.compute_squared_distances(points.data, candidates, points.n_threads)[0]
        distances = np.minimum(distances, nearest)
        best = points.apply_weights(distances).sum(axis=1).argmin()
        nearest, centers = distances[best], np.concatenate([centers, candidates[best, None]])
        potentials = points.apply_weights(nearest)
    return centers


def _iterate_lloyd(points: Points, centers: np.ndarray, n_clusters: int, max_iter: int, tolerance: float) -> Clustering:
    """Iterate until no label changes, or the relative decrease in inertia is below `tolerance`."""
    result, sums, n_moved = points.assign_nonempty(centers, n_clusters), None, 0
    relaxation_factors = np.where(np.diff(points.schema.category_offsets) > 0, 0, OVER_RELAXATION)
    for n_iter in range(1, max_iter + 1):
        previous, labels = result, result.assignment.labels
        if sums is None:
            sums = CenterSums(points.schema, previous.centers)
            sums.add_rows(points.data, points.weights, labels, points.n_threads)
        centers = sums.compute_centers()
        if n_moved >= MIN_MOVES_TO_OVER_RELAX:
            centers += (centers - previous.centers) * relaxation_factors
        result = points.assign(centers, n_iter)
        n_moved = sums.move_rows(points.data, points.weights, labels, result.assignment.labels, points.n_threads)
        if len(centers) < n_clusters or sums.may_have_empty_cluster():
            result, sums, n_moved = points.assign_nonempty(centers, n_clusters, n_iter), None, 0
        elif n_moved == 0:
            break
        if result.inertia >= (1 - tolerance) * previous.inertia:
            break
    return result


def run_lloyd(points: Points, n_clusters: int, n_init: int, max_iter: int, tolerance: float, seed: int) -> Clustering:
    """Run a few iterations from each of `n_init` initializations, enough to rank them, and continue the best."""
    n_first = max_iter - 1 if n_init == 1 else min(max_iter - 1, INIT_ITERATIONS)

    def run_init(index: int) -> Clustering:
        rng = np.random.default_rng([seed, index])
        centers = _init_kmeans_plus_plus(points.sample(4 * _get_init_size(n_clusters), rng), n_clusters, rng)
        return _iterate_lloyd(points, centers, n_clusters, n_first, tolerance)

    n_threads = points.n_threads if 5000 < points.data.n_rows < 100_000 else 1  # Larger tables parallelize by row.
    best = min(parallel_map(run_init, range(n_init), n_threads), key=lambda result: result.inertia)
    if n_first == best.n_iter < max_iter - 1:
        best = _iterate_lloyd(points, best.centers, n_clusters, max_iter - 1 - best.n_iter, tolerance)
        best = best._replace(n_iter=n_first + best.n_iter)
    # The last iteration starts from new sums, so that no center keeps the rounding error of subtracted rows.
    centers = points.compute_group_stats(best.assignment.labels, len(best.centers)).compute_centers()
    return points.assign_nonempty(centers, n_clusters, best.n_iter + 1)


def run_mini_batch(
    points: Points, n_clusters: int, n_init: int, max_iter: int, batch_size: int, tolerance: float, seed: int
) -> Clustering:
    """Mini-batch k-means (Sculley 2010). The batch size doubles whenever the gain is within sampling noise."""
    rng = np.random.default_rng(seed)
    sample = points.sample(_get_init_size(n_clusters), rng)
    centers = run_lloyd(sample, n_clusters, n_init, INIT_ITERATIONS, tolerance, seed).centers
    sums, n_iter = CenterSums(points.schema, centers), 0
    max_batch_size = min(MAX_BATCH_GROWTH * batch_size, points.data.n_rows)
    while n_iter < min(max_iter, MAX_BATCHES):
        batch, n_iter = points.sample(batch_size, rng), n_iter + 1
        result = batch.assign(centers)
        sums.apply_decay(BATCH_DECAY)
        sums.add_rows(batch.data, batch.weights, result.assignment.labels, points.n_threads)
        moved = np.where(sums.sizes[:, None] > 0, sums.compute_centers(), centers)
        present_fraction = result.assignment.present_weights.mean() / (points.scaler.weights.sum() or 1) or 1
        # Moving a mean by d lowers the inertia by d squared per present value; noise alone lowers it by 1 / values.
        shifts = points.scaler.compute_squared_distances(ColumnStore(moved.T, len(moved)), centers)[0].diagonal()
        gain, centers = (shifts * sums.sizes).sum() * (1 - BATCH_DECAY) * present_fraction, moved
        noise = len(centers) / (batch.data.n_rows * present_fraction) / 2
        if n_iter > 1 and gain <= result.inertia * (tolerance + noise):
            if batch_size >= max_batch_size:
                break
            batch_size *= 2
    return points.assign_nonempty(centers, n_clusters, n_iter)


def _get_init_size(n_clusters: int) -> int:
    return max(MIN_INIT_ROWS, INIT_ROWS_PER_CLUSTER * n_clusters)


def compute_overall_stats(
    dataset: BaseDataset, sample: ColumnStore, rule: OutlierRule | None
) -> tuple[GroupStats, Clip]:
    """Return the statistics of all partitions after clipping the outliers that `sample` defines, and that function."""

    def sum_partition_stats(clip: Clip) -> GroupStats:
        def compute_stats(partition: Dataset) -> GroupStats:
            return compute_column_stats(partition.schema, clip(partition.table.store), partition.weights, 1)

        with np.errstate(over="ignore", invalid="ignore"):  # The square of an outlier may overflow.
            return reduce(add, dataset.partitions.collect(compute_stats))

    stats = sum_partition_stats(lambda data: data)
    extremes = get_extremes(stats)
    bounds = extremes if rule is None else compute_inlier_range(sample, extremes, rule)
    columns = find_exceeding_columns(extremes, bounds)
    clip = partial(clip_columns, bounds=bounds, columns=columns)
    return sum_partition_stats(clip) if len(columns) else stats, clip


def run_lloyd_on_partitions(
    dataset: BaseDataset, template: Points, clip: Clip, centers: np.ndarray, max_iter: int, tolerance: float
) -> tuple[np.ndarray, GroupStats, float, int]:
    """Return the centers, their statistics, the inertia and the iteration count. `template` supplies the scaler."""
    previous_inertia, n_iter = np.inf, 0
    template = replace(template, data=dataset.sample_partition.table.store, weights=None, n_threads=1)
    while True:
        stats, inertia = GroupStats.create_empty(template.schema, len(centers)), 0.0
        assign = partial(_assign_partition, template, clip, centers)
        for partition_stats, partition_inertia in dataset.partitions.collect(assign):
            stats, inertia = stats + partition_stats, inertia + partition_inertia
        if n_iter == max_iter or inertia >= (1 - tolerance) * previous_inertia:
            return centers, stats, inertia, n_iter
        centers = np.where(stats.sizes[:, None] > 0, stats.compute_centers(), centers)
        previous_inertia, n_iter = inertia, n_iter + 1


def _assign_partition(
    template: Points, clip: Clip, centers: np.ndarray, partition: Dataset
) -> tuple[GroupStats, float]:
    points = replace(template, data=clip(partition.table.store), weights=partition.weights)
    result = points.assign(centers)
    return points.compute_group_stats(result.assignment.labels, len(centers)), result.inertia
