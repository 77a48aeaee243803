"""Objectives for right-censored durations. The target is rows x (duration, event), and a higher score is riskier."""

from collections.abc import Sequence
from math import log

import numpy as np
import scipy

from sapwood.data.dataset import BaseDataset, sample_values
from sapwood.metrics.dcg import find_run_starts
from sapwood.metrics.predictions import get_weights
from sapwood.metrics.survival_curves import StepCurve
from sapwood.objectives.base import GradientFunction, Gradients, Objective
from sapwood.objectives.kernels import MIN_HESSIAN
from sapwood.objectives.links import Link, compute_logistic
from sapwood.runtime.arrays import round_up
from sapwood.runtime.jit import kernel
from sapwood.runtime.simd import LANES, convert, gather, load, maximum, minimum, store
from sapwood.runtime.simd_math import vector_exp, vector_log

MAX_SCORE = 150.0  # Scores are clipped to this distance from one row's, which keeps every sum of hazards finite.
SCALE_BOUNDS = 0.05, 20.0  # Of the logarithm of a duration. Equal durations would give a scale of 0.


class CoxPartialLikelihood(Objective):
    """Cox's negative log partial likelihood, with Efron's approximation for ties.

    Training rows and held-out rows have separate risk sets. The hessian is a row's expected number of events, which
    bounds the true second derivative from above.
    """

    link, max_step, supports_linear_init = Link.IDENTITY, 1.0, True

    def __init__(self) -> None:
        self.base_score = np.zeros(1)

    def encode_target(self, target: np.ndarray) -> np.ndarray:
        """Return the martingale residuals of the null model, over their mean hessian."""
        durations, events = target.T
        curve = StepCurve.fit_breslow(durations, events, np.ones(len(target)), np.zeros(len(target)))
        return ((events - curve.get_hazards(durations)) / (events.mean() or 1.0))[None]

    def create_gradient_function(
        self, labels: Sequence[np.ndarray], weights: np.ndarray, n_threads: int
    ) -> GradientFunction:
        durations, events = np.concatenate(labels).T
        by_time = np.lexsort((events, -durations))
        results, scratch = np.zeros((len(weights), 3), np.float32), np.zeros((4, round_up(len(weights), LANES)))
        cohorts = []
        for order in (by_time[weights[by_time] > 0], by_time[weights[by_time] < 0]):
            if len(order):
                starts, tie_sizes = find_run_starts(durations[order], events[order]), np.zeros(len(order), np.uint32)
                tie_sizes[starts[1:] - 1] = np.diff(starts) * events[order[starts[:-1]]]
                padded_order = np.pad(order, (0, LANES)).astype(np.uint32)
                cohorts.append((padded_order, np.abs(weights[order], dtype=np.float64), tie_sizes))

        def compute_gradients(outputs: np.ndarray) -> Gradients:
            scores = np.ascontiguousarray(outputs[:, 0])
            for order, row_weights, tie_sizes in cohorts:
                _compute_cox_derivatives(scores, scores[order[0]], order, row_weights, tie_sizes, scratch, results)
            return Gradients(*results.T[:, :, None])

        return compute_gradients


@kernel
def _compute_cox_derivatives(
    all_scores: np.ndarray,
    center: float,
    order: np.ndarray,
    weights: np.ndarray,
    tie_sizes: np.ndarray,
    scratch: np.ndarray,
    results: np.ndarray,
) -> None:
    """Write rows x (loss, gradient, hessian), per unit of weight.

    `order` is by descending time, with a time's events last. `tie_sizes` is their count at the last one, and else 0.
    """
    scores, ratios, increments, corrections = scratch[0], scratch[1], scratch[2], scratch[3]
    for row in range(0, len(weights), LANES):
        centered = maximum(minimum(gather(all_scores, order, row, LANES) - center, MAX_SCORE), -MAX_SCORE)
        store(scores, row, centered)
        store(ratios, row, vector_exp(centered))
    at_risk = 0.0
    for last in range(len(weights)):
        at_risk += weights[last] * ratios[last]
        size = np.int64(tie_sizes[last])
        if size > 0:
            tied_ratio = tied_weight = log_sum = increment = correction = 0.0
            for row in range(last - size + 1, last + 1):
                tied_ratio, tied_weight = tied_ratio + weights[row] * ratios[row], tied_weight + weights[row]
            for index in range(size):  # Each event of a tie takes an equal fraction of it out of the risk set.
                fraction = index / size
                denominator = at_risk - fraction * tied_ratio
                log_sum += log(denominator)
                increment += tied_weight / (size * denominator)
                correction += fraction * tied_weight / (size * denominator)
            increments[last], corrections[last] = increment, correction
            for row in range(last - size + 1, last + 1):
                scores[row] = log_sum / size - scores[row]  # Now the event's loss.
    hazard, event_hazard, first_event = 0.0, 0.0, len(weights)
    for row in range(len(weights) - 1, -1, -1):
        if tie_sizes[row]:
            hazard += increments[row]
            event_hazard, first_event = hazard - corrections[row], row + 1 - np.int64(tie_sizes[row])  # type: ignore[assignment]
        is_event, index = row >= first_event, order[row]
        expected = ratios[row] * (event_hazard if is_event else hazard)
        results[index, 0], results[index, 1] = scores[row] * is_event, expected - is_event
        results[index, 2] = max(expected, MIN_HESSIAN)


