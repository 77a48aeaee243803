"""Anomaly detection by isolation trees."""

from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Literal

import numpy as np
from numpy.typing import ArrayLike

from sapwood.data.dataset import BaseDataset, Dataset
from sapwood.data.large_table import FitInputs
from sapwood.data.table import TableLike
from sapwood.estimators import ensembles
from sapwood.estimators.base import CommonFields, Estimator
from sapwood.model.inputs import prepare_partitions
from sapwood.model.parameters import Count, Fraction, Range
from sapwood.model.sklearn_bases import OutlierMixin
from sapwood.objectives.links import Link
from sapwood.runtime.types import FloatArray, IntArray
from sapwood.serialization.archive import convert_record
from sapwood.serialization.ensemble_records import EnsembleRecord, FittedIsolationRecord
from sapwood.trees.ensemble import Ensemble
from sapwood.trees.isolation import IsolationParams, collect_weights, grow_isolation_forest
from sapwood.trees.predict.predictor import get_predictor

AUTO_SAMPLE_SIZE, AUTO_OFFSET, FENCE_SAMPLE_ROWS = 256, -0.5, 2000
# A quantile may be a score that many rows share. This fraction keeps an export's rounding from flagging them.
OFFSET_MARGIN = 1e-12


@dataclass(kw_only=True, eq=False, repr=False)
class IsolationForest(OutlierMixin, Estimator):
    """An isolation forest (Liu, Ting and Zhou 2008) for mixed columns with missing values. See docs/anomalies.md.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of trees.
    max_samples : int, float or "auto", default="auto"
        The number or fraction of rows that each tree draws. "auto" is 256, or all rows if there are fewer.
    contamination : float or "auto", default="auto"
        The fraction of the training rows that `predict` flags. "auto" flags anomaly scores above 0.5 and, if
        a column is categorical, also above the upper Tukey fence of the training scores.
    max_features : int or float, default=1.0
        The number or fraction of columns that each tree draws.
    bootstrap : bool, default=False
        Whether each tree draws its rows with replacement. With unequal weights, it always does.

    Attributes
    ----------
    offset_ : float
        The value of `score_samples` below which a row is an anomaly.
    max_samples_ : int
        The number of rows that each tree drew.

    Examples
    --------
    >>> rows = {"leaf": ["lobed", "needle"] * 50 + ["frond"], "height": [20, 25, 30, None] * 25 + [25]}
    >>> model = IsolationForest(contamination=0.01).fit(rows)
    >>> int(model.score_samples(rows).argmin()), model.explain(rows).reasons(1)[100]
    (100, ['leaf = frond'])
    """

    task = "anomaly_detection"
    family = "isolation_forest"

    n_estimators: Count = 100
    max_samples: Count | Fraction | Literal["auto"] = "auto"
    contamination: Annotated[float, Range(above=0, at_most=0.5)] | Literal["auto"] = "auto"
    max_features: Count | Fraction = 1.0
    bootstrap: bool = False

    model_: Ensemble = field(init=False)
    offset_: float = field(init=False)
    max_samples_: int = field(init=False)

    _predict_outputs = ensembles.predict_ensemble
    _find_used_categories = ensembles.find_used_categories

    def score_samples(self, X: TableLike) -> FloatArray:
        """Compute the negated anomaly score, from -1 to 0. Lower is more anomalous, as in scikit-learn.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        return -self._predict_outputs(X)[:, 0]

    def decision_function(self, X: TableLike) -> FloatArray:
        """Compute `score_samples` minus `offset_`, which is negative for an anomaly.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        return self.score_samples(X) - self.offset_

    def predict(self, X: TableLike) -> IntArray:
        """Predict -1 for an anomaly and 1 for any other row.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        return np.where(self.decision_function(X) < 0, -1, 1)

    def fit_predict(self, X: TableLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> IntArray:
        """Fit the model, and predict -1 for each anomaly among the same rows and 1 for the others.

        Parameters
        ----------
        $X
        $unused_y
        $sample_weight

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        return self.fit(X, y, sample_weight).predict(X)

    def _fit(self, inputs: FitInputs) -> None:
        dataset, spec = prepare_partitions(inputs._replace(y=None), self._start_fit(), "fit")
        self._store_spec(dataset, spec)
        sample_size = AUTO_SAMPLE_SIZE if self.max_samples == "auto" else self.max_samples
        if not isinstance(sample_size, int | np.integer):
            sample_size = max(1, int(sample_size * len(dataset)))
        self.max_samples_ = min(int(sample_size), len(dataset))
        params = IsolationParams(
            int(self.n_estimators), self.max_samples_, self.max_features, bool(self.bootstrap), self._get_seed()
        )
        self.model_ = grow_isolation_forest(dataset, params, self._get_thread_count())
        self.offset_ = self._compute_offset(dataset, params.seed)

    def _compute_offset(self, dataset: BaseDataset, seed: int) -> float:
        if self.contamination != "auto":
            return self._compute_quantiles(dataset, [self.contamination])[0] * (1 + OFFSET_MARGIN)
        if not self.model_.features.is_categorical.any():
            return AUTO_OFFSET
        # Category sets split more evenly than thresholds do, which can raise every row's anomaly score above 0.5.
        lower, upper = self._compute_quantiles(dataset.sample(FENCE_SAMPLE_ROWS, seed), [0.25, 0.75])
        return min(AUTO_OFFSET, (lower - 1.5 * (upper - lower)) * (1 + OFFSET_MARGIN))

    def _compute_quantiles(self, dataset: BaseDataset, fractions: list[float]) -> list[float]:
        """Return quantiles of `score_samples`."""
        score_partition = partial(_score_partition, self.model_, self._get_thread_count())
        scores, weights = np.concatenate(list(dataset.partitions.collect(score_partition))), collect_weights(dataset)
        if weights is None:
            return np.quantile(scores, fractions).tolist()
        return np.quantile(scores, fractions, weights=weights, method="inverted_cdf").tolist()

    def _encode_fitted(self, common: CommonFields) -> FittedIsolationRecord:
        return FittedIsolationRecord(*common, EnsembleRecord.encode(self.model_), self.offset_, self.max_samples_)

    def _decode_fitted(self, fitted: object) -> FittedIsolationRecord:
        record = convert_record(fitted, FittedIsolationRecord)
        self.model_, self.offset_, self.max_samples_ = record.model.decode(), record.offset, record.sample_size
        return record

    def _check_loaded(self) -> None:
        self.model_.validate(self.schema_, 1)
        if self.model_.link != Link.EXP or not -np.inf < self.offset_ < 0:
            raise ValueError("its link or offset is not that of an anomaly score")


def _score_partition(ensemble: Ensemble, n_threads: int, partition: Dataset) -> FloatArray:
    return -get_predictor(ensemble).predict_batch(partition.table, n_threads)[:, 0]
