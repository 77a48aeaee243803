"""An ensemble's nodes as the traversal kernels read them, and the test that a node makes."""

from typing import NamedTuple

import numpy as np

from sapwood.runtime.arrays import compute_offsets
from sapwood.runtime.jit import inlined, kernel, signed, unsigned
from sapwood.trees.ensemble import LEAF, NO_SET, Ensemble

# A numeric split's test is 2 * (slot + 1) + missing_go_left. A categorical split's is the negative of that, and its
# threshold is the index of its set. A leaf sends every value left, to itself.
NODE = np.dtype([("threshold", np.float64), ("left", np.uint32), ("test", np.int32)], align=True)
LEAF_TEST = 1
LOWEST_THRESHOLDS = np.array([np.inf, -np.inf])  # Of a leaf and of a split.
ROOT, OUTPUT, DEPTH = range(3)
MAX_WORDS_PER_MEMBER = 8  # A sparser set has no bitmap, and is searched.


class PackedTrees(NamedTuple):
    """A slot is an index into `used_features`."""

    used_features: np.ndarray
    ops: np.ndarray
    parameters: np.ndarray
    trees: np.ndarray  # Each tree's root, output and depth.
    nodes: np.ndarray
    values: np.ndarray
    set_starts: np.ndarray
    set_categories: np.ndarray
    bitmap_starts: np.ndarray
    bitmaps: np.ndarray
    base: np.ndarray


def ensure_writable(array: np.ndarray) -> np.ndarray:
    """Arrays that were memory-mapped or frozen would make the kernels compile again."""
    return array if array.flags.writeable and array.flags.c_contiguous else array.copy()


def pack_trees(ensemble: Ensemble) -> PackedTrees:
    is_used = np.zeros(len(ensemble.features) + 1, bool)  # The last entry is where LEAF points.
    is_used[ensemble.feature] = True
    set_sizes = ensemble.set_starts[1:] - ensemble.set_starts[:-1]
    bitmap_sizes = np.append(ensemble.set_categories, 0)[ensemble.set_starts[1:] - 1] // 64 + 1
    bitmap_starts = compute_offsets(bitmap_sizes * (bitmap_sizes <= MAX_WORDS_PER_MEMBER * set_sizes))
    arrays = (
        np.flatnonzero(is_used[:-1]),
        *ensemble.features.compiled,
        np.column_stack([ensemble.tree_starts[:-1], ensemble.tree_outputs, np.zeros(ensemble.n_trees, np.int64)]),
        np.empty(len(ensemble.feature), NODE),
        *(ensemble.values, ensemble.set_starts, ensemble.set_categories),
        *(bitmap_starts, np.zeros(bitmap_starts[-1], np.int64), ensemble.base),
    )
    packed = PackedTrees(*map(ensure_writable, arrays))
    fields = ensemble.tree_starts, ensemble.feature, ensemble.left, ensemble.category_set, ensemble.missing_go_left
    _fill_packed(tuple(map(ensure_writable, (*fields, ensemble.threshold))), is_used.cumsum(), packed)
    return packed


@kernel
def _fill_packed(fields: tuple[np.ndarray, ...], used_counts: np.ndarray, packed: PackedTrees) -> None:
    starts, feature, left, category_set, missing_go_left, threshold = fields
    for tree in range(len(starts) - 1):
        packed.nodes[starts[tree]].left, max_depth = 0, 0  # Until a node is reached, this field holds its depth.
        for index in range(unsigned(starts[tree]), unsigned(starts[tree + 1])):
            node, is_split = packed.nodes[index], feature[index] != LEAF
            # Leaves and splits alternate at random, so arithmetic selects between them.
            child, depth = index + unsigned((starts[tree] + left[index] - signed(index)) * is_split), signed(node.left)
            packed.nodes[child].left = packed.nodes[child + unsigned(is_split)].left = depth + 1
            node.left, max_depth = child, max(max_depth, depth)
            node.test = (2 * used_counts[feature[index]] + missing_go_left[index]) * is_split + (not is_split)
            node.threshold = max(threshold[index], LOWEST_THRESHOLDS[unsigned(is_split)])
            if category_set[index] != NO_SET:
                node.test, node.threshold = -node.test, category_set[index]
        packed.trees[tree, DEPTH] = max_depth
    for number in range(len(packed.set_starts) - 1):
        if packed.bitmap_starts[number] < packed.bitmap_starts[number + 1]:
            for member in range(packed.set_starts[number], packed.set_starts[number + 1]):
                code = packed.set_categories[member]
                packed.bitmaps[packed.bitmap_starts[number] + (code >> 6)] |= 1 << (code & 63)


@inlined
def get_slot(packed: PackedTrees, node: int) -> int:
    """Return LEAF for a leaf."""
    return (abs(packed.nodes[node].test) >> 1) - 1


@inlined
def is_leaf(packed: PackedTrees, node: int) -> bool:
    return packed.nodes[node].test == LEAF_TEST


@inlined
def is_in_set(packed: PackedTrees, category_set: int, code: float) -> bool:
    first, end = packed.bitmap_starts[unsigned(category_set)], packed.bitmap_starts[unsigned(category_set + 1)]
    if first < end:
        is_in_range = code < (end - first) * 64
        bit = int(code if is_in_range else 0.0)
        return is_in_range & (packed.bitmaps[unsigned(first + (bit >> 6))] >> (bit & 63) & 1 == 1)
    first = packed.set_starts[category_set]
    count = packed.set_starts[category_set + 1] - first
    while count > 1:
        half = count >> 1
        first += half * (packed.set_categories[unsigned(first + half)] <= code)
        count -= half
    return count == 1 and packed.set_categories[unsigned(first)] == code


@inlined
def exceeds_threshold(packed: PackedTrees, node: int, value: float) -> bool:
    return (value > packed.nodes[node].threshold) | ((value != value) & (packed.nodes[node].test & 1 == 0))


@inlined
def goes_right(packed: PackedTrees, node: int, value: float) -> bool:
    if packed.nodes[node].test < 0:
        return not is_in_set(packed, int(packed.nodes[node].threshold), value)
    return exceeds_threshold(packed, node, value)
