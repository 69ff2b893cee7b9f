"""Resolving a path to files: a single file, a directory, a glob pattern, or a member of an archive."""

import glob
import os
from itertools import takewhile
from pathlib import Path, PurePath

PARQUET_SUFFIXES = (".parquet", ".pq")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")


def expand_path(name: str | os.PathLike[str]) -> Path:
    """Expand a leading ~. `Path.expanduser` would raise on a file name such as ~$orders.csv."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def find_containing_file(path: Path) -> Path | None:
    """Return the file or pipe at `path`, or the file that contains it, as shop.xlsx contains shop.xlsx/Orders."""
    nearest = next((ancestor for ancestor in (path, *path.parents) if os.path.exists(ancestor)), None)  # noqa: PTH110
    return None if nearest is None or nearest.is_dir() else nearest


def list_files(path: Path) -> list[Path]:
    """Return the files that `path` denotes. A directory denotes all the Parquet files below it."""
    if file := find_containing_file(path):
        return [file]
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on long text
        files = (file for file in path.rglob("*") if file.suffix.lower() in PARQUET_SUFFIXES and file.is_file())
        return sorted(file for file in files if not is_hidden(file.relative_to(path)))
    root = Path(*takewhile(lambda name: not glob.has_magic(name), path.parts))
    matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 - Path.glob takes no absolute pattern
    visible = (match for match in matches if match.exists() and not _is_metadata(match.relative_to(root)))
    return sorted({file for match in visible for file in list_files(match)})


def is_hidden(path: PurePath) -> bool:
    """Return whether `path` is a dot file or metadata, or is below one."""
    return _is_metadata(path) or any(name.startswith(".") for name in path.parts)


def _is_metadata(path: PurePath) -> bool:
    """Spark and macOS write metadata beside the data, such as _SUCCESS and __MACOSX."""
    return any(name.startswith("_") for name in path.parts)
