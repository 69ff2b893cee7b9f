import numpy as np
import polars as pl
import pytest
from fitted_models import BOOKS, FOLD_IN_MODELS, FOLLOWS, get_fitted_model, get_users_of_both_groups
from polars.testing import assert_frame_equal
from scipy.sparse import csr_array
from synthetic_data import build_table, compute_own_group_fraction, fit_quickly

import kinrec
from kinrec.scoring.friends import build_link_prediction_query

LINK_COLUMNS = ("source", "target")
GRAPH_MODELS = [*FOLD_IN_MODELS, "cmf", "aae++", "darec"]


@pytest.mark.parametrize("name", GRAPH_MODELS)
def test_every_user_except_self_and_followees_is_suggested_once(name):
    suggestions = get_fitted_model(name).friends(get_users_of_both_groups(range(40)), k=10**9)
    assert suggestions.columns == ["user", "friend", "rank", "score", "basis"]
    pairs = pl.concat(
        [suggestions.select(source="user", target="friend"), FOLLOWS.filter(pl.col("source") != pl.col("target"))]
    )
    assert not (pairs["source"] == pairs["target"]).any()
    assert len(pairs) == len(pairs.unique()) == 80 * 80 - 1
    assert suggestions.select((pl.col("score").diff().over("user") <= 0).all()).item()


@pytest.mark.parametrize("name", [*FOLD_IN_MODELS, "cmf"])
def test_suggestions_are_in_the_users_group_and_independent_of_batching_and_saving(name, tmp_path):
    suggestions = get_fitted_model(name).friends(get_users_of_both_groups(range(40)), k=3)
    assert compute_own_group_fraction(suggestions, "user", "friend") > 0.9
    get_fitted_model(name).save(tmp_path / "model")
    assert_frame_equal(
        kinrec.open(tmp_path / "model").friends("red-7", 3), suggestions.filter(user="red-7"), check_exact=True
    )


@pytest.mark.parametrize("name", FOLD_IN_MODELS)
def test_new_users_get_suggestions_from_items_or_links_or_else_the_most_followed(name):
    history = {"books": build_table([("blue-reader", f"blue-book-{item}") for item in range(4)])}
    links = build_table([("red-fan", f"red-{other}") for other in range(4)], LINK_COLUMNS)
    suggestions = get_fitted_model(name).friends(
        ["blue-reader", "red-fan", "nobody"], k=3, history=history, links=links
    )
    assert suggestions["basis"].to_list() == ["history"] * 3 + ["friends"] * 3 + ["popular"] * 3
    assert compute_own_group_fraction(suggestions[:6], "user", "friend") == 1
    assert not set(suggestions.filter(user="red-fan")["friend"]) & set(links["target"])
    followers = FOLLOWS.filter(pl.col("source") != pl.col("target"))["target"].value_counts()
    assert suggestions["score"][6] == followers["count"].max()


@pytest.mark.parametrize("name", ["auto", "daso"])
def test_filters_select_users(name):
    suggestions = get_fitted_model(name).friends(
        "red-30", only=["blue-30", "blue-31", "red-30", "unknown"], exclude="blue-31"
    )
    assert suggestions["friend"].to_list() == ["blue-30"]


def test_followers_rank_first_only_in_a_reciprocal_graph():
    def count_followers_ranked_first(reciprocity):
        rng = np.random.default_rng(0)
        links = pl.DataFrame(rng.integers(400, size=(4000, 2)), LINK_COLUMNS)
        reverse_links = links.filter(rng.random(len(links)) < reciprocity).select(source="target", target="source")
        rows = pl.DataFrame(rng.integers(400, size=(40, 2)), ["user", "item"])
        model = fit_quickly(kinrec.load(rows, pl.concat([links, reverse_links])), "auto")
        best = model.friends(k=1).select(source="friend", target="user")
        return len(best.join(links, LINK_COLUMNS))

    assert count_followers_ranked_first(0) < 200 < count_followers_ranked_first(0.8)


def test_pair_scores_equal_top_k_scores():
    snapshot, users = get_fitted_model("auto")._snapshot, np.array([3, 50])
    query, scorer = (
        build_link_prediction_query(users, snapshot.interactions.take_users(users), 1, False),
        snapshot.scorer.friend_scorer,
    )
    suggestions, scores = scorer.select_top_k(query, None, 5)
    candidates = csr_array((np.ones(10), suggestions.ravel(), [0, 5, 10]), shape=query.seen.shape)
    np.testing.assert_allclose(scorer.score(query, candidates), scores.ravel(), atol=1e-5)


def test_model_without_link_prediction_raises():
    with pytest.raises(kinrec.KinrecError, match="does not predict links"):
        get_fitted_model("bpr").friends()
    with pytest.raises(kinrec.KinrecError, match="without links"):
        fit_quickly(kinrec.load(BOOKS), "ials").friends()
