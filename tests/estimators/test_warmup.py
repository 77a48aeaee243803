"""After `sapwood warmup`, nothing is left to compile."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import pkgutil, importlib, numba, sapwood
from sapwood.cli.main import main
from sapwood.estimators.warmup import WARMUP_TASKS
main(["warmup"])
for task in WARMUP_TASKS:
    task()
for module_info in pkgutil.walk_packages(sapwood.__path__, "sapwood."):
    if module_info.name.startswith("sapwood.boosting.cuda"):  # Nothing from CUDA is imported unless a fit asks for it.
        continue
    for name, value in vars(importlib.import_module(module_info.name)).items():
        if isinstance(value, numba.core.dispatcher.Dispatcher) and (value.stats.cache_misses or not value.signatures):
            print("cold:", value.__module__, name)
"""


def test_warmup_compiles_every_kernel():
    (ready, *cold) = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).splitlines()
    assert ready.startswith("Ready")
    assert cold == []


SHARED_KERNELS_PROGRAM = """
import sys, sapwood
from numba.core.dispatcher import Dispatcher
from sapwood.trees.warmup import warm_up_shared_kernels
table = sapwood.read(sys.argv[1], target="species")
model = sapwood.BoostingClassifier().fit(table)
model.predict(table), model.predict(table.take(slice(2)))
Dispatcher.compile = lambda self, signature: sys.exit(f"No fit needs {self.__name__}{signature}.")
warm_up_shared_kernels()
"""


def test_background_process_compiles_only_what_a_booster_needs():
    penguins = Path(__file__).parents[2] / "examples" / "penguins.csv"
    subprocess.run([sys.executable, "-c", SHARED_KERNELS_PROGRAM, penguins], check=True)
