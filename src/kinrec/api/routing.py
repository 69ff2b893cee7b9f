"""Routing each user to the fitted scorer or to the popularity fallback, and labeling the basis of their list."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from kinrec.api.list_selection import ListRules, select_lists
from kinrec.api.retrievers import SeenPolicy
from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels.heaps import NO_ITEM
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.scoring import FactorScorer, QueryBatch, Scorer
from kinrec.scoring.friends import build_link_prediction_query
from kinrec.scoring.trending import build_trending_scorer
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    build_indptr,
    count_column_entries,
    count_row_entries,
    create_empty_matrix,
    take_rows,
)

#: The values of the `basis` column, in order of precedence.
BASES = ("history", "other-domains", "friends", "content", "popular")
POPULAR_BASIS_INDEX = len(BASES) - 1


@dataclass(frozen=True)
class UserIndices:
    """Each user's index in the model, and their row in `fresh_interactions`. Either may be UNKNOWN_INDEX."""

    fitted_indices: IntArray
    fresh_indices: IntArray
    fresh_interactions: InteractionMatrices | None = None
    #: By domain index, the items that each user must not get, with shape (users, items).
    excluded_items: dict[int, SparseMatrix] = field(default_factory=dict)

    @classmethod
    def from_fitted(cls, fitted_indices: IntArray) -> Self:
        return cls(fitted_indices, np.full(len(fitted_indices), UNKNOWN_INDEX))

    def __len__(self) -> int:
        return len(self.fitted_indices)

    def __getitem__(self, batch: slice) -> "UserIndices":
        excluded = {domain: csr_array(matrix[batch]) for domain, matrix in self.excluded_items.items()}
        return UserIndices(self.fitted_indices[batch], self.fresh_indices[batch], self.fresh_interactions, excluded)

    @cached_property
    def fresh_rows(self) -> IntArray:
        """The positions, in this batch, of the users with fresh interactions."""
        return np.flatnonzero(self.fresh_indices != UNKNOWN_INDEX)

    @cached_property
    def fresh_histories(self) -> InteractionMatrices | None:
        """A row for each of `fresh_rows`, or None if there are none. It is cached because every domain reads it."""
        if not self.fresh_interactions or not len(self.fresh_rows):
            return None
        return self.fresh_interactions.take_users(self.fresh_indices[self.fresh_rows])


class TopK(NamedTuple):
    """`indices` and `scores` have shape (users, k), padded with NO_ITEM. `basis_indices` index BASES, one per user."""

    indices: IntArray
    scores: FloatArray
    basis_indices: IntArray
    #: The number of items that precede each list.
    offset: int

    @classmethod
    def create_empty(cls, basis_indices: IntArray, k: int, offset: int = 0) -> "TopK":
        shape = len(basis_indices), k
        return cls(np.full(shape, NO_ITEM, np.int32), np.empty(shape, np.float32), basis_indices, offset)

    def set_rows(self, rows: IntArray, indices: IntArray, scores: FloatArray) -> None:
        self.indices[rows, : indices.shape[1]], self.scores[rows, : indices.shape[1]] = indices, scores


