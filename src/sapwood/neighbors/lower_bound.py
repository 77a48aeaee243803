"""A fast lower bound on Aha's distance, which filters out nearly every row before exact distances are computed.

Values are quantized to int16 codes and stored in blocks of 64 rows, two columns to a 32-bit lane. The bound allows
for the rounding, so it never rejects a true neighbor. It is a sum of squares if p >= 2 and of absolute differences if
p >= 1, since a power mean is nondecreasing in its exponent. A wide table is summed one band of columns at a time.

A column that is missing in both rows is excluded from their distance, which is a mean. Assigning it the current k-th
distance instead does not change whether the mean is below that distance, and keeps the bound tight on sparse rows.
"""

from typing import NamedTuple

import numpy as np

from sapwood.neighbors.distance import PackedMetric
from sapwood.runtime.intrinsics import stack_array
from sapwood.runtime.jit import inlined, kernel, subroutine, unsigned
from sapwood.runtime.simd import (
    LANES,
    Vector,
    convert,
    extract_lane,
    floor,
    integer_abs,
    iota,
    load,
    maximum,
    minimum,
    multiply_add_pairs,
    pack_mask,
    reduce_sum,
    reinterpret,
    splat,
    store,
    where,
)
from sapwood.runtime.types import FloatArray, IntArray

BLOCK_SIZE = 64  # A block's sums take 8 of AVX2's 16 registers.
HALF_BLOCK_SIZE = BLOCK_SIZE // 2
BAND_PAIRS = 64  # Column pairs in a band. One block's band fits in the L1 cache.
# A numeric code is within MAX_SCALE / 2 of 0, and a category's is below N_CATEGORY_CODES. MISSING is far above both.
MAX_SCALE, N_CATEGORY_CODES, MISSING, NUMERIC_CUTOFF = 8190, 16384, 24576, 12288
MAX_BAND_NORM = 45_000  # Its square fits in an int32.
MAX_BOUND = 2**31 - 2  # MAX_BOUND + 1 marks a row that has been processed.

# An encoded query is fields x columns. With d = |code - CODE|, a column's difference is FAR if d > CUTOFF, and
# otherwise d + OFFSET. SHARES_MISSING marks a column that is missing in the query and in some training rows.
CODE, FAR, OFFSET, CUTOFF, SHARES_MISSING, MINUS_TWICE_CODE = range(6)
N_FIELDS = 6
# Specializations of that formula. Each pair of columns takes the cheapest that applies.
NUMERIC, NUMERIC_WITH_MISSING, CATEGORICAL, GENERAL, UNSQUARED = range(5)
N_FORMULAS = 5
# A band's plan holds the end offset of each formula, the sum of the query's squared codes, whether every pair is
# NUMERIC, and otherwise the pairs by formula.
QUERY_NORM, IS_NUMERIC, FIRST_PAIR = range(N_FORMULAS, N_FORMULAS + 3)


class Quantizer(NamedTuple):
    scales: FloatArray  # The number of codes that each column's range spans.
    total_weight: float
    unit_norm: float  # The norm, in codes, of a distance of 1.
    error_norm: float  # Rounding may add one code to each numeric difference.
    is_squared: bool
    shift: int  # The bits that each band's sum drops, so that the total fits in an int32.
    cutoffs: IntArray  # Each column's CUTOFF, which is 0 if it is categorical.
    max_codes: IntArray  # Over the training rows, so MISSING if any value is missing.


def create_quantizer(metric: PackedMetric) -> Quantizer:
    power = 2 if metric.p >= 2 else 1
    total_weight = float(metric.weights.sum())
    roots, norm = metric.weights ** (1 / power), total_weight ** (1 / power)
    band_weights = np.add.reduceat(metric.weights, np.arange(0, max(metric.width, 1), 2 * BAND_PAIRS))
    if power == 2:
        unit = min(MAX_SCALE, MAX_BAND_NORM / max(band_weights.max(), 1) ** 0.5)
    else:
        unit = MAX_SCALE * (metric.p >= 1)
    scales, shift = unit * roots * (metric.inverse_range > 0), (len(band_weights) - 1).bit_length()
    is_categorical = (metric.lo == metric.hi) & (metric.inverse_range > 0)
    cutoffs = np.where(is_categorical, 0, NUMERIC_CUTOFF).astype(np.int32)
    error_norm = float(np.count_nonzero(scales[~is_categorical])) ** (1 / power)
    max_codes = np.zeros(len(roots), np.int16)
    return Quantizer(scales, total_weight, unit * norm, error_norm, power == 2, shift, cutoffs, max_codes)


