"""The event log: every event with its type, weight, time and session. Interaction matrices are derived from it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from kinrec.data.blocks import map_blocks, split_users
from kinrec.data.event_columns import (
    COLUMN_DEFAULTS,
    EventColumns,
    HashArray,
    compact_columns,
    concatenate_events,
    sort_events,
    take_events,
)
from kinrec.data.feedback import Feedback, FeedbackRule, Reason, combine_pair_events, get_feedback
from kinrec.data.ids import Vocabulary
from kinrec.data.time_scale import TimeScale
from kinrec.data.tombstones import Tombstones
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    build_indptr,
    get_row_indices,
    select_row_ranges,
)
from kinrec.utils.type_tags import register_persistent_type

#: Matrix weights are clipped to this range, in which float32 neither underflows nor overflows.
MIN_WEIGHT, MAX_WEIGHT = 1e-30, 1e30


@dataclass(frozen=True)
class MergedPairs:
    """One domain's events, merged into one entry per (user, item) pair."""

    #: The weights of the positive pairs, with shape (users, items).
    matrix: SparseMatrix
    #: The entries of `matrix` before they were rounded to float32, with shape (nnz,).
    weights: FloatArray
    #: The time of each entry's latest positive event, with shape (nnz,).
    times: FloatArray | None
    #: The pairs that have events but are not positive, with shape (users, items). None if there are none.
    non_positive_matrix: "SparseMatrix | None"


