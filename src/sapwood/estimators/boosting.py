"""Gradient-boosted trees: from parameters and inputs to a `Problem`, and from its result to fitted attributes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Real
from operator import attrgetter
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from sapwood.boosting.backend import Backend
from sapwood.boosting.booster import CPU_BACKEND
from sapwood.boosting.conformal import ConformalIntervals, fit_intervals
from sapwood.boosting.extremes import Extremes, add_segment, compute_intercept_shift, find_extremes, segment_extremes
from sapwood.boosting.fit import FitRequest, FitResult, fit_ensemble
from sapwood.boosting.presets import EFFORTS, EffortName, Member
from sapwood.boosting.problem import BoosterParams, Problem
from sapwood.boosting.train import Callback
from sapwood.data.adapters import ColumnKey, is_partitioned
from sapwood.data.dataset import BaseDataset, Dataset
from sapwood.data.inference import find_schema_changes
from sapwood.data.large_table import FitInputs, LargeTable
from sapwood.data.schema import Kind, Schema
from sapwood.data.table import Table, TableLike
from sapwood.estimators import ensembles
from sapwood.estimators.base import Classifier, CommonFields, Estimator, Regressor, squeeze_outputs
from sapwood.estimators.category_usage import find_ensemble_categories
from sapwood.metrics.builtin import resolve_metric
from sapwood.metrics.eval_metric import EvalMetric
from sapwood.metrics.predictions import get_weights
from sapwood.model.cross_fitting import HeldOutPredictions
from sapwood.model.inputs import InputSpec, encode_dataset, encode_table, prepare_offsets, prepare_partitions
from sapwood.model.labels import ClassWeight, compute_class_weights
from sapwood.model.outputs import build_predictions
from sapwood.model.parameters import (
    BinCount,
    Count,
    CountFromTwo,
    Fraction,
    NonNegative,
    Positive,
    ProperFraction,
    Range,
    check_parameters,
)
from sapwood.model.protocols import require_fitted
from sapwood.objectives import pointwise
from sapwood.objectives.base import Objective
from sapwood.objectives.links import Link, compute_linked_outputs
from sapwood.runtime.arrays import require_array
from sapwood.runtime.errors import SapwoodError, require_extra
from sapwood.runtime.types import BoolArray, FloatArray, IntArray
from sapwood.serialization.archive import convert_record
from sapwood.serialization.ensemble_records import EnsembleRecord, FittedBoostingRecord, IntervalsRecord, MemberRecord
from sapwood.trees.ensemble import Ensemble, concatenate_ensembles, select_trees
from sapwood.trees.predict.predictor import get_predictor
from sapwood.trees.warmup import compile_shared_kernels

DIRECTIONS = {1: 1, -1: -1, 0: 0, "increasing": 1, "decreasing": -1}
MEAN_LOSS_LINKS = {"squared_error": Link.IDENTITY, "poisson": Link.EXP, "gamma": Link.EXP, "tweedie": Link.EXP}

LossName = Literal["squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie"]
type EvalSet = Table | LargeTable | tuple[object, ...] | list[tuple[object, ...]]


class FitContext(NamedTuple):
    """The inputs and the result of boosting, from which a subclass fits the rest of its model."""

    dataset: BaseDataset
    problem: Problem
    request: FitRequest
    result: FitResult
    extremes: Extremes | None
    backend: Backend


@dataclass(kw_only=True, eq=False, repr=False)
class BaseBoosting(Estimator):
    """The base class of gradient boosting.

    Parameters
    ----------
    n_estimators : int, optional
        The number of rounds of a single booster. By default, boosters are tuned on held-out rows and blended. Every
        parameter from `learning_rate` to `multi_strategy` that is not set is then tuned, and otherwise has the
        value in brackets.
    effort : {"low", "medium", "high"}, default="medium"
        How many boosters, folds and rounds the tuning uses.
    learning_rate : float, optional
        The fraction of each Newton step that is taken [0.1].
    max_depth : int, None or "auto", default="auto"
        The maximum depth [6]. None is unlimited, as is "auto" if `max_leaf_nodes` is set.
    max_leaf_nodes : int, optional
        The maximum number of leaves [unlimited]. Leaves are split in order of gain.
    min_samples_leaf : int, optional
        The minimum number of rows in a leaf [1].
    min_child_weight : float, optional
        The minimum hessian sum of a leaf [1, or 1% of the total, or that of 20 rows].
    l1_regularization, l2_regularization : float, optional
        The penalties on leaf values [0, 1].
    min_split_gain : float, optional
        The minimum loss reduction of a split [0].
    subsample : float, optional
        The fraction of rows drawn for each tree [1].
    colsample_bytree, max_features : float, optional
        The fraction of columns drawn for each tree, and the fraction of those drawn for each node [1, 1].
    splitter : {"best", "random"}, optional
        Whether to try every threshold of a column, or one random threshold ["best"].
    multi_strategy : {"one_output_per_tree", "multi_output_tree"}, optional
        Whether each class or target has its own trees, or all share them ["one_output_per_tree"].
    max_bins : int, default=255
        The maximum number of bins of a column, besides one for missing values.
    monotone_constraints : dict, optional
        Maps a column to 1 or "increasing", or to -1 or "decreasing".
    interaction_constraints : list of lists, optional
        Groups of columns that may share a branch. The columns in no group form one more.
    validation_fraction : float, default=0.2
        The fraction of rows held out for early stopping.
    n_iter_no_change : int, optional
        Stop after this many rounds without a lower held-out loss, and refit on all rows.
    eval_metric : str or callable, optional
        What early stopping and the tuning optimize in place of the held-out loss: a built-in metric such as "auc",
        or a function `(y_true, y_pred, weights)` that returns a loss.
    warm_start : bool, default=False
        Whether `fit` keeps the existing trees and adds rounds, up to `n_estimators`.
    device : {"cpu", "cuda"}, default="cpu"
        Where to train. "cuda" needs an NVIDIA GPU and the `cuda` extra, and gives the same model.

    Attributes
    ----------
    n_estimators_ : int
        The number of rounds; for a blend, that of its longest member.
    best_iteration_ : int
        The round, from 1, up to which trees were kept. It equals `n_estimators_`.
    members_ : list of Member
        The blended boosters with their parameters and loss curves, the main one first.
    loss_history_ : dict of ndarray
        The main member's mean loss before its first round and after each: "training", and "held_out" if any.
    $feature_importances
    tree_rounds_ : ndarray of shape (n_trees,)
        The round, from 1, of each tree.
    needs_offset_ : bool
        Whether the fit had an offset, so that predictions require one.
    output_sign_ : {1, -1}
        -1 if the first of two classes was positive at fit. Offsets and monotone constraints refer to that class,
        whereas the raw score is always the log odds of the second.
    """

    family = "boosting"

    n_estimators: Count | None = None
    effort: EffortName = "medium"
    learning_rate: Positive | None = None
    max_depth: Count | Literal["auto"] | None = "auto"
    max_leaf_nodes: CountFromTwo | None = None
    min_samples_leaf: Count | None = None
    min_child_weight: NonNegative | None = None
    l1_regularization: NonNegative | None = None
    l2_regularization: NonNegative | None = None
    min_split_gain: NonNegative | None = None
    subsample: Fraction | None = None
    colsample_bytree: Fraction | None = None
    max_features: Fraction | None = None
    splitter: Literal["best", "random"] | None = None
    multi_strategy: Literal["one_output_per_tree", "multi_output_tree"] | None = None
    max_bins: BinCount = 255
    monotone_constraints: Mapping[ColumnKey, int | str] | None = None
    interaction_constraints: Iterable[Iterable[ColumnKey]] | None = None
    validation_fraction: Annotated[float, Range(above=0, at_most=0.5)] = 0.2
    n_iter_no_change: Count | None = None
    eval_metric: str | Callable[[np.ndarray, FloatArray, FloatArray], float] | None = None
    warm_start: bool = False
    device: Literal["cpu", "cuda"] = "cpu"

    model_: Ensemble = field(init=False)
    members_: list[Member] = field(init=False)
    tree_rounds_: IntArray = field(init=False)
    needs_offset_: bool = field(init=False, default=False)
    output_sign_: Literal[1, -1] = field(init=False, default=1)

    feature_importances_ = property(ensembles.compute_feature_importances)
    to_text = ensembles.to_text
    _find_used_categories = ensembles.find_used_categories

    def fit(
        self,
        X: TableLike | LargeTable,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        eval_set: EvalSet | None = None,
        offset: ArrayLike | None = None,
        callback: Callback | None = None,
    ) -> Self:
        """Fit the model on rows in memory, on Dask collections, or on the result of `scan`.

        Parameters
        ----------
        $X
        $y
        $sample_weight
        eval_set : Table or tuple, optional
            Rows for early stopping, in place of held-out ones: a Table, or (X, y[, sample_weight[, offset]]).
        offset : array-like of shape (n_rows,) or (n_rows, n_outputs), optional
            Added to the raw scores before the link.
        callback : callable, optional
            Called with a `Round` after each round. A true result ends the fit.

        Returns
        -------
        $self
        """
        eval_inputs = None if eval_set is None else parse_eval_set(eval_set)
        return self._fit_boosters(FitInputs(X, y, sample_weight, offset), eval_inputs, callback)

    def _fit_boosters(self, inputs: FitInputs, eval_set: FitInputs | None, callback: Callback | None) -> Self:
        is_continued = self.warm_start and self.__sklearn_is_fitted__()
        dataset = self._prepare_continued_fit(inputs) if is_continued else self._prepare_first_fit(inputs)
        self._check_fit(dataset, eval_set is not None, is_continued)
        n_rounds = self._count_added_rounds() if is_continued else self.n_estimators
        extremes = self._find_extremes(dataset)
        problem, mean_offset = self._build_problem(dataset, eval_set, extremes, is_continued)
        user_params, effort = self._collect_user_params(is_continued), EFFORTS[self.effort]
        request = FitRequest(user_params, effort, n_rounds, self.n_iter_no_change, self.validation_fraction, callback)
        with (
            compile_shared_kernels(problem.n_threads),
            _open_backend(problem.parts, self.n_jobs, self.device) as backend,
        ):
            result = fit_ensemble(problem, request, backend)
        if is_continued:
            self._append_result(result)
        else:
            self.members_, self.tree_rounds_ = result.members, result.tree_rounds
            self.model_ = replace(result.ensemble, base=result.ensemble.base - mean_offset)
        self._finish_fit(FitContext(dataset, problem, request, result, extremes, backend.local))
        return self

    def score(
        self,
        X: TableLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> float:
        """Compute the accuracy of a classifier, or the R squared of a regressor.

        Parameters
        ----------
        $X
        $y
        $sample_weight
        $offset

        Returns
        -------
        float
        """
        return self._score_dataset(encode_dataset(self, X, y, sample_weight, offset))

    def describe(self) -> str:
        """Return a line for each blended booster, with its weight and parameters."""
        require_fitted(self)
        return "\n".join(map(str, self.members_))

    @property
    def n_estimators_(self) -> int:
        return int(self.tree_rounds_.max())

    @property
    def best_iteration_(self) -> int:
        return self.n_estimators_

    @property
    def loss_history_(self) -> dict[str, FloatArray]:
        curves = {"training": self.members_[0].training_losses, "held_out": self.members_[0].held_out_losses}
        return {name: curve for name, curve in curves.items() if len(curve)}

    def _prepare_first_fit(self, inputs: FitInputs) -> BaseDataset:
        spec = replace(self._start_fit(), n_outputs=self._count_loss_outputs())
        dataset, spec = prepare_partitions(inputs, spec, "fit")
        self._store_spec(dataset, spec)
        self.needs_offset_ = dataset.sample_partition.offsets is not None
        return dataset

    def _prepare_continued_fit(self, inputs: FitInputs) -> BaseDataset:
        check_parameters(self)
        self._count_added_rounds()
        if not is_partitioned(inputs.X):
            self._add_new_categories(inputs.X)
        dataset = self._encode_more_rows(inputs, "the new rows")
        if any(dataset.partitions.collect(attrgetter("table.n_unseen"))):
            raise SapwoodError("A fit that is continued on partitions cannot learn new categories. Fit a new model.")
        if (dataset.sample_partition.offsets is not None) != self.needs_offset_:
            raise SapwoodError("To continue a fit, pass an offset if, and only if, the first fit had one.")
        return dataset

    def _count_added_rounds(self) -> int:
        if self.n_estimators is None or self.n_estimators <= self.n_estimators_:
            raise SapwoodError(f"To continue a fit, set n_estimators above the {self.n_estimators_} that it has.")
        return self.n_estimators - self.n_estimators_

    def _add_new_categories(self, X: TableLike) -> None:
        if (table := Table.from_schema(self.schema_, X, type(self).__name__, self.n_jobs)).unseen:
            changed = find_schema_changes(table.source, self.schema_, ()).columns
            self.schema_ = self.schema_.merge(Schema(tuple(each for each in changed if each.name in table.unseen)))
            self.model_ = replace(self.model_, features=self.model_.features.extend_categories(self.schema_))

    def _encode_more_rows(self, inputs: FitInputs, description: str) -> BaseDataset:
        """Encode rows other than those that determined the schema and the classes."""
        dataset, _ = prepare_partitions(
            inputs, InputSpec.from_model(self, "score", self._count_loss_outputs()), "score"
        )
        if self.task == "classification":
            list(dataset.partitions.collect(partial(_require_known_labels, description)))
        return dataset

    def _build_problem(
        self, dataset: BaseDataset, eval_set: FitInputs | None, extremes: Extremes | None, is_continued: bool
    ) -> tuple[Problem, FloatArray]:
        """Apply the class weights, the offsets and any earlier trees to the rows, and create their objective.

        Also return the mean offset, which the booster treats as part of the base score.
        """
        parts = [dataset]
        if eval_set is not None:
            parts.append(self._encode_more_rows(eval_set, "eval_set"))
            if (parts[1].sample_partition.offsets is not None) != self.needs_offset_:
                raise SapwoodError("Give both the fit and eval_set an offset, or neither: (X, y, None, offset).")
        parts = self._apply_class_weights(parts)
        if extremes is not None:
            parts = [_select_ordinary_rows(part, extremes) for part in parts]
        if self.needs_offset_ and self.output_sign_ < 0:
            parts = [part.map_partitions(_negate_offsets) for part in parts]
        mean_offset = np.zeros(1)
        if self.needs_offset_ and not (isinstance(self, BoostingRegressor) and callable(self.loss)):
            mean_offset = parts[0].compute_mean(attrgetter("offsets"))
            parts = [part.map_partitions(lambda partition: partition.add_offsets(-mean_offset)) for part in parts]
        objective, n_threads = self._create_objective(parts), self._get_thread_count()
        if is_continued:
            trees, threads_per_partition = self.model_, dataset.partitions.get_threads_per_partition(n_threads)

            def add_earlier_scores(partition: Dataset) -> Dataset:
                scores = get_predictor(trees).predict_raw(partition.table, threads_per_partition)
                return partition.add_offsets(scores + mean_offset - objective.base_score)

            parts = [part.map_partitions(add_earlier_scores) for part in parts]
        monotone, groups = self._resolve_constraints(dataset)
        if monotone and objective.link == Link.SOFTMAX:
            raise SapwoodError("Monotone constraints need two classes or a numeric target, to have a direction.")
        if monotone and self.multi_strategy == "multi_output_tree":
            raise SapwoodError("Monotone constraints need multi_strategy='one_output_per_tree'.")
        seed = self._get_seed() ^ (self.n_estimators_ << 32 if is_continued else 0)
        test = parts[1] if len(parts) > 1 else None
        problem = Problem(parts[0], objective, seed, n_threads, self.max_bins, test, monotone, groups)
        return replace(problem, metric=self._resolve_eval_metric(problem)), mean_offset

    def _resolve_eval_metric(self, problem: Problem) -> EvalMetric | None:
        if self.eval_metric is None:
            return None
        outputs = compute_linked_outputs(problem.objective.link, problem.objective.base_score[None])
        example = build_predictions(
            self, outputs, problem.training.sample_partition.target[:1], np.ones(1), np.arange(1)
        )
        return EvalMetric(resolve_metric(self.eval_metric, example, "eval_metric"), partial(build_predictions, self))

    def _resolve_constraints(self, dataset: BaseDataset) -> tuple[dict[int, int], list[set[int]]]:
        table = dataset.sample_partition.table
        direction_by_column = _resolve_monotone_constraints(table, self.monotone_constraints or {})
        groups = _resolve_interaction_constraints(table, self.interaction_constraints or ())
        return {column: direction * self.output_sign_ for column, direction in direction_by_column.items()}, groups

    def _collect_user_params(self, is_continued: bool) -> dict[str, Any]:
        """Return the booster parameters that the user set. A continued fit takes the others from its main member."""
        values = {each.name: vars(self).get(each.name) for each in fields(BoosterParams)}
        params = {name: np.asarray(value).item() for name, value in values.items() if value not in (None, "auto")}
        if self.max_depth is None or (self.max_depth == "auto" and self.max_leaf_nodes):
            params["max_depth"] = None
        if not is_continued:
            return params
        earlier = {name: value for name, value in vars(self.members_[0].params).items() if name != "seed"}
        if params.get("multi_strategy", earlier["multi_strategy"]) != earlier["multi_strategy"]:
            raise SapwoodError("multi_strategy cannot change while a fit is continued.")
        return earlier | params

    def _append_result(self, result: FitResult) -> None:
        if result.ensemble.link != self.model_.link or len(result.ensemble.base) != len(self.model_.base):
            raise SapwoodError("A continued fit must keep the link and the outputs of its loss. Fit a new model.")
        self._mark_continued()
        self.tree_rounds_ = np.append(self.tree_rounds_, result.tree_rounds + self.n_estimators_)
        self.model_ = concatenate_ensembles([self.model_, result.ensemble])
        earlier, later = self.members_[0], result.members[0]
        if len(self.members_) > 1 or earlier.params != replace(later.params, seed=earlier.params.seed):
            self.members_ = [*self.members_, later]
        else:
            training = np.append(earlier.training_losses[: earlier.n_rounds], later.training_losses)
            held_out = np.append(earlier.held_out_losses[: earlier.n_rounds], later.held_out_losses)
            self.members_ = [
                replace(earlier, n_rounds=self.n_estimators_, training_losses=training, held_out_losses=held_out)
            ]

    def _predict_outputs(self, X: TableLike, offset: ArrayLike | None = None) -> FloatArray:
        if offset is None and not self.needs_offset_:
            return ensembles.predict_ensemble(self, X)
        scores = self._predict_scores(X, offset)
        return compute_linked_outputs(self.model_.link, scores)

    def _predict_scores(self, X: TableLike, offset: ArrayLike | None) -> FloatArray:
        table = encode_table(self, X)
        offsets = self._convert_offsets(table, offset)
        return get_predictor(self.model_).predict_raw(table, self._get_thread_count()) + offsets

    def _iter_staged_outputs(self, X: TableLike, offset: ArrayLike | None) -> Iterator[FloatArray]:
        table = encode_table(self, X)
        scores = self.model_.base + self._convert_offsets(table, offset)
        without_base = replace(self.model_, base=np.zeros_like(self.model_.base))
        for round_number in range(1, self.n_estimators_ + 1):
            trees = select_trees(without_base, np.flatnonzero(self.tree_rounds_ == round_number))
            scores = scores + get_predictor(trees).predict_raw(table, self._get_thread_count())
            yield compute_linked_outputs(self.model_.link, scores)

    def _convert_offsets(self, table: Table, offset: ArrayLike | None) -> FloatArray | float:
        offsets = prepare_offsets(self, table, len(table), offset)
        return 0.0 if offsets is None else self.output_sign_ * offsets

    def _encode_fitted(self, common: CommonFields) -> FittedBoostingRecord:
        return FittedBoostingRecord(
            *common,
            model=EnsembleRecord.encode(self.model_),
            members=list(map(MemberRecord.encode, self.members_)),
            tree_rounds=self.tree_rounds_,
            requires_offset=self.needs_offset_,
            intervals=None,
            output_sign=self.output_sign_,
        )

    def _decode_fitted(self, fitted: object) -> FittedBoostingRecord:
        record = convert_record(fitted, FittedBoostingRecord)
        self.model_, self.members_ = record.model.decode(), [member.decode() for member in record.members]
        self.tree_rounds_, self.needs_offset_ = record.tree_rounds, record.requires_offset
        self.output_sign_ = record.output_sign
        return record

    def _check_loaded(self) -> None:
        self.model_.validate(self.schema_, self._count_loss_outputs() or ensembles.count_outputs(self))
        require_array(self.tree_rounds_, np.int32, (self.model_.n_trees,), (1, self.model_.n_trees + 1))

    def _create_objective(self, parts: list[BaseDataset]) -> Objective:
        """`parts` holds the training rows, and then those of `eval_set` if any."""
        raise NotImplementedError

    def _apply_class_weights(self, parts: list[BaseDataset]) -> list[BaseDataset]:
        return parts

    def _count_loss_outputs(self) -> int | None:
        """Return the number of outputs if the loss determines it, and not the classes or targets."""
        return None

    def _find_extremes(self, dataset: BaseDataset) -> Extremes | None:
        """Return the extreme targets that the booster must not be fitted on, if there are any."""
        return None

    def _check_fit(self, dataset: BaseDataset, has_eval_set: bool, is_continued: bool) -> None:
        """Reject, before any boosting, a fit that `_finish_fit` could not complete."""

    def _finish_fit(self, fit: FitContext) -> None:
        """Fit whatever depends on the booster's result."""


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingClassifier(BaseBoosting, Classifier):
    """Regularized second-order boosting of the log loss (Chen and Guestrin 2016). See docs/boosting.md.

    Parameters
    ----------
    $class_weight

    Examples
    --------
    >>> rows = [{"leaf": "lobed", "height": 30}, {"leaf": "needle", "height": None}] * 5
    >>> model = BoostingClassifier().fit(rows, ["oak", "pine"] * 5)
    >>> model.predict({"leaf": "needle", "height": None}).tolist()
    ['pine']
    """

    class_weight: ClassWeight = None

    def predict_proba(self, X: TableLike, offset: ArrayLike | None = None) -> FloatArray:
        """Predict class probabilities.

        Parameters
        ----------
        $X
        $offset

        Returns
        -------
        $probabilities
        """
        return self._apply_calibration(self._predict_outputs(X, offset))

    def predict(self, X: TableLike, offset: ArrayLike | None = None) -> np.ndarray:
        """Predict class labels, as `decision_` selects them.

        Parameters
        ----------
        $X
        $offset

        Returns
        -------
        $labels
        """
        return self._predict_labels(X, offset)

    def decision_function(self, X: TableLike, offset: ArrayLike | None = None) -> FloatArray:
        """Compute the raw scores: the sum of the trees, before the link and any calibration.

        Parameters
        ----------
        $X
        $offset

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_classes)
            With two classes, the log odds of `classes_[1]` whatever `positive` is, as scikit-learn's scorers assume.
        """
        return squeeze_outputs(self._predict_scores(X, offset))

    def staged_predict_proba(self, X: TableLike, offset: ArrayLike | None = None) -> Iterator[FloatArray]:
        """Predict class probabilities after each round.

        Parameters
        ----------
        $X
        $offset

        Yields
        ------
        $probabilities
        """
        return map(self._apply_calibration, self._iter_staged_outputs(X, offset))

    def staged_predict(self, X: TableLike, offset: ArrayLike | None = None) -> Iterator[np.ndarray]:
        """Predict class labels after each round.

        Parameters
        ----------
        $X
        $offset

        Yields
        ------
        $labels
        """
        return map(self.decide, self.staged_predict_proba(X, offset))

    def _store_spec(self, dataset: BaseDataset, spec: InputSpec) -> None:
        super()._store_spec(dataset, spec)
        self.output_sign_ = -1 if len(self.classes_) == 2 and self.decision_.positive == 0 else 1

    def _check_fit(self, dataset: BaseDataset, has_eval_set: bool, is_continued: bool) -> None:
        if self.calibration is None or has_eval_set:
            return
        if is_continued:
            raise SapwoodError("With `calibration`, a continued fit needs an eval_set that no round was trained on.")
        if not isinstance(dataset, Dataset) and self.n_estimators and not self.n_iter_no_change:
            raise SapwoodError(
                "On partitioned rows, `calibration` with n_estimators needs n_iter_no_change or eval_set."
            )

    def _finish_fit(self, fit: FitContext) -> None:
        self._fit_calibrator(partial(self._predict_held_out, fit.dataset, fit.result))

    def _predict_held_out(self, dataset: BaseDataset, result: FitResult) -> HeldOutPredictions:
        """Reuse the rows that the fit held out, if any, without their class weights."""
        if result.held_out is None:
            return self._cross_fit(dataset.sample(len(dataset), 0))
        rows, scores = result.held_out
        weights = get_weights(rows)
        if self.class_weight is not None:
            weights = weights / compute_class_weights(self.class_weight, self.classes_, dataset)[rows.target]
        return compute_linked_outputs(result.ensemble.link, scores), rows.target, weights

    def _create_objective(self, parts: list[BaseDataset]) -> Objective:
        return pointwise.LogLoss(parts[0], len(self.classes_))

    def _apply_class_weights(self, parts: list[BaseDataset]) -> list[BaseDataset]:
        if self.class_weight is None:
            return parts
        factors = compute_class_weights(self.class_weight, self.classes_, parts[0])
        parts = [part.map_partitions(partial(_multiply_weights, factors)) for part in parts]
        return parts if factors.all() else [part.filter_rows(lambda rows: factors[rows.target] > 0) for part in parts]


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingRegressor(BaseBoosting, Regressor):
    """Regularized second-order boosting of one or several numeric targets. See docs/boosting.md.

    Parameters
    ----------
    loss : str or callable, default="squared_error"
        "squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma" or "tweedie"; or a function
        `loss(y, scores)` that returns gradients and hessians.
    quantile : float or list of float, optional
        The quantiles of `loss="quantile"`, in increasing order. By default the median.
    huber_delta : float, optional
        The residual at which `loss="huber"` becomes linear. By default 1.345 robust standard deviations of the target.
    tweedie_power : float, default=1.5
        The variance power of `loss="tweedie"`, between 1 and 2.

    Attributes
    ----------
    output_names_ : list of str
        The target or quantile of each column of `predict`.
    quantiles_ : list of float or None
        The quantiles that were fitted.
    intervals_ : ConformalIntervals or None
        The residual model behind `predict_interval`, if the fit held out rows.
    """

    supports_multi_output = True

    loss: LossName | Callable[[FloatArray, FloatArray], tuple[ArrayLike, ArrayLike]] = "squared_error"
    quantile: ProperFraction | Iterable[float] | None = None
    huber_delta: Positive | None = None
    tweedie_power: Annotated[float, Range(above=1, below=2)] = 1.5

    quantiles_: list[float] | None = field(init=False)
    intervals_: ConformalIntervals | None = field(init=False)

    def predict(self, X: TableLike, offset: ArrayLike | None = None) -> FloatArray:
        """Predict the target.

        Parameters
        ----------
        $X
        $offset

        Returns
        -------
        $predictions
        """
        return squeeze_outputs(self._predict_outputs(X, offset))

    def staged_predict(self, X: TableLike, offset: ArrayLike | None = None) -> Iterator[FloatArray]:
        """Predict the target after each round.

        Parameters
        ----------
        $X
        $offset

        Yields
        ------
        $predictions
        """
        return map(squeeze_outputs, self._iter_staged_outputs(X, offset))

    def predict_interval(self, X: TableLike, coverage: float = 0.9, offset: ArrayLike | None = None) -> FloatArray:
        """Predict conformal intervals, calibrated on the rows that the fit held out.

        Parameters
        ----------
        $X
        coverage : float, default=0.9
            The fraction of new targets that the intervals should contain.
        $offset

        Returns
        -------
        ndarray of shape (n_rows, 2) or (n_rows, n_targets, 2)
            The lower and upper bounds.
        """
        table = encode_table(self, X)
        if self.intervals_ is None:
            raise SapwoodError(
                "Intervals come from the errors of held-out rows, and this fit has none: it held out too few rows, "
                "or predicts several quantiles. Leave n_estimators at None, or pass an eval_set."
            )
        predictions = self._predict_outputs(table, offset)
        bounds = self.intervals_.predict_bounds(predictions, table, coverage, self._get_thread_count())
        return squeeze_outputs(np.maximum(bounds, 0) if self.model_.link == Link.EXP else bounds)

    @property
    def output_names_(self) -> list[str]:
        is_by_quantile = len(self.model_.base) > len(self.target_names_)
        return [f"{quantile:g}" for quantile in self.quantiles_ or ()] if is_by_quantile else self.target_names_

    def _resolve_eval_metric(self, problem: Problem) -> EvalMetric | None:
        self.quantiles_ = self._resolve_quantiles()  # They determine which metrics apply.
        return super()._resolve_eval_metric(problem)

    def _resolve_quantiles(self) -> list[float] | None:
        if self.loss != "quantile":
            if self.quantile is not None:
                raise SapwoodError("quantile is set, but it has no effect without loss='quantile'.")
            return None
        values = np.array(0.5 if self.quantile is None else self.quantile, ndmin=1)
        if values.dtype.kind != "f" or values.ndim > 1 or not values.size or not (np.diff([0, *values, 1]) > 0).all():
            raise SapwoodError(f"quantile must be numbers between 0 and 1 in increasing order, not {self.quantile!r}.")
        return values.tolist()

    def _count_loss_outputs(self) -> int | None:
        return len(self._resolve_quantiles() or ()) or None

    def _get_tweedie_power(self) -> float:
        return 1.0 if self.loss == "poisson" else 2.0 if self.loss == "gamma" else self.tweedie_power

    def _create_objective(self, parts: list[BaseDataset]) -> Objective:
        if self.huber_delta is not None and self.loss != "huber":
            raise SapwoodError("huber_delta is set, but it has no effect without loss='huber'.")
        if callable(self.loss):
            return pointwise.CustomObjective(self.loss, len(self.target_names_))
        if self.loss == "squared_error":
            return pointwise.SquaredError(parts[0], self._get_seed())
        if self.loss == "huber":
            return pointwise.Huber(parts[0], self._get_seed(), self.huber_delta)
        if self.loss in ("absolute_error", "quantile"):
            return pointwise.Quantile(parts[0], self._get_seed(), self._resolve_quantiles())
        pointwise.require_tweedie_target(parts[-1], self._get_tweedie_power())
        return pointwise.Tweedie(parts[0], self._get_tweedie_power())

    def _find_extremes(self, dataset: BaseDataset) -> Extremes | None:
        link = MEAN_LOSS_LINKS.get(self.loss) if isinstance(self.loss, str) else None
        if link is None or (extremes := find_extremes(dataset, link)) is None:
            return None
        if link == Link.EXP:  # An invalid target is an error, not an outlier.
            pointwise.require_tweedie_target(dataset, self._get_tweedie_power())
        return segment_extremes(dataset, extremes, *self._resolve_constraints(dataset))

    def _finish_fit(self, fit: FitContext) -> None:
        """Calibrate the intervals, and add the extreme targets that the booster did not see."""
        dataset, problem, request, result, extremes, backend = fit
        self.intervals_, shift = None, np.zeros(1)
        if extremes is not None:
            shift = compute_intercept_shift(self.model_, dataset, extremes)
            self.model_ = replace(self.model_, base=self.model_.base + shift)
        if result.held_out is not None and len(result.ensemble.base) == len(self.target_names_):
            held_out, scores = result.held_out
            predictions = compute_linked_outputs(result.ensemble.link, scores + shift)
            self.intervals_ = fit_intervals(held_out, predictions, problem.seed, problem.n_threads, backend)

        def fit_segment(rows: Dataset, outputs: FloatArray) -> tuple[FitResult, float]:
            objective = self._create_objective([rows])
            rows = rows.add_offsets(outputs - objective.base_score)
            segment_problem = Problem(rows, objective, problem.seed, problem.n_threads, self.max_bins)
            user_params = {**request.user_params, "multi_strategy": result.members[0].params.multi_strategy}
            segment_request = replace(request, user_params=user_params, callback=None)
            return fit_ensemble(segment_problem, segment_request, backend), objective.unit

        # A segment's splits would be on the same branches as those of its booster.
        fitter = None if problem.monotone_constraints or problem.interaction_groups else fit_segment
        for segment in extremes.segments if extremes else ():
            self.model_, self.intervals_ = add_segment(
                self.model_, self.intervals_, dataset, segment, problem.objective, fitter
            )
            n_added = self.model_.n_trees - len(self.tree_rounds_)
            self.tree_rounds_ = np.pad(self.tree_rounds_, (0, n_added), constant_values=self.n_estimators_)

    def _encode_fitted(self, common: CommonFields) -> FittedBoostingRecord:
        if self._resolve_quantiles() != self.quantiles_:  # A file has only the parameters to name its outputs by.
            raise SapwoodError("loss or quantile was changed after the fit. Set it back, or fit again.")
        record = super()._encode_fitted(common)
        record.intervals = IntervalsRecord.encode(self.intervals_) if self.intervals_ else None
        return record

    def _decode_fitted(self, fitted: object) -> FittedBoostingRecord:
        record = super()._decode_fitted(fitted)
        self.intervals_ = record.intervals.decode() if record.intervals else None
        self.quantiles_ = self._resolve_quantiles()
        return record

    def _find_used_categories(self) -> BoolArray:
        scale_models = [self.intervals_.scale_model] if self.intervals_ else []
        return find_ensemble_categories([self.model_, *scale_models], self.schema_)

    def _check_loaded(self) -> None:
        super()._check_loaded()
        if self.intervals_ is not None:
            self.intervals_.validate(self.schema_, len(self.target_names_))


