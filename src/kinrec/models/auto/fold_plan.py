"""Choosing the folds that train the ranker: rolling cutoffs where the times allow, and else holdouts."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.data.splits import MIN_VALIDATION_USERS, drop_unusable_timestamps
from kinrec.models.auto.folds import MAX_QUERY_GROUPS, Fold
from kinrec.models.auto.linear_ranker import EVENT_LOG_PRIOR, HOLDOUT_PRIOR, OBJECTIVE_PRIOR, LinearPrior
from kinrec.models.auto.rolling_folds import RollingFolds

#: A holdout has a query batch for each domain, so many domains get fewer holdouts by default.
MAX_DEFAULT_FOLDS, MAX_DEFAULT_QUERY_BATCHES = 4, 32


@dataclass(frozen=True)
class FoldPlan:
    #: The data to fit on. It lacks the timestamps that cannot be validated.
    interactions: InteractionMatrices
    #: Each is built when it is needed.
    folds: Iterator[Fold]
    #: 0 if there are too few queries to train a ranker.
    fold_count: int
    is_rolling: bool = False

    @classmethod
    def from_interactions(
        cls,
        interactions: InteractionMatrices,
        all_interactions: InteractionMatrices,
        fold_count: int | None,
        rng: np.random.Generator,
        threads: int,
    ) -> Self:
        """`interactions` are the latest of `all_interactions`, or all. Without `fold_count`, their size decides it."""
        if rolling_folds := RollingFolds.from_interactions(interactions, all_interactions, fold_count):
            folds = rolling_folds.generate_folds(rng, threads)
            return cls(interactions, folds, len(rolling_folds.windows), is_rolling=True)
        interactions = drop_unusable_timestamps(interactions)
        first_fold = Fold.from_interactions(interactions, 0, rng, threads)
        if first_fold.query_group_count < MIN_VALIDATION_USERS:
            return cls(interactions, iter(()), 0)
        max_folds = min(MAX_DEFAULT_FOLDS, MAX_DEFAULT_QUERY_BATCHES // len(interactions.domains))
        fold_count = fold_count or max(min(round(MAX_QUERY_GROUPS / first_fold.query_group_count), max_folds), 1)
        other_folds = (Fold.from_interactions(interactions, index, rng, threads) for index in range(1, fold_count))
        return cls(interactions, chain([first_fold], other_folds), fold_count)

    @property
    def linear_prior(self) -> LinearPrior:
        if not self.is_rolling:
            return HOLDOUT_PRIOR
        return OBJECTIVE_PRIOR if self.interactions.event_log.has_objective else EVENT_LOG_PRIOR

    @property
    def description(self) -> str:
        """What the queries hold out, for the summary."""
        if self.is_rolling:
            return f"for the latest interactions, at {self.fold_count} rolling cutoff{'s' * (self.fold_count > 1)}"
        return f"for {'the latest' if self.interactions.timestamps else 'random'} interactions"
