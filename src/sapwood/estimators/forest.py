"""Random forests, plain bagging and extra trees."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, cast
from zlib import crc32

import numpy as np

from sapwood.data.adapters import is_partitioned
from sapwood.data.dataset import Dataset
from sapwood.data.large_table import FitInputs
from sapwood.data.partitions import InMemoryPartitions, LazyPartitions
from sapwood.data.table import Table
from sapwood.estimators import ensembles
from sapwood.estimators.base import Classifier, CommonFields, Estimator, Regressor, squeeze_outputs
from sapwood.estimators.tree import (
    ClassificationCriterion,
    LeafWeightFraction,
    MaxFeatures,
    RegressionCriterion,
    apply_class_weights,
    build_tree_params,
    check_regression_target,
)
from sapwood.metrics.builtin import compute_accuracy, compute_r_squared
from sapwood.model.inputs import InputSpec, prepare_partitions
from sapwood.model.labels import ClassWeight
from sapwood.model.parameters import BinCount, Count, CountFromTwo, Fraction, NonNegative, ProperFraction
from sapwood.model.protocols import is_classifier
from sapwood.model.state import create_draft
from sapwood.runtime.errors import SapwoodError
from sapwood.runtime.types import FloatArray
from sapwood.serialization.archive import convert_record
from sapwood.serialization.ensemble_records import EnsembleRecord, FittedForestRecord
from sapwood.trees.bagging import make_bags, predict_out_of_bag, rescale_gains, select_shrinkage
from sapwood.trees.cart.builder import TreeProblem, build_forest_problem, grow_trees
from sapwood.trees.cart.state import Bags
from sapwood.trees.ensemble import Ensemble, concatenate_ensembles
from sapwood.trees.pruning import prune_trees
from sapwood.trees.shrinkage import shrink_values

OUT_OF_BAG_ATTRIBUTES = ("oob_score_", "oob_prediction_", "oob_decision_function_")


@dataclass(kw_only=True, eq=False, repr=False)
class BaseForest(Estimator):
    """The base class of forests.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of trees.
    $tree_growth
    max_features : int, float, {"auto", "sqrt", "log2"} or None, default="auto"
        The number or fraction of columns drawn at each node. "auto" is a third, and at least the square root.
    bootstrap : bool, default=True
        Whether each tree draws its rows with replacement.
    max_samples : int or float, optional
        The number or fraction of rows that each tree draws.
    max_bins : int or None, default=255
        The maximum number of bins of a column. None is the exact search.
    shrinkage : float or "auto", default="auto"
        Hierarchical shrinkage, in rows. "auto" selects it on out-of-bag rows, and 0 gives Breiman's forest.
    ccp_alpha : float, default=0.0
        Cost-complexity pruning: the impurity decrease that each split must exceed.
    oob_score : bool, default=False
        Whether to compute the out-of-bag attributes, which a model file does not store.
    warm_start : bool, default=False
        Whether `fit` keeps the existing trees and adds more, up to `n_estimators`.

    Attributes
    ----------
    shrinkage_ : float
        The value of `shrinkage` that was used.
    oob_score_ : float
        The accuracy or R squared of the out-of-bag predictions.
    $feature_importances
    """

    family = "forest"

    n_estimators: Count = 100
    criterion: str
    splitter: Literal["best", "random"] = "best"
    max_depth: Count | None = None
    max_leaf_nodes: CountFromTwo | None = None
    min_samples_split: CountFromTwo | Fraction = 2
    min_samples_leaf: Count | ProperFraction = 1
    min_weight_fraction_leaf: LeafWeightFraction = 0.0
    min_impurity_decrease: NonNegative = 0.0
    max_features: MaxFeatures | Literal["auto"] = "auto"
    bootstrap: bool = True
    max_samples: Count | Fraction | None = None
    max_bins: BinCount | None = 255
    shrinkage: NonNegative | Literal["auto"] = "auto"
    ccp_alpha: NonNegative = 0.0
    oob_score: bool = False
    warm_start: bool = False

    model_: Ensemble = field(init=False)
    shrinkage_: float = field(init=False)
    # Identifies the rows and the draws, if all trees share them. Out-of-bag rows can then be recomputed.
    _sampling_key = cast(tuple[int, ...] | None, None)  # Not a field, since it is never saved.

    feature_importances_ = property(ensembles.compute_feature_importances)
    to_text = ensembles.to_text
    apply = ensembles.apply
    decision_path = ensembles.decision_path
    _find_used_categories = ensembles.find_used_categories
    _check_loaded = ensembles.check_loaded_ensemble

    def _fit(self, inputs: FitInputs) -> None:
        for name in OUT_OF_BAG_ATTRIBUTES:
            self.__dict__.pop(name, None)
        if is_partitioned(inputs.X):
            self._fit_on_cluster(inputs)
        else:
            previous = create_draft(self) if self.warm_start and self.__sklearn_is_fitted__() else None
            self._grow_forest(self._prepare_fit(inputs), previous, grow_trees)

    def _fit_on_cluster(self, inputs: FitInputs) -> None:
        if self.warm_start or self.oob_score:
            raise SapwoodError("warm_start and oob_score need the rows in memory. Drop them, or use a sample.")
        dataset, spec = prepare_partitions(inputs, self._start_fit(), "fit")
        self._store_spec(dataset, spec)
        if isinstance(dataset.partitions, InMemoryPartitions | LazyPartitions):
            raise SapwoodError(
                "A forest needs every row in memory, here or on each worker of a cluster. Read the table whole, "
                "start a dask.distributed.Client, or use boosting."
            )
        from sapwood.distributed.forest import grow_on_workers, run_on_one_worker

        def fit_on_worker(gathered: Dataset) -> tuple[Ensemble, float]:
            self._grow_forest(gathered, None, grow_on_workers)
            return self.model_, self.shrinkage_

        self.model_, self.shrinkage_ = run_on_one_worker(dataset, fit_on_worker)
        self._sampling_key = None

    def _grow_forest(self, unweighted: Dataset, previous: BaseForest | None, grow: Callable[..., Ensemble]) -> None:
        dataset, n_classes = self._adjust_dataset(unweighted), len(self.classes_) if is_classifier(self) else 0
        seed, n_threads = self._get_seed(), self._get_thread_count()
        problem = build_forest_problem(dataset, n_classes, self.max_bins, seed, n_threads)
        bags, max_features, n_usable = self._make_bags(dataset.table), self.max_features, len(problem.usable)
        if max_features == "auto":
            max_features = max(round(n_usable**0.5), round(n_usable / 3), 1)
        params = replace(build_tree_params(self, problem, max_features, seed), is_exhaustive=False, shuffles_ties=True)
        key = (
            seed,
            bags.n_draws,
            bags.with_replacement,
            crc32(bags.units.data),
            crc32(np.ascontiguousarray(problem.target).data),
        )
        self._sampling_key = key if previous is None or previous._sampling_key == key else None
        kept = None if previous is None else self._rescale_previous_trees(previous, problem)
        tree_indices = range(0 if kept is None else kept.n_trees, self.n_estimators)
        trees = prune_trees(grow(problem, params, bags, tree_indices, n_threads), self.ccp_alpha)
        if isinstance(self, ForestClassifier) and self.voting == "hard":
            trees.values[:] = trees.values.argmax(axis=1)[:, None] == np.arange(n_classes)
            self.shrinkage_ = 0.0
        elif self.shrinkage != "auto":
            self.shrinkage_ = float(self.shrinkage)
        elif previous is None:
            self.shrinkage_ = select_shrinkage(trees, problem, params, bags, dataset.table, n_threads)
        shrink_values(trees, self.shrinkage_ * problem.median_weight, 1 / self.n_estimators, n_threads)
        self.model_ = trees if kept is None else concatenate_ensembles([kept, trees])
        if kept is None or self.model_.features.is_equivalent(problem.features):
            rescale_gains(self.model_, problem, params, bags, n_threads)
        if self.oob_score:
            outputs = np.full((len(dataset.row_mask), self.model_.values.shape[1]), np.nan)
            outputs[dataset.row_mask] = predict_out_of_bag(self.model_, problem, bags, seed, n_threads)
            self._score_out_of_bag(unweighted, outputs)

    def _make_bags(self, table: Table) -> Bags:
        fraction = self.max_samples or 1.0
        if isinstance(fraction, int | np.integer):
            fraction = fraction / len(table) if self.bootstrap else min(fraction / len(table), 1.0)
        bags = make_bags(table, fraction, bool(self.bootstrap))
        if self.oob_score and table.time is not None:
            raise SapwoodError(
                f"An out-of-bag score would let later rows predict earlier ones, but the table is ordered by "
                f"{table.time!r}. Drop oob_score, and score on the latest rows."
            )
        if self.oob_score and bags.n_draws == bags.n_units and (bags.n_units == 1 or not self.bootstrap):
            raise SapwoodError(
                "Every tree draws every row, so none is out of the bag. Drop oob_score, or use bootstrap=True "
                "or max_samples, on more than one row or group."
            )
        return bags

    def _rescale_previous_trees(self, previous: BaseForest, problem: TreeProblem) -> Ensemble:
        """Validate a warm start, and return the earlier trees scaled to their fraction of the larger forest."""
        trees, old_spec, new_spec = previous.model_, InputSpec.from_model(previous), InputSpec.from_model(self)
        if self.n_estimators <= trees.n_trees:
            raise SapwoodError(f"warm_start only adds trees. Set n_estimators above the {trees.n_trees} so far.")
        is_compatible = old_spec.schema == new_spec.schema and old_spec.target_names == new_spec.target_names
        if not (is_compatible and np.array_equal(old_spec.classes, new_spec.classes)):
            raise SapwoodError("warm_start needs the columns, categories and classes of the last fit. Fit a new model.")
        if not trees.features.select_target_transforms().is_equivalent(problem.features.select_target_transforms()):
            raise SapwoodError("With high-cardinality columns, warm_start needs the last fit's rows and random_state.")
        if self.oob_score and (self._sampling_key is None or not trees.features.is_equivalent(problem.features)):
            raise SapwoodError(
                "With warm_start, oob_score needs the rows, sampling and random_state of the earlier fits, and a "
                "model that was not saved in between. Drop oob_score, or fit a new model."
            )
        self._mark_continued()
        return replace(trees, values=trees.values * (trees.n_trees / self.n_estimators))

    def _score_out_of_bag(self, dataset: Dataset, outputs: FloatArray) -> None:
        """`outputs` has a row for each input row, and NaN where no tree left the row out."""
        is_scored = ~np.isnan(outputs[dataset.row_mask, 0])
        y_true, scored = dataset.target[is_scored], outputs[dataset.row_mask][is_scored]
        weights = None if dataset.weights is None else dataset.weights[is_scored]
        if isinstance(self, Classifier):
            self.oob_decision_function_ = outputs.clip(0, 1)
            self.oob_score_ = compute_accuracy(y_true, self.decision_(scored), weights) if len(y_true) else np.nan
        else:
            self.oob_prediction_ = squeeze_outputs(outputs)
            self.oob_score_ = compute_r_squared(y_true, scored, weights) if len(y_true) else np.nan

    def _adjust_dataset(self, dataset: Dataset) -> Dataset:
        """Apply the parameters that depend on the task."""
        raise NotImplementedError

    def _encode_fitted(self, common: CommonFields) -> FittedForestRecord:
        return FittedForestRecord(*common, EnsembleRecord.encode(self.model_), self.shrinkage_)

    def _decode_fitted(self, fitted: object) -> FittedForestRecord:
        record = convert_record(fitted, FittedForestRecord)
        self.model_, self.shrinkage_ = record.model.decode(), record.shrinkage
        return record


@dataclass(kw_only=True, eq=False, repr=False)
class ForestClassifier(BaseForest, Classifier):
    """A random forest (Breiman 2001) with hierarchical shrinkage. See docs/trees.md.

    Parameters
    ----------
    $classification_criterion
    $class_weight
    voting : {"soft", "hard"}, default="soft"
        Whether to average the trees' probabilities, or give each tree one vote and apply no shrinkage.

    Attributes
    ----------
    oob_decision_function_ : ndarray of shape (n_rows, n_classes)
        The out-of-bag probabilities of each training row, or NaN if every tree drew it.

    Examples
    --------
    >>> rows = [{"leaf": "lobed", "height": 30}, {"leaf": "needle", "height": None}] * 5
    >>> ForestClassifier().fit(rows, ["oak", "pine"] * 5).predict({"leaf": "needle", "height": None}).tolist()
    ['pine']
    """

    criterion: ClassificationCriterion = "gini"
    class_weight: ClassWeight = None
    voting: Literal["soft", "hard"] = "soft"

    _predict_outputs = ensembles.predict_class_fractions

    def _adjust_dataset(self, dataset: Dataset) -> Dataset:
        return apply_class_weights(dataset, self.classes_, self.class_weight)


@dataclass(kw_only=True, eq=False, repr=False)
class ForestRegressor(BaseForest, Regressor):
    """A random forest for one target or several. See docs/trees.md.

    Parameters
    ----------
    $regression_criterion

    Attributes
    ----------
    oob_prediction_ : ndarray of shape (n_rows,) or (n_rows, n_targets)
        The out-of-bag prediction for each training row, or NaN if every tree drew it.
    """

    supports_multi_output = True

    criterion: RegressionCriterion = "squared_error"

    _predict_outputs = ensembles.predict_ensemble

    def _adjust_dataset(self, dataset: Dataset) -> Dataset:
        return check_regression_target(dataset, self.criterion)
