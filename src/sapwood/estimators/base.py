"""The base classes: `Estimator`, and `Classifier` and `Regressor` for the two supervised tasks.

An estimator is a keyword-only dataclass of hyperparameters. What it learns beyond the schema and the classes goes in
`model_`, a dataclass of plain arrays. A family implements `_fit`, `_predict_outputs` and the four methods that
save and load it.

Methods import `explain`, `export` and `report` on first use, to keep the import of an estimator short.
"""

# Keeps `inspect.signature` from evaluating the return types that are imported only for type checking.
from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from inspect import isfunction, signature
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from sapwood.data.adapters import ColumnKey, is_partitioned
from sapwood.data.category_pruning import add_required_categories, redact_categories
from sapwood.data.dataset import BaseDataset, Dataset
from sapwood.data.large_table import FitInputs
from sapwood.data.schema import Schema
from sapwood.data.table import Table, TableLike
from sapwood.drift.reference import DriftReference, TrainingSample
from sapwood.estimators.docstrings import expand_placeholders, inherit_sections
from sapwood.metrics.builtin import compute_accuracy, compute_r_squared
from sapwood.model.calibration import CalibrationMethod, Calibrator, fit_calibrator
from sapwood.model.cross_fitting import HeldOutPredictions, predict_out_of_fold
from sapwood.model.decision import ARGMAX_RULE, DecisionRule, make_decision_rule
from sapwood.model.inputs import (
    InputSpec,
    encode_dataset,
    encode_table,
    is_single_row,
    prepare_dataset,
    prepare_offsets,
)
from sapwood.model.outputs import predict_outputs
from sapwood.model.parameters import JobCount, Range, check_parameters, get_parameter_types
from sapwood.model.peer_parameters import require_known_parameters
from sapwood.model.protocols import Family, Task, require_fitted
from sapwood.model.sklearn_bases import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sapwood.model.state import GUARD_KEY, run_on_draft, run_on_snapshot, take_snapshot
from sapwood.model.training_sample import get_drift_reference, sample_training_rows
from sapwood.runtime.errors import SapwoodError
from sapwood.runtime.progress import show_progress
from sapwood.runtime.threads import resolve_thread_count, split_range
from sapwood.runtime.types import BoolArray, FilePath, FloatArray, IntArray
from sapwood.serialization.archive import write_document
from sapwood.serialization.schema import (
    CurveRecord,
    Document,
    DriftRecord,
    FingerprintRecord,
    FittedRecord,
    SchemaRecord,
)
from sapwood.serialization.values import encode_value
from sapwood.validation.fingerprint import TrainingFingerprint

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from onnx import ModelProto
    from sklearn.utils import Tags

    from sapwood.explain.dependence import Dependence
    from sapwood.explain.explanation import Explanation
    from sapwood.explain.importance import Importances
    from sapwood.explain.votes import Votes
    from sapwood.report.builder import Report

FIT_METHODS = frozenset({"fit", "fit_predict"})
UPDATE_METHODS = frozenset({"partial_fit", "forget", "merge"})  # These take the lock, and commit explicitly.
# These treat each row independently, so they take a Dask collection and return a Dask array.
ROW_WISE_METHODS = frozenset({"predict", "predict_proba", "predict_log_proba", "predict_interval", "score_samples"})
ONE_ROW_TYPES = frozenset({dict, np.ndarray})
PROBABILITIES_PER_BLOCK = 2**21  # 16 MB.

type CommonFields = tuple[SchemaRecord, list[str], FingerprintRecord | None, np.ndarray | None]  # Of FittedRecord.
type RowWiseMethod = Callable[..., np.ndarray]

_own_docstrings: dict[type, str] = {}  # Of each class, before it inherited any entries.


def _prepare_class(cls: type[Estimator]) -> None:
    """Complete the docstrings of `cls`, and wrap its public members as `model/state.py` describes."""
    # A user's method may call `fit`, whose result a snapshot would discard.
    is_builtin = cls.__module__.startswith("sapwood.")
    for name, member in list(vars(cls).items()):
        if name in ROW_WISE_METHODS and not is_builtin:
            setattr(cls, name, _wrap_row_wise(member, is_builtin))
        elif name.startswith("_") or not is_builtin:
            continue
        elif isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(run_on_snapshot(member.fget)))
        elif isfunction(member):
            member.__doc__ = expand_placeholders(member.__doc__)
            if name in ROW_WISE_METHODS:
                setattr(cls, name, _wrap_row_wise(member, is_builtin))
            elif name not in UPDATE_METHODS and name != "set_params":
                setattr(cls, name, (run_on_draft if name in FIT_METHODS else run_on_snapshot)(member))
    if is_builtin and (docstring := expand_placeholders(cls.__doc__)):
        cls.__doc__ = inherit_sections(docstring, filter(None, map(_own_docstrings.get, cls.__mro__)))
        _own_docstrings[cls] = docstring


