"""The stage through which items without events act in a history, although no collaborative feature knows them."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from kinrec.kernels.heaps import NO_ITEM
from kinrec.scoring.batches import UserContext
from kinrec.scoring.content.adoptions import get_adoptions
from kinrec.scoring.content.new_items import NewItemRanker
from kinrec.scoring.content.stage import ContentStage
from kinrec.scoring.reranking.base import Reranker
from kinrec.scoring.stages import StageContext, declare_fitted_field, register_stage
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    create_empty_matrix,
    replace_values_and_prune,
    sum_rows,
)


@register_stage
@dataclass(frozen=True)
class NewItemHistoryRanker(Reranker):
    """Interpolates from the ranker's scores to demand × affinity, by the fraction of a history on new items."""

    name: ClassVar[str] = "new_item_history"

    affinity_weight: float = 2.0
    min_candidate_count: int = 128
    #: By domain index, the log of each item's fraction of the recent demand.
    log_demands: dict[int, FloatArray] = declare_fitted_field()

    def adapt_to_data(self, context: StageContext) -> Self | None:
        return self if NewItemRanker.name in context.stages else None

    def fit(self, context: StageContext) -> Self:
        log_demands = {}
        for domain in context.get_stage(NewItemRanker).new_items:
            demands = get_adoptions(context, domain).compute_demands() + 0.1
            log_demands[domain] = np.log(demands / demands.sum()).astype(np.float32)
        return replace(self, log_demands=log_demands)

    def add_candidates(
        self, users: UserContext, allowed_mask: BoolArray | None, items: IntArray, k: int
    ) -> IntArray | None:
        """Retrieve by attributes for the users whose items are all new, as the other generators have nothing to use."""
        stage = users.get_stage(ContentStage)
        if users.domain not in stage.indexes or not (is_all_new := self._split_history(users)[1] == 1).any():
            return None
        added = stage.generate_candidates(users, allowed_mask, max(k, self.min_candidate_count))
        is_duplicate = np.array([np.isin(*rows) for rows in zip(added, items, strict=True)])
        return np.where(is_all_new & ~is_duplicate, added, NO_ITEM)

    def rerank_items(self, users: UserContext, items: IntArray, scores: FloatArray) -> FloatArray:
        if users.domain not in self.log_demands:
            return scores
        new_history, fractions = self._split_history(users)
        if not new_history.nnz:
            return scores
        ranker = users.get_stage(NewItemRanker)
        affinities = self.affinity_weight * ranker.score_affinities(users, new_history, items)
        content_scores = self.log_demands[users.domain][items] + affinities
        blended_scores = fractions * content_scores + (1 - fractions) * np.where(fractions == 1, 0, scores)
        return np.where(ranker.new_items[users.domain].mask[items], scores, blended_scores)

    def _split_history(self, users: UserContext) -> tuple[SparseMatrix, FloatArray]:
        """Return the entries of new items, and their fraction of each user's weight, with shape (users, 1)."""

        def split_history() -> tuple[SparseMatrix, FloatArray]:
            history, mask = users.history, users.get_stage(NewItemRanker).new_items[users.domain].mask
            if not (is_new := mask[history.indices]).any():
                return create_empty_matrix(*history.shape), np.zeros((len(users), 1), np.float32)
            new_history = replace_values_and_prune(history, history.data * is_new)
            return new_history, (sum_rows(new_history) / np.maximum(sum_rows(history), 1e-30))[:, None]

        return users.memoize(self.name, split_history)
