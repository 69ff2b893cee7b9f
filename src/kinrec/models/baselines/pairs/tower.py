"""The MLP that scores (user, item) pairs in each of these models, and its loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from kinrec.kernels.sampling import NO_COLUMN
from kinrec.scoring import PairNetwork
from kinrec.training.embeddings import to_numpy
from kinrec.training.shapes import drop_masked


def create_layers(dim: int) -> list[Tensor]:
    """Return three He-initialized layers over [user, item], each of shape (inputs + 1, outputs) with the bias last."""
    sizes = pairwise([2 * dim, dim, dim // 2, 1])
    return [pad(torch.randn(inputs, outputs) * (2 / inputs) ** 0.5, (0, 0, 0, 1)) for inputs, outputs in sizes]


def apply_layer(layer: Tensor, inputs: Tensor) -> Tensor:
    return torch.addmm(layer[-1], inputs, layer[:-1])


@dataclass(frozen=True)
class LabeledPairs:
    """Training pairs, as three tensors of shape (pairs,)."""

    #: The position of each pair's user in the batch.
    user_positions: Tensor
    items: Tensor
    #: 1 for a positive, -1 for a negative, and 0 for padding.
    signs: Tensor

    @classmethod
    def from_samples(cls, user_positions: Tensor, positives: Tensor, negatives: Tensor) -> Self:
        """Pair each user with their positive and their row of `negatives`, skipping `NO_COLUMN`."""
        items = torch.column_stack([positives, negatives])
        signs = torch.where(torch.arange(items.shape[1], device=items.device) == 0, 1, -1) * (items != NO_COLUMN)
        fields = user_positions[:, None].expand_as(items), items.where(signs != 0, items[:, :1]).clamp_min(0), signs
        return cls(*drop_masked(signs.flatten() != 0, *(values.flatten() for values in fields)))


@dataclass(frozen=True)
class Tower:
    """An MLP whose first layer is already applied: its output is a row of `users` plus a row of `items`."""

    users: Tensor
    items: Tensor
    layers: Sequence[Tensor]

    def compute_loss(self, pairs: LabeledPairs) -> Tensor:
        """Return the summed binary cross-entropy of `pairs`, whose items are row indices of `self.items`."""
        activations = self.users.index_select(0, pairs.user_positions) + self.items.index_select(0, pairs.items)
        for layer in self.layers:
            activations = apply_layer(layer, activations.relu_())
        return (softplus(-pairs.signs * activations[:, 0]) * pairs.signs.abs()).sum()

    def to_pair_network(self) -> PairNetwork:
        return PairNetwork(to_numpy(self.users), to_numpy(self.items), [to_numpy(layer) for layer in self.layers])
