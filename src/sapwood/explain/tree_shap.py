"""Exact Shapley values of an ensemble, by quadrature (Quadrature-TreeSHAP, arXiv 2605.04497).

The value function is TreeSHAP's: a known column sends the row down its own branch, and an unknown one sends it down
both, in proportion to the training rows. The players are the pipeline's source sets, called columns below, so a date
and its weekday are known together. The value of a set of several columns is divided equally among them.

Let each column be known with probability t. A column's Shapley value is the integral, over t from 0 to 1, of how fast
the expected output changes with that column's own probability. That is a polynomial in t, so a few Gauss-Legendre
points give it exactly. At each point the tree is a soft one, in which a split sends the row left with the probability

    left_fraction + delta * t / (t + cover * (1 - t))

`cover` is the product of the fractions of earlier splits on the same column. `delta` is the row's actual direction
(1 for left, or 0) minus `left_fraction`, and is 0 if the row left the path at one of those earlier splits.
Probabilities are multiplied on the way down and expected outputs are mixed on the way up, so nothing grows with depth.

An interaction value is half the integral of a mixed second derivative. That is a sum over pairs of a split and one of
its ancestors: the split's own term, times the logarithmic derivative of the ancestor's probability.

A vector holds one number for each of several rows, and a block of rows has one traversal of the tree. For a single row
it holds several points instead, in the same arithmetic and so to the same bits.
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy.special import roots_sh_legendre

from sapwood.data.column_store import ColumnStore
from sapwood.features.opcodes import read_feature
from sapwood.runtime.arrays import allocate_aligned, compute_offsets, concatenate_arrays, round_up
from sapwood.runtime.jit import inlined, kernel, signed, subroutine
from sapwood.runtime.progress import show_progress
from sapwood.runtime.simd import iota, load, multiply_add, pack_mask, splat, store, where
from sapwood.runtime.threads import parallel_map, split_range, stop_if_cancelled
from sapwood.trees.ensemble import Ensemble
from sapwood.trees.predict.packing import PackedTrees, ensure_writable, get_slot, goes_right, is_leaf, pack_trees

LANES, POINT_LANES = 16, 8
MAX_BLOCK_ROWS = 64  # A set of a block's rows is the bits of one integer.
ALL_ROWS = -1
MAX_CATEGORIES_TO_COMPARE = 32
NODE, CHILDREN_DONE, ROWS_ON_PATH, ROWS_GOING_LEFT, COLUMN = range(5)  # The fields of a frame.
# Trees are summed in groups that depend only on the model, so results are bitwise independent of threads and batches.
MIN_NODES_PER_GROUP, MAX_NODES_PER_GROUP = 1 << 14, 1 << 15
NODE_VISITS_PER_TASK = MAX_SCRATCH_VALUES = 1 << 22
PAIR_VALUES_PER_TASK = 1 << 16


class ShapTables(NamedTuple):
    """The arrays that the kernel needs in addition to the packed trees."""

    columns: np.ndarray  # Of each slot.
    weights: np.ndarray  # Of each node.
    quadratures: np.ndarray  # Each tree's first point and number of points.
    points: np.ndarray  # On 0 to 1, and padded by a vector.
    point_weights: np.ndarray


class Split(NamedTuple):
    """The current split of a traversal."""

    depth: int
    node: int
    left: int
    slot: int
    column: int
    fraction: float  # Of the training rows, that went left.


class Workspace(NamedTuple):
    """One thread's scratch space. The last axis is rows, unless noted."""

    block: np.ndarray  # Slots.
    totals: np.ndarray  # Columns x outputs.
    rows_on_path: np.ndarray  # For each column, the rows that satisfy all its splits so far. No row axis.
    covers: np.ndarray  # For each column. No row axis.
    frames: np.ndarray  # Depths x fields.
    frame_covers: np.ndarray  # Depths.
    known_probabilities: np.ndarray  # Depths x points: that the split's column is known, given the path to it.
    slopes: np.ndarray  # Depths x points: how fast that probability grows with t, times the point's weight.
    deltas: np.ndarray  # Depths.
    reach: np.ndarray  # Depths x points: the probability of getting to the split.
    expected: np.ndarray  # Depths x sides x values x points: the outputs below the split's two children.
    terms: np.ndarray  # Two x points: the factors of a single row's contribution.


