"""Reading item and user attributes: their kinds, values, ids and domains."""

import gzip
from datetime import date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

import kinrec
from kinrec import KinrecError

EVENTS = pl.DataFrame({"user": ["a", "a", "b", "c"], "item": ["007", "7", "7", "x"]})
CATALOG = """\
sku,Title,category,genres,price,in_stock,published_at,zip,description,embedding
007,Blue mug,book,Action|Drama,$12.50,yes,2024-01-31,01234,"A mug, in blue,
for tea","[0.5, 1.0]"
7,1984,,Drama,,no,,20095,,
new,,tv,,"1,299.00",,2024-02-01T10:00+01:00,,New,"[1e-1, -2.0]"
"""


def read_items(items, events=EVENTS, **options):
    [frame] = kinrec.load(events, items=items, **options).get_item_frames().values()
    return frame


def read_column(name, values, directory=None, **options):
    """Return the kind and the parsed values of one column, which is read from a CSV file if `directory` is given."""
    ids = [f"i{index:03}" for index in range(len(values))]
    items = pl.DataFrame({"item": ids, name: values})
    if directory:
        items.write_csv(directory / "items.csv")
    events = pl.DataFrame({"user": "a", "item": ids})
    table = kinrec.load(events, items=directory / "items.csv" if directory else items, **options).attributes.items[0]
    return table.kinds[name], table.frame[name].to_list()


def test_text_file_gives_every_kind_with_gaps(tmp_path):
    (tmp_path / "items.csv").write_text(CATALOG)
    data = kinrec.load(EVENTS, items=tmp_path / "items.csv")
    table = data.attributes.items[0]
    assert data.items["items"].text.to_list() == ["007", "7", "new", "x"]
    assert table.has_row.tolist() == [True, True, True, False]
    assert table.roles == {"title": "Title", "published": "published_at"}
    assert {name: (kind, table.frame[name].to_list()[:3]) for name, kind in table.kinds.items()} == {
        "Title": ("text", ["Blue mug", "1984", None]),
        "category": ("category", ["book", None, "tv"]),
        "genres": ("tags", [["Action", "Drama"], ["Drama"], None]),
        "price": ("number", [12.5, None, 1299]),
        "in_stock": ("boolean", [True, False, None]),
        "published_at": ("date", [datetime(2024, 1, 31), None, datetime(2024, 2, 1, 9)]),
        "zip": ("category", ["01234", "20095", None]),
        "description": ("text", ["A mug, in blue,\nfor tea", None, "New"]),
        "embedding": ("vector", [[0.5, 1], None, [pytest.approx(0.1), -2]]),
    }
    assert data.interactions.get_published_times(0).tolist() == [1706659200, -np.inf, 1706778000, -np.inf]
    assert "  price: number, 2 items (50.0%)" in str(kinrec.check(data))


@pytest.mark.parametrize("form", ["parquet", "jsonl", "gzip", "pandas", "records", "columns"])
def test_every_format_gives_the_same_attributes(form, tmp_path):
    (tmp_path / "items.csv").write_text(CATALOG)
    expected, path = read_items(tmp_path / "items.csv"), tmp_path / f"items.{form}".replace("gzip", "csv.gz")
    writers = {
        "parquet": expected.write_parquet,
        "jsonl": expected.write_ndjson,
        "gzip": lambda path: path.write_bytes(gzip.compress(CATALOG.encode())),
    }
    objects = {"pandas": expected.to_pandas, "records": expected.to_dicts}
    objects["columns"] = lambda: expected.to_dict(as_series=False)
    if form in writers:
        writers[form](path)
    assert read_items(path if form in writers else objects[form]()).equals(expected)


