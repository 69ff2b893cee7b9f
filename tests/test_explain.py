from functools import cache

import numpy as np
import polars as pl
import pytest
from fitted_models import BOOKS, FILMS, FOLD_IN_MODELS, FOLLOWS, get_fitted_model
from polars.testing import assert_frame_equal
from synthetic_data import build_table, fit_quickly

import kinrec
from kinrec.api import attribution


@cache
def fit_on_clusters(name):
    """Return a model and its rows. Each user has items of three of twelve clusters. An item id is CLUSTER-NUMBER."""
    rng = np.random.default_rng(0)
    rows = [
        (user, f"{cluster}-{item}")
        for user in range(250)
        for cluster in rng.choice(12, 3, replace=False)
        for item in rng.choice(12, min(rng.geometric(0.25), 10), replace=False)
    ]
    links = pl.DataFrame(rng.integers(250, size=(300, 2)), ["source", "target"])
    return fit_quickly(kinrec.load(build_table(rows), links), name), build_table(rows)


def extract_cluster(column):
    return pl.col(column).str.split("-").list.first()


@pytest.mark.parametrize("name", FOLD_IN_MODELS)
def test_removing_the_top_reason_lowers_the_score_more_than_removing_a_random_row(name):
    (model, rows), rng, score_drops = fit_on_clusters(name), np.random.default_rng(0), []

    def get_score(history, item):
        return model.recommend("new", history=history, only=item)["score"].item()

    for user in range(30):
        history = rows.filter(user=user).with_columns(user=pl.lit("new"))
        item, reason = model.explain("new", k=3, history=history).select("item", "reason").row(0)
        removed_items = reason, rng.choice(history["item"].to_list())
        score_drops.append(
            [
                get_score(history, item) - get_score(history.filter(pl.col("item") != removed), item)
                for removed in removed_items
            ]
        )
    top_drops, random_drops = np.transpose(score_drops)
    assert (top_drops >= random_drops).mean() > 0.75
    assert top_drops.mean() > 1.3 * max(random_drops.mean(), 0)


@pytest.mark.parametrize("name", FOLD_IN_MODELS)
def test_effect_equals_the_score_drop_when_the_reason_is_only_seen(name):
    model = fit_quickly(kinrec.load(BOOKS.with_columns(rating=5), FOLLOWS, min_rating=3), name)
    history = BOOKS.filter(user="red-1").with_columns(user=pl.lit("new"), rating=5)
    item, reason, effect = model.explain("new", k=1, history=history).select("item", "reason", "effect").row(0)
    reduced_history = history.with_columns(rating=5 * (pl.col("item") != reason))
    full_score, reduced_score = (
        model.recommend("new", history=rows, only=item)["score"].item() for rows in (history, reduced_history)
    )
    assert effect == pytest.approx(full_score - reduced_score, abs=1e-5)


@pytest.mark.parametrize("name", FOLD_IN_MODELS)
@pytest.mark.parametrize("max_exhaustive_entries", [200, 0])
def test_top_reason_of_a_fitted_user_is_in_the_cluster_of_the_item(name, max_exhaustive_entries, monkeypatch):
    monkeypatch.setattr(attribution, "MAX_EXHAUSTIVE_ENTRIES", max_exhaustive_entries)
    monkeypatch.setattr(attribution, "SHORTLIST_LENGTH_RANGE", (3, 3))
    top = fit_on_clusters(name)[0].explain(list(range(15)), k=2, reasons=1)
    assert len(top) >= 28
    assert (
        top.select((extract_cluster("item") == extract_cluster("reason")).mean()).item() > 0.7
    )  # A random reason gives 0.4.


@pytest.mark.parametrize("name", FOLD_IN_MODELS)
def test_reasons_are_the_users_items_of_any_domain_and_linked_users(name):
    model = get_fitted_model(name)
    reasons = model.explain(["red-3", "red-32", "red-38", "nobody"], domain="books", k=2, reasons=50)
    assert reasons.columns == ["user", "domain", "item", "rank", "kind", "reason_domain", "reason", "effect"]
    valid_reasons = pl.concat(
        [
            BOOKS.select("user", kind=pl.lit("item"), reason="item"),
            FILMS.select("user", kind=pl.lit("item"), reason="item"),
            FOLLOWS.select(user="source", kind=pl.lit("friend"), reason="target"),
            FOLLOWS.select(user="target", kind=pl.lit("follower"), reason="source"),
        ]
    )
    assert reasons.join(valid_reasons, valid_reasons.columns, how="anti").is_empty()
    assert reasons.join(model.recommend(domain="books", k=2), ["user", "item"], how="anti").is_empty()
    assert "films" in reasons.filter(user="red-32")["reason_domain"]
    assert set(reasons.filter(user="red-38")["kind"]) == {"friend"}
    assert "nobody" not in reasons["user"]
    assert reasons.select(
        (pl.col("effect") > 0).all() & (pl.col("effect").diff().over("user", "item") <= 0).all()
    ).item()
    single_item_reasons = model.explain("red-3", reasons["item"][0], reasons=50)
    assert_frame_equal(single_item_reasons, reasons.filter(user="red-3", item=reasons["item"][0]))


def test_reasons_get_titles():
    titles = BOOKS.select("item", title=pl.col("item").str.to_uppercase())
    reasons = get_fitted_model("ials").with_titles({"books": titles}).explain("red-3", domain="books", reasons=50)
    assert (reasons["title"] == reasons["item"].str.to_uppercase()).all()
    expected = pl.when(pl.col("reason_domain") == "books").then(pl.col("reason").str.to_uppercase())
    assert reasons.select(pl.col("reason_title").eq_missing(expected).all()).item()


def test_model_without_fold_in_or_unknown_item_raises():
    with pytest.raises(kinrec.KinrecError, match="bpr has no fold-in"):
        get_fitted_model("bpr").explain("red-3")
    with pytest.raises(kinrec.KinrecError, match="no item 'ghost'"):
        get_fitted_model("ials").explain("red-3", "ghost")
    assert get_fitted_model("popular").explain("red-3").is_empty()
