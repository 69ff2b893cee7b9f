"""Models that can start from a tuned iALS instead of random weights."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, ClassVar

from pydantic import Field

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.base import Presets
from kinrec.models.ials import IALS
from kinrec.models.ials.joint import JointMatrix
from kinrec.models.ials.loss import IALSLoss
from kinrec.models.initialization import WarmStart
from kinrec.models.iterative import Initializer, IterativeModel
from kinrec.training.context import FitContext
from kinrec.training.early_stopping import EpochSelection
from kinrec.utils.errors import KinrecError

#: The number of epochs after a warm start when there is neither a validation set nor `warm_start_fallback`.
UNVALIDATED_WARM_START_EPOCHS = 3
IALS_PREFIX = "ials."


class WarmStartModel(IterativeModel):
    """A model that scores by dot products, and can therefore be initialized from iALS embeddings."""

    #: Whether the fallback is the iALS model itself, with its fold-in, instead of the trainer's epoch 0.
    falls_back_to_ials: ClassVar[bool] = False
    presets: ClassVar[Presets] = {"warm_start": {"dim": None, "max_epochs": 15, "check_every": 1, "patience": 3}}

    warm_start: bool = False
    """Initialize from a tuned iALS of every relation instead of randomly. Selects a preset of other defaults."""
    warm_start_fallback: bool = True
    """Return the warm start itself with `epochs=0`, and if no epoch beats it beyond the validation noise."""
    ials: dict[str, float] = Field({})
    """The iALS settings of the warm start, passed as ials.alpha=20. Unset ones are selected on the validation set."""

    def __init__(self, /, **settings: Any) -> None:
        if nested := _extract_ials_params(settings):
            settings = {name: value for name, value in settings.items() if not name.startswith(IALS_PREFIX)}
            if isinstance(ials := settings.get("ials", {}), dict):  # Validation rejects any other type.
                settings["ials"] = ials | nested
        super().__init__(**settings)
        if "factors" in self.ials:
            raise KinrecError("ials.factors cannot be set, because the warm start has dim factors. Set dim instead.")
        self.create_warm_start_model()  # Validates the nested settings.

    def select_presets(self) -> Sequence[str]:
        return ["warm_start" if self.warm_start else "random_start"]

    @property
    def embedding_copy_count(self) -> float:
        return super().embedding_copy_count + 3 * self.warm_start

    @property
    def allows_warm_start_fallback(self) -> bool:
        return self.warm_start and self.warm_start_fallback

    def select_unvalidated_epochs(self) -> EpochSelection:
        if self.allows_warm_start_fallback:
            note = "the data is too small to validate training on, so the warm start is kept"
            return EpochSelection(0, keeps_warm_start=True, notes=(note,))
        if self.warm_start:
            return EpochSelection(min(UNVALIDATED_WARM_START_EPOCHS, self.max_epochs))
        return super().select_unvalidated_epochs()

    def create_initializer(self, context: FitContext) -> Initializer:
        if not self.warm_start:
            return super().create_initializer(context)
        ials, checkpoint = self.create_warm_start_model(), context.checkpoint
        if checkpoint and checkpoint.warm_start_params:
            params = IALSLoss(**checkpoint.warm_start_params)
            tuning = replace(ials.get_default_params(context.interactions), params=params)
        else:
            tuning = ials.tune(context)
            if checkpoint:
                checkpoint.warm_start_params = asdict(tuning.params)
                checkpoint.end_stage()

        def compute_warm_start(
            interactions: InteractionMatrices, context: FitContext
        ) -> tuple[WarmStart, dict[str, float]]:
            factorization, best_params = ials.factorize(JointMatrix.from_interactions(interactions), tuning, context)
            prefixed_params = {IALS_PREFIX + name: value for name, value in best_params.items()}
            warm_start = WarmStart.from_factorization(factorization)
            if self.falls_back_to_ials:
                weight = tuning.params.other_domain_weight
                scorer = factorization.build_final_scorer(interactions, weight, context.threads)
                warm_start = replace(warm_start, scorer=scorer)
            return warm_start, prefixed_params

        return compute_warm_start

    def create_warm_start_model(self, best_params: Mapping[str, float] | None = None) -> IALS:
        """Return the iALS config of the warm start, with the `ials.*` entries of `best_params` applied."""
        settings: dict[str, Any] = {"factors": self.dim}
        if not self.falls_back_to_ials:  # Only the iALS scorer depends on it, and not the initial weights.
            settings["other_domain_weight"] = 1
        return IALS(**settings | self.ials | _extract_ials_params(best_params or {}))


def _extract_ials_params(params: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(IALS_PREFIX): value for name, value in params.items() if name.startswith(IALS_PREFIX)}
