"""Leave-one-out attribution: the decrease in an item's score without each of a user's interactions and links."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kinrec.data.interactions import SOCIAL_GRAPH_INDEX, InteractionMatrices
from kinrec.kernels.runtime import split_range
from kinrec.scoring import QueryBatch, Scorer
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    count_row_entries,
    create_empty_matrix,
    get_row_indices,
    padded_to_csr,
    replace_values_and_prune,
    take_rows,
)

#: For a history with more entries (interactions and linked users), each item is tested against a shortlist only.
MAX_EXHAUSTIVE_ENTRIES = 200
#: A shortlist gets shorter as the history grows, within these bounds, so that about SHORTLIST_ENTRIES are read.
SHORTLIST_LENGTH_RANGE, SHORTLIST_ENTRIES = (3, 24), 200_000
#: The approximate number of history entries in one scored batch.
BATCH_ENTRIES = 500_000


class Attributions(NamedTuple):
    """The tested entries of a user's history, and their effects."""

    #: Each entry's domain index or SOCIAL_GRAPH_INDEX, with shape (entries,).
    relations: IntArray
    #: Each entry's item or user index, with shape (entries,).
    columns: IntArray
    #: Shape (items, entries). A pair that was not tested has 0.
    effects: FloatArray


def compute_attributions(
    scorer: Scorer,
    fitted_interactions: InteractionMatrices,
    user_index: int,
    history: InteractionMatrices,
    domain: int,
    items: IntArray,
    threads: int,
) -> Attributions:
    """Attribute the scores of `items` in `domain`. `history` has one row: the user's fitted and fresh interactions."""
    rows_by_relation = dict(enumerate(history.domains))
    if history.social_graph is not None:
        rows_by_relation[SOCIAL_GRAPH_INDEX] = history.undirected_neighbors
    relations = np.repeat(list(rows_by_relation), [row.nnz for row in rows_by_relation.values()])
    columns = np.concatenate([row.indices for row in rows_by_relation.values()])
    is_tested = np.ones((len(items), len(columns)), bool)
    if len(columns) > MAX_EXHAUSTIVE_ENTRIES:
        shortlist_length = int(np.clip(SHORTLIST_ENTRIES // len(columns), *SHORTLIST_LENGTH_RANGE))
        affinities = _compute_affinities(fitted_interactions, rows_by_relation, domain, items)
        order = np.argsort(-affinities, axis=1, kind="stable")
        np.put_along_axis(is_tested, order[:, shortlist_length:], False, axis=1)
    tested = np.flatnonzero(is_tested.any(axis=0))
    # The first variant removes the nonexistent column -1, so it is the full history.
    removed_relations, removed_columns = (
        np.append(SOCIAL_GRAPH_INDEX, relations[tested]),
        np.append(-1, columns[tested]),
    )

    def score_variants(batch: slice) -> FloatArray:
        variants = _build_leave_one_out_histories(history, removed_relations[batch], removed_columns[batch])
        variant_count, item_count = variants.user_count, history.domains[domain].shape[1]
        excluded = create_empty_matrix(variant_count, item_count)
        query = QueryBatch(domain, np.full(variant_count, user_index), excluded, threads, variants)
        candidates = np.tile(items, (variant_count, 1))
        scores = scorer.score(query, padded_to_csr(candidates, np.ones(candidates.shape), item_count))
        return scores.reshape(candidates.shape)

    batches = split_range(len(tested) + 1, BATCH_ENTRIES // (len(columns) + 1) + 1)
    scores = np.concatenate([score_variants(batch) for batch in batches])
    effects = (scores[0] - scores[1:]).T * is_tested[:, tested]
    return Attributions(relations[tested], columns[tested], effects.astype(np.float32))


def _compute_affinities(
    interactions: InteractionMatrices, rows_by_relation: dict[int, SparseMatrix], domain: int, items: IntArray
) -> FloatArray:
    """Return the cosine between the users of each item and of each history entry, with shape (items, entries).

    The users of a linked user are their own neighbors in the graph. A linked user who has the item gets a bonus.
    """
    item_users, blocks = take_rows(interactions.item_users[domain], items).astype(bool).astype(np.float32), []
    for relation, row in rows_by_relation.items():
        is_social = relation == SOCIAL_GRAPH_INDEX
        column_users = interactions.undirected_neighbors if is_social else interactions.item_users[relation]
        entry_users = take_rows(column_users, row.indices)
        count_products = np.outer(count_row_entries(item_users), count_row_entries(entry_users)) + 1
        cosines = (item_users @ entry_users.astype(bool).T).toarray() / np.sqrt(count_products)
        blocks.append(cosines / 2 + item_users[:, row.indices].toarray() / 10 if is_social else cosines)
    return np.hstack(blocks)


def _build_leave_one_out_histories(
    history: InteractionMatrices, relations: IntArray, columns: IntArray
) -> InteractionMatrices:
    """Return a copy of the single row of `history` for each pair of `relations` and `columns`, without that entry.

    A removed item stays seen. Otherwise it would become the top candidate and lower every other score, so that it
    would appear to be a reason for every item.
    """
    copies = history.take_users(np.zeros(len(columns), np.int32))

    def compute_keep_mask(matrix: SparseMatrix, relation: int) -> BoolArray:
        row_indices = get_row_indices(matrix)
        return np.asarray((relations[row_indices] != relation) | (columns[row_indices] != matrix.indices))

    seen_items = {domain: copies.get_interacted_items(domain) for domain in range(len(copies.domains))}
    copies = replace(copies, non_positive_items=seen_items).filter_entries(
        [compute_keep_mask(matrix, domain) for domain, matrix in enumerate(copies.domains)]
    )
    if copies.social_graph is None:
        return copies
    followees, followers = (
        replace_values_and_prune(edges, edges.data * compute_keep_mask(edges, SOCIAL_GRAPH_INDEX))
        for edges in (copies.followees, copies.followers)
    )
    return replace(copies, social_graph=followees, inbound_edges=followers)
