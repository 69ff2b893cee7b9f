"""Time splits, their four tasks, rolling windows, and the verdict."""

import re
from datetime import UTC, date, datetime, timedelta
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from external_models import Constant
from polars.testing import assert_frame_equal
from scipy import stats
from synthetic_data import build_table

import kinrec
from kinrec.data.sources.synthetic import generate_shop
from kinrec.data.splits import TRAIN, VALID
from kinrec.evaluation.lifts import compute_lifts
from kinrec.evaluation.statistics import compute_bootstrap_interval, compute_paired_p_value
from kinrec.evaluation.verdict import format_verdict

START = datetime(2024, 1, 1, tzinfo=UTC)
CUTOFF = "2024-01-11"
#: Days are counted from START, so the cutoff is day 10.
EXAMPLE_ROWS = [
    *[("ana", "a", 0), ("ana", "b", 1), ("bo", "a", 2), ("bo", "c", 8), ("cy", "d", 9)],
    *[("ana", "a", 10), ("ana", "c", 11), ("bo", "fresh", 11), ("bo", "unlisted", 11)],
    *[("visitor", "a", 12), ("visitor", "other", 13), ("cy", "late", 20)],
]
EXAMPLE_ITEMS = build_table(
    [(item, item.upper(), "x" if item in "ac" else "y") for item in ("a", "b", "c", "d", "fresh", "other", "late")],
    ("item", "title", "category"),
)
SHOP = generate_shop(120)
SHOP_EVENTS, SHOP_ITEMS = SHOP.events.filter(domain="books"), SHOP.items.filter(domain="books")
KNN = "knn neighbours=20"


def build_events(rows, *extra_columns):
    events = build_table(rows, ("user", "item", "day", *extra_columns))
    return events.with_columns(timestamp=pl.lit(START) + pl.duration(days="day")).drop("day")


def split_example(task=None, rows=EXAMPLE_ROWS, **options):
    data = kinrec.load(build_events(rows), items=EXAMPLE_ITEMS)
    return kinrec.Split.of(data, task=task, **{"cutoff": CUTOFF, "horizon": "7d"} | options)


def list_targets(split):
    return split.test.select("user", "item").rows()


def get_values(comparison, metric="ndcg"):
    return dict(comparison.metrics.filter(metric=metric, k=10, activity="all")["model", "value"].rows())


@cache
def load_shop():
    return kinrec.load(SHOP_EVENTS, items=SHOP_ITEMS)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("novel", [("ana", "c"), ("bo", "fresh"), ("bo", "unlisted")]),
        ("repeat", [("ana", "a"), ("ana", "c"), ("bo", "fresh"), ("bo", "unlisted")]),
        ("next", [("ana", "c"), ("visitor", "other")]),
        ("cold", [("bo", "fresh"), ("bo", "unlisted")]),
    ],
)
def test_task_targets_match_worked_example(task, expected):
    assert list_targets(split_example(task)) == expected
    events = build_events(EXAMPLE_ROWS)
    given = kinrec.Split.given(events[:4], events[4:5], events[5:-1], task=task, items=EXAMPLE_ITEMS)
    assert list_targets(given) == expected
    assert given.dataset.get_item_frames()["items"]["item"].to_list() == ["a", "b", "c", "d"]


def test_training_catalog_keeps_an_item_with_attributes_and_only_negative_events():
    events = pl.DataFrame({"user": "a", "item": ["liked", "disliked", "later"], "event": ["like", "dislike", "like"]})
    items = events.select("item", brand=pl.lit("acme"))
    split = kinrec.Split.given(events[:2], test=events[2:], items=items)
    assert sorted(split.dataset.get_item_frames()["items"]["item"]) == ["disliked", "liked"]


def test_fit_reads_attributes_of_known_items_only_and_cold_candidates_are_the_periods_new_items():
    split = split_example("cold")
    assert split.dataset.get_item_frames()["items"]["item"].to_list() == ["a", "b", "c", "d"]
    assert split.ground_truth.new_items["items"]["item"].to_list() == ["fresh", "other"]


