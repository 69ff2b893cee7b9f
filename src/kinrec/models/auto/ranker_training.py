"""Collecting the rankers' examples from several folds."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kinrec.models.auto.examples import ExampleBlock, Examples, build_examples
from kinrec.models.auto.fold_plan import FoldPlan
from kinrec.models.auto.folds import Fold
from kinrec.models.auto.stage_models import StageModelTrainer
from kinrec.scoring.ranking.segments import Segment
from kinrec.scoring.stage_set import StageSet
from kinrec.utils.arrays import BoolArray, count_row_entries

#: Every 7th user, in shuffled order, is excluded from ranker training and used for early stopping and validation NDCG.
VALIDATION_USER_INTERVAL = 7


@dataclass(frozen=True)
class RankerTrainingData:
    #: The fields of `ExampleBlock`, for each segment that has any such examples.
    candidates: dict[Segment, Examples]
    non_candidates: dict[Segment, Examples]
    repeats: dict[Segment, Examples]
    last_fold: Fold
    #: Fitted on `last_fold.train`.
    stage_set: StageSet
    #: Shape (users,).
    validation_user_mask: BoolArray
    #: The number of those users' queries, including the ones without a relevant candidate.
    validation_query_count: int
    #: The mean fraction of a query's relevant new items that are among its candidates.
    candidate_recall: float

    @classmethod
    def from_folds(
        cls, plan: FoldPlan, stage_set: StageSet, trainer: StageModelTrainer, rng: np.random.Generator
    ) -> Self:
        context, query_users = trainer.context, []
        parts = [defaultdict[Segment, list[Examples]](list) for _ in ExampleBlock._fields]
        for fold in context.progress(plan.folds, "Building folds", plan.fold_count):
            stage_set = stage_set.clear_fitted_fields()  # Frees the previous fold's arrays.
            stage_set = stage_set.fit(trainer.create_stage_context(fold.train))
            labeled_queries = fold.known_user_queries + fold.fresh_queries
            for block in build_examples(stage_set, labeled_queries, rng, context):
                for segment_parts, examples in zip(parts, block, strict=True):
                    for segment, subset in _split_by_segment(examples):
                        segment_parts[segment].append(replace(subset, gains=subset.gains * fold.weight))
            query_users += [q.query.users[count_row_entries(q.relevant_items) > 0] for q in labeled_queries]
        candidates, non_candidates, repeats = (
            {segment: Examples.concatenate(segment_parts.pop(segment)) for segment in sorted(segment_parts)}
            for segment_parts in parts
        )
        users, user_mask = np.concatenate(query_users), np.zeros(fold.train.user_count, bool)
        recall = sum(examples.compute_recall().sum() for examples in candidates.values()) / max(len(users), 1)
        users = users[users >= 0]
        user_mask[rng.permutation(np.unique(users))[::VALIDATION_USER_INTERVAL]] = True
        query_count = int(user_mask[users].sum())
        return cls(candidates, non_candidates, repeats, fold, stage_set, user_mask, query_count, float(recall))

    def drop_stages(self, stage_names: list[str]) -> Self:
        """Remove optional feature extractors, and the feature groups of their names."""
        stages = tuple(stage for stage in self.stage_set.stages if stage.name not in stage_names)
        candidates, non_candidates, repeats = (
            {segment: examples.drop_feature_groups(stage_names) for segment, examples in by_segment.items()}
            for by_segment in (self.candidates, self.non_candidates, self.repeats)
        )
        stage_set = replace(self.stage_set, stages=stages)
        return replace(self, candidates=candidates, non_candidates=non_candidates, repeats=repeats, stage_set=stage_set)


def _split_by_segment(examples: Examples | None) -> Iterator[tuple[Segment, Examples]]:
    if examples:
        for segment in np.unique(examples.segments):
            yield Segment(segment), examples.filter_groups(examples.segments == segment)
