"""Without a GPU: fits on the simulated device equal those on the CPU bit for bit, and every kernel compiles."""

import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

pytest.importorskip("numba_cuda")
from cuda_simulator import SimulatedDevice

from sapwood import BoostingClassifier, BoostingRanker, BoostingRegressor, BoostingSurvival, scan
from sapwood.boosting import booster as cpu_booster
from sapwood.boosting import presets, state
from sapwood.boosting.cuda import backend, compiler, device

# With these, a tiny table has several tiles, blocks, tasks and chunks, and exceeds every capacity.
SMALL_LIMITS = {
    "BLOCK_THREADS": 8,
    "TILE_COLUMNS": 4,
    "RESIDENT_BLOCKS": 2,
    "MIN_TASK_ROWS": 16,
    "SHARED_NODES": 6,
    "MAX_SLOTS": 6,
    "NODE_CAPACITY": 32,
    "INITIAL_ROUND_CAPACITY": 2,
    "CHUNK_BYTES": 4096,
    "STEPS_PER_POLL": 4,
}


@pytest.fixture
def simulator(monkeypatch):
    for name, module in list(sys.modules.items()):
        for limit in vars(module).keys() & SMALL_LIMITS if name.startswith(backend.__package__) else ():
            monkeypatch.setattr(module, limit, SMALL_LIMITS[limit])
    simulator = SimulatedDevice()
    monkeypatch.setattr(device, "Device", lambda: simulator)
    device.open_device.cache_clear()
    yield simulator
    device.open_device.cache_clear()


def make_table(row_count=150):
    """Column 1 has ties, column 4 repeats column 2, and column 5 holds categories."""
    random = np.random.default_rng(0)
    X = random.normal(size=(row_count, 6))
    X[:, 1], X[:, 5] = random.integers(0, 3, row_count), random.integers(0, 9, row_count)
    y = X[:, 0] * X[:, 1] + 2 * np.sin(2 * X[:, 5]) + X[:, 2] + random.normal(size=row_count) / 2
    X[:, 2:][random.random((row_count, 4)) < 0.15] = np.nan
    X[:, 4] = X[:, 2]
    return X, y, random.uniform(0.1, 3, row_count)


def make_model(estimator_class=BoostingRegressor, **params):
    defaults = {"n_estimators": 2, "max_depth": 3, "max_bins": 12, "categorical": [5], "n_jobs": 1}
    return estimator_class(**defaults | params)


X, Y, WEIGHTS = make_table()
CLASSES = np.digitize(Y, [-1, 1])
SPARSE_X = sparse.random_array((64, 36), density=0.06, rng=0, format="csr")
GRID_X = np.indices((4, 4, 4)).reshape(3, -1).T.astype(np.float32)
CASES = {
    "squared error": (make_model(), X, Y, {}),
    "binary": (
        make_model(BoostingClassifier, l1_regularization=0.2, min_split_gain=0.3),
        X,
        Y > 0,
        {"sample_weight": WEIGHTS},
    ),
    "multiclass": (make_model(BoostingClassifier, max_depth=2), X, CLASSES, {}),
    "shared trees": (make_model(BoostingClassifier, multi_strategy="multi_output_tree", subsample=0.7), X, CLASSES, {}),
    "huber, random cuts": (
        make_model(loss="huber", splitter="random", colsample_bytree=0.9, max_features=0.7),
        X,
        Y,
        {},
    ),
    "quantiles": (make_model(loss="quantile", quantile=[0.2, 0.9], subsample=0.8), X, Y, {"sample_weight": WEIGHTS}),
    "tweedie": (make_model(loss="tweedie"), X, np.exp(Y), {"offset": np.log(WEIGHTS)}),
    "custom loss": (make_model(loss=lambda y_true, score: (score - y_true, 1.0)), X, np.column_stack([Y, -Y]), {}),
    "ranking": (make_model(BoostingRanker), X, CLASSES, {"qid": np.arange(150) % 9}),
    "survival": (make_model(BoostingSurvival), X, np.exp(Y), {"event": WEIGHTS > 1}),
    "best first": (make_model(max_depth=None, max_leaf_nodes=9), X, Y, {}),
    "best first, tied gains": (
        make_model(max_depth=None, max_leaf_nodes=7, categorical=None),
        GRID_X,
        GRID_X.sum(1),
        {},
    ),
    "any depth": (make_model(max_depth=None, min_samples_leaf=6, n_estimators=1), X, Y, {}),
    "constraints": (
        make_model(monotone_constraints={0: -1, 2: 1}, interaction_constraints=[[0, 2], [1, 2, 5]]),
        X,
        Y,
        {},
    ),
    "early stopping": (make_model(n_estimators=9, n_iter_no_change=1), X, Y, {"eval_set": (X[:30], -Y[:30])}),
    "sparse": (make_model(categorical=None, n_estimators=1), SPARSE_X, SPARSE_X @ np.arange(36.0), {}),
    "automatic defaults": (make_model(n_estimators=None, max_depth=2, effort="low"), X[:100], Y[:100], {}),
}


