"""Reloading the served model when its files change."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from kinrec.api.recommender import Recommender
from kinrec.utils.errors import KinrecError, ModelFileError
from kinrec.utils.files import FileSignature, get_file_signature
from kinrec.utils.limits import release_memory

POLL_INTERVAL_SECONDS = 0.25
#: After a failed load, the wait is this many times the load's duration, so that retries leave the CPU to queries.
RETRY_DELAY_FACTOR = 4
MIN_RETRY_DELAY_SECONDS = 1.0

Loaded = TypeVar("Loaded")
logger = logging.getLogger("kinrec")


@dataclass(frozen=True)
class LoadedModel:
    model: Recommender
    path: Path
    #: That of `path` just before it was read.
    signature: FileSignature | None
    #: In Unix time.
    loaded_at: float

    @property
    def is_stale(self) -> bool:
        """Whether the file has changed since: it is being reloaded, or it cannot be loaded."""
        return get_file_signature(self.path) != self.signature


class Watcher(Generic[Loaded]):
    """Holds the latest result of `load` in `current`, and calls `load` again when `get_signature()` changes."""

    def __init__(self, get_signature: Callable[[], object], load: Callable[[], Loaded]) -> None:
        self._get_signature, self._load = get_signature, load
        self._loaded_signature = get_signature()
        self.current = load()
        #: Why the latest reload failed; None if it succeeded.
        self.error_message: str | None = None

    @contextmanager
    def watch_in_background(self, stale_timeout: float, stop_server: Callable[[], object]) -> Iterator[None]:
        """Reload on a thread while the block runs. A failed reload is retried, and `current` stays as it is.

        Once reloads have failed for `stale_timeout` seconds, `stop_server` is called to end the block, which then
        raises ModelFileError: the previous model may still hold users that the file has forgotten.
        """
        is_stopped, is_timed_out = threading.Event(), threading.Event()

        def run_thread() -> None:
            try:
                self._poll_until_timeout(is_stopped, stale_timeout)
            finally:  # Also after an unexpected error, since nothing would follow the file any more.
                if not is_stopped.is_set():
                    is_timed_out.set()
                    stop_server()

        threading.Thread(target=run_thread, daemon=True).start()
        try:
            yield
        finally:
            is_stopped.set()
        if is_timed_out.is_set():
            raise ModelFileError(
                f"The server stopped because it could not reload its model within the stale timeout of "
                f"{stale_timeout:g} s. {self.error_message or ''}".strip()
            )

    def _poll_until_timeout(self, is_stopped: threading.Event, stale_timeout: float) -> None:
        signature, retry_at, timeout_at = self._loaded_signature, 0.0, 0.0
        while not is_stopped.wait(POLL_INTERVAL_SECONDS):
            previous_signature, signature = signature, self._get_signature()
            if signature != previous_signature:  # A file that is still being copied keeps changing.
                retry_at = 0.0
            elif (signature != self._loaded_signature or self.error_message) and time.monotonic() >= retry_at:
                start_time = time.monotonic()
                if self.error_message is None:
                    timeout_at = start_time + stale_timeout
                if not self._reload(signature):
                    if (now := time.monotonic()) >= timeout_at:
                        return
                    retry_delay = max(MIN_RETRY_DELAY_SECONDS, RETRY_DELAY_FACTOR * (now - start_time))
                    retry_at = min(now + retry_delay, timeout_at)

    def _reload(self, signature: object) -> bool:
        """Return whether the load succeeded."""
        try:
            self.current = self._load()
        except Exception as error:  # Whatever the cause, it may be temporary.
            message = str(error) if isinstance(error, KinrecError) else repr(error)
            if message != self.error_message:
                logger.warning("Reloading failed and will be retried. The previous model is still served. %s", message)
            self.error_message = message
            return False
        self._loaded_signature, self.error_message = signature, None
        release_memory()
        return True
