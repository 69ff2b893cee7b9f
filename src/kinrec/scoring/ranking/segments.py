"""The kinds of query that have a ranker of their own."""

from enum import IntEnum

import numpy as np

from kinrec.scoring.batches import CandidateBatch
from kinrec.utils.arrays import IntArray, count_row_entries

#: A user feature that is 1 if the user has an event after the time of the model. Only event logs have it.
IS_FRESH = "user: is fresh"


class Segment(IntEnum):
    #: The user has interactions in the query's domain.
    WARM = 0
    #: The user has none.
    COLD = 1
    #: Some of them are later than the model, so the query asks what comes next.
    SESSION = 2


def assign_segments(batch: CandidateBatch) -> IntArray:
    """Return the `Segment` of each user of `batch`, whose features have been extracted."""
    is_fresh = batch.features[IS_FRESH][:, 0] > 0 if IS_FRESH in batch.features else False
    is_cold = count_row_entries(batch.users.history) == 0
    return np.where(is_cold, Segment.COLD.value, np.where(is_fresh, Segment.SESSION.value, Segment.WARM.value))
