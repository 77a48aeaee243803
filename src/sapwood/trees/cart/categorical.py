"""Splitting a feature's categories into two sets. Missing values count as one more category.

With one channel, the best set is a prefix of the categories in order of their means (Fisher 1958; Breiman et al. 1984).
With more there is no such order: all subsets of a few categories are tried, and otherwise the orders of
the channels with the most weight.
"""

import numpy as np

from sapwood.runtime.intrinsics import count_trailing_zeros
from sapwood.runtime.jit import boolean, inlined, signed, subroutine
from sapwood.runtime.random import draw_uniform
from sapwood.trees.cart.criteria import update_best_split
from sapwood.trees.cart.histogram import accumulate_histogram
from sapwood.trees.cart.sorting import sort_by_value
from sapwood.trees.cart.state import (
    BEST_SET,
    CHANNEL,
    FIRST_ROW,
    KEY,
    OCCUPIED,
    ORDER,
    RANK,
    SCORE,
    SIDE,
    TOTAL,
    WEIGHT,
    Criterion,
    NodeRows,
    Scratch,
)

MAX_ENUMERATED_CATEGORIES = 9
MAX_ENUMERATED_CATEGORIES_IN_FOREST = 5
MAX_ORDERS = 32  # Each order costs categories x channels, so trying all of them would be quadratic in the classes.
MIN_BINS_PER_ROW = 4
BOUND_MARGIN = 1e-9  # Covers the rounding error of the expanded square.
LEFT, RIGHT = 1, 2


@inlined
def draw_integer(search: np.record, limit: int) -> int:
    """Return the tree's next random integer below `limit`."""
    search.n_random += 1
    return int(draw_uniform(search.seed, (search.tree << 40) + search.n_random) * limit)


@subroutine
def sort_categories(
    search: np.record, histogram: np.ndarray, channel: int, categories: np.ndarray, n_categories: int, means: np.ndarray
) -> None:
    for position in range(n_categories):
        category = categories[ORDER, position] = categories[OCCUPIED, position]
        if search.is_random:
            means[position] = draw_integer(search, 1 << 30)
        else:
            means[position] = histogram[category, CHANNEL + channel] / histogram[category, WEIGHT]
    sort_by_value(means, categories[ORDER], n_categories)
    for position in range(n_categories):
        categories[RANK, categories[ORDER, position]] = position + 1


@subroutine
def record_best_set(search: np.record, categories: np.ndarray, n_categories: int, is_enumerated: bool) -> None:
    """Record each category's side in the best split, whose key is a rank or a bit mask."""
    search.n_best_categories = n_categories
    for position in range(n_categories):
        category = categories[BEST_SET, position] = categories[OCCUPIED, position]
        is_left = search.key >> position & 1 == 1 if is_enumerated else categories[RANK, category] <= search.key
        categories[SIDE, category] = LEFT if is_left else RIGHT


@inlined
def _accumulate_subsets(
    search: np.record, histogram: np.ndarray, keys: np.ndarray, n_sets: int, stats: np.ndarray
) -> None:
    for field in range(CHANNEL + search.n_channels):
        stats[field, 0] = 0.0
        for mask in range(1, n_sets):
            stats[field, mask] = stats[field, mask & (mask - 1)] + histogram[keys[count_trailing_zeros(mask)], field]
    for mask in range(n_sets):
        stats[KEY, mask] = mask


@inlined
def _is_heavy_channel(search: np.record, stats: np.ndarray, channel: int) -> bool:
    """Return whether a channel is one of the MAX_ORDERS with the largest totals. In a tie the first wins."""
    total, rank = stats[CHANNEL + channel, TOTAL], 0
    for other in range(search.n_channels):
        other_total = stats[CHANNEL + other, TOTAL]
        rank += (other_total > total) | ((other_total == total) & (other < channel))
        if rank == MAX_ORDERS:
            return False
    return True


