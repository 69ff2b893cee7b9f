"""`kinrec.load`: ids, domains, links, options and the summary."""

from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_data import build_table, fit_quickly, generate_purchases, get_events, write_file

import kinrec
from kinrec import KinrecError
from kinrec.data.ids import UNKNOWN_INDEX, Vocabulary

LINK_COLUMNS = ("source", "target")


def test_headerless_columns_are_user_item_rating_timestamp(tmp_path):
    data = kinrec.load(write_file(tmp_path, "1,10,5,1000\n2,10,4,2000\n"))
    assert get_events(data) == [("1", "10", 1), ("2", "10", 1)]
    assert data.domains["items"].interactions["time"].to_list() == [1000, 2000]
    assert "positive ratings: above 2.5" in data.summary()


def test_integer_text_and_float_ids_are_one_user(tmp_path):
    with_null = pd.DataFrame({"user": [7, None], "item": ["c", "c"]})
    with_null.to_csv(tmp_path / "null.csv", index=False)
    data = kinrec.load([build_table([(7, "a")]), build_table([("7", "b")]), with_null, tmp_path / "null.csv"])
    assert data.users.ids.to_list() == ["7"]
    assert data.notes["rows left out for a missing user, item or domain"] == 2


def test_large_integer_ids_are_exact():
    ids = [2**53 + 1, 2**53 + 2, 2**64 - 1]
    data = kinrec.load(pl.DataFrame({"user": pl.Series(ids, dtype=pl.UInt64), "item": 1}))
    assert sorted(kinrec.fit(data, "popular").recommend(ids, keep_seen=True)["user"]) == ids


@given(st.lists(st.integers(-40, 40) | st.integers(-(2**63), 2**63 - 1), min_size=2), st.integers(1, 30))
def test_dense_and_sparse_integer_ids_are_found(ids, known_count):
    vocabulary = Vocabulary.from_columns([pl.Series(ids[:known_count])])
    known_ids = vocabulary.ids.to_list()
    assert known_ids == sorted(set(ids[:known_count]), key=str)
    expected = [known_ids.index(value) if value in known_ids else UNKNOWN_INDEX for value in ids]
    assert vocabulary.get_indices(pl.Series(ids)).tolist() == expected
    assert vocabulary.find_indices(pl.Series(ids).cast(pl.String)).tolist() == expected


def test_repeated_pair_sums_weights_and_keeps_latest_time():
    rows = [("a", "x", 1, date(1970, 1, 3)), ("a", "x", 2, date(1970, 1, 2))]
    data = kinrec.load(build_table(rows, ("user", "item", "weight", "timestamp")))
    assert data.domains["items"].interactions.select("weight", "time").rows() == [(3, 2 * 86400)]


def test_non_positive_weights_are_counted_in_summary():
    data = kinrec.load(
        pl.DataFrame({"user": "a", "item": list("vwxyz"), "weight": [0, -1, np.nan, None, 2.0]}, strict=False)
    )
    assert get_events(data) == [("a", "z", 2)]
    assert "events: 1 positive, 3 seen, 1 negative" in data.summary()


def test_self_links_and_repeated_links_are_counted():
    links = build_table([("a", "a"), ("a", "b"), ("a", "b"), ("links-only", "a")], ("follower", "followee"))
    data = kinrec.load(build_table([("a", "x"), ("b", "x")]), links)
    assert data.interactions.social_graph.toarray().tolist() == [[0, 1, 0], [0, 0, 0], [1, 0, 0]]
    assert data.notes == {
        "self-links left out": 1,
        "repeated links merged": 1,
        "users known only from links": 1,
        "users who follow nobody": 1,
    }


def test_tables_of_one_domain_are_concatenated():
    mixed = build_table([("a", "x", "books"), ("a", "y", "films")], ("user", "item", "domain"))
    data = kinrec.load([mixed, {"books": build_table([("b", "z")])}])
    assert get_events(data, "books") == [("a", "x", 1), ("b", "z", 1)]
    assert get_events(data, "films") == [("a", "y", 1)]


def test_columns_can_be_named():
    frame = build_table([("a", "x")], ("kunde", "artikel"))
    assert get_events(kinrec.load(frame, columns={"user": "kunde", "item": "artikel"})) == [("a", "x", 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([build_table([("a", "x")], ("kunde", "item"))], "found no user column among 'kunde', 'item'"),
        ([build_table([(1, 2, 3)], ("user", "movie", "book"))], "'movie' and 'book' could each be the item"),
        (
            [build_table([("a", "x", "1"), ("a", "y", "two")], ("user", "item", "weight"))],
            "row 2, column 'weight': 'two'",
        ),
        ([build_table([("a", "x", float("inf"))], ("user", "item", "weight"))], "row 1, column 'weight'"),
        ([build_table([(2.0**60, "x")])], "too large to be exact"),
        ([build_table([("a", "x", 0)], ("user", "item", "weight"))], "hold no interactions"),
        ([build_table([("a", "x")]), build_table([("A", "B")], LINK_COLUMNS)], "0 of the 2 users in the links"),
        (
            [
                {
                    "books": generate_purchases("book"),
                    "films": generate_purchases("film").select(user="item", item="user"),
                }
            ],
            "share 0 users.*swapped",
        ),
        (["missing.csv"], "Cannot read missing.csv"),
        ([np.zeros((2, 2))], "must be a path, a Polars, pandas or Arrow table"),
    ],
)
def test_invalid_table_error_names_the_cause(arguments, message):
    with pytest.raises(KinrecError, match=message):
        kinrec.load(*arguments)


