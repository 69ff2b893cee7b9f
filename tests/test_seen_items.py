"""seen_only, seen_event, and a basket as a user's latest events."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from fitted_models import BOOKS, get_fitted_model
from polars.testing import assert_frame_equal
from synthetic_data import build_table

import kinrec
from kinrec.api.queries.resolution import resolve_request

START = 1_700_000_000
EVENTS = build_table(
    [
        ("ana", "bought", "view", START, "s1"),
        ("ana", "bought", "purchase", START + 1, "s1"),
        ("ana", "carted", "cart", START + 2, "s1"),
        ("ana", "disliked", "dislike", START + 3, "s1"),
        *(("bo", item, "view", START + 9, "s2") for item in ("bought", "carted", "disliked", "x", "y", "z")),
    ],
    ("user", "item", "event", "timestamp", "session"),
)


def list_items(model, *arguments, **options):
    return sorted(model.recommend(*arguments, **options)["item"])


@pytest.mark.parametrize("name", ["auto", "ials", "knn", "popular", "bpr"])
def test_seen_only_ranks_the_history_as_keep_seen_does(name):
    model, users = get_fitted_model(name), ["red-1", "unknown", "blue-2"]
    all_items = model.recommend(users, "books", k=100, keep_seen=True)
    expected = all_items.join(BOOKS, on=["user", "item"], how="semi", maintain_order="left").drop("rank")
    assert_frame_equal(model.recommend(users, "books", seen_only=True).drop("rank"), expected, abs_tol=1e-4)
    page = model.recommend("red-1", "books", k=2, offset=1, seen_only=True, exclude=[expected["item"][0]])
    assert page["item"].to_list() == expected["item"][2:4].to_list()


@pytest.mark.parametrize("name", ["knn", "popular"])
def test_seen_event_of_a_request_overrides_that_of_the_fit(name):
    default, fitted = (kinrec.fit(kinrec.load(EVENTS, seen_event=types), name) for types in (None, "purchase"))
    fresh = build_table([("ana", "x", "view"), ("ana", "y", "purchase")], ("user", "item", "event"))
    for model, options in (fitted, {}), (default, {"seen_event": "Purchase"}):
        assert list_items(model, "ana", **options) == ["carted", "x", "y", "z"]
        assert list_items(model, "ana", history=fresh, basket="z", **options) == ["carted", "x"]
        assert list_items(model, "ana", history=fresh, seen_only=True, **options) == ["bought", "y"]
    assert list_items(default, "ana", seen_only=True) == ["bought", "carted"]
    assert list_items(fitted, "ana", seen_event=["purchase", "cart"]) == ["x", "y", "z"]
    with pytest.raises(kinrec.KinrecError, match="Did you mean 'purchase'"):
        default.recommend("ana", seen_event="purchases")


@pytest.mark.parametrize("start", [START, 0])
def test_basket_follows_the_history_in_order_with_finite_times_and_one_session(start):
    model = kinrec.fit(kinrec.load(EVENTS.with_columns(pl.col("timestamp") - START + start)), "popular")
    history = build_table([("ana", "carted", start + 50)], ("user", "item", "timestamp"))
    request = kinrec.QueryRequest(users="ana", history=history, basket=["y", "z", "x", "y"])
    log = resolve_request(model._context, request).users.indices.fresh_histories.event_log
    [events] = log.domains
    order = np.argsort(events.times)
    assert model._snapshot.items["items"].text[events.items[order]].to_list()[4:] == ["carted", "z", "x", "y"]
    assert (np.diff(events.times[order]) > 0).all()
    assert events.times.max() < start + 60
    assert [log.type_names[code] for code in events.types[order[:4]]] == ["view", "purchase", "cart", "dislike"]
    assert len(set(events.sessions[order[5:]]) - set(events.sessions[order[:5]])) == 1


@pytest.mark.parametrize("name", ["auto", "ials", "knn"])
def test_basket_of_several_users_equals_a_history_of_each(name):
    model, users, basket = get_fitted_model(name), ["red-1", "unknown", "blue-2"], ["blue-book-1", "blue-book-2"]
    history = {"books": build_table([(user, item) for user in users for item in basket])}
    assert_frame_equal(model.recommend(users, basket=basket), model.recommend(users, history=history))


@pytest.mark.parametrize("name", ["auto", "bpr"])
def test_anonymous_user_gets_the_list_of_an_unknown_user(name):
    model = get_fitted_model(name)
    assert_frame_equal(model.recommend(anonymous=True).drop("user"), model.recommend("unknown").drop("user"))


def test_command_accepts_anonymous_seen_only_and_a_user_with_a_basket(run):
    model = kinrec.fit(kinrec.load(EVENTS), "knn")
    model.save("model")
    Path("basket.csv").write_text("item\nx\n")
    Path("empty.csv").write_text("item\n")
    for arguments, options in [
        ("--anonymous", {"anonymous": True}),
        ("--basket empty.csv", {"anonymous": True}),
        ("--user ana --basket basket.csv", {"users": "ana", "basket": "x"}),
        ("--user ana --seen-only --seen-event cart", {"users": "ana", "seen_only": True, "seen_event": "cart"}),
    ]:
        assert run("recommend", "model", *arguments.split(), "--out", "lists.parquet")[0] == 0
        assert_frame_equal(pl.read_parquet("lists.parquet"), model.recommend(**options))