class AcceleratedFailureTime(Objective):
    """The negative log likelihood of log(duration) = -output + unit * a standard logistic error.

    The base score and the scale `unit` are those of the model without inputs. Its gradients are bounded, so an
    outlying duration has a limited effect.
    """

    link, max_step, supports_partitions, supports_linear_init = Link.IDENTITY, 3.0, True, True

    def __init__(self, dataset: BaseDataset, seed: int) -> None:
        durations, events = sample_values(dataset, seed, lambda partition: partition.target).T
        log_times, weights = np.log(durations), sample_values(dataset, seed, get_weights)
        center, weights = float(np.average(log_times, weights=weights)), weights / weights.sum()

        def compute_loss(params: np.ndarray) -> float:
            errors = (log_times - center - params[0]) / params[1]
            return np.sum(weights * ((1 + events) * np.logaddexp(0, errors) + events * (np.log(params[1]) - errors)))

        location, scale = scipy.optimize.minimize(compute_loss, [0.0, 1.0], bounds=[(-50, 50), SCALE_BOUNDS]).x.round(3)
        self.base_score, self.unit = np.array([-center - location]), float(scale)
        errors = (log_times + self.base_score[0]) / self.unit
        self._mean_hessian = max(float(np.sum(weights * (1 + events) / (2 + 2 * np.cosh(errors.clip(-50, 50))))), 1e-3)

    @property
    def gradient_unit(self) -> float:
        return 1.0

    def encode_target(self, target: np.ndarray) -> np.ndarray:
        """Return the negative gradients of the null model, over their mean hessian."""
        compute_gradients = self.create_gradient_function([target], np.ones(len(target)), 1)
        return -compute_gradients(np.full((len(target), 1), self.base_score)).gradients.T / self._mean_hessian

    def create_gradient_function(
        self, labels: Sequence[np.ndarray], weights: np.ndarray, n_threads: int
    ) -> GradientFunction:
        (durations, events), row_count = np.concatenate(labels).T, len(weights)
        inputs, results = (np.zeros((3, round_up(row_count, LANES)), dtype) for dtype in (np.float64, np.float32))
        inputs[0, :row_count], inputs[1, :row_count] = np.log(durations), events

        def compute_gradients(outputs: np.ndarray) -> Gradients:
            inputs[2, :row_count] = outputs[:, 0]
            _compute_aft_derivatives(inputs, 1 / self.unit, results)
            return Gradients(*results[:, :row_count, None])

        return compute_gradients

    def convert_losses(self, losses: np.ndarray, dataset: BaseDataset) -> np.ndarray:
        return losses


@kernel
def _compute_aft_derivatives(inputs: np.ndarray, inverse_scale: float, results: np.ndarray) -> None:
    """`inputs` is (log duration, event, output) x rows. The derivatives are with respect to output / scale."""
    for row in range(0, inputs.shape[1], LANES):
        events = load(inputs[1], row, LANES)
        survival, failure = compute_logistic(
            (load(inputs[0], row, LANES) + load(inputs[2], row, LANES)) * inverse_scale
        )
        store(results[0], row, convert(0.0 - vector_log(survival) - events * vector_log(failure), np.float32))
        store(results[1], row, convert(failure - events * survival, np.float32))
        store(results[2], row, convert(maximum((1.0 + events) * survival * failure, MIN_HESSIAN), np.float32))
