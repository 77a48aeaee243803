"""The interfaces through which evaluation, explanation and export use an estimator without importing its class.

`task` and `family` are class attributes, so the `is_*` functions also narrow an estimator that is not fitted.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar, Literal, Protocol, Self, TypeGuard, TypeIs, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from sapwood.boosting.presets import Member
from sapwood.data.adapters import ColumnKey
from sapwood.data.schema import Schema
from sapwood.data.table import TableLike
from sapwood.drift.reference import DriftReference, TrainingSample
from sapwood.features.text import TextModel
from sapwood.metrics.dcg import GainName
from sapwood.metrics.survival_curves import SurvivalCurves
from sapwood.model.calibration import Calibrator
from sapwood.model.decision import DecisionRule
from sapwood.runtime.errors import SapwoodError
from sapwood.runtime.types import FloatArray
from sapwood.trees.ensemble import Ensemble
from sapwood.validation.fingerprint import TrainingFingerprint

if TYPE_CHECKING:
    from sapwood.neighbors.model import NeighborsModel, Voters
    from sapwood.trees.decision_tree import TrainingSnapshot

type Task = Literal["classification", "regression", "ranking", "survival", "clustering", "anomaly_detection"]
type Family = Literal[
    "boosting", "forest", "tree", "streaming_tree", "naive_bayes", "neighbors", "kmeans", "isolation_forest", "external"
]
UNSUPERVISED_TASKS = frozenset({"clustering", "anomaly_detection"})
TEXT_FAMILIES = frozenset({"boosting", "forest", "tree", "naive_bayes", "neighbors"})


class Model(Protocol):
    """Any estimator. The attributes that end in an underscore exist once it is fitted."""

    task: ClassVar[Task]
    family: ClassVar[Family]
    supports_multi_output: ClassVar[bool]

    categorical: Iterable[ColumnKey] | None
    text: Iterable[ColumnKey] | Literal[False] | None
    n_jobs: int | None
    schema_: Schema
    target_names_: list[str]
    footprint_: TrainingFingerprint | None
    drift_reference_: DriftReference | TrainingSample | None

    @property
    def model_(self) -> object: ...
    def fit(self, X: TableLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> Self: ...
    def predict(self, X: TableLike) -> np.ndarray: ...
    def get_params(self, deep: bool = True) -> dict[str, object]: ...
    def __sklearn_is_fitted__(self) -> bool: ...


class ClassifierModel(Model, Protocol):
    positive: Hashable
    threshold: float | None
    costs: Mapping[Hashable, float] | None
    classes_: np.ndarray
    calibrator_: Calibrator | None

    @property
    def decision_(self) -> DecisionRule: ...
    def predict_proba(self, X: TableLike) -> FloatArray: ...
    def decide(self, probabilities: FloatArray) -> np.ndarray: ...


class ClusteringModel(Model, Protocol):
    @property
    def n_clusters_(self) -> int: ...
    def transform(self, X: TableLike) -> FloatArray: ...


class AnomalyModel(Model, Protocol):
    offset_: float

    @property
    def model_(self) -> Ensemble: ...
    def score_samples(self, X: TableLike) -> FloatArray: ...


class IncrementalModel(Model, Protocol):
    def partial_fit(self, X: TableLike, y: ArrayLike | None = None) -> Self: ...


class BoostingModel(Model, Protocol):
    members_: list[Member]
    needs_offset_: bool
    output_sign_: Literal[1, -1]

    @property
    def loss_history_(self) -> dict[str, FloatArray]: ...
    def describe(self) -> str: ...


class BoostingRegressorModel(BoostingModel, Protocol):
    quantiles_: list[float] | None

    @property
    def output_names_(self) -> list[str]: ...
    def predict_interval(self, X: TableLike, coverage: float = 0.9, offset: ArrayLike | None = None) -> FloatArray: ...


class RankingModel(BoostingModel, Protocol):
    k: int
    gain: GainName


class SurvivalModel(BoostingModel, Protocol):
    curves_: SurvivalCurves


class TreeModel(Model, Protocol):
    training_snapshot_: TrainingSnapshot | None  # None in a model that was loaded or unpickled.


class NaiveBayesModel(ClassifierModel, Protocol):
    @property
    def class_log_prior_(self) -> FloatArray: ...
    @property
    def text_models_(self) -> dict[int, TextModel]: ...
    def evidence(self, X: TableLike) -> FloatArray: ...


class NearestNeighborsModel(Model, Protocol):
    @property
    def model_(self) -> NeighborsModel: ...
    @property
    def n_neighbors_(self) -> int: ...
    def voters(self, X: TableLike) -> Voters: ...


@runtime_checkable
class _HasFamily(Protocol):
    task: ClassVar[Task]
    family: ClassVar[Family]


def is_estimator(value: object) -> TypeGuard[Model]:
    """Whether `value` is an instance of one of this package's estimators."""
    return isinstance(value, _HasFamily) and not isinstance(value, type)


def is_classifier(model: Model) -> TypeIs[ClassifierModel]:
    return model.task == "classification"


def is_clustering(model: Model) -> TypeIs[ClusteringModel]:
    return model.task == "clustering"


def is_anomaly_detector(model: Model) -> TypeIs[AnomalyModel]:
    return model.task == "anomaly_detection"


def is_incremental(model: Model) -> TypeIs[IncrementalModel]:
    return model.family in ("naive_bayes", "streaming_tree", "kmeans")


def is_boosting(model: Model) -> TypeIs[BoostingModel]:
    return model.family == "boosting"


def is_boosting_regressor(model: Model) -> TypeIs[BoostingRegressorModel]:
    return model.family == "boosting" and model.task == "regression"


def is_ranker(model: Model) -> TypeIs[RankingModel]:
    return model.task == "ranking"


def is_survival(model: Model) -> TypeIs[SurvivalModel]:
    return model.task == "survival"


def is_decision_tree(model: Model) -> TypeIs[TreeModel]:
    return model.family == "tree"


def is_naive_bayes(model: Model) -> TypeIs[NaiveBayesModel]:
    return model.family == "naive_bayes"


def is_neighbors(model: Model) -> TypeIs[NearestNeighborsModel]:
    return model.family == "neighbors"


def require_fitted(model: Model) -> None:
    if not model.__sklearn_is_fitted__():
        from sklearn.exceptions import NotFittedError

        raise NotFittedError(f"This {type(model).__name__} is not fitted yet. Call fit first.")


def require_supervised(model: Model) -> None:
    require_fitted(model)
    if model.task == "clustering":
        raise SapwoodError(f"A {type(model).__name__} has no target, so it has no predictions to explain.")


def get_text_columns(model: Model) -> Iterable[ColumnKey] | Literal[False] | None:
    """Return the argument `text` of the model's tables. Without it, free text is unused, and a warning names it."""
    return model.text if model.family in TEXT_FAMILIES else False