@register_persistent_type("domain_events")
@dataclass(frozen=True)
class DomainEvents:
    """One domain's events, sorted by user, item and time. Each column has shape (events,), or is None if absent."""

    #: The size of the catalog, which holds the items that have a positive event or a row of attributes.
    item_count: int
    #: The index of each user's first event, with shape (users + 1,).
    indptr: IntArray
    #: `item_count + n` stands for the nth of `unlisted_ids`.
    items: IntArray
    #: In the units of `EventLog.time_scale`. A missing time is -inf.
    times: FloatArray | None = None
    #: `Reason` codes.
    reasons: IntArray | None = None
    weights: FloatArray | None = None
    #: A missing rating is -inf.
    ratings: FloatArray | None = None
    #: Positions in `EventLog.type_names`, or -1.
    types: IntArray | None = None
    #: Hashes of the session ids, which identify a session together with the user. A missing session is 0.
    sessions: IntArray | None = None
    #: `Origin` codes.
    origins: IntArray | None = None
    #: `unlisted_ids` as the bytes of a JSON list.
    unlisted_ids_json: IntArray | None = None

    def __post_init__(self) -> None:
        lengths = {len(values) for values in self.stored_columns.values()}
        if lengths != {self.indptr[-1]}:
            raise ValueError(f"indptr ends at {self.indptr[-1]}, but the event columns have the lengths {lengths}")

    @classmethod
    def from_columns(cls, columns: EventColumns, user_count: int, item_count: int, stored_count: int = 0) -> Self:
        """Sort and compact `columns`. Their first `stored_count` events come from an existing log, in its order."""
        columns = sort_events(columns, stored_count)
        indptr = columns["users"].searchsorted(np.arange(user_count + 1, dtype=columns["users"].dtype)).astype(np.int32)
        return cls(item_count, indptr, columns["items"].astype(np.int32, copy=False), **compact_columns(columns))

    @classmethod
    def from_matrix(cls, matrix: SparseMatrix, times: FloatArray | None, seen_matrix: "SparseMatrix | None") -> Self:
        """Return one positive event for each entry of `matrix`, and one seen event for each of `seen_matrix`."""

        def build_columns(pairs: SparseMatrix, reason: Reason) -> EventColumns:
            reasons = np.full(pairs.nnz, reason, np.uint8)
            return {"users": get_row_indices(pairs), "items": pairs.indices, "reasons": reasons}

        reason, time_column = (Reason.DEFAULT, {}) if times is None else (Reason.MERGED_PAIR, {"times": times})
        batches = [build_columns(matrix, reason) | {"weights": matrix.data} | time_column]
        if seen_matrix is not None:
            batches.append(build_columns(seen_matrix, Reason.BELOW_MIN_RATING))
        return cls.from_columns(concatenate_events(batches), *matrix.shape)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def user_count(self) -> int:
        return len(self.indptr) - 1

    @property
    def users(self) -> IntArray:
        return np.repeat(np.arange(self.user_count, dtype=np.int32), np.diff(self.indptr))

    @property
    def feedback(self) -> IntArray:
        """The `Feedback` of each event."""
        return get_feedback(np.zeros(len(self), np.uint8) if self.reasons is None else self.reasons)

    @property
    def unlisted_ids(self) -> pl.Series:
        """The sorted text ids of the items that have events, but no positive one. They are never recommended."""
        ids = [] if self.unlisted_ids_json is None else json.loads(self.unlisted_ids_json.tobytes())
        return pl.Series(ids, dtype=pl.String)

    @cached_property
    def latest_time(self) -> float:
        return -np.inf if self.times is None else float(self.times.max(initial=-np.inf))

    @cached_property
    def pairs(self) -> MergedPairs:
        """The one derivation of matrices from events. If each event is a positive pair, it shares their arrays."""
        if self.find_first_pair_events().all() and (self.reasons is None or (self.reasons < Reason.SEEN_TYPE).all()):
            weights = np.ones(len(self), np.float32) if self.weights is None else self.weights
            return MergedPairs(self.build_matrix(weights, self.items, self.indptr), weights, self.times, None)
        blocks = map_blocks(lambda users: self.slice_users(users)._merge_pairs(), split_users(self.indptr))
        columns = {name: np.concatenate([block.pop(name) for block in blocks]) for name in list(blocks[0])}
        indptr, seen_indptr = (build_indptr(columns[name]).astype(np.int32) for name in ("counts", "seen_counts"))
        matrix, seen_matrix = self.build_matrix(columns["weights"], columns["items"], indptr), None
        if len(seen_items := columns["seen_items"]):
            seen_matrix = self.build_matrix(np.ones(len(seen_items), np.float32), seen_items, seen_indptr)
        return MergedPairs(matrix, columns["weights"], columns.get("times"), seen_matrix)

    @property
    def entry_indices(self) -> IntArray:
        """For each event, the entry of `pairs.matrix` that holds its pair, or -1 if the pair is not positive."""
        matrix, width = self.pairs.matrix, int(self.items.max(initial=0)) + 1
        entry_keys = np.append(get_row_indices(matrix).astype(np.int64) * width + matrix.indices, -1)
        event_keys = self.users.astype(np.int64) * width + self.items
        indices = np.searchsorted(entry_keys[:-1], event_keys)
        return np.where(entry_keys[indices] == event_keys, indices, -1)

    def count_merged_events(self) -> int:
        """Return the number of positive events beyond one for each positive pair."""
        return int(np.count_nonzero(self.feedback == Feedback.POSITIVE)) - self.pairs.matrix.nnz

    def compute_median_weight(self) -> float:
        """Return the median weight of the positive events, or 1 if none has a weight."""
        weights = np.empty(0) if self.weights is None else self.weights[self.feedback == Feedback.POSITIVE]
        return float(np.median(weights.astype(np.float64).clip(MIN_WEIGHT, MAX_WEIGHT))) if len(weights) else 1.0

    def find_first_pair_events(self) -> BoolArray:
        """Return the mask of the first event of each (user, item) pair, with shape (events,)."""
        is_first = np.ones(len(self) + 1, bool)
        is_first[1:-1] = self.items[1:] != self.items[:-1]
        is_first[self.indptr] = True
        return is_first[:-1]

    def find_hiding_events(self, rule: FeedbackRule) -> BoolArray:
        """Return the mask of the events that keep their item out of their user's lists, with shape (events,)."""
        if self.types is None:
            return np.ones(len(self), bool)
        return np.asarray(rule.get_seen_type_mask()[self.types] | (self.feedback == Feedback.NEGATIVE))

    def find_unseen_pairs(self, rule: FeedbackRule) -> "SparseMatrix | None":
        """Return the pairs that have events, but none that hides the item, or None if every type hides."""
        if not rule.seen_types or self.types is None:
            return None
        starts = np.flatnonzero(self.find_first_pair_events())
        is_hidden = np.logical_or.reduceat(self.find_hiding_events(rule), starts)
        starts = starts[~is_hidden & (self.items[starts] < self.item_count)]
        indptr = np.searchsorted(starts, self.indptr).astype(np.int32)
        return self.build_matrix(np.ones(len(starts), np.float32), self.items[starts], indptr)

    def to_columns(self) -> EventColumns:
        return {"users": self.users, **self.stored_columns}

    def filter(self, event_mask: BoolArray) -> Self:
        """Return the events of `event_mask`, with the same user and item indices."""
        indices = np.flatnonzero(event_mask)
        return self._take(indices, np.searchsorted(indices, self.indptr))

    def take_users(self, user_indices: IntArray) -> Self:
        """Return the events of `user_indices`, numbered by position. A negative index gives a user without events."""
        return self._take(*select_row_ranges(self.indptr, user_indices))

    def slice_users(self, users: slice) -> Self:
        """Return a view of the events of a range of users, numbered from 0."""
        indptr = self.indptr[users.start : users.stop + 1]
        return self._take(slice(indptr[0], indptr[-1]), indptr - indptr[0])

    @property
    def stored_columns(self) -> EventColumns:
        return {name: values for name in ("items", *COLUMN_DEFAULTS) if (values := getattr(self, name)) is not None}

    def _merge_pairs(self) -> EventColumns:
        """Return the columns of the positive pairs and of the seen ones, with the number of each for every user."""
        starts = np.flatnonzero(self.find_first_pair_events())
        reasons = np.zeros(len(self), np.uint8) if self.reasons is None else self.reasons
        weights = np.ones(len(self)) if self.weights is None else self.weights.astype(np.float64)
        pair_weights, is_counted = combine_pair_events(reasons, weights, starts)
        is_positive, items = pair_weights > 0, self.items[starts]
        is_seen = ~is_positive & (items < self.item_count)
        columns = {
            "weights": pair_weights[is_positive].astype(np.float32 if self.weights is None else np.float64),
            "items": items[is_positive],
            "counts": np.diff(np.searchsorted(starts[is_positive], self.indptr)),
            "seen_items": items[is_seen],
            "seen_counts": np.diff(np.searchsorted(starts[is_seen], self.indptr)),
        }
        if self.times is not None:
            columns["times"] = np.maximum.reduceat(np.where(is_counted, self.times, -np.inf), starts)[is_positive]
        return columns

    def _take(self, selection: IntArray | slice, indptr: IntArray) -> Self:
        return replace(self, indptr=indptr.astype(np.int32), **take_events(self.stored_columns, selection))  # type: ignore[arg-type]

    def build_matrix(self, weights: FloatArray, items: IntArray, indptr: IntArray) -> SparseMatrix:
        if weights.dtype != np.float32 or weights.min(initial=1) < MIN_WEIGHT:
            weights = weights.clip(MIN_WEIGHT, MAX_WEIGHT).astype(np.float32)
        matrix = csr_array((weights, items, indptr), shape=(self.user_count, self.item_count))
        # SciPy keeps views. A model file stores an array once only if every reference is the same object.
        matrix.data, matrix.indices, matrix.indptr = weights, items, indptr  # type: ignore[assignment]
        return matrix


