"""Column roles are inferred correctly, reported, and refused where the values contradict them."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.io import mmwrite
from scipy.sparse import coo_array
from table_reading import build_selector, read_input, read_text

import kinrec
from kinrec import KinrecError
from kinrec.data.readers.columns import LINK_SCHEMA, TITLE_SCHEMA
from kinrec.data.readers.recommendations import read_recommendations

RNG = np.random.default_rng(0)
PAIRS = [(str(user), str(item)) for user in range(1, 9) for item in RNG.choice(range(200, 215), 4, replace=False)]
USERS, ITEMS = map(list, zip(*PAIRS, strict=True))
RATINGS = RNG.integers(1, 6, len(PAIRS)).tolist()
DURATIONS = RNG.integers(20, 900, len(PAIRS)).tolist()
UNIX_TIMES = RNG.integers(16 * 10**8, 17 * 10**8, len(PAIRS)).tolist()
DATES = [f"2024-03-{day:02}" for day in RNG.integers(1, 29, len(PAIRS))]
EVENT_TYPES = ["purchase", "play"] * (len(PAIRS) // 2)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def format_csv(header, *columns):
    rows = [",".join(map(str, row)) for row in zip(*columns, strict=True)]
    return "\n".join([header, *rows] if header else rows)


def get_pairs(table):
    return table.rows.select(pl.col("user", "item").cast(pl.String)).rows()


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ([RATINGS, UNIX_TIMES], {"rating": "3", "timestamp": "4"}),
        ([DATES], {"timestamp": "3"}),
        ([UNIX_TIMES, RATINGS], {"timestamp": "3", "rating": "4"}),
        ([DURATIONS], {"weight": "3"}),
        ([[1, 1, 1, 1, 1, 2, 2, 3] * 3 + [1, 1, 1, 1, 1, 1, 2, 2]], {"weight": "3"}),
        ([EVENT_TYPES, DATES], {"event": "3", "timestamp": "4"}),
        ([[f"A review of item {item}" for item in ITEMS]], {}),
    ],
)
def test_unnamed_columns_get_roles_from_their_values(columns, expected):
    assert read_text(format_csv("", USERS, ITEMS, *columns)).header == {"user": "1", "item": "2", **expected}


def test_min_rating_keeps_an_unnamed_column_a_rating_on_any_scale():
    assert read_text(format_csv("", USERS, ITEMS, DURATIONS), min_rating=50).header["rating"] == "3"


@pytest.mark.parametrize(
    ("header", "columns", "message", "options"),
    [
        ("", [USERS, ITEMS, EVENT_TYPES, DURATIONS], "column 4.*--column weight=4", {"weight": "4"}),
        ("user,item,views,time", [USERS, ITEMS, RATINGS, DURATIONS], "column 'time'", {"timestamp": "time"}),
        ("user,item,rating", [USERS, ITEMS, EVENT_TYPES], "'purchase'.*--column rating= ", {"rating": ""}),
        ("user,item,score", [USERS, ITEMS, UNIX_TIMES], "too large for a rating", {"timestamp": "score"}),
        ("", [USERS, DATES, ITEMS], "column 2 has values such as '2024.*--column item=NUMBER", {"item": "3"}),
        ("item_id,user_id,product_id", [DURATIONS, USERS, ITEMS], "'item_id' and 'product_id'", {"item": "product_id"}),
        ("item_id,user_id,sku", [range(len(PAIRS)), USERS, ITEMS], "'item_id' and 'sku'", {"item": "sku"}),
        ("user_id,customer_id,item", [["9"] + [""] * 31, USERS, ITEMS], "'user_id' and 'cus", {"user": "customer_id"}),
    ],
)
def test_contradicted_role_is_refused_with_the_option_that_resolves_it(header, columns, message, options):
    text = format_csv(header, *columns)
    with pytest.raises(KinrecError, match=message):
        read_text(text)
    assert get_pairs(read_text(text, columns=options)) == PAIRS


def test_increasing_numbers_named_time_are_ordinal_timestamps():
    assert read_text(format_csv("user,item,time", USERS, ITEMS, sorted(DURATIONS))).time_scale == "ordinal"


def test_one_error_lists_every_required_option():
    with pytest.raises(KinrecError, match=r"--column user=NAME.*--column item=NAME.*--decimal.*--dates"):
        read_text("who;what;qty;date\n" + "a;x;1,500;01/02/2024\n" * 5)


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("kunde,artikel", ["ana,mug"]),
        ("u,i", ["k1,g1", "k2,g1", "k2,g2"]),
        ("klant,goed", ["k1,g1", "k2,g1", "k2,g2"]),
        ("klant,goed", [f"{user},{item}" for user in ("ana", "bo", "cy") for item in ("mug", "tin", "hat")]),
    ],
)
def test_unrecognized_header_is_not_read_as_data(header, rows):
    text, (user, item) = "\n".join([header, *rows]), header.split(",")
    with pytest.raises(KinrecError, match=f"--column user={user} --column item={item}"):
        read_text(text)
    assert len(read_text(text, columns={"user": user, "item": item}).rows) == len(rows)
    assert len(read_text(text, columns={"user": "1", "item": "2"}).rows) == len(rows) + 1


def test_report_shows_roles_samples_unused_columns_and_format():
    assert read_text("Customer ID;SKU;Note\nJosé;x;hello\n".encode("cp1252")).report.format_lines() == [
        "rows.csv, encoding cp1252, separator ';'",
        "  user: column 'Customer ID', such as 'José'",
        "  item: column 'SKU', such as 'x'",
        "  unused columns: 'Note'",
    ]


def test_suspicious_first_column_is_a_warning():
    reviewers = [f"R{number}" for number in range(len(PAIRS))]
    assert "--column user=2 --column item=1" in read_text(format_csv("", USERS, reviewers)).report.warnings[0]
    assert "numbers the rows" in read_text(format_csv("", range(len(PAIRS)), USERS, ITEMS)).report.warnings[0]
    assert read_text(format_csv("", USERS, ITEMS)).report.warnings == ()


@pytest.mark.parametrize("index", [True, False])
def test_pandas_default_header_and_index_are_skipped(index):
    text = pd.DataFrame(zip(USERS, ITEMS, DURATIONS, strict=True)).to_csv(index=index)
    table = read_text(text)
    assert get_pairs(table) == get_pairs(read_text(text, columns=table.pinned_columns)) == PAIRS


@pytest.mark.parametrize("options", [{}, {"index_label": "user"}, {"index": False, "header": False}])
def test_pivot_table_is_refused_by_name(options):
    ratings = pd.DataFrame({"user": USERS, "item": ITEMS, "rating": RATINGS})
    matrix = ratings.pivot_table("rating", "user", "item", fill_value=0).rename_axis(index=None)
    with pytest.raises(KinrecError, match="pivot table"):
        read_text(matrix.to_csv(**options))


@pytest.mark.parametrize("text", ["0 7 8 9\n1 7\n2\n", "0\t7\t8\t9\t6\n1\t7\n", "0 7 8 9 6\n1 7 8 9 5\n"])
def test_adjacency_list_gives_a_row_per_neighbor(text):
    lines = [line.split() for line in text.splitlines()]
    expected = [(user, item) for user, *items in lines for item in items]
    assert get_pairs(read_text(text)) == read_text(text, LINK_SCHEMA).rows["source", "target"].rows() == expected


def test_matrix_market_file_keeps_its_row_and_column_numbers():
    mmwrite("ratings.mtx", coo_array(([5, 3], ([0, 2], [1, 0]))))
    assert read_input("ratings.mtx").rows["user", "item", "weight"].rows() == [(1, 2, 5), (3, 1, 3)]
    assert "1 positive" in kinrec.load("ratings.mtx", columns={"rating": "3"}, min_rating=4).summary()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "Name,Email,Created at,Lineitem quantity,Lineitem name,Lineitem sku\n#1,a@x.org,2024-05-11,2,Mug,",
            {"user": "Email", "item": "Lineitem name", "weight": "Lineitem quantity", "timestamp": "Created at"},
        ),
        (
            "event_date,event_timestamp,event_name,user_pseudo_id,user_id,item_id\n20240101,1704100000000000,view,5.1,,7",
            {"user": "user_pseudo_id", "item": "item_id", "timestamp": "event_timestamp", "event": "event_name"},
        ),
        (
            "t_dat,customer_id,article_id,price\n2020-09-11,c1,0106,0.05",
            {"user": "customer_id", "item": "article_id", "timestamp": "t_dat"},
        ),
        (
            "user,item,release_date,watch_time,viewed_at,order_id,liked\na,x,1999-01-01,35,2024-01-01,9,yes",
            {"user": "user", "item": "item", "timestamp": "viewed_at", "session": "order_id", "label": "liked"},
        ),
        ("user,item,label\na,x,Blue Note", {"user": "user", "item": "item"}),
    ],
)  # fmt: skip
def test_common_exports_need_no_options(text, expected):
    assert read_text(text).header == expected


def test_column_chosen_by_its_values_is_pinned_for_later_tables():
    pinned = read_text("user_id,anonymous_id,item\n,a1,x\n,a2,y\n").pinned_columns
    assert get_pairs(read_text("user_id,anonymous_id,item\n7,a1,z\n", columns=pinned)) == [("a1", "z")]
    pinned = read_text("user,item,vote\na,x,5\nb,x,2\n").pinned_columns
    assert read_text("user,item,vote\na,x,1\n", columns=pinned).header["rating"] == "vote"


@pytest.mark.parametrize(
    ("text", "role", "expected"),
    [
        ("source,target,weight,trust\na,b,5,True\nb,c,5,False", "weight", [1, 0]),
        ("source,target,Rating\na,b,10\nb,c,-10", "rating", [10, -10]),
        ("source,target,relation\na,b,trust\nb,c,distrust", "event", ["trust", "distrust"]),
        ("a,b,(1)\nb,c,2-\nc,a,−3", "weight", [-1, -2, -3]),
        ("a,b,1\nb,c,distrust", "event", [None, "distrust"]),
        ("Source Destination Timestamp\n1 2 1500000000", "target", ["2"]),
    ],
)
def test_link_signs_and_types_are_parsed(text, role, expected):
    assert read_text(text, LINK_SCHEMA).rows[role].to_list() == expected


def test_unquoted_separators_stay_in_a_title_only_if_no_other_text_column_could_have_them():
    assert read_text("id,year,title\n1,1999,Red, White\n2,2000,Blue", TITLE_SCHEMA).rows["title"][0] == "Red, White"
    with pytest.raises(KinrecError, match=r"row 2, column 4.*--separator"):
        read_text("id,author,title\n1,Lind, Bo,Red\n", TITLE_SCHEMA)


@pytest.mark.parametrize("text", ["id,email,note\n1,bo@x.org,hi\n", "id,ticket,requester\n1,T7,2\n"])
def test_id_column_beside_another_user_column_is_refused(text):
    Path("forget.csv").write_text(text)
    with pytest.raises(KinrecError, match=r"'id' and '(email|requester)' could each be the user"):
        build_selector(users=["1", "2"]).read_user_ids(Path("forget.csv"))


def test_several_known_ids_in_one_line_are_refused():
    Path("exclude.txt").write_text("mug,tin\n")
    with pytest.raises(KinrecError, match="several ids in one line"):
        build_selector(items=["mug", "tin"]).read_items(Path("exclude.txt"), "exclude")


def test_null_markers_leave_other_ids_intact():
    table = read_text("user,item,order_id\n7.0,None,1.23457E+15\nNULL,mug,1\n")
    assert get_pairs(table) == [("7", "None"), (None, "mug")]


@pytest.mark.parametrize("first", ["video", "item", "Product", "video game"])
def test_known_item_in_the_first_row_is_not_a_header_and_unknown_ids_are_named(first):
    Path("exclude.txt").write_text(f"{first}\nmug\nghost\n")
    selector = build_selector(items=[first, "mug"])
    assert selector.read_items(Path("exclude.txt"), "exclude")[0]["item"].to_list() == [first, "mug", "ghost"]
    selector.read_user_indices(["nobody"], "only")
    assert selector.unknown_ids == {"exclude": ["ghost"], "only": ["nobody"]}


@pytest.mark.parametrize(
    "text", ["a,x,1\na,y,2\nb,y,1\n", "a,y,0.2\na,x,0.9\nb,y,0.1\n", "user,item,rank\na,y,2\na,x,1"]
)
def test_recommendation_lists_are_ordered_by_rank_or_score(text):
    Path("rows.csv").write_text(text)
    assert read_recommendations("rows.csv", ["items"], "lists").filter(user="a")["item"].to_list() == ["x", "y"]
