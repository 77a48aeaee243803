import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from sapwood.data import outliers
from sapwood.data.column_store import ColumnStore, SparseMatrix


@pytest.mark.parametrize("rule", [outliers.OutlierRule(3, 0.01), outliers.OutlierRule(10, 0.5)])
@pytest.mark.parametrize("is_sparse", [True, False])
def test_screening_keeps_every_column_with_outliers(rule, is_sparse, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.standard_t(2, size=(200, 400)) * (rng.random((200, 400)) < rng.random(400) ** 3)
    X[:, ::3], X[:, 1::5] = X[:, ::3].round(), np.abs(X[:, 1::5])
    X[0, ::7] = np.nan
    X[1, 2::11] = -1e308
    store = ColumnStore(SparseMatrix.from_scipy(sparse.csc_array(X)) if is_sparse else X.T, len(X))
    extremes = np.array([np.nanmin(X, axis=0), np.nanmax(X, axis=0)])
    screened = outliers.compute_inlier_range(store, extremes, rule)
    monkeypatch.setattr(outliers, "_screen_columns", lambda *_: np.arange(X.shape[1]))
    assert_array_equal(screened, outliers.compute_inlier_range(store, extremes, rule))
    assert (screened != extremes).any()
