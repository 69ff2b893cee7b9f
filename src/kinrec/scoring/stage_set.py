"""Running the stages of a pipeline. Nothing here knows any stage by name."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypeVar

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.data.updates import DatasetUpdate
from kinrec.kernels.heaps import NO_ITEM, mask_duplicates
from kinrec.kernels.runtime import map_index_blocks, single_threaded_blas
from kinrec.scoring.batches import CandidateBatch, UserContext
from kinrec.scoring.candidates.base import CandidateFiller, CandidateGenerator
from kinrec.scoring.features.base import FeatureExtractor, ItemFeatureExtractor
from kinrec.scoring.query import USER_BLOCK_SIZE, QueryBatch
from kinrec.scoring.reranking.base import Reranker
from kinrec.scoring.stages import Stage, StageContext
from kinrec.scoring.time_decay import TimeDecay
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, compute_hit_mask, take_rows
from kinrec.utils.errors import KinrecError
from kinrec.utils.type_tags import register_persistent_type

Result = TypeVar("Result")


@register_persistent_type("stage_set")
@dataclass(frozen=True)
class StageSet:
    """The candidate generators, feature extractors and rerankers of a pipeline, and their training data."""

    stages: tuple[Stage, ...]
    interactions: InteractionMatrices
    #: The number of candidates of a user, unless k is larger.
    candidate_count: int
    time_decay: TimeDecay = field(default_factory=TimeDecay)
    #: Whether the stages were fitted on only the latest of `interactions`. Every user is then folded in.
    is_windowed: bool = False

    @cached_property
    def stages_by_name(self) -> dict[str, Stage]:
        return {stage.name: stage for stage in self.stages}

    @cached_property
    def _generators(self) -> list[CandidateGenerator]:
        return [stage for stage in self.stages if isinstance(stage, CandidateGenerator)]

    @cached_property
    def _fillers(self) -> list[CandidateFiller]:
        return [stage for stage in self.stages if isinstance(stage, CandidateFiller)]

    @cached_property
    def _extractors(self) -> list[FeatureExtractor]:
        return [stage for stage in self.stages if isinstance(stage, FeatureExtractor)]

    @cached_property
    def _rerankers(self) -> list[Reranker]:
        return [stage for stage in self.stages if isinstance(stage, Reranker)]

    @property
    def item_feature_names(self) -> frozenset[str]:
        """The features of the fitted stages that depend on the item alone."""
        extractors = (stage for stage in self.stages if isinstance(stage, ItemFeatureExtractor))
        return frozenset(name for extractor in extractors for name in extractor.item_features[0])

    def fit(self, context: StageContext) -> Self:
        return self._transform_stages(context, lambda stage, context: stage.fit(context))

    def update(self, context: StageContext, update: DatasetUpdate) -> Self:
        return self._transform_stages(context, lambda stage, context: stage.update(context, update))

    def clear_fitted_fields(self) -> Self:
        return replace(self, stages=tuple(stage.clear_fitted_fields() for stage in self.stages))

    def build_indexes(self, domain: int) -> None:
        for stage in self.stages:
            stage.build_indexes(domain)

    def map_user_blocks(self, query: QueryBatch, function: Callable[[UserContext, IntArray], Result]) -> list[Result]:
        """Call `function` with each block of the query's users and their row indices, on `query.threads` threads."""

        def process_block(row_indices: IntArray) -> Result:
            block = replace(query, threads=1) if len(row_indices) == len(query.users) else query.take(row_indices)
            histories = block.get_interactions(self.interactions)
            block = replace(block, fresh_interactions=histories) if self.is_windowed else block
            histories = self.time_decay.weight_histories(histories, self.interactions)
            return function(UserContext(block, histories, self.interactions, self.stages_by_name), row_indices)

        self.build_indexes(query.domain)
        return map_index_blocks(process_block, len(query.users), USER_BLOCK_SIZE, query.threads)

    def build_reference(self, users: UserContext, item_mask: BoolArray | None = None) -> CandidateBatch:
        """Return the users' new candidates within `item_mask`, with their features.

        All of a user's scores are normalized against those candidates, so without a mask no filter changes them.
        """
        return self._extract_features(
            self.generate_candidates(users.exclude_history(), item_mask, self.candidate_count, True)
        )

    def build_reference_with(
        self, users: UserContext, items: IntArray, item_mask: BoolArray | None
    ) -> tuple[CandidateBatch, CandidateBatch]:
        """Return the batch of `build_reference` and a batch of `items`, from a single pass over the extractors."""
        width = self.candidate_count
        reference = self.generate_candidates(users.exclude_history(), item_mask, width, needs_features=False)
        batch = CandidateBatch(reference.users, np.hstack([reference.items, items]), reference_width=width)
        self._extract_features(batch)
        return batch.slice_columns(slice(width)), batch.slice_columns(slice(width, None))

    def generate_candidates(
        self, users: UserContext, allowed_mask: BoolArray | None, count: int, needs_features: bool
    ) -> CandidateBatch:
        """Return up to `count` distinct, allowed and unseen items for each user, in no particular order."""
        fractions = [generator.get_candidate_fraction(users.domain) for generator in self._generators]
        items, retrieved_count = np.full((len(users), count), NO_ITEM, np.int32), 0
        for generator, fraction in zip(self._generators, fractions, strict=True):
            if quota := int(fraction * count / max(sum(fractions), 1)):
                retrieved = generator.generate_candidates(users, allowed_mask, quota)[:, :quota]
                if not generator.applies_filters:
                    retrieved = _mask_filtered(retrieved, users, allowed_mask)
                items[:, retrieved_count : retrieved_count + retrieved.shape[1]] = retrieved
                retrieved_count += retrieved.shape[1]
        items[:, :retrieved_count] = mask_duplicates(items[:, :retrieved_count])
        batch = CandidateBatch(users, items, needs_features)
        for filler in self._fillers:
            filler.fill_candidates(batch, allowed_mask)
        return batch

    def describe_items(self, reference: CandidateBatch, row_indices: IntArray, items: IntArray) -> CandidateBatch:
        """Extract the features of `items`, of shape (rows, width), for the users of `reference` at `row_indices`."""
        return self._extract_features(reference.with_items(row_indices, items))

    def add_candidates(
        self, users: UserContext, allowed_mask: BoolArray | None, items: IntArray, scores: FloatArray, k: int
    ) -> tuple[IntArray, FloatArray]:
        """Append the rerankers' own candidates to the ranker's `items` and `scores`."""
        for reranker in self._rerankers:
            if (added := reranker.add_candidates(users, allowed_mask, items, k)) is not None:
                items = np.hstack([items, added])
                scores = np.hstack([scores, np.full(added.shape, -np.inf, np.float32)])
        return items, scores

    def describe_repeats(self, reference: CandidateBatch, row_indices: IntArray, items: IntArray) -> CandidateBatch:
        """As `describe_items`, for `items` of the users' histories."""
        return self._extract_features(reference.with_items(row_indices, items), are_repeats=True)

    def rerank_items(self, users: UserContext, items: IntArray, scores: FloatArray) -> FloatArray:
        for reranker in self._rerankers:
            scores = reranker.rerank_items(users, items, scores)
        return scores

    def _extract_features(self, batch: CandidateBatch, are_repeats: bool = False) -> CandidateBatch:
        for stage in self._extractors:
            if stage.describes_repeats if are_repeats else stage.describes_new_items:
                features = stage.extract_features(batch)
                if duplicate_names := features.keys() & batch.features.keys():
                    raise KinrecError(f"The stage {stage.name!r} repeats the feature name {min(duplicate_names)!r}.")
                batch.features.update(features)
        return batch

    def _transform_stages(self, context: StageContext, transform: Callable[[Stage, StageContext], Stage]) -> Self:
        stages: dict[str, Stage] = {}
        with single_threaded_blas:
            for stage in self.stages:
                stages[stage.name] = transform(stage, replace(context, stages=stages))
        interactions, is_windowed = context.all_interactions or context.interactions, bool(context.all_interactions)
        return replace(self, stages=tuple(stages.values()), interactions=interactions, is_windowed=is_windowed)


def find_non_candidates(reference: CandidateBatch, row_indices: IntArray, items: IntArray) -> BoolArray:
    """Return the mask of the `items` that are neither in `reference` nor in the history, at each of `row_indices`."""
    is_candidate = (items[:, :, None] == reference.items[row_indices, None, :]).any(axis=2)
    return np.asarray(~is_candidate & ~compute_hit_mask(items, take_rows(reference.users.query.seen, row_indices)))


def _mask_filtered(items: IntArray, users: UserContext, allowed_mask: BoolArray | None) -> IntArray:
    """Replace seen and disallowed items with NO_ITEM, so that no generator can bypass a filter."""
    seen = users.query.seen
    if items.max(initial=NO_ITEM) >= seen.shape[1]:
        raise KinrecError(f"A candidate generator returned the item index {items.max()}, of {seen.shape[1]} items.")
    is_dropped = (items < 0) | compute_hit_mask(items, seen)
    return np.where(is_dropped if allowed_mask is None else is_dropped | ~allowed_mask[items], NO_ITEM, items)
