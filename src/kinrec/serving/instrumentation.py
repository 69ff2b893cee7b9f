"""The outermost middleware: it names the served model in each response, and counts and logs each request."""

import asyncio
import time
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.serving import logs, metrics
from kinrec.serving.hot_reload import LoadedModel

#: Requests are logged in batches, since each write gives the GIL to a query thread. uvicorn's shutdown takes longer.
LOG_FLUSH_SECONDS = 0.05


class InstrumentationMiddleware:
    """It records a request's route template, never its path or query string, which contain ids."""

    def __init__(self, app: ASGIApp, get_model: Callable[[], LoadedModel], log_requests: bool) -> None:
        self._app, self._get_model, self._log_requests = app, get_model, log_requests
        #: The headers of the model that was loaded at `_loaded_at`. A reference to it would keep it in memory.
        self._model_headers: list[tuple[bytes, bytes]] = []
        self._loaded_at: float | None = None
        self._model_id = ""
        self._pending_lines: list[str] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time, status_code = time.perf_counter(), 500
        self._refresh_model_headers()
        model_id, model_headers = self._model_id, self._model_headers

        async def send_with_model_headers(message: Message) -> None:
            nonlocal status_code
            if message["type"] == "http.response.start":
                status_code, message["headers"] = message["status"], [*message["headers"], *model_headers]
            await send(message)

        try:
            await self._app(scope, receive, send_with_model_headers)
        finally:
            seconds = time.perf_counter() - start_time
            is_routed = "route" in scope and status_code != 405
            route = f"{scope['method']} {scope['route'].path_format}" if is_routed else "other"
            metrics.record_request(route, status_code, seconds)
            if self._log_requests:
                self._log_request(route, status_code, seconds, model_id)

    def _refresh_model_headers(self) -> None:
        if (loaded := self._get_model()).loaded_at != self._loaded_at:
            snapshot = loaded.model.snapshot
            self._model_id, self._model_headers = snapshot.identity.id, _build_model_headers(snapshot)
            self._loaded_at = loaded.loaded_at

    def _log_request(self, route: str, status_code: int, seconds: float, model_id: str) -> None:
        if not self._pending_lines:
            asyncio.get_running_loop().call_later(LOG_FLUSH_SECONDS, self._flush_lines)
        fields = {"route": route, "status": status_code, "duration_ms": round(1000 * seconds, 2), "model_id": model_id}
        level = "error" if status_code >= 500 else "info"
        self._pending_lines.append(logs.format_line(time.time(), "request", level, fields))

    def _flush_lines(self) -> None:
        lines, self._pending_lines = self._pending_lines, []
        metrics.DROPPED_LOG_LINES.labels("request").inc(logs.write_lines(lines))


def _build_model_headers(snapshot: ModelSnapshot) -> list[tuple[bytes, bytes]]:
    values = {
        b"kinrec-model-id": snapshot.identity.id,
        b"kinrec-model-fitted-at": snapshot.identity.fitted_at,
        b"kinrec-model-data-range": "/".join(map(str, snapshot.data_range or ())),
    }
    return [(name, value.encode()) for name, value in values.items() if value]
