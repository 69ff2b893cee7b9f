"""Nearest neighbors of sparse attribute vectors, by an inverted index."""

import numpy as np

from kinrec.kernels.heaps import NO_ITEM, is_worse, replace_root, sort_heap
from kinrec.kernels.runtime import CsrArrays, compile_scalar_kernel
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray

#: Every dot product starts from this value, so that `item_scales` orders the items that match in nothing.
BASE_PRODUCT = np.float32(1e-12)


@compile_scalar_kernel
def search_content_neighbors(
    queries: CsrArrays, token_items: CsrArrays, item_scales: FloatArray, allowed_mask: BoolArray, excluded: CsrArrays,
    candidates: IntArray, products: FloatArray, given_count: int,
) -> None:  # fmt: skip
    """Append each query's best items by `item_scales * expm1(dot product)` to its given candidates.

    Args:
        queries: Shape (rows, tokens).
        token_items: The transposed item vectors, with shape (tokens, items).
        item_scales: Positive and at most 1, with shape (items,).
        allowed_mask: The items that may be appended, with shape (items,).
        excluded: The items that each row must not append, with shape (rows, items).
        candidates: Shape (rows, count). The first `given_count` columns are input, and are not appended again. The
            others are output. NO_ITEM is padding in both.
        products: Output: the dot product of each of `candidates`, plus BASE_PRODUCT.
        given_count: Less than count.
    """
    sums, k = np.zeros(len(item_scales), np.float32), candidates.shape[1] - given_count
    for row in range(len(candidates)):
        sums[:] = BASE_PRODUCT
        for query_entry in range(queries.indptr[row], queries.indptr[row + 1]):
            token, weight = queries.indices[query_entry], queries.data[query_entry]
            for entry in range(token_items.indptr[token], token_items.indptr[token + 1]):
                sums[token_items.indices[entry]] += weight * token_items.data[entry]
        for entry in range(excluded.indptr[row], excluded.indptr[row + 1]):
            sums[excluded.indices[entry]] = 0
        for position in range(given_count):
            if candidates[row, position] != NO_ITEM:
                products[row, position] = sums[candidates[row, position]]
                sums[candidates[row, position]] = 0
        items, scores, min_product = np.full(k, NO_ITEM, np.int32), np.zeros(k, np.float32), np.float32(0)
        for item in range(len(sums)):
            if sums[item] > min_product and allowed_mask[item]:
                score = np.float32(item_scales[item] * np.expm1(sums[item]))
                if is_worse(scores[0], items[0], score, item):
                    replace_root(items, scores, k, item, score)
                    min_product = np.float32(0.999 * np.log1p(scores[0]))
        sort_heap(items, scores)
        for position in range(k):
            candidates[row, given_count + position] = items[position]
            products[row, given_count + position] = sums[items[position]]
