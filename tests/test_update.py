"""`Recommender.update`: adding events and links, and forgetting users."""

import numpy as np
import polars as pl
import pytest
from fitted_models import BOOKS, FILMS, FOLD_IN_MODELS, FOLLOWS, get_fitted_model, get_users_of_both_groups
from polars.testing import assert_frame_equal
from synthetic_data import build_table, compute_own_group_fraction, fit_quickly, generate_purchases, get_group_users

import kinrec
from kinrec.models import MODELS
from kinrec.utils.serialization import serialize

LINK_COLUMNS = ("source", "target")
NEW_BOOKS = pl.concat(
    [
        generate_purchases("book", range(40, 44)),
        build_table([(user, "red-book-new") for user in get_group_users("red", range(22))]),
    ]
)
NEW_LINKS = build_table([("blue-fan", f"blue-{other}") for other in range(5)] + [("red-1", "red-41")], LINK_COLUMNS)


def get_history_and_graph(model):
    interactions = model._snapshot.interactions
    return model.history(model.users).sort(pl.all()), interactions.social_graph.toarray().tolist()


@pytest.mark.parametrize("name", [*FOLD_IN_MODELS, "auto effort=high"])
def test_update_adds_rows_users_items_and_links(name, tmp_path):
    old = get_fitted_model(name)
    before = old.recommend()
    old.update({"books": NEW_BOOKS}, NEW_LINKS).save(tmp_path / "model")
    new = kinrec.open(tmp_path / "model")
    assert_frame_equal(old.recommend(), before)
    added = {"interactions added": 62, "links added": 6, "users added": 9, "items added": 1}
    assert new.training.updates == [added]
    new_user_results = new.recommend([*get_users_of_both_groups(range(40, 44)), "blue-fan"], k=3)
    assert set(new_user_results["basis"]) == {"history", "other-domains", "friends"}
    assert compute_own_group_fraction(new_user_results) > 0.9
    recommendations = new.recommend(get_users_of_both_groups(range(30)), "books", k=3)
    assert compute_own_group_fraction(recommendations) > 0.9
    assert recommendations.join(NEW_BOOKS, ["user", "item"]).is_empty()
    new_item_results = new.recommend(get_users_of_both_groups(range(22, 30)), "books", k=8).filter(item="red-book-new")
    assert len(new_item_results.filter(pl.col("user").str.starts_with("red"))) == 8
    assert new.similar("red-book-new", k=1)["item"][0].startswith("red")
    assert "red-41" not in new.friends("red-1", k=100)["friend"]
    assert "red-41" in new.friends("red-2", k=100)["friend"]
    assert len(new.explain("red-42", k=1))


def test_updates_give_the_interactions_of_one_fit_on_all_rows():
    rng = np.random.default_rng(0)
    rows = pl.DataFrame(rng.integers(1, 60, size=(300, 4)), ["user", "item", "weight", "timestamp"])
    links = pl.DataFrame(rng.integers(70, size=(90, 2)), LINK_COLUMNS)
    model = fit_quickly(kinrec.load(rows[:40], links[:30], undirected=True), "knn")
    model = model.update(rows[40:200].cast(pl.String)).update(links=links[30:]).update(rows[200:])
    expected_model = fit_quickly(kinrec.load(rows, links, undirected=True), "knn")
    assert model.users.to_list() == expected_model.users.to_list()
    assert_frame_equal(get_history_and_graph(model)[0], get_history_and_graph(expected_model)[0])
    assert get_history_and_graph(model)[1] == get_history_and_graph(expected_model)[1]


@pytest.mark.parametrize("fit_has_columns", [True, False])
def test_auto_accepts_rows_with_or_without_times_and_weights(fit_has_columns):
    rows = generate_purchases("book", range(200))
    detailed_rows = rows.with_columns(
        timestamp=np.random.default_rng(0).permutation(len(rows)), weight=pl.int_range(pl.len()) % 3 + 1
    )
    old, new = (detailed_rows, rows) if fit_has_columns else (rows, detailed_rows)
    model = fit_quickly(kinrec.load(old.gather_every(2)), "auto", folds=1, max_trees=3).update(new.gather_every(6, 1))
    assert compute_own_group_fraction(model.recommend(k=2)) > 0.95


