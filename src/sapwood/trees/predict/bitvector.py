"""Prediction by a vectorized scan of every split: the kernel for many rows and small trees.

A block of rows is binned on the ensemble's own thresholds, so a value is a byte, as is the index of a leaf. A tree is
evaluated bottom-up, like an expression on a stack machine. The result of a split is the leaf that each row would reach
from it:

    leaves = where(bins > cut, right_leaves, left_leaves)

That is two instructions for a vector of rows, and no branch depends on the data. A step either pops two results and
selects between them, or pushes a leaf's index plus its test: a pair of sibling leaves, or one whose test never holds.

In an oblivious tree, such as CatBoost's, all splits of a depth make one test, which gives one bit of the leaf's index.
"""

from typing import NamedTuple

import numpy as np

from sapwood.data.column_store import CompressedArrays
from sapwood.features.opcodes import read_feature
from sapwood.runtime.arrays import compute_offsets
from sapwood.runtime.intrinsics import stack_array, view_from
from sapwood.runtime.jit import inlined, kernel, subroutine, unsigned
from sapwood.runtime.simd import BLOCK_ROWS, Vector, convert, gather, load, lookup, reinterpret, splat, store, where
from sapwood.runtime.types import Record
from sapwood.trees.binning import (
    MAX_BINS,
    SET_BYTES,
    BinMapper,
    bin_value,
    bin_values,
    get_bit_in_byte,
    make_bin_mapper,
)
from sapwood.trees.ensemble import LEAF, Ensemble
from sapwood.trees.predict.packing import OUTPUT, PackedTrees
from sapwood.trees.predict.traversal import write_predictions

MAX_NODES = 2 * 256 - 1
STACK_BYTES = 256 * BLOCK_ROWS
BYTE_LANES = 64
SUM_LANES = 4
# A tree's steps are in post-order.
STEP = np.dtype(
    [("byte_offset", np.int32), ("category_set", np.int32), ("cut", np.int8), ("leaf", np.uint8), ("action", np.int16)]
)
PUSH, POP, PUSH_AND_POP = range(3)  # The last also executes the next step, without storing to the stack.
SIGN_BIT = 128  # Bins are compared as signed bytes, since AVX2 cannot compare unsigned ones.


class ScanTrees(NamedTuple):
    """Each axis of the mapper has two rows of bytes in a block.

    For a number, they are its bin, where a missing value is lowest, and its bin minus 1, where it is highest. For a
    category, they are the index of the byte of a set that holds its bin's bit, and that bit.
    """

    mapper: BinMapper
    axis_features: np.ndarray
    axis_starts: np.ndarray  # The range of axes of each used feature.
    zero_bins: np.ndarray
    step_starts: np.ndarray
    leaf_starts: np.ndarray
    steps: np.ndarray
    oblivious_depths: np.ndarray  # Of each tree, or 0 if it is not oblivious.
    sets: np.ndarray
    leaf_values: np.ndarray  # Values x leaves. A tree has a range of leaves, as it has of steps.


