"""Weight initialization. iALS scores lie roughly in [0, 1], so its embeddings need rescaling to serve as logits."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kinrec.models.ials.factorization import Factorization
from kinrec.scoring import FactorScorer
from kinrec.utils.arrays import (
    FloatArray,
    SparseMatrix,
    compute_row_norms,
    count_column_entries,
    count_row_entries,
    get_row_indices,
)

#: The number of interactions from which the mean score is estimated.
SCORE_SAMPLE_SIZE = 20_000


@dataclass(frozen=True)
class WarmStart:
    """iALS embeddings that initialize another model."""

    #: Shape (users, dim).
    users: FloatArray
    #: Per relation, shape (items, dim).
    items: tuple[FloatArray, ...]
    #: The diagonal of the items' Gram matrix, which iALS leaves diagonal, plus the ridge. Shape (dim,).
    spectrum: FloatArray
    #: The iALS model itself, if the fit can fall back to it.
    scorer: FactorScorer | None = None

    @classmethod
    def from_factorization(cls, factorization: Factorization) -> Self:
        gram_diagonal = sum(np.einsum("if,if->f", items, items) for items in factorization.items)
        return cls(factorization.users, factorization.items, np.asarray(gram_diagonal + factorization.loss.ridge))

    def select_domain(self, domain_index: int) -> Self:
        return replace(self, items=(self.items[domain_index],))

    def concatenate_relations(self) -> Self:
        """Return the warm start for all relations stacked into one."""
        return replace(self, items=(np.concatenate(self.items),))


def compute_log_odds(matrix: SparseMatrix) -> FloatArray:
    """Return each column's smoothed log-odds. As initial biases, they save thousands of steps over zeros."""
    counts = count_column_entries(matrix)
    return np.asarray(np.log((counts + 0.5) / (np.count_nonzero(count_row_entries(matrix)) - counts + 0.5)))


def normalize_embeddings(embeddings: FloatArray, norm: float) -> FloatArray:
    """Scale each row to about `norm`. Rows near zero stay near zero, because their direction is noise."""
    norms = compute_row_norms(embeddings)
    return np.asarray(embeddings * (norm / (norms + 0.01 * norms.mean() + 1e-12))[:, None], np.float32)


def scale_item_embeddings(items: FloatArray, users: FloatArray, matrix: SparseMatrix, mean_score: float) -> FloatArray:
    """Scale `items` so that the interactions of the (users, items) `matrix` score `mean_score` on average."""
    stride = matrix.nnz // SCORE_SAMPLE_SIZE + 1
    scores = np.einsum("ef,ef->e", users[get_row_indices(matrix)[::stride]], items[matrix.indices[::stride]])
    # Where regularization shrank a relation to nearly zero, its embeddings are noise and must stay small.
    return items * np.float32(mean_score / max(scores.mean(), 0.01 * compute_row_norms(users).mean(), 1e-12))
