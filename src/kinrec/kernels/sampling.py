"""Positive and negative sampling from the rows of a CSR matrix with sorted indices.

A negative is drawn as a rank among the columns that a row does not store, so no draw is rejected, however dense the
row. `sampling_torch` has the same functions for a matrix on the training device.
"""

import numpy as np

from kinrec.kernels.runtime import compile_kernel, compile_subroutine
from kinrec.utils.arrays import FloatArray, IntArray, SparseMatrix, count_row_entries

#: The column index that pads a sample.
NO_COLUMN = -1
#: Draws for a negative that no followed user has. After these, the last draw is accepted.
MAX_NEGATIVE_ATTEMPTS = 4


def sample_positives(matrix: SparseMatrix, row_indices: IntArray, count: int, rng: np.random.Generator) -> IntArray:
    """Sample stored columns uniformly with replacement, with shape (rows, count). An empty row gives NO_COLUMN."""
    return _sample_stored(matrix.indptr, matrix.indices, row_indices, rng.random((len(row_indices), count)))


def sample_negatives(matrix: SparseMatrix, row_indices: IntArray, count: int, rng: np.random.Generator) -> IntArray:
    """Sample absent columns uniformly with replacement, with shape (rows, count). A full row gives NO_COLUMN."""
    uniforms = rng.random((len(row_indices), count))
    return _sample_absent(matrix.indptr, matrix.indices, matrix.shape[1], row_indices, uniforms)


def sample_distinct_negatives(matrix: SparseMatrix, count: int, rng: np.random.Generator) -> tuple[IntArray, IntArray]:
    """Sample at most `count` absent columns of every row, uniformly without replacement.

    Returns the row index and the column of each sample, grouped by row.
    """
    absent_counts = matrix.shape[1] - count_row_entries(matrix)
    ranks = [rng.choice(size, min(count, size), replace=False) for size in absent_counts.tolist()]
    row_indices = np.repeat(np.arange(len(ranks)), np.minimum(absent_counts, count))
    flat_ranks = np.concatenate([np.empty(0, np.int64), *ranks])
    return row_indices, get_absent_columns(matrix, row_indices, flat_ranks[:, None])[:, 0]


def get_absent_columns(matrix: SparseMatrix, row_indices: IntArray, ranks: IntArray) -> IntArray:
    """Map `ranks`, with shape (rows, count), to columns: rank n is the n-th column that the row does not store."""
    return _map_ranks(matrix.indptr, matrix.indices, row_indices, ranks)


def sample_social_items(
    matrix: SparseMatrix, social_graph: SparseMatrix, rng: np.random.Generator
) -> tuple[IntArray, IntArray, IntArray]:
    """Sample the social and the negative item of SBPR for each entry of `matrix`.

    Returns three arrays of shape (nnz,): an item that followed users have and the user lacks, or NO_COLUMN; the number
    of followed users who have it; and an item that the user lacks and, if the attempts find one, they lack too.
    """
    uniforms = rng.random((matrix.nnz, 1 + MAX_NEGATIVE_ATTEMPTS))
    return _sample_social(
        matrix.indptr, matrix.indices, matrix.shape[1], social_graph.indptr, social_graph.indices, uniforms
    )


def compute_inclusion_probabilities(weights: FloatArray, sample_size: int) -> FloatArray:
    """Return probabilities that are proportional to `weights`, are capped at 1, and sum to `sample_size`."""
    if sample_size >= len(weights):
        return np.ones(len(weights))
    descending = np.sort(weights)[::-1]
    # If the first n columns have probability 1, the others divide the remainder. The smallest feasible n is correct.
    scales = (sample_size - np.arange(sample_size)) / np.cumsum(descending[::-1])[::-1][:sample_size]
    return np.asarray(np.minimum(weights * scales[np.argmax(descending[:sample_size] * scales <= 1)], 1))


@compile_kernel
def _sample_stored(indptr: IntArray, columns: IntArray, row_indices: IntArray, uniforms: FloatArray) -> IntArray:
    samples = np.full(uniforms.shape, NO_COLUMN, np.int32)
    for index, row in enumerate(row_indices):
        length = indptr[row + 1] - indptr[row]
        if length > 0:
            for position in range(uniforms.shape[1]):
                samples[index, position] = columns[indptr[row] + int(uniforms[index, position] * length)]
    return samples


@compile_kernel
def _sample_absent(
    indptr: IntArray, columns: IntArray, column_count: int, row_indices: IntArray, uniforms: FloatArray
) -> IntArray:
    samples = np.empty(uniforms.shape, np.int32)
    for index, row in enumerate(row_indices):
        for position in range(uniforms.shape[1]):
            stored = columns[indptr[row] : indptr[row + 1]]
            samples[index, position] = _draw_absent_column(stored, column_count, uniforms[index, position])
    return samples


@compile_kernel
def _map_ranks(indptr: IntArray, columns: IntArray, row_indices: IntArray, ranks: IntArray) -> IntArray:
    result = np.empty(ranks.shape, np.int32)
    for index, row in enumerate(row_indices):
        for position in range(ranks.shape[1]):
            result[index, position] = _get_absent_column(columns[indptr[row] : indptr[row + 1]], ranks[index, position])
    return result


@compile_subroutine
def _draw_absent_column(stored: IntArray, column_count: int, uniform: float) -> int:
    if len(stored) == column_count:
        return NO_COLUMN
    return _get_absent_column(stored, int(uniform * (column_count - len(stored))))


@compile_subroutine
def _get_absent_column(stored: IntArray, rank: int) -> int:
    """Return the `rank`-th column that is not in the sorted array `stored`, by binary search."""
    low, high = 0, len(stored)
    while low < high:
        middle = (low + high) >> 1
        is_before = stored[middle] - middle <= rank
        low, high = middle + 1 if is_before else low, high if is_before else middle
    return rank + low


@compile_kernel
def _sample_social(
    indptr: IntArray, columns: IntArray, column_count: int,
    graph_indptr: IntArray, followees: IntArray, uniforms: FloatArray,
) -> tuple[IntArray, IntArray, IntArray]:  # fmt: skip
    social_items, followee_counts = np.full(len(columns), NO_COLUMN, np.int32), np.zeros(len(columns), np.int32)
    negatives = np.empty(len(columns), np.int32)
    counts, candidates = np.zeros(column_count, np.int32), np.empty(column_count + 1, np.int32)
    for row in range(len(indptr) - 1):
        stored, candidate_count = columns[indptr[row] : indptr[row + 1]], 0
        if not len(stored):
            continue
        for column in stored:  # A nonzero count keeps the user's items out of `candidates`.
            counts[column] = 1
        for followee in followees[graph_indptr[row] : graph_indptr[row + 1]]:
            for column in columns[indptr[followee] : indptr[followee + 1]]:
                candidates[candidate_count] = column
                candidate_count += counts[column] == 0
                counts[column] += 1
        for entry in range(indptr[row], indptr[row + 1]):
            if candidate_count:
                social_items[entry] = candidates[int(uniforms[entry, 0] * candidate_count)]
                followee_counts[entry] = counts[social_items[entry]]
            for uniform in uniforms[entry, 1:]:
                negatives[entry] = _draw_absent_column(stored, column_count, uniform)
                if not counts[negatives[entry]]:
                    break
        for counted_columns in stored, candidates[:candidate_count]:
            for column in counted_columns:
                counts[column] = 0
    return social_items, followee_counts, negatives
