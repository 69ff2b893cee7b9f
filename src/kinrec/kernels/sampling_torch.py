"""The samplers of `sampling` for a matrix on the training device, drawn from PyTorch's generator.

No function copies from the host or synchronizes with it, which is why a GPU cannot use the Numba kernels.
"""

from typing import Protocol

import torch
from torch import Tensor

from kinrec.kernels.sampling import NO_COLUMN


class CsrTensors(Protocol):
    """The structure of a CSR matrix with sorted indices. `columns` has at least one element."""

    @property
    def indptr(self) -> Tensor: ...

    @property
    def columns(self) -> Tensor: ...


class SearchableCsrTensors(CsrTensors, Protocol):
    @property
    def width(self) -> int: ...

    @property
    def absent_count_keys(self) -> Tensor:
        """For each entry, row · (width + 1) + the number of absent columns before it in its row. They are sorted."""


def draw_integers(upper_bounds: Tensor, count: int) -> Tensor:
    """Draw from [0, bound) for each of `upper_bounds`, with shape (bounds, count). A bound of 0 gives 0."""
    integers = torch.randint(2**62, (len(upper_bounds), count), device=upper_bounds.device)
    return integers % upper_bounds.clamp_min(1)[:, None]


def sample_positives(matrix: CsrTensors, row_indices: Tensor, count: int) -> Tensor:
    """Sample stored columns uniformly with replacement, with shape (rows, count). An empty row gives NO_COLUMN."""
    starts, lengths = _get_row_ranges(matrix, row_indices)
    entries = (starts[:, None] + draw_integers(lengths, count)).clamp_max_(len(matrix.columns) - 1)
    return matrix.columns[entries].where(lengths[:, None] > 0, NO_COLUMN)


def sample_negatives(matrix: SearchableCsrTensors, row_indices: Tensor, count: int) -> Tensor:
    """Sample absent columns uniformly with replacement, with shape (rows, count). A full row gives NO_COLUMN."""
    absent_counts = matrix.width - _get_row_ranges(matrix, row_indices)[1]
    columns = get_absent_columns(matrix, row_indices, draw_integers(absent_counts, count))
    return columns.where(absent_counts[:, None] > 0, NO_COLUMN)


def get_absent_columns(matrix: SearchableCsrTensors, row_indices: Tensor, ranks: Tensor) -> Tensor:
    """Map `ranks`, with shape (rows, count), to columns: rank n is the n-th column that the row does not store."""
    keys = row_indices[:, None] * (matrix.width + 1) + ranks
    return ranks + torch.searchsorted(matrix.absent_count_keys, keys, right=True) - matrix.indptr[row_indices, None]


def sample_systematic(cumulative_probabilities: Tensor, count: int, offset: float) -> Tensor:
    """Sample `count` distinct sorted columns, one for each unit of cumulative inclusion probability.

    `cumulative_probabilities` omits the last column, and `offset` is uniform in [0, 1).
    """
    points = torch.arange(count, dtype=torch.float64, device=cumulative_probabilities.device) + offset
    return torch.searchsorted(cumulative_probabilities, points, right=True)


def _get_row_ranges(matrix: CsrTensors, row_indices: Tensor) -> tuple[Tensor, Tensor]:
    starts = matrix.indptr[:-1][row_indices]
    return starts, matrix.indptr[1:][row_indices] - starts