def test_min_rating_of_the_fit_applies_to_updates():
    model = fit_quickly(kinrec.load(BOOKS.with_columns(rating=5), min_rating=3), "ials")
    best = model.recommend("red-0", k=1)["item"].item()
    model = model.update(build_table([("red-0", best, 1), ("red-0", "low-rated", 1)], ("user", "item", "rating")))
    assert {best, "low-rated"}.isdisjoint([*model.recommend("red-0", k=99)["item"], *model.history("red-0")["item"]])


@pytest.mark.parametrize("name", MODELS)
def test_forgotten_user_leaves_no_id_row_link_or_embedding_in_the_file(name, tmp_path):
    old = get_fitted_model(name)
    user_index, user_count = old.users.index_of("red-0"), len(old.users)
    old.update(forget="red-0").save(tmp_path / "model")
    content, new = (tmp_path / "model").read_bytes(), kinrec.open(tmp_path / "model")
    assert b'"red-0"' not in content
    assert b"admired" not in content  # Only red-0 links to that user.
    for path, array in serialize(old._snapshot.scorer)[1].items():
        if array.ndim == 2 and len(array) == user_count and array[user_index].any():
            assert array[user_index].tobytes() not in content, path
    assert not [path for path, array in serialize(new._snapshot.scorer)[1].items() if len(array) == user_count]
    links = FOLLOWS.filter(pl.all_horizontal(pl.all() != "red-0"), pl.col("source") != pl.col("target"))
    assert new.info()["links"] == len(links)
    assert sum(domain["interactions"] for domain in new.info()["domains"].values()) == len(BOOKS) + len(FILMS) - 10
    assert set(new.recommend("red-0")["basis"]) == {"popular"}
    others = [user for user in get_users_of_both_groups(range(30)) if user != "red-0"]
    if name in FOLD_IN_MODELS:
        assert compute_own_group_fraction(new.recommend(others, k=3)) > 0.9
    elif name not in ("popular", "trending"):
        assert_frame_equal(new.recommend(others), old.recommend(others))


@pytest.mark.parametrize("name", FOLD_IN_MODELS)
def test_forget_removes_private_items_and_get_history_and_graph_the_same_update(name):
    model = get_fitted_model(name).update({"books": build_table([("red-1", "diary")])})
    model = model.update(
        {"books": build_table([("red-1", "letters"), ("red-2", "red-book-new")])}, forget=["red-1", "unknown"]
    )
    assert {"diary", "letters", "red-book-new"} & set(model.recommend(k=99, keep_seen=True)["item"]) == {"red-book-new"}
    assert model.training.updates[-1]["users to forget that the model lacks"] == 1


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("ials", {}, "nothing to do"),
        ("ials", {"forget": "unknown"}, "no user 'unknown'"),
        ("ials", {"tables": {"games": BOOKS}}, "no domain 'games'"),
        ("ials", {"forget": BOOKS}, "Nothing would be left of books"),
        ("bpr", {"tables": {"books": NEW_BOOKS}}, "bpr cannot be updated with rows"),
    ],
)
def test_invalid_update_is_rejected(name, arguments, message):
    with pytest.raises(kinrec.KinrecError, match=message):
        get_fitted_model(name).update(**arguments)


def test_update_command_replaces_the_model_unless_it_fails_or_has_out(run, tmp_path):
    get_fitted_model("ials").save("model")
    NEW_BOOKS.write_csv("new.csv")
    original = (tmp_path / "model").read_bytes()
    assert run("update", "model", "games=new.csv")[0] == 2
    assert "one of the inputs" in run("update", "model", "books=new.csv", "--out", "new.csv")[2]
    assert "users added: 8" in run("update", "model", "books=new.csv", "--out", "newer")[2]
    assert (tmp_path / "model").read_bytes() == original
    assert_frame_equal(
        kinrec.open("newer").recommend(), get_fitted_model("ials").update({"books": NEW_BOOKS}).recommend()
    )
    assert run("update", "newer", "--forget", "blue-2", "--forget-users", "new.csv")[0] == 0
    assert {"blue-2", "red-40"}.isdisjoint(kinrec.open("newer").users)
    assert "update 2: users forgotten: 31" in run("info", "newer")[1]
