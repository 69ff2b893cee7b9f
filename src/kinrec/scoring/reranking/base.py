"""The interface of a reranker."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from kinrec.scoring.batches import UserContext
from kinrec.scoring.stages import Stage
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray


@dataclass(frozen=True)
class Reranker(Stage, ABC):
    """Adjusts the ranker's scores, before the best k are selected."""

    def add_candidates(
        self, users: UserContext, allowed_mask: BoolArray | None, items: IntArray, k: int
    ) -> IntArray | None:
        """Return more candidates for a list of `k`, to which `rerank_items` must give a score in place of -inf.

        They are padded with NO_ITEM, in `allowed_mask`, outside `users.query.seen`, and not among the ranker's `items`.
        """
        return None

    @abstractmethod
    def rerank_items(self, users: UserContext, items: IntArray, scores: FloatArray) -> FloatArray:
        """Return new scores. All three arrays have shape (users, candidates), and `items` is padded with NO_ITEM."""
