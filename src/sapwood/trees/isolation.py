"""Isolation trees (Liu, Ting and Zhou 2008): random splits of small samples, in which anomalies reach a leaf early.

The anomaly score is 2 ** -(mean path length / expected path length), so the leaves add up to its logarithm.

A sample seldom holds the anomaly that is scored, so a node may begin with a *guard*: a split with no sample row on one
side. A row on that side is isolated at once. For the other rows, a guard adds nothing to the path length.
"""

from typing import NamedTuple

import numpy as np
import scipy

from sapwood.data.column_store import ColumnStore, read_values
from sapwood.data.dataset import BaseDataset, Dataset
from sapwood.features.lookup import CategoryRank
from sapwood.features.pipeline import FeaturePipeline
from sapwood.objectives.links import Link
from sapwood.runtime.arrays import compute_offsets
from sapwood.runtime.intrinsics import stack_array
from sapwood.runtime.jit import inlined, kernel, unsigned
from sapwood.runtime.progress import show_progress
from sapwood.runtime.random import draw_bits, draw_uniform
from sapwood.runtime.threads import parallel_map, split_range_for_threads
from sapwood.trees.ensemble import LEAF, NO_SET, Ensemble

MAX_SET_CATEGORIES = 32  # A column with more is split by the frequency of its categories.
# A set of categories is a bit mask. Bit 0 is a missing or unseen value, and bit c + 1 is category c.
MISSING_BIT, N_BITS = 1, MAX_SET_CATEGORIES + 1
NO_GUARD, NUMERIC_GUARD, CATEGORY_GUARD = range(3)  # A node may have one guard of each kind, in this order.
MAX_NUMERIC_GUARD_DEPTH = 4  # Guards on all levels would double the nodes, and seldom change a rank.
GUARD_MARGIN = 0.3  # The maximum distance of a guard from the node's values, as a fraction of their range.
CONSTANT_MARGIN = 1e-6  # The distance from a constant, as a fraction of it. Rounding to float32 is no anomaly.
NODE = np.dtype(
    [
        ("feature", np.int32),
        ("left", np.int32),
        ("threshold", np.float64),
        ("left_mask", np.int64),
        ("start", np.int64),  # The node's range of the tree's sample.
        ("stop", np.int64),
        ("depth", np.int32),
        ("missing_go_left", np.bool_),
        ("guard", np.int8),  # The last that its rows passed at this depth.
    ],
    align=True,
)


class IsolationParams(NamedTuple):
    n_trees: int
    sample_size: int
    max_features: int | float  # The number or fraction of the features that each tree may split on.
    with_replacement: bool
    seed: int


class _Features(NamedTuple):
    views: np.ndarray
    full_masks: np.ndarray  # Every bit of a categorical feature, and 0 for a numeric one.
    n_columns: int  # Later features are frequency ranks.


