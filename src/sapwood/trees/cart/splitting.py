"""Finding one feature's best split of a node, and partitioning the node's rows by the best split of all."""

import numpy as np

from sapwood.runtime.intrinsics import stack_array
from sapwood.runtime.jit import boolean, inlined, signed, subroutine, unsigned
from sapwood.runtime.simd import (
    LANES,
    Vector,
    convert,
    gather,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    reduce_sum,
    splat,
    store,
    where,
)
from sapwood.trees.cart.categorical import (
    LEFT,
    RIGHT,
    draw_integer,
    record_best_set,
    search_categories,
    sort_categories,
)
from sapwood.trees.cart.columns import MISSING_KEY, FeatureKeys
from sapwood.trees.cart.criteria import search_medians, update_best_split
from sapwood.trees.cart.histogram import (
    accumulate_by_key,
    accumulate_by_row,
    accumulate_histogram,
    accumulate_one_channel,
    accumulate_squares,
    clear_histogram,
    copy_missing_sums,
    fill_histogram,
    list_occupied,
    search_sorted,
)
from sapwood.trees.cart.sorting import sort_keys
from sapwood.trees.cart.state import (
    BYTE_KEYS,
    CHANNEL,
    OCCUPIED,
    RANK,
    RECODED,
    SCORE,
    TOTAL,
    WEIGHT,
    Criterion,
    NodeRows,
    Scratch,
)

NO_KEY = 2**32 - 1
MAX_KEYS_BY_KEY = 5
MAX_ROWS_BY_ROW = 24
MIN_ROWS_TO_SORT = 64
MAX_SCREENED_ROWS = 16
MAX_SCREENED_KEYS = MAX_SCREENED_ROWS * LANES


@subroutine
def screen_gains(search: np.record, rows: NodeRows, keys: np.ndarray, stats: np.ndarray, gains: np.ndarray) -> None:
    """Find the best Gini or squared-error gain of each lane of `keys[row, lane]`, or infinity if it has missing values.

    Most nodes of a full tree are tiny. Screening eight features at once shows which of them are worth a search.
    """
    n_rows, weights, weight = unsigned(search.n_rows), rows.addends[WEIGHT], stats[WEIGHT, TOTAL]
    addends, squares = stack_array(np.float64, MAX_SCREENED_ROWS), stack_array(np.float64, MAX_SCREENED_KEYS)
    cuts = stack_array(np.float64, MAX_SCREENED_KEYS)  # Without mask registers, a mask must be as wide as its operand.
    best, lowest = splat(-np.inf, LANES), load(keys, 0, LANES)
    highest = lowest
    for row in range(search.n_rows):
        vector = load(keys, row * LANES, LANES)
        lowest, highest = minimum(vector, lowest), maximum(vector, highest)
        store(squares, row * LANES, splat(0.0, LANES))
        store(cuts, row * LANES, convert(vector, np.float64))
    for channel in range(search.n_channels):
        by_class = search.n_classes > 0 and search.n_channels > 1
        total = stats[CHANNEL + channel, TOTAL] / weight
        source = rows.addends[CHANNEL if by_class else CHANNEL + channel]
        for row in range(n_rows):
            addends[row] = source[row] * ((rows.channels[row] == channel) | (not by_class)) - weights[row] * total
        for candidate in range(search.n_rows):
            cut, excess = load(cuts, candidate * LANES, LANES), splat(0.0, LANES)
            if channel + 1 < search.n_channels:
                for row in range(n_rows):
                    excess += where(load(cuts, row * unsigned(LANES), LANES) <= cut, splat(addends[row], LANES), 0.0)
                store(squares, candidate * LANES, load(squares, candidate * LANES, LANES) + excess * excess)
                continue
            count = left = splat(0.0, LANES)
            for row in range(n_rows):
                is_left = load(cuts, row * unsigned(LANES), LANES) <= cut
                excess += where(is_left, splat(addends[row], LANES), 0.0)
                count += where(is_left, splat(1.0, LANES), 0.0)
                left += where(is_left, splat(weights[row], LANES), 0.0)
            is_allowed = (minimum(count, search.n_rows - count) >= search.min_leaf) & (
                minimum(left, weight - left) >= search.min_weight
            )
            gain = (load(squares, candidate * LANES, LANES) + excess * excess) / (left * (weight - left))
            best = where(is_allowed, maximum(gain, best), best)
    store(gains, 0, where((lowest == MISSING_KEY) & (highest != MISSING_KEY), np.inf, best * (weight * search.scale)))


