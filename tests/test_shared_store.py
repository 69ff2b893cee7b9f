"""Real servers that share one PostgreSQL store."""

from concurrent.futures import ThreadPoolExecutor

from postgresql import PASSWORD
from servers import run_server, wait_until

import kinrec


def test_every_worker_of_two_servers_counts_each_event_once_while_they_fold(tmp_path, postgresql_url):
    model, paths = kinrec.fit(kinrec.load([("ana", "x"), ("bo", "y")]), "popular"), [tmp_path / "a", tmp_path / "b"]
    options = "--store", postgresql_url, "--update-interval", 0.01
    for path in paths:
        model.save(path)
    with (
        run_server(paths[0], *options, "--workers", 2, keep_alive=False) as first,
        run_server(paths[1], *options) as second,
        ThreadPoolExecutor(2) as pool,
    ):
        event_ids = []

        def post_event(client):
            body = {"events": [{"user": "new", "item": "x", "id": event_id} for event_id in event_ids[-2:]]}
            return client.post("/events", json=body).json()["accepted"]

        def write_and_check_until_folded():
            event_ids.append(len(event_ids))
            assert sum(pool.map(post_event, (first, second))) == 1
            for client in first, first, second:
                assert [row["weight"] for row in client.get("/history?user=new").json()["rows"]] == [len(event_ids)]
            return all(client.get("/users?prefix=new").json()["users"] for client in (first, second))

        wait_until(write_and_check_until_folded)
        second.delete("/users/new").raise_for_status()
        for client in first, first, second:
            assert client.get("/history?user=new").json()["rows"] == []
        assert PASSWORD not in first.log_path.read_text() + second.log_path.read_text()