def pack_scan_trees(ensemble: Ensemble) -> ScanTrees | None:
    """Return None if a byte cannot index some tree's leaves, or some feature's categories."""
    tree_sizes = np.diff(ensemble.tree_starts)
    if tree_sizes.max(initial=0) > MAX_NODES:
        return None
    is_leaf, roots = ensemble.feature == LEAF, ensemble.root_of_node
    leaves_before, lefts = compute_offsets(is_leaf), roots + ensemble.left
    firsts = np.where(is_leaf, np.arange(len(is_leaf)), lefts)  # The leaf itself, or the left child.
    is_pushed = is_leaf[firsts] & is_leaf[firsts + ~is_leaf]
    nodes, step_starts = _list_steps(ensemble.tree_starts[:-1], lefts, is_pushed)
    steps = np.zeros(len(nodes), STEP)
    steps["leaf"] = (leaves_before[firsts] - leaves_before[roots])[nodes]
    steps["action"] = np.where(is_pushed[nodes], PUSH, POP)
    steps["action"][:-1][is_pushed[nodes[:-1]] & ~is_pushed[nodes[1:]]] = PUSH_AND_POP
    steps["cut"][is_leaf[nodes]] = SIGN_BIT - 1
    steps["category_set"] = ensemble.category_set[nodes]
    members = np.zeros((len(ensemble.set_starts) - 1, SET_BYTES * 8), bool)
    set_of_entry = np.repeat(np.arange(len(members)), np.diff(ensemble.set_starts))
    feature_of_entry = ensemble.feature[ensemble.category_set >= 0][set_of_entry]
    axes: list[np.ndarray] = []
    axis_features: list[int] = []
    by_feature = np.argsort(ensemble.feature[nodes], kind="stable")[np.count_nonzero(is_leaf[nodes]) :]
    features, starts = np.unique(ensemble.feature[nodes[by_feature]], return_index=True)
    for feature, selected in zip(features, np.split(by_feature, starts[1:]), strict=False):
        if ensemble.features.is_categorical[feature]:
            entries = np.flatnonzero(feature_of_entry == feature)
            is_in_any_set = np.bincount(ensemble.set_categories[entries]) > 0
            if np.count_nonzero(is_in_any_set) > MAX_BINS:
                return None
            steps["byte_offset"][selected] = 2 * len(axes) * BLOCK_ROWS
            axes.append((np.cumsum(is_in_any_set) * is_in_any_set).astype(np.uint8))
            members[set_of_entry[entries], axes[-1][ensemble.set_categories[entries]]] = True
        else:
            edges, ranks = np.unique(ensemble.threshold[nodes[selected]], return_inverse=True)
            page, rank = np.divmod(ranks, MAX_BINS - 1)
            missing_go_left = ensemble.missing_go_left[nodes[selected]]
            steps["byte_offset"][selected] = (2 * (len(axes) + page) + ~missing_go_left) * BLOCK_ROWS
            steps["cut"][selected] = rank + missing_go_left - SIGN_BIT  # The last byte that goes left.
            axes += np.split(edges, range(MAX_BINS - 1, len(edges), MAX_BINS - 1))
        axis_features += [feature] * (len(axes) - len(axis_features))
    return ScanTrees(
        make_bin_mapper(axes),
        np.array(axis_features, np.int64),
        np.append(np.searchsorted(axis_features, features), len(axes)),
        np.array([1 + axis.searchsorted(0) for axis in axes], np.int64),
        step_starts,
        leaves_before[ensemble.tree_starts],
        steps,
        _find_oblivious_depths(ensemble),
        np.packbits(members, axis=1, bitorder="little"),
        ensemble.values[is_leaf].T.copy(),
    )


def _find_oblivious_depths(ensemble: Ensemble) -> np.ndarray:
    """Such a tree is complete and in breadth-first order, and each split equals the first one of its depth."""
    roots, tree_sizes = ensemble.root_of_node, np.diff(ensemble.tree_starts)
    indices, depths = np.arange(len(roots)) - roots, np.log2(tree_sizes + 1).astype(np.int64) - 1
    first_of_depth = roots + (1 << np.log2(indices + 1).astype(np.int64)) - 1
    is_regular = (ensemble.feature == LEAF) | ((ensemble.left == 2 * indices + 1) & (ensemble.category_set < 0))
    for field in (ensemble.feature, ensemble.threshold, ensemble.missing_go_left):
        is_regular &= field == field[first_of_depth]
    return depths * np.logical_and.reduceat(is_regular, ensemble.tree_starts[:-1])


