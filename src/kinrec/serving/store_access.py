"""Opening a server's store, and reading it within a timeout, so that lists are served while it is down."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Literal, TypeVar

from kinrec.serving.config import ServerConfig
from kinrec.serving.logs import log_event
from kinrec.serving.store import EventStore, StoreError

READ_TIMEOUT_SECONDS = 2.0
#: One for each thread that runs queries, and one for health checks.
READ_THREADS = 6

Result = TypeVar("Result")


def open_store(config: ServerConfig) -> EventStore | None:
    """Return None if the store is the default one, and cannot be created because its directory is read-only."""
    path = Path(str(config.store_url.database))
    if config.store is None and not path.exists() and not os.access(path.parent, os.W_OK):
        return None
    return EventStore(config.store_url)


class StoreReader:
    def __init__(self, store: EventStore | None) -> None:
        self.store = store
        self._is_failing = False
        self._thread_pool = ThreadPoolExecutor(READ_THREADS)
        self._overdue_read: Future[Any] | None = None

    def read_status(self) -> Literal["ok", "unavailable", "none"]:
        return "none" if self.store is None else "ok" if self.run(EventStore.read_head) else "unavailable"

    def run(self, read: Callable[[EventStore], Result]) -> Result | None:
        """Return `read(store)`, or None if there is no store, it fails, or this or an earlier read is overdue."""
        if self.store is None or (self._overdue_read and not self._overdue_read.done()):
            return None
        try:
            # A SQLite reader never waits for a writer, so it is spared the switch of threads.
            result = read(self.store) if self.store.is_sqlite else self._run_with_timeout(read, self.store)
        except StoreError as error:
            if not self._is_failing:
                log_event("store_unavailable", "warning", message=str(error))
            self._is_failing = True
            return None
        if self._is_failing:
            log_event("store_available")
        self._is_failing = False
        return result

    def _run_with_timeout(self, read: Callable[[EventStore], Result], store: EventStore) -> Result:
        future = self._thread_pool.submit(read, store)
        if wait([future], READ_TIMEOUT_SECONDS).not_done:
            self._overdue_read = future
            raise StoreError(f"The store {store.location} did not respond in {READ_TIMEOUT_SECONDS:g} s.")
        return future.result()
