"""The decorators that compile Python to machine code.

Kernels release the GIL and never allocate: callers pass every output and scratch array. Without reference
counts they compile faster, and threads share arrays without contending for a counter. There is no fast-math,
so NaN stays missing and every CPU gives the same bits. Each layout or dtype of an argument compiles anew, so
callers pass C-contiguous, writable arrays; users' data comes in through a `ColumnStore`.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba.extending import register_jitable

from sapwood.runtime.kernel_cache import KernelCache
from sapwood.runtime.numba_internals import NO_REFERENCE_COUNTING
from sapwood.runtime.numba_internals.code_store import set_code_store
from sapwood.runtime.numba_internals.target import jit

OPTIONS: dict[str, Any] = {**NO_REFERENCE_COUNTING, "error_model": "numpy", "no_cfunc_wrapper": True}

# Indexing with an unsigned number skips the test for a negative index, which matters in the hottest loops.
unsigned: Any = np.uint64
# In a kernel these are Python's own types. They also keep a constant argument from compiling its callee again.
signed: Any = np.int64
boolean: Any = np.bool_


def kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a function that Python calls, on first use, and cache the result on disk."""
    dispatcher = jit(nogil=True, **OPTIONS)(function)
    set_code_store(dispatcher, KernelCache(function))
    return cast(Function, dispatcher)


def subroutine[Function: Callable[..., object]](function: Function) -> Function:
    """Let kernels call a function. Called from Python, it runs as plain Python."""
    return register_jitable(**OPTIONS)(function)


def inlined[Function: Callable[..., object]](function: Function) -> Function:
    """Like `subroutine`, for a small function that must be inlined into its caller's loop."""
    return register_jitable(forceinline=True, **OPTIONS)(function)
