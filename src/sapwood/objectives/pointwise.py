"""Objectives in which each row's loss depends on that row alone: the fused losses, and a user's function."""

from collections.abc import Callable, Sequence
from operator import attrgetter

import numpy as np
import scipy
from numpy.typing import ArrayLike

from sapwood.data.dataset import BaseDataset, Dataset, sample_values
from sapwood.objectives.base import GradientFunction, Gradients, Objective
from sapwood.objectives.kernels import Loss
from sapwood.objectives.links import Link
from sapwood.runtime.errors import SapwoodError

# Huber's delta in median absolute deviations: 95% as efficient as the mean if errors are normal.
HUBER_DEVIATIONS = 1.345 * 1.4826

type LossFunction = Callable[[np.ndarray, np.ndarray], tuple[ArrayLike, ArrayLike]]


class LogLoss(Objective):
    """The kernel computes probabilities, so the scores include the base score."""

    max_step = 3.0  # With no L2 penalty, a rare class's Newton step is huge.
    supports_linear_init = True

    def __init__(self, dataset: BaseDataset, n_classes: int) -> None:
        log_priors = np.log(np.maximum(dataset.compute_class_fractions(n_classes), 1e-15))
        if n_classes == 2:
            self.kernel_code, self.link, self.base_score = Loss.BINARY_LOG_LOSS, Link.LOGISTIC, np.diff(log_priors)
        else:
            self.kernel_code, self.link, self.base_score = Loss.MULTICLASS_LOG_LOSS, Link.SOFTMAX, log_priors
        self.n_classes, self.training_link = max(2, n_classes), self.link
        # Every class steps at once, and this factor on the hessian compensates (Friedman 2001, algorithm 6).
        self.loss_params = n_classes / max(n_classes - 1, 1)

    @property
    def initial_scores(self) -> np.ndarray:
        return self.base_score[:, None].copy()

    def encode_target(self, target: np.ndarray) -> np.ndarray:
        return target[None, :]

    def convert_losses(self, losses: np.ndarray, dataset: BaseDataset) -> np.ndarray:
        return losses


class SquaredError(Objective):
    kernel_code, link, supports_linear_init = Loss.SQUARED_ERROR, Link.IDENTITY, True

    def __init__(self, dataset: BaseDataset, seed: int) -> None:
        targets, weights = _sample_targets(dataset, seed)
        # Averaging differences from one target keeps the mean of a constant exact.
        self.base_score = targets[:, 0] + np.average(targets - targets[:, :1], axis=1, weights=weights)
        self.unit = _compute_max_deviation(dataset, self.base_score)

    def convert_losses(self, losses: np.ndarray, dataset: BaseDataset) -> np.ndarray:
        return 2 * super().convert_losses(losses, dataset)


class Huber(Objective):
    kernel_code, link, supports_linear_init = Loss.HUBER, Link.IDENTITY, True

    def __init__(self, dataset: BaseDataset, seed: int, delta: float | None) -> None:
        targets, weights = _sample_targets(dataset, seed)
        self.base_score = np.array([_compute_quantile(target, 0.5, weights) for target in targets])
        self.unit = _compute_max_deviation(dataset, self.base_score)
        deviations = np.abs(targets - self.base_score[:, None])
        scales = [_compute_quantile(each, 0.5, weights) or each.mean() or self.unit for each in deviations]
        self.loss_params = (np.multiply(scales, HUBER_DEVIATIONS) if delta is None else float(delta)) / self.unit


class Quantile(Objective):
    """Increasing quantiles of one target or, if `quantiles` is None, the absolute error of each target."""

    kernel_code, has_quantile_leaves, supports_linear_init = Loss.QUANTILE, True, True

    def __init__(self, dataset: BaseDataset, seed: int, quantiles: list[float] | None) -> None:
        targets, weights = _sample_targets(dataset, seed)
        if quantiles is not None and len(targets) > 1:
            raise SapwoodError(f"`loss='quantile'` takes one target, not {len(targets)}. Fit a model for each.")
        pairs = [(target, quantile) for target in targets for quantile in quantiles or [0.5]]
        self.link = Link.IDENTITY if quantiles is None else Link.CUMULATIVE_MAX
        self.base_score = np.array([_compute_quantile(target, quantile, weights) for target, quantile in pairs])
        self.loss_params = np.array([quantile for _, quantile in pairs])
        self.unit = _compute_max_deviation(dataset, self.base_score)

    @property
    def gradient_unit(self) -> float:
        return 1.0

    def convert_losses(self, losses: np.ndarray, dataset: BaseDataset) -> np.ndarray:
        # The absolute error is twice the median's pinball loss.
        return (2 if self.link == Link.IDENTITY else 1) * super().convert_losses(losses, dataset)


