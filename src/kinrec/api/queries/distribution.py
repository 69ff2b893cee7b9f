"""Computing a query's batches on a cluster. Workers use the caller's file system where they share it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeAlias

import polars as pl

from kinrec.persistence.model_file import read_model_file
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.training.cluster import connect_workers
from kinrec.utils.errors import KinrecError, ModelFileError
from kinrec.utils.files import FileSignature, get_file_signature, is_same_version
from kinrec.utils.workers import Result

#: Computes the result rows of a slice of the query's users.
FrameFunction: TypeAlias = Callable[[slice], pl.DataFrame]


@dataclass(frozen=True)
class OpenedFile:
    """The file that holds exactly the model of a query, with its signature when the caller opened it."""

    path: Path
    signature: FileSignature | None
    is_mapped: bool

    def check_version(self) -> None:
        """Raise ModelFileError unless this machine has the same version of the file."""
        if not is_same_version(get_file_signature(self.path), self.signature):
            raise ModelFileError(f"{self.path} is not the file that the calling process has opened.")

    def check_mapping(self) -> None:
        """Raise KinrecError if the caller's arrays have changed with the file."""
        current = get_file_signature(self.path)
        is_same_inode = current and self.signature and current[:2] == self.signature[:2]
        if self.is_mapped and is_same_inode and not is_same_version(current, self.signature):
            raise KinrecError(f"{self.path} was overwritten in place during the query. Replace a model by a rename.")


@dataclass(frozen=True)
class FileQuery:
    """A query that is pickled without its model. Each worker maps the model file instead."""

    file: OpenedFile
    bind_model: Callable[[ModelSnapshot], FrameFunction]

    def compute_frame(self, batch: slice) -> pl.DataFrame:
        """Raise ModelFileError unless this machine has the caller's version of the file, and its plug-in types."""
        self.file.check_version()
        frame = self._frame_function(batch)
        self.file.check_version()
        return frame

    @cached_property
    def _frame_function(self) -> FrameFunction:
        return self.bind_model(read_model_file(self.file.path, memory_map=True))


@dataclass(frozen=True)
class ClusterQuery:
    cluster: str
    threads: int | None
    #: Pickling it copies the model.
    compute_frame: FrameFunction
    file_query: FileQuery | None
    #: Splits the users into shards of at most the given size.
    split_users: Callable[[int], list[slice]]
    user_count: int

    def map_frames(self, convert_frame: Callable[[pl.DataFrame], Result]) -> Iterator[Result]:
        """Yield `convert_frame`, as run on a worker, of each shard's frame, in order and exactly once."""
        with connect_workers(self.cluster, self.threads) as workers:
            shards = self.split_users(workers.compute_shard_size(self.user_count, 1))
            if self.file_query:
                run_shard = partial(_run_shard, self.file_query.compute_frame, convert_frame)
                with suppress(ModelFileError):
                    for result in workers.map(run_shard, shards):
                        shards = shards[1:]
                        yield result
                    return
                self.file_query.file.check_mapping()
            yield from workers.map(partial(_run_shard, self.compute_frame, convert_frame), shards)


def _run_shard(compute_frame: FrameFunction, convert_frame: Callable[[pl.DataFrame], Result], shard: slice) -> Result:
    return convert_frame(compute_frame(shard))