def _wrap_row_wise(method: RowWiseMethod, is_atomic: bool) -> RowWiseMethod:
    """Add Dask support and the snapshot in one wrapper, since each layer slows a one-row call."""
    guarded_method = run_on_snapshot(method) if is_atomic else method
    create_instance = object.__new__

    @wraps(method)
    def call_row_wise(self: Estimator, X: TableLike, *arguments: object, **options: object) -> np.ndarray:
        if type(X) not in ONE_ROW_TYPES and hasattr(type(X), "__dask_graph__"):
            _, _, *named_arguments = signature(method).bind(self, X, *arguments, **options).arguments.items()
            return _predict_lazily(self, method.__name__, X, dict(named_arguments))
        if arguments or options:
            return guarded_method(self, X, *arguments, **options)
        if self._mutable_attributes or not is_atomic:
            return guarded_method(self, X)
        snapshot = create_instance(type(self))
        snapshot.__dict__ = self.__dict__
        return method(snapshot, X)

    return call_row_wise


def _predict_lazily(estimator: Estimator, method_name: str, X: object, options: dict[str, object]) -> Any:
    from sapwood.distributed.collections import predict_lazily

    require_fitted(estimator)
    # Dask runs partitions in parallel, and perhaps after the estimator has been fitted again.
    frozen = copy(estimator).set_params(n_jobs=1)
    return predict_lazily(partial(_call_method, frozen, method_name), X, options)


