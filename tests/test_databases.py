"""Tables and queries in SQLite, DuckDB and PostgreSQL, and the server's store, as input."""

import sqlite3
import sys
import traceback
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote
from uuid import UUID

import duckdb
import polars as pl
import psycopg
import pytest
from polars.testing import assert_frame_equal
from postgresql import PASSWORD
from synthetic_data import generate_follows, generate_purchases
from table_reading import read_input, read_text
from test_database_urls import INVALID_URLS, assert_redacted

import kinrec
from kinrec import KinrecError
from kinrec.cli.options import parse_tables
from kinrec.data.readers.databases import postgresql as postgresql_reader
from kinrec.data.readers.databases import sqlite as sqlite_reader
from kinrec.serving.store.event_store import EventStore
from kinrec.serving.store.records import Event, ItemChange, Link
from kinrec.utils.database_sources import DatabaseSource

UUIDS = [str(UUID(int=number * 2**100 + 7)) for number in (1, 2, 3)]
ORDERS = """CREATE TABLE orders (user_id TEXT, item_id TEXT, status TEXT);
    INSERT INTO orders VALUES ('ana', 'a//b', 'paid'), ('bo', 'x', 'open'), ('cy', '100%', 'paid')"""


@dataclass
class Database:
    kind: str
    location: str

    def execute_sql(self, script):
        if self.kind == "sqlite":
            with closing(sqlite3.connect(self.location)) as connection:
                connection.executescript(script)
        else:
            with (duckdb if self.kind == "duckdb" else psycopg).connect(self.location) as connection:
                connection.execute(script)

    def create_table(self, name, frame):
        columns = ", ".join(
            f'"{column}" {"TEXT" if dtype == pl.String else "INT"}' for column, dtype in frame.schema.items()
        )
        self.execute_sql(f"CREATE TABLE {name} ({columns}); INSERT INTO {name} VALUES {str(frame.rows())[1:-1]}")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["sqlite", "duckdb", "postgresql"])
def database(request):
    return Database(
        request.param, request.getfixturevalue("postgresql_url") if request.param == "postgresql" else "shop.db"
    )


def select_kinds(*kinds):
    return pytest.mark.parametrize("database", kinds, indirect=True)


def read_pairs(table_input):
    return read_input(table_input).rows.select("user", "item").rows()


def assert_reads_like_csv(table_input, text):
    frames = (table.rows.drop("row") for table in (read_input(table_input), read_text(text)))
    assert_frame_equal(*(frame.cast({"user": pl.String, "item": pl.String}) for frame in frames), check_exact=True)


def test_only_table_needs_no_name(database):
    database.execute_sql(ORDERS)
    assert read_pairs(database.location) == [("ana", "a//b"), ("bo", "x"), ("cy", "100%")]


def test_error_lists_the_tables(database):
    database.execute_sql(f"{ORDERS}; CREATE VIEW paid AS SELECT * FROM orders WHERE status = 'paid'")
    with pytest.raises(KinrecError, match=r"several tables: 'orders', 'paid'\. Name one, as in \S+#orders"):
        read_input(database.location)
    with pytest.raises(KinrecError, match="Did you mean 'orders'"):
        read_input(f"{database.location}#order")
    assert len(read_pairs(f"{database.location}#paid")) == 2


def test_table_name_is_quoted(database):
    name = 'Order "lines"; DROP TABLE orders --'
    database.execute_sql(f"""{ORDERS}; CREATE TABLE "{name.replace('"', '""')}" AS SELECT * FROM orders LIMIT 1""")
    assert read_pairs(f"{database.location}#{name}") == [("ana", "a//b")]
    assert len(read_pairs(f"{database.location}#orders")) == 3


@select_kinds("duckdb", "postgresql")
def test_table_in_another_schema_is_named_with_it(database):
    database.execute_sql(f"{ORDERS}; CREATE SCHEMA old; CREATE TABLE old.orders AS SELECT * FROM orders LIMIT 1")
    default_schema = "main" if database.kind == "duckdb" else "public"
    names = "old.orders", "orders", f"{default_schema}.orders"
    assert [len(read_pairs(f"{database.location}#{name}")) for name in names] == [1, 3, 3]


