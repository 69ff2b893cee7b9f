"""User-based and item-based kNN scores of one domain's items, computed from the sparse graphs at query time."""

from typing import NamedTuple

import numpy as np

from kinrec.kernels.heaps import NO_ITEM, build_top_k_heap, sort_heap
from kinrec.kernels.prefetch import prefetch_sparse_row
from kinrec.kernels.runtime import CsrArrays, compile_scalar_kernel, compile_scalar_subroutine
from kinrec.kernels.simd import LANE_COUNT, broadcast_scalar, build_vector, load_vector, select_at_most, store_vector
from kinrec.kernels.sparse_accumulator import (
    SparseAccumulator,
    allocate_slot,
    clear_accumulator,
    count_sampled_entries,
    create_accumulator,
    get_sampled_range,
    reserve_slots,
)
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray

ZERO, ONE, EPSILON = np.float32(0), np.float32(1), np.float32(1e-20)

#: The columns of the user accumulator, which relate another user to the query user. The first five are similarities:
#: by common items (unweighted, time-decayed, residual-weighted), by common items in other domains, and by common
#: neighbors. Then come the probability of a random walk, and whether the user is a followee, and a neighbor.
SIMILARITY, DECAYED_SIMILARITY, RESIDUAL_SIMILARITY, OTHER_DOMAIN_SIMILARITY, SOCIAL_SIMILARITY = range(5)
RANDOM_WALK, IS_FOLLOWEE, IS_NEIGHBOR = range(5, 8)
SIMILARITY_COUNT = 5

#: The columns of the item accumulator: the user-based score; five aggregates of the item's similarities to the
#: query user's items; and the weighted sum that is the model's score.
SCORE_NAMES = (
    "user_score", "item_score", "decayed_item_score", "residual_item_score", "squared_item_score",
    "max_item_similarity", "score",
)  # fmt: skip
USER_SCORE, ITEM_SCORE, DECAYED_ITEM_SCORE, RESIDUAL_ITEM_SCORE, SQUARED_ITEM_SCORE = range(5)
MAX_ITEM_SIMILARITY, SCORE = range(5, len(SCORE_NAMES))

#: Sums over all the users of an item. `_sum_over_item_users` defines their terms, in two tables.
USER_SUM_NAMES = (
    "similarity_sum", "cubed_similarity_sum", "random_walk_sum", "residual_similarity_sum", "other_domain_sum",
    "common_neighbor_sum", "decayed_similarity_sum", "followee_count", "neighbor_sum", "similar_neighbor_sum",
    "decayed_neighbor_sum",
)  # fmt: skip
#: The number of those that come from the first table. The others are 0 for a query user without neighbors.
SIMILARITY_SUM_COUNT = USER_SUM_NAMES.index("followee_count")
OUTPUT_NAMES = SCORE_NAMES + USER_SUM_NAMES


class KNNGraph(NamedTuple):
    """The training data, for scoring one domain."""

    #: The users of each column, with time-decayed weights. Columns are all domains' items, then users as neighbors.
    column_users: CsrArrays
    #: Whether any of those weights in this domain differs from 1.
    has_weights: bool
    #: The first column of this domain's items, and of the neighbors.
    item_offset: int
    neighbor_offset: int
    user_items: CsrArrays
    item_similarities: CsrArrays
    #: 1 / sqrt(degree) in this domain, in the other domains and in the social graph, with shape (users, 3).
    user_scales: FloatArray
    #: With shape (items,): a factor on the score, the user count over the maximum, and the items in that order.
    item_scales: FloatArray
    popularity: FloatArray
    popularity_order: IntArray
    max_row_entries: int


class KNNParams(NamedTuple):
    neighbor_count: int
    similarity_exponent: float
    item_weight: float
    link_weight: float
    other_domain_weight: float
    #: The weight of `KNNGraph.popularity` in the score, for users with and without items in the domain.
    warm_popularity_weight: float
    cold_popularity_weight: float


