"""The score of another factor model as a feature."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kinrec.kernels.dense import compute_partial_dot_products
from kinrec.scoring.batches import CandidateBatch, Features
from kinrec.scoring.factor_scorer import FactorScorer
from kinrec.scoring.features.base import FeatureExtractor
from kinrec.scoring.stages import ModelStage, declare_fitted_field, register_stage
from kinrec.utils.arrays import FloatArray


@dataclass(frozen=True)
class FactorModelFeatures(ModelStage, FeatureExtractor):
    """A subclass sets `name`, and the `model_name` of a model whose scorer is a `FactorScorer` with fold-in."""

    #: Added to a normalized score before its logarithm.
    log_offset: float = 0.2
    scorer: FactorScorer = declare_fitted_field()

    def extract_features(self, batch: CandidateBatch) -> Features:
        users, factors = batch.users, self.scorer.domains[batch.users.domain]
        embeddings = users.memoize_user_array(self.name, lambda: factors.get_user_embeddings(users.query))
        [products] = compute_partial_dot_products(
            embeddings, factors.items, batch.items, np.array([embeddings.shape[1]])
        )
        return build_score_features(batch, self.name, products + factors.bias[batch.items], self.log_offset)


@register_stage
@dataclass(frozen=True)
class DomainIALSFeatures(FactorModelFeatures):
    """A smaller iALS of each domain alone, which noise in the other relations cannot affect."""

    name: ClassVar[str] = "domain_ials"
    model_name: ClassVar[str] = "domain_ials"


@register_stage
@dataclass(frozen=True)
class DASOFeatures(FactorModelFeatures):
    name: ClassVar[str] = "daso"
    model_name: ClassVar[str] = "daso"
    is_optional: ClassVar[bool] = True


@register_stage
@dataclass(frozen=True)
class CALFeatures(FactorModelFeatures):
    name: ClassVar[str] = "cal"
    model_name: ClassVar[str] = "cal"
    is_optional: ClassVar[bool] = True


def build_score_features(batch: CandidateBatch, group: str, scores: FloatArray, log_offset: float) -> Features:
    """Return `scores`, of shape (users, candidates), and the logarithm of their normalized positive part."""
    return {f"{group}: score": scores, f"{group}: log relative score": batch.normalize_log(group, scores, log_offset)}
