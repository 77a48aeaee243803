"""sapwood warmup"""

import io
import time
from collections.abc import Callable
from contextlib import redirect_stderr

from sapwood.cli.terminal import print_result
from sapwood.runtime import environment
from sapwood.runtime.errors import SapwoodError


def warmup() -> None:
    """Compile and cache every kernel now, so that no later call has to."""
    from concurrent.futures import ProcessPoolExecutor, as_completed
    from multiprocessing import get_context

    from sapwood.estimators.warmup import WARMUP_TASKS
    from sapwood.runtime.kernel_cache import find_writable_directory
    from sapwood.runtime.progress import show_progress
    from sapwood.runtime.threads import resolve_thread_count

    if find_writable_directory() is None:
        raise SapwoodError("There is nowhere to cache the kernels. Set SAPWOOD_CACHE to a writable directory.")
    started = time.monotonic()
    # Processes, because Numba compiles under a global lock.
    process_count = min(resolve_thread_count(None), len(WARMUP_TASKS))
    pool = ProcessPoolExecutor(process_count, get_context("spawn"), _skip_sklearn)
    with pool, show_progress("Compiling", len(WARMUP_TASKS)) as advance:
        try:
            for future in as_completed([pool.submit(_run_warmup_task, task) for task in WARMUP_TASKS]):
                future.result()
                advance()
        except BaseException:
            pool.terminate_workers()
            raise
    print_result(f"Ready, after {time.monotonic() - started:.0f} s.")


def _skip_sklearn() -> None:
    environment.uses_sklearn = False


def _run_warmup_task(task: Callable[[], None]) -> None:
    from sapwood.trees.warmup import compile_shared_kernels

    # Otherwise each process would announce that it compiles, and would start another.
    with redirect_stderr(io.StringIO()), compile_shared_kernels(thread_count=1):
        task()
