"""Features of an item's popularity, and of its distance from the popularity of the user's items."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kinrec.scoring.batches import CandidateBatch, Features
from kinrec.scoring.features.base import ItemFeatureExtractor
from kinrec.scoring.stages import StageContext, register_stage
from kinrec.utils.arrays import (
    FloatArray,
    build_row_mean_matrix,
    count_column_entries,
    count_row_entries,
    get_row_indices,
)

LOG_USER_COUNT = "popularity: log user count"


@register_stage
@dataclass(frozen=True)
class PopularityFeatures(ItemFeatureExtractor):
    """It reads "user: activity", so it runs after `UserFeatures`."""

    name: ClassVar[str] = "popularity_features"

    def compute_item_features(self, context: StageContext, domain: int) -> dict[str, FloatArray]:
        matrix = context.interactions.domains[domain]
        user_counts, mean_over_users = count_column_entries(matrix), build_row_mean_matrix(matrix.T.tocsr())
        log_counts = np.log1p(user_counts)
        return {
            LOG_USER_COUNT: log_counts,
            "popularity: inverse user count": 1 / np.maximum(user_counts, 1),
            "popularity: mean user activity": mean_over_users @ np.log1p(count_row_entries(matrix)),
            "popularity: mean user popularity": mean_over_users @ (build_row_mean_matrix(matrix) @ log_counts),
        }

    def extract_features(self, batch: CandidateBatch) -> Features:
        features, log_counts = super().extract_features(batch), self.item_features[batch.users.domain][LOG_USER_COUNT]
        history = batch.users.history
        sums = np.bincount(get_row_indices(history), log_counts[history.indices], history.shape[0])
        user_popularity = (sums / np.maximum(count_row_entries(history), 1)).astype(np.float32)[:, None]
        gaps = features[LOG_USER_COUNT] - user_popularity
        return features | {
            "user: mean item popularity": user_popularity,
            "popularity: gap": gaps,
            "popularity: distance": np.abs(gaps),
            "popularity: user popularity distance": np.abs(
                features["popularity: mean user popularity"] - user_popularity
            ),
            "popularity: user activity distance": np.abs(
                features["popularity: mean user activity"] - batch.features["user: activity"]
            ),
        }
