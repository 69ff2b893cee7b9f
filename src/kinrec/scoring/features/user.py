"""Features of the user alone. They let the trees weight the other features differently for different users."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kinrec.scoring.batches import CandidateBatch, Features
from kinrec.scoring.features.base import FeatureExtractor
from kinrec.scoring.stages import register_stage
from kinrec.utils.arrays import count_row_entries


@register_stage
@dataclass(frozen=True)
class UserFeatures(FeatureExtractor):
    name: ClassVar[str] = "user_features"

    def extract_features(self, batch: CandidateBatch) -> Features:
        users, item_counts = batch.users, count_row_entries(batch.users.history)
        has_graph = users.histories.social_graph is not None
        neighbor_counts = count_row_entries(users.histories.undirected_neighbors) if has_graph else np.zeros(len(users))
        features = {
            "activity": np.log1p(item_counts),
            "other-domain activity": np.log1p(sum(map(count_row_entries, users.histories.domains)) - item_counts),
            "neighbor count": np.log1p(neighbor_counts),
            "is unknown": users.query.users < 0,
            "domain": np.full(len(users), users.domain),
        }
        return {f"user: {name}": values.astype(np.float32)[:, None] for name, values in features.items()}
