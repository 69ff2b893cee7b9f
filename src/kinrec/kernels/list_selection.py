"""Greedy selection of a list from ranked candidates, under group caps and by maximal marginal relevance (MMR)."""

from typing import NamedTuple

import numpy as np

from kinrec.kernels.heaps import NO_ITEM
from kinrec.kernels.runtime import CsrArrays, compile_kernel, compile_subroutine
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray

#: MMR reorders consecutive windows of this many candidates, so its time is linear in the length of a list.
WINDOW_SIZE = 128


class ItemGroups(NamedTuple):
    """A list holds at most `limits[group]` items of a group. An item can be in any number of groups."""

    #: Shape (items, groups).
    memberships: CsrArrays
    limits: IntArray


class ItemFeatures(NamedTuple):
    """The similarity of two items is the inner product of their scaled embeddings plus that of their sparse rows."""

    #: Shape (items, dim), where dim can be 0.
    embeddings: FloatArray
    #: Shape (items,).
    embedding_scales: FloatArray
    sparse_rows: CsrArrays
    column_count: int


@compile_kernel
def extend_lists(
    candidates: IntArray,
    candidate_scores: FloatArray,
    groups: ItemGroups,
    features: ItemFeatures,
    diversity: float,
    items: IntArray,
    scores: FloatArray,
    lengths: IntArray,
) -> None:
    """Append to each row of `items` and `scores`, of which `lengths` entries are set, and update `lengths`.

    `candidates` and `candidate_scores` have shape (rows, count), best first and padded with NO_ITEM. The next item is
    the one that maximizes (1 - diversity) × relevance - diversity × its highest similarity to an item selected from its
    window. Relevance falls from 1 to 0 with the log of the position, so it does not depend on the scale of the scores.
    """
    group_counts, scratch = np.zeros(len(groups.limits), np.int32), np.zeros(features.column_count, np.float32)
    similarities, is_open = np.zeros(WINDOW_SIZE, np.float32), np.zeros(WINDOW_SIZE, np.bool_)
    relevances = np.zeros(WINDOW_SIZE)
    for position in range(WINDOW_SIZE):
        relevances[position] = (1 - diversity) * (1 - np.log(1 + position) / np.log(WINDOW_SIZE))
    for row in range(len(candidates)):
        for position in range(lengths[row]):
            _add_to_groups(groups, items[row, position], group_counts, 1)
        for start in range(0, candidates.shape[1], WINDOW_SIZE):
            window = candidates[row, start : start + WINDOW_SIZE]
            for position in range(len(window)):
                similarities[position], is_open[position] = 0, window[position] != NO_ITEM
            while lengths[row] < items.shape[1]:
                best, best_value = -1, -np.inf
                for position in range(len(window)):
                    value = relevances[position] - diversity * similarities[position]
                    if is_open[position] and value > best_value:
                        is_open[position] = _fits_groups(groups, window[position], group_counts)
                        if is_open[position]:
                            best, best_value = position, value
                if best < 0:
                    break
                items[row, lengths[row]], scores[row, lengths[row]] = window[best], candidate_scores[row, start + best]
                lengths[row], is_open[best] = lengths[row] + 1, False
                _add_to_groups(groups, window[best], group_counts, 1)
                if diversity:
                    _raise_similarities(features, window[best], window, is_open, scratch, similarities)
        for position in range(lengths[row]):
            _add_to_groups(groups, items[row, position], group_counts, -1)


@compile_subroutine
def _add_to_groups(groups: ItemGroups, item: int, group_counts: IntArray, increment: int) -> None:
    for entry in range(groups.memberships.indptr[item], groups.memberships.indptr[item + 1]):
        group_counts[groups.memberships.indices[entry]] += increment


@compile_subroutine
def _fits_groups(groups: ItemGroups, item: int, group_counts: IntArray) -> bool:
    for entry in range(groups.memberships.indptr[item], groups.memberships.indptr[item + 1]):
        group = groups.memberships.indices[entry]
        if group_counts[group] >= groups.limits[group]:
            return False
    return True


@compile_subroutine
def _raise_similarities(
    features: ItemFeatures, item: int, window: IntArray, is_open: BoolArray, scratch: FloatArray, maxima: FloatArray
) -> None:
    """Raise `maxima` to each open candidate's similarity with `item`. `scratch` is all zeros before and after."""
    rows, embeddings = features.sparse_rows, features.embeddings
    for entry in range(rows.indptr[item], rows.indptr[item + 1]):
        scratch[rows.indices[entry]] = rows.data[entry]
    for position in range(len(window)):
        if is_open[position]:
            other, similarity = window[position], np.float32(0)
            for dimension in range(embeddings.shape[1]):
                similarity += embeddings[item, dimension] * embeddings[other, dimension]
            similarity *= features.embedding_scales[item] * features.embedding_scales[other]
            for entry in range(rows.indptr[other], rows.indptr[other + 1]):
                similarity += scratch[rows.indices[entry]] * rows.data[entry]
            maxima[position] = max(maxima[position], similarity)
    for entry in range(rows.indptr[item], rows.indptr[item + 1]):
        scratch[rows.indices[entry]] = 0
