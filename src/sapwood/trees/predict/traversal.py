"""Prediction by traversing each tree for each row: the kernel for a few rows, and for trees of any size."""

import numpy as np

from sapwood.data.column_store import ADDRESS, FLOAT32, FLOAT64, STORAGE, STRIDE, ColumnStore, CompressedArrays
from sapwood.features.opcodes import FIRST_SOURCE, OPCODE, Opcode, read_feature
from sapwood.objectives.links import apply_link
from sapwood.runtime.intrinsics import load_from_address, stack_array, view_from
from sapwood.runtime.jit import boolean, inlined, kernel, signed, subroutine, unsigned
from sapwood.runtime.threads import parallel_map, split_range
from sapwood.trees.predict.packing import (
    DEPTH,
    OUTPUT,
    ROOT,
    PackedTrees,
    exceeds_threshold,
    goes_right,
    is_in_set,
    is_leaf,
)

MAX_CURSORS = 256  # At least the rows of a block.
STEPS_PER_COMPACTION = 3
MAX_BLOCK_VALUES = 1 << 16
SKIPPED = -1
CLIP_LINK = -1  # The identity, for class fractions. Their sum over trees can round to more than 1.
# A source is the address and stride of one slot's values for a block of rows. Leaves read the first, and slots follow.
# They are all float32 if the stride of the first is 4, and otherwise float64.
SOURCE_ADDRESS, SOURCE_STRIDE = range(2)
NO_ENTRIES = CompressedArrays(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0))


