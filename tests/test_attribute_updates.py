"""Updates that add or change attributes, and that forget items."""

import shlex
from functools import partial

import polars as pl
import pytest
from fitted_models import get_fitted_model
from typer.testing import CliRunner

import kinrec
from kinrec import KinrecError
from kinrec.cli import app
from kinrec.models import MODELS

EVENTS = pl.DataFrame({"user": ["a", "a", "b", "b", "c"], "item": ["mug", "secret", "mug", "tv", "secret"]})
ITEMS = pl.DataFrame(
    {
        "item": ["mug", "secret", "tv", "unsold"],
        "price": [5.0, 777.0, 300.0, None],
        "tags": ["a|b, c", "classified", None, "a"],
        "vector": [[1.0, 0.0], [0.0, 1.0], None, None],
    }
)


def fit_model(events=EVENTS, **options):
    return kinrec.fit(kinrec.load(events, items=ITEMS, **options), "popular")


def get_rows(model, column):
    snapshot = model._snapshot
    return dict(snapshot.attributes.items[0].to_frame(snapshot.items["items"].text).select(pl.first(), column).rows())


def test_update_changes_only_the_given_cells_and_survives_saving(tmp_path):
    changes = {"item": ["tv", "fan", "mug"], "Price": ["250", "$20", None], "color": ["black", None, None]}
    fit_model().update(items=changes).save(tmp_path / "model")
    model = kinrec.open(tmp_path / "model")
    assert get_rows(model, "price") == {"fan": 20, "mug": None, "secret": 777, "tv": 250, "unsold": None}
    assert get_rows(model, "tags")["mug"] == ["a", "b, c"]
    assert get_rows(model, "color")["tv"] == "black"
    assert model.training.updates == [{"items added": 1, "rows of item attributes": 3}]
    assert model.info()["attributes"]["items"]["items"]["columns"]["price"] == {
        "kind": "number",
        "count": 3,
        "role": None,
    }


def test_absent_key_of_a_record_keeps_its_value():
    model = fit_model().update(items=[{"item": "mug", "tags": "x, y"}, {"item": "tv", "price": 1}])
    assert [get_rows(model, "price")[item] for item in ("mug", "tv")] == [5, 1]
    assert get_rows(model, "tags")["mug"] == ["x, y"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"price": "cheap"}, "column 'price': 'cheap' is not a number"), ({"vector": [1.0]}, "not a vector of 2")],
)
def test_stored_kind_rejects_other_values(changes, message):
    with pytest.raises(KinrecError, match=message):
        fit_model().update(items=[{"item": "mug", **changes}])


def test_attributes_follow_their_ids_when_events_add_and_remove_others():
    model = fit_model(user_features={"user": ["b", "c", "idle"], "city": ["Oslo", "Lima", "Rome"]})
    model = model.update([("0", "0")], user_features={"user": ["b"], "age": [30]}, forget="c")
    assert get_rows(model, "price") == dict(ITEMS.select("item", "price").rows())
    assert model._snapshot.attributes.users.to_frame(model.users).rows() == [("b", "Oslo", 30), ("idle", "Rome", None)]
    assert "c" not in model.update(user_features={"user": ["c"], "city": ["Lima"]})


def test_repeated_update_keeps_the_scorer():
    model = fit_model()
    assert model.update(items=ITEMS)._snapshot.scorer is model._snapshot.scorer


def test_forgotten_item_leaves_the_file_and_never_returns(tmp_path):
    path = tmp_path / "model"
    fit_model().update(forget_item="secret").save(path)
    assert b"secret" not in path.read_bytes()
    assert b"classified" not in path.read_bytes()
    model = kinrec.open(path)
    assert model.training.updates == [{"items forgotten": 1, "interactions forgotten": 2}]
    assert model.update(forget_item="secret").training.updates[-1] == {"items already forgotten": 1}
    fit_model().save(path)
    for later_model in model.update([("b", "secret")], items=ITEMS), kinrec.open(path):
        assert later_model._snapshot.items["items"].text.to_list() == ["mug", "tv", "unsold"]


def test_forgetting_rejects_an_unknown_or_ambiguous_item():
    with pytest.raises(KinrecError, match="has no item 'secrt'"):
        fit_model().update(forget_item="secrt")
    model = kinrec.fit(kinrec.load({"books": EVENTS, "films": EVENTS}), "popular")
    with pytest.raises(KinrecError, match="'tv' is in several domains"):
        model.update(forget_item="tv")
    info = model.update(forget_item=[{"item": "tv", "domain": "films"}]).info()
    assert [domain["items"] for domain in info["domains"].values()] == [3, 2]


@pytest.mark.parametrize("name", MODELS)
def test_every_model_adds_and_forgets_items(name):
    model = get_fitted_model(name)
    users, book_count = ["red-1", "blue-2"], model.info()["domains"]["books"]["items"]
    expected = model.recommend(users, "books", k=3)
    extended = model.update(items={"books": pl.DataFrame({"item": ["a-new-book"]})})
    assert extended.info()["domains"]["books"]["items"] == book_count + 1
    assert extended.recommend(users, "books", k=3)["item"].equals(expected["item"])
    item = expected["item"][0]
    reduced = extended.update(forget_item=[item, "a-new-book"])
    assert item not in reduced.recommend(users, "books", k=100)["item"]
    assert reduced.info()["domains"]["books"]["items"] == book_count - 1


def test_standing_rule_is_set_by_fit_and_changed_by_update(tmp_path):
    data = kinrec.load(EVENTS, items=ITEMS)
    kinrec.fit(data, "popular", where="price < 500").save(tmp_path / "model")
    model = kinrec.open(tmp_path / "model")

    def list_items(recommender):
        return sorted(recommender.recommend("stranger")["item"])

    assert list_items(model) == list_items(model.update([("d", "secret")])) == ["mug", "tv"]
    assert list_items(model.update(where="stock > 0", items=[{"item": "tv", "stock": 1}])) == ["tv"]
    assert list_items(model.update(where="")) == ["mug", "secret", "tv"]
    for set_rule in model.update, partial(kinrec.fit, data):
        with pytest.raises(KinrecError, match="prise"):
            set_rule(where="prise < 500")


def test_commands_store_show_and_change_attributes(tmp_path, monkeypatch):
    def run(command):
        result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    EVENTS.with_columns(event=pl.lit("view")).write_csv("events.csv")
    ITEMS.drop("vector").write_csv("items.csv")
    (tmp_path / "new.csv").write_text("item,price\nfan,20\n")
    run("fit events.csv --items items.csv --event view=2 --seen-event view --where 'price > 1' --model popular --out m")
    assert "items added: 1" in run("update m --items new.csv --forget-item secret")
    output = run("info m")
    for line in "price: number, 3 items (75.0%)", "standing rule: price > 1", "objective: view 2":
        assert line in output
