"""The HTTP routes that the first release documents must keep working."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

from released.interface import INFO_KEYS, assert_contains

SERVER_TIMEOUT_SECONDS = 180


@contextmanager
def start_server(token):
    """Run `kinrec serve` on loopback, and yield a function that returns a request's status and body."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = build_opener(ProxyHandler({}))

    def send_request(path, body=None, token=token):
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        request = Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode(), headers)
        try:
            response = opener.open(request, timeout=SERVER_TIMEOUT_SECONDS)
        except HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.headers["Content-Type"] else text

    arguments = f"serve shop.kinrec --host 127.0.0.1 --port {port} --workers 1 --items books=titles.csv".split()
    command = [sys.executable, "-c", "from kinrec.cli import main; main()", *arguments]
    with subprocess.Popen(command, env=os.environ | {"KINREC_TOKEN": token}) as process:
        try:
            deadline = time.monotonic() + SERVER_TIMEOUT_SECONDS
            while True:
                assert process.poll() is None, f"The server exited with status {process.returncode}."
                assert time.monotonic() < deadline, f"No response within {SERVER_TIMEOUT_SECONDS} s."
                try:
                    send_request("/health")
                    break
                except (URLError, ConnectionError):
                    time.sleep(0.05)
            yield send_request
        finally:
            process.terminate()


def test_http_routes():
    with start_server("0123456789abcdef" * 4) as send_request:

        def get_body(path, body=None):
            status, result = send_request(path, body)
            assert status == 200, result
            return result

        filters = "k=2&only=b0&only=b2&only=b4&exclude=b4"
        single = get_body(f"/recommend?user=u0&domain=books&keep_seen=true&{filters}")
        assert_contains(single, "user domain basis items")
        assert_contains(single["items"][0], "item rank score title")
        assert {entry["item"] for entry in single["items"]} == {"b0", "b2"}

        row = {"user": "newcomer", "item": "m3", "domain": "movies", "weight": 2, "timestamp": "2024-05-01"}
        body = {
            "users": ["u0", "newcomer"],
            "domain": "books",
            "k": 2,
            "history": [row],
            "links": [{"source": "newcomer", "target": "u0"}],
            "only": ["b0", "b1", "b2"],
            "exclude": ["b4", {"item": "b1", "domain": "books"}],
            "keep_seen": True,
        }
        for batch in get_body("/recommend", body), get_body("/recommend", {"basket": ["b0"], "domain": "books"}):
            assert_contains(batch, "lists notes")
            assert_contains(batch["lists"][-1], "user domain basis items")

        similar = get_body(f"/similar?item=m0&domain=movies&to=books&{filters}")
        assert_contains(similar["items"][0], "domain item rank score title")
        friends = get_body("/friends?user=u0&k=2&only=u4&only=u8&exclude=u8")
        assert_contains(friends["friends"][0], "friend rank score basis")
        for query in "user=u0&domain=books&k=2&reasons=2", "user=u0&item=b0&domain=books":
            reason = get_body(f"/explain?{query}")["reasons"][0]
            assert_contains(reason, "domain item rank kind reason_domain reason effect title reason_title")
        history = get_body("/history?user=u0&k=2")
        assert_contains(history["rows"][0], "domain item weight timestamp title")
        assert history["counts"] == {"books": 6, "movies": 6}
        assert get_body("/users?prefix=links&k=2")["users"] == ["links-only"]
        assert_contains(get_body("/info"), INFO_KEYS)
        assert_contains(get_body("/health"), "status model loaded_at stale")
        routes = "/recommend /similar /friends /explain /history /users /info /health"
        assert_contains(get_body("/openapi.json")["paths"], routes)
        metrics = get_body("/metrics")
        for name in "requests_total", "request_seconds", "model_loaded_timestamp_seconds", "model_stale":
            assert f"kinrec_{name}" in metrics
        assert 'route="' in metrics
        assert 'status="' in metrics

        status, error = send_request("/recommend?user=u0")
        assert (status, error["detail"][0]["loc"]) == (422, ["query", "domain"])
        assert_contains(error["detail"][0], "loc msg")
        statuses = [send_request(path, token="")[0] for path in ("/", "/health", "/openapi.json", "/info")]
        assert statuses == [200, 200, 200, 401]
