"""The kernel that grows trees depth first: search a pending node, partition its rows, and create its children.

A node's values and gain are computed in float64 from its rows, so the rounding in the search affects only the choice
among nearly tied splits.
"""

import numpy as np

from sapwood.runtime.intrinsics import count_ones, count_trailing_zeros, stack_array, view_from
from sapwood.runtime.jit import boolean, inlined, kernel, signed, unsigned
from sapwood.runtime.random import draw_bits
from sapwood.runtime.simd import LANES, convert, load, pack_mask, splat
from sapwood.trees.cart.columns import FeatureKeys, compute_threshold
from sapwood.trees.cart.criteria import ROUNDING
from sapwood.trees.cart.grower import FINISHED, MAX_WORK_PER_CALL, PAUSED, SET_BUFFER_FULL, TrainingData
from sapwood.trees.cart.state import BYTE_KEYS, TreeBuffers, draw_bag
from sapwood.trees.cart.vector.scan import NO_GAIN
from sapwood.trees.cart.vector.search import search_features, search_pair
from sapwood.trees.cart.vector.state import (
    MAX_LABEL,
    MAX_WEIGHT,
    WEIGHT_BITS,
    VectorScratch,
    draw_index,
    get_weight,
    make_payload,
)
from sapwood.trees.ensemble import LEAF, NO_SET
from sapwood.trees.partition import partition_vector

MIN_ROW_MAJOR_GAP = 16  # A node reads row-major keys if it has at most one in this many of the table's rows.
UNWRITTEN_SET = NO_SET - 1


@inlined
def _add_node(
    search: np.record,
    scratch: VectorScratch,
    nodes: TreeBuffers,
    node: int,
    start: int,
    n_rows: int,
    depth: int,
    weight: int,
    label_sum: int,
    is_impure: bool,
) -> None:
    """Write a leaf, and push it if it may be split."""
    index, pending = unsigned(node), scratch.pending[unsigned(search.n_pending)]
    nodes.feature[index], nodes.left[index], nodes.category_set[index] = LEAF, 0, NO_SET
    nodes.missing_go_left[index], nodes.threshold[index], nodes.gain[index] = False, 0.0, 0.0
    nodes.weight[index] = weight * search.weight_unit
    pending.node, pending.start, pending.n_rows = node, start, n_rows
    pending.depth, pending.weight, pending.label_sum = depth, weight, label_sum
    search.n_pending += is_impure & (n_rows >= search.min_split) & (depth < search.max_depth)


@inlined
def _summarize_targets(
    targets: np.ndarray, scratch: VectorScratch, start: int, n_rows: int, weight: int
) -> tuple[float, int, bool]:
    """Return the mean target, the weighted sum of the labels, and whether the targets differ.

    The labels become the deviations from the mean, scaled so that their weighted norm is MAX_LABEL.
    """
    rows, payloads = view_from(scratch.rows, start), view_from(scratch.payloads, start)
    origin, total, squares, is_impure, label_sum = targets[rows[0]], 0.0, 0.0, False, 0
    for position in range(unsigned(1), unsigned(n_rows)):
        offset = targets[rows[position]] - origin
        addend = offset * get_weight(payloads[position])
        total, squares, is_impure = total + addend, squares + addend * offset, is_impure | (offset != 0)
    if not is_impure:
        return origin, 0, False
    shift = total / weight
    scale = MAX_LABEL / np.sqrt(max(squares - total * shift, 1e-300))
    for position in range(unsigned(n_rows)):
        label, row_weight = (
            int(np.rint((targets[rows[position]] - origin - shift) * scale)),
            get_weight(payloads[position]),
        )
        payloads[position], label_sum = make_payload(label, row_weight), label_sum + label * row_weight
    return origin + shift, label_sum, True


@inlined
def _sum_class_weights(scratch: VectorScratch, start: int, n_rows: int) -> None:
    payloads = view_from(scratch.payloads, start)
    for position in range(unsigned(n_rows)):
        scratch.class_weights[unsigned(payloads[position] >> WEIGHT_BITS)] += get_weight(payloads[position])


