"""Top-K on the training device, for the scores of `top_k` and of `pair_network`.

It only serves validation, so ties and rounding may differ from those kernels.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kinrec.kernels.heaps import NO_ITEM
from kinrec.kernels.pair_network import Layers
from kinrec.kernels.runtime import split_range
from kinrec.utils.arrays import FloatArray, IntArray, SparseMatrix, get_row_indices

#: The approximate number of float32 values that a block of users allocates.
BLOCK_FLOATS = 2**27


def select_dot_product_top_k(
    users: FloatArray, items: FloatArray, bias: FloatArray,
    seen: SparseMatrix, candidates: IntArray, k: int, device: torch.device,
) -> tuple[IntArray, FloatArray]:  # fmt: skip
    """Return what `top_k.select_top_k` does for the item indices `candidates`, with at most that many columns."""
    user_embeddings, item_embeddings, item_bias = _copy_to_device([users, items[candidates], bias[candidates]], device)

    def score_block(block: slice) -> Tensor:
        return user_embeddings[block] @ item_embeddings.T + item_bias

    return _select_in_blocks(score_block, len(candidates), seen, candidates, k)


def select_network_top_k(
    users: FloatArray, items: FloatArray, layers: Layers,
    seen: SparseMatrix, candidates: IntArray, k: int, device: torch.device,
) -> tuple[IntArray, FloatArray]:  # fmt: skip
    """Return what `pair_network.select_top_k` does, with at most as many columns as `candidates`."""
    user_embeddings, item_embeddings, *device_layers = _copy_to_device([users, items[candidates], *layers], device)

    def score_block(block: slice) -> Tensor:
        activations = user_embeddings[block, None] + item_embeddings
        for layer in device_layers:
            activations = activations.relu() @ layer[:-1] + layer[-1]
        return activations[:, :, 0]

    return _select_in_blocks(score_block, item_embeddings.numel(), seen, candidates, k)


def _copy_to_device(arrays: list[FloatArray], device: torch.device) -> list[Tensor]:
    return [torch.tensor(array, dtype=torch.float32, device=device) for array in arrays]


def _select_in_blocks(
    score_block: Callable[[slice], Tensor], floats_per_user: int, seen: SparseMatrix, candidates: IntArray, k: int
) -> tuple[IntArray, FloatArray]:
    """`score_block` maps a slice of the users to scores with shape (users, candidates)."""
    seen, results = seen[:, candidates], []
    for block in split_range(seen.shape[0], BLOCK_FLOATS // floats_per_user + 1):
        scores, block_seen = score_block(block), seen[block]
        seen_entries = np.stack([get_row_indices(block_seen), block_seen.indices])
        scores[tuple(torch.as_tensor(seen_entries, dtype=torch.int64, device=scores.device))] = -torch.inf
        results.append(scores.topk(min(k, len(candidates))))
    top_scores, positions = (torch.cat(blocks).cpu().numpy() for blocks in zip(*results, strict=True))
    return np.where(top_scores > -np.inf, candidates[positions], NO_ITEM).astype(np.int32), top_scores