def grow_isolation_forest(dataset: BaseDataset, params: IsolationParams, n_threads: int) -> Ensemble:
    """Return an ensemble that predicts the anomaly score. Only the sampled rows of a partitioned dataset are loaded."""
    random, pipeline = np.random.default_rng(params.seed), _build_pipeline(dataset)
    samples = _draw_samples(dataset, params, random)
    store, samples = _load_samples(dataset, pipeline, samples)
    columns = dataset.schema.columns
    usable = [
        index for index, each in enumerate(columns) if each.has_values and len(each.categories) <= MAX_SET_CATEGORIES
    ]
    usable += range(len(columns), len(pipeline))
    full_masks = np.zeros(len(pipeline), np.int64)
    for index in np.flatnonzero(pipeline.is_categorical).tolist():
        full_masks[index] = (2 << min(len(columns[index].categories), MAX_SET_CATEGORIES)) - 1
    features, n_drawn = _Features(store.views, full_masks, len(columns)), params.max_features
    n_drawn = n_drawn if isinstance(n_drawn, int | np.integer) else max(1, int(n_drawn * len(usable)))
    tree_features = np.tile(np.array(usable, np.int64), (params.n_trees, 1))
    if n_drawn < len(usable):
        tree_features = random.permuted(tree_features, axis=1)[:, :n_drawn].copy()
    max_depth, tree_sizes = (max(params.sample_size, 2) - 1).bit_length(), np.empty(params.n_trees, np.int64)

    def grow_batch(span: tuple[int, int]) -> np.ndarray:
        trees, values = slice(*span), np.empty(params.sample_size)
        # A tree has fewer splits than rows, and at most two guards for each split or leaf.
        nodes = np.zeros((span[1] - span[0]) * 10 * params.sample_size, NODE)
        arrays = samples[trees], tree_features[trees], values, nodes, tree_sizes[trees]
        _grow_trees(features, params.seed, span[0], max_depth, *arrays)
        advance(span[1] - span[0])
        return nodes[: tree_sizes[trees].sum()].view(np.uint8).copy()  # Bytes are copied faster than records.

    with show_progress("Growing trees", params.n_trees) as advance:
        spans = split_range_for_threads(params.n_trees, 10 * params.sample_size * max_depth, n_threads)
        nodes = np.concatenate(parallel_map(grow_batch, spans, n_threads)).view(NODE)
    return _build_ensemble(pipeline, nodes, tree_sizes, params.sample_size)


def compute_expected_path_length(n_rows: np.ndarray) -> np.ndarray:
    """Return the mean depth of a leaf in a random binary tree that isolates `n_rows` rows.

    >>> compute_expected_path_length(np.array([0, 1, 2, 256])).round(3).tolist()
    [0.0, 0.0, 1.0, 10.249]
    """
    return np.where(n_rows > 1, 2 * (scipy.special.digamma(n_rows + 1) + np.euler_gamma - 1), 0.0)


def _build_pipeline(dataset: BaseDataset) -> FeaturePipeline:
    """Rank the categories of each high-cardinality column by the binary logarithm of their row counts."""
    sizes = {
        i: n for i, column in enumerate(dataset.schema.columns) if (n := len(column.categories)) > MAX_SET_CATEGORIES
    }

    def count_categories(part: Dataset) -> list[np.ndarray]:
        codes = (np.nan_to_num(part.table.store.read_column(index), nan=size) for index, size in sizes.items())
        pairs = zip(codes, sizes.values(), strict=True)
        return [np.bincount(each.astype(np.int64), minlength=size + 1) for each, size in pairs]

    totals = map(sum, zip(*dataset.partitions.collect(count_categories), strict=True)) if sizes else ()
    # A category of one row ranks as an unseen one, so that identifiers stay out of the model file.
    ranks = (np.frexp(np.maximum(counts, 1))[1].astype(np.float64) for counts in totals)
    return FeaturePipeline.from_schema(dataset.schema).append_transforms(map(CategoryRank, sizes, ranks, strict=True))


def collect_weights(dataset: BaseDataset) -> np.ndarray | None:
    """Return the weight of each row, or None if all are equal."""
    if dataset.sample_partition.weights is None:
        return None
    weights = np.concatenate(list(dataset.partitions.collect(lambda part: np.asarray(part.weights))))
    return weights / weights.max() if np.ptp(weights) else None


def _draw_samples(dataset: BaseDataset, params: IsolationParams, random: np.random.Generator) -> np.ndarray:
    """Return trees x row indices. Unequal weights are the probabilities of draws with replacement."""
    n_rows, weights = len(dataset), collect_weights(dataset)
    if weights is not None:
        return random.choice(n_rows, (params.n_trees, params.sample_size), p=weights / weights.sum())
    options = {"replace": params.with_replacement, "shuffle": False}
    return np.array([random.choice(n_rows, params.sample_size, **options) for _ in range(params.n_trees)])


