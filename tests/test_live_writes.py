"""The write routes, and their immediate effect on queries. No update of the model runs in these tests."""

import json
import os
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from types import SimpleNamespace

import polars as pl
import pytest
from fitted_models import BOOKS, FILMS, FOLLOWS, get_fitted_model
from postgresql import PASSWORD
from servers import flatten_lists
from starlette.testclient import TestClient
from synthetic_data import build_table, fit_quickly

import kinrec
from kinrec.serving import list_cache, overlay, store_access
from kinrec.serving.app import create_app
from kinrec.serving.config import load_config
from kinrec.serving.hot_reload import LoadedModel
from kinrec.serving.protocol import DISCONNECT_CHECK_KEY
from kinrec.serving.store import EventStore, build_item_tables, event_store

START_TIME = 1_700_000_000
BLUE_EVENTS = [{"user": "new", "item": f"blue-book-{number}", "timestamp": START_TIME + 9000} for number in (1, 2)]


@cache
def get_shop_model():
    """Both domains have an item `shared`, and the books have attributes."""
    shared = build_table([("red-0", "shared")])
    tables = {
        name: pl.concat([table, shared]).with_columns(timestamp=START_TIME + pl.int_range(pl.len()))
        for name, table in {"books": BOOKS, "films": FILMS}.items()
    }
    row = {"Name": "A book", "price": 10.0, "in_stock": True, "tags": ["a"], "vector": [0.5, 1.5], "brand": "x"}
    items = [{"item": item, "published": datetime(2020, 1, 1), **row} for item in BOOKS["item"].unique()]
    return fit_quickly(kinrec.load(tables, links=FOLLOWS, items={"books": items}), "knn")


@pytest.fixture
def start_app(tmp_path):
    """A function that returns a client of a new in-process worker. Its `load_model` replaces the served model."""

    def start(store=None, model=None):
        def load_model(model):
            watcher.current = LoadedModel(model, tmp_path / "model", None, time.time())

        async def call_app(scope, receive, send):
            await app(scope | {DISCONNECT_CHECK_KEY: lambda: False}, receive, send)

        watcher = SimpleNamespace(error_message=None)
        load_model(model or get_shop_model())
        app = create_app(watcher, load_config(tmp_path / "model", store=store, log_requests=False))
        client = stack.enter_context(TestClient(call_app, "http://localhost"))
        client.load_model = load_model
        return client

    with ExitStack() as stack:
        yield start


@pytest.fixture
def client(start_app):
    return start_app()


@pytest.fixture
def store(client, tmp_path):
    with EventStore(tmp_path / "model.store") as store:
        yield store


def send_json(client, path, **body):
    """httpx would refuse to encode NaN and surrogates."""
    return client.post(path, content=json.dumps(body), headers={"content-type": "application/json"})


def post_events(client, events=(), links=()):
    body = send_json(client, "/events", events=events, links=links).raise_for_status().json()
    return body["accepted"], body["duplicates"], body["forgotten"]


def get_values(client, path, key, field, **parameters):
    return [row[field] for row in client.get(path, params=parameters).raise_for_status().json()[key]]


def get_books(client, user, **parameters):
    return get_values(client, "/recommend", "items", "item", user=user, domain="books", **parameters)


def get_history(client, user, **parameters):
    return get_values(client, "/history", "rows", "item", user=user, **parameters)


