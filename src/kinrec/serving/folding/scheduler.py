"""Deciding when to fold."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from kinrec.api.previous_model import get_previous_path
from kinrec.serving.config import ServerConfig
from kinrec.serving.folding.process import FoldProcess, FoldRequest
from kinrec.serving.folding.succession import FileState, ModelSuccession
from kinrec.serving.logs import MAX_MESSAGE_LENGTH, log_event
from kinrec.serving.metrics import record_fold
from kinrec.serving.store import EventStore, StoreError
from kinrec.utils.files import get_file_signature

POLL_INTERVAL_SECONDS = 0.25
#: The pause after a fold is this many times its CPU time, so that folds use at most a third of one core.
PAUSE_FACTOR = 2
MIN_RETRY_DELAY_SECONDS = 1.0


@contextmanager
def fold_in_background(
    config: ServerConfig, succession: ModelSuccession, set_failed: Callable[[bool], object]
) -> Iterator[None]:
    """Schedule folds on a thread while the block runs. `set_failed` is called when they start or cease to fail."""
    if succession.store is None:
        yield
        return
    scheduler = _FoldScheduler(config, succession.store, succession, set_failed)
    threading.Thread(target=scheduler.poll_until_stopped, daemon=True).start()
    try:
        yield
    finally:
        scheduler.stop()


class _FoldScheduler:
    """Folds every `update_interval` seconds, and at once for a new model, a deletion, or a new item or attribute."""

    def __init__(
        self, config: ServerConfig, store: EventStore, succession: ModelSuccession, set_failed: Callable[[bool], object]
    ) -> None:
        self._config, self._store, self._succession, self._set_failed = config, store, succession, set_failed
        self._process, self._is_stopped = FoldProcess(), threading.Event()
        self._error_message: str | None = None
        #: Item changes up to here need no fold of their own, since the workers apply them to every request.
        self._checked_item_position = 0
        self._last_fold_time, self._last_cpu_seconds = time.monotonic(), 0.0

    def stop(self) -> None:
        self._is_stopped.set()
        self._process.stop()

    def poll_until_stopped(self) -> None:
        pause = 0.0
        while not self._is_stopped.wait(max(pause, POLL_INTERVAL_SECONDS)):
            state, pause = self._succession.file_state, 0.0
            with suppress(StoreError):  # The workers report it.
                # A changed file is loaded first, so that the server sees every model and each fold.
                if state and get_file_signature(self._succession.path) == state.signature and self._is_due(state):
                    pause = self._run_fold(state)

    def _is_due(self, state: FileState) -> bool:
        head = self._store.read_head()
        state.is_new_model &= head.position > 0 or state.has_deletions_to_write
        if state.is_new_model or self._error_message or head.deletion_position > state.watermark:
            return True
        if head.item_position > (start := max(state.watermark, self._checked_item_position)):
            if not all(map(self._succession.is_known_item, self._store.read_items(start, head.item_position))):
                return True
            self._checked_item_position = head.item_position
        is_interval_over = time.monotonic() - self._last_fold_time >= self._config.update_interval
        return is_interval_over and head.position > state.watermark

    def _run_fold(self, state: FileState) -> float:
        """Return the seconds to pause for."""
        path, start_time = self._succession.path, time.monotonic()
        store_url = self._config.store_url.render_as_string(hide_password=False)
        result = self._process.run_fold(FoldRequest(str(path), state.signature or (), store_url, state.is_new_model))
        if self._is_stopped.is_set():
            return 0
        state.previous_signature = get_file_signature(get_previous_path(path))  # A deletion rewrites that file.
        seconds = time.monotonic() - start_time
        if result.error_message != self._error_message:
            self._error_message = result.error_message
            self._set_failed(result.error_message is not None)
            if result.error_message:
                log_event("fold_failed", "error", message=result.error_message[:MAX_MESSAGE_LENGTH])
        if result.error_message:
            record_fold("failed")
            return max(MIN_RETRY_DELAY_SECONDS, PAUSE_FACTOR * seconds)
        if result.change_count:
            record_fold("succeeded")
            log_event("fold", model_id=state.model_id, change_count=result.change_count, seconds=round(seconds, 3))
        state.is_new_model, self._last_fold_time = False, start_time
        # One long fold, which compiled kernels or had a backlog, says nothing about the next.
        cpu_seconds, self._last_cpu_seconds = min(result.cpu_seconds, self._last_cpu_seconds), result.cpu_seconds
        return PAUSE_FACTOR * cpu_seconds
