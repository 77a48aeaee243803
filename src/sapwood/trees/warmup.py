"""Calls the kernels that a fit of trees needs besides its grower, so that another process can compile them."""

from contextlib import AbstractContextManager

import numpy as np

from sapwood.data.table import Table
from sapwood.features.pipeline import FeaturePipeline
from sapwood.objectives.links import Link
from sapwood.runtime.background_compiler import compile_in_background
from sapwood.trees import binning, importances
from sapwood.trees.ensemble import LEAF, NO_SET, Ensemble
from sapwood.trees.predict.packing import pack_trees
from sapwood.trees.predict.predictor import get_predictor
from sapwood.trees.predict.traversal import find_leaves

ROW_COUNT = 600


def compile_shared_kernels(thread_count: int) -> AbstractContextManager[None]:
    """Compile them in the background if the block finds the cache cold."""
    return compile_in_background(__name__, thread_count)


def warm_up_shared_kernels() -> None:
    """The calls are in the order in which a fit needs them."""
    column = np.arange(ROW_COUNT) % 7 + 0.5
    table, bins = Table({"number": column}), np.empty((1, ROW_COUNT), np.uint8)
    binning.bin_columns(binning.make_bin_mapper([binning.choose_edges(np.sort(column), 4)]), table.store, bins, 1)
    table.store.read_column(0)
    ensemble = _create_single_leaf(FeaturePipeline.from_schema(table.schema))
    ensemble.features.compute_values(table, 0)
    leaves = find_leaves(pack_trees(ensemble), table.store, 1)
    credits = importances.credit_columns(ensemble, leaves, importances.sum_leaf_values(ensemble, leaves))
    importances.scale_gains(ensemble, credits)
    for rows in (table, table.take(slice(2))):  # Each size has its own kernel.
        get_predictor(ensemble).predict_batch(rows, 1)


def _create_single_leaf(features: FeaturePipeline) -> Ensemble:
    return Ensemble(
        features=features,
        base=np.zeros(1),
        link=Link.IDENTITY,
        tree_starts=np.arange(2),
        tree_outputs=np.zeros(1, np.int32),
        feature=np.full(1, LEAF, np.int32),
        left=np.zeros(1, np.int32),
        threshold=np.zeros(1),
        missing_go_left=np.zeros(1, bool),
        category_set=np.full(1, NO_SET, np.int32),
        values=np.zeros((1, 1)),
        weight=np.ones(1),
        gain=np.zeros(1),
        set_starts=np.zeros(1, np.int64),
        set_categories=np.zeros(0, np.int32),
    )


if __name__ == "__main__":
    warm_up_shared_kernels()