def test_events_and_links_shape_every_query_of_another_worker(start_app, store_url):
    writer, reader, model = start_app(store_url), start_app(store_url), get_shop_model()
    events = [*BLUE_EVENTS, *(event | {"user": "red-1", "weight": 3} for event in BLUE_EVENTS)]
    links, users = [{"source": "fan", "target": "blue-1"}], ["new", "red-1", "fan", "red-2"]
    assert post_events(writer, events, links) == (5, 0, 0)
    fresh = {"history": {"books": [events[:2], events[2:]]}, "links": links}
    expected = model.recommend(users, "books", **fresh).drop("title").rows()
    assert expected != model.recommend(users, "books").drop("title").rows()
    lists = [reader.get("/recommend", params={"user": user, "domain": "books"}).json() for user in users]
    assert flatten_lists(lists) == expected
    assert (
        flatten_lists(reader.post("/recommend", json={"users": users, "domain": "books"}).json()["lists"]) == expected
    )
    assert get_history(reader, "new") == ["blue-book-1", "blue-book-2"]
    assert get_history(reader, "red-1", offset=1, k=1)[0] == "blue-book-2"
    reasons = get_values(reader, "/explain", "reasons", "reason", user="new", domain="books")
    assert set(reasons) == {"blue-book-1", "blue-book-2"}
    friends = get_values(reader, "/friends", "friends", "friend", user="fan")
    assert friends == model.friends("fan", **fresh)["friend"].to_list()


def test_stored_rows_combine_with_those_of_a_request(client):
    post_events(client, BLUE_EVENTS[:1], [{"source": "new", "target": "blue-1"}])
    links = [{"source": "new", "target": target} for target in ("blue-1", "red-1")]
    history = [event | {"domain": "books"} for event in BLUE_EVENTS]
    body = client.post("/recommend", json={"users": ["new"], "history": history[1:], "links": links[1:]}).json()
    assert (
        flatten_lists(body["lists"])
        == get_shop_model().recommend("new", history=history, links=links).drop("title").rows()
    )


def test_repeated_id_counts_once_across_workers(start_app, store_url):
    first, second = start_app(store_url), start_app(store_url)
    event = {"user": "new", "item": "red-book-1"}
    assert post_events(first, [event | {"id": 7}, event | {"id": "7"}, event, event]) == (3, 1, 0)
    assert post_events(second, [event | {"id": "7"}, event | {"id": 8}]) == (1, 1, 0)
    assert get_values(first, "/history", "rows", "weight", user="new") == [4]


def test_model_with_a_watermark_gets_only_later_events(client, store):
    post_events(client, [{"user": "new", "item": "red-book-1"}] * 3)
    updated = get_shop_model().update({"books": build_table([("new", "red-book-1")] * 2)})
    client.load_model(kinrec.Recommender(replace(updated.snapshot, watermarks={store.store_id: 2})))
    assert get_values(client, "/history", "rows", "weight", user="new") == [3]


@pytest.mark.parametrize(
    ("posted_id", "requested_id"), [(7, "7"), ("7.0", "7"), (" a/b?c ", "a/b?c"), ("e\u0301", "é"), ("é", "e\u0301")]
)
def test_ids_have_one_spelling(client, posted_id, requested_id):
    post_events(client, [{"user": posted_id, "item": " red-book-1"}])
    assert get_history(client, requested_id) == ["red-book-1"]
    client.delete(f"/users/{requested_id.replace('?', '%3F')}").raise_for_status()
    assert get_history(client, requested_id) == []


def test_repeated_list_is_reused_until_anything_changes_it(client, monkeypatch):
    def list_books(user="red-1"):
        return [entry["item"] for entry in client.get(f"/recommend?user={user}&domain=books&k=3").json()["items"]]

    requests, execute = [], kinrec.Recommender.execute
    monkeypatch.setattr(kinrec.Recommender, "execute", lambda *call: requests.append(call) or execute(*call))
    first, second, third = books = list_books()
    assert (list_books(), len(requests)) == (books, 1)
    now = time.time()
    send_json(
        client, "/items", items=[{"item": first, "published": datetime.fromtimestamp(now + 600, UTC).isoformat()}]
    )
    assert list_books()[:2] == [second, third]
    monkeypatch.setattr(time, "time", lambda: now + 1200)
    assert list_books() == books
    post_events(client, [{"user": "red-1", "item": first}])
    assert first not in list_books()
    monkeypatch.setattr(list_cache, "MAX_CACHED_ENTRIES", 4)
    requests.clear()
    assert [list_books(user) for user in ("red-2", "red-3", "red-2")][::2] == [list_books("red-2")] * 2
    assert len(requests) == 3
    client.delete("/users/red-2").raise_for_status()
    assert client.get("/recommend?user=red-2&domain=books&k=3").json()["basis"] == "popular"


