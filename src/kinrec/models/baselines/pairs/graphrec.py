"""Training GraphRec. Implicit feedback has a single rating level, so the opinion embedding reduces to a bias."""

from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn import functional

from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels.runtime import split_range
from kinrec.kernels.sampling import NO_COLUMN
from kinrec.models.baselines.pairs.config import MIN_STEPS_PER_EPOCH, PairConfig
from kinrec.models.baselines.pairs.tower import LabeledPairs, Tower, apply_layer, create_layers
from kinrec.scoring import NetworkScorer
from kinrec.scoring.named_embeddings import NamedEmbeddings
from kinrec.training.batches import BatchTrainer
from kinrec.training.curves import LossTerms
from kinrec.training.embeddings import EmbeddingTable, sum_embedding_bags, to_numpy
from kinrec.training.loop import TrainerState
from kinrec.training.matrices import DeviceMatrix, SparseRows, UserBatch, to_index_tensor
from kinrec.training.optimizers import ADAM, DenseSparseOptimizer
from kinrec.training.shapes import drop_masked, get_unique_ids
from kinrec.utils.arrays import count_row_entries, replace_values

INIT_STD = 0.03
ATTENTION_WIDTH = 16
#: A step draws its negatives from one uniform sample of this size, because each item costs an attention pass.
NEGATIVE_CANDIDATE_COUNT = 1024
INFERENCE_BATCH_SIZE = 4096


