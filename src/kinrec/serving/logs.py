"""The server's log: a JSON object on each line of standard error.

A line is dropped if writing it would block, so a pipe that nobody reads cannot stop the server.
"""

import json
import logging
import os
import select
import stat
import sys
import time
import traceback
from contextlib import suppress

from kinrec.persistence.identity import format_time

#: A writable pipe takes 4,096 bytes without blocking. The other half is left for the command's final error message.
MAX_WRITE_BYTES = 2048
MAX_MESSAGE_LENGTH = 1000
MAX_TRACEBACK_FRAMES = 10


def configure_logs() -> None:
    """Log uvicorn's messages as JSON in this process, and kinrec's unless the application has its own handlers."""
    uvicorn_logger, kinrec_logger = logging.getLogger("uvicorn"), logging.getLogger("kinrec")
    uvicorn_logger.handlers, uvicorn_logger.propagate = [JsonLogHandler()], False
    if not kinrec_logger.hasHandlers():
        kinrec_logger.addHandler(JsonLogHandler())


def log_event(event: str, level: str = "info", **fields: object) -> None:
    """Log a line at once. `fields` must contain no id of a user or an item."""
    write_lines([format_line(time.time(), event, level, fields)])


def format_line(unix_time: float, event: str, level: str, fields: dict[str, object]) -> str:
    return json.dumps({"time": format_time(unix_time, "milliseconds"), "level": level, "event": event, **fields}) + "\n"


def write_lines(lines: list[str]) -> int:
    """Write ASCII `lines`, and return how many were dropped. Each write has whole lines, as workers interleave."""
    start = 0
    with suppress(OSError, ValueError):  # The stream or its reader is closed.
        while start < len(lines) and sys.__stderr__ and _is_writable(descriptor := sys.__stderr__.fileno()):
            text, end = lines[start], start + 1
            while end < len(lines) and len(text) + len(lines[end]) <= MAX_WRITE_BYTES:
                text, end = text + lines[end], end + 1
            os.write(descriptor, text.encode())
            start = end
    return len(lines) - start


def _is_writable(descriptor: int) -> bool:
    if sys.platform == "win32":  # Nothing tells whether a pipe is full there.
        return not stat.S_ISFIFO(os.fstat(descriptor).st_mode)
    return bool(select.select([], [descriptor], [], 0)[1])


class JsonLogHandler(logging.Handler):
    """Logs an exception's type and frames, but not its message, which can contain an id."""

    def emit(self, record: logging.LogRecord) -> None:
        fields = {"message": record.getMessage().strip()[:MAX_MESSAGE_LENGTH]}
        if record.exc_info and (error := record.exc_info[1]):
            frames = traceback.extract_tb(error.__traceback__, -MAX_TRACEBACK_FRAMES)
            locations = "".join(f"\n  {frame.filename}:{frame.lineno} in {frame.name}" for frame in frames)
            fields["exception"] = f"Traceback (most recent call last):{locations}\n{type(error).__qualname__}"
        log_event("message", record.levelname.lower(), **fields)
