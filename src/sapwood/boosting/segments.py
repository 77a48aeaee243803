"""Finding the conjunctions of conditions under which marked rows concentrate beyond chance."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import log
from operator import itemgetter

import numpy as np
import scipy

from sapwood.data.column_store import ColumnStore
from sapwood.data.schema import Column, Kind
from sapwood.data.table import Table
from sapwood.runtime.arrays import compute_offsets, concatenate_arrays
from sapwood.trees.ensemble import LEAF, NO_SET, Ensemble, concatenate_ensembles, select_trees

MAX_CONDITIONS, MAX_SEGMENTS = 3, 25
MIN_ROWS_TO_BOOST = 100  # A smaller segment is predicted by its mean.
SIGNIFICANCE = 0.01
IMPURE_SIGNIFICANCE = 1e-4  # For a segment of mostly unmarked rows, which a false discovery would ruin.


@dataclass(frozen=True)
class Condition:
    """One side of a split: by `categories` for a categorical column, and otherwise by `threshold`."""

    column: int
    is_left: bool
    threshold: float = 0.0
    categories: tuple[int, ...] = ()
    missing_goes_left: bool = False

    def evaluate(self, values: np.ndarray) -> np.ndarray:
        goes_left = np.isin(values, self.categories) if self.categories else values <= self.threshold
        return (goes_left | (np.isnan(values) & self.missing_goes_left)) == self.is_left


@dataclass(frozen=True)
class Segment:
    """The rows that meet all `conditions`. `output` is the index of the target that is extreme in them."""

    output: int
    conditions: tuple[Condition, ...]

    def contains(self, store: ColumnStore) -> np.ndarray:
        return np.all([each.evaluate(store.read_column(each.column)) for each in self.conditions], axis=0)

    def satisfies_constraints(
        self, sign: int, monotone_constraints: dict[int, int], interaction_groups: list[set[int]]
    ) -> bool:
        """Whether a step with this `sign` on the segment keeps the monotone and interaction constraints."""
        columns = {each.column for each in self.conditions}
        is_monotone = all(
            not each.categories and monotone_constraints[each.column] == (-sign if each.is_left else sign)
            for each in self.conditions
            if each.column in monotone_constraints
        )
        return is_monotone and (not interaction_groups or any(columns <= group for group in interaction_groups))

    def build_tree(self, ensemble: Ensemble, step: float, gain: float, row_counts: np.ndarray) -> Ensemble:
        """Return a tree to add to `ensemble`: a chain of splits whose last leaf is `step`, and whose others are 0.

        `row_counts[k]` is the number of rows that meet the first k conditions.
        """
        node_count, n_values = 2 * len(self.conditions) + 1, ensemble.values.shape[1]
        feature, left, category_set = (np.full(node_count, fill, np.int32) for fill in (LEAF, 0, NO_SET))
        threshold, weights, gains = np.zeros((3, node_count))
        missing_goes_left, values = np.zeros(node_count, bool), np.zeros((node_count, n_values))
        means = step * row_counts[-1] / row_counts
        node, weights[0], values[0, self.output % n_values] = 0, row_counts[0], means[0]
        for depth, condition in enumerate(self.conditions):
            feature[node], left[node], threshold[node] = condition.column, 2 * depth + 1, condition.threshold
            category_set[node] = 0 if condition.categories else NO_SET
            missing_goes_left[node] = condition.missing_goes_left
            gains[node] = gain * row_counts[-1] * (1 / row_counts[depth + 1] - 1 / row_counts[depth])
            node, sibling = 2 * depth + 2 - condition.is_left, 2 * depth + 1 + condition.is_left
            weights[node], weights[sibling] = row_counts[depth + 1], row_counts[depth] - row_counts[depth + 1]
            values[node, self.output % n_values] = means[depth + 1]
        category_sets = [each.categories for each in self.conditions if each.categories]
        return replace(
            ensemble,
            tree_starts=np.array([0, node_count]),
            tree_outputs=np.array([self.output // n_values], np.int32),
            feature=feature,
            left=left,
            threshold=threshold,
            missing_go_left=missing_goes_left,
            category_set=category_set,
            values=values,
            weight=weights,
            gain=gains,
            set_starts=compute_offsets([len(categories) for categories in category_sets]),
            set_categories=concatenate_arrays(category_sets, np.int32),
        )

    def restrict_trees(self, ensemble: Ensemble, row_counts: np.ndarray) -> Ensemble:
        """Return trees that equal those of `ensemble` in the segment and 0 elsewhere: each replaces a chain's leaf."""
        chain, n_trees = self.build_tree(ensemble, 0.0, 0.0, row_counts), ensemble.n_trees
        n_added, roots = len(chain.feature) - 1, ensemble.tree_starts[:-1]
        leaf = n_added - self.conditions[-1].is_left
        lefts = np.where(ensemble.feature == LEAF, 0, ensemble.left + n_added).astype(np.int32)
        weights = ensemble.weight * row_counts[-1] / ensemble.weight[ensemble.root_of_node]
        nodes = concatenate_ensembles([chain, replace(ensemble, left=lefts, weight=weights)])
        # Node ranges: the chain before its leaf, the leaf, the rest; then each tree's root, and its other nodes.
        starts = np.append([0, leaf, leaf + 1], n_added + 1 + np.column_stack([roots, roots + 1]))
        ranges = replace(nodes, tree_starts=np.append(starts, len(nodes.feature)), tree_outputs=np.zeros_like(starts))
        order = [index for tree in range(n_trees) for index in (0, 3 + 2 * tree, 2, 4 + 2 * tree)]
        tree_starts = ensemble.tree_starts + n_added * np.arange(n_trees + 1)
        return replace(
            select_trees(ranges, np.array(order)), tree_starts=tree_starts, tree_outputs=ensemble.tree_outputs
        )


