"""Sampling a forest's rows, and evaluating its trees on out-of-bag rows."""

from dataclasses import replace
from functools import reduce
from itertools import product
from operator import iadd
from typing import NamedTuple

import numpy as np

from sapwood.data.column_store import ColumnStore
from sapwood.data.encoding import factorize_column
from sapwood.data.table import Table
from sapwood.runtime.threads import parallel_map, split_range, split_range_for_threads
from sapwood.trees.cart.builder import TreeParams, TreeProblem, grow_trees
from sapwood.trees.cart.columns import count_keys
from sapwood.trees.cart.state import Bags
from sapwood.trees.ensemble import TASK_NODES, Ensemble, split_trees, view_trees
from sapwood.trees.importances import add_leaf_values, credit_columns, scale_gains
from sapwood.trees.predict.packing import pack_trees
from sapwood.trees.predict.traversal import SKIPPED, find_leaves
from sapwood.trees.shrinkage import STRENGTHS, sum_shrunk_values
from sapwood.validation.splits import mark_held_out, mark_trainable

MAX_VALIDATION_ROWS = 6000
PILOT_TREES, PILOT_TEST_FRACTION = 32, 0.25
IMPORTANCE_ROWS, IMPORTANCE_TREES = 2000, 32
GREEDY_TREES, GREEDY_DEPTH, GREEDY_LEAF_ROWS = 4, 5, 5
GREEDY_FEATURE_NODES = 1 << 17
MAX_LEAF_INDICES, MAX_RESIDUALS = 1 << 23, 1 << 16
MIN_PROBABILITY = 1e-4
# One outlier can dominate the squared error, so shrinkage may raise the median error by at most this factor.
MAX_MEDIAN_ERROR_RATIO = 1.25


def make_bags(table: Table, fraction: float, with_replacement: bool, is_excluded: np.ndarray | None = None) -> Bags:
    """With `groups`, whole groups are sampled, so that no out-of-bag row has its group in the bag."""
    units = np.arange(len(table))
    if table.groups is not None:
        units = factorize_column(table.raw(table.groups))[1]
    if is_excluded is not None:
        units = np.where(is_excluded, len(table), units)
    if table.groups is not None or is_excluded is not None:
        units = np.unique(units, return_inverse=True)[1]
    n_units = int(units.max()) + (is_excluded is None)
    return Bags(units.astype(np.int32), n_units, max(1, round(fraction * n_units)), with_replacement)


class OutOfBagLeaves(NamedTuple):
    """Some of a forest's trees, and trees x rows: the leaf that each row reaches, or SKIPPED if it is in the bag."""

    trees: Ensemble
    leaves: np.ndarray


def _find_out_of_bag_leaves(
    forest: Ensemble, trees: range, bags: Bags, seed: int, rows: np.ndarray, store: ColumnStore, n_threads: int
) -> list[OutOfBagLeaves]:
    """`store` holds the training features of `rows`, whose target statistics are out of fold."""
    selected, is_out = view_trees(forest, trees.start, trees.stop), bags.mark_out_of_bag(seed, trees, rows, n_threads)
    features = forest.features.drop_transforms()

    def find_range(span: tuple[int, int]) -> OutOfBagLeaves:
        view = view_trees(selected, *span)
        packed = pack_trees(view if features is view.features else replace(view, features=features))
        return OutOfBagLeaves(view, find_leaves(packed, store, 1, is_out[slice(*span)]))

    return parallel_map(find_range, split_trees(selected), n_threads)


def _select_spaced_rows(n_rows: int, max_rows: int) -> np.ndarray:
    """Return at most `max_rows` evenly spaced row indices."""
    return np.arange(min(n_rows, max_rows)) * n_rows // min(n_rows, max_rows)


def _count_trees(parts: list[OutOfBagLeaves]) -> np.ndarray:
    """Return how many trees predict each row."""
    return reduce(iadd, ((leaves != SKIPPED).sum(axis=0) for _, leaves in parts))


