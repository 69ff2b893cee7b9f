"""Features of an item's demand at several time scales, its age, and the types of its events."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from kinrec.data.feedback import Reason
from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels.dense import sum_weighted_rows
from kinrec.kernels.event_sequences import PROFILE_NAMES
from kinrec.scoring.batches import CandidateBatch, Features
from kinrec.scoring.features.base import ItemFeatureExtractor
from kinrec.scoring.sequences.timeline import Timeline, TrainingEvents
from kinrec.scoring.stages import StageContext, register_stage
from kinrec.utils.arrays import FloatArray

#: Only the most frequent event types get features of their own.
MAX_FEATURE_TYPES = 5
#: The features that are also compared with their mean over the user's recent items.
COMPARED_FEATURES = ("trend: demand 1", "trend: age")


@register_stage
@dataclass(frozen=True)
class DemandFeatures(ItemFeatureExtractor):
    """Half-lives and ages are in periods of `TrainingEvents.ages`."""

    name: ClassVar[str] = "demand_features"

    half_lives: tuple[float, ...] = (1 / 64, 1 / 16, 1 / 4, 1, 4)
    #: Added to a demand, and to an age, before its logarithm.
    demand_offset: float = 0.2
    age_offset: float = 0.02
    #: Without these bounds, the final fit would have ages that no earlier cutoff has.
    max_age: float = 4.0
    max_idle_time: float = 10.0

    def compute_item_features(self, context: StageContext, domain: int) -> dict[str, FloatArray]:
        training = context.get_stage(Timeline).get_training_events(context, domain)
        events, features = training.sequences, {}
        # Lists are evaluated per user, so each event of a very active user predicts less.
        activity_scales = (1 + events.sum_by_row(training.compute_decay(1)))[events.rows] ** -0.5
        demands = {}
        for half_life in self.half_lives:
            decay = training.compute_decay(half_life)
            demands[half_life] = self._compute_log_demand(training, decay * events.is_first)
            features[f"demand {half_life:g}"] = demands[half_life]
            if half_life in self.half_lives[1::2]:
                features[f"visits {half_life:g}"] = self._compute_log_demand(
                    training, decay * events.is_first_in_session
                )
                features[f"light-user demand {half_life:g}"] = self._compute_log_demand(
                    training, decay * events.is_first * activity_scales
                )
        for shorter, longer in zip(self.half_lives, self.half_lives[2:], strict=False):
            features[f"growth {shorter:g}"] = demands[shorter] - demands[longer]
        max_ages, min_ages = (np.full(events.shape[1], age, np.float32) for age in (0, self.max_idle_time))
        np.maximum.at(max_ages, events.items, training.ages)
        np.minimum.at(min_ages, events.items, training.ages)
        features["age"] = np.log(np.minimum(max_ages + self.age_offset, self.max_age))
        features["idle time"] = np.log(min_ages + self.age_offset)
        return {f"trend: {name}": values for name, values in features.items()}

    def extract_features(self, batch: CandidateBatch) -> Features:
        features, users = super().extract_features(batch), batch.users
        profiles = users.get_stage(Timeline).get_profiles(users)
        sums, totals = sum_weighted_rows(profiles, self._compared_features[users.domain])
        means = sums[profile := PROFILE_NAMES.index("recent steps")] / (totals[profile] + np.float32(1e-9))
        for name, column in zip(COMPARED_FEATURES, means.T[:, :, None], strict=True):
            features[f"user: mean {name.partition(': ')[2]}"] = column
            features[f"{name} distance"] = np.abs(features[name] - column)
        return features

    @cached_property
    def _compared_features(self) -> list[FloatArray]:
        """Per domain, with shape (items, COMPARED_FEATURES)."""
        return [np.column_stack([features[name] for name in COMPARED_FEATURES]) for features in self.item_features]

    def _compute_log_demand(self, training: TrainingEvents, weights: FloatArray) -> FloatArray:
        return np.asarray(np.log(training.sequences.sum_by_item(weights) + self.demand_offset))


@register_stage
@dataclass(frozen=True)
class EventTypeFeatures(ItemFeatureExtractor):
    """The fraction of an item's recent events that have each type or are negative, and their mean gain."""

    name: ClassVar[str] = "event_type_features"

    #: By name, the codes of the event types.
    type_codes: dict[str, int] | None = None
    has_negative_events: bool = False
    has_objective: bool = False
    half_life: float = 2.0
    #: A fraction is smoothed with this many events of the domain's average.
    prior_count: float = 10.0

    def adapt_to_data(self, context: StageContext) -> Self | None:
        type_codes = select_feature_types(context.interactions)
        has_negative_events = any((events.feedback < 0).any() for events in context.interactions.event_log.domains)
        has_objective = context.interactions.event_log.has_objective
        if not (type_codes or has_negative_events or has_objective):
            return None
        return replace(
            self, type_codes=type_codes, has_negative_events=has_negative_events, has_objective=has_objective
        )

    def compute_item_features(self, context: StageContext, domain: int) -> dict[str, FloatArray]:
        training = context.get_stage(Timeline).get_training_events(context, domain)
        events, decay = training.sequences, np.exp2(-training.ages.astype(np.float64) / self.half_life)
        event_values: dict[str, NDArray[Any]] = {
            f"{name} events": events.types == code for name, code in (self.type_codes or {}).items()
        }
        if self.has_negative_events:
            event_values["negative fraction"] = events.reasons >= Reason.REMOVAL_TYPE
        if self.has_objective:
            type_weights = context.interactions.event_log.feedback_rule.get_type_weights()
            event_values["mean gain"] = type_weights[events.types] / type_weights.max() * events.is_positive
        totals, features = events.sum_by_item(decay) + self.prior_count, {}
        for name, values in event_values.items():
            prior = self.prior_count * (decay @ values + 1) / (decay.sum() + 1)
            features[f"event types: {name}"] = np.log((events.sum_by_item(decay * values) + prior) / totals)
        return features


def select_feature_types(interactions: InteractionMatrices) -> dict[str, int]:
    """Return the codes of the most frequent event types by name, or nothing if there are fewer than two."""
    log = interactions.event_log
    counts = np.zeros(len(log.type_names), np.int64)
    for events in log.domains:
        if events.types is not None:
            counts += np.bincount(events.types[events.types >= 0], minlength=len(counts))
    codes = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), MAX_FEATURE_TYPES)]
    return {log.type_names[code]: int(code) for code in codes} if len(codes) > 1 else {}