@inlined
def _mask_sign(index: int) -> int:
    """Show the compiler that an index is not negative, which avoids a wraparound check on each use."""
    return index & 0x7FFFFFFF


@inlined
def compute_left_fraction(weights: np.ndarray, left: int) -> float:
    both = weights[left] + weights[left + 1]
    return weights[left] / both if both > 0 else 0.5


@inlined
def _mask_rows_going_left(packed: PackedTrees, node: int, inputs: np.ndarray, n_rows: int) -> int:
    test, threshold, bits = packed.nodes[node].test, packed.nodes[node].threshold, 0
    if test > 0:
        for row in range(0, n_rows, LANES):
            values = load(inputs, row, LANES)
            if test & 1:  # Missing values go left.
                bits |= (pack_mask(values > threshold) ^ ((1 << LANES) - 1)) << row
            else:
                bits |= pack_mask(values <= threshold) << row
        return bits
    first, end = packed.set_starts[int(threshold)], packed.set_starts[int(threshold) + 1]
    if end - first <= MAX_CATEGORIES_TO_COMPARE:
        for member in range(first, end):
            for row in range(0, n_rows, LANES):
                bits |= pack_mask(load(inputs, row, LANES) == packed.set_categories[member]) << row
    else:
        for row in range(n_rows):
            bits |= (1 - goes_right(packed, node, inputs[row])) << row
    return bits


@inlined
def _open_split(
    packed: PackedTrees, tables: ShapTables, work: Workspace, split: Split, first_point: int, n_points: int, n_rows: int
) -> None:
    (depth, node, _, slot, column, fraction), stride = split, work.block.shape[1]
    on_path, cover = work.rows_on_path[column], work.covers[column]
    if stride == 1:
        going_left = 1 - goes_right(packed, node, work.block[slot, 0])
        work.deltas[depth, 0] = (going_left - fraction) * (on_path & 1)
    else:
        going_left = _mask_rows_going_left(packed, node, work.block[slot], n_rows)
        for row in range(0, n_rows, LANES):
            bit = 1 << (iota(LANES) + row)
            delta = where((bit & going_left) != 0, splat(1 - fraction, LANES), -fraction)
            store(work.deltas, depth * stride + row, where((bit & on_path) != 0, delta, 0.0))
    work.frames[depth, ROWS_ON_PATH], work.frames[depth, ROWS_GOING_LEFT] = on_path, going_left
    work.frame_covers[depth] = cover
    for point in range(0, n_points, POINT_LANES):
        index, offset = first_point + point, depth * work.slopes.shape[1] + point
        t = load(tables.points, index, POINT_LANES)
        inverse = 1.0 / multiply_add(1.0 - t, cover, t)
        store(work.known_probabilities, offset, t * inverse)
        store(work.slopes, offset, load(tables.point_weights, index, POINT_LANES) * cover * inverse * inverse)


@inlined
def _update_reach(work: Workspace, depth: int, fraction: float, sign: float, n_points: int, n_rows: int) -> None:
    """Compute the probability of reaching a child. `sign` is 1 for the left one, and else -1."""
    stride, above, below = work.block.shape[1], work.reach[depth], work.reach[depth + 1]
    if stride == 1:
        for point in range(0, n_points, POINT_LANES):
            known = load(work.known_probabilities[depth], point, POINT_LANES)
            probabilities = multiply_add(work.deltas[depth, 0] * sign, known, fraction)
            store(below, point, load(above, point, POINT_LANES) * probabilities)
        return
    for row in range(0, n_rows, LANES):
        delta = load(work.deltas, depth * stride + row, LANES) * sign
        for point in range(n_points):
            probability = multiply_add(delta, work.known_probabilities[depth, point], fraction)
            store(below, point * stride + row, load(above, point * stride + row, LANES) * probability)


