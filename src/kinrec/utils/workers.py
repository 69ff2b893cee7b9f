"""The executor of a job's independent tasks: sequential and in-process, unless a cluster overrides it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

Result = TypeVar("Result")

#: Blocks until a task's result is ready, and returns it.
PendingResult: TypeAlias = Callable[[], Result]


class Workers:
    is_remote = False
    #: The number of concurrent tasks, and the threads of each, or None for the caller's thread count.
    count = 1
    threads: int | None = None

    def create_submitter(self, function: Callable[..., Result]) -> Callable[..., PendingResult[Result]]:
        """Return a function that submits `function(*arguments)`. `function` is sent to each worker only once."""
        return lambda *arguments: partial(function, *arguments)

    def run_data_parallel(self, function: Callable[[], Result]) -> Result:
        """Run `function` on every rank of a process group, and return the result of rank 0."""
        return function()

    def map(self, function: Callable[[Any], Result], shards: Iterable[Any]) -> Iterator[Result]:
        """Yield `function(shard)` in order, with at most two pending tasks for each worker."""
        return self.starmap(function, zip(shards))

    def starmap(self, function: Callable[..., Result], argument_lists: Iterable[Sequence[Any]]) -> Iterator[Result]:
        """As `map`, for `function(*arguments)`."""
        yield from self._run_in_order(self.create_submitter(function), argument_lists)

    def scatter(
        self, function: Callable[[Any], tuple[Result, Sequence[Any]]], shards: Iterable[Any], piece_count: int
    ) -> Iterator[tuple[Result, Sequence[Any]]]:
        """As `map`, for a `function` that returns a result and `piece_count` pieces, which stay with the workers.

        In their place it yields handles. A task that has handles as its last arguments receives the pieces.
        """
        return self.map(function, shards)

    def compute_shard_size(self, length: int, block_size: int) -> int:
        """Return a shard size that gives each remote worker two shards, for load balancing.

        It is a multiple of `block_size`, so that results equal those of one machine.
        """
        return block_size * (length // (block_size * (2 * self.count if self.is_remote else 1)) + 1)

    def _run_in_order(
        self, submit: Callable[..., PendingResult[Result]], argument_lists: Iterable[Sequence[Any]]
    ) -> Iterator[Result]:
        pending = deque[PendingResult[Result]]()
        for arguments in argument_lists:
            pending.append(submit(*arguments))
            if len(pending) >= 2 * self.count:
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()


LOCAL_WORKERS = Workers()
