"""Connections between workers, over which they reduce arrays without the client.

A connection is made by Dask, to the port that the worker already listens on, so it has the cluster's TLS settings.
The workers form a binomial tree: the parent of a rank is that rank without its lowest set bit. Rank 0 and its
last child are both *roots*: they exchange their subtrees' results, which saves one transfer's time.
"""

import asyncio
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from secrets import token_hex
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector
from typing import Protocol
from weakref import WeakValueDictionary, finalize

import numpy as np

from sapwood.runtime.errors import require_extra

with require_extra("dask"):
    from distributed import Worker
    from distributed.comm import Comm, connect
    from distributed.comm.tcp import TCP

OPERATION = "sapwood_connect"
EMPTY_BUFFER = np.zeros(0, np.int64)
SPIN_SECONDS = 0.001  # A transfer polls for this long, since waking an idle core takes longer than most transfers.

type Merge = Callable[[np.ndarray, np.ndarray], object]  # Merges the second array into the first.


class PeerError(Exception):
    """A connection between two workers failed."""


class Channel(Protocol):
    """One end of a connection. A transfer blocks, and raises an OSError once either end is closed."""

    def transfer_arrays(self, outgoing: np.ndarray, incoming: np.ndarray) -> None:
        """Send one contiguous vector while filling another. Either may be empty."""

    def close(self) -> None: ...


class SocketChannel(Channel):
    """Takes over a plain TCP connection. A transfer then needs neither the event loop nor serialization."""

    def __init__(self, comm: TCP) -> None:
        assert comm.stream is not None
        self._socket: socket.socket = comm.stream.socket.dup()
        comm.abort()
        self._socket.setblocking(False)
        self._selector = DefaultSelector()
        self._selector.register(self._socket, EVENT_READ)
        for resource in (self._socket, self._selector):
            finalize(self, resource.close)

    def transfer_arrays(self, outgoing: np.ndarray, incoming: np.ndarray) -> None:
        unsent, unfilled = outgoing.data.cast("B"), incoming.data.cast("B")
        spin_deadline = time.perf_counter() + SPIN_SECONDS
        while unsent or unfilled:
            self._selector.modify(self._socket, EVENT_WRITE * bool(unsent) | EVENT_READ * bool(unfilled))
            for _, events in self._selector.select(0 if time.perf_counter() < spin_deadline else None):
                with suppress(BlockingIOError):  # An event can be spurious.
                    if unsent and events & EVENT_WRITE:
                        unsent = unsent[self._socket.send(unsent) :]
                    if unfilled and events & EVENT_READ:
                        if not (byte_count := self._socket.recv_into(unfilled)):
                            raise ConnectionResetError("the peer closed the connection")
                        unfilled = unfilled[byte_count:]

    def close(self) -> None:
        with suppress(OSError):  # The descriptor stays open, since another thread may be waiting on it.
            self._socket.shutdown(socket.SHUT_RDWR)


class CommChannel(Channel):
    """Any other Dask connection, such as TLS. It is created in the worker's event loop, and used from a thread."""

    def __init__(self, comm: Comm) -> None:
        self._comm, self._loop, self.closed = comm, asyncio.get_running_loop(), asyncio.Event()

    def transfer_arrays(self, outgoing: np.ndarray, incoming: np.ndarray) -> None:
        if len(outgoing):
            run_in_loop(self._comm.write(outgoing.tobytes()), self._loop)  # Dask buffers it.
        if len(incoming):
            incoming.data.cast("B")[:] = run_in_loop(self._comm.read(), self._loop)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._comm.abort)
        self._loop.call_soon_threadsafe(self.closed.set)


def run_in_loop[Result](coroutine: Coroutine[None, None, Result], loop: asyncio.AbstractEventLoop) -> Result:
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()


def _create_channel(comm: Comm) -> Channel:
    return SocketChannel(comm) if type(comm) is TCP else CommChannel(comm)


class Peer:
    """One rank of the tree. Its children connect to it by its `token`."""

    def __init__(self, worker: Worker) -> None:
        self.token, self.rank, self._worker = token_hex(16), 0, worker
        self.channels: dict[int, Channel] = {}  # By rank.
        self._neighbors: list[int] = []
        self._is_root, self._received = False, EMPTY_BUFFER
        _PEERS[self.token], worker.handlers[OPERATION] = self, _accept_child

    def connect(self, endpoints: list[tuple[str, str]]) -> None:
        """Connect to the parent. `endpoints` has the worker's address and the token of each rank."""
        self.rank = rank = [token for _, token in endpoints].index(self.token)
        parent = rank & rank - 1
        children = [child for child in range(rank + 1, len(endpoints)) if child & child - 1 == rank]
        self._neighbors = children + [parent] * (rank > 0)
        self._is_root = rank == 0 or (parent == 0 and 2 * rank >= len(endpoints))
        if rank:
            loop = self._worker.loop.asyncio_loop  # type: ignore[attr-defined]
            try:
                self.channels[parent] = run_in_loop(self._open_channel(*endpoints[parent]), loop)
            except OSError as error:
                raise PeerError(error) from error

    def reduce_arrays(self, values: np.ndarray, merge: Merge) -> None:
        """Replace a contiguous int64 vector by the merge of every rank's."""
        if not self._neighbors:
            return
        if len(self._received) < len(values):  # Reused, since page faults would cost more than the transfers.
            self._received = np.empty_like(values)
        received = self._received[: len(values)]
        *children, upstream = [self.channels[rank] for rank in self._neighbors]
        try:
            for child in children:
                child.transfer_arrays(EMPTY_BUFFER, received)
                merge(values, received)
            if self._is_root:
                upstream.transfer_arrays(values, received)
                merge(values, received)
            else:
                upstream.transfer_arrays(values, EMPTY_BUFFER)
                upstream.transfer_arrays(EMPTY_BUFFER, values)
            for child in reversed(children):
                child.transfer_arrays(values, EMPTY_BUFFER)
        except OSError as error:
            raise PeerError(error) from error

    def close(self) -> None:
        """Make every transfer of this rank and of its neighbours fail."""
        for channel in list(self.channels.values()):
            channel.close()

    async def _open_channel(self, address: str, token: str) -> Channel:
        comm = await connect(address, **self._worker.connection_args)
        await comm.write({"op": OPERATION, "token": token, "rank": self.rank, "reply": False})
        if not await comm.read():
            comm.abort()
            raise ConnectionRefusedError(f"worker {address} no longer holds its rows")
        return _create_channel(comm)


_PEERS = WeakValueDictionary[str, Peer]()


async def _accept_child(comm: Comm, token: str, rank: int) -> None:
    peer = _PEERS.get(token)
    await comm.write(peer is not None)
    if peer is not None:
        channel = peer.channels[rank] = _create_channel(comm)
        if isinstance(channel, CommChannel):
            await channel.closed.wait()  # Otherwise the worker would read its messages as operations.