@pytest.mark.parametrize(
    ("task", "expected_mrr"),
    [("novel", 1 / 3), ("repeat", (1 + 1 / 4) / 2), ("next", (1 / 3 + 1 / 3) / 2), ("cold", 1)],
)
def test_precomputed_lists_are_filtered_as_the_task_requires(task, expected_mrr):
    lists = {"ana": ["a", "d", "late", "c"], "bo": ["a", "b", "d", "fresh"], "visitor": ["a", "b", "c", "other"]}
    table = build_table([(user, item) for user, items in lists.items() for item in items])
    assert get_values(kinrec.compare(split_example(task), table), "mrr")["lists"] == pytest.approx(expected_mrr)


@pytest.mark.parametrize("task", ["novel", "repeat", "next", "cold"])
def test_compare_scores_the_lists_that_fit_and_recommend_give(task):
    known = SHOP_EVENTS.filter(pl.col("timestamp") < date(2025, 4, 10))
    split = kinrec.Split.of(load_shop(), cutoff=date(2025, 4, 10), task=task)
    model, options = kinrec.fit(kinrec.load(known, items=SHOP_ITEMS.join(known, on="item", how="semi")), KNN), {}
    if task == "next":
        first_times = SHOP_EVENTS.join(split.test, on=["user", "item"]).group_by("user").agg(end=pl.min("timestamp"))
        history = SHOP_EVENTS.join(first_times, on="user").filter(pl.col("timestamp") >= date(2025, 4, 10))
        options["history"] = history.filter(pl.col("timestamp") < pl.col("end")).drop("end")
    if task == "cold":
        new_items = SHOP_ITEMS.join(SHOP_EVENTS, on="item", how="semi").join(known, on="item", how="anti")
        model, options["only"] = model.update(items=new_items), new_items["item"]
    lists = model.recommend(split.test["user"], keep_seen=task == "repeat", **options)
    values = get_values(kinrec.compare(split, [KNN, *[lists] * (len(lists) > 0)], k=10))
    assert values[KNN] == values.get("lists", 0)
    assert values["random" if task == "cold" else KNN] > 0


def test_neutral_rating_is_a_target_and_any_low_rating_is_not():
    rows = [("ana", "a", 0, 10), ("bo", "b", 1, 1), ("ana", "four", 10, 4), ("ana", "five", 10, 5)]
    rows += [("ana", "changed", 10, 2), ("ana", "changed", 11, 9), ("ana", "six", 10, 6)]
    for min_rating, expected in (None, ["five", "six"]), (6, ["changed", "six"]):
        data = kinrec.load(build_events([*rows, ("bo", "a", 2, 9)], "rating"), min_rating=min_rating)
        assert kinrec.Split.of(data, cutoff=CUTOFF).test["item"].to_list() == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["bought", "viewed"]),
        ({"event": {"purchase": 1}}, ["bought"]),
        ({"event": {"purchase": 1}, "seen_event": ["purchase"]}, ["bought", "carted"]),
    ],
)
def test_event_options_decide_the_targets(options, expected):
    rows = [("ana", "carted", 0, "cart"), ("ana", "old", 1, "purchase"), ("ana", "viewed", 10, "view")]
    rows += [("ana", item, 11, "purchase") for item in ("bought", "carted", "old", "returned")]
    data = kinrec.load(build_events([*rows, ("ana", "returned", 12, "refund")], "event"), **options)
    assert kinrec.Split.of(data, cutoff=CUTOFF).test["item"].to_list() == expected


@pytest.mark.parametrize(
    ("options", "expected_days"),
    [
        ({}, [(27, 29)]),
        ({"windows": 2}, [(24, 26), (27, 29)]),
        ({"horizon": "1w"}, [(23, 29)]),
        ({"horizon": timedelta(days=5), "windows": 3}, [(15, 19), (20, 24), (25, 29)]),
        ({"cutoff": CUTOFF}, [(10, 29)]),
        ({"cutoff": START + timedelta(20), "horizon": "48 hours", "windows": 2}, [(18, 19), (20, 21)]),
        ({"cutoff": START.timestamp() + 86_400 * 25, "windows": 2}, [(21, 24), (25, 29)]),
    ],
)
def test_windows_are_adjacent_and_train_on_everything_before_them(options, expected_days):
    split = kinrec.Split.of(kinrec.load(build_events([("ana", day, day) for day in range(30)])), **options)
    for window, (first_day, last_day) in zip(split.windows, expected_days, strict=True):
        assert sorted(window.test["item"].cast(int)) == list(range(first_day, last_day + 1))
        train, valid = (sorted(window.get_partition_frame(partition)["item"]) for partition in (TRAIN, VALID))
        assert train + valid == list(range(first_day))
        assert 0 < len(valid) <= last_day + 1 - first_day
    # `tune` reads the split's own fields, which must precede every test period.
    assert len(split.dataset.events) == expected_days[0][0]


