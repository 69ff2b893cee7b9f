"""Fold-in for DASO, whose user embeddings are free parameters and not a function of interactions."""

from dataclasses import replace

import numpy as np

from kinrec.data.interactions import SOCIAL_GRAPH_INDEX
from kinrec.models.ials import IALS
from kinrec.models.ials.joint import JointMatrix
from kinrec.scoring import Factors, FactorScorer, Scorer
from kinrec.scoring.fold_in import ProjectedFoldIn
from kinrec.training.context import FitContext
from kinrec.utils.arrays import compute_row_norms, normalize_rows

#: The projection is fitted on at most this many users.
MAX_PROJECTION_USERS = 50_000
PROJECTION_RIDGE = 0.01


def add_fold_in(scorer: Scorer, ials: IALS, context: FitContext) -> FactorScorer:
    """Return `scorer` with the fold-in of `ials`, followed by an affine projection fitted on the existing users."""
    assert isinstance(scorer, FactorScorer)
    interactions, domain_count = context.interactions, len(scorer.domains)
    joint = JointMatrix.from_interactions(interactions)
    factorization, _ = ials.factorize(joint, ials.get_default_params(interactions), context)
    stride = interactions.user_count // MAX_PROJECTION_USERS + 1
    user_indices = np.flatnonzero(compute_row_norms(factorization.users))[::stride]
    inputs = np.column_stack([normalize_rows(factorization.users[user_indices]), np.ones(len(user_indices))])
    gram = inputs.T @ inputs + PROJECTION_RIDGE * np.eye(inputs.shape[1])

    def add_projection(relation_index: int, factors: Factors) -> Factors:
        projection = np.linalg.solve(gram, inputs.T @ factors.users[user_indices]).astype(np.float32)
        fold_in = factorization.build_fold_in(relation_index if relation_index < domain_count else SOCIAL_GRAPH_INDEX)
        return replace(factors, fold_in=ProjectedFoldIn(fold_in, projection))

    relation_factors = [add_projection(index, factors) for index, factors in enumerate(scorer.relation_factors)]
    with_fold_in = FactorScorer.from_relation_factors(relation_factors, domain_count)
    return replace(with_fold_in, popularity_prior=scorer.popularity_prior)