class UserBatch(NamedTuple):
    """The query users. Each matrix has one row for each."""

    users: IntArray
    #: Their items in this domain, with time-decayed weights, and a residual weight for each of those entries.
    history: CsrArrays
    residual_weights: FloatArray
    #: Their columns of `KNNGraph.column_users`.
    columns: CsrArrays
    followees: CsrArrays
    #: The items that scores are not normalized against, and those that must not be selected.
    seen_items: CsrArrays
    excluded_items: CsrArrays


def compute_knn_scores(
    graph: KNNGraph, params: KNNParams, batch: UserBatch, allowed_mask: BoolArray, items: IntArray, fill: bool,
    with_user_sums: bool,
) -> FloatArray:  # fmt: skip
    """Return SCORE_NAMES or, `with_user_sums`, OUTPUT_NAMES for `items`, with shape (outputs, users, candidates).

    With `fill`, each NO_ITEM of `items` is first replaced, in place and best first, with an item that is in
    `allowed_mask`, is not excluded, and is not yet in its row.
    """
    outputs = np.zeros((len(OUTPUT_NAMES if with_user_sums else SCORE_NAMES), *items.shape), np.float32)
    user_accumulator, item_accumulator = (
        create_accumulator(len(graph.user_scales)),
        create_accumulator(len(allowed_mask)),
    )
    _compute_outputs(graph, params, batch, allowed_mask, items, fill, user_accumulator, item_accumulator, outputs)
    return outputs


@compile_scalar_kernel
def _compute_outputs(
    graph: KNNGraph, params: KNNParams, batch: UserBatch, allowed_mask: BoolArray, items: IntArray, fill: bool,
    similarities: SparseAccumulator, scores: SparseAccumulator, outputs: FloatArray,
) -> None:  # fmt: skip
    scratch_mask = np.zeros(len(allowed_mask), np.bool_)
    for row in range(len(items)):
        user_count, has_neighbors = _accumulate_similarities(graph, batch, row, similarities)
        _normalize_similarities(graph, similarities, user_count)
        nearest_users = _select_nearest_users(params, similarities, user_count)
        item_count = _accumulate_scores(graph, params, nearest_users, batch, row, scores)
        seen_items = batch.seen_items.indices[batch.seen_items.indptr[row] : batch.seen_items.indptr[row + 1]]
        _combine_scores(graph, params, seen_items, scores, item_count, scratch_mask)
        is_warm = batch.history.indptr[row + 1] > batch.history.indptr[row]
        popularity_weight = np.float32(params.warm_popularity_weight if is_warm else params.cold_popularity_weight)
        if fill:
            start, stop = batch.excluded_items.indptr[row], batch.excluded_items.indptr[row + 1]
            excluded = batch.excluded_items.indices[start:stop]
            _fill_row(graph, items[row], scores, item_count, popularity_weight, allowed_mask, excluded, scratch_mask)
        for position, item in enumerate(items[row]):
            if item != NO_ITEM:
                for output in range(len(SCORE_NAMES)):
                    outputs[output, row, position] = scores.sums[scores.slots[item], output]
                outputs[SCORE, row, position] += popularity_weight * graph.popularity[item]
        if len(outputs) > len(SCORE_NAMES):
            user_sums = outputs[len(SCORE_NAMES) :, row]
            _sum_over_item_users(graph, items[row], similarities, user_count, has_neighbors, user_sums)
        clear_accumulator(similarities, user_count)
        clear_accumulator(scores, item_count)


