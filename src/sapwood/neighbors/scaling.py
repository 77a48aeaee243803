"""Robust scaling: outliers are clipped before a column's range is measured, so they set no range or center."""

from typing import Literal

import numpy as np

from sapwood.data.column_store import ColumnStore
from sapwood.data.group_stats import GroupStats
from sapwood.data.outliers import (
    OutlierRule,
    clip_columns,
    compute_inlier_range,
    extend_inlier_range,
    find_exceeding_columns,
    get_extremes,
    is_outside,
)
from sapwood.data.schema import Schema

Scaling = Literal["robust", "minmax"]

NEIGHBOR_RULE = OutlierRule(fence_widths=4.0, distinct_fraction=0.025)
# A small, distant cluster must not be clipped.
CLUSTER_RULE = NEIGHBOR_RULE._replace(distinct_fraction=0.01, keeps_groups=True)
# If outliers exceed this fraction of a stream's recent rows, the distribution has shifted and the range follows it.
MAX_OUTLIER_RATE, OUTLIER_RATE_DECAY = 0.25, 1 - 1 / 32


def clip_outliers(
    schema: Schema, data: ColumnStore, weights: np.ndarray | None, rule: OutlierRule | None, n_threads: int
) -> tuple[ColumnStore, GroupStats]:
    """Return `data` clipped to the range of their inliers, and their statistics. `rule=None` clips nothing."""
    stats = compute_column_stats(schema, data, weights, n_threads)
    if rule is None:
        return data, stats
    extremes = get_extremes(stats)
    bounds = compute_inlier_range(data, extremes, rule, n_threads)
    clipped = clip_columns(data, bounds, find_exceeding_columns(extremes, bounds))
    return clipped, stats if clipped is data else compute_column_stats(schema, clipped, weights, n_threads)


def clip_stream_outliers(
    schema: Schema, data: ColumnStore, history: GroupStats, outlier_rates: np.ndarray, n_threads: int
) -> tuple[ColumnStore, np.ndarray]:
    """Clip a stream's next batch. Also return each column's new rate of outliers, or no rates if all are 0."""
    extremes = get_extremes(compute_column_stats(schema, data, None, n_threads))
    bounds = extend_inlier_range(history, data, extremes, CLUSTER_RULE, n_threads)
    decay = OUTLIER_RATE_DECAY**data.n_rows
    rates = np.pad(outlier_rates, (0, len(schema) - len(outlier_rates))) * decay
    for column in find_exceeding_columns(extremes, bounds).tolist():
        rates[column] += (1 - decay) * is_outside(data.read_column(column), *bounds[:, column]).mean()
    if (has_shifted := rates > MAX_OUTLIER_RATE).any():
        bounds[:, has_shifted] = compute_inlier_range(data, extremes, CLUSTER_RULE)[:, has_shifted]
        rates[has_shifted] = 0
    return clip_columns(data, bounds, find_exceeding_columns(extremes, bounds)), rates if rates.any() else rates[:0]


def compute_column_stats(schema: Schema, data: ColumnStore, weights: np.ndarray | None, n_threads: int) -> GroupStats:
    with np.errstate(over="ignore", invalid="ignore"):  # The square of an outlier may overflow.
        return GroupStats.from_rows(schema, data, weights=weights, n_threads=n_threads)
