"""Each user's first event with each item, from which demand and launches are measured."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.scoring.stages import StageContext
from kinrec.scoring.time_decay import compute_ages
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    SparseMatrix,
    count_column_entries,
    get_row_indices,
    replace_values_and_prune,
)

#: The age at which a pair counts 1/e in an item's demand.
DEMAND_LIFETIME = 0.1


@dataclass(frozen=True)
class Adoptions:
    """The positive pairs of one domain. An age is the fraction of all pairs that are later, and 0 without times."""

    matrix: SparseMatrix
    #: The time of each entry's first event, with shape (nnz,).
    times: FloatArray | None

    @classmethod
    def from_interactions(cls, interactions: InteractionMatrices, domain: int) -> Self:
        matrix, events = interactions.domains[domain], interactions.event_log.domains[domain]
        if domain not in interactions.timestamps or events.times is None:
            return cls(matrix, None)
        event_keys = events.users.astype(np.int64) << 32 | events.items
        entry_keys = get_row_indices(matrix).astype(np.int64) << 32 | matrix.indices
        return cls(matrix, events.times[np.searchsorted(event_keys, entry_keys)])

    @cached_property
    def ages(self) -> FloatArray:
        return np.zeros(self.matrix.nnz) if self.times is None else compute_ages(self.times)

    @cached_property
    def has_users(self) -> BoolArray:
        return count_column_entries(self.matrix) > 0

    @cached_property
    def item_ages(self) -> FloatArray:
        """The age of each item's first pair, or 0."""
        item_ages = np.zeros(self.matrix.shape[1])
        np.maximum.at(item_ages, self.matrix.indices, self.ages)
        return item_ages

    def filter_entries(self, entry_mask: BoolArray) -> Self:
        matrix = replace_values_and_prune(self.matrix, self.matrix.data * entry_mask)
        return type(self)(matrix, None if self.times is None else self.times[entry_mask])

    def sum_by_item(self, entry_values: FloatArray | BoolArray) -> FloatArray:
        return np.asarray(np.bincount(self.matrix.indices, entry_values, self.matrix.shape[1]), np.float64)

    def compute_demands(self) -> FloatArray:
        """Return each item's time-decayed number of users."""
        return self.sum_by_item(np.exp(-self.ages / DEMAND_LIFETIME))

    def compute_published_ages(self, published_times: FloatArray | None) -> FloatArray:
        """Return each item's age since `published_times`, or since its first pair where that is missing."""
        if published_times is None or self.times is None or not len(self.times):
            return self.item_ages
        ages = 1 - np.searchsorted(np.sort(self.times), published_times, side="right") / len(self.times)
        return np.where(np.isfinite(published_times), ages, self.item_ages)


def get_adoptions(context: StageContext, domain: int) -> Adoptions:
    return context.memoize(f"adoptions {domain}", lambda: Adoptions.from_interactions(context.interactions, domain))
