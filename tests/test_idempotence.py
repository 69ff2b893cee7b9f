"""Repeated updates count each event once, and a deletion outlasts later updates."""

import time
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from fitted_models import BOOKS, FOLLOWS, get_fitted_model
from polars.testing import assert_frame_equal
from synthetic_data import build_table

import kinrec

START_TIME = 1_700_000_000
rng = np.random.default_rng(0)
#: Sorted by time, with many identical rows.
EVENTS = pl.DataFrame(
    {
        "user": rng.choice(["ana", "bo", "cy"], 300),
        "item": rng.integers(4, size=300),
        "quantity": rng.integers(1, 3, 300),
        "timestamp": START_TIME + np.arange(300) // 10,
    }
)


def fit_popular(tables):
    return kinrec.fit(kinrec.load(tables), "popular")


def get_history(model):
    return model.history(model.users).cast({"item": pl.String})


def test_overlapping_exports_count_each_event_once_and_keep_true_repeats(tmp_path):
    expected = get_history(fit_popular(EVENTS))
    assert expected["weight"].sum() == EVENTS["quantity"].sum()
    first, second, third = EVENTS[:150], EVENTS[100:250], EVENTS[200:]
    for number, rows in enumerate([first, second, third]):
        rows.write_csv(tmp_path / f"{number}.csv")
    for model in (
        fit_popular([first, second, third]),
        fit_popular(tmp_path / "*.csv"),
        fit_popular(first).update([second, third]),
        fit_popular(first).update(third).update(tmp_path / "1.csv").update(EVENTS),
    ):
        assert_frame_equal(get_history(model), expected)


def test_simultaneous_events_with_other_values_both_count():
    row = EVENTS[:1].with_columns(quantity=2)
    assert fit_popular(row).update(row.with_columns(quantity=3)).history(row["user"])["weight"].to_list() == [5]


def test_file_without_times_counts_once_in_any_order_and_format(tmp_path):
    fitted_rows, new_rows = EVENTS[:200].drop("timestamp"), EVENTS[200:].drop("timestamp")
    new_rows.reverse().write_csv(tmp_path / "new.csv")
    fit_popular(fitted_rows).update(new_rows).save(tmp_path / "model")
    model = kinrec.open(tmp_path / "model").update(tmp_path / "new.csv").update(fitted_rows)
    assert_frame_equal(get_history(model), get_history(fit_popular(EVENTS.drop("timestamp"))))


@pytest.mark.parametrize("name", ["auto", "ials"])
def test_retried_update_leaves_the_scores_unchanged(name):
    arguments = {"books": build_table([("red-1", "blue-book-1"), ("new", "red-book-1")])}, FOLLOWS
    model = get_fitted_model(name).update(*arguments)
    assert_frame_equal(model.update(*arguments).recommend(), model.recommend(), check_exact=True)


def test_fresh_rows_that_the_model_has_count_once():
    model = kinrec.fit(kinrec.load(EVENTS), "knn")
    assert_frame_equal(model.recommend(history=EVENTS[250:], keep_seen=True), model.recommend(keep_seen=True))


def test_forgotten_user_does_not_return_through_earlier_rows_or_links(tmp_path):
    get_fitted_model("ials").update(forget="red-1").save(tmp_path / "model")
    model = kinrec.open(tmp_path / "model").update({"books": BOOKS.filter(user="red-1")}, FOLLOWS)
    assert "red-1" not in model
    assert model.update(forget="red-1").training.updates[-1] == {"users already forgotten": 1}
    model.save(tmp_path / "model")
    assert b'"red-1"' not in (tmp_path / "model").read_bytes()


def test_only_events_after_the_deletion_bring_a_user_back():
    model = fit_popular(EVENTS[:100]).update(forget="ana").update(EVENTS)
    assert "ana" not in model
    later_row = build_table([("ana", 2, 1, int(time.time()) + 60)], EVENTS.columns)
    model = model.update(pl.concat([EVENTS, later_row])).update(EVENTS)
    assert model.history("ana").select("item", "weight").rows() == [(2, 1)]


def test_deletion_does_not_make_a_repeated_file_count_again():
    rows = EVENTS.drop("timestamp")
    model = fit_popular(rows).update(forget="ana")
    assert_frame_equal(get_history(model.update(rows)), get_history(model))


def test_event_counts_once_as_unix_milliseconds_and_as_a_date():
    rows = pl.DataFrame(
        {"user": "a", "item": range(100), "timestamp": [1_700_000_000_123 + 77 * n for n in range(100)]}
    )
    model = kinrec.fit(kinrec.load(rows), "popular").update(rows.with_columns(pl.from_epoch("timestamp", "ms")))
    assert model.history("a")["weight"].to_list() == [1] * 100


def test_cumulative_export_without_times_adds_only_its_new_rows():
    rows = pl.DataFrame({"user": "a", "item": ["x", "x", "y", "w", "x", "z"]})
    model = kinrec.fit(kinrec.load(rows[:4]), "popular").update(rows)
    assert dict(model.history("a").select("item", "weight").rows()) == {"x": 3, "y": 1, "w": 1, "z": 1}


def test_dated_event_after_a_deletion_is_added_to_a_model_without_times():
    model = kinrec.fit(kinrec.load([("a", "x"), ("b", "x")]), "popular").update(forget="a")
    assert ["a" in model.update([("a", "x", date)]) for date in ("2020-01-01", "2200-01-01")] == [False, True]


def test_model_without_an_event_log_recommends_nobody_to_themselves():
    rows = [(f"p{user}", f"p{(user + step) % 9}") for user in range(9) for step in (1, 2)]
    snapshot = kinrec.fit(kinrec.load(rows), "popular")._snapshot
    model = kinrec.Recommender(replace(snapshot, interactions=replace(snapshot.interactions, events=None)))
    for recommender in model, model.update([("p0", "p5")]):
        assert recommender.recommend().filter(pl.col("user") == pl.col("item")).is_empty()
