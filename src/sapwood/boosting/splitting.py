"""Finding a node's best split from its histogram.

Rows with gradient sum G and hessian sum H have the structure score shrunk(G)**2 / (H + l2), where shrinking moves G
towards 0 by l1 (Chen and Guestrin 2016). A split's gain is the sum of its children's scores minus the node's. A
*cut* is a candidate split: the last bin, or the last ranked category, that goes left. Bin 0 holds missing values.
"""

from typing import NamedTuple

import numpy as np

from sapwood.boosting.gradients import pack_sums, unpack_gradient, unpack_hessian
from sapwood.boosting.histogram import subtract_histogram
from sapwood.boosting.layout import COUNTER_STRIDE, Layout
from sapwood.boosting.score_bounds import compute_score_bound
from sapwood.boosting.state import NONE, Histograms, Plan
from sapwood.runtime.intrinsics import count_trailing_zeros, stack_array
from sapwood.runtime.jit import inlined, subroutine, unsigned
from sapwood.runtime.random import draw_uniform
from sapwood.runtime.simd import (
    LANES,
    Vector,
    absolute,
    convert,
    iota,
    load,
    maximum,
    minimum,
    pack_mask,
    reduce_max,
    reduce_sum,
    reinterpret,
    splat,
    store,
    where,
)
from sapwood.runtime.simd_math import convert_to_float64
from sapwood.runtime.types import Record

# The rows of `cumsums`, a thread's scratch array: sums by bin, sums by ranked category, and each cut's score.
GRADIENT, HESSIAN, COUNT, RANKED, SCORE = 0, 1, 2, 3, 6
KEY_LANES = 16
# Categories are ranked as if each had this many more rows of zero gradient, so that rare ones are not extreme.
SMOOTHING_ROWS = 10.0
# The best subset of many categories gains from noise alone: about this many random splits' gain per category.
NOISE_GAINS_PER_CATEGORY = 0.5
# A gain below this fraction of the node's score is rounding error.
MIN_RELATIVE_GAIN = 1e-12
TIE_MARGIN = 1 - 2.0**-50  # Lowers a score by more than the rounding of a penalty can.


class Search(NamedTuple):
    """A node's totals and the penalties, in packed units."""

    gradient: float
    hessian: float
    n_rows: float
    l1: float
    l2: float
    min_rows: float
    min_hessian: float
    sufficient_rows: float  # A side with this many rows is exempt from `min_hessian`.
    direction: float
    random_fraction: float  # The position, among the allowed cuts, of the only one to try; negative to try all.


@inlined
def create_search(plan: Plan, node: Record, column_index: int, gradient: float, hessian: float) -> Search:
    settings, scales = plan.settings[0], plan.scales[plan.status[0].plane]
    return Search(
        gradient,
        hessian,
        float(node.n_rows),
        settings.l1 * scales.gradient,
        settings.l2 * scales.hessian,
        float(settings.min_leaf_rows),
        scales.min_hessian,
        settings.sufficient_rows,
        float(plan.monotone_constraints[column_index]),
        draw_uniform(~node.key, column_index) if settings.has_random_cuts else -1.0,
    )


@inlined
def compute_node_score(search: Search) -> float:
    shrunk = max(abs(search.gradient) - search.l1, 0.0)
    return shrunk * shrunk / (search.hessian + search.l2)


@inlined
def get_count_bounds(search: Search, n_missing: float, n_moved: float, is_ranked: bool) -> tuple[float, float]:
    """Return the range of cumulative counts at which a cut is allowed, if `n_moved` missing values go right."""
    min_count, max_count = search.min_rows + n_moved, search.n_rows - search.min_rows + n_moved
    # Missing values alone on the left have no threshold. Alone on the right, they have infinity.
    return min_count if is_ranked else max(min_count, n_missing + 1), max_count


