"""`auto` on data that is large enough to train its ranker."""

import subprocess
import sys
from functools import cache

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from synthetic_data import build_table, compute_own_group_fraction, generate_follows, generate_purchases

import kinrec
from kinrec.data.sources.synthetic import generate_shop

SHOP = generate_shop(n_users=1500)
_books, _is_test = SHOP.purchases.filter(domain="books"), pl.int_range(pl.len()).over("user") == 1
TRAIN, TEST = _books.filter(~_is_test), _books.filter(_is_test)


def fit(data, **settings):
    return kinrec.fit(data, **{"factors": 32, "folds": 2} | settings)


def compute_hit_rate(model, test=TEST):
    recommendations = model.recommend(test["user"], "books" if "books" in model.domains else None)
    return len(recommendations.join(test, on=["user", "item"])) / len(test)


@cache
def fit_single_domain():
    return fit(kinrec.load(TRAIN))


@cache
def fit_all_relations():
    return fit(kinrec.load([TRAIN, SHOP.purchases.filter(pl.col("domain") != "books")], SHOP.follows))


@cache
def generate_known_preferences(user_count=1100):
    """Return interactions, and each user's probability of choosing each item next, with shape (users, items)."""
    rng = np.random.default_rng(0)
    affinity = np.repeat(rng.dirichlet(np.full(10, 0.12), user_count) + 0.005, 24, axis=1) * rng.lognormal(0, 0.8, 240)
    order = np.argsort(-affinity / rng.exponential(size=affinity.shape), axis=1)
    users, positions = np.nonzero(np.arange(240) < 1 + rng.poisson(5, (user_count, 1)))
    affinity[users, items := order[users, positions]] = 0
    return pl.DataFrame({"user": users, "item": items}), affinity / affinity.sum(axis=1, keepdims=True)


@cache
def compute_expected_hits(noise=None):
    """Use the true probabilities, because the sampling error of one test item per user is as large as the bound."""
    (rows, probabilities), rng = generate_known_preferences(), np.random.default_rng(1)
    first, second = rng.integers(len(probabilities), size=(2, 3 * len(rows)))
    tables = {"books": rows}
    if noise == "domain":
        tables["noise"] = pl.DataFrame({"user": first, "item": second % 300})
    links = pl.DataFrame({"source": first, "target": second}) if noise == "links" else None
    recommendations = fit(kinrec.load(tables, links)).recommend(domain="books")
    return probabilities[recommendations["user"].to_numpy(), recommendations["item"].to_numpy()].sum()


@pytest.mark.parametrize("noise", ["links", pytest.param("domain", marks=pytest.mark.slow)])
def test_a_noise_relation_costs_little_accuracy(noise):
    assert compute_expected_hits(noise) > 0.96 * compute_expected_hits()


def test_informative_relations_help_and_the_summary_reports_their_gains():
    assert compute_hit_rate(fit_all_relations()) > 1.03 * compute_hit_rate(fit_single_domain())
    summary = fit_all_relations().summary()
    for line in "source: ials", "source: item knn", "source: friends", "a user's links", "a user's books":
        assert line in summary
    assert "friends" not in fit_single_domain().summary()


def test_the_trained_ranker_beats_its_prior_weights(monkeypatch):
    trained_hit_rate = compute_hit_rate(fit_all_relations())
    monkeypatch.setattr("kinrec.models.auto.fold_plan.MIN_VALIDATION_USERS", 10**9)
    assert trained_hit_rate > compute_hit_rate(fit_all_relations.__wrapped__())


def test_held_out_events_do_not_leak_into_the_features():
    """Nothing predicts uniform noise, so only a leak can raise validation NDCG above that of a random ranking."""
    rng, item_count = np.random.default_rng(0), 150
    rows = pl.DataFrame({"user": np.repeat(np.arange(3000), 8), "item": rng.integers(item_count, size=24_000)})
    links = pl.DataFrame({end: rng.integers(3000, size=9000) for end in ("source", "target")})
    random_ndcg = np.sum(1 / np.log2(np.arange(2, 22))) / item_count
    # Evenly spread events leave about one relevant item for each user in a time window, as `random_ndcg` assumes.
    timestamps = np.tile(np.arange(8), 3000) + rng.random(len(rows))
    for data in kinrec.load(rows, links), kinrec.load(rows.with_columns(timestamp=timestamps)):
        assert fit(data, factors=8, max_trees=0, candidates=32).training.quality < 1.5 * random_ndcg


def generate_trending_events(rng, row_count=12_000):
    """Each item is popular for a short period."""
    times = rng.random(row_count)
    items = (300 * np.clip(times + rng.normal(0, 0.03, row_count), 0, 1.1)).astype(int)
    return pl.DataFrame({"user": rng.integers(1000, size=row_count), "item": items, "timestamp": times})


def test_recommendations_follow_recent_demand_in_any_time_unit():
    rows = generate_trending_events(np.random.default_rng(0))
    past, future = rows.filter(pl.col("timestamp") < 0.97), rows.filter(pl.col("timestamp") >= 0.97)
    settings = {"folds": 1, "max_trees": 0, "candidates": 32}
    timed = fit(kinrec.load(past), **settings)
    assert "the latest interactions" in timed.summary()
    assert compute_hit_rate(timed, future) > 3 * compute_hit_rate(
        fit(kinrec.load(past.drop("timestamp")), **settings), future
    )
    rescaled = fit(kinrec.load(past.with_columns(pl.col("timestamp") * 1024)), **settings)
    assert_frame_equal(rescaled.recommend(k=3), timed.recommend(k=3))


