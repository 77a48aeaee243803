"""Dividing an ensemble's loss reduction among its columns.

Split gains mislead when the splits are not greedy. A linear start or a sampled column takes the gain of a correlated
column, and the later splits that cancel it count as gain too. So the loss reduction is attributed by integrated
gradients: each split is credited with its change to the scores times the mean negative gradient along a path from the
initial scores to the model's. The credits add up to the loss reduction, and cancelling splits sum to zero.

The path goes through the scores of a short greedy fit, so that of two redundant columns the better predictor gets the
credit, whichever of them the sampled splits happened to use.
"""

import numpy as np

from sapwood.runtime.jit import kernel, unsigned
from sapwood.runtime.threads import parallel_map, split_range
from sapwood.trees.ensemble import LEAF, Ensemble
from sapwood.trees.predict.traversal import SKIPPED

# The gains keep this much credit, so that they, and not chance, decide if the model explains nothing.
GAIN_CREDIT = 0.01
SCALING_STEPS, CHUNK_NODES = 10, 1 << 18
UNVISITED = -1


def sum_leaf_values(ensemble: Ensemble, leaves: np.ndarray) -> np.ndarray:
    """Return rows x outputs, without the base, for `leaves`: trees x rows of node indices or SKIPPED."""
    outputs = np.zeros((leaves.shape[1], len(ensemble.base)))
    add_leaf_values(ensemble, leaves, outputs)
    return outputs


def add_leaf_values(ensemble: Ensemble, leaves: np.ndarray, outputs: np.ndarray) -> None:
    _add_leaf_values(np.ascontiguousarray(leaves), ensemble.tree_outputs, ensemble.values, outputs)


def credit_columns(ensemble: Ensemble, leaves: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return for each column the sum, over its splits and the rows, of the change in the outputs times `residuals`."""
    credits, max_nodes = np.zeros(len(ensemble.features)), np.diff(ensemble.tree_starts).max(initial=0)
    trees = ensemble.tree_starts, ensemble.tree_outputs, ensemble.feature, ensemble.left, ensemble.values
    slots, sums = (
        np.empty(max_nodes + 1, np.int32),
        np.empty((min(len(residuals), max_nodes), ensemble.values.shape[1])),
    )
    _credit_splits(np.ascontiguousarray(leaves), *trees, np.ascontiguousarray(residuals), slots, sums, credits)
    return ensemble.features.sum_by_column(np.arange(len(credits)), credits)


def scale_gains(ensemble: Ensemble, credits: np.ndarray, n_threads: int = 1) -> None:
    """Scale the gains in place, so that each column's total follows its credit, a fraction of the initial loss."""
    features, indices = ensemble.features, np.arange(len(ensemble.features))
    chunks, scales = split_range(len(ensemble.feature), max(CHUNK_NODES, len(features))), np.ones(len(features) + 1)

    def apply_scales(span: tuple[int, int]) -> np.ndarray:
        sums = np.zeros(len(scales))
        _scale_and_sum_gains(ensemble.feature[slice(*span)], ensemble.gain[slice(*span)], scales, sums)
        return sums[:-1]

    feature_gains = sum(parallel_map(apply_scales, chunks, n_threads), np.zeros(len(features)))
    gains = features.sum_by_column(indices, feature_gains)
    if not 0 < gains.sum() < np.inf:
        return
    credits = np.fmax(credits, 0) * (gains > 0) + GAIN_CREDIT * gains / gains.sum()
    targets = credits / credits.sum() * gains.sum()
    has_shared_features = features.n_source_sets > features.n_columns
    # Proportional fitting, because a feature may belong to several columns.
    for _ in range(SCALING_STEPS if has_shared_features else 1):
        gains = features.sum_by_column(indices, feature_gains * scales[:-1])
        scales[:-1] *= features.average_over_sources(targets / np.where(gains > 0, gains, 1))
    parallel_map(apply_scales, chunks, n_threads)


@kernel
def _scale_and_sum_gains(feature: np.ndarray, gain: np.ndarray, scales: np.ndarray, sums: np.ndarray) -> None:
    """The last entries of `scales` and `sums` are where LEAF points."""
    for node in range(len(feature)):
        gain[node] *= scales[feature[node]]
        sums[feature[node]] += gain[node]


@kernel
def _add_leaf_values(leaves: np.ndarray, tree_outputs: np.ndarray, values: np.ndarray, outputs: np.ndarray) -> None:
    for tree in range(len(leaves)):
        for row in range(len(outputs)):
            if leaves[tree, row] != SKIPPED:
                for index in range(values.shape[1]):
                    outputs[row, tree_outputs[tree] + index] += values[leaves[tree, row], index]


@kernel
def _credit_splits(
    leaves: np.ndarray,
    tree_starts: np.ndarray,
    tree_outputs: np.ndarray,
    feature: np.ndarray,
    left: np.ndarray,
    values: np.ndarray,
    residuals: np.ndarray,
    slots: np.ndarray,
    residual_sums: np.ndarray,
    credits: np.ndarray,
) -> None:
    """A sample visits few of a large tree's nodes. Each of those has a slot in `residual_sums`, taken from a child."""
    width = unsigned(values.shape[1])
    for tree in range(len(leaves)):
        root, n_nodes, n_slots = tree_starts[tree], tree_starts[tree + 1] - tree_starts[tree], 0
        for node in range(n_nodes + 1):
            slots[node] = UNVISITED
        for row in range(len(residuals)):
            if leaves[tree, row] == SKIPPED:
                continue
            leaf = unsigned(leaves[tree, row] - root)
            if slots[leaf] == UNVISITED:
                for index in range(width):
                    residual_sums[n_slots, index] = 0.0
                slots[leaf], n_slots = n_slots, n_slots + 1
            for index in range(width):
                residual_sums[unsigned(slots[leaf]), index] += residuals[row, unsigned(tree_outputs[tree]) + index]
        for node in range(n_nodes - 1, -1, -1):
            parent = unsigned(root + node)
            first_child = left[parent] * (feature[parent] != LEAF)
            slot = max(slots[unsigned(first_child)], slots[unsigned(first_child + 1)])
            if slot | (first_child - 1) < 0:  # A leaf or an unvisited split, in one predictable branch.
                continue
            slots[node], credit = slot, 0.0
            for child in range(first_child, first_child + 2):
                for index in range(width if slots[child] != UNVISITED else unsigned(0)):
                    step = values[unsigned(root + child), index] - values[parent, index]
                    credit += step * residual_sums[unsigned(slots[child]), index]
            credits[feature[parent]] += credit
            other = min(slots[first_child], slots[first_child + 1])
            for index in range(width if other != UNVISITED else unsigned(0)):
                residual_sums[unsigned(slot), index] += residual_sums[unsigned(other), index]
