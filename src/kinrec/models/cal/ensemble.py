"""Adding the scores of the warm start to those of the trained autoencoder, as one factor model."""

import numpy as np

from kinrec.models.initialization import scale_item_embeddings
from kinrec.scoring import Factors
from kinrec.scoring.fold_in import ConcatenatedFoldIn
from kinrec.utils.arrays import SparseMatrix


def blend_with_ials(
    factors: Factors, ials_factors: Factors, matrix: SparseMatrix, mean_score: float, ials_share: float
) -> Factors:
    """Return concatenated factors whose score is the weighted mean of the two models' scores.

    The iALS scores are first scaled so that the interactions of `matrix` score `mean_score` on average.
    """
    assert ials_factors.fold_in
    ials_items = scale_item_embeddings(ials_factors.items, ials_factors.users, matrix, ials_share * mean_score)
    share = np.float32(1 - ials_share)
    return Factors(
        np.hstack([factors.users, ials_factors.users]),
        np.hstack([share * factors.items, ials_items]),
        share * factors.bias,
        factors.fold_in and ConcatenatedFoldIn((factors.fold_in, ials_factors.fold_in)),
    )
