"""The records and arrays that the grower's kernels share.

A node's rows are summarized by *channels*: sums that a split divides between its children. There is one per target, or
per class in the node. Under Gini two classes need only one, which is the fast case.

A feature is searched in two steps. First `histogram` fills `stats[field, candidate]` with the sums of the rows that
each candidate split sends left, which are those whose key is at most its own. Then `criteria` scores all candidates.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from sapwood.runtime.arrays import allocate_aligned, allocate_movable, round_up
from sapwood.runtime.jit import kernel, unsigned
from sapwood.runtime.random import draw_bits, draw_uniform
from sapwood.runtime.simd import LANES
from sapwood.runtime.threads import parallel_map, split_range_for_threads

BAG_STREAM = 11
BYTE_KEYS = 256
DIGIT_BITS = 11
MIN_MOVED_WIDTH = 128  # From this many values per node, the buffers release their memory as they are emptied.


class Criterion(IntEnum):
    SQUARED_ERROR = 0
    GINI = 1
    ENTROPY = 2
    MISCLASSIFICATION = 3
    POISSON = 4
    ABSOLUTE_ERROR = 5


# The fields of `stats`. The first three are also those of a histogram bin and of `addends`.
COUNT, WEIGHT, CHANNEL = range(3)
KEY, SCORE = -1, -2
# The last columns of `stats` hold the whole node, its missing values, zeros, and the rows with no sparse entry.
TOTAL, MISSING, ZEROS, UNSTORED = -1, -2, -3, -4
# The fields of a node's range in `rows`. Its left child's rows end at MIDDLE.
START, MIDDLE, STOP, DEPTH = range(4)
# The third buffer of `keys`. The first two alternate between the best feature and the next one.
RECODED = 2
# The fields of `categories`.
OCCUPIED, ORDER, BEST_SET, SIDE, RANK, FIRST_ROW = range(6)


def _declare_fields(dtype: type, names: str) -> list[tuple[str, type]]:
    return [(name, dtype) for name in names.split()]


# Kernels pass a record by its address, so this one holds all their scalars.
SEARCH = np.dtype(
    # Fixed for a fit.
    _declare_fields(np.int64, "criterion n_classes n_targets max_depth max_leaves min_split min_leaf max_features")
    + _declare_fields(np.int64, "n_all_rows is_random is_exhaustive shuffles_ties seed")
    + _declare_fields(np.int64, "n_units n_draws with_replacement")
    + _declare_fields(np.float64, "min_weight_fraction min_decrease target_unit weight_unit gain_unit")
    # Progress.
    + _declare_fields(np.int64, "tree end_tree root n_nodes n_examined n_pending n_sets n_random")
    + _declare_fields(np.float64, "root_weight")
    # The current node. Gains within the tolerance are tied, and none can exceed `max_gain`.
    + _declare_fields(np.int64, "n_rows n_channels")
    + _declare_fields(np.float64, "min_weight scale tolerance max_gain")
    # Its best split so far.
    + _declare_fields(np.int64, "feature best_buffer has_missing key missing_go_left n_best_categories")
    + _declare_fields(np.float64, "gain")
    # For the vector grower. The node's keys are at origin + feature * feature_stride + row * row_stride.
    + _declare_fields(np.int64, "weight left_weight min_side_weight origin feature_stride row_stride")
    + _declare_fields(np.int64, "gain_bits next_key n_set_members")
    + _declare_fields(np.uint64, "random_state")
)


class NodeRows(NamedTuple):
    """The current node's rows, contiguous and padded to whole vectors with rows of weight 0."""

    addends: np.ndarray  # 1, the weight, and for each target what the row adds to its channel.
    channels: np.ndarray  # The row's first channel.
    packed: np.ndarray  # The first three addends again, row-major, so that one vector add updates a histogram bin.


class Scratch(NamedTuple):
    rows: np.ndarray  # The tree's row indices. Each node owns a range.
    payload: np.ndarray  # Their sampled weights and targets. Partitioning these costs less than gathering them.
    draws: np.ndarray
    row_ranges: np.ndarray
    pending: np.ndarray  # Nodes whose split is chosen but whose children are not yet created.
    features: np.ndarray  # The usable features, shuffled as the tree grows.
    gains: np.ndarray  # An upper bound on the gain of each, from screening.
    offsets: np.ndarray  # The offset of each row of the current node in a feature's keys.
    positions: np.ndarray  # For sparse keys: the position of each table row in the current node, if it is there.
    stored: np.ndarray  # The positions and keys of a sparse feature's entries in the current node.
    keys: np.ndarray
    stats: np.ndarray
    histogram: np.ndarray
    is_occupied: np.ndarray
    categories: np.ndarray
    class_channels: np.ndarray
    sorting: np.ndarray
    links: np.ndarray
    costs: np.ndarray


class TreeBuffers(NamedTuple):
    """Trees, laid out as an Ensemble's."""

    tree_starts: np.ndarray
    feature: np.ndarray
    left: np.ndarray
    threshold: np.ndarray
    missing_go_left: np.ndarray
    category_set: np.ndarray
    values: np.ndarray
    weight: np.ndarray
    gain: np.ndarray
    set_starts: np.ndarray
    set_categories: np.ndarray


