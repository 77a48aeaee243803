"""Prediction by binned traversal, one tree at a time: the kernel for many rows and large trees.

Rows are binned on the ensemble's own thresholds, so thousands of them fit in the cache beside a tree of eight-byte
nodes. Every test, numeric or categorical and with its missing-value direction, is one bit of a set of bins, so a step
has no branch. A leaf steps to itself.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sapwood.features.opcodes import read_feature
from sapwood.objectives.links import Link
from sapwood.runtime.intrinsics import prefetch, stack_array, view_from
from sapwood.runtime.jit import inlined, kernel, unsigned
from sapwood.runtime.simd import BLOCK_ROWS, load, store
from sapwood.trees.binning import MAX_BINS, MISSING_BIN, BinMapper, bin_values, make_bin_mapper
from sapwood.trees.ensemble import LEAF, NO_SET, Ensemble
from sapwood.trees.predict.packing import OUTPUT, ROOT, PackedTrees, ensure_writable
from sapwood.trees.predict.traversal import CLIP_LINK, clip_fraction, write_predictions

# A node is its left child (from the root), the set of bins that go right, and its axis.
CHILD_BITS, SET_BITS, AXIS_BITS = 24, 28, 12
SET_SHIFT, AXIS_SHIFT = np.uint64(CHILD_BITS), np.uint64(CHILD_BITS + SET_BITS)
CHILD_MASK, SET_MASK = np.uint64(2**CHILD_BITS - 1), np.uint64(2**SET_BITS - 1)
# Set 0 is empty. Set 2 * cut + missing_go_right is the bins above `cut`. Category sets follow.
FIRST_CATEGORY_SET = 512
MAX_AXES_PER_TREE = 32  # Beyond this, binning the rows costs more than it saves.
MAX_CURSORS, VALUE_LANES = 256, 4


class BinnedTrees(NamedTuple):
    mapper: BinMapper
    axis_features: np.ndarray
    nodes: np.ndarray
    sets: np.ndarray  # Four words to a set.


def pack_binned_trees(ensemble: Ensemble) -> BinnedTrees | None:
    """Return None if there are too many thresholds, categories or nodes in a tree."""
    is_set = ensemble.category_set != NO_SET
    numeric = np.flatnonzero((ensemble.feature != LEAF) & ~is_set)
    encoded = pa.array(ensemble.threshold[numeric]).dictionary_encode()
    thresholds, n_features = encoded.dictionary.to_numpy(), len(ensemble.features)
    test_keys = encoded.indices.to_numpy() * np.int64(n_features) + ensemble.feature[numeric]
    encoded = pa.array(test_keys).dictionary_encode()
    test_thresholds, test_features = np.divmod(encoded.dictionary.to_numpy(), n_features)
    max_axes = min(2**AXIS_BITS, MAX_AXES_PER_TREE * ensemble.n_trees)
    if len(test_features) > max_axes * MAX_BINS or np.diff(ensemble.tree_starts).max() > CHILD_MASK:
        return None

    axes: list[np.ndarray] = []
    axis_features: list[int] = []
    tests, nodes = np.zeros(len(test_features), np.uint64), np.zeros(len(is_set), np.uint64)
    by_feature = np.argsort(test_features)
    features, firsts = np.unique(test_features[by_feature], return_index=True)
    for feature, selected in zip(features, np.split(by_feature, firsts[1:]), strict=False):
        edges, ranks = np.unique(thresholds[test_thresholds[selected]], return_inverse=True)
        page, rank = np.divmod(ranks, MAX_BINS - 1)
        tests[selected] = _encode_test(len(axes) + page, 2 * (rank + 1))
        axes += np.split(edges, range(MAX_BINS - 1, len(edges), MAX_BINS - 1))
        axis_features += [feature] * (len(axes) - len(axis_features))
    nodes[numeric] = tests[encoded.indices.to_numpy()]
    axis_of_feature = np.zeros(n_features, np.int64)
    for feature in np.flatnonzero(np.bincount(ensemble.feature[is_set])):
        axis_of_feature[feature] = len(axes)
        axes.append(np.arange(1, MAX_BINS + 1, dtype=np.uint8))
        axis_features.append(int(feature))
    set_axes = axis_of_feature[ensemble.feature[is_set]]
    nodes[is_set] = _encode_test(set_axes, FIRST_CATEGORY_SET + ensemble.category_set[is_set])
    sets = np.empty((FIRST_CATEGORY_SET + len(ensemble.set_starts) - 1, 4), np.uint64)
    if len(axes) > max_axes or len(sets) > SET_MASK or ensemble.set_categories.max(initial=0) >= MAX_BINS:
        return None
    sets[:FIRST_CATEGORY_SET] = _make_threshold_sets()
    fields = ensemble.tree_starts, ensemble.left, ensemble.missing_go_left, ensemble.set_starts, ensemble.set_categories
    _finish_nodes(tuple(map(ensure_writable, fields)), nodes, sets[FIRST_CATEGORY_SET:])
    return BinnedTrees(make_bin_mapper(axes), np.array(axis_features, np.int64), nodes, sets.ravel())


def _encode_test(axis: np.ndarray, right_set: np.ndarray) -> np.ndarray:
    return axis.astype(np.uint64) << AXIS_SHIFT | right_set.astype(np.uint64) << SET_SHIFT


def _make_threshold_sets() -> np.ndarray:
    cuts, missing_go_right = np.divmod(np.arange(FIRST_CATEGORY_SET), 2)
    goes_right = (np.arange(256) > cuts[:, None]) & (cuts[:, None] > 0)
    goes_right[:, MISSING_BIN] = missing_go_right
    return np.packbits(goes_right, axis=1, bitorder="little").view("<u8")


@kernel
def _finish_nodes(fields: tuple[np.ndarray, ...], nodes: np.ndarray, category_sets: np.ndarray) -> None:
    tree_starts, left, missing_go_left, set_starts, set_categories = fields
    for tree in range(len(tree_starts) - 1):
        for node in range(tree_starts[tree], tree_starts[tree + 1]):
            right_set = nodes[node] >> SET_SHIFT & SET_MASK
            sends_missing_right = (right_set != 0) & (right_set < FIRST_CATEGORY_SET) & (not missing_go_left[node])
            child = left[node] if right_set else node - tree_starts[tree]
            nodes[node] |= unsigned(sends_missing_right) << SET_SHIFT | unsigned(child)
    for index in range(len(category_sets)):
        for word in range(4):
            category_sets[index, word] = ~unsigned(0)
        for category in set_categories[set_starts[index] : set_starts[index + 1]]:
            category_sets[index, (category + 1) >> 6] &= ~(unsigned(1) << unsigned((category + 1) & 63))


@inlined
def _find_child(
    nodes: np.ndarray, sets: np.ndarray, bins: np.ndarray, row_start: np.uint64, node: np.uint64
) -> np.uint64:
    fields = nodes[node]
    value = unsigned(bins[row_start + (fields >> AXIS_SHIFT)])
    word = sets[(fields >> SET_SHIFT & SET_MASK) * unsigned(4) + (value >> unsigned(6))]
    return (fields & CHILD_MASK) + (word >> (value & unsigned(63)) & unsigned(1))


@inlined
def _traverse(
    nodes: np.ndarray, sets: np.ndarray, bins: np.ndarray, width: int, n_rows: int, leaves: np.ndarray
) -> None:
    """Cursors are interleaved to hide memory latency. Every few steps, those at a leaf are dropped."""
    rows, node_of = stack_array(np.uint32, MAX_CURSORS), stack_array(np.uint32, MAX_CURSORS)
    row_starts, n_cursors = stack_array(np.uint32, MAX_CURSORS), unsigned(n_rows)
    for row in range(n_cursors):
        rows[row], row_starts[row], node_of[row] = row, row * unsigned(width), 0
    n_steps = 8
    while n_cursors:
        for _ in range(n_steps):
            for cursor in range(n_cursors):
                row_start = unsigned(row_starts[cursor])
                child = node_of[cursor] = _find_child(nodes, sets, bins, row_start, unsigned(node_of[cursor]))
                prefetch(nodes, child)
        n_stepped, n_cursors, n_steps = n_cursors, unsigned(0), 3
        for cursor in range(n_stepped):
            row, node = rows[cursor], node_of[cursor]
            rows[n_cursors], row_starts[n_cursors], node_of[n_cursors] = row, row_starts[cursor], node
            leaves[row] = node
            n_cursors += unsigned(nodes[node] & CHILD_MASK != node)


def allocate_block(
    trees: BinnedTrees, link: int, predictions: np.ndarray, n_outputs: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `bins` and `totals` for `predict_binned`. With the identity link, the predictions are the totals."""
    totals = predictions if link in (Link.IDENTITY, CLIP_LINK) else np.empty((len(predictions), n_outputs))
    return np.zeros(len(predictions) * len(trees.axis_features) + 1, np.uint8), totals


