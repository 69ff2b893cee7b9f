"""Features from the embeddings of the joint iALS."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from kinrec.kernels.dense import compute_partial_dot_products
from kinrec.scoring.batches import CandidateBatch, Features
from kinrec.scoring.candidates.ials import IALSCandidates
from kinrec.scoring.features.base import ItemFeatureExtractor
from kinrec.scoring.features.factor_models import build_score_features
from kinrec.scoring.stages import StageContext, register_stage
from kinrec.utils.arrays import FloatArray, build_row_mean_matrix, compute_row_norms, normalize_rows


@register_stage
@dataclass(frozen=True)
class IALSFeatures(ItemFeatureExtractor):
    name: ClassVar[str] = "ials_features"

    #: Added to a normalized score before its logarithm.
    log_offset: float = 0.2
    #: Factors are ordered by importance, so a prefix of them is a lower-rank model at no extra cost.
    truncated_ranks: tuple[int, ...] = (16, 64)
    #: A larger cosine comes from the bias of an almost zero embedding, and becomes 0. Format 1 has no such bound.
    max_cosine: float | None = None

    def adapt_to_data(self, context: StageContext) -> Self:
        return replace(self, max_cosine=1.01)

    def compute_item_features(self, context: StageContext, domain: int) -> dict[str, FloatArray]:
        factors = context.get_stage(IALSCandidates).get_factors(domain)
        mean_over_users = build_row_mean_matrix(context.interactions.domains[domain].T.tocsr())
        return {
            "ials: item norm": compute_row_norms(factors.items),
            "ials: mean training score": np.einsum("if,if->i", mean_over_users @ factors.users, factors.items),
            "ials: user coherence": compute_row_norms(mean_over_users @ normalize_rows(factors.users)),
        }

    def extract_features(self, batch: CandidateBatch) -> Features:
        ials = batch.users.get_stage(IALSCandidates)
        factors, embeddings = ials.get_factors(batch.users.domain), ials.get_user_embeddings(batch.users)
        ranks = np.minimum([*self.truncated_ranks, embeddings.shape[1]], embeddings.shape[1])
        products = compute_partial_dot_products(embeddings, factors.items, batch.items, ranks)
        scores, user_norms = products[-1] + factors.bias[batch.items], compute_row_norms(embeddings)[:, None]
        features = super().extract_features(batch) | build_score_features(batch, "ials", scores, self.log_offset)
        for rank, truncated_scores in zip(self.truncated_ranks, batch.normalize(self.name, products[:-1]), strict=True):
            features[f"ials: rank-{rank} score"] = truncated_scores
        cosines = scores / (features["ials: item norm"] * user_norms + 1e-12)
        if self.max_cosine:
            cosines = np.where(np.abs(cosines) <= self.max_cosine, cosines, 0)
        return features | {"ials: cosine": cosines, "user: embedding norm": user_norms}