@dataclass(frozen=True)
class ScorerRouter:
    snapshot: ModelSnapshot
    #: The interactions that count as seen. In an evaluation, they can include more than the model was fitted on.
    known_interactions: InteractionMatrices

    def recommend_items(
        self, users: UserIndices, domain: int, rules: ListRules, seen_policy: SeenPolicy, threads: int
    ) -> TopK:
        """Select each user's list of `domain`."""
        top_k = TopK.create_empty(self.get_basis_indices(users, domain), rules.k, rules.offset)
        # A model of format 1 has scores that no filter changes, and ranks a long list in one round.
        is_format_1 = self.snapshot.interactions.events is None
        needs_absolute_scores = is_format_1 or rules.needs_absolute_scores
        for scorer, rows, histories in self._group_by_scorer(users, top_k.basis_indices):
            if domain in users.excluded_items:
                excluded = take_rows(users.excluded_items[domain], rows)
            else:
                excluded = create_empty_matrix(len(rows), len(rules.allowed_mask))
            query = QueryBatch(domain, users.fitted_indices[rows], excluded, threads, histories, needs_absolute_scores)
            retriever = seen_policy.create_retriever(scorer, query, self.known_interactions, rules.allowed_mask)
            if retriever.candidate_count and is_format_1:
                retriever.candidate_count = max(retriever.candidate_count, rules.k)
            top_k.set_rows(rows, *select_lists(retriever, len(rows), rules))
        return top_k

    def recommend_users(self, users: UserIndices, allowed_mask: BoolArray, k: int, threads: int) -> TopK:
        """Select the top k users for each user to follow. A user without any data gets the most followed."""
        friend_scorer, top_k = self.snapshot.scorer.friend_scorer, TopK.create_empty(np.empty(len(users), int), k)
        assert friend_scorer
        for rows, histories, is_fresh in self._group_by_freshness(users):
            top_k.basis_indices[rows] = basis_indices = np.select(
                [count_row_entries(histories.followees) > 0, _compute_activity_mask(histories)],
                [BASES.index("friends"), BASES.index("history")],
                POPULAR_BASIS_INDEX,
            )
            is_popular = basis_indices == POPULAR_BASIS_INDEX
            for scorer, is_routed in (friend_scorer, ~is_popular), (self._most_followed_scorer, is_popular):
                if len(subset := np.flatnonzero(is_routed)):
                    indices = users.fitted_indices[rows[subset]]
                    query = build_link_prediction_query(indices, histories.take_users(subset), threads, is_fresh)
                    top_k.set_rows(rows[subset], *scorer.select_top_k(query, allowed_mask, k))
        return top_k

    def score_pairs(self, user_indices: IntArray, domain: int, item_indices: IntArray, threads: int) -> FloatArray:
        """Score each pair of `user_indices` and `item_indices`, which both have shape (pairs,)."""
        distinct_users, user_rows = np.unique(user_indices, return_inverse=True)
        order, indptr = np.argsort(user_rows, kind="stable"), build_indptr(np.bincount(user_rows))
        shape = len(distinct_users), self.known_interactions.domains[domain].shape[1]
        pair_indices = csr_array((order, item_indices[order], indptr), shape=shape)
        users, scores = UserIndices.from_fitted(distinct_users), np.empty(len(user_indices), np.float32)
        for scorer, rows, _ in self._group_by_scorer(users, self.get_basis_indices(users, domain)):
            candidates = take_rows(pair_indices, rows)
            query = QueryBatch(domain, distinct_users[rows], create_empty_matrix(*candidates.shape), threads)
            scores[candidates.data] = scorer.score(query, candidates)
        return scores

    def get_user_interactions(self, user: UserIndices) -> InteractionMatrices:
        """Return the fitted and fresh interactions of a batch of one user."""
        [(_, histories, _)] = self._group_by_freshness(user)
        return histories

    def get_personalized_mask(self, domain: int) -> BoolArray:
        """Return, for each fitted user, whether the fitted scorer ranks their items of `domain`."""
        return np.not_equal(self._fitted_basis_indices[domain], POPULAR_BASIS_INDEX)

    def get_basis_indices(self, users: UserIndices, domain: int) -> IntArray:
        """Return each user's index in BASES for a list of `domain`."""
        fitted_indices = users.fitted_indices
        basis_indices = np.where(
            fitted_indices == UNKNOWN_INDEX, POPULAR_BASIS_INDEX, self._fitted_basis_indices[domain][fitted_indices]
        )
        if histories := users.fresh_histories:
            activity_mask = _compute_activity_mask(histories)
            basis_indices[users.fresh_rows] = self._compute_basis_indices(histories, domain, activity_mask)
        return basis_indices

    @cached_property
    def scorable_masks(self) -> dict[int, BoolArray]:
        """By domain index, the items with a user, if attributes have added others and the scorer cannot score those."""
        interactions, scorer = self.snapshot.interactions, self.snapshot.scorer
        domains = (domain for domain in interactions.attributes.items if not scorer.scores_new_items(domain))
        return {domain: count_column_entries(interactions.domains[domain]) > 0 for domain in domains}

    def _group_by_scorer(
        self, users: UserIndices, basis_indices: IntArray
    ) -> Iterator[tuple[Scorer, IntArray, InteractionMatrices | None]]:
        """Yield a scorer, the rows of `users` that it ranks for, and their histories if these are fresh."""
        is_fresh, is_popular = users.fresh_indices != UNKNOWN_INDEX, basis_indices == POPULAR_BASIS_INDEX
        routes = [(self.snapshot.scorer, ~is_popular)]
        if is_popular.any():  # Building that scorer reads the whole log.
            routes.append((self._popularity_scorer, is_popular))
        for scorer, is_routed in routes:
            if len(rows := np.flatnonzero(is_routed & ~is_fresh)):
                yield scorer, rows, None
            if (histories := users.fresh_histories) and len(subset := np.flatnonzero(is_routed[is_fresh])):
                is_whole = len(subset) == histories.user_count
                yield scorer, users.fresh_rows[subset], histories if is_whole else histories.take_users(subset)

    def _group_by_freshness(self, users: UserIndices) -> Iterator[tuple[IntArray, InteractionMatrices, bool]]:
        """Yield rows of `users`, their histories, and whether these include fresh interactions."""
        if len(rows := np.flatnonzero(users.fresh_indices == UNKNOWN_INDEX)):
            yield rows, self.snapshot.interactions.take_users(users.fitted_indices[rows]), False
        if users.fresh_histories:
            yield users.fresh_rows, users.fresh_histories, True

    @cached_property
    def _popularity_scorer(self) -> FactorScorer:
        return build_trending_scorer(self.snapshot.interactions, self.snapshot.fallback_half_life, self.snapshot.scorer)

    @cached_property
    def _most_followed_scorer(self) -> FactorScorer:
        return FactorScorer.from_popularity([self.snapshot.interactions.followees])

    @cached_property
    def _fitted_basis_indices(self) -> list[IntArray]:
        histories = self.snapshot.interactions
        activity_mask = _compute_activity_mask(histories)
        return [
            self._compute_basis_indices(histories, domain, activity_mask) for domain in range(len(histories.domains))
        ]

    def _compute_basis_indices(self, histories: InteractionMatrices, domain: int, activity_mask: BoolArray) -> IntArray:
        """Return, for each row, the first of BASES for which it has data and the model personalizes."""
        has_data = [
            count_row_entries(histories.domains[domain]) > 0,
            activity_mask,
            count_row_entries(histories.followees) > 0,
        ]
        conditions = [mask & (basis in self.snapshot.bases) for basis, mask in zip(BASES, has_data, strict=False)]
        user_table = self.snapshot.attributes.users
        if user_table is not None and self.snapshot.scorer.scores_user_features():
            conditions.append(np.append(user_table.has_row, False)[histories.get_user_indices()])
        basis_indices = np.full(histories.user_count, POPULAR_BASIS_INDEX, np.int8)
        for index in reversed(range(len(conditions))):
            basis_indices[conditions[index]] = index
        return basis_indices


def _compute_activity_mask(histories: InteractionMatrices) -> BoolArray:
    """Return whether each row has an interaction in any domain."""
    return np.asarray(sum(map(count_row_entries, histories.domains)) > 0)
