"""Optimizers for networks that mix dense layers with sparse embedding tables."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor, nn

from kinrec.training import distributed
from kinrec.training.embeddings import EmbeddingTable, sum_by_id

#: Row ids of a table with shape (rows,), and their gradient with shape (rows, dim).
RowGradient: TypeAlias = tuple[Tensor, Tensor]

RMSPROP_DECAY = 0.99
ADAM = partial(torch.optim.Adam, fused=True)


class DenseSparseOptimizer:
    """Optimizes a module: its sparse tables by `RowRMSprop`, and its other parameters by a PyTorch optimizer."""

    def __init__(
        self,
        module: nn.Module,
        create_dense_optimizer: Callable[..., torch.optim.Optimizer],
        learning_rate: float,
        row_step: float = 0.0,
        preserve_norm: bool = False,
    ) -> None:
        """A sparse row's step size is `row_step` times its table's RMS row norm; a bias's is `learning_rate`."""
        self.tables = [child for child in module.modules() if isinstance(child, EmbeddingTable) and child.sparse]
        self.parameters, table_weights = list(module.parameters()), {table.weight for table in self.tables}
        self.dense_parameters = [
            parameter for parameter in self.parameters if parameter.requires_grad and parameter not in table_weights
        ]
        self.dense_optimizer = (
            create_dense_optimizer(self.dense_parameters, lr=learning_rate) if self.dense_parameters else None
        )
        self.row_optimizers: list[RowRMSprop] = []
        for table in self.tables:
            if table.weight.shape[1] == 1:
                self.row_optimizers.append(RowRMSprop(table, learning_rate, preserve_norm=False))
            else:
                rms_norm = table.weight.norm().item() / len(table.weight) ** 0.5
                self.row_optimizers.append(RowRMSprop(table, row_step * rms_norm, preserve_norm))

    def step(self, loss: Tensor) -> None:
        """Backpropagate `loss` to this module only, and update it."""
        lookups = [lookup.result for table in self.tables for lookup in table.lookups]
        loss.backward(inputs=self.dense_parameters + lookups)
        row_gradients = [table.pop_row_gradient() for table in self.tables]
        if distributed.get_world_size() > 1:
            row_gradients = self._average_across_ranks(row_gradients)
        if self.dense_optimizer:
            self.dense_optimizer.step()
        for optimizer, row_gradient in zip(self.row_optimizers, row_gradients, strict=True):
            if row_gradient:
                optimizer.step(*row_gradient)
        for parameter in self.dense_parameters:
            parameter.grad = None

    def scale_row_steps(self, factor: float) -> None:
        """Multiply the step size of every sparse table by `factor`."""
        for optimizer in self.row_optimizers:
            optimizer.step_size *= factor

    def get_state(self) -> list[Tensor]:
        """Return the module's parameters and every optimizer's state tensors, uncopied."""
        dense_state = get_optimizer_state(self.dense_optimizer) if self.dense_optimizer else []
        row_state = [tensor for optimizer in self.row_optimizers for tensor in optimizer.get_state()]
        return self.parameters + dense_state + row_state

    def _average_across_ranks(self, row_gradients: list[RowGradient | None]) -> list[RowGradient | None]:
        """Average the dense gradients in place, and return the averaged `row_gradients`.

        Only rows that were looked up are sent. A rank may have no gradient for a table or a parameter.
        """
        device, table_count = self.parameters[0].device, len(row_gradients)
        local = [gradient and [tensor.cpu().numpy() for tensor in gradient] for gradient in row_gradients]
        local += [None if dense.grad is None else [dense.grad.cpu().numpy()] for dense in self.dense_parameters]
        gathered = [
            [[torch.as_tensor(array, device=device) for array in arrays] for arrays in by_rank if arrays]
            for by_rank in zip(*distributed.all_gather(local), strict=True)
        ]
        for parameter, by_rank in zip(self.dense_parameters, gathered[table_count:], strict=True):
            gradients = [gradient for [gradient] in by_rank]
            parameter.grad = torch.stack(gradients).sum(0) / distributed.get_world_size() if gradients else None
        return [_average_row_gradients(by_rank) if by_rank else None for by_rank in gathered[:table_count]]


def _average_row_gradients(by_rank: list[list[Tensor]]) -> RowGradient:
    ids, gradients = (torch.cat(tensors) for tensors in zip(*by_rank, strict=True))
    # Within a rank, a repeated id is padding.
    is_first = torch.cat([rank_ids.diff(prepend=rank_ids.new_full((1,), -1)) != 0 for rank_ids, _ in by_rank])
    return sum_by_id(ids, gradients, torch.arange(len(ids), device=ids.device), is_first / distributed.get_world_size())


def get_optimizer_state(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Return the state tensors of `optimizer`, uncopied, creating those that do not exist yet."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    # PyTorch creates these tensors in a parameter's first step. A step with a zero gradient changes no weight.
    if uninitialized := [parameter for parameter in parameters if not optimizer.state[parameter]]:
        optimizer.zero_grad()
        for parameter in uninitialized:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        for parameter in uninitialized:
            optimizer.state[parameter].get("step", torch.empty(0)).zero_()
    return [tensor for parameter in parameters for tensor in optimizer.state[parameter].values() if tensor is not None]


class RowRMSprop:
    """RMSprop for a sparse table, with one running mean square per row, so that a step has a norm near `step_size`.

    With `preserve_norm`, a step only rotates a row. A warm start encodes popularity in the norms, and steps would add
    noise to it.
    """

    def __init__(self, table: EmbeddingTable, step_size: float, preserve_norm: bool) -> None:
        self.table, self.step_size, self.preserve_norm = table, table.weight.new_tensor(step_size), preserve_norm
        # Exponentially decayed sums of each row's squared gradient norms, and of its number of steps.
        self.square_sums, self.step_counts = (table.weight.new_zeros(len(table.weight)) for _ in range(2))

    def get_state(self) -> list[Tensor]:
        return [self.square_sums, self.step_counts, self.step_size]

    @torch.no_grad()
    def step(self, ids: Tensor, gradient: Tensor) -> None:
        """Update the rows `ids`. An id may repeat with the same `gradient` row. A zero gradient counts as no step."""
        rows = self.table.weight.index_select(0, ids)
        if self.preserve_norm:
            norms = rows.norm(dim=1, keepdim=True).clamp_min_(1e-12)
            gradient.addcmul_(rows, torch.einsum("rf,rf->r", rows, gradient)[:, None] / norms**2, value=-1)
        squares = gradient.norm(dim=1) ** 2
        decay = torch.where(squares > 0, RMSPROP_DECAY, 1.0)
        square_sums = decay * self.square_sums[ids] + squares
        step_counts = decay * self.step_counts[ids] + (squares > 0)
        self.square_sums.index_copy_(0, ids, square_sums)
        self.step_counts.index_copy_(0, ids, step_counts)
        rows.addcmul_(gradient, -self.step_size * (square_sums / step_counts.clamp_min(1) + 1e-16).rsqrt_()[:, None])
        if self.preserve_norm:
            rows *= norms / rows.norm(dim=1, keepdim=True).clamp_min_(1e-12)
        self.table.weight.index_copy_(0, ids, rows)
