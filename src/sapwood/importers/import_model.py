"""`import_model`: select the reader for an object or a file, and build a validated estimator from its result."""

import codecs
import json
import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from sapwood.boosting.presets import Member
from sapwood.boosting.problem import BoosterParams
from sapwood.data.adapters import Source, convert_to_source
from sapwood.data.table import Table, TableLike
from sapwood.estimators.base import Classifier, Estimator
from sapwood.estimators.boosting import BaseBoosting, BoostingRegressor
from sapwood.estimators.forest import BaseForest
from sapwood.estimators.registry import import_estimator_class
from sapwood.estimators.tree import BaseTree
from sapwood.importers import from_catboost, from_lightgbm, from_sklearn, from_xgboost
from sapwood.importers.foreign_model import ForeignModel
from sapwood.importers.to_ensemble import build_ensemble, build_schema
from sapwood.importers.ubjson import decode_ubjson
from sapwood.model.parameters import check_parameters
from sapwood.objectives.links import Link
from sapwood.runtime.errors import ModelFileError, SapwoodError, format_values
from sapwood.runtime.limits import MAX_CLASSES
from sapwood.runtime.types import FilePath
from sapwood.serialization.archive import INVALID_CONTENT_ERRORS

MAX_FILE_BYTES = 512 << 20
UBJSON_PREFIXES = (b"{L", b"{l", b"{I", b"{U", b"{i")
REJECTION_BY_PREFIX = {
    b"\x80": "is a pickle, which can run code when it is read. If you trust it, unpickle it and pass the object",
    b"CBM1": "is in CatBoost's binary format. Save it with format='json'",
    b"PK": "is a zip archive. If sapwood saved it, use load",
}
SUPPORTED_FILES = "XGBoost (JSON, UBJSON), LightGBM (text) or CatBoost (JSON)"


def import_model(
    model: object,
    *,
    data: TableLike | None = None,
    target: str | Sequence[str] | None = None,
    classes: Sequence[Hashable] | None = None,
) -> Any:
    """Convert another library's tree model to a sapwood estimator with the same predictions. See docs/importing.md.

    Parameters
    ----------
    model : fitted model, str or path-like
        An XGBoost, LightGBM or CatBoost model, or a scikit-learn tree, forest or gradient booster; or a file that
        XGBoost (JSON, UBJSON), LightGBM (text) or CatBoost (JSON) saved. No code in a file is run.
    data : table-like, optional
        The training rows, for the column names and categories that the model does not store. No row is kept.
    target : str or list of str, optional
        The name of each target column, which these libraries do not store. By default "y", or "y0", "y1" and so on.
    classes : list, optional
        The label of each class, in the model's order. By default those that it stores, or else 0, 1 and so on.

    Returns
    -------
    estimator
        A fitted booster, forest or tree.

    Raises
    ------
    SapwoodError
        If the predictions cannot be reproduced. The message names the cause.
    ModelFileError
        If the file is damaged, over a size limit, or in another format.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> original = DecisionTreeClassifier().fit([[1.0], [9.0]], ["shrub", "tree"])
    >>> import_model(original).predict([[2.0], [7.0]]).tolist()
    ['shrub', 'tree']
    """
    source = None if data is None else data.source if isinstance(data, Table) else convert_to_source(data)
    if not isinstance(model, str | os.PathLike):
        return _build_estimator(_read_object(model, source), target, classes)
    with open(model, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    try:
        with np.errstate(all="ignore"):  # A value that is not finite is rejected later.
            return _build_estimator(_read_file(model, content, source), target, classes)
    except SapwoodError:
        raise
    except INVALID_CONTENT_ERRORS as error:
        cause = f"the key {error} is absent" if isinstance(error, KeyError) else str(error)[:200]
        raise ModelFileError(f"{model} is damaged, or is not a model of {SUPPORTED_FILES}: {cause}.") from None


def _read_object(model: Any, data: Source | None) -> ForeignModel:
    """The library is identified by class names, so that none is imported unless the object comes from it."""
    bases = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(model).__mro__}
    if bases & {"xgboost.Booster", "xgboost.XGBModel"}:
        return from_xgboost.read_xgboost_object(model, data)
    if bases & {"lightgbm.Booster", "lightgbm.LGBMModel"}:
        return from_lightgbm.read_lightgbm_object(model, data)
    if "catboost.CatBoost" in bases:
        return from_catboost.read_catboost_object(model, data)
    if isinstance(model, from_sklearn.SUPPORTED_TYPES):
        return from_sklearn.read_sklearn_object(model, data)
    raise SapwoodError(
        f"A {type(model).__name__} cannot be imported. Pass a model of XGBoost, LightGBM or CatBoost, or a "
        "scikit-learn tree, forest or gradient booster. `evaluate` scores any scikit-learn model as it is."
    )


