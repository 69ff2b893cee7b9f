"""The `friends` verb: link prediction on the social graph."""

import numpy as np
import polars as pl

from kinrec.api.queries.batches import ResultBatches
from kinrec.api.queries.context import QueryContext
from kinrec.api.queries.recommendations import BASIS_NAMES
from kinrec.api.queries.resolution import ResolvedQuery
from kinrec.data.interactions import SOCIAL_GRAPH_INDEX
from kinrec.kernels.heaps import NO_ITEM
from kinrec.kernels.runtime import resolve_thread_count
from kinrec.scoring.base import FOLD_IN_MODEL_NAMES
from kinrec.utils.errors import KinrecError


def recommend_friends(context: QueryContext, query: ResolvedQuery) -> ResultBatches:
    """Return `user, friend, rank, score, basis`."""
    snapshot, users = context.snapshot, query.users
    assert users
    if snapshot.interactions.social_graph is None:
        raise KinrecError("This model was fitted without links, so it cannot suggest users. Fit it with --links.")
    if snapshot.scorer.friend_scorer is None:
        raise KinrecError(f"This {snapshot.training.model} model does not predict links. Fit {FOLD_IN_MODEL_NAMES}.")
    allowed_mask, k = query.rules[SOCIAL_GRAPH_INDEX].allowed_mask, query.rules[SOCIAL_GRAPH_INDEX].k

    def compute_frame(batch: slice) -> pl.DataFrame:
        threads = resolve_thread_count(query.threads)
        top_k = context.router.recommend_users(users.indices[batch], allowed_mask, k, threads)
        rows, positions = np.nonzero(top_k.indices != NO_ITEM)
        return pl.DataFrame(
            {
                "user": users.ids[batch][rows],
                "friend": snapshot.users.ids[top_k.indices[rows, positions]],
                "rank": positions + 1,
                "score": top_k.scores[rows, positions],
                "basis": BASIS_NAMES[top_k.basis_indices[rows]],
            }
        )

    return ResultBatches(query, compute_frame, len(users.ids), [k])
