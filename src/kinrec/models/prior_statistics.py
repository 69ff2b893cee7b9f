"""The significance tests that choose a weight of the popularity prior from the results of queries.

The weight maximizes the lower confidence bound of the paired NDCG difference to popularity alone, whose own bound is 0.
So weak evidence gives a strong prior, and no evidence gives the ranking of `popular`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse import csr_array

from kinrec.utils.arrays import FloatArray, IntArray

#: From the model alone to popularity alone.
WEIGHT_GRID = np.array([0, *2.0 ** np.arange(-10, 15), np.inf], np.float32)
#: In standard errors: a significant difference, and the lead at which the model alone ends the search.
SIGNIFICANT_LEAD, DECISIVE_LEAD = 2.0, 5.0
#: The bound that chooses among the significant weights is narrower, because the final fit has more data than a fold.
SELECTION_WIDTH = 1.0
#: A domain's queries are evaluated in blocks, until the result is decisive or there are this many.
QUERY_BLOCK_SIZE, MIN_DECISIVE_QUERY_COUNT, MAX_QUERY_COUNT = 512, 20, 4096
#: Queries are post-stratified by history length: none, one interaction, and more. No query's weight exceeds this.
STRATUM_COUNT, MAX_QUERY_WEIGHT = 3, 8.0
#: Above this fraction of cold-start users, a domain needs a holdout that includes some.
MIN_COLD_START_FRACTION = 0.2


class QueryResults(NamedTuple):
    #: Shape (queries,).
    users: IntArray
    strata: IntArray
    #: Shape (queries, weights): the NDCG, and the fraction of the list that the model alone would not have listed.
    ndcg: FloatArray
    replaced_fractions: FloatArray


@dataclass
class DomainGroup:
    """The results of the queries in domains that share a weight, pooled over holdouts."""

    domains: list[int]
    #: The number of users that the fitted model serves, by stratum. None if the queries represent them as they are.
    population: IntArray | None
    blocks: list[QueryResults] = field(default_factory=list)

    @classmethod
    def from_ndcg(cls, domain: int, users: IntArray, ndcg: FloatArray) -> "DomainGroup":
        """`ndcg` has shape (queries, 2): that of the model alone, and of popularity alone."""
        return cls([domain], None, [QueryResults(users, np.zeros_like(users), ndcg, np.zeros_like(ndcg))])

    @property
    def results(self) -> QueryResults:
        return QueryResults(*map(np.concatenate, zip(*self.blocks, strict=True)))

    @property
    def lacks_cold_start_queries(self) -> bool:
        if self.population is None or self.population[0] <= MIN_COLD_START_FRACTION * self.population.sum():
            return False
        return not any((block.strata == 0).any() for block in self.blocks)

    @property
    def query_count(self) -> int:
        return sum(len(block.users) for block in self.blocks)

    @property
    def is_decisive(self) -> bool:
        """Whether the model alone is clearly ahead of popularity."""
        if self.query_count < MIN_DECISIVE_QUERY_COUNT or self.lacks_cold_start_queries:
            return False
        ndcg = self.results.ndcg
        return bool(self.compute_lower_bounds(ndcg[:, :1] - ndcg[:, -1:], DECISIVE_LEAD)[0] > 0)

    @property
    def is_sufficient(self) -> bool:
        return self.is_decisive or (self.query_count >= MAX_QUERY_COUNT and not self.lacks_cold_start_queries)

    def select_weight_index(self, margin_steps: int) -> int:
        """Return an index of WEIGHT_GRID. A model that beats popularity gets a prior only for a significant gain."""
        if not self.blocks:
            return len(WEIGHT_GRID) - 1
        ndcg = self.results.ndcg

        def compute_robust_bounds(width: float) -> FloatArray:
            bounds = np.pad(self.compute_lower_bounds(ndcg - ndcg[:, -1:], width), (margin_steps, 0), "edge")
            return np.asarray(sliding_window_view(bounds, margin_steps + 1).min(axis=1))

        if not (is_significant := compute_robust_bounds(SIGNIFICANT_LEAD) > 0).any():
            return len(WEIGHT_GRID) - 1
        best_index = int(np.where(is_significant, compute_robust_bounds(SELECTION_WIDTH), -np.inf).argmax())
        improves_model = self.compute_lower_bounds(ndcg - ndcg[:, :1], SIGNIFICANT_LEAD)[best_index] > 0
        return best_index if improves_model or not is_significant[0] else 0

    def compute_lower_bounds(self, differences: FloatArray, width: float) -> FloatArray:
        """Return each column's weighted mean minus `width` standard errors, which are clustered by user."""
        users, strata, *_ = self.results
        distinct_users, user_rows = np.unique(users, return_inverse=True)
        if (user_count := len(distinct_users)) < 2:
            return np.zeros(differences.shape[1])
        weights = np.ones(len(users))
        if self.population is not None:
            query_fractions = np.bincount(strata)[strata] / len(strata)
            weights = np.minimum(self.population[strata] / self.population.sum() / query_fractions, MAX_QUERY_WEIGHT)
            weights = np.maximum(weights, 1 / MAX_QUERY_WEIGHT)
        weights /= weights.sum()
        means = weights @ differences
        user_residuals = np.asarray(csr_array((weights, (user_rows, np.arange(len(users))))) @ (differences - means))
        return np.asarray(means - width * np.sqrt((user_residuals**2).sum(axis=0) * user_count / (user_count - 1)))
