"""The histogram of a large node. It has a plane of keys x lanes for each class, so a row is one add per feature."""

import numpy as np

from sapwood.runtime.intrinsics import prefetch, view_from
from sapwood.runtime.jit import inlined, signed, unsigned
from sapwood.runtime.simd import (
    LANES,
    load,
    splat,
    store,
)
from sapwood.trees.cart.state import CHANNEL, COUNT, WEIGHT
from sapwood.trees.cart.vector.state import (
    PLANE_SIZE,
    PREFETCH_ROWS,
    WEIGHT_BITS,
    VectorScratch,
    get_label,
    get_weight,
)


@inlined
def _fill_planes(
    search: np.record,
    bins: np.ndarray,
    starts: np.ndarray,
    n_lanes: int,
    rows: np.ndarray,
    payloads: np.ndarray,
    histogram: np.ndarray,
    field: int,
) -> None:
    """Add each row to its class's plane if `field` is CHANNEL, to both regression planes if WEIGHT, else to COUNT."""
    row_stride = search.row_stride
    for position in range(unsigned(search.n_rows)):
        payload, keys = signed(payloads[position]), view_from(bins, rows[position] * row_stride)
        if row_stride > 1:
            upcoming = rows[position + unsigned(PREFETCH_ROWS)] * row_stride
            prefetch(bins, upcoming)
            prefetch(bins, upcoming + row_stride - 1)
        plane = view_from(histogram, (field + (payload >> WEIGHT_BITS if field == CHANNEL else 0)) * PLANE_SIZE)
        for lane in range(LANES):  # The constant bound lets LLVM unroll the loop.
            if lane and lane == n_lanes:
                break
            bin_offset = unsigned(signed(keys[starts[lane]]) * LANES + lane)
            plane[bin_offset] += 1 if field == COUNT else get_weight(payload)
            if field == WEIGHT:
                plane[bin_offset + unsigned(PLANE_SIZE)] += get_weight(payload) * get_label(payload)


@inlined
def fill_histogram(
    search: np.record,
    bins: np.ndarray,
    starts: np.ndarray,
    n_lanes: int,
    rows: np.ndarray,
    payloads: np.ndarray,
    histogram: np.ndarray,
) -> None:
    if search.n_classes:
        _fill_planes(search, bins, starts, n_lanes, rows, payloads, histogram, signed(CHANNEL))
    else:
        _fill_planes(search, bins, starts, n_lanes, rows, payloads, histogram, signed(WEIGHT))
    if search.min_leaf > 1:
        _fill_planes(search, bins, starts, n_lanes, rows, payloads, histogram, signed(COUNT))


@inlined
def sum_class_planes(search: np.record, scratch: VectorScratch, n_keys: int) -> None:
    histogram = scratch.histogram
    for channel in range(unsigned(search.n_channels)):
        plane = (CHANNEL + signed(scratch.labels[channel])) * PLANE_SIZE
        for key in range(n_keys):
            bin_offset = WEIGHT * PLANE_SIZE + key * LANES
            store(
                histogram, bin_offset, load(histogram, bin_offset, LANES) + load(histogram, plane + key * LANES, LANES)
            )


@inlined
def clear_histogram(search: np.record, scratch: VectorScratch, n_keys: int) -> None:
    for index in range(COUNT if search.min_leaf > 1 else WEIGHT, CHANNEL + search.n_channels):
        plane = index if index < CHANNEL else CHANNEL + signed(scratch.labels[unsigned(index - CHANNEL)])
        for key in range(n_keys):
            store(scratch.histogram, plane * PLANE_SIZE + key * LANES, splat(np.int32(0), LANES))
