"""The split strategies: random, leave-one-out and cold users, and the holdouts that a fit validates on.

Every strategy partitions events, and matrices are derived afterwards. A time split therefore cuts between the events
of a repeated (user, item) pair. The other strategies keep all events of a pair in one partition.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from kinrec.data.event_log import DomainEvents
from kinrec.data.feedback import Feedback
from kinrec.data.interactions import InteractionMatrices
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    count_row_entries,
    get_row_indices,
    replace_values_and_prune,
)

#: The partitions, in chronological order. UNUSED events are seen, but are neither trained nor evaluated on.
TRAIN, VALID, TEST, UNUSED = range(4)
#: The cumulative fractions at which the training and the validation partition end.
PARTITION_QUANTILES = (0.8, 0.9)
#: The fraction of the data that a fit holds out for its own validation.
HOLDOUT_FRACTION = 0.1
#: The number of folds of a full cross-validation.
FOLD_COUNT = 5
#: With fewer validation users, model selection would be dominated by noise.
MIN_VALIDATION_USERS = 50

#: Per domain, the partition of each event, of shape (events,).
Partitions: TypeAlias = list[IntArray]
SplitStrategy: TypeAlias = Callable[[InteractionMatrices, np.random.Generator], Partitions]


def partition_randomly(interactions: InteractionMatrices, rng: np.random.Generator) -> Partitions:
    """Assign the (user, item) pairs of each domain at random, in the proportions of PARTITION_QUANTILES."""
    entry_partitions = [_sample_partitions(matrix.nnz, rng) for matrix in interactions.domains]
    partitions = []
    # Non-positive pairs are drawn last, so that they do not affect the partitions of the positive pairs.
    for events, positive_partitions in zip(interactions.event_log.domains, entry_partitions, strict=True):
        event_partitions = broadcast_to_events(events, positive_partitions, TRAIN)
        is_non_positive = events.entry_indices < 0
        pair_indices = np.cumsum(events.find_first_pair_events()[is_non_positive]) - 1
        event_partitions[is_non_positive] = _sample_partitions(pair_indices.max(initial=-1) + 1, rng)[pair_indices]
        partitions.append(event_partitions)
    return partitions


def partition_leave_one_out(interactions: InteractionMatrices, rng: np.random.Generator) -> Partitions:
    """Hold out one random test item and then one validation item per user and domain, while a training item remains."""
    partitions = []
    for events, matrix in zip(interactions.event_log.domains, interactions.domains, strict=True):
        ranks = _sample_entry_ranks(matrix, np.arange(matrix.nnz), rng)
        is_last = ranks == count_row_entries(matrix)[get_row_indices(matrix)] - 1
        entry_partitions = np.select([is_last, ranks == 0, ranks == 1], [TRAIN, TEST, VALID], TRAIN)
        partitions.append(broadcast_to_events(events, entry_partitions, TRAIN))
    return partitions


def partition_cold_users(interactions: InteractionMatrices, rng: np.random.Generator) -> Partitions:
    """Assign the users of each domain at random, each with all of their events in that domain."""
    partitions = []
    for events, matrix in zip(interactions.event_log.domains, interactions.domains, strict=True):
        user_indices, user_partitions = np.flatnonzero(count_row_entries(matrix)), np.full(matrix.shape[0], TRAIN)
        user_partitions[user_indices] = _sample_partitions(len(user_indices), rng)
        partitions.append(user_partitions[events.users])
    return partitions


def split_holdout(
    interactions: InteractionMatrices,
    max_users: int,
    rng: np.random.Generator,
    fold: int = 0,
    fraction: float = HOLDOUT_FRACTION,
) -> tuple[InteractionMatrices, tuple[SparseMatrix, ...]]:
    """Return the training interactions of one validation fold, and its held-out users × items matrix per domain.

    Args:
        interactions: The data to split. Both results have its shape.
        max_users: The maximum number of users with held-out items in a domain without times.
        rng: Samples the held-out items of the domains without times: `fraction` of a user's items, rounded up, but
            never all of them.
        fold: Domains with times hold out the latest `fraction` of the events in fold 0. The window of each further
            fold ends `fraction / 2` earlier, and the events after it are dropped.
        fraction: The fraction to hold out.
    """
    start, end = _compute_holdout_window(interactions, fraction, fold)
    times, train_masks, holdout_masks = _get_event_times(interactions), [], []
    for domain_index, events in enumerate(interactions.event_log.domains):
        if domain_index in times and has_positive_event(events, train_mask := times[domain_index] <= start):
            holdout_mask = ~train_mask & (times[domain_index] <= end)
        else:
            entry_mask = _sample_holdout_mask(interactions.domains[domain_index], fraction, max_users, rng)
            holdout_mask = broadcast_to_events(events, entry_mask, False)
            train_mask = ~holdout_mask
        train_masks.append(train_mask)
        holdout_masks.append(holdout_mask)
    train = interactions.filter_events(train_masks)
    return train, build_holdout_matrices(train, interactions.filter_events(holdout_masks))


def generate_folds(
    interactions: InteractionMatrices, fold_count: int, rng: np.random.Generator
) -> Iterator[tuple[InteractionMatrices, tuple[SparseMatrix, ...]]]:
    """Yield training data and held-out items: consecutive time windows, or else the folds of a cross-validation.

    Unlike `split_holdout`, cross-validation can take a user's only interaction in a domain, which tests cold start.
    """
    if interactions.timestamps:
        max_users = max(sum(matrix.nnz for matrix in interactions.domains) // FOLD_COUNT, 1)
        yield from (split_holdout(interactions, max_users, rng, 2 * fold) for fold in range(fold_count))
        return
    # One entry of each domain is in no fold, so that no domain is ever empty.
    entry_folds = [rng.permutation(np.append(np.arange(m.nnz - 1) % FOLD_COUNT, -1)) for m in interactions.domains]
    for fold in range(fold_count):
        pairs = zip(interactions.event_log.domains, entry_folds, strict=True)
        holdout_masks = [broadcast_to_events(events, folds == fold, False) for events, folds in pairs]
        train = interactions.filter_events([~mask for mask in holdout_masks])
        yield train, build_holdout_matrices(train, interactions.filter_events(holdout_masks))


def build_holdout_matrices(train: InteractionMatrices, holdout: InteractionMatrices) -> tuple[SparseMatrix, ...]:
    """Return the relevant items per domain: the positive pairs of `holdout` that have no event in `train`.

    Recommendations exclude seen items, so no model could retrieve a repeat.
    """
    return tuple(
        csr_array(matrix - matrix.multiply(train.get_seen_items(domain_index).astype(bool)))
        for domain_index, matrix in enumerate(holdout.domains)
    )


def drop_unusable_timestamps(
    interactions: InteractionMatrices, fraction: float = HOLDOUT_FRACTION
) -> InteractionMatrices:
    """Drop the timestamps if fewer than MIN_VALIDATION_USERS have both a history and a new item in the latest fold."""
    if not interactions.timestamps:
        return interactions
    start, _ = _compute_holdout_window(interactions, fraction, fold=0)
    validation_user_count = 0
    for domain_index, times in _get_event_times(interactions).items():
        matrix, events = interactions.domains[domain_index], interactions.event_log.domains[domain_index]
        is_new = times[events.find_first_pair_events() & (events.entry_indices >= 0)] > start
        new_counts = np.bincount(get_row_indices(matrix)[is_new], minlength=matrix.shape[0])
        validation_user_count += int(((new_counts > 0) & (new_counts < count_row_entries(matrix))).sum())
    return interactions if validation_user_count >= MIN_VALIDATION_USERS else replace(interactions, timestamps={})


def is_chronological(interactions: InteractionMatrices, partitions: Partitions) -> bool:
    """Return whether no validation event is earlier than a training event of its domain."""
    return all(
        times[partitions[index] == TRAIN].max() <= times[partitions[index] == VALID].min(initial=np.inf)
        for index, times in _get_event_times(interactions).items()
    )


def has_positive_event(events: DomainEvents, event_mask: BoolArray) -> bool:
    return bool((event_mask & (events.feedback == Feedback.POSITIVE)).any())


def broadcast_to_events(events: DomainEvents, entry_values: NDArray[Any], default: int) -> NDArray[Any]:
    """Map a value per matrix entry to a value per event. The events of non-positive pairs get `default`."""
    return np.append(entry_values, entry_values.dtype.type(default))[events.entry_indices]


def subsample_rows(matrix: SparseMatrix, limit: int, rng: np.random.Generator) -> SparseMatrix:
    """Return a binary matrix of at most `limit` random entries of each row of `matrix`."""
    entry_mask = sample_entry_mask(matrix, np.minimum(count_row_entries(matrix), limit), rng)
    return replace_values_and_prune(matrix, entry_mask.astype(np.float32))


def sample_entry_mask(matrix: SparseMatrix, counts: IntArray, rng: np.random.Generator) -> BoolArray:
    """Return a mask of shape (nnz,) that selects `counts[row]` random entries of each row."""
    entry_counts = counts[get_row_indices(matrix)]
    entry_indices, entry_mask = np.flatnonzero(entry_counts), np.zeros(matrix.nnz, bool)
    entry_mask[entry_indices] = _sample_entry_ranks(matrix, entry_indices, rng) < entry_counts[entry_indices]
    return entry_mask


def _sample_entry_ranks(matrix: SparseMatrix, entry_indices: IntArray, rng: np.random.Generator) -> IntArray:
    """Return the position of each of `entry_indices`, which must cover whole rows, in a random order of its row."""
    row_indices, ranks = get_row_indices(matrix)[entry_indices], np.empty_like(entry_indices)
    ranks[np.argsort(row_indices + rng.random(len(entry_indices)))] = entry_indices - matrix.indptr[row_indices]
    return ranks


def _sample_partitions(count: int, rng: np.random.Generator) -> IntArray:
    return np.digitize((rng.permutation(count) + 0.5) / max(count, 1), PARTITION_QUANTILES)


def _sample_holdout_mask(matrix: SparseMatrix, fraction: float, max_users: int, rng: np.random.Generator) -> BoolArray:
    row_lengths = count_row_entries(matrix)
    user_indices = rng.permutation(np.flatnonzero(row_lengths > 1))[:max_users]
    counts = np.zeros(len(row_lengths), np.int64)
    counts[user_indices] = np.minimum(np.ceil(fraction * row_lengths[user_indices]), row_lengths[user_indices] - 1)
    return sample_entry_mask(matrix, counts, rng)


def _compute_holdout_window(interactions: InteractionMatrices, fraction: float, fold: int) -> tuple[float, float]:
    """Return the exclusive start and the inclusive end time of the held-out events of `fold`."""
    end_quantile = 1 - fold * fraction / 2
    quantiles = [end_quantile - fraction, end_quantile]
    start, end = np.quantile(concatenate_times(interactions), quantiles, method="inverted_cdf")
    return start, end


def concatenate_times(interactions: InteractionMatrices) -> FloatArray:
    """Return the event times of all timed domains. They share their cutoffs, so none is trained on another's future."""
    return np.concatenate([*_get_event_times(interactions).values()] or [np.zeros(1)])


def _get_event_times(interactions: InteractionMatrices) -> dict[int, FloatArray]:
    """Return the event times of the domains in `interactions.timestamps`, by domain index."""
    return {
        domain_index: events.times
        for domain_index, events in enumerate(interactions.event_log.domains)
        if domain_index in interactions.timestamps and events.times is not None
    }
