"""The behavior that every registered model must have."""

import subprocess
import sys
from functools import cache

import numpy as np
import polars as pl
import pytest
from fitted_models import (
    BOOKS,
    FILMS,
    FOLLOWS,
    MOST_FOLLOWED_USER,
    get_fitted_model,
    get_users_of_both_groups,
    list_models_with_setting,
    load_shop,
)
from polars.testing import assert_frame_equal
from synthetic_data import build_table, compute_own_group_fraction, fit_minimally, fit_quickly, generate_purchases

import kinrec
from kinrec.models import MODELS

every_model = pytest.mark.parametrize("name", MODELS)


@cache
def get_minimal_model(name):
    return fit_minimally(load_shop(), name, threads=2)


@pytest.fixture(scope="module")
def reopened_lists_directory(tmp_path_factory):
    """A directory with each model's recommendations, from its file and in a process that cannot import PyTorch."""
    directory = tmp_path_factory.mktemp("models")
    for name in MODELS:
        get_fitted_model(name).save(directory / f"{name}.kinrec")
    script = (
        "import sys; sys.modules['torch'] = None; import kinrec\n"
        "for name in sys.argv[1:]: kinrec.open(f'{name}.kinrec').recommend().write_parquet(f'{name}.parquet')"
    )
    subprocess.run([sys.executable, "-c", script, *MODELS], cwd=directory, check=True)
    return directory


@every_model
def test_recommendations_cover_every_user_and_domain_in_rank_order(name):
    recommendations = get_fitted_model(name).recommend(k=4)
    assert recommendations.columns == ["user", "domain", "item", "rank", "score", "basis"]
    assert recommendations["rank"].to_list() == [1, 2, 3, 4] * 81 * 2
    assert recommendations["score"].is_finite().all()
    assert recommendations.select((pl.col("score").diff().over("user", "domain") <= 0).all()).item()


@every_model
def test_k_above_the_catalog_size_returns_every_unseen_item_once(name):
    recommendations = get_fitted_model(name).recommend(get_users_of_both_groups(range(30)), "books", k=10**12)
    all_pairs = pl.concat([recommendations.select("user", "item"), BOOKS])
    assert len(all_pairs) == len(all_pairs.unique()) == 60 * 24


@every_model
def test_keep_seen_returns_the_whole_catalog(name):
    assert len(get_fitted_model(name).recommend("red-0", "books", k=100, keep_seen=True)) == 24


@every_model
def test_filtered_recommendations_are_not_padded(name):
    seen = BOOKS.filter(user="red-0")["item"][0]
    recommendations = get_fitted_model(name).recommend(
        "red-0", "books", only=[seen, "blue-book-1", "blue-book-2"], exclude=["blue-book-1"]
    )
    assert recommendations.select("item", "rank").rows() == [("blue-book-2", 1)]


@every_model
def test_empty_selection_returns_an_empty_frame_with_the_same_schema(name):
    model = get_fitted_model(name)
    for empty in model.recommend([]), model.recommend(only=[]), model.recommend(only=["no such item"]):
        assert empty.is_empty()
        assert empty.schema == model.recommend().schema


@every_model
def test_cold_start_users_get_popular_items(name):
    recommendations = get_fitted_model(name).recommend(["unknown-user", "admired"], "books", k=3)
    assert set(recommendations["basis"]) == {"popular"}
    assert recommendations["score"].to_list() == BOOKS["item"].value_counts(sort=True)["count"][:3].to_list() * 2


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name].bases])
@pytest.mark.parametrize(
    ("user_numbers", "basis"), [(range(30), "history"), (range(30, 35), "other-domains"), (range(35, 40), "friends")]
)
def test_each_supported_basis_recovers_user_groups(name, user_numbers, basis):
    recommendations = get_fitted_model(name).recommend(get_users_of_both_groups(user_numbers), "books", k=3)
    bases = MODELS[name].bases
    expected = basis if basis in bases else "friends" if "friends" in bases else "popular"
    assert set(recommendations["basis"]) == {expected}
    assert (
        compute_own_group_fraction(recommendations) == 0.5
        if expected == "popular"
        else compute_own_group_fraction(recommendations) > 0.9
    )


