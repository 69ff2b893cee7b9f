"""The data and the resources that a fit receives."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

from kinrec.data.interactions import InteractionMatrices
from kinrec.training.callbacks import Callback
from kinrec.training.checkpoint import Checkpoint
from kinrec.training.cuda import is_gpu_usable
from kinrec.training.progress import Progress, iterate_without_progress
from kinrec.training.validation import ValidationSet
from kinrec.utils.workers import LOCAL_WORKERS, Workers

Device: TypeAlias = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True)
class FitContext:
    """`interactions` holds all the data. A model selects its hyperparameters on `validation`."""

    interactions: InteractionMatrices
    seed: int = 0
    threads: int = 1
    device: Device = "auto"
    progress: Progress = iterate_without_progress
    #: The caller's validation set. If its `train` is `interactions` itself, no refit is needed.
    explicit_validation: ValidationSet | None = None
    checkpoint: Checkpoint | None = None
    workers: Workers = LOCAL_WORKERS
    callbacks: Sequence[Callback] = ()

    def for_worker(self) -> "FitContext":
        """Return the context in which one of `workers` runs the same fit, without progress bars or checkpoints."""
        if not self.workers.is_remote:
            return self
        device: Device = "cuda" if self.device == "cuda" else "cpu"
        return FitContext(
            self.interactions, self.seed, self.worker_threads, device, explicit_validation=self.explicit_validation
        )

    @property
    def worker_threads(self) -> int:
        return self.workers.threads or self.threads

    @cached_property
    def uses_gpu(self) -> bool:
        """Whether networks train on CUDA. It is decided once, as the fit's own allocations would change the answer."""
        return self.device == "cuda" or (self.device == "auto" and is_gpu_usable())

    @cached_property
    def validation(self) -> ValidationSet | None:
        return self.explicit_validation or ValidationSet.from_interactions(self.interactions, self.seed, self.threads)
