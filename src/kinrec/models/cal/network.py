"""CAL's two-layer MLPs (section III-D), and their initial weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.initialization import WarmStart, compute_log_odds, normalize_embeddings, scale_item_embeddings
from kinrec.training.embeddings import EmbeddingTable, OutputLayer
from kinrec.training.matrices import SparseRows
from kinrec.utils.arrays import FloatArray, compute_tie_break_bias

DISCRIMINATOR_WIDTH = 100
INIT_STD = 0.01
#: 1 gives least squares. A slightly larger exponent favors a user's niche factors over common ones.
WHITENING_EXPONENT = 1.25


@dataclass(frozen=True)
class InitialWeights:
    """The initial user embeddings and, per relation, the encoder's first layer and the decoder's output layer."""

    users: FloatArray | Tensor
    encoders: Sequence[FloatArray | Tensor]
    decoders: Sequence[FloatArray | Tensor]
    biases: Sequence[FloatArray]
    #: The output norm of an encoder's first layer under `normalize_input`.
    norm: float

    @classmethod
    def sample_random(cls, interactions: InteractionMatrices, dim: int, hidden_gain: float) -> Self:
        encoders, decoders = (
            [INIT_STD / hidden_gain * torch.randn(matrix.shape[1], dim) for matrix in interactions.relations]
            for _ in range(2)
        )
        biases = [compute_log_odds(matrix) for matrix in interactions.relations]
        return cls(INIT_STD * torch.randn(interactions.user_count, dim), encoders, decoders, biases, dim**0.5)

    @classmethod
    def from_warm_start(
        cls, interactions: InteractionMatrices, warm_start: WarmStart, inverse_temperature: float, joint_share: float
    ) -> Self:
        """Initialize a code as one relation's least-squares user embedding, plus `joint_share` of the joint one."""
        prior_norm = warm_start.users.shape[1] ** 0.5
        whitening = (warm_start.spectrum.min() / warm_start.spectrum) ** WHITENING_EXPONENT
        encoders = [normalize_embeddings(items, 1.0) * whitening for items in warm_start.items]
        joint_users = normalize_embeddings(warm_start.users, prior_norm)
        decoders = [
            scale_item_embeddings(items, joint_users, matrix, inverse_temperature)
            for items, matrix in zip(warm_start.items, interactions.relations, strict=True)
        ]
        biases = [compute_tie_break_bias(matrix) for matrix in interactions.relations]
        return cls(joint_users * np.float32(joint_share), encoders, decoders, biases, prior_norm * (1 - joint_share))


def create_hidden_layer(dim: int, gain: float | None) -> nn.Linear:
    """Return a layer that starts as `gain` times the identity, or randomly for None."""
    layer = nn.Linear(dim, dim)
    if gain is not None:
        layer.load_state_dict({"weight": gain * torch.eye(dim), "bias": torch.zeros(dim)})
    return layer


class Encoder(nn.Module):
    """G of equation 12. Its first layer reads sparse rows. A `gain` of 0 adds a skip connection."""

    def __init__(self, items: EmbeddingTable, activation: str, norm: float | None, gain: float | None) -> None:
        super().__init__()
        dim = items.weight.shape[1]
        self.items, self.activation, self.norm, self.residual = items, activation, norm, gain == 0
        self.bias, self.layer = nn.Parameter(torch.zeros(dim)), create_hidden_layer(dim, gain)

    def forward(self, histories: SparseRows) -> Tensor:
        pooled = self.items.sum_rows(histories)
        if self.norm:
            pooled = self.norm * functional.normalize(pooled, eps=1e-6)
        output: Tensor = self.layer(getattr(torch, self.activation)(pooled + self.bias))
        return pooled + output if self.residual else output


class Decoder(nn.Module):
    """F of equation 13. `forward` applies the hidden layer, and `output_layer` scores items from its result."""

    def __init__(self, output_layer: OutputLayer, gain: float | None) -> None:
        super().__init__()
        dim = output_layer.embeddings.weight.shape[1]
        self.output_layer, self.layer, self.residual = output_layer, create_hidden_layer(dim, gain), gain == 0

    def forward(self, codes: Tensor) -> Tensor:
        hidden = torch.tanh(self.layer(codes))
        return codes + hidden if self.residual else hidden


def create_discriminator(dim: int, output_count: int = 1) -> nn.Module:
    """Return D of equation 11 without its sigmoid: high for a sample of the prior, and low for a code."""
    return nn.Sequential(nn.Linear(dim, DISCRIMINATOR_WIDTH), nn.ReLU(), nn.Linear(DISCRIMINATOR_WIDTH, output_count))