@inlined
def _close_split(packed: PackedTrees, work: Workspace, split: Split, output: int, n_points: int, n_rows: int) -> None:
    """Add the split's contribution, and store its expected outputs in its parent's frame."""
    depth, left, fraction = split.depth, split.left, split.fraction
    stride, reach = work.block.shape[1], work.reach[depth]
    is_left_leaf, is_right_leaf = is_leaf(packed, left), is_leaf(packed, left + 1)
    side = _mask_sign(work.frames[depth - 1, CHILDREN_DONE] - 1)
    for value in range(packed.values.shape[1]):
        lefts, rights = work.expected[depth, 0, value], work.expected[depth, 1, value]
        mixed, totals = work.expected[depth - 1, side, value], work.totals[split.column, output + value]
        left_leaf, right_leaf = splat(packed.values[left, value], LANES), splat(packed.values[left + 1, value], LANES)
        for row in range(0, n_rows, LANES):
            delta, contribution = load(work.deltas, depth * stride + row, LANES), splat(0.0, LANES)
            for point in range(n_points):
                index = point * stride + row
                if_right = right_leaf if is_right_leaf else load(rights, index, LANES)
                difference = (left_leaf if is_left_leaf else load(lefts, index, LANES)) - if_right
                probability = multiply_add(delta, work.known_probabilities[depth, point], fraction)
                store(mixed, index, multiply_add(probability, difference, if_right))
                weight = load(reach, index, LANES) * work.slopes[depth, point]
                contribution = multiply_add(weight, difference, contribution)
            store(totals, row, multiply_add(contribution, delta, load(totals, row, LANES)))


@inlined
def _close_split_for_one_row(packed: PackedTrees, work: Workspace, split: Split, output: int, n_points: int) -> None:
    depth, left, fraction, delta = split.depth, split.left, split.fraction, work.deltas[split.depth, 0]
    is_left_leaf, is_right_leaf = is_leaf(packed, left), is_leaf(packed, left + 1)
    side, differences, weights = _mask_sign(work.frames[depth - 1, CHILDREN_DONE] - 1), work.terms[0], work.terms[1]
    for value in range(packed.values.shape[1]):
        for point in range(0, n_points, POINT_LANES):
            if_left = load(work.expected[depth, 0, value], point, POINT_LANES)
            if_right = load(work.expected[depth, 1, value], point, POINT_LANES)
            if_left = where(splat(is_left_leaf, POINT_LANES), packed.values[left, value], if_left)
            if_right = where(splat(is_right_leaf, POINT_LANES), packed.values[left + 1, value], if_right)
            probabilities = multiply_add(delta, load(work.known_probabilities[depth], point, POINT_LANES), fraction)
            mixed = multiply_add(probabilities, if_left - if_right, if_right)
            store(work.expected[depth - 1, side, value], point, mixed)
            store(differences, point, if_left - if_right)
            slopes = load(work.slopes[depth], point, POINT_LANES)
            store(weights, point, load(work.reach[depth], point, POINT_LANES) * slopes)
        contribution = splat(0.0, 1)
        for point in range(n_points):
            contribution = multiply_add(weights[point], differences[point], contribution)
        total = work.totals[split.column, output + value]
        store(total, 0, multiply_add(contribution, delta, load(total, 0, 1)))