class Tweedie(Objective):
    """A `power` of 1 is the Poisson deviance, and 2 is the gamma deviance."""

    kernel_code, link, max_step = Loss.TWEEDIE, Link.EXP, 1.0

    def __init__(self, dataset: BaseDataset, power: float) -> None:
        require_tweedie_target(dataset, power)
        if not (means := dataset.compute_mean(lambda partition: partition.target)).all():
            raise SapwoodError("Every target is 0, so the logarithm of their mean does not exist. Use another `loss`.")
        exposure = 1 if dataset.sample_partition.offsets is None else dataset.compute_mean(_compute_exposures)
        self.base_score = np.log(means / exposure)
        self.loss_params = self.power = power

    def encode_target(self, target: np.ndarray) -> np.ndarray:
        return (target / np.exp(self.base_score)).T

    def convert_losses(self, losses: np.ndarray, dataset: BaseDataset) -> np.ndarray:
        power = self.power

        def compute_constant_term(partition: Dataset) -> np.ndarray:
            target = self.encode_target(partition.target).T
            if power == 1:
                return scipy.special.xlogy(target, target) - target
            return -np.log(target) - 1 if power == 2 else target ** (2 - power) / (1 - power) / (2 - power)

        deviances = 2 * (losses + dataset.compute_mean(compute_constant_term).sum())
        return deviances * np.exp(self.base_score[0] * (2 - power)) / self.n_outputs


class CustomObjective(Objective):
    """A user's `function(y, outputs)`. It returns no losses, so they are integrated by the trapezoidal rule."""

    link, has_exact_loss = Link.IDENTITY, False

    def __init__(self, function: LossFunction, n_outputs: int) -> None:
        self.function, self.base_score = function, np.zeros(n_outputs)

    def create_gradient_function(
        self, labels: Sequence[np.ndarray], weights: np.ndarray, n_threads: int
    ) -> GradientFunction:
        target = np.concatenate(labels)
        losses, last_gradients, last_outputs = np.zeros_like(target), np.zeros_like(target), None

        def compute_gradients(outputs: np.ndarray) -> Gradients:
            nonlocal losses, last_gradients, last_outputs
            gradients, hessians = self._call_function(target, outputs)
            if last_outputs is not None:
                losses += (gradients + last_gradients) / 2 * (outputs - last_outputs)
            last_gradients, last_outputs = gradients, outputs
            # The integration constant is arbitrary. This one gives the engine the scale of the later changes.
            if not losses.any():
                losses += np.mean(np.square(gradients, dtype=float)) / hessians.mean()
            return Gradients(losses, gradients, hessians)

        return compute_gradients

    def _call_function(self, target: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shape = target.shape if self.n_outputs > 1 else target.shape[:1]
        result = self.function(target.reshape(shape).copy(), outputs.reshape(shape).copy())
        try:
            gradients, hessians = (np.broadcast_to(x, shape).reshape(target.shape).astype(np.float32) for x in result)
        except TypeError, ValueError:
            raise SapwoodError(f"`loss` must return (gradients, hessians), each of shape {shape}.") from None
        if not (np.isfinite([gradients, hessians]).all() and (hessians >= 0).all() and hessians.any()):
            raise SapwoodError("`loss` must return finite gradients, and finite hessians of 0 or more, not all 0.")
        return gradients, hessians


def require_tweedie_target(dataset: BaseDataset, power: float) -> None:
    def check_partition(partition: Dataset) -> None:
        is_valid = (partition.target > 0 if power == 2 else partition.target >= 0).all(axis=1)
        if not is_valid.all():
            row = is_valid.argmin()
            raise SapwoodError(
                f"This loss needs targets {'above 0' if power == 2 else 'of 0 or more'}, but row "
                f"{partition.get_input_row_number(row)} has {partition.target[row].min():g}. Use another `loss`."
            )

    list(dataset.partitions.collect(check_partition))


def _compute_exposures(partition: Dataset) -> np.ndarray:
    assert partition.offsets is not None
    return np.exp(partition.offsets)


def _sample_targets(dataset: BaseDataset, seed: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Return targets x sampled rows, and the weights of those rows."""
    targets = sample_values(dataset, seed, lambda partition: partition.target).T
    if dataset.sample_partition.weights is None:
        return targets, None
    return targets, sample_values(dataset, seed, attrgetter("weights"))


def _compute_max_deviation(dataset: BaseDataset, center: np.ndarray) -> float:
    """As the unit of the scores, this makes a fit invariant to the scale and the offset of the target."""
    minimum, maximum = dataset.compute_target_range()
    return float(np.max([maximum - center, center - minimum])) or 1.0


def _compute_quantile(values: np.ndarray, quantile: float, weights: np.ndarray | None) -> float:
    return float(np.quantile(values, quantile, method="inverted_cdf", weights=weights))