@inlined
def _start_tree(search: np.record, data: TrainingData, scratch: VectorScratch, nodes: TreeBuffers) -> None:
    draw_bag(search.seed, search.tree, search.n_draws, search.with_replacement, scratch.draws)
    rows, payloads = scratch.rows[0], scratch.payloads[0]
    targets, root, n_rows, weight = data.targets[0], search.n_nodes, 0, 0
    has_classes = search.n_classes > 0
    for row in range(len(targets)):
        draws = min(signed(scratch.draws[unsigned(data.units[row])]), MAX_WEIGHT)
        rows[unsigned(n_rows)] = row
        payloads[unsigned(n_rows)] = make_payload(int(targets[row]) if has_classes else 0, draws)
        n_rows, weight = n_rows + (draws > 0), weight + draws
    for position in range(len(data.features)):
        scratch.features[position] = data.features[position]
    if has_classes:
        _sum_class_weights(scratch, signed(0), n_rows)
        label_sum, is_impure = 0, True
        for label in range(search.n_classes):
            nodes.values[root, label] = scratch.class_weights[label] / weight
            is_impure, scratch.class_weights[label] = is_impure and scratch.class_weights[label] < weight, 0
    else:
        mean, label_sum, is_impure = _summarize_targets(targets, scratch, signed(0), n_rows, weight)
        nodes.values[root, 0] = mean * search.target_unit
    search.root, search.n_nodes, search.random_state = root, root + 1, draw_bits(search.seed, search.tree << 40)
    search.min_side_weight = max(1, int(np.ceil(search.min_weight_fraction * weight * (1 - ROUNDING))))
    _add_node(search, scratch, nodes, root, signed(0), n_rows, signed(0), weight, label_sum, is_impure)


@inlined
def _mask_rows_going_left(search: np.record, column: np.ndarray, rows: np.ndarray, is_categorical: bool) -> int:
    gathered = stack_array(np.uint8, LANES)
    for lane in range(LANES):
        gathered[lane] = column[unsigned(rows[lane] * search.row_stride)]
    keys = load(gathered, 0, LANES)
    if is_categorical:
        return pack_mask(splat(search.key, LANES) >> convert(keys, np.int64) << 63 < 0)
    first = 1 - search.missing_go_left  # MISSING_KEY is 0, and wraps around if missing values go right.
    return pack_mask(keys - first <= search.key - first)


@inlined
def _partition_rows(search: np.record, columns: FeatureKeys, scratch: VectorScratch, start: int, output: int) -> int:
    """Move the node's rows from `start` to `output`, and return the number on the left.

    The right side is written backwards, which needs no count in advance and keeps its row indices monotonic.
    """
    column = view_from(columns.bins, search.origin + search.feature * search.feature_stride)
    rows, payloads = view_from(scratch.rows, 0), view_from(scratch.payloads, 0)
    is_categorical, n_remaining = columns.n_categories[unsigned(search.feature)] > 0, search.n_rows & LANES - 1
    front, back = output, output + search.n_rows
    goes_left = _mask_rows_going_left(search, column, view_from(rows, start), is_categorical)
    for position in range(unsigned(start), unsigned(start + n_remaining)):
        rows[unsigned(front)] = rows[unsigned(back - 1)] = rows[position]
        payloads[unsigned(front)] = payloads[unsigned(back - 1)] = payloads[position]
        front, back, goes_left = front + (goes_left & 1), back - 1 + (goes_left & 1), goes_left >> 1
    for block in range(search.n_rows >> 3):
        first = start + n_remaining + block * LANES
        goes_left = _mask_rows_going_left(search, column, view_from(rows, first), is_categorical)
        partition_vector(rows, front, back, load(rows, first, LANES), goes_left)
        front, back = partition_vector(payloads, front, back, load(payloads, first, LANES), goes_left)
    return front - output