@compile_scalar_subroutine
def _accumulate_similarities(
    graph: KNNGraph, batch: UserBatch, row: int, similarities: SparseAccumulator
) -> tuple[int, bool]:
    """Accumulate the users who share a column with the query user, or are their neighbors.

    Returns their number, and whether any is a neighbor.
    """
    column_users, (slots, users, sums), has_neighbors = graph.column_users.indices, similarities, False
    columns = batch.columns.indices[batch.columns.indptr[row] : batch.columns.indptr[row + 1]]
    for column in columns:
        prefetch_sparse_row(graph.column_users, column)
    slot_count = reserve_slots(similarities, count_sampled_entries(graph.column_users, columns, graph.max_row_entries))
    for entry in range(batch.history.indptr[row], batch.history.indptr[row + 1]):
        column = graph.item_offset + batch.history.indices[entry]
        start, stop, stride = get_sampled_range(graph.column_users, column, graph.max_row_entries)
        weight = np.float32(1 / np.sqrt(max(stop - start, 1)))
        decayed_weight, residual_weight = weight * batch.history.data[entry], weight * batch.residual_weights[entry]
        terms = build_vector((weight, decayed_weight, residual_weight, ZERO, ZERO, weight * weight))
        for index in range(start, stop, stride):
            slot, slot_count = allocate_slot(slots, users, column_users[np.uint64(index)], slot_count)
            store_vector(sums, slot, load_vector(sums, slot) + terms)
    for other_column in columns:
        if graph.item_offset <= other_column < graph.item_offset + len(graph.popularity):
            continue
        start, stop, stride = get_sampled_range(graph.column_users, int(other_column), graph.max_row_entries)
        weight = np.float32(1 / np.sqrt(max(stop - start, 1)))
        kind = OTHER_DOMAIN_SIMILARITY if other_column < graph.neighbor_offset else SOCIAL_SIMILARITY
        for index in range(start, stop, stride):
            slot, slot_count = allocate_slot(slots, users, column_users[np.uint64(index)], slot_count)
            sums[slot, np.uint64(kind)] += weight
        if kind == SOCIAL_SIMILARITY:
            slot, slot_count = allocate_slot(slots, users, other_column - graph.neighbor_offset, slot_count)
            sums[slot, IS_NEIGHBOR], has_neighbors = 1, True
    for entry in range(batch.followees.indptr[row], batch.followees.indptr[row + 1]):
        sums[slots[batch.followees.indices[entry]], IS_FOLLOWEE] = 1
    if batch.users[row] >= 0:
        store_vector(sums, slots[batch.users[row]], broadcast_scalar(0))
    return slot_count, has_neighbors


@compile_scalar_subroutine
def _normalize_similarities(graph: KNNGraph, similarities: SparseAccumulator, slot_count: int) -> None:
    """Divide each similarity by the other user's norm, as a cosine does, and scale the maximum of each kind to 1."""
    (_, users, sums), user_scales, maxima = similarities, graph.user_scales, broadcast_scalar(EPSILON)
    for slot in range(1, slot_count + 1):
        user = users[slot]
        scale, other_domain_scale, social_scale = user_scales[user, 0], user_scales[user, 1], user_scales[user, 2]
        scales = build_vector((scale, scale, scale, other_domain_scale, social_scale, ONE, ONE, ONE))
        values = load_vector(sums, slot) * scales
        store_vector(sums, slot, values)
        maxima = select_at_most(values, maxima, maxima, values)
    factors = np.empty(LANE_COUNT, np.float32)
    store_vector(factors, 0, maxima)
    for kind in range(LANE_COUNT):
        factors[kind] = ONE / factors[kind] if kind < SIMILARITY_COUNT else ONE
    scales = load_vector(factors, 0)
    for slot in range(1, slot_count + 1):
        store_vector(sums, slot, load_vector(sums, slot) * scales)


@compile_scalar_subroutine
def _select_nearest_users(
    params: KNNParams, similarities: SparseAccumulator, slot_count: int
) -> tuple[IntArray, FloatArray]:
    totals, sums = np.empty(slot_count, np.float32), similarities.sums[1:]
    for index in range(slot_count):
        social = sums[index, SOCIAL_SIMILARITY] + sums[index, IS_FOLLOWEE]
        other_domains = sums[index, OTHER_DOMAIN_SIMILARITY]
        total = sums[index, SIMILARITY] + params.other_domain_weight * other_domains + params.link_weight * social
        totals[index] = total if total > 0 else -np.inf
    return build_top_k_heap(similarities.indices[1 : slot_count + 1], totals, params.neighbor_count)


