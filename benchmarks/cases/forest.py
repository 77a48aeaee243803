"""Forests at the same settings everywhere: full depth, a bootstrap, no shrinkage, and at each node the square
root of the columns for classes or a third of them for numbers. Also one exact tree.
"""

import pickle
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import THREADS, Case, Trial
from tables import compute_test_loss, load_flights, make_synthetic

FORESTS = ["sapwood", "intelex", "scikit-learn"]
MODULES = {"intelex": "sklearnex.ensemble", "scikit-learn": "sklearn.ensemble"}


def make_forest(contender: str, y, n_trees: int):
    task, max_features = ("Regressor", 1 / 3) if y.dtype.kind == "f" else ("Classifier", "sqrt")
    shared = {"n_estimators": n_trees, "max_features": max_features, "n_jobs": THREADS, "random_state": 0}
    if contender == "sapwood":
        return getattr(import_module("sapwood"), f"Forest{task}")(**shared, shrinkage=0.0)
    return getattr(import_module(MODULES[contender]), f"RandomForest{task}")(**shared)


def _adapt_input(contender: str, X):
    """The peers take only numbers, so they are given the categories' codes, untimed."""
    if contender == "sapwood" or not hasattr(X, "columns"):
        return X
    return X.assign(**{name: X[name].cat.codes for name in X.select_dtypes("category")}).to_numpy("float32")


def make_many_classes(n_rows: int, n_columns: int, n_classes: int) -> tuple:
    """The classes are equal bands of the synthetic target, so every one has training rows."""
    X, y, test_X, test_y = make_synthetic(n_rows, n_columns, None, test_rows=2000)
    edges = np.quantile(y, np.arange(1, n_classes) / n_classes)
    return X, edges.searchsorted(y), test_X, edges.searchsorted(test_y)


def fit(contender: str, table, shape: tuple, n_trees: int) -> Trial:
    X, y, test_X, test_y = table(*shape)
    X, test_X = _adapt_input(contender, X), _adapt_input(contender, test_X)
    return Trial(
        run=lambda: make_forest(contender, y, n_trees).fit(X, y),
        loss=lambda model: compute_test_loss(model, test_X, test_y),
        warm_up=lambda: make_forest(contender, y, 2).fit(X[:2000], y[:2000]),
    )


def fit_tree(contender: str, max_depth: int | None) -> Trial:
    X, y, test_X, test_y = make_synthetic(200_000, 28)
    if contender == "sapwood":
        model = import_module("sapwood").TreeClassifier(max_depth=max_depth, n_jobs=THREADS)
    else:
        model = import_module("sklearn.tree").DecisionTreeClassifier(max_depth=max_depth, random_state=0)
    return Trial(
        run=lambda: model.fit(X, y),
        loss=lambda model: compute_test_loss(model, test_X, test_y),
        warm_up=lambda: model.fit(X[:2000], y[:2000]),
    )


def predict(contender: str, table, shape: tuple, n_trees: int, n_rows: int) -> Trial:
    X, y, test_X, _ = table(*shape)
    model = make_forest(contender, y, n_trees).fit(_adapt_input(contender, X[:50_000]), y[:50_000])
    rows = _adapt_input(contender, (X if table is load_flights else test_X)[-n_rows:])
    return Trial(lambda: getattr(model, "predict_proba", model.predict)(rows))


def save(contender: str, n_classes: int | None) -> Trial:
    """The loss column shows the file's megabytes."""
    X, y, *_ = make_synthetic(50_000, 28, n_classes)
    model = make_forest(contender, y, 10).fit(X, y)

    def save_and_measure() -> float:
        with TemporaryDirectory() as directory:
            file = Path(directory, "forest")
            model.save(file) if contender == "sapwood" else file.write_bytes(pickle.dumps(model))
            return file.stat().st_size / 1e6

    return Trial(save_and_measure, loss=float)


TASKS = {"binary": 2, "7 classes": 7, "regression": None}
TO_FIT = {
    **{f"200k x 28, {task}": (make_synthetic, (200_000, 28, n), 20) for task, n in TASKS.items()},
    **{f"5k x 50, {task}": (make_synthetic, (5_000, 50, n), 100) for task, n in TASKS.items()},
    **{f"flights, {task}": (load_flights, (n, False), 20) for task, n in TASKS.items()},
    "5k x 10, 1,000 classes": (make_many_classes, (5_000, 10, 1000), 10),
}
TO_PREDICT = {
    "100k x 28, binary": (make_synthetic, (50_000, 28, 2), 50, 100_000),
    "100k x 28, 7 classes": (make_synthetic, (50_000, 28, 7), 50, 100_000),
    "100k flights, regression": (load_flights, (None,), 50, 100_000),
    "one row": (make_synthetic, (50_000, 28, 2), 50, 1),
}
ARGUMENTS = ("table", "shape", "n_trees", "n_rows")
CASES = [
    *(
        Case(f"forest/fit/{name}", fit, FORESTS, dict(zip(ARGUMENTS, arguments, strict=False)))
        for name, arguments in TO_FIT.items()
    ),
    *(
        Case(f"forest/predict/{name}", predict, FORESTS, dict(zip(ARGUMENTS, arguments, strict=True)))
        for name, arguments in TO_PREDICT.items()
    ),
    *(Case(f"forest/save/{task}", save, ["sapwood", "scikit-learn"], {"n_classes": n}) for task, n in TASKS.items()),
    Case("tree/fit/200k x 28, full", fit_tree, ["sapwood", "scikit-learn"], {"max_depth": None}),
    Case("tree/fit/200k x 28, depth 8", fit_tree, ["sapwood", "scikit-learn"], {"max_depth": 8}),
]