def test_timestamps_are_stored_in_seconds(client, store):
    texts = ["2023-11-14T22:13:20Z", "2023-11-14 23:13:20+01:00", "Nov 14, 2023 22:13:20", str(START_TIME)]
    values = [*texts, START_TIME, START_TIME * 1000, START_TIME * 10**9]
    post_events(client, [BLUE_EVENTS[0] | {"timestamp": value} for value in values])
    assert store.read_changes(0).events["timestamp"].to_list() == [START_TIME] * len(values)


def test_invalid_event_refuses_the_batch_and_is_named(client, store):
    invalid_values = {
        "user": ["a\0b", "\ud800", "\u200b", "null", "1.2e+17", "é" * 6000, 1.5, None],
        "domain": ["music", "\0"],
        "timestamp": ["yesterday", "01/02/2024", "9999-01-01", 5, 0, -1, 1e30, time.time() + 1e6, "nan", "\0"],
        "weight": [1e30, float("nan"), "many"],
        **{name: ["a\0"] for name in ("event", "session", "id", "quantity")},
    }
    cases = [(field, {field: value}) for field, values in invalid_values.items() for value in values]
    for field, fields in [*cases, ("domain", {"item": "shared"}), ("domain", {"item": "unknown"})]:
        response = send_json(client, "/events", events=[BLUE_EVENTS[0], BLUE_EVENTS[1] | fields])
        assert response.status_code == 422, fields
        assert response.json()["detail"][0]["loc"][:4] == ["body", "events", 1, field]
    response = send_json(client, "/events", events=BLUE_EVENTS, links=[{"source": 7, "target": "7"}])
    assert response.json()["detail"][0]["loc"] == ["body", "links", 0, "target"]
    assert send_json(client, "/events", events=BLUE_EVENTS * 5001).status_code == 422
    assert store.read_head().position == 0


def test_model_refuses_what_it_cannot_use(start_app):
    client = start_app(model=get_fitted_model("bpr"))
    assert "cannot use new events" in send_json(client, "/events", events=BLUE_EVENTS).text
    ordinal_rows = BOOKS.with_columns(timestamp=pl.int_range(pl.len()))
    client.load_model(fit_quickly(kinrec.load(ordinal_rows), "knn"))
    assert "without links" in send_json(client, "/events", links=[{"source": "a", "target": "b"}]).text
    for timestamp in START_TIME, "2024-01-01":
        assert "ordinal" in send_json(client, "/events", events=[BLUE_EVENTS[0] | {"timestamp": timestamp}]).text
    post_events(
        client, [{"user": "new", "item": "red-book-2"}, {"user": "new", "item": "red-book-1", "timestamp": 999}]
    )
    assert get_history(client, "new") == ["red-book-2", "red-book-1"]


def test_attribute_changes_apply_at_once_to_rules_and_titles(start_app, store_url):
    model = get_shop_model().update(where="in_stock")
    writer, reader = start_app(store_url, model), start_app(store_url, model)
    first, second, third, *_ = get_books(reader, "red-1", where="price = 10", max_per="brand=5")
    items = [{"item": first, "in_stock": False}, {"item": second, "price": 5, "title": "Sale", "brand": "y"}]
    assert send_json(writer, "/items", items=items).json()["accepted"] == 2
    assert get_books(reader, "red-1")[:2] == get_books(reader, "red-1", max_per="brand=1") == [second, third]
    send_json(writer, "/items", items=[{"item": third, "price": None, "on_sale": True}]).raise_for_status()
    assert get_books(reader, "red-1", where="price < 10 OR price IS NULL") == [second, third]
    assert get_books(reader, "red-1", boost="on_sale=1e9")[0] == third
    assert get_values(reader, "/similar", "items", "title", item=third, where="price = 5") == ["Sale"]


