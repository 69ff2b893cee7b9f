"""Weighting interactions by recency. Ages are ranks, so the unit of the timestamps does not matter."""

from dataclasses import dataclass, replace

import numpy as np

from kinrec.data.interactions import InteractionMatrices, normalize_weights
from kinrec.utils.arrays import FloatArray, IntArray, SparseMatrix, get_row_indices, replace_values
from kinrec.utils.type_tags import register_persistent_type

#: Up to this many of the latest times, and at most 1% of all, do not determine the current time. Otherwise one event
#: with a date far in the future would make all others old.
MAX_TIME_OUTLIERS = 10


@register_persistent_type("time_decay")
@dataclass(frozen=True)
class TimeDecay:
    """Time-decayed weights: normalized weight × recency decay. Without weights and timestamps, they are all 1."""

    #: Across all users, the weight falls to 1/e at this age (see `compute_ages`).
    mean_lifetime: float = 0.15
    #: Within a user's history, an interaction with n later ones has the decay `(1 + n) ** -decay_exponent`.
    decay_exponent: float = 0.7

    def weight_domain(self, interactions: InteractionMatrices, domain: int) -> SparseMatrix:
        """Return the matrix of `domain`, decayed by each interaction's age among those of all users."""
        matrix = normalize_weights(interactions.domains[domain])
        if domain not in interactions.timestamps:
            return matrix
        ages = compute_ages(interactions.timestamps[domain])
        return replace_values(matrix, matrix.data * np.exp(-ages / self.mean_lifetime))

    def weight_histories(
        self, histories: InteractionMatrices, training_interactions: InteractionMatrices
    ) -> InteractionMatrices:
        """Return `histories` decayed within each row, in the domains that had timestamps in training."""
        matrices = [normalize_weights(matrix) if matrix.nnz else matrix for matrix in histories.domains]
        for domain in histories.timestamps.keys() & training_interactions.timestamps.keys():
            matrix, times = matrices[domain], histories.timestamps[domain]
            row_indices, time_ranks = get_row_indices(matrix), np.sort(times).searchsorted(times)
            sort_keys = row_indices.astype(np.int64) * matrix.nnz + time_ranks
            later_counts = matrix.indptr[row_indices + 1] - np.sort(sort_keys).searchsorted(sort_keys, "right")
            matrices[domain] = replace_values(matrix, matrix.data * (1.0 + later_counts) ** -self.decay_exponent)
        return replace(histories, domains=tuple(matrices))


def find_current_time(times: FloatArray) -> float:
    """Return the latest of the finite `times`, apart from a few outliers."""
    index = len(times) - 1 - min(MAX_TIME_OUTLIERS, len(times) // 100)
    return float(np.partition(times, index)[index])


def compute_ages(timestamps: FloatArray) -> FloatArray:
    """Return, for each of `timestamps`, the fraction of all that are later: from 0 for the latest to nearly 1."""
    order, sorted_times = _sort_times(timestamps)
    ends = np.append(np.flatnonzero(sorted_times[1:] != sorted_times[:-1]) + 1, len(order))
    ages = np.empty(len(order))
    ages[order] = np.repeat(1 - ends / max(len(order), 1), np.diff(ends, prepend=0))
    return ages


def _sort_times(times: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return the ascending order of `times`, and the sorted times. It is several times as fast as `argsort`.

    Non-negative floats sort as their bits do. The low bits are replaced with the index, which gives an order that is
    exact for whole seconds, and otherwise so nearly exact that a merge sort completes it in about linear time.
    """
    finite_times, index_mask = times[np.isfinite(times)], (1 << len(times).bit_length()) - 1
    keys = np.subtract(times, finite_times.min(initial=np.finfo(float).max), dtype=float).clip(0).view(np.int64)
    keys &= ~index_mask
    keys |= np.arange(len(keys))
    keys.sort()
    keys &= index_mask
    sorted_times = times[keys]
    if (sorted_times[1:] >= sorted_times[:-1]).all():
        return keys, sorted_times
    order = np.argsort(sorted_times, kind="stable")
    return keys[order], sorted_times[order]


def compute_log_demand(
    matrix: SparseMatrix, ages: FloatArray, mean_lifetime: float, smoothing: float = 0.3
) -> FloatArray:
    """Return the log of each item's exponentially decayed user count plus `smoothing`. `ages` has shape (nnz,)."""
    demand = np.bincount(matrix.indices, np.exp(-ages / mean_lifetime), matrix.shape[1])
    return np.asarray(np.log(demand + smoothing))
