"""Hierarchical shrinkage (Agarwal, Tan, Ronen, Singh and Yu 2022), which regularizes deep trees.

A node's value is its parent's plus a step. The step is scaled by n / (n + strength), where n is the parent's weight, so
each leaf becomes an average of its ancestors. No split changes.
"""

import numpy as np

from sapwood.runtime.jit import kernel, unsigned
from sapwood.runtime.simd import LANES, load, splat, store
from sapwood.runtime.threads import parallel_map
from sapwood.trees.ensemble import Ensemble
from sapwood.trees.predict.traversal import SKIPPED

STRENGTHS = np.array([0.0, 1, 3, 8, 20, 50, 150, 500])  # In rows.


@kernel
def _shrink_tree(left: np.ndarray, weight: np.ndarray, values: np.ndarray, strength: float, scale: float) -> None:
    n_nodes, width = unsigned(len(left)), unsigned(values.shape[1])
    for parent in range(len(left) - 1, -1, -1):  # Values become steps,
        child, factor = unsigned(left[parent]), weight[parent] / (weight[parent] + strength) * scale
        for output in range(width if child else unsigned(0)):
            for node in (child, child + unsigned(1)):
                values[node, output] = (values[node, output] - values[parent, output]) * factor
    for output in range(width):
        values[0, output] *= scale
    for parent_index in range(n_nodes):  # and steps become values again.
        child = unsigned(left[parent_index])
        for output in range(width if child else unsigned(0)):
            for node in (child, child + unsigned(1)):
                values[node, output] += values[parent_index, output]


def shrink_values(ensemble: Ensemble, strength: float, scale: float, n_threads: int) -> None:
    """Shrink the values in place, and multiply them by `scale`."""

    def shrink_tree(tree: int) -> None:
        nodes = slice(*ensemble.tree_starts[tree : tree + 2])
        if strength:
            _shrink_tree(ensemble.left[nodes], ensemble.weight[nodes], ensemble.values[nodes], strength, scale)
        else:
            ensemble.values[nodes] *= scale

    parallel_map(shrink_tree, range(ensemble.n_trees), n_threads if len(ensemble.left) > 1 << 18 else 1)


@kernel
def _add_shrunk_values(
    leaves: np.ndarray,
    tree_starts: np.ndarray,
    left: np.ndarray,
    weight: np.ndarray,
    values: np.ndarray,
    first_outputs: np.ndarray,
    strengths: np.ndarray,
    parents: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Ascend from each leaf. A node's coefficient is the factor of the step to it minus that of the step from it."""
    width = sums.shape[1]
    for tree in range(len(leaves)):
        root = tree_starts[tree]
        for index in range(tree_starts[tree + 1] - 1, root - 1, -1):  # A leaf's writes are overwritten by the root's.
            child = unsigned(root + left[unsigned(index)])
            parents[child] = parents[child + unsigned(1)] = index
        parents[root] = root
        for row in range(len(sums)):
            node, child_factor, is_below_root = leaves[tree, row], splat(0.0, LANES), leaves[tree, row] != SKIPPED
            while is_below_root:
                parent = parents[unsigned(node)]
                parent_weight, is_below_root = weight[unsigned(parent)], parent != node
                factor = (
                    parent_weight / (load(strengths, 0, LANES) + parent_weight) if is_below_root else splat(1.0, LANES)
                )
                for output in range(width):
                    offset = (row * width + output) * LANES
                    value = values[unsigned(node), unsigned(first_outputs[row] + output)]
                    store(sums, offset, load(sums, offset, LANES) + (factor - child_factor) * value)
                node, child_factor = parent, factor


def sum_shrunk_values(
    ensemble: Ensemble, leaves: np.ndarray, strengths: np.ndarray, classes: np.ndarray | None = None
) -> np.ndarray:
    """Return rows x values x strengths: the sums that `leaves` (trees x rows) would have at eight strengths.

    With `classes`, each row has one value, that of its class.
    """
    n_rows, nodes = leaves.shape[1], (ensemble.tree_starts, ensemble.left, ensemble.weight, ensemble.values)
    first_outputs = np.zeros(n_rows, np.int64) if classes is None else classes.astype(np.int64)
    sums = np.zeros((n_rows, ensemble.values.shape[1] if classes is None else 1, LANES))
    _add_shrunk_values(leaves, *nodes, first_outputs, strengths, np.empty(len(ensemble.left) + 1, np.int32), sums)
    return sums
