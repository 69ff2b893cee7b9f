"""Every top-K implementation, on the CPU and on the training device, agrees with a full sort."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from kinrec.kernels import pair_network, top_k_torch
from kinrec.kernels.heaps import NO_ITEM, select_row_top_k
from kinrec.kernels.top_k import ItemIndex, score_pairs, select_top_k

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU"))]


@given(
    seed=st.integers(0, 2**32),
    user_count=st.sampled_from([1, 7, 20, 300]),
    item_count=st.sampled_from([1, 40, 1500]),
    dim=st.sampled_from([0, 3, 40]),
    k=st.sampled_from([1, 10, 60]),
    has_ties=st.booleans(),
)
def test_top_k_equals_a_full_sort(seed, user_count, item_count, dim, k, has_ties):
    rng = np.random.default_rng(seed)
    users, items, bias = (rng.normal(size=shape) for shape in ((user_count, dim), (item_count, dim), item_count))
    items *= rng.lognormal(size=(item_count, 1))  # A long tail, which the search may skip.
    if has_ties:
        duplicates = np.sort(rng.integers(item_count, size=item_count))
        items, bias = items[duplicates], bias[duplicates]
    users, items, bias = ((array.round() if has_ties else array).astype(np.float32) for array in (users, items, bias))
    seen, allowed_mask = rng.random((user_count, item_count)) < 0.2, rng.random(item_count) < 0.8

    top_items, scores = select_top_k(users, ItemIndex.build(items, bias, 1.0), csr_array(seen), allowed_mask, k, 2)

    indptr, candidates = np.arange(user_count + 1) * item_count, np.tile(np.arange(item_count), user_count)
    exact_scores = score_pairs(users, items, bias, indptr, candidates).reshape(user_count, item_count)
    np.testing.assert_allclose(exact_scores, users.astype(float) @ items.T + bias, rtol=1e-5, atol=1e-6)
    for row in range(user_count):
        order = np.argsort(-exact_scores[row], kind="stable")
        expected = order[(allowed_mask & ~seen[row])[order]][:k]
        assert top_items[row].tolist() == expected.tolist() + [NO_ITEM] * (k - len(expected))
        assert scores[row, : len(expected)].tolist() == exact_scores[row, expected].tolist()


@given(seed=st.integers(0, 2**32), candidate_count=st.sampled_from([0, 1, 30]), k=st.sampled_from([0, 1, 5, 40]))
def test_row_top_k_equals_a_full_sort_without_padding_or_nan(seed, candidate_count, k):
    rng = np.random.default_rng(seed)
    items = rng.permuted(np.tile(np.arange(candidate_count), (4, 1)), axis=1)
    items[rng.random(items.shape) < 0.2] = NO_ITEM
    scores = rng.choice([-np.inf, -2.5, 0, 1, 1.5, 7, np.inf, np.nan], items.shape)

    top_items, top_scores = select_row_top_k(items, scores, k)

    for row in range(4):
        is_valid = (items[row] != NO_ITEM) & (scores[row] > -np.inf)
        expected = sorted(zip(-scores[row, is_valid], items[row, is_valid], strict=True))[:k]
        expected += [(np.inf, NO_ITEM)] * (min(k, candidate_count) - len(expected))
        assert list(zip(-top_scores[row], top_items[row], strict=True)) == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scorer", ["dot product", "network"])
def test_device_top_k_agrees_with_the_cpu_kernel(scorer, device, monkeypatch):
    monkeypatch.setattr(top_k_torch, "BLOCK_FLOATS", 200)  # Several blocks of users.
    rng, k = np.random.default_rng(0), 15
    users, items, bias, *layers = (
        rng.normal(size=shape).astype(np.float32) for shape in ((30, 8), (40, 8), 40, (9, 16), (17, 1))
    )
    seen, allowed_mask = csr_array(rng.random((30, 40)) < 0.4), np.arange(40) % 3 > 0
    candidates, device = np.flatnonzero(allowed_mask), torch.device(device)

    if scorer == "network":
        expected = pair_network.select_top_k(users, items, layers, seen, candidates, k, 1)
        actual = top_k_torch.select_network_top_k(users, items, layers, seen, candidates, k, device)
    else:
        expected = select_top_k(users, ItemIndex.build(items, bias, 1.0), seen, allowed_mask, k, 1)
        actual = top_k_torch.select_dot_product_top_k(users, items, bias, seen, candidates, k, device)

    assert (expected[0] == NO_ITEM).any()
    np.testing.assert_array_equal(actual[0], expected[0])
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-4)
