"""The state of a neural fit between two epochs, saved so that an interrupted fit can resume."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from kinrec.training.curves import LearningCurves
from kinrec.utils import tensor_files
from kinrec.utils.arrays import Tensors
from kinrec.utils.errors import KinrecError, ModelFileError

MANIFEST_KEY, VERSION = "kinrec-checkpoint", 1
#: The fields of `Checkpoint` that the manifest stores unchanged.
MANIFEST_FIELDS = ("job_checksum", "warm_start_params", "is_searched", "epoch", "rng_state")
#: A write may take this fraction of the time since the last write.
MAX_WRITE_TIME_FRACTION = 0.03
#: The assumed disk speed, until the first write measures it.
BYTES_PER_SECOND = 5e8

logger = logging.getLogger("kinrec")


@dataclass
class Checkpoint:
    path: Path
    #: A checksum of the data, the settings, the seed and the device.
    job_checksum: int
    #: The hyperparameters that were selected for the warm start.
    warm_start_params: dict[str, float] | None = None
    #: The metrics so far, and whether the validation stage has ended.
    curves: LearningCurves = field(default_factory=LearningCurves)
    is_searched: bool = False
    #: The current trainer's last finished epoch, and the state of the NumPy generator after it.
    epoch: int = 0
    rng_state: dict[str, Any] | None = None

    _saved_tensors: Tensors = field(default_factory=dict)
    _last_write_time: float = field(default_factory=time.monotonic)
    _write_seconds: float = 0.0

    @classmethod
    def open(cls, path: Path, job_checksum: int, resume: bool) -> Self:
        """Return the checkpoint in `path` if `resume` and it exists, or else an empty one that will be saved there."""
        if not path.exists():
            if resume:
                logger.warning("There is no checkpoint at %s, so the fit starts from the beginning.", path)
            return cls(path, job_checksum)
        if not resume:
            if not tensor_files.has_metadata_key(path, MANIFEST_KEY):
                raise KinrecError(f"Cannot write a checkpoint to {path}: the existing file is not a checkpoint.")
            logger.warning("%s holds an unfinished fit. This fit will replace it; --resume would continue it.", path)
            return cls(path, job_checksum)
        try:
            manifest, tensors = tensor_files.read_tensor_file(path, MANIFEST_KEY, "checkpoint", VERSION)
        except ModelFileError as error:
            raise KinrecError(
                f"Cannot resume: {path} is damaged or is not a checkpoint. Delete it to start again."
            ) from error
        if manifest.get("job_checksum") != job_checksum:
            raise KinrecError(
                f"Cannot resume from {path}: it was written for other data, settings, seed or device, or by another "
                "version. Repeat the original command, or omit --resume to start again."
            )
        logger.warning("Resuming from %s, after epoch %d.", path, manifest["epoch"])
        fields = {name: manifest[name] for name in MANIFEST_FIELDS}
        return cls(path, curves=LearningCurves.from_record(manifest["curves"]), _saved_tensors=tensors, **fields)

    def restore_state(self, state: Sequence[Any], rng: np.random.Generator) -> None:
        """Overwrite a new trainer's `state`, `rng` and PyTorch's generators with their values after `epoch`."""
        import torch

        saved = [torch.tensor(self._saved_tensors.pop(str(index))) for index in range(len(self._saved_tensors))]
        for array, values in zip(state, saved, strict=False):
            torch.as_tensor(array).detach().copy_(values)
        for generator, values in zip(_get_torch_generators(state), saved[len(state) :], strict=True):
            generator.set_state(values)
        rng.bit_generator.state = self.rng_state or {}

    def save_if_due(self, state: Sequence[Any], rng: np.random.Generator, epoch: int) -> None:
        """Save `state` and the generators after `epoch`, unless that would exceed MAX_WRITE_TIME_FRACTION."""
        import torch

        expected_seconds = self._write_seconds or sum(array.nbytes for array in state) / BYTES_PER_SECOND
        if expected_seconds <= MAX_WRITE_TIME_FRACTION * (time.monotonic() - self._last_write_time):
            tensors = [*state, *(generator.get_state() for generator in _get_torch_generators(state))]
            self.epoch, self.rng_state, start_time = epoch, dict(rng.bit_generator.state), time.monotonic()
            arrays = (torch.as_tensor(tensor).detach().cpu().numpy() for tensor in tensors)
            self._write({str(index): array for index, array in enumerate(arrays)})
            self._write_seconds = time.monotonic() - start_time

    def end_stage(self) -> None:
        """Save the selected hyperparameters and the curves, and discard the trainer's state."""
        self.epoch, self.rng_state = 0, None
        self._write({})

    def remove_file(self) -> None:
        self.path.unlink(missing_ok=True)

    def _write(self, tensors: Tensors) -> None:
        manifest = {"version": VERSION, "curves": self.curves.to_record()}
        manifest |= {name: getattr(self, name) for name in MANIFEST_FIELDS}
        try:
            tensor_files.write_tensor_file(self.path, MANIFEST_KEY, manifest, tensors)
            self._last_write_time = time.monotonic()
        except KinrecError as error:  # The fit can still succeed. With an infinite write time, no later save is due.
            if self._last_write_time < float("inf"):
                logger.warning("%s The fit continues without checkpoints.", error)
            self._last_write_time = float("inf")


def _get_torch_generators(state: Sequence[Any]) -> list[Any]:
    import torch

    on_gpu = any(getattr(array, "is_cuda", False) for array in state)
    return [torch.default_generator, *([torch.cuda.default_generators[torch.cuda.current_device()]] if on_gpu else [])]
