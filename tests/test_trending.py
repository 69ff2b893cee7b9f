"""The trending model, and trending items as the fallback of other models."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from synthetic_data import build_table, fit_quickly

import kinrec

START, DAY = 1_700_000_000, 86400
COLUMNS = ("user", "item", "timestamp")


def generate_events(shift_per_day):
    """Return 100 days of events. The most popular item changes by `shift_per_day` indices a day."""
    rng = np.random.default_rng(0)
    days = rng.random(6000) * 100
    items = (days * shift_per_day).astype(int) - rng.geometric(0.1, len(days))
    return pl.DataFrame({"user": rng.integers(0, 3000, len(days)), "item": items, "timestamp": START + days * DAY})


SHIFTING, STATIONARY = generate_events(2), generate_events(0)


def test_score_halves_with_each_half_life():
    rows = [("a", "old", START), ("b", "old", START), ("c", "old", START + DAY), ("a", "new", START + 2 * DAY)]
    lists = kinrec.fit(kinrec.load(build_table(rows, COLUMNS)), "trending", half_life=1).recommend(anonymous=True)
    assert lists["score"].to_list() == pytest.approx([0.25 + 0.25 + 0.5, 1], abs=1e-4)


def test_selected_half_life_is_short_only_if_demand_shifts():
    shifting, stationary = (kinrec.fit(kinrec.load(events), "trending") for events in (SHIFTING, STATIONARY))
    assert shifting.training.chosen["half_life"] <= 2
    assert stationary.training.chosen["half_life"] >= 16
    assert shifting.recommend(anonymous=True)["item"].median() > 185


def test_one_date_in_the_far_future_does_not_decay_other_events():
    events = pl.concat([SHIFTING, build_table([(0, 0, START + 1e4 * DAY)], COLUMNS)])
    assert kinrec.fit(kinrec.load(events), "trending").recommend(anonymous=True)["item"].median() > 185


@pytest.mark.parametrize("times", [{}, {"timestamp": pl.lit(START)}])
def test_trending_without_distinct_times_equals_popular(times):
    data = kinrec.load(SHIFTING.drop("timestamp").with_columns(**times))
    assert_frame_equal(*(kinrec.fit(data, name).recommend([1, "unknown"]) for name in ("trending", "popular")))


def test_ordinal_times_give_the_same_trend():
    data = kinrec.load(SHIFTING.with_columns(pl.col("timestamp").rank()))
    assert kinrec.fit(data, "trending").recommend(anonymous=True)["item"].median() > 185


@pytest.mark.parametrize("name", ["trending", "knn"])
def test_unknown_and_anonymous_users_get_trending_items_that_updates_keep_current(name, tmp_path):
    data = kinrec.load(SHIFTING)
    fit_quickly(data, name).save(tmp_path / "model")
    model, expected = kinrec.open(tmp_path / "model"), kinrec.fit(data, "trending").recommend(anonymous=True)
    assert expected["user"].is_null().all()
    for lists in model.recommend("unknown"), model.recommend(anonymous=True), model.recommend(basket=[]):
        assert_frame_equal(lists.drop("user"), expected.drop("user"))
    burst = build_table([(user, 5, START + 110 * DAY) for user in range(20)], COLUMNS)
    assert model.update(burst).recommend(anonymous=True)["item"][0] == 5


def test_popular_ignores_times():
    lists = kinrec.fit(kinrec.load(SHIFTING), "popular").recommend(anonymous=True, k=1)
    assert lists["score"][0] == SHIFTING.unique(["user", "item"])["item"].value_counts()["count"].max()