@inlined
def compute_cut_score(
    search: Search,
    sums: tuple[Vector, Vector, Vector],
    moved: tuple[float, float, float],
    min_count: float,
    max_count: float,
) -> Vector:
    """Score the cuts with these cumulative `sums`, of which `moved` go right. A cut that is not allowed scores 0."""
    left_gradient, left_hessian, count = sums[0] - moved[0], sums[1] + (search.l2 - moved[1]), sums[2]
    right_gradient, right_hessian = search.gradient - left_gradient, search.hessian + 2 * search.l2 - left_hessian
    min_denominator = search.min_hessian + search.l2
    left_slack = maximum(left_hessian - min_denominator, count - (search.sufficient_rows + moved[2]))
    right_slack = maximum(right_hessian - min_denominator, search.n_rows + moved[2] - search.sufficient_rows - count)
    slack = minimum(minimum(count - min_count, max_count - count), minimum(left_slack, right_slack))
    if search.direction != 0:
        increase = left_gradient * right_hessian - right_gradient * left_hessian
        slack = minimum(slack, increase * search.direction)
    if search.l1 > 0:
        left_gradient = maximum(absolute(left_gradient) - search.l1, 0.0)
        right_gradient = maximum(absolute(right_gradient) - search.l1, 0.0)
    score = left_gradient * left_gradient * right_hessian + right_gradient * right_gradient * left_hessian
    return where(slack >= 0.0, score / (left_hessian * right_hessian), 0.0)


@inlined
def compute_smoothing(search: Search) -> float:
    return search.l2 + SMOOTHING_ROWS * search.hessian / search.n_rows


@inlined
def compute_category_penalty(scales: Record, n_present: int) -> float:
    return NOISE_GAINS_PER_CATEGORY * scales.noise_gain * max(n_present - 2, 0)


@inlined
def make_unique_keys(keys: Vector, positions: Vector) -> Vector:
    """With its position in its last 8 bits no float32 key equals another, so its rank is the count of lower keys."""
    return reinterpret(
        convert((reinterpret(keys, np.int32) & -256) | convert(positions, np.int32), np.int32), np.float32
    )


@inlined
def _unpack_column(sums: np.ndarray, node: Record, column: Record, cumsums: np.ndarray) -> None:
    plane, start = sums.size // 3, node.slot * sums.shape[2] + column.first_bin
    for offset in range(0, column.n_bins, LANES):
        packed = load(sums, start + offset, LANES)
        if node.is_wide:
            gradient = load(sums, plane + start + offset, LANES)
            hessian = load(sums, 2 * plane + start + offset, LANES)
        else:
            gradient, hessian = unpack_gradient(packed), unpack_hessian(packed)
        store(cumsums, GRADIENT * COUNTER_STRIDE + offset, convert_to_float64(gradient))
        store(cumsums, HESSIAN * COUNTER_STRIDE + offset, convert_to_float64(hessian))
        store(cumsums, COUNT * COUNTER_STRIDE + offset, convert_to_float64(packed - pack_sums(gradient, hessian, 0)))


@subroutine
def _scan_cuts(
    search: Search, cumsums: np.ndarray, first: int, n_cuts: int, missing_go_right: bool, min_score: float
) -> int:
    """Score the cuts of the sums from row `first` on. Return the best if it exceeds `min_score`, or else NONE."""
    missing_gradient = cumsums[GRADIENT, 0] if missing_go_right else 0.0
    missing_hessian = cumsums[HESSIAN, 0] if missing_go_right else 0.0
    missing_count = cumsums[COUNT, 0] if missing_go_right else 0.0
    min_count, max_count = get_count_bounds(search, cumsums[COUNT, 0], missing_count, first == RANKED)
    first_cut = 0
    if search.random_fraction >= 0:  # Narrow the allowed counts to that of one cut.
        n_below = n_not_above = splat(0, LANES)
        for cut in range(0, n_cuts, LANES):
            count = load(cumsums, (first + COUNT) * COUNTER_STRIDE + cut, LANES)
            n_below += convert(count < min_count, np.int64)
            n_not_above += convert(count <= max_count, np.int64)
        start, stop = reduce_sum(n_below), min(reduce_sum(n_not_above), n_cuts)
        if start >= stop:
            return NONE
        min_count = max_count = cumsums[first + COUNT, start + int(search.random_fraction * (stop - start))]
        while cumsums[first + COUNT, first_cut + LANES - 1] < min_count:
            first_cut += LANES
        n_cuts = first_cut + 1
    best = splat(0.0, LANES)
    for cut in range(first_cut, n_cuts, LANES):
        gradient = load(cumsums, (first + GRADIENT) * COUNTER_STRIDE + cut, LANES)
        hessian = load(cumsums, (first + HESSIAN) * COUNTER_STRIDE + cut, LANES)
        count = load(cumsums, (first + COUNT) * COUNTER_STRIDE + cut, LANES)
        score = compute_cut_score(
            search, (gradient, hessian, count), (missing_gradient, missing_hessian, missing_count), min_count, max_count
        )
        store(cumsums, SCORE * COUNTER_STRIDE + cut, score)
        best = maximum(best, score)
    if pack_mask(best > min_score) != 0:
        best_score = reduce_max(best)
        for cut in range(first_cut, n_cuts, LANES):
            matches = pack_mask(load(cumsums, SCORE * COUNTER_STRIDE + cut, LANES) == best_score)
            if matches != 0:
                return cut + count_trailing_zeros(matches)
    return NONE


