"""A real server's fold process."""

import sys

import psutil
import pytest
from servers import run_server, wait_until

import kinrec

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and process states")


def find_fold_processes(client):
    children = psutil.Process(client.process.pid).children()
    return [child for child in children if is_running(child) and "folding" in " ".join(child.cmdline())]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_events_count_once_across_failed_folds_a_refit_and_sigkill(tmp_path):
    model = kinrec.fit(kinrec.load([("ana", "x"), ("bo", "x"), ("cy", "y")]), "popular")
    model.save(path := tmp_path / "model")

    def post_events(client, count):
        client.post("/events", json={"events": [{"user": "ana", "item": "new"}] * count}).raise_for_status()

    def get_folded_weight():
        return kinrec.open(path).history("ana").filter(item="new")["weight"].sum()

    def get_status(client):
        return client.get("/health").json()["status"]

    with run_server(path, "--update-interval", 0.01) as client:
        post_events(client, 2)
        client.delete("/users/bo").raise_for_status()
        wait_until(lambda: get_folded_weight() == 2 and "bo" not in kinrec.open(path))

        # A directory in the lock's place stops writers, also those that run as root.
        wait_until(lambda: not (tmp_path / ".model.lock").exists())
        (tmp_path / ".model.lock").mkdir()
        post_events(client, 3)
        wait_until(lambda: get_status(client) == "degraded")
        find_fold_processes(client)[0].kill()
        (tmp_path / ".model.lock").rmdir()
        wait_until(lambda: get_folded_weight() == 5 and get_status(client) == "ok")

        model.save(tmp_path / "refit")
        (tmp_path / "refit").replace(path)
        post_events(client, 1)
        wait_until(lambda: get_folded_weight() == 6)
        assert "bo" not in kinrec.open(path)

        [fold_process] = find_fold_processes(client)
        client.process.kill()
        wait_until(lambda: not is_running(fold_process))
