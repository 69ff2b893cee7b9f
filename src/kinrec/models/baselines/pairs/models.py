"""MLP, CoNet and GraphRec."""

from typing import ClassVar, Literal

from pydantic import Field

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.base import Basis
from kinrec.models.baselines.pairs.config import PairConfig, TowerConfig
from kinrec.models.initialization import WarmStart
from kinrec.training.context import FitContext
from kinrec.training.loop import Trainer, WeightAveragingTrainer
from kinrec.training.search import SearchRange, SearchSpace


class MLP(TowerConfig):
    """A multilayer perceptron over the concatenated user and item embeddings.

    He, Liao, Zhang, Nie, Hu and Chua, "Neural Collaborative Filtering", WWW 2017.
    """

    name: ClassVar[str] = "mlp"
    per_domain: ClassVar[bool] = True

    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        return CoNet(**self.model_dump()).create_trainer(interactions, warm_start, context)


class CoNet(TowerConfig):
    """An MLP for each relation, with cross connections between their layers. Needs two domains, or links.

    Hu, Zhang and Yang, "CoNet: Collaborative Cross Networks for Cross-Domain Recommendation", CIKM 2018.
    """

    name: ClassVar[str] = "conet"
    requires: ClassVar[Literal["a second relation"]] = "a second relation"
    search_space: ClassVar[SearchSpace] = TowerConfig.search_space | {"sparsity": SearchRange(0.01, 100)}

    max_epochs: int = 20

    sparsity: float = Field(1.0, ge=0)
    """The L1 penalty on the cross connections."""

    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        from kinrec.models.baselines.pairs.conet import CoNetTrainer
        from kinrec.training.devices import get_device

        trainer = CoNetTrainer(self, self.sparsity, interactions, get_device(context))
        return WeightAveragingTrainer(trainer, self.averaging)


class GraphRec(PairConfig):
    """Attention over a user's items, their friends and an item's users, followed by an MLP. Needs links.

    Fan, Ma, Li, He, Zhao, Tang and Yin, "Graph Neural Networks for Social Recommendation", WWW 2019; with the sigmoid
    loss and sampled negatives of the DASO paper.
    """

    name: ClassVar[str] = "graphrec"
    requires: ClassVar[Literal["links"]] = "links"
    bases: ClassVar[tuple[Basis, ...]] = ("history", "friends")
    per_domain: ClassVar[bool] = True

    neighbours: int = Field(16, ge=1)
    """The maximum number of friends, items per friend and users per item in a training step. Scoring uses all."""
    target_share: float = Field(0.3, gt=0, lt=1)
    """The fraction of a user's interactions that a step predicts, and therefore masks in every aggregation."""

    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        from kinrec.models.baselines.pairs.graphrec import GraphRecTrainer
        from kinrec.training.devices import get_device

        trainer = GraphRecTrainer(self, self.neighbours, self.target_share, interactions, get_device(context))
        return WeightAveragingTrainer(trainer, self.averaging)
