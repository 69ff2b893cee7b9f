"""Candidates from an iALS of all relations."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from kinrec.data.updates import DatasetUpdate
from kinrec.kernels.top_k import score_pairs
from kinrec.scoring.batches import UserContext
from kinrec.scoring.candidates.base import CandidateGenerator
from kinrec.scoring.candidates.cluster_index import ClusterIndex
from kinrec.scoring.factor_scorer import FactorScorer
from kinrec.scoring.factors import Factors
from kinrec.scoring.stages import ModelStage, StageContext, declare_fitted_field, register_stage
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, count_column_entries, count_row_entries

#: Where iALS retrieval may be approximate, it is so for a catalog of more items than this.
MAX_EXACT_ITEMS = 32_768


@register_stage
@dataclass(frozen=True)
class IALSCandidates(ModelStage, CandidateGenerator):
    """The items with the highest iALS score. Other stages reuse its embeddings and residual weights."""

    name: ClassVar[str] = "ials"
    model_name: ClassVar[str] = "joint_ials"
    applies_filters: ClassVar[bool] = True

    candidate_fraction: float = 0.5
    min_residual: float = 0.02
    residual_exponent: float = 1.5
    inverse_popularity_exponent: float = 0.3
    #: A larger catalog is searched approximately. With None, every catalog is searched exactly.
    max_exact_items: int | None = None
    #: An approximate search scores this many items for each candidate.
    scanned_items_per_candidate: int = 32
    scorer: FactorScorer = declare_fitted_field()
    #: Per domain, 1 / each item's user count.
    inverse_popularity: tuple[FloatArray, ...] = declare_fitted_field()
    #: By domain index, for the catalogs that are searched approximately.
    cluster_indexes: dict[int, ClusterIndex] = field(default_factory=dict, repr=False)

    def fit(self, context: StageContext) -> Self:
        return super().fit(context)._with_item_arrays(context)

    def update(self, context: StageContext, update: DatasetUpdate) -> Self:
        return super().update(context, update)._with_item_arrays(context)

    def reduce_query_cost(self) -> Self:
        scan_count = self.scanned_items_per_candidate // 2
        return replace(self, max_exact_items=MAX_EXACT_ITEMS, scanned_items_per_candidate=scan_count)._with_indexes()

    def build_indexes(self, domain: int) -> None:
        _ = domain in self.cluster_indexes or self.get_factors(domain).index

    def get_factors(self, domain: int) -> Factors:
        return self.scorer.domains[domain]

    def generate_candidates(self, users: UserContext, allowed_mask: BoolArray | None, count: int) -> IntArray:
        factors, embeddings = self.get_factors(users.domain), self.get_user_embeddings(users)
        if index := self.cluster_indexes.get(users.domain):
            scan_count = self.scanned_items_per_candidate * count
            return index.select_items(factors, embeddings, users.query.seen, allowed_mask, count, scan_count)
        return factors.select_top_k(embeddings, users.query, allowed_mask, count)[0]

    def get_user_embeddings(self, users: UserContext) -> FloatArray:
        """Return an array of shape (users, dim)."""

        def compute_embeddings() -> FloatArray:
            factors, query = self.get_factors(users.domain), users.query
            embeddings = factors.get_user_embeddings(query)
            if query.fresh_interactions is None and len(cold := np.flatnonzero(count_row_entries(users.history) == 0)):
                # The fit treated these users' empty rows as negative feedback. Fold-in treats them as missing.
                histories = users.training_interactions.take_users(query.users[cold])
                embeddings[cold] = factors.get_user_embeddings(replace(query.take(cold), fresh_interactions=histories))
            return embeddings

        return users.memoize_user_array(self.name, compute_embeddings)

    def get_residual_weights(self, users: UserContext) -> FloatArray:
        """Return a weight for each entry of `users.history`, with shape (nnz,).

        It is high if iALS scores the item low and the item is rare. Such entries carry the signal that iALS misses.
        """

        def compute_weights() -> FloatArray:
            history, factors, embeddings = (
                users.history,
                self.get_factors(users.domain),
                self.get_user_embeddings(users),
            )
            scores = score_pairs(embeddings, factors.items, factors.bias, history.indptr, history.indices)
            item_weights = self.inverse_popularity[users.domain][history.indices] ** self.inverse_popularity_exponent
            return np.clip(1 - scores, self.min_residual, 1) ** self.residual_exponent * item_weights

        return users.memoize(self.name, compute_weights)

    def _with_item_arrays(self, context: StageContext) -> Self:
        user_counts = map(count_column_entries, context.interactions.domains)
        inverse_popularity = tuple((1 / np.maximum(counts, 1)).astype(np.float32) for counts in user_counts)
        return replace(self, inverse_popularity=inverse_popularity)._with_indexes()

    def _with_indexes(self) -> Self:
        cluster_indexes = {
            domain: ClusterIndex.from_embeddings(factors.items)
            for domain, factors in enumerate(self.scorer.domains)
            if self.max_exact_items is not None and len(factors.items) > self.max_exact_items
        }
        return replace(self, cluster_indexes=cluster_indexes)