@subroutine
def _rank_categories(cumsums: np.ndarray, n_bins: int, smoothing: float, order: np.ndarray) -> int:
    """Sort the node's bins by their mean gradient, in which order the best set is a cut (Fisher 1958).

    Fill `order` with them, and the RANKED rows with their cumulative sums. Return their number.
    """
    keys, present, ranks = stack_array(np.float32, 256), stack_array(np.uint8, 256), stack_array(np.uint8, 256)
    n_present, gradient, hessian, count = 0, 0.0, 0.0, 0.0
    for category in range(unsigned(n_bins)):  # Difference the cumulative sums, and list the bins that have rows.
        gradient, cumsums[GRADIENT, category] = (cumsums[GRADIENT, category], cumsums[GRADIENT, category] - gradient)
        hessian, cumsums[HESSIAN, category] = cumsums[HESSIAN, category], cumsums[HESSIAN, category] - hessian
        count, cumsums[COUNT, category] = cumsums[COUNT, category], cumsums[COUNT, category] - count
        keys[unsigned(n_present)] = cumsums[GRADIENT, category] / (cumsums[HESSIAN, category] + smoothing)
        present[unsigned(n_present)] = category
        n_present += cumsums[COUNT, category] > 0
    for start in range(0, n_present, KEY_LANES):
        store(keys, start, make_unique_keys(load(keys, start, KEY_LANES), iota(KEY_LANES) + start))
    for start in range(0, n_present, KEY_LANES):
        vector_keys, n_below = load(keys, start, KEY_LANES), splat(np.int32(0), KEY_LANES)
        for other in range(unsigned(n_present)):
            n_below += convert(vector_keys > keys[other], np.int32)
        store(ranks, start, convert(n_below, np.uint8))
    for position in range(unsigned(n_present)):
        order[ranks[position]] = present[position]
    gradient, hessian, count = 0.0, 0.0, 0.0
    for rank in range(unsigned(n_present)):
        gradient += cumsums[GRADIENT, order[rank]]
        hessian += cumsums[HESSIAN, order[rank]]
        count += cumsums[COUNT, order[rank]]
        cumsums[RANKED + GRADIENT, rank], cumsums[RANKED + HESSIAN, rank] = gradient, hessian
        cumsums[RANKED + COUNT, rank] = count
    store(cumsums, (RANKED + COUNT) * COUNTER_STRIDE + n_present, splat(count, LANES))
    return n_present


@subroutine
def record_set(best: Record, n_rows: int, counts: np.ndarray, order: np.ndarray, n_present: int, cut: int) -> None:
    """The right side is the one with missing values, or else the larger. Categories absent from the node go right."""
    low_rows = counts[cut]
    low_goes_left = 2 * low_rows <= n_rows
    for rank in range(n_present):
        if order[rank] == 0:
            low_goes_left = rank > cut
    for word in range(4):
        best.right_bins[word] = ~np.uint64(0)
    for rank in range(0 if low_goes_left else cut + 1, cut + 1 if low_goes_left else n_present):
        best.right_bins[order[rank] >> 6] ^= np.uint64(1) << np.uint64(order[rank] & 63)
    best.left_rows = int(low_rows if low_goes_left else n_rows - low_rows)


