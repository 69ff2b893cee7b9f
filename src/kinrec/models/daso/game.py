"""The minimax game between a generator and a discriminator. The item and social games differ only in their tables."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from kinrec.models.daso.config import GameConfig
from kinrec.models.daso.softmax import PairScores, Policy
from kinrec.training.batches import CandidateSampler
from kinrec.training.embeddings import EmbeddingTable, OutputLayer
from kinrec.training.matrices import UserBatch


@dataclass(frozen=True)
class Game:
    """The tables and the candidate sampler of one relation."""

    is_social: bool
    weight: float
    sampler: CandidateSampler
    generator: OutputLayer
    discriminator: OutputLayer
    discriminator_users: EmbeddingTable


class Round:
    """A game for one batch of users. Each loss is a sum over the users, and allows one backward pass."""

    def __init__(
        self, game: Game, config: GameConfig, users: UserBatch, queries: Tensor, rng: np.random.Generator
    ) -> None:
        """`queries` are the generator's user embeddings, with shape (len(users), dim)."""
        self.game, self.config = game, config
        active_users, positions = game.sampler.matrix.select_active_users(users)
        self.user_indices, self.queries = active_users.ids, queries.index_select(0, positions)
        self.candidates = game.sampler.sample(active_users, rng)
        logits = game.generator.score_candidates(self.queries, self.candidates.sampled_columns)
        logits.detach().add_(self.candidates.log_weight)
        self.policy = Policy(logits, self.candidates.weights)

    def compute_discriminator_loss(self) -> Tensor:
        """Return the negative of the value function in equations 1 and 6."""
        users, positives = self.game.discriminator_users(self.user_indices), self.candidates.positives
        layer, entry_users = self.game.discriminator, users.index_select(0, positives.row_indices)
        real_scores = (entry_users * layer.embeddings(positives.columns)).sum(1) + layer.bias(positives.columns)[:, 0]
        real_weights = positives.weights * (self.candidates.weights > 0)[positives.row_indices]
        real_loss = real_weights @ softplus(-real_scores)
        if self.config.expected_reward:
            return real_loss + self.policy.compute_generated_loss(self._score_candidates(users))
        return real_loss + self.candidates.weights @ softplus(self._score_samples(users)).mean(1)

    def compute_generator_loss(self) -> Tensor:
        """Return equation 4, whose gradient is the negative of the policy gradient in equations 5 and 9."""
        standardize = self.config.standardize_reward
        with torch.no_grad():
            users = self.game.discriminator_users(self.user_indices)
            scores = self._score_candidates(users) if self.config.expected_reward else self._score_samples(users)
        if isinstance(scores, PairScores):
            return -self.policy.compute_expected_reward(scores, standardize)
        return -self.policy.estimate_expected_reward(self._sampled_positions, softplus(scores), standardize)

    def compute_likelihood_loss(self) -> Tensor:
        """Return the generator's softmax loss on the positives."""
        positive_scores = self.game.generator.sum_positive_scores(self.queries, self.candidates.positives)
        return self.policy.compute_log_normalizer() - positive_scores.where(self.candidates.weights > 0, 0).sum()

    @cached_property
    def _sampled_positions(self) -> Tensor:
        return self.policy.sample_positions(self.config.samples)

    def _score_candidates(self, users: Tensor) -> PairScores:
        layer, columns = self.game.discriminator, self.candidates.sampled_columns
        return PairScores(users, layer.embeddings(columns), layer.bias(columns)[:, 0])

    def _score_samples(self, users: Tensor) -> Tensor:
        positions, columns = self._sampled_positions, self.candidates.sampled_columns
        return self.game.discriminator.score_pairs(users, positions if columns is None else columns[positions])
