import re
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
import pytest

import sapwood
from sapwood.runtime.jit import inlined, kernel, subroutine

PRIVATE_USE = re.compile(r"numba\.(core|np|cpython)\b|\b_nrt\b|\._getvalue\(")


def test_only_one_package_uses_private_numba_interfaces():
    paths = Path(sapwood.__file__).parent.rglob("*.py")
    users = {path.parent.name for path in paths if PRIVATE_USE.search(path.read_text(encoding="utf-8"))}
    assert users == {"numba_internals"}


class Buffers(NamedTuple):
    matrix: np.ndarray
    flags: np.ndarray
    is_reversed: bool


@subroutine
def get_element(buffers, index, scale=2):
    return buffers.matrix[index] * scale


@inlined
def get_larger_element(buffers, row):
    return max(get_element(buffers, (row, 0)), get_element(buffers, (row, -1), scale=3))


def accumulate(buffers, output):
    """Has a variable that one branch of an earlier iteration assigns, a swap, casts and each kind of subscript."""
    low, high = 0, 1
    for row in range(len(output)):
        if row == 0:
            first = get_element(buffers, (0, 1))
        if buffers.flags[row]:
            low, high = high, low + high
        view = buffers.matrix[row]
        index = -1 - row if buffers.is_reversed else row
        output[index] = first + get_larger_element(buffers, row) + view[1:][0] + low
        buffers.flags[row] = row % 3
    return high


@pytest.mark.parametrize("order", ["C", "F"])
def test_kernel_matches_the_interpreter(order):
    matrix, compiled, results = np.arange(28.0).reshape(7, 4).copy(order) % 5, kernel(accumulate), []
    for function in (compiled, accumulate):
        buffers, output = Buffers(matrix, np.arange(7) % 2 == 0, True), np.zeros(7, np.float32)
        results.append((function(buffers, output), output.tolist(), buffers.flags.tolist()))
    assert results[0] == results[1]


def test_kernels_compile_between_other_numba_functions(monkeypatch):
    """Numba shares the type of a function between targets, and stores in it the implementation last selected."""
    monkeypatch.setenv("SAPWOOD_CACHE", "")
    assert kernel(lambda x: min(x, 2.5))(3.0) == 2.5
    assert numba.njit(lambda x: min(x, 2.5))(3.0) == 2.5
    assert kernel(lambda x: min(x, 2.5) + 1)(3.0) == 3.5


def test_kernel_calls_a_kernel_from_the_cache(monkeypatch, tmp_path):
    def add_one(x):
        return x + 1

    monkeypatch.setenv("SAPWOOD_CACHE", str(tmp_path))
    assert kernel(add_one)(1) == 2
    cached = kernel(add_one)
    assert kernel(lambda x: 2 * cached(x))(3) == 8
    assert cached.stats.cache_hits.total() == 1
