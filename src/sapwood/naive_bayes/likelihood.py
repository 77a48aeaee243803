"""Priors and likelihoods from class statistics, and the kernels that sum their logarithms."""

from typing import NamedTuple

import numpy as np
import scipy

from sapwood.data.column_store import ColumnStore, read_values
from sapwood.data.group_stats import HI, LO, M2, MEAN, GroupStats, N
from sapwood.data.summaries import (
    compute_log_gaussian,
    compute_log_gaussian_peak,
    compute_m_estimate,
    compute_row_weight,
    compute_sample_variance,
)
from sapwood.features.text import TextModel
from sapwood.naive_bayes.outliers import include_typical_outliers
from sapwood.naive_bayes.sketch import find_bins
from sapwood.naive_bayes.statistics import ClassStatistics
from sapwood.naive_bayes.words import compute_text_likelihoods
from sapwood.runtime.arrays import compute_offsets, concatenate_arrays
from sapwood.runtime.intrinsics import stack_array
from sapwood.runtime.jit import inlined, kernel, subroutine, unsigned
from sapwood.runtime.simd import (
    BLOCK_ROWS,
    LANES,
    absolute,
    convert,
    gather,
    iota,
    load,
    maximum,
    minimum,
    splat,
    store,
    where,
)
from sapwood.runtime.simd_math import MAX_EXPONENT, vector_exp
from sapwood.runtime.threads import parallel_map, split_range_for_threads
from sapwood.runtime.types import FloatArray, IntArray

SKIPPED, GAUSSIAN, CATEGORICAL, BINNED = range(4)  # How a column is modeled.
VARIANCE_FLOOR = 1e-9  # The minimum variance of a class, as a fraction of the column's.
LOG_ZERO = -1e9  # Finite, so that a row with probability 0 under every class goes to the class with the fewest zeros.
MIN_LOG_DENSITY = -1e300
PRIORS = ("symbol", "class", "laplace")  # Kernels take the index.
SYMBOL_PRIOR, CLASS_PRIOR, LAPLACE_PRIOR = range(3)


class Smoothing(NamedTuple):
    k: float
    m: float
    prior: str
    n_bins: int


class Likelihoods(NamedTuple):
    log_priors: FloatArray
    kinds: IntArray
    means: FloatArray  # Columns x classes, like the next two.
    inverse_stds: FloatArray
    log_peaks: FloatArray
    extremes: FloatArray  # Columns x (min, max) of the finite values, which replace infinities.
    fences: FloatArray  # Columns x (lower, upper). A value outside them is an outlier, and is skipped.
    starts: IntArray  # The offset of each column's categories or bins in the next three.
    upper_edges: FloatArray
    counts: FloatArray  # Categories and bins x classes.
    log_frequencies: FloatArray


def compute_likelihoods(statistics: ClassStatistics, smoothing: Smoothing) -> Likelihoods:
    stats, fences = include_typical_outliers(statistics.stats, statistics.outliers)
    n_columns, n_classes = stats.moments.shape[1:]
    starts, edges, counts = stats.starts, np.zeros(len(stats.counts)), stats.counts
    kinds = np.where(starts[1:] > starts[:-1], CATEGORICAL, GAUSSIAN)
    if statistics.sketches:
        histograms = [sketch.merge_into_bins(smoothing.n_bins) for sketch in statistics.sketches]
        numeric_kinds = [BINNED if len(histogram.upper_edges) else SKIPPED for histogram in histograms]
        kinds = np.where(kinds == CATEGORICAL, CATEGORICAL, numeric_kinds)
        tables = [
            histogram.counts if kinds[column] == BINNED else stats.get_category_counts(column)
            for column, histogram in enumerate(histograms)
        ]
        starts, counts = compute_offsets([len(table) for table in tables]), np.concatenate(tables)
        padded_edges = [np.resize(histograms[column].upper_edges, len(table)) for column, table in enumerate(tables)]
        edges = concatenate_arrays(padded_edges, float)
    means, inverse_stds, log_peaks = np.ones((3, n_columns, n_classes))
    gaussians = means, inverse_stds, log_peaks, np.zeros((n_columns, 2)), fences
    model = Likelihoods(np.empty(n_classes), kinds, *gaussians, starts, edges, counts, np.empty_like(counts))
    params = float(smoothing.k), float(smoothing.m), PRIORS.index(smoothing.prior)
    _fill_likelihoods(float(stats.n_rows), stats.sizes, stats.moments, *params, model, np.empty((2, n_classes)))
    return model


