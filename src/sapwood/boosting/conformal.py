"""Conformal prediction intervals whose width varies by row (Lei et al. 2018, locally weighted).

A small booster, the scale model, is fitted to the absolute errors of half of the held-out rows. The errors of the
other half, divided by their predicted scales, give the quantiles.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from sapwood.boosting.backend import Backend
from sapwood.boosting.problem import BoosterParams, Problem
from sapwood.boosting.to_ensemble import build_ensemble
from sapwood.boosting.train import train_booster
from sapwood.boosting.tuning import assign_roles
from sapwood.data.dataset import Dataset
from sapwood.data.schema import Schema
from sapwood.data.table import Table
from sapwood.metrics.predictions import assign_units
from sapwood.objectives.pointwise import Tweedie
from sapwood.runtime.errors import SapwoodError
from sapwood.trees.ensemble import Ensemble
from sapwood.trees.predict.predictor import get_predictor
from sapwood.validation.splits import assign_folds, mark_held_out

HALVES_SEED = 7
MAX_ERRORS = 2000
N_PERIODS, N_DRIFT_STEPS = 2, 8
# A random walk's mean squared drift over half of the held-out time, in variances of a step between period means.
DRIFT_FACTOR = 6
SCALE_PARAMS = BoosterParams(learning_rate=0.2, max_depth=3, min_samples_leaf=10, l2_regularization=10.0)
SCALE_ROUNDS, SCALE_N_ITER_NO_CHANGE, SCALE_BINS = 60, 5, 32


@dataclass(frozen=True, eq=False)
class ConformalIntervals:
    scale_model: Ensemble  # Predicts the absolute error.
    errors: np.ndarray  # Sorted held-out errors divided by their scales, with a column for each target.

    def predict_bounds(self, predictions: np.ndarray, table: Table, coverage: float, n_threads: int) -> np.ndarray:
        """Return rows x targets x (lower, upper)."""
        if not 0 < coverage < 1:
            raise SapwoodError(f"`coverage` must be between 0 and 1, such as 0.9, not {coverage!r}.")
        if coverage > (max_coverage := (len(self.errors) - 1) / (len(self.errors) + 1)):
            raise SapwoodError(
                f"The model kept {len(self.errors):,} held-out errors, which support a `coverage` of at most "
                f"{np.floor(max_coverage * 1000) / 1000}. Lower it, or fit on more rows."
            )
        # With this definition of a quantile, a new error falls between the two with probability `coverage`.
        quantiles = np.quantile(self.errors, [(1 - coverage) / 2, (1 + coverage) / 2], axis=0, method="weibull")
        scales = get_predictor(self.scale_model).predict_batch(table, n_threads)
        return predictions[..., None] + scales[..., None] * quantiles.T

    def validate(self, schema: Schema, n_targets: int) -> None:
        self.scale_model.validate(schema, n_targets)
        if self.errors.shape[1:] != (n_targets,):
            raise ValueError("the intervals do not match the targets")


def fit_intervals(
    dataset: Dataset, predictions: np.ndarray, seed: int, n_threads: int, backend: Backend
) -> ConformalIntervals | None:
    """Calibrate on the `predictions` for a held-out `dataset`. Return None if it has only one row."""
    is_calibration = mark_held_out(dataset.table, 0.5, seed ^ HALVES_SEED)
    if not is_calibration.any():  # They are all of one time or one group.
        is_calibration = np.arange(len(predictions)) % 2 == 1
    if not is_calibration.any():
        return None
    errors = dataset.target - predictions
    sizes = np.abs(errors)
    sizes = np.minimum(sizes, np.quantile(sizes, 0.99, axis=0))  # One outlier must not set every width.
    sizes += np.where(sizes.any(axis=0), sizes.mean(axis=0) / 20, 1.0)
    training = replace(dataset, target=sizes, weights=None, offsets=None)
    problem = Problem(training, Tweedie(training, 1.0), seed, n_threads, SCALE_BINS)
    scale_model, scales = _fit_scale_model(problem, backend, is_calibration)
    scaled, table = errors[is_calibration] / scales, dataset.table
    if table.time is not None:
        periods = assign_folds(dataset.select_rows(is_calibration).table, N_PERIODS, seed)
        scaled = np.column_stack([_widen_for_drift(column, periods) for column in scaled.T])
        variances = np.apply_along_axis(_estimate_future_variance, 0, errors, assign_folds(table, N_DRIFT_STEPS, seed))
        implied = scaled.var(axis=0) * np.square(scales).mean(axis=0)
        scaled *= np.sqrt(np.maximum(variances / np.where(implied > 0, implied, np.inf), 1))
    elif table.groups is not None:
        # Groups are the independent units, and can be few, so both halves calibrate.
        errors[is_calibration] = scaled
        errors[~is_calibration] /= _fit_scale_model(problem, backend, ~is_calibration)[1]
        scaled = np.column_stack([_widen_for_groups(column, assign_units(table)) for column in errors.T])
    scaled = np.sort(scaled, axis=0)
    if len(scaled) > MAX_ERRORS:
        scaled = np.quantile(scaled, np.arange(1, MAX_ERRORS + 1) / (MAX_ERRORS + 1), axis=0, method="weibull")
    return ConformalIntervals(scale_model, scaled)


def _fit_scale_model(problem: Problem, backend: Backend, is_test: np.ndarray) -> tuple[Ensemble, np.ndarray]:
    """Fit the scale model on the rows outside `is_test`. Also return its predictions for those inside."""
    data = backend.build_dataset(problem, assign_roles(problem, is_test))
    booster = backend.create_booster(data, SCALE_PARAMS, SCALE_ROUNDS, problem.n_threads, SCALE_N_ITER_NO_CHANGE)
    train_booster(problem, booster)
    scales = np.exp(problem.objective.convert_scores(booster.get_best_scores()[:, data.weights < 0]))
    return build_ensemble(data, *booster.get_trees()), scales


def _widen_for_drift(errors: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return as many sorted errors, for a later period whose mean error may have either sign.

    The final model has seen the held-out periods, so their mean errors show how far the level drifts, not which way.
    """
    periods = np.unique(periods, return_inverse=True)[1]
    mirrored = errors - 2 * (np.bincount(periods, errors) / np.bincount(periods))[periods]
    widened = _widen_for_groups(np.append(errors, mirrored), np.append(periods, periods + N_PERIODS))
    return np.sort(widened).reshape(-1, 2).mean(axis=1)