def parse_eval_set(eval_set: EvalSet) -> FitInputs:
    unwrapped = eval_set[0] if isinstance(eval_set, list) and len(eval_set) == 1 else eval_set
    arguments = (unwrapped,) if isinstance(unwrapped, Table | LargeTable) else unwrapped
    if not isinstance(arguments, tuple) or not 1 <= len(arguments) <= 4:
        raise SapwoodError(
            "eval_set must be one Table, or one tuple (X, y), (X, y, weights) or (X, y, weights, offset)."
        )
    return FitInputs(*arguments)


def _require_known_labels(description: str, partition: Dataset) -> None:
    if (partition.target < 0).any():
        row = partition.get_input_row_number(partition.target.argmin())
        raise SapwoodError(f"Row {row} of {description} has a label that the training rows lack. Drop or fix it.")


def _multiply_weights(class_factors: FloatArray, partition: Dataset) -> Dataset:
    row_weights = 1 if partition.weights is None else partition.weights
    return replace(partition, weights=class_factors[partition.target] * row_weights)


def _negate_offsets(partition: Dataset) -> Dataset:
    assert partition.offsets is not None
    return replace(partition, offsets=-partition.offsets)


def _select_ordinary_rows(part: BaseDataset, extremes: Extremes) -> BaseDataset:
    """An `eval_set` with no ordinary row is kept whole."""
    has_ordinary_rows = any(part.partitions.collect(lambda partition: bool(extremes.mark_ordinary(partition).any())))
    return part.filter_rows(extremes.mark_ordinary) if has_ordinary_rows else part


