"""The initial weights of DASO's players, random or from iALS."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from kinrec.models.daso.config import GameConfig
from kinrec.models.daso.relations import Relation
from kinrec.models.initialization import WarmStart, normalize_embeddings, scale_item_embeddings
from kinrec.scoring import Factors
from kinrec.utils.arrays import FloatArray, compute_tie_break_bias, count_column_entries, normalize_rows

#: Item embeddings start small, so that the biases determine the ranking early in training.
USER_INIT_STD, ITEM_INIT_STD = 0.1, 0.01
#: The approximate mean cosine of a user and their positives after training.
TRAINED_MEAN_COSINE = 0.5


@dataclass(frozen=True)
class InitialWeights:
    """User embeddings in I and S, column embeddings per domain, and biases per relation with the social graph last."""

    item_side_users: FloatArray
    social_side_users: FloatArray
    items: Sequence[FloatArray]
    biases: Sequence[FloatArray]

    @classmethod
    def sample_random(cls, relations: Sequence[Relation], dim: int) -> Self:
        """Return Gaussian embeddings and zero biases."""
        *domains, social = sizes = [len(relation.groups.sizes) for relation in relations]
        item_side, social_side = (USER_INIT_STD * torch.randn(social, dim).numpy() for _ in range(2))
        items = [ITEM_INIT_STD * torch.randn(size, dim).numpy() for size in domains]
        return cls(item_side, social_side, items, [np.zeros(size, np.float32) for size in sizes])

    @classmethod
    def from_warm_start(cls, relations: Sequence[Relation], warm_start: WarmStart, mean_score: float) -> Self:
        """Return the embeddings of iALS, scaled to give positives `mean_score`."""
        *domains, social = relations
        users = normalize_embeddings(warm_start.users, mean_score**0.5)
        items = [
            domain.groups.average_rows(scale_item_embeddings(embeddings, users, domain.matrix, mean_score))
            for domain, embeddings in zip(domains, warm_start.items, strict=False)
        ]
        biases = [domain.groups.average_rows(compute_tie_break_bias(domain.matrix)) for domain in domains]
        # All user embeddings have the same norm, so the number of neighbors goes into the bias.
        return cls(users, users, items, [*biases, np.log1p(count_column_entries(social.matrix)) / 2])

    def set_popularity_biases(self, relations: Sequence[Relation], power: float) -> Self:
        """Return a generator whose biases alone choose an item in proportion to its popularity to `power`."""
        return replace(self, biases=[power * np.log(relation.popularity) for relation in relations])

    def add_log_multiplicities(self, relations: Sequence[Relation]) -> Self:
        """Return a generator that chooses a column as often as all of its items together."""
        pairs = zip(self.biases, relations, strict=True)
        return replace(self, biases=[bias + relation.log_multiplicities for bias, relation in pairs])

    def center_biases(self, mean_score: float) -> Self:
        """Return a discriminator whose logit is 0 for a pair that scores `mean_score`."""
        return replace(self, biases=[bias - bias.mean() - mean_score for bias in self.biases])

    def normalize_embeddings(self) -> Self:
        """Return the generator of a cosine softmax."""
        item_side, social_side = normalize_rows(self.item_side_users), normalize_rows(self.social_side_users)
        return type(self)(item_side, social_side, list(map(normalize_rows, self.items)), self.biases)


def initialize_players(
    relations: Sequence[Relation], config: GameConfig, warm_start: WarmStart | None
) -> tuple[InitialWeights, InitialWeights]:
    """Return the initial weights of the generators and of the discriminators."""
    if warm_start is None:
        generators, discriminators = (InitialWeights.sample_random(relations, config.embedding_dim) for _ in range(2))
    else:
        generators = InitialWeights.from_warm_start(relations, warm_start, config.sharpness)
        discriminators = generators.center_biases(config.sharpness)
    if config.cosine:
        generators = generators.normalize_embeddings()
    if config.cosine or warm_start is None:
        generators = generators.set_popularity_biases(relations, config.popularity_power)
    return generators.add_log_multiplicities(relations), discriminators


def scale_warm_start(relation: Relation, users: FloatArray, items: FloatArray, config: GameConfig) -> Factors:
    """Return iALS's `users` and `items` on the scale of a trained generator, so that the two can be averaged."""
    user_norm = config.sharpness if config.cosine else config.sharpness**0.5
    mean_score = config.sharpness * (TRAINED_MEAN_COSINE if config.cosine else 1)
    users = normalize_embeddings(users, user_norm)
    items = scale_item_embeddings(items, users, relation.matrix, mean_score)
    return Factors(users, items, np.zeros(len(items), np.float32))
