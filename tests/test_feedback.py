"""The feedback rule: which events and links are positive, seen or negative."""

import numpy as np
import polars as pl
import pytest
from synthetic_data import build_table, get_events, write_file

import kinrec
from kinrec.data.feedback import Reason, classify_type
from kinrec.data.rating_scales import infer_rating_threshold


def get_positive_items(data, user):
    return {item: weight for owner, item, weight in get_events(data) if owner == user}


def fit_popular(tables, **options):
    return kinrec.fit(kinrec.load(tables, **options), "popular")


@pytest.mark.parametrize(
    ("column", "bad_value", "good_value"),
    [
        ("rating", 1, 5),
        ("rating", 0, 4),
        ("rating", -1, 1),
        ("stars", 4, 10),
        ("rating", 0, 1),
        ("clicked", 0, 1),
        ("liked", False, True),
        ("label", "no", "yes"),
        ("weight", 0, 3),
        ("quantity", -1, 1),
        ("event_type", "dislike", "purchase"),
        ("event", "ThumbsDown", "view"),
        ("action", "impression", "click"),
        ("review_score", 1, 5),
        ("Rating (1-5)", 1.5, 4.5),
        ("rating", "👎", "👍"),
        ("purchased", 0, 1),
        ("vote", -1, 1),
        ("thumbs", "down", "up"),
        ("isDisliked", True, False),
        ("returned", True, None),
        ("Financial Status", "refunded", "partially_refunded"),
        ("feedback", "not_for_me", "love"),
        ("transaction_type", "refund", "sale"),
        ("swipe", "left", "right"),
        ("type", "dislike", "like"),
    ],
)
def test_non_positive_events_mark_an_item_as_seen_and_never_promote_it(column, bad_value, good_value):
    rows = [(f"u{number}", "awful", bad_value) for number in range(30)]
    rows += [(f"v{number}", "great", good_value) for number in range(20)] + [("fan", "awful", good_value)]
    data = kinrec.load(build_table(rows, ("user", "item", column)))
    assert "events: 21 positive" in data.summary()
    model = kinrec.fit(data, "popular")
    assert model.recommend("new")["item"].to_list() == ["great", "awful"]
    assert model.recommend("u0")["item"].to_list() == ["great"]


@pytest.mark.parametrize(
    ("ratings", "expected"),
    [
        ([1, 2, 3, 4, 5], 2.5),
        ([3, 4], 2.5),
        ([-1, 1, 6, 9], 5),
        ([-10, 2, 10], 0),
        ([0.1, 0.9], 0.5),
        ([20, 60, 85, 100], 50),
        ([1, 2, 3, 4, 5] * 100 + [99], 2.5),
        ([1] * 50 + [2, 3, 12, 17, 40], 0),
        ([3, 800], 0),
        ([1] * 12 + [2] * 7 + [3] * 4 + [4, 5, 8], 0),
        ([10, 15, 20] * 4 + [90, 100] * 4, 50),
    ],
)
def test_threshold_is_the_scale_midpoint_and_zero_for_counts(ratings, expected):
    assert infer_rating_threshold(np.array(ratings, float)) == expected


@pytest.mark.parametrize("rating", [0, 1, 5])
def test_constant_rating_column_is_no_scale(rating):
    assert len(get_events(kinrec.load(pl.DataFrame({"user": ["a", "b"], "item": "x", "rating": rating})))) == 2


@pytest.mark.parametrize(
    "columns",
    [
        {"type": ["hidden object", "puzzle", "racing"]},
        {"product_rating": [1.3, 4.6, 4.1]},
        {"movie_rating": ["R", "PG", "G"]},
        {"rating": 5, "purchased": [0, 0, 1]},
        {"feedback": ["I would hate to be without it", "fine", "good"]},
    ],
)
def test_attribute_columns_are_not_feedback(columns):
    assert len(get_events(kinrec.load(pl.DataFrame({"user": ["a", "b", "c"], "item": "x", **columns})))) == 3


def test_canceled_order_does_not_cancel_another_order():
    rows = build_table([("a", "x", "delivered"), ("a", "x", "cancelled")], ("user", "item", "order_status"))
    assert get_positive_items(kinrec.load(rows), "a") == {"x": 1}


def test_one_star_is_negative_for_a_model_without_a_scale():
    model = fit_popular(build_table([("a", "x"), ("b", "x"), ("b", "y")], ("user", "item")))
    updated = model.update(build_table([("a", "x", 1)], ("user", "item", "rating")))
    assert updated.history("a").is_empty()
    assert len(updated.update([("c", "x", 1)]).history("c")) == 1
    assert len(updated.update(pl.DataFrame({"user": "c", "item": range(30), "rating": 1})).history("c")) == 30


@pytest.mark.parametrize(
    ("column", "values"),
    [("polarity", [-1, 1]), ("is_friend", [0, 1]), ("blocked", [True, False]), ("trust_type", ["mistrust", "trust"])],
)
def test_less_common_link_signs_are_recognized(column, values):
    links = pl.DataFrame({"source": ["a", "b"], "target": ["b", "a"], column: values})
    assert kinrec.load([("a", "x"), ("b", "x")], links).get_link_frame().rows() == [("b", "a")]


def test_each_domain_has_its_own_scale():
    stars = pl.DataFrame({"user": ["a", "b"], "item": "x", "rating": [4, 1]})
    data = kinrec.load({"five": stars, "ten": stars.with_columns(rating=pl.Series([4, 10]))})
    assert data.get_pairs().rows() == [("five", "a", "x"), ("ten", "b", "x")]


