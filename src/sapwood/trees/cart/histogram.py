"""Summing a node's rows: in total, and for each candidate split of a feature.

The `accumulate` functions give the same sums. Each is the fastest for some nodes.
"""

import numpy as np

from sapwood.runtime.intrinsics import count_trailing_zeros, stack_array
from sapwood.runtime.jit import boolean, inlined, signed, subroutine, unsigned
from sapwood.runtime.simd import (
    LANES,
    Vector,
    absolute,
    convert,
    extract_lane,
    iota,
    load,
    maximum,
    pack_mask,
    reduce_max,
    reduce_sum,
    splat,
    store,
    where,
)
from sapwood.trees.cart.columns import MISSING_KEY
from sapwood.trees.cart.criteria import ROUNDING, update_best_split
from sapwood.trees.cart.sorting import get_key, get_position
from sapwood.trees.cart.state import (
    BYTE_KEYS,
    CHANNEL,
    COUNT,
    KEY,
    MISSING,
    TOTAL,
    UNSTORED,
    WEIGHT,
    Criterion,
    NodeRows,
)

BITS_PER_NAT = float(1 / np.log(2))


@inlined
def read_weights(search: np.record, weights: np.ndarray, rows: NodeRows) -> float:
    total, stride = splat(0.0, LANES), rows.addends.shape[1]
    for first in range(0, search.n_rows, LANES):
        is_valid = iota(LANES) < search.n_rows - first
        weight = where(is_valid, load(weights, first, LANES), 0.0)
        store(rows.addends, COUNT * stride + first, where(is_valid, splat(1.0, LANES), 0.0))
        store(rows.addends, WEIGHT * stride + first, weight)
        total += weight
    return reduce_sum(total)


@inlined
def summarize_targets(
    search: np.record, payload: np.ndarray, start: int, rows: NodeRows, stats: np.ndarray, means: np.ndarray
) -> bool:
    """Fill in `means`, and return whether the targets differ. Sums are centered, so a large offset loses nothing."""
    weights, is_poisson = rows.addends[WEIGHT], search.criterion == Criterion.POISSON.value
    max_offset = error = 0.0
    for target in range(search.n_targets):
        values, addends = payload[1 + target][start:], rows.addends[CHANNEL + target]
        origin, total, max_offsets = values[0], splat(0.0, LANES), splat(0.0, LANES)
        for first in range(0, search.n_rows, LANES):
            weight = load(weights, first, LANES)
            offset = where(weight > 0.0, load(values, first, LANES) - origin, 0.0)
            store(addends, first, offset)
            total, max_offsets = total + offset * weight, maximum(absolute(offset), max_offsets)
        shift = reduce_sum(total) / stats[WEIGHT, TOTAL]
        means[target], max_offset = origin + shift, max(max_offset, reduce_max(max_offsets))
        center, total, squares = -origin if is_poisson else shift, splat(0.0, LANES), splat(0.0, LANES)
        for first in range(0, search.n_rows, LANES):
            deviation = load(addends, first, LANES) - center
            addend = deviation * load(weights, first, LANES)
            store(addends, first, addend)
            total, squares = total + addend, squares + addend * deviation
        stats[CHANNEL + target, TOTAL] = reduce_sum(total)
        error += reduce_sum(total if is_poisson else squares)
    search.n_channels = search.n_targets
    search.scale = 2.0 if search.criterion == Criterion.GINI.value else 1 / search.n_targets
    search.tolerance = error * search.scale * ROUNDING
    search.max_gain = np.inf if is_poisson else error * search.scale
    return max_offset > 0


