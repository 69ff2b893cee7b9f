"""Top-K selection. Every CPU ranking selects with this min-heap, and so breaks ties toward the lower item index.

A heap is two parallel arrays, `items` and `scores`, whose root is the worst retained entry.
"""

import numpy as np

from kinrec.kernels.runtime import compile_scalar_kernel, compile_subroutine
from kinrec.utils.arrays import FloatArray, IntArray

#: The item index that pads a list. Its score is -inf.
NO_ITEM = -1
#: The leading bits of float32 infinity. Higher histogram buckets hold NaN.
INFINITY_BUCKET = 0x7F8


def select_row_top_k(items: IntArray, scores: FloatArray, k: int) -> tuple[IntArray, FloatArray]:
    """Return the `k` best of each row of `items` and their float32 scores, in descending order.

    `items` and `scores` have shape (rows, candidates), and the results (rows, min(k, candidates)). An entry that is
    NO_ITEM, or whose score is -inf or NaN, is never selected.
    """
    scores = np.ascontiguousarray(np.where(items == NO_ITEM, np.float32(-np.inf), scores), np.float32)
    shape = len(items), min(k, items.shape[1])
    top_items, top_scores = np.empty(shape, np.int32), np.empty(shape, np.float32)
    _select_rows(np.array(items, np.int32, order="C"), scores, top_items, top_scores)
    return top_items, top_scores


def mask_duplicates(items: IntArray) -> IntArray:
    """Sort each row of `items`, and replace every repeated item with NO_ITEM."""
    items = np.sort(items)
    items[:, 1:][items[:, 1:] == items[:, :-1]] = NO_ITEM
    return items


@compile_scalar_kernel
def _select_rows(items: IntArray, scores: FloatArray, top_items: IntArray, top_scores: FloatArray) -> None:
    for row in range(len(items)):
        heap_items, heap_scores = build_top_k_heap(items[row], scores[row], top_items.shape[1])
        sort_heap(heap_items, heap_scores)
        for position in range(len(heap_items)):
            top_items[row, position], top_scores[row, position] = heap_items[position], heap_scores[position]


@compile_subroutine
def is_worse(score: np.float32, item: int, other_score: np.float32, other_item: int) -> bool:
    """Return whether `item` ranks below `other_item`."""
    return bool(score < other_score or (score == other_score and item > other_item))


@compile_subroutine
def replace_root(items: IntArray, scores: FloatArray, size: int, item: int, score: np.float32) -> None:
    """Replace the root of the heap in the first `size` elements with `item`, and sift it down."""
    parent = 0
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and is_worse(scores[child + 1], items[child + 1], scores[child], items[child]):
            child += 1
        if not is_worse(scores[child], items[child], score, item):
            break
        items[parent], scores[parent] = items[child], scores[child]
        parent = child
    items[parent], scores[parent] = item, score


@compile_subroutine
def sort_heap(items: IntArray, scores: FloatArray) -> None:
    """Sort a heap in place, by descending score."""
    for last in range(len(items) - 1, 0, -1):
        item, score = items[last], scores[last]
        items[last], scores[last] = items[0], scores[0]
        replace_root(items, scores, last, item, score)


@compile_subroutine
def build_top_k_heap(indices: IntArray, values: FloatArray, k: int) -> tuple[IntArray, FloatArray]:
    """Return a heap of the min(k, len(indices)) `indices` with the highest `values`. -inf is never selected."""
    k = min(k, len(indices))
    items, scores = np.full(k, NO_ITEM, np.int32), np.full(k, -np.inf, np.float32)
    threshold = _estimate_threshold(values, k)
    for position in range(len(indices) if k else 0):
        if values[position] >= threshold and is_worse(scores[0], items[0], values[position], indices[position]):
            replace_root(items, scores, k, indices[position], values[position])
    return items, scores


@compile_subroutine
def _estimate_threshold(values: FloatArray, k: int) -> float:
    """Return a tight lower bound on the k-th largest value, which avoids heap insertions that are evicted later.

    The bits of positive floats sort as the floats do, so their leading bits index a histogram. NaN is not counted.
    """
    counts = np.zeros(2**11, np.int32)
    for value in values:
        counts[np.uint32(max(np.float32(value).view(np.int32), np.int32(0))) >> 20] += 1
    for bucket in range(INFINITY_BUCKET, 0, -1):
        k -= counts[bucket]
        if k <= 0:
            return float(np.int32(bucket << 20).view(np.float32))
    return -np.inf
