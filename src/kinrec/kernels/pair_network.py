"""Scores and exact top-K of a multilayer perceptron whose first layer is user embedding + item embedding.

Users are scored one at a time against the same blocks of items, so a list does not depend on the batch.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from kinrec.kernels.heaps import NO_ITEM, select_row_top_k
from kinrec.kernels.runtime import compile_kernel, map_index_blocks, split_range
from kinrec.utils.arrays import FloatArray, IntArray, SparseMatrix

USER_BLOCK = 32
ITEM_BLOCK = 1024

#: The layers after the first, each preceded by a ReLU, with shape (inputs + 1, outputs). The last row is the bias.
Layers: TypeAlias = Sequence[FloatArray]


def select_top_k(
    users: FloatArray, items: FloatArray, layers: Layers, seen: SparseMatrix, candidates: IntArray, k: int, threads: int
) -> tuple[IntArray, FloatArray]:
    """Return each user's `k` best unseen `candidates` and their scores, both with shape (users, k).

    `users` has shape (users, dim), `items` (items, dim) and `seen` (users, items). NO_ITEM pads a short list.
    """
    top_items = np.full((len(users), k), NO_ITEM, np.int32)
    top_scores = np.full((len(users), k), -np.inf, np.float32)
    candidate_embeddings, seen, length = items[candidates], seen[:, candidates], min(k, len(candidates))

    def search_block(rows: IntArray) -> None:
        for row in rows:
            scores = _score_items(users[row], candidate_embeddings, layers)
            scores[seen.indices[seen.indptr[row] : seen.indptr[row + 1]]] = -np.inf
            top_items[row, :length], top_scores[row, :length] = select_row_top_k(candidates[None], scores[None], k)

    if k:
        map_index_blocks(search_block, len(users), USER_BLOCK, threads)
    return top_items, top_scores


def score_pairs(users: FloatArray, items: FloatArray, layers: Layers, candidates: SparseMatrix) -> FloatArray:
    """Score each user's row of `candidates`, with shape (nnz,)."""
    scores = np.empty(candidates.nnz, np.float32)
    for user, start, stop in zip(users, candidates.indptr, candidates.indptr[1:], strict=False):
        scores[start:stop] = _score_items(user, items[candidates.indices[start:stop]], layers)
    return scores


def _score_items(user: FloatArray, items: FloatArray, layers: Layers) -> FloatArray:
    scores = np.empty(len(items), np.float32)
    for block in split_range(len(items), ITEM_BLOCK):
        activations, bias = items[block], user
        for layer in layers:
            activations, bias = _apply_bias_and_relu(activations, bias) @ layer[:-1], layer[-1]
        scores[block] = activations[:, 0] + bias[0]
    return scores


@compile_kernel
def _apply_bias_and_relu(activations: FloatArray, bias: FloatArray) -> FloatArray:
    result = np.empty_like(activations)
    for row in range(activations.shape[0]):
        for column in range(activations.shape[1]):
            result[row, column] = max(activations[row, column] + bias[column], np.float32(0))
    return result
