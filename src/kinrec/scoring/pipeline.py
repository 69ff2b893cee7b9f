"""The scorer of `auto`: candidate generators, feature extractors, a ranker, and rerankers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from kinrec.kernels.heaps import NO_ITEM, select_row_top_k
from kinrec.kernels.runtime import split_range
from kinrec.scoring.base import Scorer
from kinrec.scoring.batches import CandidateBatch, UserContext
from kinrec.scoring.factors import Factors
from kinrec.scoring.padding import csr_to_padded, select_csr_top_k
from kinrec.scoring.query import USER_BLOCK_SIZE, QueryBatch
from kinrec.scoring.ranking.linear import stack_features
from kinrec.scoring.ranking.ranker import Ranker
from kinrec.scoring.ranking.segments import assign_segments
from kinrec.scoring.stage_set import StageSet, find_non_candidates
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    count_column_entries,
    filter_entries,
    get_row_indices,
    padded_to_csr,
    take_rows,
)
from kinrec.utils.type_tags import register_persistent_type


@register_persistent_type("pipeline_scorer")
@dataclass(frozen=True)
class PipelineScorer(Scorer):
    stage_set: StageSet
    #: Per domain, the rankers of new items for each `Segment`. Only event logs have the last.
    warm_rankers: Sequence[Ranker]
    cold_rankers: Sequence[Ranker]
    session_rankers: Sequence[Ranker] = ()
    #: Per `Segment`, the ranker of the user's own items. Without any, those are scored as new items.
    repeat_rankers: Sequence[Ranker] = ()

    @property
    def supports_fresh_interactions(self) -> bool:
        return True

    @property
    def candidate_count(self) -> int:
        return self.stage_set.candidate_count

    @property
    def has_log_scores(self) -> bool:
        return True

    def scores_new_items(self, domain: int) -> bool:
        return any(stage.scores_new_items(domain) for stage in self.stage_set.stages)

    def get_extra_demand(self, domain: int) -> FloatArray | None:
        demands = (stage.get_extra_demand(domain) for stage in self.stage_set.stages)
        return next((demand for demand in demands if demand is not None), None)

    def scores_user_features(self) -> bool:
        return any(stage.scores_user_features() for stage in self.stage_set.stages)

    def explain_attributes(self, query: QueryBatch, items: IntArray) -> dict[str, FloatArray]:
        stages, candidates = (
            self.stage_set.stages,
            padded_to_csr(items[None], np.ones((1, len(items))), query.seen.shape[1]),
        )
        ablated_scores = {}
        for stage in stages:
            for column, ablated_stage in stage.ablate_attributes(query.domain).items():
                ablated_stages = tuple(ablated_stage if other is stage else other for other in stages)
                scorer = replace(self, stage_set=replace(self.stage_set, stages=ablated_stages))
                ablated_scores[column] = scorer.score(query, candidates)
        scores = self.score(query, candidates) if ablated_scores else 0
        return {column: scores - values for column, values in ablated_scores.items()}

    def get_factors(self, domain: int) -> Factors | None:
        return next(filter(None, (stage.get_factors(domain) for stage in self.stage_set.stages)), None)

    def build_indexes(self) -> None:
        for domain in range(len(self.warm_rankers)):
            self.stage_set.build_indexes(domain)

    def select_top_k(self, query: QueryBatch, allowed_mask: BoolArray | None, k: int) -> tuple[IntArray, FloatArray]:
        allowed_mask = None if allowed_mask is None or allowed_mask.all() else allowed_mask
        reference_mask = None if query.needs_absolute_scores else allowed_mask
        score_offset = self._estimate_log_probability(query.domain, reference_mask)
        top_items = np.full((len(query.users), k), NO_ITEM, np.int32)
        top_scores = np.empty(top_items.shape, np.float32)

        def rank_block(users: UserContext, row_indices: IntArray) -> None:
            history, seen, repeats = users.interacted_items, users.query.seen, None
            if self.repeat_rankers and not _has_same_entries(history, seen):
                repeats = csr_array(history - history.multiply(seen.astype(bool)))
                repeats = repeats if allowed_mask is None else filter_entries(repeats, allowed_mask[repeats.indices])
                users = replace(users, query=replace(users.query, seen=csr_array(history + seen)))
            is_reference = reference_mask is allowed_mask and _has_same_entries(history, users.query.seen)
            reference, items, scores = self._retrieve_and_score(users, allowed_mask, reference_mask, k, is_reference)
            items, scores = self.stage_set.add_candidates(users, allowed_mask, items, scores + score_offset, k)
            scores = self.stage_set.rerank_items(users, items, scores)
            if repeats is not None and repeats.nnz:
                repeat_items, repeat_scores = select_csr_top_k(repeats, self._score_repeats(reference, repeats), k)
                items, scores = np.hstack([items, repeat_items]), np.hstack([scores, repeat_scores])
            top_items[row_indices], top_scores[row_indices] = select_row_top_k(items, scores, k)

        self.stage_set.map_user_blocks(query, rank_block)
        return top_items, top_scores

    def score(self, query: QueryBatch, candidates: SparseMatrix) -> FloatArray:
        def score_block(users: UserContext, row_indices: IntArray) -> FloatArray:
            reference = self.stage_set.build_reference(users)
            block = take_rows(candidates, row_indices)
            if not self.repeat_rankers or not block.nnz:
                return self._score_items(reference, block, rerank=True)
            is_repeat = np.asarray(reference.users.query.seen[get_row_indices(block), block.indices]) != 0
            scores = np.empty(block.nnz, np.float32)
            scores[is_repeat] = self._score_repeats(reference, filter_entries(block, is_repeat))
            scores[~is_repeat] = self._score_items(reference, filter_entries(block, ~is_repeat), rerank=True)
            return scores

        return np.concatenate([np.empty(0, np.float32), *self.stage_set.map_user_blocks(query, score_block)])

    def _retrieve_and_score(
        self,
        users: UserContext,
        allowed_mask: BoolArray | None,
        reference_mask: BoolArray | None,
        k: int,
        is_reference: bool,
    ) -> tuple[CandidateBatch, IntArray, FloatArray]:
        """Return the users' reference batch, and at least `k` columns of allowed items with the ranker's scores."""
        stage_set, count = self.stage_set, max(k, self.stage_set.candidate_count)
        if is_reference and count == stage_set.candidate_count:
            reference = stage_set.build_reference(users, reference_mask)
            return (
                reference,
                reference.items,
                self._apply_rankers(Ranker.score_candidates, reference, reference.item_mask),
            )
        items = stage_set.generate_candidates(users, allowed_mask, count, needs_features=False).items
        if count == stage_set.candidate_count:
            reference, batch = stage_set.build_reference_with(users, items, reference_mask)
            statistics = self._apply_rankers(Ranker.compute_normalization_statistics, reference, reference.item_mask)
            non_candidate_mask = find_non_candidates(reference, np.arange(len(users)), items)
            return reference, items, self._apply_rankers(Ranker.score_items, batch, statistics, non_candidate_mask)
        reference, scores = stage_set.build_reference(users, reference_mask), np.zeros(items.shape, np.float32)
        scores[items != NO_ITEM] = self._score_items(reference, padded_to_csr(items, scores, users.query.seen.shape[1]))
        return reference, items, scores

    def _estimate_log_probability(self, domain: int, item_mask: BoolArray | None) -> np.float32:
        """Return the log of the fraction of all pairs that are within `item_mask`.

        It converts a probability that is conditional on the mask to the scale of repeats and of new items.
        """
        if item_mask is None:
            return np.float32(0)
        pair_count = self.stage_set.interactions.domains[domain].nnz
        return np.float32(np.log((self._user_counts[domain] @ item_mask + 1) / (pair_count + 1)))

    @cached_property
    def _user_counts(self) -> list[IntArray]:
        return list(map(count_column_entries, self.stage_set.interactions.domains))

    def _score_items(self, reference: CandidateBatch, candidates: SparseMatrix, rerank: bool = False) -> FloatArray:
        """Return the score of each entry of `candidates`, on the scale of each user's candidates in `reference`."""
        statistics = self._apply_rankers(Ranker.compute_normalization_statistics, reference, reference.item_mask)
        row_indices, items = csr_to_padded(candidates, self.stage_set.candidate_count)
        scores = np.empty(items.shape, np.float32)
        for rows in split_range(len(items), USER_BLOCK_SIZE):
            batch = self.stage_set.describe_items(reference, row_indices[rows], items[rows])
            non_candidate_mask = find_non_candidates(reference, row_indices[rows], items[rows])
            scores[rows] = self._apply_rankers(
                Ranker.score_items, batch, statistics[row_indices[rows]], non_candidate_mask
            )
            if rerank:
                scores[rows] = self.stage_set.rerank_items(batch.users, batch.items, scores[rows])
        return np.extract(items != NO_ITEM, scores)

    def _score_repeats(self, reference: CandidateBatch, repeats: SparseMatrix) -> FloatArray:
        """Return the reranked score of each entry of `repeats`, which are items of the users' histories."""
        row_indices, items = csr_to_padded(repeats, self.stage_set.candidate_count)
        scores = np.empty(items.shape, np.float32)
        for rows in split_range(len(items), USER_BLOCK_SIZE):
            batch = self.stage_set.describe_repeats(reference, row_indices[rows], items[rows])
            ranker_scores = _apply_by_segment(Ranker.score_repeats, self.repeat_rankers, batch)
            scores[rows] = self.stage_set.rerank_items(batch.users, batch.items, ranker_scores)
        return np.extract(items != NO_ITEM, scores)

    def _apply_rankers(
        self, method: Callable[..., FloatArray], batch: CandidateBatch, *user_arrays: FloatArray | BoolArray
    ) -> FloatArray:
        segment_rankers = self.warm_rankers, self.cold_rankers, self.session_rankers or self.warm_rankers
        return _apply_by_segment(
            method, [rankers[batch.users.domain] for rankers in segment_rankers], batch, *user_arrays
        )


def _apply_by_segment(
    method: Callable[..., FloatArray],
    rankers: Sequence[Ranker],
    batch: CandidateBatch,
    *user_arrays: FloatArray | BoolArray,
) -> FloatArray:
    """Call `method` of the ranker of each user's segment, with that user's features and rows of `user_arrays`."""
    segments, results = assign_segments(batch), []
    for segment in sorted(set(segments.tolist())):
        ranker, user_mask = rankers[segment], segments == segment
        features = stack_features(batch.features, ranker.feature_names, batch.items.shape)
        if user_mask.all():
            return method(ranker, features, *user_arrays)
        arguments = (array[user_mask] for array in user_arrays)
        results.append(method(ranker, features.compress(user_mask, axis=1), *arguments))
    return np.concatenate(results)[np.argsort(np.argsort(segments, kind="stable"))]


def _has_same_entries(first: SparseMatrix, second: SparseMatrix) -> bool:
    return first is second or (
        np.array_equal(first.indptr, second.indptr) and np.array_equal(first.indices, second.indices)
    )