@inlined
def _quantize_values(metric: PackedMetric, quantizer: Quantizer, rows: FloatArray, row: int, column: int) -> Vector:
    """Return a row's int32 codes from `column` onward, with 0 beyond its end."""
    values = load(rows, row * metric.width + column, LANES)
    centered = (values - load(metric.lo, column, LANES)) * load(metric.inverse_range, column, LANES) - 0.5
    numbers = convert(floor(centered * load(quantizer.scales, column, LANES) + 0.5), np.int32)
    is_categorical = load(quantizer.cutoffs, column, LANES) == 0
    codes = where(is_categorical, convert(values, np.int32) & (N_CATEGORY_CODES - 1), numbers)
    codes = where(values == values, codes, MISSING)
    return where(convert(iota(LANES), np.int32) < metric.width - column, codes, 0)


@kernel
def quantize_rows(
    metric: PackedMetric, quantizer: Quantizer, rows: FloatArray, start: int, codes: IntArray, max_codes: IntArray
) -> None:
    """Fill `codes` with the rows from `start` onward, and raise `max_codes` to each column's maximum."""
    for row in range(len(codes)):
        for column in range(0, codes.shape[1], LANES):
            vector = convert(_quantize_values(metric, quantizer, rows, start + row, column), np.int16)
            store(max_codes, column, maximum(vector, load(max_codes, column, LANES)))
            if row * codes.shape[1] + column + LANES <= codes.size:  # The next row overwrites any excess.
                store(codes, row * codes.shape[1] + column, vector)
            else:
                for lane in range(codes.shape[1] - column):
                    codes[row, column + lane] = extract_lane(vector, lane)


