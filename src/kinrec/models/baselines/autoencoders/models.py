"""The autoencoders of section IV-B of the CAL paper, which all have two layers and 200-dimensional codes."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.base import ALL_BASES, Basis, Presets
from kinrec.models.cal.config import AdversarialAutoencoderConfig, AutoencoderConfig
from kinrec.models.cal.model import BaselineAutoencoder
from kinrec.models.initialization import WarmStart
from kinrec.scoring import Factors, FactorScorer
from kinrec.scoring.named_embeddings import NamedEmbeddings
from kinrec.training.context import FitContext
from kinrec.training.curves import EpochLosses
from kinrec.training.loop import Trainer, TrainerState
from kinrec.training.search import SearchRange, SearchSpace
from kinrec.utils.arrays import hstack_matrices


class CDAE(AutoencoderConfig):
    """A denoising autoencoder with an embedding for each user.

    Wu, DuBois, Zheng and Ester, "Collaborative Denoising Auto-Encoders for Top-N Recommender Systems", WSDM 2016.
    """

    name: ClassVar[str] = "cdae"
    per_domain: ClassVar[bool] = True

    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        return BaselineAutoencoder(**self.model_dump(), adversarial_weight=0).create_trainer(
            interactions, warm_start, context
        )


class AAE(AdversarialAutoencoderConfig):
    """CDAE whose codes are matched to a Gaussian prior.

    Makhzani, Shlens, Jaitly, Goodfellow and Frey, "Adversarial Autoencoders", 2015.
    """

    name: ClassVar[str] = "aae"
    per_domain: ClassVar[bool] = True

    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        return BaselineAutoencoder(**self.model_dump()).create_trainer(interactions, warm_start, context)


class AAEPlus(AdversarialAutoencoderConfig):
    """One AAE over the union of all catalogs. Needs two domains, or links."""

    name: ClassVar[str] = "aae+"
    requires: ClassVar[Literal["a second relation"]] = "a second relation"
    bases: ClassVar[tuple[Basis, ...]] = ALL_BASES
    presets: ClassVar[Presets] = {"warm_start": {"candidates": 512}, "paper": {"regularization": 40.0}}

    candidates: int = 2048  # One sample has to cover every catalog.

    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        stacked = InteractionMatrices((hstack_matrices(interactions.relations),))
        stacked_start = warm_start and warm_start.concatenate_relations()
        trainer = BaselineAutoencoder(**self.model_dump()).create_trainer(stacked, stacked_start, context)
        offsets = accumulate((matrix.shape[1] for matrix in interactions.domains), initial=0)
        return StackedDomainsTrainer(trainer, [slice(*bounds) for bounds in pairwise(offsets)])


@dataclass(frozen=True)
class StackedDomainsTrainer:
    """Wraps a trainer of horizontally stacked domains, and splits its scorer by domain."""

    trainer: Trainer
    domain_slices: list[slice]

    def train_epoch(self, rng: np.random.Generator) -> EpochLosses | None:
        return self.trainer.train_epoch(rng)

    def get_state(self) -> TrainerState:
        return self.trainer.get_state()

    def get_embeddings(self) -> list[NamedEmbeddings]:
        tables = []
        for table in self.trainer.get_embeddings():
            if table.entity == "user":
                tables.append(replace(table, relation=None))
            else:
                parts = enumerate(table.vectors[items] for items in self.domain_slices)
                tables += [replace(table, vectors=vectors, relation=domain) for domain, vectors in parts]
        return tables

    def build_scorer(self) -> FactorScorer:
        [stacked] = self.trainer.build_scorer().domains
        return FactorScorer(
            tuple(Factors(stacked.users, stacked.items[items], stacked.bias[items]) for items in self.domain_slices)
        )


class AAEPlusPlus(AdversarialAutoencoderConfig):
    """An AAE for each catalog, with one prior: CAL without cross reconstruction. Needs two domains, or links."""

    name: ClassVar[str] = "aae++"
    requires: ClassVar[Literal["a second relation"]] = "a second relation"

    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        return BaselineAutoencoder(**self.model_dump(), cross_weight=0).create_trainer(
            interactions, warm_start, context
        )


class DARec(AutoencoderConfig):
    """CDAE encoders with a shared, domain-adversarial feature extractor. Needs two domains, or links.

    Yuan, Yao and Benatallah, "DARec: Deep Domain Adaptation for Cross-Domain Recommendation via Transferring Rating
    Patterns", IJCAI 2019.
    """

    name: ClassVar[str] = "darec"
    requires: ClassVar[Literal["a second relation"]] = "a second relation"
    bases: ClassVar[tuple[Basis, ...]] = ALL_BASES
    presets: ClassVar[Presets] = {"warm_start": {"cross_weight": 0.2}}
    search_space: ClassVar[SearchSpace] = AutoencoderConfig.search_space | {
        "cross_weight": SearchRange(0.03, 2),
        "reversal_weight": SearchRange(0.03, 30),
    }

    cross_weight: float = Field(1.0, ge=0)
    """The weight of predicting one relation from another relation's code."""
    reversal_weight: float = Field(1.0, ge=0)
    """The factor on the domain classifier's gradient in the gradient reversal layer."""

    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        from kinrec.models.baselines.autoencoders.darec import DARecTrainer
        from kinrec.training.devices import get_device

        config = BaselineAutoencoder(
            **self.model_dump(exclude={"reversal_weight"}), adversarial_weight=0
        ).adapt_to_data(interactions)
        return DARecTrainer(config, self.reversal_weight, interactions, warm_start, get_device(context))