@inlined
def _write_split(search: np.record, columns: FeatureKeys, nodes: TreeBuffers, node: int) -> None:
    index, feature = unsigned(node), unsigned(search.feature)
    nodes.feature[index], nodes.left[index] = feature, search.n_nodes - search.root
    if columns.n_categories[feature]:
        nodes.category_set[index], nodes.threshold[index] = UNWRITTEN_SET, search.key
        search.n_set_members += count_ones(search.key)
        return
    if search.next_key >= BYTE_KEYS:  # Only missing values go right.
        nodes.threshold[index] = np.inf
    else:
        points = view_from(columns.points, columns.point_starts[feature])
        nodes.threshold[index] = compute_threshold(points, boolean(False), search.key, search.next_key)
    is_left_heavier = 2 * search.left_weight > search.weight
    nodes.missing_go_left[index] = search.missing_go_left if search.has_missing else is_left_heavier


@inlined
def _write_sets(search: np.record, nodes: TreeBuffers) -> None:
    """An Ensemble's sets are in the order of their nodes, so each is a mask in `threshold` until the tree is done."""
    for node in range(unsigned(search.root), unsigned(search.n_nodes)):
        if nodes.category_set[node] == UNWRITTEN_SET:
            members, end = int(nodes.threshold[node]), nodes.set_starts[search.n_sets]
            while members:
                nodes.set_categories[unsigned(end)] = count_trailing_zeros(members) - 1
                members, end = members & (members - 1), end + 1
            nodes.category_set[node], nodes.threshold[node] = search.n_sets, 0.0
            nodes.set_starts[search.n_sets + 1], search.n_sets = end, search.n_sets + 1


@inlined
def _divide_classes(
    search: np.record, scratch: VectorScratch, values: np.ndarray, node: int, start: int, n_left: int
) -> tuple[float, bool, bool]:
    """Fill in the children's class fractions. Return their squared distance, and whether each child is impure."""
    n_right, left, weight = search.n_rows - n_left, unsigned(search.n_nodes), search.weight
    left_weight, right_weight, counts_left = search.left_weight, weight - search.left_weight, n_left < n_right
    _sum_class_weights(scratch, start if counts_left else start + n_left, min(n_left, n_right))
    left_values, right_values = values[left], values[left + unsigned(1)]
    for label in range(unsigned(search.n_classes if search.n_channels < search.n_classes else 0)):
        left_values[label] = right_values[label] = 0.0
    distance, n_left_classes, n_right_classes = 0.0, 0, 0
    for channel in range(unsigned(search.n_channels)):
        label = scratch.labels[channel]
        total, counted = int(values[unsigned(node), label] * weight + 0.5), signed(scratch.class_weights[label])
        on_left, scratch.class_weights[label] = counted if counts_left else total - counted, 0
        left_value, right_value = on_left / left_weight, (total - on_left) / right_weight
        left_values[label], right_values[label] = left_value, right_value
        distance += (left_value - right_value) * (left_value - right_value)
        n_left_classes, n_right_classes = n_left_classes + (on_left > 0), n_right_classes + (on_left < total)
    return distance, n_left_classes > 1, n_right_classes > 1


@inlined
def _draw_feature(search: np.record, features: np.ndarray, position: int) -> None:
    if search.shuffles_ties or search.max_features < len(features) - LANES:
        other = unsigned(position + draw_index(search, len(features) - LANES - position))
        features[unsigned(position)], features[other] = features[other], features[unsigned(position)]


