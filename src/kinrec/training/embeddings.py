"""Embedding tables with sparse gradients: a batch reads and updates only a few rows."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional

from kinrec.scoring import Factors
from kinrec.training import shapes
from kinrec.training.matrices import SparseRows
from kinrec.utils.arrays import FloatArray


@dataclass(frozen=True)
class EmbeddingLookup:
    """A recorded lookup: row `output_indices[n]` of `result` includes `weights[n]` times row `ids[n]` of a table."""

    result: Tensor
    output_indices: Tensor
    ids: Tensor
    weights: Tensor


class EmbeddingTable(nn.Module):
    """An embedding for each user or item.

    Backpropagation stops at the lookups of a `sparse` table, and `pop_row_gradient` reduces their gradients by row.
    PyTorch's sparse gradients hold a vector for every entry of a batch, which makes them slow to coalesce.
    """

    def __init__(self, initial_weights: FloatArray | Tensor, sparse: bool) -> None:
        super().__init__()
        self.weight, self.sparse = nn.Parameter(torch.as_tensor(initial_weights, dtype=torch.float32).clone()), sparse
        self.lookups: list[EmbeddingLookup] = []

    def forward(self, ids: Tensor | None) -> Tensor:
        """Return the embeddings of `ids`, with shape (*ids.shape, dim), or the whole table for None."""
        if not self._is_recording:
            return self.weight if ids is None else functional.embedding(ids, self.weight)
        ids = torch.arange(len(self.weight), device=self.weight.device) if ids is None else ids
        flat_ids = ids.flatten()
        rows = self.weight.detach().index_select(0, flat_ids).requires_grad_()
        output_indices = torch.arange(len(flat_ids), device=flat_ids.device)
        self.lookups.append(EmbeddingLookup(rows, output_indices, flat_ids, rows.new_ones(len(flat_ids))))
        return rows.view(*ids.shape, rows.shape[1])

    def sum_rows(self, rows: SparseRows) -> Tensor:
        """Return the weighted sum of the embeddings of each row's columns, with shape (rows, dim)."""
        embeddings = self.weight.detach() if self._is_recording else self.weight
        sums = sum_embedding_bags(embeddings, rows.columns, rows.indptr, rows.weights)
        if self._is_recording:
            self.lookups.append(EmbeddingLookup(sums.requires_grad_(), rows.row_indices, rows.columns, rows.weights))
        return sums

    def pop_row_gradient(self) -> tuple[Tensor, Tensor] | None:
        """Return the distinct ids that the loss has depended on since the last call, and their gradient."""
        pairs = [(lookup, lookup.result.grad) for lookup in self.lookups if lookup.result.grad is not None]
        self.lookups = []
        if not pairs:
            return None
        lookups, gradients = zip(*pairs, strict=True)
        offsets = accumulate(map(len, gradients), initial=0)
        indices = torch.cat([lookup.output_indices + offset for lookup, offset in zip(lookups, offsets, strict=False)])
        ids, weights = torch.cat([lookup.ids for lookup in lookups]), torch.cat([lookup.weights for lookup in lookups])
        return sum_by_id(ids, torch.cat(gradients), indices, weights)

    @property
    def _is_recording(self) -> bool:
        return self.sparse and self.weight.requires_grad and torch.is_grad_enabled()


def sum_by_id(ids: Tensor, vectors: Tensor, vector_indices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct `ids`, and for each the sum of `weights[n] * vectors[vector_indices[n]]` over its elements n.

    With static shapes, both results are padded by repeating their last row.
    """
    groups = shapes.IdGroups.from_ids(ids)
    sums = sum_embedding_bags(vectors, vector_indices[groups.order], groups.indptr, weights[groups.order])
    return groups.ids, sums.index_select(0, groups.unpadded_indices) if shapes.uses_static_shapes(ids) else sums


def sum_embedding_bags(embeddings: Tensor, columns: Tensor, indptr: Tensor, weights: Tensor) -> Tensor:
    """Multiply the CSR matrix (`weights`, `columns`, `indptr`) by `embeddings`, with shape (rows, dim)."""
    return functional.embedding_bag(
        columns, embeddings, indptr, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


class OutputLayer(nn.Module):
    """Scores of the form  user embedding · column embedding + column bias. `users` has shape (users, dim)."""

    def __init__(self, embeddings: FloatArray | Tensor, bias: FloatArray | Tensor, sparse: bool) -> None:
        super().__init__()
        self.embeddings, self.bias = EmbeddingTable(embeddings, sparse), EmbeddingTable(bias[:, None], sparse)

    def score_candidates(self, users: Tensor, candidates: Tensor | None, offset: Tensor | float = 0.0) -> Tensor:
        """Return scores + `offset`, in one fused pass, with shape (users, candidates). None selects every column."""
        return torch.addmm(self.bias(candidates).T + offset, users, self.embeddings(candidates).T)

    def score_pairs(self, users: Tensor, columns: Tensor) -> Tensor:
        """Score each user's row of `columns`, with its shape (users, count)."""
        return torch.baddbmm(self.bias(columns), self.embeddings(columns), users[:, :, None])[:, :, 0]

    def sum_positive_scores(self, users: Tensor, positives: SparseRows, row_indices: Tensor | None = None) -> Tensor:
        """Return the weighted sum of each user's scores over a row of `positives`, with shape (users,).

        `row_indices` gives each user's row. By default, user n has row n.
        """
        embeddings, bias = self.embeddings.sum_rows(positives), self.bias.sum_rows(positives)
        if row_indices is not None:  # The backward pass of advanced indexing sums in a nondeterministic order.
            embeddings, bias = embeddings.index_select(0, row_indices), bias.index_select(0, row_indices)
        return (embeddings * users).sum(1) + bias[:, 0]

    def to_factors(self, users: FloatArray) -> Factors:
        return Factors(users, to_numpy(self.embeddings.weight), to_numpy(self.bias.weight[:, 0]))


def to_numpy(tensor: Tensor) -> FloatArray:
    """Return the values of `tensor`. On the CPU they are a view, which the next optimizer step changes."""
    return tensor.detach().cpu().numpy()
