"""The CPUs that this process may use, and the isolation of LightGBM from PyTorch."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar

from kinrec.utils.errors import KinrecError

Result = TypeVar("Result")

#: The subprocess exits after this many idle seconds, so the calls of one fit pay for one start.
SUBPROCESS_IDLE_TIMEOUT = 30


def get_cpu_count() -> int:
    """Return the number of CPUs in this process's affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_default_thread_count() -> int:
    """Return the smallest of the CPU count, the cgroup CPU quota and a valid OMP_NUM_THREADS."""
    thread_count = min(get_cpu_count(), get_cpu_quota())
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # A list gives one value per nesting level.
    return min(int(limit), thread_count) if limit.isdecimal() and int(limit) >= 1 else thread_count


@cache
def get_cpu_quota() -> int:
    """Return the number of CPUs that cgroup quotas allow, as of the first call.

    Polars sizes its thread pool by the quotas of this cgroup and its ancestors, and is already imported. loky takes
    tens of milliseconds to import, so it is asked only if POLARS_MAX_THREADS hides that size.
    """
    if "POLARS_MAX_THREADS" in os.environ:
        from loky import cpu_count

        return int(cpu_count())
    from polars import thread_pool_size

    return thread_pool_size()


def has_openmp_conflict() -> bool:
    """Return whether LightGBM must stay out of this process.

    On macOS, PyTorch and LightGBM each load an OpenMP runtime, and two of them in one process crash it. PyTorch can be
    imported after a fit too, so it is enough that it is installed.
    """
    return sys.platform == "darwin" and ("torch" in sys.modules or find_spec("torch") is not None)


def run_isolated_from_torch(function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)`, computed in a subprocess if `has_openmp_conflict()`.

    `function` must import LightGBM itself. It, its arguments and its result must be picklable without PyTorch.
    """
    if not has_openmp_conflict():
        return function(*arguments)
    executor = _get_executor(os.getpid())
    try:
        result: Result = executor.submit(function, *arguments).result()
    except (BrokenExecutor, KeyboardInterrupt) as error:
        _get_executor.cache_clear()
        executor.shutdown(kill_workers=True)
        if isinstance(error, KeyboardInterrupt):
            raise
        raise KinrecError("The subprocess that trains LightGBM was terminated, possibly for lack of memory.") from error
    return result


@cache
def _get_executor(process_id: int) -> Any:
    """Unlike multiprocessing's spawn, loky does not import `__main__`, which may import PyTorch or lack a main guard.

    `process_id` keys the cache, since a forked child cannot use its parent's executor.
    """
    from loky import ProcessPoolExecutor

    return ProcessPoolExecutor(max_workers=1, timeout=SUBPROCESS_IDLE_TIMEOUT)
