"""Alternating least squares for implicit feedback (Hu, Koren and Volinsky, 2008).

The loss is  Σ c (t - x·y)²  over stored entries,  + Σ (x·y)²  over all the others,  + Σ λ |x|² + Σ λ |y|².

Each half-step first rotates both sides into the eigenbasis of the fixed side's Gram matrix. The rotation changes no
score, and diagonalizes the term that is common to all rows. That diagonal is then a near-perfect preconditioner, and a
conjugate-gradient step reads only the row's stored entries.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from kinrec.kernels.runtime import BlockMapper, compile_kernel, compile_subroutine, run_with_block_mapper, split_range
from kinrec.utils.arrays import FloatArray, IntArray, SparseMatrix
from kinrec.utils.workers import LOCAL_WORKERS, Workers

BLOCK_ROWS = 1024
#: Conjugate-gradient steps for each row in a half-step.
HALF_STEP_CG_STEPS = 2
#: The fold-in `step_count` of a new model. From zero, it comes within about 1% of the exact solution.
FOLD_IN_CG_STEPS = 8


@dataclass(frozen=True)
class LeastSquaresProblem:
    """The users' or the items' side. An entry's target t is its row's `scale` times its column's.

    `confidence` has shape (rows, columns), `scale` and `ridge` (rows,), and `embeddings` (rows, dim).
    """

    confidence: SparseMatrix
    scale: FloatArray
    ridge: FloatArray
    embeddings: FloatArray

    def take_rows(self, rows: slice) -> "LeastSquaresProblem":
        return LeastSquaresProblem(self.confidence[rows], self.scale[rows], self.ridge[rows], self.embeddings[rows])


def run_als_half_step(
    side: LeastSquaresProblem,
    fixed: LeastSquaresProblem,
    map_blocks: BlockMapper,
    relaxation: float = 1.0,
    workers: Workers = LOCAL_WORKERS,
) -> FloatArray:
    """Improve `side.embeddings` in place, rotate `fixed.embeddings` with them, and return the (dim, dim) rotation.

    Each solver step is multiplied by the over-relaxation factor `relaxation`. Any value below 2 lowers the loss.
    """
    fixed_blocks = split_range(len(fixed.embeddings), 2 * BLOCK_ROWS)
    gram = sum(map_blocks(lambda rows: fixed.embeddings[rows].T @ fixed.embeddings[rows], fixed_blocks))
    eigenvalues, basis = np.linalg.eigh(gram)
    eigenvalues, basis = np.maximum(eigenvalues[::-1], 0), np.ascontiguousarray(basis[:, ::-1])
    solve = partial(_solve_shard, fixed.embeddings, fixed.scale, eigenvalues, basis, relaxation)

    def rotate_block(rows: slice) -> None:
        fixed.embeddings[rows] = fixed.embeddings[rows] @ basis

    map_blocks(rotate_block, fixed_blocks)
    if not workers.is_remote:
        solve(map_blocks, side)
        return basis
    shards = split_range(len(side.embeddings), workers.compute_shard_size(len(side.embeddings), BLOCK_ROWS))
    solutions = workers.map(partial(run_with_block_mapper, solve, workers.threads or 1), map(side.take_rows, shards))
    for rows, embeddings in zip(shards, solutions, strict=True):
        side.embeddings[rows] = embeddings
    return basis


def _solve_shard(
    fixed: FloatArray,
    fixed_scale: FloatArray,
    eigenvalues: FloatArray,
    basis: FloatArray,
    relaxation: float,
    map_blocks: BlockMapper,
    side: LeastSquaresProblem,
) -> FloatArray:
    def solve_block(rows: slice) -> None:
        confidence, embeddings = side.confidence, side.embeddings[rows] @ basis
        indptr = confidence.indptr[rows.start : rows.stop + 1]
        _solve_rows(
            embeddings, side.scale[rows], side.ridge[rows], indptr, confidence.indices, confidence.data,
            fixed, fixed_scale, eigenvalues, basis[:0], HALF_STEP_CG_STEPS, np.float32(relaxation),
        )  # fmt: skip
        side.embeddings[rows] = embeddings

    map_blocks(solve_block, split_range(len(side.embeddings), BLOCK_ROWS))
    return side.embeddings


def solve_fold_in(
    side: LeastSquaresProblem,
    fixed: FloatArray,
    fixed_scale: FloatArray,
    gram: FloatArray,
    step_count: int,
) -> FloatArray:
    """Solve `side.embeddings`, which must be zero, in place by `step_count` conjugate-gradient steps, and return them.

    `fixed` has shape (columns, dim), and may be a subset of the embeddings that make up `gram`. `gram` has shape
    (dim, dim), or (dim,) for a diagonal matrix, which is faster.
    """
    confidence, diagonal = side.confidence, gram if gram.ndim == 1 else gram.diagonal().copy()
    off_diagonal = np.empty((0, len(gram)), np.float32) if gram.ndim == 1 else gram - np.diag(diagonal)
    _solve_rows(
        side.embeddings, side.scale, side.ridge, confidence.indptr, confidence.indices, confidence.data,
        fixed, fixed_scale, diagonal, off_diagonal, step_count, np.float32(1),
    )  # fmt: skip
    return side.embeddings


@compile_kernel
def _solve_rows(
    embeddings: FloatArray, scale: FloatArray, ridge: FloatArray, indptr: IntArray, columns: IntArray,
    confidence: FloatArray, fixed: FloatArray, fixed_scale: FloatArray, gram_diagonal: FloatArray,
    gram_off_diagonal: FloatArray, step_count: int, relaxation: np.float32,
) -> None:  # fmt: skip
    """Run preconditioned conjugate gradients on  (G + λ + Σ (c - 1) y yᵀ) x = Σ c t y  for each row x.

    G is the Gram matrix. `gram_off_diagonal` has no rows if G is diagonal; otherwise `embeddings` must be zero.
    """
    dim = embeddings.shape[1]
    diagonal, residual = np.empty(dim, np.float32), np.empty(dim, np.float32)
    direction, product = np.empty(dim, np.float32), np.empty(dim, np.float32)
    zero = np.float32(0)
    for row in range(len(embeddings)):
        x, start, stop = embeddings[row], indptr[row], indptr[row + 1]
        is_rank_one = stop - start <= 1 and not len(gram_off_diagonal)
        if is_rank_one:
            x[:] = 0  # From zero, one step solves such a row exactly.
        for f in range(dim):
            diagonal[f] = gram_diagonal[f] + ridge[row]
            residual[f] = diagonal[f] * x[f]
        _add_entry_terms(residual, x, scale[row], start, stop, columns, confidence, fixed, fixed_scale)
        direction[:] = 0
        previous_squared_residual = np.float32(1)
        row_relaxation = np.float32(1) if is_rank_one else relaxation
        for _ in range(1 if is_rank_one else step_count):
            squared_residual = zero
            for f in range(dim):
                product[f] = residual[f] / diagonal[f]
                squared_residual += residual[f] * product[f]
            if squared_residual < 1e-20:
                break
            momentum = squared_residual / previous_squared_residual
            for f in range(dim):
                direction[f] = product[f] + momentum * direction[f]
                product[f] = diagonal[f] * direction[f]
            for g in range(len(gram_off_diagonal)):
                for f in range(dim):
                    product[f] += gram_off_diagonal[g, f] * direction[g]
            _add_entry_terms(product, direction, zero, start, stop, columns, confidence, fixed, fixed_scale)
            curvature = zero
            for f in range(dim):
                curvature += direction[f] * product[f]
            step_size = squared_residual / curvature
            for f in range(dim):
                x[f] -= row_relaxation * step_size * direction[f]
                residual[f] -= step_size * product[f]
            previous_squared_residual = squared_residual


@compile_subroutine
def _add_entry_terms(
    out: FloatArray, x: FloatArray, scale: np.float32, start: int, stop: int,
    columns: IntArray, confidence: FloatArray, fixed: FloatArray, fixed_scale: FloatArray,
) -> None:  # fmt: skip
    """Add  Σ ((c - 1) y·x - c t) y  to `out`. The loop is unrolled by four to reuse the loads of `x` and `out`."""
    one = np.float32(1)
    while start + 4 <= stop:
        i, j, k, m = columns[start], columns[start + 1], columns[start + 2], columns[start + 3]
        a = b = c = d = np.float32(0)
        for f in range(len(x)):
            a += fixed[i, f] * x[f]
            b += fixed[j, f] * x[f]
            c += fixed[k, f] * x[f]
            d += fixed[m, f] * x[f]
        a = (confidence[start] - one) * a - confidence[start] * scale * fixed_scale[i]
        b = (confidence[start + 1] - one) * b - confidence[start + 1] * scale * fixed_scale[j]
        c = (confidence[start + 2] - one) * c - confidence[start + 2] * scale * fixed_scale[k]
        d = (confidence[start + 3] - one) * d - confidence[start + 3] * scale * fixed_scale[m]
        for f in range(len(x)):
            out[f] += a * fixed[i, f] + b * fixed[j, f] + c * fixed[k, f] + d * fixed[m, f]
        start += 4
    for entry in range(start, stop):
        i = columns[entry]
        a = np.float32(0)
        for f in range(len(x)):
            a += fixed[i, f] * x[f]
        a = (confidence[entry] - one) * a - confidence[entry] * scale * fixed_scale[i]
        for f in range(len(x)):
            out[f] += a * fixed[i, f]