def _call_method(estimator: Estimator, method_name: str, X: TableLike, **options: object) -> np.ndarray:
    return getattr(estimator, method_name)(X, **options)


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator(BaseEstimator):
    """The base class of all estimators.

    Parameters
    ----------
    categorical : list of str or int, optional
        Numeric columns to treat as categorical, by name or index.
    text : list of str or int, or False, optional
        Columns to treat as free text, besides those that are detected. False turns the detection off. See docs/text.md.
    random_state : int, RandomState or None, default=0
        The seed of all random choices. None draws one from NumPy's global generator.
    n_jobs : int, optional
        The number of threads: by default the usable cores, limited by OMP_NUM_THREADS. -1 is all cores, -2 all but
        one. It does not affect results.

    Attributes
    ----------
    schema_ : Schema
        The name, kind and categories of each input column.
    n_features_in_ : int
        The number of input columns.
    feature_names_in_ : ndarray of str
        Their names. Absent after a fit on an array.
    target_names_ : list of str
        The names of the target columns.
    footprint_ : TrainingFingerprint or None
        Hashes of training rows, by which `evaluate` detects them. Set it to None to keep them out of a model file.
    drift_reference_ : object or None
        What `detect_drift` compares new rows with. Set it to None to keep those summaries out of a model file.
    model_ : object
        The learned arrays. Their layout is not a stable interface.
    """

    task: ClassVar[Task]
    family: ClassVar[Family] = "external"
    supports_multi_output: ClassVar[bool] = False
    _fitted_attribute: ClassVar[str] = "model_"
    _mutable_attributes: ClassVar[tuple[str, ...]] = ()  # Those that `partial_fit` mutates in place.

    categorical: Iterable[ColumnKey] | None = None
    text: Iterable[ColumnKey] | Literal[False] | None = None
    random_state: Annotated[int, Range(at_least=0)] | np.random.RandomState | None = 0
    n_jobs: JobCount | None = None

    schema_: Schema = field(init=False)
    target_names_: list[str] = field(init=False)
    footprint_: TrainingFingerprint | None = field(init=False, default=None)
    drift_reference_: DriftReference | TrainingSample | None = field(init=False, default=None)
    model_: Any = field(init=False)

    def __new__(cls, *arguments: object, **parameters: object) -> Self:
        if cls.__init__.__module__.startswith("sapwood."):  # A user's constructor may take any names.
            estimator_class: type = cls
            require_known_parameters(cls.__name__, parameters, get_parameter_types(estimator_class))
        return super().__new__(cls)

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        _prepare_class(cls)

    def set_params(self, **parameters: object) -> Self:
        """Set parameters by name. If any name is unknown, none is set.

        Parameters
        ----------
        **parameters
            The new values.

        Returns
        -------
        self
        """
        names = (name.partition("__")[0] for name in parameters)
        require_known_parameters(type(self).__name__, names, self.get_params(deep=False))
        return super().set_params(**parameters)

    def fit(self, X: TableLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model. If the call fails or is interrupted, the estimator is unchanged.

        Parameters
        ----------
        $X
        $y
        $sample_weight

        Returns
        -------
        $self
        """
        self._fit_calibrated(FitInputs(X, y, sample_weight))
        return self

    def predict(self, X: TableLike) -> np.ndarray:
        raise NotImplementedError

    def save(self, path: FilePath) -> None:
        """Write the fitted model to a file that `sapwood.load` reads.

        Parameters
        ----------
        path : str or path-like
            The file, which is replaced atomically.
        """
        require_fitted(self)
        check_parameters(self, allow_missing_functions=True)  # One set after the fit could make an unloadable file.
        write_document(path, encode_estimator(self))

    def explain(
        self, X: TableLike, offset: ArrayLike | None = None, *, interactions: bool = False
    ) -> Explanation | Votes:
        """Attribute each row's prediction to its columns. See docs/explaining.md.

        Parameters
        ----------
        $X
        $offset
        interactions : bool, default=False
            Also compute the SHAP interaction value of each pair of columns. It needs a tree-based model.

        Returns
        -------
        Explanation or Votes
            The contribution of each column or, for nearest neighbors, the training rows that voted.
        """
        from sapwood.explain.explainer import explain

        return explain(self, X, offset, interactions)

    def permutation_importance(
        self, X: TableLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None, **options: Any
    ) -> Importances:
        """Measure how much a metric worsens when each column is shuffled.

        Parameters
        ----------
        $X
        $y
        $sample_weight
        **options
            `metric`, `n_repeats`, `max_rows`, `offset` and `random_state`. See docs/explaining.md.

        Returns
        -------
        Importances
            The mean and the standard deviation of the change, for each column.
        """
        from sapwood.explain.importance import permutation_importance

        return permutation_importance(self, X, y, sample_weight, **options)

    def partial_dependence(self, X: TableLike, column: ColumnKey, **options: Any) -> Dependence:
        """Compute the mean prediction as one column is set to each value of a grid.

        Parameters
        ----------
        $X
        column : str or int
            The name or index of an input column.
        **options
            `n_points`, `max_rows` and `offset`. See docs/explaining.md.

        Returns
        -------
        Dependence
            The grid, and the predictions at each of its points.
        """
        from sapwood.explain.dependence import partial_dependence

        return partial_dependence(self, X, column, **options)

    def plot(self, kind: str | None = None, *data: TableLike | ArrayLike, **options: Any) -> Figure:
        """Plot the model.

        Parameters
        ----------
        kind : {"tree", "importances", "loss", "regions"}, optional
            By default "tree" for a single tree, and otherwise "importances".
        *data
            X, and optionally y, for the kinds that take rows.
        **options
            The options of that kind. See docs/explaining.md.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from sapwood.explain.plots import plot

        return plot(self, kind, *data, **options)

    def report(
        self, data: TableLike, y: ArrayLike | None = None, *, path: FilePath | None = None, **options: Any
    ) -> Report:
        """Build a self-contained HTML page of scores, importances and examples.

        Parameters
        ----------
        data : table-like
            The rows to evaluate.
        $y
        path : str or path-like, optional
            A file to write the page to.
        **options
            `sample_weight`, `held_out`, `title`, `n_examples` and options of `evaluate`. See docs/choosing.md.

        Returns
        -------
        Report
        """
        from sapwood.report.builder import report

        return report(self, data, y, path=path, **options)

    def to_sql(self, table: str | list[str] = "data", dialect: str = "duckdb", **options: Any) -> str:
        """Export a tree-based model as a query that computes its predictions. See docs/exporting.md.

        Parameters
        ----------
        table : str or list of str, default="data"
            The table to read: a name, a dotted name, or a list of its parts.
        dialect : {"duckdb", "sqlite", "postgresql"}, default="duckdb"
            The database that will run the query.
        **options
            `keep`, the columns to copy to the result, and `offset`, the column that holds a booster's offset.

        Returns
        -------
        str
        """
        from sapwood.export.sql import to_sql

        return to_sql(self, table, dialect, **options)

    def to_onnx(self, path: FilePath | None = None) -> ModelProto:
        """Export a tree-based model as an ONNX graph over the raw columns. See docs/exporting.md.

        Parameters
        ----------
        path : str or path-like, optional
            A file to write the graph to.

        Returns
        -------
        onnx.ModelProto
        """
        from sapwood.export.onnx import to_onnx

        return to_onnx(self, path)

    @property
    def n_features_in_(self) -> int:
        return len(self.schema_)

    @property
    def feature_names_in_(self) -> np.ndarray:
        if self.schema_.array_width is not None:
            raise AttributeError("The model was fitted on an array, whose columns have no names.")
        return np.array(self.schema_.names, object)

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted_attribute in self.__dict__

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        tags.target_tags.multi_output = self.supports_multi_output
        return tags

    def __getstate__(self) -> dict[str, object]:
        """Omit the lock, and the training rows that are kept for `to_text(working=True)` and `detect_drift`."""
        state = super(Estimator, snapshot := take_snapshot(self)).__getstate__()
        if snapshot.drift_reference_:
            state = state | {
                "drift_reference_": get_drift_reference(snapshot) if snapshot.__sklearn_is_fitted__() else None
            }
        return {name: value for name, value in state.items() if name not in (GUARD_KEY, "training_snapshot_")}

    @run_on_snapshot
    def _repr_html_(self) -> str:
        from sapwood.explain.notebook import render_model_html

        return render_model_html(self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def _fit_calibrated(self, inputs: FitInputs) -> None:
        self._fit(inputs)

    def _require_uncalibrated(self, method_name: str) -> None:
        """Raise a SapwoodError if an update of the model would invalidate a calibration."""

    def _fit(self, inputs: FitInputs) -> None:
        """Assign the fitted attributes of this draft."""
        raise NotImplementedError

    def _predict_outputs(self, X: TableLike) -> FloatArray:
        """Return rows x outputs: the probability of each class, or the prediction for each target."""
        raise NotImplementedError

    def _score_dataset(self, dataset: Dataset) -> float:
        raise NotImplementedError

    def _encode_fitted(self, common: CommonFields) -> FittedRecord:
        """Return the record that stores the fitted attributes."""
        raise NotImplementedError

    def _decode_fitted(self, fitted: object) -> FittedRecord:
        """Assign the attributes that are specific to the family, and return the validated record."""
        raise NotImplementedError

    def _find_used_categories(self) -> BoolArray:
        """Mark the categories that a model file must store in full (see `category_usage.py`)."""
        raise NotImplementedError

    def _check_loaded(self) -> None:
        """Raise ValueError unless a `model_` read from a file is safe for kernels, given the schema."""
        raise NotImplementedError

    def _get_seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int((self.random_state or np.random).randint(2**31))

    def _get_thread_count(self) -> int:
        return resolve_thread_count(self.n_jobs)

    def _start_fit(self) -> InputSpec:
        """Check the parameters, and remove the earlier model from this draft."""
        check_parameters(self)
        self.__dict__.pop(self._fitted_attribute, None)
        return InputSpec.from_model(self, "fit")

    def _store_spec(self, dataset: BaseDataset, spec: InputSpec) -> None:
        """Assign the fitted attributes that describe the training data."""
        self.schema_, self.target_names_ = spec.schema, spec.target_names
        self.footprint_, self.drift_reference_ = sample_training_rows(dataset, self._get_thread_count())

    def _prepare_fit(self, inputs: FitInputs) -> Dataset:
        """Start a fit on rows in memory."""
        dataset, spec, _ = prepare_dataset(inputs, self._start_fit(), "fit")
        self._store_spec(dataset, spec)
        return dataset

    def _mark_continued(self) -> None:
        self.footprint_ = self.footprint_ and replace(self.footprint_, is_partial=True)
        self.drift_reference_ = None


_prepare_class(Estimator)


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, Estimator):
    """The base class of classifiers.

    Parameters
    ----------
    positive : label, optional
        The class that `threshold`, `costs` and signed outputs refer to. Of two classes, by default the second.
    threshold : float, optional
        Predict `positive` if its probability is at least this, and otherwise the most probable other class.
    costs : dict, optional
        Predict the class of least expected cost. The keys are "false_positive" and "false_negative", or pairs
        (true class, predicted class). Other errors cost 1.
    calibration : {"sigmoid", "isotonic"}, optional
        Correct the probabilities by a monotone curve that `fit` learns on held-out rows. See docs/calibration.md.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    decision_ : DecisionRule
        How `predict` selects a class. It follows `positive`, `threshold` and `costs` without a refit.
    calibrator_ : Calibrator or None
        The curves that `calibration` fitted.
    """

    task = "classification"
    _overrides_predict_proba: ClassVar[bool] = False

    positive: Hashable = None
    threshold: Annotated[float, Range(at_least=0, at_most=1)] | None = None
    costs: Mapping[Hashable, float] | None = None
    calibration: CalibrationMethod | None = None

    classes_: np.ndarray = field(init=False)
    calibrator_: Calibrator | None = field(init=False, default=None)

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        cls._overrides_predict_proba = not cls.predict_proba.__module__.startswith("sapwood.estimators.")

    @property
    def decision_(self) -> DecisionRule:
        return self._get_decision_rule()

    def predict_proba(self, X: TableLike) -> FloatArray:
        """Predict class probabilities.

        Parameters
        ----------
        $X

        Returns
        -------
        $probabilities
        """
        return self._apply_calibration(self._predict_outputs(X))

    def predict(self, X: TableLike) -> np.ndarray:
        """Predict class labels, as `decision_` selects them.

        Parameters
        ----------
        $X

        Returns
        -------
        $labels
        """
        return self._predict_labels(X, None)

    def decide(self, probabilities: FloatArray) -> np.ndarray:
        """Convert the result of `predict_proba` to that of `predict`.

        Parameters
        ----------
        probabilities : ndarray of shape (n_rows, n_classes)
            The probability of each of `classes_`.

        Returns
        -------
        $labels
        """
        return self.classes_[self.decision_(probabilities)]

    def score(self, X: TableLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy.

        Parameters
        ----------
        $X
        $y
        $sample_weight

        Returns
        -------
        float
        """
        return self._score_dataset(encode_dataset(self, X, y, sample_weight))

    def _score_dataset(self, dataset: Dataset) -> float:
        predicted = self._predict_class_indices(dataset.table, dataset.offsets)
        return compute_accuracy(dataset.target, predicted, dataset.weights)

    def _fit_calibrated(self, inputs: FitInputs) -> None:
        if self.calibration is not None and is_partitioned(inputs.X):
            raise SapwoodError(f"A {type(self).__name__} needs its rows in memory for `calibration`. Fit on a sample.")
        self._fit(inputs)
        self._fit_calibrator(
            lambda: self._cross_fit(prepare_dataset(inputs, InputSpec.from_model(self, "fit"), "fit")[0])
        )

    def _fit_calibrator(self, predict_held_out: Callable[[], HeldOutPredictions]) -> None:
        self.calibrator_ = None
        if self.calibration is not None and len(self.classes_) > 1:
            self.calibrator_ = fit_calibrator(self.calibration, *predict_held_out())

    def _cross_fit(self, dataset: Dataset) -> HeldOutPredictions:
        def fit_predict(train: Dataset, test: Dataset) -> FloatArray:
            model, options = clone(self), {} if train.offsets is None else {"offset": train.offsets}
            model.calibration = None
            model.fit(train.table, self.classes_[train.target], train.weights, **options)
            return model._predict_outputs(test.table, *([] if test.offsets is None else [test.offsets]))

        return predict_out_of_fold(dataset, self._get_seed(), fit_predict)

    def _apply_calibration(self, probabilities: FloatArray) -> FloatArray:
        return probabilities if self.calibrator_ is None else self.calibrator_.map_probabilities(probabilities)

    def _require_uncalibrated(self, method_name: str) -> None:
        if self.calibration is not None or self.calibrator_ is not None:
            raise SapwoodError(
                f"{method_name} would change the probabilities that `calibration` is fitted to. "
                "Call fit on all rows, or use a model without `calibration`."
            )

    def _get_decision_rule(self) -> DecisionRule:
        if self.positive is None and self.threshold is None and self.costs is None:
            return ARGMAX_RULE
        check_parameters(self)
        return make_decision_rule(self.classes_, self.positive, self.threshold, self.costs)

    def _predict_labels(self, X: TableLike, offset: ArrayLike | None) -> np.ndarray:
        if self._overrides_predict_proba:  # The override may expect X as the user passed it.
            return self.decide(self.predict_proba(X, **({} if offset is None else {"offset": offset})))
        if offset is None and is_single_row(X):
            probabilities = self._apply_calibration(self._predict_outputs(X))
            return self.classes_[self._get_decision_rule()(probabilities)]
        table = encode_table(self, X)
        return self.classes_[self._predict_class_indices(table, prepare_offsets(self, table, len(table), offset))]

    def _predict_class_indices(self, table: Table, offsets: FloatArray | None) -> IntArray:
        """Predict a block of rows at a time, so that memory does not grow with rows x classes."""
        decide, block_size = self._get_decision_rule(), max(1, PROBABILITIES_PER_BLOCK // len(self.classes_))
        if len(table) <= block_size:
            return decide(predict_outputs(self, table, offsets))
        indices = np.empty(len(table), np.intp)
        with show_progress("Predicting", len(table)) as advance:
            for start, stop in split_range(len(table), block_size):
                block_offsets = None if offsets is None else offsets[start:stop]
                indices[start:stop] = decide(predict_outputs(self, table.slice_rows(start, stop), block_offsets))
                advance(stop - start)
        return indices

    def _store_spec(self, dataset: BaseDataset, spec: InputSpec) -> None:
        self.classes_ = spec.classes
        self._get_decision_rule()  # An invalid rule is rejected before the fit, not after it.
        super()._store_spec(dataset, spec)


@dataclass(kw_only=True, eq=False, repr=False)
class Regressor(RegressorMixin, Estimator):
    """The base class of regressors."""

    task = "regression"

    def predict(self, X: TableLike) -> FloatArray:
        """Predict the target.

        Parameters
        ----------
        $X

        Returns
        -------
        $predictions
        """
        return squeeze_outputs(self._predict_outputs(X))

    def score(self, X: TableLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> float:
        """Compute the coefficient of determination, R squared.

        Parameters
        ----------
        $X
        $y
        $sample_weight

        Returns
        -------
        float
        """
        return self._score_dataset(encode_dataset(self, X, y, sample_weight))

    def _score_dataset(self, dataset: Dataset) -> float:
        predicted = predict_outputs(self, dataset.table, dataset.offsets).reshape(dataset.target.shape)
        return compute_r_squared(dataset.target, predicted, dataset.weights)


def squeeze_outputs(outputs: FloatArray) -> FloatArray:
    """Drop the output axis if it has length 1."""
    return outputs[:, 0] if outputs.shape[1] == 1 else outputs


def encode_estimator(estimator: Estimator) -> Document:
    estimator = take_snapshot(estimator)
    schema = estimator.schema_
    if schema.category_offsets[-1]:
        schema = redact_categories(schema, add_required_categories(schema, estimator._find_used_categories()))
    fingerprint = FingerprintRecord.encode(estimator.footprint_) if estimator.footprint_ else None
    classes = estimator.classes_ if isinstance(estimator, Classifier) else None
    fitted = estimator._encode_fitted((SchemaRecord.encode(schema), estimator.target_names_, fingerprint, classes))
    drift = DriftRecord.encode(reference) if (reference := get_drift_reference(estimator)) else None
    document = Document(_get_public_class(estimator).__name__, encode_parameters(estimator), fitted, drift=drift)
    if isinstance(estimator, Classifier) and estimator.calibrator_ is not None:
        document.calibration = [CurveRecord(*curve) for curve in estimator.calibrator_.curves]
    return document


def encode_parameters(estimator: Estimator) -> dict[str, object]:
    """Parameter names are public, so they serve as stored keys."""
    return {name: encode_value(getattr(estimator, name)) for name in get_parameter_types(_get_public_class(estimator))}


def _get_public_class(estimator: Estimator) -> type:
    """A user's subclass is saved as the class that it extends."""
    return next(base for base in type(estimator).__mro__ if base.__module__.startswith("sapwood."))