@inlined
def gather_keys(columns: FeatureKeys, start: int | np.int64, offsets: np.ndarray, first: int) -> Vector:
    if len(columns.bins):
        return convert(gather(columns.bins.reshape(-1)[start:], offsets, first, LANES), np.uint32)
    return gather(columns.ranks.reshape(-1)[start:], offsets, first, LANES)


@inlined
def read_keys(
    search: np.record, columns: FeatureKeys, start: int, offsets: np.ndarray, keys: np.ndarray
) -> tuple[int, int]:
    """Gather the keys at `start + offsets`, and return their minimum and maximum."""
    lowest, highest, n_rows = splat(np.uint32(NO_KEY), LANES), splat(np.uint32(0), LANES), search.n_rows
    is_copied = len(columns.bins) > 0 and n_rows > MAX_ROWS_BY_ROW
    if is_copied:  # Inserting bytes into a vector one by one is slower than this.
        bins = columns.bins.reshape(-1)[start:]
        for first in range(unsigned(0), unsigned(n_rows), unsigned(LANES)):
            for row in range(first, first + unsigned(LANES)):
                keys[row] = bins[offsets[row]]
    for first in range(0, n_rows, LANES):
        if is_copied:
            vector = load(keys, first, LANES)
        else:
            vector = gather_keys(columns, start, offsets, first)
            store(keys, first, vector)
        lowest, highest = minimum(vector, lowest), maximum(vector, highest)
    return signed(reduce_min(lowest)), signed(reduce_max(highest))


@inlined
def find_next_key(search: np.record, keys: np.ndarray, key: int) -> int:
    """Return the lowest of the node's keys above `key`, or NO_KEY."""
    lowest = splat(np.uint32(NO_KEY), LANES)
    for first in range(0, search.n_rows, LANES):
        vector = load(keys, first, LANES)
        lowest = minimum(where(vector > key, vector, NO_KEY), lowest)
    return signed(reduce_min(lowest))


@inlined
def sum_weight_up_to(search: np.record, rows: NodeRows, keys: np.ndarray, key: int) -> float:
    total = splat(0.0, LANES)
    for first in range(0, search.n_rows, LANES):
        total += where(load(keys, first, LANES) <= key, load(rows.addends[WEIGHT], first, LANES), 0.0)
    return reduce_sum(total)


@inlined
def _apply_cut(search: np.record, keys: np.ndarray, cut: int, sides: np.ndarray) -> None:
    for first in range(0, search.n_rows, LANES):
        vector = load(keys, first, LANES)
        store(sides, first, where(vector > cut, RIGHT, minimum(vector, LEFT)))


