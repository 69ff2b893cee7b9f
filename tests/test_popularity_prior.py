"""No default model is worse than `popular`, and data with clear preferences still gets personalized lists."""

from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from synthetic_data import build_table, compute_own_group_fraction, fit_quickly, generate_follows, generate_purchases

import kinrec
from kinrec.scoring import PopularityPrior, PopularityPriorStage

MODELS = ["auto", "ials", "knn"]
NEURAL_MODELS = ["daso", "cal"]
ITEM_PROBABILITIES = (weights := 1 / np.arange(3, 603)) / weights.sum()


def sample_interactions(history_lengths, seed=0):
    """Return interactions that depend on item popularity alone."""
    users = np.repeat(np.arange(len(history_lengths)), history_lengths)
    items = np.random.default_rng(seed).choice(len(ITEM_PROBABILITIES), len(users), p=ITEM_PROBABILITIES)
    return pl.DataFrame({"user": users, "item": items})


def sample_links(user_count):
    rng = np.random.default_rng(1)
    return pl.DataFrame({end: rng.integers(user_count, size=2 * user_count) for end in ("source", "target")})


def compute_expected_hits(model, domain=None):
    return ITEM_PROBABILITIES[model.recommend(domain=domain)["item"].to_numpy()].sum()


def get_prior(model):
    scorer = model._snapshot.scorer
    if hasattr(scorer, "stage_set"):
        return getattr(scorer.stage_set.stages_by_name.get(PopularityPriorStage.name), "prior", None)
    return scorer.popularity_prior


@cache
def fit_without_prior(name):
    data = kinrec.load(sample_interactions(np.arange(120) % 9 + 1), sample_links(120))
    return fit_quickly(data, name, popularity_prior=False)


def set_prior(model, weight):
    snapshot, scorer = model._snapshot, model._snapshot.scorer
    history_decay = 0.5 if model.training.model in ("auto", "knn") else 1.0
    prior = PopularityPrior.from_weights([weight], history_decay, snapshot.interactions)
    if hasattr(scorer, "stage_set"):
        stages = (*scorer.stage_set.stages, PopularityPriorStage(prior=prior))
        scorer = replace(scorer, stage_set=replace(scorer.stage_set, stages=stages))
    else:
        scorer = replace(scorer, popularity_prior=prior)
    return kinrec.Recommender(replace(snapshot, scorer=scorer))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "history_lengths",
    [[2] * 50, [20] * 20, [1] * 1700 + [2, 3, 4] * 100],
    ids=["100 interactions", "long histories", "mostly one interaction"],
)
def test_models_match_popular_when_only_popularity_predicts(name, history_lengths):
    data = kinrec.load(sample_interactions(history_lengths))
    assert compute_expected_hits(fit_quickly(data, name)) > 0.97 * compute_expected_hits(kinrec.fit(data, "popular"))


@pytest.mark.parametrize("name", MODELS + NEURAL_MODELS)
def test_models_match_popular_with_random_links(name):
    data = kinrec.load(sample_interactions([3] * 150), sample_links(150))
    model = fit_quickly(data, name)
    assert compute_expected_hits(model) > 0.97 * compute_expected_hits(kinrec.fit(data, "popular"))
    assert "popularity prior: dominates" in model.summary()


@pytest.mark.parametrize("name", MODELS)
def test_models_match_popular_on_timestamped_events(name):
    rows = sample_interactions([4] * 400)
    data = kinrec.load(rows.with_columns(timestamp=np.random.default_rng(1).random(len(rows))))
    assert compute_expected_hits(fit_quickly(data, name)) > 0.97 * compute_expected_hits(kinrec.fit(data, "popular"))


@pytest.mark.parametrize("name", MODELS)
def test_one_interaction_per_user_gives_the_lists_of_popular(name):
    data = kinrec.load(sample_interactions([1] * 300))
    model, popular = fit_quickly(data, name), kinrec.fit(data, "popular")
    for k in 10, 200:
        assert_frame_equal(*(fitted.recommend(k=k).select("user", "item") for fitted in (model, popular)))
    assert "ranked by popularity alone" in model.summary()


