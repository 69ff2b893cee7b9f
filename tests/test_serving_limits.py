"""A server without a token, under oversized, stalled, abandoned, excess and proxied requests."""

import json
import os
import select
import signal
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest
from fitted_models import get_fitted_model
from servers import get_metrics, open_connection, run_server, wait_until

from kinrec.serving.admission import MAX_BODY_BYTES, MAX_BUFFERED_BYTES, MAX_QUEUED_QUERIES, QUERY_THREADS
from kinrec.serving.protocol import MAX_HEADER_BYTES

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sets a POSIX limit on file descriptors")

#: Shortens the client timeout, leaves 256 file descriptors, records OpenTelemetry spans and the calls of /info, and
#: makes /info block while the file `blocked` exists.
SETUP_CODE = """
import os, pathlib, resource, time
from opentelemetry import trace
from kinrec import Recommender
from kinrec.serving import admission, protocol

directory, get_info = pathlib.Path(os.environ["TMPDIR"]), Recommender.info
protocol.CLIENT_TIMEOUT_SECONDS, admission.QUEUE_TIMEOUT_SECONDS = 2, 120
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

def append_line(name, line):
    with (directory / name).open("a") as file:
        print(line, file=file)

def get_info_when_unblocked(model):
    append_line("calls", "info")
    while (directory / "blocked").exists():
        time.sleep(0.01)
    return get_info(model)

class RecordingTracer(trace.NoOpTracer):
    def start_span(self, *arguments, **options):
        append_line("spans", (arguments, options))
        return super().start_span(*arguments, **options)

class RecordingProvider(trace.TracerProvider):
    def get_tracer(self, *arguments, **options):
        return RecordingTracer()

Recommender.info = get_info_when_unblocked
trace.set_tracer_provider(RecordingProvider())
trace.get_tracer("test").start_span("startup")
"""
GET_INFO = b"GET /info HTTP/1.1\r\nHost: localhost\r\n\r\n"
POST_HEADERS = b"POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def client(directory):
    get_fitted_model("knn").save(directory / "model")
    # An eviction or the short timeout could close an idle connection at the moment when the client reuses it.
    with run_server(directory / "model", setup_code=SETUP_CODE, keep_alive=False) as client:
        yield client
    assert "Traceback" not in client.log_path.read_text()


def read_status(connection):
    """Return the status code of the response, or None if the server closed the connection without one."""
    try:
        data = connection.recv(100)
    except ConnectionError:
        return None
    return int(data.split()[1]) if data else None


def build_post(byte_count):
    body = json.dumps({"users": ["red-1"]}).encode().ljust(byte_count)
    return POST_HEADERS + b"Content-Length: %d\r\n\r\n" % len(body) + body


def count_abandoned_requests(client):
    return sum(value for key, value in get_metrics(client).items() if key[:2] == ("kinrec_requests_total", "499"))


@contextmanager
def block_query_threads(client, directory):
    """Occupy every query thread while the block runs, and yield the file with a line for each started query."""
    (calls_path := directory / "calls").write_text("")
    (directory / "blocked").touch()
    with ExitStack() as stack:
        connections = [stack.enter_context(open_connection(client, GET_INFO)) for _ in range(QUERY_THREADS)]
        try:
            wait_until(lambda: len(calls_path.read_text().split()) == QUERY_THREADS)
            yield calls_path
        finally:
            (directory / "blocked").unlink()
        assert set(map(read_status, connections)) == {200}


@pytest.mark.parametrize(
    "start",
    [b"GET /health?", b"GET /health HTTP/1.1\r\nName: ", b"GET /health HTTP/1.1\r\n" + b"a: b\r\n" * 20_000],
    ids=["url", "one-header", "many-headers"],
)
def test_oversized_headers_get_431_before_they_end(client, start):
    with open_connection(client, start + b"a" * 10 * MAX_HEADER_BYTES) as connection:
        assert read_status(connection) == 431


def test_long_url_is_served_and_oversized_url_names_post(client):
    assert client.get("/similar?item=red-book-1" + "&only=red-book-2" * 3000).is_success
    with open_connection(client, b"GET /similar?item=red-book-1" + b"&only=red-book-2" * 6000) as connection:
        assert b"POST" in connection.recv(1000)


def test_oversized_body_gets_413_with_or_without_content_length(client):
    with open_connection(client, POST_HEADERS + b"Content-Length: 99000000000\r\n\r\n") as connection:
        assert read_status(connection) == 413
    response = client.post("/recommend", content=iter([b" " * MAX_BODY_BYTES, b"{}"]))
    assert (response.status_code, response.json()["detail"][0]["loc"]) == (413, ["body"])


def test_stalled_connections_are_closed_and_never_exhaust_file_descriptors(client):
    prefixes = [b"", b"\r\n", b"GET /info HTTP/1.1\r\nHost: loc", build_post(1000)[:-10]]
    with ExitStack() as stack:
        connections = [stack.enter_context(open_connection(client, prefix)) for prefix in prefixes * 70]
        assert client.get("/health").is_success
        assert client.post("/recommend", json={"users": ["red-1"]}).is_success
        assert set(map(read_status, connections)) == {None}


