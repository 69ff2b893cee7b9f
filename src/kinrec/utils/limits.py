"""Input size limits, and checks that reject a job before it starts if it cannot fit in memory."""

import ctypes
import gc
import platform
from contextlib import suppress

from kinrec.utils.cgroups import get_cgroup_available_memory
from kinrec.utils.errors import KinrecError

#: Indices into a vocabulary or a sparse matrix are 32-bit integers.
MAX_ROWS = 2_000_000_000
MAX_COLUMNS = 10_000
MAX_DOMAINS = 1_000
MAX_ID_BYTES = 10_000
#: A query with k above LARGE_K may return at most MAX_LARGE_K_ROWS rows in total.
LARGE_K, MAX_LARGE_K_ROWS = 10_000, 100_000_000

#: Smaller jobs fit on any machine, so they skip the memory check.
MIN_CHECKED_BYTES = 20_000_000


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, within the host, its cgroups and `ulimit -v`."""
    import psutil

    process = psutil.Process()
    usage = process.memory_info()
    available_bytes = [psutil.virtual_memory().available]
    with suppress(OSError):  # Only Linux has cgroups.
        available_bytes += get_cgroup_available_memory(usage.rss)
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        available_bytes.append(limit - usage.vms)
    return max(min(available_bytes), 0)


def release_memory() -> None:
    """Return freed memory to the operating system. glibc otherwise keeps the free pages of a fragmented heap."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def check_memory(required_bytes: float, job_description: str, advice: str) -> None:
    """Raise KinrecError, ending in `advice`, if `required_bytes` exceeds the available memory."""
    if required_bytes > MIN_CHECKED_BYTES and required_bytes > (available_bytes := get_available_memory()):
        raise KinrecError(
            f"{job_description} needs about {format_gigabytes(required_bytes)} of memory, "
            f"but {format_gigabytes(available_bytes)} is free. {advice}"
        )


def check_limit(count: int, limit: int, location: str, unit: str, advice: str = "") -> None:
    """Raise KinrecError if `count` exceeds `limit`. `location` names the input, and `unit` what is counted."""
    if count > limit:
        raise KinrecError(f"{location}: {count:,} {unit}, but the limit is {limit:,}. {advice}".strip())


def format_gigabytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.{1 if byte_count >= 1e9 else 2}f} GB"
