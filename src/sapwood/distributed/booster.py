"""Boosting on Dask: every worker runs the grower, on sums that the workers reduce among themselves.

Sums are integers, so all workers take the same decisions. The client only asks for rounds, and keeps their results as
a checkpoint, from which the workers resume if one of them is lost.
"""

import time
from functools import cache
from itertools import pairwise
from operator import iadd
from typing import NamedTuple
from weakref import proxy

import numpy as np

from sapwood.boosting.backend import ProgressCallback, Trees
from sapwood.boosting.booster import CpuBooster
from sapwood.boosting.dataset import BinnedDataset
from sapwood.boosting.histogram_message import copy_histograms
from sapwood.boosting.linear_init import LinearTerms
from sapwood.boosting.state import (
    APPLY_SPLITS,
    BUILD_HISTOGRAMS,
    NONE,
    PACK_GRADIENTS,
    SUM_DIGITS,
    SUM_LEAVES,
    TO_EXECUTE,
    TO_PLAN,
    TO_SEARCH,
    UPDATE_GRADIENTS,
)
from sapwood.boosting.train import create_gradient_supplier
from sapwood.distributed.actors import MAX_FAILURES, ActorPool, ShardActor
from sapwood.distributed.peers import Merge, Peer, PeerError
from sapwood.runtime.arrays import allocate_lazily
from sapwood.runtime.errors import ClusterError
from sapwood.runtime.simd import LANES
from sapwood.runtime.threads import stop_if_cancelled

CHECKPOINT_SECONDS = 1.0  # The client asks for as many rounds as take about this long.
MAX_ROUND_GROWTH = 16  # From one call to the next.


class Checkpoint(NamedTuple):
    """The grower's state between two rounds, with the trees and the losses since an earlier one."""

    status: np.ndarray
    scales: np.ndarray
    column_usage: np.ndarray
    losses: np.ndarray
    trees: list[Trees]


class WorkerBooster(CpuBooster):
    """Executes each request on one actor's rows, and reduces the results with the other actors."""

    def __init__(
        self, actor: ShardActor, settings: np.ndarray, max_rounds: int, linear_terms: LinearTerms | None
    ) -> None:
        settings = settings.copy()
        settings["first_row"] = actor.data.first_row
        super().__init__(actor.data, settings, max_rounds, actor.n_threads, linear_terms)
        self.status["stage"], self._peer = TO_PLAN, actor.peer
        message_size = len(self.state.plan.jobs) * (LANES + self.state.histograms.sums[:, 0].size)
        self._message = allocate_lazily((message_size,), np.int64)
        self._supply_gradients = create_gradient_supplier(proxy(self), actor.n_threads)  # A cycle would delay freeing.

    def run_to_checkpoint(self, n_rounds: int) -> Checkpoint:
        first_round, self.collected_trees = self.n_rounds, []
        self.run_rounds(n_rounds)
        plan, grower = self.state.plan, self.state.grower
        arrays = plan.status, plan.scales, grower.column_usage, grower.losses[first_round : self.n_rounds + 1]
        return Checkpoint._make([*map(np.copy, arrays), self.collected_trees])

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Add the trees of all rounds so far to the scores, and restore the grower's state."""
        rows, plan, status, output = self.state.rows, self.state.plan, self.status, 0
        for nodes, values in checkpoint.trees:
            for start, stop in pairwise([*np.flatnonzero(nodes["depth"] == 0), len(nodes)]):
                parents = nodes["parent"][start + 1 : stop : 2]
                plan.nodes[: stop - start], plan.batch[: len(parents)] = nodes[start:stop], parents
                status["n_nodes"], status["n_batch"], status["sample_fraction"] = stop - start, len(parents), 1
                for request in (PACK_GRADIENTS, APPLY_SPLITS, SUM_LEAVES):
                    self._execute_locally(request)
                for node_values in values[start:stop].T:
                    rows.scores[output] += node_values[rows.leaves]
                    output = (output + 1) % len(rows.scores)
        plan.status[:], plan.scales[:] = checkpoint.status, checkpoint.scales
        self.state.grower.column_usage[:] = checkpoint.column_usage
        self.state = self.state._replace(
            grower=self.state.grower._replace(losses=np.pad(checkpoint.losses, ((0, 1), (0, 0))))
        )

    def _execute_locally(self, request: int) -> None:
        self.status["request"], self.status["stage"], self.status["pending_tree"] = request, TO_EXECUTE, NONE
        super()._execute_requests()

    def _execute_requests(self) -> None:
        super()._execute_requests()
        status, reports = self.status, self.state.reports
        request, n_nodes = int(status["request"]), status["n_nodes"]
        if request == UPDATE_GRADIENTS and self.needs_gradients:  # The scores now include the last tree.
            self._supply_gradients()
            self._execute_locally(UPDATE_GRADIENTS)
        if request == BUILD_HISTOGRAMS:
            self._reduce_histograms()
        elif request in (UPDATE_GRADIENTS, PACK_GRADIENTS):
            for records in [reports.totals[:, None], reports.magnitudes][: 2 if request == UPDATE_GRADIENTS else 1]:
                self._reduce_shards(records.view(np.int64), _create_record_merge(records.dtype))
        elif request in (SUM_LEAVES, SUM_DIGITS):
            sums = reports.leaf_sums[:, :, :n_nodes] if request == SUM_LEAVES else reports.digit_weights[:, :n_nodes]
            self._reduce_shards(sums, iadd)
        status["stage"] = TO_SEARCH if request == BUILD_HISTOGRAMS else TO_PLAN

    def _reduce_histograms(self) -> None:
        plan, sums = self.state.plan, self.state.histograms.sums
        size = copy_histograms(self.data.layout.columns, plan, sums, self._message, False)
        self._peer.reduce_arrays(self._message[:size], iadd)
        copy_histograms(self.data.layout.columns, plan, sums, self._message, True)

    def _reduce_shards(self, report: np.ndarray, merge: Merge) -> None:
        """Leave the merge of all workers' shards in the first shard, and zeros in the others."""
        for other in report[1:]:
            merge(report[0], other)
        values, report[1:] = report[0].flatten(), 0
        self._peer.reduce_arrays(values, merge)
        report[0].flat = values