def find_segments(table: Table, is_marked: np.ndarray, output: int, max_uncovered: int) -> list[Segment]:
    """Cover the marked rows with segments, while one is significant and all but `max_uncovered` can be covered."""
    segments, is_remaining = list[Segment](), np.ones(len(table), bool)
    while (is_marked & is_remaining).any() and (conditions := _grow_conjunction(table, is_marked, is_remaining)):
        segments.append(Segment(output, conditions))
        is_covered = is_remaining & segments[-1].contains(table.store)
        is_remaining &= ~is_covered
        reach = np.count_nonzero(is_marked & is_covered) * (MAX_SEGMENTS - len(segments))  # Later ones are smaller.
        if not reach or np.count_nonzero(is_marked & is_remaining) > reach + max_uncovered:
            break
    return segments


def _grow_conjunction(table: Table, is_marked: np.ndarray, is_remaining: np.ndarray) -> tuple[Condition, ...]:
    """Add conditions greedily, and return the prefix with the lowest Bonferroni-corrected p-value, if significant."""
    rows = np.flatnonzero(is_remaining)
    row_count, marked_count = len(rows), int(is_marked[rows].sum())
    conditions: tuple[Condition, ...] = ()
    best, best_log_p, penalty = conditions, log(SIGNIFICANCE), 0.0

    def compute_log_p(hits: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Bound the probability that `hits` marked rows are among the `sizes` rows that meet a further condition."""
        # One marked row among unmarked ones is no evidence about those.
        is_evidence = ((hits > 1) | ((hits == 1) & (sizes == 1))) & (sizes < len(rows))
        # Each condition after the first is fitted to one marked row, which then is no evidence.
        free_hits = hits - len(conditions)
        log_p = (
            scipy.special.gammaln(marked_count + 1)
            - scipy.special.gammaln(hits + 1)
            - scipy.special.gammaln(marked_count - hits + 1)
        )
        return np.where(is_evidence, log_p + free_hits * np.log(np.maximum(sizes, 1) / row_count), np.inf)

    for _ in range(MAX_CONDITIONS):
        candidates, is_hit = [], is_marked[rows]
        for index, column in enumerate(table.schema.columns):
            values, choices = (
                table.store.read_column(index)[rows],
                log(len(table.schema) * max(2, len(column.categories))),
            )
            for condition in _propose_conditions(index, column, values, is_hit, compute_log_p):
                is_met = condition.evaluate(values)
                cost = choices + (len(condition.categories[1:]) * log(len(column.categories) or 1) * condition.is_left)
                candidates.append((cost + compute_log_p(np.sum(is_met & is_hit), np.sum(is_met)), cost, condition))
        if all(log_p == np.inf for log_p, *_ in candidates):
            break
        log_p, cost, condition = min(candidates, key=itemgetter(0))
        conditions += (condition,)
        rows = rows[condition.evaluate(table.store.read_column(condition.column)[rows])]
        if 2 * np.count_nonzero(is_marked[rows]) < len(rows):
            log_p += log(SIGNIFICANCE / IMPURE_SIGNIFICANCE)
        if log_p + penalty < best_log_p:
            best, best_log_p = conditions, log_p + penalty
        penalty += cost
    return best


def _propose_conditions(
    index: int,
    column: Column,
    values: np.ndarray,
    is_hit: np.ndarray,
    compute_log_p: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> Iterator[Condition]:
    """Yield the column's best condition of each form."""
    if not column.is_categorical and column.kind not in (Kind.NUMBER, Kind.DATE):
        return
    if np.isnan(values[is_hit]).any():
        yield Condition(index, False, 0.0 if column.is_categorical else np.inf, tuple(range(len(column.categories))))
    is_present = ~np.isnan(values)
    distinct, codes, sizes = np.unique(values[is_present], return_inverse=True, return_counts=True)
    if not (hits := np.bincount(codes[is_hit[is_present]], minlength=len(distinct))).any():
        return
    if column.is_categorical:
        yield Condition(index, True, categories=(int(distinct[compute_log_p(hits, sizes).argmin()]),))
        if hits[is_marked := 2 * hits > sizes].sum() >= MIN_ROWS_TO_BOOST:  # A booster can tell them apart.
            yield Condition(index, True, categories=tuple(distinct[is_marked].astype(int).tolist()))
        return
    bounds = [-np.inf, *distinct.tolist(), np.inf]
    first = len(distinct) - int(compute_log_p(hits[::-1].cumsum(), sizes[::-1].cumsum()).argmin())
    last = 1 + int(compute_log_p(hits.cumsum(), sizes.cumsum()).argmin())
    yield Condition(index, False, _find_midpoint(bounds[first - 1], bounds[first]), missing_goes_left=True)
    yield Condition(index, True, _find_midpoint(bounds[last], bounds[last + 1]))


def _find_midpoint(lower: float, upper: float) -> float:
    """Return a threshold that is at least `lower` and below `upper`."""
    middle = lower / 2 + upper / 2
    return middle if middle < upper else lower
