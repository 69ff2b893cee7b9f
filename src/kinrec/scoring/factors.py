"""The user and item embeddings of one domain."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from kinrec.kernels.top_k import ItemIndex, select_top_k
from kinrec.scoring.fold_in import FoldIn
from kinrec.scoring.query import QueryBatch
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, compute_row_norms
from kinrec.utils.type_tags import register_persistent_type

#: The number of users from which the index estimates the mean embedding norm.
NORM_SAMPLE_SIZE = 1000


@register_persistent_type("factors")
@dataclass(frozen=True)
class Factors:
    """Parameters of the score `users[user] @ items[item] + bias[item]`, all float32."""

    #: Shape (users, dim).
    users: FloatArray
    #: Shape (items, dim).
    items: FloatArray
    #: Shape (items,).
    bias: FloatArray
    #: Computes user embeddings from fresh interactions.
    fold_in: FoldIn | None = None

    @classmethod
    def from_item_scores(cls, scores: FloatArray) -> Self:
        """Return non-personalized factors, of dimension 0, that give every user `scores`, of shape (items,)."""
        return cls(np.empty((0, 0), np.float32), np.empty((len(scores), 0), np.float32), scores.astype(np.float32))

    @cached_property
    def index(self) -> ItemIndex:
        user_norms = compute_row_norms(self.users[:: len(self.users) // NORM_SAMPLE_SIZE + 1])
        return ItemIndex.build(self.items, self.bias, float(user_norms.sum()) / max(len(user_norms), 1))

    @property
    def is_non_personalized(self) -> bool:
        return not self.items.size

    def get_user_embeddings(self, query: QueryBatch) -> FloatArray:
        """Return the stored embeddings, or those folded in from fresh interactions, with shape (users, dim)."""
        if self.is_non_personalized:
            return np.empty((len(query.users), 0), np.float32)
        if query.fresh_interactions is None:
            return self.users[query.users]
        assert self.fold_in, "Only scorers that support fresh interactions receive them."
        return self.fold_in.compute_embeddings(query.users, query.fresh_interactions, query.threads)

    def select_top_k(
        self, user_embeddings: FloatArray, query: QueryBatch, allowed_mask: BoolArray | None, k: int
    ) -> tuple[IntArray, FloatArray]:
        """As `Scorer.select_top_k`, for `user_embeddings` of shape (users, dim)."""
        allowed_mask = np.ones(len(self.bias), bool) if allowed_mask is None else allowed_mask
        k = min(k, int(np.count_nonzero(allowed_mask)))
        return select_top_k(user_embeddings, self.index, query.seen, allowed_mask, k, query.threads)
