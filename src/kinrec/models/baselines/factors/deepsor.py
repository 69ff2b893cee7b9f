"""The DeepSoR config. Its trainer imports PyTorch, and is imported only for training."""

from typing import ClassVar, Literal

from pydantic import Field

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.base import Basis
from kinrec.models.baselines.factors.pointwise import PointwiseConfig
from kinrec.models.initialization import WarmStart
from kinrec.training.context import FitContext
from kinrec.training.loop import Trainer
from kinrec.training.search import SearchRange, SearchSpace


class DeepSoR(PointwiseConfig):
    """Matrix factorization whose prior for a user is an MLP of their graph embedding. Needs links.

    Fan, Li and Cheng, "Deep Modeling of Social Relations for Recommendation", AAAI 2018; with the sigmoid loss and
    sampled negatives of the DASO paper.
    """

    name: ClassVar[str] = "deepsor"
    requires: ClassVar[Literal["links"]] = "links"
    bases: ClassVar[tuple[Basis, ...]] = ("history", "friends")
    per_domain: ClassVar[bool] = True
    uses_torch: ClassVar[bool] = True
    is_logistic: ClassVar[bool] = True
    search_space: ClassVar[SearchSpace] = PointwiseConfig.search_space | {"social_weight": SearchRange(0.1, 100)}

    social_weight: float = Field(3.0, ge=0, le=1e9)
    """The penalty on a user's squared distance from the MLP's output."""
    walks: int = Field(10, ge=1, le=1000)
    """The number of random walks per user, for the graph embedding."""

    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        from kinrec.models.baselines.factors.deepsor_trainer import DeepSoRTrainer

        return DeepSoRTrainer(self, self.social_weight, self.walks, interactions, warm_start, context.seed)
