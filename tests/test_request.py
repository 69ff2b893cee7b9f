"""The request object, and the behavior that every query verb shares."""

import dataclasses
from pathlib import Path

import polars as pl
import pytest
from fitted_models import get_fitted_model
from polars.testing import assert_frame_equal
from synthetic_data import build_table, fit_quickly, generate_follows, generate_purchases

import kinrec
from kinrec import KinrecError, QueryRequest
from kinrec.data.interactions import InteractionMatrices

#: Per verb, the fields of a small request, an id that its filters accept, and the result column that they filter.
QUERIES = {
    "recommend": ({"users": "red-1", "domain": "books"}, "blue-book-1", "item"),
    "similar": ({"items": "red-book-0"}, "red-book-1", "item"),
    "friends": ({"users": "red-1"}, "red-30", "friend"),
    "explain": ({"users": "red-1", "items": ["red-book-1", "red-book-2"]}, "red-book-1", "item"),
}


@pytest.fixture
def model():
    return get_fitted_model("ials")


@pytest.mark.parametrize("verb", QUERIES)
def test_execute_equals_the_keyword_method(model, verb):
    fields = {**QUERIES[verb][0], "k": 3}
    batches = model.execute(QueryRequest(verb, **fields))
    assert (batches.notes, batches.unknown_ids) == ({}, {})
    assert_frame_equal(result := batches.collect(), getattr(model, verb)(**fields))
    assert 0 < len(result) <= batches.row_count


@pytest.mark.parametrize("verb", ["recommend", "friends"])
def test_records_do_not_depend_on_the_batch_size(model, verb):
    batches = model.execute(QueryRequest(verb, users=["red-1", "nobody", "blue-2"], k=2))
    assert list(batches.iter_records(batch_size=1)) == list(batches.iter_records())


def test_request_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        QueryRequest().k = 3


@pytest.mark.parametrize(
    ("fields", "argument"),
    [
        ({"verb": "search"}, "verb"),
        ({"verb": "similar", "users": pl.Series(["a"])}, "users"),
        ({"verb": "friends", "keep_seen": True}, "keep_seen"),
        ({"to": "books"}, "to"),
        ({"k": 0}, "k"),
        ({"history": [("a", "b")], "basket": "b"}, "basket"),
        ({"users": "a", "anonymous": True}, "anonymous"),
        ({"keep_seen": True, "seen_only": True}, "seen_only"),
        ({"parse_options": {"date": "day-first"}}, "date"),
        ({"diversty": 1}, "diversty"),
    ],
)
def test_invalid_request_raises_and_names_the_field(fields, argument):
    with pytest.raises(KinrecError, match=argument) as error:
        QueryRequest(**fields)
    assert error.value.argument == argument


@pytest.mark.parametrize("verb", QUERIES)
@pytest.mark.parametrize("filter_name", ["only", "exclude"])
def test_unknown_filter_ids_are_reported_in_python_and_by_the_command(model, verb, filter_name, run, caplog):
    fields, valid_id, column = QUERIES[verb]
    batches = model.execute(QueryRequest(verb, k=100, **fields, **{filter_name: [valid_id, "x,y"]}))
    assert (list(batches.notes.values()), batches.unknown_ids) == ([1], {filter_name: ["x,y"]})
    assert f"unknown ids in {filter_name}: 'x,y'" in caplog.messages
    assert (valid_id in batches.collect()[column]) == (filter_name == "only")

    model.save("model")
    Path("ids.csv").write_text(f"{'user' if verb == 'friends' else 'item'}\n{valid_id}\nghost\n")
    subject = ("--item", "red-book-0") if verb == "similar" else ("--user", "red-1")
    status, _, stderr = run(verb, "model", *subject, f"--{filter_name}", "ids.csv")
    assert (status, f"unknown ids in {filter_name}: 'ghost'" in stderr) == (0, True)


@pytest.mark.parametrize("name", ["ials", "knn", "popular"])
@pytest.mark.parametrize("keep_seen", [False, True])
def test_nobody_is_recommended_to_themselves_when_items_are_users(name, keep_seen):
    profile_views = generate_follows().select(user="source", item="target").filter(pl.col("user") != pl.col("item"))
    # red-0 is only an item, and so a new user.
    model = fit_quickly(kinrec.load(profile_views.filter(pl.col("user") != "red-0")), name)
    for history in None, profile_views.filter(pl.col("user").is_in(["red-0", "red-1"])):
        lists = model.recommend([*model.users, "red-0"], k=100, history=history, keep_seen=keep_seen)
        assert lists["user"].n_unique() == 80
        assert not (lists["user"] == lists["item"]).any()
        assert "red-0" in lists["item"]


def test_history_rows_are_copied_in_proportion_to_the_domain_count(monkeypatch):
    domains = {f"domain-{number}": generate_purchases("book", range(5), seed=number) for number in range(30)}
    model, copy_counts = kinrec.fit(kinrec.load(domains), "popular"), []
    take_users = InteractionMatrices.take_users

    def count_copies(interactions, users):
        copy_counts.append(len(interactions.domains))
        return take_users(interactions, users)

    monkeypatch.setattr(InteractionMatrices, "take_users", count_copies)
    history = {"domain-0": build_table([("new", "red-book-1")])}
    assert model.recommend("new", history=history, k=1)["domain"].n_unique() == len(domains)
    assert sum(copy_counts) <= 3 * len(domains)
