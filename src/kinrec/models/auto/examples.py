"""The ranker's training examples: query groups of candidates, with their features and relevance labels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from kinrec.data.splits import subsample_rows
from kinrec.kernels.heaps import NO_ITEM, select_row_top_k
from kinrec.kernels.runtime import split_range
from kinrec.models.auto.folds import LabeledQuery, list_largest_domains
from kinrec.scoring import CandidateBatch, UserContext
from kinrec.scoring.features.base import get_feature_group
from kinrec.scoring.padding import csr_to_padded
from kinrec.scoring.query import USER_BLOCK_SIZE
from kinrec.scoring.ranking.linear import stack_features
from kinrec.scoring.ranking.ranker import clip_repeat_features
from kinrec.scoring.ranking.segments import assign_segments
from kinrec.scoring.stage_set import StageSet, find_non_candidates
from kinrec.training.context import FitContext
from kinrec.training.metrics import compute_ndcg
from kinrec.training.validation import VALIDATION_K
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    count_column_entries,
    count_row_entries,
    gather_entries,
    take_rows,
)
from kinrec.utils.errors import KinrecError

#: Every 5th user also gives a query group of non-candidates, with at most 8 relevant items.
NON_CANDIDATE_USER_INTERVAL, MAX_RELEVANT_NON_CANDIDATES = 5, 8
#: A user's history is sampled down to at most MAX_REPEAT_GROUPS query groups of REPEAT_GROUP_SIZE items.
REPEAT_GROUP_SIZE, MAX_REPEAT_GROUPS = 24, 2


@dataclass(frozen=True)
class Examples:
    """Query groups. Only those with a relevant item are kept, because the others have no gradient."""

    feature_names: tuple[str, ...]
    #: Shape (features, groups, candidates).
    features: FloatArray
    #: Shape (groups, candidates).
    item_mask: BoolArray
    #: The weight of each relevant candidate in the objective, and 0 for the others.
    gains: FloatArray
    #: The rest have shape (groups,). The user is UNKNOWN_INDEX in a cold-start query.
    domains: IntArray
    users: IntArray
    segments: IntArray
    #: The user's number of relevant items, including those that are not in the group.
    relevant_counts: IntArray

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        if len({block.feature_names for block in blocks}) > 1:
            raise KinrecError("A feature extractor must return the same feature names in every domain and fold.")
        features = np.concatenate([block.features for block in blocks], axis=1)
        group_arrays = map(np.concatenate, zip(*(block._group_arrays for block in blocks), strict=True))
        return cls(blocks[0].feature_names, features, *group_arrays)

    def __len__(self) -> int:
        return len(self.users)

    def filter_groups(self, group_mask: BoolArray) -> Self:
        if group_mask.all():
            return self
        group_arrays = (array[group_mask] for array in self._group_arrays)
        return type(self)(self.feature_names, self.features.compress(group_mask, axis=1), *group_arrays)

    def normalize_gains(self) -> Self:
        """Scale the median gain to 1, so that the strength of the penalties does not depend on the objective's unit."""
        return replace(self, gains=self.gains / np.median(self.gains[self.is_relevant]))

    def drop_feature_groups(self, feature_groups: Iterable[str]) -> Self:
        keep_mask = ~np.isin(self.feature_groups, list(feature_groups))
        names = tuple(name for name, is_kept in zip(self.feature_names, keep_mask, strict=True) if is_kept)
        return self if keep_mask.all() else replace(self, feature_names=names, features=self.features[keep_mask])

    @property
    def feature_groups(self) -> list[str]:
        """The group of each feature."""
        return list(map(get_feature_group, self.feature_names))

    @property
    def is_relevant(self) -> BoolArray:
        return np.greater(self.gains, 0)

    @property
    def targets(self) -> FloatArray:
        """The weight of each relevant candidate. A user's total grows with the square root of their relevant count."""
        return np.asarray(self.gains / np.sqrt(self.relevant_counts)[:, None], np.float32)

    def compute_recall(self) -> FloatArray:
        """Return the fraction of the user's relevant items that each group has."""
        return np.asarray(self.is_relevant.sum(axis=1) / self.relevant_counts)

    def compute_ndcg(self, scores: FloatArray) -> FloatArray:
        """Return the NDCG of each group under `scores`, of shape (groups, candidates)."""
        positions = np.where(self.item_mask, np.arange(scores.shape[1], dtype=np.int32), NO_ITEM)
        top_positions, _ = select_row_top_k(positions, scores, VALIDATION_K)
        hit_mask = np.take_along_axis(self.is_relevant, top_positions, 1) & (top_positions != NO_ITEM)
        return compute_ndcg(hit_mask, self.relevant_counts, VALIDATION_K)

    @property
    def _group_arrays(self) -> list[np.ndarray]:
        return [getattr(self, field.name) for field in fields(self)[2:]]


class ExampleBlock(NamedTuple):
    candidates: Examples
    #: Relevant items that retrieval missed, among random items.
    non_candidates: Examples | None
    #: Items that the user already has. None if the queries have no `repeated_items`.
    repeats: Examples | None