def _read_file(path: FilePath, content: bytes, data: Source | None) -> ForeignModel:
    for prefix, rejection in REJECTION_BY_PREFIX.items():
        if content.startswith(prefix):
            raise ModelFileError(f"{path} {rejection}.")
    if len(content) > MAX_FILE_BYTES:
        raise ModelFileError(f"{path} is over {MAX_FILE_BYTES >> 20} MB, the limit.")
    if content.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"tree"):
        return from_lightgbm.read_lightgbm_text(content.decode("utf-8-sig"), data)
    match document := decode_ubjson(content) if content.startswith(UBJSON_PREFIXES) else json.loads(content):
        case {"learner": _}:
            return from_xgboost.read_xgboost_document(document, data)
        case {"features_info": _}:
            return from_catboost.read_catboost_document(document, data)
    raise ModelFileError(f"{path} is not a model of {SUPPORTED_FILES}. Write it with the library's save_model.")


def _build_estimator(
    model: ForeignModel, target: str | Sequence[str] | None, classes: Sequence[Hashable] | None
) -> Estimator:
    schema = build_schema(model)
    ensemble = build_ensemble(model, schema)
    is_classifier = model.classes is not None or model.link in (Link.LOGISTIC, Link.SOFTMAX)
    estimator = import_estimator_class(f"{model.family.title()}{'Classifier' if is_classifier else 'Regressor'}")()
    estimator.schema_, estimator.model_ = schema, ensemble
    estimator.target_names_ = _resolve_target_names(target, 1 if is_classifier else len(ensemble.base))
    if isinstance(estimator, Classifier):
        estimator.classes_ = _resolve_classes(classes, model.classes, ensemble.n_predictions)
        if model.probability_threshold is not None:
            estimator.positive, estimator.threshold = estimator.classes_.tolist()[1], model.probability_threshold
    elif classes is not None:
        raise SapwoodError("`classes` is set, but the model is a regressor.")
    if isinstance(estimator, BaseBoosting):
        estimator.tree_rounds_ = (np.arange(ensemble.n_trees) // model.trees_per_round + 1).astype(np.int32)
        estimator.n_estimators = round_count = int(estimator.tree_rounds_[-1])
        params = BoosterParams(multi_strategy="multi_output_tree") if ensemble.values.shape[1] > 1 else BoosterParams()
        estimator.members_ = [Member(params, n_rounds=round_count, imported_from=model.library)]
    if isinstance(estimator, BoostingRegressor):
        estimator.quantiles_ = estimator.intervals_ = None
    if isinstance(estimator, BaseForest):
        estimator.n_estimators, estimator.shrinkage_ = ensemble.n_trees, 0.0
    if isinstance(estimator, BaseTree):
        estimator.ccp_alpha_ = 0.0
    check_parameters(estimator)
    estimator._check_loaded()
    return estimator


def _resolve_target_names(target: str | Sequence[str] | None, target_count: int) -> list[str]:
    if target is None:
        return ["y"] if target_count == 1 else [f"y{index}" for index in range(target_count)]
    names = [target] if isinstance(target, str) else list(map(str, target))
    if not len(names) == len(set(names)) == target_count:
        raise SapwoodError(
            f"`target` needs {target_count} distinct names, one for each output: {format_values(names)}."
        )
    return names


def _resolve_classes(requested: Sequence[Hashable] | None, stored: np.ndarray | None, class_count: int) -> np.ndarray:
    if class_count > MAX_CLASSES:
        raise SapwoodError(f"The model has over {MAX_CLASSES:,} classes, the limit.")
    classes = np.array(requested if requested is not None else np.arange(class_count) if stored is None else stored)
    if classes.shape != (class_count,) or len(set(classes.tolist())) < class_count:
        raise SapwoodError(f"`classes` needs {class_count} distinct labels: {format_values(classes.ravel().tolist())}.")
    return classes.astype(object) if classes.dtype.kind == "U" else classes
