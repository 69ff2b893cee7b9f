"""The mean weight of an item's interactions as a feature."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from kinrec.data.interactions import normalize_weights
from kinrec.scoring.features.base import ItemFeatureExtractor, has_varying_weights
from kinrec.scoring.stages import StageContext, register_stage
from kinrec.utils.arrays import FloatArray, count_column_entries


@register_stage
@dataclass(frozen=True)
class ItemWeightFeatures(ItemFeatureExtractor):
    """The mean normalized weight, smoothed with one interaction of weight 1."""

    name: ClassVar[str] = "item_weight_features"

    def adapt_to_data(self, context: StageContext) -> Self | None:
        return self if has_varying_weights(context.interactions) else None

    def compute_item_features(self, context: StageContext, domain: int) -> dict[str, FloatArray]:
        matrix = context.interactions.domains[domain]
        weight_sums = np.bincount(matrix.indices, normalize_weights(matrix).data, matrix.shape[1])
        return {"weights and times: mean weight": (weight_sums + 1) / (count_column_entries(matrix) + 1)}