def test_ordinal_times_take_numbers():
    data = kinrec.load(build_table([("ana", step, step) for step in range(30)], ("user", "item", "timestamp")))
    assert kinrec.Split.of(data, cutoff="20", horizon=2).test["item"].to_list() == ["20", "21"]
    with pytest.raises(kinrec.KinrecError, match="horizon must be a number, got '2d'"):
        kinrec.Split.of(data, horizon="2d")


def test_default_split_is_random_with_a_seed_or_without_usable_times():
    assert kinrec.Split.of(load_shop()).name == "by time, task novel"
    assert kinrec.Split.of(load_shop(), seed=0).name == "random 80/10/10, seed 0"
    comparison = kinrec.compare(kinrec.load(SHOP_EVENTS.with_columns(timestamp=START)), "popular")
    assert comparison.labels == ["popular"]
    assert comparison.notes[0].startswith("The split is random, because a time split is not possible. A time split")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cutoff": "soon"}, "cutoff 'soon' is not a date"),
        ({"cutoff": "2024"}, "cutoff must be a date"),
        ({"cutoff": "2025-01-01"}, "events on both sides.* from 2024-01-01 00:00 to 2024-01-21 00:00"),
        ({"horizon": "14"}, "with the unit"),
        ({"horizon": "0d"}, "must be positive"),
        ({"windows": 3}, "no events to train on"),
        ({"windows": 0}, "windows must be"),
        ({"cutoff": "2024-01-16", "horizon": "1d"}, "ends at 2024-01-1. .* has no events"),
        ({"cutoff": "2024-01-13", "horizon": "2d"}, "empty test set in 2024-01-13 to 2024-01-14.*no earlier event: 2"),
        ({"task": "basket"}, "task 'basket'"),
        ({"method": "random"}, "cutoff applies to the time split only"),
    ],
)
def test_invalid_time_option_raises_with_cause(options, message):
    with pytest.raises(kinrec.KinrecError, match=message):
        split_example(**options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kinrec.compare(kinrec.load(SHOP_EVENTS), "popular", task="cold"), "needs item attributes"),
        (lambda: kinrec.compare(split_example(), "popular", task="next"), "already split"),
        (lambda: kinrec.compare(split_example("next"), "popular", negatives=5), "negatives does not apply"),
        (lambda: kinrec.compare(split_example("cold"), Constant()), "needs the parameter new_items"),
        (lambda: kinrec.compare(load_shop(), SHOP.purchases, windows=2), "windows must be 1"),
    ],
)
def test_unsupported_combination_raises_before_any_run(call, message):
    with pytest.raises(kinrec.KinrecError, match=message):
        call()


def test_external_model_gets_the_inputs_that_it_has_parameters_for():
    class LastItems(Constant):
        def fit(self, rows, links, seed, items):
            assert items["items"]["item"].to_list() == ["a", "b", "c", "d"]

        def recommend(self, users, domain, k, history=None, new_items=None):
            if history is None:
                return users.to_frame("user").join(new_items.select("item"), how="cross")
            assert history.select("user", "item").rows() == [("ana", "a"), ("visitor", "a")]
            return build_table([("ana", "c")])

    assert get_values(kinrec.compare(split_example("cold"), LastItems()), "recall")["LastItems"] == 0.5
    comparison = kinrec.compare(split_example("next"), [LastItems(), Constant()])
    assert get_values(comparison, "mrr")["LastItems"] == 0.5
    assert [note.split()[0] for note in comparison.notes if "history" in note] == ["Constant"]


def test_diversity_and_new_item_share_match_worked_example():
    # a and c share a category. c and d first occur within a test period's length before the cutoff.
    split = split_example("repeat", rows=[*EXAMPLE_ROWS[:5], ("ana", "a", 10), ("ana", "c", 12)])
    comparison = kinrec.compare(split, build_table([("ana", item) for item in "acd"]))
    assert get_values(comparison, "diversity")["lists"] == pytest.approx(2 / 3)
    assert get_values(comparison, "new_items")["lists"] == pytest.approx(2 / 3)


