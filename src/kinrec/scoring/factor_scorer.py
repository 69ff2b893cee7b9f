"""The scorer of factor models: user embedding · item embedding + item bias."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from kinrec.kernels.top_k import score_pairs
from kinrec.scoring.base import MAX_SAFE_SCORE, DomainScorer
from kinrec.scoring.factors import Factors
from kinrec.scoring.popularity_prior import PopularityPrior
from kinrec.scoring.query import QueryBatch
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix, compute_row_norms, count_column_entries
from kinrec.utils.type_tags import register_persistent_type


@register_persistent_type("factor_scorer")
@dataclass(frozen=True)
class FactorScorer(DomainScorer):
    domains: tuple[Factors, ...]
    #: It is added to the item bias, so its `history_decay` must be 1. Short histories shrink toward it regardless,
    #: because regularization gives them small inner products.
    popularity_prior: PopularityPrior | None = None

    @classmethod
    def from_relation_factors(cls, relation_factors: Sequence[Factors], domain_count: int) -> Self:
        """Build it from the factors of each domain, optionally followed by those of the social graph."""
        friend_scorer = cls((relation_factors[domain_count],)) if len(relation_factors) > domain_count else None
        return cls(tuple(relation_factors[:domain_count]), friend_scorer=friend_scorer)

    @classmethod
    def from_popularity(cls, matrices: Sequence[SparseMatrix]) -> Self:
        """Score an item by its number of users in its domain's matrix, of shape (users, items)."""
        return cls(tuple(Factors.from_item_scores(count_column_entries(m).astype(np.float32)) for m in matrices))

    @property
    def relation_factors(self) -> tuple[Factors, ...]:
        """The inverse of `from_relation_factors`."""
        return self.domains + (self.friend_scorer.domains if isinstance(self.friend_scorer, FactorScorer) else ())

    @property
    def is_finite(self) -> bool:
        return all(_compute_score_bound(factors) < MAX_SAFE_SCORE for factors in self.relation_factors)

    @property
    def supports_fresh_interactions(self) -> bool:
        return all(factors.fold_in or factors.is_non_personalized for factors in self.domains)

    def get_factors(self, domain: int) -> Factors | None:
        """Return the factors whose inner products and bias give the scores, including the popularity prior."""
        if self.domains[domain].is_non_personalized:
            return None
        if (factors := self._ranking_factors[domain]).is_non_personalized:
            return replace(self.domains[domain], users=np.zeros_like(self.domains[domain].users), bias=factors.bias)
        return factors

    def build_indexes(self) -> None:
        _ = [factors.index for factors in self._ranking_factors]

    def select_top_k(self, query: QueryBatch, allowed_mask: BoolArray | None, k: int) -> tuple[IntArray, FloatArray]:
        factors = self._ranking_factors[query.domain]
        return factors.select_top_k(factors.get_user_embeddings(query), query, allowed_mask, k)

    def score(self, query: QueryBatch, candidates: SparseMatrix) -> FloatArray:
        factors = self._ranking_factors[query.domain]
        user_embeddings = factors.get_user_embeddings(query)
        return score_pairs(user_embeddings, factors.items, factors.bias, candidates.indptr, candidates.indices)

    @cached_property
    def _ranking_factors(self) -> tuple[Factors, ...]:
        if not (prior := self.popularity_prior):
            return self.domains
        return tuple(
            prior.factors[domain]
            if prior.replaces_model(domain)
            else replace(factors, bias=factors.bias + prior.weights[domain] * prior.popularity[domain])
            for domain, factors in enumerate(self.domains)
        )


def _compute_score_bound(factors: Factors) -> float:
    max_user_norm, max_item_norm = (float(compute_row_norms(t).max(initial=0)) for t in (factors.users, factors.items))
    return max_user_norm * max_item_norm + float(np.abs(factors.bias).max())
