"""The stage that holds the time of the model, and gives the other stages event sequences."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.data.splits import concatenate_times
from kinrec.kernels.event_sequences import sum_profile_weights
from kinrec.kernels.runtime import CsrArrays
from kinrec.scoring.batches import UserContext
from kinrec.scoring.sequences.event_sequences import Clock, EventSequences
from kinrec.scoring.stages import Stage, StageContext, register_stage
from kinrec.scoring.time_decay import compute_ages, find_current_time
from kinrec.utils.arrays import FloatArray

SESSION_TIMEOUT_SECONDS = 1800
#: The session timeout of ordinal times, in periods.
ORDINAL_SESSION_TIMEOUT = 0.002
#: A period holds this fraction of the events.
PERIOD_FRACTION = 0.1


def estimate_clock(interactions: InteractionMatrices) -> Clock:
    """Measure the period on the latest events. They must have at least two distinct finite times."""
    times = concatenate_times(interactions)
    times = times[np.isfinite(times)]
    start, end = np.quantile(times, [0.99 - 2 * PERIOD_FRACTION, 0.99], method="inverted_cdf")
    period = float((end - start) / 2 or np.ptp(times) * PERIOD_FRACTION)
    ticks_per_second = interactions.event_log.ticks_per_second
    timeout = SESSION_TIMEOUT_SECONDS * ticks_per_second if ticks_per_second else ORDINAL_SESSION_TIMEOUT * period
    return Clock(period, timeout, find_current_time(times))


@dataclass(frozen=True)
class TrainingEvents:
    """The events of all users in one domain."""

    sequences: EventSequences
    #: The number of events in a period.
    period_size: float

    @cached_property
    def ages(self) -> FloatArray:
        """The number of later events of all users, in periods. Nights, outages and outlier dates do not distort it."""
        return (compute_ages(self.sequences.times) * (len(self.sequences) / self.period_size)).astype(np.float32)

    def compute_decay(self, half_life: float) -> FloatArray:
        """Return a weight for each event: 0 unless it is positive, and halved for every `half_life` of its age."""
        return np.asarray(np.exp2(-np.minimum(self.ages / np.float32(half_life), 40)) * self.sequences.is_positive)


@register_stage
@dataclass(frozen=True)
class Timeline(Stage):
    """The time scales are fixed by `adapt_to_data`, so a feature has one meaning in all folds and after updates."""

    name: ClassVar[str] = "timeline"

    clock: Clock = field(default_factory=lambda: Clock(1.0, 1.0, 0.0))
    #: Per domain, the number of events in a period.
    period_sizes: tuple[float, ...] = ()
    #: The weight of an event in the profile "session" is this to the power of the number of later steps.
    session_decay: float = 0.75

    def adapt_to_data(self, context: StageContext) -> Self:
        sizes = tuple(PERIOD_FRACTION * len(events) for events in context.interactions.event_log.domains)
        return replace(self, clock=estimate_clock(context.interactions), period_sizes=sizes)

    def fit(self, context: StageContext) -> Self:
        times = concatenate_times(context.interactions)
        if not len(times := times[np.isfinite(times)]):
            return self
        return replace(self, clock=replace(self.clock, current_time=find_current_time(times)))

    def get_training_events(self, context: StageContext, domain: int) -> TrainingEvents:
        def build_events() -> TrainingEvents:
            sequences = EventSequences.from_events(context.interactions.event_log.domains[domain], self.clock)
            return TrainingEvents(sequences, self.period_sizes[domain])

        return context.memoize(f"{self.name}: {domain}", build_events)

    def get_sequences(self, users: UserContext) -> EventSequences:
        """Return the query users' events in the query's domain."""
        events = users.histories.event_log.domains[users.domain]
        return users.memoize(self.name, lambda: EventSequences.from_events(events, self.clock))

    def get_profiles(self, users: UserContext) -> CsrArrays:
        """Return the users' weights of their items, from 0 to 1. `data` has a column for each of `PROFILE_NAMES`."""

        def compute_profiles() -> CsrArrays:
            events = self.get_sequences(users)
            indptr, sums = sum_profile_weights(events.indptr, events.positions, events.is_positive, self.session_decay)
            return CsrArrays(indptr, events.items[events.is_first].view(np.uint32), np.tanh(sums))

        return users.memoize(f"{self.name}: profiles", compute_profiles)
