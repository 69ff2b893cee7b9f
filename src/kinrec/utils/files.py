"""Atomic, durable and private file writes: a failed write leaves the previous file intact."""

import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from kinrec.utils.errors import KinrecError
from kinrec.utils.paths import list_files

#: Models, recommendations and exports reveal users' histories, so only the owner can read new ones.
PRIVATE_FILE_MODE, PRIVATE_DIRECTORY_MODE = 0o600, 0o700
#: The size of the test write that detects a full disk.
PROBE_BYTES = 65_536

FileSignature: TypeAlias = tuple[int, ...]

#: The temporary directories of the writes in progress.
_temporary_directories: set[Path] = set()


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise KinrecError if `path` cannot be written or is a file of `inputs`. Call it before any expensive work."""
    with create_temporary_directory(path):
        pass
    if path.exists() and any(path.samefile(file) for input_path in inputs for file in list_files(input_path)):
        raise KinrecError(f"Cannot write {path}: it is one of the inputs.")


def check_new_directory(directory: Path) -> None:
    """Raise KinrecError unless `directory` is absent or empty, so that old and new files are never mixed."""
    with _convert_os_errors(directory):
        if _check_exists(directory) and not (directory.is_dir() and not any(directory.iterdir())):
            raise KinrecError(f"{directory} exists already. Specify a new or empty directory.")


def get_file_signature(path: Path) -> FileSignature | None:
    """Return a value that changes when `path` is rewritten, replaced or relinked; None if it cannot be accessed."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_same_version(first: FileSignature | None, second: FileSignature | None) -> bool:
    """Compare only the sizes and modification times, which unlike the rest are equal on every machine of a mount."""
    return first is not None and second is not None and first[2:4] == second[2:4]


def make_directory(directory: Path) -> Path:
    """Create `directory` with mode 0700 unless it exists, check that it is writable, and return it."""
    with _convert_os_errors(directory):
        if not _check_exists(directory):
            directory.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
            _sync_directory(directory.parent)
        tempfile.TemporaryFile(dir=directory).close()
    return directory


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as file:
        file.write(text.encode(errors="backslashreplace"))


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` as in `replace_atomically`."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        yield file


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block has completed and the data is on disk.

    A new file gets mode 0600. A replaced file keeps its permissions and owner. Other files that the caller creates
    beside the temporary path are removed.
    """
    with create_temporary_directory(path) as directory:
        target_path, temporary_path = path.resolve(), directory / "output"
        temporary_path.touch()
        yield temporary_path
        _finalize_file(temporary_path, target_path)
        temporary_path.replace(target_path)
        _sync_directory(target_path.parent)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory that becomes `path`, which must be absent or empty, once the block has completed."""
    check_new_directory(path)
    with create_temporary_directory(path, is_file=False) as directory:
        target_path, temporary_path = path.resolve(), directory / "output"
        temporary_path.mkdir(PRIVATE_DIRECTORY_MODE)
        yield temporary_path
        for file_path in temporary_path.iterdir():
            _finalize_file(file_path, target_path / file_path.name)
        if target_path.exists():
            copy_permissions(target_path, temporary_path)
            target_path.rmdir()  # Windows cannot rename onto a directory.
        _sync_directory(temporary_path)
        temporary_path.replace(target_path)
        _sync_directory(target_path.parent)


def remove_temporary_directories() -> None:
    """Clean up the writes in progress, in a process that must exit without unwinding its stack."""
    for directory in list(_temporary_directories):
        shutil.rmtree(directory, ignore_errors=True)


def remove_abandoned_writes(path: Path) -> None:
    """Remove what killed writers of `path` have left. No other process may be writing it."""
    for directory in set(path.resolve().parent.glob(f"{_get_temporary_prefix(path)}*.tmp")) - _temporary_directories:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def create_temporary_directory(path: Path, *, is_file: bool = True) -> Iterator[Path]:
    """Yield a private directory on the file system of `path`, after checking that `path` can be replaced."""
    with _convert_os_errors(path):
        if _check_exists(path):
            if is_file and not path.is_file():
                raise KinrecError(f"Cannot write {path}: it is not a regular file.")
            if not os.access(path, os.W_OK):
                raise KinrecError(f"Cannot write {path}: it is read-only.")
        if not (parent := path.resolve().parent).is_dir():
            raise KinrecError(f"Cannot write {path}: the directory {parent} does not exist.")
        _temporary_directories.add(directory := Path(tempfile.mkdtemp(".tmp", _get_temporary_prefix(path), parent)))
        try:
            yield directory
        except Exception:
            # Polars reports a full disk as "Invalid thrift". A test write raises the OSError with the real cause.
            (directory / "probe").write_bytes(bytes(PROBE_BYTES))
            raise
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            _temporary_directories.discard(directory)


def _get_temporary_prefix(path: Path) -> str:
    return f".kinrec-{zlib.crc32(os.fsencode(path.resolve().name)):08x}-"


@contextmanager
def _convert_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KinrecError(f"Cannot write {path}: {error.strerror or error}.") from error


def _check_exists(path: Path) -> bool:
    """Unlike `Path.exists`, raise OSError for a symbolic link loop."""
    try:
        path.stat()
    except FileNotFoundError:
        return False
    return True


def _finalize_file(temporary_path: Path, target_path: Path) -> None:
    """Give `temporary_path` the permissions that it will need as `target_path`, and flush it to disk."""
    with temporary_path.open("r+b") as file:
        if target_path.exists():
            copy_permissions(target_path, temporary_path)
        else:
            temporary_path.chmod(PRIVATE_FILE_MODE)
        os.fsync(file.fileno())


def copy_permissions(source_path: Path, destination_path: Path) -> None:
    """Copy the mode, the access control list and, as far as this process is allowed to, the group and the owner."""
    shutil.copystat(source_path, destination_path)
    os.utime(destination_path)  # copystat also copies the modification time.
    if sys.platform != "win32":
        status = source_path.stat()
        with suppress(OSError):
            os.chown(destination_path, -1, status.st_gid)
            os.chown(destination_path, status.st_uid, -1)  # Only root can change the owner.
        if destination_path.stat().st_gid != status.st_gid:  # Another group must not inherit the access.
            destination_path.chmod(status.st_mode & ~0o070 | (status.st_mode & 0o007) << 3)


def _sync_directory(directory: Path) -> None:
    """Make a rename in `directory` survive a power loss. Windows and some network file systems do not support it."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
