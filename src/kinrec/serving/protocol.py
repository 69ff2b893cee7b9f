"""uvicorn's HTTP protocol with the connection-level limits that it lacks: header size, timeouts, connection count."""

import asyncio
import sys
from collections.abc import Callable
from functools import cache
from typing import TypeAlias, cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from kinrec.serving.errors import build_error_response

#: For the request line and the headers together. httptools cannot parse a longer URL.
MAX_HEADER_BYTES = 65_535
#: How long the server waits for a client to send its headers or more of its body, or to read more of a response.
CLIENT_TIMEOUT_SECONDS = 10.0
#: A body that arrives more slowly times out, so a trickle of bytes cannot hold a connection open.
MIN_BODY_BYTES_PER_SECOND = 10_000
#: The delay from an expired timeout to its second check, in which the event loop reads what has arrived.
TIMEOUT_RECHECK_SECONDS = 0.01
MAX_CONNECTIONS = 2048
MAX_PIPELINED_REQUESTS = 1024
#: File descriptors that connections leave free, for the store, folds, model reloads and the next connection.
RESERVED_FILE_DESCRIPTORS = 96
DISCONNECT_CHECK_KEY = "kinrec.is_disconnected"

#: Returns whether a request's client has disconnected. It can be called from any thread.
DisconnectCheck: TypeAlias = Callable[[], bool]


def get_disconnect_check(scope: Scope) -> DisconnectCheck:
    is_disconnected: DisconnectCheck = scope[DISCONNECT_CHECK_KEY]
    return is_disconnected


class ResponseWriter:
    """The transport of a connection's responses. uvicorn writes the headers and the body apart, and this joins them."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop, self._chunks = transport, loop, list[bytes]()
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if not self._chunks:  # An incomplete response, such as 100 Continue, is sent in the next iteration of the loop.
            self._loop.call_soon(self.flush)
        self._chunks.append(data)

    def flush(self) -> None:
        chunks, self._chunks = self._chunks, []
        if chunks and not self.is_closing():
            self._transport.write(b"".join(chunks))

    def close(self) -> None:
        self.flush()
        self._transport.close()


class LimitedHttpProtocol(HttpToolsProtocol):
    """One connection. It has a single timer, so that the limits add almost nothing to the cost of a request."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._writer = ResponseWriter(transport, self.loop)
        #: The bytes that the parser may still buffer. Chunk extensions and trailers count like headers.
        self._remaining_header_bytes = MAX_HEADER_BYTES
        self._is_rejected, self._unsent_bytes = False, 0
        self._timeout_at: float = self.loop.time() + CLIENT_TIMEOUT_SECONDS
        self._timer = self.loop.call_at(self._timeout_at, self._check_timeout)
        if len(self.connections) > _get_connection_limit():
            self._evict_connection()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        while data and not self._is_rejected and not self.transport.is_closing():
            chunk, data = data[: self._remaining_header_bytes], data[self._remaining_header_bytes :]
            self._remaining_header_bytes -= len(chunk)
            super().data_received(chunk)
            if len(self.pipeline) > MAX_PIPELINED_REQUESTS:
                self.transport.abort()
            elif not self._remaining_header_bytes:
                self._reject_oversized_headers()

    def on_headers_complete(self) -> None:
        self._remaining_header_bytes = MAX_HEADER_BYTES
        self._reset_timeout()
        self.scope[DISCONNECT_CHECK_KEY] = self.transport.is_closing  # type: ignore[literal-required]
        super().on_headers_complete()
        self.cycle.transport = cast(asyncio.Transport, self._writer)

    def on_body(self, body: bytes) -> None:
        self._remaining_header_bytes = MAX_HEADER_BYTES
        if not self.cycle.response_complete:  # The body of a rejected request is discarded only until the timeout.
            extended_timeout_at = self._timeout_at + len(body) / MIN_BODY_BYTES_PER_SECOND
            self._timeout_at = min(extended_timeout_at, self.loop.time() + CLIENT_TIMEOUT_SECONDS)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._remaining_header_bytes = MAX_HEADER_BYTES
        super().on_message_complete()
        if not self.pipeline:  # A large body pauses reading, which would hide a disconnect until the response.
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        self._writer.flush()
        self._reset_timeout()
        super().on_response_complete()

    @property
    def _is_processing(self) -> bool:
        """Whether the client is waiting for the server, rather than the server for the client."""
        cycle = self.cycle
        has_request = bool(self.pipeline) or (cycle is not None and not cycle.more_body and not cycle.response_complete)
        return has_request and not self.flow.write_paused

    def _reset_timeout(self) -> None:
        self._timeout_at = self.loop.time() + CLIENT_TIMEOUT_SECONDS

    def _check_timeout(self, is_recheck: bool = False) -> None:
        previous_unsent_bytes, self._unsent_bytes = self._unsent_bytes, self.transport.get_write_buffer_size()
        if self._is_processing or self._unsent_bytes != previous_unsent_bytes:
            self._reset_timeout()
        if self.loop.time() < self._timeout_at:
            self._timer = self.loop.call_at(self._timeout_at, self._check_timeout)
        elif is_recheck:
            self.transport.abort()
        else:  # If this process was stalled, a request that came in time can still be unread.
            self._timer = self.loop.call_later(TIMEOUT_RECHECK_SECONDS, self._check_timeout, True)

    def _evict_connection(self) -> None:
        """Close the connection that is closest to its timeout: this new one, if all others are being processed."""
        waiting_connections = [
            connection
            for connection in self.connections
            if isinstance(connection, LimitedHttpProtocol) and not connection._is_processing
        ]
        evicted_connection = min(waiting_connections, key=lambda connection: connection._timeout_at)
        self.connections.discard(evicted_connection)
        evicted_connection.transport.abort()

    def _reject_oversized_headers(self) -> None:
        """Respond with 431, then discard input until the client closes. Closing first would lose the response."""
        self._is_rejected = True
        if self.cycle is not None and not self.cycle.response_complete:
            self.transport.abort()
            return
        message = f"The URL and headers exceed {MAX_HEADER_BYTES:,} bytes. Send long filters in the body of a POST."
        response = build_error_response(431, [(["header"], message)], {"connection": "close"})
        headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
        self.transport.write(STATUS_LINE[response.status_code] + headers + b"\r\n" + response.body)
        self.transport.write_eof()


@cache
def _get_connection_limit() -> int:
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptor_limit == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return min(MAX_CONNECTIONS, max(descriptor_limit - RESERVED_FILE_DESCRIPTORS, descriptor_limit // 2))
