"""Training DASO: alternating discriminator and generator steps on the objective of equation 10."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.daso.config import DASOConfig
from kinrec.models.daso.game import Game, Round
from kinrec.models.daso.initial_weights import initialize_players, scale_warm_start
from kinrec.models.daso.network import Generators, Mapping, Player
from kinrec.models.daso.optimizers import create_optimizer
from kinrec.models.daso.relations import build_relations
from kinrec.models.initialization import WarmStart
from kinrec.scoring import Factors, FactorScorer
from kinrec.scoring.named_embeddings import NamedEmbeddings
from kinrec.training.batches import BatchTrainer, CandidateSampler
from kinrec.training.context import FitContext
from kinrec.training.curves import EpochLosses
from kinrec.training.embeddings import to_numpy
from kinrec.training.loop import TrainerState
from kinrec.training.matrices import DeviceMatrix, UserBatch
from kinrec.utils.arrays import FloatArray, count_row_entries

#: The number of users whose queries are computed at once for a scorer.
QUERY_BLOCK_USERS = 16_384
#: The social game samples this fraction of `candidates`, because its errors reach the item scores only indirectly.
SOCIAL_CANDIDATE_FRACTION = 0.25


class DASOTrainer(BatchTrainer):
    """A subclass can replace `create_mapping` and any `compute_*_loss`. Each loss is a sum over a batch's users."""

    def __init__(
        self, config: DASOConfig, interactions: InteractionMatrices, warm_start: WarmStart | None, device: torch.device
    ) -> None:
        self.config, self.device, self.batch_size, self.is_pretraining = config, device, config.batch_size, False
        self.relations = relations = build_relations(interactions, config)
        generator_weights, discriminator_weights = initialize_players(relations, config, warm_start)
        self.start_factors = warm_start and [
            scale_warm_start(relation, warm_start.users, items, config)
            for relation, items in zip(relations, warm_start.items, strict=False)
        ]
        self.generators = Generators(generator_weights, config.sparse, self.create_mapping).to(device)
        self.has_mappings = bool(list(self.generators.social_to_item.parameters()))
        self.discriminators = Player(discriminator_weights, config.sparse).to(device)
        game_count = len(interactions.relations) if config.social_weight else len(interactions.domains)
        self.games = list(map(self._create_game, range(game_count)))
        self.users = np.flatnonzero(np.any([game.sampler.matrix.has_entries for game in self.games], axis=0))
        weights = [config.friend_weight if relation.is_social else config.history_weight for relation in relations]
        self.aggregations = [
            (layer.embeddings, DeviceMatrix(relation.build_aggregation_matrix(weight), device))
            for layer, relation, weight in zip(self.generators.output_layers, relations, weights, strict=True)
            if weight and relation.matrix.nnz
        ]
        # The optimizers minimize a mean over users times this, which is the same for any number of ranks.
        step_count = max(-(-len(self.users) // config.batch_size), 1)
        self.mean_batch_size = len(self.users) / step_count
        self.generator_optimizer = create_optimizer(self.generators, relations, config, step_count)
        self.discriminator_optimizer = create_optimizer(self.discriminators, relations, config, step_count)

    def create_mapping(self) -> nn.Module:
        """Return one of the two mappings h, from shape (users, dim) to the same shape."""
        config = self.config
        hidden = config.embedding_dim if config.hidden is None else config.hidden
        residual = config.warm_start or config.preset == "default"
        return Mapping(config.embedding_dim, hidden, residual) if hidden else nn.Identity()

    def compute_discriminator_loss(self, round_: Round) -> Tensor:
        return round_.compute_discriminator_loss()

    def compute_generator_loss(self, round_: Round) -> Tensor:
        return round_.compute_generator_loss()

    def compute_likelihood_loss(self, round_: Round) -> Tensor:
        return round_.compute_likelihood_loss()

    def compute_cycle_loss(self, item_side: Tensor, social_side: Tensor) -> Tensor:
        """Return L_cyc(h, h) of section 2.2. The embeddings are detached: it would otherwise shrink them to zero."""
        to_item, to_social = self.generators.social_to_item, self.generators.item_to_social
        errors = torch.cat([to_item(to_social(item_side)) - item_side, to_social(to_item(social_side)) - social_side])
        loss: Tensor = errors.norm(dim=1).sum()
        return loss

    def compute_queries(self, users: UserBatch) -> tuple[Tensor, Tensor]:
        """Return p^SI (equation 3) and p^IS (equation 8), each with shape (users, dim)."""
        generators, social_side = self.generators, self.generators.social_side(users.ids)
        for table, matrix in self.aggregations:
            social_side = social_side + table.sum_rows(matrix.take_rows(users))
        queries = generators.social_to_item(social_side), generators.item_to_social(generators.item_side(users.ids))
        if not self.config.cosine:
            return queries
        return self.config.sharpness * normalize(queries[0]), self.config.sharpness * normalize(queries[1])

    def step(self, users: UserBatch, rng: np.random.Generator) -> dict[str, Tensor]:
        config, loss_scale = self.config, self.mean_batch_size / len(users)
        item_queries, social_queries = self.compute_queries(users)
        rounds = [
            Round(game, config, users, social_queries if game.is_social else item_queries, rng)
            for game in self.games
            if game.sampler.matrix.has_entries[users.host].any()
        ]
        terms: dict[str, Tensor] = {}

        def sum_over_games(name: str, compute_loss: Callable[[Round], Tensor]) -> Tensor:
            """Record the loss of each game, and return their weighted sum."""
            losses = list(map(compute_loss, rounds))
            for round_, loss in zip(rounds, losses, strict=True):
                key = f"{'social' if round_.game.is_social else 'item'}_{name}"
                terms[key] = terms.get(key, 0) + loss.detach()
            weights = [1 if name == "discriminator" else round_.game.weight for round_ in rounds]
            return torch.stack([weight * loss for weight, loss in zip(weights, losses, strict=True)]).sum()

        generator_losses = []
        if config.adversarial_weight:
            loss = sum_over_games("discriminator", self.compute_discriminator_loss)
            self.discriminator_optimizer.step(loss_scale * loss)
        if config.adversarial_weight and not self.is_pretraining:
            loss = sum_over_games("generator", self.compute_generator_loss)
            generator_losses.append(config.adversarial_weight * loss)
        if likelihood_weight := 1 if self.is_pretraining else config.likelihood_weight:
            generator_losses.append(likelihood_weight * sum_over_games("likelihood", self.compute_likelihood_loss))
        if self.has_mappings:
            with torch.no_grad():
                sides = self.generators.item_side(users.ids), self.generators.social_side(users.ids)
            terms["cycle"] = self.compute_cycle_loss(*sides)
            generator_losses.append(config.cycle_weight * terms["cycle"])
        if generator_losses:
            self.generator_optimizer.step(loss_scale * torch.stack(generator_losses).sum())
        return {name: loss.detach() / len(users) for name, loss in terms.items()}

    def train_epoch(self, rng: np.random.Generator) -> EpochLosses:
        losses = super().train_epoch(rng)
        for optimizer in self.generator_optimizer, self.discriminator_optimizer:
            optimizer.scale_row_steps(self.config.row_step_decay)
        return losses

    def run_pretraining(self, context: FitContext) -> None:
        """Run `pretrain_epochs`, in which the discriminators train as usual and the generators on the likelihood."""
        if context.checkpoint and context.checkpoint.epoch:
            return
        rng, epoch_count = np.random.default_rng([context.seed, 1]), self.config.pretrain_epochs
        self.is_pretraining = True
        for _ in context.progress(range(epoch_count), "Pre-training", epoch_count):
            self.train_epoch(rng)
        self.is_pretraining = False

    def get_state(self) -> TrainerState:
        return self.generator_optimizer.get_state() + self.discriminator_optimizer.get_state()

    def build_scorer(self) -> FactorScorer:
        """Return the generators' scores: of items from p^SI (equation 3), and of users from p^IS (equation 8)."""
        item_queries, social_queries = self._compute_all_queries()
        relation_factors = [
            self._build_factors(index, social_queries if game.is_social else item_queries)
            for index, game in enumerate(self.games)
        ]
        return FactorScorer.from_relation_factors(relation_factors, len(self.relations) - 1)

    def get_embeddings(self) -> Sequence[NamedEmbeddings]:
        """Return the six tables of section 2.1, and the two mapped user tables."""
        item_queries, social_queries = self._compute_all_queries()
        user_tables, item_tables = {"social_to_item_users": item_queries, "item_to_social_users": social_queries}, []
        for name, player in ("generator", self.generators), ("discriminator", self.discriminators):
            user_tables[f"{name}_item_side_users"] = to_numpy(player.item_side.weight)
            user_tables[f"{name}_social_side_users"] = to_numpy(player.social_side.weight)
            for index, domain in enumerate(self.relations[:-1]):
                vectors = to_numpy(player.output_layers[index].embeddings.weight)[domain.groups.item_columns]
                item_tables.append(NamedEmbeddings(f"{name}_items", "item", vectors, index))
        return [NamedEmbeddings(name, "user", vectors) for name, vectors in user_tables.items()] + item_tables

    @torch.no_grad()
    def _compute_all_queries(self) -> tuple[FloatArray, FloatArray]:
        users = np.arange(self.relations[0].matrix.shape[0])
        blocks = np.split(users, range(QUERY_BLOCK_USERS, len(users), QUERY_BLOCK_USERS))
        queries = [self.compute_queries(UserBatch.from_indices(block, self.device)) for block in blocks]
        item_queries, social_queries = (to_numpy(torch.cat(tensors)) for tensors in zip(*queries, strict=True))
        if not self.start_factors:  # The embedding of a user without training data is still noise.
            item_queries[sum(count_row_entries(relation.matrix) for relation in self.relations) == 0] = 0
        return item_queries, social_queries

    def _build_factors(self, relation_index: int, queries: FloatArray) -> Factors:
        column_factors = self.games[relation_index].generator.to_factors(queries)
        factors = self.relations[relation_index].expand_factors(column_factors)
        if not self.start_factors:
            return factors
        # iALS and the cosine softmax err differently, so the mean of their embeddings beats both.
        start, weight = self.start_factors[relation_index], self.config.warm_start_weight
        pairs = (factors.users, start.users), (factors.items, start.items), (factors.bias, start.bias)
        users, items, bias = (trained + weight * (initial - trained) for trained, initial in pairs)
        return Factors(users, items, bias)

    def _create_game(self, relation_index: int) -> Game:
        config, discriminators = self.config, self.discriminators
        relation = self.relations[relation_index]
        is_social, positives = relation.is_social, DeviceMatrix(relation.positives, self.device)
        candidate_count = math.ceil(config.candidates * (SOCIAL_CANDIDATE_FRACTION if is_social else 1))
        return Game(
            is_social=is_social,
            weight=config.social_weight if is_social else 1.0,
            sampler=CandidateSampler(
                positives, candidate_count, exclude_positives=config.unseen_only, exclude_self=is_social
            ),
            generator=self.generators.output_layers[relation_index],
            discriminator=discriminators.output_layers[relation_index],
            discriminator_users=discriminators.social_side if is_social else discriminators.item_side,
        )
