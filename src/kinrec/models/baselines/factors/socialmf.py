"""SocialMF: trust propagation in a matrix factorization."""

from typing import ClassVar, Literal

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array, diags_array

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.base import Basis
from kinrec.models.baselines.factors.base import LOSS_SAMPLE_SIZE
from kinrec.models.baselines.factors.pointwise import PointwiseConfig, PointwiseTrainer
from kinrec.models.initialization import WarmStart
from kinrec.training.context import FitContext
from kinrec.training.curves import EpochLosses
from kinrec.training.loop import Trainer
from kinrec.training.search import SearchRange, SearchSpace
from kinrec.utils.arrays import build_row_mean_matrix, count_row_entries

SOCIAL_STEPS_PER_EPOCH = 4


class SocialMF(PointwiseConfig):
    """Matrix factorization that regularizes each user toward the mean of their friends. Needs links.

    Jamali and Ester, "A Matrix Factorization Technique with Trust Propagation for Recommendation in Social Networks",
    RecSys 2010; with the sigmoid loss and sampled negatives of the DASO paper.
    """

    name: ClassVar[str] = "socialmf"
    requires: ClassVar[Literal["links"]] = "links"
    bases: ClassVar[tuple[Basis, ...]] = ("history", "friends")
    per_domain: ClassVar[bool] = True
    is_logistic: ClassVar[bool] = True
    search_space: ClassVar[SearchSpace] = PointwiseConfig.search_space | {"social_weight": SearchRange(0.1, 100)}

    social_weight: float = Field(3.0, ge=0, le=1e9)
    """The penalty on a user's squared distance from their friends' mean embedding, λ_T."""

    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        return SocialMFTrainer(self, interactions, warm_start, context.seed)


class SocialMFTrainer(PointwiseTrainer):
    def __init__(
        self, config: SocialMF, interactions: InteractionMatrices, warm_start: WarmStart | None, seed: int
    ) -> None:
        super().__init__(config, interactions.domains, 1, warm_start, seed)
        followees = interactions.followees
        has_followees = (count_row_entries(followees) > 0).astype(np.float32)
        #: The random-walk Laplacian: it maps embeddings to each user's difference from their followees' mean.
        self.laplacian = csr_array(diags_array(has_followees) - build_row_mean_matrix(followees))
        self.sampled_laplacian = self.laplacian[:: interactions.user_count // LOSS_SAMPLE_SIZE + 1]
        # Dividing by a bound on the curvature keeps a user with many followers from overshooting.
        step_size = config.learning_rate * config.social_weight / SOCIAL_STEPS_PER_EPOCH
        magnitudes = abs(self.laplacian)
        curvature_bounds = magnitudes.T @ magnitudes.sum(axis=1, dtype=float)
        self.step_sizes = (step_size / (1 + step_size * curvature_bounds)).astype(np.float32)

    def train_epoch(self, rng: np.random.Generator) -> EpochLosses:
        with np.errstate(over="ignore", invalid="ignore"):  # The training loop reports divergence.
            initial_loss = self._compute_social_loss()
            losses = super().train_epoch(rng).add({"social": initial_loss})
            for _ in range(SOCIAL_STEPS_PER_EPOCH):
                self.users -= self.step_sizes[:, None] * (self.laplacian.T @ (self.laplacian @ self.users))
            return losses.add({"social": self._compute_social_loss()})

    def _compute_social_loss(self) -> float:
        """Return the mean squared distance from the followees' mean embedding, over a fixed sample of users."""
        return float(np.square(self.sampled_laplacian @ self.users).sum(axis=1).mean())
