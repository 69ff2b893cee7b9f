"""Running small queries of each kind, which builds the indexes and loads the kernels that later queries need."""

from contextlib import suppress
from itertools import product

import numpy as np

from kinrec.api.attribution import compute_attributions
from kinrec.api.list_selection import ListRules
from kinrec.api.queries.context import QueryContext
from kinrec.api.queries.query_users import QueryUsers
from kinrec.api.retrievers import SeenPolicy
from kinrec.api.routing import UserIndices
from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.data.interactions import SOCIAL_GRAPH_INDEX
from kinrec.kernels.top_k import MAX_QUANTIZED_BATCH
from kinrec.utils.arrays import count_row_entries
from kinrec.utils.errors import KinrecError

SEEN_POLICIES = (SeenPolicy(), SeenPolicy(keep_seen=True), SeenPolicy(seen_only=True))


def warm_up(context: QueryContext) -> None:
    snapshot, router = context.snapshot, context.router
    interactions, scorer = snapshot.interactions, snapshot.scorer
    # Cached properties.
    _ = context.item_ids, context.titles, context.item_rules.expressions.frames, interactions.undirected_neighbors
    allowed_masks = [np.ones(matrix.shape[1], bool) for matrix in interactions.relations]
    outer_domains = {0, len(interactions.domains) - 1}
    for domain, matrix in enumerate(interactions.domains):
        history_lengths = count_row_entries(matrix)
        user = np.argmin(np.where(history_lengths > 0, history_lengths, np.inf), keepdims=True)
        item = matrix.indices[matrix.indptr[user]] if matrix.nnz else np.zeros(1, np.int32)
        # Small and large batches use different kernels.
        users = np.append(user, [UNKNOWN_INDEX, *range(min(MAX_QUANTIZED_BATCH, len(history_lengths)))])
        batches = [UserIndices.from_fitted(users[:2]), UserIndices.from_fitted(users)]
        # With only the item itself allowed, the search falls back to embeddings.
        context.item_similarity.find_similar_items(domain, item, domain, np.arange(matrix.shape[1]) == item, 1, 1)
        with suppress(KinrecError):  # The log may have no orders or sessions.
            context.item_similarity.find_similar_items(domain, item, domain, allowed_masks[domain], 1, 1, "together")
        log_boosts, features = np.zeros(matrix.shape[1]), context.item_rules.get_features(domain)
        rules = ListRules(allowed_masks[domain], 2, log_boosts=log_boosts, diversity=0.5, features=features)
        router.recommend_items(batches[0], domain, rules, SeenPolicy(), 1)
        if domain not in outer_domains:  # Every domain has its own indexes, but all use the same kernels.
            continue
        if scorer.supports_fresh_interactions:
            basket = [item[: int(index == domain)] for index in range(len(interactions.domains))]
            batches.append(QueryUsers.create_anonymous(context, basket, context.create_selector()).indices)
            compute_attributions(scorer, interactions, user[0], interactions.take_users(user), domain, item, 1)
        for target_domain in outer_domains:
            allowed_mask = allowed_masks[target_domain]
            context.item_similarity.find_similar_items(domain, item, target_domain, allowed_mask, 1, 1)
            for batch, seen_policy in product(batches, SEEN_POLICIES):
                router.recommend_items(batch, target_domain, ListRules(allowed_mask, 1), seen_policy, 1)
        for batch in batches if scorer.friend_scorer else ():
            router.recommend_users(batch, allowed_masks[SOCIAL_GRAPH_INDEX], 1, 1)
