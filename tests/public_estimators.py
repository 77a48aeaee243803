"""Every public estimator, for the tests that all of them must pass."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import is_classifier, is_regressor

from sapwood.estimators.registry import MODULE_BY_ESTIMATOR, import_estimator_class

# Rankers and survival models need more than X and y, so their own test files check these properties.
ESTIMATORS = [
    kind for kind in map(import_estimator_class, MODULE_BY_ESTIMATOR) if kind.task not in ("ranking", "survival")
]
SUPERVISED = [kind for kind in ESTIMATORS if is_classifier(kind()) or is_regressor(kind())]

every_estimator = pytest.mark.parametrize("kind", ESTIMATORS)
every_supervised_estimator = pytest.mark.parametrize("kind", SUPERVISED)


def compute_outputs(model, X):
    """Return probabilities, distances to centers or predictions: the most detailed output that the model has."""
    method_name = next(
        name for name in ("predict_proba", "transform", "score_samples", "predict") if hasattr(model, name)
    )
    return np.asarray(getattr(model, method_name)(X))


def make_mixed_table(kind, seed=0, n_rows=300):
    """A frame with every kind of column and a tenth of its values missing, and a target that suits `kind`."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": random.normal(size=n_rows),
            "count": random.poisson(3, n_rows).astype(float),
            "tree": random.choice(["ash", "elm", "oak", "yew"], n_rows),
            "is_wet": pd.array(random.random(n_rows) < 0.4, "boolean"),
            "planted": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 900, n_rows), "D"),
        }
    )
    signal = (frame["size"] + 2 * (frame["tree"] == "oak") + random.normal(0, 0.3, n_rows)).to_numpy()
    y = signal if is_regressor(kind()) else np.array(["low", "middle", "high"])[np.digitize(signal, [0, 1.2])]
    return frame.mask(random.random(frame.shape) < 0.1), y
