"""What one domain's interactions say about its items' attributes, and the features that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from kinrec.kernels.affinity import compute_block_products
from kinrec.kernels.dense import compute_partial_dot_products, sum_weighted_rows
from kinrec.kernels.runtime import CsrArrays
from kinrec.scoring.content.adoptions import Adoptions
from kinrec.scoring.content.blocks import VectorBlock
from kinrec.scoring.content.encoder import ContentEncoder
from kinrec.scoring.content.regression import compute_item_basis, fit_ridge, normalize_interactions
from kinrec.utils.arrays import (
    FloatArray,
    IntArray,
    SparseMatrix,
    count_column_entries,
    normalize_rows,
    replace_values,
)
from kinrec.utils.type_tags import register_persistent_type

#: The ages at which a pair counts 1/e, in the trend and in the embeddings.
TREND_LIFETIME, EMBEDDING_LIFETIME = 0.03, 2.0
#: An item's launch demand is its number of users within this age of its first. Recent launches weigh most.
LAUNCH_DURATION, LAUNCH_LIFETIME = 0.05, 0.15
EMBEDDING_DIM = 48
DEMAND_RIDGE, EMBEDDING_RIDGE = 3.0, 5.0


class Affinities(NamedTuple):
    """Between users and items. The first three have shape (blocks, users, candidates)."""

    #: The log of the user's mean similarity to the item, over that of all users.
    lifts: FloatArray
    #: The cosine to the user's profile, and to the profile of their latest few events.
    cosines: FloatArray
    recent_cosines: FloatArray
    #: Between the user's embedding and the item embedding that its attributes predict, with shape (users, candidates).
    embedding_scores: FloatArray


@register_persistent_type("content.item_content")
@dataclass(frozen=True)
class ItemContent:
    """Every value of an item is a function of its attributes, so an item without events has them all."""

    encoder: ContentEncoder
    vectors: SparseMatrix
    #: The mean similarity to the items of all pairs, plus a floor, with shape (blocks, items).
    mean_similarities: FloatArray
    #: The log of the mean similarity to the items of the latest pairs, with shape (blocks, items).
    trends: FloatArray
    #: The mean log demand of the items that share the block's tokens, with shape (blocks, items).
    block_demands: FloatArray
    #: The log of the current demand and of the launch demand, as predicted from all blocks, with shape (2, items).
    predicted_demands: FloatArray
    #: Shape (items, dim).
    predicted_embeddings: FloatArray
    #: What each item adds to a user's embedding: its singular vector, or else a prediction, times the singular values.
    history_embeddings: FloatArray
    #: The two profiles weight a history by these powers of its time-decayed weights.
    weight_exponents: tuple[float, float] = (0.4, 2.0)
    #: A lift is shrunk toward 0 as if the history had this much more weight on average items.
    lift_prior_weight: float = 2.0

    @classmethod
    def from_adoptions(cls, adoptions: Adoptions, encoder: ContentEncoder, vectors: SparseMatrix) -> Self:
        def compute_mean_similarities(pair_weights: FloatArray, relative_floor: float) -> FloatArray:
            item_weights = adoptions.sum_by_item(pair_weights)
            similarities = encoder.sum_blocks(vectors, item_weights @ vectors / item_weights.sum())
            floors = relative_floor * np.abs(similarities[:, adoptions.has_users]).mean(axis=1) + min_floors
            return np.asarray(np.maximum(similarities, 0) + floors[:, None], np.float32)

        # Dense vectors are centered, so their mean similarity is near 0.
        min_floors = np.array([0.1 if isinstance(block, VectorBlock) else 1e-6 for block in encoder.blocks])
        return cls(
            encoder,
            vectors,
            compute_mean_similarities(np.ones(adoptions.matrix.nnz), 0.3),
            np.log(compute_mean_similarities(np.exp(-adoptions.ages / TREND_LIFETIME), 0.1)),
            *_predict_demands(adoptions, encoder, vectors),
            *_predict_embeddings(adoptions, vectors),
        )

    @cached_property
    def vector_arrays(self) -> CsrArrays:
        return CsrArrays.from_matrix(self.vectors)

    def compute_affinities(
        self, history: SparseMatrix, items: IntArray, ablated_column: str | None = None
    ) -> Affinities:
        """`history` has time-decayed weights. Every user gets the mean affinity to the attribute `ablated_column`."""
        weights = history.data[:, None] ** np.array(self.weight_exponents, np.float32)
        histories = CsrArrays.from_matrix(history).replace_values(weights)
        products, norms = compute_block_products(histories, self.vector_arrays, self.encoder.block_indices, items)
        embedding_sums, totals = sum_weighted_rows(histories, self.history_embeddings)
        baselines = self.mean_similarities.take(items, axis=1)
        for index, block in enumerate(self.encoder.blocks):
            if block.column == ablated_column:
                products[:, index] = totals * baselines[index]
        prior_weight = np.float32(self.lift_prior_weight)
        lifts = np.log((np.maximum(products[0], 0) / baselines + prior_weight) / (totals[0] + prior_weight))
        cosines, recent_cosines = np.divide(products, norms, out=np.zeros_like(products), where=norms > 0)
        user_embeddings = normalize_rows(embedding_sums[0])
        [embedding_scores] = compute_partial_dot_products(
            user_embeddings, self.predicted_embeddings, items, np.array([user_embeddings.shape[1]])
        )
        return Affinities(lifts, cosines, recent_cosines, embedding_scores)


def _predict_demands(
    adoptions: Adoptions, encoder: ContentEncoder, vectors: SparseMatrix
) -> tuple[FloatArray, FloatArray]:
    """Return `block_demands` and `predicted_demands`."""
    item_weights, item_ages = adoptions.has_users.astype(np.float64), adoptions.item_ages
    demands = np.log1p(adoptions.compute_demands())
    is_at_launch = item_ages[adoptions.matrix.indices] - adoptions.ages < LAUNCH_DURATION
    launch_demands = np.log1p(adoptions.sum_by_item(is_at_launch))
    deviations = item_weights * (demands - demands[adoptions.has_users].mean())
    block_demands = encoder.sum_blocks(vectors, deviations @ vectors / (item_weights @ abs(vectors) + DEMAND_RIDGE))
    regressions = (demands, item_weights), (launch_demands, item_weights * np.exp(-item_ages / LAUNCH_LIFETIME))
    coefficients = np.hstack(
        [fit_ridge(vectors, target[:, None], weights, DEMAND_RIDGE) for target, weights in regressions]
    )
    return block_demands, np.ascontiguousarray((vectors @ coefficients).T)


def _predict_embeddings(adoptions: Adoptions, vectors: SparseMatrix) -> tuple[FloatArray, FloatArray]:
    """Return `predicted_embeddings` and `history_embeddings`."""
    matrix = normalize_interactions(replace_values(adoptions.matrix, np.exp(-adoptions.ages / EMBEDDING_LIFETIME)))
    basis, singular_values = compute_item_basis(matrix, EMBEDDING_DIM)
    directions, has_embedding = normalize_rows(basis), np.asarray(basis.any(axis=1))
    item_weights = np.log1p(count_column_entries(matrix)) * has_embedding
    mean_direction = np.average(directions, axis=0, weights=item_weights).astype(np.float32)
    predictions = vectors @ fit_ridge(vectors, directions, item_weights, EMBEDDING_RIDGE) + mean_direction
    typical_norm = np.median(np.linalg.norm(basis[has_embedding], axis=1))
    return predictions, np.where(has_embedding[:, None], basis, typical_norm * predictions) * singular_values
