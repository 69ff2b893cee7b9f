"""Connecting to a Ray cluster, or starting one on this machine."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from kinrec.utils.errors import KinrecError, check_count, require_extra
from kinrec.utils.workers import LOCAL_WORKERS, Workers

PROBE_TIMEOUT_SECONDS = 3
#: Ray's gRPC server answers this immediately. Ray itself would retry a silent or wrong port for minutes.
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
#: Environment variables that Ray reads on import.
NO_TELEMETRY_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0"}
#: Despite its name, this binds a new cluster to loopback on every operating system.
LOOPBACK_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def connect_workers(cluster: str | None, threads: int | None, device: str = "cpu") -> Iterator[Workers]:
    """Yield the workers of `cluster`: None for this process, "local", "auto" or HOST:PORT.

    `threads` is for each task. An existing Ray connection is used, and left open.
    """
    if cluster is None:
        yield LOCAL_WORKERS
        return
    if cluster not in ("local", "auto"):
        _probe_address(cluster)
    for name, value in (NO_TELEMETRY_ENVIRONMENT | (LOOPBACK_ENVIRONMENT if cluster == "local" else {})).items():
        os.environ.setdefault(name, value)
    with require_extra("ray"):
        import ray

        from kinrec.training.cluster.ray_workers import RayWorkers

    threads, owns_connection = threads and check_count("threads", threads), not ray.is_initialized()
    try:
        if owns_connection:
            options = {"include_dashboard": False} if cluster == "local" else {}
            try:
                ray.init(cluster, logging_level=logging.ERROR, log_to_driver=False, **options)
            except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                raise KinrecError(f"Cannot join the Ray cluster {cluster!r}: {error}") from error
        yield RayWorkers(threads, use_gpu=device == "cuda")
    finally:
        if owns_connection:
            ray.shutdown()


def _probe_address(address: str) -> None:
    advice = "Set cluster to local, auto, or the HOST:PORT that `ray start --head` prints."
    try:
        url = urlsplit(f"//{address}")
        if not (url.hostname and url.port) or url.path:
            raise ValueError("expected HOST:PORT")
        with socket.create_connection((url.hostname, url.port), PROBE_TIMEOUT_SECONDS) as connection:
            connection.sendall(HTTP2_PREFACE)
            if connection.recv(4) == b"HTTP":
                raise ValueError("it is an HTTP server, such as Ray's dashboard")
    except (OSError, ValueError) as error:
        raise KinrecError(f"Cannot reach the cluster {address!r}: {error}. {advice}") from error
