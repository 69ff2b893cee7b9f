"""The interface of a candidate generator."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from kinrec.scoring.batches import CandidateBatch, UserContext
from kinrec.scoring.stages import Stage
from kinrec.utils.arrays import BoolArray, IntArray


@dataclass(frozen=True)
class CandidateGenerator(Stage, ABC):
    """Retrieves items for the ranker to score."""

    #: Whether `generate_candidates` is known to obey the filters, which saves the pipeline a check.
    applies_filters: ClassVar[bool] = False

    #: This generator's quota, as a fraction of the pipeline's candidate count.
    candidate_fraction: float = 0.125

    def get_candidate_fraction(self, domain: int) -> float:
        return self.candidate_fraction

    @abstractmethod
    def generate_candidates(self, users: UserContext, allowed_mask: BoolArray | None, count: int) -> IntArray:
        """Return item indices with shape (users, at most `count`), padded with NO_ITEM.

        They should be within `allowed_mask`, of shape (items,), and outside `users.query.seen`. The pipeline drops
        any that are not.
        """


@dataclass(frozen=True)
class CandidateFiller(Stage, ABC):
    """Retrieves items for the slots that remain once the generators' candidates are deduplicated."""

    @abstractmethod
    def fill_candidates(self, batch: CandidateBatch, allowed_mask: BoolArray | None) -> None:
        """Replace each NO_ITEM of `batch.items`, in place, with an allowed, unseen item that its row lacks."""
