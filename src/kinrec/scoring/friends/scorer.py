"""The scorer of users to follow: a linear ranker over features of two-hop paths."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels.heaps import NO_ITEM, mask_duplicates, select_row_top_k
from kinrec.kernels.runtime import CsrArrays, map_index_blocks
from kinrec.scoring.base import Scorer
from kinrec.scoring.batches import Features
from kinrec.scoring.factor_scorer import FactorScorer
from kinrec.scoring.friends.paths import LinkPredictionConfig, PathIndex
from kinrec.scoring.padding import csr_to_padded
from kinrec.scoring.query import USER_BLOCK_SIZE, QueryBatch
from kinrec.scoring.ranking.linear import compute_linear_scores, stack_features
from kinrec.scoring.ranking.ranker import Ranker
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix, build_one_hot_matrix
from kinrec.utils.type_tags import register_persistent_type

#: The ranker's weights before training.
PRIOR_WEIGHTS = {
    "follower: sum": 2.0,
    "follower: unreciprocated count": -0.6,
    "resource allocation: sum": 2.0,
    "followees of followees: sum": 0.4,
    "followees of followees: log fraction": 0.4,
    "social knn: sum": 1.5,
    "interaction knn: sum": 0.4,
    "common items: log fraction": 0.7,
}
#: The width of the padded rows in which `score` processes its candidates.
PADDED_WIDTH = 256


@register_persistent_type("friend_scorer")
@dataclass(frozen=True)
class FriendScorer(Scorer):
    """Its only domain has the users as items."""

    interactions: InteractionMatrices
    ranker: Ranker
    config: LinkPredictionConfig = field(default_factory=LinkPredictionConfig)

    @classmethod
    def from_prior(cls, interactions: InteractionMatrices) -> Self | None:
        """Return an untrained scorer, or None if there is no social graph."""
        return None if interactions.social_graph is None else cls(interactions, Ranker.from_weights(PRIOR_WEIGHTS))

    @property
    def supports_fresh_interactions(self) -> bool:
        return True

    def build_indexes(self) -> None:
        _ = self._path_index.graphs, self._path_index.degrees
        self._most_followed.build_indexes()

    def select_top_k(self, query: QueryBatch, allowed_mask: BoolArray | None, k: int) -> tuple[IntArray, FloatArray]:
        def rank_block(row_indices: IntArray) -> tuple[IntArray, FloatArray]:
            candidates, features = self.generate_candidates(query.take(row_indices), allowed_mask, k)
            return select_row_top_k(candidates, self._score_features(features, candidates), k)

        self.build_indexes()
        users, scores = zip(
            *map_index_blocks(rank_block, len(query.users), USER_BLOCK_SIZE, query.threads), strict=True
        )
        return np.concatenate(users), np.concatenate(scores)

    def score(self, query: QueryBatch, candidates: SparseMatrix) -> FloatArray:
        row_indices, users = csr_to_padded(candidates, PADDED_WIDTH)
        query = query.take(row_indices)
        histories = query.get_interactions(self.interactions)
        paths = self._path_index.build_paths(query.users, histories)
        features = self._path_index.extract_features(histories, paths, users)
        return np.extract(users != NO_ITEM, self._score_features(features, users))

    def generate_candidates(
        self, query: QueryBatch, allowed_mask: BoolArray | None = None, min_count: int = 0
    ) -> tuple[IntArray, Features]:
        """Return candidate user indices, padded with NO_ITEM, and their features.

        Each row has at least `min_count` candidates, if that many users pass the filters.
        """
        index, count = self._path_index, max(min_count, self.config.candidate_count)
        allowed_mask = np.ones(self.interactions.user_count, bool) if allowed_mask is None else allowed_mask
        histories, scales = query.get_interactions(self.interactions), np.ones(len(allowed_mask), np.float32)
        paths, excluded = index.build_paths(query.users, histories), CsrArrays.from_matrix(query.seen)
        retrieved = [
            index.select_top_k(paths[name], scales, allowed_mask, excluded, count)[0]
            for name in self.config.candidate_paths
        ]
        most_followed_users, _ = self._most_followed.select_top_k(query, allowed_mask, count)
        candidates = mask_duplicates(np.hstack([*retrieved, most_followed_users]))
        return candidates, index.extract_features(histories, paths, candidates)

    def _score_features(self, features: Features, candidates: IntArray) -> FloatArray:
        stacked = stack_features(features, self.ranker.feature_names, candidates.shape)
        return compute_linear_scores(self.ranker.weights, stacked)

    @cached_property
    def _path_index(self) -> PathIndex:
        return PathIndex(self.interactions, self.config)

    @cached_property
    def _most_followed(self) -> FactorScorer:
        return FactorScorer.from_popularity([self.interactions.followees])


def build_link_prediction_query(
    users: IntArray, histories: InteractionMatrices, threads: int, is_fresh: bool
) -> QueryBatch:
    """Return a query that excludes each of `users` and their followees.

    `histories` has one row for each user, and `is_fresh` says whether it differs from the training data.
    """
    excluded = csr_array(histories.followees + build_one_hot_matrix(users, histories.followees.shape[1]))
    return QueryBatch(0, users, excluded, threads, histories if is_fresh else None)