def build_examples(
    stage_set: StageSet, labeled_queries: list[LabeledQuery], rng: np.random.Generator, context: FitContext
) -> Iterator[ExampleBlock]:
    """Yield the examples of each block of users. The result does not depend on the number of workers."""
    shards = []
    for labeled_query in labeled_queries:
        seed, user_count = int(rng.integers(2**31)), len(labeled_query)
        for rows in split_range(user_count, context.workers.compute_shard_size(user_count, USER_BLOCK_SIZE)):
            shards.append((labeled_query.take(np.arange(rows.start, rows.stop)), seed, rows.start))
    build_shard = partial(_build_shard_examples, stage_set, context.worker_threads)
    return chain.from_iterable(context.workers.map(build_shard, shards))


def _build_shard_examples(
    stage_set: StageSet, threads: int, shard: tuple[LabeledQuery, int, int]
) -> list[ExampleBlock]:
    labeled_query, seed, first_row = shard
    # An item without training users can only have been held out. The ranker must not learn to detect that.
    has_users = count_column_entries(stage_set.interactions.domains[labeled_query.query.domain]) > 0
    has_non_candidates = labeled_query.query.domain in list_largest_domains(stage_set.interactions)

    def build_block(users: UserContext, row_indices: IntArray) -> ExampleBlock:
        batch = stage_set.build_reference(users)
        relevant_items = take_rows(labeled_query.relevant_items, row_indices)
        candidates = _label_batch(batch, relevant_items, batch.item_mask & has_users[batch.items])
        rng, repeats = np.random.default_rng([seed, first_row + row_indices[0]]), None
        if labeled_query.repeated_items is not None and batch.users.query.seen.nnz:
            repeated_items = take_rows(labeled_query.repeated_items, row_indices)
            repeats = _build_repeat_examples(stage_set, batch, relevant_items, repeated_items, rng)
        sampled_rows = np.flatnonzero(count_row_entries(relevant_items))[::NON_CANDIDATE_USER_INTERVAL]
        if not has_non_candidates or not len(sampled_rows):
            return ExampleBlock(candidates, None, repeats)
        sampled_relevant = take_rows(relevant_items, sampled_rows)
        max_positives = min(MAX_RELEVANT_NON_CANDIDATES, stage_set.candidate_count)
        _rows, positives = csr_to_padded(
            subsample_rows(sampled_relevant, max_positives, rng), stage_set.candidate_count
        )
        random_items = rng.integers(len(has_users), size=positives.shape, dtype=np.int32)
        items = np.where(positives == NO_ITEM, random_items, positives)
        sampled_batch = stage_set.describe_items(batch, sampled_rows, items)
        non_candidate_mask = find_non_candidates(batch, sampled_rows, items)
        return ExampleBlock(
            candidates, _label_batch(sampled_batch, sampled_relevant, non_candidate_mask & has_users[items]), repeats
        )

    return stage_set.map_user_blocks(replace(labeled_query.query, threads=threads), build_block)


def _build_repeat_examples(
    stage_set: StageSet,
    reference: CandidateBatch,
    relevant_items: SparseMatrix,
    repeated_items: SparseMatrix,
    rng: np.random.Generator,
) -> Examples:
    """Return groups of history items, each with one more column that stands for all new candidates together.

    That column has only zeros as features. So a repeat's score becomes its log-odds against the new candidates, whose
    own scores are log-probabilities that sum to 1.
    """
    history = subsample_rows(reference.users.query.seen, REPEAT_GROUP_SIZE * MAX_REPEAT_GROUPS, rng)
    row_indices, items = csr_to_padded(history, REPEAT_GROUP_SIZE)
    items = np.pad(items, ((0, 0), (0, 1)), constant_values=NO_ITEM)
    batch = stage_set.describe_repeats(reference, row_indices, items)
    gains = gather_entries(take_rows(repeated_items, row_indices), items)
    gains[:, -1] = gather_entries(relevant_items, reference.items).sum(axis=1)[row_indices]
    item_mask = batch.item_mask | (np.arange(items.shape[1]) == REPEAT_GROUP_SIZE)
    relevant_counts = count_row_entries(relevant_items) + count_row_entries(repeated_items)
    examples = _collect_examples(batch, item_mask, gains, relevant_counts[row_indices])
    examples.features[:, :, -1] = 0
    return replace(examples, features=clip_repeat_features(examples.features))


def _label_batch(batch: CandidateBatch, relevant_items: SparseMatrix, item_mask: BoolArray) -> Examples:
    gains = gather_entries(relevant_items, batch.items) * item_mask
    return _collect_examples(batch, item_mask, gains, count_row_entries(relevant_items))


def _collect_examples(
    batch: CandidateBatch, item_mask: BoolArray, gains: FloatArray, relevant_counts: IntArray
) -> Examples:
    users, names = batch.users, tuple(batch.features)
    examples = Examples(
        feature_names=names,
        features=stack_features(batch.features, names, batch.items.shape),
        item_mask=item_mask,
        gains=gains,
        domains=np.full(len(users), users.domain),
        users=users.query.users,
        segments=assign_segments(batch),
        relevant_counts=relevant_counts,
    ).filter_groups(np.asarray(gains.any(axis=1)))
    if not (is_finite := np.isfinite(examples.features.sum(axis=(1, 2)))).all():
        raise KinrecError(f"The feature {names[int(is_finite.argmin())]!r} has a value that is NaN or infinite.")
    return examples