def test_windows_pool_their_queries_and_resume_from_the_cache(tmp_path):
    options = {"horizon": "10d", "k": 10, "folder": tmp_path}
    pooled = kinrec.compare(load_shop(), KNN, cutoff="2025-04-11", windows=2, **options)
    cached_paths = set((tmp_path / "runs").glob("*.parquet"))
    singles = [kinrec.compare(load_shop(), KNN, cutoff=cutoff, **options) for cutoff in ("2025-04-01", "2025-04-11")]
    assert len(cached_paths) == 4
    lifts = pl.concat(comparison.lifts for comparison in singles)
    assert_frame_equal(pooled.lifts[1:].drop("window"), lifts.drop("window"))
    assert get_values(pooled)[KNN] == pytest.approx(np.average(lifts["value"], weights=lifts["users"]))
    assert lifts["users"].max() < pooled.lifts["users"][0] < lifts["users"].sum()
    assert f"{KNN} is ahead of trending in 2 of 2 windows." in pooled.verdict


def test_ablation_keeps_the_sampled_users_of_a_task():
    comparison = kinrec.compare(kinrec.load(SHOP.events), "popular", task="next", max_users=30, sources=True, k=10)
    assert set(comparison.sources.filter(model="popular", metric="ndcg")["difference"]) == {0}


def test_repeating_each_users_query_does_not_narrow_the_interval():
    values, user_indices = np.random.default_rng(0).normal(0.1, 1, 200), np.tile(np.arange(200), 5)
    assert compute_paired_p_value(np.tile(values, 5), user_indices) == pytest.approx(
        stats.ttest_1samp(values, 0).pvalue
    )
    np.testing.assert_allclose(
        compute_bootstrap_interval(np.tile(values, 5), user_indices), compute_bootstrap_interval(values)
    )


@pytest.mark.parametrize(
    ("factors", "noise", "expected"),
    [
        ((1, 1.5, 1.2), 0, "a is the best model, and beats base significantly. NDCG is 0.7500 for a and 0.5000 for "
         "base: a lift of +50% (95% interval +50% to +50%). Its lead over the next best, b, is significant: +25%"),
        ((1, 1.02, 0.5), 0.3, "a scores highest, but its lead over base is not significant."),
        ((1, 0.9, 0.5), 0, "No model beats base. NDCG is 0.4500 for a and 0.5000 for base: a lift of -10%"),
        ((0, 1, 0), 0, "a is the best model, and beats base significantly. NDCG is 0.5000 for a and 0.0000 for base."),
    ],
)  # fmt: skip
def test_verdict_names_winner_lift_and_significance(factors, noise, expected):
    values = np.outer(np.linspace(0.4, 0.6, 40), factors) + np.outer([noise, -noise] * 20, [0, 1, 0])
    lifts = compute_lifts(pl.DataFrame({"window": 1, "user": range(40), "values": values}), ["base", "a", "b"], "base")
    assert " ".join(format_verdict(lifts, "NDCG")).startswith(expected)


def test_verdict_gives_the_p_value_if_only_the_interval_excludes_zero():
    lift = {"model": "a", "baseline": "base", "window": None, "value": 0.2, "baseline_value": 0.1, "lift": 1.0}
    verdict = format_verdict(pl.DataFrame([lift | {"low": 0.1, "high": 3.0, "p_value": 0.08}]), "NDCG")
    assert "not significant" in verdict[0]
    assert verdict[-1].endswith("p = 0.08.")


def test_command_opens_with_verdict_and_dates_and_shares_its_split_with_tune(run):
    SHOP.events.write_csv("events.csv")
    SHOP.items.write_csv("items.csv")
    arguments = "events.csv", "--items", "items.csv", "--cutoff", "2025-04-11", "--horizon", "14d"
    assert run("tune", *arguments, "--model", "knn", "--trials", 1, "--out", "knn.json")[0] == 0
    status, output, error = run("compare", *arguments, "--task", "next", "--model", "knn.json")
    assert (status, error) == (0, "")
    assert re.match(r"knn.json .* trending .*significant.*\nNDCG@10 is .* a lift of \+", output)
    assert all(text in output for text in ("95% interval", "2025-04-11 to 2025-04-24", "Diversity", "New items"))
    assert "another split" not in output
    assert run("compare", *arguments, "--task", "next", "--save-split", "split")[0] == 0
    assert {path.stem for path in Path("split").iterdir()} == {"train", "valid", "test", "items", "history"}
