"""Training queries with fresh events: the next item after a user's latest events, and the rest of a basket."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kinrec.data.event_log import DomainEvents
from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.data.interactions import InteractionMatrices
from kinrec.models.auto.folds import MAX_BASKET_SIZE, LabeledQuery, build_gain_matrix, is_fitted_item
from kinrec.scoring import QueryBatch
from kinrec.scoring.sequences.event_sequences import Clock, EventSequences
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, count_row_entries

#: The targets of a query are this many steps, each with this fraction of the gain of the previous one.
TARGET_STEP_COUNT, STEP_DISCOUNT = 3, 0.5
#: The fraction of the baskets that are sent without their user, and that keep their events' own times.
ANONYMOUS_FRACTION, DATED_FRACTION = 0.3, 0.25
#: The targets of a basket are sampled down to about this many.
MAX_BASKET_TARGETS = 6
#: The time between two items of a basket, as a fraction of the session timeout.
BASKET_TIME_STEP = 1 / 1800
#: Queries are drawn from at most this many of a window's users.
MAX_SAMPLED_USERS = 20_000


@dataclass(frozen=True)
class SessionSampler:
    """Samples at most one query for each user. Unless noted, arrays have a value for each event in `domain`."""

    #: A row for each user, with the events of the training data and those of the window that the model could read.
    histories: InteractionMatrices
    #: Shape (rows,). UNKNOWN_INDEX for a user whom the training data lacks.
    users: IntArray
    domain: int
    cutoff: float
    clock: Clock
    events: EventSequences
    times: FloatArray
    #: 0 up to the cutoff.
    gains: FloatArray
    rng: np.random.Generator

    @classmethod
    def from_window(
        cls,
        interactions: InteractionMatrices,
        train: InteractionMatrices,
        has_history: BoolArray,
        domain: int,
        users: IntArray,
        cutoff: float,
        end: float,
        clock: Clock,
        rng: np.random.Generator,
    ) -> Self:
        """`has_history` has shape (all users,), and marks those with any event or link up to `cutoff`."""
        users = users[np.diff(interactions.event_log.domains[domain].indptr)[users] > 1]
        users = np.sort(rng.permutation(users)[:MAX_SAMPLED_USERS])
        histories, masks = interactions.take_users(users), []
        for index, events in enumerate(histories.event_log.domains):
            is_readable = is_fitted_item(events, train.domains[index])
            if index in interactions.attributes.items:
                # A request can name an item without events if its attributes were added, as for half of these users.
                is_readable |= (events.items < events.item_count) & (events.users % 2 == 0)
            masks.append(is_readable & (get_times(events) <= end))
        histories = histories.filter_events(masks)
        events = histories.event_log.domains[domain]
        gains = histories.event_log.get_target_weights(domain) * (get_times(events) > cutoff)
        gains *= is_fitted_item(events, train.domains[domain])
        is_known = has_history[users] | (interactions.attributes.users is not None)
        sequences = EventSequences.from_events(events, clock)
        users = np.where(is_known, users, UNKNOWN_INDEX)
        return cls(histories, users, domain, cutoff, clock, sequences, get_times(events), gains, rng)

    def sample_next_items(self, count: int, new_items_only: bool) -> LabeledQuery | None:
        """Split each history before a random target that follows another event of the window."""
        events = self.events
        window_step_counts = events.max_by_row(events.step_ages * (self.times > self.cutoff))
        is_eligible = (self.gains > 0) & (events.step_ages < window_step_counts[events.rows])
        rows, splits = self._sample_splits(is_eligible & (events.is_first | (not new_items_only)), count)
        distances = events.steps - events.steps[splits[events.rows]]
        is_target = (distances >= 0) & (distances < TARGET_STEP_COUNT)
        gains = self.gains * is_target * STEP_DISCOUNT ** distances.clip(0, TARGET_STEP_COUNT)
        log, split_times = self.histories.event_log, self.times[splits]
        history_events = [other.filter(get_times(other) < split_times[other.users]) for other in log.domains]
        labeled_query = self._build_query(rows, self.users, history_events, gains)
        # These splits are not a fair sample of repeats.
        return labeled_query and replace(labeled_query, repeated_items=None) if new_items_only else labeled_query

    def sample_baskets(self, count: int) -> LabeledQuery | None:
        """Give a few events of a random session as a basket right after the cutoff. The rest are the targets."""
        events, rng = self.events, self.rng
        is_visit = (self.times > self.cutoff) & events.is_first_in_session & events.is_positive
        session_sizes = np.bincount(events.sessions, is_visit)[events.sessions]
        rows, splits = self._sample_splits(is_visit & (self.gains > 0) & (session_sizes > 1), count)
        is_in_session = (events.sessions == events.sessions[splits[events.rows]]) & (self.times > self.cutoff)
        visits = np.flatnonzero(is_visit & is_in_session)
        visits = visits[np.lexsort((rng.random(len(visits)), events.steps[visits]))]
        positions = np.full(len(events), MAX_BASKET_SIZE)
        positions[visits] = np.arange(len(visits)) - np.searchsorted(events.rows[visits], events.rows[visits])
        sizes = rng.integers(1, MAX_BASKET_SIZE + 1, len(self.users))[events.rows]
        is_in_basket = positions < np.minimum(sizes, session_sizes - 1)
        is_anonymous, is_dated = (rng.random(len(self.users)) < f for f in (ANONYMOUS_FRACTION, DATED_FRACTION))
        is_retimed = is_in_basket & ~is_dated[events.rows]
        basket_times = self.cutoff + (1 + positions) * BASKET_TIME_STEP * self.clock.session_timeout
        history_events = []
        for domain, other in enumerate(self.histories.event_log.domains):
            mask = (get_times(other) <= self.cutoff) & ~is_anonymous[other.users]
            if domain == self.domain:
                other, mask = _strip_events(other, is_retimed, basket_times), mask | is_in_basket
            history_events.append(other.filter(mask))
        is_target = is_in_session & ~is_in_basket
        is_target &= self.times >= self._get_row_maxima(np.where(is_in_basket, self.times, -np.inf))
        # Large orders, in which a few items say least about the rest, must not dominate the loss.
        is_target &= rng.random(len(events)) * events.sum_by_row(is_target)[events.rows] < MAX_BASKET_TARGETS
        users = np.where(is_anonymous, UNKNOWN_INDEX, self.users)
        return self._build_query(rows, users, history_events, self.gains * is_target)

    def _get_row_maxima(self, values: FloatArray) -> FloatArray:
        maxima = np.full(len(self.users), -np.inf)
        np.maximum.at(maxima, self.events.rows, values)
        return maxima[self.events.rows]

    def _sample_splits(self, is_eligible: BoolArray, count: int) -> tuple[IntArray, IntArray]:
        """Return up to `count` rows that have an eligible event, and for every row the index of a random one, or 0."""
        indices = self.rng.permutation(np.flatnonzero(is_eligible))
        rows, first_positions = np.unique(self.events.rows[indices], return_index=True)
        splits = np.zeros(len(self.users), np.int64)
        splits[rows] = indices[first_positions]
        return np.sort(self.rng.permutation(rows)[:count]), splits

    def _build_query(
        self, rows: IntArray, users: IntArray, history_events: list[DomainEvents], gains: FloatArray
    ) -> LabeledQuery | None:
        log = self.histories.event_log
        targets = build_gain_matrix(log.domains[self.domain], gains)
        if not len(rows := rows[count_row_entries(targets)[rows] > 0]):
            return None
        histories = self.histories.replace_events(replace(log, domains=tuple(history_events)))
        query = QueryBatch(self.domain, users, histories.get_interacted_items(self.domain), 1, histories)
        return LabeledQuery.from_gains(query, targets).take(rows)


def get_times(events: DomainEvents) -> FloatArray:
    assert events.times is not None, "Rolling folds need times in every domain."
    return events.times


def _strip_events(events: DomainEvents, event_mask: BoolArray, times: FloatArray) -> DomainEvents:
    """Give the masked events their `times`, and no type or session, as the items of a request's basket have."""
    columns: dict[str, Any] = {"times": times, "types": np.int8(-1), "sessions": np.uint32(0), "reasons": np.uint8(0)}
    stored = {name: values for name in columns if (values := getattr(events, name)) is not None}
    return replace(events, **{name: np.where(event_mask, columns[name], values) for name, values in stored.items()})