@register_persistent_type("event_log")
@dataclass(frozen=True)
class EventLog:
    """The events of every domain, and the state that later events are read against."""

    domains: tuple[DomainEvents, ...] = ()
    feedback_rule: FeedbackRule = field(default_factory=FeedbackRule)
    #: None if no event has a time.
    time_scale: TimeScale | None = None
    #: A content hash of each file without a time column that has been read.
    file_digests: HashArray = field(default_factory=lambda: np.empty(0, np.uint64))
    #: None until a user is forgotten.
    tombstones: Tombstones | None = None
    #: By domain name, for the domains from which an item has been removed.
    item_tombstones: dict[str, Tombstones] = field(default_factory=dict)
    #: The indices of the domains whose items are users, such as profiles on a dating site.
    user_item_domains: tuple[int, ...] = ()

    def __len__(self) -> int:
        return sum(map(len, self.domains))

    @property
    def ticks_per_second(self) -> float | None:
        """None for ordinal times. A log without times will store dates in seconds."""
        return self.time_scale.ticks_per_second if self.time_scale else 1.0

    @property
    def type_names(self) -> list[str]:
        return list(self.feedback_rule.type_reasons)

    @property
    def has_objective(self) -> bool:
        return bool(self.feedback_rule.target_weights)

    @property
    def has_tombstones(self) -> bool:
        return bool(self.tombstones or self.item_tombstones)

    @property
    def has_details(self) -> bool:
        """Whether any event has a time, a type or a session, which the matrices do not preserve."""
        columns = (column for events in self.domains for column in (events.times, events.types, events.sessions))
        return any(column is not None for column in columns)

    def get_target_weights(self, domain: int) -> FloatArray:
        """Return each event's weight in the objective, with shape (events,). It is 0 unless the event is positive."""
        events = self.domains[domain]
        weights = np.float32(1) if events.types is None else self.feedback_rule.get_type_weights()[events.types]
        return np.asarray(weights * (events.feedback == Feedback.POSITIVE))

    def take_users(self, user_indices: IntArray) -> Self:
        """Return the events of `user_indices`, numbered by position. A negative index gives a user without events."""
        return replace(self, domains=tuple(events.take_users(user_indices) for events in self.domains))

    def filter(self, event_masks: Sequence[BoolArray]) -> Self:
        """Return the events of each domain's mask, with the same user and item indices."""
        domains = (events.filter(mask) for events, mask in zip(self.domains, event_masks, strict=True))
        return replace(self, domains=tuple(domains))

    def as_of(self, time: float) -> Self:
        """Return the events up to and including `time`. Events without a time are always included."""
        domains = (events if events.times is None else events.filter(events.times <= time) for events in self.domains)
        return replace(self, domains=tuple(domains))


def get_all_item_ids(catalog: Vocabulary, events: DomainEvents) -> pl.Series:
    """Return the text id of each item index of `events`: the catalog, then the unlisted items."""
    return catalog.text if events.unlisted_ids_json is None else pl.concat([catalog.text, events.unlisted_ids])
