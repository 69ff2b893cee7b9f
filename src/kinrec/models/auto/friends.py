"""Training the ranker of users to follow, on held-out edges."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels.heaps import NO_ITEM
from kinrec.kernels.runtime import map_index_blocks
from kinrec.models.auto.examples import Examples
from kinrec.models.auto.linear_ranker import STRONG_RIDGE, LinearPrior, fit_linear_weights
from kinrec.scoring.friends.scorer import PRIOR_WEIGHTS, FriendScorer, build_link_prediction_query
from kinrec.scoring.query import USER_BLOCK_SIZE
from kinrec.scoring.ranking.linear import stack_features
from kinrec.scoring.ranking.ranker import Ranker
from kinrec.scoring.ranking.segments import Segment
from kinrec.training.context import FitContext
from kinrec.utils.arrays import (
    IntArray,
    SparseMatrix,
    compute_hit_mask,
    count_row_entries,
    replace_values_and_prune,
    take_rows,
)

HOLDOUT_FRACTION, MAX_USERS = 0.06, 4000
#: This fraction of the held-out edges is held out together with its reverse. Otherwise the ranker would mostly learn
#: reciprocity, and recommend the followers whom the user has already chosen not to follow.
RECIPROCAL_FRACTION = 0.88


def fit_friend_scorer(context: FitContext) -> FriendScorer | None:
    interactions, rng = context.interactions, np.random.default_rng(context.seed)
    if (prior_scorer := FriendScorer.from_prior(interactions)) is None:
        return None
    holdout = _sample_holdout_edges(interactions.followees, rng)
    train = InteractionMatrices(interactions.domains, csr_array(interactions.followees - holdout))
    if not len(query_users := np.sort(rng.permutation(np.flatnonzero(count_row_entries(holdout)))[:MAX_USERS])):
        return prior_scorer
    training_scorer = replace(prior_scorer, interactions=train)
    training_scorer.build_indexes()

    def build_block_examples(row_indices: IntArray) -> Examples:
        users, relevant_users = query_users[row_indices], take_rows(holdout, query_users[row_indices])
        query = build_link_prediction_query(users, train.take_users(users), threads=1, is_fresh=True)
        candidates, features = training_scorer.generate_candidates(query)
        is_relevant = compute_hit_mask(candidates, relevant_users)
        return Examples(
            feature_names=tuple(features),
            features=stack_features(features, list(features), candidates.shape),
            item_mask=candidates != NO_ITEM,
            gains=is_relevant.astype(np.float32),
            domains=np.zeros_like(users),
            users=users,
            segments=np.full(len(users), Segment.WARM),
            relevant_counts=count_row_entries(relevant_users),
        ).filter_groups(np.asarray(is_relevant.any(axis=1)))

    blocks = map_index_blocks(build_block_examples, len(query_users), USER_BLOCK_SIZE, context.threads)
    if not len(examples := Examples.concatenate(blocks)):
        return prior_scorer
    weights = fit_linear_weights(examples, LinearPrior(PRIOR_WEIGHTS, STRONG_RIDGE))
    return replace(prior_scorer, ranker=Ranker(examples.feature_names, weights, weights))


def _sample_holdout_edges(graph: SparseMatrix, rng: np.random.Generator) -> SparseMatrix:
    draws = rng.random(graph.nnz) / HOLDOUT_FRACTION
    sampled, reciprocal = (
        replace_values_and_prune(graph, (draws < fraction).astype(np.float32)) for fraction in (1, RECIPROCAL_FRACTION)
    )
    return csr_array(sampled.maximum(reciprocal.T).multiply(graph))