def _sum_values(parts: list[OutOfBagLeaves], rows: slice, outputs: np.ndarray) -> np.ndarray:
    for trees, leaves in parts:
        add_leaf_values(trees, leaves[:, rows], outputs)
    return outputs


def predict_out_of_bag(ensemble: Ensemble, problem: TreeProblem, bags: Bags, seed: int, n_threads: int) -> np.ndarray:
    """Return each row's prediction from the trees that did not sample it, or NaN if all of them did."""
    rows, width = np.arange(len(problem.weights)), ensemble.values.shape[1]
    sums, counts = np.zeros((len(rows), width)), np.zeros(len(rows), np.int64)
    blocks = [slice(*span) for span in split_range_for_threads(len(rows), ensemble.n_trees * width, n_threads)]
    for span in split_range(ensemble.n_trees, max(n_threads, MAX_LEAF_INDICES // len(rows))):
        parts = _find_out_of_bag_leaves(ensemble, range(*span), bags, seed, rows, problem.store, n_threads)
        parallel_map(lambda block, parts=parts: _sum_values(parts, block, sums[block]), blocks, n_threads)  # type: ignore[misc]
        counts += _count_trees(parts)
    with np.errstate(invalid="ignore"):
        return sums * ensemble.n_trees / counts[:, None]


def _grow_greedy_trees(
    forest: Ensemble, problem: TreeProblem, params: TreeParams, bags: Bags, n_threads: int
) -> Ensemble:
    """Search every feature that the forest uses, since no other can be credited."""
    is_used = np.zeros(len(problem.features) + 1, bool)
    is_used[forest.feature[:GREEDY_FEATURE_NODES]] = True
    usable = problem.usable[is_used[problem.usable]]
    # A feature with more values ties by chance more often, so the one with fewer wins a tie.
    usable = usable[np.argsort(count_keys(problem.columns)[usable], kind="stable")]
    params = replace(
        params,
        max_depth=GREEDY_DEPTH,
        max_leaves=None,
        min_leaf=GREEDY_LEAF_ROWS,
        max_features=len(usable),
        is_random=False,
        shuffles_ties=False,
    )
    return grow_trees(replace(problem, usable=usable), params, bags, range(GREEDY_TREES), n_threads)


def rescale_gains(forest: Ensemble, problem: TreeProblem, params: TreeParams, bags: Bags, n_threads: int) -> None:
    """Scale the gains in place by each column's part in reducing the squared error of out-of-bag rows."""
    n_rows, width = len(problem.weights), forest.values.shape[1]
    rows = _select_spaced_rows(n_rows, IMPORTANCE_ROWS)
    store = problem.store.take(rows)
    n_threads = n_threads if len(forest.feature) + len(rows) * len(problem.usable) > TASK_NODES else 1

    def find_parts(trees: Ensemble, bags: Bags, scale: float) -> tuple[list[OutOfBagLeaves], np.ndarray]:
        """Return the leaves, and each row's factor on the sum of their values."""
        if bags.n_draws == bags.n_units and (bags.n_units == 1 or not bags.with_replacement):
            bags = bags._replace(n_draws=0)  # No row is out of any bag, so all are used.
        indices = range(min(trees.n_trees, IMPORTANCE_TREES))
        parts = _find_out_of_bag_leaves(trees, indices, bags, params.seed, rows, store, n_threads)
        counts = _count_trees(parts)
        return parts, np.where(counts, scale / np.maximum(counts, 1), 0)[:, None]

    greedy_bags = bags._replace(n_draws=min(-(-bags.n_units // 2), IMPORTANCE_ROWS), with_replacement=False)
    greedy = _grow_greedy_trees(forest, problem, params, greedy_bags, n_threads)
    greedy_parts, greedy_factors = find_parts(greedy, greedy_bags, 1)
    parts, factors = find_parts(forest, bags, forest.n_trees)
    weights = problem.weights[rows, None] / problem.weights.max() * (factors * greedy_factors > 0)
    if problem.n_classes:
        mean, unit = np.bincount(problem.target[rows], weights[:, 0], width) / (weights.sum() or 1.0), 1.0
    else:
        mean = (weights * problem.target[rows]).sum(axis=0) / (weights.sum() or 1.0)
        unit = np.abs(problem.target[rows] - mean).max() or 1.0

    def credit_block(block: slice) -> tuple[np.ndarray, float]:
        """Return the columns' credits, and the initial loss."""
        targets = problem.get_target_values(rows[block])
        greedy_outputs = _sum_values(greedy_parts, block, np.zeros(targets.shape)) * greedy_factors[block]
        outputs = _sum_values(parts, block, np.zeros(targets.shape)) * factors[block]
        # These are the mean residuals on the path's two segments, as in `boosting.importances`.
        first = weights[block] * (targets - (mean + greedy_outputs) / 2) / unit / unit
        second = weights[block] * (targets - (greedy_outputs + outputs) / 2) / unit / unit
        tasks = [
            *product(greedy_parts, [(first - second) * greedy_factors[block]]),
            *product(parts, [second * factors[block]]),
        ]
        credits = parallel_map(
            lambda task: credit_columns(task[0].trees, task[0].leaves[:, block], task[1]), tasks, n_threads
        )
        return np.sum(credits, axis=0), (weights[block] * np.square((targets - mean) / unit)).sum() / 2

    blocks = [slice(*span) for span in split_range(len(rows), max(1, MAX_RESIDUALS // width))]
    credits, losses = zip(*map(credit_block, blocks), strict=True)
    if sum(losses):
        scale_gains(forest, np.sum(credits, axis=0) / sum(losses), n_threads)


def select_shrinkage(
    trees: Ensemble, problem: TreeProblem, params: TreeParams, bags: Bags, table: Table, n_threads: int
) -> float:
    """Choose a shrinkage strength, in rows, for trees that are not yet shrunk or scaled.

    It is validated on out-of-bag rows, unless there are none or the table has a time column, whose later rows must not
    be trained on. Then a small pilot forest is grown, and validated on held-out rows.
    """
    rows = np.arange(len(table))
    if table.time is not None or (bags.n_draws == bags.n_units and not bags.with_replacement):
        if not (is_test := mark_held_out(table, PILOT_TEST_FRACTION, params.seed)).any():
            return 0.0
        is_excluded = ~mark_trainable(table, is_test)
        rows, bags = rows[is_test], make_bags(table, bags.n_draws / bags.n_units, bags.with_replacement, is_excluded)
        trees = grow_trees(problem, params, bags, range(min(trees.n_trees, PILOT_TREES)), n_threads)
    rows = rows[_select_spaced_rows(len(rows), MAX_VALIDATION_ROWS)]
    store, classes = problem.store.take(rows), problem.target[rows] if problem.n_classes else None
    parts = _find_out_of_bag_leaves(trees, range(trees.n_trees), bags, params.seed, rows, store, n_threads)
    if not (has_prediction := (counts := _count_trees(parts)) > 0).any():
        return 0.0
    strengths = STRENGTHS * problem.median_weight
    sums = reduce(iadd, parallel_map(lambda part: sum_shrunk_values(*part, strengths, classes), parts, n_threads))
    predictions, rows = sums[has_prediction] / counts[has_prediction, None, None], rows[has_prediction]
    if problem.n_classes:
        losses = -np.log(np.maximum(predictions[:, 0], MIN_PROBABILITY))
    else:
        errors = (predictions - problem.target[rows, :, None]) / (np.ptp(problem.target) or 1.0)
        losses = (errors**2).sum(axis=1)
        median_errors = np.sqrt(np.median(losses, axis=0))
        losses[:, median_errors > MAX_MEDIAN_ERROR_RATIO * median_errors[0]] = np.inf
    return float(STRENGTHS[np.argmin((losses * problem.weights[rows, None]).sum(axis=0))])