def compute_probabilities(model: Likelihoods, data: ColumnStore, n_threads: int, as_logs: bool = False) -> FloatArray:
    """Return rows x classes: the posterior probabilities, or with `as_logs` the joint log likelihoods."""
    output = np.empty((data.n_rows, len(model.log_priors)))

    def score_range(row_range: tuple[int, int]) -> None:
        values, sums = np.zeros(BLOCK_ROWS), np.empty((output.shape[1], BLOCK_ROWS))
        _score_rows(model, data.views, *row_range, as_logs, output, values, sums)

    row_ranges = split_range_for_threads(data.n_rows, model.means.size / 3, n_threads, BLOCK_ROWS)
    parallel_map(score_range, row_ranges, n_threads)
    return output


def create_text_models(statistics: ClassStatistics, smoothing: Smoothing) -> dict[int, TextModel]:
    sizes = statistics.stats.sizes
    prior_weight = smoothing.m * compute_row_weight(sizes.sum(), statistics.stats.n_rows)
    return {column: counts.create_model(len(sizes), prior_weight) for column, counts in statistics.words.items()}


def compute_posteriors(
    model: Likelihoods, text_models: dict[int, TextModel], data: ColumnStore, n_threads: int, as_logs: bool = False
) -> FloatArray:
    """Like `compute_probabilities`, with the likelihoods of free text too."""
    if not text_models:
        return compute_probabilities(model, data, n_threads, as_logs)
    logs = compute_probabilities(model, data, n_threads, as_logs=True)
    for text_logs in compute_text_likelihoods(text_models, data, n_threads).values():
        logs += text_logs
    return logs if as_logs else scipy.special.softmax(logs, axis=1)


def compute_log_likelihoods(model: Likelihoods, data: ColumnStore, n_threads: int) -> FloatArray:
    """Return rows x columns x classes: each value's log likelihood, or 0 if it is skipped."""
    output, columns = np.empty((data.n_rows, *model.means.shape)), np.arange(len(model.kinds))
    for column in columns:
        kinds = np.where(columns == column, model.kinds, SKIPPED)
        column_model = model._replace(log_priors=0 * model.log_priors, kinds=kinds)
        output[:, column] = compute_probabilities(column_model, data, n_threads, as_logs=True)
    return output


def compute_row_probabilities(stats: GroupStats, k: float, m: float, prior: str, row: FloatArray) -> FloatArray:
    """Score one row directly from `stats`, for streams that update them between any two predictions."""
    scratch = np.empty((5, len(stats.sizes)))
    _score_row(
        stats.n_rows, stats.sizes, stats.moments, stats.counts, stats.starts, k, m, PRIORS.index(prior), row, scratch
    )
    return scratch[:1]


@inlined
def _compute_log(probability: float) -> float:
    return np.log(probability) if probability > 0 else LOG_ZERO


@subroutine
def _fill_priors(sizes: FloatArray, n_rows: float, k: float, priors: FloatArray) -> float:
    """Also return the weight that counts as one row."""
    total = 0.0
    for size in sizes:
        total += size
    row_weight = compute_row_weight(total, n_rows)
    for label in range(len(sizes)):
        priors[label] = compute_m_estimate(sizes[label], total, k * row_weight * len(sizes), 1 / len(sizes))
    return row_weight


@inlined
def _fill_gaussians(
    moments: FloatArray, column: int, row_weight: float, means: FloatArray, inverse_stds: FloatArray, peaks: FloatArray
) -> tuple[bool, float, float]:
    """Fill each class's mean, 1 / std and log peak density. Return whether the column varies, and its extremes.

    A class with no values takes the column's mean and variance. A constant class takes the within-class variance
    divided by its row count: what it would have if its next row deviated by one standard deviation.
    """
    total, within_m2, lo, hi = 0.0, 0.0, np.inf, -np.inf
    for label in range(len(means)):
        total, within_m2 = total + moments[N, column, label], within_m2 + moments[M2, column, label]
        lo, hi = min(lo, moments[LO, column, label]), max(hi, moments[HI, column, label])
    mean, m2 = 0.0, within_m2
    for label in range(len(means)):
        mean += moments[N, column, label] / total * moments[MEAN, column, label]
    mean = min(max(mean, lo), hi)
    for label in range(len(means)):
        m2 += moments[N, column, label] * (moments[MEAN, column, label] - mean) ** 2
    if not (total > 0 and m2 > 0):
        return False, lo, hi
    for label in range(len(means)):
        n, variance = moments[N, column, label], m2 / total
        if n > 0:
            observed = compute_sample_variance(n, moments[M2, column, label], row_weight)
            estimate = observed if observed > 0 else within_m2 / total / max(n / row_weight, 1)
            variance = max(estimate, VARIANCE_FLOOR * variance)
        means[label], std = moments[MEAN, column, label] if n > 0 else mean, np.sqrt(variance)
        inverse_stds[label], peaks[label] = 1 / std, compute_log_gaussian_peak(std)
    return True, lo, hi


