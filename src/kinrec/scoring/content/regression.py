"""Maps from attributes to behavior: embeddings of the interactions, and ridge regression onto them."""

import numpy as np
from scipy.sparse import csr_array

from kinrec.utils.arrays import (
    FloatArray,
    SparseMatrix,
    count_column_entries,
    count_row_entries,
    get_row_indices,
    replace_values,
    sum_rows,
    take_rows,
)

POWER_ITERATIONS, OVERSAMPLING = 2, 8
CONJUGATE_GRADIENT_STEPS = 10


def normalize_interactions(matrix: SparseMatrix) -> SparseMatrix:
    """Damp the rows of active users and the columns of popular items."""
    user_scales, item_scales = (sum_rows(matrix) + 1) ** -0.5, (count_column_entries(matrix) + 3.0) ** -0.25
    return replace_values(matrix, matrix.data * user_scales[get_row_indices(matrix)] * item_scales[matrix.indices])


def compute_item_basis(matrix: SparseMatrix, rank: int) -> tuple[FloatArray, FloatArray]:
    """Return the leading right singular vectors of `matrix`, with shape (items, at most `rank`), and their values.

    The randomized SVD starts on the users' side, so adding items without events changes no other item's row.
    """
    if (is_informative := count_row_entries(matrix) > 1).any():  # A single entry relates no two items.
        matrix = take_rows(matrix, np.flatnonzero(is_informative))
    projections = np.random.default_rng(0).standard_normal((matrix.shape[0], rank + OVERSAMPLING), np.float32)
    for _ in range(POWER_ITERATIONS + 1):
        basis = matrix.T @ projections
        basis = basis @ _compute_whitening_matrix(basis)
        projections = matrix @ basis
    eigenvalues, eigenvectors = np.linalg.eigh(projections.T @ projections)
    return basis @ eigenvectors[:, ::-1][:, :rank], np.sqrt(np.abs(eigenvalues[::-1][:rank]))


def fit_ridge(inputs: SparseMatrix, targets: FloatArray, row_weights: FloatArray, ridge: float) -> FloatArray:
    """Return W such that `inputs @ W` predicts the deviation of `targets`, of shape (rows, count), from their mean.

    Preconditioned conjugate gradients solve for all columns at once, in time linear in `inputs.nnz`.
    """
    weights, transposed = row_weights.astype(np.float32)[:, None], csr_array(inputs.T)
    deviations = (targets - row_weights @ targets / (row_weights.sum() + 1e-12)).astype(np.float32)
    preconditioner = 1 / (transposed.power(2) @ weights + ridge)
    residuals = transposed @ (weights * deviations)
    solution, directions = np.zeros_like(residuals), preconditioner * residuals
    errors = (residuals * directions).sum(axis=0)
    for _ in range(CONJUGATE_GRADIENT_STEPS):
        products = transposed @ (weights * (inputs @ directions)) + ridge * directions
        step_sizes = errors / ((directions * products).sum(axis=0) + 1e-20)
        solution += step_sizes * directions
        residuals -= step_sizes * products
        previous_errors, errors = errors, (preconditioner * residuals**2).sum(axis=0)
        directions = preconditioner * residuals + errors / (previous_errors + 1e-20) * directions
    return np.asarray(solution)


def _compute_whitening_matrix(basis: FloatArray) -> FloatArray:
    """Return W such that `basis @ W` is orthonormal. It drops dependent columns, and keeps zero rows exactly zero."""
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T.astype(np.float64) @ basis)
    is_independent = eigenvalues > 1e-9 * eigenvalues[-1]
    return np.asarray(eigenvectors[:, is_independent] / np.sqrt(eigenvalues[is_independent]), np.float32)
