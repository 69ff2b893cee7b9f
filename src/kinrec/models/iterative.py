"""Models that train in epochs: early stopping on a validation split, and the final fit on all interactions."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeAlias

import numpy as np
from pydantic import Field

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.base import FLOAT_BYTES, FitResult, Model, limit_embedding_dim, require_resolved
from kinrec.models.initialization import WarmStart
from kinrec.models.prior_selection import Holdout, select_popularity_prior
from kinrec.scoring import DomainScorer, FactorScorer, Scorer
from kinrec.training import distributed, loop
from kinrec.training.context import FitContext
from kinrec.training.curves import VALIDATION_METRIC, LearningCurves
from kinrec.training.early_stopping import DIVERGENCE_MESSAGE, EpochSelection, EpochValidator
from kinrec.training.loop import Trainer
from kinrec.training.validation import ValidationSet
from kinrec.utils.arrays import FloatArray
from kinrec.utils.errors import DivergenceError
from kinrec.utils.workers import LOCAL_WORKERS

#: Returns the warm start for some interactions, if any, and the hyperparameters selected for it.
Initializer: TypeAlias = Callable[[InteractionMatrices, FitContext], tuple[WarmStart | None, dict[str, float]]]


class IterativeModel(Model):
    """A model whose `Trainer` runs in epochs. `fit` finds the best epoch, then trains again on all interactions."""

    #: Whether each domain gets its own trainer.
    per_domain: ClassVar[bool] = False
    #: Whether the trainer's batches can be split across a process group.
    is_data_parallel: ClassVar[bool] = False

    dim: int | None = Field(64, ge=2, le=4096)
    """The embedding dimension. None: 256, reduced to at least 64 on large data."""
    epochs: int | None = Field(None, ge=0)
    """The number of passes over the data. None: selected by early stopping."""
    max_epochs: int = Field(100, ge=1)
    """The epoch limit of early stopping."""
    check_every: int = Field(1, ge=1)
    """The number of epochs between evaluations on the validation set."""
    patience: int = Field(10, ge=1)
    """Early stopping ends after this many epochs without a better validation NDCG."""
    validation_curve: bool = True
    """With fixed `epochs`, first train on a validation split to record its NDCG by epoch, which doubles the time."""
    keep_embeddings: bool = False
    """Store every embedding table and code in the model, for export. Queries do not need them."""

    @abstractmethod
    def create_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        """Return a trainer for `interactions`, which hold one domain if `per_domain` is set."""

    def compute_data_defaults(self, interactions: InteractionMatrices) -> dict[str, Any]:
        return {"dim": limit_embedding_dim(256, interactions)}

    @property
    def embedding_dim(self) -> int:
        """`dim`, after `adapt_to_data`."""
        return require_resolved(self.dim)

    def create_training_scope(self, context: FitContext) -> AbstractContextManager[None]:
        """Return the context manager within which trainers are created and run: PyTorch's seed and threads."""
        if not self.uses_torch:
            return nullcontext()
        from kinrec.training.devices import configure_torch

        return configure_torch(context)

    def estimate_memory(self, interactions: InteractionMatrices) -> float:
        vector_count = interactions.embedding_count + interactions.user_count * (len(interactions.domains) - 1)
        embedding_bytes = FLOAT_BYTES * self.embedding_dim * vector_count
        return super().estimate_memory(interactions) + self.embedding_copy_count * embedding_bytes

    @property
    def embedding_copy_count(self) -> float:
        """The peak number of vectors per user and item: weights, gradients, optimizer state and scorers."""
        return 2

    def hit_epoch_limit(self, best_params: Mapping[str, float]) -> bool:
        """Return whether `max_epochs`, rather than `patience`, ended early stopping."""
        return self.max_epochs - best_params.get("epochs", -np.inf) < self.patience

    def create_initializer(self, context: FitContext) -> Initializer:
        return lambda interactions, context: (None, {})

    def select_unvalidated_epochs(self) -> EpochSelection:
        """Return the number of epochs when `epochs` is unset and there is no validation set."""
        return EpochSelection(self.max_epochs)

    @property
    def allows_warm_start_fallback(self) -> bool:
        """Whether the warm start itself can be the result of `fit`."""
        return False

    @property
    def uses_popularity_prior(self) -> bool:
        """Whether `fit` selects a popularity prior, for which the trainer must build a `FactorScorer`."""
        return False

    def select_params_before_training(self, initializer: Initializer, context: FitContext) -> dict[str, float]:
        """Return values for the unset hyperparameters that can be selected without training."""
        return {}

    def fit(self, context: FitContext) -> FitResult:
        model = self.adapt_to_data(context.interactions)
        initializer = model.create_initializer(context)
        if self.is_data_parallel:
            fit_on_rank = partial(model._fit_on_rank, initializer, context.for_worker())
            result, selection, validation_scorer = context.workers.run_data_parallel(fit_on_rank)
        else:
            result, selection, validation_scorer = model._fit_on_rank(initializer, context)
        if not self.uses_popularity_prior:
            return result
        return model._add_popularity_prior(result, selection, validation_scorer, initializer, context)

    def create_joint_trainer(
        self, interactions: InteractionMatrices, warm_start: WarmStart | None, context: FitContext
    ) -> Trainer:
        """Return one trainer for all domains of `interactions`."""
        if not self.per_domain:
            return self.create_trainer(interactions, warm_start, context)
        social_graph = interactions.social_graph if self.requires == "links" else None
        trainers = [
            self.create_trainer(
                InteractionMatrices((matrix,), social_graph), warm_start and warm_start.select_domain(index), context
            )
            for index, matrix in enumerate(interactions.domains)
        ]
        return loop.PerDomainTrainer(trainers)

    def _fit_on_rank(
        self, initializer: Initializer, context: FitContext
    ) -> tuple[FitResult, EpochSelection, Scorer | None]:
        """Also return the selected epoch, and its scorer on the validation set if that was kept."""
        params = distributed.run_on_rank_zero(partial(self.select_params_before_training, initializer, context))
        model, checkpoint = self.model_copy(update=params), context.checkpoint
        curves, validation_result = checkpoint.curves if checkpoint else LearningCurves(), None
        validation = context.validation if self.epochs is None or self.validation_curve else None
        if validation is None and self.epochs is not None:
            selection = EpochSelection.from_epoch(curves, self.epochs, self.allows_warm_start_fallback)
        elif validation is None:
            selection = self.select_unvalidated_epochs()
        elif checkpoint and checkpoint.is_searched:
            selection = self._select_epoch(curves)
        else:
            selection, validation_result = model._run_validation_stage(validation, initializer, context, curves)
        if validation and validation_result and validation.train is context.interactions and not self.keep_embeddings:
            result = validation_result
        else:
            selection, result = model._run_final_stage(selection, initializer, context, curves)
        best_params = result.best_params | ({"epochs": selection.epoch} if self.epochs != selection.epoch else {})
        result = FitResult(
            result.scorer,
            best_params | params,
            selection.validation_ndcg,
            curves,
            notes=selection.notes,
            embeddings=result.embeddings,
        )
        return result, selection, validation_result.scorer if validation_result else None

    def _select_epoch(self, curves: LearningCurves) -> EpochSelection:
        if self.epochs is None:
            return EpochSelection.from_best_epoch(curves, self.allows_warm_start_fallback)
        last_epoch = max(curves.get_curve(VALIDATION_METRIC))
        return EpochSelection.from_epoch(curves, last_epoch, self.allows_warm_start_fallback)

    def _run_validation_stage(
        self, validation: ValidationSet, initializer: Initializer, context: FitContext, curves: LearningCurves
    ) -> tuple[EpochSelection, FitResult | None]:
        """Train on `validation.train`. Return the selected epoch and, if a later step needs it, its scorer."""
        keep_scorer = validation.train is context.interactions or self.uses_popularity_prior
        epoch_count, patience = (self.max_epochs, self.patience) if self.epochs is None else (self.epochs, None)
        compute_user_ndcg = partial(self._compute_user_ndcg, validation, context)
        validator = EpochValidator(curves, compute_user_ndcg, self.check_every, patience, keep_scorer)
        with self.create_training_scope(context):
            warm_start, params = distributed.run_on_rank_zero(partial(initializer, validation.train, context))
            trainer = self.create_joint_trainer(validation.train, warm_start, context)
            if start_scorer := warm_start and (warm_start.scorer or deepcopy(trainer.build_scorer())):
                validator.evaluate_warm_start(start_scorer)
            loop.run_stage(trainer, epoch_count, context, curves, validator)
        if context.checkpoint:
            context.checkpoint.is_searched = True
            context.checkpoint.end_stage()
        selection = self._select_epoch(curves)
        scorer = start_scorer if selection.keeps_warm_start else validator.best_scorer
        return selection, FitResult(scorer, params) if scorer and keep_scorer else None

    def _run_final_stage(
        self, selection: EpochSelection, initializer: Initializer, context: FitContext, curves: LearningCurves
    ) -> tuple[EpochSelection, FitResult]:
        """Train on `context.interactions`. The returned selection differs if a callback has stopped training."""
        with self.create_training_scope(context):
            warm_start, params = distributed.run_on_rank_zero(partial(initializer, context.interactions, context))
            trainer = self.create_joint_trainer(context.interactions, warm_start, context)
            if (last_epoch := loop.run_stage(trainer, selection.epoch, context, curves)) != selection.epoch:
                selection = EpochSelection.from_epoch(curves, last_epoch, self.allows_warm_start_fallback)
            scorer = (selection.keeps_warm_start and warm_start and warm_start.scorer) or trainer.build_scorer()
            if not scorer.is_finite:
                raise DivergenceError(DIVERGENCE_MESSAGE)
            embeddings = tuple(trainer.get_embeddings()) if self.keep_embeddings else ()
        return selection, FitResult(scorer, params, embeddings=embeddings)

    def _add_popularity_prior(
        self,
        result: FitResult,
        selection: EpochSelection,
        validation_scorer: Scorer | None,
        initializer: Initializer,
        context: FitContext,
    ) -> FitResult:
        params = {name: value for name, value in result.best_params.items() if name in type(self).model_fields}
        model = self.model_copy(update=params | {"keep_embeddings": False})
        local_context = replace(context, checkpoint=None, workers=LOCAL_WORKERS, callbacks=())

        def fit_scorers(train: InteractionMatrices) -> list[Scorer]:
            train_context = replace(local_context, interactions=train)
            return [model._run_final_stage(selection, initializer, train_context, LearningCurves())[1].scorer]

        holdout = None
        if validation := context.validation:
            # A resumed fit lacks the scorer of a best epoch that came before the interruption.
            holdout = Holdout.from_validation(validation, validation_scorer or fit_scorers(validation.train)[0])
        prior, notes = select_popularity_prior(context, fit_scorers, holdout, has_normalized_scores=False)
        assert isinstance(result.scorer, FactorScorer)
        return replace(result, scorer=replace(result.scorer, popularity_prior=prior), notes=[*result.notes, *notes])

    def _compute_user_ndcg(self, validation: ValidationSet, context: FitContext, scorer: Scorer) -> FloatArray:
        if not self.uses_torch:
            return validation.compute_user_ndcg(scorer)
        from kinrec.training.device_top_k import DeviceScorer
        from kinrec.training.devices import get_device

        assert isinstance(scorer, DomainScorer)
        device = get_device(context)
        return validation.compute_user_ndcg(scorer, None if device.type == "cpu" else DeviceScorer(scorer, device))
