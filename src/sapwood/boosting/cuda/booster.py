"""The host side of a CUDA booster: it queues whole trees as graphs, and collects the finished ones."""

from itertools import count

import numpy as np

from sapwood.boosting.backend import Booster, ProgressCallback, Trees
from sapwood.boosting.cuda import binning, gradients, histogram, leaf_values, partition, splitting
from sapwood.boosting.cuda.allocation import allocate_state
from sapwood.boosting.cuda.device import open_device
from sapwood.boosting.cuda.grower import plan_root, plan_splits
from sapwood.boosting.cuda.node_order import renumber_nodes
from sapwood.boosting.cuda.state import MAX_BINS, TILE_COLUMNS, DeviceLayout, count_row_blocks
from sapwood.boosting.dataset import BinnedDataset
from sapwood.boosting.leaf_values import N_DIGITS
from sapwood.boosting.linear_init import LinearTerms
from sapwood.boosting.state import DONE, NONE, STATUS, UNLIMITED, UPDATE_GRADIENTS
from sapwood.objectives.base import Gradients
from sapwood.runtime.arrays import compute_offsets
from sapwood.runtime.threads import stop_if_cancelled

RESIDENT_BLOCKS = 4  # For each multiprocessor.
STEPS_PER_POLL = 16  # A deep tree is checked for completion this often.
# The trees that are queued at once cover at most this many bins, so that Ctrl-C is prompt.
MAX_QUEUED_BINS, MAX_QUEUED_TREES = 1 << 33, 32


