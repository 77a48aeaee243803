"""The disk cache of compiled kernels.

Numba's own cache misses edits to a callee in another file, ignores the bounds-check switch, and shares an
index between processes with no lock. Here a compiled kernel is one file, written atomically and named after
everything that its code depends on, so no entry can be stale and no lock is needed.
"""

import hashlib
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numba

from sapwood.runtime.atomic_write import atomic_write
from sapwood.runtime.background_compiler import start_background_compiler
from sapwood.runtime.progress import announce_compiling

SOURCE_ROOT = Path(__file__).parents[1]
# A package imports only from those before it, which tests/test_layers.py enforces. The cache key relies on that.
PACKAGE_ORDER = (
    *("runtime", "parsing", "data", "io", "validation", "metrics", "objectives", "features", "trees", "boosting"),
    *("naive_bayes", "neighbors", "cluster", "hoeffding", "drift", "distributed", "serialization", "model"),
    *("plotting", "evaluation", "explain", "report", "export", "estimators", "importers", "model_selection", "cli"),
)


def list_cache_directories() -> list[Path]:
    """Return the directories to search, in order. An empty SAPWOOD_CACHE disables the cache."""
    if (configured := os.environ.get("SAPWOOD_CACHE")) is not None:
        return [Path(configured)] if configured else []
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return [SOURCE_ROOT / "__pycache__" / "kernels", user_cache / "sapwood"]


def find_writable_directory() -> Path | None:
    for directory in list_cache_directories():
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            if os.access(directory, os.W_OK):
                return directory
    return None


@cache
def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


@cache
def compute_source_digest(package: str) -> str:
    """Hash every source file of `package` and of the packages that it may import."""
    index = PACKAGE_ORDER.index(package)
    dependencies = compute_source_digest(PACKAGE_ORDER[index - 1]) if index else numba.__version__
    return _hash_values(dependencies, *map(_hash_file, sorted((SOURCE_ROOT / package).rglob("*.py"))))


class KernelCache:
    """Stores each specialisation of one function in a file called name.variant.digest."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.name = f"{function.__module__}.{function.__qualname__}"
        package = function.__module__.removeprefix("sapwood.").partition(".")[0]
        # Hashed at import, so that this code is never saved under the digest of a later edit or upgrade.
        self.digest = _hash_values(
            compute_source_digest(package if package in PACKAGE_ORDER else PACKAGE_ORDER[-1]),
            _hash_file(Path(function.__code__.co_filename)),
        )

    def load_code(self, key: str) -> bytes | None:
        file_name = f"{self.name}.{_hash_values(key)}.{self.digest}"
        for directory in list_cache_directories():
            with suppress(OSError, zlib.error):  # zlib's checksum turns a corrupt file into a miss.
                return zlib.decompress((directory / file_name).read_bytes())
        announce_compiling(can_cache := find_writable_directory() is not None)
        if can_cache:
            start_background_compiler()
        return None

    def save_code(self, key: str, code: bytes) -> None:
        if (directory := find_writable_directory()) is None:
            return
        variant = f"{self.name}.{_hash_values(key)}"
        with suppress(OSError):  # A full disk costs only the next run's time.
            for outdated in directory.glob(f"{variant}.*"):
                outdated.unlink(missing_ok=True)
            with atomic_write(directory / f"{variant}.{self.digest}") as file:
                file.write(zlib.compress(code, level=1))
