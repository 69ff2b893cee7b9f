"""Functions that a fit calls after each epoch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias

from kinrec.training.curves import LOSS_SUFFIX, LearningCurves, Stage
from kinrec.utils.errors import require_extra
from kinrec.utils.files import make_directory


@dataclass
class EpochEnd:
    """The argument of a callback. Epoch 0 is the state before training."""

    #: "validation" while the fit trains on a validation split, and "final" while it trains on all interactions.
    stage: Stage
    epoch: int
    #: The model's trainer, with its networks and optimizers.
    trainer: Any = field(repr=False)
    #: Everything that the fit has recorded so far.
    curves: LearningCurves = field(repr=False)
    is_stop_requested: bool = False

    @property
    def metrics(self) -> dict[str, float]:
        """This epoch's loss terms and, if it was evaluated, `validation_ndcg`."""
        return self.curves.get_metrics(self.stage, self.epoch)

    def stop_training(self) -> None:
        """End this stage. After the validation stage, the fit still trains on all interactions."""
        self.is_stop_requested = True


Callback: TypeAlias = Callable[[EpochEnd], object]


@contextmanager
def open_tensorboard_logger(log_directory: Path) -> Iterator[Callback]:
    """Yield a callback that writes each metric as the TensorBoard scalar STAGE/METRIC, with the epoch as its step."""
    with require_extra("tensorboard"):
        import_module("tensorboard")
        from torch.utils.tensorboard.writer import SummaryWriter

    writer = SummaryWriter(make_directory(log_directory))

    def log_epoch(event: EpochEnd) -> None:
        # The loss terms of epoch 0 are known only once epoch 1 has run.
        initial = event.curves.get_metrics(event.stage, 0) if event.epoch == 1 else {}
        scalars = [(name, value, 0) for name, value in initial.items() if name.endswith(LOSS_SUFFIX)]
        for name, value, epoch in *scalars, *((name, value, event.epoch) for name, value in event.metrics.items()):
            writer.add_scalar(f"{event.stage}/{name}", value, epoch)
        writer.flush()

    with writer:
        yield log_epoch
