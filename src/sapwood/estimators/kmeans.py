"""k-means on numeric and categorical columns together."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Literal, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from sapwood.cluster.assignment import Scaler, convert_to_distances, find_nearest_center, update_centers_with_row
from sapwood.cluster.kmeans import (
    KMeansModel,
    Points,
    balance_column_weights,
    compute_overall_stats,
    downweight_discrete_columns,
    run_lloyd,
    run_lloyd_on_partitions,
    run_mini_batch,
)
from sapwood.cluster.profile import describe_clusters
from sapwood.cluster.selection import ClusterSelection, select_cluster_count
from sapwood.data.adapters import is_partitioned
from sapwood.data.column_store import ColumnStore
from sapwood.data.dataset import BaseDataset, Dataset
from sapwood.data.describe import decode_value
from sapwood.data.group_stats import GroupStats
from sapwood.data.large_table import FitInputs
from sapwood.data.outliers import OutlierRule, may_have_outlier
from sapwood.data.schema import Schema
from sapwood.data.summaries import MIN_WEIGHT
from sapwood.data.table import TableLike
from sapwood.estimators.base import CommonFields, Estimator
from sapwood.estimators.category_usage import find_cluster_categories
from sapwood.estimators.incremental import extend_large_schema, prepare_first_batch
from sapwood.model.inputs import (
    InputSpec,
    encode_dataset,
    encode_rows,
    encode_training_row,
    get_store,
    prepare_dataset,
    prepare_partitions,
)
from sapwood.model.parameters import Count, Fraction, NonNegative, check_changed_parameters
from sapwood.model.protocols import require_fitted
from sapwood.model.sklearn_bases import ClusterMixin, TransformerMixin
from sapwood.model.state import acquire_arrays, run_exclusively, run_on_draft
from sapwood.neighbors.distance import ColumnWeights, MetricSpace
from sapwood.neighbors.scaling import CLUSTER_RULE, OUTLIER_RATE_DECAY, Scaling, clip_outliers, clip_stream_outliers
from sapwood.runtime.arrays import require_array
from sapwood.runtime.errors import SapwoodError
from sapwood.runtime.types import BoolArray, FloatArray, IntArray
from sapwood.serialization.archive import convert_record
from sapwood.serialization.engine_records import (
    FittedKMeansRecord,
    KMeansModelRecord,
    MetricSpaceRecord,
    SelectionRecord,
)
from sapwood.serialization.schema import GroupStatsRecord

MAX_FULL_BATCH_ROWS = 10_000
FULL_BATCH_STARTS, MINI_BATCH_STARTS = 10, 4
INITIAL_ROWS_PER_CLUSTER = 32  # A stream buffers this many rows, and clusters them again as they double.


@dataclass(kw_only=True, eq=False, repr=False)
class KMeans(ClusterMixin, TransformerMixin, Estimator):
    """k-means with means for numeric columns and modes for categorical ones. See docs/clustering.md.

    Missing values are skipped, a target is never used, and `fit` numbers the clusters by decreasing size.

    Parameters
    ----------
    n_clusters : int or range, default=8
        The number of clusters, or the candidates to select it from.
    algorithm : {"auto", "full", "mini-batch"}, default="auto"
        "auto" is "full" up to 10,000 rows, and "mini-batch" above.
    n_init : int or "auto", default="auto"
        The number of greedy k-means++ initializations. "auto" is 10, or 4 for mini-batch.
    max_iter : int, default=300
        The maximum number of iterations; for mini-batch, at most 100.
    tol : float, default=1e-4
        Stop when an iteration lowers the inertia by less than this fraction.
    batch_size : int, default=8192
        The size of the first mini-batch. It doubles, up to three times, when the inertia stops falling.
    column_weights : "auto", list, dict or None, default="auto"
        The weight of each column in the distance. "auto" balances categorical and few-valued columns against the
        numeric ones, and None weighs all equally.
    $decay
    $scaling

    Attributes
    ----------
    centers_ : list of dict
        Each center as a row, in the table's units and categories.
    cluster_centers_ : ndarray of shape (n_clusters_, n_features_in_)
        The same as an array: of floats if every column is numeric, and otherwise of objects.
    labels_ : ndarray of shape (n_rows,)
        The cluster of each row of the last `fit` or `partial_fit`. It is empty after a fit on partitions.
    inertia_ : float
        The weighted sum of squared distances of those rows to their centers.
    n_clusters_ : int
        The number of clusters, which is below `n_clusters` if too few rows differ.
    n_iter_ : int
        The number of iterations, including calls of `partial_fit`.
    column_weights_ : ndarray of shape (n_features_in_,)
        The weight of each column.
    choice_ : ClusterSelection or None
        The scores of each candidate, if `n_clusters` is a range.

    Examples
    --------
    >>> rows = [{"leaf": "lobed", "height": 30}] * 3 + [{"leaf": "needle", "height": 45}] * 2
    >>> KMeans(n_clusters=2).fit(rows).centers_
    [{'leaf': 'lobed', 'height': 30.0}, {'leaf': 'needle', 'height': 45.0}]
    """

    task = "clustering"
    family = "kmeans"
    _mutable_attributes = ("model_",)

    n_clusters: Count | range = field(default=8, kw_only=False)
    algorithm: Literal["auto", "full", "mini-batch"] = "auto"
    n_init: Count | Literal["auto"] = "auto"
    max_iter: Count = 300
    tol: NonNegative = 1e-4
    batch_size: Count = 8192
    column_weights: Literal["auto"] | ColumnWeights = "auto"
    decay: Fraction = 1.0
    scaling: Scaling = "robust"

    model_: KMeansModel = field(init=False)
    labels_: IntArray = field(init=False)
    inertia_: float = field(init=False)
    n_iter_: int = field(init=False)
    choice_: ClusterSelection | None = field(init=False)

    def fit_predict(self, X: TableLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> IntArray:
        """Fit the model, and return the cluster of each row.

        Parameters
        ----------
        $X
        $unused_y
        $sample_weight

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        self.fit(X, sample_weight=sample_weight)
        return self.predict(X) if is_partitioned(X) else self.labels_

    @run_exclusively
    def partial_fit(self, X: TableLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Update the centers with a batch, or with one dict.

        Parameters
        ----------
        $X
        $unused_y
        $sample_weight

        Returns
        -------
        $self
        """
        acquire_arrays(self, self._mutable_attributes)
        check_changed_parameters(self)
        if isinstance(self.n_clusters, range):
            raise SapwoodError("A stream needs one number for n_clusters. Choose it with `fit` on a sample.")
        is_updated = False
        if "model_" in self.__dict__ and type(X) is dict and sample_weight is None:
            is_updated = self._update_with_row(X)
            if not is_updated and (schema := extend_large_schema(self, X)):
                is_updated = self._extend_schema(schema)._update_with_row(X)
        if not is_updated:
            self._update_with_batch(X, sample_weight)
        self.drift_reference_ = None
        return self

    def predict(self, X: TableLike) -> IntArray:
        """Find each row's nearest center.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        rows, model = encode_rows(self, X), self.model_
        # The one-row kernel rounds differently, so an array or a list takes the batch kernel at any length.
        if type(X) is dict and isinstance(rows, np.ndarray):
            return np.array([find_nearest_center(model.space, model.centers, rows)[0]], np.int32)
        return Scaler.from_space(model.space).find_labels(get_store(rows), model.centers, self._get_thread_count())

    def transform(self, X: TableLike) -> FloatArray:
        """Compute each row's distance, from 0 to 1, to each center.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows, n_clusters_)
        """
        store, scaler = get_store(encode_rows(self, X)), Scaler.from_space(self.model_.space)
        sums = scaler.compute_squared_distances(store, self.model_.centers, self._get_thread_count())
        return convert_to_distances(*sums).T

    def score(self, X: TableLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> float:
        """Compute the negative inertia of these rows.

        Parameters
        ----------
        $X
        $unused_y
        $sample_weight

        Returns
        -------
        float
        """
        dataset, scaler = encode_dataset(self, X, None, sample_weight), Scaler.from_space(self.model_.space)
        store = get_store(encode_rows(self, dataset.table))
        squared_distances = scaler.assign(store, self.model_.centers, self._get_thread_count()).squared_distances
        return -float((squared_distances * (1 if dataset.weights is None else dataset.weights)).sum())

    def describe(self) -> str:
        """Return each cluster's size, and the columns that distinguish it."""
        require_fitted(self)
        return describe_clusters(self.schema_, self.model_.stats, self.model_.space.columns)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return the names of the columns of `transform`: "kmeans0", "kmeans1" and so on.

        Parameters
        ----------
        input_features : None
            Ignored.
        """
        require_fitted(self)
        return np.array([f"kmeans{cluster}" for cluster in range(self.n_clusters_)], object)

    @property
    def n_clusters_(self) -> int:
        return len(self.model_.centers)

    @property
    def column_weights_(self) -> FloatArray:
        return self.model_.space.weights

    @property
    def centers_(self) -> list[dict[str, object]]:
        columns, has_values = self.schema_.columns, self.model_.stats.compute_overall_moments()[0] > 0
        return [
            {
                column.name: decode_value(column, value) if is_known or column.is_categorical else None
                for column, value, is_known in zip(columns, center, has_values, strict=True)
            }
            for center in self.model_.centers
        ]

    @property
    def cluster_centers_(self) -> np.ndarray:
        return np.array([list(row.values()) for row in self.centers_], float if self.schema_.is_numeric else object)

    def _fit(self, inputs: FitInputs) -> None:
        inputs = inputs._replace(y=None)
        if is_partitioned(inputs.X):
            partitioned, spec = prepare_partitions(inputs, self._start_fit(), "fit")
            self._store_spec(partitioned, spec)
            self._cluster_partitions(partitioned)
        else:
            dataset, spec, full_table = prepare_dataset(inputs, self._start_fit(), "fit")
            self._store_spec(dataset, spec)
            self._cluster_rows(spec.schema, dataset.table.store, dataset.weights)
            if len(dataset) < len(full_table):
                self.labels_ = self.predict(full_table)
        if self.n_clusters_ < (requested := self._get_requested_count()):
            from sklearn.exceptions import ConvergenceWarning

            message = f"The rows differ enough for only {self.n_clusters_} clusters, not {requested}."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)

    def _get_requested_count(self) -> int:
        return self.choice_.best.n_clusters if self.choice_ else int(cast(int, self.n_clusters))

    def _get_outlier_rule(self) -> OutlierRule | None:
        return CLUSTER_RULE if self.scaling == "robust" else None

    def _build_points(
        self,
        schema: Schema,
        store: ColumnStore,
        weights: FloatArray | None,
        overall: GroupStats,
        earlier_space: MetricSpace | None = None,
    ) -> tuple[MetricSpace, Points]:
        if isinstance(self.column_weights, str) and self.column_weights == "auto":
            space = MetricSpace.from_stats(schema, overall, None)
            if earlier_space is None:
                space = downweight_discrete_columns(space, overall, store)
            else:  # A stream's numeric columns keep the weights that its first rows gave them.
                space.weights[earlier_space.columns] = earlier_space.weights[earlier_space.columns]
            space = balance_column_weights(space, overall)
        else:
            space = MetricSpace.from_stats(schema, overall, self.column_weights)
        fill_values = overall.compute_centers()[0]
        return space, Points(schema, Scaler.from_space(space), fill_values, store, weights, self._get_thread_count())

    def _cluster_rows(self, schema: Schema, store: ColumnStore, weights: FloatArray | None) -> None:
        store, overall = clip_outliers(schema, store, weights, self._get_outlier_rule(), self._get_thread_count())
        seed, is_small = self._get_seed(), store.n_rows <= MAX_FULL_BATCH_ROWS
        space, points = self._build_points(schema, store, weights, overall)
        self.choice_ = None
        if isinstance(counts := self.n_clusters, range):
            if not counts or min(counts) < 2 or max(counts) > min(store.n_rows // 2, 100):
                raise SapwoodError(
                    "A range of clusters must start from 2 or more, and end by 100 and by half the rows."
                )
            self.choice_ = select_cluster_count(points, counts, seed)
        n_clusters = min(self._get_requested_count(), store.n_rows)
        if self.algorithm == "full" or (self.algorithm == "auto" and is_small):
            n_starts = FULL_BATCH_STARTS if self.n_init == "auto" else self.n_init
            result = run_lloyd(points, n_clusters, n_starts, self.max_iter, self.tol, seed)
        else:
            n_starts = MINI_BATCH_STARTS if self.n_init == "auto" else self.n_init
            result = run_mini_batch(points, n_clusters, n_starts, self.max_iter, self.batch_size, self.tol, seed)
        labels = result.assignment.labels
        order = np.argsort(-np.bincount(labels, weights), kind="stable")
        centers, labels = result.centers[order], np.argsort(order).astype(np.int32)[labels]
        if is_small or space.is_categorical.any() or (overall.moments[0] < overall.sizes).any():
            # A row that is equidistant from two centers goes to the first, which renumbering may have changed.
            result = points.assign_nonempty(centers, len(order), result.n_iter)
            centers, labels = result.centers, result.assignment.labels
        self.model_ = KMeansModel(space, centers, points.compute_group_stats(labels, len(centers)), np.zeros((0, 0)))
        self.labels_, self.inertia_, self.n_iter_ = labels, result.inertia, result.n_iter

    def _cluster_partitions(self, dataset: BaseDataset) -> None:
        """Start from the clusters of a sample. No `labels_` are kept: `predict` computes them where the rows are."""
        sample = dataset.sample(MAX_FULL_BATCH_ROWS * 0.9, self._get_seed())
        self._cluster_rows(self.schema_, sample.table.store, sample.weights)
        overall, clip = compute_overall_stats(dataset, sample.table.store, self._get_outlier_rule())
        space, points = self._build_points(self.schema_, sample.table.store, sample.weights, overall)
        centers, stats, self.inertia_, self.n_iter_ = run_lloyd_on_partitions(
            dataset, points, clip, self.model_.centers, self.max_iter, self.tol
        )
        order = np.argsort(-stats.sizes, kind="stable")
        self.model_ = KMeansModel(space, centers[order], stats.select_groups(order), np.zeros((0, 0)))
        self.labels_ = self.labels_[:0]

    @run_on_draft
    def _extend_schema(self, schema: Schema) -> Self:
        self.model_, self.schema_ = replace(self.model_, stats=self._reindex_stats(schema)), schema
        return self

    def _reindex_stats(self, schema: Schema) -> GroupStats:
        return self.model_.stats.reindex(self.schema_, schema, np.arange(self.n_clusters_), self.n_clusters_)

    @run_on_draft
    def _update_with_batch(self, X: TableLike, sample_weight: ArrayLike | None) -> Self:
        if is_first := not self.__sklearn_is_fitted__():
            inputs = FitInputs(prepare_first_batch(self, X), None, sample_weight)
            dataset, spec, full_table = prepare_dataset(inputs, self._start_fit(), "fit")
        else:
            inputs = FitInputs(X, None, sample_weight)
            dataset, spec, full_table = prepare_dataset(inputs, InputSpec.from_model(self), "extend")
        if len(dataset) == 0:
            return self
        if is_first or self.model_.initial_rows.size:
            self._buffer_initial_rows(dataset, is_first)
        else:
            self._move_centers(dataset)
        self._store_spec(dataset, spec)
        if len(dataset) < len(full_table):
            self.labels_ = self.predict(full_table)
        return self

    def _buffer_initial_rows(self, dataset: Dataset, is_first: bool) -> None:
        weights = np.ones(len(dataset)) if dataset.weights is None else dataset.weights
        rows = np.vstack([dataset.table.store.to_matrix(), weights])
        if not is_first:
            earlier = self._decay_initial_rows(len(dataset))
            new_columns = np.full((len(rows) - len(earlier), earlier.shape[1]), np.nan)
            rows = np.hstack([np.vstack([earlier[:-1], new_columns, earlier[-1]]), rows])
        n_rows = rows.shape[1]
        if self._should_recluster(n_rows - len(dataset), n_rows):
            self._cluster_rows(dataset.schema, ColumnStore(rows[:-1], n_rows), rows[-1])
            self.labels_ = self.labels_[-len(dataset) :]
        else:
            self._move_centers(dataset)
        if n_rows < INITIAL_ROWS_PER_CLUSTER * cast(int, self.n_clusters):
            self.model_.initial_rows = rows

    def _decay_initial_rows(self, n_later_rows: int) -> FloatArray:
        rows = self.model_.initial_rows
        return np.vstack([rows[:-1], rows[-1] * max(self.decay**n_later_rows, MIN_WEIGHT)]) if self.decay < 1 else rows

    def _should_recluster(self, n_earlier_rows: int, n_rows: int) -> bool:
        """The buffered rows are clustered again whenever they have doubled, and once more when the buffer is full."""
        has_doubled = n_rows.bit_length() > n_earlier_rows.bit_length()
        is_full = n_rows >= INITIAL_ROWS_PER_CLUSTER * cast(int, self.n_clusters)
        return has_doubled or is_full or self.n_clusters_ < self._get_requested_count()

    def _update_with_row(self, values: dict[str, object]) -> bool:
        """Update `model_` in place. Return False to leave the row to `_update_with_batch`."""
        model, space = self.model_, self.model_.space
        is_balanced = isinstance(self.column_weights, str)
        if len(model.centers) < self._get_requested_count() or not (is_balanced or self.column_weights is None):
            return False
        if (n_buffered := model.initial_rows.shape[1]) and self._should_recluster(n_buffered, n_buffered + 1):
            return False
        if (row := encode_training_row(self.schema_, values)) is None:
            return False
        if self.scaling == "robust" and may_have_outlier(model.stats.moments, row, CLUSTER_RULE.fence_widths):
            return False
        model.space = MetricSpace(space.lo, space.hi, space.is_categorical, space.weights)  # Drops cached properties.
        nearest = update_centers_with_row(space, model.centers, model.stats, row, float(self.decay), is_balanced)
        if nearest is None:
            return False
        if model.outlier_rates.size:
            model.outlier_rates = model.outlier_rates * OUTLIER_RATE_DECAY
        if n_buffered:
            model.initial_rows = np.column_stack([self._decay_initial_rows(1), np.append(row, 1.0)])
        self.labels_, self.inertia_, self.n_iter_ = np.array(nearest[:1], np.int32), nearest[1], self.n_iter_ + 1
        return True

    def _move_centers(self, dataset: Dataset) -> None:
        schema, model, n_threads = dataset.schema, self.model_, self._get_thread_count()
        stats = self._reindex_stats(schema).apply_decay(self.decay ** len(dataset))
        store, outlier_rates = dataset.table.store, model.outlier_rates
        if self.scaling == "robust":
            store, outlier_rates = clip_stream_outliers(schema, store, stats, outlier_rates, n_threads)
        batch_stats = GroupStats.from_rows(schema, store, weights=dataset.weights, n_threads=n_threads)
        overall = stats.merge_groups() + batch_stats
        space, points = self._build_points(schema, store, dataset.weights, overall, model.space)
        centers = np.tile(points.fill_values, (self.n_clusters_, 1))
        centers[:, model.space.columns] = model.centers[:, model.space.columns]
        result = points.assign(centers)
        while len(result.centers) < self._get_requested_count() and result.inertia > 0:  # Too few rows had differed.
            farthest = result.assignment.squared_distances.argmax(axis=0, keepdims=True)
            result = points.assign(np.concatenate([result.centers, points.convert_to_centers(farthest)]))
        stats = stats.reindex(schema, schema, np.arange(len(centers)), len(result.centers))
        stats += points.compute_group_stats(result.assignment.labels, len(result.centers))
        centers = np.where(stats.sizes[:, None] > 0, stats.compute_centers(), result.centers)
        self.model_ = replace(model, space=space, centers=centers, stats=stats, outlier_rates=outlier_rates)
        self.labels_, self.inertia_, self.n_iter_ = result.assignment.labels, result.inertia, self.n_iter_ + 1

    def _encode_fitted(self, common: CommonFields) -> FittedKMeansRecord:
        model = self.model_
        space, stats = MetricSpaceRecord.encode(model.space), GroupStatsRecord.encode(model.stats)
        return FittedKMeansRecord(
            *common,
            model=KMeansModelRecord(space, model.centers, stats, model.initial_rows, model.outlier_rates),
            labels=self.labels_,
            inertia=self.inertia_,
            iteration_count=self.n_iter_,
            selection=SelectionRecord.encode(self.choice_) if self.choice_ else None,
        )

    def _decode_fitted(self, fitted: object) -> FittedKMeansRecord:
        record = convert_record(fitted, FittedKMeansRecord)
        model = record.model
        rates = np.zeros(0) if model.outlier_rates is None else model.outlier_rates
        self.model_ = KMeansModel(
            model.space.decode(), model.centroids, model.stats.decode(), model.initial_rows, rates
        )
        self.labels_, self.inertia_, self.n_iter_ = record.labels, record.inertia, record.iteration_count
        self.choice_ = record.selection.decode() if record.selection else None
        return record

    def _find_used_categories(self) -> BoolArray:
        return find_cluster_categories(self.model_, self.schema_)

    def _check_loaded(self) -> None:
        model, width, buffered = self.model_, len(self.schema_), self.model_.initial_rows
        model.space.validate(self.schema_)
        model.stats.validate(self.schema_, len(model.centers))
        require_array(model.centers, np.float64, (len(model.centers), width))
        require_array(buffered, np.float64, (width + 1, buffered.shape[1]) if buffered.size else (0, 0))
        require_array(model.outlier_rates, np.float64, (min(model.outlier_rates.size, width),), (0, 1))
        for index, column in enumerate(self.schema_.columns):
            codes = np.append(model.centers[:, index], buffered[index] if buffered.size else [])
            if column.is_categorical and ((codes < 0) | (codes >= len(column.categories))).any():
                raise ValueError("a category code is out of range")
