"""The recipes in deploy/, run below a temporary directory, and the logs and metrics of their server."""

import json
import logging
import os
import re
import shlex
import shutil
import ssl
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil
import pytest
from fitted_models import BOOKS
from servers import find_free_port, get_metrics, run_server, wait_until

import kinrec
from kinrec.serving import logs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the recipes are for Linux")

RECIPE_DIRECTORY = Path(__file__).parent.parent / "deploy"
TOKEN = "deployment-token"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The file system of a host: the recipes in etc/kinrec, the command, an export, and a model."""
    root = tmp_path_factory.mktemp("root")
    for name in "etc/kinrec", "opt/kinrec/bin", "srv/export", "var/lib/kinrec", "var/log/nginx":
        (root / name).mkdir(parents=True)
    for path in RECIPE_DIRECTORY.iterdir():
        (root / "etc/kinrec" / path.name).write_text(re.sub(r"(?=/(etc|opt|srv|var)/)", str(root), path.read_text()))
    (root / "opt/kinrec/bin/kinrec").symlink_to(Path(sys.executable).with_name("kinrec"))
    BOOKS.write_csv(root / "srv/export/events.csv")
    BOOKS.select("item", price=10).unique().write_csv(root / "srv/export/products.csv")
    kinrec.fit(kinrec.load(BOOKS), "knn").save(root / "var/lib/kinrec/shop.kinrec")
    return root


@pytest.fixture(scope="module")
def client(root):
    command, model_path, *options = read_arguments(root, "kinrec.service")
    assert command == "serve"
    environment = {"WEB_CONCURRENCY": "", "KINREC_UPDATE_INTERVAL": "1"}
    with run_server(Path(model_path), *options, token=TOKEN, environment=environment, keep_alive=False) as client:
        wait_until(lambda: len(list_worker_ids(client)) == 2)
        yield client


def read_arguments(root, unit_name):
    """Return the arguments of `kinrec` in the unit's ExecStart."""
    [command] = re.findall("^ExecStart=(.*)", (root / "etc/kinrec" / unit_name).read_text(), re.MULTILINE)
    return shlex.split(command)[1:]


def read_log(client, event):
    entries = map(json.loads, client.log_path.read_text().split("\n")[:-1])
    return [entry for entry in entries if entry["event"] == event]


def list_worker_ids(client):
    """Return the process id of each worker that has started so far."""
    messages = " ".join(entry["message"] for entry in read_log(client, "message"))
    return [int(process_id) for process_id in re.findall(r"Started server process \[(\d+)", messages)]


def find_program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip(f"{name} is not installed")


def test_systemd_accepts_the_units(root):
    units = [path for path in (root / "etc/kinrec").iterdir() if path.suffix in (".service", ".timer")]
    result = subprocess.run([find_program("systemd-analyze"), "verify", *units], capture_output=True, text=True)
    assert (len(units), result.returncode) == (3, 0), result.stderr
    assert "kinrec" not in result.stderr  # An unknown key is only a warning.


def test_requests_are_logged_by_route_and_without_ids(client):
    assert client.get("/recommend?user=private-user&exclude=private-item").is_success
    assert client.get("/private-path").status_code == 404
    assert client.post("/events", json={"events": [{"user": "private-user"}]}).status_code == 422
    model_id = client.delete("/users/private-user").headers["kinrec-model-id"]
    expected = {("GET /recommend", 200), ("other", 404), ("POST /events", 422), ("DELETE /users/{id}", 200)}
    wait_until(lambda: expected <= {(entry["route"], entry["status"]) for entry in read_log(client, "request")})
    assert all(entry["duration_ms"] > 0 and entry["model_id"] == model_id for entry in read_log(client, "request"))
    assert [entry["model_id"] for entry in read_log(client, "model_loaded")][:1] == [model_id]
    assert not re.search(f"private-|{TOKEN}", client.log_path.read_text() + client.get("/metrics").text)


def test_metrics_sum_over_workers_and_outlive_killed_ones(client):
    previous_metrics = get_metrics(client)
    for _ in range(10):
        client.get("/recommend?user=nobody")
        client.post("/recommend", json={"users": ["red-1", "red-2"], "only": ["absent"]})
        client.post("/events", json={"events": [{"user": "red-3", "item": "blue-book-1", "id": "repeated"}]})
    wait_until(lambda: get_metrics(client)["kinrec_pending_changes",] == 0)
    wait_until(lambda: get_metrics(client)["kinrec_folds_total", "succeeded"] > 0)
    for process_id in list_worker_ids(client):
        psutil.Process(process_id).kill()
    wait_until(lambda: len(list_worker_ids(client)) == 4)
    metrics = get_metrics(client)
    expected_increases = {
        ("kinrec_lists_total", "popular"): 10,
        ("kinrec_lists_total", "history"): 20,
        ("kinrec_empty_lists_total", "popular"): 0,
        ("kinrec_empty_lists_total", "history"): 20,
        ("kinrec_events_total", "accepted"): 1,
        ("kinrec_events_total", "duplicate"): 9,
        ("kinrec_folds_total", "failed"): 0,
    }
    assert {key: metrics[key] - previous_metrics.get(key, 0) for key in expected_increases} == expected_increases
    assert (metrics["kinrec_store_up",], metrics["kinrec_event_lag_seconds",]) == (1, 0)


