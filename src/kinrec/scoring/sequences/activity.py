"""Features of when and how a user was active. They tell the ranker which kind of query it is answering."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kinrec.data.feedback import Reason
from kinrec.kernels.event_sequences import ACTIVITY_NAMES, summarize_activity
from kinrec.scoring.batches import CandidateBatch, Features
from kinrec.scoring.features.base import FeatureExtractor
from kinrec.scoring.ranking.segments import IS_FRESH
from kinrec.scoring.sequences.timeline import Timeline
from kinrec.scoring.stages import register_stage

DURATION_NAMES = ("time after the fit", "idle time", "last gap", "tenure")
COUNT_NAMES = ("fresh events", "last step size", "session length", "session count", "recent events")


@register_stage
@dataclass(frozen=True)
class ActivityFeatures(FeatureExtractor):
    """Durations are in periods of the `Clock`."""

    name: ClassVar[str] = "activity_features"

    #: Added to a duration before its logarithm.
    duration_offset: float = 1e-4
    #: Without this bound, the final fit would have tenures that no earlier cutoff has.
    max_tenure: float = 4.0

    def extract_features(self, batch: CandidateBatch) -> Features:
        events = batch.users.get_stage(Timeline).get_sequences(batch.users)
        is_strong = events.is_positive & (events.reasons != Reason.WEAK_TYPE.value)
        statistics = summarize_activity(events.indptr, events.times, events.positions, is_strong)[:, :, None]
        values = dict(zip(ACTIVITY_NAMES, statistics, strict=True))
        values["tenure"] = np.minimum(values["tenure"], self.max_tenure)
        features = {
            **{name: np.log(values[name] + self.duration_offset) for name in DURATION_NAMES},
            **{name: np.log1p(values[name]) for name in COUNT_NAMES},
            **{name: values[name] for name in ("last step is strong", "last step is new")},
            "repeat rate": (values["visits"] - values["items"]) / (values["visits"] + 1),
        }
        return {f"user: {name}": column for name, column in features.items()} | {
            IS_FRESH: np.sign(values["fresh events"])
        }
