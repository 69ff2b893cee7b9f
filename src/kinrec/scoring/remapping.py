"""Applying a function to every per-user and per-item table of a scorer, as an update does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from kinrec.data.interactions import SOCIAL_GRAPH_INDEX
from kinrec.scoring.base import DomainScorer
from kinrec.scoring.factors import Factors
from kinrec.scoring.fold_in import (
    ConcatenatedFoldIn,
    EncoderFoldIn,
    FoldIn,
    LeastSquaresFoldIn,
    PooledFoldIn,
    ProjectedFoldIn,
    RelationLossTerms,
)
from kinrec.scoring.network import PairNetwork
from kinrec.utils.arrays import FloatArray

ScorerType = TypeVar("ScorerType", bound=DomainScorer)


@dataclass(frozen=True)
class EmbeddingRemapper:
    """A table that several components share is remapped once, and stays shared."""

    #: Maps a table with one row for each query user.
    remap_users: Callable[[FloatArray], FloatArray]
    #: Maps a table with one row for each column of a relation, given by its domain index or SOCIAL_GRAPH_INDEX.
    remap_columns: Callable[[FloatArray, int], FloatArray]
    _results: dict[tuple[Any, ...], FloatArray] = field(default_factory=dict)

    def remap_scorer(self, scorer: ScorerType) -> ScorerType:
        domain_count, friend_scorer = len(scorer.domains), scorer.friend_scorer
        if isinstance(friend_scorer, DomainScorer):
            social_parameters = self._remap_relation(friend_scorer.domains[0], SOCIAL_GRAPH_INDEX, domain_count)
            friend_scorer = replace(friend_scorer, domains=(social_parameters,))
        domains = (self._remap_relation(params, domain, domain_count) for domain, params in enumerate(scorer.domains))
        return replace(scorer, domains=tuple(domains), friend_scorer=friend_scorer)

    def _remap_relation(self, params: Factors | PairNetwork, relation: int, domain_count: int) -> Factors | PairNetwork:
        users = self._apply_once(self.remap_users, params.users)
        items = self._apply_once(self.remap_columns, params.items, relation)
        if isinstance(params, PairNetwork):
            return replace(params, users=users, items=items)
        fold_in = params.fold_in and self._remap_fold_in(params.fold_in, domain_count)
        bias = self._apply_once(self.remap_columns, params.bias, relation)
        return replace(params, users=users, items=items, bias=bias, fold_in=fold_in)

    def _remap_fold_in(self, fold_in: FoldIn, domain_count: int) -> FoldIn:
        if isinstance(fold_in, ProjectedFoldIn):
            return replace(fold_in, least_squares=self._remap_least_squares(fold_in.least_squares))
        if isinstance(fold_in, LeastSquaresFoldIn):
            return self._remap_least_squares(fold_in)
        if isinstance(fold_in, ConcatenatedFoldIn):
            return replace(fold_in, parts=tuple(self._remap_fold_in(part, domain_count) for part in fold_in.parts))
        if isinstance(fold_in, PooledFoldIn):
            return replace(fold_in, column_embeddings=self._remap_tables(fold_in.column_embeddings, domain_count))
        assert isinstance(fold_in, EncoderFoldIn)
        tables = self._remap_tables([encoder.column_embeddings for encoder in fold_in.encoders], domain_count)
        encoders = (replace(old, column_embeddings=table) for old, table in zip(fold_in.encoders, tables, strict=True))
        user_embeddings = self._apply_once(self.remap_users, fold_in.user_embeddings)
        return replace(fold_in, encoders=tuple(encoders), user_embeddings=user_embeddings)

    def _remap_tables(self, tables: Sequence[FloatArray], domain_count: int) -> tuple[FloatArray, ...]:
        """Remap one column table for each domain, optionally followed by one for the social graph."""
        relations = [*range(domain_count), SOCIAL_GRAPH_INDEX]
        return tuple(self._apply_once(self.remap_columns, *pair) for pair in zip(tables, relations, strict=False))

    def _remap_least_squares(self, fold_in: LeastSquaresFoldIn) -> LeastSquaresFoldIn:
        def remap_terms(terms: RelationLossTerms) -> RelationLossTerms:
            embeddings = self._apply_once(self.remap_columns, terms.embeddings, terms.relation)
            confidence = np.maximum(self.remap_columns(terms.confidence, terms.relation), terms.confidence.min())
            gram = self._apply_once(_compute_gram, embeddings)
            return replace(terms, embeddings=embeddings, gram=gram, confidence=confidence)

        return replace(fold_in, relation_terms=tuple(map(remap_terms, fold_in.relation_terms)))

    def _apply_once(self, function: Callable[..., FloatArray], table: FloatArray, *arguments: int) -> FloatArray:
        if (key := (function, id(table), *arguments)) not in self._results:
            self._results[key] = function(table, *arguments)
        return self._results[key]


def _compute_gram(embeddings: FloatArray) -> FloatArray:
    return embeddings.T @ embeddings
