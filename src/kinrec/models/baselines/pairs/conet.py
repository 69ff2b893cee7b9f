"""Training CoNet. With one relation it has no cross connections, and is the MLP of neural collaborative filtering."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels.sampling import NO_COLUMN
from kinrec.kernels.sampling_torch import sample_negatives, sample_positives
from kinrec.models.baselines.pairs.config import MIN_STEPS_PER_EPOCH, TowerConfig
from kinrec.models.baselines.pairs.tower import LabeledPairs, Tower, apply_layer, create_layers
from kinrec.scoring import NetworkScorer
from kinrec.scoring.named_embeddings import NamedEmbeddings
from kinrec.training.curves import EpochLosses
from kinrec.training.embeddings import EmbeddingTable, to_numpy
from kinrec.training.loop import TrainerState
from kinrec.training.matrices import DeviceMatrix, to_index_tensor, to_sparse_rows
from kinrec.training.optimizers import ADAM, DenseSparseOptimizer
from kinrec.training.shapes import get_unique_ids
from kinrec.utils.arrays import build_row_mean_matrix

INIT_STD = 0.01


class CrossLayer(nn.Module):
    """One layer of every relation's tower. Each applies its W to its own input, and the shared H to the others'."""

    def __init__(self, initial_weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.tower_weights = nn.Parameter(torch.stack(list(initial_weights)))
        self.cross_weights = nn.Parameter(torch.zeros_like(initial_weights[0][:-1]))

    def forward(self) -> Tensor:
        """Return the layer of all towers as one block matrix, with the biases as its last row."""
        off_diagonal = 1 - torch.eye(len(self.tower_weights), device=self.tower_weights.device)
        weights = torch.block_diag(*self.tower_weights[:, :-1]) + torch.kron(off_diagonal, self.cross_weights)
        return torch.cat([weights, self.tower_weights[:, -1].reshape(1, -1)])


class CoNetwork(nn.Module):
    def __init__(self, interactions: InteractionMatrices, dim: int) -> None:
        super().__init__()
        self.users = EmbeddingTable(INIT_STD * torch.randn(interactions.user_count, dim), sparse=True)
        self.items = [
            EmbeddingTable(INIT_STD * torch.randn(matrix.shape[1], dim), sparse=True)
            for matrix in interactions.relations
        ]
        *hidden_layers, output_layers = zip(*(create_layers(dim) for _ in self.items), strict=True)
        self.layers = [CrossLayer(weights) for weights in hidden_layers]
        self.outputs = nn.Parameter(torch.stack(output_layers))
        self.registered_modules = nn.ModuleList([*self.items, *self.layers])

    def build_tower(self, target: int, users: Tensor, context_items: list[Tensor], items: Tensor) -> Tower:
        """Return the tower that scores `items` in the relation `target`.

        Every other tower reads `users` and its relation's `context_items`, both of shape (users, dim).
        """
        first, second = (layer() for layer in self.layers)
        dim, width = users.shape[1], self.outputs.shape[1] - 1
        inputs = [block for index, other in enumerate(context_items) for block in (users, other * (index != target))]
        item_weights = first[(2 * target + 1) * dim :][:dim]
        # Of the last hidden layer, only the target's own units feed its output.
        layers = [second[:, target * width :][:, :width], self.outputs[target]]
        return Tower(apply_layer(first, torch.cat(inputs, dim=1)), items @ item_weights, layers)


class CoNetTrainer:
    def __init__(
        self, config: TowerConfig, cross_penalty: float, interactions: InteractionMatrices, device: torch.device
    ) -> None:
        self.config, self.cross_penalty, self.interactions, self.device = config, cross_penalty, interactions, device
        self.network = CoNetwork(interactions, config.dim).to(device)
        self.optimizer = DenseSparseOptimizer(self.network, ADAM, config.learning_rate, config.row_step)
        self.matrices = [DeviceMatrix(matrix, device) for matrix in interactions.relations]

    def train_epoch(self, rng: np.random.Generator) -> EpochLosses:
        """Each step takes the same fraction of every relation's interactions."""
        sizes = [matrix.nnz for matrix in self.interactions.relations]
        step_count = max(-(-max(sizes) // self.config.batch_size), MIN_STEPS_PER_EPOCH)
        permutations = [to_index_tensor(rng.permutation(size), self.device) for size in sizes]
        epoch_losses = EpochLosses()
        for batches in zip(*(order.tensor_split(step_count) for order in permutations), strict=True):
            if losses := [self._compute_loss(target, batch) for target, batch in enumerate(batches) if len(batch)]:
                l1_norm = sum(layer.cross_weights.abs().sum() for layer in self.network.layers)
                prediction_loss = torch.stack(losses).sum()
                self.optimizer.step(prediction_loss + self.cross_penalty * l1_norm)
                epoch_losses.add({"prediction": prediction_loss / sum(map(len, batches))})
        return epoch_losses

    def get_embeddings(self) -> list[NamedEmbeddings]:
        item_tables = (
            NamedEmbeddings("items", "item", to_numpy(table.weight), relation)
            for relation, table in enumerate(self.network.items)
        )
        return [NamedEmbeddings("users", "user", to_numpy(self.network.users.weight)), *item_tables]

    def get_state(self) -> TrainerState:
        return self.optimizer.get_state()

    @torch.no_grad()
    def build_scorer(self) -> NetworkScorer:
        """Training samples one context item per relation, whereas scoring uses the mean of the user's items."""
        network = self.network
        means = (to_sparse_rows(build_row_mean_matrix(matrix), self.device) for matrix in self.interactions.relations)
        context_items = [table.sum_rows(mean) for table, mean in zip(network.items, means, strict=True)]
        towers = [
            network.build_tower(index, network.users.weight, context_items, network.items[index].weight)
            for index in range(len(self.interactions.domains))
        ]
        return NetworkScorer(tuple(tower.to_pair_network() for tower in towers))

    def _compute_loss(self, target: int, entry_indices: Tensor) -> Tensor:
        """Return the loss of some interactions of relation `target`, each with one context item per other relation."""
        network, config, matrix = self.network, self.config, self.matrices[target]
        user_indices, positions = (
            matrix.row_indices[entry_indices],
            torch.arange(len(entry_indices), device=self.device),
        )
        negatives = sample_negatives(matrix, user_indices, config.negatives)
        pairs = LabeledPairs.from_samples(positions, matrix.columns[entry_indices], negatives)
        users = network.users(user_indices)
        context_items = [
            users if index == target else self._sample_context_items(index, user_indices)
            for index in range(len(network.items))
        ]
        item_indices, item_positions, is_valid = get_unique_ids(pairs.items)
        items = network.items[target](item_indices)
        tower = network.build_tower(target, nn.functional.dropout(users, config.dropout), context_items, items)
        penalty = config.regularization * (users.square().sum() + items.square().sum(1) @ is_valid.float())
        return tower.compute_loss(replace(pairs, items=item_positions)) + cast(Tensor, penalty)

    def _sample_context_items(self, relation_index: int, user_indices: Tensor) -> Tensor:
        """Return the embedding of one random positive per user, or zeros for a user without any."""
        items = sample_positives(self.matrices[relation_index], user_indices, 1)[:, 0]
        embeddings: Tensor = self.network.items[relation_index](items.clamp_min(0))
        return embeddings * (items != NO_COLUMN)[:, None]
