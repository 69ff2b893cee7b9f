"""The kernels of `knn` and `auto`, against plain NumPy."""

import lightgbm
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels.dense import compute_history_similarities
from kinrec.kernels.heaps import build_top_k_heap, sort_heap
from kinrec.kernels.knn import OUTPUT_NAMES
from kinrec.kernels.runtime import CsrArrays
from kinrec.kernels.sparse_accumulator import MAX_ROW_ENTRIES
from kinrec.kernels.tree_ensemble import predict_tree_ensemble
from kinrec.models.auto.tree_ensemble import LEAF_COUNT, convert_trees
from kinrec.models.knn import KNN
from kinrec.scoring import QueryBatch
from kinrec.scoring.time_decay import TimeDecay
from kinrec.training.context import FitContext

seeds = st.integers(0, 2**32)


def generate_binary_matrix(rng, row_count, column_count, density=0.25):
    matrix = (rng.random((row_count, column_count)) < density).astype(np.float32)
    matrix[0, 0] = 1
    return matrix


def compute_user_similarities(matrix):
    similarities = (matrix / np.sqrt(np.maximum(matrix.sum(0), 1))) @ matrix.T / np.sqrt(np.maximum(matrix.sum(1), 1))
    np.fill_diagonal(similarities, 0)
    return similarities / np.maximum(similarities.max(1, keepdims=True), 1e-20)


def fit_scorer(interactions, **settings):
    defaults = {"neighbours": 150, "sharpness": 2, "item_weight": 1, "link_weight": 0.3, "other_domain_weight": 0.4}
    model = KNN(**defaults | {"popularity_damping": 0} | settings)
    return model.build_scorer(interactions, model.initial_config, FitContext(interactions))


@given(seeds)
def test_the_outputs_match_their_formulas(seed):
    rng, users = np.random.default_rng(seed), np.arange(15)
    books, films = generate_binary_matrix(rng, 15, 20), generate_binary_matrix(rng, 15, 8)
    edges = generate_binary_matrix(rng, 15, 15, 0.1) * (1 - np.eye(15, dtype="f"))
    interactions = InteractionMatrices((csr_array(films), csr_array(books)), csr_array(edges))
    scorer = fit_scorer(interactions, item_weight=3, popularity_damping=0.2, hedge=1.5)
    items, history = np.tile(np.arange(20, dtype=np.int32), (15, 1)), interactions.domains[1]
    outputs = scorer.compute_outputs(QueryBatch(1, users, history), interactions, items, None, False, history.data / 2)
    actual = dict(zip(OUTPUT_NAMES, outputs, strict=True))

    user_scales, user_counts, neighbors = (
        1 / np.sqrt(np.maximum(books.sum(1), 1)),
        books.sum(0),
        np.maximum(edges, edges.T),
    )
    by_books, by_films, by_neighbors = map(compute_user_similarities, (books, films, neighbors))
    similarities = by_books + 0.4 * by_films + 0.3 * (by_neighbors + edges)
    item_scales = (user_counts > 1) / np.sqrt(user_counts + 2)
    item_similarities = (books.T * user_scales) @ books * item_scales * item_scales[:, None] * (1 - np.eye(20))
    user_scores, item_scores = (similarities**2 * user_scales) @ books, books @ item_similarities
    expected = {
        "user_score": user_scores,
        "item_score": item_scores,
        "residual_item_score": item_scores / 2,
        "residual_similarity_sum": (by_books**2 * user_scales) @ books,
        "max_item_similarity": (books[:, :, None] * item_similarities).max(1),
        "cubed_similarity_sum": by_books**3 @ books,
        "other_domain_sum": (by_films**2 * user_scales) @ books,
        "followee_count": edges @ books,
        "neighbor_sum": (neighbors * user_scales) @ books,
        "similar_neighbor_sum": (neighbors * by_books * user_scales**2) @ books,
        "common_neighbor_sum": (by_neighbors**2 * user_scales) @ books,
    }
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-5, rtol=1e-5, err_msg=name)
    relative = [s / np.maximum((s * (1 - books)).max(1, keepdims=True), 1e-20) for s in (user_scores, item_scores)]
    scores = (relative[0] + 3 * relative[1]) * np.maximum(user_counts, 1) ** -0.2
    scores += 1.5 * user_counts / user_counts.max() * ~books.any(1, keepdims=True)
    np.testing.assert_allclose(actual["score"] * (1 - books), scores * (1 - books), atol=1e-4)