def allocate_row_block(packed: PackedTrees, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `sources` and `buffer`. Only the values that cannot be read in place are written to the buffer."""
    n_sources = len(packed.used_features) + 1
    return np.empty((n_sources, 2), np.int64), np.empty((n_sources, n_rows))


@subroutine
def _locate_columns(
    packed: PackedTrees, views: np.ndarray, first_row: int, n_rows: int, sources: np.ndarray, buffer: np.ndarray
) -> None:
    """A row's path reads few of a wide table's values, so a column of floats is not copied."""
    storage = FLOAT32 if len(packed.used_features) else FLOAT64
    for feature in packed.used_features:
        op = packed.ops[feature]
        if op[OPCODE] != Opcode.IDENTITY.value or views[op[FIRST_SOURCE], STORAGE] != FLOAT32:
            storage = FLOAT64
    for slot in range(len(packed.used_features)):
        feature, source = packed.used_features[slot], sources[slot + 1]
        view = views[packed.ops[feature, FIRST_SOURCE]]
        if packed.ops[feature, OPCODE] == Opcode.IDENTITY.value and view[STORAGE] == storage:
            source[SOURCE_ADDRESS], source[SOURCE_STRIDE] = view[ADDRESS] + first_row * view[STRIDE], view[STRIDE]
        else:
            read_feature(views, packed.ops, packed.parameters, feature, first_row, n_rows, buffer[slot + 1])
            source[SOURCE_ADDRESS], source[SOURCE_STRIDE] = buffer[slot + 1].ctypes.data, buffer.itemsize
    sources[0, SOURCE_ADDRESS], sources[0, SOURCE_STRIDE] = buffer.ctypes.data, 4 if storage == FLOAT32 else 8


@subroutine
def _scatter_entries(
    entries: CompressedArrays, column_slots: np.ndarray, first_row: int, n_rows: int, buffer: np.ndarray, clears: bool
) -> None:
    """Write the rows' stored values, or zeros, to `buffer` as rows x sources. Unused columns go to the first."""
    for row in range(n_rows):
        row_values = view_from(buffer, row * len(buffer))
        for entry in range(unsigned(entries.starts[first_row + row]), unsigned(entries.starts[first_row + row + 1])):
            row_values[column_slots[unsigned(entries.indices[entry])]] = 0.0 if clears else entries.values[entry]


@inlined
def _find_child(packed: PackedTrees, block: np.ndarray, node: int, row: int, has_sets: bool) -> int:
    """A leaf steps to itself. `block` is the sources, or one row as `predict_one_row` encodes it."""
    left, test, threshold = packed.nodes[node].left, packed.nodes[node].test, packed.nodes[node].threshold
    if block.ndim == 2:
        source, is_float32 = view_from(block, abs(test) & -2), block[0, SOURCE_STRIDE] == 4
        address = source[SOURCE_ADDRESS] + signed(row) * source[SOURCE_STRIDE]
        value = load_from_address(address, np.float32) if is_float32 else load_from_address(address, np.float64)
        return left + (goes_right(packed, node, value) if has_sets else exceeds_threshold(packed, node, value))
    if has_sets and test < 0:
        return left + (not is_in_set(packed, int(threshold), block[unsigned(-test)]))
    return left + (not block[unsigned(test)] <= threshold)


@subroutine
def _traverse(
    packed: PackedTrees, block: np.ndarray, node_of: np.ndarray, row_of: np.ndarray, n_cursors: int, max_depth: int
) -> None:
    """Advance each cursor, which is one row of `block` in one tree, from its node to a leaf.

    The cursors are interleaved, so that no step depends on the one before it. Compacting them costs as much as several
    steps, so it first happens when a balanced tree would be finished, and then only every few steps. Trees that are
    nearly balanced need none.
    """
    n_steps, n_unfinished = 0, unsigned(0)
    while len(packed.trees) << (n_steps + 1) < len(packed.nodes):
        n_steps += 1
    n_steps = max_depth if max_depth <= n_steps + STEPS_PER_COMPACTION else n_steps
    for _ in range(n_steps):
        if len(packed.set_starts) > 1:
            for cursor in range(unsigned(n_cursors)):
                node_of[cursor] = _find_child(packed, block, node_of[cursor], row_of[cursor], boolean(True))
        else:  # Without a branch, LLVM unrolls the loop.
            for cursor in range(unsigned(n_cursors)):
                node_of[cursor] = _find_child(packed, block, node_of[cursor], row_of[cursor], boolean(False))
    if n_steps == max_depth:
        return
    unfinished = stack_array(np.uint32, MAX_CURSORS)
    for cursor in range(unsigned(n_cursors)):
        unfinished[n_unfinished] = cursor
        n_unfinished += unsigned(not is_leaf(packed, node_of[cursor]))
    while n_unfinished:
        for _ in range(STEPS_PER_COMPACTION):
            for position in range(n_unfinished):
                cursor = unfinished[position]
                node_of[cursor] = _find_child(packed, block, node_of[cursor], row_of[cursor], boolean(True))
        n_stepped, n_unfinished = n_unfinished, unsigned(0)
        for position in range(n_stepped):
            cursor = unfinished[n_unfinished] = unfinished[position]
            n_unfinished += unsigned(not is_leaf(packed, node_of[cursor]))


@inlined
def add_leaves(packed: PackedTrees, block: np.ndarray, n_rows: int, sums: np.ndarray) -> None:
    """Set `sums[output, row]` from the features in `block`."""
    values, n_trees, trees_per_pass = packed.values, len(packed.trees), MAX_CURSORS // n_rows
    for output in range(len(packed.base)):
        for row in range(n_rows):
            sums[output, row] = packed.base[output]
    node_of, row_of = stack_array(np.uint32, MAX_CURSORS), stack_array(np.uint32, MAX_CURSORS)
    for first_tree in range(0, n_trees, trees_per_pass):
        end_tree, n_cursors, max_depth = min(first_tree + trees_per_pass, n_trees), 0, 0
        for tree in range(unsigned(first_tree), unsigned(end_tree)):
            max_depth = max(max_depth, packed.trees[tree, DEPTH])
            for row in range(n_rows):
                node_of[unsigned(n_cursors)], row_of[unsigned(n_cursors)] = packed.trees[tree, ROOT], row
                n_cursors += 1
        _traverse(packed, block, node_of, row_of, n_cursors, max_depth)
        if len(packed.base) == n_rows == 1:  # The same sum in a register, without a store between additions.
            total = sums[0, 0]
            for cursor in range(unsigned(n_cursors)):
                total += values[node_of[cursor], 0]
            sums[0, 0] = total
            continue
        for tree in range(first_tree, end_tree):
            first_cursor, first_output = unsigned((tree - first_tree) * n_rows), unsigned(packed.trees[tree, OUTPUT])
            for position in range(unsigned(values.shape[1])):
                for each in range(unsigned(n_rows)):
                    sums[first_output + position, each] += values[node_of[first_cursor + each], position]


@inlined
def clip_fraction(value: float) -> float:
    return min(max(value, 0.0), 1.0)


@subroutine
def write_predictions(link: int, sums: np.ndarray, first_row: int, n_rows: int, predictions: np.ndarray) -> None:
    if link != CLIP_LINK:
        apply_link(link, sums, n_rows)
    for output in range(len(sums)):
        for row in range(n_rows):
            value = sums[output, row]
            predictions[unsigned(first_row + row), output] = clip_fraction(value) if link == CLIP_LINK else value


@kernel
def predict_by_traversal(
    packed: PackedTrees,
    link: int,
    views: np.ndarray,
    sparse: tuple[CompressedArrays, np.ndarray],
    start: int,
    stop: int,
    scratch: tuple[np.ndarray, np.ndarray],
    sums: np.ndarray,
    predictions: np.ndarray,
) -> None:
    """Read `views`, unless `sparse` has the table's entries by row and each column's slot plus 1."""
    (sources, buffer), (entries, column_slots) = scratch, sparse
    is_sparse = len(entries.starts) > 0
    for index in range(len(sources) if is_sparse else 0):
        sources[index, SOURCE_ADDRESS], sources[index, SOURCE_STRIDE] = buffer.ctypes.data + 8 * index, 8 * len(buffer)
        for row in range(buffer.shape[1]):
            buffer[index, row] = 0.0
    for first_row in range(start, stop, buffer.shape[1]):
        n_rows = min(buffer.shape[1], stop - first_row)
        if is_sparse:
            _scatter_entries(entries, column_slots, first_row, n_rows, buffer, boolean(False))
        else:
            _locate_columns(packed, views, first_row, n_rows, sources, buffer)
        add_leaves(packed, sources, n_rows, sums)
        write_predictions(link, sums, first_row, n_rows, predictions)
        if is_sparse:
            _scatter_entries(entries, column_slots, first_row, n_rows, buffer, boolean(True))


@kernel
def _find_leaves(
    packed: PackedTrees, views: np.ndarray, start: int, sources: np.ndarray, buffer: np.ndarray, leaves: np.ndarray
) -> None:
    n_rows = buffer.shape[1]
    _locate_columns(packed, views, start, n_rows, sources, buffer)
    node_of, row_of = stack_array(np.uint32, MAX_CURSORS), stack_array(np.uint32, MAX_CURSORS)
    for tree in range(len(leaves)):
        tree_leaves, row = leaves[tree][start:], 0
        while row < n_rows:
            n_cursors = 0
            while row < n_rows and n_cursors < MAX_CURSORS:
                node_of[n_cursors], row_of[n_cursors] = packed.trees[tree, ROOT], row
                n_cursors, row = n_cursors + (tree_leaves[row] != SKIPPED), row + 1
            _traverse(packed, sources, node_of, row_of, n_cursors, packed.trees[tree, DEPTH])
            for cursor in range(n_cursors):
                tree_leaves[row_of[cursor]] = node_of[cursor]


def find_leaves(
    packed: PackedTrees, store: ColumnStore, n_threads: int, is_requested: np.ndarray | None = None
) -> np.ndarray:
    """Return trees x rows: the ensemble's node index of each row's leaf, or SKIPPED where `is_requested` is False."""
    leaves = np.zeros((len(packed.trees), store.n_rows), np.int32)
    if is_requested is not None:
        np.subtract(is_requested, 1, out=leaves, dtype=np.int32)

    def find_range(span: tuple[int, int]) -> None:
        _find_leaves(packed, store.views, span[0], *allocate_row_block(packed, span[1] - span[0]), leaves)

    block_rows = min(MAX_BLOCK_VALUES // (len(packed.used_features) + 1), -(-store.n_rows // n_threads))
    parallel_map(find_range, split_range(store.n_rows, max(block_rows, MAX_CURSORS)), n_threads)
    return leaves
