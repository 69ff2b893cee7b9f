"""Training DeepSoR: embed the graph once, then alternate epochs of the factorization and of the MLP."""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import nn

from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels.sampling import sample_positives
from kinrec.kernels.sgd import run_pointwise_sgd
from kinrec.models.baselines.factors.pointwise import PointwiseConfig, PointwiseTrainer
from kinrec.models.initialization import WarmStart, normalize_embeddings
from kinrec.scoring.named_embeddings import NamedEmbeddings
from kinrec.training.batches import split_user_batches
from kinrec.training.curves import EpochLosses
from kinrec.training.loop import TrainerState
from kinrec.training.optimizers import ADAM, get_optimizer_state
from kinrec.utils.arrays import FloatArray, SparseMatrix, count_row_entries

GRAPH_DIM, HIDDEN_DIM, BATCH_SIZE, MLP_LEARNING_RATE = 64, 128, 128, 0.002
WALK_LENGTH, WINDOW_SIZE, SKIP_GRAM_NEGATIVES, SKIP_GRAM_LEARNING_RATE = 20, 3, 5, 0.05


def embed_graph(social_graph: SparseMatrix, walk_count: int, rng: np.random.Generator) -> FloatArray:
    """Return node2vec embeddings with p = q = 1 of the undirected graph, with shape (users, GRAPH_DIM)."""
    graph = csr_array(social_graph.maximum(social_graph.T))
    nodes, user_count = np.flatnonzero(count_row_entries(graph)).astype(np.int32), graph.shape[0]
    embeddings, contexts = np.zeros((2, user_count, GRAPH_DIM), np.float32)
    embeddings[nodes] = (rng.random((len(nodes), GRAPH_DIM)) - 0.5) / GRAPH_DIM**0.5
    bias = np.full(user_count, -np.log(SKIP_GRAM_NEGATIVES), np.float32)
    for walk_index in range(walk_count if len(nodes) else 0):
        path, learning_rate = [rng.permutation(nodes)], SKIP_GRAM_LEARNING_RATE * (1 - walk_index / walk_count)
        for _ in range(WALK_LENGTH - 1):
            path.append(sample_positives(graph, path[-1], 1, rng)[:, 0])
            for centers in path[-1 - WINDOW_SIZE : -1]:
                targets = np.column_stack([path[-1], rng.choice(graph.indices, (len(nodes), SKIP_GRAM_NEGATIVES))])
                run_pointwise_sgd(embeddings, contexts, bias, centers, targets, learning_rate, 0.0, True)
    return normalize_embeddings(embeddings, GRAPH_DIM**0.5)


class DeepSoRTrainer(PointwiseTrainer):
    def __init__(
        self,
        config: PointwiseConfig,
        social_weight: float,
        walk_count: int,
        interactions: InteractionMatrices,
        warm_start: WarmStart | None,
        seed: int,
    ) -> None:
        super().__init__(config, interactions.domains, 1, warm_start, seed)
        rng = np.random.default_rng(seed)
        self.graph_embeddings = torch.as_tensor(embed_graph(interactions.followees, walk_count, rng))
        hidden_layers = nn.Linear(GRAPH_DIM, HIDDEN_DIM), nn.ReLU(), nn.Linear(HIDDEN_DIM, HIDDEN_DIM), nn.ReLU()
        self.network = nn.Sequential(*hidden_layers, nn.Linear(HIDDEN_DIM, config.embedding_dim))
        self.optimizer = ADAM(self.network.parameters(), MLP_LEARNING_RATE)
        is_active, step_size = count_row_entries(self.matrices[0]) > 0, config.learning_rate * social_weight
        self.active_users = np.flatnonzero(is_active)
        #: Per user, the weight of the prior in each epoch's interpolation. It is 1 for a user without interactions.
        prior_weights = np.where(is_active, step_size / (1 + step_size), 1)
        self.prior_weights = torch.as_tensor(prior_weights, dtype=torch.float32)[:, None]

    def get_state(self) -> TrainerState:
        return [*super().get_state(), *self.network.parameters(), *get_optimizer_state(self.optimizer)]

    def get_embeddings(self) -> list[NamedEmbeddings]:
        return [*super().get_embeddings(), NamedEmbeddings("node2vec", "user", self.graph_embeddings.numpy())]

    def train_epoch(self, rng: np.random.Generator) -> EpochLosses:
        losses, users = super().train_epoch(rng), torch.from_numpy(self.users)
        for batch in map(torch.as_tensor, split_user_batches(self.active_users, BATCH_SIZE, rng)):
            self.optimizer.zero_grad()
            loss = nn.functional.mse_loss(self.network(self.graph_embeddings[batch]), users[batch])
            loss.backward()
            losses.add({"social": loss})
            self.optimizer.step()
        with torch.no_grad():
            users.lerp_(self.network(self.graph_embeddings), self.prior_weights)
        return losses
