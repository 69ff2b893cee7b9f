"""Time-decayed factors: a truncated SVD in which recent events count most, matched against the user's profiles."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from kinrec.data.updates import DatasetUpdate
from kinrec.kernels.dense import compute_partial_dot_products, sum_weighted_rows
from kinrec.kernels.event_sequences import PROFILE_NAMES
from kinrec.scoring.batches import CandidateBatch, Features
from kinrec.scoring.features.base import FeatureExtractor
from kinrec.scoring.sequences.timeline import Timeline, TrainingEvents
from kinrec.scoring.stages import StageContext, declare_fitted_field, register_stage
from kinrec.utils.arrays import (
    FloatArray,
    compute_row_norms,
    count_row_entries,
    get_row_indices,
    normalize_rows,
    replace_values,
    take_rows,
)


@register_stage
@dataclass(frozen=True)
class RecentFactorFeatures(FeatureExtractor):
    """The cosine between an item's embedding and the mean embedding of a profile."""

    name: ClassVar[str] = "recent_factors"

    dim: int = 48
    #: In periods.
    half_life: float = 2.0
    iterations: int = 3
    profile_names: tuple[str, ...] = ("session", "recent steps", "all")
    #: Per domain, unit vectors with shape (items, dim).
    embeddings: tuple[FloatArray, ...] = declare_fitted_field()

    def fit(self, context: StageContext) -> Self:
        timeline, domains = context.get_stage(Timeline), range(len(context.interactions.domains))
        embeddings = (self._compute_factors(timeline.get_training_events(context, i), context.seed) for i in domains)
        return replace(self, embeddings=tuple(embeddings))

    def update(self, context: StageContext, update: DatasetUpdate) -> Self:
        if update.has_new_events:
            return self.fit(context)
        embeddings = (update.reindex_table(table, domain) for domain, table in enumerate(self.embeddings))
        return replace(self, embeddings=tuple(embeddings))

    def extract_features(self, batch: CandidateBatch) -> Features:
        users, embeddings = batch.users, self.embeddings[batch.users.domain]
        profiles = users.get_stage(Timeline).get_profiles(users)
        weights = profiles.data.take([PROFILE_NAMES.index(name) for name in self.profile_names], axis=1)
        sums, totals = sum_weighted_rows(profiles.replace_values(weights), embeddings)
        means, features, ranks = sums / (totals + np.float32(1e-9)), {}, np.array([self.dim])
        norms = compute_row_norms(means.reshape(-1, self.dim)).reshape(totals.shape) + np.float32(1e-9)
        for name, mean_embeddings, mean_norms in zip(self.profile_names, means, norms, strict=True):
            [products] = compute_partial_dot_products(mean_embeddings, embeddings, batch.items, ranks)
            features[f"{self.name}: {name}"] = products / mean_norms
            if name == "session":
                # High only if the session's items agree with each other, as three clicks in one category do.
                features[f"{self.name}: session agreement"] = np.maximum(products, 0) ** 2
        return features

    def _compute_factors(self, training: TrainingEvents, seed: int) -> FloatArray:
        """Run a subspace iteration on the degree-normalized matrix of the users with several items."""
        matrix = training.sequences.build_group_matrix(training.sequences.rows, training.compute_decay(self.half_life))
        matrix = take_rows(matrix, np.flatnonzero(count_row_entries(matrix) > 1))
        row_sums, column_sums = (matrix.sum(axis=axis) + 1 for axis in (1, 0))
        scales = row_sums[get_row_indices(matrix)] ** -0.5 * column_sums[matrix.indices] ** -0.3
        matrix = replace_values(matrix, matrix.data * scales)
        embeddings = matrix.T @ np.random.default_rng(seed).standard_normal((matrix.shape[0], self.dim), np.float32)
        for _ in range(self.iterations):
            embeddings = matrix.T @ (matrix @ embeddings)
            eigenvalues, eigenvectors = np.linalg.eigh((embeddings.T @ embeddings).astype(np.float64))
            whitening = eigenvectors / np.sqrt(np.abs(eigenvalues) + 1e-6 * eigenvalues.max() + 1e-20)
            embeddings = embeddings @ whitening.astype(np.float32)
        return normalize_rows(embeddings)
