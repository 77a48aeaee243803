"""Probability calibration: a monotone curve for each class, fitted on held-out predictions.

Both methods give a piecewise linear map from a class's log odds to its calibrated log odds, so prediction, the model
file and the exports are written once. Platt's sigmoid is the curve of one segment.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np
import scipy

from sapwood.runtime.arrays import require_array
from sapwood.runtime.types import FloatArray

CalibrationMethod = Literal["sigmoid", "isotonic"]

# Trees predict exactly 0 on little evidence, whereas Naive Bayes ranks rows by tiny probabilities.
SMOOTHINGS = (1e-9, 1e-6, 1e-3, 1e-2, 1e-1)
MAX_LOG_ODDS = 100.0
DECIMALS = 3  # Of the log odds at fit. It bounds the work, and the slope between two knots.


class Curve(NamedTuple):
    """Interpolates from `knots` to `values`, and is constant outside them."""

    smoothing: float  # See `compute_log_odds`.
    knots: FloatArray
    values: FloatArray

    @property
    def slopes(self) -> FloatArray:
        return np.diff(self.values) / np.diff(self.knots)

    def map_probabilities(self, probabilities: FloatArray) -> FloatArray:
        """Return calibrated log odds."""
        return np.interp(compute_log_odds(probabilities, self.smoothing), self.knots, self.values)

    def validate(self) -> None:
        for array in (self.knots, self.values):
            require_array(array, np.float64, (max(2, self.knots.size),), (-MAX_LOG_ODDS, MAX_LOG_ODDS + 1))
        if not 0 < self.smoothing < 1 or np.diff(self.knots).min() <= 0 or np.diff(self.values).min() < 0:
            raise ValueError("a calibration curve is not increasing")


@dataclass(frozen=True, eq=False)
class Calibrator:
    """Two classes have one curve, for the second. More have one each, and the results are normalized."""

    curves: list[Curve]

    def map_probabilities(self, probabilities: FloatArray) -> FloatArray:
        if len(self.curves) == 1:
            log_odds = self.curves[0].map_probabilities(probabilities[:, 1])
            return scipy.special.expit(np.column_stack([-log_odds, log_odds]))
        columns = [
            scipy.special.expit(curve.map_probabilities(each))
            for curve, each in zip(self.curves, probabilities.T, strict=True)
        ]
        return np.column_stack(columns) / reduce(np.add, columns)[:, None]

    def validate(self, n_classes: int) -> None:
        if n_classes < 2 or len(self.curves) != len(_list_calibrated_classes(n_classes)):
            raise ValueError("the calibration curves do not match the classes")
        for curve in self.curves:
            curve.validate()


class _Sample(NamedTuple):
    """Held-out rows, grouped by their rounded log odds."""

    smoothing: float
    log_odds: FloatArray
    weights: FloatArray
    targets: FloatArray


def compute_log_odds(probabilities: FloatArray, smoothing: float) -> FloatArray:
    return np.log((probabilities + smoothing) / (1 - probabilities + smoothing))


def fit_calibrator(
    method: CalibrationMethod, probabilities: FloatArray, y_true: np.ndarray, weights: FloatArray
) -> Calibrator:
    classes = _list_calibrated_classes(probabilities.shape[1])
    return Calibrator([_fit_curve(method, probabilities[:, each], y_true == each, weights) for each in classes])


def _list_calibrated_classes(n_classes: int) -> range:
    return range(n_classes == 2, n_classes)


def _fit_curve(method: CalibrationMethod, probabilities: FloatArray, is_true: np.ndarray, weights: FloatArray) -> Curve:
    n_true, n_false = np.count_nonzero(is_true), np.count_nonzero(~is_true)
    if not (n_true and n_false):  # There is no evidence, so the probabilities are kept.
        return _make_linear_curve(SMOOTHINGS[0], 1.0, 0.0)
    # Platt's targets keep the result inside (0, 1).
    targets = np.where(is_true, (n_true + 1) / (n_true + 2), 1 / (n_false + 2))
    fits = []
    for smoothing in SMOOTHINGS:
        log_odds, groups = np.unique(compute_log_odds(probabilities, smoothing).round(DECIMALS), return_inverse=True)
        totals = np.bincount(groups, weights)
        sample = _Sample(smoothing, log_odds, totals, np.bincount(groups, weights * targets) / totals)
        fits.append((*_fit_sigmoid(sample), sample))
    _, curve, sample = min(fits, key=lambda fit: fit[0])
    return curve if method == "sigmoid" else _fit_isotonic(sample) or curve


def _fit_sigmoid(sample: _Sample) -> tuple[float, Curve]:
    """Return the mean log loss and the curve."""
    _, log_odds, weights, targets = sample
    fractions = weights / weights.sum()
    mean = (fractions * log_odds).sum()
    scale = max(np.sqrt((fractions * (log_odds - mean) ** 2).sum()), 10.0**-DECIMALS)
    standardized = (log_odds - mean) / scale

    def compute_loss(parameters: FloatArray) -> tuple[float, FloatArray]:
        scores = parameters[0] * standardized + parameters[1]
        residuals = fractions * (scipy.special.expit(scores) - targets)
        loss = (fractions * (np.logaddexp(0, scores) - targets * scores)).sum()
        return loss, np.array([(residuals * standardized).sum(), residuals.sum()])

    initial, bounds = [0.0, scipy.special.logit((fractions * targets).sum())], [(0, None), (None, None)]
    result = scipy.optimize.minimize(compute_loss, initial, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-12)
    slope = result.x[0] / scale
    return result.fun, _make_linear_curve(sample.smoothing, slope, result.x[1] - slope * mean)


def _make_linear_curve(smoothing: float, slope: float, intercept: float) -> Curve:
    knots = compute_log_odds(np.array([0.0, 1.0]), smoothing)
    if slope > 0:
        knots = knots.clip((-MAX_LOG_ODDS - intercept) / slope, (MAX_LOG_ODDS - intercept) / slope)
    return Curve(smoothing, knots, (slope * knots + intercept).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS))


def _fit_isotonic(sample: _Sample) -> Curve | None:
    """Join the centers of the blocks (Oron and Flournoy 2017), since steps would tie rows and lower the AUC."""
    fitted = scipy.optimize.isotonic_regression(sample.targets, weights=sample.weights).x
    values, blocks = np.unique(scipy.special.logit(fitted).round(6), return_inverse=True)
    knots = np.bincount(blocks, sample.weights * sample.log_odds) / np.bincount(blocks, sample.weights)
    return Curve(sample.smoothing, knots, values) if len(knots) > 1 else None
