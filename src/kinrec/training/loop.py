"""The training loop, and the trainers that wrap others."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from kinrec.scoring import DomainScorer
from kinrec.scoring.named_embeddings import NamedEmbeddings
from kinrec.training.callbacks import EpochEnd
from kinrec.training.context import FitContext
from kinrec.training.curves import EpochLosses, LearningCurves, Stage
from kinrec.training.early_stopping import EpochValidator
from kinrec.utils.serialization import deserialize, serialize

PROGRESS_LABELS: dict[Stage, str] = {
    "validation": "Training on the validation split",
    "final": "Training on all interactions",
}

#: NumPy arrays and PyTorch tensors.
TrainerState: TypeAlias = list[Any]


class Trainer(Protocol):
    """A model in training, with its data and optimizers."""

    def train_epoch(self, rng: np.random.Generator) -> EpochLosses | None:
        """Make one pass over the data, and return the loss terms to record."""

    def build_scorer(self) -> DomainScorer:
        """Return a scorer of the current weights. It may view them, so it is valid only until the next epoch."""

    def get_state(self) -> TrainerState:
        """Return the arrays that training mutates, uncopied and in a fixed order, for a checkpoint to read and fill."""

    def get_embeddings(self) -> Sequence[NamedEmbeddings]:
        """Return every embedding table and code. It is called only with `keep_embeddings`, after the last epoch."""


@dataclass(frozen=True)
class PerDomainTrainer:
    """Independent single-domain trainers that run the same number of epochs."""

    trainers: Sequence[Trainer]

    def train_epoch(self, rng: np.random.Generator) -> EpochLosses:
        return EpochLosses.from_parts([trainer.train_epoch(rng) or EpochLosses() for trainer in self.trainers])

    def build_scorer(self) -> DomainScorer:
        scorers = [trainer.build_scorer() for trainer in self.trainers]
        return type(scorers[0])(tuple(scorer.domains[0] for scorer in scorers))

    def get_state(self) -> TrainerState:
        return [array for trainer in self.trainers for array in trainer.get_state()]

    def get_embeddings(self) -> Sequence[NamedEmbeddings]:
        return [
            replace(table, relation=domain_index)
            for domain_index, trainer in enumerate(self.trainers)
            for table in trainer.get_embeddings()
            if not table.relation  # A later relation is the social graph, of which each trainer has its own table.
        ]


class WeightAveragingTrainer:
    """Scores with an exponential moving average of a trainer's weights, which removes the noise of the last steps."""

    def __init__(self, trainer: Trainer, decay: float) -> None:
        """Each epoch multiplies the weight of the earlier epochs in the average by `decay`."""
        self.trainer, self.decay, self.normalizer = trainer, decay, np.zeros(1)
        self.manifest, self.averages = deepcopy(serialize(trainer.build_scorer()))

    def train_epoch(self, rng: np.random.Generator) -> EpochLosses | None:
        losses = self.trainer.train_epoch(rng)
        self.normalizer[0] = self.decay * self.normalizer[0] + 1
        _, latest = serialize(self.trainer.build_scorer())
        with np.errstate(over="ignore", invalid="ignore"):  # The loop reports divergence.
            for name, average in self.averages.items():
                average += (latest[name] - average) / self.normalizer.item()
        return losses

    def build_scorer(self) -> DomainScorer:
        scorer: DomainScorer = deserialize(self.manifest, self.averages)
        return scorer

    def get_state(self) -> TrainerState:
        return [*self.trainer.get_state(), self.normalizer, *self.averages.values()]

    def get_embeddings(self) -> Sequence[NamedEmbeddings]:
        return self.trainer.get_embeddings()


def run_epochs(
    trainer: Trainer, epoch_count: int, context: FitContext, stage: Stage, curves: LearningCurves
) -> Iterator[int]:
    """Train up to epoch `epoch_count`, and yield 0 and each finished epoch's number. `context.checkpoint` resumes."""
    rng, checkpoint = np.random.default_rng(context.seed), context.checkpoint
    if checkpoint and checkpoint.epoch:
        checkpoint.restore_state(trainer.get_state(), rng)
    else:
        yield 0
    remaining_epochs = range(checkpoint.epoch + 1 if checkpoint else 1, epoch_count + 1)
    for epoch in context.progress(remaining_epochs, PROGRESS_LABELS[stage], len(remaining_epochs)):
        curves.add_losses(stage, epoch, trainer.train_epoch(rng) or EpochLosses())
        yield epoch
        if checkpoint:  # After the yield, so that the saved curves include this epoch's evaluation.
            checkpoint.save_if_due(trainer.get_state(), rng, epoch)


def run_stage(
    trainer: Trainer,
    epoch_count: int,
    context: FitContext,
    curves: LearningCurves,
    validator: EpochValidator | None = None,
) -> int:
    """Train until `epoch_count`, or until `validator` or a callback stops it. Return the last epoch."""
    stage: Stage = "validation" if validator else "final"
    for epoch in run_epochs(trainer, epoch_count, context, stage, curves):
        is_due = validator is not None and (epoch % validator.check_every == 0 or epoch == epoch_count)
        is_finished = validator and is_due and validator.evaluate_epoch(epoch, trainer.build_scorer())
        event = EpochEnd(stage, epoch, trainer, curves)
        for callback in context.callbacks:
            callback(event)
        if validator and event.is_stop_requested and not is_due:
            validator.evaluate_epoch(epoch, trainer.build_scorer())
        if is_finished or event.is_stop_requested:
            return epoch
    return epoch_count
