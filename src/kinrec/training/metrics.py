"""Ranking metrics with binary relevance. `hit_mask` and `recommendations` have shape (users, positions)."""

import numpy as np

from kinrec.utils.arrays import BoolArray, FloatArray, IntArray


def compute_ndcg(hit_mask: BoolArray, relevant_counts: IntArray, k: int) -> FloatArray:
    """Return each user's NDCG@k, for lists of at most `k` positions. `relevant_counts` must be positive."""
    ideal_lengths = np.minimum(relevant_counts, min(k, int(relevant_counts.max())))
    discounts = 1 / np.log2(np.arange(max(hit_mask.shape[1], ideal_lengths.max())) + 2)
    return np.asarray(hit_mask @ discounts[: hit_mask.shape[1]] / np.cumsum(discounts)[ideal_lengths - 1])


def compute_reciprocal_rank(hit_mask: BoolArray) -> FloatArray:
    """Return 1 / the rank of each user's first hit, or 0 without a hit."""
    return np.asarray(hit_mask.any(axis=1) / (hit_mask.argmax(axis=1) + 1))


def compute_novelty(recommendations: IntArray, popularity: FloatArray) -> FloatArray:
    """Return the mean of -log2 `popularity` over each user's items, in bits. An index below 0 is padding."""
    is_item = recommendations >= 0
    total_bits = (-np.log2(popularity)[recommendations] * is_item).sum(axis=1)
    return np.asarray(total_bits / np.maximum(is_item.sum(axis=1), 1))


def compute_coverage(recommendations: IntArray, item_count: int) -> float:
    """Return the fraction of the catalog that is recommended to any user."""
    return len(np.unique(recommendations[recommendations >= 0])) / item_count