@compile_scalar_subroutine
def _accumulate_scores(
    graph: KNNGraph, params: KNNParams, nearest_users: tuple[IntArray, FloatArray], batch: UserBatch, row: int,
    scores: SparseAccumulator,
) -> int:  # fmt: skip
    """Accumulate the items of the nearest users, and the nearest items of the history. Return how many."""
    (users, user_similarities), (slots, items, sums) = nearest_users, scores
    slot_count = reserve_slots(scores, count_sampled_entries(graph.user_items, users, graph.max_row_entries))
    user_items, (indptr, similar_items, item_similarities) = graph.user_items.indices, graph.item_similarities
    for user in users:
        prefetch_sparse_row(graph.user_items, max(user, 0))
    for position, user in enumerate(users):
        if user == NO_ITEM:
            continue
        weight = np.float32(user_similarities[position] ** params.similarity_exponent * graph.user_scales[user, 0])
        for index in range(*get_sampled_range(graph.user_items, user, graph.max_row_entries)):
            slot, slot_count = allocate_slot(slots, items, user_items[np.uint64(index)], slot_count)
            sums[slot, USER_SCORE] += weight
    squared_lane, maximum_lane = build_vector((0, 0, 0, 0, 1)), build_vector((0, 0, 0, 0, 0, 1))
    for entry in range(batch.history.indptr[row], batch.history.indptr[row + 1]):
        history_item = batch.history.indices[entry]
        weights = build_vector((ZERO, ONE, batch.history.data[entry], batch.residual_weights[entry]))
        for index in range(np.uint64(indptr[history_item]), np.uint64(indptr[history_item + 1])):
            slot, slot_count = allocate_slot(slots, items, similar_items[index], slot_count)
            similarity = broadcast_scalar(item_similarities[index])
            values = load_vector(sums, slot) + (weights + squared_lane * similarity) * similarity
            lower_bounds = maximum_lane * similarity  # 0 in the other lanes, which are never negative.
            store_vector(sums, slot, select_at_most(values, lower_bounds, lower_bounds, values))
    return slot_count


@compile_scalar_subroutine
def _combine_scores(
    graph: KNNGraph, params: KNNParams, seen_items: IntArray, scores: SparseAccumulator, slot_count: int,
    seen_mask: BoolArray,
) -> None:  # fmt: skip
    """Set SCORE to the weighted sum of three scores, each divided by its maximum over the unseen items."""
    _, items, sums = scores
    _set_mask(seen_mask, seen_items, True)
    max_user_score = max_item_score = max_decayed_score = ZERO
    for slot in range(1, slot_count + 1):
        if not seen_mask[items[slot]]:
            max_user_score = max(max_user_score, sums[slot, USER_SCORE])
            max_item_score = max(max_item_score, sums[slot, ITEM_SCORE])
            max_decayed_score = max(max_decayed_score, sums[slot, DECAYED_ITEM_SCORE])
    _set_mask(seen_mask, seen_items, False)
    half_weight = np.float32(params.item_weight / 2)
    # A maximum of 0 means that only seen items have that score.
    user_scale = ONE / max_user_score if max_user_score > EPSILON else ONE
    item_scale = half_weight / max_item_score if max_item_score > EPSILON else half_weight
    decayed_scale = half_weight / max_decayed_score if max_decayed_score > EPSILON else half_weight
    for slot in range(1, slot_count + 1):
        total = user_scale * sums[slot, USER_SCORE] + item_scale * sums[slot, ITEM_SCORE]
        sums[slot, SCORE] = graph.item_scales[items[slot]] * (total + decayed_scale * sums[slot, DECAYED_ITEM_SCORE])


