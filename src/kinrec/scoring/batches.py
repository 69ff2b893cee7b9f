"""What stages receive at query time: a block of users, and candidates for them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels.heaps import NO_ITEM
from kinrec.kernels.row_statistics import compute_mean_magnitudes
from kinrec.scoring.query import QueryBatch
from kinrec.scoring.stages import StageType, Value, get_or_compute
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix

#: By name, an array of shape (users, candidates), or (users, 1) for a user feature. A name is "group: feature".
Features: TypeAlias = dict[str, FloatArray]


@dataclass(frozen=True)
class UserContext:
    """A block of query users, with their histories and the values that several stages share."""

    query: QueryBatch
    #: One row for each user, with time-decayed weights.
    histories: InteractionMatrices
    #: The data of all users on which the stages were fitted.
    training_interactions: InteractionMatrices
    #: The fitted stages, by name.
    stages: Mapping[str, Any]
    _user_arrays: dict[str, FloatArray] = field(default_factory=dict)
    _values: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.query.users)

    @property
    def domain(self) -> int:
        return self.query.domain

    @property
    def history(self) -> SparseMatrix:
        """The users' time-decayed weights in the query's domain, with shape (users, items)."""
        return self.histories.domains[self.domain]

    @property
    def interacted_items(self) -> SparseMatrix:
        """The items of the query's domain with any event, positive or not, with shape (users, items)."""
        return self.memoize("interacted items", lambda: self.histories.get_interacted_items(self.domain))

    def get_stage(self, stage_type: type[StageType]) -> StageType:
        stage: StageType = self.stages[stage_type.name]
        return stage

    def memoize(self, key: str, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, which runs once for this block of users."""
        return get_or_compute(self._values, key, compute)

    def memoize_user_array(self, key: str, compute: Callable[[], FloatArray]) -> FloatArray:
        """As `memoize`, for an array with one row for each user. `take` selects its rows instead of recomputing it."""
        return get_or_compute(self._user_arrays, key, compute)

    def take(self, row_indices: IntArray) -> Self:
        if np.array_equal(row_indices, np.arange(len(self))):
            return self
        user_arrays = {key: array[row_indices] for key, array in self._user_arrays.items()}
        query, histories = self.query.take(row_indices), self.histories.take_users(row_indices)
        return replace(self, query=query, histories=histories, _user_arrays=user_arrays, _values={})

    def exclude_history(self) -> Self:
        """Return the same users, for a query that excludes exactly the items in their histories."""
        return replace(self, query=replace(self.query, seen=self.interacted_items))


@dataclass(frozen=True)
class CandidateBatch:
    """Candidate items for a block of users."""

    users: UserContext
    #: Item indices with shape (users, candidates), padded with NO_ITEM. Values computed for padding are ignored.
    items: IntArray
    #: Whether features will be extracted, so that a generator can compute them in the same pass.
    needs_features: bool = True
    #: By key, the divisors of `normalize`, with shape (..., users, 1).
    scales: dict[str, FloatArray] = field(default_factory=dict)
    #: The outputs of the feature extractors that have run.
    features: Features = field(default_factory=dict)
    #: The number of leading columns that hold the user's unfiltered candidates. By default, all.
    reference_width: int | None = None
    _values: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def item_mask(self) -> BoolArray:
        """False for padding. Read it only once the candidates are complete."""
        return np.not_equal(self.items, NO_ITEM)

    def memoize(self, key: str, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, which runs once for this batch."""
        return get_or_compute(self._values, key, compute)

    def normalize(self, key: str, values: FloatArray) -> FloatArray:
        """Divide `values`, of shape (..., users, candidates), by their mean magnitude over each user's candidates.

        The mean is always that of the user's reference candidates, and is kept under `key`. So the result is comparable
        across users, and an item's features do not depend on the rest of a batch from `with_items`.
        """
        if key not in self.scales:
            arrays = np.ascontiguousarray(values, np.float32).reshape(-1, *self.items.shape)
            means = compute_mean_magnitudes(arrays, np.ascontiguousarray(self.item_mask[:, : self.reference_width]))
            self.scales[key] = means.reshape(*values.shape[:-1], 1)
        return values / self.scales[key]

    def normalize_log(self, key: str, values: FloatArray, offset: float) -> FloatArray:
        """Return the logarithm of `offset` plus the positive part of `normalize(key, values)`."""
        results = self.normalize(key, values)
        np.maximum(results, 0, out=results)
        results += offset
        return np.log(results, out=results)

    def with_items(self, row_indices: IntArray, items: IntArray) -> Self:
        """Return a batch of other `items`, for the users at `row_indices`, that keeps this batch's scales."""
        scales = {key: scale[..., row_indices, :] for key, scale in self.scales.items()}
        return type(self)(self.users.take(row_indices), items, scales=scales)

    def slice_columns(self, columns: slice) -> Self:
        """Return the items in `columns`, with their features."""
        features = {name: v if v.shape[1] == 1 else v[:, columns] for name, v in self.features.items()}
        return type(self)(self.users, self.items[:, columns], scales=self.scales, features=features)
