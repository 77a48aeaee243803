"""The fitted form of a tree, a forest or a booster: flat arrays with an entry for each node.

Tree t is nodes `tree_starts[t]` to `tree_starts[t + 1]`, root first and every child after its parent. A row goes left
at a numeric split if its value is `<= threshold`, and at a categorical split if its category is in the set. A missing
value goes left if `missing_go_left`, which is false at categorical splits: missing and unseen values are in no set.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import numpy as np

from sapwood.data.schema import Schema
from sapwood.features.pipeline import FeaturePipeline
from sapwood.objectives.links import Link
from sapwood.runtime.arrays import compute_offsets, require_array, require_offsets
from sapwood.runtime.threads import split_range

LEAF = -1
NO_SET = -1
TASK_NODES = 1 << 15

NODE_FIELDS = ("feature", "left", "threshold", "missing_go_left", "category_set", "values", "weight", "gain")
get_node_arrays = attrgetter(*NODE_FIELDS)


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Output k is `base[k]` plus the leaves that a row reaches. The link turns outputs into predictions."""

    features: FeaturePipeline
    base: np.ndarray
    link: Link

    tree_starts: np.ndarray
    tree_outputs: np.ndarray  # The output that each tree's first value adds to.

    feature: np.ndarray  # LEAF at a leaf.
    left: np.ndarray  # Counted from the tree's root. The right child is the next node.
    threshold: np.ndarray  # In the feature's own units.
    missing_go_left: np.ndarray
    category_set: np.ndarray  # NO_SET unless the feature is categorical.
    values: np.ndarray  # Nodes x values. Only leaves are added up; a split holds what it would as a leaf.
    weight: np.ndarray  # Of the training rows that reached the node.
    gain: np.ndarray

    set_starts: np.ndarray
    set_categories: np.ndarray  # Ascending within each set.
    is_multiway: bool = field(default=False, kw_only=True)  # Categorical splits form chains. See `multiway.py`.

    @property
    def n_trees(self) -> int:
        return len(self.tree_outputs)

    @property
    def n_predictions(self) -> int:
        return 2 if self.link == Link.LOGISTIC else len(self.base)

    @property
    def root_of_node(self) -> np.ndarray:
        return np.repeat(self.tree_starts[:-1], np.diff(self.tree_starts))

    def compute_parents(self) -> np.ndarray:
        """Return each node's parent. A root is its own."""
        parents, splits = np.arange(len(self.feature)), np.flatnonzero(self.feature != LEAF)
        lefts = self.root_of_node[splits] + self.left[splits]
        parents[lefts] = parents[lefts + 1] = splits
        return parents

    def compute_depths(self, is_counted: np.ndarray | bool = True) -> np.ndarray:
        """Count the marked nodes on the path to each node, including that node but not the root."""
        ancestors = self.compute_parents()
        depths = ((ancestors != np.arange(len(ancestors))) & is_counted).astype(np.int64)
        while (ancestor_depths := depths[ancestors]).any():  # Pointer doubling.
            depths, ancestors = depths + ancestor_depths, ancestors[ancestors]
        return depths

    def get_left_categories(self, node: int) -> np.ndarray:
        index = self.category_set[node]
        return self.set_categories[self.set_starts[index] : self.set_starts[index + 1]]

    def compute_column_importances(self) -> np.ndarray:
        """Return each column's fraction of the total gain, including the features derived from it."""
        is_split = self.feature != LEAF
        gains = self.features.sum_by_column(self.feature[is_split], self.gain[is_split])
        return gains / (gains.sum() or 1.0)

    def validate(self, schema: Schema, n_predictions: int) -> None:
        """Raise ValueError unless kernels can safely predict rows that `schema` encodes."""
        self.features.validate(schema)
        n_nodes, n_outputs, n_sets = len(self.feature), len(self.base), len(self.set_starts) - 1
        width = self.values.shape[-1]
        require_array(self.base, np.float64, (1 if self.link == Link.LOGISTIC else n_outputs,))
        require_array(self.values, np.float64, (n_nodes, width))
        if self.n_predictions != n_predictions or not 1 <= width <= n_outputs:
            raise ValueError("the trees' outputs do not match the target")
        require_offsets(self.tree_starts, self.n_trees, n_nodes, 1)
        require_array(self.tree_outputs, np.int32, (self.n_trees,), (0, n_outputs - width + 1))
        require_array(self.feature, np.int32, (n_nodes,), (LEAF, len(self.features)))
        require_array(self.left, np.int32, (n_nodes,))
        require_array(self.missing_go_left, np.bool_, (n_nodes,))
        require_array(self.category_set, np.int32, (n_nodes,), (NO_SET, n_sets))
        for per_node in (self.threshold, self.weight, self.gain):
            require_array(per_node, np.float64, (n_nodes,))
        require_offsets(self.set_starts, n_sets, len(self.set_categories))
        require_array(self.set_categories, np.int32, (len(self.set_categories),), (0, np.inf))
        self._validate_splits(schema)

    def _validate_splits(self, schema: Schema) -> None:
        splits, roots = np.flatnonzero(self.feature != LEAF), self.root_of_node
        lefts = roots[splits] + self.left[splits]
        parents = np.bincount(np.concatenate([lefts, lefts + 1, self.tree_starts[:-1]]).clip(0, len(roots)))
        if len(parents) != len(roots) or (parents != 1).any() or (lefts <= splits).any():
            raise ValueError("the nodes do not form trees")
        if (roots[lefts + 1] != roots[splits]).any():
            raise ValueError("a child node is outside its tree")
        is_categorical = self.features.is_categorical[self.feature[splits]]
        if (is_categorical != (self.category_set[splits] != NO_SET)).any() or np.isnan(self.threshold).any():
            raise ValueError("a split does not match its feature's type")
        set_splits, sizes = splits[is_categorical], np.diff(self.set_starts)
        are_consecutive = np.array_equal(self.category_set[set_splits], range(len(sizes)))
        has_extra_sets = (self.category_set != NO_SET).sum() > len(sizes)
        if not are_consecutive or has_extra_sets or self.missing_go_left[set_splits].any():
            raise ValueError("the sets do not match their splits")
        if not np.isin(np.flatnonzero(np.diff(self.set_categories) <= 0) + 1, self.set_starts).all():
            raise ValueError("a set's categories are not ascending")
        n_categories = np.array([len(column.categories) for column in schema.columns])
        limits = np.repeat(n_categories[self.feature[set_splits]], sizes)
        require_array(self.set_categories, np.int32, limits.shape, (0, limits))


