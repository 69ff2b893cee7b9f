"""CAL: its settings joined to its trainer."""

from typing import TYPE_CHECKING, ClassVar, Literal

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.cal.config import CALConfig
from kinrec.models.initialization import WarmStart
from kinrec.training.context import FitContext
from kinrec.training.loop import Trainer

if TYPE_CHECKING:
    from kinrec.models.cal.trainer import CALTrainer


class CAL(CALConfig):
    """Adversarial cross-domain recommendation: autoencoders with a shared latent space. Needs two domains, or links.

    Su, Chen, Zhang, Chen, Lv and Li, "Collaborative Adversarial Learning for Relational Learning on Multiple
    Bipartite Graphs", 2020.
    """

    name: ClassVar[str] = "cal"
    requires: ClassVar[Literal["a second relation"]] = "a second relation"

    def get_trainer_class(self) -> type["CALTrainer"]:
        """A subclass overrides this to replace a loss or a network."""
        from kinrec.models.cal.trainer import CALTrainer

        return CALTrainer

    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        from kinrec.training.devices import get_device

        return self.get_trainer_class()(self.adapt_to_data(interactions), interactions, warm_start, get_device(context))


class BaselineAutoencoder(CAL):
    """CAL's networks as the baselines train them: the scorer has embeddings, but no fold-in."""

    has_fold_in: ClassVar[bool] = False