@inlined
def _fill_class_totals(counts: FloatArray, start: int, stop: int, class_totals: FloatArray) -> float:
    """Sum `counts[start:stop]`, one column's categories, by class. Return the sum over all classes."""
    total = 0.0
    for label in range(len(class_totals)):
        class_total = 0.0
        for entry in range(start, stop):
            class_total += counts[entry, label]
        class_totals[label], total = class_total, total + class_total
    return total


@inlined
def _compute_pseudo_counts(
    counts: FloatArray, start: int, stop: int, k: float, m: float, prior: int
) -> tuple[float, float]:
    """Laplace smoothing is the m-estimate with a uniform prior and k rows for each category that has rows.

    Return the m of one column, and that uniform prior.
    """
    n_categories = 0
    for entry in range(start, stop if prior == LAPLACE_PRIOR else start):
        has_rows = False
        for count in counts[entry]:
            has_rows |= count > 0
        n_categories += has_rows
    return k * n_categories if prior == LAPLACE_PRIOR else m, 1 / max(n_categories, 1)


@inlined
def _fill_log_frequencies(
    counts: FloatArray,
    totals: FloatArray,
    total: float,
    m: float,
    uniform: float,
    priors: FloatArray,
    prior: int,
    logs: FloatArray,
) -> None:
    """Smooth one category's counts. A category with no rows, as after `forget`, is skipped."""
    category_total = 0.0
    for count in counts:
        category_total += count
    shared_prior = category_total / total if prior == SYMBOL_PRIOR else uniform
    for label in range(len(logs)):
        expected = priors[label] if prior == CLASS_PRIOR else shared_prior
        frequency = compute_m_estimate(counts[label], totals[label], m, expected) if category_total > 0 else 1.0
        logs[label] = _compute_log(frequency)


@kernel
def _fill_likelihoods(
    n_rows: float,
    sizes: FloatArray,
    moments: FloatArray,
    k: float,
    m: float,
    prior: int,
    model: Likelihoods,
    scratch: FloatArray,
) -> None:
    priors, class_totals = scratch[0], scratch[1]
    row_weight = _fill_priors(sizes, n_rows, k, priors)
    for label in range(len(sizes)):
        model.log_priors[label] = _compute_log(priors[label])
    for column in range(len(model.kinds)):
        if model.kinds[column] == GAUSSIAN:
            varies, model.extremes[column, 0], model.extremes[column, 1] = _fill_gaussians(
                moments, column, row_weight, model.means[column], model.inverse_stds[column], model.log_peaks[column]
            )
            model.kinds[column] = GAUSSIAN if varies else SKIPPED
        start, stop = model.starts[column], model.starts[column + 1]
        total = _fill_class_totals(model.counts, start, stop, class_totals)
        n_pseudo, uniform = _compute_pseudo_counts(model.counts, start, stop, k, m, prior)
        for entry in range(start, stop):
            counts, logs = model.counts[entry], model.log_frequencies[entry]
            _fill_log_frequencies(counts, class_totals, total, n_pseudo * row_weight, uniform, priors, prior, logs)


@kernel
def _score_row(
    n_rows: float,
    sizes: FloatArray,
    moments: FloatArray,
    counts: FloatArray,
    starts: IntArray,
    k: float,
    m: float,
    prior: int,
    row: FloatArray,
    scratch: FloatArray,
) -> None:
    sums, priors, means, scales, logs = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    row_weight = _fill_priors(sizes, n_rows, k, priors)
    for label in range(len(sums)):
        sums[label] = _compute_log(priors[label])
    for column in range(row.shape[1]):
        value, start, stop = row[0, column], starts[column], starts[column + 1]
        if value != value:
            continue
        if start < stop:
            total = _fill_class_totals(counts, start, stop, scales)
            n_pseudo, uniform = _compute_pseudo_counts(counts, start, stop, k, m, prior)
            category_counts = counts[start + int(value)]
            _fill_log_frequencies(category_counts, scales, total, n_pseudo * row_weight, uniform, priors, prior, logs)
        else:
            varies, lo, hi = _fill_gaussians(moments, column, row_weight, means, scales, logs)
            if not varies:
                continue
            value = min(max(value, lo), hi) if np.isinf(value) else value
            for label in range(len(sums)):
                log_density = compute_log_gaussian(value, means[label], scales[label], logs[label])
                logs[label] = max(log_density, MIN_LOG_DENSITY)
        for label in range(len(sums)):
            sums[label] += logs[label]
    max_sum, total = -np.inf, 0.0
    for log_sum in sums:
        max_sum = max(max_sum, log_sum)
    for label in range(len(sums)):
        sums[label] = np.exp(sums[label] - max_sum) if sums[label] - max_sum > -MAX_EXPONENT else 0.0
        total += sums[label]
    for label in range(len(sums)):
        sums[label] /= total