@inlined
def summarize_classes(
    search: np.record,
    classes: np.ndarray,
    rows: NodeRows,
    stats: np.ndarray,
    class_channels: np.ndarray,
    fractions: np.ndarray,
) -> bool:
    """Fill in `fractions`, and return whether the classes differ. Only the classes that are present get channels."""
    weight, n_present, impurity = stats[WEIGHT, TOTAL], 0, 1.0
    for label in range(search.n_classes):
        fractions[label] = 0.0
    for row in range(unsigned(search.n_rows)):
        rows.channels[row] = int(classes[row])
        fractions[rows.channels[row]] += rows.addends[WEIGHT, row]
    for label in range(unsigned(search.n_classes)):
        class_channels[label], stats[CHANNEL + n_present, TOTAL] = n_present, fractions[label]
        n_present += fractions[label] > 0
        fractions[label] = min(fractions[label] / weight, 1.0)
        impurity -= fractions[label] * fractions[label]
    is_gini = search.criterion == Criterion.GINI.value
    needs_one_channel = is_gini and n_present == 2
    for row in range(unsigned(search.n_rows)):
        channel = rows.channels[row] = class_channels[rows.channels[row]]
        rows.addends[CHANNEL, row] = rows.addends[WEIGHT, row] * ((channel == 0) | (not needs_one_channel))
    store(rows.addends[CHANNEL], search.n_rows, splat(0.0, LANES))
    search.n_channels = 1 if needs_one_channel else n_present
    search.scale = BITS_PER_NAT if search.criterion == Criterion.ENTROPY.value else 2.0 if needs_one_channel else 1.0
    search.tolerance, search.max_gain = weight * ROUNDING, weight * impurity if is_gini else np.inf
    return n_present > 1


@inlined
def pack_addends(search: np.record, rows: NodeRows) -> None:
    for row in range(unsigned(search.n_rows)):
        rows.packed[row, COUNT], rows.packed[row, WEIGHT] = 1.0, rows.addends[WEIGHT, row]
        rows.packed[row, CHANNEL] = rows.addends[CHANNEL, row]


@inlined
def accumulate_by_row(search: np.record, rows: NodeRows, keys: np.ndarray, stats: np.ndarray) -> None:
    """For a few rows: each one's key is a candidate, and every row is compared with all of them at once."""
    addends, stride = rows.addends, stats.shape[1]
    for first in range(0, search.n_rows, LANES):
        candidates = convert(load(keys, first, LANES), np.float64)
        count = weight = channel = splat(0.0, LANES)
        for row in range(unsigned(search.n_rows)):
            is_left = candidates >= keys[row]
            count += where(is_left, splat(1.0, LANES), 0.0)
            weight += where(is_left, splat(addends[WEIGHT, row], LANES), 0.0)
            channel += where(is_left, splat(addends[CHANNEL, row], LANES), 0.0)
        store(stats[KEY], first, candidates)
        store(stats, COUNT * stride + first, count)
        store(stats, WEIGHT * stride + first, weight)
        store(stats, CHANNEL * stride + first, channel)
        if search.n_channels == 1:
            continue
        for field in range(CHANNEL, CHANNEL + search.n_channels):
            store(stats, field * stride + first, splat(0.0, LANES))
        for field in range(CHANNEL, CHANNEL + search.n_targets):
            for row in range(unsigned(search.n_rows)):
                index = (field + rows.channels[row]) * stride + first
                added = where(candidates >= keys[row], splat(addends[unsigned(field), row], LANES), 0.0)
                store(stats, index, load(stats, index, LANES) + added)


@inlined
def accumulate_by_key(
    search: np.record, rows: NodeRows, keys: np.ndarray, lowest: int, n_keys: int, stats: np.ndarray
) -> None:
    """For a few keys and one channel. A histogram would serialize its updates on the same few bins."""
    addends, stride = rows.addends, rows.addends.shape[1]
    for candidate in range(n_keys):
        count = weight = channel = splat(0.0, LANES)
        for first in range(0, search.n_rows, LANES):
            is_left = load(keys, first, LANES) <= lowest + candidate
            count = where(is_left, count + load(addends, COUNT * stride + first, LANES), count)
            weight = where(is_left, weight + load(addends, WEIGHT * stride + first, LANES), weight)
            channel = where(is_left, channel + load(addends, CHANNEL * stride + first, LANES), channel)
        stats[KEY, candidate], stats[COUNT, candidate] = lowest + candidate, reduce_sum(count)
        stats[WEIGHT, candidate], stats[CHANNEL, candidate] = reduce_sum(weight), reduce_sum(channel)