def _estimate_future_variance(errors: np.ndarray, periods: np.ndarray) -> float:
    """Return the mean squared error of the next rows, if the mean errors of `periods` are a random walk.

    The search selected the model whose level drifted least on these rows, but not the one with the smallest steps.
    """
    periods = np.unique(periods, return_inverse=True)[1]
    sizes, errors = np.bincount(periods), np.clip(errors, *np.quantile(errors, [0.01, 0.99]))
    if not 2 < len(sizes) < len(errors):
        return 0.0
    means = np.bincount(periods, errors) / sizes
    within_variance = np.square(errors - means[periods]).sum() / (len(errors) - len(sizes))
    # Twice what independent errors would give, so that chance rarely counts as drift.
    drift = np.diff(means).var(ddof=1) - 4 * within_variance * np.mean(1 / sizes)
    return float(within_variance + DRIFT_FACTOR * drift) if drift > 0 else 0.0


def _widen_for_groups(errors: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the sorted errors, each scaled by the ratio of Student's prediction bound to the normal one at its rank.

    Correlated errors understate those of a new group. The effective sample size is n over Kish's design effect.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    row_count, sizes, deviations = len(errors), np.bincount(groups), errors - errors.mean()
    if not 1 < len(sizes) < row_count or not deviations.any():
        return errors
    deviations /= np.abs(deviations).max()
    group_means = np.bincount(groups, deviations) / sizes
    within_variance = np.square(deviations - group_means[groups]).sum() / (row_count - len(sizes))
    correlation = max(0.0, 1 - within_variance / deviations.var())
    effective_size = max(2.0, row_count / (1 + (sizes @ sizes / row_count - 1) * correlation))
    ranks = np.arange(1, row_count + 1) / (row_count + 1)
    tails = np.minimum(np.minimum(ranks, 1 - ranks), 0.49)  # The ratio is 0 / 0 at the median.
    factors = (
        scipy.special.stdtrit(effective_size - 1, tails)
        / scipy.special.ndtri(tails)
        * np.sqrt((effective_size + 1) / (effective_size - 1))
    )
    median = np.median(errors)
    return median + (np.sort(errors) - median) * factors