@inlined
def _search_node(search: np.record, columns: FeatureKeys, scratch: VectorScratch, start: int) -> None:
    n_usable = len(scratch.features) - LANES
    features, n_all_rows, n_columns = scratch.features, search.n_all_rows, len(columns.n_categories)
    is_row_major = len(columns.bins) == 2 and search.n_rows * MIN_ROW_MAJOR_GAP <= n_all_rows
    search.origin, search.row_stride = (n_all_rows * n_columns, n_columns) if is_row_major else (0, 1)
    search.feature_stride, search.feature, search.gain_bits, first = 1 if is_row_major else n_all_rows, LEAF, NO_GAIN, 0
    if search.n_rows == 2:  # A quarter of a full tree's splits.
        for position in range(n_usable):
            _draw_feature(search, features, position)
            if search_pair(search, columns, scratch, start, signed(features[unsigned(position)])):
                break
        return
    while first < search.max_features or (search.feature == LEAF and first < n_usable):
        end = min(first + LANES, search.max_features if first < search.max_features else n_usable)
        for position in range(first, end):
            _draw_feature(search, features, position)
        search_features(search, columns, scratch, start, first, end - first)
        first = end


@kernel
def grow_vector_nodes(
    searches: np.ndarray, data: TrainingData, columns: FeatureKeys, scratch: VectorScratch, nodes: TreeBuffers
) -> int:
    """Continue growing trees `tree` to `end_tree`, like `grow_nodes`."""
    search, targets, work, buffer_size = searches[0], data.targets[0], 0, scratch.rows.shape[1]
    while work <= MAX_WORK_PER_CALL:
        if not search.n_pending:
            if search.n_set_members > len(nodes.set_categories):
                return SET_BUFFER_FULL
            if search.n_set_members:
                _write_sets(search, nodes)
            if search.n_nodes:
                search.tree += 1
                nodes.tree_starts[search.tree - search.end_tree - 1] = search.n_nodes
            if search.tree == search.end_tree:
                return FINISHED
            _start_tree(search, data, scratch, nodes)
            continue
        search.n_pending -= 1
        pending = scratch.pending[unsigned(search.n_pending)]
        node, start, depth = signed(pending.node), signed(pending.start), signed(pending.depth)
        search.n_rows, search.weight, n_channels = pending.n_rows, pending.weight, 0
        for label in range(unsigned(search.n_classes)):
            fraction = nodes.values[unsigned(node), label]
            scratch.labels[unsigned(n_channels)], scratch.means[unsigned(n_channels)] = label, fraction
            n_channels += fraction > 0
        if not search.n_classes:
            scratch.means[0], n_channels = pending.label_sum / search.weight, 1
        search.n_channels, work = n_channels, work + search.n_rows * search.max_features
        source, output = start + (depth & 1) * buffer_size, start + (~depth & 1) * buffer_size
        _search_node(search, columns, scratch, source)
        if search.feature == LEAF:
            continue

        _write_split(search, columns, nodes, node)
        n_left, left = _partition_rows(search, columns, scratch, source, output), search.n_nodes
        n_right, left_weight, right_weight = (
            search.n_rows - n_left,
            search.left_weight,
            search.weight - search.left_weight,
        )
        if search.n_classes:
            distance, is_left_impure, is_right_impure = _divide_classes(
                search, scratch, nodes.values, node, output, n_left
            )
            left_sum = right_sum = 0
        else:
            left_mean, left_sum, is_left_impure = _summarize_targets(targets, scratch, output, n_left, left_weight)
            right_mean, right_sum, is_right_impure = _summarize_targets(
                targets, scratch, output + n_left, n_right, right_weight
            )
            nodes.values[unsigned(left), 0] = left_mean * search.target_unit
            nodes.values[unsigned(left + 1), 0] = right_mean * search.target_unit
            distance = (left_mean - right_mean) * (left_mean - right_mean)
        nodes.gain[unsigned(node)] = distance * (left_weight * right_weight / search.weight) * search.gain_unit
        _add_node(search, scratch, nodes, left, start, n_left, depth + 1, left_weight, left_sum, is_left_impure)
        _add_node(
            search,
            scratch,
            nodes,
            left + 1,
            start + n_left,
            n_right,
            depth + 1,
            right_weight,
            right_sum,
            is_right_impure,
        )
        search.n_nodes = left + 2
    return PAUSED