def get_model_bytes(model):
    arrays = {name: value for name, value in vars(model.model_).items() if isinstance(value, np.ndarray)}
    return {name: array.tobytes() for name, array in (arrays | model.loss_history_).items()}


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    effort = presets.EFFORTS["low"]
    changes = {"n_test_rows": 1, "search_rounds": 3, "final_rounds": 2}
    monkeypatch.setitem(presets.EFFORTS, "low", type(effort)(**vars(effort) | changes))


@pytest.mark.parametrize("case", CASES)
def test_model_equals_that_of_the_cpu(simulator, monkeypatch, case):
    model, table, y, fit_arguments = CASES[case]
    expected = clone(model).fit(table, y, **fit_arguments)
    monkeypatch.delattr(cpu_booster, "CpuBooster")  # No part of the fit may fall back to the CPU.
    actual = clone(model).set_params(device="cuda").fit(table, y, **fit_arguments)
    assert get_model_bytes(actual) == get_model_bytes(expected)


@pytest.mark.parametrize(
    ("estimator_class", "params"),
    [
        (BoostingRegressor, {"min_child_weight": 0.45, "l2_regularization": 0, "subsample": 0.9}),
        (BoostingClassifier, {"min_child_weight": 0.1, "multi_strategy": "multi_output_tree"}),
    ],
)
def test_split_sample_equals_that_of_the_cpu(simulator, boosters, monkeypatch, estimator_class, params):
    monkeypatch.setattr(state, "SAMPLE_ROWS_PER_LEAF", 50)
    random = np.random.default_rng(0)
    table, y = random.normal(size=(800, 2)), random.integers(0, 3, 800)
    table[:, 1], weights = np.arange(800) < 4, np.ones(800)
    # These rows are too light for a leaf, but a sample can overestimate them.
    weights[:4], y[:4] = 0.1, 12 if estimator_class is BoostingRegressor else 2
    model = make_model(estimator_class, n_estimators=5, max_depth=1, categorical=None, **params)
    expected, actual = (clone(model).set_params(device=name).fit(table, y, weights) for name in ("cpu", "cuda"))
    status = boosters[0].status
    assert status["n_rejections"] > 0 if estimator_class is BoostingRegressor else status["sample_fraction"] < 1
    assert get_model_bytes(actual) == get_model_bytes(expected)


def test_skipped_columns_are_those_of_the_cpu(simulator, monkeypatch):
    model, table, y = make_model(n_estimators=7, max_depth=7, l2_regularization=0), X, Y + 9 * X[:, 0]
    unskipped = clone(model).fit(table, y)
    monkeypatch.setattr(state, "MIN_VALUES_TO_SKIP_COLUMNS", 0)
    expected, actual = (clone(model).set_params(device=name).fit(table, y) for name in ("cpu", "cuda"))
    assert get_model_bytes(actual) == get_model_bytes(expected) != get_model_bytes(unskipped)


def test_partitions_give_the_same_model_as_on_the_cpu(simulator, tmp_path):
    for index, rows in enumerate(np.array_split(np.column_stack([X[:, :2], Y]), 3)):
        np.savetxt(tmp_path / f"{index}.csv", rows, delimiter=",", header="a,b,y", comments="")
    table = scan(tmp_path, target="y")
    expected, actual = (make_model(categorical=None, device=name).fit(table) for name in ("cpu", "cuda"))
    assert get_model_bytes(actual) == get_model_bytes(expected)


def test_keyboard_interrupt_leaves_the_estimator_unchanged(simulator, monkeypatch):
    model = make_model().fit(X, Y)
    expected = get_model_bytes(model)

    def interrupt(array):
        raise KeyboardInterrupt

    monkeypatch.setattr(simulator, "download", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(device="cuda", n_estimators=1).fit(X, -Y)
    assert get_model_bytes(model) == expected


def test_every_kernel_compiles_to_ptx_without_implicit_fusion(simulator, monkeypatch):
    for case in "shared trees", "quantiles", "automatic defaults":
        model, table, y, _ = CASES[case]
        clone(model).set_params(device="cuda", max_depth=1).fit(table, y)
    assert len(simulator.arguments_by_kernel) == 19
    monkeypatch.undo()  # Compile with the real limits.
    capability = device.MIN_CAPABILITY
    monkeypatch.setattr(
        "numba.cuda.dispatcher.get_current_device", lambda: SimpleNamespace(compute_capability=capability)
    )
    for kernel, arguments in simulator.arguments_by_kernel.items():
        ptx = compiler.compile_kernel(kernel, arguments, capability).get_asm_str(capability)
        # The assembler may fuse only the operations that have no explicit rounding mode, such as `mul.rn.f64`.
        assert ".entry" in ptx and not re.search(r"\b(mul|add|sub)\.f(32|64)", ptx), kernel.__name__
        entry_parameters = re.findall(r"\.param \.(\w+)", re.search(r"\.entry [^(]*\(([^)]*)", ptx)[1])
        assert entry_parameters == ["u64"] * len(device._flatten_argument(wrap_arrays(arguments))), kernel.__name__


def wrap_arrays(argument):
    if isinstance(argument, np.ndarray):
        return device.DeviceArray(0, argument.shape, argument.dtype)
    return tuple(map(wrap_arrays, argument)) if isinstance(argument, tuple) else argument