@inlined
def _store_log_slopes(
    work: Workspace, log_slopes: np.ndarray, depth: int, fraction: float, sign: float, weights: np.ndarray, n_rows: int
) -> None:
    """Compute the logarithmic derivative of a child's probability, at the points that have these `weights`."""
    stride = work.block.shape[1]
    for point in range(len(weights)):
        slope, known = work.slopes[depth, point] / weights[point], work.known_probabilities[depth, point]
        for row in range(0, n_rows, LANES):
            delta = load(work.deltas, depth * stride + row, LANES) * sign
            probability = multiply_add(delta, known, fraction)
            store(log_slopes[depth, point], row, where(probability > 0.0, delta * slope / probability, 0.0))


@inlined
def _add_interactions(
    packed: PackedTrees, work: Workspace, log_slopes: np.ndarray, split: Split, output: int, n_points: int, n_rows: int
) -> None:
    """Add the split's terms with each ancestor to `totals`, whose pairs of columns follow the columns."""
    depth, left, stride, n_columns = split.depth, split.left, work.block.shape[1], len(work.covers)
    is_left_leaf, is_right_leaf = is_leaf(packed, left), is_leaf(packed, left + 1)
    terms = log_slopes[0]  # The sentinel's entry is free.
    for value in range(packed.values.shape[1]):
        lefts, rights = work.expected[depth, 0, value], work.expected[depth, 1, value]
        left_leaf, right_leaf = splat(packed.values[left, value], LANES), splat(packed.values[left + 1, value], LANES)
        for row in range(0, n_rows, LANES):
            delta = load(work.deltas, depth * stride + row, LANES)
            for point in range(n_points):
                index = point * stride + row
                if_right = right_leaf if is_right_leaf else load(rights, index, LANES)
                difference = (left_leaf if is_left_leaf else load(lefts, index, LANES)) - if_right
                weight = load(work.reach[depth], index, LANES) * work.slopes[depth, point]
                store(terms, index, weight * difference * delta)
        for ancestor in range(1, depth):
            totals = work.totals[(1 + split.column) * n_columns + work.frames[ancestor, COLUMN], output + value]
            for row in range(0, n_rows, LANES):
                total = load(totals, row, LANES)
                for point in range(n_points):
                    index = point * stride + row
                    total = multiply_add(load(terms, index, LANES), load(log_slopes[ancestor], index, LANES), total)
                store(totals, row, total)


@subroutine
def _traverse_tree(
    packed: PackedTrees, tables: ShapTables, work: Workspace, log_slopes: np.ndarray | None, tree: int, n_rows: int
) -> None:
    """The root is at depth 1, where `reach` is always 1. Depth 0 is a sentinel parent."""
    frames, first_point, n_points, depth = work.frames, tables.quadratures[tree, 0], tables.quadratures[tree, 1], 1
    output = _mask_sign(packed.trees[tree, 1])
    frames[0, CHILDREN_DONE], frames[1, NODE], frames[1, CHILDREN_DONE] = 1, packed.trees[tree, 0], 0
    while depth > 0:
        node, side = _mask_sign(frames[depth, NODE]), _mask_sign(frames[depth, CHILDREN_DONE])
        left, slot = signed(packed.nodes[node].left), _mask_sign(get_slot(packed, node))
        column, fraction = _mask_sign(tables.columns[slot]), compute_left_fraction(tables.weights, left)
        split = Split(depth, node, left, slot, column, fraction)
        if side == 0:
            _open_split(packed, tables, work, split, first_point, n_points, n_rows)
        while side < 2 and is_leaf(packed, left + side):
            side += 1
        if side == 2:
            if log_slopes is not None:
                _add_interactions(packed, work, log_slopes, split, output, n_points, n_rows)
            if work.block.shape[1] == 1:
                _close_split_for_one_row(packed, work, split, output, n_points)
            else:
                _close_split(packed, work, split, output, n_points, n_rows)
            work.rows_on_path[column], work.covers[column] = frames[depth, ROWS_ON_PATH], work.frame_covers[depth]
            depth -= 1
            continue
        fraction = 1 - fraction if side else fraction
        _update_reach(work, depth, fraction, 1.0 - 2 * side, n_points, n_rows)
        if log_slopes is not None:
            weights, frames[depth, COLUMN] = tables.point_weights[first_point : first_point + n_points], column
            _store_log_slopes(work, log_slopes, depth, fraction, 1.0 - 2 * side, weights, n_rows)
        work.rows_on_path[column] = frames[depth, ROWS_ON_PATH] & (frames[depth, ROWS_GOING_LEFT] ^ ALL_ROWS * side)
        work.covers[column] = work.frame_covers[depth] * fraction
        frames[depth, CHILDREN_DONE] = side + 1
        frames[depth + 1, NODE], frames[depth + 1, CHILDREN_DONE] = left + side, 0
        depth += 1


