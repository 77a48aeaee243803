"""The methods of every estimator whose `model_` is an Ensemble. A family assigns those that it offers."""

# Keeps `inspect.signature` from evaluating the return types that are imported only for type checking.
from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from sapwood.data.table import Table, TableLike
from sapwood.estimators.base import Estimator
from sapwood.estimators.category_usage import find_ensemble_categories
from sapwood.model.inputs import encode_rows, encode_table
from sapwood.model.protocols import is_classifier, require_fitted
from sapwood.runtime.types import BoolArray, FloatArray, IntArray
from sapwood.trees.predict.packing import pack_trees
from sapwood.trees.predict.predictor import get_predictor
from sapwood.trees.predict.traversal import find_leaves

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def predict_ensemble(self: Estimator, X: TableLike, are_fractions: bool = False) -> FloatArray:
    # Converting a row to float64 would cost a fifth of the call.
    state = self.__dict__
    if type(X) is np.ndarray and "model_" in state and (X.shape, X.dtype) in state["schema_"].plain_row_formats:
        return get_predictor(state["model_"]).predict_row(X, are_fractions)
    rows = encode_rows(self, X, _encode_rows_with_text)
    if isinstance(rows, np.ndarray):
        return get_predictor(self.model_).predict_row(rows, are_fractions)
    return get_predictor(self.model_).predict_batch(rows, self._get_thread_count(), are_fractions)


def _encode_rows_with_text(estimator: Estimator, X: TableLike) -> FloatArray | Table:
    if (row := estimator.schema_.encode_text_row(X)) is None:
        return encode_table(estimator, X)
    return estimator.model_.features.append_row_text_features(*row)


def predict_class_fractions(self: Estimator, X: TableLike) -> FloatArray:
    return predict_ensemble(self, X, True)


def compute_feature_importances(self: Estimator) -> FloatArray:
    require_fitted(self)
    return self.model_.compute_column_importances()


def to_text(self: Estimator, tree: int = 0, *, max_depth: int | None = None, working: bool = False) -> str:
    """Format one tree with a line for each node: its index, rule, training rows and prediction.

    Parameters
    ----------
    tree : int, default=0
        The index of the tree.
    max_depth : int, optional
        The maximum depth to show.
    working : bool, default=False
        Also show each node's impurity and each column's best split. This needs a single tree fitted in this process.

    Returns
    -------
    str
    """
    from sapwood.explain import tree_text

    return tree_text.to_text(self, tree, max_depth, working)


def apply(self: Estimator, X: TableLike) -> IntArray:
    """Find the leaf that each row reaches.

    Parameters
    ----------
    $X

    Returns
    -------
    ndarray of shape (n_rows,), or (n_rows, n_estimators) for a forest
        The node index within its tree, as `to_text` shows it.
    """
    leaves = _find_leaf_nodes(self, X) - self.model_.tree_starts[:-1]
    return leaves if self.family == "forest" else leaves[:, 0]


def decision_path(self: Estimator, X: TableLike) -> csr_array | tuple[csr_array, IntArray]:
    """Find the nodes that each row passes through.

    Parameters
    ----------
    $X

    Returns
    -------
    indicator : sparse array of shape (n_rows, n_nodes)
        1 where the row passes through the node.
    tree_starts : ndarray of shape (n_estimators + 1,)
        Returned by a forest only: the first column of each tree in `indicator`.
    """
    from scipy.sparse import csr_array

    leaves, parents = _find_leaf_nodes(self, X), self.model_.compute_parents()
    rows, nodes = np.arange(len(leaves)).repeat(leaves.shape[1]), leaves.ravel()
    visits = [np.stack([rows, nodes])]
    while (has_parent := parents[nodes] != nodes).any():
        rows, nodes = rows[has_parent], parents[nodes[has_parent]]
        visits.append(np.stack([rows, nodes]))
    rows, nodes = np.hstack(visits)
    indicator = csr_array((np.ones(len(rows), np.int64), (rows, nodes)), (len(leaves), len(parents)))
    return (indicator, self.model_.tree_starts.copy()) if self.family == "forest" else indicator


def _find_leaf_nodes(estimator: Estimator, X: TableLike) -> IntArray:
    """Return rows x trees, as indices among the nodes of all trees."""
    store = estimator.model_.features.append_text_features(encode_table(estimator, X).store)
    return find_leaves(pack_trees(estimator.model_), store, estimator._get_thread_count()).T


def count_outputs(estimator: Estimator) -> int:
    return len(estimator.classes_ if is_classifier(estimator) else estimator.target_names_)


def check_loaded_ensemble(self: Estimator) -> None:
    self.model_.validate(self.schema_, count_outputs(self))


def find_used_categories(self: Estimator) -> BoolArray:
    return find_ensemble_categories([self.model_], self.schema_)
