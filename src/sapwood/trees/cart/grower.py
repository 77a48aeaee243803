"""The kernel that grows trees: search each new node for a split, then expand one pending node.

Expansion is depth first, so a subtree is finished while its rows are in the cache; with `max_leaves` it is best first.
Nothing recurses, and the kernel can return between any two nodes.
"""

from typing import NamedTuple

import numpy as np

from sapwood.runtime.intrinsics import stack_array
from sapwood.runtime.jit import inlined, kernel, signed, unsigned
from sapwood.runtime.simd import LANES, convert, iota, load, store, where
from sapwood.trees.cart.categorical import LEFT, RIGHT, draw_integer
from sapwood.trees.cart.columns import MISSING_KEY, FeatureKeys, compute_threshold
from sapwood.trees.cart.criteria import RANKED_VALUES, ROUNDING, rank_target
from sapwood.trees.cart.histogram import pack_addends, read_weights, summarize_classes, summarize_targets
from sapwood.trees.cart.sparse import densify_keys, find_key_range, find_stored_entries, search_stored_entries
from sapwood.trees.cart.splitting import (
    MAX_SCREENED_KEYS,
    MAX_SCREENED_ROWS,
    NO_KEY,
    find_next_key,
    gather_keys,
    partition_rows,
    read_keys,
    screen_gains,
    search_feature,
    sum_weight_up_to,
)
from sapwood.trees.cart.state import (
    BEST_SET,
    DEPTH,
    MIDDLE,
    SIDE,
    START,
    STOP,
    TOTAL,
    WEIGHT,
    Criterion,
    NodeRows,
    Scratch,
    TreeBuffers,
    draw_bag,
)
from sapwood.trees.ensemble import LEAF, NO_SET

UNLIMITED = 2**31 - 1
MAX_ROW_MAJOR_ROWS = 8192
MAX_WORK_PER_CALL = 1 << 25  # Rows x features. It takes a few tenths of a second, so Ctrl-C is handled promptly.
FINISHED, PAUSED, SET_BUFFER_FULL = range(3)


class TrainingData(NamedTuple):
    """The read-only inputs that all threads share."""

    targets: np.ndarray  # Targets x rows. A class is its index.
    weights: np.ndarray
    units: np.ndarray
    features: np.ndarray


@inlined
def _start_tree(search: np.record, data: TrainingData, scratch: Scratch) -> None:
    draw_bag(search.seed, search.tree, search.n_draws, search.with_replacement, scratch.draws)
    n_rows, total = 0, 0.0
    for row in range(unsigned(len(data.weights))):
        weight = data.weights[row] * scratch.draws[unsigned(data.units[row])]
        scratch.rows[unsigned(n_rows)], scratch.payload[0, unsigned(n_rows)] = row, weight
        n_rows, total = n_rows + (weight > 0), total + weight
    for target in range(len(data.targets)):
        values, payload = data.targets[target], scratch.payload[1 + target]
        for index in range(unsigned(n_rows)):
            payload[index] = values[scratch.rows[index]]
    for position in range(len(data.features)):
        scratch.features[position] = data.features[position]
    scratch.row_ranges[0, START], scratch.row_ranges[0, STOP], scratch.row_ranges[0, DEPTH] = 0, n_rows, 0
    search.root_weight, search.n_nodes, search.n_random = total, search.n_nodes + 1, 0


@inlined
def _summarize_node(search: np.record, rows: NodeRows, scratch: Scratch, start: int, values: np.ndarray) -> bool:
    """Fill in the node's `values`, and return whether its rows differ."""
    stats, payload = scratch.stats, scratch.payload
    if search.n_rows == 1 and not search.n_classes:  # Half of a full regression tree's nodes.
        stats[WEIGHT, TOTAL] = payload[0, start]
        for target in range(search.n_targets):
            values[target] = payload[1 + target, start] * search.target_unit
        return False
    weight = stats[WEIGHT, TOTAL] = read_weights(search, payload[0][start:], rows)
    search.min_weight = max(search.min_weight_fraction * search.root_weight * (1 - ROUNDING), weight * 1e-15)
    if search.n_classes and not (search.n_classes == 2 and search.criterion == Criterion.GINI.value):
        return summarize_classes(search, payload[1][start:], rows, stats, scratch.class_channels, values)
    is_impure = summarize_targets(search, payload, start, rows, stats, values)
    if search.n_classes:
        values[0], values[1] = 1 - values[0], values[0]
        return is_impure
    if search.criterion == Criterion.ABSOLUTE_ERROR.value:
        search.tolerance, search.max_gain = np.sqrt(search.max_gain * weight) * ROUNDING, np.inf
        for target in range(search.n_targets):
            for row in range(search.n_rows):
                scratch.costs[RANKED_VALUES + target, row + 1] = payload[1 + target, start + row]
            values[target] = rank_target(search, rows, target, scratch.links, scratch.costs)
    for target in range(search.n_targets):
        values[target] *= search.target_unit
    return is_impure