def test_item_values_are_stored_in_a_form_that_an_update_takes(client, store):
    fields = {"PRICE": "$7.50", "in_stock": "no", "tags": "a|b", "vector": [1, 2], "brand": 7, "published": START_TIME}
    items = [
        {"item": "fresh", "domain": "books", **fields},
        {"item": "red-book-1", "price": 3, "tags": [], "vector": None},
    ]
    send_json(client, "/items", items=items).raise_for_status()
    assert post_events(client, [{"user": "new", "item": "fresh"}]) == (1, 0, 0)  # The new item implies the domain.
    table = get_shop_model().update(items=build_item_tables(store.read_changes(0).items)).snapshot.attributes.items[0]
    published = datetime.fromtimestamp(START_TIME, UTC).replace(tzinfo=None)
    assert table.frame.filter(price=7.5).rows() == [(published, None, 7.5, False, ["a", "b"], [1, 2], "7")]
    assert table.frame.filter(price=3).select("tags", "vector", "brand").rows() == [(None, None, "x")]


def test_invalid_item_refuses_the_batch_and_is_named(client, store):
    send_json(client, "/items", items=[{"item": "fresh", "domain": "books", "pages": 5}]).raise_for_status()
    invalid_values = {
        "price": ["cheap", True, [1], {"a": 1}, 1e300, float("nan")],
        "in_stock": [2, "maybe"],
        "vector": [[1.0], ["a", 1], 3],
        "published": ["soon", 5],
        "brand": [["x"], "a\0", "\ud800"],
        **{name: ["many"] for name in ("pages", "", "ITEM", "a\0", "domain")},
    }
    valid_items = [{"item": "red-book-1", "price": "5"}] * 20
    for name, value in [(name, value) for name, values in invalid_values.items() for value in values]:
        response = send_json(client, "/items", items=[*valid_items, {"item": "red-book-2", name: value}])
        assert (response.status_code, response.json()["detail"][0]["loc"]) == (422, ["body", "items", 20, name]), value
    assert store.read_head().position == 1


def test_deleted_user_disappears_at_once_and_can_return(start_app, store_url):
    writer, reader = start_app(store_url), start_app(store_url)

    def find_mentions(user):
        friends = get_values(reader, "/friends", "friends", "friend", user="red-35", k=100)
        reasons = get_values(reader, "/explain", "reasons", "reason", user="red-36", domain="books", reasons=50)
        users = reader.get("/users", params={"prefix": user}).json()["users"]
        return [user in ids for ids in (friends, reasons, users)]

    user = next(user for user in FOLLOWS.filter(source="red-36")["target"] if all(find_mentions(user)))
    post_events(writer, [BLUE_EVENTS[0] | {"user": user}])
    assert writer.delete(f"/users/{user}").json()["deleted"]
    assert not any(find_mentions(user))
    assert (get_history(reader, user), get_books(reader, user)) == ([], get_books(reader, "unknown"))
    events = [BLUE_EVENTS[0] | {"user": user}, {"user": user, "item": "blue-book-2"}]
    assert post_events(writer, events, [{"source": "red-1", "target": user}]) == (1, 0, 2)
    assert get_history(reader, user) == ["blue-book-2"]


def test_deleted_user_disappears_from_a_domain_whose_items_are_users(start_app):
    client = start_app(
        model=fit_quickly(kinrec.load({"books": FOLLOWS.rename({"source": "user", "target": "item"})}), "knn")
    )
    listed_user, followed_user = get_books(client, "red-30")[0], get_history(client, "red-30")[0]
    for user in listed_user, followed_user:
        client.delete(f"/users/{user}").raise_for_status()
    reasons = get_values(client, "/explain", "reasons", "reason", user="red-30", reasons=50)
    assert reasons
    assert {listed_user, followed_user}.isdisjoint(
        [*get_books(client, "red-30"), *get_history(client, "red-30"), *reasons]
    )
    assert post_events(client, [{"user": "red-30", "item": listed_user, "timestamp": START_TIME}]) == (0, 0, 1)


