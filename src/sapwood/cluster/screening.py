"""Nearest centers from float32 dot products, at a quarter of the arithmetic of float64 distances.

Up to a term that all centers share, a squared distance is linear in the clipped row. A label is accepted only if it
wins by more than the worst rounding error, so it is the label that the distances give.
"""

from typing import NamedTuple

import numpy as np

from sapwood.data.column_store import VECTOR_ROWS, read_vector
from sapwood.runtime.arrays import allocate_aligned, round_up
from sapwood.runtime.jit import inlined, subroutine, unsigned
from sapwood.runtime.simd import load, maximum, minimum, multiply_add, pack_mask, splat, store, where
from sapwood.runtime.types import FloatArray, IntArray

BAND_COLUMNS = 64  # Each band is summed apart, which limits the rounding error of a wide table.
HALF_VECTOR_ROWS = VECTOR_ROWS // 2
MAX_SCALE = 1e12  # Between this and its inverse, no product overflows or underflows.


class Screen(NamedTuple):
    """A center's score is its intercept plus its slopes times `clip(row - lo, 0, ranges)`. The arrays are float32."""

    lo: np.ndarray
    ranges: np.ndarray
    slopes: np.ndarray  # Centers x columns, padded to an even number of centers.
    intercepts: np.ndarray
    min_margin: float


NO_SCREEN = Screen._make([*(np.zeros(shape, np.float32) for shape in (0, 0, (0, 0), 0)), 0.0])


def create_screen(lo: FloatArray, scales: FloatArray, maxima: FloatArray, centers: FloatArray) -> Screen:
    """The arguments are those of a `Scaler`, and its scaled centers. Only numbers of moderate size are screened."""
    is_moderate = ((scales == 0) | (scales > 1 / MAX_SCALE)) & (np.maximum(scales, maxima) < MAX_SCALE)
    if not (len(lo) and is_moderate.all() and (magnitudes := np.abs(lo)).max() < MAX_SCALE**2):
        return NO_SCREEN
    ranges, mean = maxima / np.where(scales > 0, scales, np.inf), centers.mean(axis=0)
    deviations = centers - mean
    slopes = np.zeros((round_up(len(centers), 2), len(lo)), np.float32)
    intercepts = np.full(len(slopes), np.inf, np.float32)
    slopes[: len(centers)] = deviations * (-2 * scales)
    intercepts[: len(centers)] = (deviations * (centers + mean)).sum(axis=1)
    # An intercept is at most the sum of |slopes| * ranges, so a sum of whole bands is at most twice that.
    n_roundings = min(len(lo), BAND_COLUMNS) + 2 * (len(lo) // BAND_COLUMNS) + 8
    max_error = (np.abs(slopes) * (n_roundings * ranges + 2 * magnitudes)).sum(axis=1).max() * 2.0**-24
    distance_error = (len(lo) + 8) * (maxima * maxima).sum() * 2.0**-52
    min_margin = 2 * (max_error + distance_error) + MAX_SCALE**-2
    return Screen(lo.astype(np.float32), ranges.astype(np.float32), slopes, intercepts, float(min_margin))


def allocate_screen_tile(screen: Screen) -> np.ndarray:
    """Return a line for each column of a band, and then one for each center's scores."""
    if screen is NO_SCREEN:
        return screen.slopes
    return allocate_aligned((BAND_COLUMNS + len(screen.slopes), VECTOR_ROWS), np.float32)


@subroutine
def screen_rows(
    screen: Screen,
    views: IntArray,
    columns: IntArray,
    start: int,
    stop: int,
    tile: np.ndarray,
    scratch: FloatArray,
    labels: IntArray,
) -> int:
    """Label vectors of rows until one has a missing value or a near tie. Return its first row, or else `stop`."""
    for first_row in range(start, stop, VECTOR_ROWS):
        for center in range(len(screen.slopes)):
            store(tile, (BAND_COLUMNS + center) * VECTOR_ROWS, splat(screen.intercepts[center], VECTOR_ROWS))
        for first_column in range(0, len(columns), BAND_COLUMNS):
            n_lines = min(BAND_COLUMNS, len(columns) - first_column)
            for line in range(n_lines):
                column = unsigned(first_column + line)
                values = read_vector(views, columns[column], first_row, stop - first_row, scratch, np.float32)
                values = maximum(splat(np.float32(0), VECTOR_ROWS), values - screen.lo[column])
                store(tile, line * VECTOR_ROWS, minimum(splat(screen.ranges[column], VECTOR_ROWS), values))
            for center in range(0, len(screen.slopes), 2):
                _add_band_scores(screen, first_column, n_lines, center, tile)
        if not _select_clear_winners(screen, tile, first_row, labels):
            return first_row
    return stop


@inlined
def _add_band_scores(screen: Screen, first_column: int, n_lines: int, center: int, tile: np.ndarray) -> None:
    """Add to the scores of `center` and the next, which share each load."""
    first = second = splat(np.float32(0), VECTOR_ROWS)
    for line in range(n_lines):
        values, column = load(tile, line * VECTOR_ROWS, VECTOR_ROWS), unsigned(first_column + line)
        first = multiply_add(values, screen.slopes[unsigned(center), column], first)
        second = multiply_add(values, screen.slopes[unsigned(center + 1), column], second)
    offset = (BAND_COLUMNS + center) * VECTOR_ROWS
    store(tile, offset, load(tile, offset, VECTOR_ROWS) + first)
    store(tile, offset + VECTOR_ROWS, load(tile, offset + VECTOR_ROWS, VECTOR_ROWS) + second)


@inlined
def _select_clear_winners(screen: Screen, tile: np.ndarray, first_row: int, labels: IntArray) -> bool:
    for lane in range(0, VECTOR_ROWS, HALF_VECTOR_ROWS):
        best = load(tile, BAND_COLUMNS * VECTOR_ROWS + lane, HALF_VECTOR_ROWS)
        runner_up, winners = splat(np.float32(np.inf), HALF_VECTOR_ROWS), splat(np.int32(0), HALF_VECTOR_ROWS)
        for center in range(1, len(screen.slopes)):
            scores = load(tile, (BAND_COLUMNS + center) * VECTOR_ROWS + lane, HALF_VECTOR_ROWS)
            runner_up, winners = minimum(maximum(scores, best), runner_up), where(scores < best, center, winners)
            best = minimum(scores, best)
        if pack_mask(runner_up - best > screen.min_margin) != (1 << HALF_VECTOR_ROWS) - 1:
            return False
        store(labels, first_row + lane, winners)
    return True
