"""Item-item nearest neighbors by co-occurrence."""

import numpy as np

from kinrec.kernels.heaps import NO_ITEM, build_top_k_heap
from kinrec.kernels.runtime import CsrArrays, compile_scalar_kernel
from kinrec.kernels.sparse_accumulator import get_sampled_range
from kinrec.utils.arrays import FloatArray, IntArray


def compute_item_neighbors(
    item_users: CsrArrays, user_items: CsrArrays, start: int, stop: int, neighbor_count: int,
    max_row_entries: int,
) -> tuple[IntArray, IntArray, FloatArray]:  # fmt: skip
    """Find at most `neighbor_count` neighbors of each item in range(start, stop), by a weighted cosine.

    Returns CSR rows: each row's length, then the neighbors and their similarities. Active users get a lower weight, and
    rare items are shrunk. An item with one user has no neighbors, since it adds nothing to that user's history.
    """
    degrees = np.diff(item_users.indptr)
    scales = np.where(degrees > 1, 1 / np.sqrt(degrees + 2), 0).astype(np.float32)
    capacity = neighbor_count * np.count_nonzero(scales[start:stop])
    row_lengths = np.zeros(stop - start, np.int32)
    neighbors, similarities = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    nnz = _search_neighbors(
        item_users, user_items, scales, start, neighbor_count, max_row_entries, row_lengths, neighbors, similarities
    )
    return row_lengths, neighbors[:nnz].copy(), similarities[:nnz].copy()


@compile_scalar_kernel
def _search_neighbors(
    item_users: CsrArrays, user_items: CsrArrays, scales: FloatArray, first_item: int, neighbor_count: int,
    max_row_entries: int, row_lengths: IntArray, neighbors: IntArray, similarities: FloatArray,
) -> int:  # fmt: skip
    """Fill the last three arrays, and return the number of neighbors written."""
    sums, candidates, nnz = np.zeros(len(scales), np.float32), np.empty(len(scales) + 1, np.int32), 0
    for item in range(first_item, first_item + len(row_lengths)):
        candidate_count, (start, stop, step) = 0, get_sampled_range(item_users, item, max_row_entries)
        for entry in range(start, stop if scales[item] else start, step):
            user_start, user_stop, user_step = get_sampled_range(user_items, item_users.indices[entry], max_row_entries)
            weight = np.float32(step * user_step / np.sqrt(user_stop - user_start))
            for user_entry in range(user_start, user_stop, user_step):
                candidates[candidate_count] = other = user_items.indices[user_entry]
                candidate_count += sums[other] == 0
                sums[other] += weight
        values = np.empty(candidate_count, np.float32)
        for index, other in enumerate(candidates[:candidate_count]):
            values[index] = sums[other] * scales[other] * scales[item] if other != item and scales[other] else -np.inf
            sums[other] = 0
        top_items, top_values = build_top_k_heap(candidates[:candidate_count], values, neighbor_count)
        for index, other in enumerate(top_items):
            if other != NO_ITEM:
                neighbors[nnz], similarities[nnz] = other, top_values[index]
                nnz += 1
                row_lengths[item - first_item] += 1
    return nnz
