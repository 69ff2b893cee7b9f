"""Users' events with their position in time: steps, sessions, and ages within each user's history."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from kinrec.data.event_columns import build_pair_keys, get_column
from kinrec.data.event_log import DomainEvents
from kinrec.data.feedback import Reason
from kinrec.kernels.event_sequences import EventPositions, locate_events
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix
from kinrec.utils.type_tags import register_persistent_type


@register_persistent_type("clock")
@dataclass(frozen=True)
class Clock:
    """The time scales of a log, in the unit of its timestamps."""

    #: The duration of about a tenth of the log's events. Every duration in a feature is a multiple of it.
    period: float
    #: A longer pause ends a session, unless the events on both sides have a session id.
    session_timeout: float
    #: The time of the model: that of its latest events.
    current_time: float
    #: The age, in periods, of an event without a time.
    max_age: float = 100.0


@dataclass(frozen=True)
class EventSequences:
    """The events of one domain's catalog items, sorted by row, item and time. Arrays have shape (events,).

    A step is a user's set of simultaneous events, such as an order. Steps and sessions are numbered consecutively, by
    row and then by time.
    """

    shape: tuple[int, int]
    #: The index of each row's first event, with shape (rows + 1,).
    indptr: IntArray
    rows: IntArray
    items: IntArray
    #: In periods after `Clock.current_time`, so only fresh events have a positive time.
    times: FloatArray
    reasons: IntArray
    types: IntArray
    steps: IntArray
    sessions: IntArray
    #: The number of later steps, and of later sessions, of the same user.
    step_ages: IntArray
    session_ages: IntArray
    #: The periods until the time of the model, or until the user's latest event if that is later.
    ages: FloatArray
    #: Whether an event is the first of its (row, item) pair, and the first of that pair within its session.
    is_first: BoolArray
    is_first_in_session: BoolArray

    @classmethod
    def from_events(cls, events: DomainEvents, clock: Clock) -> Self:
        if not (is_listed := events.items < events.item_count).all():
            events = events.filter(is_listed)
        columns, indptr = events.to_columns(), events.indptr.astype(np.int64)
        rows, timeout = columns["users"], clock.session_timeout / clock.period
        times = ((get_column(columns, "times") - clock.current_time) / clock.period).clip(-clock.max_age, clock.max_age)
        positions = locate_events(
            indptr, events.items, times, get_column(columns, "sessions"), np.lexsort((times, rows)), timeout
        )
        shape = events.user_count, events.item_count
        reasons, types = get_column(columns, "reasons"), get_column(columns, "types")
        return cls(shape, indptr, rows, events.items, times, reasons, types, *positions)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def positions(self) -> EventPositions:
        """The arrays that the kernels read."""
        return EventPositions._make(getattr(self, name) for name in EventPositions._fields)

    @cached_property
    def is_positive(self) -> BoolArray:
        return np.asarray(self.reasons < Reason.SEEN_TYPE.value)

    @cached_property
    def pair_starts(self) -> IntArray:
        """The index of each pair's first event, with shape (pairs,)."""
        return np.flatnonzero(self.is_first)

    def sum_by_pair(self, values: NDArray[Any]) -> FloatArray:
        """Sum `values`, of shape (events, ...), to shape (pairs, ...)."""
        return np.asarray(np.add.reduceat(values, self.pair_starts, dtype=np.float32))

    def sum_by_row(self, values: NDArray[Any]) -> FloatArray:
        return np.bincount(self.rows, values, self.shape[0]).astype(np.float32)

    def sum_by_item(self, values: NDArray[Any]) -> FloatArray:
        return np.bincount(self.items, values, self.shape[1]).astype(np.float32)

    def max_by_row(self, values: NDArray[Any]) -> FloatArray:
        """Return each row's maximum of `values` and 0."""
        maxima = np.zeros(self.shape[0], np.float32)
        np.maximum.at(maxima, self.rows, values.astype(np.float32))
        return maxima

    def find_pairs(self, items: IntArray) -> IntArray:
        """Return the pair index of each of `items`, of shape (rows, count), or -1 if the row has no such event."""
        pair_keys = np.append(build_pair_keys(self.rows[self.pair_starts], self.items[self.pair_starts]), -2)
        keys = build_pair_keys(np.arange(len(items))[:, None], items)
        indices = np.searchsorted(pair_keys[:-1], keys)
        return np.where(pair_keys[indices] == keys, indices, -1)

    def build_group_matrix(self, groups: IntArray, weights: NDArray[Any]) -> SparseMatrix:
        """Return the sums of `weights` by `groups` (such as `rows` or `steps`) and item, each capped at 1."""
        mask, shape = weights > 0, (int(groups.max(initial=0)) + 1, self.shape[1])
        matrix = csr_array((weights[mask].astype(np.float32), (groups[mask], self.items[mask])), shape=shape)
        np.minimum(matrix.data, 1, out=matrix.data)
        return matrix
