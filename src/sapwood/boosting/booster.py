"""The CPU back end: a pool of threads executes the requests of the grower, all inside one kernel.

On a cluster each worker runs the same kernel, which then returns after every request that has results.
"""

from collections.abc import Callable, Sequence

import numpy as np

from sapwood.boosting.backend import Backend, Booster, ProgressCallback
from sapwood.boosting.dataset import BinnedDataset, build_dataset
from sapwood.boosting.gradients import pack_gradients, update_gradients
from sapwood.boosting.grower import count_tasks, plan_next_request
from sapwood.boosting.histogram import build_histogram
from sapwood.boosting.layout import ROW_MAJOR_ONLY, Layout, compute_histogram_size, update_column_cache
from sapwood.boosting.leaf_scan import can_scan_leaves, scan_leaves
from sapwood.boosting.leaf_values import sum_by_digit, sum_by_leaf
from sapwood.boosting.linear_init import LinearTerms, compute_linear_scores
from sapwood.boosting.partition import apply_splits, mark_leaves
from sapwood.boosting.problem import BoosterParams, Problem
from sapwood.boosting.splitting import search_block
from sapwood.boosting.state import (
    APPLY_SPLITS,
    BUILD_HISTOGRAMS,
    DONE,
    NODE_BUFFER_SIZE,
    NONE,
    PACK_GRADIENTS,
    STANDALONE,
    START,
    SUM_LEAVES,
    TO_EXECUTE,
    TO_PLAN,
    TO_REDUCE,
    TO_SEARCH,
    UNLIMITED,
    UPDATE_GRADIENTS,
    State,
    allocate_state,
    create_settings,
)
from sapwood.objectives.base import Gradients
from sapwood.runtime.arrays import round_up
from sapwood.runtime.jit import kernel
from sapwood.runtime.simd import LANES
from sapwood.runtime.task_queue import (
    NO_TASK,
    POSTER_SPINS,
    SHUTDOWN,
    UNFINISHED,
    WORKER_SPINS,
    atomic_add,
    atomic_read,
    atomic_swap,
    claim_task,
    create_task_queue,
    post_tasks,
    run_workers,
    spin_wait,
)
from sapwood.runtime.threads import parallel_map, stop_if_cancelled

# In histogram updates per thread. The kernel returns about every tenth of a second, so that Python can handle Ctrl-C.
WORK_PER_CALL = 400_000_000
MIN_WORK_PER_THREAD = 20_000  # For one tree, in binned values and histogram bins.
# Below this many binned values, one booster for each thread is faster than all threads on one booster.
MIN_VALUES_TO_SHARD = 300_000
# Of the loss history, which doubles when full: with early stopping, `max_rounds` may be huge.
INITIAL_ROUND_CAPACITY = 2**14
COLUMN_USAGE_DECAY = 0.8  # Applied at each collection of trees.


@kernel
def execute_requests(queue: np.ndarray, thread: int, layout: Layout, state: State) -> None:
    """Execute tasks until the rounds are done, the node buffer is full, or WORK_PER_CALL is reached."""
    rows, reports, plan, histograms, grower, scratch = state
    status, spins, max_work = plan.status[0], 0, WORK_PER_CALL * len(scratch.counters)
    while not atomic_read(queue, SHUTDOWN):
        task = claim_task(queue, thread)
        if task != NO_TASK:
            if status.request == BUILD_HISTOGRAMS:
                part, counters = plan.tasks[task], scratch.counters[thread]
                if status.stage == TO_PLAN:  # The histograms are built and reduced.
                    is_built = part.part == 0
                else:
                    is_built = build_histogram(layout, rows, plan, histograms, part, counters)
                if is_built and status.stage != TO_REDUCE:
                    search_block(
                        layout, plan, histograms, part, scratch.cumulative[thread], scratch.score_bounds[thread]
                    )
            elif status.request == APPLY_SPLITS:
                apply_splits(layout, rows, plan, task, scratch.densified_column)
            elif status.request == UPDATE_GRADIENTS:
                update_gradients(rows, plan, reports, task, scratch.predictions[thread])
            elif status.request == PACK_GRADIENTS:
                pack_gradients(rows, plan, reports, task)
            elif status.request == SUM_LEAVES:
                if plan.settings[0].scans_leaves:
                    scan_leaves(layout, rows, plan, task)
                else:
                    mark_leaves(rows, plan, task)
                sum_by_leaf(rows, plan, reports, task)
            else:
                sum_by_digit(rows, plan, reports, task)
            atomic_add(queue, UNFINISHED, -1)
            spins = 0
        elif thread > 0 or atomic_read(queue, UNFINISHED):
            spins = spin_wait(spins, WORKER_SPINS if thread else POSTER_SPINS)
        else:
            is_full = status.first_node > status.node_buffer_size and status.request == PACK_GRADIENTS
            stage, should_pause = status.stage, status.request == DONE or status.work > max_work or is_full
            if stage == TO_REDUCE or (stage == STANDALONE and should_pause):
                atomic_swap(queue, SHUTDOWN, True)
                continue
            if stage != TO_EXECUTE and stage != TO_SEARCH:
                plan_next_request(plan, reports, histograms, grower)
            if stage != STANDALONE:
                has_no_results = stage == TO_SEARCH or (stage == TO_PLAN and status.request == APPLY_SPLITS)
                status.stage = TO_PLAN if has_no_results else TO_REDUCE
            post_tasks(queue, count_tasks(plan, len(layout.blocks), len(reports.totals)))