def test_every_rating_counts_with_min_rating_or_without_the_column():
    rows = build_table([("a", "x", 5, 1), ("a", "x", 1, 2), ("a", "y", 1, 3)], ("user", "item", "rating", "timestamp"))
    for options in {"min_rating": 0}, {"columns": {"rating": ""}}:
        assert get_positive_items(kinrec.load(rows, **options), "a") == {"x": 2, "y": 1}
    assert get_positive_items(kinrec.load(rows, min_rating=3), "a") == {"x": 1}


@pytest.mark.parametrize(
    ("column", "values", "expected_weight"),
    [
        ("rating", [5, 1], None),
        ("rating", [1, 5], 1),
        ("quantity", [1, -1], None),
        ("quantity", [74_215, -74_215], None),
        ("quantity", [3, -1], 2),
        ("quantity", [-1, 1], 1),
        ("quantity", [0.1, 0.2, -0.3], None),
        ("quantity", [None], 1),
        ("clicked", [1, 0], 1),
        ("liked", [1, 0], None),
        ("event", ["view", "cart", "purchase"], 3),
        ("event", ["view", "purchase", "refund"], None),
        ("event", ["purchase", "purchase", "returned"], 1),
        ("event", ["view", "dislike", "view"], None),
        ("event", ["dislike", "like"], 1),
        ("event", ["cart", "remove_from_cart"], None),
        ("event", ["cart", "purchase", "remove_from_cart"], 1),
    ],
)
def test_events_of_a_pair_combine_alike_in_load_and_update(column, values, expected_weight):
    other_value = {"rating": 5, "event": "purchase"}.get(column, 1)
    rows = pl.DataFrame({"user": ["b", *"a" * len(values)], "item": "x", column: [other_value, *values]}, strict=False)
    rows = rows.with_columns(timestamp=1_700_000_000 + pl.int_range(pl.len()))
    expected = [] if expected_weight is None else [expected_weight]
    for model in fit_popular(rows.reverse()), fit_popular(rows[:2]).update(rows[2:]):
        assert model.history("a")["weight"].to_list() == expected
        assert model.recommend("a").is_empty()


def test_without_times_a_negative_event_wins_in_its_table_and_a_later_update_wins_over_it():
    rows = build_table([("a", "x", 1), ("a", "x", 5), ("b", "x", 5)], ("user", "item", "rating"))
    for model in fit_popular(rows), fit_popular(rows.reverse()):
        assert model.history("a").is_empty()
        assert model.update(rows[1:2]).history("a")["item"].to_list() == ["x"]


def test_updates_and_fresh_rows_use_the_stored_threshold(tmp_path):
    columns = "user", "item", "rating"
    rows = build_table([("a", "x", 10), ("a", "y", 8), ("b", "z", 9), ("b", "x", 2)], columns)
    kinrec.fit(kinrec.load(rows), "knn").save(tmp_path / "model")
    model, new_rows = kinrec.open(tmp_path / "model"), build_table([("c", "x", 4), ("c", "y", 1)], columns)
    assert model.update(new_rows).history("c").is_empty()
    assert model.recommend("c", history=new_rows).select("item", "basis").rows() == [("z", "popular")]


def test_disliked_item_stays_seen_when_it_enters_the_catalog():
    model = fit_popular(build_table([("a", "new", "dislike"), ("b", "old", "like")], ("user", "item", "event")))
    assert model.recommend("c")["item"].to_list() == ["old"]
    model = model.update(build_table([("b", "new", "like")], ("user", "item", "event")))
    assert (len(model.recommend("c")), model.recommend("a")["item"].to_list()) == (2, ["old"])


@pytest.mark.parametrize(
    ("type_names", "expected"),
    [
        ("purchase,transaction,comment created,follow,LIKE,blockbuster,7", Reason.DEFAULT),
        ("view_item,addToCart,addtocart,PageView,clicked", Reason.WEAK_TYPE),
        ("impression,skipped,view_item_list,no_click", Reason.SEEN_TYPE),
        ("Refunded,order cancelled,return", Reason.RETURN),
        ("disliked,thumbs-down,not_interested,hide,unlike,downvote", Reason.NEGATIVE_TYPE),
    ],
)
def test_event_types_are_classified_by_their_words(type_names, expected):
    assert {name: classify_type(name) for name in type_names.split(",")} == dict.fromkeys(
        type_names.split(","), expected
    )


@pytest.mark.parametrize(
    "text",
    [
        "a b 1\na c -1\nb a 0\n",
        "source,target,trust\na,b,True\na,c,False\n",
        "source,target,trust\na,b,trust\na,c,distrust\n",
        "Source,Target,Rating,Time\na,b,10,1500000000\na,c,-10,1500000001\n",
        "source,target,type\na,b,follow\na,c,follow\na,c,block\n",
    ],
)
def test_negative_link_is_no_link(text, tmp_path):
    data = kinrec.load(build_table([("a", "x"), ("b", "x")]), write_file(tmp_path, text))
    assert data.get_link_frame().rows() == [("a", "b")]


def test_negative_link_in_an_update_removes_the_link():
    links = build_table([("a", "b", 1), ("b", "a", 1)], ("source", "target", "weight"))
    model = fit_popular(build_table([("a", "x"), ("b", "x")]), links=links)
    assert model.update(links=links[:1].with_columns(weight=-1)).info()["links"] == 1