@kernel
def _score_rows(
    model: Likelihoods,
    views: IntArray,
    start: int,
    stop: int,
    as_logs: bool,
    output: FloatArray,
    values: FloatArray,
    sums: FloatArray,
) -> None:
    for block_start in range(start, stop, BLOCK_ROWS):
        n_rows = min(BLOCK_ROWS, stop - block_start)
        for label in range(len(sums)):
            for row in range(0, n_rows, LANES):
                store(sums[label], row, splat(model.log_priors[label], LANES))
        for column in range(len(views)):
            if model.kinds[column] != SKIPPED:
                read_values(views, column, block_start, n_rows, values)
                if model.kinds[column] == GAUSSIAN:
                    _add_log_densities(model, column, values, n_rows, sums)
                else:
                    _add_log_frequencies(model, column, values, n_rows, sums)
        if not as_logs:
            _apply_softmax(sums, n_rows)
        for label in range(len(sums)):
            for row in range(n_rows):
                output[unsigned(block_start + row), label] = sums[label, unsigned(row)]


@subroutine
def _add_log_densities(model: Likelihoods, column: int, values: FloatArray, n_rows: int, sums: FloatArray) -> None:
    lo, hi = model.extremes[column, 0], model.extremes[column, 1]
    lower, upper = model.fences[column, 0], model.fences[column, 1]
    for row in range(0, n_rows, LANES):
        x = load(values, row, LANES)
        x = where(absolute(x) == np.inf, minimum(maximum(x, lo), hi), x)
        store(values, row, where((x >= lower) & (x <= upper), x, np.nan))
    for label in range(len(sums)):
        mean, inverse_std = model.means[column, label], model.inverse_stds[column, label]
        log_peak = model.log_peaks[column, label]
        for row in range(0, n_rows, LANES):
            x, offset = load(values, row, LANES), label * BLOCK_ROWS + row
            log_densities = maximum(compute_log_gaussian(x, mean, inverse_std, log_peak), MIN_LOG_DENSITY)
            store(sums, offset, load(sums, offset, LANES) + where(x == x, log_densities, 0.0))


@subroutine
def _add_log_frequencies(model: Likelihoods, column: int, values: FloatArray, n_rows: int, sums: FloatArray) -> None:
    start, stop, entries = model.starts[column], model.starts[column + 1], stack_array(np.int64, BLOCK_ROWS)
    if model.kinds[column] == BINNED:
        find_bins(model.upper_edges, start, stop, values, n_rows, entries)
    for row in range(0, n_rows, LANES):
        if model.kinds[column] == BINNED:
            indices = load(entries, row, LANES)
        else:
            codes = load(values, row, LANES)
            codes = where((codes == codes) & (iota(LANES) < n_rows - row), codes, 0.0)
            indices = convert(convert(codes, np.int32), np.int64) + start
        store(entries, row, indices * len(sums))
    for label in range(len(sums)):
        logs = model.log_frequencies.reshape(-1)[label:]
        for row in range(0, n_rows, LANES):
            x, offset = load(values, row, LANES), label * BLOCK_ROWS + row
            store(sums, offset, load(sums, offset, LANES) + where(x == x, gather(logs, entries, row, LANES), 0.0))


@subroutine
def _apply_softmax(sums: FloatArray, n_rows: int) -> None:
    for row in range(0, n_rows, LANES):
        max_sum, total = splat(-np.inf, LANES), splat(0.0, LANES)
        for offset in range(row, sums.size, BLOCK_ROWS):
            max_sum = maximum(load(sums, offset, LANES), max_sum)
        for offset in range(row, sums.size, BLOCK_ROWS):
            logs = load(sums, offset, LANES) - max_sum
            odds = where(logs > -MAX_EXPONENT, vector_exp(logs), 0.0)
            store(sums, offset, odds)
            total += odds
        for offset in range(row, sums.size, BLOCK_ROWS):
            store(sums, offset, load(sums, offset, LANES) / total)
