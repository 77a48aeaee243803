"""Searching a feature of a sparse matrix, in time proportional to its stored entries."""

import numpy as np

from sapwood.runtime.jit import inlined, signed, subroutine, unsigned
from sapwood.runtime.simd import LANES, splat, store
from sapwood.trees.cart.columns import SparseKeys
from sapwood.trees.cart.histogram import search_sorted
from sapwood.trees.cart.sorting import KEY_SHIFT, get_position, sort_keys
from sapwood.trees.cart.state import CHANNEL, COUNT, TOTAL, UNSTORED, WEIGHT, NodeRows, Scratch

POSITION, STORED_KEY = range(2)
BINARY_SEARCH_COST = 16  # A binary search for one row costs about as much as scanning this many entries.


@subroutine
def find_stored_entries(
    search: np.record, sparse: SparseKeys, feature: int, members: np.ndarray, positions: np.ndarray, stored: np.ndarray
) -> int:
    """Fill `stored` with the feature's entries that are in the node, and return their count."""
    start, stop, n_stored = unsigned(sparse.starts[feature]), unsigned(sparse.starts[feature + 1]), unsigned(0)
    if search.n_rows * BINARY_SEARCH_COST > stop - start:
        for entry in range(start, stop):
            position = min(unsigned(positions[sparse.rows[entry]]), unsigned(search.n_rows - 1))
            stored[POSITION, n_stored], stored[STORED_KEY, n_stored] = position, sparse.keys[entry]
            n_stored += unsigned(members[position] == sparse.rows[entry])
        return signed(n_stored)
    for position in range(unsigned(search.n_rows)):
        entry, count = start, stop - start
        while count > 1:
            half = count >> unsigned(1)
            entry, count = entry + half * unsigned(sparse.rows[entry + half] <= members[position]), count - half
        stored[POSITION, n_stored], stored[STORED_KEY, n_stored] = position, sparse.keys[entry]
        n_stored += unsigned(members[position] == sparse.rows[entry])
    return signed(n_stored)


@inlined
def find_key_range(search: np.record, stored: np.ndarray, n_stored: int, default_key: int) -> tuple[int, int]:
    """Return the minimum and maximum of all the node's keys."""
    lowest = highest = default_key if n_stored < search.n_rows else signed(stored[STORED_KEY, 0])
    for index in range(unsigned(n_stored)):
        lowest, highest = min(lowest, stored[STORED_KEY, index]), max(highest, stored[STORED_KEY, index])
    return lowest, highest


@subroutine
def densify_keys(search: np.record, stored: np.ndarray, n_stored: int, default_key: int, keys: np.ndarray) -> None:
    """Write every row's key. As everywhere, the padding repeats the first row's."""
    for first in range(0, search.n_rows, LANES):
        store(keys, first, splat(np.uint32(default_key), LANES))
    for index in range(unsigned(n_stored)):
        keys[stored[POSITION, index]] = stored[STORED_KEY, index]
    store(keys, search.n_rows, splat(keys[0], LANES))


@inlined
def search_stored_entries(
    search: np.record, rows: NodeRows, scratch: Scratch, n_stored: int, default_key: int, highest: int
) -> None:
    """Sort only the stored entries and one placeholder with the default key. Subtraction gives the other rows' sums."""
    stored, stats = scratch.stored, scratch.stats
    stored[POSITION, n_stored], stored[STORED_KEY, n_stored] = 0, default_key
    entries = scratch.sorting[sort_keys(stored[STORED_KEY], n_stored + 1, highest, scratch.sorting)]
    stats[COUNT, UNSTORED] = search.n_rows - n_stored - 1
    for field in range(WEIGHT, CHANNEL + search.n_channels):
        stats[field, UNSTORED] = stats[field, TOTAL]
    for index in range(unsigned(n_stored + 1)):
        row = stored[POSITION, get_position(entries[index])]
        entries[index] = entries[index] >> KEY_SHIFT << KEY_SHIFT | unsigned(row)
        stats[WEIGHT, UNSTORED] -= rows.addends[WEIGHT, row]
        for field in range(CHANNEL, CHANNEL + search.n_targets):
            stats[field + rows.channels[row] * (search.n_channels > 1), UNSTORED] -= rows.addends[field, row]
    search_sorted(search, rows, entries, n_stored + 1, default_key, stats, scratch.histogram[0])
