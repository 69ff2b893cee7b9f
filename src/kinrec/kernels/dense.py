"""Dense products for a few items of each user. Unlike one BLAS call over a batch, they round alike in any batch."""

import numpy as np

from kinrec.kernels.prefetch import PREFETCH_DISTANCE, prefetch_row
from kinrec.kernels.runtime import CsrArrays, compile_kernel, compile_subroutine
from kinrec.utils.arrays import FloatArray, IntArray


@compile_kernel
def apply_affine_layer(inputs: FloatArray, layer: FloatArray) -> FloatArray:
    """Return `inputs @ layer[:-1] + layer[-1]`, for shapes (rows, input dim) and (input dim + 1, output dim)."""
    outputs = np.empty((len(inputs), layer.shape[1]), np.float32)
    for row in range(len(inputs)):
        for j in range(layer.shape[1]):
            outputs[row, j] = layer[-1, j]
        for i in range(inputs.shape[1]):
            for j in range(layer.shape[1]):
                outputs[row, j] += inputs[row, i] * layer[i, j]
    return outputs


@compile_kernel
def compute_partial_dot_products(
    user_embeddings: FloatArray, item_embeddings: FloatArray, items: IntArray, ranks: IntArray
) -> FloatArray:
    """Return each user's dot products with their row of `items`, over the first `ranks[i]` dimensions.

    `ranks` is ascending. The result has shape (ranks, users, candidates).
    """
    products = np.zeros((len(ranks), *items.shape), np.float32)
    for row in range(len(user_embeddings)):
        for position, item in enumerate(items[row]):
            _prefetch_later_row(item_embeddings, items[row], position)
            total, start = np.float32(0), 0
            for rank_index, stop in enumerate(ranks):
                user_slice, item_slice = user_embeddings[row, start:stop], item_embeddings[item, start:stop]
                for i in range(len(user_slice)):
                    total += user_slice[i] * item_slice[i]
                products[rank_index, row, position], start = total, stop
    return products


@compile_kernel
def sum_weighted_rows(weights: CsrArrays, table: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the products of several sparse matrices with `table`, and the matrices' row sums.

    `weights.data` has shape (nnz, matrices). The results have shapes (matrices, rows, dim) and (matrices, rows, 1).
    """
    matrix_count, row_count = weights.data.shape[1], len(weights.indptr) - 1
    products = np.zeros((matrix_count, row_count, table.shape[1]), np.float32)
    totals = np.zeros((matrix_count, row_count, 1), np.float32)
    for row in range(row_count):
        for entry in range(weights.indptr[row], weights.indptr[row + 1]):
            for matrix in range(matrix_count):
                weight, column = weights.data[entry, matrix], weights.indices[entry]
                totals[matrix, row, 0] += weight
                for i in range(table.shape[1]):
                    products[matrix, row, i] += weight * table[column, i]
    return products, totals


@compile_kernel
def compute_history_similarities(
    items: IntArray, item_embeddings: FloatArray, histories: CsrArrays, residual_weights: FloatArray,
    history_embeddings: FloatArray, max_history_length: int,
) -> FloatArray:  # fmt: skip
    """Aggregate the positive cosines between each of `items`, of shape (users, candidates), and the user's history.

    Returns, with shape (5, users, candidates): the maximum; the sum of squares; the sum of fourth powers; and the sums
    of squares weighted by `histories.data` and by `residual_weights`. The columns of `histories` index
    `history_embeddings`. A history longer than `max_history_length` is subsampled at a constant stride.
    """
    outputs = np.zeros((5, *items.shape), np.float32)
    unit_candidates = np.empty((items.shape[1], item_embeddings.shape[1]), np.float32)
    unit_history = np.empty((max_history_length, item_embeddings.shape[1]), np.float32)
    for row in range(len(items)):
        start, stop = histories.indptr[row], histories.indptr[row + 1]
        if start == stop:
            continue
        stride = (stop - start - 1) // max_history_length + 1
        history_items, weights = histories.indices[start:stop:stride], histories.data[start:stop:stride]
        _gather_unit_rows(unit_candidates, item_embeddings, items[row])
        _gather_unit_rows(unit_history, history_embeddings, history_items)
        cosines = unit_history[: len(history_items)] @ unit_candidates.T
        maxima, squares, fourth_powers = outputs[0, row], outputs[1, row], outputs[2, row]
        weighted_squares, residual_squares = outputs[3, row], outputs[4, row]
        for entry, weight in enumerate(weights):
            residual_weight = residual_weights[start + entry * stride]
            for position in range(len(maxima)):
                cosine = max(cosines[entry, position], np.float32(0))
                square = cosine * cosine
                maxima[position] = cosine if cosine > maxima[position] else maxima[position]
                squares[position] += square
                fourth_powers[position] += square * square
                weighted_squares[position] += square * weight
                residual_squares[position] += square * residual_weight
    return outputs


@compile_subroutine
def _gather_unit_rows(output: FloatArray, embeddings: FloatArray, row_indices: IntArray) -> None:
    for position, row in enumerate(row_indices):
        _prefetch_later_row(embeddings, row_indices, position)
        squared_norm = np.float32(1e-24)
        for i in range(embeddings.shape[1]):
            squared_norm += embeddings[row, i] * embeddings[row, i]
        scale = np.float32(1) / np.sqrt(squared_norm)
        for i in range(embeddings.shape[1]):
            output[position, i] = scale * embeddings[row, i]


@compile_subroutine
def _prefetch_later_row(embeddings: FloatArray, row_indices: IntArray, position: int) -> None:
    prefetch_row(embeddings, row_indices[min(position + PREFETCH_DISTANCE, len(row_indices) - 1)])
