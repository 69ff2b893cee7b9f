"""The stage that retrieves and scores items without events."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.data.updates import DatasetUpdate
from kinrec.kernels.heaps import NO_ITEM, select_row_top_k
from kinrec.kernels.runtime import single_threaded_blas, split_range
from kinrec.scoring.batches import UserContext
from kinrec.scoring.content.adoptions import get_adoptions
from kinrec.scoring.content.new_item_model import WINDOW_FRACTION, NewItemModel
from kinrec.scoring.content.stage import ContentStage
from kinrec.scoring.reranking.base import Reranker
from kinrec.scoring.stages import StageContext, declare_fitted_field, register_stage
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    count_column_entries,
    padded_to_csr,
)
from kinrec.utils.type_tags import register_persistent_type

#: New items are scored in batches of this size.
ITEM_BATCH_SIZE = 1024


@register_persistent_type("content.new_items")
@dataclass(frozen=True)
class NewItems:
    """One domain's items without events."""

    #: Shape (items,).
    mask: BoolArray
    #: The non-personalized part of each item's score, with shape (items,).
    item_scores: FloatArray
    #: The indices of the fresh items that every query scores.
    fresh_items: IntArray

    @cached_property
    def indices(self) -> IntArray:
        return np.flatnonzero(self.mask)


@register_stage
@dataclass(frozen=True)
class NewItemRanker(Reranker):
    """A fresh item competes with the others by its predicted odds. One that has failed to sell ranks after them all.

    An item is fresh if it was published, or added by an update, within the latest WINDOW_FRACTION of the pairs. The
    dicts are by domain index.
    """

    name: ClassVar[str] = "new_items"

    stale_penalty: float = 100.0
    #: A query that has enough other candidates scores only this many fresh items, by their non-personalized score.
    max_fresh_items: int = 2048
    models: dict[int, NewItemModel] = field(default_factory=dict)
    #: The domain's number of pairs when an update added each item, or 0. Absent until the first update.
    arrival_counts: dict[int, IntArray] = field(default_factory=dict, repr=False)
    new_items: dict[int, NewItems] = declare_fitted_field()

    def adapt_to_data(self, context: StageContext) -> Self | None:
        if ContentStage.name not in context.stages:
            return None
        stage, interactions, models = context.get_stage(ContentStage), context.interactions, {}
        for domain, encoder in stage.encoders.items():
            adoptions, rng = get_adoptions(context, domain), np.random.default_rng(context.seed)
            published_times = interactions.get_published_times(domain)
            with single_threaded_blas:
                models[domain] = NewItemModel.train(adoptions, encoder, stage.vectors[domain], published_times, rng)
        return replace(self, models=models)

    def fit(self, context: StageContext) -> Self:
        domains = context.get_stage(ContentStage).contents
        return replace(self, new_items={domain: self._find_new_items(context, domain) for domain in domains})

    def update(self, context: StageContext, update: DatasetUpdate) -> Self:
        arrival_counts = {}
        for domain in self.models:
            old_indices, pair_count = update.old_indices[domain], update.after.domains[domain].nnz
            old_counts = self.arrival_counts[domain][old_indices] if domain in self.arrival_counts else 0
            arrival_counts[domain] = np.where(old_indices == UNKNOWN_INDEX, pair_count, old_counts)
        return replace(self, arrival_counts=arrival_counts).fit(context)

    def scores_new_items(self, domain: int) -> bool:
        return domain in self.new_items

    def add_candidates(
        self, users: UserContext, allowed_mask: BoolArray | None, items: IntArray, k: int
    ) -> IntArray | None:
        if (new_items := self.new_items.get(users.domain)) is None:
            return None
        is_full = ((items != NO_ITEM) & ~new_items.mask[items]).sum(axis=1) >= k
        added = np.full((len(users), k), NO_ITEM, np.int32)
        for user_mask, pool in (is_full, new_items.fresh_items), (~is_full, new_items.indices):
            if len(rows := np.flatnonzero(user_mask)):
                allowed_pool = pool if allowed_mask is None else pool[allowed_mask[pool]]
                if len(allowed_pool):
                    selected = self._select_items(users.take(rows), allowed_pool, items[rows], k)
                    added[rows, : selected.shape[1]] = selected
        return added if (added != NO_ITEM).any() else None

    def rerank_items(self, users: UserContext, items: IntArray, scores: FloatArray) -> FloatArray:
        if (new_items := self.new_items.get(users.domain)) is None:
            return scores
        is_new = new_items.mask[items] & (items != NO_ITEM)
        return np.where(is_new, self._score_items(users, items), scores) if is_new.any() else scores

    def _select_items(self, users: UserContext, pool: IntArray, candidates: IntArray, k: int) -> IntArray:
        """Return each user's `k` best items of `pool` that are neither seen nor among their `candidates`."""
        seen = users.query.seen
        excluded = seen + padded_to_csr(candidates, np.ones(candidates.shape), seen.shape[1])
        top_items: IntArray = np.empty((len(users), 0), np.int32)
        top_scores: FloatArray = np.empty((len(users), 0), np.float32)
        for batch in split_range(len(pool), ITEM_BATCH_SIZE):
            items = np.tile(pool[batch].astype(np.int32), (len(users), 1))
            scores = np.where(excluded[:, pool[batch]].toarray() != 0, -np.inf, self._score_items(users, items))
            top_items, top_scores = select_row_top_k(np.hstack([top_items, items]), np.hstack([top_scores, scores]), k)
        return top_items

    def _score_items(self, users: UserContext, items: IntArray) -> FloatArray:
        return self.score_affinities(users, users.history, items) + self.new_items[users.domain].item_scores[items]

    def score_affinities(self, users: UserContext, history: SparseMatrix, items: IntArray) -> FloatArray:
        """Return the personalized part of the scores of `items`, for `history` with a row for each of `users`."""
        stage, model = users.get_stage(ContentStage), self.models[users.domain]
        return model.compute_affinity_scores(stage.contents[users.domain], history, items, stage.ablated_column)

    def _find_new_items(self, context: StageContext, domain: int) -> NewItems:
        stage, model, interactions = context.get_stage(ContentStage), self.models[domain], context.interactions
        is_new = count_column_entries(interactions.domains[domain]) == 0
        pair_count = (context.all_interactions or interactions).domains[domain].nnz
        arrival_ages = (pair_count - self.arrival_counts.get(domain, 0)) / interactions.domains[domain].nnz
        is_recent, ages = np.asarray(arrival_ages < WINDOW_FRACTION), np.zeros(len(is_new))
        published_times = interactions.get_published_times(domain)
        if domain in stage.published_ages and published_times is not None:
            ages[:] = stage.published_ages[domain]
            is_recent = is_recent | (np.isfinite(published_times) & (ages < WINDOW_FRACTION))
        fresh_items = np.flatnonzero(is_new & is_recent)
        # However many items are added, they share at most the odds that new items had in training.
        dilution = max(len(fresh_items) / model.new_item_count, 1)
        scores = model.compute_item_scores(stage.contents[domain], ages) - np.log(dilution)
        fresh_items = fresh_items[np.argsort(-scores[fresh_items], kind="stable")[: self.max_fresh_items]]
        return NewItems(is_new, (scores - self.stale_penalty * ~is_recent).astype(np.float32), fresh_items)