@subroutine
def record_cut(best: Record, n_rows: int, counts: np.ndarray, n_bins: int, cut: int, missing_go_right: bool) -> None:
    """If empty bins follow the cut, take the middle one. If no value was missing, missing goes to the larger side."""
    last_equal = cut
    while last_equal + 1 < n_bins and counts[last_equal + 1] == counts[cut]:
        last_equal += 1
    best.last_left_bin = last_equal if last_equal + 1 == n_bins else (cut + last_equal) >> 1
    best.left_rows = int(counts[cut] - missing_go_right * counts[0])
    for word in range(4):
        n_left = best.last_left_bin + 1 - 64 * word
        best.right_bins[word] = np.uint64(0) if n_left > 63 else ~np.uint64(0) << np.uint64(max(n_left, 0))
    if missing_go_right or (counts[0] == 0 and 2 * best.left_rows < n_rows):
        best.right_bins[0] |= np.uint64(1)


@subroutine
def search_block(
    layout: Layout, plan: Plan, histograms: Histograms, task: Record, cumsums: np.ndarray, bounds: np.ndarray
) -> None:
    """Store a candidate for each of a job's nodes: its best split among one block's columns.

    The column with the highest score bound is searched first, after which the bounds exclude most others. The lowest
    column wins a tie, so the result depends neither on that order nor on the blocks.
    """
    settings, status, job, block = plan.settings[0], plan.status[0], plan.jobs[task.job], layout.blocks[task.block]
    order = stack_array(np.uint8, 256)
    built = plan.nodes[status.first_node + job.node]
    for side in range(1 if job.sibling == NONE else 2):
        node = plan.nodes[status.first_node + (job.sibling if side else job.node)]
        best, allowed = histograms.candidates[2 * task.job + side, task.block], plan.allowed[2 * task.job + side]
        best.column, best.score, best.gain = NONE, 0.0, 0.0
        first_searched, max_bound = block.first_column, 0.0
        for index in range(block.first_column, block.end_column):
            column, bound = layout.columns[index], 0.0
            if side and plan.tree_columns[index]:
                subtract_histogram(histograms.sums, column, built, node)
            if allowed[index] and node.n_rows >= 2 * settings.min_leaf_rows:
                bound = compute_score_bound(plan, histograms.sums, node, column)
            if max_bound < bound < np.inf:
                first_searched, max_bound = index, bound
            bounds[index] = bound
        node_score = min_score = 0.0
        for position in range(block.first_column - 1, block.end_column):
            index = first_searched if position < block.first_column else position
            if bounds[index] <= min_score:
                continue
            column, bounds[index] = layout.columns[index], 0.0
            _unpack_column(histograms.sums, node, column, cumsums)
            last = column.n_bins - 1
            search = create_search(plan, node, index, cumsums[GRADIENT, last], cumsums[HESSIAN, last])
            if min_score == 0:
                node_score = compute_node_score(search)
                min_score = node_score * (1 + MIN_RELATIVE_GAIN)
            penalty, first, n_cuts, n_scans = 0.0, 0, column.n_bins, 2 if cumsums[COUNT, 0] > 0 else 1
            if column.is_categorical:
                smoothing = compute_smoothing(search)
                first, n_cuts, n_scans = RANKED, _rank_categories(cumsums, column.n_bins, smoothing, order), 1
                penalty = compute_category_penalty(plan.scales[status.plane], n_cuts)
            for scan in range(n_scans):
                cut = _scan_cuts(search, cumsums, first, n_cuts, scan == 1, (min_score + penalty) * TIE_MARGIN)
                score = 0.0 if cut == NONE else cumsums[SCORE, cut] - penalty
                if score < min_score or cut == NONE or (score == min_score and index >= best.column):
                    continue
                best.column, best.score, best.gain, min_score = index, score, score - node_score, score
                if column.is_categorical:
                    record_set(best, node.n_rows, cumsums[RANKED + COUNT], order, n_cuts, cut)
                else:
                    record_cut(best, node.n_rows, cumsums[COUNT], n_cuts, cut, scan == 1)