def test_popular_reports_only_the_popular_basis():
    assert set(get_fitted_model("popular").recommend()["basis"]) == {"popular"}


@every_model
def test_single_batched_and_streamed_recommendations_are_equal(name, monkeypatch):
    model = get_fitted_model(name)
    expected = model.recommend()
    assert_frame_equal(model.recommend("blue-7"), expected.filter(user="blue-7"), check_exact=True)
    monkeypatch.setattr("kinrec.api.queries.batches.BATCH_ROWS", 100)
    batches = list(model.stream())
    assert max(map(len, batches)) <= 120
    assert_frame_equal(pl.concat(batches), expected, check_exact=True)


@every_model
def test_saved_model_gives_equal_recommendations_in_a_process_without_torch(name, reopened_lists_directory):
    reopened_lists = pl.read_parquet(reopened_lists_directory / f"{name}.parquet")
    assert_frame_equal(reopened_lists, get_fitted_model(name).recommend(), check_exact=True)


@every_model
def test_fit_is_deterministic_and_independent_of_row_order(name):
    shuffled = kinrec.load(
        {"films": FILMS.reverse(), "books": BOOKS.reverse()}, links=pl.concat([MOST_FOLLOWED_USER, FOLLOWS])
    )
    expected = get_minimal_model(name).recommend()
    assert_frame_equal(fit_minimally(shuffled, name, threads=2).recommend(), expected, check_exact=True)


@pytest.mark.parametrize("name", ["auto", "ials", *list_models_with_setting("epochs")])
def test_different_seeds_give_different_recommendations(name):
    recommendations = fit_minimally(load_shop(), name, seed=1, threads=2).recommend()
    assert not recommendations.equals(get_minimal_model(name).recommend())


@pytest.mark.parametrize("name", ["auto", "ials", "knn", *list_models_with_setting("epochs")])
def test_final_model_equals_a_refit_with_the_best_params(name):
    tuned = get_minimal_model(name)
    refitted = fit_minimally(load_shop(), name, threads=2, **tuned.training.chosen)
    assert tuned.training.quality is not None
    assert refitted.training.chosen == {}
    assert_frame_equal(refitted.recommend(), tuned.recommend(), check_exact=True)


@every_model
def test_ids_round_trip_unchanged(name):
    users, items = (
        ["007", "7", "é", "NA", "nil", "1e5", str(2**53 + 1)],
        ["1", "01", "1.0", "a,b", "x" * 500, "ü", "7"],
    )
    data = kinrec.load(
        build_table(list(zip(users, items, strict=True))), links=build_table([("007", "7")], ("source", "target"))
    )
    recommendations = fit_minimally(data, name).recommend(users, keep_seen=True)
    assert recommendations["user"].unique(maintain_order=True).to_list() == users
    assert set(recommendations["item"]) == set(items)


@every_model
def test_equal_item_ids_in_different_domains_are_distinct_items(name):
    rows = [(10, 1, "a"), (11, 2, "a"), (10, 2, "b"), (11, 1, "b"), (11, 1, "c")]
    data = kinrec.load(
        build_table(rows, ("user", "item", "domain")), links=build_table([(10, 11)], ("source", "target"))
    )
    assert fit_minimally(data, name).recommend(10).select("user", "item", "domain").rows() == [
        (10, 2, "a"),
        (10, 1, "b"),
        (10, 1, "c"),
    ]


@every_model
def test_user_who_has_seen_every_item_gets_no_recommendations(name):
    rows = build_table([("all", "a"), ("all", "b"), ("all", "c"), ("one", "a"), ("two", "a"), ("two", "b")])
    links = build_table(
        [("all", "one"), ("all", "two"), ("all", "all"), ("all", "one"), ("one", "two")], ("source", "target")
    )
    model = fit_minimally(kinrec.load(rows, links), name)
    recommendations = model.recommend()
    assert sorted(recommendations.select("user", "item").rows()) == [("one", "b"), ("one", "c"), ("two", "c")]
    assert model.recommend(keep_seen=True)["score"].is_finite().all()