def test_query_is_passed_unchanged_by_the_command(run, database):
    database.execute_sql(ORDERS)
    query = "-- #1\nSELECT * FROM orders WHERE item_id = 'a//b' OR item_id LIKE '1%' OR user_id = ':a@b#c';\n"
    assert read_pairs(f"{database.location}#{query}") == [("ana", "a//b"), ("cy", "100%")]
    links = f"{database.location}#select user_id source, 'bo' target from orders where item_id = 'a//b' -- follows"
    status, stdout, _ = run("check", f"books={database.location}#{query}", "--links", links)
    assert status == 0
    assert "books: 2 interactions" in stdout
    assert "source: column 'source', such as 'ana'" in stdout


def test_query_cannot_write(database):
    database.execute_sql(ORDERS)
    for query in (
        "SELECT * FROM orders; DELETE FROM orders",
        "SELECT * FROM orders) AS query; COMMIT; DELETE FROM orders; COMMIT; SELECT * FROM (SELECT 1",
        "WITH gone AS (DELETE FROM orders RETURNING *) SELECT * FROM gone",
        "WITH one AS (SELECT 1) DELETE FROM orders RETURNING *",
        "-- export\nCOPY orders TO 'copy.csv'",
        "-- export\nVACUUM INTO 'copy.csv'",
        "-- nothing",
    ):
        with pytest.raises(KinrecError, match="Cannot read"):
            read_input(f"{database.location}#{query}")
    assert len(read_pairs(database.location)) == 3
    assert not Path("copy.csv").exists()


@select_kinds("postgresql")
def test_function_cannot_write(database):
    database.execute_sql("CREATE SEQUENCE numbers")
    with pytest.raises(KinrecError, match="read-only transaction"):
        read_input(f"{database.location}#SELECT nextval('numbers') AS user_id, 1 AS item")


@pytest.mark.parametrize("source", ["no.db", "no.db#orders", "sqlite:///no.db", "duckdb:///no#orders", "no#SELECT 1"])
def test_missing_file_is_not_created(source):
    with pytest.raises(KinrecError, match=r"Cannot read no(\.db)?: No such file"):
        read_input(source)
    assert not list(Path().iterdir())


@select_kinds("sqlite", "duckdb")
def test_file_is_recognized_by_its_content(database):
    database.execute_sql(ORDERS)
    path = Path(database.location).rename("a=b?c#d")
    for source in path, f"{path}#orders", f"{path}/orders", f"{database.kind}:///{path.absolute()}#orders":
        assert len(read_pairs(*parse_tables([str(source)]))) == 3
    assert read_text("user,item\na,b\n", name="text.db").rows["user"].to_list() == ["a"]


def test_empty_database_and_table_are_errors(database):
    database.execute_sql("CREATE TABLE orders (user_id INT, item_id INT)")
    with pytest.raises(KinrecError, match="hold no interactions"):
        kinrec.load(database.location)
    database.execute_sql("DROP TABLE orders")
    with pytest.raises(KinrecError, match="has no table"):
        kinrec.load(database.location)


@select_kinds("duckdb", "postgresql")
@pytest.mark.parametrize(
    ("id_type", "ids"),
    [
        ("BIGINT", [2**63 - 1, 2**63 - 2, -1]),
        ("NUMERIC(38, 0)", [10**30 + 1, 10**30 + 2, 3]),
        ("NUMERIC(22, 2)", [2**53 + 1, 2**53 + 2, 3]),
        ("UUID", UUIDS),
        ("TEXT", ["007", 'a,"b"\nc', "é\\."]),
    ],
)
def test_types_read_like_the_csv(database, monkeypatch, id_type, ids):
    monkeypatch.setattr(postgresql_reader, "BATCH_ROWS", 2)
    if database.kind == "postgresql":
        database.location += f"?options={quote('-c timezone=Asia/Kolkata -c DateStyle=German')}"
    times = ["2024-03-31T02:30:00.25+02:00", "1899-12-31T23:00:00-05:00", None]
    columns = {"user": list(map(str, ids)), "item": ["1", None, "3"], "quantity": ["2", None, "1.125"], "time": times}
    frame = pl.DataFrame({**columns, "clicked": ["true", "false", None]})
    rows = ", ".join(
        f"({', '.join('NULL' if cell is None else f'$${cell}$$' for cell in row)})" for row in frame.rows()
    )
    database.execute_sql(
        f'CREATE TABLE t ("user" {id_type}, item SMALLINT, quantity NUMERIC(9, 3), time TIMESTAMPTZ, clicked BOOLEAN, '
        f'unused INTERVAL[]); INSERT INTO t ("user", item, quantity, time, clicked) VALUES {rows}'
    )
    assert_reads_like_csv(database.location, frame.write_csv())