def test_constant_timestamps_equal_no_timestamps():
    timed, untimed = (fit(kinrec.load(rows[:1500]), folds=1) for rows in (TRAIN.with_columns(timestamp=5), TRAIN))
    assert "random interactions" in timed.summary()
    assert_frame_equal(timed.recommend(k=3), untimed.recommend(k=3))


def test_weights_separate_preferred_items_from_noise():
    rng, users = np.random.default_rng(0), np.repeat(np.arange(1200), 12)
    is_preferred = np.tile(np.arange(12) < 6, 1200)
    preferred_group, random_group = users % 20, rng.integers(20, size=1200)[users]
    items = np.where(is_preferred, preferred_group, random_group) * 15 + rng.integers(15, size=len(users))
    rows = pl.DataFrame({"user": users, "item": items, "weight": np.where(is_preferred, 50, 1)}).unique(
        ["user", "item"], keep="first"
    )
    # The next event is in the preferred group.
    rows = rows.sort("user", "item").with_columns(timestamp=0)
    later = pl.DataFrame({"user": np.arange(1200), "timestamp": 1, "weight": 50}).with_columns(
        item=pl.col("user") % 20 * 15 + rng.integers(15, size=1200)
    )
    rows = pl.concat([rows, later.select(rows.columns).cast(rows.schema)])

    def compute_preferred_fraction(data):
        return fit(kinrec.load(data)).recommend(k=5).select((pl.col("item") // 15 == pl.col("user") % 20).mean()).item()

    assert compute_preferred_fraction(rows) > 0.95
    assert compute_preferred_fraction(rows) > compute_preferred_fraction(rows.drop("weight")) + 0.03


def test_tiny_data_gets_the_prior_ranker_and_personalized_results():
    model = kinrec.fit(kinrec.load(generate_purchases("book", range(10))))
    assert "too few interactions" in model.summary()
    assert compute_own_group_fraction(model.recommend(k=3)) == 1


def test_filters_apply_before_retrieval_and_change_no_score():
    model, user = fit_all_relations(), TRAIN["user"][0]
    all_items = model.recommend(user, "books", k=10**6)
    assert len(all_items) > kinrec.Auto().candidates
    last = model.recommend(user, "books", k=5, only=all_items["item"][-20:])
    assert_frame_equal(last.drop("rank"), all_items[-20:-15].drop("rank"), abs_tol=1e-5)
    assert_frame_equal(model.recommend(user, "books", k=5), all_items[:5], abs_tol=1e-5)


def test_non_candidates_are_ranked_as_well_as_by_ials():
    rng = np.random.default_rng(0)
    users, popularity = np.repeat(np.arange(2000), 12), rng.lognormal(0, 1, 400)
    items = users % 8 * 400 + rng.choice(400, len(users), p=popularity / popularity.sum())
    split = kinrec.Split.of(kinrec.load(pl.DataFrame({"user": users, "item": items})), "leave-one-out")
    result = kinrec.compare(split, ["auto factors=16 folds=1", "ials factors=16"], negatives=30, k=10)
    auto, ials = result.metrics.filter(metric="ndcg", k=10, activity="all")["value"]
    assert auto > 0.98 * ials


def test_a_model_with_trees_opens_without_lightgbm_and_gives_equal_results_in_any_batch(tmp_path):
    model = fit_all_relations()
    assert model._snapshot.scorer.warm_rankers[0].tree_ensemble
    batch_result, user = model.recommend(threads=2), model.users[700]
    assert_frame_equal(model.recommend(user), batch_result.filter(user=user), check_exact=True)
    model.save(tmp_path / "model.kinrec")
    script = (
        "import sys; sys.modules['lightgbm'] = None; import kinrec;"
        "kinrec.open('model.kinrec').recommend(threads=1).write_parquet('lists.parquet')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_frame_equal(pl.read_parquet(tmp_path / "lists.parquet"), batch_result, check_exact=True)


def test_the_same_seed_trains_the_same_trees_on_two_threads():
    first, second = (fit(kinrec.load(rows, SHOP.follows), threads=2) for rows in (TRAIN, TRAIN.reverse()))
    assert first._snapshot.scorer.warm_rankers[0].tree_ensemble
    assert_frame_equal(first.recommend(k=3), second.recommend(k=3), check_exact=True)


def test_high_effort_keeps_daso_and_cal_only_where_they_gain():
    model = fit(kinrec.load(TRAIN, SHOP.follows), effort="high", factors=8, folds=1)
    gains = {
        record["name"]: record["gain"] for record in model.training.contributions if record["name"] in ("daso", "cal")
    }
    assert len(gains) == 2
    for name, gain in gains.items():
        assert (name in model._snapshot.scorer.stage_set.stages_by_name) == (gain > 0)
        assert (f"{name}: left out" in model.summary()) == (gain <= 0)
    assert set(model.recommend("guest", history=build_table([("guest", TRAIN["item"][0])]))["basis"]) == {"history"}


def test_a_single_user_domain_and_a_single_edge_can_be_fitted():
    rare = build_table([("red-0", f"map-{number}") for number in range(5)])
    model = fit(kinrec.load({"books": generate_purchases("book"), "maps": rare}, generate_follows().head(1)), folds=8)
    assert len(model.recommend("blue-0", "maps")) == 5