def _list_steps(roots: np.ndarray, lefts: np.ndarray, is_pushed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes down to the pushed ones in post-order, and the index at which each tree's nodes start."""
    levels, sizes, positions = [roots], np.ones(len(lefts), np.int64), np.zeros(len(lefts), np.int64)
    while len(children := lefts[levels[-1][~is_pushed[levels[-1]]]]):
        levels.append(np.concatenate([children, children + 1]))
    parents_by_level = [level[~is_pushed[level]] for level in levels]
    for parents in reversed(parents_by_level):
        sizes[parents] += sizes[lefts[parents]] + sizes[lefts[parents] + 1]
    starts = compute_offsets(sizes[roots])
    positions[roots] = starts[1:] - 1
    for parents in parents_by_level:
        positions[lefts[parents] + 1] = positions[parents] - 1
        positions[lefts[parents]] = positions[parents] - 1 - sizes[lefts[parents] + 1]
    ordered, visited = np.empty(starts[-1], np.int64), np.concatenate(levels)
    ordered[positions[visited]] = visited
    return ordered, starts


@subroutine
def _add_second_bytes(is_categorical: bool, block: np.ndarray, first: int) -> None:
    for offset in range(first, first + BLOCK_ROWS, BYTE_LANES):
        bins = load(block, offset, BYTE_LANES)
        store(block, offset, bins >> 3 if is_categorical else bins ^ SIGN_BIT)
        store(block, offset + BLOCK_ROWS, get_bit_in_byte(bins) if is_categorical else (bins - 1) ^ SIGN_BIT)


@subroutine
def _bin_sparse_rows(
    scan: ScanTrees, entries: CompressedArrays, column_slots: np.ndarray, first_row: int, n_rows: int, block: np.ndarray
) -> None:
    """Fill the block with the bins of zero, and then bin only the stored entries of the columns that are used."""
    for axis in range(len(scan.axis_features)):
        store(block, 2 * axis * BLOCK_ROWS, splat(np.uint8(scan.zero_bins[axis] ^ SIGN_BIT), BLOCK_ROWS))
        store(block, (2 * axis + 1) * BLOCK_ROWS, splat(np.uint8(scan.zero_bins[axis] - 1 ^ SIGN_BIT), BLOCK_ROWS))
    starts = view_from(entries.starts, first_row)
    for row in range(unsigned(n_rows)):
        for entry in range(unsigned(starts[row]), unsigned(starts[row + unsigned(1)])):
            slot = column_slots[unsigned(entries.indices[entry])]
            if not slot:
                continue
            for axis in range(scan.axis_starts[slot - 1], scan.axis_starts[slot]):
                bin_index = bin_value(scan.mapper, axis, entries.values[entry])
                block[unsigned(2 * axis), row] = bin_index ^ SIGN_BIT
                block[unsigned(2 * axis + 1), row] = bin_index - 1 ^ SIGN_BIT


@inlined
def _locate_bytes(step: Record, sets: np.ndarray, block: np.ndarray, scratch_row: int) -> int:
    """Return the offset of the bytes to compare with the cut. For a category set, they go in a row at the end."""
    if step.category_set < 0:
        return step.byte_offset
    members, offset = load(sets, step.category_set * SET_BYTES, SET_BYTES), block.size - scratch_row * BLOCK_ROWS
    for row in range(0, BLOCK_ROWS, BYTE_LANES):
        member_bytes = lookup(members, load(block, step.byte_offset + row, BYTE_LANES))
        bits = member_bytes & load(block, step.byte_offset + BLOCK_ROWS + row, BYTE_LANES)
        store(block, offset + row, convert(bits == 0, np.uint8))  # The cut is 0.
    return offset


@inlined
def _goes_right(step: Record, block: np.ndarray, offset: int) -> Vector:
    return reinterpret(load(block, offset, BLOCK_ROWS), np.int8) > step.cut


@subroutine
def _find_leaves(steps: np.ndarray, sets: np.ndarray, block: np.ndarray, result: np.ndarray) -> None:
    """Evaluate one tree. The top of the stack is `leaves`, which stays in registers."""
    stack, stack_size, leaves = stack_array(np.uint8, STACK_BYTES), 0, splat(np.uint8(0), BLOCK_ROWS)
    index, stop = unsigned(0), unsigned(len(steps))
    while index < stop:
        step = steps[index]
        if step.action == PUSH:
            store(stack, stack_size, leaves)
            stack_size, offset = stack_size + BLOCK_ROWS, _locate_bytes(step, sets, block, 1)
            leaves = convert(_goes_right(step, block, offset), np.uint8) + step.leaf
        elif step.action == POP:
            stack_size, offset = stack_size - BLOCK_ROWS, _locate_bytes(step, sets, block, 1)
            leaves = where(_goes_right(step, block, offset), leaves, load(stack, stack_size, BLOCK_ROWS))
        else:
            index += unsigned(1)
            offset, parent_offset = _locate_bytes(step, sets, block, 1), _locate_bytes(steps[index], sets, block, 2)
            right_leaves = convert(_goes_right(step, block, offset), np.uint8) + step.leaf
            leaves = where(_goes_right(steps[index], block, parent_offset), right_leaves, leaves)
        index += unsigned(1)
    store(result, 0, leaves)


@inlined
def _find_oblivious_leaves(steps: np.ndarray, depth: int, block: np.ndarray, result: np.ndarray) -> None:
    """In post-order, the last steps are the path from the rightmost leaf to the root: one for each depth."""
    leaves = splat(np.uint8(0), BLOCK_ROWS)
    for index in range(len(steps) - 1, len(steps) - 1 - depth, -1):
        leaves = leaves + leaves + convert(_goes_right(steps[index], block, steps[index].byte_offset), np.uint8)
    store(result, 0, leaves)


@kernel
def predict_by_scan(
    scan: ScanTrees,
    packed: PackedTrees,
    link: int,
    views: np.ndarray,
    sparse: tuple[CompressedArrays, np.ndarray],
    start: int,
    stop: int,
    block: np.ndarray,
    sums: np.ndarray,
    predictions: np.ndarray,
) -> None:
    """`views` and `sparse` are as in `predict_by_traversal`."""
    (entries, column_slots), is_sparse = sparse, len(sparse[0].starts) > 0
    values, leaves = stack_array(np.float64, BLOCK_ROWS), stack_array(np.uint8, BLOCK_ROWS)
    for first_row in range(start, stop, BLOCK_ROWS):
        n_rows = min(BLOCK_ROWS, stop - first_row)
        if is_sparse:
            _bin_sparse_rows(scan, entries, column_slots, first_row, n_rows, block)
        for axis in range(0 if is_sparse else len(scan.axis_features)):
            feature = scan.axis_features[axis]
            read_feature(views, packed.ops, packed.parameters, feature, first_row, n_rows, values)
            bin_values(scan.mapper, axis, values, n_rows, block[2 * axis])
            _add_second_bytes(scan.mapper.axes[axis].is_categorical, block, 2 * axis * BLOCK_ROWS)
        for output in range(len(packed.base)):
            for row in range(BLOCK_ROWS):
                sums[output, row] = packed.base[output]
        for tree in range(len(packed.trees)):
            steps = scan.steps[scan.step_starts[tree] : scan.step_starts[tree + 1]]
            if scan.oblivious_depths[tree]:
                _find_oblivious_leaves(steps, scan.oblivious_depths[tree], block, leaves)
            else:
                _find_leaves(steps, scan.sets, block, leaves)
            for position in range(len(scan.leaf_values)):
                by_leaf = scan.leaf_values[position][scan.leaf_starts[tree] :]
                totals = sums[packed.trees[tree, OUTPUT] + position]
                for row in range(0, BLOCK_ROWS, SUM_LANES):
                    store(totals, row, load(totals, row, SUM_LANES) + gather(by_leaf, leaves, row, SUM_LANES))
        write_predictions(link, sums, first_row, n_rows, predictions)
