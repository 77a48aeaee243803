"""Preparing a dataset for the grower, and growing an Ensemble from it. Threads take whole trees."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from queue import Empty, SimpleQueue

import numpy as np

from sapwood.data.column_store import ColumnStore
from sapwood.data.dataset import Dataset
from sapwood.features.fitting import (
    FeatureConfig,
    derive_features,
    derive_text_features,
    make_default_plan,
    make_weight_function,
)
from sapwood.features.pipeline import FeaturePipeline
from sapwood.features.plan import FitContext
from sapwood.objectives.links import Link
from sapwood.runtime.arrays import compute_offsets, concatenate_arrays, move_array
from sapwood.runtime.progress import show_progress
from sapwood.runtime.threads import parallel_map, split_range, stop_if_cancelled
from sapwood.trees.cart.columns import FeatureKeys, build_binned_keys, build_ranked_keys, mark_nonconstant_features
from sapwood.trees.cart.grower import FINISHED, SET_BUFFER_FULL, UNLIMITED, TrainingData, grow_nodes
from sapwood.trees.cart.state import (
    SEARCH,
    Bags,
    Criterion,
    TreeBuffers,
    allocate_tree_buffers,
    allocate_workspace,
)
from sapwood.trees.cart.vector.grower import grow_vector_nodes
from sapwood.trees.cart.vector.state import MAX_CATEGORIES, MAX_LABEL, MAX_ROWS, allocate_vector_scratch
from sapwood.trees.ensemble import (
    LEAF,
    NO_SET,
    NODE_FIELDS,
    Ensemble,
    concatenate_ensembles,
    get_node_arrays,
    replace_nodes,
)
from sapwood.trees.pruning import keep_splits

# Sets of more categories than this overfit, so a forest splits on target statistics instead.
FOREST_FEATURES = FeatureConfig(max_categories=32, max_contrasts=2)
MIN_BATCH_ROWS, MAX_BATCH_ROWS = 4000, 50_000  # Small trees are grown several to a call.
MAX_BATCH_VALUES = 1 << 20  # Rows x values of a node. It bounds the buffers of a forest with many classes.
CAPACITY_FACTOR = 2.0  # Pages that are never written cost no memory.


class TreeCollector:
    """Gathers batches of trees, which threads finish in any order, into one Ensemble.

    Page faults cost a large fraction of what growing does, so batches are grown in reused buffers and copied straight
    to their final position. The capacity for that is estimated from the first batch.
    """

    def __init__(self, n_trees: int) -> None:
        self._n_trees, self._lock = n_trees, threading.Lock()
        self._out_of_order: dict[int, tuple[Ensemble, Callable[[], None]]] = {}
        self._chunks: list[_NodeChunk] = []
        self._n_reserved = 0

    def add_batch(self, first_tree: int, batch: Ensemble, release: Callable[[], None]) -> None:
        """Accept a batch, and call `release` once its arrays are no longer needed."""
        reserved = []
        with self._lock:
            self._out_of_order[first_tree] = batch, release
            while self._n_reserved in self._out_of_order:
                batch, release = self._out_of_order.pop(self._n_reserved)
                if not self._chunks or self._chunks[-1].capacity < len(batch.feature):
                    n_batches = (self._n_trees - self._n_reserved) / batch.n_trees
                    capacity = len(batch.feature) * (1 + CAPACITY_FACTOR * (n_batches - 1))
                    self._chunks.append(_NodeChunk(batch, int(capacity)))
                reserved.append((self._chunks[-1], batch, self._chunks[-1].reserve_nodes(batch), release))
                self._n_reserved += batch.n_trees
        for chunk, batch, starts, release in reserved:
            chunk.copy_batch(batch, *starts)
            release()

    def build_ensemble(self) -> Ensemble:
        parts = [chunk.build_ensemble() for chunk in self._chunks]
        return parts[0] if len(parts) == 1 else concatenate_ensembles(parts)


class _NodeChunk:
    def __init__(self, template: Ensemble, capacity: int) -> None:
        self.template, self.capacity, self.n_nodes, self.n_sets = template, capacity, 0, 0
        self.arrays = [np.empty((capacity, *array.shape[1:]), array.dtype) for array in get_node_arrays(template)]
        self.category_set = self.arrays[NODE_FIELDS.index("category_set")]
        self.tree_sizes: list[np.ndarray] = []
        self.set_sizes: list[np.ndarray] = []
        self.set_categories: list[np.ndarray] = []

    def reserve_nodes(self, batch: Ensemble) -> tuple[int, int]:
        """Return the indices of the batch's first node and first set."""
        starts, n_nodes = (self.n_nodes, self.n_sets), len(batch.feature)
        self.tree_sizes.append(np.diff(batch.tree_starts))
        self.set_sizes.append(np.diff(batch.set_starts))
        self.set_categories.append(batch.set_categories.copy())
        self.n_nodes, self.capacity = self.n_nodes + n_nodes, self.capacity - n_nodes
        self.n_sets += len(batch.set_starts) - 1
        return starts

    def copy_batch(self, batch: Ensemble, first_node: int, first_set: int) -> None:
        nodes = slice(first_node, first_node + len(batch.feature))
        for array, source in zip(self.arrays, get_node_arrays(batch), strict=True):
            move_array(source, array[nodes])
        if first_set:
            self.category_set[nodes] += (batch.category_set != NO_SET) * np.int32(first_set)

    def build_ensemble(self) -> Ensemble:
        tree_starts = compute_offsets(concatenate_arrays(self.tree_sizes, np.int64))
        return replace_nodes(
            self.template,
            (array[: self.n_nodes] for array in self.arrays),
            tree_starts=tree_starts,
            tree_outputs=np.zeros(len(tree_starts) - 1, np.int32),
            set_starts=compute_offsets(concatenate_arrays(self.set_sizes, np.int64)),
            set_categories=concatenate_arrays(self.set_categories, np.int32),
        )