@pytest.mark.parametrize("name", MODELS)
def test_each_domain_gets_its_own_weight(name):
    purchases = generate_purchases("book")
    noise = sample_interactions([2] * 80).with_columns(
        user=purchases["user"].unique().sort().gather(np.arange(160) // 2), item=pl.col("item").cast(pl.String)
    )
    model = fit_quickly(kinrec.load({"books": purchases, "noise": noise}), name)
    assert compute_own_group_fraction(model.recommend(domain="books", k=3)) == 1
    assert "dominates in 1 of 2 domains" in model.summary()


@pytest.mark.parametrize("name", MODELS)
def test_many_small_domains_pool_their_holdouts(name):
    tables = {f"domain-{seed}": generate_purchases("book", range(6), seed) for seed in range(10)}
    assert compute_own_group_fraction(fit_quickly(kinrec.load(tables), name).recommend(k=3)) > 0.95


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("seed", range(3))
def test_tiny_disjoint_groups_get_personalized_lists(name, seed):
    model = fit_quickly(kinrec.load(generate_purchases("book", range(8), seed)), name)
    assert compute_own_group_fraction(model.recommend(k=3)) > 0.95


@pytest.mark.parametrize("name", MODELS)
def test_four_users_with_two_preferences_get_personalized_lists(name):
    histories = {"ann": "ab", "bob": "abc", "cat": "xy", "dan": "xyz"}
    model = kinrec.fit(kinrec.load(build_table([(user, item) for user in histories for item in histories[user]])), name)
    assert model.recommend(["ann", "cat"], k=1)["item"].to_list() == ["c", "z"]


@pytest.mark.parametrize("name", MODELS)
def test_informative_links_personalize_single_interaction_users(name):
    purchases = generate_purchases("book", range(100)).unique("user", keep="first", maintain_order=True)
    model = fit_quickly(kinrec.load(purchases, generate_follows(range(100))), name)
    assert compute_own_group_fraction(model.recommend(k=3)) > 0.9


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ials", {"alpha": 10, "regularization": 5}),
        ("knn", {"popularity_prior": False}),
        ("daso", {"preset": "paper"}),
        ("cal", {"preset": "paper"}),
        ("bpr", {}),
    ],
)
def test_plain_and_published_models_have_no_prior(name, settings):
    data = kinrec.load(sample_interactions([1] * 100), sample_links(100))
    assert get_prior(fit_quickly(data, name, **settings)) is None


@pytest.mark.parametrize("name", MODELS + NEURAL_MODELS)
@pytest.mark.parametrize("weight", [2, np.inf])
def test_the_prior_is_consistent_across_queries_files_and_updates(name, weight, tmp_path):
    model = set_prior(fit_without_prior(name), weight)
    recommendations = model.recommend(k=5)
    assert not recommendations.equals(fit_without_prior(name).recommend(k=5))
    scores = model.score(recommendations.select("user", "item"))["score"]
    np.testing.assert_allclose(scores, recommendations["score"], atol=1e-4)
    assert_frame_equal(model.recommend(7, k=5), recommendations.filter(user=7))
    model.save(tmp_path / "model.kinrec")
    assert_frame_equal(kinrec.open(tmp_path / "model.kinrec").recommend(k=5), recommendations)
    if "export" in model.info()["can"]:
        users, items = model.vectors()
        pairs = recommendations.join(users, ["user", "domain"]).join(items, ["item", "domain"])
        products = (pairs["vector"].to_numpy() * pairs["vector_right"].to_numpy()).sum(axis=1)
        np.testing.assert_allclose(products, pairs["score"], atol=1e-4)

    updated = model.update(pl.DataFrame({"user": np.arange(200, 700), "item": 1000}))
    assert get_prior(updated).weights.tolist() == [weight]
    assert np.count_nonzero(get_prior(updated).popularity[0] > 0.5) == 1
    assert np.isfinite(weight) or set(updated.recommend(model.users, k=1)["item"]) == {1000}


def test_the_weight_halves_with_each_doubling_of_the_history():
    prior = get_prior(set_prior(fit_without_prior("knn"), 8))
    assert prior.compute_user_weights(0, np.array([0, 1, 2, 3, 4, 8])).tolist() == [8, 4, 2, 2, 1, 0.5]


@pytest.mark.parametrize("name", MODELS)
def test_tiny_disjoint_groups_of_equally_popular_items_keep_their_own_items(name):
    histories = {"ana": "ab", "ben": "abc", "eve": "bc", "cat": "de", "dan": "def", "fay": "ef"}
    data = kinrec.load([(user, item) for user, items in histories.items() for item in items])
    assert kinrec.fit(data, name).recommend(["ana", "cat"], k=1)["item"].to_list() == ["c", "f"]
