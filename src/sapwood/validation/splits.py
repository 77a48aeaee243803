"""Every train/test split in sapwood, so that `time` and `groups` apply to all of them.

Each row gets a position in [0, 1). The highest positions are held out, and folds are equal intervals of positions.
With both `time` and `groups`, a row that is neither tested nor earlier and in another group is on neither side.
"""

from zlib import crc32

import numpy as np

from sapwood.data.adapters import RawColumn, format_object, take_column_rows
from sapwood.data.dataset import BaseDataset, Dataset, RowFunction, concatenate_columns
from sapwood.data.encoding import factorize_column
from sapwood.data.inference import infer_column
from sapwood.data.schema import Kind
from sapwood.data.table import Table
from sapwood.runtime.errors import SapwoodError
from sapwood.runtime.random import draw_row_uniforms

POSITION_STREAM, CROSS_FITTING_STREAM = 1, 4
MAX_STRATIFIED_ROWS = 100_000  # Above this, chance balances the classes and a position depends on no other row.
POSITION_SAMPLE_ROWS = 50_000
MAX_SHORT_GROUP_LAG = 0.1  # The mean distance, in positions, from the start of a group to its rows.


def mark_held_out(table: Table, fraction: float, seed: int, classes: np.ndarray | None = None) -> np.ndarray:
    """Mark about `fraction` of the rows. None is marked if no split is possible, as with a single group."""
    positions = _compute_positions(table, seed, classes)
    threshold = min(1 - fraction, positions.max())
    is_test = positions >= threshold if threshold > positions.min() else positions > threshold
    return is_test & mark_trainable(table, is_test).any()


def mark_trainable(table: Table, is_test: np.ndarray) -> np.ndarray:
    """Mark the rows that a model may train on if it is tested on `is_test`."""
    if table.time is None or table.groups is None or not is_test.any():
        return ~is_test
    timestamps, codes = _read_timestamps(table, table.time), _read_group_codes(table, table.groups)
    return (timestamps < timestamps[is_test].min()) & ~np.isin(codes, codes[is_test])


