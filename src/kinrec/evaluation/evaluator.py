"""Computes per-user ranking metrics from recommendations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from kinrec.data.ids import UNKNOWN_INDEX, Vocabulary
from kinrec.evaluation.list_properties import build_attribute_features, compute_diversity, compute_item_share
from kinrec.evaluation.protocol import EvaluationProtocol
from kinrec.training import metrics
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    count_column_entries,
    count_row_entries,
    create_empty_matrix,
)

METRICS = ("ndcg", "recall", "precision", "hit_rate", "mrr", "coverage", "novelty", "diversity", "new_items")
#: The label of each activity group, and its minimum number of training and validation interactions in the domain.
ACTIVITY_GROUPS = {"0 rows": 0, "1-4 rows": 1, "5-19 rows": 5, "20-99 rows": 20, "100+ rows": 100}
ALL_USERS = "all"


@dataclass(frozen=True)
class UserMetrics:
    """The recommendations and metrics of one run in one domain."""

    #: Shape (test users, positions). Padding and items outside the item vocabulary are UNKNOWN_INDEX.
    item_indices: IntArray
    #: By (metric, cutoff), shape (test users,). Coverage is not a per-user metric, and is not included.
    values: dict[tuple[str, int], FloatArray]


@dataclass(frozen=True)
class Evaluator:
    """Evaluates one domain. A user without recommendations scores 0, and a test item that is not listed is a miss."""

    protocol: EvaluationProtocol
    domain: str

    def compute_metrics(self, recommendations: pl.DataFrame, cutoffs: Sequence[int]) -> UserMetrics:
        """Evaluate `recommendations`, a frame of `domain, user, item, rank`, at each of `cutoffs`."""
        hit_mask, item_indices = self._build_hit_mask(recommendations, max(cutoffs))
        relevant_counts = np.bincount(self._users.get_indices(self._test["user"]))
        values: dict[tuple[str, int], FloatArray] = {}
        for k in cutoffs:
            top_hits = hit_mask[:, :k]
            values |= {
                ("ndcg", k): metrics.compute_ndcg(top_hits, relevant_counts, k),
                ("recall", k): top_hits.sum(axis=1) / relevant_counts,
                ("precision", k): top_hits.sum(axis=1) / k,
                ("hit_rate", k): top_hits.any(axis=1).astype(float),
                ("mrr", k): metrics.compute_reciprocal_rank(top_hits),
                ("novelty", k): metrics.compute_novelty(item_indices[:, :k], self._popularity),
            }
        return UserMetrics(item_indices, values)

    def add_list_properties(self, user_metrics: UserMetrics, cutoffs: Sequence[int]) -> UserMetrics:
        """Add `diversity` and, if the test events follow the others, `new_items`."""
        values = dict(user_metrics.values)
        for k in cutoffs:
            item_indices = user_metrics.item_indices[:, :k]
            values["diversity", k] = compute_diversity(item_indices, self._item_features)
            if self._new_item_mask is not None:
                values["new_items", k] = compute_item_share(item_indices, self._new_item_mask)
        return UserMetrics(user_metrics.item_indices, values)

    def compute_coverage(self, user_metrics: UserMetrics, k: int, user_mask: BoolArray) -> float:
        """Return the fraction of the catalog that is in the top `k` of any user of `user_mask`."""
        return metrics.compute_coverage(user_metrics.item_indices[user_mask, :k], len(self._popularity))

    @cached_property
    def activity_masks(self) -> dict[str, BoolArray]:
        """A mask of shape (test users,) for ALL_USERS, and for each non-empty group of ACTIVITY_GROUPS."""
        user_indices = self.protocol.split.dataset.users.get_indices(self._users.text)
        history_lengths = np.where(user_indices == UNKNOWN_INDEX, 0, count_row_entries(self._matrix)[user_indices])
        group_indices = np.digitize(history_lengths, list(ACTIVITY_GROUPS.values())) - 1
        masks = {label: group_indices == index for index, label in enumerate(ACTIVITY_GROUPS) if index in group_indices}
        return {ALL_USERS: np.ones(len(user_indices), bool)} | masks

    def _build_hit_mask(self, recommendations: pl.DataFrame, k: int) -> tuple[BoolArray, IntArray]:
        """Return whether each recommendation is relevant, and its item index, both of shape (test users, positions)."""
        labeled = recommendations.filter(domain=self.domain).join(self._test, on=["user", "item"], how="left")
        user_indices = self._users.get_indices(labeled["user"])
        is_test_user = user_indices != UNKNOWN_INDEX
        labeled, user_indices = labeled.filter(is_test_user), user_indices[is_test_user]
        positions = labeled["rank"].to_numpy() - 1
        shape = len(self._users), min(k, max(len(self._popularity), int(positions.max(initial=0)) + 1))
        hit_mask, item_indices = np.zeros(shape, bool), np.full(shape, UNKNOWN_INDEX)
        hit_mask[user_indices, positions] = labeled["is_relevant"].is_not_null().to_numpy()
        item_indices[user_indices, positions] = self._items.get_indices(labeled["item"])
        return hit_mask, item_indices

    @cached_property
    def _users(self) -> Vocabulary:
        return Vocabulary(self.protocol.users[self.domain], has_integer_ids=False)

    @cached_property
    def _new_items(self) -> pl.DataFrame | None:
        """The candidates of the task `cold`, with their attributes."""
        return (self.protocol.split.ground_truth.new_items or {}).get(self.domain)

    @cached_property
    def _items(self) -> Vocabulary:
        """The items that lists are drawn from."""
        if self._new_items is None:
            return self.protocol.split.dataset.domains[self.domain].items
        return Vocabulary(self._new_items["item"], has_integer_ids=False)

    @cached_property
    def _item_features(self) -> SparseMatrix:
        """A binary row for each of `_items`: its attribute values, or else its users."""
        table = self.protocol.split.dataset.attributes.items.get(self._domain_index)
        if table is not None:
            frame = table.frame if self._new_items is None else self._new_items
            if (features := build_attribute_features(frame, table)) is not None:
                return features
        return self._matrix.T.tocsr().sign() if self._new_items is None else create_empty_matrix(len(self._items), 1)

    @cached_property
    def _new_item_mask(self) -> BoolArray | None:
        """Whether each of `_items` has no event until one test period's length before the cutoff."""
        events, period = self.protocol.split.dataset.domains[self.domain].events, self.protocol.split.period
        if self._new_items is not None:
            return np.ones(len(self._items), bool)
        if period is None or events.times is None:
            return None
        old_items = events.items[events.times <= 2 * period.fit_end - period.test_end]
        return np.isin(np.arange(events.item_count), old_items, invert=True)

    @cached_property
    def _domain_index(self) -> int:
        return list(self.protocol.split.dataset.domains).index(self.domain)

    @cached_property
    def _test(self) -> pl.DataFrame:
        return self.protocol.test_by_domain[self.domain].select("user", "item", is_relevant=True)

    @cached_property
    def _matrix(self) -> SparseMatrix:
        return self.protocol.split.dataset.interactions.domains[self._domain_index]

    @cached_property
    def _popularity(self) -> FloatArray:
        """The fraction of the domain's users who interacted with each item, counting at least one user."""
        user_counts = count_column_entries(self._matrix) if self._new_items is None else np.zeros(len(self._items))
        return np.maximum(user_counts, 1) / np.count_nonzero(count_row_entries(self._matrix))
