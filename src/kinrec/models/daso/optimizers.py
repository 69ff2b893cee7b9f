"""The optimizer of a player: RMSprop, with a step size per kind of weight and an L2 penalty per embedding."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from kinrec.models.base import require_resolved
from kinrec.models.daso.config import GameConfig
from kinrec.models.daso.network import Generators, Player
from kinrec.models.daso.relations import Relation
from kinrec.training.embeddings import EmbeddingTable
from kinrec.training.optimizers import RMSPROP_DECAY, DenseSparseOptimizer
from kinrec.utils.arrays import FloatArray, IntArray, count_row_entries


def create_optimizer(
    player: Player, relations: Sequence[Relation], config: GameConfig, steps_per_epoch: int
) -> DenseSparseOptimizer:
    """Return the optimizer of `player`, for a loss that is summed over the users of a batch."""
    is_generator = isinstance(player, Generators)
    step_scale = 1 if is_generator else config.discriminator_step_scale

    def create_rmsprop(parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        tables = {module.weight for module in player.modules() if isinstance(module, EmbeddingTable)}
        groups = [
            {"params": [weight for weight in parameters if weight not in tables], "lr": lr},
            {"params": [weight for weight in parameters if weight in tables], "lr": step_scale * config.embedding_rate},
        ]
        return torch.optim.RMSprop(groups, alpha=RMSPROP_DECAY, capturable=parameters[0].is_cuda)

    if not config.sparse:
        penalty = (config.generator_l2 if is_generator else config.discriminator_l2) / steps_per_epoch
        for table, scales in _compute_penalty_scales(player, relations, config):
            _add_l2_gradient(table.weight, penalty * scales)
    learning_rate, row_step = require_resolved(config.learning_rate), step_scale * require_resolved(config.row_step)
    preserve_norm = config.warm_start or (config.cosine and is_generator)
    return DenseSparseOptimizer(player, create_rmsprop, learning_rate, row_step, preserve_norm)


def _compute_penalty_scales(
    player: Player, relations: Sequence[Relation], config: GameConfig
) -> list[tuple[EmbeddingTable, FloatArray]]:
    """Return each embedding table with its rows' relative L2 penalties.

    Equation 1 weights all users equally, so an interaction of a user with few has a large and noisy gradient.
    """
    *domains, _ = relations
    *domain_counts, link_counts = (count_row_entries(relation.matrix) for relation in relations)
    interaction_counts = np.sum(domain_counts, axis=0)
    if isinstance(player, Generators):  # Through the mappings, p^I is trained on the links, and p^S on both.
        user_tables = [
            (player.item_side, link_counts, config.item_side_l2_scale),
            (player.social_side, interaction_counts + link_counts, 1.0),
        ]
    else:
        user_tables = [
            (player.item_side, interaction_counts, 1.0),
            (player.social_side, link_counts, config.social_l2_scale),
        ]
    scales = [
        (table, factor * _divide_by_typical(np.maximum(counts, 1.0)) ** -config.l2_activity_power)
        for table, counts, factor in user_tables
    ]
    for layer, domain in zip(player.output_layers, domains, strict=False):
        popularity = _divide_by_typical(domain.popularity, domain.groups.sizes)
        scales.append((layer.embeddings, domain.groups.sizes * popularity**config.l2_popularity_power))
    return scales


def _divide_by_typical(counts: FloatArray, multiplicities: IntArray | int = 1) -> FloatArray:
    """Divide the positive `counts` by their geometric mean over the things that they count."""
    return np.asarray(counts / np.exp(np.average(np.log(counts), weights=counts * multiplicities)))


def _add_l2_gradient(weight: nn.Parameter, penalties: FloatArray) -> None:
    """Add `penalties[row] * weight[row]` to every gradient of `weight`."""
    row_penalties = weight.new_tensor(penalties)[:, None]
    weight.register_hook(lambda gradient: gradient.addcmul(row_penalties, weight.detach()))