@subroutine
def _link_rows(n_rows: int, keys: np.ndarray, categories: np.ndarray, n_categories: int, next_rows: np.ndarray) -> None:
    """Put each category's rows in a linked list, which starts at its FIRST_ROW and ends at `n_rows`."""
    for position in range(n_categories):
        categories[FIRST_ROW, categories[OCCUPIED, position]] = n_rows
    for row in range(n_rows):
        next_rows[row], categories[FIRST_ROW, keys[row]] = categories[FIRST_ROW, keys[row]], row


@subroutine
def _can_improve_gini(search: np.record, rows: NodeRows, scratch: Scratch, n_candidates: int) -> bool:
    """Return False if no prefix of the categories' ORDER can beat the best split. It takes one step per row."""
    stats, categories, next_rows = scratch.stats, scratch.categories, scratch.sorting[0]
    weight, left, left_squares, products, total_squares = stats[WEIGHT, TOTAL], 0.0, 0.0, 0.0, 0.0
    for field in range(CHANNEL, CHANNEL + search.n_channels):  # The first candidate holds each class's left weight.
        stats[field, 0], total_squares = 0.0, total_squares + stats[field, TOTAL] ** 2
    for position in range(n_candidates):
        row = signed(categories[FIRST_ROW, categories[ORDER, position]])
        while row < search.n_rows:
            field, addend = CHANNEL + signed(rows.channels[row]), rows.addends[WEIGHT, row]
            left_squares += addend * (2 * stats[field, 0] + addend)
            stats[field, 0] += addend
            left, products, row = left + addend, products + addend * stats[field, TOTAL], signed(next_rows[row])
        squares = (weight * weight * left_squares + left * left * total_squares) * (1 + BOUND_MARGIN)
        if (squares - 2 * weight * left * products) * search.scale >= search.gain * left * (weight - left) * weight:
            return True
    return False


@subroutine
def search_categories(search: np.record, rows: NodeRows, scratch: Scratch, keys: np.ndarray, n_categories: int) -> None:
    histogram, categories, stats = scratch.histogram, scratch.categories, scratch.stats
    max_enumerated = MAX_ENUMERATED_CATEGORIES if search.is_exhaustive else MAX_ENUMERATED_CATEGORIES_IN_FOREST
    has_no_order = search.n_channels > 1 or (search.is_exhaustive and search.min_leaf > 1)
    is_enumerated = has_no_order and n_categories <= max_enumerated and not search.is_random
    n_orders = search.n_channels if search.is_exhaustive and not is_enumerated and not search.is_random else 1
    first_channel = 0 if search.is_exhaustive else draw_integer(search, search.n_channels)
    # With many classes the histogram is mostly zeros, so a pass over the rows is the faster way to reject an order.
    is_screened = n_orders > MAX_ORDERS and search.criterion == Criterion.GINI.value and search.n_targets == 1
    is_screened = is_screened and MIN_BINS_PER_ROW * search.n_rows <= n_categories * search.n_channels
    if is_screened:
        _link_rows(search.n_rows, keys, categories, n_categories, scratch.sorting[0])
    for channel in range(first_channel, first_channel + n_orders):
        if n_orders > MAX_ORDERS and search.n_classes and not _is_heavy_channel(search, stats, channel):
            continue
        if is_enumerated:
            n_candidates = 1 << (n_categories - 1)
            _accumulate_subsets(search, histogram, categories[OCCUPIED], n_candidates, stats)
        else:
            n_candidates = 1 + draw_integer(search, n_categories - 1) if search.is_random else n_categories - 1
            sort_categories(search, histogram, channel, categories, n_categories, stats[SCORE])
            if is_screened and not _can_improve_gini(search, rows, scratch, n_candidates):
                continue
            accumulate_histogram(search, histogram, categories[ORDER], n_candidates, stats)
            for position in range(n_candidates):  # A key of 0 is no candidate.
                stats[KEY, position] = 0 if search.is_random and position + 1 < n_candidates else position + 1
        gain_before = search.gain
        update_best_split(search, stats, n_candidates, boolean(False), boolean(False))
        if search.gain > gain_before:
            record_best_set(search, categories, n_categories, is_enumerated)
