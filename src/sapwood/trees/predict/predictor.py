"""An ensemble's predictions for a table or one row, by the fastest kernel. All kernels give the same bits."""

from functools import cached_property
from weakref import finalize, ref

import numpy as np

from sapwood.data.column_store import ColumnStore, SparseMatrix
from sapwood.data.table import Table
from sapwood.objectives.links import Link
from sapwood.runtime.arrays import allocate_aligned, round_up
from sapwood.runtime.progress import show_progress
from sapwood.runtime.simd import BLOCK_ROWS
from sapwood.runtime.threads import parallel_map, split_range, split_range_for_threads
from sapwood.trees.ensemble import Ensemble
from sapwood.trees.predict.binned import BinnedTrees, allocate_block, pack_binned_trees, predict_binned
from sapwood.trees.predict.bitvector import MAX_NODES, ScanTrees, pack_scan_trees, predict_by_scan
from sapwood.trees.predict.one_row import get_row_kernel, make_descriptors
from sapwood.trees.predict.packing import ROOT, pack_trees
from sapwood.trees.predict.traversal import CLIP_LINK, NO_ENTRIES, allocate_row_block, predict_by_traversal

MIN_ROWS_TO_SCAN = 32
STEP_COST = 3  # Of one row at one node, in the units of `split_range_for_threads`.
# Packing a node costs about as much as it saves on this many traversals of its tree.
SCAN_PACKING_COST, BINNED_PACKING_COST = 8, 1
BINNED_BLOCK_BYTES = 1 << 20  # The bins and totals of one task's rows, which should stay in the cache.
MAX_SCANNED_DENSITY = 0.25  # Above it, binning whole columns is faster than binning each stored entry.
NO_VIEWS, NO_SLOTS = np.zeros((0, 0), np.int64), np.zeros(0, np.uint32)


