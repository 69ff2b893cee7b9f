"""How often items share a basket, weighted by recency, and the score of a pair."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from kinrec.data.baskets import Baskets
from kinrec.utils.arrays import (
    FloatArray,
    IntArray,
    SparseMatrix,
    get_row_indices,
    replace_values,
    sum_rows,
    take_rows,
)

#: A basket's weight is 1 / (1 + its age / this number of days).
BASKET_DECAY_DAYS = 90
#: An item's trend is its recent share of baskets over its overall share, each with a prior of TREND_PRIOR baskets.
TREND_HALF_LIFE_DAYS, TREND_PRIOR = 7, 3
#: A score is multiplied by 1 - lift ** -LIFT_EXPONENT, or at least by MIN_LIFT_FACTOR. That demotes an item which is
#: in the query item's baskets only as often as in all others, such as a shopping bag.
LIFT_EXPONENT, MIN_LIFT_FACTOR = 6, 0.01
#: Larger baskets are ignored, and only an item's latest baskets are read. Both bound the cost of a query.
MAX_BASKET_SIZE, MAX_BASKETS_PER_ITEM = 500, 5000


@dataclass(frozen=True)
class CooccurrenceIndex:
    """Each field has one element per domain."""

    #: The weights of each item's baskets that have a second item, with shape (items, baskets).
    item_baskets: list[SparseMatrix]
    #: Binary, with shape (baskets, items).
    basket_items: tuple[SparseMatrix, ...]
    #: The weighted fraction of the baskets that contain each item, with shape (items,).
    base_rates: list[FloatArray]
    #: The square root of each item's trend, with shape (items,).
    trend_factors: list[FloatArray]

    @classmethod
    def from_baskets(cls, baskets: Baskets) -> Self:
        sizes = baskets.sizes
        age_weights = (sizes <= MAX_BASKET_SIZE) / (1 + baskets.ages / BASKET_DECAY_DAYS)
        recency_weights = (sizes <= MAX_BASKET_SIZE) * 0.5 ** (baskets.ages / TREND_HALF_LIFE_DAYS)
        pair_weights = (age_weights * (sizes > 1) / np.sqrt(np.maximum(sizes - 1, 1))).astype(np.float32)
        recent_fraction = max(recency_weights.sum() / age_weights.sum(), 1e-9)
        item_baskets, base_rates, trend_factors = [], [], []
        for matrix in baskets.items:
            counts, recent_counts = age_weights @ matrix, recency_weights @ matrix
            item_baskets.append(_select_latest_baskets(matrix.T.tocsr(), pair_weights))
            base_rates.append(counts / age_weights.sum())
            trend_factors.append(np.sqrt((recent_counts + TREND_PRIOR) / (recent_fraction * counts + TREND_PRIOR)))
        return cls(item_baskets, baskets.items, base_rates, trend_factors)

    def compute_scores(self, source_domain: int, items: IntArray, domain: int) -> SparseMatrix:
        """Return a positive score for each of `items` and each item of `domain` that shares a basket with it.

        It is the weighted fraction of the query item's baskets that contain the other, adjusted for lift and trend.
        """
        weights = take_rows(self.item_baskets[source_domain], items)
        counts = csr_array(weights @ self.basket_items[domain])
        probabilities = counts.data / sum_rows(weights)[get_row_indices(counts)]
        lift_factors = 1 - (self.base_rates[domain][counts.indices] / probabilities) ** LIFT_EXPONENT
        scores = probabilities * np.maximum(lift_factors, MIN_LIFT_FACTOR) * self.trend_factors[domain][counts.indices]
        return replace_values(counts, scores)


def _select_latest_baskets(item_baskets: SparseMatrix, basket_weights: FloatArray) -> SparseMatrix:
    """Weight the entries of `item_baskets` in place, and keep each row's last MAX_BASKETS_PER_ITEM positive ones."""
    item_baskets.data = basket_weights[item_baskets.indices]
    item_baskets.eliminate_zeros()
    later_counts = item_baskets.indptr[1:][get_row_indices(item_baskets)] - np.arange(item_baskets.nnz)
    item_baskets.data[later_counts > MAX_BASKETS_PER_ITEM] = 0
    item_baskets.eliminate_zeros()
    return item_baskets
