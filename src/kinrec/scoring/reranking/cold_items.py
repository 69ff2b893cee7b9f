"""Demoting items without interactions."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from kinrec.scoring.batches import UserContext
from kinrec.scoring.reranking.base import Reranker
from kinrec.scoring.stages import StageContext, declare_fitted_field, register_stage
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, count_column_entries


@register_stage
@dataclass(frozen=True)
class ColdItemPenalty(Reranker):
    """Ranks items without users last, because the ranker has no training examples of them."""

    name: ClassVar[str] = "cold_item_penalty"

    penalty: float = 100.0
    #: Per domain, with shape (items,).
    cold_item_masks: tuple[BoolArray, ...] = declare_fitted_field()

    def fit(self, context: StageContext) -> Self:
        return replace(self, cold_item_masks=tuple(count_column_entries(m) == 0 for m in context.interactions.domains))

    def rerank_items(self, users: UserContext, items: IntArray, scores: FloatArray) -> FloatArray:
        return np.asarray(scores - np.float32(self.penalty) * self.cold_item_masks[users.domain][items])
