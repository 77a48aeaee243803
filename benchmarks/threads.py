"""Time boosting, forests, prediction and the automatic default at 1 to 16 threads, beside the installed peers.

python benchmarks/threads.py                              every workload, at each power of two up to the cores
python benchmarks/threads.py boosting --peer-threads 16   the workloads whose names contain this; peers only at 16

The serial fraction is the one that explains the speed-up at the most threads (Karp and Flatt 1990). It includes the
effects of shared caches, memory bandwidth and hardware threads.
"""

import argparse
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from time import perf_counter

from cases.boosting import make_model
from cases.forest import make_forest
from harness import OURS
from tables import make_irregular

BOOSTERS = [OURS, "hessboost", "hessboost quantised", "bonsai", "lightgbm quantised", "xgboost"]
MODULE_NAMES = {"intelex": "sklearnex", "scikit-learn": "sklearn"}
MIN_TOTAL_SECONDS = 0.5


def prepare_boosting(contender: str, X, y, thread_count: int) -> Callable[[], object]:
    return partial(make_model(contender, X, y, thread_count=thread_count).fit, X, y)


def prepare_prediction(contender: str, X, y, thread_count: int) -> Callable[[], object]:
    model = make_model(contender, X, y, thread_count=thread_count)
    return partial(model.fit(X[:10_000], y[:10_000]).predict_proba, X)


def prepare_forest(contender: str, X, y, thread_count: int, tree_count: int = 48) -> Callable[[], object]:
    return partial(make_forest(contender, y, tree_count).set_params(n_jobs=thread_count).fit, X, y)


def prepare_automatic(contender: str, X, y, thread_count: int) -> Callable[[], object]:
    if contender == OURS:
        return partial(import_module(OURS).BoostingClassifier(n_jobs=thread_count).fit, X, y)
    model = import_module(contender).CatBoostClassifier(thread_count=thread_count, verbose=0, allow_writing_files=False)
    return partial(model.fit, X, y)


# Each workload's function, table shape and contenders.
WORKLOADS = {
    "boosting 5k x 10": (prepare_boosting, (5000, 10), BOOSTERS),
    "boosting 50k x 30": (prepare_boosting, (50_000, 30), BOOSTERS),
    "boosting 1M x 30": (prepare_boosting, (1_000_000, 30), BOOSTERS),
    "boosting 50k x 500": (prepare_boosting, (50_000, 500), BOOSTERS),
    "prediction 5k x 30": (prepare_prediction, (5000, 30), BOOSTERS),
    "prediction 1M x 30": (prepare_prediction, (1_000_000, 30), BOOSTERS),
    "forest 100k x 30": (prepare_forest, (100_000, 30), [OURS, "intelex", "scikit-learn"]),
    "forest 1M x 30": (partial(prepare_forest, tree_count=16), (1_000_000, 30), [OURS, "intelex"]),
    "automatic 2k x 10": (prepare_automatic, (2000, 10), [OURS, "catboost"]),
    "automatic 50k x 30": (prepare_automatic, (50_000, 30), [OURS, "catboost"]),
}


def measure_workload(name: str, contender: str, thread_counts: list[int]) -> dict[int, float]:
    """Return the best time in seconds at each thread count."""
    warnings.simplefilter("ignore")
    prepare, shape, _ = WORKLOADS[name]
    X, y, *_ = make_irregular(*shape, test_rows=0)
    prepare(contender, X[:1000], y[:1000], max(thread_counts))()
    seconds = {}
    for thread_count in sorted(thread_counts, reverse=True):
        run, times = prepare(contender, X, y, thread_count), []
        while sum(times) < MIN_TOTAL_SECONDS:
            started = perf_counter()
            run()
            times.append(perf_counter() - started)
        seconds[thread_count] = min(times)
    return seconds


def report_workload(name: str, thread_counts: list[int], peer_thread_counts: list[int], peers: list[str] | None):
    def print_row(label: str, values: dict[int, float], note: str = "") -> None:
        fields = (f"{values[count]:9.4g}" if count in values else " " * 9 for count in thread_counts)
        print(f"{label:28}", *fields, note, flush=True)

    print_row(f"\n{name:28}", {count: count for count in thread_counts}, " threads")
    fastest_peer: dict[int, float] = {}
    for contender in WORKLOADS[name][2]:
        is_requested = contender == OURS or peers is None or contender in peers
        if not is_requested or not find_spec(MODULE_NAMES.get(contender, contender.split()[0])):
            continue
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            counts = thread_counts if contender == OURS else peer_thread_counts
            seconds = process.submit(measure_workload, name, contender, counts).result()
        note = " s"
        if 1 in seconds and (max_threads := max(seconds)) > 1:
            serial_fraction = (max_threads * seconds[max_threads] / seconds[1] - 1) / (max_threads - 1)
            note += f", serial fraction {serial_fraction:.1%}"
        print_row(f"  {contender}", seconds, note)
        if contender == OURS:
            ours = seconds
        else:
            fastest_peer = {count: min(time, fastest_peer.get(count, time)) for count, time in seconds.items()}
    if fastest_peer:
        print_row(
            "  lead", {count: round(fastest_peer[count] / ours[count], 2) for count in ours.keys() & fastest_peer}
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""])
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser.add_argument("--threads", nargs="+", type=int, default=[n for n in (1, 2, 4, 8, 16) if n <= core_count])
    parser.add_argument("--peer-threads", nargs="+", type=int)
    parser.add_argument("--peers", nargs="*")
    arguments = parser.parse_args()
    for name in WORKLOADS:
        if any(part in name for part in arguments.names):
            report_workload(name, arguments.threads, arguments.peer_threads or arguments.threads, arguments.peers)


if __name__ == "__main__":
    main()
