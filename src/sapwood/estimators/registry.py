"""The estimator classes by name, and loading a model file."""

from pkgutil import resolve_name
from typing import Any, NamedTuple

from sapwood.data.schema import Schema
from sapwood.estimators.base import Classifier, Estimator
from sapwood.model.calibration import Calibrator, Curve
from sapwood.model.parameters import check_parameters
from sapwood.model.sklearn_bases import BaseEstimator
from sapwood.runtime.errors import ModelFileError
from sapwood.runtime.limits import MAX_CLASSES
from sapwood.runtime.types import FilePath
from sapwood.serialization.archive import open_document
from sapwood.serialization.schema import Document
from sapwood.serialization.values import decode_value

MODULE_BY_ESTIMATOR = {
    "BoostingClassifier": "boosting",
    "BoostingRanker": "ranking",
    "BoostingRegressor": "boosting",
    "BoostingSurvival": "survival",
    "ForestClassifier": "forest",
    "ForestRegressor": "forest",
    "IsolationForest": "isolation_forest",
    "KMeans": "kmeans",
    "NaiveBayes": "naive_bayes",
    "NeighborsClassifier": "neighbors",
    "NeighborsRegressor": "neighbors",
    "StreamingTreeClassifier": "streaming_tree",
    "StreamingTreeRegressor": "streaming_tree",
    "TreeClassifier": "tree",
    "TreeRegressor": "tree",
}


def import_estimator_class(name: str) -> type[Estimator]:
    """Import only the family of the class `name`."""
    return resolve_name(f"sapwood.estimators.{MODULE_BY_ESTIMATOR[name]}:{name}")


class EstimatorFamily(NamedTuple):
    """The classes and the parameters that `compare` and `sapwood fit` use for a name."""

    classifier: str
    regressor: str | None
    presets: dict[str, object]

    def get_class(self, has_classes: bool) -> type[BaseEstimator] | None:
        name = self.classifier if has_classes else self.regressor
        return None if name is None else import_estimator_class(name)


ESTIMATOR_FAMILIES = {
    "boosting": EstimatorFamily("BoostingClassifier", "BoostingRegressor", {}),
    "forest": EstimatorFamily("ForestClassifier", "ForestRegressor", {}),
    "tree": EstimatorFamily("TreeClassifier", "TreeRegressor", {"ccp_alpha": "auto"}),
    "neighbors": EstimatorFamily("NeighborsClassifier", "NeighborsRegressor", {}),
    "bayes": EstimatorFamily("NaiveBayes", None, {}),
    "streaming": EstimatorFamily("StreamingTreeClassifier", "StreamingTreeRegressor", {}),
}


def load(path: FilePath) -> Any:
    """Read a model file. No code in the file is run.

    Parameters
    ----------
    path : str or path-like
        A file that an estimator's `save` wrote, or a stream's checkpoint.

    Returns
    -------
    estimator
        The fitted estimator.

    Raises
    ------
    ModelFileError
        If the file is damaged, is not a model file, or comes from a newer version.
    """
    with open_document(path) as document:
        return decode_estimator(document, path)


def decode_estimator(document: Document, path: FilePath) -> Estimator:
    """Build and validate the estimator of a document that is still open."""
    if document.estimator_name not in MODULE_BY_ESTIMATOR:
        raise ModelFileError(f"{path} holds a {document.estimator_name!r}, which this sapwood lacks. Upgrade it.")
    parameters: dict[str, Any] = {name: decode_value(value) for name, value in document.parameters.items()}
    estimator = import_estimator_class(document.estimator_name)(**parameters)
    check_parameters(estimator, allow_missing_functions=True)
    record = estimator._decode_fitted(document.fitted)
    estimator.schema_, estimator.target_names_ = record.schema.decode(), record.target_names
    estimator.footprint_ = record.fingerprint.decode() if record.fingerprint else None
    _check_schema(estimator.schema_)
    if isinstance(estimator, Classifier):
        if record.classes is None or record.classes.ndim != 1 or not 1 <= len(record.classes) <= MAX_CLASSES:
            raise ValueError(f"it needs a list of 1 to {MAX_CLASSES:,} classes")
        estimator.classes_ = record.classes
        if document.calibration:
            estimator.calibrator_ = Calibrator(
                [Curve(each.smoothing, each.knots, each.values) for each in document.calibration]
            )
            estimator.calibrator_.validate(len(record.classes))
    estimator._check_loaded()
    if document.drift:
        estimator.drift_reference_ = document.drift.decode(estimator.schema_)
    return estimator


def _check_schema(schema: Schema) -> None:
    if not 0 < len(schema) == len(set(schema.names)):
        raise ValueError("its columns are missing or repeated")
    if any(column.is_categorical != bool(column.categories) for column in schema.columns):
        raise ValueError("a column's categories do not match its kind")
    width = schema.array_width
    if width is not None and not all(0 <= int(name.removeprefix("x")) < width for name in schema.names):
        raise ValueError("a column lies outside the array")