class CudaBooster(Booster):
    def __init__(self, data: BinnedDataset, settings: np.ndarray, max_rounds: int, linear_terms: LinearTerms) -> None:
        self.data, self.settings, self.max_rounds, self.collected_trees = data, settings[0], max_rounds, []
        self._status_array = np.zeros(1, STATUS)
        self.status = self._status_array[0]
        self.status["pending_tree"] = NONE

        self._device = device = open_device()
        columns = data.layout.columns
        tile_heights = np.maximum.reduceat(columns["n_bins"], range(0, len(columns), TILE_COLUMNS))
        descriptions = (
            columns,
            compute_offsets(tile_heights),
            np.flatnonzero(columns["is_categorical"]),
        )
        self._layout = DeviceLayout(data.layout.by_row, *map(device.upload, descriptions))
        self._state, self._max_steps = allocate_state(device, data, self._layout, settings, int(tile_heights.sum()))
        self._task_blocks = RESIDENT_BLOCKS * device.multiprocessor_count
        self._row_blocks = min(count_row_blocks(len(data.weights)), self._task_blocks)
        self._initialize_scores(linear_terms)
        self._capture_update_graph()
        if max_rounds:
            self._capture_tree_graphs(int(tile_heights.max()))

    def run_rounds(self, n_rounds: int = UNLIMITED, advance: ProgressCallback | None = None) -> None:
        status = self.status
        status["request"], status["last_round"] = UPDATE_GRADIENTS, min(self.n_rounds + n_rounds, self.max_rounds)
        self._device.upload(self._status_array, self._state.plan.status)
        for _ in range(1 if status["loss_scale"] else 2):  # The very first update only finds the scales.
            self._update_gradients()
        if self.n_rounds == status["last_round"]:
            self._download_status()
        finished_trees = None
        while status["request"] != DONE:
            previous_round = self.n_rounds
            self._queue_trees()
            self._collect_trees(finished_trees)  # The device is busy meanwhile.
            finished_trees = self._download_trees()
            if advance is not None:
                advance(self.n_rounds - previous_round)
            stop_if_cancelled()
        self._collect_trees(finished_trees)

    def get_scores(self) -> np.ndarray:
        return self._device.download(self._state.rows.scores)

    def set_scores(self, scores: np.ndarray) -> None:
        self._device.upload(np.broadcast_to(scores, self._state.rows.scores.shape), self._state.rows.scores)

    def get_best_scores(self) -> np.ndarray:
        rows = self._state.rows
        return self._device.download(rows.scores if self.best_round == self.n_rounds else rows.best_scores)

    def get_gradients(self) -> np.ndarray:
        return self._device.download(self._state.rows.derivatives[: self.data.objective.n_outputs])[:, :, 0]

    def set_gradients(self, gradients: Gradients) -> None:
        for index, values in enumerate(gradients):
            for output, column in enumerate(values.T):
                self._device.upload(column, self._state.rows.targets[3 * output + index][: len(column)])

    def get_losses(self) -> np.ndarray:
        return self._device.download(self._state.grower.losses[: self.n_rounds + 1]) / self.data.totals.weights

    def _initialize_scores(self, linear_terms: LinearTerms) -> None:
        device, scores = self._device, self._state.rows.scores
        terms = np.zeros((len(linear_terms), MAX_BINS, len(scores)))
        for term, (bin_scores, _) in zip(terms, linear_terms.values(), strict=True):
            term[: len(bin_scores)] = bin_scores
        inputs = [*map(device.upload, (self.data.initial_scores, np.array([*linear_terms], np.int64), terms))]
        device.bind(binning.initialize_scores, self._row_blocks, self._layout.words, *inputs, scores)()
        device.synchronize()

    def _capture_update_graph(self) -> None:
        bind, (rows, plan, reports, grower, workspace) = self._device.bind, self._state
        update = [bind(gradients.start_update, 1, plan)] if self.settings["shares_trees"] else []
        update.append(bind(gradients.update_gradients, self._row_blocks, rows, plan, workspace))
        update.append(bind(gradients.finish_update, 1, plan, reports, grower, workspace))
        self._update_gradients = self._device.capture(update)

    def _capture_tree_graphs(self, max_tile_height: int) -> None:
        bind, (rows, plan, reports, grower, workspace) = self._device.bind, self._state
        layout, row_blocks, task_blocks = self._layout, self._row_blocks, self._task_blocks

        start = [bind(gradients.pack_gradients, row_blocks, rows, plan, workspace)]
        start.append(bind(plan_root, 1, layout, plan, grower, workspace))
        self._start_tree = self._device.capture(start)

        shared_bytes = max_tile_height * TILE_COLUMNS * histogram.SHARED_BYTES_PER_BIN
        step = [bind(histogram.build_histograms, task_blocks, layout, rows, plan, workspace, shared_bytes=shared_bytes)]
        if len(layout.categorical_columns):
            step.append(bind(splitting.rank_categories, task_blocks, layout, plan, workspace))
        step.append(bind(splitting.search_columns, task_blocks, layout, plan, workspace))
        step.append(bind(splitting.choose_splits, task_blocks, layout, plan, workspace))
        step.append(bind(plan_splits, 1, layout, plan, grower, workspace))
        step.append(bind(partition.partition_rows, 2 * task_blocks, layout, rows, plan, workspace))
        self._run_step = self._device.capture(step)

        finish = [bind(leaf_values.sum_by_leaf, row_blocks, layout, rows, plan, reports, workspace)]
        for _ in range(N_DIGITS if self.settings["has_quantile_leaves"] else 0):
            finish.append(bind(leaf_values.sum_by_digit, row_blocks, rows, plan, reports))
            finish.append(bind(leaf_values.choose_digits, 1, plan, reports))
        is_monotone = int(self.data.monotone_constraints.any())
        finish.append(bind(leaf_values.finish_tree, 1, plan, reports, grower, workspace, is_monotone))
        self._finish_tree = self._device.capture(finish)

    def _queue_trees(self) -> None:
        """Queue as many trees as the node array can hold. After an early stop, their kernels return at once."""
        plan = self._state.plan
        trees_per_round = self.data.objective.n_outputs // len(plan.values)
        first_tree = self.n_rounds * trees_per_round + int(self.status["output"])
        tree_count = min(
            int(self.status["last_round"]) * trees_per_round - first_tree,
            len(plan.nodes) // (2 * int(self.settings["max_leaves"])),
            max(1, MAX_QUEUED_BINS // (len(self.data.weights) * len(self._layout.columns))),
            MAX_QUEUED_TREES,
        )
        self._reserve_losses(self.n_rounds + tree_count + 1)
        for tree in range(first_tree, first_tree + tree_count):
            self._start_tree()
            for step in count(1):
                self._run_step()
                if step == self._max_steps or (step % STEPS_PER_POLL == 0 and self._is_tree_grown()):
                    break
            self._finish_tree()
            # A rejected tree delays the end of its round. Until then, the update's kernels return at once.
            if (tree + 1) % trees_per_round == 0 or self.settings["sample_fraction"] < 1:
                self._update_gradients()

    def _reserve_losses(self, round_count: int) -> None:
        """Grow the loss history, which only the update graph uses. Under early stopping `max_rounds` may be huge."""
        grower = self._state.grower
        if round_count > len(grower.losses):
            losses = np.pad(self._device.download(grower.losses), ((0, round_count), (0, 0)))
            self._state = self._state._replace(grower=grower._replace(losses=self._device.upload(losses)))
            self._capture_update_graph()

    def _is_tree_grown(self) -> bool:
        return self._device.download(self._state.plan.status)["n_batch"][0] == 0

    def _download_status(self) -> None:
        self._status_array[:] = self._device.download(self._state.plan.status)

    def _download_trees(self) -> Trees:
        """Wait for the queued trees, and empty the node array."""
        device, plan = self._device, self._state.plan
        self._download_status()
        node_count, self.status["first_node"] = int(self.status["first_node"]), 0
        device.upload(self._status_array, plan.status)
        values = [device.download(plan.values[position][:node_count]) for position in range(len(plan.values))]
        return device.download(plan.nodes[:node_count]), np.column_stack(values)

    def _collect_trees(self, trees: Trees | None) -> None:
        if trees is not None:
            batch_size = int(self.settings["batch_size"])
            self.collected_trees.append(trees if self.settings["is_best_first"] else renumber_nodes(*trees, batch_size))
