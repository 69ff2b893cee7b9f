"""A server follows its model file or exits, with one process or several."""

import os
import shutil
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from fitted_models import BOOKS, get_fitted_model
from servers import flatten_lists, get_metrics, run_server, wait_until

from kinrec.serving import hot_reload
from kinrec.serving.folding.succession import ModelSuccession
from kinrec.serving.hot_reload import Watcher
from kinrec.serving.model_loader import ModelLoader
from kinrec.serving.shared_memory import SharedModelDirectory


@pytest.fixture
def model_path(tmp_path):
    get_fitted_model("ials").save(path := tmp_path / "model")
    return path


def get_health_values(client, field):
    """Return the values of `field` in several responses on new connections, which reach different workers."""
    return {client.get("/health", headers={"connection": "close"}).json()[field] for _ in range(8)}


def get_model_mappings(client):
    """Return whether each worker's mapping of the latest shared model is resident, and its privately copied bytes."""
    mappings = [mapping for child in psutil.Process(client.process.pid).children() for mapping in child.memory_maps()]
    return [(mapping.rss > 0, mapping.anonymous) for mapping in mappings if mapping.path.endswith(".model")]


@pytest.mark.parametrize("workers", [1, 2])
def test_replaced_model_is_served_without_failed_requests_and_damaged_model_is_not(workers, model_path, tmp_path):
    get_fitted_model("knn").save(tmp_path / "knn")
    expected_rows = [get_fitted_model(name).recommend("red-1", "books").rows() for name in ("ials", "knn", "auto")]
    with run_server(model_path, "--workers", workers) as client, ThreadPoolExecutor(2) as pool:
        is_done = threading.Event()

        def send_requests_until_done():
            results = []
            while not is_done.wait(0.002):
                response = client.get("/recommend?user=red-1&domain=books").raise_for_status()
                results.append(flatten_lists([response.json()]))
            return results

        futures = [pool.submit(send_requests_until_done) for _ in range(2)]
        try:
            shutil.copyfile(tmp_path / "knn", model_path)
            wait_until(lambda: get_health_values(client, "model") == {"knn"})
            model_path.write_bytes(model_path.read_bytes()[:2000])
            wait_until(lambda: get_health_values(client, "status") == {"degraded"})
            assert get_health_values(client, "stale") == {True}
            wait_until(lambda: get_health_values(client, "model") == {"knn"})
            model_path.unlink()
            get_fitted_model("auto").save(model_path)
            wait_until(lambda: get_health_values(client, "model") == {"auto"})
        finally:
            is_done.set()
        results = [result for future in futures for result in future.result()]
        assert all(result in expected_rows for result in results)
        assert get_metrics(client)["kinrec_requests_total", "200", "GET /recommend"] >= len(results) - 2 > 0
        wait_until(
            lambda: (get_health_values(client, "status"), get_health_values(client, "stale")) == ({"ok"}, {False})
        )
        assert "The previous model is still served" in client.log_path.read_text()
        assert "died" not in client.log_path.read_text()
        if workers > 1 and sys.platform == "linux":
            wait_until(lambda: get_model_mappings(client) == [(True, 0)] * 2)
    assert client.process.returncode == 0
    assert not list(tmp_path.glob("kinrec-*"))


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_server_outlasts_a_missing_titles_file_but_exits_when_model_stays_unloadable(workers, model_path, tmp_path):
    titles_path, titles = tmp_path / "titles.csv", BOOKS.select("item", title="item").unique()
    titles.write_csv(titles_path)
    options = "--items", f"books={titles_path}", "--workers", workers, "--stale-timeout", 0.2
    with run_server(model_path, *options) as client:

        def get_first_item():
            return client.get("/recommend?user=red-2&domain=books").json()["items"][0]

        assert client.get("/history?user=red-1").json()["rows"]
        titles_path.unlink()
        get_fitted_model("ials").update(forget="red-1").save(model_path)
        wait_until(lambda: not client.get("/history?user=red-1").json()["rows"])
        assert get_first_item()["title"] == get_first_item()["item"]
        titles.with_columns(title=titles["title"].str.to_uppercase()).write_csv(titles_path)
        wait_until(lambda: get_first_item()["title"].isupper())
        model_path.write_text("damaged")
        assert client.process.wait(120) == 2
    assert "could not reload its model" in client.log_path.read_text()
    assert not list(tmp_path.glob("kinrec-*"))


def test_failed_reload_is_retried_without_another_file_change(monkeypatch):
    monkeypatch.setattr(hot_reload, "POLL_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(hot_reload, "MIN_RETRY_DELAY_SECONDS", 0.01)
    signatures, outcomes = [1], ["previous", OSError("Too many open files"), MemoryError(), "next"]

    def load():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    watcher = Watcher(lambda: signatures[-1], load)
    with watcher.watch_in_background(stale_timeout=180, stop_server=pytest.fail):
        signatures.append(2)
        wait_until(lambda: (watcher.current, watcher.error_message) == ("next", None))


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX process states")
def test_workers_import_plugins_and_exit_when_parent_is_killed(model_path, tmp_path):
    (tmp_path / "import_marker.py").write_text("import os; open(f'{__file__}.{os.getpid()}.imported', 'w').close()")
    python_path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = {"WEB_CONCURRENCY": "2", "KINREC_PLUGINS": "import_marker", "PYTHONPATH": python_path}
    with run_server(model_path, environment=environment) as client:
        wait_until(lambda: len(list(tmp_path.glob("*.imported"))) == 3)  # The parent and two workers.
        children = psutil.Process(client.process.pid).children()
        client.process.kill()

        def has_exited(process):
            try:
                return process.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        wait_until(lambda: all(map(has_exited, children)))
        socket.create_server(("127.0.0.1", client.base_url.port)).close()
    assert not list(tmp_path.glob("kinrec-*"))


def test_shared_model_is_reloaded_when_mapped_files_cannot_be_replaced_or_deleted(model_path, tmp_path, monkeypatch):
    """Windows refuses both operations on a file that a worker has mapped."""
    (directory := tmp_path / "shared").mkdir()
    shared, loader = SharedModelDirectory(directory), ModelLoader(ModelSuccession(model_path, None))
    shared.publish_model(loader.load_model)
    [mapped_path] = directory.iterdir()

    def refuse_mapped_path(operation):
        def run_operation(*paths, **options):
            if os.fspath(paths[-1]) == os.fspath(mapped_path):
                raise PermissionError
            return operation(*paths, **options)

        return run_operation

    get_fitted_model("knn").save(model_path)
    with monkeypatch.context() as patch:
        for name in "replace", "unlink":
            patch.setattr(os, name, refuse_mapped_path(getattr(os, name)))
        shared.publish_model(loader.load_model)
    assert shared.map_latest_model().model.training.model == "knn"
    shared.publish_model(loader.load_model)
    assert len(list(directory.iterdir())) == 1
