"""Minimizing the iALS loss by alternating least squares."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from kinrec.data.interactions import SOCIAL_GRAPH_INDEX, InteractionMatrices
from kinrec.data.updates import DatasetUpdate
from kinrec.kernels.least_squares import LeastSquaresProblem, run_als_half_step
from kinrec.kernels.runtime import create_block_mapper
from kinrec.models.ials.joint import JointMatrix
from kinrec.models.ials.loss import IALSLoss
from kinrec.scoring import Factors, FactorScorer
from kinrec.scoring.fold_in import LeastSquaresFoldIn, RelationLossTerms
from kinrec.training.context import FitContext
from kinrec.utils.arrays import FloatArray, compute_tie_break_bias
from kinrec.utils.errors import KinrecError

#: Over-relaxation about halves the iterations needed, once the warm-up iterations have set the scale.
RELAXATION_FACTOR = 1.5
WARMUP_ITERATIONS = 2
#: The number of half steps that solve the user embeddings again for one domain.
DOMAIN_HALF_STEPS = 2


@dataclass(frozen=True)
class Factorization:
    """Both sides of a solved joint matrix, in the basis where the columns' Gram matrix is diagonal."""

    joint: JointMatrix
    loss: IALSLoss
    user_side: LeastSquaresProblem
    column_side: LeastSquaresProblem

    @property
    def users(self) -> FloatArray:
        """The user embeddings, with shape (users, factors)."""
        return self.user_side.embeddings

    @cached_property
    def items(self) -> tuple[FloatArray, ...]:
        """Per relation, the item embeddings, with shape (items, factors)."""
        embeddings = self.column_side.embeddings / self.column_side.scale[:, None]
        return tuple(embeddings[columns] for columns in self.joint.item_columns)

    def build_scorer(
        self, interactions: InteractionMatrices, other_domain_weight: float = 1.0, threads: int = 1
    ) -> FactorScorer:
        """Return a scorer for the fitted users only."""
        domains = []
        for domain_index, matrix in enumerate(interactions.domains):
            users = self._solve_domain_users(domain_index, other_domain_weight, threads)
            domains.append(Factors(users, self.items[domain_index], compute_tie_break_bias(matrix)))
        return FactorScorer(tuple(domains))

    def build_final_scorer(
        self, interactions: InteractionMatrices, other_domain_weight: float = 1.0, threads: int = 1
    ) -> FactorScorer:
        """Return a scorer that also folds in fresh interactions and predicts links."""
        relation_factors = [
            replace(factors, fold_in=self.build_fold_in(domain_index, other_domain_weight))
            for domain_index, factors in enumerate(
                self.build_scorer(interactions, other_domain_weight, threads).domains
            )
        ]
        if interactions.social_graph is not None:
            bias, fold_in = compute_tie_break_bias(interactions.social_graph), self.build_fold_in(SOCIAL_GRAPH_INDEX)
            relation_factors.append(Factors(self.users, self.items[SOCIAL_GRAPH_INDEX], bias, fold_in))
        return FactorScorer.from_relation_factors(relation_factors, len(interactions.domains))

    def build_fold_in(self, domain_index: int, other_domain_weight: float = 1.0) -> LeastSquaresFoldIn:
        """Return the map from a user's interactions to their embedding for `domain_index`."""
        loss, weights = self.loss, {domain_index: 1.0, SOCIAL_GRAPH_INDEX: self.loss.link_weight}
        relation_terms = tuple(
            replace(terms, weight=weights.get(terms.relation, other_domain_weight)) for terms in self._relation_terms
        )
        ridge = loss.ridge / self.joint.typical_user_degree**loss.user_ridge_power
        return LeastSquaresFoldIn(relation_terms, domain_index, ridge, loss.user_ridge_power, self.users.mean(axis=0))

    @cached_property
    def _relation_terms(self) -> list[RelationLossTerms]:
        confidences, relations = self.loss.compute_column_confidences(self.joint), self.joint.column_relations
        return [
            RelationLossTerms(int(relations[columns[0]]), items, items.T @ items, confidences[columns], weight=1.0)
            for items, columns in zip(self.items, self.joint.item_columns, strict=True)
        ]

    def _solve_domain_users(self, domain_index: int, other_domain_weight: float, threads: int) -> FloatArray:
        """Return the user embeddings for one domain, solved with the other domains' loss terms down-weighted."""
        if other_domain_weight == 1:
            return self.users
        has_full_weight = np.isin(self.joint.column_relations, (domain_index, SOCIAL_GRAPH_INDEX))
        scale = np.where(has_full_weight, 1, other_domain_weight**0.5).astype(np.float32)
        users, columns = replace(self.user_side, embeddings=self.users.copy()), self.column_side
        columns = replace(columns, scale=columns.scale * scale, embeddings=columns.embeddings * scale[:, None])
        with create_block_mapper(threads) as map_blocks:
            rotations = [run_als_half_step(users, columns, map_blocks) for _ in range(DOMAIN_HALF_STEPS)]
            return users.embeddings @ reduce(np.matmul, rotations).T


