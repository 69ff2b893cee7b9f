"""The popularity prior as a stage of the pipeline."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from kinrec.scoring.batches import UserContext
from kinrec.scoring.candidates.base import CandidateGenerator
from kinrec.scoring.popularity_prior import PopularityPrior, add_weighted_popularity
from kinrec.scoring.reranking.base import Reranker
from kinrec.scoring.stages import StageContext, register_stage
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, count_row_entries


@register_stage
@dataclass(frozen=True)
class PopularityPriorStage(CandidateGenerator, Reranker):
    """Retrieves the items that the prior favors, and adds it to the ranker's scores. `fit` keeps its weights."""

    name: ClassVar[str] = "popularity_prior"
    applies_filters: ClassVar[bool] = True

    candidate_fraction: float = 0.2
    #: Replaces `candidate_fraction` where the prior replaces the model. The pipeline normalizes the fractions.
    exclusive_candidate_fraction: float = 1e6
    prior: PopularityPrior | None = None

    def fit(self, context: StageContext) -> Self:
        return replace(self, prior=self.prior and self.prior.update(context.interactions))

    def build_indexes(self, domain: int) -> None:
        _ = self.prior and self.prior.factors[domain].index

    def get_candidate_fraction(self, domain: int) -> float:
        if not self.prior or not self.prior.weights[domain]:
            return 0
        return self.exclusive_candidate_fraction if self.prior.replaces_model(domain) else self.candidate_fraction

    def generate_candidates(self, users: UserContext, allowed_mask: BoolArray | None, count: int) -> IntArray:
        assert self.prior
        factors = self.prior.factors[users.domain]
        return factors.select_top_k(factors.get_user_embeddings(users.query), users.query, allowed_mask, count)[0]

    def rerank_items(self, users: UserContext, items: IntArray, scores: FloatArray) -> FloatArray:
        if not self.prior:
            return scores
        user_weights = self.prior.compute_user_weights(users.domain, count_row_entries(users.history))
        return add_weighted_popularity(scores, self.prior.popularity[users.domain][items], user_weights)
