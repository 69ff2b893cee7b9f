"""Non-personalized candidates."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.scoring.batches import UserContext
from kinrec.scoring.candidates.base import CandidateGenerator
from kinrec.scoring.factors import Factors
from kinrec.scoring.stages import StageContext, declare_fitted_field, register_stage
from kinrec.scoring.time_decay import compute_ages, compute_log_demand
from kinrec.utils.arrays import BoolArray, IntArray, count_column_entries


@register_stage
@dataclass(frozen=True)
class PopularCandidates(CandidateGenerator):
    """The items with the most users or, in a domain with timestamps, with the most recent users."""

    name: ClassVar[str] = "popular"
    applies_filters: ClassVar[bool] = True

    candidate_fraction: float = 0.08
    #: Replaces `candidate_fraction` in a domain with timestamps.
    timed_candidate_fraction: float = 0.25
    #: The age, as a fraction of all interactions, at which a user counts 1/e.
    mean_lifetime: float = 0.04
    timed_domains: tuple[int, ...] = declare_fitted_field()
    #: Per domain, non-personalized factors whose bias is each item's popularity.
    item_scores: tuple[Factors, ...] = declare_fitted_field()

    def fit(self, context: StageContext) -> Self:
        interactions = context.interactions
        item_scores = tuple(self._score_items(interactions, domain) for domain in range(len(interactions.domains)))
        return replace(self, timed_domains=tuple(interactions.timestamps), item_scores=item_scores)

    def build_indexes(self, domain: int) -> None:
        _ = self.item_scores[domain].index

    def get_candidate_fraction(self, domain: int) -> float:
        return self.timed_candidate_fraction if domain in self.timed_domains else self.candidate_fraction

    def generate_candidates(self, users: UserContext, allowed_mask: BoolArray | None, count: int) -> IntArray:
        factors = self.item_scores[users.domain]
        return factors.select_top_k(factors.get_user_embeddings(users.query), users.query, allowed_mask, count)[0]

    def _score_items(self, interactions: InteractionMatrices, domain: int) -> Factors:
        matrix = interactions.domains[domain]
        if domain not in interactions.timestamps:
            return Factors.from_item_scores(count_column_entries(matrix).astype(np.float32))
        ages = compute_ages(interactions.timestamps[domain])
        return Factors.from_item_scores(compute_log_demand(matrix, ages, self.mean_lifetime))
