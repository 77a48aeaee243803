"""Run sapwood beside its peers. `make bench` installs them first.

python benchmarks/run.py                        every case
python benchmarks/run.py boosting/fit           the cases whose names contain this
python benchmarks/run.py 10k --peers lightgbm   with only some peers
"""

import argparse
import os
from importlib import import_module
from pathlib import Path

from harness import THREADS, run_case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--peers", nargs="*")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(THREADS)
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # These would hold a peer's BLAS back.
        os.environ.pop(name, None)
    for file in sorted(Path(__file__).parent.glob("cases/*.py")):
        for case in import_module(f"cases.{file.stem}").CASES:
            if any(name in case.name for name in arguments.names):
                run_case(case, arguments.peers)


if __name__ == "__main__":
    main()
