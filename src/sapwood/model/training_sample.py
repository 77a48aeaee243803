"""The training rows that a fit sets aside: for the fingerprint, and for the summaries that `detect_drift` uses.

Summarizing needs predictions, which would slow every small fit. So a fit only copies a sample, which stays in memory
and is replaced by its summaries whenever the model is saved or pickled.
"""

from dataclasses import replace

import numpy as np

from sapwood.data.column_store import Matrix
from sapwood.data.dataset import BaseDataset, Dataset
from sapwood.data.schema import Kind
from sapwood.data.table import Table
from sapwood.drift.reference import ColumnSummary, DriftReference, TrainingSample
from sapwood.model.outputs import get_output_names, predict_outputs, requires_offset
from sapwood.model.protocols import Model, is_clustering
from sapwood.runtime.types import BoolArray, FloatArray, IntArray
from sapwood.validation.fingerprint import TrainingFingerprint, choose_hashed_rows

MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES = 500, 2000, 1 << 17
MAX_PREDICTED_ROWS, MAX_PREDICTED_VALUES = 10_000, 1 << 20
GOLDEN_FRACTION = (5**0.5 - 1) / 2


def _choose_sample_rows(n_rows: int, max_rows: int) -> IntArray:
    """Take one row of each equal range, at an irregular offset so that no cycle in the rows is aliased."""
    indices = np.arange(n_chosen := min(n_rows, max_rows))
    bounds = np.arange(n_chosen + 1) * n_rows // n_chosen
    return bounds[:-1] + (indices * GOLDEN_FRACTION % 1 * np.diff(bounds)).astype(np.int64)


def sample_training_rows(dataset: BaseDataset, n_threads: int) -> tuple[TrainingFingerprint | None, TrainingSample]:
    """Both results depend only on the row indices, and take one pass over a partitioned dataset."""
    n_rows, max_rows = len(dataset), MAX_SAMPLE_VALUES // len(dataset.schema)
    sampled = _choose_sample_rows(n_rows, min(max(max_rows, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS))
    hashed = choose_hashed_rows(n_rows)
    if not isinstance(dataset, Dataset):
        rows = np.union1d(sampled, hashed)

        def mark_rows(partition: Dataset) -> BoolArray:
            start, stop = rows.searchsorted([partition.first_row, partition.first_row + len(partition)])
            is_marked = np.zeros(len(partition), bool)
            is_marked[rows[start:stop] - partition.first_row] = True
            return is_marked

        dataset, sampled, hashed = dataset.gather_rows(mark_rows), rows.searchsorted(sampled), rows.searchsorted(hashed)
    fingerprint = TrainingFingerprint.from_dataset(dataset, hashed, n_threads) if dataset.target.size else None
    source = dataset.table.source
    columns = () if isinstance(source.columns, Matrix) else dataset.schema.columns
    unparsed = {column.name for column in columns if column.kind in (Kind.TEXT, Kind.FREE_TEXT)}
    sample = TrainingSample(source.take(sampled, unparsed), n_rows)
    return fingerprint and replace(fingerprint, n_rows=n_rows), sample


def get_drift_reference(model: Model) -> DriftReference | None:
    if not isinstance(sample := model.drift_reference_, TrainingSample):
        return sample
    if sample.reference is None:
        table = Table.from_schema(model.schema_, sample.source)
        columns = [
            ColumnSummary.from_values(column, table.store.read_column(index), sample.n_training_rows)
            for index, column in enumerate(table.schema.columns)
        ]
        sample.reference = DriftReference(len(table), columns, compute_prediction_moments(model, table)[0])
    return sample.reference


def compute_prediction_moments(model: Model, table: Table) -> tuple[FloatArray, int]:
    """Return (mean, variance) x outputs, and the number of rows that they are of. A cluster counts as a class."""
    if requires_offset(model):
        return np.zeros((2, 0)), len(table)
    n_outputs = model.n_clusters_ if is_clustering(model) else max(1, len(get_output_names(model)))
    rows = _choose_sample_rows(len(table), min(MAX_PREDICTED_ROWS, MAX_PREDICTED_VALUES // n_outputs))
    table = table if len(rows) == len(table) else table.take(rows, keep_schema=True)
    outputs = predict_outputs(model, table)
    outputs = outputs == np.arange(n_outputs) if is_clustering(model) else outputs
    with np.errstate(over="ignore", invalid="ignore"):
        return np.stack([outputs.mean(axis=0), outputs.var(axis=0)]), len(rows)
