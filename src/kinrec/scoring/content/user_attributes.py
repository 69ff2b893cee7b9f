"""The stage that personalizes by the users' attributes, which is all that is known of a user without events."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from kinrec.data.updates import DatasetUpdate
from kinrec.kernels.dense import compute_partial_dot_products
from kinrec.kernels.runtime import single_threaded_blas
from kinrec.scoring.batches import CandidateBatch, Features, UserContext
from kinrec.scoring.candidates.base import CandidateGenerator
from kinrec.scoring.content.adoptions import Adoptions, get_adoptions
from kinrec.scoring.content.coherence import MIN_COHERENCE, measure_coherence
from kinrec.scoring.content.encoder import ContentEncoder
from kinrec.scoring.content.regression import compute_item_basis, fit_ridge, normalize_interactions
from kinrec.scoring.factors import Factors
from kinrec.scoring.features.base import FeatureExtractor
from kinrec.scoring.reranking.base import Reranker
from kinrec.scoring.stages import StageContext, declare_fitted_field, register_stage
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    count_row_entries,
    create_empty_matrix,
    hstack_matrices,
    replace_values,
    take_rows,
)
from kinrec.utils.type_tags import register_persistent_type

EMBEDDING_DIM, RIDGE = 48, 30.0
#: The age at which a pair counts 1/e.
MEAN_LIFETIME = 0.3


@register_persistent_type("content.segment_model")
@dataclass(frozen=True)
class SegmentModel:
    """A low-rank regression of a user's row of interactions on the user's attributes."""

    #: Maps an attribute vector to a user embedding, with shape (columns, dim).
    coefficients: FloatArray
    #: Its bias is the mean row, and a dot product is a user's deviation from it. It stores no user embeddings.
    factors: Factors
    #: Added to an item's mean before a deviation is divided by it, as the deviations of rare items are mostly noise.
    smoothing: float

    @classmethod
    def from_adoptions(cls, adoptions: Adoptions, user_vectors: SparseMatrix) -> Self:
        matrix = normalize_interactions(replace_values(adoptions.matrix, np.exp(-adoptions.ages / MEAN_LIFETIME)))
        basis, user_weights = (
            compute_item_basis(matrix, EMBEDDING_DIM)[0],
            np.sign(count_row_entries(matrix), dtype=float),
        )
        coefficients = fit_ridge(user_vectors, matrix @ basis, user_weights, RIDGE)
        mean_row = np.asarray(matrix.sum(axis=0) / user_weights.sum(), np.float32)
        factors = Factors(np.empty((0, basis.shape[1]), np.float32), basis, mean_row)
        return cls(coefficients, factors, float(np.average(mean_row, weights=mean_row)))


@register_stage
@dataclass(frozen=True)
class UserAttributeStage(CandidateGenerator, FeatureExtractor, Reranker):
    """It uses only the attributes that are related to behavior, and is left out if there are none."""

    name: ClassVar[str] = "user_attributes"
    applies_filters: ClassVar[bool] = True
    describes_repeats: ClassVar[bool] = False

    candidate_fraction: float = 0.08
    #: A predicted value is at least this fraction of the mean.
    min_ratio: float = 0.1
    encoder: ContentEncoder = field(default=ContentEncoder(()), repr=False)
    #: A row for each user.
    vectors: SparseMatrix = field(default_factory=lambda: create_empty_matrix(0, 0), repr=False)
    #: By domain index, for the domains with pairs.
    models: dict[int, SegmentModel] = declare_fitted_field()

    def adapt_to_data(self, context: StageContext) -> Self | None:
        table = context.interactions.attributes.users
        if table is None or not (encoder := ContentEncoder.from_table(table)).blocks:
            return None
        item_users, vectors = hstack_matrices(context.interactions.domains).T.tocsr(), encoder.encode(table)
        coherence = measure_coherence(item_users, vectors, encoder, np.random.default_rng(context.seed))
        if not len(block_indices := np.flatnonzero(coherence >= MIN_COHERENCE)):
            return None
        encoder, vectors = encoder.select_blocks(block_indices, vectors)
        return replace(self, encoder=encoder, vectors=vectors)

    def fit(self, context: StageContext) -> Self:
        with single_threaded_blas:
            models = {
                domain: SegmentModel.from_adoptions(get_adoptions(context, domain), self.vectors)
                for domain, matrix in enumerate(context.interactions.domains)
                if matrix.nnz
            }
        return replace(self, models=models)

    def update(self, context: StageContext, update: DatasetUpdate) -> Self:
        table = context.interactions.attributes.users
        assert table is not None
        encoder, vectors = self.encoder.update(
            self.vectors, update.old_indices[-1], update.before.attributes.users, table
        )
        return replace(self, encoder=encoder, vectors=vectors).fit(context)

    def build_indexes(self, domain: int) -> None:
        _ = domain in self.models and self.models[domain].factors.index

    def scores_user_features(self) -> bool:
        return True

    def get_candidate_fraction(self, domain: int) -> float:
        return self.candidate_fraction if domain in self.models else 0

    def generate_candidates(self, users: UserContext, allowed_mask: BoolArray | None, count: int) -> IntArray:
        factors = self.models[users.domain].factors
        return factors.select_top_k(self._get_user_embeddings(users), users.query, allowed_mask, count)[0]

    def extract_features(self, batch: CandidateBatch) -> Features:
        history_lengths = count_row_entries(batch.users.history)[:, None].astype(np.float32)
        lifts = self._compute_lifts(batch.users, batch.items) * (history_lengths > 0)
        return {"user features: lift": lifts, "user features: lift per history item": lifts / (1 + history_lengths)}

    def rerank_items(self, users: UserContext, items: IntArray, scores: FloatArray) -> FloatArray:
        """Apply the lift directly for users without a history, of whom the ranker may have had no examples."""
        is_new = count_row_entries(users.history) == 0
        return scores + self._compute_lifts(users, items) * is_new[:, None] if is_new.any() else scores

    def _compute_lifts(self, users: UserContext, items: IntArray) -> FloatArray:
        """Return the log of the predicted interactions over their mean, with the shape of `items`."""
        if users.domain not in self.models:
            return np.zeros(items.shape, np.float32)
        embeddings, model = self._get_user_embeddings(users), self.models[users.domain]
        factors = model.factors
        [deviations] = compute_partial_dot_products(embeddings, factors.items, items, np.array([embeddings.shape[1]]))
        ratios = 1 + deviations / (factors.bias[items] + np.float32(model.smoothing))
        return np.asarray(np.log(np.maximum(ratios, np.float32(self.min_ratio))))

    def _get_user_embeddings(self, users: UserContext) -> FloatArray:
        return np.asarray(take_rows(self.vectors, users.query.users) @ self.models[users.domain].coefficients)