def _select_ranges(starts: np.ndarray, selected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts of the selected ranges once they are concatenated, and the old index of each entry."""
    sizes = starts[selected + 1] - starts[selected]
    new_starts = compute_offsets(sizes)
    return new_starts, np.arange(new_starts[-1]) + np.repeat(starts[selected] - new_starts[:-1], sizes)


def _renumber_sets(category_set: np.ndarray) -> np.ndarray:
    return np.where(category_set == NO_SET, NO_SET, np.cumsum(category_set != NO_SET) - 1).astype(np.int32)


def select_trees(ensemble: Ensemble, trees: np.ndarray) -> Ensemble:
    """Keep the trees with these indices."""
    tree_starts, nodes = _select_ranges(ensemble.tree_starts, trees)
    sets = ensemble.category_set[nodes]
    set_starts, entries = _select_ranges(ensemble.set_starts, sets[sets != NO_SET])
    return replace_nodes(
        ensemble,
        (array[nodes] for array in get_node_arrays(ensemble)),
        tree_starts=tree_starts,
        tree_outputs=ensemble.tree_outputs[trees],
        category_set=_renumber_sets(sets),
        set_starts=set_starts,
        set_categories=ensemble.set_categories[entries],
    )


def view_trees(ensemble: Ensemble, first: int, end: int) -> Ensemble:
    """Return trees `first` to `end` as views of the arrays. They keep all of the sets, so they are not for saving."""
    if end - first == ensemble.n_trees:
        return ensemble
    starts = ensemble.tree_starts[first : end + 1]
    arrays = (array[starts[0] : starts[-1]] for array in get_node_arrays(ensemble))
    return replace_nodes(
        ensemble, arrays, tree_starts=starts - starts[0], tree_outputs=ensemble.tree_outputs[first:end]
    )


def split_trees(ensemble: Ensemble) -> list[tuple[int, int]]:
    """Split the trees into ranges that are worth a thread's task and fit its cache. No range depends on the threads."""
    return split_range(ensemble.n_trees, max(1, TASK_NODES * ensemble.n_trees // max(1, len(ensemble.feature))))


def concatenate_ensembles(ensembles: Sequence[Ensemble]) -> Ensemble:
    """Return the first ensemble with the others' trees after its own. All share a schema, link and width."""
    features, renumbered = ensembles[0].features, []
    for ensemble in ensembles:
        indices = np.append(np.arange(len(ensemble.features)), LEAF).astype(np.int32)
        if not ensemble.features.is_equivalent(ensembles[0].features):
            indices[features.n_columns : -1] += len(features.transforms)
            features = features.append_transforms(ensemble.features.transforms)
        renumbered.append(indices[ensemble.feature])
    merged = replace_nodes(ensembles[0], map(np.concatenate, zip(*map(get_node_arrays, ensembles), strict=True)))
    return replace(
        merged,
        features=features,
        tree_starts=compute_offsets(np.concatenate([np.diff(each.tree_starts) for each in ensembles])),
        tree_outputs=np.concatenate([each.tree_outputs for each in ensembles]),
        feature=np.concatenate(renumbered),
        category_set=_renumber_sets(merged.category_set),
        set_starts=compute_offsets(np.concatenate([np.diff(each.set_starts) for each in ensembles])),
        set_categories=np.concatenate([each.set_categories for each in ensembles]),
    )


def replace_nodes(ensemble: Ensemble, arrays: Iterable[np.ndarray], **others: object) -> Ensemble:
    """`arrays` are in the order of NODE_FIELDS. `others` are further fields to replace."""
    fields: dict[str, Any] = {**vars(ensemble), **dict(zip(NODE_FIELDS, arrays, strict=True)), **others}
    return Ensemble(**fields)