def test_rows_that_the_model_has_forgotten_stay_out(client):
    post_events(client, [{"user": "red-1", "item": "blue-book-1"}])
    client.load_model(get_shop_model().update(forget=["red-1"], forget_item=["red-book-1"]))
    assert get_history(client, "red-1") == []
    events = [BLUE_EVENTS[0] | {"user": "red-1"}, {"user": "new", "item": "red-book-1", "domain": "books"}]
    assert post_events(client, events) == (0, 0, 2)
    assert send_json(client, "/items", items=[{"item": "red-book-1", "domain": "books"}]).json()["forgotten"] == 1


def test_limits_on_the_backlog_and_on_the_rows_of_one_user(client, monkeypatch):
    monkeypatch.setattr(event_store, "MAX_BACKLOG", 4)
    monkeypatch.setattr(overlay, "MAX_USER_ROWS", 2)
    post_events(client, [BLUE_EVENTS[0], *({"user": "bot", "item": f"red-book-{number}"} for number in range(3))])
    assert get_history(client, "bot") == ["red-book-1", "red-book-2"]
    lists = client.post("/recommend", json={"users": ["new", "bot"], "domain": "books"}).json()["lists"]
    assert [record["basis"] for record in lists] == ["history", "history"]
    response = send_json(client, "/events", events=BLUE_EVENTS)
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert client.delete("/users/bot").is_success


def test_lists_are_served_while_the_database_is_down(start_app, postgresql, postgresql_url, caplog):
    client, database = start_app(postgresql_url), postgresql_url.rpartition("/")[2]
    client.delete("/users/red-1")
    assert get_history(client, "red-1") == []
    postgresql.execute_sql(f"ALTER DATABASE {database} ALLOW_CONNECTIONS false")
    postgresql.execute_sql(
        f"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = '{database}'"
    )
    body = client.get("/recommend?user=red-2&domain=books").json()
    assert (body["basis"], body["notes"]) == ("history", {overlay.UNUSED_EVENTS_NOTE: 1})
    assert get_history(client, "red-1") == []
    assert client.get("/health").json().items() >= {"status": "degraded", "store": "unavailable"}.items()
    response = send_json(client, "/events", events=BLUE_EVENTS)
    assert response.status_code == 503
    assert PASSWORD not in response.text + caplog.text
    postgresql.execute_sql(f"ALTER DATABASE {database} ALLOW_CONNECTIONS true")
    assert (post_events(client, BLUE_EVENTS), client.get("/health").json()["status"]) == ((2, 0, 0), "ok")


def test_overdue_read_is_abandoned_and_blocks_no_further_thread(store, monkeypatch):
    monkeypatch.setattr(store_access, "READ_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(store, "is_sqlite", False)
    reader, is_released = store_access.StoreReader(store), threading.Event()
    assert reader.run(lambda _: is_released.wait()) is None
    assert reader.run(lambda _: pytest.fail("The read was started.")) is None
    is_released.set()


def test_read_only_directory_serves_queries_and_refuses_writes(start_app, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions do not apply to root.
    client = start_app()
    assert get_books(client, "red-1")
    assert client.get("/health").json().items() >= {"status": "ok", "store": "none"}.items()
    response = client.delete("/users/red-1")
    assert (response.status_code, "--store" in response.text, list(tmp_path.iterdir())) == (409, True, [])


def test_responses_identify_the_model(client):
    info = get_shop_model().info()
    expected = {"model_id": info["id"], "fitted_at": info["fitted_at"], "data_range": list(info["data_range"])}
    for path in "/health", "/recommend?user=red-1&domain=books", "/recommend?domain=books", "/history?user=red-1":
        assert client.get(path).json().items() >= expected.items()
    assert send_json(client, "/events").json().items() >= expected.items()