def _open_backend(parts: list[BaseDataset], n_jobs: int | None, device: str) -> AbstractContextManager[Backend]:
    """Boosting runs where the training rows are."""
    clients = [getattr(part.partitions, "client", None) for part in parts]
    if device == "cuda":
        if any(clients):
            raise SapwoodError("device='cuda' does not train on a Dask cluster. Compute the rows, or use device='cpu'.")
        with require_extra("cuda"):
            from sapwood.boosting.cuda.backend import CudaBackend

        return nullcontext(CudaBackend())
    if clients[0] is None:
        if any(clients):
            raise SapwoodError("eval_set is on a cluster, but the training rows are not. Compute it first.")
        return nullcontext(CPU_BACKEND)
    from sapwood.distributed.backend import open_dask_backend

    return open_dask_backend(clients[0], n_jobs)


def _resolve_monotone_constraints(table: Table, constraints: Mapping[ColumnKey, int | str]) -> dict[int, int]:
    direction_by_column = {}
    for key, direction in constraints.items():
        index = _find_input_index(table, key, "monotone_constraints")
        if not isinstance(direction, str | Real) or direction not in DIRECTIONS:
            raise SapwoodError(f"The monotone constraint on {key!r} must be 1, -1 or 0, not {direction!r}.")
        column = table.schema.columns[index]
        if DIRECTIONS[direction] and column.kind is Kind.FREE_TEXT:
            raise SapwoodError(f"Column {key!r} is free text, which has no order to be monotone in.")
        if DIRECTIONS[direction] and column.kind in (Kind.TEXT, Kind.CODE) and not column.order:
            raise SapwoodError(
                f"Column {key!r} holds categories, which have no order to be monotone in. "
                "Pass it as an ordered categorical."
            )
        direction_by_column[index] = DIRECTIONS[direction]
    return {index: direction for index, direction in direction_by_column.items() if direction}


def _resolve_interaction_constraints(table: Table, constraints: Iterable[Iterable[ColumnKey]]) -> list[set[int]]:
    """Columns in no group form one more, as in scikit-learn."""
    groups = []
    for group in constraints:
        if isinstance(group, str) or not isinstance(group, Iterable):
            raise SapwoodError(f"interaction_constraints is a list of lists of columns, but it holds {group!r}.")
        groups.append({_find_input_index(table, key, "interaction_constraints") for key in group})
    ungrouped = set(range(len(table.schema))).difference(*groups)
    return [*groups, ungrouped] if groups and ungrouped else groups


def _find_input_index(table: Table, key: ColumnKey, parameter_name: str) -> int:
    name = table.source.names[table.source.get_column_index(key, parameter_name)]
    if name not in table.schema.names:
        raise SapwoodError(f"{parameter_name} names {name!r}, which is not an input of the model.")
    return table.schema.names.index(name)
