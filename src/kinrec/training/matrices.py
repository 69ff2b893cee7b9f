"""Sparse matrices on the training device.

The host keeps the row lengths, so it knows the size of every result without synchronizing with the device.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kinrec.kernels.sampling_torch import draw_integers
from kinrec.training.shapes import drop_masked
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix, count_row_entries, get_row_indices


def to_index_tensor(array: IntArray, device: torch.device) -> Tensor:
    return torch.as_tensor(array, dtype=torch.int64, device=device)


def to_float_tensor(array: FloatArray, device: torch.device) -> Tensor:
    return torch.as_tensor(array, dtype=torch.float32, device=device)


@dataclass(frozen=True)
class UserBatch:
    """The same user indices on the host and, as `ids`, on the device."""

    host: IntArray
    ids: Tensor

    @classmethod
    def from_indices(cls, user_indices: IntArray, device: torch.device) -> Self:
        return cls(user_indices, to_index_tensor(user_indices, device))

    def __len__(self) -> int:
        return len(self.host)


@dataclass(frozen=True)
class SparseRows:
    """Selected rows of a `DeviceMatrix`, in CSR form. Every tensor but `indptr` has shape (nnz,)."""

    columns: Tensor
    weights: Tensor
    #: Each entry's row in this selection, and its entry index in the whole matrix.
    row_indices: Tensor
    entries: Tensor
    indptr: Tensor

    @cached_property
    def totals(self) -> Tensor:
        """The sum of each row's weights."""
        return self.weights.new_zeros(len(self.indptr) - 1).index_add_(0, self.row_indices, self.weights)

    def scale_weights(self, factors: Tensor) -> Self:
        """Multiply the weights by `factors`, with shape (nnz,). Entries with a zero factor may be dropped."""
        tensors = self.columns, self.weights * factors, self.row_indices, self.entries
        columns, weights, row_indices, entries = drop_masked(factors != 0, *tensors)
        indptr = torch.searchsorted(row_indices, torch.arange(len(self.indptr), device=row_indices.device))
        return type(self)(columns, weights, row_indices, entries, indptr)


class DeviceMatrix:
    """A CSR matrix with sorted indices, copied to `device`. `kernels.sampling_torch` samples from it."""

    def __init__(self, matrix: SparseMatrix, device: torch.device) -> None:
        self.host, self.device, self.width = matrix, device, matrix.shape[1]
        self.host_lengths = count_row_entries(matrix)
        self.indptr, self.lengths = to_index_tensor(matrix.indptr, device), to_index_tensor(self.host_lengths, device)
        # Sampling from an empty row reads an entry before masking it, so at least one entry must exist.
        columns, weights = (matrix.indices, matrix.data) if matrix.nnz else (np.zeros(1, int), np.zeros(1))
        self.columns, self.weights = to_index_tensor(columns, device), to_float_tensor(weights, device)

    @cached_property
    def has_entries(self) -> BoolArray:
        """Whether each row is nonempty."""
        return self.host_lengths > 0

    @cached_property
    def row_indices(self) -> Tensor:
        """The row of each entry."""
        return to_index_tensor(get_row_indices(self.host), self.device)

    def select_active_users(self, users: UserBatch) -> tuple[UserBatch, Tensor]:
        """Return the `users` whose rows are nonempty, and their positions in the batch."""
        active_users = users.host[self.has_entries[users.host]]
        positions = (self.lengths[users.ids] == 0).to(torch.uint8).argsort(stable=True)[: len(active_users)]
        return UserBatch(active_users, users.ids[positions]), positions

    def take_rows(self, users: UserBatch) -> SparseRows:
        lengths, nnz = self.lengths[users.ids], int(self.host_lengths[users.host].sum())
        indptr, row_indices = pad(lengths.cumsum(0), (1, 0)), torch.repeat_interleave(lengths, output_size=nnz)
        entries = torch.arange(nnz, device=self.device) + (self.indptr[users.ids] - indptr[:-1])[row_indices]
        return SparseRows(self.columns[entries], self.weights[entries], row_indices, entries, indptr)

    def subsample_rows(self, rows: Tensor, max_entries: int) -> SparseRows:
        """Take at most `max_entries` evenly spaced entries of each of `rows`, from a uniformly random offset."""
        lengths, steps = self.lengths[rows, None], torch.arange(max_entries, device=self.device)
        offsets = draw_integers(lengths[:, 0], 1)
        positions = (offsets + steps * lengths.clamp_min(max_entries) // max_entries) % lengths.clamp_min(1)
        entries = (self.indptr[rows, None] + positions).clamp_max_(len(self.columns) - 1).flatten()
        indptr = torch.arange(len(rows) + 1, device=self.device) * max_entries
        row_indices = torch.arange(len(entries), device=self.device) // max_entries
        padded_rows = SparseRows(self.columns[entries], self.weights[entries], row_indices, entries, indptr)
        return padded_rows.scale_weights((steps < lengths).flatten())

    def contains_entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return whether each (row, column) is stored. `rows` and `columns` are broadcast together."""
        keys = rows * (self.width + 1) + columns
        return self._keys[torch.searchsorted(self._keys, keys).clamp_max_(len(self._keys) - 1)] == keys

    @cached_property
    def absent_count_keys(self) -> Tensor:
        """Like `_keys`, with the number of absent columns before each entry instead of its column."""
        return self._keys - (torch.arange(len(self.columns), device=self.device) - self.indptr[self.row_indices])

    @cached_property
    def _keys(self) -> Tensor:
        """A sorted key for each entry's (row, column)."""
        return self.row_indices * (self.width + 1) + self.columns


def to_sparse_rows(matrix: SparseMatrix, device: torch.device) -> SparseRows:
    return DeviceMatrix(matrix, device).take_rows(UserBatch.from_indices(np.arange(matrix.shape[0]), device))