@inlined
def search_feature(
    search: np.record,
    rows: NodeRows,
    scratch: Scratch,
    keys: np.ndarray,
    lowest: int,
    highest: int,
    is_categorical: bool,
) -> None:
    """Update the best split if this feature has a better one. Its keys must not all be equal."""
    stats, histogram, categories, n_rows = scratch.stats, scratch.histogram, scratch.categories, search.n_rows
    by_medians, recoded = search.criterion == Criterion.ABSOLUTE_ERROR.value, scratch.keys[RECODED]
    gain_before, n_categories, random_cut, true_highest = search.gain, 0, 0, highest
    if is_categorical:
        fill_histogram(search, rows, keys, histogram, scratch.is_occupied)
        n_categories = list_occupied(scratch.is_occupied, lowest, highest, categories[OCCUPIED])
        if by_medians:  # Categories become numeric keys, in order of their means.
            sort_categories(search, histogram, signed(0), categories, n_categories, stats[SCORE])
            for row in range(n_rows + LANES):
                recoded[row] = categories[RANK, keys[row if row < n_rows else 0]]
            keys, lowest, highest = recoded, 1, n_categories
        else:
            search_categories(search, rows, scratch, keys, n_categories)
        clear_histogram(search, histogram, categories[OCCUPIED], n_categories)
        if not by_medians:
            return
    has_missing = lowest == MISSING_KEY
    if search.is_random:
        first_cut = find_next_key(search, keys, MISSING_KEY) if has_missing else lowest
        random_cut = first_cut + draw_integer(search, highest - first_cut)
        _apply_cut(search, keys, random_cut, recoded)
        keys, lowest, highest = recoded, min(lowest, LEFT), RIGHT

    if by_medians or (highest >= BYTE_KEYS and n_rows >= MIN_ROWS_TO_SORT):
        entries = scratch.sorting[sort_keys(keys, n_rows, highest, scratch.sorting)]
        if by_medians:
            search_medians(search, rows, entries, stats, scratch.links, scratch.costs)
        else:
            search_sorted(search, rows, entries, n_rows, highest, stats, histogram[0])
    else:
        n_candidates = highest - lowest + has_missing
        are_squares = search.n_channels > 1 and search.criterion <= Criterion.GINI.value and not has_missing
        is_small = n_rows <= (LANES if are_squares else MAX_ROWS_BY_ROW)
        if n_candidates <= MAX_KEYS_BY_KEY and search.n_channels == 1 and n_rows > LANES:
            accumulate_by_key(search, rows, keys, lowest, n_candidates, stats)
        elif is_small or highest >= BYTE_KEYS:
            n_candidates, are_squares = n_rows, False
            accumulate_by_row(search, rows, keys, stats)
        elif search.n_channels == 1:
            n_candidates = accumulate_one_channel(search, rows, keys, highest, histogram, scratch.is_occupied, stats)
        else:
            fill_histogram(search, rows, keys, histogram, scratch.is_occupied)
            n_candidates = list_occupied(scratch.is_occupied, lowest, highest, categories[OCCUPIED])
            if are_squares:
                accumulate_squares(search, histogram, categories[OCCUPIED], n_candidates, stats)
            else:
                accumulate_histogram(search, histogram, categories[OCCUPIED], n_candidates, stats)
                clear_histogram(search, histogram, categories[OCCUPIED], n_candidates)
        if has_missing:
            copy_missing_sums(search, stats)
        update_best_split(search, stats, n_candidates, has_missing, are_squares)

    if search.gain > gain_before:
        if search.is_random:
            search.key = random_cut if search.key == LEFT else true_highest
        if is_categorical:
            record_best_set(search, categories, n_categories, boolean(False))


@inlined
def partition_rows(
    search: np.record, scratch: Scratch, start: int, keys: np.ndarray, first: int, last: int, buffer: np.ndarray
) -> int:
    """Stably move the rows with keys from `first` to `last` to the front. Return their count."""
    members, member_buffer, weights = scratch.rows[start:], scratch.keys[RECODED], scratch.payload[0][start:]
    n_left = n_right = unsigned(0)
    for target in range(search.n_targets):
        values, n_left, n_right = scratch.payload[1 + target][start:], unsigned(0), unsigned(0)
        for position in range(unsigned(search.n_rows)):
            is_left = unsigned(unsigned(keys[position] - first) <= unsigned(last - first))
            values[n_left] = buffer[0, n_right] = values[position]
            if target == 0:
                members[n_left] = member_buffer[n_right] = members[position]
                weights[n_left] = buffer[1, n_right] = weights[position]
            n_left, n_right = n_left + is_left, n_right + (is_left ^ unsigned(1))
        for position in range(n_right):
            values[n_left + position] = buffer[0, position]
            if target == 0:
                members[n_left + position], weights[n_left + position] = member_buffer[position], buffer[1, position]
    return signed(n_left)