def make_folds(
    table: Table, n_folds: int, seed: int, classes: np.ndarray | None = None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return up to `n_folds` (train, test) masks. With `time`, each trains only on rows before its test rows."""
    positions = _compute_positions(table, seed, classes)
    if table.time is None:
        folds = (positions * n_folds).astype(int)
        pairs = [(folds != fold, folds == fold) for fold in range(n_folds)]
    else:
        periods = _split_into_periods(positions, n_folds + 1)
        pairs = [(mark_trainable(table, periods >= period), periods == period) for period in range(1, n_folds + 1)]
    return [(train, test) for train, test in pairs if train.any() and test.any()]


def assign_folds(table: Table, n_folds: int, seed: int) -> np.ndarray:
    """Return every row's fold for cross-fitting: by group, or else by period, or else at random."""
    if table.groups is not None:
        positions = _compute_group_positions(table, table.groups, seed)
    elif table.time is not None:
        positions = _compute_time_positions(table, table.time)
    else:
        positions = draw_row_uniforms(seed, CROSS_FITTING_STREAM, len(table))
    return (positions * n_folds).astype(np.int64)


def compute_training_order(table: Table, seed: int) -> np.ndarray:
    """Order the rows by `time`, or else at random, so that the order of the input has no effect."""
    if table.time is None:
        return np.random.default_rng(seed).permutation(len(table))
    return np.argsort(_read_timestamps(table, table.time), kind="stable")


def describe_split(table: Table) -> str:
    """Return the end of the phrase "held out ..."."""
    if table.time is not None:
        groups = "" if table.groups is None else f", in groups of {table.groups!r} that are not trained on"
        return f"by time, the latest in {table.time!r}{groups}"
    return "at random" if table.groups is None else f"as whole groups of {table.groups!r}"


def make_split_functions(dataset: BaseDataset, fraction: float, seed: int) -> tuple[RowFunction, RowFunction]:
    """Return the functions that mark any partition's training rows and its held-out rows."""
    table, boundary = dataset.sample_partition.table, 1 - fraction
    functions = [make_position_function(dataset, seed)]
    if table.time is not None and table.groups is not None:
        functions.append(_make_position_function(dataset, seed, table.time, None))
        boundary = 1 / (1 + (fraction / boundary) ** 0.5)  # Then `fraction` of the rows on either side are held out.
    return (
        lambda part: np.logical_and.reduce([compute(part) < boundary for compute in functions]),
        lambda part: np.logical_and.reduce([compute(part) >= boundary for compute in functions]),
    )


def make_position_function(dataset: BaseDataset, seed: int) -> RowFunction:
    """Return a function for the positions of any partition's rows: by group, or else by time, or else at random."""
    table = dataset.sample_partition.table
    return _make_position_function(dataset, seed, table.time if table.groups is None else None, table.groups)


def sample_groups(dataset: BaseDataset, sample_size: float, seed: int) -> Dataset:
    """Load whole groups into memory: about `sample_size` rows, and at least one group."""
    compute_positions = make_position_function(dataset, seed)
    lowest = min(dataset.partitions.collect(lambda part: float(compute_positions(part).min())))
    threshold = max(sample_size / len(dataset), lowest)
    return dataset.gather_rows(lambda part: compute_positions(part) <= threshold)


def _make_position_function(dataset: BaseDataset, seed: int, time: str | None, groups: str | None) -> RowFunction:
    """Times and groups come from a bounded sample."""
    n_rows = len(dataset)

    def draw_positions(part: Dataset) -> np.ndarray:
        return draw_row_uniforms(seed, CROSS_FITTING_STREAM, len(part), part.first_row)

    if time is None and groups is None:
        return draw_positions

    def sample_partition(part: Dataset) -> RawColumn:
        column = part.table.raw(str(groups)) if time is None else _read_timestamps(part.table, time)
        return take_column_rows(column, np.flatnonzero(draw_positions(part) * n_rows < POSITION_SAMPLE_ROWS))

    sample = concatenate_columns([chunk for chunk in dataset.partitions.collect(sample_partition) if len(chunk)])
    if time is not None:
        timestamps = np.sort(np.asarray(sample))
        return lambda part: np.searchsorted(timestamps[:-1], _read_timestamps(part.table, time)) / len(timestamps)
    values, codes = factorize_column(sample)
    keys = values.to_pylist() + [None] * bool((codes < 0).any())
    known = dict(zip(keys, _draw_group_positions(len(keys), seed), strict=True))

    def look_up_positions(part: Dataset) -> np.ndarray:
        values, codes = factorize_column(part.table.raw(str(groups)), in_order=False)
        positions = [known[key] if key in known else _hash_group(key, seed) for key in [*values.to_pylist(), None]]
        return np.array(positions)[codes]

    return look_up_positions


def _compute_positions(table: Table, seed: int, classes: np.ndarray | None = None) -> np.ndarray:
    if table.time is not None:
        positions = _compute_time_positions(table, table.time)
        return positions if table.groups is None else _combine_with_groups(positions, table, table.groups, seed)
    if table.groups is not None:
        return _compute_group_positions(table, table.groups, seed)
    uniforms = draw_row_uniforms(seed, POSITION_STREAM, len(table))
    if len(table) > MAX_STRATIFIED_ROWS:
        return uniforms
    return _space_evenly(uniforms, np.zeros(len(table), int) if classes is None else classes)


def _compute_time_positions(table: Table, time: str) -> np.ndarray:
    """Rows with equal timestamps have equal positions, so they are never split."""
    _, codes, counts = np.unique(_read_timestamps(table, time), return_inverse=True, return_counts=True)
    return ((np.cumsum(counts) - counts) / len(table))[codes]


def _compute_group_positions(table: Table, groups: str, seed: int) -> np.ndarray:
    codes = _read_group_codes(table, groups)
    return _draw_group_positions(codes.max() + 1, seed)[codes]


def _combine_with_groups(time_positions: np.ndarray, table: Table, groups: str, seed: int) -> np.ndarray:
    """Give short groups the position of their first row, so that each is tested whole.

    Long groups, as in a panel, all start early, which would leave nothing to train on. The late rows of randomly
    chosen groups are tested instead.
    """
    codes = _read_group_codes(table, groups)
    starts = np.ones(codes.max() + 1)
    np.minimum.at(starts, codes, time_positions)
    if (time_positions - starts[codes]).mean() <= MAX_SHORT_GROUP_LAG:
        return starts[codes]
    lower = np.minimum(time_positions, _compute_group_positions(table, groups, seed))
    return lower**2 / (lower**2 + (1 - lower) ** 2)  # The trainable fraction of the rows on either side of `lower`.


def _read_group_codes(table: Table, name: str) -> np.ndarray:
    """Rows with a missing group form one more."""
    groups, codes = factorize_column(table.raw(name))
    return np.where(codes < 0, len(groups), codes)


def _read_timestamps(table: Table, name: str) -> np.ndarray:
    """Rows with a missing time sort first, and so are never tested."""
    column, values, _ = infer_column("time", table.raw(name))  # Under its own name, `order_id` would be an identifier.
    if column.kind not in (Kind.NUMBER, Kind.DATE) or not isinstance(values, np.ndarray):
        raise SapwoodError(f"The time column {name!r} must hold dates or numbers, so that its order is known.")
    return np.fmax(values, -np.inf)


def _split_into_periods(positions: np.ndarray, period_count: int) -> np.ndarray:
    """Return each row's period. Periods have similar sizes, and none is empty if there are enough distinct times."""
    distinct, time_index = np.unique(positions, return_inverse=True)
    periods = np.arange(period_count := min(period_count, len(distinct)))
    starts = np.searchsorted((distinct * period_count).astype(int), periods)
    # A time with many rows can span several boundaries, so make the starts strictly increasing and in range.
    starts = periods + np.minimum(np.maximum.accumulate(starts - periods), len(distinct) - period_count)
    return np.searchsorted(starts, time_index, side="right") - 1


def _hash_group(group: object, seed: int) -> float:
    return crc32(f"{seed} {format_object(group)}".encode()) / 2**32


def _draw_group_positions(n_groups: int, seed: int) -> np.ndarray:
    return _space_evenly(draw_row_uniforms(seed, POSITION_STREAM, n_groups), np.zeros(n_groups, int))


def _space_evenly(uniforms: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Keep the order of `uniforms`, but space each stratum's rows evenly between 0 and 1."""
    order, sizes = np.lexsort((uniforms, strata)), np.bincount(strata)
    ranks = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[strata[order]]
    positions = np.empty(len(order))
    positions[order] = (ranks + 0.5) / sizes[strata[order]]
    return positions