@dataclass(frozen=True, eq=False)
class TreeProblem:
    features: FeaturePipeline
    store: ColumnStore  # A column for each feature.
    columns: FeatureKeys
    usable: np.ndarray  # The features that may be split on.
    target: np.ndarray  # As in Dataset.
    n_classes: int  # 0 for regression.
    weights: np.ndarray

    @cached_property
    def has_equal_weights(self) -> bool:
        return bool((self.weights == self.weights[0]).all())

    @cached_property
    def median_weight(self) -> float:
        return float(self.weights[0] if self.has_equal_weights else np.median(self.weights))

    def get_target_values(self, rows: np.ndarray) -> np.ndarray:
        """Return what a perfect leaf would hold for each of these rows."""
        if not self.n_classes:
            return self.target[rows]
        return (self.target[rows, None] == np.arange(self.n_classes)).astype(np.float64)


def build_tree_problem(dataset: Dataset, n_classes: int, n_threads: int, seed: int = 0) -> TreeProblem:
    """Use the table's own columns, the features of its free text, and the exact search."""
    features, store = derive_text_features(dataset, dataset.schema.free_text_columns, n_classes, seed, n_threads)
    n_categories = [len(column.categories) for column in features.extend_schema(dataset.schema).columns]
    return _assemble_problem(dataset, n_classes, features, store, build_ranked_keys(store, n_categories, n_threads))


def build_forest_problem(
    dataset: Dataset, n_classes: int, max_bins: int | None, seed: int, n_threads: int
) -> TreeProblem:
    """Add calendar parts to dates, and replace high-cardinality columns by target statistics."""
    n_categories = [len(column.categories) for column in dataset.schema.columns]
    high_cardinality = [index for index, count in enumerate(n_categories) if count > FOREST_FEATURES.max_categories]
    context = FitContext(dataset, n_classes, make_weight_function(dataset, seed), seed, n_threads)
    features, compute_features = derive_features(make_default_plan(dataset, FOREST_FEATURES), context)
    store = compute_features(dataset)
    n_categories += [0] * (len(features) - len(n_categories))
    if max_bins is None:
        columns = build_ranked_keys(store, n_categories, n_threads)
    else:
        columns = build_binned_keys(store, n_categories, max_bins, seed, n_threads)
    problem = _assemble_problem(dataset, n_classes, features, store, columns)
    return replace(problem, usable=problem.usable[~np.isin(problem.usable, high_cardinality)])


