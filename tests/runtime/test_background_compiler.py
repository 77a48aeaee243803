import signal
import subprocess
import sys
import time

import pytest

from sapwood.runtime.background_compiler import compile_in_background
from sapwood.runtime.kernel_cache import KernelCache

MODULE = """
import pathlib, time
pathlib.Path(__file__).with_name("started").touch()
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def processes(tmp_path, monkeypatch):
    """Provide the module `slow_job`, only on this process's `sys.path`, and record the processes that start."""
    (tmp_path / "slow_job.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SAPWOOD_CACHE", str(tmp_path / "cache"))
    started = []

    class RecordedProcess(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            started.append(self)

    monkeypatch.setattr(subprocess, "Popen", RecordedProcess)
    return started


def miss_cache():
    assert KernelCache(miss_cache).load_code("missing") is None


def wait_until_exists(path, timeout=60):
    deadline = time.monotonic() + timeout
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_one_process_runs_from_the_first_miss_until_an_interrupt(processes, tmp_path):
    with pytest.raises(KeyboardInterrupt), compile_in_background("slow_job", 2):
        assert processes == []
        with compile_in_background("another_job", 2):
            miss_cache()
        miss_cache()
        wait_until_exists(tmp_path / "started")
        signal.default_int_handler(signal.SIGINT, None)  # A background job inherits an ignored SIGINT.
    miss_cache()
    [process] = processes
    assert process.returncode is not None


@pytest.mark.parametrize("cause", ["one thread", "disabled cache", "unwritable cache", "embedded", "no executable"])
def test_no_process_starts_where_it_cannot_help(cause, processes, tmp_path, monkeypatch):
    if cause.endswith("cache"):
        monkeypatch.setenv("SAPWOOD_CACHE", "" if cause == "disabled cache" else str(tmp_path / "slow_job.py" / "x"))
    elif cause == "embedded":
        (tmp_path / "server").symlink_to(sys.executable)
        monkeypatch.setattr(sys, "executable", str(tmp_path / "server"))
    elif cause == "no executable":
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with compile_in_background("slow_job", 1 if cause == "one thread" else 2):
        miss_cache()
    assert processes == []