@pytest.mark.parametrize(
    ("name", "cells", "kind", "expected"),
    [
        ("code", ["007", "12", None], "category", ["007", "12", None]),
        ("other", ["007", "12"], "category", ["007", "12"]),
        ("other", ["2144415921169498184", "3"], "category", ["2144415921169498184", "3"]),
        ("category_id", ["5", "12"], "category", ["5", "12"]),
        ("year", ["1999", "NA", "2004"], "number", [1999, None, 2004]),
        ("price", ["12,50 €", "3 €"], "number", [12.5, 3]),
        ("price", [*map(str, range(10)), "on request"], "number", [*range(10), None]),
        ("size", [*map(str, range(10)), "XL"], "category", [*map(str, range(10)), "XL"]),
        ("price", ["1", "2", "3", "about 4", "#DIV/0!"], "number", [1, 2, 3, None, None]),
        ("published", ["45322"], "date", [datetime(2024, 1, 31)]),
        ("other", ["cafe\u0301", "caf\u00e9"], "category", ["café", "café"]),
        ("country", ["NA", "DE"], "category", ["NA", "DE"]),
        ("gender", ["F", "F"], "category", ["F", "F"]),
        ("is_new", ["1", "0", None], "boolean", [True, False, None]),
        ("published", ["TRUE", "FALSE"], "boolean", [True, False]),
        ("other", ["['a', \"b's\"]", "[]", '["caf\\u00e9, bar"]'], "tags", [["a", "b's"], None, ["café, bar"]]),
        ("other", ["{a,b}", '{"c d"}'], "tags", [["a", "b"], ["c d"]]),
        ("other", ["a, b", "b, a", "a", "b,a,a"], "tags", [["a", "b"], ["b", "a"], ["a"], ["b", "a"]]),
        ("tags", ["1,2", "2"], "tags", [["1", "2"], ["2"]]),
        ("maker", ["Acme, Inc.", "Bolt"], "category", ["Acme, Inc.", "Bolt"]),
        ("other", ["one two three four", "五つの言葉でできた文章です"], "text", None),
        ("other", ["0.5 1 2", "1.5 0 0"], "vector", [[0.5, 1, 2], [1.5, 0, 0]]),
        ("other", ["'=1+1", "b"], "category", ["=1+1", "b"]),
    ],
)
def test_kind_of_text_cells(name, cells, kind, expected, tmp_path):
    assert read_column(name, cells, tmp_path) == (kind, expected or cells)


@pytest.mark.parametrize(
    ("name", "values", "kind", "expected"),
    [
        ("other", ["115", "221"], "category", ["115", "221"]),
        ("brand_id", [7.0, float("nan")], "category", ["7", None]),
        ("other", [1.5, float("inf")], "number", [1.5, None]),
        ("other", [[1, 2], []], "tags", [["1", "2"], None]),
        ("other", [[1.0, 2.0], [float("nan"), 1.0], None], "vector", [[1, 2], None, None]),
        ("published", [1706659200000, 0], "date", [datetime(2024, 1, 31), None]),
        ("other", [date(2024, 1, 31)], "date", [datetime(2024, 1, 31)]),
    ],
)
def test_kind_of_typed_values(name, values, kind, expected):
    assert read_column(name, values) == (kind, expected)


def test_attribute_option_overrides_or_ignores_a_column():
    assert read_column("floor", [1, 2], attribute={"floor": "category"}) == ("category", ["1", "2"])
    assert read_items({"item": ["7"], "a": [1], "b": [2]}, attribute={"a": "ignore"}).columns == ["item", "b"]


def test_nested_objects_are_flattened_and_a_pandas_index_is_the_id():
    assert read_items([{"item": "7", "size": {"width": 2.5}}]).to_dicts() == [{"item": "7", "size_width": 2.5}]
    frame = pd.DataFrame({"item": ["7", "x"], "tags": [{"b", "a"}, np.nan]}).set_index("item")
    assert read_items(frame).rows() == [("7", ["a", "b"]), ("x", None)]


def test_table_without_a_header_has_the_id_first(tmp_path):
    (tmp_path / "movies.dat").write_text("7::Toy Story of 1995::Animation|Comedy\nx::The Long Book Club::Drama\n")
    assert read_items(tmp_path / "movies.dat").row(0) == ("7", "Toy Story of 1995", ["Animation", "Comedy"])


