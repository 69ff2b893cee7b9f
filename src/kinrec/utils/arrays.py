"""Array type aliases, and operations on CSR matrices."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack

FloatArray: TypeAlias = NDArray[np.floating[Any]]
IntArray: TypeAlias = NDArray[np.integer[Any]]
BoolArray: TypeAlias = NDArray[np.bool_]
SparseMatrix: TypeAlias = "csr_array[Any, tuple[int, int]]"

#: Arrays by name, as a safetensors file holds them.
Tensors: TypeAlias = dict[str, NDArray[Any]]

#: The maximum that popularity adds to a score where it only breaks ties.
TIE_BREAK_SCALE = 1e-5
_CSR_ATTRIBUTES = vars(csr_array((0, 0)))


def build_matrix(data: NDArray[Any], indices: IntArray, indptr: IntArray, column_count: int) -> SparseMatrix:
    """Return the CSR matrix of consistent arrays, without SciPy's validation, which would dominate a small query."""
    index_dtype = np.promote_types(indices.dtype, indptr.dtype)
    matrix: SparseMatrix = csr_array.__new__(csr_array)
    vars(matrix).update(
        _CSR_ATTRIBUTES,
        _shape=(len(indptr) - 1, int(column_count)),
        data=data,
        indices=indices.astype(index_dtype, copy=False),
        indptr=indptr.astype(index_dtype, copy=False),
    )
    return matrix


def count_row_entries(matrix: SparseMatrix) -> IntArray:
    return matrix.indptr[1:] - matrix.indptr[:-1]


def build_indptr(row_lengths: IntArray) -> IntArray:
    """Return the CSR row offsets for `row_lengths`, with shape (rows + 1,)."""
    indptr = np.zeros(len(row_lengths) + 1, np.int64)
    np.add.accumulate(row_lengths, dtype=np.int64, out=indptr[1:])
    return indptr


def count_column_entries(matrix: SparseMatrix) -> IntArray:
    counts = np.zeros(matrix.shape[1], np.int64)
    np.add.at(counts, matrix.indices, 1)  # Unlike `bincount`, this does not copy the indices.
    return counts


def get_row_indices(matrix: SparseMatrix) -> IntArray:
    """Return the row index of each stored entry, with shape (nnz,)."""
    return np.arange(matrix.shape[0], dtype=np.int32).repeat(count_row_entries(matrix))


def replace_values(matrix: SparseMatrix, values: FloatArray) -> SparseMatrix:
    """Return a float32 matrix that holds `values`, with shape (nnz,), and reuses the index arrays of `matrix`."""
    return build_matrix(values.astype(np.float32, copy=False), matrix.indices, matrix.indptr, matrix.shape[1])


def sum_rows(matrix: SparseMatrix) -> FloatArray:
    return np.asarray(matrix.sum(axis=1))


def build_row_mean_matrix(matrix: SparseMatrix) -> SparseMatrix:
    """Return the sparsity pattern of `matrix` with each value 1 / the number of entries in its row."""
    return replace_values(matrix, 1 / count_row_entries(matrix)[get_row_indices(matrix)])


def replace_values_and_prune(matrix: SparseMatrix, values: FloatArray) -> SparseMatrix:
    """Return a copy of `matrix` that holds `values`, without the entries whose new value is zero."""
    result = replace_values(matrix, values).copy()
    result.eliminate_zeros()
    return result


def compute_tie_break_bias(matrix: SparseMatrix) -> FloatArray:
    """Return a popularity bias of at most TIE_BREAK_SCALE per column. It orders items whose scores are near zero."""
    counts = count_column_entries(matrix)
    return np.asarray(TIE_BREAK_SCALE * counts / counts.max(), np.float32)


def compute_row_norms(embeddings: FloatArray) -> FloatArray:
    """Return the Euclidean norm of each row."""
    return np.asarray(np.sqrt(np.einsum("if,if->i", embeddings, embeddings)))


def normalize_rows(embeddings: FloatArray) -> FloatArray:
    """Scale each row to unit Euclidean norm. A zero row stays zero."""
    return embeddings / np.maximum(compute_row_norms(embeddings), 1e-12)[:, None]


