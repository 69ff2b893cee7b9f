"""Factorizations with a pairwise ranking loss."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels.sampling import NO_COLUMN, sample_negatives, sample_social_items
from kinrec.kernels.sgd import run_pairwise_sgd
from kinrec.models.baselines.factors.base import (
    CHUNKS_PER_EPOCH,
    LOSS_SAMPLE_SIZE,
    FactorConfig,
    FactorTrainer,
    scale_to_logits,
)
from kinrec.models.initialization import WarmStart
from kinrec.training.context import FitContext
from kinrec.training.curves import EpochLosses, LossTerms
from kinrec.training.loop import Trainer
from kinrec.utils.arrays import FloatArray, IntArray

#: Shuffled training triples: users, preferred items, other items, and the factor on each score difference.
Triples: TypeAlias = tuple[IntArray, IntArray, IntArray, FloatArray]


class BPR(FactorConfig):
    """Matrix factorization that ranks a user's positives above sampled negatives.

    Rendle, Freudenthaler, Gantner and Schmidt-Thieme, "BPR: Bayesian Personalized Ranking from Implicit Feedback",
    UAI 2009.
    """

    name: ClassVar[str] = "bpr"
    per_domain: ClassVar[bool] = True

    max_epochs: int = 800
    check_every: int = 25
    patience: int = 200
    learning_rate: float = 0.1
    regularization: float = 0.015

    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        return PairwiseTrainer(self, interactions, warm_start, context)


class SBPR(BPR):
    """BPR that ranks friends' items between a user's positives and the rest. Needs links.

    Zhao, McAuley and King, "Leveraging Social Connections to Improve Personalized Ranking for Collaborative
    Filtering", CIKM 2014; the first of its two assumptions.
    """

    name: ClassVar[str] = "sbpr"
    requires: ClassVar[Literal["links"]] = "links"

    max_epochs: int = 300
    check_every: int = 10
    patience: int = 40
    learning_rate: float = 0.05
    regularization: float = 0.01


class PairwiseTrainer(FactorTrainer):
    def __init__(
        self, config: FactorConfig, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> None:
        [matrix] = interactions.domains
        warm_start = warm_start and scale_to_logits(warm_start, matrix)
        super().__init__([matrix], 1, config.embedding_dim, warm_start, context.seed)
        self.config, self.matrix, self.social_graph = config, matrix, interactions.social_graph
        self.threads = min(context.threads, 2)
        self.prefetched_triples: Triples | None = None

    def train_epoch(self, rng: np.random.Generator) -> EpochLosses:
        """Run SGD, while a second thread samples the next epoch's triples."""
        triples = self.prefetched_triples or self._sample_triples(rng)
        with ThreadPoolExecutor(self.threads) as executor:
            sgd, sampling = executor.submit(self._run_sgd, triples), executor.submit(self._sample_triples, rng)
        self.prefetched_triples = sampling.result()
        return sgd.result()

    def _run_sgd(self, triples: Triples) -> EpochLosses:
        weights, losses = (self.users, self.items[0], self.biases[0]), EpochLosses()
        sgd_params = self.config.learning_rate, self.config.regularization
        for chunk in zip(*(np.array_split(array, CHUNKS_PER_EPOCH) for array in triples), strict=True):
            losses.add(self._compute_losses(*(array[:LOSS_SAMPLE_SIZE] for array in chunk)))
            users, preferred, others, scales = chunk
            run_pairwise_sgd(*weights, users, preferred, others, scales, *sgd_params)
        return losses

    @np.errstate(all="ignore")  # The training loop reports divergence.
    def _compute_losses(self, users: IntArray, preferred: IntArray, others: IntArray, scales: FloatArray) -> LossTerms:
        margins = scales * (self.score_pairs(0, users, preferred) - self.score_pairs(0, users, others))
        margins = margins[(preferred != NO_COLUMN) & (others != NO_COLUMN)]
        return {"pairwise": float(np.logaddexp(0, -margins).mean())} if len(margins) else {}

    def _sample_triples(self, rng: np.random.Generator) -> Triples:
        order = rng.permutation(self.matrix.nnz)
        users, positives = self.row_indices[0], self.matrix.indices
        if self.social_graph is None:
            negatives = sample_negatives(self.matrix, users, 1, rng)[:, 0]
            return users[order], positives[order], negatives[order], np.ones(len(order), np.float32)
        social_items, friend_counts, negatives = sample_social_items(self.matrix, self.social_graph, rng)
        # An interaction gives positive > social, scaled down by the friends who have that item, and social > negative.
        # Without a social item, the first triple is skipped and the second is positive > negative.
        middle_items = np.where(social_items == NO_COLUMN, positives, social_items)
        scales = 1 / (1 + friend_counts).astype(np.float32)

        def interleave_arrays(first: Any, second: Any) -> Any:
            return np.column_stack([first, second])[order].ravel()

        return (
            interleave_arrays(users, users),
            interleave_arrays(positives, middle_items),
            interleave_arrays(social_items, negatives),
            interleave_arrays(scales, np.ones_like(scales)),
        )