def _load_samples(
    dataset: BaseDataset, pipeline: FeaturePipeline, samples: np.ndarray
) -> tuple[ColumnStore, np.ndarray]:
    """Return a column for each feature, and `samples` as indices of its rows."""
    if not isinstance(dataset, Dataset):
        rows = np.unique(samples)
        dataset = dataset.gather_rows(lambda part: np.isin(part.first_row + np.arange(len(part)), rows))
        samples = rows.searchsorted(samples)
    return pipeline.transform(dataset.table), samples


def _build_ensemble(pipeline: FeaturePipeline, nodes: np.ndarray, tree_sizes: np.ndarray, sample_size: int) -> Ensemble:
    tree_starts, feature, row_counts = (
        compute_offsets(tree_sizes),
        nodes["feature"].copy(),
        nodes["stop"] - nodes["start"],
    )
    expected_lengths = compute_expected_path_length(np.arange(sample_size + 1))
    lengths, splits = nodes["depth"] + expected_lengths[row_counts], np.flatnonzero(feature != LEAF)
    # A split's gain is the amount by which it shortens the expected paths of its rows.
    lefts, totals = (np.repeat(tree_starts[:-1], tree_sizes) + nodes["left"])[splits], lengths * row_counts
    gain, has_set = np.zeros(len(nodes)), (feature != LEAF) & pipeline.is_categorical[feature]
    gain[splits] = np.maximum(totals[splits] - totals[lefts] - totals[lefts + 1], 0)
    is_member = nodes["left_mask"][has_set, None] >> np.arange(1, N_BITS) & 1
    savings = 1 - lengths / expected_lengths[-1] if sample_size > 1 else np.zeros(len(nodes))
    return Ensemble(
        features=pipeline,
        base=np.log([0.5]),
        link=Link.EXP,
        tree_starts=tree_starts,
        tree_outputs=np.zeros(len(tree_sizes), np.int32),
        feature=feature,
        left=nodes["left"].copy(),
        threshold=nodes["threshold"].copy(),
        missing_go_left=nodes["missing_go_left"].copy(),
        category_set=np.where(has_set, np.cumsum(has_set) - 1, NO_SET).astype(np.int32),
        values=savings[:, None] * (np.log(2) / len(tree_sizes)),
        weight=row_counts.astype(np.float64),
        gain=gain,
        set_starts=compute_offsets(is_member.sum(axis=1)),
        set_categories=np.nonzero(is_member)[1].astype(np.int32),
    )


@inlined
def _get_bit_index(code: float) -> int:
    return 0 if code != code else int(code) + 1


@inlined
def _draw_set(node: np.record, values: np.ndarray, full_mask: int, seed: int) -> bool:
    """Draw a guard against the absent categories, or else a split of the present ones. Return if one exists."""
    counts, present, rarest = stack_array(np.int64, N_BITS), 0, 0
    for index in range(N_BITS):
        counts[index] = 0
    for code in values:
        counts[_get_bit_index(code)] += 1
    first = int(draw_uniform(seed, 0) * len(values))  # Of equally rare categories, a random row's is taken.
    for position in range(first - len(values), first):
        index = _get_bit_index(values[position])
        rarest = index if not present or counts[index] < counts[rarest] else rarest
        present |= 1 << index
    if present != full_mask and node.guard != CATEGORY_GUARD:
        mask = present
    elif present & (present - 1):
        mask, counter = present ^ (1 << rarest) if draw_uniform(seed, 1) < 0.5 else 0, 2
        while mask == 0 or mask == present:
            mask, counter = np.int64(draw_bits(seed, counter)) & present, counter + 1  # type: ignore[assignment]
    else:
        return False
    node.left_mask = full_mask ^ mask if mask & MISSING_BIT else mask
    return True


