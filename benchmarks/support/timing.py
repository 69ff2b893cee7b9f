"""Timers for Python calls and HTTP requests."""

import http.client
import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from statistics import median
from typing import TypeVar

Result = TypeVar("Result")


def time_call(function: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result of `function` and its duration in seconds."""
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time


def measure_median(function: Callable[[], object], repeat_count: int = 3) -> float:
    return median(time_call(function)[1] for _ in range(repeat_count))


@contextmanager
def connect_client(port: int) -> Iterator[Callable[..., None]]:
    """Yield a function that sends a request over one loopback connection, and expects status 200."""

    def send_request(path: str, body: object = None, method: str | None = None) -> None:
        """By default, a request with a `body` is a POST, and one without is a GET."""
        content, headers = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        connection.request(method or ("POST" if body else "GET"), path, content, headers)
        response = connection.getresponse()
        response_body = response.read()
        assert response.status == 200, response_body

    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        yield send_request