@inlined
def accumulate_one_channel(
    search: np.record,
    rows: NodeRows,
    keys: np.ndarray,
    highest: int,
    bins: np.ndarray,
    is_occupied: np.ndarray,
    stats: np.ndarray,
) -> int:
    """The common case: fill a histogram, then scan and clear its occupied bins in one pass. Return their count."""
    for row in range(search.n_rows):
        key = keys[unsigned(row)]
        store(bins, 4 * key, load(bins, 4 * key, 4) + load(rows.packed, 4 * row, 4))
        is_occupied[key] = True
    candidate, sums, candidate_keys = unsigned(0), splat(0.0, 4), stats[KEY]
    for first in range(0, highest + 1, 64):
        flags = pack_mask(load(is_occupied, first, 64) != 0)
        store(is_occupied, first, splat(np.uint8(0), 64))
        while flags:
            occupied = first + count_trailing_zeros(flags)
            sums += load(bins, 4 * occupied, 4)
            store(bins, 4 * occupied, splat(0.0, 4))
            stats[COUNT, candidate], stats[WEIGHT, candidate] = extract_lane(sums, COUNT), extract_lane(sums, WEIGHT)
            stats[CHANNEL, candidate], candidate_keys[candidate] = extract_lane(sums, CHANNEL), occupied
            candidate, flags = candidate + unsigned(1), flags & (flags - 1)
    return signed(candidate)


@subroutine
def fill_histogram(
    search: np.record, rows: NodeRows, keys: np.ndarray, histogram: np.ndarray, is_occupied: np.ndarray
) -> None:
    width = histogram.shape[1]
    if search.n_channels == 1:
        for row in range(search.n_rows):
            key = keys[unsigned(row)]
            store(histogram, key * width, load(histogram, key * width, 4) + load(rows.packed, 4 * row, 4))
            is_occupied[key] = True
        return
    for row in range(search.n_rows):
        key = keys[unsigned(row)]
        store(histogram, key * width, load(histogram, key * width, 2) + load(rows.packed, 4 * row, 2))
        histogram[key, unsigned(CHANNEL + rows.channels[unsigned(row)])] += rows.packed[unsigned(row), CHANNEL]
        is_occupied[key] = True
    for field in range(CHANNEL + 1, CHANNEL + search.n_targets):
        for row in range(search.n_rows):
            histogram[keys[row], field] += rows.addends[field, row]


@inlined
def list_occupied(is_occupied: np.ndarray, lowest: int, highest: int, occupied: np.ndarray) -> int:
    """List a histogram's occupied keys in order, and clear their flags. Return their count."""
    n_occupied = 0
    for first in range(lowest & ~63, highest + 1, 64):
        flags = pack_mask(load(is_occupied, first, 64) != 0)
        store(is_occupied, first, splat(np.uint8(0), 64))
        while flags:
            occupied[unsigned(n_occupied)] = first + count_trailing_zeros(flags)
            n_occupied, flags = n_occupied + 1, flags & (flags - 1)
    return n_occupied


@subroutine
def accumulate_histogram(
    search: np.record, histogram: np.ndarray, order: np.ndarray, n_keys: int, stats: np.ndarray
) -> None:
    """For byte keys and for categories: compute the prefix sums of a histogram's bins in `order`."""
    count = weight = channel = 0.0
    keys = stats[KEY]
    for candidate in range(unsigned(n_keys)):
        key = order[candidate]
        count, weight = count + histogram[key, COUNT], weight + histogram[key, WEIGHT]
        channel += histogram[key, CHANNEL]
        stats[COUNT, candidate], stats[WEIGHT, candidate], stats[CHANNEL, candidate] = count, weight, channel
        keys[candidate] = key
    for field in range(unsigned(CHANNEL + 1), unsigned(CHANNEL + search.n_channels)):
        channel = 0.0
        for candidate in range(unsigned(n_keys)):
            channel += histogram[order[candidate], field]
            stats[field, candidate] = channel


@inlined
def _load_field_means(search: np.record, stats: np.ndarray, first: int) -> Vector:
    """Return each field's total divided by the node's weight, for the fields from `first` on."""
    totals = stack_array(np.float64, LANES)
    for index in range(LANES):
        totals[index] = stats[first + index, TOTAL] if first + index < CHANNEL + search.n_channels else 0.0
    return load(totals, 0, LANES) / stats[WEIGHT, TOTAL]


