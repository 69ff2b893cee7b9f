import numpy as np
import polars as pl
import pytest
from fitted_models import BOOKS, FILMS, FOLD_IN_MODELS, get_fitted_model
from polars.testing import assert_frame_equal
from synthetic_data import build_table, compute_own_group_fraction, fit_quickly

import kinrec
from kinrec.models import MODELS


@pytest.mark.parametrize("name", MODELS)
def test_every_item_gets_neighbors_of_its_domain_by_descending_score(name):
    lists = get_fitted_model(name).similar(k=4)
    assert lists.columns == ["source_domain", "source", "domain", "item", "rank", "score", "basis"]
    assert lists["rank"].to_list() == [1, 2, 3, 4] * 48
    assert (lists["source"] != lists["item"]).all()
    assert (lists["source_domain"] == lists["domain"]).all()
    assert lists.select((pl.col("score").diff().over("source") <= 0).all()).item()
    assert_frame_equal(
        get_fitted_model(name).similar("red-film-3", k=4), lists.filter(source="red-film-3"), check_exact=True
    )


@pytest.mark.parametrize("name", [*FOLD_IN_MODELS, "popular", "bpr", "mlp"])
@pytest.mark.parametrize("to", ["books", "films"])
def test_neighbors_are_in_the_same_group_in_either_domain(name, to):
    lists = get_fitted_model(name).similar(domain="films", to=to, k=3)
    assert lists["domain"].to_list() == [to] * 24 * 3
    assert compute_own_group_fraction(lists, "source", "item") > 0.95


@pytest.mark.parametrize("name", ["ials", "knn"])
def test_filters_apply_before_the_ranking(name):
    only = ["red-book-0", "red-book-1", "red-book-2", "red-book-3"]
    lists = get_fitted_model(name).similar("red-book-0", only=only, exclude="red-book-1")
    assert sorted(lists["item"]) == only[2:]
    assert get_fitted_model(name).similar("red-book-0", only=[]).is_empty()


def test_score_without_embeddings_is_the_shrunk_cosine_of_the_user_sets():
    rows = build_table([(user, "a") for user in "uvwx"] + [(user, "b") for user in "uvy"] + [("z", "c")])
    [(item, score)] = kinrec.fit(kinrec.load(rows), "popular").similar("a").select("item", "score").rows()
    assert (item, score) == ("b", pytest.approx(2 / np.sqrt(4 * 3) * 3 / (3 + 30)))


@pytest.mark.parametrize("name", ["auto", "ials", "bpr"])
def test_item_with_many_shared_users_outranks_items_with_one(name):
    rows = [(user, "card") for user in range(300)] + [(user, "other card") for user in range(200, 500)]
    # Each of these has one user in common with "card", and so an embedding close to that item's.
    rows += [(user, f"drive {number}") for number in range(20) for user in (number, 1000 + number, 2000 + number)]
    rows += [(user, f"cable {user % 5}") for user in range(300, 600)]
    assert fit_quickly(kinrec.load(build_table(rows)), name).similar("card", k=3).select("item", "basis").row(0) == (
        "other card",
        "shared-users",
    )


@pytest.mark.parametrize("to", ["books", "films"])
def test_basis_is_embeddings_exactly_for_neighbors_without_a_shared_user(to):
    lists = get_fitted_model("ials").similar(domain="books", to=to, k=100)
    pairs = set(BOOKS.join({"books": BOOKS, "films": FILMS}[to], "user").select("item", "item_right").rows())
    expected = ["shared-users" if pair in pairs else "embeddings" for pair in lists.select("source", "item").rows()]
    assert lists["basis"].to_list() == expected
    assert len(lists) == lists.select("source", "item").n_unique() == 24 * (24 - (to == "books"))
    assert lists.select((pl.col("score").diff().over("source") <= 0).all()).item()


def test_sampled_scores_estimate_the_cosine_and_do_not_depend_on_the_batch():
    rng = np.random.default_rng(0)
    rows = [(user, item) for item in "abc" for user in rng.choice(6000, 3000, replace=False).tolist()]
    model = kinrec.fit(kinrec.load(build_table(rows)), "popular")
    assert_frame_equal(model.similar("b"), model.similar().filter(source="b"), check_exact=True)
    np.testing.assert_allclose(model.similar()["score"], 0.5, atol=0.05)


def test_ambiguous_or_unknown_item_raises():
    model = kinrec.fit(kinrec.load({"a": build_table([(1, 7), (1, 8)]), "b": build_table([(1, 7), (1, 9)])}), "knn")
    assert model.similar(7, "b").select("source", "item").rows() == [(7, 9)]
    for arguments, message in [((7,), "several domains"), ((5,), "no item '5'"), ((8, "b"), "in b, but in a")]:
        with pytest.raises(kinrec.KinrecError, match=message):
            model.similar(*arguments)