@given(seeds, st.integers(1, 40))
def test_top_k_agrees_with_sorting_all_scores(seed, k):
    rng = np.random.default_rng(seed)
    books, allowed_mask = generate_binary_matrix(rng, 20, 30, 0.08), rng.random(30) < 0.7
    scorer = fit_scorer(InteractionMatrices((csr_array(books),)), similar_items=3, neighbours=2)
    query = QueryBatch(0, np.arange(20), csr_array(books))
    scores = scorer.score(query, csr_array(np.ones_like(books))).reshape(books.shape)
    for user, items in enumerate(scorer.select_top_k(query, allowed_mask, k)[0]):
        eligible = np.flatnonzero(allowed_mask & (books[user] == 0))
        assert items[items >= 0].tolist() == eligible[np.argsort(-scores[user, eligible], kind="stable")][:k].tolist()


def test_a_hub_is_subsampled_and_its_sum_is_rescaled():
    user_count = 5 * MAX_ROW_ENTRIES
    books, followees = np.zeros((user_count, 2), np.float32), range(1, user_count)
    edges = csr_array((np.ones(len(followees), "f"), ([0] * len(followees), followees)), shape=(user_count, user_count))
    books[1:, 0] = books[0, 1] = 1
    interactions, users = InteractionMatrices((csr_array(books),), edges), np.array([0])
    query, items = QueryBatch(0, users, csr_array(books[:1])), np.zeros((1, 1), np.int32)
    outputs = fit_scorer(interactions).compute_outputs(
        query, interactions.take_users(users), items, None, False, np.ones(1, "f")
    )
    assert outputs[OUTPUT_NAMES.index("followee_count")].item() == pytest.approx(user_count, rel=0.01)


@given(st.lists(st.sampled_from([-np.inf, -2.0, 0.0, 1e-30, 0.5, 0.51, 3.0, 1e30])), st.integers(0, 12))
def test_the_heap_keeps_the_highest_values_and_breaks_ties_by_index(values, k):
    values = np.array(values, np.float32)
    items, scores = build_top_k_heap(np.arange(len(values), dtype=np.int32), values, k)
    sort_heap(items, scores)
    assert items[items >= 0].tolist() == [i for i in np.argsort(-values, kind="stable")[:k] if values[i] > -np.inf]


def test_history_similarities_aggregate_the_positive_cosines():
    rng = np.random.default_rng(0)
    embeddings, items = rng.normal(size=(30, 5)).astype("f"), rng.integers(30, size=(4, 6), dtype=np.int32)
    histories = (
        generate_binary_matrix(rng, 4, 30) * rng.random((4, 30), np.float32) * np.array([[1], [1], [1], [0]], "f")
    )
    unit_embeddings = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    cosines = np.maximum(unit_embeddings[items] @ unit_embeddings.T, 0) * (histories > 0)[:, None]
    weighted = [(cosines**2 * weights[:, None]).sum(2) for weights in (histories, histories**2)]
    entries = CsrArrays.from_matrix(csr_array(histories))
    actual = compute_history_similarities(items, embeddings, entries, entries.data**2, embeddings, 256)
    np.testing.assert_allclose(actual, [cosines.max(2), (cosines**2).sum(2), (cosines**4).sum(2), *weighted], atol=1e-5)


@pytest.mark.parametrize("leaf_count", [3, LEAF_COUNT])
def test_the_tree_ensemble_predicts_what_lightgbm_does(leaf_count):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(1000, 6)).astype(np.float32)
    inputs[:, 1] = np.nextafter(np.float32(1), rng.integers(3, size=1000).astype("f"))  # Adjacent floats.
    targets = inputs[:, 0] * inputs[:, -1] + (inputs[:, 1] > 1) - (inputs[:, 1] < 1)
    params = {"num_leaves": leaf_count, "use_missing": False, "verbosity": -1, "num_threads": 1}
    booster = lightgbm.train(params, lightgbm.Dataset(inputs, targets), 20)
    trees = convert_trees(booster.dump_model()["tree_info"])
    actual = predict_tree_ensemble(
        inputs.T[:-1].copy(), inputs[:, -1].copy(), trees.splits, trees.thresholds, trees.leaves
    )
    np.testing.assert_allclose(actual, booster.predict(inputs, num_threads=1), atol=1e-5)


def test_a_history_decays_by_its_own_order_and_ties_have_equal_weights():
    matrix = csr_array(np.array([[1, 1, 1, 1], [1, 1, 0, 0]], np.float32))
    interactions = InteractionMatrices((matrix,), timestamps={0: np.array([30, 10, 30, -np.inf, 1, 2])})
    [weights] = TimeDecay(decay_exponent=0.5).weight_histories(interactions, interactions).domains
    np.testing.assert_allclose(weights.data, (1.0 + np.array([0, 2, 0, 3, 1, 0])) ** -0.5, rtol=1e-6)
