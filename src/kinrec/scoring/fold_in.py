"""Fold-in: user embeddings from fresh interactions, with all other parameters held fixed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import compress

import numpy as np

from kinrec.data.interactions import SOCIAL_GRAPH_INDEX, InteractionMatrices, normalize_weights
from kinrec.kernels.dense import apply_affine_layer
from kinrec.kernels.least_squares import FOLD_IN_CG_STEPS, LeastSquaresProblem, solve_fold_in
from kinrec.kernels.runtime import map_index_blocks
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    count_row_entries,
    drop_empty_columns,
    hstack_matrices,
    normalize_rows,
    replace_values,
    take_rows,
)
from kinrec.utils.type_tags import register_persistent_type

BLOCK_USERS = 512


class FoldIn(ABC):
    def compute_embeddings(self, users: IntArray, histories: InteractionMatrices, threads: int) -> FloatArray:
        """Return an embedding for each row of `histories`, independent of the other rows, with shape (users, dim).

        `users` has each row's index in the training data, or UNKNOWN_INDEX.
        """
        if len(users) <= BLOCK_USERS:
            return self.compute_block(users, histories)

        def fold_in_block(row_indices: IntArray) -> FloatArray:
            return self.compute_block(users[row_indices], histories.take_users(row_indices))

        return np.concatenate(map_index_blocks(fold_in_block, len(users), BLOCK_USERS, threads))

    @abstractmethod
    def compute_block(self, users: IntArray, histories: InteractionMatrices) -> FloatArray:
        """As `compute_embeddings`, for at most BLOCK_USERS users on one thread."""


@register_persistent_type("relation_loss_terms")
@dataclass(frozen=True)
class RelationLossTerms:
    """One relation's terms in the iALS loss of a user."""

    #: A domain index, or SOCIAL_GRAPH_INDEX.
    relation: int
    #: Shape (columns, dim).
    embeddings: FloatArray
    #: `embeddings.T @ embeddings`.
    gram: FloatArray
    #: The confidence of an entry with normalized weight 1, with shape (columns,).
    confidence: FloatArray
    #: The weight of this relation in the loss.
    weight: float

    def get_entries(self, histories: InteractionMatrices) -> SparseMatrix:
        if self.relation == SOCIAL_GRAPH_INDEX:
            return histories.undirected_neighbors
        return normalize_weights(histories.domains[self.relation])


@register_persistent_type("least_squares_fold_in")
@dataclass(frozen=True)
class LeastSquaresFoldIn(FoldIn):
    """The user half-step of iALS, solved from zero."""

    relation_terms: tuple[RelationLossTerms, ...]
    #: The index of the domain that the embeddings score, or SOCIAL_GRAPH_INDEX.
    domain: int
    #: A user with n interactions has the L2 penalty `ridge * n ** ridge_power`.
    ridge: float
    ridge_power: float
    #: If set, it is added as a prior to the embeddings of users without interactions in `domain`. Shape (dim,).
    mean_user_embedding: FloatArray | None
    #: The number of conjugate-gradient steps.
    step_count: int = FOLD_IN_CG_STEPS

    def compute_block(self, users: IntArray, histories: InteractionMatrices) -> FloatArray:
        matrices = [terms.get_entries(histories) for terms in self.relation_terms]
        is_social = self.domain == SOCIAL_GRAPH_INDEX
        is_cold = (
            count_row_entries(histories.undirected_neighbors if is_social else histories.domains[self.domain]) == 0
        )
        problem, column_embeddings, column_scales = self._build_problem(matrices)
        embeddings = problem.embeddings
        for pattern, rows in _group_by_observed_relations(matrices, is_cold):
            gram = sum(terms.weight * terms.gram for terms in compress(self.relation_terms, pattern))
            confidence = problem.confidence if len(rows) == len(users) else take_rows(problem.confidence, rows)
            subproblem = LeastSquaresProblem(confidence, problem.scale[rows], problem.ridge[rows], embeddings[rows])
            embeddings[rows] = solve_fold_in(
                subproblem, column_embeddings, column_scales, np.asarray(gram), self.step_count
            )
        if self.mean_user_embedding is not None and is_cold.any():
            embeddings[is_cold] = self._add_mean_embedding(embeddings[is_cold], self.mean_user_embedding)
        return embeddings

    def _add_mean_embedding(self, embeddings: FloatArray, mean_embedding: FloatArray) -> FloatArray:
        """Other relations are a weak signal, so add `mean_embedding`, scaled to give scores of equal magnitude."""
        [gram] = (terms.gram for terms in self.relation_terms if terms.relation == self.domain)
        stacked = np.vstack([embeddings, mean_embedding])
        squared_norms = np.einsum("uf,uf->u", apply_affine_layer(stacked, np.pad(gram, [(0, 1), (0, 0)])), stacked)
        scales = np.sqrt(np.abs(squared_norms[:-1, None] / (squared_norms[-1] + 1e-20)))
        return np.asarray(embeddings + mean_embedding * scales)

    def _build_problem(self, matrices: list[SparseMatrix]) -> tuple[LeastSquaresProblem, FloatArray, FloatArray]:
        """Return the users' side over the non-empty columns of `matrices`, and those columns' embeddings and scales."""
        user_count, dim = matrices[0].shape[0], self.relation_terms[0].embeddings.shape[1]
        confidences, column_scales, column_embeddings, interaction_counts = [], [], [], np.zeros(user_count)
        for terms, matrix in zip(self.relation_terms, matrices, strict=True):
            entries, columns = drop_empty_columns(matrix)
            confidences.append(replace_values(entries, entries.data * terms.confidence[columns][entries.indices]))
            column_scales.append(np.full(len(columns), terms.weight**0.5, np.float32))
            column_embeddings.append(terms.embeddings[columns] * column_scales[-1][:, None])
            interaction_counts += count_row_entries(entries) * (terms.relation != SOCIAL_GRAPH_INDEX)
        ridge = (self.ridge * np.maximum(interaction_counts, 1) ** self.ridge_power).astype(np.float32)
        embeddings = np.zeros((user_count, dim), np.float32)
        problem = LeastSquaresProblem(hstack_matrices(confidences), np.ones(user_count, np.float32), ridge, embeddings)
        return problem, np.concatenate(column_embeddings), np.concatenate(column_scales)


