"""The vector grower's rows and scratch arrays.

A sampled row is its index and a 32-bit *payload*: a signed label, and as its weight the number of times that it was
drawn. A label is a class, or a regression target in fixed point. So all sums of the split search are 32-bit integers.
"""

from typing import NamedTuple

import numpy as np

from sapwood.runtime.arrays import allocate_aligned
from sapwood.runtime.jit import inlined, signed, unsigned
from sapwood.runtime.simd import LANES
from sapwood.trees.cart.columns import FeatureKeys, count_keys
from sapwood.trees.cart.state import BYTE_KEYS, CHANNEL

WEIGHT_BITS, LABEL_BITS = 5, 17
PAYLOAD_BITS = WEIGHT_BITS + LABEL_BITS
MAX_WEIGHT, MAX_LABEL, PAYLOAD_MASK = 2**WEIGHT_BITS - 1, 2 ** (LABEL_BITS - 1) - 1, 2**PAYLOAD_BITS - 1
MAX_ROWS = 1 << 27  # With more, a sum of regression labels could overflow.
SET_KEYS, MAX_CATEGORIES = 64, 52  # A set of categories is a mask of their keys, which is exact as a float64.
PLANE_SIZE = BYTE_KEYS * LANES
PREFETCH_ROWS = 24
PENDING = np.dtype([(name, np.int32) for name in ("node", "start", "n_rows", "depth", "weight", "label_sum")])


class VectorScratch(NamedTuple):
    rows: np.ndarray  # Two buffers. A node's range is in the one that the parity of its depth selects.
    payloads: np.ndarray  # Laid out like `rows`.
    draws: np.ndarray
    pending: np.ndarray  # A stack of the nodes that are still to be searched.
    features: np.ndarray  # The usable features, shuffled as the tree grows.
    n_keys: np.ndarray  # For each feature, an upper bound on its keys and on the ranks of its categories.
    labels: np.ndarray  # The classes in the current node. For regression, only 0.
    means: np.ndarray  # The fraction of each of those classes. For regression, the mean label.
    class_weights: np.ndarray  # Zero between uses.
    histogram: np.ndarray  # Planes of keys x lanes: COUNT, WEIGHT, and CHANNEL + label. Zero between uses.
    category_sums: np.ndarray  # Zero between uses.


def allocate_vector_scratch(search: np.record, n_features: int, columns: FeatureKeys) -> VectorScratch:
    n_rows, n_labels = int(search["n_all_rows"]), max(1, int(search["n_classes"]))
    return VectorScratch(
        rows=np.zeros((2, n_rows + PREFETCH_ROWS), np.uint32),
        payloads=np.zeros((2, n_rows + PREFETCH_ROWS), np.uint32),
        draws=np.zeros(search["n_units"] + 1, np.int32),
        pending=np.empty(n_rows + 1, PENDING),
        features=np.zeros(n_features + LANES, np.uint64),
        n_keys=count_keys(columns) + (columns.n_categories > 0),
        labels=np.zeros(n_labels + 1, np.uint32),
        means=np.zeros(n_labels + 1, np.float32),
        class_weights=np.zeros(n_labels, np.int32),
        histogram=allocate_aligned((CHANNEL + n_labels) * PLANE_SIZE, np.int32),
        category_sums=np.zeros(SET_KEYS, np.int64),
    )


@inlined
def draw_index(search: np.record, limit: int) -> int:
    """Return the tree's next random integer below `limit`, from the high bits of Knuth's MMIX generator."""
    search.random_state = search.random_state * unsigned(6364136223846793005) + unsigned(1442695040888963407)
    return signed(search.random_state >> unsigned(33)) * limit >> 31


@inlined
def get_weight(payload: int) -> int:
    return signed(payload) & MAX_WEIGHT


@inlined
def get_label(payload: int) -> int:
    return signed(payload) << 64 - PAYLOAD_BITS >> 64 - LABEL_BITS


@inlined
def make_payload(label: int, weight: int) -> int:
    return (label << WEIGHT_BITS & PAYLOAD_MASK) | weight
