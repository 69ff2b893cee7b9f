"""The options `event` and `seen_event`: what a model predicts, and what hides an item."""

import polars as pl
import pytest

import kinrec
from kinrec import KinrecError

COLUMNS = ["user", "item", "event"]
EVENTS = pl.DataFrame(
    [
        *[("ana", "bought", "view"), ("ana", "bought", "Purchase"), ("ana", "carted", "cart")],
        *[("ana", "disliked", "dislike"), ("ana", "shown", "impression"), ("ana", "untyped", None)],
        *[("bo", item, "view") for item in ("bought", "carted", "disliked", "shown", "untyped", "other")],
    ],
    schema=COLUMNS,
    orient="row",
)


def list_items(model, **options):
    return sorted(model.recommend("ana", **options)["item"])


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (None, {"view": 1, "Purchase": 1, "cart": 1, "dislike": 0, "impression": 0}),
        ({"purchase": 2, "cart": 0.5}, {"view": 0, "Purchase": 2, "cart": 0.5, "dislike": 0, "impression": 0}),
        ({"view": 0, "cart": -1}, {"view": 0, "Purchase": 1, "cart": 0, "dislike": 0, "impression": 0}),
        ({"impression": 1}, {"view": 0, "Purchase": 0, "cart": 0, "dislike": 0, "impression": 1}),
    ],
)
def test_target_weight_of_each_type(event, expected):
    log = kinrec.load(EVENTS, event=event).events
    names = [[*log.type_names, None][code] for code in log.domains[0].types]
    assert dict(zip(names, log.get_target_weights(0), strict=True)) == expected | {None: 1}


def test_seen_event_applies_after_saving_and_to_updates_and_fresh_rows(tmp_path):
    assert list_items(kinrec.fit(kinrec.load(EVENTS), "knn")) == ["other"]
    kinrec.fit(kinrec.load(EVENTS, seen_event="purchase", event={"purchase": 1}), "knn").save(tmp_path / "model")
    model = kinrec.open(tmp_path / "model")
    assert (model.info()["event"], model.info()["seen_event"]) == ({"purchase": 1}, ["purchase"])
    assert list_items(model) == ["carted", "other", "shown"]
    rows = pl.DataFrame([("ana", "carted", "PURCHASE"), ("ana", "other", "wishlist")], schema=COLUMNS, orient="row")
    assert list_items(model, history=rows) == list_items(model.update(rows)) == ["other", "shown"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"event": {"purchse": 1}}, "as in --event, 'purchse'.*Did you mean 'Purchase'"),
        ({"seen_event": ["buy"]}, "as in --seen-event, 'buy'.*Choose from: Purchase, cart"),
        ({"event": {"cart": float("nan")}}, "must be a number"),
        ({"event": "purchase"}, "must map event types to weights"),
        ({"event": {"view": 0, "cart": 0, "purchase": 0}}, "nothing to predict"),
        ({"seen_event": "cart", "columns": {"event": ""}}, "no table has an event column"),
    ],
)
def test_invalid_option_names_the_cause(options, message):
    with pytest.raises(KinrecError, match=message):
        kinrec.load(EVENTS, **options)