def test_id_column_without_a_known_name_is_found_by_its_values(tmp_path):
    (tmp_path / "items.csv").write_text("Farbe;Artikelnummer\nbook;7\nrot;x\n")
    assert read_items(tmp_path / "items.csv").rows() == [("7", "book"), ("x", "rot")]


def test_last_row_of_a_repeated_id_wins_and_rows_without_an_id_are_counted():
    data = kinrec.load(EVENTS, items={"item": ["7", None, "7"], "price": [1, 2, 3]})
    assert data.get_item_frames()["items"].rows() == [("7", 3)]
    assert "replaced by a later row of their id: 1" in data.summary()
    assert "left out for a missing id: 1" in data.summary()


def test_domain_comes_from_a_column_a_name_or_the_known_ids():
    events = {"books": EVENTS, "films": pl.DataFrame({"user": ["a", "b"], "item": ["7", "f"]})}
    by_column = {"item": ["7", "7", "7"], "domain": ["books", "films", "games"], "price": [1, 2, 3]}
    frames = kinrec.load(events, items=by_column).get_item_frames()
    assert {name: frame.rows() for name, frame in frames.items()} == {"books": [("7", 1)], "films": [("7", 2)]}
    assert list(kinrec.load(events, items={"films": pl.DataFrame({"item": ["7"]})}).get_item_frames()) == ["films"]
    assert kinrec.load(events, items={"item": ["f", "g"]}).items["films"].text.to_list() == ["7", "f", "g"]
    with pytest.raises(KinrecError, match="'7' is in several domains"):
        kinrec.load(events, items={"item": ["7"]})


def test_users_without_events_join_and_links_keep_their_users():
    links = pl.DataFrame({"source": ["b"], "target": ["c"]})
    data = kinrec.load(EVENTS, links, user_features={"user": ["aa", "b"], "age": [30, 40]})
    assert data.get_user_frame().rows() == [("aa", 30), ("b", 40)]
    assert data.get_link_frame().equals(links)
    assert data.get_pairs().equals(kinrec.load(EVENTS).get_pairs())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"items": {"item": ["q"], "price": [1]}}, "describes 0 of the 3 items.*'q'.*'007'"),
        ({"items": pl.DataFrame(schema={"item": pl.String})}, "has no row with an id"),
        ({"items": {"color": ["red"]}}, "found no item column among 'color'"),
        ({"user_features": {"item": ["7"]}}, "found no user column"),
        ({"items": {"item": ["7", "x"], "v": [[1.0, 2.0], [1.0]]}}, "row 2, column 'v'.*not a vector of 2"),
        ({"items": {"item": ["7"], "a": [1], "A": [2]}}, "several columns named 'A'"),
        ({"items": {"item": ["7"], "size": ["XL"]}, "attribute": {"size": "number"}}, "row 1.*'XL' is not a number"),
        ({"items": {"item": ["7"], "size": [1]}, "attribute": {"sise": "text"}}, "Did you mean 'size'"),
        ({"attribute": {"size": "categorical"}}, "Did you mean 'category'"),
    ],
)
def test_invalid_attributes_name_the_cause(options, message):
    with pytest.raises(KinrecError, match=message):
        kinrec.load(EVENTS, **options)


@pytest.mark.parametrize(
    ("last_row", "user_item", "is_item"),
    [
        ("Total,,3.5", "x", False),
        ("Grand total:,,", "x", False),
        ("(2 rows)", "x", False),
        ("```", "x", False),
        ("Total,Film,3", "x", True),
        ("🍎,,3", "x", True),
        ("Total,,3", "Total", True),
    ],
)
def test_trailing_row_of_totals_is_no_item(tmp_path, last_row, user_item, is_item):
    (tmp_path / "items.csv").write_text(f"item,category,price\nx,Book,1.5\ny,Book,2\n{last_row}\n")
    items = read_items(tmp_path / "items.csv", [("a", "x"), ("a", user_item)])["item"]
    assert sorted(items) == sorted(["x", "y", *last_row.split(",")[:is_item]])
