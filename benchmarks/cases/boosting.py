"""Boosting at the same settings everywhere: 100 rounds, rate 0.1, 255 bins, L2 1, leaves of one row or more."""

from importlib import import_module
from importlib.util import find_spec

import numpy as np
from harness import THREADS, Case, Trial
from tables import compute_test_loss, load_flights, make_irregular, make_synthetic

FITTERS = [
    "sapwood",
    "hessboost",
    "hessboost quantised",
    "lightgbm",
    "lightgbm quantised",
    "xgboost",
    "catboost",
    "scikit-learn",
    *["bonsai"] * bool(find_spec("bonsai")),  # bonsai-gbt has no wheel for every Python version.
]
PREDICTORS = [name for name in FITTERS if "quantised" not in name]


def make_model(contender: str, X, y, leaves: int | None = None, rounds: int = 100, thread_count: int = THREADS):
    """Trees have depth 6, or else `leaves` leaves at any depth."""
    library, is_quantised = contender.split()[0], "quantised" in contender
    task = "Regressor" if y.dtype.kind == "f" else "Classifier"
    depth = None if leaves else 6
    shared = {"learning_rate": 0.1, "n_estimators": rounds, "n_jobs": thread_count}
    if library == "sapwood":
        model = getattr(import_module("sapwood"), f"Boosting{task}")
        return model(**shared, max_depth=depth, max_leaf_nodes=leaves, l2_regularization=1.0, min_child_weight=1.0)
    if library == "lightgbm":
        model = getattr(import_module("lightgbm"), f"LGBM{task}")
        shape = {"max_depth": depth or -1, "num_leaves": leaves or 64, "min_child_samples": 1}
        return model(**shared, **shape, reg_lambda=1.0, use_quantized_grad=is_quantised, verbose=-1)
    if library in ("xgboost", "hessboost"):
        shape = {"max_depth": 0, "max_leaves": leaves, "grow_policy": "lossguide"} if leaves else {"max_depth": 6}
        if library == "xgboost":
            return getattr(import_module("xgboost"), f"XGB{task}")(**shared, **shape, enable_categorical=True)
        model = getattr(import_module("hessboost.sklearn"), f"Hessboost{task}")
        return model(**shared, **shape, params={"use_quantized_grad": True} if is_quantised else None)
    if library == "bonsai":
        model = getattr(import_module("bonsai"), f"Bonsai{task}")
        shape = {"grower": "leafwise" if leaves else "depthwise", "max_depth": depth or 32, "max_leaves": leaves or 64}
        params = {"tree.lambda_l2": 1.0, "tree.min_data_in_leaf": 1}
        return model(n_iters=rounds, learning_rate=0.1, n_threads=thread_count, max_bin=255, **shape, params=params)
    if library == "catboost":
        shape = {"grow_policy": "Lossguide", "max_leaves": leaves, "depth": 16} if leaves else {"depth": 6}
        categories = list(X.select_dtypes("category")) if hasattr(X, "columns") else None
        quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": shared.pop("n_jobs")}
        model = getattr(import_module("catboost"), f"CatBoost{task}")
        return model(**shared, **shape, **quiet, l2_leaf_reg=1.0, cat_features=categories)
    model = getattr(import_module("sklearn.ensemble"), f"HistGradientBoosting{task}")
    shape = {"max_depth": depth, "max_leaf_nodes": leaves, "min_samples_leaf": 1}
    return model(**shape, max_iter=rounds, l2_regularization=1.0, early_stopping=False)


def _adapt_input(contender: str, X):
    """scikit-learn takes at most 255 categories, so it gets the codes of a column with more."""
    if contender == "scikit-learn" and hasattr(X, "columns"):
        return X.assign(tailnum=X["tailnum"].cat.codes)
    return X


def fit(contender: str, table, shape: tuple, leaves: int | None = None) -> Trial:
    X, y, test_X, test_y = table(*shape)
    X, test_X = _adapt_input(contender, X), _adapt_input(contender, test_X)

    def loss(model) -> float:
        if table is not load_flights:
            return compute_test_loss(model, test_X, test_y)
        # The timed fit saw every flight, so the loss comes from another fit that did not.
        fewer_X, fewer_y, *_ = load_flights(*shape, whole=False)
        return compute_test_loss(model.fit(_adapt_input(contender, fewer_X), fewer_y), test_X, test_y)

    return Trial(
        run=lambda: make_model(contender, X, y, leaves).fit(X, y),
        loss=loss,
        warm_up=lambda: make_model(contender, X, y, leaves, rounds=2).fit(X[:2000], y[:2000]),
    )


