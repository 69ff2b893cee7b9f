"""Sparse products, row statistics and event summaries, against plain NumPy and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array, random_array
from scipy.special import logsumexp

from kinrec.data.event_log import DomainEvents
from kinrec.kernels.dense import sum_weighted_rows
from kinrec.kernels.event_sequences import ACTIVITY_NAMES, sum_profile_weights, summarize_activity
from kinrec.kernels.heaps import NO_ITEM
from kinrec.kernels.row_statistics import compute_mean_magnitudes, summarize_scores
from kinrec.kernels.runtime import CsrArrays
from kinrec.kernels.sparse_product import gather_product_entries, select_product_top_k
from kinrec.scoring.sequences.event_sequences import Clock, EventSequences
from kinrec.utils.arrays import build_matrix, take_rows


@given(st.integers(0, 2**32), st.sampled_from([1, 4, 30]), st.sampled_from([0.1, 0.6]), st.booleans())
def test_sparse_products_match_the_dense_product(seed, k, density, has_values):
    rng = np.random.default_rng(seed)
    left, right, excluded = (
        (rng.integers(-2, 4, shape) * (rng.random(shape) < density)).astype("f") for shape in ((5, 8), (8, 12), (5, 12))
    )
    left_arrays, excluded_arrays = (CsrArrays.from_matrix(csr_array(matrix)) for matrix in (left, excluded))
    right_arrays = (CsrArrays.from_matrix if has_values else CsrArrays.from_pattern)(csr_array(right))
    product, scales = left @ (right if has_values else right != 0), rng.integers(3, size=12).astype("f")

    top_columns, top_values = select_product_top_k(left_arrays, right_arrays, scales, excluded_arrays, k)
    for columns, values, sums in zip(top_columns, top_values, product * scales * (excluded == 0), strict=True):
        assert columns[columns != NO_ITEM].tolist() == np.argsort(-sums, kind="stable")[: (sums > 0).sum()][:k].tolist()
        assert values.tolist() == (sums[columns] * (columns != NO_ITEM)).tolist()

    columns = rng.integers(NO_ITEM, 12, (5, k), dtype=np.int32)
    two_matrices = left_arrays.replace_values(np.column_stack([left_arrays.data, -left_arrays.data]))
    expected = np.take_along_axis(product, columns, 1) * (columns != NO_ITEM)
    np.testing.assert_array_equal(
        gather_product_entries(two_matrices, right_arrays, 12, columns), [expected, -expected]
    )


def test_weighted_row_sums_match_the_dense_product():
    rng = np.random.default_rng(0)
    matrix, table = random_array((6, 9), density=0.3, format="csr", dtype="f", rng=rng), rng.random((9, 4), np.float32)
    weights = CsrArrays.from_matrix(matrix).replace_values(np.column_stack([matrix.data, matrix.data**2]))
    products, totals = sum_weighted_rows(weights, table)
    dense = np.array([matrix.toarray(), matrix.toarray() ** 2])
    np.testing.assert_allclose(products, dense @ table, atol=1e-6)
    np.testing.assert_allclose(totals, dense.sum(axis=2, keepdims=True), atol=1e-6)


def test_row_statistics_ignore_padding():
    scores = np.array([[1, -3, 99], [200, 201, -202], [5, 6, 7]], np.float32)
    mask = np.array([[1, 1, 0], [1, 1, 1], [0, 0, 0]], bool)
    expected = [[1, 201, 0], [-3, -202, 0], [logsumexp([1, -3]), logsumexp([200, 201]), 0]]
    np.testing.assert_allclose(summarize_scores(scores, mask)[:, :, 0], expected, rtol=1e-6)
    np.testing.assert_allclose(compute_mean_magnitudes(scores[None], mask), [[2, 201, 1e-20]])
    np.testing.assert_allclose(compute_mean_magnitudes(scores[None], mask[:, :1].copy()), [[1, 200, 1e-20]])


def test_profiles_and_activity_follow_steps_and_sessions():
    """User 0 has three steps in two sessions, of which the last is fresh. User 1 has no events."""
    columns = {"users": np.array([0, 0, 0, 0, 2]), "items": np.array([0, 0, 1, 2, 1])}
    events = DomainEvents.from_columns(columns | {"times": np.array([0.0, 50, 48, 50, 30])}, 3, 3)
    sequences = EventSequences.from_events(events, Clock(period=10, session_timeout=5, current_time=40))
    indptr, sums = sum_profile_weights(sequences.indptr, sequences.positions, sequences.is_positive, 0.75)
    assert indptr.tolist() == [0, 3, 3, 4]
    np.testing.assert_allclose(sums, [[1, 1, 4 / 3, 1 + 2**-5, 2], [0, 0.75, 0.5, 2**-0.2, 1], [1] * 5, [1] * 5], 1e-6)

    statistics = summarize_activity(sequences.indptr, sequences.times, sequences.positions, sequences.items == 0)
    expected = {
        "time after the fit": [1, 0, 0],
        "idle time": [0, 0, 1],
        "last gap": [0.2, 0, 0],
        "tenure": [5, 0, 1],
        "session count": [1, 0, 0],
        "last step is strong": [1, 0, 0],
        "last step is new": [1, 0, 1],
        "fresh events": [3, 0, 0],
        "last step size": [2, 0, 1],
        "session length": [3, 0, 1],
        "recent events": [2 + 2**-0.2 + 2**-5, 0, 0.5],
        "visits": [4, 0, 1],
        "items": [3, 0, 1],
    }
    np.testing.assert_allclose(statistics, [expected[name] for name in ACTIVITY_NAMES], rtol=1e-6)


@pytest.mark.parametrize("indptr_dtype", [np.int32, np.int64])
def test_a_matrix_built_without_validation_has_the_state_that_scipy_gives_it(indptr_dtype):
    arrays = np.array([1, 2, 3], "f"), np.array([0, 2, 1], np.int32), np.array([0, 2, 2, 3], indptr_dtype)
    actual, expected = build_matrix(*arrays, 4), csr_array(arrays, shape=(3, 4))
    assert repr(sorted(vars(actual).items())) == repr(sorted(vars(expected).items()))
    for rows in [0], [2], [-1], [2, -1, 0]:
        dense = np.vstack([expected.toarray(), np.zeros(4)])[rows]
        np.testing.assert_array_equal(take_rows(actual, np.array(rows)).toarray(), dense)