@select_kinds("sqlite")
@pytest.mark.parametrize("batch_rows", [1, 2, 100])
def test_mixed_sqlite_types_read_like_the_csv(database, monkeypatch, batch_rows):
    monkeypatch.setattr(sqlite_reader, "BATCH_ROWS", batch_rows)
    database.execute_sql(
        f"""CREATE TABLE t (user, item, quantity, time, session); INSERT INTO t VALUES
        (NULL, 1, 1, 1700000000, x'{UUID(UUIDS[0]).hex}'), (9007199254740993, 2.0, 2.5, 1700000000.123456, NULL),
        (7.0, NULL, '', '2024-01-31 10:30:00+01:00', NULL), ('7', 3, '3', NULL, NULL), ('ana', '', NULL, '', NULL)"""
    )
    assert_reads_like_csv(
        database.location,
        f"user,item,quantity,time,session\n,1,1,1700000000,{UUIDS[0]}\n9007199254740993,2,2.5,1700000000.123456,\n"
        "7,,,2024-01-31 10:30:00+01:00,\n7,3,3,,\nana,,,,\n",
    )


@pytest.mark.parametrize("is_typed", [True, False])
def test_attributes_read_like_the_csv(database, is_typed):
    types = {"item": "TEXT", "price": "DECIMAL(9, 2)", "pages": "INT", "in_stock": "BOOLEAN", "published": "DATE"}
    rows = [("x", "9.50", "120", "true", "2024-01-31"), ("y", "12.00", "300", "false", "2023-05-01")]
    columns = ", ".join(f"{name} {sql_type if is_typed else 'TEXT'}" for name, sql_type in types.items())
    database.execute_sql(f"CREATE TABLE t ({columns}); INSERT INTO t VALUES {str(rows)[1:-1]}")
    pl.DataFrame(rows, list(types), orient="row").write_csv("items.csv")
    frames = (kinrec.load([("a", "x")], items=items).get_item_frames() for items in (database.location, "items.csv"))
    assert_frame_equal(*(frame["items"] for frame in frames))


@select_kinds("duckdb", "postgresql")
def test_arrays_are_tags_and_vectors(database):
    query = "SELECT 'x' AS item, ARRAY['a b', 'c'] AS labels, ARRAY[0.5, 1.5]::FLOAT8[] AS embedding"
    database.execute_sql(ORDERS)
    frame = kinrec.load([("a", "x")], items=f"{database.location}#{query}").get_item_frames()["items"]
    assert frame.select("labels", "embedding").rows() == [(["a b", "c"], [0.5, 1.5])]


def test_commands_read_every_table_and_keep_no_password(run, database):
    purchases, follows = generate_purchases("book"), generate_follows()
    database.create_table("purchases", purchases.select("user", "item"))
    database.create_table("follows", follows)
    events, links = f"books={database.location}#purchases", f"{database.location}#follows"
    attributes = "--items", f"{database.location}#SELECT DISTINCT item, 'Title' AS title FROM purchases"
    attributes += "--user-features", f'{database.location}#SELECT DISTINCT "user", 30 AS age FROM purchases'
    new_user = f"{database.location}#SELECT 'new' AS user_id, min(item) AS item FROM purchases"
    lists = f"{database.location}#purchases"
    results = [
        run("fit", events, "--links", links, *attributes, "--model", "popular", "--out", "shop.kinrec"),
        run("update", "shop.kinrec", new_user, "--links", links, *attributes),
        run("recommend", "shop.kinrec", "--users", new_user, "--exclude", new_user, "--out", "lists.csv"),
        run("compare", events, "--model", "popular", "--lists", lists, "--out", "results"),
    ]
    assert [status for status, *_ in results] == [0] * 4, results
    assert pl.read_csv("lists.csv").select("user", "title").unique().rows() == [("new", "Title")]
    assert PASSWORD not in str(results)
    assert not any(PASSWORD.encode() in file.read_bytes() for file in Path().rglob("*") if file.is_file())


@select_kinds("sqlite")
def test_output_cannot_replace_the_database(run, database):
    database.execute_sql(ORDERS)
    for source in "shop.db#orders", "sqlite:///shop.db":
        assert "it is one of the inputs" in run("fit", source, "--out", "shop.db")[2]


