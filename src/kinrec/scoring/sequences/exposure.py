"""Features of an item's demand at the times when the user was active."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from kinrec.kernels.dense import compute_partial_dot_products
from kinrec.scoring.batches import CandidateBatch, Features
from kinrec.scoring.features.base import FeatureExtractor
from kinrec.scoring.sequences.event_sequences import EventSequences
from kinrec.scoring.sequences.timeline import Timeline
from kinrec.scoring.stages import StageContext, declare_fitted_field, register_stage
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray


@register_stage
@dataclass(frozen=True)
class ExposureFeatures(FeatureExtractor):
    """A user who was active while an item was popular has probably rejected it, unlike one that has appeared since."""

    name: ClassVar[str] = "exposure"

    #: The ages that separate the time bins, in periods of the `Clock`.
    bin_edges: tuple[float, ...] = (0.05, 0.15, 0.3, 0.6, 1, 1.5, 2, 3, 4, 6, 8)
    #: Added to a bin's number of events, and to a fraction of them before its logarithm.
    count_offset: float = 20.0
    fraction_offset: float = 1e-4
    #: Per domain, each item's fraction of the new (user, item) pairs of each bin, with shape (items, bins).
    fractions: tuple[FloatArray, ...] = declare_fitted_field()

    def fit(self, context: StageContext) -> Self:
        fractions = []
        for domain in range(len(context.interactions.domains)):
            events = context.get_stage(Timeline).get_training_events(context, domain).sequences
            counts = self._count_by_bin(events, events.items, events.shape[1], events.is_first)
            fractions.append(counts / (counts.sum(axis=0) + np.float32(self.count_offset)))
        return replace(self, fractions=tuple(fractions))

    def extract_features(self, batch: CandidateBatch) -> Features:
        events, fractions = (
            batch.users.get_stage(Timeline).get_sequences(batch.users),
            self.fractions[batch.users.domain],
        )
        counts = self._count_by_bin(events, events.rows, events.shape[0], events.is_first)
        last_bins = np.sign(self._count_by_bin(events, events.rows, events.shape[0], events.step_ages == 0))
        [expected_counts], [last_fractions] = (
            compute_partial_dot_products(weights, fractions, batch.items, np.array([fractions.shape[1]]))
            for weights in (counts, last_bins)
        )
        mean_fractions = expected_counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        return {
            "exposure: probability": -np.expm1(-expected_counts),
            "exposure: demand while active": np.log(mean_fractions + self.fraction_offset),
            "exposure: demand at last step": np.log(last_fractions + self.fraction_offset),
        }

    def _count_by_bin(
        self, events: EventSequences, keys: IntArray, key_count: int, event_mask: BoolArray
    ) -> FloatArray:
        """Return the number of masked events by key and time bin, with shape (key_count, bins)."""
        bin_count = len(self.bin_edges) + 1
        cells = keys[event_mask].astype(np.int64) * bin_count + np.searchsorted(
            self.bin_edges, -events.times[event_mask]
        )
        return np.bincount(cells, minlength=key_count * bin_count).astype(np.float32).reshape(key_count, bin_count)
