"""Features from the cosines between a candidate's iALS embedding and those of the user's items."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from kinrec.kernels.dense import compute_history_similarities
from kinrec.kernels.runtime import CsrArrays
from kinrec.scoring.batches import CandidateBatch, Features
from kinrec.scoring.candidates.ials import IALSCandidates
from kinrec.scoring.features.base import FeatureExtractor, list_unavailable_groups
from kinrec.scoring.stages import StageContext, register_stage
from kinrec.utils.arrays import FloatArray, drop_empty_columns, hstack_matrices


@register_stage
@dataclass(frozen=True)
class HistorySimilarityFeatures(FeatureExtractor):
    name: ClassVar[str] = "history_similarity"
    describes_repeats: ClassVar[bool] = False

    #: Added to a normalized sum before its logarithm.
    log_offset: float = 0.1
    #: A longer history is subsampled at a constant stride.
    max_history_length: int = 256
    skipped_groups: tuple[str, ...] = ()

    def adapt_to_data(self, context: StageContext) -> Self:
        return replace(self, skipped_groups=list_unavailable_groups(context.interactions))

    def extract_features(self, batch: CandidateBatch) -> Features:
        users, ials = batch.users, batch.users.get_stage(IALSCandidates)
        embeddings, history = ials.get_factors(users.domain).items, CsrArrays.from_matrix(users.history)
        outputs = compute_history_similarities(
            batch.items, embeddings, history, ials.get_residual_weights(users), embeddings, self.max_history_length
        )
        squares, fourth_powers, decayed_squares, residual_squares = self._log_normalize(batch, "domain", outputs[1:])
        features = {
            "item knn: max cosine": outputs[0],
            "item knn: squared cosine sum": squares,
            "item knn: fourth-power cosine sum": fourth_powers,
            "item knn: residual cosine sum": residual_squares,
        }
        if "weights and times" not in self.skipped_groups:
            features["weights and times: decayed cosine sum"] = decayed_squares
        if "other domains" not in self.skipped_groups:
            features |= self._extract_cross_domain_features(batch, ials)
        return features

    def _extract_cross_domain_features(self, batch: CandidateBatch, ials: IALSCandidates) -> Features:
        users, matrices, history_embeddings = batch.users, [], []
        other_domains = [domain for domain in range(len(users.histories.domains)) if domain != users.domain]
        for domain in [i for i in other_domains if users.histories.domains[i].nnz] or other_domains[:1]:
            compact_matrix, item_indices = drop_empty_columns(users.histories.domains[domain])
            matrices.append(compact_matrix)
            history_embeddings.append(ials.get_factors(domain).items[item_indices])
        history, embeddings = CsrArrays.from_matrix(hstack_matrices(matrices)), ials.get_factors(users.domain).items
        outputs = compute_history_similarities(
            batch.items, embeddings, history, history.data, np.concatenate(history_embeddings), self.max_history_length
        )
        squares, fourth_powers = self._log_normalize(batch, "other domains", outputs[1:3])
        return {
            "other domains: max cosine": outputs[0],
            "other domains: squared cosine sum": squares,
            "other domains: fourth-power cosine sum": fourth_powers,
        }

    def _log_normalize(self, batch: CandidateBatch, key: str, sums: FloatArray) -> FloatArray:
        return batch.normalize_log(f"{self.name}: {key}", sums, self.log_offset)
