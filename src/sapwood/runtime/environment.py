"""Settings of the whole process, which are fixed before any estimator is imported."""

import os

# Not read later, because starting a local Dask cluster sets it to 1 in this process, for the workers to inherit.
OMP_NUM_THREADS = os.environ.get("OMP_NUM_THREADS", "")

uses_sklearn = True  # See model/sklearn_bases.py.