class Attention(nn.Module):
    """Equations 4 to 6, and likewise 9 to 11 and 16 to 19: σ(W · Σ α value + b), with α from a small network.

    W also reads the query's own embedding, because a mean alone carries no information on an item's popularity.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.value_projection = nn.Linear(dim, ATTENTION_WIDTH)
        self.query_projection = nn.Linear(dim, ATTENTION_WIDTH, bias=False)
        self.logit_layer, self.output = nn.Linear(ATTENTION_WIDTH, 1), nn.Linear(2 * dim, dim)

    def forward(self, queries: Tensor, values: Tensor, edges: SparseRows) -> Tensor:
        """Aggregate `values` for each of `queries`. `edges` has shape (queries, values), and weights of 1 or 0."""
        rows, columns = edges.row_indices, edges.columns
        hidden = self.value_projection(values).index_select(0, columns)
        hidden = hidden + self.query_projection(queries).index_select(0, rows)
        weights = self.logit_layer(hidden.relu_())[:, 0].clamp(-30, 30).exp() * edges.weights
        totals = weights.new_zeros(len(queries)).index_add(0, rows, weights)
        attention = weights / totals.where(totals > 0, 1).index_select(0, rows)
        mean = sum_embedding_bags(values, columns, edges.indptr, attention)
        return functional.elu(self.output(torch.cat([queries, mean], dim=1)))


class GraphNetwork(nn.Module):
    def __init__(self, user_count: int, item_count: int, dim: int) -> None:
        super().__init__()
        self.users, self.items = (
            EmbeddingTable(INIT_STD * torch.randn(count, dim), sparse=True) for count in (user_count, item_count)
        )
        self.item_attention, self.social_attention, self.user_attention = (Attention(dim) for _ in range(3))
        self.combine = nn.Sequential(nn.Linear(2 * dim, dim), nn.ELU(), nn.Linear(dim, dim))
        self.layers = nn.ParameterList(create_layers(dim))

    def build_tower(self, users: Tensor, items: Tensor) -> Tower:
        """Return the MLP of equations 20 to 23."""
        first_layer, *other_layers = self.layers
        dim = users.shape[1]
        return Tower(users @ first_layer[:dim], apply_layer(first_layer[dim:], items), other_layers)


class GraphRecTrainer(BatchTrainer):
    def __init__(
        self,
        config: PairConfig,
        max_neighbors: int,
        target_fraction: float,
        interactions: InteractionMatrices,
        device: torch.device,
    ) -> None:
        self.config, self.device = config, device
        self.max_neighbors, self.target_fraction = max_neighbors, target_fraction
        [matrix] = interactions.domains
        self.network = GraphNetwork(*matrix.shape, config.dim).to(device)
        self.optimizer = DenseSparseOptimizer(self.network, ADAM, config.learning_rate, config.row_step)
        self.users = np.flatnonzero(count_row_entries(matrix))
        self.batch_size = min(config.batch_size, len(self.users) // MIN_STEPS_PER_EPOCH + 1)
        transposed = csr_array((np.arange(matrix.nnz), matrix.indices, matrix.indptr), shape=matrix.shape).T.tocsr()
        self.user_items, self.item_users, self.followees = (
            DeviceMatrix(replace_values(edges, np.ones(edges.nnz)), device)
            for edges in (matrix, transposed, interactions.followees)
        )
        #: Per entry of `item_users`, the index of the same interaction in `user_items`.
        self.transposed_entry_indices = to_index_tensor(transposed.data, device)
        #: Per entry of `user_items`, whether the current step predicts it.
        self.is_masked = self.user_items.weights == 0

    def step(self, users: UserBatch, rng: np.random.Generator) -> LossTerms:
        histories = self.user_items.take_rows(users)
        # Masking an item's only interaction would leave it without users, which leaks the label.
        is_target = torch.rand_like(histories.weights) < self.target_fraction
        is_target &= self.item_users.lengths[histories.columns] > 1
        targets = drop_masked(is_target, histories.row_indices, histories.columns.where(is_target, NO_COLUMN))
        pairs = self._sample_pairs(users, *targets)

        self.is_masked.index_copy_(0, histories.entries, is_target)
        edges = self.followees.subsample_rows(users.ids, self.max_neighbors)
        friends, friend_positions, _ = get_unique_ids(edges.columns)
        items, item_positions, _ = get_unique_ids(pairs.items)
        friend_items = self.user_items.subsample_rows(friends, self.max_neighbors)
        item_users = self.item_users.subsample_rows(items, self.max_neighbors)
        friend_vectors = self._aggregate_items(
            friends, friend_items.scale_weights(~self.is_masked[friend_items.entries])
        )
        is_item_user_masked = self.is_masked[self.transposed_entry_indices[item_users.entries]]
        item_vectors = self._aggregate_users(items, item_users.scale_weights(~is_item_user_masked))
        self.is_masked.index_fill_(0, histories.entries, False)

        history_vectors = self._aggregate_items(users.ids, histories.scale_weights(~is_target))
        edges = replace(edges, columns=friend_positions)
        user_vectors = self._compute_user_vectors(users.ids, history_vectors, friend_vectors, edges)
        tower = self.network.build_tower(functional.dropout(user_vectors, self.config.dropout), item_vectors)
        loss = tower.compute_loss(replace(pairs, items=item_positions)) / len(users)
        self.optimizer.step(loss)
        return {"pointwise": loss}

    def get_embeddings(self) -> list[NamedEmbeddings]:
        users, items = to_numpy(self.network.users.weight), to_numpy(self.network.items.weight)
        return [NamedEmbeddings("users", "user", users), NamedEmbeddings("items", "item", items, relation=0)]

    def get_state(self) -> TrainerState:
        return self.optimizer.get_state()

    @torch.no_grad()
    def build_scorer(self) -> NetworkScorer:
        user_batches, item_batches = (
            [
                UserBatch.from_indices(np.arange(block.start, block.stop), self.device)
                for block in split_range(count, INFERENCE_BATCH_SIZE)
            ]
            for count in self.user_items.host.shape
        )
        history_vectors = torch.cat(
            [self._aggregate_items(users.ids, self.user_items.take_rows(users)) for users in user_batches]
        )
        user_vectors = [
            self._compute_user_vectors(
                users.ids,
                history_vectors[users.ids],
                *_gather_columns(history_vectors, self.followees.take_rows(users)),
            )
            for users in user_batches
        ]
        item_vectors = [self._aggregate_users(items.ids, self.item_users.take_rows(items)) for items in item_batches]
        tower = self.network.build_tower(torch.cat(user_vectors), torch.cat(item_vectors))
        return NetworkScorer((tower.to_pair_network(),))

    def _sample_pairs(self, users: UserBatch, user_positions: Tensor, targets: Tensor) -> LabeledPairs:
        candidates = torch.randint(self.user_items.width, (NEGATIVE_CANDIDATE_COUNT,), device=self.device)
        shape = len(user_positions), self.config.negatives
        negatives = candidates[torch.randint(NEGATIVE_CANDIDATE_COUNT, shape, device=self.device)]
        is_positive = self.user_items.contains_entries(users.ids[user_positions, None], negatives)
        negatives = negatives.masked_fill(is_positive | (targets == NO_COLUMN)[:, None], NO_COLUMN)
        return LabeledPairs.from_samples(user_positions, targets, negatives)

    def _aggregate_items(self, user_indices: Tensor, histories: SparseRows) -> Tensor:
        """Return h^I of equation 4, with shape (users, dim)."""
        network = self.network
        vectors: Tensor = network.item_attention(
            network.users(user_indices), *_gather_columns(network.items, histories)
        )
        return vectors

    def _compute_user_vectors(
        self, user_indices: Tensor, history_vectors: Tensor, friend_vectors: Tensor, edges: SparseRows
    ) -> Tensor:
        """Return h of equations 9 to 14, with shape (users, dim). `edges` has shape (users, friend_vectors)."""
        social_vectors = self.network.social_attention(self.network.users(user_indices), friend_vectors, edges)
        vectors: Tensor = self.network.combine(torch.cat([history_vectors, social_vectors], dim=1))
        return vectors

    def _aggregate_users(self, item_indices: Tensor, item_users: SparseRows) -> Tensor:
        """Return z of equation 17, with shape (items, dim)."""
        network = self.network
        vectors: Tensor = network.user_attention(
            network.items(item_indices), *_gather_columns(network.users, item_users)
        )
        return vectors


def _gather_columns(embeddings: EmbeddingTable | Tensor, edges: SparseRows) -> tuple[Tensor, SparseRows]:
    """Return the embeddings of the columns that `edges` uses, and `edges` reindexed to those columns."""
    columns, positions, _ = get_unique_ids(edges.columns)
    gathered = embeddings(columns) if isinstance(embeddings, EmbeddingTable) else embeddings[columns]
    return gathered, replace(edges, columns=positions)
