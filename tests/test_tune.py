import json
from pathlib import Path

import numpy as np
import pytest
from synthetic_data import build_table, generate_follows, generate_purchases

import kinrec
from kinrec.data.sources.synthetic import generate_shop
from kinrec.data.splits import TRAIN, VALID
from kinrec.models.baselines.factors import PMF

PURCHASES = generate_purchases("book")
SPLIT = kinrec.Split.of(kinrec.load(PURCHASES, generate_follows()), "leave-one-out")
FAST_SETTINGS = {"dim": 4, "epochs": 2}


def test_search_starts_at_defaults_keeps_explicit_settings_and_returns_best_trial():
    tuned = kinrec.tune(SPLIT, "pmf", trials=8, **FAST_SETTINGS)
    trials = tuned.record["trials"]
    assert (len(trials), trials[0]["settings"]) == (8, FAST_SETTINGS)
    assert all(trial["settings"].keys() == {*FAST_SETTINGS, "learning_rate", "regularization"} for trial in trials[1:])
    assert tuned.record["quality"] == max(trial["quality"] for trial in trials) > trials[0]["quality"]
    assert (tuned.model.dim, tuned.model.learning_rate) == (4, tuned.record["settings"]["learning_rate"])


def test_popularity_baseline_is_recorded(caplog):
    record = kinrec.tune(SPLIT, "knn", trials=2).record
    train, valid = SPLIT.get_partition_frame(TRAIN), SPLIT.get_partition_frame(VALID)
    popular = kinrec.compare(kinrec.Split.given(train, test=valid), "popular", k=20)
    assert record["popular_quality"] == pytest.approx(popular.get_leaderboard("items")["value"][0])
    assert record["beats_popular"]
    assert "beats popular" not in caplog.text


@pytest.mark.parametrize("task", ["repeat", "next", "cold"])
def test_task_is_tuned_as_compare_evaluates_it_on_validation_period(task, run):
    shop = generate_shop(150)
    shop.log.write_parquet("log.parquet")
    shop.products.write_parquet("products.parquet")
    options = "--items", "products.parquet", "--cutoff", "2025-03-21", "--horizon", "10d", "--task", task
    spec = "knn " + " ".join(f"{name}=1" for name in kinrec.KNN.search_space.keys() - {"similar_items"})
    assert run("tune", "log.parquet", *options, "--model", spec, "--trials", 1, "--out", "knn.json")[0] == 0
    data = kinrec.load("log.parquet", items="products.parquet")
    comparison = kinrec.compare(
        kinrec.Split.of(data, cutoff="2025-03-11", horizon="10d", task=task), {"knn": spec}, k=20
    )
    expected = comparison.metrics.filter(model="knn", metric="ndcg", activity="all")["value"].item()
    assert json.loads(Path("knn.json").read_text())["quality"] == pytest.approx(expected)


def test_command_says_when_no_trial_beats_popularity(run):
    rng = np.random.default_rng(0)
    build_table([(user, item) for user in range(300) for item in rng.zipf(1.3, 6) % 500]).write_csv("rows.csv")
    arguments = "rows.csv", "--split", "leave-one-out", "--model", "cdae max_epochs=1 dim=2 learning_rate=1e-9"
    status, _, error = run("tune", *arguments, "--trials", 2, "--out", "cdae.json")
    record = json.loads(Path("cdae.json").read_text())
    assert (status, record["beats_popular"]) == (0, False)
    assert "No trial of cdae beats popular" in error
    assert f"{record['popular_quality']:.4f} for popular" in error


def test_trials_are_independent_of_test_set():
    first, second = (
        kinrec.tune(
            kinrec.Split.given(SPLIT.get_partition_frame(TRAIN), SPLIT.get_partition_frame(VALID), test),
            "bpr",
            trials=7,
            **FAST_SETTINGS,
        )
        for test in (SPLIT.test, generate_purchases("book", seed=5))
    )
    assert first.record["trials"] == second.record["trials"]


def test_time_budget_stops_search():
    assert 1 <= len(kinrec.tune(SPLIT, "bpr", trials=10**9, seconds=0.05, **FAST_SETTINGS).record["trials"]) < 10**6


def test_search_resumes_from_cache_and_repeats_no_trial(tmp_path, monkeypatch):
    expected_trials = kinrec.tune(SPLIT, "pmf", trials=8, **FAST_SETTINGS).record["trials"]
    kinrec.tune(SPLIT, "pmf", trials=6, cache=tmp_path, **FAST_SETTINGS)
    fitted_models, fit = [], PMF.fit
    monkeypatch.setattr(PMF, "fit", lambda model, context: fitted_models.append(model) or fit(model, context))
    assert kinrec.tune(SPLIT, "pmf", trials=8, cache=tmp_path, **FAST_SETTINGS).record["trials"] == expected_trials
    assert len(fitted_models) == 2


def test_later_trials_reuse_first_warm_start():
    _, second, third = kinrec.tune(SPLIT, kinrec.DASO(**FAST_SETTINGS), trials=3).record["trials"]
    assert second["settings"]["ials.alpha"] == third["settings"]["ials.alpha"]
    assert second["settings"]["row_step"] != third["settings"]["row_step"]


def test_fit_and_compare_accept_tuned_file_and_compare_detects_another_split(run):
    PURCHASES.write_csv("rows.csv")
    arguments = "rows.csv", "--split", "leave-one-out"
    assert run("tune", *arguments, "--model", "pmf", "--set", "epochs=2", "--trials", 4, "--out", "pmf.json")[0] == 0
    settings = json.loads(Path("pmf.json").read_text())["settings"]
    assert run("fit", "rows.csv", "--model", "pmf.json", "--set", "epochs=3", "--out", "model")[0] == 0
    assert (settings | {"epochs": 3}).items() <= kinrec.open("model").training.settings.items()
    assert "another split" not in run("compare", *arguments, "--model", "pmf.json")[1]
    assert "pmf.json was tuned on another split" in run("compare", "rows.csv", "--model", "pmf.json")[1]


@pytest.mark.parametrize(
    ("data", "model", "options", "message"),
    [
        (SPLIT, "popular", {}, "no setting left"),
        (SPLIT, "bpr", {"trials": 0}, "trials must be"),
        (SPLIT, "bpr", {"seconds": -1}, "seconds must be"),
        (kinrec.load(PURCHASES[:50]), "bpr", {}, "at least 50 users"),
        (kinrec.load(PURCHASES), "sbpr", {}, "needs links"),
    ],
)
def test_invalid_search_raises_with_cause(data, model, options, message):
    with pytest.raises(kinrec.KinrecError, match=message):
        kinrec.tune(data, model, **options)
