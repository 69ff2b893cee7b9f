"""Testing which attributes are related to behavior."""

import numpy as np
from scipy.sparse import csr_array

from kinrec.scoring.content.encoder import ContentEncoder
from kinrec.utils.arrays import FloatArray, SparseMatrix, count_row_entries, get_row_indices, take_rows

PAIR_SAMPLE_SIZE = 30_000
#: An attribute that is unrelated to behavior exceeds this coherence with a probability of about 1e-4.
MIN_COHERENCE = 4.0


def measure_coherence(
    matrix: SparseMatrix, vectors: SparseMatrix, encoder: ContentEncoder, rng: np.random.Generator
) -> FloatArray:
    """Return, for each block, by how many standard errors two items of one user are more similar than those of two.

    `matrix` has shape (users, items), and `vectors` a row for each item. Transposed, it tests the users' attributes.
    """
    entries = rng.integers(matrix.nnz, size=min(matrix.nnz, PAIR_SAMPLE_SIZE))
    rows = get_row_indices(matrix)[entries]
    partners = matrix.indptr[rows] + rng.integers(count_row_entries(matrix)[rows])
    # A pair that repeats would count a chance similarity several times.
    pairs = np.unique(np.sort(matrix.indices[np.stack([entries, partners], axis=1)]), axis=0)
    first, second = rng.permuted(pairs[pairs[:, 0] != pairs[:, 1]], axis=1).T
    random_partners = rng.permutation(second)
    random_partners = np.where(random_partners == first, second, random_partners)
    differences = take_rows(vectors, first).multiply(take_rows(vectors, second) - take_rows(vectors, random_partners))
    gains = encoder.sum_blocks(csr_array(differences), np.ones(vectors.shape[1]))
    return np.asarray(gains.sum(axis=1) / np.sqrt((gains**2).sum(axis=1) + 1e-12))
