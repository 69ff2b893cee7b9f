"""Memory limits of Linux control groups, versions 1 and 2. psutil reports only the host's memory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROC_DIRECTORY = Path("/proc/self")
#: The file with a cgroup's limit, in versions 2 and 1.
LIMIT_FILE_NAMES = ("memory.max", "memory.limit_in_bytes")
#: The keys of memory.stat, in versions 2 and 1, that count memory which the kernel cannot reclaim like the page cache.
USAGE_KEYS = ("anon", "shmem", "total_rss", "total_shmem")


def get_cgroup_available_memory(process_bytes: int) -> list[int]:
    """Return the free bytes under each memory limit of this process's cgroup and its ancestors.

    Args:
        process_bytes: This process's resident size, taken as the usage of a cgroup that reports none.
    """
    available_bytes = []
    for directory in _find_cgroup_directories():
        statistics: dict[str, int] = {}
        with suppress(OSError):
            lines = (directory / "memory.stat").read_text().splitlines()
            statistics = {key: int(value) for key, value in map(str.split, lines)}
        used_bytes = sum(statistics.get(key, 0) for key in USAGE_KEYS) or process_bytes
        # Version 1 also reports the lowest limit of the ancestors, which a container cannot see.
        if "hierarchical_memory_limit" in statistics:
            available_bytes.append(statistics["hierarchical_memory_limit"] - used_bytes)
        for file_name in LIMIT_FILE_NAMES:
            with suppress(OSError, ValueError):  # The other version's file is absent, and "max" means no limit.
                available_bytes.append(int((directory / file_name).read_text()) - used_bytes)
    return available_bytes


def _find_cgroup_directories() -> Iterator[Path]:
    """Yield the directory of this process's memory cgroup, then those of its ancestors up to the mount point."""
    cgroup_paths = {}
    for line in _read_process_file("cgroup"):
        _, controllers, cgroup_path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(cgroup_path)
    for line in _read_process_file("mountinfo"):
        fields = line.split(" ")
        mount_root, mount_point, file_system, options = fields[3], fields[4], fields[-3], fields[-1]
        if file_system in cgroup_paths and (file_system == "cgroup2" or "memory" in options.split(",")):
            # In a container, the mount's root is the container's own cgroup.
            path = cgroup_paths[file_system]
            relative_path = path.relative_to(mount_root) if path.is_relative_to(mount_root) else PurePosixPath()
            yield from (Path(mount_point, ancestor) for ancestor in (relative_path, *relative_path.parents))


def _read_process_file(name: str) -> list[str]:
    return [line for line in (PROC_DIRECTORY / name).read_text(errors="surrogateescape").split("\n") if line]
