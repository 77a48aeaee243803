"""The split sample: on a large table, a tree's splits are searched on a weighted sample of its rows.

A row is drawn with a probability that rises with its gradient and its hessian, and its derivatives are divided by that
probability, so that histogram sums are unbiased. Leaf values, row counts and gains then come from all the rows.

A leaf has at least its sampled rows, so `min_samples_leaf` holds. Its hessian sum was only estimated, so that is
verified. A tree that fails is *rejected* and grown again, and from then on the estimate must be twice as high.
"""

from sapwood.boosting.state import GRADIENT_SUM, HESSIAN_SUM, MAX_SAMPLE_FRACTION, NONE, ROW_COUNT, Plan, Reports
from sapwood.runtime.jit import inlined, subroutine
from sapwood.runtime.simd import Vector, absolute, maximum, minimum
from sapwood.runtime.types import Record

GRADIENT_SHARE = 0.75  # Of the sample. The rest is drawn in proportion to the hessians.
MIN_PROBABILITY = 2.0**-32
# The constraints are stricter in a sample, so its mean leaf must be this many times the smallest that they allow.
MIN_LEAF_RATIO = 64
# Where a tree explains much of the gradients' variance, the error of its thresholds is not small beside the noise, and
# later trees cannot undo it. So the fraction is at least this multiple of the share that the last tree explained.
EXPLAINED_RATIO = 8
EXPLAINED_UNIT = 2.0**-32  # Shares are summed as integers, since the order of nodes differs between back ends.
MAX_REJECTIONS = 8
HESSIAN_TOLERANCE = 1 - 1e-6  # Allows for the rounding of a sum that equals `min_child_weight`.


@inlined
def compute_min_hessian(settings: Record, scales: Record) -> float:
    return min(settings.min_hessian, settings.min_hessian_fraction * scales.hessian_total)


@inlined
def plan_split_sample(plan: Plan) -> None:
    """Set the next tree's `sample_fraction`, and the factors of its rows' probabilities."""
    settings, status = plan.settings[0], plan.status[0]
    scales = plan.scales[status.plane]
    gradient_total, hessian_total = max(scales.gradient_total, 1e-200), max(scales.hessian_total, 1e-200)
    min_hessian = compute_min_hessian(settings, scales) * (1 << status.n_rejections)
    min_leaf_share = max(settings.min_leaf_rows / settings.n_rows, min_hessian / hessian_total) / settings.subsample
    fraction = max(settings.sample_fraction, MIN_LEAF_RATIO * min_leaf_share * settings.max_leaves)
    fraction = max(fraction, EXPLAINED_RATIO * scales.explained_share)
    is_sampled = fraction <= MAX_SAMPLE_FRACTION and status.round > 0 and status.n_rejections < MAX_REJECTIONS
    status.sample_fraction = fraction if is_sampled else 1.0
    scales.gradient_probability = GRADIENT_SHARE * fraction * settings.n_rows / gradient_total
    scales.hessian_probability = (1 - GRADIENT_SHARE) * fraction * settings.n_rows / hessian_total


@inlined
def compute_probability(gradient: Vector, hessian: Vector, gradient_factor: float, hessian_factor: float) -> Vector:
    return minimum(maximum(absolute(gradient) * gradient_factor + hessian * hessian_factor, MIN_PROBABILITY), 1.0)


@subroutine
def _score_node(plan: Plan, reports: Reports, index: int) -> tuple[float, float]:
    """Return the structure score and the hessian sum of all a node's rows, in the plane that its tree was grown on."""
    settings, gradient, hessian = plan.settings[0], 0.0, 0.0
    for position in range(len(plan.values)):
        sums, scales = reports.leaf_sums[0, position, index], plan.scales[plan.status[0].output + position]
        sign = plan.sketch_signs[position] if settings.shares_trees else 1.0
        gradient += sign * sums[GRADIENT_SUM] / scales.exact_gradient
        hessian += sums[HESSIAN_SUM] / scales.exact_hessian
    shrunk = max(abs(gradient) - settings.l1, 0.0)
    return shrunk * shrunk / max(hessian + settings.l2, 1e-200), hessian


@subroutine
def verify_tree(plan: Plan, reports: Reports) -> bool:
    """Replace a sampled tree's row counts and gains by those of all rows. Return False to reject the tree."""
    settings, status = plan.settings[0], plan.status[0]
    if settings.sample_fraction == 1:
        return True
    nodes, scales, is_valid, explained = plan.nodes[status.first_node :], plan.scales[status.plane], True, 0
    min_hessian = compute_min_hessian(settings, scales) * HESSIAN_TOLERANCE
    total_gain = scales.square_total / max(scales.hessian_total, 1e-200) * settings.n_rows * settings.subsample
    for index in range(status.n_nodes - 1, -1, -1):
        node = nodes[index]
        if status.sample_fraction < 1:
            node.score, hessian = _score_node(plan, reports, index)
            node.n_rows = reports.leaf_sums[0, 0, index, ROW_COUNT]
            is_valid &= index == 0 or hessian >= min_hessian or node.n_rows >= settings.sufficient_rows
            if node.left != NONE:
                node.gain = max(nodes[node.left].score + nodes[node.left + 1].score - node.score, 0.0)
        if node.left != NONE:
            explained += int(min(node.gain / max(total_gain, 1e-200), 1.0) / EXPLAINED_UNIT)
    scales.explained_share = explained * EXPLAINED_UNIT
    status.n_rejections += not is_valid
    return is_valid
