"""Converting sparse candidate rows to the fixed-width rows that kernels and rankers take."""

import numpy as np

from kinrec.kernels.heaps import NO_ITEM
from kinrec.utils.arrays import FloatArray, IntArray, SparseMatrix, count_row_entries, get_row_indices


def csr_to_padded(candidates: SparseMatrix, width: int) -> tuple[IntArray, IntArray]:
    """Split each row of `candidates` into as many rows of `width` column indices as it needs, padded with NO_ITEM.

    Returns the original row index of each padded row, with shape (padded rows,), and the column indices, in their
    stored order, with shape (padded rows, width).
    """
    padded_row_counts, row_indices = -(-count_row_entries(candidates) // width), get_row_indices(candidates)
    items = np.full((padded_row_counts.sum(), width), NO_ITEM, np.int32)
    offsets = (np.cumsum(padded_row_counts) - padded_row_counts) * width - candidates.indptr[:-1]
    items.reshape(-1)[offsets[row_indices] + np.arange(candidates.nnz)] = candidates.indices
    return np.repeat(np.arange(len(padded_row_counts)), padded_row_counts), items


def select_csr_top_k(candidates: SparseMatrix, scores: FloatArray, k: int) -> tuple[IntArray, FloatArray]:
    """Return the columns of each row's `k` highest `scores`, of shape (nnz,), and those scores, padded with NO_ITEM."""
    row_indices = get_row_indices(candidates)
    order = np.lexsort((candidates.indices, -scores, row_indices))
    ranks = np.arange(candidates.nnz) - candidates.indptr[row_indices]
    shape = candidates.shape[0], min(k, ranks.max(initial=0) + 1)
    top_items, top_scores, is_kept = np.full(shape, NO_ITEM, np.int32), np.zeros(shape, np.float32), ranks < k
    positions = row_indices[is_kept], ranks[is_kept]
    top_items[positions], top_scores[positions] = candidates.indices[order[is_kept]], scores[order[is_kept]]
    return top_items, top_scores
