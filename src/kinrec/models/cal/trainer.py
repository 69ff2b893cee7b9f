"""Training CAL: alternating discriminator and autoencoder steps on the objective of equations 15 and 16."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels.runtime import split_range
from kinrec.models.base import require_resolved
from kinrec.models.cal.autoencoder import Autoencoder, Codes
from kinrec.models.cal.config import CALConfig
from kinrec.models.cal.cosine_autoencoder import CosineAutoencoder
from kinrec.models.cal.mlp_autoencoder import MLPAutoencoder
from kinrec.models.cal.network import create_discriminator
from kinrec.models.initialization import WarmStart
from kinrec.scoring import FactorScorer
from kinrec.scoring.named_embeddings import NamedEmbeddings
from kinrec.training.batches import BatchTrainer, CandidateSampler
from kinrec.training.curves import EpochLosses
from kinrec.training.embeddings import to_numpy
from kinrec.training.loop import TrainerState
from kinrec.training.matrices import DeviceMatrix, UserBatch
from kinrec.training.optimizers import ADAM, DenseSparseOptimizer
from kinrec.utils.arrays import replace_values

#: The number of users that `build_scorer` encodes at a time.
INFERENCE_BATCH_SIZE = 32_768


class CALTrainer(BatchTrainer):
    """A subclass replaces a loss by overriding a `compute_*` method, and a network by overriding a `create_*` one."""

    def __init__(
        self, config: CALConfig, interactions: InteractionMatrices, warm_start: WarmStart | None, device: torch.device
    ) -> None:
        self.config, self.device, self.domain_count = config, device, len(interactions.domains)
        self.batch_size, self.user_count = config.batch_size, interactions.user_count
        self.matrices = [
            DeviceMatrix(replace_values(matrix, np.ones(matrix.nnz, np.float32)), device)
            for matrix in interactions.relations
        ]
        self.samplers = [
            CandidateSampler(matrix, config.candidates, exclude_positives=config.likelihood != "bernoulli")
            for matrix in self.matrices
        ]
        self.users = np.flatnonzero(np.any([matrix.has_entries for matrix in self.matrices], axis=0))

        self.autoencoder = self.create_autoencoder(interactions, warm_start)
        self.optimizer = self.create_optimizer(self.autoencoder)
        self.discriminators = [self.create_discriminator() for _ in self.matrices]
        discriminators = nn.ModuleList(self.discriminators).to(device)
        self.discriminator_optimizer = DenseSparseOptimizer(discriminators, torch.optim.SGD, config.discriminator_rate)

    def create_autoencoder(self, interactions: InteractionMatrices, warm_start: WarmStart | None) -> Autoencoder:
        autoencoder_class = CosineAutoencoder if self.config.likelihood == "cosine" else MLPAutoencoder
        return autoencoder_class(self.config, interactions, warm_start)

    def create_discriminator(self) -> nn.Module:
        return create_discriminator(self.config.embedding_dim)

    def create_optimizer(self, network: nn.Module) -> DenseSparseOptimizer:
        learning_rate, row_step = require_resolved(self.config.learning_rate), require_resolved(self.config.row_step)
        create_adam = partial(_create_adam, weight_decay=self.config.regularization / max(len(self.users), 1))
        preserve_norm = self.autoencoder.preserves_norms
        return DenseSparseOptimizer(network.to(self.device), create_adam, learning_rate, row_step, preserve_norm)

    def train_epoch(self, rng: np.random.Generator) -> EpochLosses:
        losses = super().train_epoch(rng)
        self.optimizer.scale_row_steps(self.config.row_step_decay)
        return losses

    def step(self, users: UserBatch, rng: np.random.Generator) -> dict[str, Tensor]:
        codes = self.encode(users, corrupt=True)
        own_loss, cross_loss = self.compute_reconstruction_loss(codes, users, rng)
        alignment_loss, terms = self.align_codes(codes)
        self.optimizer.step((own_loss + self.config.cross_weight * cross_loss + alignment_loss) / len(users))
        terms["reconstruction"] = own_loss
        if self.config.cross_weight and len(self.matrices) > 1:
            terms["cross_reconstruction"] = cross_loss
        return {name: value.detach() / len(users) for name, value in terms.items()}

    def align_codes(self, codes: Codes) -> tuple[Tensor | float, dict[str, Tensor]]:
        """Take one discriminator step. Return the encoders' weighted adversarial loss, and the terms to record."""
        if not self.config.adversarial_weight:
            return 0.0, {}
        discriminator_loss = self.compute_discriminator_loss(codes, self.sample_prior(codes))
        self.discriminator_optimizer.step(discriminator_loss / codes.vectors.shape[1])
        generator_loss = self.compute_generator_loss(codes)
        terms = {"generator": generator_loss, "discriminator": discriminator_loss}
        return self.config.adversarial_weight * generator_loss, terms

    def sample_prior(self, codes: Codes) -> Tensor:
        """Return one standard Gaussian sample per code."""
        return torch.randn_like(codes.vectors)

    def encode(self, users: UserBatch, corrupt: bool = False) -> Codes:
        """Return the codes of equation 12. `corrupt` applies input dropout."""
        keep_probability, outputs, input_masks = 1 - self.config.dropout, [], []
        for matrix, encoder in zip(self.matrices, self.autoencoder.encoders, strict=True):
            histories = matrix.take_rows(users)
            if corrupt:
                input_masks.append(torch.rand_like(histories.weights) < keep_probability)
                histories = histories.scale_weights(input_masks[-1] / keep_probability)
            else:
                input_masks.append(histories.weights > 0)
            outputs.append(encoder(histories))
        is_observed = torch.stack([matrix.lengths[users.ids] for matrix in self.matrices]) > 0
        encoder_outputs = torch.stack(outputs)
        vectors = self.autoencoder.compute_codes(encoder_outputs, users.ids)
        return Codes(vectors, is_observed, encoder_outputs, input_masks)

    def compute_reconstruction_loss(
        self, codes: Codes, users: UserBatch, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return the self and the cross terms of equation 13."""
        losses = [
            torch.stack(self.autoencoder.compute_reconstruction_loss(codes, target, sampler.sample(users, rng)))
            for target, sampler in enumerate(self.samplers)
        ]
        own_loss, cross_loss = torch.stack(losses).sum(0)
        return own_loss, cross_loss

    def compute_discriminator_loss(self, codes: Codes, prior_samples: Tensor) -> Tensor:
        """Return the negative of equation 11."""
        real_logits, fake_logits = map(self._apply_discriminators, (prior_samples, codes.vectors.detach()))
        return ((softplus(-real_logits) + softplus(fake_logits)) * codes.is_observed).sum()

    def compute_generator_loss(self, codes: Codes) -> Tensor:
        """Return the encoders' side of equation 11: log(1 - D(z)), or -log D(z)."""
        logits = self._apply_discriminators(codes.vectors)
        return ((-softplus(logits) if self.config.saturating else softplus(-logits)) * codes.is_observed).sum()

    def get_state(self) -> TrainerState:
        return self.optimizer.get_state() + self.discriminator_optimizer.get_state()

    @torch.no_grad()
    def get_embeddings(self) -> list[NamedEmbeddings]:
        vectors = to_numpy(torch.cat([codes.vectors for codes in self._encode_all_users()], dim=1))
        observed_users = (np.flatnonzero(matrix.has_entries) for matrix in self.matrices)
        return self.autoencoder.get_embeddings() + [
            NamedEmbeddings("codes", "user", vectors[relation, users], relation, users)
            for relation, users in enumerate(observed_users)
        ]

    @torch.no_grad()
    def build_scorer(self) -> FactorScorer:
        relation_factors = self.autoencoder.build_factors(self._encode_all_users())
        return FactorScorer.from_relation_factors(relation_factors, self.domain_count)

    def _encode_all_users(self) -> Iterator[Codes]:
        for block in split_range(self.user_count, INFERENCE_BATCH_SIZE):
            yield self.encode(UserBatch.from_indices(np.arange(block.start, block.stop), self.device))

    def _apply_discriminators(self, vectors: Tensor) -> Tensor:
        """Map `vectors`, of shape (relations, users, dim), to the logits of each relation's discriminator."""
        pairs = zip(self.discriminators, vectors, strict=True)
        return torch.stack([discriminator(inputs)[:, 0] for discriminator, inputs in pairs])


def _create_adam(parameters: list[nn.Parameter], lr: float, weight_decay: float) -> torch.optim.Optimizer:
    """Return Adam with `weight_decay` on weights only. A bias is a vector or a table of one column."""
    biases = [parameter for parameter in parameters if parameter.shape[1:] in ((), (1,))]
    weights = [parameter for parameter in parameters if parameter.shape[1:] not in ((), (1,))]
    return ADAM([{"params": weights, "weight_decay": weight_decay}, {"params": biases, "weight_decay": 0.0}], lr=lr)
