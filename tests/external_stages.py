"""A candidate generator, a feature extractor and a reranker, defined outside the package."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from kinrec.scoring import (
    CandidateGenerator,
    FeatureExtractor,
    Reranker,
    declare_fitted_field,
    register_stage,
)


@register_stage
@dataclass(frozen=True)
class RarestCandidates(CandidateGenerator):
    """The items with the fewest users. It ignores the filters, which the pipeline must then apply."""

    name: ClassVar[str] = "rarest"

    item_orders: tuple[np.ndarray, ...] = declare_fitted_field()

    def fit(self, context):
        user_counts = (matrix.sign().sum(axis=0) for matrix in context.interactions.domains)
        return replace(self, item_orders=tuple(np.argsort(counts, kind="stable") for counts in user_counts))

    def generate_candidates(self, users, allowed_mask, count):
        return np.tile(self.item_orders[users.domain][:count], (len(users), 1))


@register_stage
@dataclass(frozen=True)
class ParityFeatures(FeatureExtractor):
    """Whether an item's index has the parity that most of the user's items have."""

    name: ClassVar[str] = "parity"

    signs: tuple[np.ndarray, ...] = declare_fitted_field()

    def fit(self, context):
        return replace(self, signs=tuple(np.arange(m.shape[1]) % 2 * 2.0 - 1 for m in context.interactions.domains))

    def extract_features(self, batch):
        signs = self.signs[batch.users.domain]
        return {"parity: match": np.sign(batch.users.history @ signs)[:, None] * signs[batch.items]}


@register_stage
@dataclass(frozen=True)
class RarestBoost(Reranker):
    """Puts the rarest item first, if it is a candidate."""

    name: ClassVar[str] = "rarest_boost"

    def rerank_items(self, users, items, scores):
        return scores + np.float32(1000) * (items == users.get_stage(RarestCandidates).item_orders[users.domain][0])