def _assemble_problem(
    dataset: Dataset, n_classes: int, features: FeaturePipeline, store: ColumnStore, columns: FeatureKeys
) -> TreeProblem:
    usable = np.flatnonzero(mark_nonconstant_features(columns, len(dataset)))
    weights = np.ones(len(dataset)) if dataset.weights is None else dataset.weights
    return TreeProblem(features, store, columns, usable, dataset.target, n_classes, weights)


@dataclass(frozen=True)
class TreeParams:
    criterion: Criterion
    max_depth: int | None = None
    max_leaves: int | None = None
    min_split: int = 2
    min_leaf: int = 1
    min_weight_fraction: float = 0.0
    min_decrease: float = 0.0
    max_features: int = UNLIMITED
    is_random: bool = False
    is_exhaustive: bool = True  # Try more category sets.
    shuffles_ties: bool = False  # Otherwise, if all features are searched, the first of those that tie wins.
    seed: int = 0
    is_multiway: bool = False  # This and the next are for `quinlan.py`.
    uses_gain_ratio: bool = False


def grow_trees(problem: TreeProblem, params: TreeParams, bags: Bags, trees: range, n_threads: int) -> Ensemble:
    """Grow the trees with these indices. Each tree's leaves hold its own unscaled prediction."""
    search, data = _prepare_search(problem, params, bags)
    n_rows, max_categories = len(data.weights), int(problem.columns.n_categories[problem.usable].max(initial=0))
    bag_rows = min(n_rows, bags.n_draws) if bags.n_units == n_rows else n_rows
    max_leaves = min(max(1, bag_rows // params.min_leaf), search["max_leaves"][0], 2 ** min(31, search["max_depth"][0]))
    max_nodes, width = 2 * int(max_leaves) - 1, problem.n_classes or len(data.targets)
    batch_rows = min(max(n_rows * len(trees) // (4 * n_threads), MIN_BATCH_ROWS), MAX_BATCH_ROWS)
    batch_trees = max(1, min(min(batch_rows, MAX_BATCH_VALUES // width) // n_rows, len(trees)))
    growers: dict[int, Callable[[np.ndarray, TreeBuffers], int]] = {}
    collector, free_buffers = TreeCollector(len(trees)), SimpleQueue[TreeBuffers]()

    is_vectorized = _fits_vector_grower(problem, params, bags) and max_categories <= MAX_CATEGORIES

    def make_grower() -> Callable[[np.ndarray, TreeBuffers], int]:
        """Return a kernel bound to a new workspace."""
        if is_vectorized:
            vector_scratch = allocate_vector_scratch(search[0], len(data.features), problem.columns)
            return lambda state, nodes: grow_vector_nodes(state, data, problem.columns, vector_scratch, nodes)
        rows, scratch = allocate_workspace(search[0], n_rows, len(data.features), max_categories, max_nodes)
        return lambda state, nodes: grow_nodes(state, data, problem.columns, rows, scratch, nodes)

    def grow_batch(span: tuple[int, int]) -> None:
        if (thread := threading.get_ident()) not in growers:
            growers[thread] = make_grower()
        state, n_trees = search.copy(), span[1] - span[0]
        state["tree"], state["end_tree"] = trees.start + span[0], trees.start + span[1]
        try:
            nodes = free_buffers.get_nowait()
        except Empty:
            nodes = allocate_tree_buffers(batch_trees * max_nodes, width, max_categories > 0)
        nodes = nodes._replace(tree_starts=np.zeros(n_trees + 1, np.int64))
        while (status := growers[thread](state, nodes)) != FINISHED:
            stop_if_cancelled()
            if status == SET_BUFFER_FULL:
                padding = len(nodes.set_categories) + 512
                nodes = nodes._replace(set_categories=np.pad(nodes.set_categories, (0, padding)))
        batch = _view_as_ensemble(problem.features, nodes, int(state["n_sets"][0]))
        if params.max_leaves is not None:
            batch = keep_splits(batch, (batch.feature != LEAF) & (batch.left > 0))
        collector.add_batch(span[0], batch, lambda: free_buffers.put(nodes))
        advance(n_trees)

    with show_progress("Growing trees", len(trees)) as advance:
        parallel_map(grow_batch, split_range(len(trees), batch_trees), n_threads)
    return collector.build_ensemble()


def _fits_vector_grower(problem: TreeProblem, params: TreeParams, bags: Bags) -> bool:
    """It needs byte keys, equal weights, one target, and a depth-first search for the least squared error or Gini."""
    has_usual_search = params.criterion <= Criterion.GINI and not (params.is_random or params.is_exhaustive)
    needs_gains_first = params.max_leaves is not None or params.min_decrease > 0
    has_one_label = problem.target.size == len(problem.weights) <= MAX_ROWS and problem.n_classes <= MAX_LABEL
    # With this many draws, the probability that a unit exceeds MAX_WEIGHT is below 1e-26.
    has_small_weights = bags.n_draws <= 2 * bags.n_units and problem.has_equal_weights
    return (
        has_usual_search
        and not needs_gains_first
        and has_one_label
        and has_small_weights
        and len(problem.columns.bins) > 0
    )


def _find_scale(values: np.ndarray) -> float:
    return float(np.ldexp(1.0, np.frexp(np.abs(values).max())[1] - 1))


def _prepare_search(problem: TreeProblem, params: TreeParams, bags: Bags) -> tuple[np.ndarray, TrainingData]:
    """Scale targets and weights to near 1 by powers of two, which is exact, so that their squares cannot overflow."""
    weight_unit = float(problem.weights[0]) if problem.has_equal_weights else _find_scale(problem.weights)
    target_unit = 1.0 if problem.n_classes else _find_scale(problem.target)
    targets = np.array(np.atleast_2d(problem.target.T) / target_unit, order="C")
    impurity_unit = target_unit * target_unit if params.criterion == Criterion.SQUARED_ERROR else target_unit
    impurity_unit = min(max(impurity_unit, 1e-250), 1e250)
    settings: dict[str, float] = vars(params) | {
        "n_all_rows": len(problem.weights),
        "n_classes": problem.n_classes,
        "n_targets": len(targets),
        "max_depth": UNLIMITED if params.max_depth is None else min(params.max_depth, UNLIMITED),
        "max_leaves": min(params.max_leaves or UNLIMITED, UNLIMITED),
        "min_split": max(params.min_split, 2 * min(params.min_leaf, UNLIMITED)),
        "max_features": min(params.max_features, len(problem.usable)),
        "min_decrease": params.min_decrease / impurity_unit,
        "n_units": bags.n_units,
        "n_draws": bags.n_draws,
        "with_replacement": bags.with_replacement,
        "target_unit": target_unit,
        "weight_unit": weight_unit,
        "gain_unit": min(max(weight_unit * impurity_unit, 1e-280), 1e280),
    }
    search = np.array([tuple(settings.get(name, 0) for name in SEARCH.names or ())], SEARCH)
    weights = np.maximum(problem.weights / weight_unit, 1e-60)
    return search, TrainingData(targets, weights, bags.units, problem.usable)


def _view_as_ensemble(features: FeaturePipeline, nodes: TreeBuffers, n_sets: int) -> Ensemble:
    arrays = (array[: nodes.tree_starts[-1]] for array in get_node_arrays(nodes))
    return Ensemble(
        features=features,
        base=np.zeros(nodes.values.shape[1]),
        link=Link.IDENTITY,
        tree_starts=nodes.tree_starts,
        tree_outputs=np.zeros(len(nodes.tree_starts) - 1, np.int32),
        set_starts=nodes.set_starts[: n_sets + 1],
        set_categories=nodes.set_categories[: nodes.set_starts[n_sets]],
        **dict(zip(NODE_FIELDS, arrays, strict=True)),
    )