@cache
def _create_record_merge(dtype: np.dtype) -> Merge:
    """In a report, integers are sums. Floats are non-negative maxima, whose bits order as they do."""
    fields = [dtype[name] for name in dtype.names or ()]
    is_maximum = np.repeat([field.kind == "f" for field in fields], [field.itemsize // 8 for field in fields])

    def merge_records(first: np.ndarray, second: np.ndarray) -> None:
        first, second = first.reshape(-1, len(is_maximum)), second.reshape(-1, len(is_maximum))
        first[:] = np.where(is_maximum, np.maximum(first, second), first + second)

    return merge_records


def _create_worker_booster(
    actor: ShardActor, settings: np.ndarray, max_rounds: int, terms: LinearTerms | None, checkpoint: Checkpoint | None
) -> tuple[str, str]:
    """Return the endpoint of the actor's new peer."""
    actor.booster = None  # Frees the previous booster first.
    actor.peer.close()
    actor.peer = Peer(actor.worker)
    actor.booster = booster = WorkerBooster(actor, settings, max_rounds, terms)
    if checkpoint is not None:
        booster.restore_checkpoint(checkpoint)
    return actor.worker.address, actor.peer.token


def _connect_peer(actor: ShardActor, endpoints: list[tuple[str, str]]) -> None:
    actor.peer.connect(endpoints)


def _run_rounds(actor: ShardActor, n_rounds: int) -> Checkpoint | None:
    if not isinstance(actor.booster, WorkerBooster):
        raise PeerError("the worker's rows were rebuilt")
    checkpoint = actor.booster.run_to_checkpoint(n_rounds)
    return None if actor.peer.rank else checkpoint


class ClusterBooster(CpuBooster):
    """The client's handle of the workers' boosters. `data` has no rows."""

    def __init__(
        self,
        pool: ActorPool,
        data: BinnedDataset,
        settings: np.ndarray,
        max_rounds: int,
        linear_terms: LinearTerms | None,
    ) -> None:
        super().__init__(data, settings, max_rounds, 1)
        self._pool, self._arguments = pool, (settings, max_rounds, linear_terms)
        self._checkpoint: Checkpoint | None = None
        self._is_connected = False

    @property
    def needs_gradients(self) -> bool:
        return False  # Each worker supplies its own.

    def _run_until(self, last_round: int, advance: ProgressCallback | None) -> None:
        call_rounds, all_losses = 1, self.state.grower.losses
        while True:
            first_round, start_time = self.n_rounds, time.monotonic()
            checkpoint = self._call_workers(min(call_rounds, last_round - first_round))
            self.state.plan.status[:] = checkpoint.status
            all_losses[first_round : self.n_rounds + 1] = checkpoint.losses
            self.collected_trees += checkpoint.trees
            self._checkpoint = checkpoint._replace(losses=all_losses[: self.n_rounds + 1], trees=self.collected_trees)
            if advance is not None:
                advance(self.n_rounds - first_round)
            stop_if_cancelled()
            if self.n_rounds == last_round or self.is_finished:
                return
            growth = CHECKPOINT_SECONDS / max(time.monotonic() - start_time, CHECKPOINT_SECONDS / MAX_ROUND_GROWTH)
            call_rounds = max(1, int(call_rounds * growth))

    def _call_workers(self, n_rounds: int) -> Checkpoint:
        """Run `n_rounds` from the checkpoint, again if a worker or a connection is lost."""
        for _ in range(MAX_FAILURES * len(self._pool.assignments) + 1):
            try:
                if not self._is_connected:
                    endpoints = self._pool.call(_create_worker_booster, *self._arguments, self._checkpoint)
                    self._pool.call_once(_connect_peer, endpoints)
                    self._is_connected = True
                checkpoint, *_ = self._pool.call_once(_run_rounds, n_rounds)
            except ConnectionError as error:
                self._is_connected, cause = False, error
            else:
                assert checkpoint is not None
                return checkpoint
        raise ClusterError(
            f"The workers cannot stay connected to each other ({cause}). Check the network between them."
        )
