"""The lock that serializes the writers of one model file, across threads and processes."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kinrec.utils.errors import KinrecError
from kinrec.utils.files import check_writable, remove_abandoned_writes
from kinrec.utils.keywords import reject_unknown_keywords
from kinrec.utils.paths import expand_path

#: The lock file is empty, and every account that can replace the model must be able to open it.
LOCK_FILE_MODE = 0o666
#: Keeps the lock file's name within the limit of file systems. Two models with a common prefix only share a lock.
MAX_NAME_LENGTH = 60


@reject_unknown_keywords
@contextmanager
def lock(path: str | os.PathLike[str]) -> Iterator[None]:
    """Hold the write lock of the model file `path`, after waiting for any other holder.

    `Recommender.save` takes it too, and it is reentrant. Hold it from `open` to `save`, so that concurrent updates all
    apply. Readers do not need it. The operating system releases it when its process dies.
    """
    from filelock import FileLock, Timeout

    check_writable(expand_path(path))  # filelock would create a missing directory.
    model_path = expand_path(path).resolve()
    lock_path = model_path.with_name(f".{model_path.name[:MAX_NAME_LENGTH]}.lock")
    file_lock = FileLock(lock_path, mode=LOCK_FILE_MODE, is_singleton=True)
    try:
        try:
            file_lock.acquire(blocking=False)
        except Timeout:
            logging.getLogger("kinrec").warning("Waiting for another writer of %s.", path)
            file_lock.acquire()
    except OSError as error:
        raise KinrecError(f"Cannot lock {path} with {lock_path}: {error.strerror or error}.") from error
    try:
        remove_abandoned_writes(model_path)  # They can hold users who are forgotten later.
        yield
    finally:
        if file_lock.lock_counter == 1:
            # Safe while the lock is held: filelock retries when it has locked an unlinked file.
            with suppress(OSError):
                lock_path.unlink()
        file_lock.release()
