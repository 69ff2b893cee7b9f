"""The settings that PyTorch models have in common. PyTorch itself is imported only for training."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from kinrec.data.interactions import InteractionMatrices
from kinrec.data.updates import DatasetUpdate
from kinrec.models.base import ALL_BASES, FLOAT_BYTES, Basis, Presets
from kinrec.models.incremental_update import update_by_fold_in
from kinrec.models.iterative import IterativeModel
from kinrec.models.warm_start import WarmStartModel
from kinrec.scoring import Scorer
from kinrec.training.context import FitContext

#: The number of (batch users, candidates) tensors that a step holds at once.
SCORE_TENSOR_COUNT = 6
#: Every step degrades a warm start a little, so with more steps per epoch than this, step sizes shrink in proportion.
MAX_UNSCALED_STEPS = 64


class NeuralModel(IterativeModel):
    """An iterative model that trains with PyTorch."""

    uses_torch: ClassVar[bool] = True

    learning_rate: float | None = Field(1e-3, gt=0, le=1e30)
    """The step size of dense weights."""
    batch_size: int = Field(128, ge=1)
    """The number of users per batch; for mlp and conet, of interactions."""
    row_step: float | None = Field(0.1, ge=0)
    """The step size of sparse embedding rows, as a fraction of the typical initial row norm."""


class PresetModel(WarmStartModel, NeuralModel):
    """DASO, CAL and the baselines built from their components: fast by default, or as published with `preset=paper`."""

    is_data_parallel: ClassVar[bool] = True
    presets: ClassVar[Presets] = {
        "warm_start": {"batch_size": 512, "learning_rate": None, "row_step": None},
        "paper": {"warm_start": False, "candidates": 0, "sparse": False},
        "paper_with_warm_start": WarmStartModel.presets["warm_start"] | {"dim": 256},
    }

    learning_rate: float | None = 1e-3
    """The step size of dense weights. None: 1e-05, reduced above 64 batches of users."""
    preset: Literal["default", "paper"] = "default"
    """paper selects the method as published. Explicit settings override either preset."""
    candidates: int = Field(512, ge=0)
    """The number of sampled candidates that approximate the catalog in each batch. 0 uses the full catalog."""
    sparse: bool = True
    """Update only the embedding rows that a batch reads."""

    def select_presets(self) -> Sequence[str]:
        if self.preset == "default":
            return super().select_presets()
        if self.warm_start and "warm_start" in self.model_fields_set:
            return ["random_start", "paper", "paper_with_warm_start"]
        return ["random_start", "paper"]

    def compute_data_defaults(self, interactions: InteractionMatrices) -> dict[str, Any]:
        learning_rate = 1e-5 * self.compute_step_scale(interactions)
        return super().compute_data_defaults(interactions) | {"learning_rate": learning_rate}

    def compute_step_scale(self, interactions: InteractionMatrices) -> float:
        """Return the factor, at most 1, on the data-dependent defaults of `learning_rate` and `row_step`."""
        return min(MAX_UNSCALED_STEPS * self.batch_size / interactions.user_count, 1)

    def estimate_memory(self, interactions: InteractionMatrices) -> float:
        candidate_count = min(max(matrix.shape[1] for matrix in interactions.relations), self.candidates or math.inf)
        score_bytes = FLOAT_BYTES * min(self.batch_size, interactions.user_count) * candidate_count
        return super().estimate_memory(interactions) + SCORE_TENSOR_COUNT * score_bytes

    @property
    def embedding_copy_count(self) -> float:
        """Adds a second table per side and, for dense updates, gradients and optimizer moments."""
        return super().embedding_copy_count + (1 if self.sparse else 5)


class FoldInModel(PresetModel):
    """The base class of DASO and CAL, whose scorers fold in fresh interactions as those of iALS do."""

    bases: ClassVar[tuple[Basis, ...]] = ALL_BASES
    falls_back_to_ials: ClassVar[bool] = True
    #: False in a subclass whose networks the fold-in cannot represent. It can then only forget users and items.
    has_fold_in: ClassVar[bool] = True
    presets: ClassVar[Presets] = {"paper": {"popularity_prior": False}}

    popularity_prior: bool = True
    """Add a popularity prior to the scores, with a weight per domain that is selected on held-out interactions.

    A fit with fixed `epochs` selects nothing, and has no prior.
    """

    @property
    def uses_popularity_prior(self) -> bool:
        return self.popularity_prior and self.epochs is None

    @property
    def supports_new_interactions(self) -> bool:
        return self.has_fold_in

    def update(self, scorer: Scorer, change: DatasetUpdate, context: FitContext) -> Scorer:
        if not self.has_fold_in:
            return super().update(scorer, change, context)
        return update_by_fold_in(scorer, change, context.threads)
