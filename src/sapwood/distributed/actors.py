"""Dask actors that each hold a range of binned rows, and that are recreated if their worker is lost."""

import asyncio
import logging
import pickle
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from sapwood.boosting.backend import Booster
from sapwood.boosting.dataset import BinnedDataset, BinnedPartition
from sapwood.distributed.client import (
    POLL_SECONDS,
    call_with_error_context,
    distributed,
    gather_results,
    wait_for_workers,
)
from sapwood.distributed.peers import Peer, PeerError
from sapwood.runtime.errors import ClusterError
from sapwood.runtime.threads import resolve_thread_count

MAX_FAILURES = 3
# How long to wait for a lost worker's replacement before its rows move to another worker.
REPLACEMENT_TIMEOUT_SECONDS = 5.0
logger = logging.getLogger("sapwood")

type Concatenate = partial[BinnedDataset]  # Of partitions and a thread count. Dask would traverse a bare dataclass.


class ShardActor:
    """Its methods are coroutines, since a worker has one thread for all other actor calls, and peers block."""

    def __init__(self, concatenate: Concatenate, n_jobs: int | None, *partitions: BinnedPartition) -> None:
        self.worker = distributed.get_worker()
        self.n_threads = min(self.worker.state.nthreads, resolve_thread_count(n_jobs))
        self.data: BinnedDataset = call_with_error_context(concatenate, partitions, self.n_threads)
        self.booster: Booster | None = None
        self.peer, self._executor = Peer(self.worker), ThreadPoolExecutor(1, "sapwood-actor")

    async def call(self, message: bytes) -> object:
        call = partial(call_with_error_context, self._execute_call, message, address=self.worker.address)
        return await asyncio.wrap_future(self._executor.submit(call))

    async def disconnect(self) -> None:
        self.peer.close()

    def _execute_call(self, message: bytes) -> object:
        function, *arguments = pickle.loads(message)
        try:
            return function(self, *arguments)
        except PeerError as error:
            self.peer.close()  # Passes the failure on to the other neighbours.
            return LostConnection(str(error))


class LostConnection(NamedTuple):
    """The result of a call that failed because another actor did."""

    cause: str


@dataclass
class Assignment:
    """One actor's rows: how to compute and concatenate their partitions, and where they are now."""

    concatenate: Concatenate
    submit_partitions: Callable[[], list[distributed.Future]]
    future: distributed.Future | None = None
    actor: distributed.Actor | None = None
    address: str = ""
    failed_addresses: list[str] = field(default_factory=list)


class ActorPool:
    def __init__(self, client: distributed.Client, n_jobs: int | None) -> None:
        self.client, self.n_jobs = client, n_jobs
        self.assignments: list[Assignment] = []

    def assign(self, assignments: list[Assignment], addresses: list[str]) -> None:
        self.release()
        self.assignments = assignments
        for assignment, address in zip(assignments, addresses, strict=True):
            self._submit_actor(assignment, address)
        for assignment in assignments:
            self._wait_for_actor(assignment)

    def release(self) -> None:
        self._disconnect_actors()
        for assignment in self.assignments:
            self._release_actor(assignment)
        self.assignments = []

    def call[Result](self, function: Callable[..., Result], *arguments: object) -> list[Result]:
        """Return `function(actor, *arguments)` for each actor. All repeat the call if one has to be recreated."""
        while True:
            with suppress(ConnectionError):
                return self.call_once(function, *arguments)

    def call_once[Result](self, function: Callable[..., Result], *arguments: object) -> list[Result]:
        """Like `call`, but raise a ConnectionError after recreating lost actors, or if a peer connection is lost."""
        message = distributed.protocol.pickle.dumps((function, *arguments))
        replies = [self._submit_call(each, lambda actor: actor.call(message)) for each in self.assignments]
        causes = self._wait_for_replies(replies)
        results = [reply.result() for index, reply in enumerate(replies) if index not in causes]
        for index, cause in causes.items():
            self._recreate_actor(self.assignments[index], cause)
        if failures := [*causes.values(), *(each.cause for each in results if isinstance(each, LostConnection))]:
            raise ConnectionError(failures[0])
        return results

    def _submit_call(
        self, assignment: Assignment, call: Callable[[distributed.Actor], Awaitable[object]]
    ) -> Future[Any]:
        async def call_actor(actor: distributed.Actor | None) -> object:
            assert actor is not None
            return await call(actor)

        loop = self.client.loop.asyncio_loop  # type: ignore[union-attr]
        return asyncio.run_coroutine_threadsafe(call_actor(assignment.actor), loop)

    def _wait_for_replies(self, replies: list[Future[Any]]) -> dict[int, str]:
        """Wait for each reply for as long as its worker lives. Return the cause of each lost actor, by index."""
        causes: dict[int, str] = {}
        while pending := wait(replies, POLL_SECONDS).not_done - {replies[index] for index in causes}:
            addresses = self.client.nthreads()
            for index, reply in enumerate(replies):
                if reply in pending and self.assignments[index].address not in addresses:
                    causes[index] = "it left the cluster"
            if causes or any(reply.done() and reply.exception() for reply in replies):
                self._disconnect_actors()  # The others may be waiting for the one that failed.
        for index, reply in enumerate(replies):
            # The actor's own errors are all SapwoodErrors, so these are Dask's.
            if not reply.cancel() and isinstance(error := reply.exception(), OSError | RuntimeError | KeyError):
                causes[index] = str(error)
        return causes

    def _disconnect_actors(self) -> None:
        replies = [self._submit_call(each, lambda actor: actor.disconnect()) for each in self.assignments]
        for reply in wait(replies, POLL_SECONDS).not_done:
            reply.cancel()

    def _recreate_actor(self, assignment: Assignment, cause: str) -> None:
        self._release_actor(assignment)
        assignment.failed_addresses.append(assignment.address)
        if len(assignment.failed_addresses) > MAX_FAILURES:
            raise ClusterError(
                f"Worker {assignment.address} was lost ({cause}), as were {MAX_FAILURES} before it that held the same "
                "rows. The usual cause is too little memory: use more or larger workers."
            )
        logger.warning("Worker %s was lost (%s). Its rows are being rebuilt.", assignment.address, cause)
        n_actors = Counter(each.address for each in self.assignments)
        deadline = time.monotonic() + REPLACEMENT_TIMEOUT_SECONDS
        while True:
            address = min(wait_for_workers(self.client, assignment.failed_addresses), key=n_actors.__getitem__)
            if not n_actors[address] or time.monotonic() >= deadline:
                break
            time.sleep(POLL_SECONDS)
        self._submit_actor(assignment, address)
        self._wait_for_actor(assignment)

    def _submit_actor(self, assignment: Assignment, address: str) -> None:
        placement = {"workers": [address], "allow_other_workers": True, "pure": False}
        assignment.future = self.client.submit(
            ShardActor, assignment.concatenate, self.n_jobs, *assignment.submit_partitions(), actor=True, **placement
        )

    def _wait_for_actor(self, assignment: Assignment) -> None:
        assert assignment.future is not None
        [actor] = gather_results(self.client, [assignment.future])
        assignment.actor, assignment.address = actor, actor._address

    def _release_actor(self, assignment: Assignment) -> None:
        if assignment.future is not None:
            self.client.cancel(assignment.future)
        assignment.future = assignment.actor = None
