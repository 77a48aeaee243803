"""The search and `distances`, against a reference implementation of Aha's distance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sapwood as sw


def compute_reference_distances(queries, rows, categorical, p, weights):
    sums, present_weights = np.zeros((2, len(queries), len(rows)))
    for column, weight in enumerate(weights):
        x, y = queries[:, column, None], rows[None, :, column]
        diffs = (x != y) * 1.0 if column in categorical else sw.Num(y).dist(x, y)
        counts = weight * ~(np.isnan(x) & np.isnan(y))
        sums, present_weights = sums + counts * diffs**p, present_weights + counts
    return np.where(present_weights > 0, sums / np.where(present_weights > 0, present_weights, 1), 1) ** (1 / p)


def make_edge_case_data(n_rows, n_columns, n_categorical, missing_rate, seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(n_rows + 40, n_columns))
    rows[:, -1] = np.exp(2 * rows[:, -1]) + 1e6
    rows[:, :n_categorical] = rng.integers(4, size=(len(rows), n_categorical))
    rows[rng.random(rows.shape) < missing_rate] = np.nan
    rows[0, -1], rows[1], rows[2, -1], rows[-1, -1] = np.inf, np.nan, np.nan, -np.inf
    return rows[:40], rows[40:], list(range(n_categorical)), rng.random(n_columns) + 0.1


@pytest.mark.parametrize("p", [2, 1, 3, 1.5, 0.5])
@pytest.mark.parametrize(
    "shape",
    [
        *[(6000, 1, 0, 0), (9000, 3, 0, 0), (9000, 3, 1, 0.2), (6000, 4, 3, 0.1), (700, 21, 7, 0.1), (130, 40, 0, 0)],
        # Many missing values, and then several bands.
        *[(9000, 3, 1, 0.7), (3000, 12, 4, 0.85), (400, 97, 0, 0), (400, 300, 101, 0.5)],
        (20_000, 10, 0, 0.92),  # A tree, with a leaf of several spans, and repeated queries.
    ],
)
def test_search_matches_reference(shape, p):
    queries, rows, categorical, weights = make_edge_case_data(*shape, seed=int(p * 2))
    model = sw.NeighborsRegressor(n_neighbors=7, p=p, column_weights=weights, categorical=categorical, scaling="minmax")
    distances, nearest = model.fit(rows, np.zeros(len(rows))).kneighbors(queries)
    matrix = sw.distances(queries, sw.Table(rows, categorical=categorical), p=p, column_weights=weights)
    assert_allclose(matrix, compute_reference_distances(queries, rows, categorical, p, weights), rtol=1e-8, atol=1e-12)
    assert_array_equal(nearest, np.argsort(matrix, axis=1, kind="stable")[:, :7])
    assert_array_equal(distances, np.sort(matrix, axis=1)[:, :7])


@pytest.mark.parametrize(
    ("n_columns", "missing_rate", "has_tree"), [(3, 0, True), (20, 0, False), (20, 0.5, False), (20, 0.9, True)]
)
def test_tree_is_built_only_if_it_prunes(n_columns, missing_rate, has_tree):
    rows, uniforms = np.random.default_rng(0).random((2, 9000, n_columns))
    rows[uniforms < missing_rate] = np.nan
    model = sw.NeighborsRegressor(n_neighbors=1, column_weights=None).fit(rows, uniforms[:, 0])
    assert (len(model.model_.get_index(1).starts) > 2) == has_tree


def test_distances_match_table_distance():
    table = sw.read("examples/penguins.csv", target="species")
    matrix = sw.distances(table)
    assert_array_equal(matrix, matrix.T)
    for first, second in [(0, 1), (3, 8), (3, 271), (200, 343)]:
        assert matrix[first, second] == pytest.approx(table.distance(first, second))


@pytest.mark.parametrize(
    ("weights", "message"), [({"sise": 2}, "Did you mean 'size'"), ([1, 2, 3], "2 numbers"), ([1, -1], "not negative")]
)
def test_invalid_column_weights_raise(weights, message):
    with pytest.raises(sw.SapwoodError, match=message):
        sw.distances({"size": [1, 2], "age": [3, 4]}, column_weights=weights)


@pytest.mark.parametrize("n_neighbors", [5, 200])
@pytest.mark.parametrize("shape", [(17_000, 30), (300, 301)])
def test_search_of_numbers_is_exact_across_spans_and_bands(shape, n_neighbors):
    rows = np.random.default_rng(0).beta(0.1, 0.1, shape)  # Values at the ends of the range give the largest sums.
    model = sw.NeighborsRegressor(n_neighbors=n_neighbors, column_weights=None, scaling="minmax")
    distances, nearest = model.fit(rows[20:], rows[20:, 0]).kneighbors(rows[:20])
    matrix = sw.distances(rows[:20], rows[20:])
    assert_array_equal(nearest, np.argsort(matrix, axis=1, kind="stable")[:, :n_neighbors])
    assert_array_equal(distances, np.sort(matrix, axis=1)[:, :n_neighbors])


def test_repeated_queries_get_the_votes_that_they_get_alone():
    rng = np.random.default_rng(0)
    rows = np.where(rng.random((900, 3)) < 0.3, np.nan, rng.integers(3, size=(900, 3)))
    model = sw.NeighborsRegressor(n_neighbors=5, column_weights=None, n_jobs=2).fit(rows, rng.random(900))
    assert_array_equal(model.predict(rows[:300]), [model.predict(row[None])[0] for row in rows[:300]])
