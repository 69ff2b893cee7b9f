"""Detecting a forked process in which Polars would hang.

A fork copies the state of Polars' thread pool but not its threads, so the child waits forever for its first parallel
operation. A child whose parent had not started the pool starts its own, and works.
"""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from kinrec.utils.errors import KinrecError

#: Linux has an entry here for each thread of this process.
THREADS_DIRECTORY = Path("/proc/self/task")
#: The bit of the flags in /proc/self/stat that marks a process that was forked and has not called exec.
PF_FORKNOEXEC = 0x40

_importing_process_id = os.getpid()


def check_fork_safety() -> None:
    """Raise KinrecError if this process has inherited a Polars thread pool without its threads."""
    if "polars" in sys.modules and _has_inherited_thread_pool(os.getpid()):
        raise KinrecError(
            "This process was forked after its parent had used Polars, whose threads do not survive a fork, so the "
            'call would hang. Start workers with the spawn method, as in multiprocessing.get_context("spawn"), or '
            "open the model only in the workers (with gunicorn, omit --preload)."
        )


@cache
def _has_inherited_thread_pool(process_id: int) -> bool:
    """`process_id` is the cache key, because a child inherits the cache."""
    if not THREADS_DIRECTORY.is_dir():  # Without a list of threads, every fork counts as unsafe.
        return process_id != _importing_process_id
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    if process_id == _importing_process_id and not flags & PF_FORKNOEXEC:
        return False
    threads_before = set(THREADS_DIRECTORY.iterdir())
    sys.modules["polars"].thread_pool_size()  # Starts the pool, unless it counts as started.
    threads = set(THREADS_DIRECTORY.iterdir())
    # A thread that has only just started may not have set its name yet.
    return not (threads - threads_before or any(map(_is_pool_thread, threads)))


def _is_pool_thread(thread_directory: Path) -> bool:
    with suppress(OSError):  # The thread may have exited.
        return (thread_directory / "comm").read_bytes().strip() == b"polars-0"
    return False
