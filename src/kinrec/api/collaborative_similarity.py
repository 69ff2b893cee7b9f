"""Item-to-item nearest neighbors by their users, within a domain or across domains.

Candidates are retrieved by the cosine of the items' user sets, and rescored with the cosine of their embeddings if the
model has any. Embeddings alone only fill a list after every item with a shared user.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from kinrec.api.routing import ScorerRouter
from kinrec.kernels.heaps import NO_ITEM
from kinrec.kernels.runtime import CsrArrays, map_index_blocks
from kinrec.kernels.sparse_product import select_product_top_k
from kinrec.kernels.top_k import ItemIndex, select_top_k
from kinrec.scoring import Factors
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    build_indptr,
    compute_row_norms,
    count_row_entries,
    padded_to_csr,
    replace_values_and_prune,
    take_rows,
)

#: The score of a neighbor with n users is multiplied by n / (n + SHRINKAGE), because a rare item's cosines are noisy.
SHRINKAGE = 30
#: Added to the clipped embedding cosine, so that shared users always give a positive score.
EMBEDDING_COSINE_OFFSET = 0.02
#: This many candidates, or k if that is more, are rescored with embeddings.
CANDIDATE_COUNT = 40
#: Shared users are estimated from at most this many users of an item, and this many items of a user.
MAX_SAMPLED_ENTRIES = 1024
#: The approximate number of candidates in one block of query items.
BLOCK_CANDIDATES = 8192


@dataclass(frozen=True)
class NormalizedEmbeddings:
    """One domain's embeddings, prepared for cosine search."""

    factors: Factors
    #: The inverse norm of each item's embedding, with shape (items,).
    item_scales: FloatArray
    #: Over the unit-length item embeddings, times their shrinkage factors.
    index: ItemIndex
    #: The inverse norm of each user's embedding, or 0 for a user who gets popular items, with shape (users,).
    user_scales: FloatArray
    #: The mean unit-length embedding of the other users, with shape (dim,).
    mean_user_direction: FloatArray

    @classmethod
    def from_factors(cls, factors: Factors, shrinkage_factors: FloatArray, personalized_mask: BoolArray) -> Self:
        item_scales = _compute_inverse_norms(factors.items)
        indexed_embeddings = factors.items * (item_scales * shrinkage_factors)[:, None]
        index = ItemIndex.build(indexed_embeddings, np.zeros(len(item_scales), np.float32), 1)
        user_scales = _compute_inverse_norms(factors.users) * personalized_mask
        mean_user_direction = user_scales @ factors.users / max(int(personalized_mask.sum()), 1)
        return cls(factors, item_scales, index, user_scales, mean_user_direction)

    def embed_user_sets(self, user_sets: SparseMatrix) -> FloatArray:
        """Return the centered mean direction of each row's users, with shape (rows, dim) and unit length or zero."""
        weights = replace_values_and_prune(user_sets, self.user_scales[user_sets.indices])
        user_counts = count_row_entries(weights).astype(np.float32)[:, None]
        sums = weights @ self.factors.users - user_counts * self.mean_user_direction
        return np.asarray(sums * _compute_inverse_norms(sums)[:, None])


@dataclass(frozen=True)
class DomainIndex:
    """What a search for neighbors in one domain reads."""

    user_items: CsrArrays
    #: n / (n + SHRINKAGE) for an item with n users, with shape (items,).
    shrinkage_factors: FloatArray
    #: The shrinkage factors divided by sqrt(n).
    column_scales: FloatArray
    embeddings: NormalizedEmbeddings | None
    #: Shape (items,).
    has_users: BoolArray

    @classmethod
    def build(cls, router: ScorerRouter, domain: int) -> Self:
        interactions, embeddings = router.snapshot.interactions, None
        user_counts = count_row_entries(interactions.item_users[domain]).astype(np.float32)
        shrinkage_factors = user_counts / (user_counts + SHRINKAGE)
        if factors := router.snapshot.scorer.get_factors(domain):
            personalized_mask = router.get_personalized_mask(domain)
            embeddings = NormalizedEmbeddings.from_factors(factors, shrinkage_factors, personalized_mask)
        column_scales = np.sqrt(user_counts) / (user_counts + SHRINKAGE)
        return cls(
            CsrArrays.from_pattern(interactions.domains[domain]),
            shrinkage_factors,
            column_scales,
            embeddings,
            user_counts > 0,
        )


