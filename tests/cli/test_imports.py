"""As programs, `fit` and `predict` run without scikit-learn, and give the results that they give with it."""

import json
import subprocess
import sys
from pathlib import Path

from public_estimators import ESTIMATORS, make_mixed_table

from sapwood.cli.main import main

PROGRAM = """
import json, sys
from sapwood.cli.main import start
for sys.argv[1:] in json.loads(sys.argv[1]):
    assert start() == 0
print(json.dumps(list(sys.modules)))
"""
PENGUINS = str(Path(__file__).parents[2] / "examples" / "penguins.csv")


def run_commands(commands):
    """Return the output of `commands` in a new process, and the modules that they imported."""
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, json.dumps(commands)], text=True)
    *lines, modules = output.splitlines()
    return lines, set(json.loads(modules))


def test_every_estimator_predicts_without_sklearn(tmp_path, capsys):
    commands = []
    for kind in ESTIMATORS:
        X, y = make_mixed_table(kind, n_rows=60)
        X.to_csv(data := tmp_path / "rows.csv", index=False)
        model = kind(n_estimators=3) if "n_estimators" in kind().get_params() else kind()
        model.fit(X, y).save(path := tmp_path / kind.__name__)
        commands.append(["predict", str(path), str(data)])
    lines, modules = run_commands(commands)
    assert not modules & {"sklearn", "pandas"}
    assert not any(map(main, commands))
    assert lines == capsys.readouterr().out.splitlines()


def test_fit_saves_the_same_file_without_sklearn(tmp_path, capsys):
    paths = {name: tmp_path / name for name in ("boosting", "forest", "tree", "neighbors", "bayes")}
    options = ["--target=sex", "--set=calibration=sigmoid"]  # Calibration clones the estimator.
    commands = [["fit", PENGUINS, *options, f"--model={name}", f"--output={path}"] for name, path in paths.items()]
    commands[0].append("--set=n_estimators=5")
    lines, modules = run_commands(commands)
    assert not modules & {"sklearn", "pandas"}
    saved = [path.read_bytes() for path in paths.values()]
    assert not any(map(main, commands))
    assert lines == capsys.readouterr().out.splitlines()
    assert saved == [path.read_bytes() for path in paths.values()]


def test_booster_predicts_without_scipy_or_other_families(tmp_path):
    model = str(tmp_path / "model")
    assert main(["fit", PENGUINS, "--target=species", "--set=n_estimators=5", f"--output={model}"]) == 0
    command = ["predict", model, PENGUINS]
    assert main(command) == 0  # Compiling imports more.
    _, modules = run_commands([command])
    assert not modules & {"scipy.special", "scipy.sparse", "scipy.linalg", "sapwood.trees.cart", "sapwood.naive_bayes"}
