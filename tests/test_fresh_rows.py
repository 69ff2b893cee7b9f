"""Fresh rows: the events and links of a request, which the model was not fitted on."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from fitted_models import FOLD_IN_MODELS, list_models_with_setting
from polars.testing import assert_frame_equal
from synthetic_data import (
    GROUPS,
    build_table,
    compute_own_group_fraction,
    fit_quickly,
    generate_follows,
    generate_purchases,
    get_group_users,
)

import kinrec
from kinrec import KinrecError
from kinrec.data.input_tables import InputTables
from kinrec.data.read_options import ReadOptions
from kinrec.models import MODELS
from kinrec.scoring import QueryBatch, fold_in
from kinrec.utils.arrays import count_row_entries

parametrize_fold_in_models = pytest.mark.parametrize("name", FOLD_IN_MODELS)

BOOKS, FILMS, FOLLOWS = generate_purchases("book"), generate_purchases("film", seed=1), generate_follows()
NEW_USER_NUMBERS = range(100, 110)
NEW_USERS = [user for group in GROUPS for user in get_group_users(group, NEW_USER_NUMBERS)]
NEW_BOOKS, NEW_FILMS, NEW_FOLLOWS = (
    generate_purchases("book", NEW_USER_NUMBERS, seed=2),
    generate_purchases("film", NEW_USER_NUMBERS, seed=3),
    generate_follows(NEW_USER_NUMBERS, seed=4),
)


def load_shop():
    return kinrec.load({"books": BOOKS, "films": FILMS}, links=FOLLOWS)


@cache
def get_fitted_model(name):
    return fit_quickly(load_shop(), name)


@parametrize_fold_in_models
@pytest.mark.parametrize(
    ("arguments", "basis"),
    [
        ({"history": {"books": NEW_BOOKS.group_by("user").head(3)}}, "history"),
        ({"history": {"films": NEW_FILMS}}, "other-domains"),
        ({"links": NEW_FOLLOWS}, "friends"),
    ],
)
def test_new_user_is_personalized_from_history_other_domains_or_links(name, arguments, basis):
    recommendations = get_fitted_model(name).recommend(NEW_USERS, "books", k=3, **arguments)
    assert len(recommendations) == 60
    assert set(recommendations["basis"]) == {basis}
    assert compute_own_group_fraction(recommendations) > 0.9


@parametrize_fold_in_models
def test_fresh_rows_are_seen_and_apply_to_one_call(name):
    model = get_fitted_model(name)
    recommendations = model.recommend(NEW_USERS, "books", k=100, history={"books": NEW_BOOKS})
    assert (
        len(pl.concat([recommendations.select("user", "item"), NEW_BOOKS]).unique())
        == len(recommendations) + len(NEW_BOOKS)
        == 20 * 24
    )
    assert set(model.recommend(NEW_USERS)["basis"]) == {"popular"}


@parametrize_fold_in_models
def test_known_user_keeps_fitted_rows_beside_fresh_ones(name):
    model, fitted_items = get_fitted_model(name), BOOKS.filter(user="red-0")["item"]
    recommendations = model.recommend(
        "red-0", "books", k=100, history={"books": build_table([("red-0", "blue-book-1")])}
    )
    assert set(recommendations["item"]) == set(BOOKS["item"]) - {*fitted_items, "blue-book-1"}
    assert compute_own_group_fraction(recommendations[:5]) == 1


@parametrize_fold_in_models
def test_fresh_rows_shift_a_known_users_scores(name):
    other_group_rows = {
        f"{item_type}s": build_table([("red-0", f"blue-{item_type}-{n}") for n in range(9)])
        for item_type in ("book", "film")
    }
    before, after = (
        get_fitted_model(name).recommend("red-0", "books", only="blue-book-11", **arguments)
        for arguments in ({}, {"history": other_group_rows})
    )
    assert after["score"].item() > before["score"].item()


@parametrize_fold_in_models
def test_other_users_are_unchanged_and_new_users_come_last(name):
    model = get_fitted_model(name)
    before, after = model.recommend(), model.recommend(history={"books": NEW_BOOKS})
    assert_frame_equal(after[: len(before)], before, check_exact=True)
    assert set(after[len(before) :]["user"]) == set(NEW_USERS)


@parametrize_fold_in_models
def test_results_are_equal_alone_in_blocks_and_after_saving(name, tmp_path, monkeypatch):
    arguments = {"history": {"books": NEW_BOOKS, "films": NEW_FILMS}, "links": NEW_FOLLOWS}
    expected = get_fitted_model(name).recommend(NEW_USERS, **arguments)
    get_fitted_model(name).save(tmp_path / "model.kinrec")
    opened = kinrec.open(tmp_path / "model.kinrec")
    assert_frame_equal(opened.recommend("blue-103", **arguments), expected.filter(user="blue-103"), check_exact=True)
    monkeypatch.setattr(fold_in, "BLOCK_USERS", 3)
    assert_frame_equal(opened.recommend(NEW_USERS, **arguments), expected, check_exact=True)


@parametrize_fold_in_models
def test_basket_equals_a_new_user_with_those_items(name):
    basket = ["red-book-1", "red-film-2", "red-book-3"]
    rows = build_table([("guest", item, item.split("-")[1] + "s") for item in basket], ("user", "item", "domain"))
    anonymous, named = (
        get_fitted_model(name).recommend(basket=basket),
        get_fitted_model(name).recommend("guest", history=rows),
    )
    assert anonymous["user"].is_null().all()
    assert_frame_equal(anonymous.drop("user"), named.drop("user"), check_exact=True)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in (*FOLD_IN_MODELS, "popular", "trending")])
def test_models_without_fold_in_reject_fresh_rows(name):
    with pytest.raises(KinrecError, match="cannot use rows that it was not fitted on"):
        fit_quickly(load_shop(), name, **{"epochs": 1} if name in list_models_with_setting("epochs") else {}).recommend(
            history={"books": NEW_BOOKS}
        )


def test_popular_excludes_fresh_items():
    first, second = get_fitted_model("popular").recommend("guest", "books", k=2)["item"]
    recommendations = get_fitted_model("popular").recommend(
        "guest", "books", k=1, history={"books": build_table([("guest", first)])}
    )
    assert recommendations.select("item", "basis").rows() == [(second, "popular")]


@pytest.mark.parametrize(
    "model",
    [
        kinrec.IALS(factors=6, iterations=60, other_domain_weight=1, link_weight=0.3),
        kinrec.IALS(factors=6, iterations=60, other_domain_weight=0.2),
        kinrec.CAL(dim=8, epochs=3, ials={"iterations": 60}),
        kinrec.CAL(dim=8, epochs=3, preset="paper"),
    ],
)
def test_fold_in_of_fitted_rows_reproduces_the_embedding(model):
    weighted = BOOKS.with_columns(weight=np.random.default_rng(0).integers(1, 500, len(BOOKS)))
    data = kinrec.load({"books": weighted, "films": generate_purchases("film", range(30))}, FOLLOWS)
    users = np.arange(len(data.users))
    for domain, factors in enumerate(kinrec.fit(data, model)._snapshot.scorer.domains):
        folded = factors.get_user_embeddings(
            QueryBatch(
                domain, users, data.interactions.domains[domain], fresh_interactions=data.interactions.take_users(users)
            )
        )
        # iALS adds the mean embedding for users without interactions in the domain. CAL's own columns have none.
        is_comparable = np.zeros(folded.shape, bool)
        is_comparable[count_row_entries(data.interactions.domains[domain]) > 0] = True
        is_comparable[:, : model.dim if model.name == "cal" else 0] = True
        np.testing.assert_allclose(
            folded[is_comparable], factors.users[is_comparable], atol=0.01 * np.abs(factors.users).max()
        )


def test_rows_without_weights_get_the_median_weight():
    model = fit_quickly(kinrec.load(BOOKS.with_columns(weight=700)), "ials")
    unweighted, weighted = (
        model.recommend(NEW_USERS, history=rows) for rows in (NEW_BOOKS, NEW_BOOKS.with_columns(weight=700))
    )
    assert_frame_equal(unweighted, weighted, check_exact=True)


def test_unknown_items_and_targets_are_counted_and_ignored(caplog):
    model, users = get_fitted_model("daso"), ["red-0", "guest"]
    history = build_table([(user, "no such book") for user in users])
    recommendations = model.recommend(
        users, history={"books": history}, links=build_table([("guest", "nobody")], ("source", "target"))
    )
    assert_frame_equal(recommendations, model.recommend(users), check_exact=True)
    assert caplog.messages == [
        "rows left out for an item that the model lacks: 2",
        "links left out for a target that the model lacks: 1",
    ]


def test_empty_fresh_tables_change_nothing():
    model = get_fitted_model("auto")
    assert_frame_equal(model.recommend(history={"books": BOOKS.clear()}, links=FOLLOWS.clear()), model.recommend())


def test_fresh_ids_match_fitted_ids_of_any_type():
    model = fit_quickly(kinrec.load({"books": build_table([(1, 10), (1, 11), (2, 10), (2, 12), (3, 13)])}), "knn")
    recommendations = model.recommend(k=1, history=build_table([("3", "11.0"), ("4", "12.0")]))
    assert recommendations.select("user", "item").rows() == [(1, 12), (2, 11), (3, 10), (4, 10)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"history": build_table([(9, 1)])}, "no domain 'items'.*Name each table"),
        ({"history": {"c": build_table([(9, 1)])}}, "no domain 'c'"),
        ({"links": build_table([(9, 1)], ("source", "target"))}, "fitted without links"),
        ({"basket": [1]}, "item '1' is in several domains"),
        ({"basket": [2], "history": [(1, 2)]}, "one anonymous user"),
    ],
)
def test_invalid_fresh_rows_are_rejected(arguments, message):
    model = fit_quickly(kinrec.load({"a": build_table([(1, 1), (2, 2)]), "b": build_table([(1, 1), (2, 3)])}), "knn")
    with pytest.raises(KinrecError, match=message):
        model.recommend(**arguments)


def test_recommend_command_accepts_history_links_and_basket(run, tmp_path):
    model = get_fitted_model("auto")
    model.save("shop.kinrec")
    NEW_BOOKS.rename({"user": "kunde"}).write_csv("books.csv")
    NEW_FOLLOWS.write_csv("follows.csv")
    (tmp_path / "basket.csv").write_text("item\nred-book-1\n")
    arguments = "--history", "books=books.csv", "--links", "follows.csv", "--column", "user=kunde"
    assert run("recommend", "shop.kinrec", *arguments, "--out", "new.parquet")[0] == 0
    assert_frame_equal(pl.read_parquet("new.parquet"), model.recommend(history={"books": NEW_BOOKS}, links=NEW_FOLLOWS))
    assert run("recommend", "shop.kinrec", "--basket", "basket.csv", "--out", "basket.parquet")[0] == 0
    assert_frame_equal(pl.read_parquet("basket.parquet"), model.recommend(basket="red-book-1"))
    assert run("recommend", "shop.kinrec", *arguments, "--out", "books.csv")[0] == 2


def test_parsed_rows_give_the_lists_of_the_same_tables():
    model = kinrec.fit(load_shop(), "knn")
    books, films = NEW_BOOKS.with_columns(weight=2.0), NEW_FILMS.with_columns(event=pl.lit("view"))
    parsed = InputTables.from_parsed_rows([("books", books), ("films", films)], NEW_FOLLOWS, ReadOptions(), None)
    expected = model.recommend(NEW_USERS, history={"books": books, "films": films}, links=NEW_FOLLOWS)
    assert set(expected["basis"]) == {"history"}
    assert_frame_equal(model.recommend(NEW_USERS, history=parsed), expected)
