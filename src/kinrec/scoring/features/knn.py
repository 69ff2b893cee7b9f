"""Features from similar users, similar items and the social graph."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from kinrec.kernels.knn import OUTPUT_NAMES
from kinrec.scoring.batches import CandidateBatch, Features
from kinrec.scoring.candidates.knn import KNNCandidates
from kinrec.scoring.features.base import FeatureExtractor, get_feature_group, list_unavailable_groups
from kinrec.scoring.stages import StageContext, register_stage

#: For each feature that is a log-normalized sum, the kernel output that it comes from.
SUM_FEATURES = {
    "user knn: score": "user_score",
    "user knn: similarity sum": "similarity_sum",
    "user knn: cubed similarity sum": "cubed_similarity_sum",
    "user knn: random walk": "random_walk_sum",
    "user knn: residual similarity sum": "residual_similarity_sum",
    "item knn: score": "item_score",
    "item knn: squared similarity sum": "squared_item_score",
    "item knn: residual score": "residual_item_score",
    "knn: score": "score",
    "friends: common neighbor sum": "common_neighbor_sum",
    "friends: neighbor sum": "neighbor_sum",
    "friends: similar neighbor sum": "similar_neighbor_sum",
    "friends: followee sum": "followee_count",
    "other domains: user similarity sum": "other_domain_sum",
    "weights and times: decayed item score": "decayed_item_score",
    "weights and times: decayed user sum": "decayed_similarity_sum",
    "weights and times: decayed neighbor sum": "decayed_neighbor_sum",
}


@register_stage
@dataclass(frozen=True)
class KNNFeatures(FeatureExtractor):
    name: ClassVar[str] = "knn_features"
    describes_repeats: ClassVar[bool] = False

    #: Added to a normalized sum before its logarithm.
    log_offset: float = 0.1
    skipped_groups: tuple[str, ...] = ()

    def adapt_to_data(self, context: StageContext) -> Self:
        return replace(self, skipped_groups=list_unavailable_groups(context.interactions))

    def extract_features(self, batch: CandidateBatch) -> Features:
        outputs = batch.users.get_stage(KNNCandidates).get_outputs(batch)
        sums = batch.normalize_log(self.name, outputs[list(self._output_indices.values())], self.log_offset)
        features = dict(zip(self._output_indices, sums, strict=True))
        features["item knn: max similarity"] = outputs[OUTPUT_NAMES.index("max_item_similarity")]
        if "friends" not in self.skipped_groups:
            features["friends: followee count"] = np.log1p(outputs[OUTPUT_NAMES.index("followee_count")])
        return features

    @cached_property
    def _output_indices(self) -> dict[str, int]:
        return {
            name: OUTPUT_NAMES.index(output_name)
            for name, output_name in SUM_FEATURES.items()
            if get_feature_group(name) not in self.skipped_groups
        }