@compile_scalar_subroutine
def _fill_row(
    graph: KNNGraph, items: IntArray, scores: SparseAccumulator, slot_count: int, popularity_weight: np.float32,
    allowed_mask: BoolArray, excluded_items: IntArray, excluded_mask: BoolArray,
) -> None:  # fmt: skip
    (slots, scored_items, sums), popularity = scores, graph.popularity
    _set_mask(excluded_mask, excluded_items, True)
    empty_count = len(items) - _set_mask(excluded_mask, items, True)
    candidates = np.empty(slot_count + empty_count, np.uint32)
    candidate_scores, count = np.empty(slot_count + empty_count, np.float32), 0
    for slot in range(1, slot_count + 1):
        item = scored_items[slot]
        candidates[count], candidate_scores[count] = item, sums[slot, SCORE] + popularity_weight * popularity[item]
        count += allowed_mask[item] & ~excluded_mask[item]
    max_count = count + empty_count
    for item in graph.popularity_order:  # Of the items without a kNN score, only the most popular can be selected.
        if count == max_count:
            break
        candidates[count], candidate_scores[count] = item, popularity_weight * popularity[item]
        count += allowed_mask[item] & ~excluded_mask[item] & (slots[item] == 0)
    _set_mask(excluded_mask, excluded_items, False)
    _set_mask(excluded_mask, items, False)
    (top_items, top_scores), rank = build_top_k_heap(candidates[:count], candidate_scores[:count], empty_count), 0
    sort_heap(top_items, top_scores)
    for position in range(len(items)):
        if items[position] == NO_ITEM and rank < len(top_items):
            items[position], rank = top_items[rank], rank + 1


@compile_scalar_subroutine
def _set_mask(mask: BoolArray, items: IntArray, value: bool) -> int:
    """Set `mask[items] = value`, skipping NO_ITEM, and return the number of items."""
    count = 0
    for item in items:
        if item != NO_ITEM:
            mask[item], count = value, count + 1
    return count


@compile_scalar_subroutine
def _sum_over_item_users(
    graph: KNNGraph, items: IntArray, similarities: SparseAccumulator, slot_count: int, has_neighbors: bool,
    outputs: FloatArray,
) -> None:  # fmt: skip
    """Write USER_SUM_NAMES to `outputs`, of shape (sums, candidates). It overwrites `similarities` with their terms."""
    slots, users, terms = similarities
    neighbor_terms = np.zeros((has_neighbors * (slot_count + 1), LANE_COUNT), np.float32)
    for slot in range(1, slot_count + 1):
        scale, similarity = graph.user_scales[users[slot], 0], terms[slot, SIMILARITY]
        if has_neighbors:
            weight = terms[slot, IS_NEIGHBOR] * scale
            values = terms[slot, IS_FOLLOWEE], weight, weight * (similarity * scale), weight
            store_vector(neighbor_terms, slot, build_vector(values))
        user_terms = (
            similarity * scale,
            similarity * similarity * similarity,
            terms[slot, RANDOM_WALK] * scale * scale,
            terms[slot, RESIDUAL_SIMILARITY] ** 2 * scale,
            terms[slot, OTHER_DOMAIN_SIMILARITY] ** 2 * scale,
            terms[slot, SOCIAL_SIMILARITY] ** 2 * scale,
            terms[slot, DECAYED_SIMILARITY] ** 2 * scale,
        )
        for lane in range(len(user_terms)):
            terms[slot, lane] = user_terms[lane]
    _sum_terms(graph, items, slots, terms, outputs[:SIMILARITY_SUM_COUNT])
    if has_neighbors:
        _sum_terms(graph, items, slots, neighbor_terms, outputs[SIMILARITY_SUM_COUNT:])


@compile_scalar_subroutine
def _sum_terms(graph: KNNGraph, items: IntArray, slots: IntArray, terms: FloatArray, outputs: FloatArray) -> None:
    """Sum the leading lanes of `terms` over each item's users. The last of `outputs` uses time-decayed weights."""
    (_, item_users, weights), lanes = graph.column_users, np.empty((2, LANE_COUNT), np.float32)
    for position, item in enumerate(items):
        if item == NO_ITEM:
            continue
        prefetch_sparse_row(graph.column_users, graph.item_offset + max(items[min(position + 2, len(items) - 1)], 0))
        start, stop, stride = get_sampled_range(graph.column_users, graph.item_offset + item, graph.max_row_entries)
        sums = weighted_sums = broadcast_scalar(0)
        for index in range(start, stop, stride):
            values = load_vector(terms, slots[item_users[np.uint64(index)]])
            sums = sums + values
            if graph.has_weights:
                weighted_sums = weighted_sums + values * weights[np.uint64(index)]
        store_vector(lanes, 0, sums)
        store_vector(lanes, 1, weighted_sums)
        for lane in range(len(outputs)):
            outputs[lane, position] = stride * lanes[int(lane == len(outputs) - 1), lane]
