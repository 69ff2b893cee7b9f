"""Folds of a timed log: the events up to a global cutoff, and queries for the events of the window after it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.data.splits import MIN_VALIDATION_USERS, concatenate_times
from kinrec.models.auto.folds import (
    Fold,
    LabeledQuery,
    build_gain_matrix,
    has_any_relation,
    is_fitted_item,
    list_largest_domains,
)
from kinrec.models.auto.session_queries import SessionSampler, get_times
from kinrec.scoring import QueryBatch
from kinrec.scoring.sequences.event_sequences import Clock, EventSequences
from kinrec.scoring.sequences.timeline import estimate_clock
from kinrec.utils.arrays import count_row_entries, take_rows

#: A window holds this fraction of the events.
WINDOW_FRACTION = 0.1
#: The cutoffs are at most this fraction of the events apart, and lie within this latest fraction.
MAX_CUTOFF_STRIDE, CUTOFF_RANGE = 0.06, 0.45
#: By default a log of n events has sqrt(CUTOFF_BUDGET / n) cutoffs, at most this many, and fewer with many domains.
CUTOFF_BUDGET, MAX_CUTOFF_COUNT, MAX_QUERY_BATCHES = 16_000_000, 10, 40
#: The weight of the earliest fold, relative to that of the latest.
EARLIEST_FOLD_WEIGHT = 0.4
#: A cutoff must leave this fraction of the events, and this many distinct times, to train on.
MIN_TRAIN_FRACTION, MIN_TRAIN_TIMES = 0.3, 5
#: A smaller log is safer with holdouts and the popularity prior, unless this fraction of its events repeat an item or
#: continue a session.
MIN_PLAIN_EVENT_COUNT, MIN_SEQUENTIAL_FRACTION = 5000, 0.1
#: The maximum number of queries of each kind, over all folds and domains.
PERIOD_QUERY_COUNT, NEXT_QUERY_COUNT, NEXT_REPEAT_QUERY_COUNT, BASKET_QUERY_COUNT = 8000, 6000, 1500, 2000


class Window(NamedTuple):
    #: The events up to and including this time are the training data.
    cutoff: float
    #: The events after `cutoff`, up to and including this time, are held out.
    end: float


@dataclass(frozen=True)
class RollingFolds:
    interactions: InteractionMatrices
    clock: Clock
    #: In chronological order.
    windows: list[Window]
    #: The whole log, from which queries take their histories. `interactions` may hold only its latest events.
    all_interactions: InteractionMatrices

    @classmethod
    def from_interactions(
        cls, interactions: InteractionMatrices, all_interactions: InteractionMatrices, fold_count: int | None
    ) -> Self | None:
        """Return None if a domain has no times, or if the times are too coarse or too few to hold out a window."""
        domains = interactions.event_log.domains
        if len(interactions.timestamps) < len(domains) or any(events.times is None for events in domains):
            return None
        times = np.sort(concatenate_times(interactions))
        max_count = int(np.clip(MAX_QUERY_BATCHES // len(domains), 2, MAX_CUTOFF_COUNT))
        fold_count = fold_count or int(np.clip(round((CUTOFF_BUDGET / len(times)) ** 0.5), 1, max_count))
        distinct_times, windows = np.unique(times[np.isfinite(times)]), dict[float, Window]()
        if len(distinct_times) <= MIN_TRAIN_TIMES:
            return None
        # No domain may be empty at a cutoff.
        min_cutoff = max(distinct_times[MIN_TRAIN_TIMES - 1], *(t.min() for t in interactions.timestamps.values()))
        for fold_index in range(fold_count):
            end_quantile = 1 - fold_index * min(MAX_CUTOFF_STRIDE, CUTOFF_RANGE / fold_count)
            cutoff, end = (times[int(q * (len(times) - 1))] for q in (end_quantile - WINDOW_FRACTION, end_quantile))
            # Simultaneous events stay together, so a tie that spans the window moves the cutoff back.
            train_count = min(np.searchsorted(times, cutoff, "right"), np.searchsorted(times, end))
            if train_count >= MIN_TRAIN_FRACTION * len(times) and (cutoff := times[train_count - 1]) >= min_cutoff:
                windows.setdefault(cutoff, Window(float(cutoff), float(end)))
        if not windows:
            return None
        folds = cls(interactions, estimate_clock(interactions), sorted(windows.values()), all_interactions)
        if len(times) < MIN_PLAIN_EVENT_COUNT and not folds._has_repeats_or_sessions():
            return None
        return folds if folds._count_active_users(folds.windows[-1]) >= MIN_VALIDATION_USERS else None

    def generate_folds(self, rng: np.random.Generator, threads: int) -> Iterator[Fold]:
        weights = np.linspace(1, EARLIEST_FOLD_WEIGHT, len(self.windows))[::-1]
        for window, weight in zip(self.windows, weights.tolist(), strict=True):
            yield replace(self._build_fold(window, rng, threads), weight=weight)

    def _has_repeats_or_sessions(self) -> bool:
        log, count = self.interactions.event_log, 0
        for events in log.domains:
            sequences = EventSequences.from_events(events, self.clock)
            count += len(sequences) - min(len(sequences.pair_starts), len(np.unique(sequences.sessions)))
        return count >= MIN_SEQUENTIAL_FRACTION * len(log)

    def _count_active_users(self, window: Window) -> int:
        """Count the (user, domain) pairs with several events, of which one is a target after `window.cutoff`."""
        count, log = 0, self.interactions.event_log
        for domain, events in enumerate(log.domains):
            is_target = (get_times(events) > window.cutoff) & (log.get_target_weights(domain) > 0)
            has_target = np.bincount(events.users[is_target], minlength=events.user_count) > 0
            count += int(np.count_nonzero(has_target & (np.diff(events.indptr) > 1)))
        return count

    def _build_fold(self, window: Window, rng: np.random.Generator, threads: int) -> Fold:
        interactions, log = self.interactions, self.interactions.event_log
        train = interactions.as_of(window.cutoff)
        has_history, user_table = has_any_relation(train), interactions.attributes.users
        for events, all_events in zip(log.domains, self.all_interactions.event_log.domains, strict=True):
            has_history |= np.diff(all_events.indptr) > np.diff(events.indptr)
        is_known = has_history if user_table is None else has_history | user_table.has_row
        # An item without users at the cutoff is no target, as the model would lack it.
        usable_masks = [
            is_fitted_item(events, matrix) & (get_times(events) > window.cutoff) & (get_times(events) <= window.end)
            for events, matrix in zip(log.domains, train.domains, strict=True)
        ]
        gains = [log.get_target_weights(domain) * mask for domain, mask in enumerate(usable_masks)]
        targets = [build_gain_matrix(events, values) for events, values in zip(log.domains, gains, strict=True)]
        active_users = [np.flatnonzero(count_row_entries(matrix)) for matrix in targets]
        period_queries, fresh_queries = [], list[LabeledQuery]()
        for domain, users in enumerate(active_users):
            fraction = len(users) / max(sum(map(len, active_users)), 1) / len(self.windows)
            known_users = np.sort(rng.permutation(users[is_known[users]])[: int(PERIOD_QUERY_COUNT * fraction)])
            histories = self.all_interactions.take_users(known_users).as_of(window.cutoff)
            fresh_histories = None if self.all_interactions is interactions else histories
            query = QueryBatch(domain, known_users, histories.get_interacted_items(domain), threads, fresh_histories)
            period_queries.append(LabeledQuery.from_gains(query, take_rows(targets[domain], known_users)))
            if domain not in list_largest_domains(interactions):
                continue
            sampler = SessionSampler.from_window(
                self.all_interactions, train, has_history, domain, users, *window, self.clock, rng
            )
            for sample in (
                sampler.sample_next_items(int(NEXT_QUERY_COUNT * fraction), new_items_only=True),
                sampler.sample_next_items(int(NEXT_REPEAT_QUERY_COUNT * fraction), new_items_only=False),
                sampler.sample_baskets(int(BASKET_QUERY_COUNT * fraction)),
            ):
                if sample is not None:
                    fresh_queries.append(sample)
        return Fold(train, period_queries, fresh_queries)
