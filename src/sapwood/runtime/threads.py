"""The thread pools of the process. Kernels release the GIL, so plain threads run them in parallel."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from contextvars import ContextVar, copy_context
from functools import cache
from math import ceil
from typing import TYPE_CHECKING

from sapwood.runtime import environment
from sapwood.runtime.errors import SapwoodError

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

# Threads start on demand, so this only bounds concurrent calls.
MAX_THREADS = 512
MIN_WORK_PER_CHUNK, MAX_WORK_PER_CHUNK = 150_000, 4_000_000
_enclosing_maps: ContextVar[tuple[threading.Event, ...]] = ContextVar("enclosing_maps", default=())


@cache
def _get_pool(max_threads: int = MAX_THREADS) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_threads, thread_name_prefix="sapwood")


@cache
def count_usable_cores() -> int:
    """Count the cores that this process may use, given its affinity and its container's quota."""
    from joblib import cpu_count

    return cpu_count()


if os.name == "posix":  # A child inherits the pool but none of its threads.
    os.register_at_fork(after_in_child=_get_pool.cache_clear)
    os.register_at_fork(after_in_child=count_usable_cores.cache_clear)


def resolve_thread_count(n_jobs: int | None) -> int:
    """Turn `n_jobs` into threads: -1 is every usable core, -2 all but one, and so on.

    None is every usable core, up to OMP_NUM_THREADS, which joblib and job schedulers set to prevent oversubscription.
    """
    if n_jobs == 0:
        raise SapwoodError("n_jobs=0 has no meaning. Pass a thread count, -1 for every core, or None for the default.")
    cores = count_usable_cores()
    if n_jobs is None and (limit := environment.OMP_NUM_THREADS.partition(",")[0].strip()).isdecimal():
        n_jobs = int(limit)
    if n_jobs is not None and n_jobs > 0:
        return min(n_jobs, cores)
    return max(1, cores + 1 + (n_jobs or -1))


def limit_blas_threads() -> AbstractContextManager[object]:
    """Keep NumPy's own threads from spinning beside ours, and its sums from depending on how many there are."""
    return _get_blas_controller().limit(limits=1)


@cache
def _get_blas_controller() -> ThreadpoolController:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def stop_if_cancelled() -> None:
    """Let a long item of `parallel_map` end early, once another item has failed or Ctrl-C was pressed."""
    if any(cancelled.is_set() for cancelled in _enclosing_maps.get()):
        raise CancelledError


def submit_task[Result](work: Callable[..., Result], *arguments: object) -> Future[Result]:
    """Run `work` on a thread of the pool, in a copy of the caller's context.

    On free-threaded Python a thread's own context is that of whichever call created the thread, long since returned.
    """
    return _get_pool().submit(copy_context().run, work, *arguments)


def wait_for_tasks(futures: Sequence[Future[None]]) -> None:
    """Wait for the tasks that have started, cancel the others, and raise the first exception."""
    started = [future for future in futures if not future.cancel()]
    while wait(started, timeout=0.05).not_done:  # Once Polars is loaded, Ctrl-C needs a timeout.
        pass
    for future in started:
        future.result()


def parallel_map[Item, Result](work: Callable[[Item], Result], items: Sequence[Item], n_threads: int) -> list[Result]:
    """Apply `work` to each item, on the calling thread and `n_threads - 1` others.

    Threads take the next item when they are free, so a busy core delays only what it holds. Ctrl-C and
    errors take effect between items: keep each under about half a second, or call `stop_if_cancelled`.
    Calls may nest.
    """
    if n_threads <= 1 or len(items) <= 1:
        return [work(item) for item in items]
    results: dict[int, Result] = {}
    indices, indices_lock = iter(range(len(items))), threading.Lock()
    cancelled = threading.Event()
    enclosing = (*_enclosing_maps.get(), cancelled)

    def take_index() -> int | None:
        with indices_lock:  # Without the GIL, an iterator can give one index to two threads.
            return next(indices, None)

    def take_items() -> None:
        token = _enclosing_maps.set(enclosing)
        try:
            while (index := take_index()) is not None:
                stop_if_cancelled()
                results[index] = work(items[index])
        except CancelledError:
            pass  # The exception that caused the cancellation is raised instead.
        except BaseException:
            cancelled.set()
            raise
        finally:
            _enclosing_maps.reset(token)

    futures = [submit_task(take_items) for _ in range(min(n_threads, len(items)) - 1)]
    try:
        try:
            take_items()
        finally:
            wait_for_tasks(futures)
    finally:
        cancelled.set()
    stop_if_cancelled()
    return [results[index] for index in range(len(items))]


def split_range(total: int, size: int) -> list[tuple[int, int]]:
    """Split range(total) into (start, stop) pairs of at most `size`.

    >>> split_range(5, 2)
    [(0, 2), (2, 4), (4, 5)]
    """
    return [(first, min(first + size, total)) for first in range(0, total, size)]


def split_range_for_threads(total: int, work_each: float, n_threads: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Split range(total) so that each thread gets a few chunks, unless they would be too small to be worth a task.

    `work_each` is in values read, or about nanoseconds. The chunks depend on the threads, so the results must not.

    >>> split_range_for_threads(100, 1, 2), len(split_range_for_threads(10**6, 1, 2))
    ([(0, 100)], 4)
    """
    if total and total * work_each <= MIN_WORK_PER_CHUNK:  # The same result, without slowing a one-row call.
        return [(0, total)]
    work = min(max(total * work_each / (2 * n_threads), MIN_WORK_PER_CHUNK), MAX_WORK_PER_CHUNK)
    n_chunks = max(1, round(total * work_each / work))
    return split_range(total, max(1, ceil(total / n_chunks / multiple)) * multiple)


def map_with_prefetch[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], n_ahead: int
) -> Iterator[Result]:
    """Like `map`, while threads work on the next few items. With none ahead, no result waits for later input.

    Instead of waiting, the caller runs an item that no thread has started. So the pool can have one thread fewer than
    there are cores, however many maps are chained, which matters because each thread keeps its own heap.
    """
    if n_ahead == 0:
        yield from map(work, items)
        return
    tasks: deque[tuple[Future[Result], Item]] = deque()

    def pop_result() -> Result:
        for index, (future, item) in enumerate(tasks.copy()):
            if not tasks[0][0].done() and future.cancel():
                tasks[index] = (future := Future()), item
                try:
                    future.set_result(work(item))
                except Exception as error:  # It is raised in the order of the items.
                    future.set_exception(error)
        while wait([tasks[0][0]], timeout=0.05).not_done:  # Once Polars is loaded, Ctrl-C needs a timeout.
            pass
        return tasks.popleft()[0].result()

    pool = _get_pool(max(1, count_usable_cores() - 1))
    for item in items:
        tasks.append((pool.submit(copy_context().run, work, item), item))
        if len(tasks) > n_ahead:
            yield pop_result()
    while tasks:
        yield pop_result()
