"""Binary cross-entropy over a catalog, fused with the output layer. It is most of the time of a paper-preset step."""

from typing import Any

import torch
from torch import Tensor


def compute_softplus_sums(hidden: Tensor, items: Tensor, bias: Tensor, weights: Tensor) -> Tensor:
    """Return `softplus(hidden @ items.T + bias.T) @ weights`.

    `hidden` has shape (rows, dim), `items` (items, dim), `bias` (items, 1) and `weights` (items,).
    """
    sums: Tensor = _SoftplusSum.apply(hidden, items, bias, weights)  # type: ignore[no-untyped-call]
    return sums


class _SoftplusSum(torch.autograd.Function):
    """Keeps one (rows, items) tensor, and needs no elementwise pass over it in `backward`."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, items: Tensor, bias: Tensor, weights: Tensor) -> Tensor:
        complements = torch.addmm(bias.T, hidden, items.T, beta=-1, alpha=-1).sigmoid_()
        sums = complements.clamp_min_(torch.finfo(hidden.dtype).tiny).log() @ -weights
        context.save_for_backward(hidden, items, torch.addcmul(weights, complements, -weights, out=complements))
        return sums

    @staticmethod
    def backward(context: Any, row_gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, items, probabilities = context.saved_tensors
        row_gradient = row_gradient[:, None]
        item_gradient = probabilities.T @ (hidden * row_gradient) if context.needs_input_grad[1] else None
        return probabilities @ items * row_gradient, item_gradient, (row_gradient.T @ probabilities).T, None
