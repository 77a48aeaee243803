"""Compact summaries of the training rows, and the tests that compare later rows with them.

Every statistic of a column is the fraction of rows with some property: missing, below a bin edge, in a bucket of
categories, or unseen. So one test of two proportions and one effect size, Cohen's h, serve all kinds of column, and
columns can be ranked together. h is about 0.8 times a shift in standard deviations.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import scipy

from sapwood.data.adapters import Source
from sapwood.data.schema import Column, Schema
from sapwood.runtime.arrays import require_array
from sapwood.runtime.types import FloatArray, IntArray

MAX_BINS, MIN_ROWS_PER_BIN = 10, 20
# Categories share buckets by code. Selecting the frequent ones instead would overstate their frequencies.
N_CATEGORY_BUCKETS = 32


class Comparisons(NamedTuple):
    """The p-value and the effect size of each test of one statistic."""

    p_values: FloatArray
    effect_sizes: FloatArray


class ColumnSummary(NamedTuple):
    edges: FloatArray  # Rounded quantiles of a numeric column.
    counts: IntArray  # Of the values that are present: below, at and above each edge, or in each bucket.
    max_unseen_rate: float  # A bound on the fraction of later rows that should have a new category.

    @classmethod
    def from_values(cls, column: Column, values: FloatArray, n_training_rows: int) -> Self:
        """Summarize the encoded `values` of a sample of the training rows."""
        present = values[~np.isnan(values)]
        if not column.is_categorical:
            edges = _choose_edges(present)
            return cls(edges, count_values(column, edges, present), 0.0)
        # Good-Turing: new categories are as frequent as those seen once. A sample overstates those.
        n_singletons = np.count_nonzero(np.unique(present, return_counts=True)[1] == 1)
        unseen_rate = min(n_singletons / len(values), len(column.categories) / n_training_rows)
        return cls(np.zeros(0), count_values(column, np.zeros(0), present), unseen_rate)


@dataclass(frozen=True, eq=False)
class DriftReference:
    n_rows: int  # In the sample.
    columns: list[ColumnSummary]
    prediction_moments: FloatArray  # (Mean, variance) x outputs. There are no outputs if they depend on an offset.

    def validate(self, schema: Schema) -> None:
        if self.n_rows < 1:
            raise ValueError("its drift summaries have no rows")
        require_array(self.prediction_moments, np.float64, (2, self.prediction_moments.shape[-1]))
        for column, summary in zip(schema.columns, self.columns, strict=True):
            require_array(summary.edges, np.float64, (summary.edges.size,))
            require_array(summary.counts, np.int64, (count_bins(column, summary.edges),), (0, self.n_rows + 1))


@dataclass(eq=False)
class TrainingSample:
    """Rows that are yet to be summarized, or their cached summaries."""

    source: Source
    n_training_rows: int
    reference: DriftReference | None = None


def _choose_edges(values: FloatArray) -> FloatArray:
    """Return interior quantiles, each rounded to the scale of its bins so that it is not the value of a single row."""
    finite = np.sort(values[np.isfinite(values)])
    n_bins = min(MAX_BINS, len(finite) // MIN_ROWS_PER_BIN)
    quantiles = np.unique(finite[np.arange(1, n_bins) * len(finite) // max(n_bins, 1)])
    if len(quantiles) == 0:
        return quantiles
    with np.errstate(over="ignore"):
        widths = np.diff(np.concatenate([finite[:1], quantiles, finite[-1:]]))
    widths = np.where(widths > 0, widths, np.inf)
    widths = np.minimum(widths[:-1], widths[1:])
    is_frequent = np.searchsorted(finite, quantiles, "right") - np.searchsorted(finite, quantiles) >= MIN_ROWS_PER_BIN
    steps = 10 ** np.floor(np.log10(np.clip(widths / 2, 1e-300, 1e300)))
    return np.unique(np.where(is_frequent, quantiles, (np.floor(quantiles / steps) + 0.5) * steps))


def count_bins(column: Column, edges: FloatArray) -> int:
    return N_CATEGORY_BUCKETS if column.is_categorical else 2 * len(edges) + 1


def count_values(column: Column, edges: FloatArray, present: FloatArray) -> IntArray:
    if column.is_categorical:
        bins = present.astype(np.int64) % N_CATEGORY_BUCKETS
    else:
        bins = np.searchsorted(edges, present) + np.searchsorted(edges, present, "right")
    return np.bincount(bins, minlength=count_bins(column, edges))


def compare_distributions(column: Column, expected: IntArray, actual: np.ndarray) -> Comparisons:
    """Compare each bucket of categories, or the cumulative fraction at each edge as Kolmogorov and Smirnov do."""
    pairs = np.stack([expected, actual])
    pairs = pairs[:, pairs.any(axis=0)]
    tested = pairs if column.is_categorical else pairs.cumsum(axis=1)[:, :-1]
    return compare_proportions(tested[0], expected.sum().item(), tested[1], actual.sum().item())


def compare_proportions(expected: np.ndarray, n_expected: float, actual: np.ndarray, n_actual: float) -> Comparisons:
    """Test `expected / n_expected` against `actual / n_actual` by their likelihood ratio."""
    if n_expected == 0 or n_actual == 0:
        return Comparisons(np.zeros(0), np.zeros(0))
    sizes = np.array([n_expected, n_actual])
    rates = np.stack([expected / n_expected, actual / n_actual]).clip(0, 1)
    pooled = (sizes @ rates / sizes.sum()).clip(0, 1)
    log_ratios = sizes @ (scipy.special.rel_entr(rates, pooled) + scipy.special.rel_entr(1 - rates, 1 - pooled))
    angles = 2 * np.arcsin(np.sqrt(rates))
    return Comparisons(scipy.special.erfc(np.sqrt(log_ratios.clip(0))), np.abs(angles[1] - angles[0]))


def compare_means(expected: FloatArray, n_expected: int, actual: FloatArray, n_actual: int) -> Comparisons:
    """Compare two arrays of (mean, variance) x outputs. The larger variance keeps skewed outputs from false alarms."""
    rounding_error = 1e-9 * np.maximum(np.abs(expected[0]), np.finfo(float).smallest_normal)
    shifts = np.abs(actual[0] - expected[0]) / np.maximum(np.sqrt(np.maximum(expected[1], actual[1])), rounding_error)
    return Comparisons(scipy.special.erfc(shifts / np.sqrt(2 / n_expected + 2 / n_actual)), shifts)