@inlined
def _locate_rows(search: np.record, columns: FeatureKeys, scratch: Scratch, members: np.ndarray) -> tuple[int, int]:
    """Return `origin` and `stride`: the node's keys of a feature are at origin + feature * stride + offsets."""
    n_all_rows, n_columns = search.n_all_rows, len(columns.n_categories)
    is_row_major = len(columns.bins) + len(columns.ranks) == 2 and search.n_rows <= MAX_ROW_MAJOR_ROWS
    if len(columns.sparse.default_keys):
        for position in range(unsigned(search.n_rows)):
            scratch.positions[members[position]] = position
        return 0, 0
    for first in range(0, search.n_rows, LANES):
        vector = where(iota(LANES) < search.n_rows - first, load(members, first, LANES), members[0])
        store(scratch.offsets, first, convert(vector, np.uint64) * (n_columns if is_row_major else 1))
    return (n_all_rows * n_columns, 1) if is_row_major else (0, n_all_rows)


@inlined
def _draw_features(search: np.record, features: np.ndarray, first: int, end: int) -> None:
    if search.max_features < len(features) or search.shuffles_ties:
        for position in range(first, end):
            other = unsigned(position + draw_integer(search, len(features) - position))
            features[unsigned(position)], features[other] = features[other], features[unsigned(position)]


@inlined
def _screen_features(
    search: np.record,
    columns: FeatureKeys,
    rows: NodeRows,
    scratch: Scratch,
    layout: tuple[int, int],
    first: int,
    end: int,
) -> float:
    """Fill `scratch.gains` for the features from `first` to `end`. Return a lower bound on the best gain."""
    keys, starts, lower_bound = stack_array(np.uint32, MAX_SCREENED_KEYS), stack_array(np.uint64, LANES), -np.inf
    for position in range(first, end, LANES):
        for lane in range(LANES):
            starts[lane] = layout[0] + scratch.features[unsigned(min(position + lane, end - 1))] * layout[1]
        for row in range(search.n_rows):
            store(keys, row * LANES, gather_keys(columns, signed(scratch.offsets[unsigned(row)]), starts, 0))
        screen_gains(search, rows, keys, scratch.stats, scratch.gains[position:])
    for position in range(unsigned(first), unsigned(end)):
        gain = scratch.gains[position]
        gain = np.inf if columns.n_categories[unsigned(scratch.features[position])] else gain
        scratch.gains[position], lower_bound = gain, max(lower_bound, gain if gain < np.inf else -np.inf)
    return lower_bound


@inlined
def _search_sparse(
    search: np.record,
    columns: FeatureKeys,
    rows: NodeRows,
    scratch: Scratch,
    members: np.ndarray,
    feature: int,
    keys: np.ndarray,
) -> tuple[int, int, bool]:
    """Return the range of the keys, and whether the search is done. Fill `keys` if it is not, or if it won."""
    n_stored = find_stored_entries(search, columns.sparse, feature, members, scratch.positions, scratch.stored)
    default_key = signed(columns.sparse.default_keys[feature])
    gain_before = search.gain
    lowest, highest = find_key_range(search, scratch.stored, n_stored, default_key)
    if lowest == highest:
        return lowest, highest, True
    is_additive = not search.is_random and search.criterion != Criterion.ABSOLUTE_ERROR.value
    is_searched = is_additive and search.n_rows > 4 * n_stored + LANES
    if is_searched:
        search_stored_entries(search, rows, scratch, n_stored, default_key, highest)
    if search.gain > gain_before or not is_searched:
        densify_keys(search, scratch.stored, n_stored, default_key, keys)
    return lowest, highest, is_searched


