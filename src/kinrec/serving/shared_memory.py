"""Passing a loaded model, with its indexes, to worker processes that share its arrays through a memory mapping.

Pickle is safe here, as in `multiprocessing`: only the server writes these files, in its own private directory. The
model file itself is not mapped, because it may be overwritten in place at any time and it lacks the indexes.
"""

import mmap
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from kinrec.serving.hot_reload import LoadedModel
from kinrec.utils.files import write_atomically

#: A file holds the arrays, each aligned; then the pickle; then the pickle's offset.
ALIGNMENT_BYTES, OFFSET_BYTES = 64, 8

ParentTask = Literal["reload", "fold"]


@dataclass(frozen=True)
class SharedModelDirectory:
    """Each model gets a new numbered file, because Windows can neither replace nor delete a file that is mapped."""

    path: Path

    def get_latest_generation(self) -> int:
        return max((int(file.stem) for file in self.path.glob("*.model")), default=0)

    def has_parent_failed(self) -> bool:
        return any((self.path / f"{task}.failed").exists() for task in get_args(ParentTask))

    def set_failed(self, task: ParentTask, has_failed: bool) -> None:
        """In the parent process: tell the workers whether `task` is failing."""
        with suppress(OSError):
            if has_failed:
                (self.path / f"{task}.failed").touch()
            else:
                (self.path / f"{task}.failed").unlink()

    def publish_model(self, load_model: Callable[[], LoadedModel]) -> None:
        """In the parent process: make the result of `load_model`, or its failure, visible to the workers."""
        previous_files = list(self.path.glob("*.model"))
        try:
            _write_model(load_model(), self.path / f"{self.get_latest_generation() + 1}.model")
        except Exception:
            self.set_failed("reload", True)
            raise
        self.set_failed("reload", False)
        for file in previous_files:
            with suppress(PermissionError):  # Still mapped, on Windows. The next call deletes it.
                file.unlink()

    def map_latest_model(self) -> LoadedModel:
        """In a worker process: return the latest model, warmed up."""
        (loaded := self.map_cold_model()).model.warm()
        return loaded

    def map_cold_model(self) -> LoadedModel:
        with (self.path / f"{self.get_latest_generation()}.model").open("rb") as file:
            # Nothing writes to the arrays, but Numba would compile each kernel again for read-only ones.
            contents = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        pickled_model, buffer_slices = pickle.loads(contents[int.from_bytes(contents[-OFFSET_BYTES:]) :])
        loaded: LoadedModel = pickle.loads(pickled_model, buffers=map(contents.__getitem__, buffer_slices))
        return loaded


def _write_model(loaded: LoadedModel, path: Path) -> None:
    buffers, buffer_slices = list[pickle.PickleBuffer](), []
    pickled_model = pickle.dumps(loaded, protocol=5, buffer_callback=buffers.append)
    with write_atomically(path) as file:
        for buffer in buffers:
            start = file.seek(-file.tell() % ALIGNMENT_BYTES, 1)
            buffer_slices.append(slice(start, start + file.write(buffer.raw())))
        pickle_offset = file.tell()
        file.write(pickle.dumps((pickled_model, buffer_slices)) + pickle_offset.to_bytes(OFFSET_BYTES))