@kernel
def fill_blocks(pairs: IntArray, order: IntArray, start: int, stop: int, blocks: IntArray, norms: IntArray) -> None:
    """Copy rows x pairs of codes, in `order`, into blocks x pairs x rows, and sum each band's squares into `norms`."""
    for block in range(start // BLOCK_SIZE, (stop + BLOCK_SIZE - 1) // BLOCK_SIZE):
        rows = order[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE]
        for band in range(norms.shape[1]):
            first_pair, stop_pair = band * BAND_PAIRS, min((band + 1) * BAND_PAIRS, pairs.shape[1])
            for lane in range(unsigned(len(rows))):
                for pair in range(unsigned(first_pair), unsigned(stop_pair)):
                    blocks[unsigned(block), pair, lane] = pairs[unsigned(rows[lane]), pair]
            sums = splat(np.int32(0), BLOCK_SIZE)
            for pair in range(first_pair, stop_pair):
                codes = _load_codes(blocks, block, pair)
                sums += multiply_add_pairs(codes, codes)
            store(norms, (block * norms.shape[1] + band) * BLOCK_SIZE, sums)


@subroutine
def encode_query(
    metric: PackedMetric, quantizer: Quantizer, queries: FloatArray, query: int, encoded: IntArray, plans: IntArray
) -> float:
    """Fill `encoded`, and each band's plan. Return the fraction of the weight whose columns have SHARES_MISSING."""
    n_pairs, shared_weights = (max(metric.width, 1) + 1) // 2, splat(0.0, LANES)
    for band in range(len(plans)):
        first_pair, stop_pair = band * BAND_PAIRS, min((band + 1) * BAND_PAIRS, n_pairs)
        norms, is_numeric = splat(np.int32(0), LANES), quantizer.is_squared
        for column in range(2 * first_pair, 2 * stop_pair, LANES):
            codes = _quantize_values(metric, quantizer, queries, query, column)
            scales, cutoffs = load(quantizer.scales, column, LANES), load(quantizer.cutoffs, column, LANES)
            is_missing, has_missing = codes == MISSING, load(quantizer.max_codes, column, LANES) == MISSING
            is_offset, half_scales = is_missing & (cutoffs != 0), convert(scales / 2.0, np.int32)
            codes = where(is_offset, 0, codes)
            far = where(cutoffs == 0, convert(scales, np.int32), where(is_offset, 0, half_scales + integer_abs(codes)))
            _store_field(encoded, CODE, column, codes)
            _store_field(encoded, FAR, column, far)
            _store_field(encoded, OFFSET, column, where(is_offset, half_scales, 0))
            _store_field(encoded, CUTOFF, column, cutoffs)
            _store_field(encoded, SHARES_MISSING, column, is_missing & has_missing)
            _store_field(encoded, MINUS_TWICE_CODE, column, codes * -2)
            norms += codes * codes
            shared_weights += where(is_missing & has_missing, load(metric.weights, column, LANES), 0.0)
            is_numeric &= pack_mask(is_missing | has_missing | (cutoffs == 0)) == 0
        plan, end = plans[band], FIRST_PAIR
        plan[QUERY_NORM], plan[IS_NUMERIC] = reduce_sum(norms), is_numeric
        for formula in range(0 if is_numeric else N_FORMULAS):
            for pair in range(first_pair, stop_pair):
                if _select_formula(quantizer, encoded, 2 * pair) == formula:
                    plan[end] = pair
                    end += 1
            plan[formula] = end
    return reduce_sum(shared_weights) / max(quantizer.total_weight, 1.0)


@inlined
def _store_field(encoded: IntArray, field: int, column: int, values: Vector) -> None:
    store(encoded, field * encoded.shape[1] + column, convert(values, np.int16))


@inlined
def _select_formula(quantizer: Quantizer, encoded: IntArray, left: int) -> int:
    right = left + 1
    if not quantizer.is_squared:
        return UNSQUARED
    if encoded[CUTOFF, left] != encoded[CUTOFF, right]:
        return GENERAL
    if encoded[OFFSET, left] | encoded[OFFSET, right] | encoded[SHARES_MISSING, left] | encoded[SHARES_MISSING, right]:
        return GENERAL
    if encoded[CUTOFF, left] == 0:
        return CATEGORICAL
    return NUMERIC_WITH_MISSING if max(quantizer.max_codes[left], quantizer.max_codes[right]) == MISSING else NUMERIC


@subroutine
def set_missing_penalty(quantizer: Quantizer, encoded: IntArray, distance: float) -> None:
    """Assign `distance` to columns that are missing in both rows. The bound then holds only within that distance."""
    for column in range(encoded.shape[1]):
        if encoded[SHARES_MISSING, column]:
            encoded[FAR if encoded[CUTOFF, column] else OFFSET, column] = int(quantizer.scales[column] * distance)


@inlined
def compute_max_bound(quantizer: Quantizer, distance: float) -> int:
    """Return the maximum bound of a row within `distance`."""
    norm = distance * quantizer.unit_norm * (1 + 1e-6)
    total = (norm + quantizer.error_norm) ** 2 if quantizer.is_squared else norm + quantizer.error_norm
    total /= 1 << quantizer.shift
    return int(total) + 1 if total < MAX_BOUND - 1 else MAX_BOUND


@inlined
def _splat_field(queries: IntArray, query: int, field: int, pair: int) -> Vector:
    return reinterpret(splat(queries[unsigned(query), field, unsigned(pair)], BLOCK_SIZE), np.int16)


@inlined
def _load_codes(blocks: IntArray, block: int, pair: int) -> Vector:
    return reinterpret(load(blocks, (block * blocks.shape[1] + pair) * BLOCK_SIZE, BLOCK_SIZE), np.int16)


@inlined
def _splat_half_field(queries: IntArray, query: int, field: int, pair: int) -> Vector:
    return reinterpret(splat(queries[unsigned(query), field, unsigned(pair)], HALF_BLOCK_SIZE), np.int16)


@inlined
def _compute_general_diffs(blocks: IntArray, start: int, queries: IntArray, query: int, pair: int) -> Vector:
    """Return the differences of half a block. `start` is the offset of its first pair in `blocks`."""
    codes = reinterpret(load(blocks, start + pair * BLOCK_SIZE, HALF_BLOCK_SIZE), np.int16)
    diffs = integer_abs(codes - _splat_half_field(queries, query, CODE, pair))
    is_far = diffs > _splat_half_field(queries, query, CUTOFF, pair)
    diffs += _splat_half_field(queries, query, OFFSET, pair)
    return where(is_far, _splat_half_field(queries, query, FAR, pair), diffs)


@inlined
def compute_band_bounds(
    blocks: IntArray, norms: IntArray, block: int, band: int, queries: IntArray, query: int, plan: IntArray
) -> Vector:
    """Return one band's term of each row's bound. `queries` are encoded, and hold pairs of columns like `blocks`."""
    if plan[IS_NUMERIC]:
        # Expanding the square saves the subtraction. It is exact, because integer sums wrap around.
        sums = load(norms, (block * norms.shape[1] + band) * BLOCK_SIZE, BLOCK_SIZE) + plan[QUERY_NORM]
        for pair in range(band * BAND_PAIRS, min((band + 1) * BAND_PAIRS, blocks.shape[1])):
            factors = _splat_field(queries, query, MINUS_TWICE_CODE, pair)
            sums += multiply_add_pairs(_load_codes(blocks, block, pair), factors)
        return sums
    sums = splat(np.int32(0), BLOCK_SIZE)
    for step in range(FIRST_PAIR, plan[NUMERIC]):
        pair = plan[unsigned(step)]
        diffs = _load_codes(blocks, block, pair) - _splat_field(queries, query, CODE, pair)
        sums += multiply_add_pairs(diffs, diffs)
    for step in range(plan[NUMERIC], plan[NUMERIC_WITH_MISSING]):
        pair = plan[unsigned(step)]
        diffs = _load_codes(blocks, block, pair) - _splat_field(queries, query, CODE, pair)
        diffs = minimum(diffs, _splat_field(queries, query, FAR, pair))
        sums += multiply_add_pairs(diffs, diffs)
    for step in range(plan[NUMERIC_WITH_MISSING], plan[CATEGORICAL]):
        pair = plan[unsigned(step)]
        is_different = _load_codes(blocks, block, pair) != _splat_field(queries, query, CODE, pair)
        diffs = where(is_different, _splat_field(queries, query, FAR, pair), 0)
        sums += multiply_add_pairs(diffs, diffs)
    if plan[CATEGORICAL] == plan[UNSQUARED]:
        return sums
    totals = stack_array(np.int32, BLOCK_SIZE)
    store(totals, 0, sums)
    for lane in range(0, BLOCK_SIZE, HALF_BLOCK_SIZE):  # These formulas need more registers for each row.
        start, half = block * blocks.shape[1] * BLOCK_SIZE + lane, load(totals, lane, HALF_BLOCK_SIZE)
        for step in range(plan[CATEGORICAL], plan[GENERAL]):
            diffs = _compute_general_diffs(blocks, start, queries, query, plan[unsigned(step)])
            half += multiply_add_pairs(diffs, diffs)
        for step in range(plan[GENERAL], plan[UNSQUARED]):
            diffs = _compute_general_diffs(blocks, start, queries, query, plan[unsigned(step)])
            half += multiply_add_pairs(diffs, splat(np.int16(1), BLOCK_SIZE))
        store(totals, lane, half)
    return load(totals, 0, BLOCK_SIZE)


@inlined
def compute_box_bound(quantizer: Quantizer, encoded: IntArray, boxes: IntArray, node: int) -> int:
    """Return the minimum bound of any codes between `boxes[node, 0]` and `boxes[node, 1]`."""
    totals = splat(0, LANES)
    for column in range(0, encoded.shape[1], LANES):
        lo, hi = _load_field(boxes, 2 * node, column), _load_field(boxes, 2 * node + 1, column)
        codes, far = _load_field(encoded, CODE, column), _load_field(encoded, FAR, column)
        outside, offsets = maximum(maximum(lo - codes, codes - hi), 0), _load_field(encoded, OFFSET, column)
        diffs = where(outside > _load_field(encoded, CUTOFF, column), far, outside + offsets)
        diffs = where(hi == MISSING, minimum(diffs, far), diffs)
        totals += convert(diffs * diffs if quantizer.is_squared else diffs, np.int64)
    return reduce_sum(totals) >> quantizer.shift


@inlined
def _load_field(fields: IntArray, field: int, column: int) -> Vector:
    return convert(load(fields, field * fields.shape[-1] + column, LANES), np.int32)