@inlined
def _draw_threshold(node: np.record, values: np.ndarray, is_frequency: bool, seed: int) -> bool:
    """Draw a guard outside the range of the finite values, or else a threshold within it. Return if one exists."""
    low, high, fraction = np.inf, -np.inf, draw_uniform(seed, 0)
    for value in values:
        is_finite = abs(value) < np.inf
        low, high = min(low, value if is_finite else np.inf), max(high, value if is_finite else -np.inf)
    if node.guard != CATEGORY_GUARD and is_frequency and low > 2:
        node.threshold = low - 1.5  # Less than half as frequent as any category in the node.
        return True
    if node.guard == NO_GUARD and not is_frequency and node.depth < MAX_NUMERIC_GUARD_DEPTH:
        margin = (high - low) * GUARD_MARGIN * fraction if low < high else CONSTANT_MARGIN * (abs(low) or 1.0)
        threshold = low - margin if draw_uniform(seed, 1) < 0.5 else high + margin
        if abs(threshold) < np.inf and not low <= threshold < high:
            node.threshold = threshold
            return True
    if low < high:
        threshold = low * (1 - fraction) + high * fraction
        node.threshold = threshold if low <= threshold < high else low
    return low < high


@inlined
def _partition_rows(node: np.record, rows: np.ndarray, values: np.ndarray, is_categorical: bool) -> int:
    """Move the rows that go left to the front, and return their count. Missing numbers join the larger side."""
    if not is_categorical:
        balance = 0
        for value in values:
            balance += int(value <= node.threshold) - int(value > node.threshold)
        node.missing_go_left = balance > 0
    n_left = unsigned(0)
    for position in range(unsigned(len(rows))):
        value = values[position]
        if is_categorical:
            goes_left = node.left_mask >> _get_bit_index(value) & 1 != 0
        else:
            goes_left = (value <= node.threshold) | ((value != value) & node.missing_go_left)
        rows[n_left], rows[position] = rows[position], rows[n_left]
        n_left += unsigned(goes_left)
    return np.int64(n_left)  # type: ignore[return-value]


@kernel
def _grow_trees(
    features: _Features,
    seed: int,
    first_tree: int,
    max_depth: int,
    samples: np.ndarray,
    tree_features: np.ndarray,
    buffer: np.ndarray,
    nodes: np.ndarray,
    tree_sizes: np.ndarray,
) -> None:
    """Grow each tree breadth first, into `nodes`, which must be zeros. `samples` and `tree_features` are permuted."""
    root = 0
    for tree in range(len(samples)):
        tree_seed, candidates = draw_bits(seed, first_tree + tree), tree_features[tree]
        nodes[root].stop, index, n_nodes = samples.shape[1], 0, 1
        while index < n_nodes:
            node, node_seed = nodes[root + index], draw_bits(tree_seed, index)
            rows, values = samples[tree][node.start : node.stop], buffer[: node.stop - node.start]
            node.feature, index = LEAF, index + 1
            for position in range(len(candidates) if len(rows) > 1 and node.depth < max_depth else 0):
                drawn = position + int(draw_uniform(node_seed, 2 * position) * (len(candidates) - position))
                feature, split_seed = candidates[drawn], draw_bits(node_seed, 2 * position + 1)
                candidates[drawn], candidates[position] = candidates[position], feature
                for each in range(len(rows)):
                    read_values(features.views, feature, rows[each], 1, values[each:])
                if features.full_masks[feature]:
                    has_split = _draw_set(node, values, features.full_masks[feature], split_seed)
                else:
                    has_split = _draw_threshold(node, values, feature >= features.n_columns, split_seed)
                if has_split:
                    node.feature = feature
                    break
            if node.feature == LEAF:
                continue
            is_set = features.full_masks[node.feature] != 0
            middle = node.start + _partition_rows(node, rows, values, is_set)
            left, right = nodes[root + n_nodes], nodes[root + n_nodes + 1]
            left.start, left.stop, right.start, right.stop = node.start, middle, middle, node.stop
            left.depth = right.depth = node.depth + 1
            if middle == node.start or middle == node.stop:
                passed = nodes[root + n_nodes + (middle == node.start)]
                passed.depth = node.depth
                passed.guard = CATEGORY_GUARD if is_set or node.feature >= features.n_columns else NUMERIC_GUARD
            node.left, n_nodes = n_nodes, n_nodes + 2
        tree_sizes[tree], root = n_nodes, root + n_nodes
