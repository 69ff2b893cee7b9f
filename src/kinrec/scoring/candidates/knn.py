"""Candidates from user-based and item-based nearest neighbors."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from kinrec.data.interactions import InteractionMatrices
from kinrec.data.updates import DatasetUpdate
from kinrec.kernels.sparse_accumulator import MAX_ROW_ENTRIES
from kinrec.scoring.batches import CandidateBatch
from kinrec.scoring.candidates.base import CandidateFiller
from kinrec.scoring.candidates.ials import IALSCandidates
from kinrec.scoring.knn import KNNScorer
from kinrec.scoring.stages import ModelStage, StageContext, declare_fitted_field, register_stage
from kinrec.utils.arrays import BoolArray, FloatArray


@register_stage
@dataclass(frozen=True)
class KNNCandidates(ModelStage, CandidateFiller):
    """Fills the remaining slots with the items of the highest kNN score. The same pass yields the kNN features."""

    name: ClassVar[str] = "knn"
    model_name: ClassVar[str] = "knn"

    max_row_entries: int = MAX_ROW_ENTRIES
    scorer: KNNScorer = declare_fitted_field()

    def fit(self, context: StageContext) -> Self:
        stage = super().fit(context)
        return replace(stage, scorer=_store_index(replace(stage.scorer, max_row_entries=self.max_row_entries)))

    def update(self, context: StageContext, update: DatasetUpdate) -> Self:
        """Compute the item similarities again if there are new events, and keep the scorer's constants."""
        if update.has_new_events:
            similarities = super().fit(context).scorer.item_similarities
        else:
            similarities = update.reindex_item_matrices(self.scorer.item_similarities)
        scorer = replace(
            self.scorer, item_similarities=similarities, interactions=context.interactions, column_users=None
        )
        return replace(self, scorer=_store_index(scorer))

    def reduce_query_cost(self) -> Self:
        count = self.max_row_entries // 4
        return replace(self, max_row_entries=count, scorer=replace(self.scorer, max_row_entries=count))

    def build_indexes(self, domain: int) -> None:
        self.scorer.build_indexes()

    def fill_candidates(self, batch: CandidateBatch, allowed_mask: BoolArray | None) -> None:
        if batch.needs_features:
            batch.memoize(self.name, lambda: self._compute_outputs(batch, allowed_mask, fill=True))
        else:
            self.scorer.compute_outputs(batch.users.query, batch.users.histories, batch.items, allowed_mask, fill=True)

    def get_outputs(self, batch: CandidateBatch) -> FloatArray:
        """Return the outputs of `kernels.knn.OUTPUT_NAMES`, with shape (outputs, users, candidates)."""
        return batch.memoize(self.name, lambda: self._compute_outputs(batch, None, fill=False))

    def _compute_outputs(self, batch: CandidateBatch, allowed_mask: BoolArray | None, fill: bool) -> FloatArray:
        users = batch.users
        residual_weights = users.get_stage(IALSCandidates).get_residual_weights(users)
        return self.scorer.compute_outputs(
            users.query, users.histories, batch.items, allowed_mask, fill, residual_weights
        )


def _store_index(scorer: KNNScorer) -> KNNScorer:
    """Replace any times with the decayed weights, for which the first query would otherwise sort all of them."""
    if not (interactions := scorer.interactions).timestamps:
        return scorer
    matrices = InteractionMatrices(interactions.domains, interactions.social_graph)
    return replace(scorer, interactions=matrices, column_users=scorer.build_column_users())
