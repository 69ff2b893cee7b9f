"""The interfaces of a feature extractor."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.scoring.batches import CandidateBatch, Features
from kinrec.scoring.stages import Stage, StageContext, declare_fitted_field
from kinrec.utils.arrays import FloatArray


@dataclass(frozen=True)
class FeatureExtractor(Stage, ABC):
    """Computes named inputs of the ranker."""

    #: Whether the fit drops this extractor if the feature group of its own `name` shows no gain on held-out data.
    is_optional: ClassVar[bool] = False
    #: Whether it runs for items that are new to the user, and for those in the user's history.
    describes_new_items: ClassVar[bool] = True
    describes_repeats: ClassVar[bool] = True

    @abstractmethod
    def extract_features(self, batch: CandidateBatch) -> Features:
        """Return finite values for `batch.items`, under the same names in every domain and fold.

        An item's values must not depend on the other items of `batch`, except through `batch.normalize`.
        """


@dataclass(frozen=True)
class ItemFeatureExtractor(FeatureExtractor):
    """Features that depend on the item alone, and are computed once by `fit`."""

    #: Per domain, by feature name, an array of shape (items,).
    item_features: tuple[dict[str, FloatArray], ...] = declare_fitted_field()

    @abstractmethod
    def compute_item_features(self, context: StageContext, domain: int) -> dict[str, FloatArray]:
        """Return, by feature name, an array of shape (items,)."""

    def fit(self, context: StageContext) -> Self:
        item_features = tuple(
            {name: values.astype(np.float32) for name, values in self.compute_item_features(context, domain).items()}
            for domain in range(len(context.interactions.domains))
        )
        return replace(self, item_features=item_features)

    def extract_features(self, batch: CandidateBatch) -> Features:
        items = batch.items.astype(np.intp)  # NumPy would convert the indices once for each feature.
        return {name: values[items] for name, values in self.item_features[batch.users.domain].items()}


def has_varying_weights(interactions: InteractionMatrices) -> bool:
    return any(matrix.data.min() < matrix.data.max() for matrix in interactions.domains)


def list_unavailable_groups(interactions: InteractionMatrices) -> tuple[str, ...]:
    """Return the feature groups that would be constant on `interactions`."""
    is_available = {
        "friends": interactions.social_graph is not None,
        "other domains": len(interactions.domains) > 1,
        "weights and times": bool(interactions.timestamps) or has_varying_weights(interactions),
    }
    return tuple(group for group in is_available if not is_available[group])


def get_feature_group(feature_name: str) -> str:
    return feature_name.partition(":")[0]