def allocate_workspace(
    search: np.record, n_rows: int, n_features: int, max_categories: int, max_nodes: int
) -> tuple[NodeRows, Scratch]:
    """Allocate each array at its maximum size. Pages that are never written cost no memory."""
    padded, n_keys = round_up(n_rows, 2 * LANES) + LANES, round_up(max(BYTE_KEYS, max_categories + 1), 64)
    n_targets, n_channels = int(search["n_targets"]), int(max(search["n_classes"], search["n_targets"]))
    has_one_channel = n_channels == 1 or (search["n_classes"] == 2 and search["criterion"] == Criterion.GINI)
    n_for_medians = n_rows + 2 if search["criterion"] == Criterion.ABSOLUTE_ERROR else 0
    bin_width = 4 if has_one_channel else round_up(CHANNEL + n_channels, LANES)
    rows = NodeRows(
        addends=allocate_aligned((CHANNEL + n_targets, padded), np.float64),
        channels=allocate_aligned(padded, np.uint32),
        packed=allocate_aligned((padded, 4), np.float64),
    )
    return rows, Scratch(
        rows=allocate_aligned(padded, np.uint32),
        payload=allocate_aligned((1 + n_targets, padded), np.float64),
        draws=np.zeros(search["n_units"] + 1, np.int32),
        row_ranges=np.empty((max_nodes, 4), np.int32),
        pending=np.empty(max_nodes, np.int32),
        features=np.empty(n_features, np.int64),
        gains=np.empty(n_features + LANES),
        offsets=allocate_aligned(padded, np.uint64),
        positions=np.zeros(n_rows, np.uint32),
        stored=np.empty((2, padded), np.uint32),
        keys=allocate_aligned((3, padded), np.uint32),
        stats=allocate_aligned((CHANNEL + n_channels + 2, n_keys + 3 * LANES), np.float64),
        histogram=allocate_aligned((n_keys, bin_width), np.float64),
        is_occupied=allocate_aligned(n_keys, np.uint8),
        categories=np.zeros((6, n_keys), np.uint32),
        class_channels=np.zeros(n_channels, np.uint32),
        sorting=np.empty((3, max(n_rows + 1, 1 << DIGIT_BITS)), np.uint64),
        links=np.zeros((2 + n_targets, n_for_medians), np.int64),
        costs=np.zeros((3 + n_targets, n_for_medians)),
    )


def allocate_tree_buffers(n_nodes: int, width: int, is_categorical: bool) -> TreeBuffers:
    n_sets = n_nodes if is_categorical else 0
    return TreeBuffers(
        tree_starts=np.zeros(1, np.int64),
        feature=np.empty(n_nodes, np.int32),
        left=np.empty(n_nodes, np.int32),
        threshold=np.empty(n_nodes),
        missing_go_left=np.empty(n_nodes, bool),
        category_set=np.empty(n_nodes, np.int32),
        values=(allocate_movable if width >= MIN_MOVED_WIDTH else np.empty)((n_nodes, width), np.float64),
        weight=np.empty(n_nodes),
        gain=np.empty(n_nodes),
        set_starts=np.zeros(n_sets + 1, np.int64),
        set_categories=np.empty(n_sets, np.int32),
    )


class Bags(NamedTuple):
    """Each tree samples `n_draws` of `n_units` units: rows, or groups of rows. Unit `n_units` is never sampled."""

    units: np.ndarray  # Of each row.
    n_units: int
    n_draws: int
    with_replacement: bool

    @classmethod
    def from_mask(cls, is_selected: np.ndarray) -> Bags:
        """Give every tree each selected row once."""
        return cls((~is_selected).astype(np.int32), 1, 1, False)

    def mark_out_of_bag(self, seed: int, trees: range, rows: np.ndarray, n_threads: int = 1) -> np.ndarray:
        """Return trees x rows: whether the row is outside the tree's sample."""
        units, is_out = self.units[rows], np.empty((len(trees), len(rows)), bool)

        def mark_range(span: tuple[int, int]) -> None:
            draws = np.zeros(self.n_units + 1, np.int32)
            for index in range(*span):
                draw_bag(seed, trees[index], self.n_draws, int(self.with_replacement), draws)
                is_out[index] = draws[units] == 0

        parallel_map(mark_range, split_range_for_threads(len(trees), 4 * self.n_units, n_threads), n_threads)
        return is_out


@kernel
def draw_bag(seed: int, tree: int, n_draws: int, with_replacement: int, draws: np.ndarray) -> None:
    """Count how often one tree draws each unit."""
    stream, n_units = draw_bits(draw_bits(seed, BAG_STREAM), tree), len(draws) - 1
    for unit in range(n_units):
        is_drawn = not with_replacement and draw_uniform(stream, unit) * (n_units - unit) < n_draws
        draws[unit], n_draws = is_drawn, n_draws - is_drawn
    for draw in range(n_draws):
        draws[unsigned(int(draw_uniform(stream, draw) * n_units))] += 1
