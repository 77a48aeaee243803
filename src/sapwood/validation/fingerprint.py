"""Hashes of a few hundred training rows, so that a score on those rows is never reported as held out.

A new row may equal a training row by chance, so the match count is tested against the rate at which rows repeat.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from sapwood.data.column_store import SparseMatrix, gather_values
from sapwood.data.dataset import Dataset
from sapwood.runtime.intrinsics import stack_array
from sapwood.runtime.jit import kernel
from sapwood.runtime.random import draw_bits_unsigned
from sapwood.runtime.simd import LANES, convert, load, reinterpret, store, where
from sapwood.runtime.threads import parallel_map, split_range_for_threads

MAX_HASHED_ROWS = 512
SIGNIFICANCE_LEVEL = 1e-3
BLOCK_ROWS = 128
Overlap = Literal["new", "seen", "unknown"]


@dataclass(frozen=True, eq=False)
class TrainingFingerprint:
    n_rows: int
    hashes: np.ndarray
    # The split columns at fit, which also apply when the model is scored.
    time: str | None = None
    groups: str | None = None
    is_weighted: bool = False
    is_partial: bool = False  # Training was continued, so the model has seen other rows too.

    @classmethod
    def from_dataset(cls, dataset: Dataset, rows: np.ndarray | None = None, n_threads: int = 1) -> TrainingFingerprint:
        table = dataset.table
        hashes = _hash_rows(dataset, choose_hashed_rows(len(dataset)) if rows is None else rows, n_threads)
        return cls(len(table), hashes, table.time, table.groups, dataset.weights is not None)

    @property
    def split_columns(self) -> tuple[str | None, str | None]:
        return self.time, self.groups

    def remove_rows(self, dataset: Dataset, is_renumbered: bool) -> TrainingFingerprint:
        """Drop the hashes of these rows. Hashes cover category codes, so none is valid if the codes changed."""
        is_kept = ~np.isin(self.hashes, _hash_rows(dataset, np.arange(len(dataset.table)))) & (not is_renumbered)
        return replace(self, hashes=self.hashes[is_kept])

    def check_overlap(self, dataset: Dataset) -> Overlap:
        """Test for training rows in `dataset`. The result is "unknown" if the test has too little power."""
        from scipy.special import bdtrc

        n_rows, n_hashes = len(dataset.table), self.hashes.size
        hashes, repeats = np.unique(_hash_rows(dataset, np.arange(n_rows)), return_counts=True)
        # Two bounds on the probability that an unrelated row is among these: Good-Turing's, and one by pairs.
        stored_repeats = np.unique(self.hashes, return_counts=True)[1]
        collision_rate = ((stored_repeats * (stored_repeats - 1)).sum() + 2) / max(n_hashes * (n_hashes - 1), 2)
        n_repeated = repeats[repeats > 1].sum() + 1
        margin = 3 * np.sqrt(min(n_repeated, n_rows + 1 - n_repeated))
        probability = min((n_repeated + margin) / (n_rows + 1), n_rows * collision_rate, 1.0)

        def is_significant(n_matches: float) -> bool:
            return n_matches >= 1 and bdtrc(int(n_matches) - 1, n_hashes, probability) < SIGNIFICANCE_LEVEL

        if is_significant(np.isin(self.hashes, hashes).sum().item()):
            return "seen"
        matches_at_half_overlap = n_hashes * min(n_rows / max(self.n_rows, 1), 1) / 2
        return "new" if is_significant(matches_at_half_overlap) else "unknown"


def choose_hashed_rows(n_rows: int) -> np.ndarray:
    n_hashed = min(n_rows, MAX_HASHED_ROWS)
    return np.arange(n_hashed) * n_rows // n_hashed


def _hash_rows(dataset: Dataset, rows: np.ndarray, n_threads: int = 1) -> np.ndarray:
    targets = dataset.target[rows].reshape(len(rows), -1)[:, 0]
    hashes = np.append(targets.astype(np.float64) + 0.0, np.zeros(LANES)).view(np.uint64) >> np.uint64(32)
    data = dataset.table.store
    if isinstance(data.columns, SparseMatrix):  # Finding a few rows in its columns would be slow.
        data, rows = data.take(rows), np.arange(len(rows))
    row_ranges = split_range_for_threads(len(rows), len(data.views), n_threads, BLOCK_ROWS)
    parallel_map(lambda span: _mix_in_values(data.views, rows[slice(*span)], hashes[span[0] :]), row_ranges, n_threads)
    return hashes[: len(rows)].astype(np.uint32)


@kernel
def _mix_in_values(views: np.ndarray, rows: np.ndarray, hashes: np.ndarray) -> None:
    values = stack_array(np.float64, BLOCK_ROWS)
    for start in range(0, len(rows), BLOCK_ROWS):
        block_rows = rows[start : start + BLOCK_ROWS]
        for column in range(len(views)):
            gather_values(views, column, block_rows, values)
            for row in range(0, len(block_rows), LANES):
                # As a float32, a value is unchanged by a round trip through a file or a float32 frame.
                singles = convert(load(values, row, LANES) + 0.0, np.float32)
                bits = convert(where(singles == singles, reinterpret(singles, np.uint32), 1), np.uint64)
                store(hashes, start + row, draw_bits_unsigned(load(hashes, start + row, LANES), bits))
