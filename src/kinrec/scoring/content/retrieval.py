"""Retrieval by attributes: a random walk from a user's items, through their tokens, to items in demand."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from kinrec.kernels.runtime import CsrArrays
from kinrec.kernels.sparse_product import select_product_top_k
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    create_empty_matrix,
    get_row_indices,
    padded_to_csr,
    replace_values_and_prune,
    sum_rows,
)
from kinrec.utils.type_tags import register_persistent_type

MAX_TOKEN_ITEMS = 128


@register_persistent_type("content.inverted_index")
@dataclass(frozen=True)
class InvertedIndex:
    #: Each token's most probable items, relative to the first, with shape (tokens, items).
    postings: SparseMatrix
    #: The weight of each token's first item.
    token_scales: FloatArray
    #: A user's walk passes through this many tokens.
    max_user_tokens: int = 24

    @classmethod
    def from_vectors(cls, vectors: SparseMatrix, token_weights: FloatArray, item_weights: FloatArray) -> Self:
        values = (
            np.maximum(vectors.data, 0) * item_weights[get_row_indices(vectors)] * (token_weights > 0)[vectors.indices]
        )
        postings = csr_array(replace_values_and_prune(vectors, values).T)
        tokens, maxima = get_row_indices(postings), postings.max(axis=1).toarray()
        ranks = np.empty(postings.nnz, np.int64)
        ranks[np.lexsort((-postings.data, tokens))] = np.arange(postings.nnz) - postings.indptr[tokens]
        token_scales = token_weights * maxima / np.sqrt(sum_rows(postings) + 1e-12)
        postings = replace_values_and_prune(postings, postings.data / maxima[tokens] * (ranks < MAX_TOKEN_ITEMS))
        return cls(postings, token_scales.astype(np.float32))

    @cached_property
    def posting_arrays(self) -> CsrArrays:
        return CsrArrays.from_matrix(self.postings)

    def select_items(
        self, history: SparseMatrix, vectors: CsrArrays, seen: SparseMatrix, allowed_mask: BoolArray | None, count: int
    ) -> IntArray:
        """Return allowed, unseen items for each row of `history`, with shape (users, count), padded with NO_ITEM."""
        token_count, item_count = self.postings.shape
        no_tokens = CsrArrays.from_matrix(create_empty_matrix(history.shape[0], token_count))
        tokens, weights = select_product_top_k(
            CsrArrays.from_matrix(history), vectors, self.token_scales, no_tokens, self.max_user_tokens
        )
        profiles = CsrArrays.from_matrix(padded_to_csr(tokens, weights, token_count))
        item_scales = np.ones(item_count, np.float32) if allowed_mask is None else allowed_mask.astype(np.float32)
        return select_product_top_k(profiles, self.posting_arrays, item_scales, CsrArrays.from_matrix(seen), count)[0]
