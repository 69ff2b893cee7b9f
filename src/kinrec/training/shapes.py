"""Operations whose output size depends on the values.

Reading such a size from a GPU synchronizes the host with it, so on a GPU these functions pad to a static shape.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


def uses_static_shapes(tensor: Tensor) -> bool:
    return tensor.device.type != "cpu"


def drop_masked(keep_mask: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Drop the rows of `tensors` outside `keep_mask`, except with static shapes. The caller must weight them zero."""
    if uses_static_shapes(keep_mask):
        return tensors
    indices = keep_mask.nonzero()[:, 0]
    return tuple(tensor.index_select(0, indices) for tensor in tensors)


class IdGroups(NamedTuple):
    """A tensor of ids, grouped by value."""

    #: The id of each group. Padding repeats the last id, with an empty group.
    ids: Tensor
    #: The permutation that sorts the input, the groups' offsets in that order, and each sorted element's group.
    order: Tensor
    indptr: Tensor
    group_indices: Tensor
    #: Each group's index, or for padding that of the last nonempty group.
    unpadded_indices: Tensor

    @staticmethod
    def from_ids(input_ids: Tensor) -> "IdGroups":
        ids, order = input_ids.sort(stable=True)
        group_indices = pad((ids[1:] != ids[:-1]).cumsum(0), (1, 0))[: len(ids)]
        group_count = len(ids) if uses_static_shapes(ids) or not len(ids) else int(group_indices[-1]) + 1
        groups = torch.arange(group_count + 1, device=ids.device)
        indptr = torch.searchsorted(group_indices, groups)
        unpadded_indices = torch.minimum(groups[:-1], group_indices[-1:])
        return IdGroups(ids[indptr[unpadded_indices]], order, indptr, group_indices, unpadded_indices)


def get_unique_ids(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the distinct `ids`, each input's index among them, and a mask of those that are not padding."""
    groups = IdGroups.from_ids(ids)
    inverse_indices = torch.empty_like(ids).scatter_(0, groups.order, groups.group_indices)
    return groups.ids, inverse_indices, groups.indptr.diff() > 0
