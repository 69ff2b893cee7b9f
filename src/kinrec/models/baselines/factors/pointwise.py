"""Factorizations with a pointwise loss: the label is 1 for an interaction, and 0 for a sampled negative."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels.sampling import sample_negatives
from kinrec.kernels.sgd import run_pointwise_sgd
from kinrec.models.base import ALL_BASES, FLOAT_BYTES, Basis
from kinrec.models.baselines.factors.base import (
    CHUNKS_PER_EPOCH,
    LOSS_SAMPLE_SIZE,
    WARM_START_LOGIT,
    FactorConfig,
    FactorTrainer,
    scale_to_logits,
)
from kinrec.models.initialization import WarmStart
from kinrec.training.context import FitContext
from kinrec.training.curves import EpochLosses, LossTerms
from kinrec.training.loop import Trainer
from kinrec.utils.arrays import IntArray, SparseMatrix


class PointwiseConfig(FactorConfig):
    """The settings of a factorization with a pointwise loss."""

    #: Whether the loss is binary cross-entropy, instead of squared error.
    is_logistic: ClassVar[bool] = False

    max_epochs: int = 200
    check_every: int = 5
    patience: int = 30

    negatives: int = Field(5, ge=1, le=1000)
    """The number of negatives sampled per interaction."""

    def estimate_memory(self, interactions: InteractionMatrices) -> float:
        chunk_size = max(matrix.nnz for matrix in interactions.domains) / CHUNKS_PER_EPOCH
        return super().estimate_memory(interactions) + 2 * FLOAT_BYTES * self.negatives * chunk_size


class PMF(PointwiseConfig):
    """Matrix factorization by squared error.

    Salakhutdinov and Mnih, "Probabilistic Matrix Factorization", NIPS 2007.
    """

    name: ClassVar[str] = "pmf"
    per_domain: ClassVar[bool] = True

    learning_rate: float = 0.03
    regularization: float = 0.035

    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        return PointwiseTrainer(self, interactions.relations, len(interactions.domains), warm_start, context.seed)


class CMF(PMF):
    """PMF of all relations jointly, with one embedding for each user. Needs two domains, or links.

    Singh and Gordon, "Relational Learning via Collective Matrix Factorization", KDD 2008.
    """

    name: ClassVar[str] = "cmf"
    requires: ClassVar[Literal["a second relation"]] = "a second relation"
    bases: ClassVar[tuple[Basis, ...]] = ALL_BASES
    per_domain: ClassVar[bool] = False


class PointwiseTrainer(FactorTrainer):
    def __init__(
        self,
        config: PointwiseConfig,
        matrices: Sequence[SparseMatrix],
        domain_count: int,
        warm_start: WarmStart | None,
        seed: int,
    ) -> None:
        self.config = config
        if warm_start and config.is_logistic:
            warm_start = scale_to_logits(warm_start, matrices[0])
        super().__init__(matrices, domain_count, config.embedding_dim, warm_start, seed)
        if config.is_logistic:  # Most training pairs are negatives.
            self.biases[0] -= WARM_START_LOGIT / 2 if warm_start else np.log(config.negatives)

    def train_epoch(self, rng: np.random.Generator) -> EpochLosses:
        config, losses = self.config, EpochLosses()
        sgd_params = config.learning_rate, config.regularization, config.is_logistic
        relation_chunks = [np.array_split(rng.permutation(matrix.nnz), CHUNKS_PER_EPOCH) for matrix in self.matrices]
        for chunks in zip(*relation_chunks, strict=True):
            for index, entry_indices in enumerate(chunks):
                matrix, users = self.matrices[index], self.row_indices[index][entry_indices]
                negatives = sample_negatives(matrix, users, config.negatives, rng)
                items = np.column_stack([matrix.indices[entry_indices], negatives])
                losses.add(self._compute_losses(index, users[:LOSS_SAMPLE_SIZE], items[:LOSS_SAMPLE_SIZE]))
                run_pointwise_sgd(self.users, self.items[index], self.biases[index], users, items, *sgd_params)
        return losses

    @np.errstate(all="ignore")  # The training loop reports divergence.
    def _compute_losses(self, relation_index: int, users: IntArray, items: IntArray) -> LossTerms:
        """Return the mean loss over `items`, whose first column has the label 1."""
        rows, columns = np.nonzero(items >= 0)
        scores, labels = self.score_pairs(relation_index, users[rows], items[rows, columns]), columns == 0
        losses = np.logaddexp(0, scores) - labels * scores if self.config.is_logistic else (scores - labels) ** 2
        return {"pointwise": float(losses.mean())} if len(losses) else {}