@kernel
def add_shap_values(
    packed: PackedTrees,
    tables: ShapTables,
    work: Workspace,
    log_slopes: np.ndarray | None,
    trees: tuple[int, int],
    views: np.ndarray,
    first_row: int,
    values: np.ndarray,
) -> None:
    """Add a range of trees to `values[row, column, output]`, whose row 0 is `first_row` of the inputs.

    `log_slopes` is scratch space shaped like `work.reach`. If it is None, the code for interactions is not compiled.
    """
    stride = work.block.shape[1]
    for start in range(0, len(values), stride):
        n_rows = min(stride, len(values) - start)
        for slot in range(len(work.block)):
            feature, inputs = packed.used_features[slot], work.block[slot]
            read_feature(views, packed.ops, packed.parameters, feature, first_row + start, n_rows, inputs)
        for index in range(work.totals.size):
            work.totals.flat[index] = 0.0
        for tree in range(trees[0], trees[1]):
            if not is_leaf(packed, packed.trees[tree, 0]):
                _traverse_tree(packed, tables, work, log_slopes, tree, n_rows)
        for row in range(n_rows):
            for column in range(values.shape[1]):
                for output in range(values.shape[2]):
                    values[start + row, column, output] += work.totals[column, output, row]


class TreeExplainer:
    """An ensemble that is prepared for SHAP values. It is immutable, and so thread-safe."""

    def __init__(self, ensemble: Ensemble, second_value_only: bool = False) -> None:
        """`second_value_only` halves the work where leaves hold the probabilities of two classes."""
        packed = pack_trees(ensemble)
        if second_value_only:
            packed = packed._replace(values=ensure_writable(packed.values[:, 1:]), base=packed.base[1:])
        self._packed, self._features = packed, ensemble.features
        columns, weights = ensemble.features.source_sets[packed.used_features], ensure_writable(ensemble.weight)
        self.expected_outputs, shapes = self._packed.base.copy(), np.zeros((ensemble.n_trees, 2), np.int64)
        max_nodes = int(np.diff(ensemble.tree_starts).max(initial=0)) + 1
        scratch = np.zeros((max_nodes, 2), np.int64), np.ones(max_nodes), np.zeros(len(ensemble.features), np.int64)
        _measure_trees(self._packed, columns, weights, *scratch, shapes, self.expected_outputs)
        sizes, size_indices = np.unique(count_quadrature_points(shapes[:, 1]), return_inverse=True)
        quadratures = np.column_stack([compute_offsets(sizes)[:-1], sizes])[size_indices]
        rules = [*map(_compute_quadrature, sizes), (np.ones(POINT_LANES),) * 2]  # The last is padding.
        points, point_weights = (concatenate_arrays([rule[part] for rule in rules], float) for part in (0, 1))
        self._tables = ShapTables(columns, weights, quadratures, points, point_weights)
        self._n_depths, self._n_points = int(shapes[:, 0].max(initial=0)) + 2, int(sizes.max(initial=1))
        min_group_size = max(MIN_NODES_PER_GROUP, 64 * len(ensemble.features) * len(ensemble.base))
        group_size = min(MAX_NODES_PER_GROUP, max(min_group_size, 1 + len(ensemble.feature) // 2))
        first_trees = np.unique(ensemble.tree_starts[:-1] // group_size, return_index=True)[1]
        self._groups = list(pairwise([*first_trees.tolist(), ensemble.n_trees]))

    def compute_shap_values(self, inputs: ColumnStore, n_threads: int) -> np.ndarray:
        """Return rows x columns x outputs. With `expected_outputs` they add up to the outputs before the link."""
        inputs = self._features.append_text_features(inputs, n_threads)
        values = np.zeros((inputs.n_rows, self._features.n_source_sets, len(self.expected_outputs)))

        def explain_tree_group(group: tuple[int, int]) -> np.ndarray:
            part = np.zeros_like(values)
            work = self._allocate_workspace(part, min(len(part), MAX_BLOCK_ROWS))
            add_shap_values(self._packed, self._tables, work, None, group, inputs.views, 0, part)
            return part

        def explain_row_range(span: tuple[int, int]) -> None:
            part = values[span[0] : span[1]]
            work = self._allocate_workspace(part, min(len(part), MAX_BLOCK_ROWS))
            for group in self._groups:
                stop_if_cancelled()
                add_shap_values(self._packed, self._tables, work, None, group, inputs.views, span[0], part)
                advance(len(part))

        max_groups = MAX_SCRATCH_VALUES / (1 + values.size)
        if inputs.n_rows < MAX_BLOCK_ROWS * n_threads and 1 < len(self._groups) < max_groups:
            parts = parallel_map(explain_tree_group, self._groups, n_threads)
            return self._features.divide_among_columns(sum(parts, values))
        rows_per_task = round_up(1 + NODE_VISITS_PER_TASK // (1 + len(self._packed.nodes)), MAX_BLOCK_ROWS)
        with show_progress("Explaining", inputs.n_rows * len(self._groups)) as advance:
            parallel_map(explain_row_range, split_range(inputs.n_rows, rows_per_task), n_threads)
        return self._features.divide_among_columns(values)

    def compute_interaction_values(self, inputs: ColumnStore, n_threads: int) -> np.ndarray:
        """Return rows x columns x columns x outputs, which is symmetric and sums to the SHAP values."""
        inputs = self._features.append_text_features(inputs, n_threads)
        n_sets, n_columns, n_outputs = (
            self._features.n_source_sets,
            self._features.n_columns,
            len(self.expected_outputs),
        )
        values, diagonal = np.empty((inputs.n_rows, n_columns, n_columns, n_outputs)), np.arange(n_sets)
        divide = self._features.divide_among_columns

        def explain_row_range(span: tuple[int, int]) -> None:
            part = np.zeros((span[1] - span[0], (1 + n_sets) * n_sets, n_outputs))
            work = self._allocate_workspace(part, min(max(len(part), LANES), MAX_BLOCK_ROWS))
            log_slopes = allocate_aligned(work.reach.shape, np.float64)
            for group in self._groups:
                stop_if_cancelled()
                add_shap_values(self._packed, self._tables, work, log_slopes, group, inputs.views, span[0], part)
            pairs = part[:, n_sets:].reshape(len(part), n_sets, n_sets, n_outputs)
            pairs = (pairs + pairs.swapaxes(1, 2)) / 2
            pairs[:, diagonal, diagonal] = 0
            pairs[:, diagonal, diagonal] = part[:, :n_sets] - pairs.sum(axis=2)
            values[span[0] : span[1]] = pairs if n_sets == n_columns else divide(divide(pairs).swapaxes(1, 2))
            advance(len(part))

        max_rows = min(NODE_VISITS_PER_TASK // (1 + len(self._packed.nodes)), PAIR_VALUES_PER_TASK // n_sets**2)
        with show_progress("Explaining", inputs.n_rows) as advance:
            parallel_map(explain_row_range, split_range(inputs.n_rows, round_up(1 + max_rows, LANES)), n_threads)
        return values

    def _allocate_workspace(self, values: np.ndarray, n_rows: int) -> Workspace:
        n_depths, n_points, width = self._n_depths, round_up(self._n_points, POINT_LANES), self._packed.values.shape[1]
        max_rows = MAX_SCRATCH_VALUES // (n_depths * n_points * (1 + 2 * width))
        n_rows = 1 if n_rows == 1 else round_up(max(1, min(n_rows, max_rows)), LANES)
        n_columns = self._features.n_source_sets
        reach = allocate_aligned((n_depths, n_points, n_rows), np.float64)
        reach[1] = 1
        return Workspace(
            block=allocate_aligned((len(self._tables.columns), n_rows), np.float64),
            totals=allocate_aligned((*values.shape[1:], n_rows), np.float64),
            rows_on_path=np.full(n_columns, ALL_ROWS, np.int64),
            covers=np.ones(n_columns),
            frames=np.zeros((n_depths, 5), np.int64),
            frame_covers=np.zeros(n_depths),
            known_probabilities=np.zeros((n_depths, n_points)),
            slopes=np.zeros((n_depths, n_points)),
            deltas=allocate_aligned((n_depths, n_rows), np.float64),
            reach=reach,
            expected=allocate_aligned((n_depths, 2, width, n_points, n_rows), np.float64),
            terms=np.zeros((2, n_points)),
        )


def count_quadrature_points(n_columns: np.ndarray) -> np.ndarray:
    """Return the number of points for a path through `n_columns` distinct columns.

    Half as many are exact. The error of n points also falls as exp(-2 n² / columns), which at great depth is
    below rounding sooner.
    """
    return np.minimum((n_columns + 1) // 2, np.sqrt(20 * n_columns).astype(np.int64) + 1).clip(min=1)


@cache
def _compute_quadrature(n_points: int) -> tuple[np.ndarray, np.ndarray]:
    return roots_sh_legendre(n_points)


@kernel
def _measure_trees(
    packed: PackedTrees,
    columns: np.ndarray,
    weights: np.ndarray,
    frames: np.ndarray,
    reach: np.ndarray,
    splits_above: np.ndarray,
    shapes: np.ndarray,
    expected_outputs: np.ndarray,
) -> None:
    """Find each tree's depth and the maximum number of columns on a path, and add its mean to `expected_outputs`."""
    for tree in range(len(packed.trees)):
        frames[0, 0], frames[0, 1], depth, n_columns = packed.trees[tree, 0], 0, 0, 0
        while depth >= 0:
            node, side = frames[depth, 0], frames[depth, 1]
            if is_leaf(packed, node):
                shapes[tree, 0], shapes[tree, 1] = max(shapes[tree, 0], depth), max(shapes[tree, 1], n_columns)
                for value in range(packed.values.shape[1]):
                    expected_outputs[packed.trees[tree, 1] + value] += reach[depth] * packed.values[node, value]
                depth -= 1
                continue
            column, left = columns[get_slot(packed, node)], signed(packed.nodes[node].left)
            n_columns -= splits_above[column] > 0
            splits_above[column] += 1 - side  # Up before the left child, and down after the right.
            n_columns += splits_above[column] > 0
            if side == 2:
                depth -= 1
                continue
            fraction = compute_left_fraction(weights, left)
            reach[depth + 1] = reach[depth] * (1 - fraction if side else fraction)
            frames[depth, 1], frames[depth + 1, 0], frames[depth + 1, 1] = side + 1, left + side, 0
            depth += 1


_explainers: WeakKeyDictionary[Ensemble, TreeExplainer] = WeakKeyDictionary()


def get_tree_explainer(ensemble: Ensemble, second_value_only: bool) -> TreeExplainer:
    """Return a cached explainer, which lives as long as `ensemble`."""
    return _explainers.get(ensemble) or _explainers.setdefault(ensemble, TreeExplainer(ensemble, second_value_only))