@inlined
def _add_values(by_leaf: np.ndarray, leaves: np.ndarray, n_rows: int, first_output: int, by_row: np.ndarray) -> None:
    width, n_in_vectors = by_leaf.shape[1], by_leaf.shape[1] // VALUE_LANES * VALUE_LANES
    for row in range(n_rows if n_in_vectors else 0):
        row_offset, leaf_offset = row * by_row.shape[1] + first_output, leaves[row] * width
        for offset in range(0, n_in_vectors, VALUE_LANES):
            total = load(by_row, row_offset + offset, VALUE_LANES) + load(by_leaf, leaf_offset + offset, VALUE_LANES)
            store(by_row, row_offset + offset, total)
    for position in range(unsigned(n_in_vectors), unsigned(width)):
        for row in range(unsigned(n_rows)):
            by_row[row, unsigned(first_output) + position] += by_leaf[leaves[row], position]


@kernel
def predict_binned(
    trees: BinnedTrees,
    packed: PackedTrees,
    link: int,
    views: np.ndarray,
    start: int,
    stop: int,
    block: tuple[np.ndarray, np.ndarray],
    sums: np.ndarray,
    predictions: np.ndarray,
) -> None:
    (bins, totals), n_axes, n_rows = block, len(trees.axis_features), stop - start
    values, axis_bins = stack_array(np.float64, BLOCK_ROWS), stack_array(np.uint8, BLOCK_ROWS)
    leaves = stack_array(np.uint32, MAX_CURSORS)
    for first in range(0, n_rows, BLOCK_ROWS):
        block_rows = min(BLOCK_ROWS, n_rows - first)
        for axis in range(n_axes):
            feature = trees.axis_features[axis]
            read_feature(views, packed.ops, packed.parameters, feature, start + first, block_rows, values)
            bin_values(trees.mapper, axis, values, block_rows, axis_bins)
            for row in range(block_rows):
                bins[unsigned((first + row) * n_axes + axis)] = axis_bins[unsigned(row)]
    for tree in range(len(packed.trees)):
        root, first_output = packed.trees[tree, ROOT], packed.trees[tree, OUTPUT]
        for first in range(0, n_rows, MAX_CURSORS):  # The totals are set and clipped while they are in the cache.
            block_rows, by_leaf, by_row = min(MAX_CURSORS, n_rows - first), packed.values[root:], totals[first:]
            _traverse(trees.nodes[root:], trees.sets, bins[first * n_axes :], n_axes, block_rows, leaves)
            for row in range(unsigned(block_rows if tree == 0 else 0)):
                for output in range(unsigned(len(packed.base))):
                    by_row[row, output] = packed.base[output]
            _add_values(by_leaf, leaves, block_rows, first_output, by_row)
            if link == CLIP_LINK and tree == len(packed.trees) - 1:
                fractions = view_from(by_row, 0)
                for index in range(unsigned(block_rows * len(packed.base))):
                    fractions[index] = clip_fraction(fractions[index])
    for first in range(0, n_rows if link > Link.IDENTITY.value else 0, BLOCK_ROWS):
        block_rows = min(BLOCK_ROWS, n_rows - first)
        for output in range(len(packed.base)):
            for row in range(block_rows):
                sums[output, row] = totals[first + row, output]
        write_predictions(link, sums, start + first, block_rows, predictions)