def predict(contender: str, form: str, table=make_synthetic) -> Trial:
    X, y, test_X, _ = table(100_000, 28)
    model = make_model(contender, X, y).fit(X, y)
    one_row = test_X[:1]
    if form == "table":
        return Trial(lambda: model.predict_proba(test_X))
    if contender == "hessboost predict_row":
        booster = model.get_booster()
        score = lambda rows: booster.predict_row(rows[0])  # noqa: E731
    else:
        score = model.booster_.predict if contender == "lightgbm" else model.predict_proba
    if form == "varied rows":
        rows = [row[None] for row in test_X[:1000]]
        return Trial(lambda: [*map(score, rows)])
    if form == "row":
        return Trial(lambda: score(one_row))
    names = [f"x{column}" for column in range(X.shape[1])]
    row = dict(zip(names, one_row[0].tolist(), strict=True))
    if contender == "sapwood":
        return Trial(lambda: score(row))
    return Trial(lambda: score(np.array([[row[name] for name in names]], np.float32)))  # No peer takes a dict.


def predict_frame(contender: str) -> Trial:
    X, y, *_ = load_flights()
    X = _adapt_input(contender, X)
    model, rows = make_model(contender, X, y).fit(X, y), X[:100_000]
    return Trial(lambda: model.predict(rows))


def fit_untuned(contender: str) -> Trial:
    X, y, test_X, test_y = make_synthetic(1_000_000, 28)
    quiet = {"verbose": 0, "allow_writing_files": False} if contender == "catboost" else {}
    kind = getattr(import_module(contender), "CatBoostClassifier" if quiet else "BoostingClassifier")
    return Trial(
        run=lambda: kind(**quiet).fit(X, y),
        loss=lambda model: compute_test_loss(model, test_X, test_y),
        warm_up=lambda: kind(**quiet).fit(X[:200], y[:200]),
    )


def _fit_case(name: str, table, *shape, leaves: int | None = None) -> Case:
    return Case(f"boosting/fit/{name}", fit, FITTERS, {"table": table, "shape": shape, "leaves": leaves})


CASES = [
    _fit_case("1M x 28", make_synthetic, 1_000_000, 28),
    _fit_case("100k x 200", make_synthetic, 100_000, 200),
    _fit_case("10k x 20", make_synthetic, 10_000, 20),
    _fit_case("200k x 28, regression", make_synthetic, 200_000, 28, None),
    _fit_case("200k x 28, 7 classes", make_synthetic, 200_000, 28, 7),
    _fit_case("200k x 28, 255 leaves", make_synthetic, 200_000, 28, leaves=255),
    _fit_case("irregular 5k x 10", make_irregular, 5000, 10),
    _fit_case("irregular 40k x 130", make_irregular, 40_000, 130),
    _fit_case("irregular 500k x 37", make_irregular, 500_000, 37),
    _fit_case("irregular 50k x 500", make_irregular, 50_000, 500),
    _fit_case("irregular 10M x 30", make_irregular, 10_000_000, 30),
    _fit_case("flights, binary", load_flights, 2),
    _fit_case("flights, regression", load_flights, None),
    _fit_case("flights, 7 classes", load_flights, 7),
    _fit_case("flights, 255 leaves", load_flights, 2, leaves=255),
    Case("boosting/untuned/1M x 28", fit_untuned, ["sapwood", "catboost"]),
    Case("boosting/predict/100k x 28", predict, PREDICTORS, {"form": "table"}),
    Case("boosting/predict/irregular 100k x 28", predict, PREDICTORS, {"form": "table", "table": make_irregular}),
    Case("boosting/predict/100k flights", predict_frame, PREDICTORS),
    Case("boosting/predict/one row", predict, [*PREDICTORS, "hessboost predict_row"], {"form": "row"}),
    Case(
        "boosting/predict/1,000 rows, one at a time",
        predict,
        [*PREDICTORS, "hessboost predict_row"],
        {"form": "varied rows"},
    ),
    Case("boosting/predict/one dict", predict, [*PREDICTORS, "hessboost predict_row"], {"form": "dict"}),
]