@pytest.mark.parametrize(
    ("argument", "name", "database", "selector"),
    [
        ("postgresql://db/shop?sslmode=require#orders", None, "postgresql://db/shop?sslmode=require", "orders"),
        ("books=postgres://ana:a=#(b@db/shop", "books", "postgres://ana:a=#(b@db/shop", ""),
        ("postgresql://db:5432#SELECT 'a@b#c'", None, "postgresql://db:5432", "SELECT 'a@b#c'"),
        ("shop.db#SELECT 1 WHERE 1=1", None, Path("shop.db"), "SELECT 1 WHERE 1=1"),
        ("c#=shop.db#SELECT 1 WHERE 1=1", "c#", Path("shop.db"), "SELECT 1 WHERE 1=1"),
    ],
)
def test_only_a_domain_name_is_split_off(argument, name, database, selector):
    source = DatabaseSource(database, selector)
    assert parse_tables([argument]) == [{name: source} if name else source]


def test_lists_of_sources_are_not_taken_for_rows(database):
    database.execute_sql(ORDERS)
    source = f"{database.location}#orders"
    assert list(kinrec.load({"books": [source], "films": [source]}).domains) == ["books", "films"]


@pytest.mark.parametrize("suffix", ["", "#orders", "#SELECT 1"])
def test_errors_have_no_password(run, postgresql, suffix):
    address = f"127.0.0.1:{postgresql.port}/postgres"
    wrong_passwords = [f"postgresql://kinrec:hunter{mark}2000@{address}" for mark in "@#?=: "]
    wrong_passwords += [f"postgresql://kinrec@{address}?password=hunter{mark}2000" for mark in "@#"]
    for url in [*wrong_passwords, *INVALID_URLS, "ana:hunter=2000@db/shop"]:
        with pytest.raises(KinrecError, match="authentication failed" if url in wrong_passwords else None) as error:
            kinrec.load(url + suffix)
        output = traceback.format_exception(error.value, limit=0), DatabaseSource.parse(url + suffix)
        assert_redacted(str((output, run("check", url + suffix))).replace(str(postgresql.port), ""))


@pytest.mark.parametrize("arguments", [("info",), ("info", "shop.kinrec"), ("fit", "a.csv", "--out")])
def test_misplaced_url_is_shown_without_its_password(run, arguments):
    status, _, stderr = run(*arguments, "postgresql://ana:hunter2000@db/shop")
    assert status == 2
    assert "ana:***@db" in stderr
    assert_redacted(stderr)


@select_kinds("duckdb", "postgresql")
def test_missing_driver_names_the_extra(database, monkeypatch):
    database.execute_sql(ORDERS)
    monkeypatch.setitem(sys.modules, "duckdb" if database.kind == "duckdb" else "psycopg", None)
    monkeypatch.delitem(sys.modules, f"kinrec.data.readers.databases.{database.kind}", raising=False)
    with pytest.raises(KinrecError, match=rf"pip install 'kinrec\[{database.kind}\]'"):
        read_input(database.location)


def test_open_store_gives_its_events_links_and_items(store_url):
    with closing(EventStore(store_url)) as store:
        events = [
            Event("ana", "x", "books", timestamp=1e9),
            Event("bo", "y", "books", weight=2),
            Event("cy", "x", "books"),
        ]
        store.add_events(events, [Link("ana", "bo"), Link("cy", "bo")])
        store.add_items(
            [ItemChange("x", "books", {"price": 1, "tags": ["a"]}), ItemChange("y", "books", {"size": "L"})]
        )
        store.add_items([ItemChange("x", "books", {"price": 2.5})])
        store.delete_user("cy")
        catalog = pl.DataFrame({"item": ["x", "y"], "price": [9.0, 8.0]})
        data = kinrec.load(store_url, store_url, items=[catalog, store_url])
    assert data.to_frame().select("domain", "user", "item", "weight").rows() == [
        ("books", "ana", "x", 1),
        ("books", "bo", "y", 2),
    ]
    assert data.to_frame().drop_nulls("timestamp").height == 2
    assert data.get_link_frame().rows() == [("ana", "bo")]
    items = data.get_item_frames()["books"].select("item", "price", "tags", "size")
    assert items.rows() == [("x", 2.5, ["a"], None), ("y", 8.0, None, "L")]
    assert "rating" not in data.summary()
