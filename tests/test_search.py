"""Finding users and items by id or name."""

from datetime import date

import polars as pl
import pytest
from synthetic_data import build_table

import kinrec
from kinrec.api import search
from kinrec.api.search import NamedIds

TITLES = {
    "a1": "Crème brûlée dish, large",
    "a2": "CREME pot",
    "a3": "C++ [2nd ed.] 50% ^_^ a-z\\",
    "b1": "ЁЛКА a1",
    "a10": None,
}


def fit_model(users=(1, 12, 21, 120), **tables):
    return kinrec.fit(
        kinrec.load(build_table([(user, item) for user in users for item in TITLES]), **tables), "popular"
    )


def search_ids(named_ids, text, k=10):
    return [record.get("item", record.get("user")) for record in named_ids.search_records(text, k)]


@pytest.fixture(scope="module")
def model():
    items = pl.DataFrame({"item": list(TITLES), "title": list(TITLES.values())})
    return fit_model(items=items.with_columns(tags=["x", "y"], published=date(2024, 5, 1), vector=[0.5, 0.25]))


@pytest.mark.parametrize(
    ("text", "expected_ids"),
    [
        ("creme", ["a2", "a1"]),
        ("CRE\u0300ME", ["a1"]),
        (" large  brulee ", ["a1"]),
        ("d", ["a1", "a3"]),
        ("елка", ["b1"]),
        ("a1", ["a1", "b1", "a10"]),
        ("c++ [2nd .] % ^_^ a-z\\", ["a3"]),
        (".*", []),
        ("\u200b", []),
    ],
)
def test_items_match_by_id_then_by_words_of_the_title_then_by_prefix(model, text, expected_ids):
    assert search_ids(NamedIds.from_items(model, "items"), text) == expected_ids


def test_scan_continues_through_later_blocks(model, monkeypatch):
    monkeypatch.setattr(search, "SCAN_BLOCK_ROWS", 2)
    assert search_ids(NamedIds.from_items(model, "items"), "e") == ["a1", "a3", "a2"]


def test_integer_ids_match_by_prefix_and_blank_text_gives_a_sample(model):
    users = NamedIds.from_users(model)
    assert search_ids(users, "12") == [12, 120]
    assert search_ids(users, "1", k=2) == [1, 12]
    assert (search_ids(users, " ", k=2), search_ids(users, "")) == ([1, 120], [1, 12, 120, 21])


def test_ids_match_by_words_without_titles_and_given_titles_are_searched():
    model = fit_model()
    assert search_ids(NamedIds.from_items(model, "items"), "1") == ["a1", "b1", "a10"]
    model = model.with_titles(build_table([("a2", "Lamp")], ("item", "title")))
    assert search_ids(NamedIds.from_items(model, "items"), "lamp") == ["a2"]


@pytest.mark.parametrize(
    ("features", "expected_name"),
    [
        ({"title": "Dr", "Last Name": "Lee", "first_name": "Ana", "email": "x@example.org"}, "Ana Lee"),
        ({"customer_name": "Ana Lee", "username": "al"}, "Ana Lee"),
        ({"city": "Lee", "email": "ana.lee@example.org"}, "ana.lee@example.org"),
        ({"city_name": "Ana Lee"}, None),
    ],
)
def test_user_names_come_from_name_columns(features, expected_name):
    users = NamedIds.from_users(fit_model(user_features=pl.DataFrame({"user": [12], **features})))
    assert [record["name"] for record in users.find_records([12, 1])] == [expected_name, None]
    assert search_ids(users, "lee ana") == ([12] if expected_name else [])


def test_records_follow_the_request_and_leave_out_vectors_and_gaps(model):
    attributes = {"tags": ["x", "y"], "published": "2024-05-01 00:00:00"}
    expected = {"domain": "items", "item": "a10", "title": None, "attributes": attributes}
    assert NamedIds.from_items(model, "items").find_records(["zzz", "a10", "\u200b", "a10"]) == [None, expected] * 2
    assert NamedIds.from_users(model).find_records([]) == []
