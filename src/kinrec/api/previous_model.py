"""MODEL.previous, the model that the last fit or update replaced, and the rollback to it."""

import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kinrec.api.deletions import inherit_deletions, inherit_predecessor_deletions
from kinrec.api.locking import lock
from kinrec.kernels.runtime import resolve_thread_count
from kinrec.persistence.model_file import read_model_file, read_model_outline, write_model_file
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.utils.errors import KinrecError, ModelFileError
from kinrec.utils.files import copy_permissions, create_temporary_directory, remove_abandoned_writes
from kinrec.utils.forks import check_fork_safety
from kinrec.utils.keywords import reject_unknown_keywords
from kinrec.utils.paths import expand_path

#: The limit of common file systems.
MAX_NAME_BYTES = 255

#: Returns a model without some users or items, or the same object if it has none of them.
DeletionFunction = Callable[[ModelSnapshot], ModelSnapshot]


@reject_unknown_keywords
def rollback(path: str | os.PathLike[str]) -> str:
    """Restore the model that the last fit or update of the file `path` replaced, and return its id.

    Forgotten users and items stay forgotten, and a running server adds its stored events again. The two models change
    places, so a second rollback undoes the first.
    """
    check_fork_safety()
    model_path = expand_path(path)
    with lock(model_path):
        if not (previous_path := get_previous_path(model_path)).exists():
            raise KinrecError(f"There is no model to roll back to: {previous_path} does not exist.")
        snapshot = read_model_file(previous_path)
        try:
            log = read_model_outline(model_path).interactions.event_log
        except ModelFileError:  # A missing or damaged model is not worth keeping.
            write_model_file(snapshot, model_path)
            return snapshot.identity.id
        snapshot = inherit_deletions(snapshot, log, resolve_thread_count(None))
        with keep_as_previous(model_path):
            write_model_file(snapshot, model_path)
    return snapshot.identity.id


def get_previous_path(path: Path) -> Path:
    """It is beside the target of a symbolic link, which is the file that a save replaces."""
    target_path = path.resolve()
    if len(encoded_name := os.fsencode(name := f"{target_path.name}.previous")) > MAX_NAME_BYTES:
        name = f"{target_path.name[:40]}-{zlib.crc32(encoded_name):08x}.previous"
    return target_path.with_name(name)


@contextmanager
def keep_as_previous(path: Path, apply_deletions: DeletionFunction | None = None) -> Iterator[None]:
    """Keep the file `path`, which the block replaces by a rename, as the previous model. Hold its lock."""
    with create_temporary_directory(path) as directory:
        try:
            (kept_path := directory / "previous").hardlink_to(path.resolve())
        except OSError:  # The file system has no hard links, or the file belongs to another account.
            shutil.copyfile(path, kept_path)
            copy_permissions(path, kept_path)
        if apply_deletions:
            forget_in_file(kept_path, apply_deletions)
        yield
        if kept_path.exists():
            kept_path.replace(get_previous_path(path))
        else:
            get_previous_path(path).unlink(missing_ok=True)


def write_previous(snapshot: ModelSnapshot, path: Path) -> None:
    """Write `snapshot` as the previous model of `path`, with the permissions of that file. Hold its lock."""
    with create_temporary_directory(path) as directory:
        write_model_file(snapshot, directory / "previous")
        copy_permissions(path, directory / "previous")
        (directory / "previous").replace(get_previous_path(path))


def inherit_previous_deletions(snapshot: ModelSnapshot, path: Path, threads: int) -> ModelSnapshot:
    """Apply the deletions of the previous model of `path`, which a model that was swapped in by mv or cp lacks."""
    try:
        previous = read_model_outline(get_previous_path(path), memory_map=True)
    except ModelFileError:
        return snapshot
    return inherit_predecessor_deletions(snapshot, previous, threads)


def forget_in_file(path: Path, apply_deletions: DeletionFunction) -> None:
    """Apply deletions to the previous model at `path`, if there is one. If that is impossible, delete the file."""
    remove_abandoned_writes(path)
    if not path.exists():
        return
    try:
        snapshot = read_model_file(path)
        if (reduced_snapshot := apply_deletions(snapshot)) is not snapshot:
            write_model_file(reduced_snapshot, path)
    except KinrecError as error:
        logging.getLogger("kinrec").warning("The previous model is deleted, as it may hold forgotten users. %s", error)
        path.unlink()