class CpuBooster(Booster):
    """`settings` comes from `create_settings`. By default each thread gets one shard, of equal size."""

    def __init__(
        self,
        data: BinnedDataset,
        settings: np.ndarray,
        max_rounds: int,
        n_threads: int,
        linear_terms: LinearTerms | None = None,
        shard_starts: np.ndarray | None = None,
    ) -> None:
        layout, settings = data.layout, settings.copy()
        settings["scans_leaves"] = can_scan_leaves(layout, settings[0]["max_leaves"])
        work = layout.by_row.size + len(layout.row_counters) + 16 * compute_histogram_size(layout)
        n_threads = max(1, min(n_threads, work // MIN_WORK_PER_THREAD))
        if shard_starts is None:
            shard_starts = round_up(np.arange(n_threads + 1) * len(data.weights) // n_threads, LANES)
        self.data, self.max_rounds, self.collected_trees = data, max_rounds, []
        self.state = allocate_state(data, settings, shard_starts, min(max_rounds, INITIAL_ROUND_CAPACITY), n_threads)
        self.settings, self.status = settings[0], self.state.plan.status[0]
        self._queue = create_task_queue(n_threads)
        self._column_usage = np.zeros(len(layout.columns)) if ROW_MAJOR_ONLY in layout.columns["position"] else None
        self.status["pending_tree"] = NONE
        self.status["node_buffer_size"] = NODE_BUFFER_SIZE if self._column_usage is None else 0
        self.set_scores(compute_linear_scores(data, linear_terms or {}))

    def run_rounds(self, n_rounds: int = UNLIMITED, advance: ProgressCallback | None = None) -> None:
        last_round = min(self.n_rounds + n_rounds, self.max_rounds)
        while last_round > (capacity := len(self.state.grower.losses) - 1):
            if self.n_rounds < capacity:
                self._run_until(capacity, advance)
                if self.is_finished:
                    return
            losses = np.pad(self.state.grower.losses, ((0, capacity), (0, 0)))
            self.state = self.state._replace(grower=self.state.grower._replace(losses=losses))
        self._run_until(last_round, advance)

    def get_scores(self) -> np.ndarray:
        return self.state.rows.scores

    def set_scores(self, scores: np.ndarray) -> None:
        self.state.rows.scores[:] = scores

    def get_best_scores(self) -> np.ndarray:
        return self.get_scores() if self.best_round == self.n_rounds else self.state.rows.best_scores

    def get_gradients(self) -> np.ndarray:
        return self.state.rows.derivatives[: self.data.objective.n_outputs, :, 0]

    def set_gradients(self, gradients: Gradients) -> None:
        for index, values in enumerate(gradients):
            self.state.rows.targets[index::3, : len(values)] = values.T

    def get_losses(self) -> np.ndarray:
        return self.state.grower.losses[: self.n_rounds + 1] / self.data.totals.weights

    def _run_until(self, last_round: int, advance: ProgressCallback | None) -> None:
        status, plan = self.status, self.state.plan
        status["request"], status["last_round"] = START, last_round
        while status["request"] != DONE:
            status["work"], rounds_before = 0, self.n_rounds
            self._execute_requests()
            if status["request"] in (PACK_GRADIENTS, DONE) and (n_nodes := status["first_node"]):  # Between trees.
                self.collected_trees.append((plan.nodes[:n_nodes].copy(), plan.values[:, :n_nodes].T.copy()))
                self._record_column_usage(plan.nodes[:n_nodes])
                status["first_node"] = 0
            if advance is not None:
                advance(self.n_rounds - rounds_before)
            stop_if_cancelled()

    def _execute_requests(self) -> None:
        run_workers(execute_requests, self._queue, self.data.layout, self.state)

    def _record_column_usage(self, nodes: np.ndarray) -> None:
        if self._column_usage is not None:
            splits = nodes[nodes["left"] != NONE]
            self._column_usage *= COLUMN_USAGE_DECAY
            np.add.at(self._column_usage, splits["column"], splits["n_rows"])
            update_column_cache(self.data.layout, self._column_usage)


class CpuBackend(Backend):
    def build_dataset(
        self, problem: Problem, roles: np.ndarray | None = None, like: BinnedDataset | None = None
    ) -> BinnedDataset:
        return build_dataset(problem, roles, like)

    def create_booster(
        self,
        data: BinnedDataset,
        params: BoosterParams,
        max_rounds: int,
        n_threads: int,
        n_iter_no_change: int = 0,
        linear_terms: LinearTerms | None = None,
    ) -> Booster:
        return CpuBooster(data, create_settings(data, params, n_iter_no_change), max_rounds, n_threads, linear_terms)

    def map_jobs[Job, Result](
        self, run_job: Callable[[Job, int], Result], jobs: Sequence[Job], data: BinnedDataset, n_threads: int
    ) -> list[Result]:
        if data.layout.by_row.size >= MIN_VALUES_TO_SHARD:
            return super().map_jobs(run_job, jobs, data, n_threads)
        return parallel_map(lambda job: run_job(job, max(1, n_threads // len(jobs))), jobs, n_threads)


CPU_BACKEND = CpuBackend()
