"""Real server processes on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def run_server(model_path, *options, token="", setup_code="", environment=(), keep_alive=True):
    """Yield a client of `kinrec serve`, with the extra attributes `process` and `log_path`.

    The server's process runs `setup_code` first, and has the variables of `environment`. Without `keep_alive`, the
    client opens a connection for each request.
    """
    port, log_path = find_free_port(), model_path.with_suffix(".log")
    program = f"{setup_code}\nimport kinrec.cli; kinrec.cli.main()"
    command = [sys.executable, "-c", program, "serve", model_path, "--port", port, *options]
    variables = os.environ | {"KINREC_TOKEN": token, "TMPDIR": str(model_path.parent), "WEB_CONCURRENCY": "1"}
    variables.update(environment)
    headers = {"authorization": f"Bearer {token}"} if token else {}
    url, limits = f"http://127.0.0.1:{port}", httpx.Limits(max_keepalive_connections=20 if keep_alive else 0)
    with (
        log_path.open("w") as log,
        subprocess.Popen(list(map(str, command)), env=variables, stdout=log, stderr=log) as process,
        httpx.Client(base_url=url, headers=headers, timeout=120, limits=limits, trust_env=False) as client,
    ):

        def is_healthy():
            if process.poll() is not None:
                pytest.fail(log_path.read_text())
            try:
                return client.get("/health").is_success
            except httpx.TransportError:
                return False

        try:
            wait_until(is_healthy)
            client.process, client.log_path = process, log_path
            yield client
        finally:
            process.terminate()


def open_connection(client, data=b""):
    """Return a raw connection to the server of `client`, after sending `data` on it."""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=120)
    connection.sendall(data)
    return connection


def get_metrics(client):
    """Return each sample's value, keyed by its name followed by its sorted label values."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}


def flatten_lists(lists):
    """Convert the JSON lists of /recommend to the rows of `Recommender.recommend`."""
    return [
        (record["user"], record["domain"], item["item"], item["rank"], item["score"], record["basis"])
        for record in lists
        for item in record["items"]
    ]
