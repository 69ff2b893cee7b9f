"""Features of the items that a user already has: frequency, recency, intervals and the item's repeat rate."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from kinrec.scoring.batches import CandidateBatch, Features
from kinrec.scoring.features.base import FeatureExtractor, ItemFeatureExtractor
from kinrec.scoring.sequences.demand import select_feature_types
from kinrec.scoring.sequences.event_sequences import EventSequences
from kinrec.scoring.sequences.timeline import Timeline
from kinrec.scoring.stages import StageContext, register_stage
from kinrec.utils.arrays import FloatArray, gather_entries


@register_stage
@dataclass(frozen=True)
class ItemRepeatFeatures(ItemFeatureExtractor):
    """How often and how soon an item's users come back to it. A visit is a session with an event of the item."""

    name: ClassVar[str] = "item_repeat_features"

    #: Rates and intervals are smoothed with this many repeats of the domain's average.
    prior_count: float = 2.0
    #: In periods.
    half_life: float = 2.0

    def compute_item_features(self, context: StageContext, domain: int) -> dict[str, FloatArray]:
        training = context.get_stage(Timeline).get_training_events(context, domain)
        events, decay = training.sequences, training.compute_decay(self.half_life)
        is_repeat = events.is_first_in_session & ~events.is_first & events.is_positive
        repeat_counts = events.sum_by_item(is_repeat)

        def compute_log_ratio(counts: FloatArray, totals: FloatArray) -> FloatArray:
            prior_total = self.prior_count * (totals.sum() + 1) / (counts.sum() + 1)
            return np.asarray(np.log((counts + self.prior_count) / (totals + prior_total)))

        later_sessions = events.sum_by_item(events.is_first * events.session_ages)
        intervals = events.sum_by_item(is_repeat * np.diff(events.times, prepend=0))
        return {
            "repeats: item repeat rate": compute_log_ratio(repeat_counts, later_sessions),
            "repeats: item repeat fraction": compute_log_ratio(
                events.sum_by_item(is_repeat * decay), events.sum_by_item(events.is_first_in_session * decay)
            ),
            "repeats: item interval": -compute_log_ratio(repeat_counts, intervals),
        }


@register_stage
@dataclass(frozen=True)
class RepeatFeatures(FeatureExtractor):
    """Durations are in periods of the `Clock`. It runs after `ItemRepeatFeatures`."""

    name: ClassVar[str] = "repeat_features"
    describes_new_items: ClassVar[bool] = False

    half_lives: tuple[float, ...] = (0.25, 1, 4)
    session_half_lives: tuple[float, ...] = (2, 8)
    #: Added to a decayed count, and to a duration, before its logarithm.
    count_offset: float = 0.05
    duration_offset: float = 0.01
    #: By name, the codes of the event types.
    type_codes: dict[str, int] | None = None

    def adapt_to_data(self, context: StageContext) -> Self:
        return replace(self, type_codes=select_feature_types(context.interactions))

    def extract_features(self, batch: CandidateBatch) -> Features:
        users = batch.users
        events = users.get_stage(Timeline).get_sequences(users)
        pair_indices, pair_features = events.find_pairs(batch.items), self._compute_pair_features(events)
        table = np.zeros((len(pair_features), len(events.pair_starts) + 1), np.float32)
        table[:, :-1] = list(pair_features.values())
        features = dict(zip(pair_features, table[:, pair_indices], strict=True))
        features["repeats: item due"] = features["repeats: idle time"] - batch.features["repeats: item interval"]
        features["repeats: weight"] = np.log(gather_entries(users.history, batch.items) + self.count_offset)
        return features

    def _compute_pair_features(self, events: EventSequences) -> dict[str, FloatArray]:
        firsts = events.pair_starts
        lasts = np.append(firsts, len(events))[1:] - 1
        is_visit = events.is_first_in_session & events.is_positive
        visit_counts, idle_times = events.sum_by_pair(is_visit), events.ages[lasts]
        intervals = (events.ages[firsts] - idle_times) / np.maximum(visit_counts - 1, 1)
        session_counts = events.max_by_row(events.session_ages)[events.rows[firsts]] + 1
        counts = {
            "visits": visit_counts,
            "events": events.sum_by_pair(events.is_positive),
            "session events": events.sum_by_pair(events.is_positive & (events.session_ages == 0)),
            "session fraction": visit_counts / (session_counts + 1),
            "session fraction since first": visit_counts / (events.session_ages[firsts] + 2),
        }
        for half_life in self.half_lives:
            counts[f"visits {half_life:g}"] = events.sum_by_pair(is_visit * np.exp2(-events.ages / half_life))
        for half_life in self.session_half_lives:
            decay = np.exp2(-events.session_ages / half_life)
            counts[f"visits by session {half_life:g}"] = events.sum_by_pair(is_visit * decay)
        durations = {"idle time": idle_times, "age": events.ages[firsts], "interval": intervals}
        features = {
            **{name: np.log(values + self.count_offset) for name, values in counts.items()},
            **{name: np.log(values + self.duration_offset) for name, values in durations.items()},
            "later steps": np.log1p(events.step_ages[lasts]),
            "later sessions": np.log1p(events.session_ages[lasts]),
            "is positive": events.is_positive[lasts],
            # The intercept of the repeats' linear model.
            "is repeat": np.ones(len(firsts)),
        }
        features["due"] = (features["idle time"] - features["interval"]) * (visit_counts > 1)
        for name, code in (self.type_codes or {}).items():
            features[f"{name} events of the user"] = np.log1p(events.sum_by_pair(events.types == code))
            features[f"last event is {name}"] = events.types[lasts] == code
        return {f"repeats: {name}": values for name, values in features.items()}
