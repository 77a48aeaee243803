"""A single tree: growing it, choosing its `ccp_alpha`, and recomputing the candidate splits of its nodes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sapwood.data.column_store import ColumnStore
from sapwood.data.table import Table
from sapwood.runtime.threads import parallel_map
from sapwood.trees.cart.builder import TreeParams, TreeProblem, grow_trees
from sapwood.trees.cart.columns import MISSING_KEY, NO_SPARSE_KEYS, get_dense_keys
from sapwood.trees.cart.criteria import ROUNDING
from sapwood.trees.cart.state import Bags, Criterion
from sapwood.trees.ensemble import LEAF, NO_SET, Ensemble
from sapwood.trees.predict.packing import pack_trees
from sapwood.trees.predict.traversal import find_leaves
from sapwood.trees.pruning import compute_held_out_losses, make_alpha_grid
from sapwood.validation.splits import make_folds

N_FOLDS = 5
# With fewer rows, cross-validation is too noisy, and nearly always prunes to the root.
MIN_ROWS_TO_PRUNE = 30


def grow_tree(
    problem: TreeProblem, params: TreeParams, n_threads: int, is_selected: np.ndarray | None = None
) -> Ensemble:
    bags = Bags.from_mask(np.ones(len(problem.weights), bool) if is_selected is None else is_selected)
    return grow_trees(problem, params, bags, range(1), n_threads)


def select_ccp_alpha(
    tree: Ensemble,
    problem: TreeProblem,
    params: TreeParams,
    table: Table,
    grow: Callable[[np.ndarray], Ensemble],
    n_threads: int,
) -> float:
    """Cross-validate the squared error (for classes, the Brier score) or the absolute error. Ties prune more.

    `grow` grows a tree on the rows of a mask.
    """
    folds = make_folds(table, N_FOLDS, params.seed, problem.target if problem.n_classes else None)
    if len(table) < MIN_ROWS_TO_PRUNE or not folds:
        return 0.0
    alphas, power = make_alpha_grid(tree), 1 if params.criterion == Criterion.ABSOLUTE_ERROR else 2
    unit = float(np.abs(problem.target).max()) or 1.0  # Squared errors must not overflow or underflow.

    def compute_fold_losses(fold: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        train, test = fold
        grown = grow(train)
        leaves = find_leaves(pack_trees(grown), problem.store, 1, test[None])[0, test]
        return compute_held_out_losses(
            grown, alphas, leaves, problem.get_target_values(test), problem.weights[test], power, unit
        )

    totals = np.sum(parallel_map(compute_fold_losses, folds, n_threads), axis=0)
    return float(alphas[np.argmax(totals <= totals.min() * (1 + 1e-12))])


@dataclass(frozen=True)
class CandidateSplit:
    """One column's best split of one node. Gains are impurity decreases, not multiplied by the node's weight."""

    feature: int
    stump: Ensemble | None  # None for a branch per category.
    branches: list[np.ndarray]  # The rows of each. With a branch per category, missing values are last.
    gain: float


@dataclass(frozen=True, eq=False)
class TrainingSnapshot:
    """A private copy of a tree's training data, for `to_text(working=True)` and `quinlan.py`."""

    problem: TreeProblem
    params: TreeParams

    @classmethod
    def from_problem(cls, problem: TreeProblem, params: TreeParams) -> TrainingSnapshot:
        columns = problem.columns._replace(ranks=problem.columns.ranks[:1].copy())
        return cls(replace(problem, columns=columns, store=ColumnStore([], 0), target=problem.target.copy()), params)

    @cached_property
    def keys(self) -> np.ndarray:
        """Features x rows."""
        return get_dense_keys(self.problem.columns, len(self.problem.weights))

    def partition_rows(self, tree: Ensemble, node: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that go to each child."""
        columns, feature = self.problem.columns, tree.feature[node]
        keys = self.keys[feature, rows].astype(np.int64)
        if tree.category_set[node] != NO_SET:
            is_left = np.isin(keys - 1, tree.get_left_categories(node))
        else:
            values = columns.points[columns.point_starts[feature] + keys]
            is_left = np.where(np.isnan(values), tree.missing_go_left[node], values <= tree.threshold[node])
        return rows[is_left], rows[~is_left]

    def compute_prediction(self, rows: np.ndarray) -> np.ndarray:
        """Return the values of a leaf with these rows: class fractions, means or medians."""
        y_true, weights = self.problem.get_target_values(rows), self.problem.weights[rows]
        if self.params.criterion != Criterion.ABSOLUTE_ERROR:
            return np.average(y_true, axis=0, weights=weights)
        lower, negated_upper = (
            np.quantile(each, 0.5, axis=0, weights=weights, method="inverted_cdf") for each in (y_true, -y_true)
        )
        return lower / 2 - negated_upper / 2

    def compute_impurity(self, rows: np.ndarray) -> float:
        y_true, weights = self.problem.get_target_values(rows), self.problem.weights[rows]
        means = self.compute_prediction(rows)
        match self.params.criterion:
            case Criterion.GINI:
                return float(1 - means @ means)
            case Criterion.ENTROPY:
                return float(means[means > 0] @ np.log2(1 / means[means > 0]))
            case Criterion.MISCLASSIFICATION:
                return float(1 - means.max())
            case Criterion.SQUARED_ERROR:
                errors = (y_true - means) ** 2
            case Criterion.ABSOLUTE_ERROR:
                errors = np.abs(y_true - means)
            case Criterion.POISSON:
                errors = y_true * np.log(np.divide(y_true, means, out=np.ones_like(y_true), where=y_true > 0))
        return float(np.average(errors, axis=0, weights=weights).mean())

    def find_candidate_splits(self, rows: np.ndarray, root_weight: float) -> Iterator[CandidateSplit]:
        """Yield the best split of each column that has one within the limits on a leaf."""
        problem, keys = self.problem, self.keys.take(rows, axis=1)
        columns = problem.columns._replace(ranks=keys.reshape(1, -1), sparse=NO_SPARSE_KEYS)
        weights, min_weight = problem.weights[rows], self.params.min_weight_fraction * root_weight
        node = replace(problem, columns=columns, target=problem.target[rows], weights=weights)
        min_fraction = min_weight / weights.sum()
        params = replace(
            self.params,
            max_depth=1,
            max_leaves=None,
            min_decrease=0.0,
            min_weight_fraction=min_fraction,
            is_random=False,
        )
        for feature in problem.usable[np.ptp(keys, axis=1)[problem.usable] > 0].tolist():
            if params.is_multiway and columns.n_categories[feature]:
                split = self.split_by_category(rows, feature)
                if all(
                    len(each) >= params.min_leaf and problem.weights[each].sum() >= min_weight
                    for each in split.branches
                ):
                    yield split
            elif (stump := grow_tree(replace(node, usable=np.array([feature])), params, 1)).feature[0] != LEAF:
                yield CandidateSplit(
                    feature, stump, [*self.partition_rows(stump, 0, rows)], stump.gain[0] / stump.weight[0]
                )

    def split_by_category(self, rows: np.ndarray, feature: int) -> CandidateSplit:
        """Return the split with a branch per category (Quinlan 1986)."""
        keys, weights = self.keys[feature, rows], self.problem.weights
        order = np.lexsort((keys, keys == MISSING_KEY))
        branches = np.split(rows[order], np.flatnonzero(np.diff(keys[order])) + 1)
        after = sum(weights[branch].sum() * self.compute_impurity(branch) for branch in branches) / weights[rows].sum()
        gain = (before := self.compute_impurity(rows)) - after
        return CandidateSplit(feature, None, branches, gain if gain > ROUNDING * before else 0.0)

    def compute_split_information(self, split: CandidateSplit) -> float:
        """Return the entropy of the branches' weights, in bits."""
        weights = np.array([self.problem.weights[branch].sum() for branch in split.branches])
        return float(weights @ np.log2(weights.sum() / weights) / weights.sum())

    def compute_gain_ratio(self, split: CandidateSplit) -> float:
        return split.gain / self.compute_split_information(split)