@dataclass(frozen=True)
class CollaborativeSimilarity:
    router: ScorerRouter
    _domain_indexes: dict[int, DomainIndex] = field(default_factory=dict)

    def find_neighbors(
        self,
        source_domain: int,
        items: IntArray,
        domain: int,
        allowed_mask: BoolArray,
        excluded: SparseMatrix,
        k: int,
        threads: int,
    ) -> tuple[IntArray, FloatArray]:
        """Return the top k neighbors in `domain` of each of `items` and their scores, both with shape (items, k).

        `excluded` has a row for each of `items`.
        A score is positive if and only if the neighbor was retrieved through shared users. NO_ITEM pads a short list.
        """
        index, item_users = self.get_index(domain), self.router.snapshot.interactions.item_users[source_domain]
        allowed_mask = allowed_mask & index.has_users
        candidate_count = max(k, CANDIDATE_COUNT) if index.embeddings else k
        neighbors, scores = np.empty((len(items), k), np.int32), np.empty((len(items), k), np.float32)

        def search_block(rows: IntArray) -> None:
            block_items, block_excluded = items[rows], take_rows(excluded, rows)
            candidates, candidate_scores = select_product_top_k(
                _sample_user_sets(item_users, block_items),
                index.user_items,
                index.column_scales * allowed_mask,
                CsrArrays.from_matrix(block_excluded),
                candidate_count,
                MAX_SAMPLED_ENTRIES,
            )
            if embeddings := index.embeddings:
                queries: FloatArray
                if domain == source_domain:
                    queries = embeddings.factors.items[block_items] * embeddings.item_scales[block_items, None]
                else:  # The item embeddings of two domains need not share a space, but the domains share users.
                    queries = embeddings.embed_user_sets(take_rows(item_users, block_items))
                candidates, candidate_scores = _rescore_candidates(index, queries, candidates, candidate_scores, k)
                _fill_short_lists(embeddings, queries, block_excluded, allowed_mask, candidates, candidate_scores)
            neighbors[rows], scores[rows] = candidates, candidate_scores

        map_index_blocks(search_block, len(items), BLOCK_CANDIDATES // candidate_count + 1, threads)
        return neighbors, scores

    def get_index(self, domain: int) -> DomainIndex:
        if domain not in self._domain_indexes:
            self._domain_indexes[domain] = DomainIndex.build(self.router, domain)
        return self._domain_indexes[domain]


def _sample_user_sets(item_users: SparseMatrix, items: IntArray) -> CsrArrays:
    """Return evenly spaced users of each of `items`, weighted so that a sum over them estimates count / sqrt(n).

    The kernel's own sampling depends on a row's position, so a list would depend on the other items of the request.
    """
    starts = item_users.indptr[items]
    user_counts = item_users.indptr[items + 1] - starts
    sample_sizes = np.minimum(user_counts, MAX_SAMPLED_ENTRIES)
    indptr, rows = build_indptr(sample_sizes), np.repeat(np.arange(len(items)), sample_sizes)
    entries = starts[rows] + (np.arange(indptr[-1]) - indptr[rows]) * user_counts[rows] // sample_sizes[rows]
    weights = (np.sqrt(user_counts) / np.maximum(sample_sizes, 1)).astype(np.float32)
    return CsrArrays(indptr.astype(np.int64), item_users.indices[entries].astype(np.uint32), weights[rows])


def _rescore_candidates(
    index: DomainIndex, queries: FloatArray, candidates: IntArray, scores: FloatArray, k: int
) -> tuple[IntArray, FloatArray]:
    """Return the top k of `candidates` (rows, count) by shrinkage × sqrt(user cosine) × offset embedding cosine.

    `scores` holds shrinkage × user cosine, and 0 for padding. `queries` has shape (rows, dim) and unit length.
    """
    assert index.embeddings
    products = np.matmul(index.embeddings.factors.items[candidates], queries[:, :, None])[:, :, 0]
    cosines = np.maximum(products * index.embeddings.item_scales[candidates], 0)
    scores = np.sqrt(scores * index.shrinkage_factors[candidates]) * (cosines + EMBEDDING_COSINE_OFFSET)
    rows, order = np.arange(len(scores))[:, None], np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return candidates[rows, order], scores[rows, order]


def _fill_short_lists(
    embeddings: NormalizedEmbeddings,
    queries: FloatArray,
    excluded: SparseMatrix,
    allowed_mask: BoolArray,
    neighbors: IntArray,
    scores: FloatArray,
) -> None:
    """Replace the padding of `neighbors` and `scores` (rows, k) in place, scoring shrinkage × embedding cosine - 1."""
    if not len(rows := np.flatnonzero((neighbors[:, -1] == NO_ITEM) & queries.any(axis=1))):
        return
    listed, k = np.sort(neighbors[rows], axis=1), neighbors.shape[1]
    excluded = csr_array(take_rows(excluded, rows) + padded_to_csr(listed, np.ones(listed.shape), len(allowed_mask)))
    fill_items, fill_scores = select_top_k(queries[rows], embeddings.index, excluded, allowed_mask, k, 1)
    is_padding = neighbors[rows] == NO_ITEM
    padded_rows, positions = np.nonzero(is_padding)
    is_used = is_padding[:, ::-1]  # Padding ends a row, so its mirror image selects as many entries from the start.
    neighbors[rows[padded_rows], positions] = fill_items[is_used]
    scores[rows[padded_rows], positions] = fill_scores[is_used] - 1


def _compute_inverse_norms(embeddings: FloatArray) -> FloatArray:
    return (1 / np.maximum(compute_row_norms(embeddings), 1e-12)).astype(np.float32)
