"""The assignment kernels and the running sums of centers, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import sapwood as sw
from sapwood.cluster import assignment
from sapwood.cluster.assignment import Scaler
from sapwood.cluster.center_sums import CenterSums
from sapwood.data.group_stats import GroupStats

LAYOUTS = {
    "float64 by row": np.asarray,
    "float64 by column": np.asfortranarray,
    "float32 by row": lambda X: X.astype(np.float32),
    "float32 by column": lambda X: np.asfortranarray(X, np.float32),
    "sparse": sparse.csr_array,
}


def make_scaler(lo, hi, weights):
    return Scaler(np.arange(len(lo)), lo, weights**0.5 / (hi - lo), weights**0.5, weights)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("n_columns", "n_centers"), [(1, 1), (5, 3), (150, 11)])
def test_assignment_matches_reference(layout, n_columns, n_centers):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1003, n_columns)).astype(np.float32) * (rng.random((1003, n_columns)) < 0.6) * np.float64(1)
    X[500:503, 0], centers = [np.nan, np.inf, -1e30], rng.normal(size=(n_centers, n_columns))
    weights, store = rng.random(n_columns) + 0.1, sw.Table(LAYOUTS[layout](X)).store
    scaler = make_scaler(np.full(n_columns, -2.0), np.full(n_columns, 3.0), weights)
    expected = np.nansum(((X.clip(-2, 3) - centers.clip(-2, 3)[:, None]) / 5) ** 2 * weights, axis=2)
    matrix, present_weights = scaler.compute_squared_distances(store, centers)
    assert_allclose(matrix, expected, atol=1e-13)
    assert_allclose(present_weights, ~np.isnan(X) @ weights, atol=1e-13)
    assert_array_equal(scaler.assign(store, centers).squared_distances, matrix.min(axis=0))
    assert_array_equal(scaler.find_labels(store, centers, 2), matrix.argmin(axis=0))


@pytest.mark.parametrize(("offset", "width"), [(0, 1), (2000, 20), (1.7e9, 1e4), (0, 1e-9), (0, 1e100)])
@pytest.mark.parametrize("n_columns", [3, 200])
def test_screening_gives_the_exact_label_near_a_tie(offset, width, n_columns, monkeypatch):
    """Each tile's rows are about equally far from the plane between two centers, from 1e-12 to 0.1 of their gap."""
    rng = np.random.default_rng(0)
    centers = rng.uniform(0.3, 0.7, (2, n_columns))
    normal, along_plane = centers[1] - centers[0], rng.uniform(-0.1, 0.1, (6400, n_columns))
    along_plane -= np.outer(along_plane @ normal / (normal @ normal), normal)
    heights = np.logspace(-1, -12, 6400) * rng.choice([-1, 1], 6400)
    store = sw.Table(offset + width * (centers.mean(axis=0) + along_plane + np.outer(heights, normal))).store
    scaler = make_scaler(np.full(n_columns, offset * 1.0), np.full(n_columns, offset + width * 1.0), np.ones(n_columns))
    centers = offset + width * centers
    expected = scaler.assign(store, centers).labels
    for start in range(0, 6400, 64):  # Short batches, since screening pauses after a few failures.
        monkeypatch.setattr(assignment, "MIN_SCREENED_ROWS", 1)
        rows = np.arange(start, start + 64)
        assert_array_equal(scaler.find_labels(store.take(rows), centers, 1), expected[rows])


@pytest.mark.parametrize("layout", ["mixed", "float32 by row", "sparse"])
def test_moved_sums_give_the_centers_of_the_last_labels(layout):
    rng = np.random.default_rng(0)
    X = rng.integers(4, size=(700, 4)) * np.where(rng.random((700, 4)) < 0.1, np.nan, 1)
    table = sw.Table(X, categorical=[1]) if layout == "mixed" else sw.Table(LAYOUTS[layout](X))
    weights, labels = rng.random(700) + 0.1, rng.integers(3, size=700, dtype=np.int32)
    sums = CenterSums(table.schema, rng.integers(4, size=(3, 4)) * 1.0)
    sums.add_rows(table.store, weights, labels, 1)
    for fraction in (0.9, 0.02, 0):
        old_labels, labels = labels, np.where(rng.random(700) < fraction, (labels + 1) % 3, labels)
        assert sums.move_rows(table.store, weights, old_labels, labels, 1) == (labels != old_labels).sum()
        expected = GroupStats.from_rows(table.schema, table.store, labels, 3, weights)
        assert_allclose(sums.compute_centers(), expected.compute_centers())
        assert_allclose(sums.sizes, expected.sizes)