class Predictor:
    """An ensemble packed for prediction. Calls affect only which kernel later ones use, so threads may share it."""

    def __init__(self, ensemble: Ensemble) -> None:
        self._ensemble, self._features = ref(ensemble), ensemble.features
        self._packed = pack_trees(ensemble)
        self._link, self._n_predictions = int(ensemble.link), ensemble.n_predictions
        self._descriptors = make_descriptors(self._packed, self._n_predictions)
        self._descriptors_address = 0 if self._descriptors is None else self._descriptors.ctypes.data
        self._row_shape, self._n_batch_rows = (1, self._n_predictions), 0

    @cached_property
    def _n_steps(self) -> float:
        """The mean number of nodes that a training row visits, and at least what balanced trees would give."""
        weights, roots = self._ensemble().weight, self._packed.trees[:, ROOT]  # type: ignore[union-attr]
        with np.errstate(all="ignore"):
            per_tree = np.fmax(weights.sum() / weights[roots].sum(), np.log2(np.divide(len(weights), len(roots))))
        return float(np.fmin(per_tree * len(roots), len(weights)))

    @cached_property
    def _binned_trees(self) -> BinnedTrees | None:
        return pack_binned_trees(self._ensemble())  # type: ignore[arg-type]

    @cached_property
    def _scan(self) -> ScanTrees | None:
        return pack_scan_trees(self._ensemble())  # type: ignore[arg-type]

    @cached_property
    def _column_slots(self) -> np.ndarray:
        """Each column's slot plus 1, or 0 if it is not used."""
        slots = np.zeros(self._features.n_columns, np.uint32)
        slots[self._packed.used_features] = np.arange(1, len(self._packed.used_features) + 1)
        return slots

    def predict_row(self, row: np.ndarray, are_fractions: bool = False) -> np.ndarray:
        """Predict one encoded row, a float64 or float32 array of 1 x columns, followed by its text features."""
        link = CLIP_LINK if are_fractions else self._link
        if not self._descriptors_address:
            return self._predict(ColumnStore(row.T, 1), link, self._n_predictions, 1)
        predictions = np.empty(self._row_shape)
        get_row_kernel()(self._descriptors_address, link, row.tobytes(), row.itemsize, predictions)
        return predictions

    def predict_batch(self, table: Table, n_threads: int, are_fractions: bool = False) -> np.ndarray:
        """Return rows x predictions for a table encoded by the schema that the ensemble was fitted on.

        With `are_fractions` there is no link, and the sums are clipped to [0, 1].
        """
        store = self._features.append_text_features(table.store, n_threads)
        return self._predict(store, CLIP_LINK if are_fractions else self._link, self._n_predictions, n_threads)

    def predict_raw(self, table: Table, n_threads: int) -> np.ndarray:
        """Return rows x outputs: the sums before the link."""
        store = self._features.append_text_features(table.store, n_threads)
        return self._predict(store, int(Link.IDENTITY), len(self._packed.base), n_threads)

    def _select_trees(self, n_rows: int, is_sparse: bool) -> ScanTrees | BinnedTrees | None:
        """Return the form of the trees for the fastest kernel, or None for the plain traversal."""
        if n_rows < MIN_ROWS_TO_SCAN:
            return None
        self._n_batch_rows += n_rows
        n_trees, n_nodes = len(self._packed.trees), len(self._packed.nodes)
        traversals_per_node = self._n_batch_rows * n_trees / n_nodes
        is_worth_binning = self._n_steps > len(self._packed.used_features)  # Each costs about the same.
        if n_nodes <= MAX_NODES * n_trees:
            if traversals_per_node < SCAN_PACKING_COST or not (is_worth_binning or is_sparse):
                return None
            if self._scan is not None:
                return self._scan
        is_binned = is_worth_binning and n_rows >= BLOCK_ROWS and traversals_per_node >= BINNED_PACKING_COST
        return self._binned_trees if is_binned else None

    def _predict(self, store: ColumnStore, link: int, width: int, n_threads: int) -> np.ndarray:
        packed, n_rows = self._packed, store.n_rows
        matrix = store.columns if isinstance(store.columns, SparseMatrix) and not self._features.transforms else None
        predictions, trees = np.empty((n_rows, width)), self._select_trees(n_rows, matrix is not None)
        if matrix is None or isinstance(trees, BinnedTrees) or (trees and matrix.density > MAX_SCANNED_DENSITY):
            views, sparse = store.views, (NO_ENTRIES, NO_SLOTS)
        else:
            views, sparse = NO_VIEWS, (matrix.by_row, self._column_slots)
        needs_sums = not isinstance(trees, BinnedTrees) or link > Link.IDENTITY

        def predict_range(span: tuple[int, int]) -> None:
            start, stop = span
            sums = allocate_aligned((width * needs_sums, BLOCK_ROWS), np.float64)
            if isinstance(trees, ScanTrees):
                block = allocate_aligned((2 * len(trees.axis_features) + 2, BLOCK_ROWS), np.uint8)
                predict_by_scan(trees, packed, link, views, sparse, start, stop, block, sums, predictions)
            elif isinstance(trees, BinnedTrees):
                bins_and_totals = allocate_block(trees, link, predictions[start:stop], len(packed.base))
                predict_binned(trees, packed, link, views, start, stop, bins_and_totals, sums, predictions)
            else:
                scratch = allocate_row_block(packed, min(BLOCK_ROWS, stop - start))
                predict_by_traversal(packed, link, views, sparse, start, stop, scratch, sums, predictions)
            advance(stop - start)

        n_values_read = len(packed.used_features) if trees and len(views) else len(sparse[0].values) / max(n_rows, 1)
        work_per_row = n_values_read + len(packed.trees) * packed.values.shape[1]
        work_per_row += 0 if isinstance(trees, ScanTrees) else STEP_COST * self._n_steps
        tasks = split_range_for_threads(n_rows, work_per_row, n_threads, BLOCK_ROWS)
        if isinstance(trees, BinnedTrees) and len(packed.trees) > 1:
            # Each task reads every tree, so it takes as many rows as the cache allows.
            task_rows = 1 + BINNED_BLOCK_BYTES // (len(trees.axis_features) + 8 * width)
            task_rows = -(-n_rows // round_up(-(-n_rows // task_rows), n_threads))
            tasks = split_range(n_rows, round_up(task_rows, BLOCK_ROWS))
        with show_progress("Predicting", n_rows) as advance:
            parallel_map(predict_range, tasks, n_threads)
        return predictions


# Kept beside the ensembles rather than in them, so that predicting changes no model and pickles stay small.
# The key is the ensemble's id, since a WeakKeyDictionary would slow a one-row call.
_predictors: dict[int, Predictor] = {}


def get_predictor(ensemble: Ensemble) -> Predictor:
    """Return the predictor that lives as long as `ensemble` does."""
    if predictor := _predictors.get(id(ensemble)):
        return predictor
    finalize(ensemble, _predictors.pop, id(ensemble), None).atexit = False
    return _predictors.setdefault(id(ensemble), Predictor(ensemble))