@inlined
def _write_set(
    search: np.record, rows: NodeRows, scratch: Scratch, keys: np.ndarray, nodes: TreeBuffers, node: int
) -> int:
    """Replace each key by its side, and return the side that goes left.

    A value outside the set goes right, so the set is the side without missing values, or else the one with less weight.
    """
    categories = scratch.categories
    for row in range(unsigned(search.n_rows)):
        keys[row] = categories[SIDE, keys[row]]
    if categories[BEST_SET, 0] == MISSING_KEY:
        side = LEFT + RIGHT - categories[SIDE, MISSING_KEY]
    else:
        side = LEFT if 2 * sum_weight_up_to(search, rows, keys, LEFT) <= scratch.stats[WEIGHT, TOTAL] else RIGHT
    end = nodes.set_starts[search.n_sets]
    for position in range(search.n_best_categories):
        nodes.set_categories[end] = categories[BEST_SET, position] - 1
        end += categories[SIDE, categories[BEST_SET, position]] == side
    nodes.category_set[node], search.n_sets = search.n_sets, search.n_sets + 1
    nodes.set_starts[search.n_sets] = end
    return side


@inlined
def _write_leaf(search: np.record, nodes: TreeBuffers, node: int, weight: float) -> None:
    nodes.feature[node], nodes.left[node] = LEAF, 0
    nodes.category_set[node], nodes.missing_go_left[node] = NO_SET, False
    nodes.threshold[node], nodes.gain[node], nodes.weight[node] = 0.0, 0.0, weight * search.weight_unit


@inlined
def _write_split(
    search: np.record, columns: FeatureKeys, rows: NodeRows, scratch: Scratch, nodes: TreeBuffers, node: int
) -> None:
    """Write the best split, and partition the node's rows by it."""
    row_range, feature, weight = scratch.row_ranges[node - search.root], search.feature, scratch.stats[WEIGHT, TOTAL]
    keys, nodes.feature[node] = scratch.keys[search.best_buffer], feature
    nodes.gain[node] = search.gain * search.gain_unit if search.gain > search.tolerance else 0.0
    if columns.n_categories[feature]:
        first = last = _write_set(search, rows, scratch, keys, nodes, node)
    else:
        first, last = MISSING_KEY if search.missing_go_left else MISSING_KEY + 1, search.key
        following, points = find_next_key(search, keys, last), columns.points[columns.point_starts[feature] :]
        if following == NO_KEY:  # Only missing values go right.
            nodes.threshold[node] = np.inf
        else:
            upper = last + 1 if search.is_random else following
            nodes.threshold[node] = compute_threshold(points, columns.are_ranks, last, upper)
        nodes.missing_go_left[node] = (
            search.missing_go_left if search.has_missing else 2 * sum_weight_up_to(search, rows, keys, last) > weight
        )
    start = row_range[START]
    row_range[MIDDLE] = start + partition_rows(search, scratch, start, keys, first, last, rows.addends)


@inlined
def _push_node(search: np.record, pending: np.ndarray, gains: np.ndarray, node: int) -> None:
    """`pending` is a stack or, with `max_leaves`, a max-heap of gains."""
    index, search.n_pending = search.n_pending, search.n_pending + 1
    while search.max_leaves < UNLIMITED and index and gains[pending[(index - 1) >> 1]] < gains[node]:
        pending[index], index = pending[(index - 1) >> 1], (index - 1) >> 1
    pending[index] = node


@inlined
def _pop_node(search: np.record, pending: np.ndarray, gains: np.ndarray) -> int:
    search.n_pending -= 1
    best, last, index = pending[0], pending[search.n_pending], 0
    if search.max_leaves == UNLIMITED:
        return last
    while 2 * index + 1 < search.n_pending:
        child = 2 * index + 1
        child += child + 1 < search.n_pending and gains[pending[child + 1]] > gains[pending[child]]
        if gains[pending[child]] <= gains[last]:
            break
        pending[index], index = pending[child], child
    pending[index] = last
    return best