@inlined
def accumulate_squares(
    search: np.record, histogram: np.ndarray, order: np.ndarray, n_keys: int, stats: np.ndarray
) -> None:
    """For several channels: scan and clear whole bins, and keep only the sum of the channels' squared excesses."""
    width, keys = histogram.shape[1], stats[KEY]
    counts, weights, squares = stats[COUNT], stats[WEIGHT], stats[CHANNEL]
    sums, fractions = splat(0.0, LANES), _load_field_means(search, stats, 0)
    for candidate in range(unsigned(n_keys)):
        sums += load(histogram, order[candidate] * width, LANES)
        store(histogram, order[candidate] * width, splat(0.0, LANES))
        weight = extract_lane(sums, WEIGHT)
        counts[candidate], weights[candidate], keys[candidate] = extract_lane(sums, COUNT), weight, order[candidate]
        excess = where(iota(LANES) >= CHANNEL, sums - fractions * weight, 0.0)
        squares[candidate] = reduce_sum(excess * excess)
    for first in range(LANES, CHANNEL + search.n_channels, LANES):
        sums, fractions = splat(0.0, LANES), _load_field_means(search, stats, first)
        for candidate in range(unsigned(n_keys)):
            sums += load(histogram, order[candidate] * width + first, LANES)
            store(histogram, order[candidate] * width + first, splat(0.0, LANES))
            excess = sums - fractions * weights[candidate]
            squares[candidate] += reduce_sum(excess * excess)


@inlined
def clear_histogram(search: np.record, histogram: np.ndarray, keys: np.ndarray, n_keys: int) -> None:
    for first in range(0, CHANNEL + search.n_channels, 4):
        for position in range(unsigned(n_keys)):
            store(histogram, keys[position] * histogram.shape[1] + first, splat(0.0, 4))


@inlined
def copy_missing_sums(search: np.record, stats: np.ndarray) -> None:
    """Copy the candidate that sends only missing values left to the MISSING column. There must be one."""
    candidate = 0
    while stats[KEY, candidate] != MISSING_KEY:
        candidate += 1
    for field in range(CHANNEL + search.n_channels):
        stats[field, MISSING] = stats[field, candidate]


@subroutine
def search_sorted(
    search: np.record,
    rows: NodeRows,
    entries: np.ndarray,
    n_entries: int,
    default_key: int,
    stats: np.ndarray,
    sums: np.ndarray,
) -> None:
    """For many keys: scan the sorted rows, and score `stats` whenever it fills. `sums` starts and ends as 0.

    Rows that have no entry have `default_key`, and their sums are in the UNSTORED column.
    """
    n_rows, has_missing, keys = unsigned(n_entries), get_key(entries[0]) == MISSING_KEY, stats[KEY]
    entries[n_rows] = ~unsigned(0)
    position, weight, channel = unsigned(0), 0.0, 0.0
    while position < n_rows:
        is_first, candidate = position == 0, unsigned(0)
        while position < n_rows and candidate < BYTE_KEYS:
            row, key = get_position(entries[position]), get_key(entries[position])
            position += unsigned(1)
            weight, channel = weight + rows.packed[row, WEIGHT], channel + rows.packed[row, CHANNEL]
            keys[candidate], stats[COUNT, candidate] = key, signed(position)
            stats[WEIGHT, candidate], stats[CHANNEL, candidate] = weight, channel
            if search.n_channels > 1:
                for field in range(CHANNEL, CHANNEL + search.n_targets):
                    sums[unsigned(field + rows.channels[row])] += rows.addends[unsigned(field), row]
                for field in range(CHANNEL, CHANNEL + search.n_channels):
                    stats[unsigned(field), candidate] = sums[unsigned(field)]
            candidate += unsigned(get_key(entries[position]) != key)
        for field in range(CHANNEL + search.n_channels if n_entries < search.n_rows else 0):
            for first in range(0, signed(candidate), LANES):
                left_sums = load(stats[field], first, LANES)
                is_above = load(keys, first, LANES) >= default_key
                store(stats[field], first, where(is_above, left_sums + stats[field, UNSTORED], left_sums))
        if has_missing and is_first:
            copy_missing_sums(search, stats)
        update_best_split(search, stats, signed(candidate), has_missing, boolean(False))
    for field in range(CHANNEL + search.n_channels):
        sums[field] = 0.0
