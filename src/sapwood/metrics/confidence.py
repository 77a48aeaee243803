"""Confidence intervals of scores, and paired tests of their differences."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from sapwood.metrics.base import Metric
from sapwood.metrics.predictions import Predictions

MAX_JACKKNIFE_BLOCKS = 30


class Score(NamedTuple):
    """A metric's value with its confidence interval.

    Attributes
    ----------
    value, low, high : float
        The score and its bounds. The bounds are NaN if there is only one row or group.
    """

    value: float
    low: float
    high: float


class ScoreDifference(NamedTuple):
    """How much better one model scored than another on the same rows."""

    value: float
    standard_error: float
    degrees_of_freedom: float

    @property
    def p_value(self) -> float:
        """The two-sided p-value of a t-test."""
        value, error, degrees_of_freedom = self
        if not value or np.isnan(value + error):
            return 1.0
        return float(2 * scipy.special.stdtr(degrees_of_freedom, -abs(value) / error)) if error else 0.0


def compute_score(metric: Metric, rows: Predictions, confidence: float) -> Score:
    """Use Wilson's interval for a proportion and a log-scale interval for a loss, so that neither leaves its range."""
    value, influence = metric.compute(rows)
    if np.isnan(value):
        return Score(value, np.nan, np.nan)
    error, degrees_of_freedom = _estimate_error(rows, influence, lambda mask: metric.compute(rows.take(mask)).value)
    if np.isnan(error):
        return Score(value, np.nan, np.nan)
    t = float(scipy.special.stdtrit(degrees_of_freedom, (1 + confidence) / 2))
    if metric.scale == "proportion":
        variance = value * (1 - value)
        n_trials = variance / error**2 if min(variance, error) > 1e-12 else _count_min_trials(metric, rows)
        shrinkage = t**2 / n_trials
        center, radius = value + shrinkage / 2, (shrinkage * max(variance, 0) + shrinkage**2 / 4) ** 0.5
        return Score(value, *np.clip(np.array([center - radius, center + radius]) / (1 + shrinkage), 0, 1).tolist())
    loss = value if metric.scale == "loss" else 1 - value
    may_be_negative = metric.name == "cost" and rows.costs is not None and rows.costs.min() < 0
    if metric.scale == "unbounded" or may_be_negative or loss <= 0:
        return Score(value, value - t * error, value + t * error)
    factor = float(np.exp(t * error / loss))
    if metric.scale == "loss":
        return Score(value, loss / factor, loss * factor)
    return Score(value, 1 - loss * factor, 1 - loss / factor)


def compute_score_difference(metric: Metric, first: Predictions, second: Predictions) -> ScoreDifference:
    def subtract_scores(mask: np.ndarray) -> float:
        return metric.compute(first.take(mask)).value - metric.compute(second.take(mask)).value

    a, b = metric.compute(first), metric.compute(second)
    if np.isnan(a.value - b.value):
        return ScoreDifference(np.nan, np.nan, np.nan)
    difference = 0.0 if np.isclose(a.value, b.value, rtol=1e-12, atol=0) else a.value - b.value
    influence = None if a.influence is None or b.influence is None else a.influence - b.influence
    return ScoreDifference(metric.sign * difference, *_estimate_error(first, influence, subtract_scores))


def _estimate_error(
    rows: Predictions, influence: np.ndarray | None, score_subset: Callable[[np.ndarray], float]
) -> tuple[float, float]:
    """Return a standard error and its degrees of freedom, which are fewer if a few units hold most of the weight."""
    fractions = rows.unit_weight_fractions
    if (n_units := int(np.count_nonzero(fractions))) < 2:
        return np.nan, np.nan
    degrees_of_freedom = float(max(1 / (fractions**2).sum() - 1, 1))
    if influence is None:  # Delete one block of whole units at a time.
        n_blocks = min(n_units, MAX_JACKKNIFE_BLOCKS)
        blocks = np.random.default_rng(0).permutation(n_units)[np.cumsum(fractions > 0)[rows.units] - 1] % n_blocks
        replicates = [score_subset(blocks != block) for block in range(n_blocks)]
        return float(np.sqrt((n_blocks - 1) * np.var(replicates))), min(degrees_of_freedom, n_blocks - 1)
    unit_influences = np.bincount(rows.units, rows.weight_fractions * influence)
    # The divisor corrects for each unit's leverage on the score.
    return float(np.sqrt((unit_influences**2 / np.maximum(1 - fractions, 1e-12)).sum())), degrees_of_freedom


def _count_min_trials(metric: Metric, rows: Predictions) -> int:
    """A proportion of 0 or 1 has no sample variance, so its interval uses the number of units in its denominator."""
    if metric.name == "accuracy" or not rows.is_classification:
        return len(np.unique(rows.units))
    predicted = rows.predicted_classes
    classes = predicted if metric.name == "precision" and predicted is not None else rows.y_true
    is_binary = rows.positive is not None and metric.name in ("precision", "recall")
    counted = [rows.positive] if is_binary else np.unique(classes)
    return max(1, min(len(np.unique(rows.units[classes == index])) for index in counted))