@register_persistent_type("projected_fold_in")
@dataclass(frozen=True)
class ProjectedFoldIn(FoldIn):
    """A normalized least-squares embedding, mapped into another model's embedding space."""

    least_squares: LeastSquaresFoldIn
    #: An affine map of shape (least-squares dim + 1, dim), whose last row is the bias.
    projection: FloatArray

    def compute_block(self, users: IntArray, histories: InteractionMatrices) -> FloatArray:
        return apply_affine_layer(normalize_rows(self.least_squares.compute_block(users, histories)), self.projection)


@register_persistent_type("encoder_weights")
@dataclass(frozen=True)
class EncoderWeights:
    """One relation's encoder: G of CAL's equation 12."""

    #: The first layer, with shape (columns, dim).
    column_embeddings: FloatArray
    #: If set, the first layer's output is rescaled to this norm.
    norm: float | None
    bias: FloatArray
    #: The second layer, with shape (dim + 1, dim). Its last row is the bias.
    layer: FloatArray
    #: "relu" or "tanh".
    activation: str


@register_persistent_type("encoder_fold_in")
@dataclass(frozen=True)
class EncoderFoldIn(FoldIn):
    """CAL's code for one domain, passed through that domain's hidden decoder layer."""

    domain: int
    #: One for each of `InteractionMatrices.relations`.
    encoders: tuple[EncoderWeights, ...]
    user_embeddings: FloatArray
    #: An unknown user has no embedding. Their mean code times this scale is used instead.
    cold_start_scale: float
    #: Shape (dim + 1, dim). The last row is the bias.
    decoder: FloatArray
    residual: bool

    def compute_block(self, users: IntArray, histories: InteractionMatrices) -> FloatArray:
        has_entries = np.array([count_row_entries(matrix) > 0 for matrix in histories.relations])[:, :, None]
        codes = np.array([self._encode(*pair) for pair in zip(self.encoders, histories.relations, strict=True)])
        codes = codes * has_entries
        mean_code = sum(codes) / np.maximum(has_entries.sum(axis=0), 1).astype(np.float32)
        embeddings = np.where(users[:, None] < 0, self.cold_start_scale * mean_code, self.user_embeddings[users])
        code = np.where(has_entries[self.domain], codes[self.domain], mean_code) + embeddings
        return np.asarray(np.tanh(apply_affine_layer(code, self.decoder)) + self.residual * code)

    def _encode(self, encoder: EncoderWeights, matrix: SparseMatrix) -> FloatArray:
        hidden = _sum_columns(matrix, encoder.column_embeddings)
        if encoder.norm:
            hidden = encoder.norm * normalize_rows(hidden)
        inputs = hidden + encoder.bias
        activations = np.tanh(inputs) if encoder.activation == "tanh" else np.maximum(inputs, 0)
        output = apply_affine_layer(activations, encoder.layer)
        return np.asarray(output + self.residual * hidden)


@register_persistent_type("pooled_fold_in")
@dataclass(frozen=True)
class PooledFoldIn(FoldIn):
    """The weighted sum of the embeddings of a user's columns in all relations, scaled to a fixed norm."""

    #: For each of `InteractionMatrices.relations`, a table of shape (columns, dim).
    column_embeddings: tuple[FloatArray, ...]
    #: Shape (relations,).
    relation_weights: FloatArray
    norm: float

    def compute_block(self, users: IntArray, histories: InteractionMatrices) -> FloatArray:
        relations = zip(self.relation_weights, histories.relations, self.column_embeddings, strict=True)
        sums = np.sum([weight * _sum_columns(matrix, table) for weight, matrix, table in relations], axis=0)
        return np.float32(self.norm) * normalize_rows(sums)


@register_persistent_type("concatenated_fold_in")
@dataclass(frozen=True)
class ConcatenatedFoldIn(FoldIn):
    """The embeddings of several models, concatenated."""

    parts: tuple[FoldIn, ...]

    def compute_block(self, users: IntArray, histories: InteractionMatrices) -> FloatArray:
        return np.hstack([part.compute_block(users, histories) for part in self.parts])


def _group_by_observed_relations(matrices: list[SparseMatrix], is_cold: BoolArray) -> list[tuple[BoolArray, IntArray]]:
    """Return each non-empty mask of the relations that count in a user's loss, with the rows of those users.

    For a cold-start user, an empty relation is missing data. As negative feedback, it would cancel the very factors
    that score the domain.
    """
    if not is_cold.any():
        return [(np.ones(len(matrices), bool), np.arange(len(is_cold)))]
    is_observed = np.array([count_row_entries(matrix) > 0 for matrix in matrices]) | ~is_cold
    patterns, indices = np.unique(is_observed, axis=1, return_inverse=True)
    return [(pattern, np.flatnonzero(indices.ravel() == i)) for i, pattern in enumerate(patterns.T) if pattern.any()]


def _sum_columns(matrix: SparseMatrix, column_embeddings: FloatArray) -> FloatArray:
    """Return the unweighted sum of the embeddings of each row's columns, with shape (rows, dim)."""
    return np.asarray(replace_values(matrix, np.ones(matrix.nnz, np.float32)) @ column_embeddings)