@every_model
def test_integer_string_and_float_ids_identify_the_same_user(name):
    tables = [build_table([(7, "a"), (8, "d")]), build_table([("7", "b")]), build_table([(7.0, "c"), (None, "c")])]
    recommendations = fit_minimally(kinrec.load(tables, build_table([(7, 8)], ("source", "target"))), name).recommend(
        [7, "7", 7.0]
    )
    assert recommendations.select("user", "item").rows() == [("7", "d")]


@every_model
def test_non_positive_weights_are_never_positives(name):
    # These users have no books, so their events cancel no purchase and hide nothing from the queried users.
    weights = pl.Series([0, -1, np.nan, 0] * 25, strict=False)
    non_positive = generate_purchases("book", range(30, 40), seed=5).with_columns(weight=weights)
    data = kinrec.load({"books": [BOOKS, non_positive], "films": FILMS}, pl.concat([FOLLOWS, MOST_FOLLOWED_USER]))
    users = get_users_of_both_groups(range(30))
    expected = get_minimal_model(name).recommend(users)
    assert_frame_equal(fit_minimally(data, name, threads=2).recommend(users), expected, check_exact=True)


@every_model
def test_dataset_with_one_interaction_fits(name):
    model = fit_minimally(kinrec.load(build_table([("a", "x")]), build_table([("b", "a")], ("source", "target"))), name)
    assert model.recommend().select("user", "item").rows() == [("b", "x")]


@every_model
def test_extreme_weights_give_finite_scores(name):
    weights = 10.0 ** np.random.default_rng(0).integers(-200, 30, len(BOOKS))
    recommendations = fit_minimally(kinrec.load(BOOKS.with_columns(weight=weights), FOLLOWS), name).recommend(k=3)
    assert len(recommendations) == 80 * 3
    assert recommendations["score"].is_finite().all()


@pytest.mark.parametrize(
    "variant", [*list_models_with_setting("learning_rate"), "daso preset=paper", "cal preset=paper"]
)
@pytest.mark.parametrize("rate", [1e3, 1e30])
def test_huge_learning_rate_raises_or_gives_finite_scores(variant, rate):
    rates = {key: rate for key in ("learning_rate", "row_step") if variant.split()[0] in list_models_with_setting(key)}
    try:
        recommendations = fit_minimally(load_shop(), variant, **rates).recommend(k=3)
    except kinrec.KinrecError as error:
        recommendations, message = None, str(error)
    assert (
        "diverged" in message
        if recommendations is None
        else len(recommendations) == 81 * 6 and recommendations["score"].is_finite().all()
    )


@pytest.mark.parametrize("name", list_models_with_setting("warm_start"))
def test_warm_start_recovers_user_groups_before_training(name):
    model = fit_quickly(
        load_shop(), name, warm_start=True, epochs=0, **{"pretrain_epochs": 0} if name == "irgan" else {}
    )
    assert compute_own_group_fraction(model.recommend(get_users_of_both_groups(range(30)), "books", k=3)) > 0.9


@every_model
def test_score_matches_recommendation_scores(name):
    recommendations = (
        get_fitted_model(name)
        .recommend(["red-0", "blue-37", "unknown-user"], k=5)
        .sample(fraction=1, shuffle=True, seed=0)
    )
    unknown_pair = pl.DataFrame({"user": "red-0", "domain": "books", "item": "no such item"})
    scored = get_fitted_model(name).score(pl.concat([recommendations.select(unknown_pair.columns), unknown_pair]))
    assert_frame_equal(scored[:-1], recommendations.select(scored.columns), abs_tol=1e-5)
    assert scored["score"][-1] is None


@pytest.mark.parametrize(
    ("name", "message"),
    [(name, "needs links") for name in ("daso", "sbpr", "socialmf", "deepsor", "graphrec")]
    + [(name, "needs a second domain") for name in ("cal", "cmf", "conet", "darec", "aae+", "aae++")],
)
def test_missing_relation_error_names_the_requirement(name, message):
    with pytest.raises(kinrec.KinrecError, match=message):
        fit_minimally(kinrec.load(BOOKS), name)
