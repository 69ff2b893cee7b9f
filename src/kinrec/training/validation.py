"""The validation set that selects hyperparameters and stops training early."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from kinrec.data.interactions import InteractionMatrices, build_binary_matrix
from kinrec.data.splits import MIN_VALIDATION_USERS, drop_unusable_timestamps, split_holdout
from kinrec.kernels.sampling import sample_distinct_negatives
from kinrec.scoring import NetworkScorer, QueryBatch, Scorer
from kinrec.training.metrics import compute_ndcg
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    SparseMatrix,
    compute_hit_mask,
    count_column_entries,
    count_row_entries,
    get_row_indices,
    replace_values,
)

#: The maximum number of validation users per domain.
MAX_VALIDATION_USERS = 8000
VALIDATION_K = 20
#: A pair network is too slow to rank the full catalog at each evaluation. It ranks this many of the most popular items
#: and this many sampled others.
POPULAR_CANDIDATE_COUNT, SAMPLED_CANDIDATE_COUNT = 600, 400


@dataclass(frozen=True)
class ValidationSet:
    train: InteractionMatrices
    #: One query per domain that has held-out interactions.
    queries: tuple[QueryBatch, ...]
    #: For each query, the relevant items, of shape (query users, items).
    holdouts: tuple[SparseMatrix, ...]
    #: The number of sampled items among which each user's relevant items are ranked. None ranks the catalog.
    negatives: int | None = None

    @classmethod
    def from_interactions(cls, interactions: InteractionMatrices, seed: int, threads: int) -> Self | None:
        """Split off a holdout, by time if possible. Return None if it has fewer than MIN_VALIDATION_USERS."""
        rng = np.random.default_rng(seed)
        train, holdouts = split_holdout(drop_unusable_timestamps(interactions), MAX_VALIDATION_USERS, rng)
        return cls.from_holdouts(train, holdouts, threads)

    @classmethod
    def from_holdouts(cls, train: InteractionMatrices, holdouts: Sequence[SparseMatrix], threads: int) -> Self | None:
        """Validate on `holdouts`, one users × items matrix per domain. Return None below MIN_VALIDATION_USERS."""
        rng, queries = np.random.default_rng(0), []
        for domain_index, holdout in enumerate(holdouts):
            if holdout.nnz:
                users = np.sort(rng.permutation(np.flatnonzero(count_row_entries(holdout)))[:MAX_VALIDATION_USERS])
                queries.append(QueryBatch(domain_index, users, train.get_seen_items(domain_index, users), threads))
        if sum(len(query.users) for query in queries) < MIN_VALIDATION_USERS:
            return None
        return cls(train, tuple(queries), tuple(holdouts[query.domain][query.users] for query in queries))

    def subsample_users(self, max_entries: int) -> Self:
        """Keep the validation users, and sample others up to about `max_entries` nnz. Each keeps all of their links."""
        nnz = sum(matrix.nnz for matrix in self.train.domains) + self.train.undirected_neighbors.nnz
        if max_entries >= nnz:
            return self
        user_mask = np.random.default_rng(0).random(self.train.user_count) < max_entries / nnz
        user_mask[np.concatenate([query.users for query in self.queries])] = True
        user_indices = np.flatnonzero(user_mask)
        queries = tuple(replace(query, users=np.searchsorted(user_indices, query.users)) for query in self.queries)
        return replace(self, train=self.train.take_users(user_indices), queries=queries)

    def select_largest_domains(self, count: int) -> Self:
        """Keep the `count` queries with the most users, in their order."""
        indices = sorted(np.argsort([-len(query.users) for query in self.queries], kind="stable")[:count])
        queries, holdouts = zip(*((self.queries[i], self.holdouts[i]) for i in indices), strict=True)
        return replace(self, queries=queries, holdouts=holdouts)

    def evaluate_ndcg(self, scorer: Scorer, device_scorer: Scorer | None = None) -> float:
        """Return the mean of `compute_user_ndcg`."""
        return float(self.compute_user_ndcg(scorer, device_scorer).mean())

    def compute_user_ndcg(self, scorer: Scorer, device_scorer: Scorer | None = None) -> FloatArray:
        """Return the NDCG@VALIDATION_K of each user of each query.

        Args:
            scorer: Ranks the full catalog, or a fixed set of candidates if it is a `NetworkScorer`.
            device_scorer: A copy of `scorer` on an accelerator, which then computes the top k.
        """
        ndcg_values = []
        for query_index, (query, holdout) in enumerate(zip(self.queries, self.holdouts, strict=True)):
            if self.negatives:
                hit_mask = _rank_candidates(scorer, query, self._sampled_candidates[query_index])
            else:
                allowed_mask = self._candidate_masks[query.domain] if isinstance(scorer, NetworkScorer) else None
                item_indices, _ = (device_scorer or scorer).select_top_k(query, allowed_mask, VALIDATION_K)
                hit_mask = compute_hit_mask(item_indices, holdout)
            ndcg_values.append(compute_ndcg(hit_mask, count_row_entries(holdout), VALIDATION_K))
        return np.concatenate(ndcg_values)

    @cached_property
    def _sampled_candidates(self) -> list[SparseMatrix]:
        """For each query, shape (query users, items): 1 for a relevant item, and -1 for a sampled negative."""
        rng, matrices = np.random.default_rng(0), []
        for query, holdout in zip(self.queries, self.holdouts, strict=True):
            excluded = csr_array(query.seen + holdout).sorted_indices()
            negatives = build_binary_matrix(
                *sample_distinct_negatives(excluded, self.negatives or 0, rng), holdout.shape
            )
            matrices.append(csr_array(replace_values(holdout, np.ones(holdout.nnz, np.float32)) - negatives))
        return matrices

    @cached_property
    def _candidate_masks(self) -> list[BoolArray]:
        rng, masks = np.random.default_rng(0), []
        for matrix in self.train.domains:
            head, tail = np.split(np.argsort(-count_column_entries(matrix), kind="stable"), [POPULAR_CANDIDATE_COUNT])
            masks.append(np.isin(np.arange(matrix.shape[1]), [*head, *rng.permutation(tail)[:SAMPLED_CANDIDATE_COUNT]]))
        return masks


def _rank_candidates(scorer: Scorer, query: QueryBatch, candidates: SparseMatrix) -> BoolArray:
    """Return the hit mask of each user's best VALIDATION_K `candidates`. A relevant item loses a tie."""
    rows, is_relevant = get_row_indices(candidates), candidates.data > 0
    order = np.lexsort((is_relevant, -scorer.score(query, candidates), rows))
    positions = np.arange(candidates.nnz) - candidates.indptr[rows]
    is_hit = is_relevant[order] & (positions < VALIDATION_K)
    hit_mask = np.zeros((len(query.users), VALIDATION_K), bool)
    hit_mask[rows[is_hit], positions[is_hit]] = True
    return hit_mask