def test_refit_replaces_the_served_model_and_keeps_posted_events(root, client, run):
    assert client.post("/events", json={"events": [{"user": "newcomer", "item": "red-book-1"}]}).is_success
    status, _, stderr = run(*read_arguments(root, "kinrec-refit.service"), "--model", "knn")
    assert status == 0, stderr
    model_id = kinrec.open(root / "var/lib/kinrec/shop.kinrec").info()["id"]
    assert model_id != read_log(client, "model_loaded")[0]["model_id"]

    def is_served_with_event():
        response = client.get("/history?user=newcomer")
        assert [row["item"] for row in response.json()["rows"]] == ["red-book-1"]
        return response.headers["kinrec-model-id"] == model_id

    wait_until(is_served_with_event)


@pytest.fixture
def proxy_client(root, client):
    """A client of nginx, which runs the recipe with a self-signed certificate on a loopback port."""
    nginx, directory, port = find_program("nginx"), root / "etc/kinrec", find_free_port()
    options = "req -x509 -newkey ed25519 -nodes -keyout key.pem -out certificate.pem -subj /CN=test -addext"
    subprocess.run(
        [find_program("openssl"), *options.split(), "subjectAltName=IP:127.0.0.1"], cwd=directory, check=True
    )
    recipe = (directory / "nginx.conf").read_text().replace("listen 443", f"listen 127.0.0.1:{port}")
    recipe = recipe.replace(":8000", f":{client.base_url.port}")
    temporary_paths = "".join(
        f"{name}_temp_path {name};" for name in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    )
    settings = "daemon off; master_process off; pid nginx.pid; events {}"
    (root / "main.conf").write_text(f"{settings} http {{ access_log off; {temporary_paths}\n{recipe} }}")
    context = ssl.create_default_context(cafile=directory / "certificate.pem")
    with (
        subprocess.Popen([nginx, "-p", root, "-c", "main.conf", "-e", "var/log/nginx/error.log"]) as process,
        httpx.Client(
            base_url=f"https://127.0.0.1:{port}", headers=client.headers, verify=context, timeout=120, trust_env=False
        ) as proxy_client,
    ):

        def is_healthy():
            assert process.poll() is None
            with suppress(httpx.ConnectError):
                return proxy_client.get("/health").is_success

        try:
            wait_until(is_healthy)
            yield proxy_client
        finally:
            process.terminate()


def test_proxy_passes_requests_unchanged_and_logs_no_id(root, proxy_client):
    user = "private//user ?%"
    body = json.dumps({"events": [{"user": user, "item": "red-book-1"}]}).ljust(2_000_000)
    headers = {"content-type": "application/json", "origin": str(proxy_client.base_url).rstrip("/")}
    assert proxy_client.post("/events", content=body, headers=headers | {"authorization": ""}).status_code == 401
    assert proxy_client.post("/events", content=body, headers=headers).is_success
    parameters = {"user": user, "exclude": ["red-book-2"] * 2000}
    assert proxy_client.get("/recommend", params=parameters).json()["basis"] == "history"
    assert proxy_client.delete(f"/users/{quote(user, safe='')}").is_success
    assert proxy_client.get("/recommend", params=parameters).json()["basis"] == "popular"
    wait_until(lambda: "DELETE 200" in (root / "var/log/nginx/kinrec.log").read_text())
    assert not any("private" in path.read_text() for path in (root / "var/log/nginx").iterdir())


def test_full_pipe_drops_whole_lines_and_leaves_room_for_a_final_message(monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)  # A write that would block fails instead.
    lines = [logs.format_line(0, "request", "info", {"index": index}) for index in range(20_000)]
    with os.fdopen(read_descriptor) as reader:
        with os.fdopen(write_descriptor, "w") as writer, monkeypatch.context() as patches:
            patches.setattr(sys, "__stderr__", writer)
            dropped_count = logs.write_lines(lines)
            writer.write(final_message := "Error: " * 200)
        assert 0 < dropped_count < len(lines)
        assert reader.read() == "".join(lines[:-dropped_count]) + final_message


def test_exception_is_logged_without_its_message(capfd):
    with pytest.raises(KeyError) as raised:
        {}["private-user"]
    logs.JsonLogHandler().handle(
        logging.LogRecord("", logging.ERROR, "", 0, "Failed", (), (KeyError, raised.value, None))
    )
    entry = json.loads(capfd.readouterr().err)
    assert (entry["level"], entry["message"]) == ("error", "Failed")
    assert re.fullmatch(r"Traceback.*\n.*test_deployment.py:\d+ in test_exception\w+\nKeyError", entry["exception"])
