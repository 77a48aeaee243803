"""The part of a request's histograms that the workers of a cluster must sum."""

import numpy as np

from sapwood.boosting.gradients import COUNT_LOAD, MAX_LOAD, unpack_gradient, unpack_hessian
from sapwood.boosting.state import Plan
from sapwood.runtime.jit import inlined, kernel
from sapwood.runtime.simd import LANES, load, store


@inlined
def _bound_row_load(plan: Plan) -> float:
    status = plan.status[0]
    scales = plan.scales[status.plane]
    gradient, hessian = scales.max_gradient, scales.max_hessian
    if status.sample_fraction < 1:
        gradient, hessian = max(gradient, 1 / scales.gradient_probability), max(hessian, 1 / scales.hessian_probability)
    return max(gradient * scales.gradient, hessian * scales.hessian, COUNT_LOAD) + 2  # Allows for rounding.


@kernel
def copy_histograms(columns: np.ndarray, plan: Plan, sums: np.ndarray, message: np.ndarray, is_received: bool) -> int:
    """Copy the jobs' loads and histograms to `message` or, if it `is_received`, back. Return its length.

    It omits the columns that the tree does not use, and the unpacked sums of a node too small for any to wrap around.
    """
    status, plane_size, size = plan.status[0], sums.size // 3, 0
    for job in range(status.n_jobs):
        node = plan.nodes[status.first_node + plan.jobs[job].node]
        if is_received:
            node.load = message[size]
        message[size], size = node.load, size + LANES
        n_planes = 3 if node.is_wide and node.n_rows * _bound_row_load(plan) > MAX_LOAD else 1
        for column in range(len(columns)):
            first_bin = node.slot * sums.shape[2] + columns[column].first_bin
            for index in range(first_bin, first_bin + columns[column].n_bins * plan.tree_columns[column], LANES):
                for plane in range(n_planes):
                    if is_received:
                        store(sums, plane * plane_size + index, load(message, size, LANES))
                    else:
                        store(message, size, load(sums, plane * plane_size + index, LANES))
                    size += LANES
                if is_received and node.is_wide and n_planes == 1:
                    store(sums, plane_size + index, unpack_gradient(load(sums, index, LANES)))
                    store(sums, 2 * plane_size + index, unpack_hessian(load(sums, index, LANES)))
    return size