def test_request_that_arrives_while_the_server_is_stalled_is_served(client):
    with open_connection(client) as connection:
        assert client.get("/health").is_success  # Connections are accepted in order, so the first has its timer.
        client.process.send_signal(signal.SIGSTOP)
        try:
            os.waitpid(client.process.pid, os.WUNTRACED)
            connection.sendall(GET_INFO)
            time.sleep(2.1)  # The client timeout expires.
        finally:
            client.process.send_signal(signal.SIGCONT)
        assert read_status(connection) == 200


@pytest.mark.parametrize("prefix", [b"GET /info HTTP/1.1\r\nName: ", build_post(100_000)[:200]], ids=["header", "body"])
def test_trickling_connection_is_closed(client, prefix):
    with open_connection(client, prefix) as connection:

        def send_byte_and_check_closed():
            with suppress(ConnectionError):
                connection.send(b"a")
            return select.select([connection], [], [], 0)[0]

        wait_until(send_byte_and_check_closed)
        assert read_status(connection) is None


@pytest.mark.parametrize(
    ("request_bytes", "capacity"),
    [(GET_INFO, MAX_QUEUED_QUERIES), (build_post(MAX_BODY_BYTES), MAX_BUFFERED_BYTES // MAX_BODY_BYTES)],
    ids=["queries", "bodies"],
)
def test_excess_requests_get_503_and_health_and_plain_lists_are_still_served(
    client, directory, request_bytes, capacity
):
    with ExitStack() as stack:
        with block_query_threads(client, directory):
            connections = [stack.enter_context(open_connection(client, request_bytes)) for _ in range(capacity + 1)]
            wait_until(lambda: select.select(connections, [], [], 0)[0])
            assert client.get("/health").is_success
            assert client.get("/recommend?user=red-1&domain=books").is_success
        assert sorted(map(read_status, connections)) == [200] * capacity + [503]


def test_abandoned_requests_are_not_executed(client, directory):
    previous_count = count_abandoned_requests(client)
    with block_query_threads(client, directory) as calls_path:
        for request_bytes in [GET_INFO, build_post(100), build_post(1_700_000)] * 4:
            with open_connection(client, request_bytes) as connection:
                connection.shutdown(1)  # The server closes its side once it has seen the disconnect.
                assert read_status(connection) is None
    wait_until(lambda: count_abandoned_requests(client) == previous_count + 12)
    assert len(calls_path.read_text().split()) == QUERY_THREADS


@pytest.mark.parametrize(
    "header",
    ["X-Forwarded-For", "x-forwarded-host", "Forwarded", "Via", "X-Real-IP", "CF-Connecting-IP", "True-Client-IP"],
)
def test_proxied_request_without_token_gets_403(client, header):
    for path in "/history?user=red-1", "/recommend?user=red-1&domain=books", "/users":
        response = client.get(path, headers={header: "127.0.0.1"})
        assert (response.status_code, "KINREC_TOKEN" in response.text) == (403, True)
    assert client.get("/health", headers={header: "127.0.0.1"}).is_success


@pytest.mark.parametrize(("header", "expected_status"), [(b"Connection: close\r\n", 403), (b"", 200)])
def test_default_nginx_request_gets_403_but_direct_http_1_0_is_served(client, header, expected_status):
    with open_connection(client, b"GET /users HTTP/1.0\r\nHost: 127.0.0.1\r\n" + header + b"\r\n") as connection:
        assert read_status(connection) == expected_status


@pytest.mark.parametrize(
    ("method", "path"), [("POST", "/events"), ("POST", "/events%0A"), ("POST", "/items"), ("DELETE", "/users/red-1")]
)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("origin", "https://other.example"),
        ("origin", "http://127.0.0.1:1"),
        ("origin", "null"),
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
    ],
)
def test_write_from_another_origin_gets_403(client, method, path, name, value):
    response = client.request(method, path, json={}, headers={name: value})
    assert (response.status_code, response.json()["detail"][0]["loc"]) == (403, ["header", name])


@pytest.mark.parametrize("path", ["/events", "/items"])
@pytest.mark.parametrize("content_type", [None, "text/plain; application/json", "application/x-www-form-urlencoded"])
def test_write_without_json_content_type_gets_415(client, path, content_type):
    response = client.post(path, content=b"{}", headers={"content-type": content_type} if content_type else {})
    assert (response.status_code, response.json()["detail"][0]["loc"]) == (415, ["header", "content-type"])


def test_no_user_id_reaches_opentelemetry(client, directory):
    assert client.get("/recommend?user=red-17&domain=books").is_success
    spans = (directory / "spans").read_text()
    assert "startup" in spans
    assert "red-17" not in spans
