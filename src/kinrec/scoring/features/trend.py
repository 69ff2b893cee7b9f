"""Features of an item's recent demand and age."""

from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np

from kinrec.scoring.features.base import ItemFeatureExtractor
from kinrec.scoring.stages import StageContext, register_stage
from kinrec.scoring.time_decay import compute_ages, compute_log_demand
from kinrec.utils.arrays import FloatArray


@register_stage
@dataclass(frozen=True)
class TrendFeatures(ItemFeatureExtractor):
    """Ages and lifetimes are fractions of all the domain's interactions."""

    name: ClassVar[str] = "trend_features"

    #: By feature, the age at which a user counts 1/e.
    mean_lifetimes: dict[str, float] = field(
        default_factory=lambda: {"short-term demand": 0.01, "medium-term demand": 0.04, "long-term demand": 0.15}
    )
    #: Added to a demand, and to an age, before its logarithm.
    demand_offset: float = 0.3
    age_offset: float = 0.01

    def adapt_to_data(self, context: StageContext) -> Self | None:
        return self if context.interactions.timestamps else None

    def compute_item_features(self, context: StageContext, domain: int) -> dict[str, FloatArray]:
        matrix = context.interactions.domains[domain]
        ages = compute_ages(context.interactions.timestamps.get(domain, np.zeros(matrix.nnz)))
        features = {
            name: compute_log_demand(matrix, ages, mean_lifetime, self.demand_offset)
            for name, mean_lifetime in self.mean_lifetimes.items()
        }
        max_ages, min_ages = np.zeros(matrix.shape[1]), np.ones(matrix.shape[1])
        np.maximum.at(max_ages, matrix.indices, ages)
        np.minimum.at(min_ages, matrix.indices, ages)
        features |= {"age": np.log(max_ages + self.age_offset), "idle time": np.log(min_ages + self.age_offset)}
        return {f"weights and times: {name}": values for name, values in features.items()}