@inlined
def _advance_to_node(search: np.record, data: TrainingData, scratch: Scratch, nodes: TreeBuffers) -> bool:
    """Expand a node, or start the next tree, until there is a node to search. Return False after the last tree."""
    row_ranges = scratch.row_ranges
    if search.n_examined < search.n_nodes:
        return True
    if search.n_pending and (search.n_nodes - search.root) // 2 + 1 < search.max_leaves:
        node = _pop_node(search, scratch.pending, nodes.gain)
        parent, left = node - search.root, search.n_nodes - search.root
        row_ranges[left, START], row_ranges[left + 1, STOP] = row_ranges[parent, START], row_ranges[parent, STOP]
        row_ranges[left, STOP] = row_ranges[left + 1, START] = row_ranges[parent, MIDDLE]
        row_ranges[left, DEPTH] = row_ranges[left + 1, DEPTH] = row_ranges[parent, DEPTH] + 1
        nodes.left[node], search.n_nodes = left, search.n_nodes + 2
        return True
    if search.n_nodes:
        search.tree, search.root, search.n_pending = search.tree + 1, search.n_nodes, 0
        nodes.tree_starts[search.tree - search.end_tree - 1] = search.n_nodes
    if search.tree < search.end_tree:
        _start_tree(search, data, scratch)
    return search.tree < search.end_tree


@kernel
def grow_nodes(
    searches: np.ndarray, data: TrainingData, columns: FeatureKeys, rows: NodeRows, scratch: Scratch, nodes: TreeBuffers
) -> int:
    """Continue growing trees `tree` to `end_tree`. A node that is never expanded keeps a `left` of 0.

    The search of a node stays in this function because Numba compiles a callee again within each of its callers.
    """
    search, features, work = searches[0], scratch.features, 0
    max_set_size = scratch.categories.shape[1] if len(nodes.set_starts) > 1 else 0
    can_screen = search.criterion <= Criterion.GINI.value and not search.is_random
    is_sparse = len(columns.sparse.default_keys) > 0
    while _advance_to_node(search, data, scratch, nodes):
        if work > MAX_WORK_PER_CALL:
            return PAUSED
        if nodes.set_starts[search.n_sets] + max_set_size > len(nodes.set_categories):
            return SET_BUFFER_FULL
        node, row_range = search.n_examined, scratch.row_ranges[search.n_examined - search.root]
        members, search.n_rows = scratch.rows[row_range[START] :], row_range[STOP] - row_range[START]
        search.n_examined, work = node + 1, work + search.n_rows * search.max_features
        is_impure = _summarize_node(search, rows, scratch, row_range[START], nodes.values[node])
        _write_leaf(search, nodes, node, scratch.stats[WEIGHT, TOTAL])
        if not is_impure or search.n_rows < search.min_split or row_range[DEPTH] >= search.max_depth:
            continue

        layout = _locate_rows(search, columns, scratch, members)
        is_screened = can_screen and 2 < search.n_rows <= MAX_SCREENED_ROWS
        pack_addends(search, rows)
        search.feature, search.gain, search.best_buffer, n_drawn, lower_bound = LEAF, -np.inf, 0, 0, -np.inf
        for position in range(len(features)):  # The search goes past `max_features` until it finds some split.
            if search.gain >= search.max_gain - search.tolerance:
                break
            if position >= search.max_features and search.feature != LEAF:
                break
            if position == n_drawn:
                n_drawn = search.max_features if is_screened and position == 0 else position + 1
                _draw_features(search, features, position, n_drawn)
                if is_screened and position == 0 and not is_sparse:
                    lower_bound = _screen_features(search, columns, rows, scratch, layout, position, n_drawn)
            if is_screened and position < search.max_features and not is_sparse:
                gain = scratch.gains[position]
                if (gain < lower_bound - search.tolerance) | (gain <= search.gain + search.tolerance):
                    continue
            feature, keys, gain_before = features[position], scratch.keys[1 - search.best_buffer], search.gain
            if is_sparse:
                lowest, highest, is_searched = _search_sparse(search, columns, rows, scratch, members, feature, keys)
            else:
                lowest, highest = read_keys(search, columns, layout[0] + feature * layout[1], scratch.offsets, keys)
                is_searched = lowest == highest
            if not is_searched:
                search_feature(search, rows, scratch, keys, lowest, highest, columns.n_categories[feature] > 0)
            if search.gain > gain_before:
                search.feature, search.best_buffer = feature, 1 - search.best_buffer
                search.has_missing = lowest == MISSING_KEY

        min_gain = search.min_decrease * search.root_weight - search.tolerance
        if search.feature != LEAF and max(search.gain, 0.0) >= min_gain:
            _write_split(search, columns, rows, scratch, nodes, node)
            _push_node(search, scratch.pending, nodes.gain, node)
    return FINISHED
