"""A booster's column importances, by the attribution that `trees.importances` describes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sapwood.boosting.backend import Backend, Booster
from sapwood.boosting.dataset import BinnedDataset, derive_problem_features
from sapwood.boosting.presets import Member
from sapwood.boosting.problem import BoosterParams, Problem
from sapwood.boosting.to_ensemble import build_ensemble
from sapwood.boosting.train import create_evaluator, train_booster
from sapwood.data.column_store import ColumnStore
from sapwood.data.dataset import SAMPLE_STREAM, Dataset
from sapwood.runtime.random import draw_row_uniforms
from sapwood.trees.ensemble import LEAF, Ensemble
from sapwood.trees.importances import credit_columns, scale_gains, sum_leaf_values
from sapwood.trees.predict.packing import pack_trees
from sapwood.trees.predict.traversal import find_leaves

MAX_SAMPLE_ROWS, MIN_SAMPLE_ROWS = 50_000, 2_000
SAMPLE_FRACTION = 0.1  # Keeps the attribution a small part of the fit time.
MAX_LEAF_INDICES = 1 << 22  # Trees x sampled rows.
QUADRATURE_POINTS = 4
GREEDY_PARAMS, GREEDY_ROUNDS = BoosterParams(learning_rate=0.4, max_depth=4), 10


def rescale_gains(problem: Problem, ensemble: Ensemble, members: list[Member], backend: Backend) -> None:
    """Scale the split gains in place, so that each column's total is proportional to its part of the loss reduction."""
    credits, loss_ratio = _attribute_loss_reduction(problem, ensemble, members[0].params.multi_strategy, backend)
    if not (credits.sum() > 0 and 0 <= loss_ratio < 1):
        return
    # The held-out loss exceeds the training loss by what the splits fitted to noise. Each takes an equal part.
    training_loss = sum(each.blend_weight * each.training_losses[each.n_rounds] for each in members)
    held_out_loss = sum(each.blend_weight * each.held_out_losses.min() for each in members if len(each.held_out_losses))
    optimism = loss_ratio * max(0.0, held_out_loss / training_loss - 1) if training_loss > 0 else 0.0
    features = ensemble.feature[ensemble.feature != LEAF]
    split_fractions = ensemble.features.sum_by_column(features, np.ones(len(features))) / max(len(features), 1)
    scale_gains(ensemble, credits / credits.sum() * (1 - loss_ratio) - optimism * split_fractions)


def _attribute_loss_reduction(
    problem: Problem, ensemble: Ensemble, multi_strategy: str, backend: Backend
) -> tuple[np.ndarray, float]:
    """Return each column's credit, and the final loss over the initial loss, on a sample of the training rows."""
    sample_size = min(int(len(problem.training) * SAMPLE_FRACTION), MAX_LEAF_INDICES // ensemble.n_trees)
    sample_size = int(np.clip(sample_size, MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS))
    sample = problem.training.sample(sample_size, problem.seed)
    # The trend is among the ensemble's trees, so the path starts without it.
    plan = replace(problem.resolve_feature_plan(), trend_column=None, excluded_columns=frozenset())
    sample_problem = replace(problem, training=sample, test=None, feature_plan=plan)
    data = backend.build_dataset(sample_problem)
    params = replace(GREEDY_PARAMS, multi_strategy=multi_strategy)
    booster = backend.create_booster(data, params, GREEDY_ROUNDS, problem.n_threads)
    greedy = build_ensemble(data, *train_booster(sample_problem, booster).get_trees())
    greedy_leaves = _find_training_leaves(sample_problem, greedy, sample, len(sample))
    leaves = _find_training_leaves(problem, ensemble, sample, sample_size)
    greedy_outputs, outputs = sum_leaf_values(greedy, greedy_leaves), sum_leaf_values(ensemble, leaves)
    evaluate_scores = create_evaluator(sample_problem, data, backend)
    first = _integrate_residuals(data, evaluate_scores, np.zeros_like(outputs), greedy_outputs)
    second = _integrate_residuals(data, evaluate_scores, greedy_outputs, outputs)
    # The first segment of the path adds the greedy trees. The second removes them and adds the model's.
    credits = credit_columns(greedy, greedy_leaves, first - second) + credit_columns(ensemble, leaves, second)
    losses = [evaluate_scores(_convert_to_scores(data, outputs * step)).get_losses()[0, 0] for step in (0, 1)]
    initial_loss, final_loss = problem.objective.convert_losses(np.array(losses), sample)
    return credits, max(final_loss, 0) / initial_loss if initial_loss > 0 else np.nan


def _find_training_leaves(problem: Problem, ensemble: Ensemble, sample: Dataset, sample_size: int) -> np.ndarray:
    """Return trees x sampled rows. Target means are out of fold, as in training, or noise would predict the target."""
    features, store, row_count = ensemble.features, sample.table.store, len(problem.training)
    if features.uses_target:
        seed = problem.seed
        compute_features = derive_problem_features(problem)[1]

        def sample_derived_columns(partition: Dataset) -> np.ndarray:
            draws = draw_row_uniforms(seed, SAMPLE_STREAM, len(partition), partition.first_row)
            is_sampled = draws * row_count < sample_size
            derived = list(compute_features(partition).columns)[len(partition.schema) :]
            return np.array([np.asarray(column)[is_sampled] for column in derived])

        derived = np.hstack(list(problem.training.partitions.collect(sample_derived_columns)))
        store = ColumnStore([*store.columns, *derived], len(sample))
        ensemble = replace(ensemble, features=features.drop_transforms())
    return find_leaves(pack_trees(ensemble), store, problem.n_threads)


def _integrate_residuals(
    data: BinnedDataset, evaluate_scores: Callable[[np.ndarray], Booster], start: np.ndarray, stop: np.ndarray
) -> np.ndarray:
    """Return rows x outputs: the weighted negative gradient, averaged over the outputs from `start` to `stop`."""
    row_count, residuals = len(start), np.zeros_like(start)
    for point, weight in zip(*np.polynomial.legendre.leggauss(QUADRATURE_POINTS), strict=True):
        scores = _convert_to_scores(data, start + (stop - start) * (point + 1) / 2)
        residuals -= weight / 2 * evaluate_scores(scores).get_gradients()[:, :row_count].T
    return residuals


def _convert_to_scores(data: BinnedDataset, outputs: np.ndarray) -> np.ndarray:
    scores = data.initial_scores + np.zeros(len(data.weights))
    scores[:, : len(outputs)] += outputs.T / data.objective.unit
    return scores
