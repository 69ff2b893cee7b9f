"""Admission control: bounds on queued queries and on the memory of request bodies. Excess load gets status 503."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kinrec.serving.errors import handle_exception
from kinrec.serving.protocol import DisconnectCheck, get_disconnect_check

#: Queries that run at a time, in addition to the batcher's. More would only use more memory.
QUERY_THREADS = 4
MAX_QUEUED_QUERIES = 128
QUEUE_TIMEOUT_SECONDS = 10.0
MAX_BODY_BYTES = 4_000_000
#: The total size of the bodies that are being received, are waiting, or are being processed.
MAX_BUFFERED_BYTES = 16 * MAX_BODY_BYTES
#: The total size of the bodies that are being processed. Parsed JSON takes about 30 times the size of its text.
MAX_PARSED_BYTES = MAX_BODY_BYTES + 500_000
#: nginx's status code for a request that its client abandoned. It appears only in the metrics.
CLIENT_CLOSED_REQUEST = 499

Result = TypeVar("Result")


def check_connected(is_disconnected: DisconnectCheck) -> None:
    """Stop the work on a request whose client has disconnected."""
    if is_disconnected():
        raise HTTPException(CLIENT_CLOSED_REQUEST, "The client has disconnected.")


def _build_overload_error() -> HTTPException:
    return HTTPException(503, "The server is overloaded. Retry later.", {"retry-after": "1"})


class QueryExecutor:
    """A thread pool with a bounded queue. A query that is abandoned or times out in the queue is never started."""

    def __init__(self, thread_count: int = QUERY_THREADS) -> None:
        self._thread_pool = ThreadPoolExecutor(thread_count)
        self._thread_count, self._pending_count = thread_count, 0

    async def run(self, query: Callable[[], Result], is_disconnected: DisconnectCheck) -> Result:
        if self._pending_count >= self._thread_count + MAX_QUEUED_QUERIES:
            raise _build_overload_error()

        def run_unless_abandoned() -> Result:
            check_connected(is_disconnected)
            return query()

        future = self._thread_pool.submit(run_unless_abandoned)
        timer = asyncio.get_running_loop().call_later(QUEUE_TIMEOUT_SECONDS, future.cancel)  # No effect once started.
        self._pending_count += 1
        try:
            await asyncio.wait([result := asyncio.wrap_future(future)])
        finally:
            self._pending_count -= 1
            timer.cancel()
        if result.cancelled():
            raise _build_overload_error()
        return result.result()


class BodyLimitMiddleware:
    """Buffers a POST's body, and passes it on for parsing only when the memory budget allows.

    A body counts against the budgets only for the bytes that have arrived, so a stalled upload blocks nobody.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._buffered_bytes = self._parsed_bytes = 0
        self._budget_released = asyncio.Condition()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        request, body = Request(scope, receive), bytearray()
        try:
            await self._receive_body(request, body)
            await self._process_body(scope, body, send)
        except HTTPException as error:
            await (await handle_exception(request, error))(scope, receive, send)
        finally:
            self._buffered_bytes -= len(body)

    async def _receive_body(self, request: Request, body: bytearray) -> None:
        _check_body_size(int(Headers(scope=request.scope).get("content-length", 0)))
        try:
            async for chunk in request.stream():
                body += chunk
                self._buffered_bytes += len(chunk)
                _check_body_size(len(body))
                if self._buffered_bytes > MAX_BUFFERED_BYTES:
                    raise _build_overload_error()
        except ClientDisconnect:
            check_connected(lambda: True)

    async def _process_body(self, scope: Scope, body: bytearray, send: Send) -> None:
        async def receive_buffered_body() -> Message:
            return {"type": "http.request", "body": bytes(body)}

        try:
            async with asyncio.timeout(QUEUE_TIMEOUT_SECONDS), self._budget_released:
                await self._budget_released.wait_for(lambda: self._parsed_bytes + len(body) <= MAX_PARSED_BYTES)
        except TimeoutError:
            raise _build_overload_error() from None
        check_connected(get_disconnect_check(scope))
        self._parsed_bytes += len(body)
        try:
            await self._app(scope, receive_buffered_body, send)
        finally:
            self._parsed_bytes -= len(body)
            async with self._budget_released:
                self._budget_released.notify_all()


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is larger than the limit of {MAX_BODY_BYTES:,} bytes.")
