"""A fitted scikit-learn-compatible model, with the attributes by which `evaluate` scores sapwood's own.

The model predicts the user's rows as they are, and not sapwood's encoding of them.
"""

from typing import ClassVar

import numpy as np
import pyarrow as pa

from sapwood.data.adapters import Source, convert_to_source
from sapwood.data.column_store import densify_column
from sapwood.data.dataset import Dataset, get_target_columns
from sapwood.data.schema import Column, Kind, Schema
from sapwood.data.table import Table, TableLike
from sapwood.evaluation.display import WarningBlock
from sapwood.metrics.predictions import Predictions, assign_units, get_weights, resolve_positive_index
from sapwood.model.labels import find_class_indices
from sapwood.model.protocols import Family, Task
from sapwood.model.sklearn_bases import BaseEstimator
from sapwood.runtime.errors import SapwoodError


class ExternalModel:
    """Its schema has only unused columns, so that no input is encoded or checked."""

    task: ClassVar[Task] = "regression"
    family: ClassVar[Family] = "external"
    supports_multi_output: ClassVar[bool] = True
    categorical = n_jobs = footprint_ = None

    def __init__(self, estimator: BaseEstimator, data: TableLike, y: object) -> None:
        from sklearn.utils.validation import check_is_fitted

        check_is_fitted(estimator)
        source = data.source if isinstance(data, Table) else convert_to_source(data)
        table = data if isinstance(data, Table) else Table.from_schema(_make_unused_schema(source, []), source)
        self.schema_ = _make_unused_schema(source, table.targets)
        self.target_names_ = get_target_columns(table, y).names
        self.model_, self._inputs = estimator, _select_inputs(estimator, data, source)
        self.notes: list[str] = []

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def predict_dataset(self, dataset: Dataset) -> Predictions:
        outputs = np.asarray(self.model_.predict(self._inputs), np.float64).reshape(len(dataset.row_mask), -1)
        if outputs.shape[1] != len(self.target_names_):
            raise SapwoodError(f"The model predicts {outputs.shape[1]} columns, but y has {len(self.target_names_)}.")
        return Predictions(dataset.target, outputs[dataset.row_mask], get_weights(dataset), assign_units(dataset.table))


class ExternalClassifier(ExternalModel):
    task = "classification"
    supports_multi_output = False
    positive = threshold = costs = None

    @property
    def classes_(self) -> np.ndarray:
        return np.asarray(self.model_.classes_)

    def predict_dataset(self, dataset: Dataset) -> Predictions:
        """The labels come from the model's own `predict`, which may apply a tuned threshold."""
        indices = find_class_indices(self.classes_, np.ravel(self.model_.predict(self._inputs)))[dataset.row_mask]
        if hasattr(self.model_, "predict_proba"):  # scikit-learn's convention for an optional method.
            probabilities = np.asarray(self.model_.predict_proba(self._inputs), np.float64)[dataset.row_mask]
        else:
            probabilities = (indices[:, None] == np.arange(len(self.classes_))).astype(np.float64)
            self.notes.append(WarningBlock("The model has no predict_proba, so its probabilities are taken as 0 or 1."))
        weights, units = get_weights(dataset), assign_units(dataset.table)
        positive = resolve_positive_index(None, len(self.classes_))
        return Predictions(dataset.target, probabilities, weights, units, indices, positive)


def is_sklearn_estimator(value: object) -> bool:
    """Return whether `value` is an instance with scikit-learn's interface, whatever its base classes are."""
    return hasattr(value, "__sklearn_tags__") and not isinstance(value, type)


def wrap_external_model(estimator: object, data: TableLike, y: object) -> ExternalModel:
    from sklearn.base import is_classifier, is_regressor

    if is_sklearn_estimator(estimator):
        if is_classifier(estimator):
            return ExternalClassifier(estimator, data, y)
        if is_regressor(estimator):
            return ExternalModel(estimator, data, y)
    raise SapwoodError(
        f"Only a sapwood or scikit-learn-compatible classifier or regressor can be scored, not a "
        f"{type(estimator).__name__}. Convert a Booster with import_model."
    )


def _make_unused_schema(source: Source, target_names: list[str]) -> Schema:
    columns = tuple(Column(name, Kind.UNUSED) for name in source.names if name not in target_names)
    return Schema(columns, None if source.has_names else len(source.names))


def _select_inputs(estimator: BaseEstimator, data: TableLike, source: Source) -> object:
    """Drop the columns that the model was not fitted on, such as the target or that of `by`."""
    from sklearn.utils import _safe_indexing

    names = list(getattr(estimator, "feature_names_in_", ()))
    is_subset = bool(names) and source.has_names and set(names) <= set(source.names)
    if not isinstance(data, Table):
        return _safe_indexing(data, names, axis=1) if is_subset and names != source.names else data
    names = names if is_subset else data.schema.names
    if not source.has_names:
        return np.column_stack([densify_column(data.raw(name)) for name in names])
    return pa.table({name: data.raw(name) for name in names}).to_pandas()