RATINGS = build_table(
    [("a", "x", 5), ("a", "y", 1), ("b", "y", 4), ("b", "z", 3.5), ("c", "z", 2), ("c", "w", None), ("d", "z", 5)],
    ("user", "item", "rating"),
)


def test_min_rating_applies_only_to_tables_with_ratings():
    data = kinrec.load([RATINGS, build_table([("e", "x")])], min_rating=3.5)
    assert [event[:2] for event in get_events(data)] == [("a", "x"), ("b", "y"), ("b", "z"), ("d", "z"), ("e", "x")]
    assert "seen events with a rating below 3.5 or none: 3" in data.summary()


@pytest.mark.parametrize("name", ["auto", "ials", "knn", "popular"])
def test_low_rated_items_are_not_recommended_also_with_fresh_rows(name, tmp_path):
    fit_quickly(kinrec.load(RATINGS, min_rating=3.5), name).save(tmp_path / "model")
    model, fresh_rows = kinrec.open(tmp_path / "model"), build_table([("new", "z", 1), ("a", "z", 2)], RATINGS.columns)
    assert model.recommend("a")["item"].to_list() == ["z"]
    assert sorted(model.recommend("c")["item"]) == ["x", "y"]
    assert len(model.recommend("a", keep_seen=True)) == 3
    recommendations = model.recommend(["a", "new"], history=fresh_rows)
    assert sorted(recommendations.select("user", "item", "basis").rows()) == [
        ("new", "x", "popular"),
        ("new", "y", "popular"),
    ]


def test_links_are_directed_by_default():
    rows, links = (
        build_table([("a", "x"), ("b", "y"), ("c", "y")]),
        build_table([("a", "b"), ("b", "c"), ("c", "b")], LINK_COLUMNS),
    )
    assert kinrec.load(rows, links).interactions.social_graph.toarray().tolist() == [[0, 1, 0], [0, 0, 1], [0, 1, 0]]
    data = kinrec.load(rows, links, undirected=True)
    assert data.interactions.social_graph.toarray().tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    assert data.notes == {"links added in the other direction": 1}
    assert (
        fit_quickly(data, "knn").recommend("new", links=build_table([("a", "new")], LINK_COLUMNS))["basis"][0]
        == "friends"
    )


def test_fresh_rows_use_the_read_options_of_the_fit():
    rows = build_table([("a", "x", "1,500"), ("b", "y", "2")], ("kunde", "item", "weight"))
    model = fit_quickly(kinrec.load(rows, columns={"user": "kunde"}, decimal="comma"), "knn")
    assert model.recommend("c", history=rows[:1].with_columns(kunde=pl.lit("c"))).rows()[0][2] == "y"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_rating": 9}, "hold no interactions.*below 9"),
        ({"min_rating": float("nan")}, "must be a finite number"),
        ({"min_rating": 3, "columns": {"rating": ""}}, "no table has a rating column"),
        ({"undirected": True}, "none are given"),
        ({"dates": "dmy"}, "day-first"),
        ({"decimal": ","}, "comma"),
        ({"columns": {"buyer": "user"}}, "no column role 'buyer'"),
        ({"columns": {"weight": "plays"}}, "No table has the column 'plays'"),
    ],
)
def test_inapplicable_option_is_rejected(options, message):
    with pytest.raises(KinrecError, match=message):
        kinrec.load(RATINGS, **options)


def test_summary_shows_roles_unused_columns_and_encoding(tmp_path):
    path = write_file(tmp_path, "customer_id,sku,qty,note\nana,x,2,gift\nbo,y,1,\n")
    for summary in kinrec.load(path).summary(), kinrec.check(path).summary:
        for expected in "user: column 'customer_id', such as 'ana'", "unused columns: 'note'", "encoding utf":
            assert expected in summary


def test_domain_without_positive_events_is_rejected_with_the_cause():
    rows = build_table([("a", "x", "books", 1), ("a", "y", "films", 0)], ("user", "item", "domain", "weight"))
    with pytest.raises(KinrecError, match=r"no interactions in 'films'.*zero or missing weight: 1"):
        kinrec.load(rows)


def test_errors_of_several_tables_are_reported_together():
    with pytest.raises(KinrecError, match=r"(?s)no user column.*no target column"):
        kinrec.load(build_table([("a", "x")], ("kunde", "item")), build_table([("a", "b")], ("source", "wer")))
