"""DASO, and IRGAN, which is its item game alone."""

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Literal

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.base import FitResult, Presets
from kinrec.models.daso.config import DASOConfig, GameConfig
from kinrec.models.daso.fold_in import add_fold_in
from kinrec.models.initialization import WarmStart
from kinrec.training.context import FitContext
from kinrec.training.loop import Trainer, WeightAveragingTrainer

if TYPE_CHECKING:
    from kinrec.models.daso.trainer import DASOTrainer


class DASO(DASOConfig):
    """Adversarial social recommendation: an item game and a social game, coupled by two mappings. Needs links.

    Fan, Derr, Ma, Wang, Tang and Li, "Deep Adversarial Social Recommendation", IJCAI 2019.
    """

    name: ClassVar[str] = "daso"
    requires: ClassVar[Literal["links"]] = "links"

    def fit(self, context: FitContext) -> FitResult:
        result = super().fit(context)
        if result.scorer.supports_fresh_interactions:  # The warm start was kept.
            return result
        ials = self.adapt_to_data(context.interactions).create_warm_start_model(result.best_params)
        return replace(result, scorer=add_fold_in(result.scorer, ials, context))

    def get_trainer_class(self) -> "type[DASOTrainer]":
        """Return the trainer class. A subclass overrides this to replace a loss or a mapping."""
        from kinrec.models.daso.trainer import DASOTrainer

        return DASOTrainer

    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        from kinrec.training.devices import get_device

        trainer = self.get_trainer_class()(
            self.adapt_to_data(interactions), interactions, warm_start, get_device(context)
        )
        trainer.run_pretraining(context)
        return WeightAveragingTrainer(trainer, self.averaging) if self.averaging else trainer


class IRGAN(GameConfig):
    """An item generator against a discriminator: DASO's item game alone.

    Wang, Yu, Zhang, Gong, Xu, Wang, Zhang and Zhang, "IRGAN", SIGIR 2017.
    """

    name: ClassVar[str] = "irgan"
    per_domain: ClassVar[bool] = True
    presets: ClassVar[Presets] = {"warm_start": {"embedding_rate": 1e-3}}

    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        item_game = DASO(**self.model_dump(), hidden=0, history_weight=0, friend_weight=0)
        return item_game.create_trainer(interactions, warm_start, context)