def create_empty_matrix(row_count: int, column_count: int) -> SparseMatrix:
    indices, indptr = np.empty(0, np.int32), np.zeros(row_count + 1, np.int32)
    return build_matrix(np.empty(0, np.float32), indices, indptr, column_count)


def padded_to_csr(columns: IntArray, values: FloatArray, column_count: int) -> SparseMatrix:
    """Build a matrix from `columns` and `values`, both with shape (rows, count). A column below 0 is padding."""
    is_entry = columns >= 0
    arrays = values[is_entry].astype(np.float32), columns[is_entry], build_indptr(is_entry.sum(axis=1))
    return build_matrix(*arrays, column_count)


def build_one_hot_matrix(columns: IntArray, column_count: int) -> SparseMatrix:
    """Return a one-hot row for each of `columns`. A column below 0 gives an empty row."""
    return padded_to_csr(columns[:, None], np.ones((len(columns), 1)), column_count)


def get_entry_indices(matrix: SparseMatrix, row_indices: IntArray) -> tuple[IntArray, IntArray]:
    """Return the indices into `matrix.data` of the selected rows' entries, and their indptr. A row below 0 is empty."""
    return select_row_ranges(matrix.indptr, row_indices)


def select_row_ranges(indptr: IntArray, row_indices: IntArray) -> tuple[IntArray, IntArray]:
    """As `get_entry_indices`, for any arrays whose rows start at the offsets `indptr`."""
    if len(row_indices) == 1 and (row := int(row_indices[0])) >= 0:  # A query of one user takes many single rows.
        start, stop = indptr[row : row + 2].tolist()
        return np.arange(start, stop), np.array([0, stop - start])
    row_starts = indptr[row_indices]
    row_lengths = np.where(row_indices < 0, 0, indptr[row_indices + 1] - row_starts)
    new_indptr = build_indptr(row_lengths)
    return np.arange(new_indptr[-1]) + (row_starts - new_indptr[:-1]).repeat(row_lengths), new_indptr


def take_rows(matrix: SparseMatrix, row_indices: IntArray) -> SparseMatrix:
    """Return the selected rows of `matrix`. An index below 0 gives an empty row."""
    entries, indptr = get_entry_indices(matrix, row_indices)
    arrays = matrix.data[entries], matrix.indices[entries], indptr.astype(matrix.indptr.dtype)
    return build_matrix(*arrays, matrix.shape[1])


def filter_entries(matrix: SparseMatrix, entry_mask: BoolArray) -> SparseMatrix:
    """Return the entries of `entry_mask`, which has shape (nnz,), in their stored order."""
    indptr = build_indptr(entry_mask.astype(np.int32))[matrix.indptr].astype(matrix.indptr.dtype)
    return build_matrix(matrix.data[entry_mask], matrix.indices[entry_mask], indptr, matrix.shape[1])


def hstack_matrices(matrices: Sequence[SparseMatrix]) -> SparseMatrix:
    return matrices[0] if len(matrices) == 1 else csr_array(hstack(matrices, format="csr"))


def drop_empty_columns(matrix: SparseMatrix) -> tuple[SparseMatrix, IntArray]:
    """Return `matrix` without its empty columns, and the original indices of the remaining columns."""
    columns, new_indices = np.unique(matrix.indices, return_inverse=True)
    return build_matrix(matrix.data, new_indices.astype(np.int32), matrix.indptr, len(columns)), columns


def gather_entries(matrix: SparseMatrix, columns: IntArray) -> FloatArray:
    """Return `matrix[row, columns[row, position]]`, with the shape of `columns`. Negative padding gives 0."""
    row_indices, positions = np.nonzero(columns >= 0)
    values = np.zeros(columns.shape, matrix.dtype)
    if len(row_indices):
        values[row_indices, positions] = matrix[row_indices, columns[row_indices, positions]]
    return values


def compute_hit_mask(columns: IntArray, matrix: SparseMatrix) -> BoolArray:
    """Return whether each value of `gather_entries` is nonzero."""
    return np.not_equal(gather_entries(matrix, columns), 0)
