"""Connects a Numba dispatcher to a store of machine code."""

import pickle
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any, Protocol

from numba.core import caching, compiler, config, serialize
from numba.core.runtime import rtsys

from sapwood.runtime.numba_internals import Context, Signature


class CodeStore(Protocol):
    """Stores the machine code of one function. `key` describes the argument types and the target machine."""

    def load_code(self, key: str) -> bytes | None: ...

    def save_code(self, key: str, code: bytes) -> None: ...


class _CacheAdapter(caching.NullCache):
    def __init__(self, store: CodeStore) -> None:
        self._store = store

    def load_overload(self, sig: Signature, target_context: Context) -> object:
        rtsys.initialize(target_context)  # The rest of Numba, which is slow to import, is needed only to compile.
        code = self._store.load_code(_build_key(sig, target_context.codegen()))
        return None if code is None else compiler.CompileResult._rebuild(target_context, *pickle.loads(code))

    def save_overload(self, sig: Signature, cres: Any) -> None:
        if not cres.library.has_dynamic_globals:  # Such code holds addresses that are valid only in this process.
            # Only Python objects need the subroutines' environments, and loading those would import much of Numba.
            *fields, _environments = cres._reduce()
            self._store.save_code(_build_key(sig, cres.codegen), serialize.dumps((*fields, ())))


def _build_key(signature: Signature, codegen: Any) -> str:
    checks_bounds = bool(config.BOUNDSCHECK)  # type: ignore[attr-defined]
    python_abi = EXTENSION_SUFFIXES[0]  # Unlike the version, this differs in a free-threaded build.
    return repr((str(signature), codegen.magic_tuple(), python_abi, checks_bounds))


def set_code_store(dispatcher: Any, store: CodeStore) -> None:
    """Make a Numba dispatcher use `store` instead of Numba's own cache."""
    dispatcher._cache = _CacheAdapter(store)
