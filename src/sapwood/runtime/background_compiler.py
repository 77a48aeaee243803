"""Compiles, in a second process, kernels that the caller will need later. Numba compiles under a global lock.

The process only fills the disk cache, and the caller never waits for it. So if it fails or is late, the caller compiles
those kernels itself.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path


@dataclass
class _Job:
    module: str
    thread_count: int
    process: subprocess.Popen[bytes] | None = None


_current_job: ContextVar[_Job | None] = ContextVar("background_job", default=None)


@contextmanager
def compile_in_background(module: str, thread_count: int) -> Iterator[None]:
    """Run `module` as a program, from the block's first cache miss until at most the block's end.

    Nothing runs if the caller's `thread_count` is 1. Of nested blocks, the outermost applies.
    """
    job = _Job(module, thread_count)
    token = _current_job.set(_current_job.get() or job)
    try:
        yield
    finally:
        _current_job.reset(token)
        if job.process is not None:
            job.process.kill()
            job.process.wait()


def start_background_compiler() -> None:
    """Start the process of the enclosing `compile_in_background`, if there is one and it has not started."""
    job = _current_job.get()
    is_interpreter = Path(sys.executable or "").name.startswith("python")  # It may be a program that embeds Python.
    if job is None or job.thread_count == 1 or job.process is not None or not is_interpreter:
        return
    # Unlike multiprocessing, this does not import the caller's main module again.
    command = [sys.executable, "-P", "-m", job.module]
    environment, null = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}, subprocess.DEVNULL
    with suppress(OSError):
        job.process = subprocess.Popen(command, stdin=null, stdout=null, stderr=null, env=environment)