def factorize(joint: JointMatrix, loss: IALSLoss, factors: int, iterations: int, context: FitContext) -> Factorization:
    """Minimize `loss` from random user embeddings of dimension `factors`, seeded by `context.seed`."""
    rng = np.random.default_rng(context.seed)
    users, columns = _build_problems(joint, loss, (rng.random((joint.weights.shape[0], factors), np.float32) - 0.5) / 5)
    with create_block_mapper(context.threads) as map_blocks:
        for iteration in context.progress(range(iterations), "Factorizing", iterations):
            relaxation = RELAXATION_FACTOR if iteration >= WARMUP_ITERATIONS else 1.0
            for side, fixed_side in (columns, users), (users, columns):
                is_last = side is users and iteration == iterations - 1
                run_als_half_step(side, fixed_side, map_blocks, 1.0 if is_last else relaxation, context.workers)
                if not np.isfinite(side.embeddings.sum()):
                    raise KinrecError("iALS overflowed. Lower alpha, or raise regularization.")
    return Factorization(joint, loss, users, columns)


def update_factorization(
    previous: Factors, change: DatasetUpdate, joint: JointMatrix, loss: IALSLoss, threads: int
) -> Factorization:
    """Continue from `previous` for three half steps. Users come first, so that new items can learn from new users."""
    assert isinstance(previous.fold_in, LeastSquaresFoldIn)
    users, columns = _build_problems(joint, loss, change.reindex_table(previous.users))
    for column_indices, terms in zip(joint.item_columns, previous.fold_in.relation_terms, strict=True):
        columns.embeddings[column_indices] = change.reindex_table(terms.embeddings, terms.relation)
    columns.embeddings[:] *= columns.scale[:, None]
    with create_block_mapper(threads) as map_blocks:
        for side, fixed_side in (users, columns), (columns, users), (users, columns):
            run_als_half_step(side, fixed_side, map_blocks)
    return Factorization(joint, loss, users, columns)


def _build_problems(
    joint: JointMatrix, loss: IALSLoss, user_embeddings: FloatArray
) -> tuple[LeastSquaresProblem, LeastSquaresProblem]:
    """Return the user side, initialized with `user_embeddings`, and the column side, initialized with zeros."""
    user_ridges, column_ridges = loss.compute_ridges(joint)
    by_user, by_column = joint.build_matrix_and_transpose(loss.compute_confidences(joint))
    # A column of weight w equals an unweighted column whose targets and embedding are scaled by √w.
    scale = np.sqrt(loss.compute_column_weights(joint))
    user_count, factors = user_embeddings.shape
    return (
        LeastSquaresProblem(by_user, np.ones(user_count, np.float32), user_ridges, user_embeddings),
        LeastSquaresProblem(by_column, scale, column_ridges, np.zeros((len(scale), factors), np.float32)),
    )
