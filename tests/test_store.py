"""The event store, on SQLite and on PostgreSQL."""

import stat
import time
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
import sqlalchemy as sa
from postgresql import PASSWORD

from kinrec import KinrecError
from kinrec.serving.store import Event, EventStore, ItemChange, Link, StoreError, build_item_tables, split_events
from kinrec.serving.store.engines import parse_store_location


@pytest.fixture
def store(store_url):
    with EventStore(store_url) as store:
        yield store


def execute_sql(url, statement):
    with sa.create_engine(parse_store_location(url), poolclass=sa.NullPool).begin() as connection:
        result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def test_changes_are_read_in_order_and_in_ranges(store, store_url):
    long_id = "".join(map(str, range(2500)))
    events = [
        Event("a", '"😀\\', "007", timestamp=1700000000.123456, weight=2),
        Event(long_id, "y", "d", "view", id=long_id),
    ]
    assert store.add_events(events, [Link("a", "b")]) == (3, 0, 0)
    store.add_items([ItemChange("x", "d", {"price": 1, "tags": ["t"]}), ItemChange("x", "d", {"price": None})])
    assert store.read_head() == (5, 3, 5, 0)
    first, rest = store.read_changes(0, 1), store.read_changes(1)
    assert (first.position, first.events["user"].to_list(), len(first.links), first.items) == (1, ["a"], 0, [])
    assert (rest.position, rest.events["user"].to_list(), rest.links.rows()) == (5, [long_id], [(3, "a", "b")])
    assert build_item_tables(rest.items) == {"d": [{"item": "x", "price": None, "tags": ["t"]}]}
    assert first.events.select("item", "domain").rows() == [events[0][1:3]]
    assert store.read_receipt_time(1) == rest.events["received_at"][0]
    assert store.read_receipt_time(2) is None
    assert store.read_user_events(["a", "b"], 0, 10) == (store.read_head(), first.events.rows())
    assert store.read_user_events(["a"], 1, 10) == store.read_user_events([], 0, 10) == (store.read_head(), [])
    assert store.read_user_links(["a"], 0, 10, False) == store.read_user_links(["b"], 0, 10, True) == [("a", "b")]
    assert store.read_user_links(["b"], 0, 10, False) == store.read_user_links(["a"], 3, 10, False) == []

    tables = split_events(store.read_changes(0).events, has_ordinal_times=False)
    assert [table.columns[3:] for table in tables] == [["event", "timestamp"], ["timestamp", "weight"]]
    assert split_events(rest.events, has_ordinal_times=True)[0].columns == ["user", "item", "domain", "event"]
    view_rows = execute_sql(store_url, 'SELECT "timestamp", weight FROM kinrec_source_events ORDER BY 1')
    assert view_rows == [(1700000000.123456, 2), (store.read_receipt_time(1), 1)]


def test_concurrent_writers_create_one_store_and_count_each_id_once(store_url):
    def write_events(_):
        with EventStore(store_url) as store:
            batches = ([Event("a", "x", "d", id=str(start + step // 2)) for step in range(6)] for start in range(10))
            return store.store_id, sum(store.add_events(batch).accepted for batch in batches)

    with ThreadPoolExecutor(4) as pool:
        store_ids, counts = zip(*pool.map(write_events, range(4)), strict=True)
    assert (len(set(store_ids)), sum(counts)) == (1, 12)
    with EventStore(store_url) as store:
        assert store.read_changes(0).events["position"].to_list() == list(range(1, 13))


def test_deletion_removes_rows_and_keeps_earlier_events_out(store, tmp_path):
    user = "deleted-user"
    events = [Event(user, "x", "d", id="1"), Event("b", user, "people"), Event("b", "x", "d")]
    store.add_events(events, [Link(user, "b"), Link("b", user)])
    store.delete_user(user, ["people"])
    changes = store.read_changes(0)
    assert (changes.events["position"].to_list(), len(changes.links)) == ([3], 0)
    assert store.build_tombstones(changes.deletions).contains_ids(pl.Series(["b", user])).tolist() == [False, True]
    for path in tmp_path.iterdir():
        assert user.encode() not in path.read_bytes()
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    dated_events = [Event(user, "x", "d", timestamp=time.time() + offset) for offset in (-600, 600)]
    assert store.add_events([events[0], *dated_events, Event(user, "x", "d")], [Link("b", user)]) == (2, 1, 2)


def test_positions_follow_the_watermark_of_a_model_that_is_ahead(store):
    store.add_events([Event("a", "x", "d")], watermark=50)
    assert store.read_changes(50).events["position"].to_list() == [51]


def test_newer_schema_version_is_refused(store, store_url):
    execute_sql(store_url, "UPDATE kinrec_state SET schema_version = 2")
    with pytest.raises(StoreError, match=r"schema version 2.*Upgrade"):
        EventStore(store_url)


def test_closed_connections_are_replaced(postgresql, postgresql_url):
    with EventStore(postgresql_url) as store:
        store.read_head()
        database = sa.make_url(postgresql_url).database
        postgresql.execute_sql(
            f"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = '{database}'"
        )
        assert store.add_events([Event("a", "x", "d")]).accepted == store.read_head().position == 1


def test_errors_have_no_password(postgresql, tmp_path):
    url = postgresql.get_url("missing")
    locations = {
        url: "does not exist",
        url.replace(f":{PASSWORD}", "") + f"?password={PASSWORD}": "does not exist",
        url.replace(PASSWORD, f"a@{PASSWORD}"): "authentication failed",
        url.replace("postgresql", "mysql"): "must start with",
        "sqlite:///:memory:": "store must be",
        tmp_path / "missing" / "events.store": "No such file",
    }
    for location, expected in locations.items():
        with pytest.raises(KinrecError, match=expected) as error_info:
            EventStore(location)
        assert PASSWORD not in str(error_info.value)


@pytest.mark.parametrize("user", ["7", "7.0", "zoë", ".0", "a\0b"])
def test_deleted_user_is_found_among_ids_of_same_bucket(tmp_path, user):
    ids = pl.Series([*map(str, range(1000)), "7.0", "zoë", "ëoz", ".0", "a\0b"])
    with EventStore(tmp_path / "store") as store:
        store.delete_user(user)
        indices = store.find_deleted_users(ids, store.read_deletions(0, 1))
    assert ids[indices].to_list() == (["7", "7.0"] if user.startswith("7") else [user])
