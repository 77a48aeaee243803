"""Ranking metrics: weighted means over queries, which are the sampling units of the predictions.

Rows with equal scores count as the mean over their permutations (McSherry and Najork 2008), so row order has no
effect. A query with no relevant row scores 1, as in LightGBM and XGBoost.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from sapwood.metrics.base import MetricResult
from sapwood.metrics.dcg import find_run_starts
from sapwood.metrics.predictions import Predictions


class RankedRows(NamedTuple):
    """The rows, sorted by query and then by descending score. A *tie* is a run of a query's rows with one score."""

    order: np.ndarray
    query_starts: np.ndarray
    tie_starts: np.ndarray
    positions: np.ndarray  # Within the query, from 0.
    tie_positions: np.ndarray  # Within the tie, from 0.
    tie_sizes: np.ndarray

    def sum_by_tie(self, values: np.ndarray) -> np.ndarray:
        """Give each row the sum of `values` over its tie."""
        return np.add.reduceat(values, self.tie_starts[:-1]).repeat(np.diff(self.tie_starts))

    def count_relevant(self, rows: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of relevant rows in each row's tie, and in the query's earlier ties."""
        is_relevant = (rows.y_true[self.order, 0] > 0).astype(np.int64)
        before, indices = np.cumsum(is_relevant) - is_relevant, np.arange(len(rows))
        return self.sum_by_tie(is_relevant), before[indices - self.tie_positions] - before[indices - self.positions]


def rank_rows(rows: Predictions) -> RankedRows:
    scores = np.zeros(len(rows)) if rows.is_baseline else rows.y_pred[:, 0]
    order, indices = np.lexsort((-scores, rows.units)), np.arange(len(rows))
    query_starts, tie_starts = find_run_starts(rows.units[order]), find_run_starts(rows.units[order], scores[order])
    positions, tie_positions = (indices - starts[:-1].repeat(np.diff(starts)) for starts in (query_starts, tie_starts))
    tie_sizes = np.diff(tie_starts).repeat(np.diff(tie_starts))
    return RankedRows(order, query_starts, tie_starts, positions, tie_positions, tie_sizes)


def score_queries(compute_terms: Callable[[Predictions, RankedRows], np.ndarray], rows: Predictions) -> MetricResult:
    """A query's score is the sum of its rows' terms, and its weight is the mean of their weights."""
    ranked = rank_rows(rows)
    starts, sizes = ranked.query_starts[:-1], np.diff(ranked.query_starts)
    has_relevant = np.maximum.reduceat(rows.y_true[ranked.order, 0], starts) > 0
    values = np.where(has_relevant, np.add.reduceat(compute_terms(rows, ranked), starts), 1.0)
    weights = np.add.reduceat(rows.weight_fractions[ranked.order], starts) / sizes
    mean, influence = float(np.average(values, weights=weights)), np.empty(len(rows))
    influence[ranked.order] = ((values - mean) / (sizes * weights.sum())).repeat(sizes)
    return MetricResult(mean, influence)


def compute_ndcg_terms(rows: Predictions, ranked: RankedRows) -> np.ndarray:
    assert rows.dcg is not None
    by_relevance, gains = np.lexsort((rows.y_true[:, 0], rows.units)), np.empty(len(rows))
    gains[by_relevance] = rows.dcg.normalize_gains(rows.y_true[by_relevance, 0], ranked.query_starts)
    return ranked.sum_by_tie(gains[ranked.order]) / ranked.tie_sizes * rows.dcg.compute_discounts(ranked.positions)


def compute_average_precision_terms(rows: Predictions, ranked: RankedRows) -> np.ndarray:
    tied, earlier = ranked.count_relevant(rows)
    totals = (tied + earlier)[ranked.query_starts[1:] - 1].repeat(np.diff(ranked.query_starts))
    hits = earlier + 1 + ranked.tie_positions * (tied - 1) / np.maximum(ranked.tie_sizes - 1, 1)
    return tied / ranked.tie_sizes * hits / (ranked.positions + 1) / np.maximum(totals, 1)


def compute_reciprocal_rank_terms(rows: Predictions, ranked: RankedRows) -> np.ndarray:
    tied, earlier = ranked.count_relevant(rows)
    sizes, remaining = ranked.tie_sizes, ranked.tie_sizes - ranked.tie_positions
    # The probability that the tie's earlier positions hold no relevant row. gammaln is infinite where it is 0.
    log_probabilities = (
        scipy.special.gammaln(sizes - tied + 1)
        - scipy.special.gammaln(sizes + 1)
        + scipy.special.gammaln(remaining + 1)
        - scipy.special.gammaln(remaining - tied + 1)
    )
    return (earlier == 0) * np.exp(log_probabilities) * tied / remaining / (ranked.positions + 1)
