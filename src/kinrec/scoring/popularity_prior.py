"""The popularity prior: score = model score + weight × relative popularity."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.scoring.factors import Factors
from kinrec.utils.arrays import FloatArray, IntArray, SparseMatrix, count_column_entries
from kinrec.utils.type_tags import register_persistent_type


@register_persistent_type("popularity_prior")
@dataclass(frozen=True)
class PopularityPrior:
    #: Shape (domains,). 0 leaves the model's scores unchanged, and infinity replaces them with popularity.
    weights: FloatArray
    #: The factor on the weight for each doubling of the user's history in the domain.
    history_decay: float
    #: Per domain, the result of `compute_relative_popularity`.
    popularity: tuple[FloatArray, ...]

    @classmethod
    def from_weights(cls, weights: Sequence[float], history_decay: float, interactions: InteractionMatrices) -> Self:
        return cls(np.array(weights, np.float32), history_decay, ()).update(interactions)

    def update(self, interactions: InteractionMatrices) -> Self:
        """Return the same weights with the popularity of `interactions`."""
        return replace(self, popularity=tuple(map(compute_relative_popularity, interactions.domains)))

    def replaces_model(self, domain: int) -> bool:
        return bool(np.isinf(self.weights[domain]))

    def compute_user_weights(self, domain: int, history_lengths: IntArray) -> FloatArray:
        return np.asarray(self.weights[domain] * compute_history_scales(history_lengths, self.history_decay))

    @cached_property
    def factors(self) -> tuple[Factors, ...]:
        """Per domain, the non-personalized factors that rank by popularity alone."""
        return tuple(map(Factors.from_item_scores, self.popularity))


def compute_relative_popularity(matrix: SparseMatrix) -> FloatArray:
    """Return each item's user count over the maximum, with shape (items,)."""
    user_counts = count_column_entries(matrix)
    return np.asarray(user_counts / max(user_counts.max(initial=0), 1), np.float32)


def compute_history_scales(history_lengths: IntArray, history_decay: float) -> FloatArray:
    """Return `history_decay` to the power 0, 1, 2, 3, ... for the lengths 0, 1, 2 to 3, 4 to 7, ..."""
    return np.asarray(history_decay ** np.frexp(history_lengths)[1], np.float32)


def add_weighted_popularity(scores: FloatArray, popularity: FloatArray, user_weights: FloatArray) -> FloatArray:
    """Combine two arrays of shape (users, candidates). `user_weights` are either all finite or all infinite."""
    return popularity if np.isinf(user_weights).any() else scores + user_weights[:, None] * popularity
