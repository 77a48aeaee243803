"""Survival analysis of right-censored durations."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from sapwood.boosting.problem import Problem
from sapwood.boosting.train import Callback
from sapwood.data.dataset import BaseDataset, Dataset
from sapwood.data.large_table import FitInputs, LargeTable
from sapwood.data.survival_target import attach_events
from sapwood.data.table import TableLike
from sapwood.estimators.base import CommonFields
from sapwood.estimators.boosting import BaseBoosting, EvalSet, FitContext, parse_eval_set
from sapwood.metrics.eval_metric import EvalMetric
from sapwood.metrics.predictions import get_weights
from sapwood.metrics.survival import score_concordance
from sapwood.metrics.survival_curves import StepCurve, SurvivalCurves, SurvivalLoss
from sapwood.model.inputs import encode_dataset
from sapwood.model.outputs import predict_dataset
from sapwood.objectives.base import Objective
from sapwood.objectives.survival import AcceleratedFailureTime, CoxPartialLikelihood
from sapwood.runtime.errors import SapwoodError
from sapwood.runtime.types import FloatArray
from sapwood.serialization.ensemble_records import FittedBoostingRecord, SurvivalRecord

MAX_BASELINE_ROWS = 200_000


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingSurvival(BaseBoosting):
    """Boosting of right-censored durations, for risk scores, survival curves and median times. See docs/survival.md.

    Parameters
    ----------
    loss : {"cox", "aft"}, default="cox"
        Proportional hazards with Efron's ties, or a log-logistic accelerated failure time.

    Attributes
    ----------
    curves_ : SurvivalCurves
        The baseline curve, which converts a risk score to survival probabilities.

    Examples
    --------
    >>> rows = [{"alloy": "tin"}, {"alloy": "steel"}] * 4
    >>> model = BoostingSurvival().fit(rows, [1, 7, 2, 8, 2, 8, 3, 9], event=[1, 1, 1, 1, 1, 1, 1, 0])
    >>> model.predict_median(rows[:2]).tolist()
    [2.0, 8.0]
    """

    task = "survival"
    supports_multi_output = True

    loss: SurvivalLoss = "cox"

    curves_: SurvivalCurves = field(init=False)

    def fit(
        self,
        X: TableLike | LargeTable,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        event: ArrayLike | None = None,
        eval_set: EvalSet | None = None,
        offset: ArrayLike | None = None,
        callback: Callback | None = None,
    ) -> Self:
        """Fit the model on rows in memory or, with `loss="aft"`, on partitions.

        Parameters
        ----------
        $X
        y : array-like, optional
            The durations if `event` is passed, and otherwise two columns (duration, event) or a scikit-survival
            structured array. By default, the two targets of the Table.
        $sample_weight
        event : array-like of shape (n_rows,), optional
            1 or True if the event was observed, and 0 or False if the duration is censored.
        eval_set : Table or tuple, optional
            Rows for early stopping: a Table, or (X, y[, sample_weight[, offset]]) in which y includes the events.
        offset : array-like of shape (n_rows,), optional
            Added to the risk scores.
        callback : callable, optional
            Called with a `Round` after each round. A true result ends the fit.

        Returns
        -------
        $self
        """
        eval_inputs = None if eval_set is None else parse_eval_set(eval_set)
        inputs = FitInputs(*attach_events(X, y, event), sample_weight, offset)
        return self._fit_boosters(inputs, eval_inputs, callback)

    def predict(self, X: TableLike, offset: ArrayLike | None = None) -> FloatArray:
        """Predict risk scores. A higher score means an earlier event.

        Parameters
        ----------
        $X
        $offset

        Returns
        -------
        ndarray of shape (n_rows,)
            The log hazard ratio or, with `loss="aft"`, the negative logarithm of the time scale.
        """
        return self._predict_outputs(X, offset)[:, 0]

    def predict_survival(self, X: TableLike, times: ArrayLike, offset: ArrayLike | None = None) -> FloatArray:
        """Predict the probability of no event up to and including each of `times`.

        Parameters
        ----------
        $X
        times : float or array-like of shape (n_times,)
            In the unit of the durations.
        $offset

        Returns
        -------
        ndarray of shape (n_rows, n_times)
        """
        risks = self._predict_outputs(X, offset)[:, 0]
        return self.curves_.predict_survival(risks, times)

    def predict_median(self, X: TableLike, offset: ArrayLike | None = None) -> FloatArray:
        """Predict the first time at which the survival probability is at most 0.5.

        Parameters
        ----------
        $X
        $offset

        Returns
        -------
        ndarray of shape (n_rows,)
            Infinity where the curve stays above 0.5 over the follow-up of the training rows.
        """
        risks = self._predict_outputs(X, offset)[:, 0]
        return self.curves_.predict_median(risks)

    def score(
        self,
        X: TableLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        *,
        event: ArrayLike | None = None,
    ) -> float:
        """Compute Harrell's concordance index, which is NaN if no two rows are comparable.

        Parameters
        ----------
        $X
        y : array-like, optional
            As for `fit`.
        $sample_weight
        $offset
        event : array-like of shape (n_rows,), optional
            As for `fit`.

        Returns
        -------
        float
        """
        dataset = encode_dataset(self, *attach_events(X, y, event), sample_weight, offset)
        return score_concordance(predict_dataset(self, dataset)).value

    def _count_loss_outputs(self) -> int:
        return 1

    def _check_fit(self, dataset: BaseDataset, has_eval_set: bool, is_continued: bool) -> None:
        if is_continued and self.loss != self.curves_.loss:
            raise SapwoodError(f"A continued fit must keep loss={self.curves_.loss!r}. Fit a new model.")
        if not dataset.compute_target_range()[1][1]:
            raise SapwoodError("Every row is censored (event 0), so there is no event to learn from.")

    def _create_objective(self, parts: list[BaseDataset]) -> Objective:
        if self.loss == "aft":
            for part in parts:
                list(part.partitions.collect(_require_positive_durations))
            return AcceleratedFailureTime(parts[0], self._get_seed())
        if not all(isinstance(part, Dataset) for part in parts):
            raise SapwoodError(
                "loss='cox' cannot be fitted on partitions, since its risk sets span all rows. "
                "Use loss='aft', or fit in memory."
            )
        return CoxPartialLikelihood()

    def _resolve_eval_metric(self, problem: Problem) -> EvalMetric | None:
        self.curves_ = SurvivalCurves(self.loss, StepCurve(np.zeros(0), np.zeros(0)))  # Until `_finish_fit`.
        if (eval_metric := super()._resolve_eval_metric(problem)) and eval_metric.metric.name == "integrated_brier":
            raise SapwoodError("eval_metric='integrated_brier' needs curves, which are fitted last. Use 'concordance'.")
        return eval_metric

    def _finish_fit(self, fit: FitContext) -> None:
        rows = fit.dataset.sample(MAX_BASELINE_ROWS, fit.problem.seed)
        risks = self._predict_outputs(rows.table, rows.offsets)[:, 0]
        self.curves_ = SurvivalCurves.fit(self.loss, rows.target, get_weights(rows), risks)

    def _encode_fitted(self, common: CommonFields) -> FittedBoostingRecord:
        record = super()._encode_fitted(common)
        record.survival = SurvivalRecord.encode(self.curves_)
        return record

    def _decode_fitted(self, fitted: object) -> FittedBoostingRecord:
        record = super()._decode_fitted(fitted)
        if record.survival is None or len(record.target_names) != 2:
            raise ValueError("it needs a baseline survival curve and two targets")
        self.curves_ = record.survival.decode()
        self.curves_.validate()
        return record


def _require_positive_durations(partition: Dataset) -> None:
    if not (durations := partition.target[:, 0]).all():
        row = partition.get_input_row_number(durations.argmin())
        raise SapwoodError(f"loss='aft' needs durations above 0, but row {row} has 0. Use loss='cox'.")
