"""The estimators that `compare` knows by name, and those that the user supplies."""

from collections.abc import Iterable, Mapping

from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor

from sapwood.estimators.base import Estimator
from sapwood.estimators.registry import ESTIMATOR_FAMILIES
from sapwood.evaluation.external import is_sklearn_estimator
from sapwood.model_selection.ranking import BASELINE
from sapwood.model_selection.sklearn_adapter import SklearnClassifier, SklearnRegressor
from sapwood.runtime.errors import SapwoodError, suggest_name

SKLEARN_NAMES = ("linear", "mlp", "svm")
# An exact kernel machine is quadratic in the rows, so a larger table gets Nystroem's approximation.
MAX_EXACT_SVM_ROWS, N_NYSTROEM_COMPONENTS = 5000, 400
MIN_EARLY_STOPPING_ROWS = 2000

type Candidates = str | BaseEstimator | Iterable[str | BaseEstimator] | Mapping[str, str | BaseEstimator]
type NamedEntries = list[tuple[str, str | BaseEstimator]]


def build_candidates(
    selected: NamedEntries | None, added: NamedEntries, has_classes: bool, n_rows: int, seed: int, n_jobs: int | None
) -> dict[str, Estimator]:
    """Return unfitted sapwood estimators by name."""
    if selected is None:
        selected = [(name, name) for name, family in ESTIMATOR_FAMILIES.items() if family.get_class(has_classes)]
    candidates: dict[str, Estimator] = {}
    for base_name, entry in [*selected, *added]:
        if isinstance(entry, str) and base_name in candidates:
            continue
        name, suffix = base_name, 1
        while name in candidates or name == BASELINE:
            name = f"{base_name} {(suffix := suffix + 1)}"
        estimator = _create_by_name(entry, has_classes, n_rows, seed, n_jobs) if isinstance(entry, str) else entry
        if not (is_classifier if has_classes else is_regressor)(estimator):
            kind = "classifier" if has_classes else "regressor"
            raise SapwoodError(f"{name!r} is not a {kind}. Replace it, or pass `task`.")
        adapter = SklearnClassifier if has_classes else SklearnRegressor
        n_threads = 1 if entry == "mlp" else n_jobs  # Its batches are too small for threads.
        if not isinstance(estimator, Estimator):
            estimator = adapter(estimator=estimator, random_state=seed, n_jobs=n_threads)
        candidates[name] = clone(estimator)
    if not candidates:
        raise SapwoodError("There are no estimators to compare. Name at least one.")
    return candidates


def name_candidates(estimators: Candidates) -> NamedEntries:
    if isinstance(estimators, Mapping):
        pairs = [(str(name), entry) for name, entry in estimators.items()]
    else:
        is_single = isinstance(estimators, BaseEstimator) or not isinstance(estimators, Iterable)
        items = [estimators] if is_single else estimators
        entries = [name.strip() for name in estimators.split(",") if name] if isinstance(estimators, str) else items
        pairs = [(entry if isinstance(entry, str) else type(entry).__name__, entry) for entry in entries]
    for _, entry in pairs:
        if not isinstance(entry, str) and not is_sklearn_estimator(entry):
            raise SapwoodError(f"A candidate is a name or a scikit-learn estimator, such as Ridge(), not {entry!r}.")
    return pairs


def _create_by_name(name: str, has_classes: bool, n_rows: int, seed: int, n_jobs: int | None) -> BaseEstimator:
    if name in SKLEARN_NAMES:
        return (_create_sklearn_classifier if has_classes else _create_sklearn_regressor)(name, n_rows, seed)
    if name not in ESTIMATOR_FAMILIES:
        raise SapwoodError(f"Unknown estimator {name!r}. {suggest_name(name, [*ESTIMATOR_FAMILIES, *SKLEARN_NAMES])}")
    if (estimator_class := ESTIMATOR_FAMILIES[name].get_class(has_classes)) is None:
        raise SapwoodError(f"{name!r} predicts classes, but the target is numeric. Remove it.")
    return estimator_class(random_state=seed, n_jobs=n_jobs, **ESTIMATOR_FAMILIES[name].presets)


def _create_sklearn_classifier(name: str, n_rows: int, seed: int) -> BaseEstimator:
    from sklearn.linear_model import LogisticRegression
    from sklearn.neural_network import MLPClassifier
    from sklearn.svm import SVC, LinearSVC

    if name == "linear":
        return LogisticRegression(max_iter=1000)
    if name == "mlp":
        return MLPClassifier(**_get_mlp_parameters(n_rows, seed))
    return SVC() if n_rows <= MAX_EXACT_SVM_ROWS else _approximate_rbf_kernel(LinearSVC(dual=False, tol=1e-2), seed)


def _create_sklearn_regressor(name: str, n_rows: int, seed: int) -> BaseEstimator:
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.linear_model import Ridge, RidgeCV
    from sklearn.neural_network import MLPRegressor
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVR

    if name == "linear":
        return RidgeCV(alphas=(0.01, 0.1, 1, 10, 100, 1000))
    if name == "mlp":
        estimator = MLPRegressor(**_get_mlp_parameters(n_rows, seed))
    else:
        estimator = SVR() if n_rows <= MAX_EXACT_SVM_ROWS else _approximate_rbf_kernel(Ridge(0.1), seed)
    return TransformedTargetRegressor(estimator, transformer=StandardScaler())


def _get_mlp_parameters(n_rows: int, seed: int) -> dict[str, object]:
    """A small table has too few rows for early stopping, and is regularized by a penalty instead."""
    is_large = n_rows >= MIN_EARLY_STOPPING_ROWS
    stopping = {"early_stopping": True, "n_iter_no_change": 5} if is_large else {"alpha": 1.0}
    return {"hidden_layer_sizes": (64, 64), "learning_rate_init": 0.003, "random_state": seed, **stopping}


def _approximate_rbf_kernel(estimator: BaseEstimator, seed: int) -> BaseEstimator:
    from sklearn.kernel_approximation import Nystroem
    from sklearn.pipeline import make_pipeline

    return make_pipeline(Nystroem(n_components=N_NYSTROEM_COMPONENTS, random_state=seed), estimator)
