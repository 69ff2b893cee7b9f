"""Data-parallel training: every rank runs the same fit, on its shard of each batch.

Every rank applies the mean of all ranks' gradients, so their weights stay equal. Outside a process group, the world
size is 1 and nothing is communicated.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from kinrec.utils.arrays import IntArray
from kinrec.utils.errors import KinrecError

Value = TypeVar("Value")

#: A warm start on rank 0 can take hours, and PyTorch requires a finite timeout. If rank 0 dies, its closed connection
#: ends the wait at once.
RANK_ZERO_TIMEOUT = timedelta(days=365)


class _Membership(NamedTuple):
    rank: int = 0
    world_size: int = 1
    #: A process group of all ranks with RANK_ZERO_TIMEOUT. Gradient exchanges keep the default group's timeout.
    broadcast_group: Any = None


_SINGLE_PROCESS = _Membership()
_membership = ContextVar("membership", default=_SINGLE_PROCESS)


@contextmanager
def join_process_group() -> Iterator[int]:
    """Train with the other ranks of PyTorch's default process group, and yield this process's rank."""
    from torch import distributed

    broadcast_group = distributed.new_group(timeout=RANK_ZERO_TIMEOUT, backend="gloo")
    token = _membership.set(_Membership(distributed.get_rank(), distributed.get_world_size(), broadcast_group))
    try:
        yield distributed.get_rank()
    finally:
        _membership.reset(token)


def get_world_size() -> int:
    return _membership.get().world_size


def get_rank_shard(batches: list[IntArray], rng: np.random.Generator) -> tuple[list[IntArray], np.random.Generator]:
    """Return this rank's users of each batch, and a generator for this rank, so that `rng` stays equal on all ranks."""
    rank, world_size, _ = _membership.get()
    if world_size == 1:
        return batches, rng
    shards = [batch[rank % len(batch) :: world_size] for batch in batches]
    return shards, np.random.default_rng([int(rng.integers(2**63)), rank])


def run_on_rank_zero(function: Callable[[], Value]) -> Value:
    """Call `function` on rank 0 and broadcast its result, since rounding differs by machine and ranks must agree."""
    rank, world_size, broadcast_group = _membership.get()
    if world_size == 1:
        return function()
    from torch import distributed

    try:
        outcome: list[Any] = [function() if rank == 0 else None]
    except KinrecError as error:  # Every rank raises it, so that none is left waiting.
        outcome = [error]
    distributed.broadcast_object_list(outcome, src=0, group=broadcast_group)
    if isinstance(outcome[0], KinrecError):
        raise outcome[0]
    return cast(Value, outcome[0])


def all_gather(value: Value) -> list[Value]:
    """Return every rank's `value`, in rank order."""
    if get_world_size() == 1:
        return [value]
    from torch import distributed

    values: list[Any] = [None] * get_world_size()
    distributed.all_gather_object(values, value)
    return values
