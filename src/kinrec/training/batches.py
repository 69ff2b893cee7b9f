"""Batches of users, and the sampled candidates that approximate a sum over a whole catalog."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kinrec.kernels.sampling import compute_inclusion_probabilities
from kinrec.kernels.sampling_torch import sample_systematic
from kinrec.scoring.named_embeddings import NamedEmbeddings
from kinrec.training import distributed
from kinrec.training.curves import EpochLosses, LossTerms
from kinrec.training.matrices import DeviceMatrix, SparseRows, UserBatch, to_float_tensor, to_index_tensor
from kinrec.utils.arrays import IntArray, count_column_entries

#: Candidates are sampled by popularity to this power: 0 is uniform, and 1 is proportional.
POPULARITY_POWER = 0.75
#: The log weight of an excluded column. It is finite, so that a row without candidates gives no NaN.
EXCLUDED_LOG_WEIGHT = -1e30


def split_user_batches(users: IntArray, batch_size: int, rng: np.random.Generator) -> list[IntArray]:
    """Shuffle `users` into batches of nearly equal size, so that no small last batch gives a noisy gradient."""
    return np.array_split(rng.permutation(users), -(-len(users) // batch_size)) if len(users) else []


def move_batches_to_device(batches: list[IntArray], device: torch.device) -> list[UserBatch]:
    """Copy an epoch's `batches` to `device` in one transfer."""
    ids = to_index_tensor(np.concatenate([np.empty(0, np.int64), *batches]), device)
    return list(map(UserBatch, batches, ids.split([len(batch) for batch in batches]) if batches else ()))


class BatchTrainer(ABC):
    """A trainer whose epoch is one step for each batch of users."""

    #: The indices of the users who have training data.
    users: IntArray
    batch_size: int
    device: torch.device

    @abstractmethod
    def step(self, users: UserBatch, rng: np.random.Generator) -> LossTerms | None:
        """Update the weights, and return the loss terms to record, each as a mean over `users`."""

    def get_embeddings(self) -> Sequence[NamedEmbeddings]:
        """Return the embedding tables and codes to export."""
        return ()

    def train_epoch(self, rng: np.random.Generator) -> EpochLosses:
        batches, rng = distributed.get_rank_shard(split_user_batches(self.users, self.batch_size, rng), rng)
        losses = EpochLosses()
        for users in move_batches_to_device(batches, self.device):
            losses.add(self.step(users, rng) or {})
        return losses


@dataclass(frozen=True)
class SampledCandidates:
    """The columns that a batch of users is scored against: each user's positives, and one sample for all users."""

    positives: SparseRows
    #: Sorted, with shape (candidates,). None means every column.
    sampled_columns: Tensor | None
    #: Log importance weights, with shape (1, candidates), or (users, candidates) if columns are excluded per user.
    log_weight: Tensor

    @cached_property
    def weights(self) -> Tensor:
        """Each user's loss weight: the sum of their positives' weights, or 0 if all their candidates are excluded."""
        return self.positives.totals * (self.log_weight.amax(1) > EXCLUDED_LOG_WEIGHT)


class CandidateSampler:
    """Samples columns without replacement. Weighting each by 1 / its inclusion probability makes sums unbiased."""

    def __init__(
        self, matrix: DeviceMatrix, sample_size: int, *, exclude_positives: bool, exclude_self: bool = False
    ) -> None:
        """A `sample_size` of 0 takes every column. `exclude_self` is for a matrix whose columns are users too."""
        self.matrix, self.sample_size = matrix, sample_size
        self.exclude_positives, self.exclude_self = exclude_positives, exclude_self
        weights = (count_column_entries(matrix.host) + 1.0) ** POPULARITY_POWER
        self.probabilities = compute_inclusion_probabilities(weights, sample_size or matrix.width)
        self._cumulative_probabilities = torch.as_tensor(np.cumsum(self.probabilities)[:-1], device=matrix.device)
        self._log_weights = to_float_tensor(-np.log(self.probabilities), matrix.device)

    def sample(self, users: UserBatch, rng: np.random.Generator) -> SampledCandidates:
        positives, candidates = self.matrix.take_rows(users), self._sample_columns(rng)
        log_weight = self._log_weights[candidates][None]
        exclusions = [(positives.row_indices, positives.columns)] if self.exclude_positives else []
        if self.exclude_self:
            exclusions.append((torch.arange(len(users), device=candidates.device), users.ids))
        if exclusions:
            log_weight = log_weight.repeat(len(users), 1)
        for rows, columns in exclusions:
            positions = torch.searchsorted(candidates, columns).clamp_max_(len(candidates) - 1)
            upper_bounds = torch.where(candidates[positions] == columns, EXCLUDED_LOG_WEIGHT, torch.inf)
            log_weight.view(-1).scatter_reduce_(0, rows * len(candidates) + positions, upper_bounds, "amin")
        return SampledCandidates(positives, candidates if self.sample_size else None, log_weight)

    def _sample_columns(self, rng: np.random.Generator) -> Tensor:
        if not 0 < self.sample_size < self.matrix.width:
            return torch.arange(self.matrix.width, device=self.matrix.device)
        return sample_systematic(self._cumulative_probabilities, self.sample_size, rng.random())
