"""`similar` with kind="together"."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from synthetic_data import build_table

import kinrec
from kinrec.api import cooccurrence

DAY, START_TIME = 86_400, 1_700_006_400
COLUMNS = "user", "item", "event", "session"


def generate_shop_events():
    """Each of 60 sessions views four printers, and buys one with its ink and, like all other orders, a bag."""
    rows = []
    for user in range(60):
        rows += [(user, f"printer-{(user + offset) % 12}", "view", 1) for offset in range(4)]
        rows += [(user, item, "purchase", 1) for item in (f"printer-{user % 12}", f"ink-{user % 3}", "bag")]
        rows += [(user, "cable", "view", 1), (user, "tea", "purchase", 2), (user, "bag", "purchase", 2)]
    return build_table(rows, COLUMNS)


EVENTS = generate_shop_events()
ITEMS = EVENTS.select("item", category=pl.col("item").str.split("-").list.first()).unique()


def fit(events=EVENTS, model="popular", **options):
    return kinrec.fit(kinrec.load(events, **options), model)


def list_complements(model, item, **options):
    return model.similar(item, kind="together", **options)["item"].to_list()


def test_printer_gives_its_ink_before_a_bestseller_and_no_printer():
    assert list_complements(fit(), "printer-4") == ["ink-1", "bag"]


def test_views_add_only_items_of_other_categories():
    complements = fit(items=ITEMS).similar("printer-4", kind="together")
    assert complements["item", "basis"].rows()[:3] == [("ink-1", "orders"), ("bag", "orders"), ("cable", "sessions")]
    assert not complements["item"].str.starts_with("printer").any()
    assert complements["score"].is_sorted(descending=True)


def test_items_of_the_same_category_do_not_fill_the_list():
    orders = [["card-0", *(f"card-{number}" for number in range(1, 6))]] * 3 + [["card-0", "fan"]] + [["tea"]] * 20
    events = build_table(
        [(user, item, 1) for user, order in enumerate(orders) for item in order], ("user", "item", "order_id")
    )
    items = events.select("item", category=pl.col("item").str.head(3)).unique()
    assert "fan" not in list_complements(fit(events), "card-0", k=3)
    assert "fan" in list_complements(fit(events, items=items), "card-0", k=3)


def test_log_of_views_uses_its_sessions():
    complements = fit(EVENTS.filter(event="view")).similar("printer-4", kind="together", k=2)
    assert sorted(complements["item", "basis"].rows()) == [("printer-3", "sessions"), ("printer-5", "sessions")]


def test_without_sessions_a_basket_is_a_users_day_and_recent_ones_count_more():
    purchases = [("ana", "pen", 0), ("ana", "ink", 0.3), ("ana", "tea", 1), ("bo", "pen", 200), ("bo", "pad", 200.9)]
    purchases += [(f"other-{number}", "tea", 100) for number in range(20)]
    events = build_table(
        [(user, item, START_TIME + DAY * float(day)) for user, item, day in purchases], ("user", "item", "timestamp")
    )
    assert list_complements(fit(events), "pen") == ["pad", "ink"]


def test_update_adds_orders_and_a_return_removes_one():
    model = fit(model="knn neighbours=20")
    assert "toner" not in list_complements(model, "printer-4")
    model = model.update(build_table([("new", item, "purchase", 7) for item in ("printer-4", "toner")], COLUMNS))
    assert "toner" in list_complements(model, "printer-4")
    model = model.update(build_table([("new", "toner", "refund", 8)], COLUMNS))
    assert "toner" not in list_complements(model, "printer-4")


def test_list_is_the_same_alone_in_a_batch_in_pages_and_after_saving(tmp_path):
    (model := fit(items=ITEMS)).save(tmp_path / "model")
    alone = model.similar("printer-4", kind="together", k=4)
    assert_frame_equal(kinrec.open(tmp_path / "model").similar(kind="together", k=4).filter(source="printer-4"), alone)
    assert list_complements(model, "printer-4", k=2, offset=2) == alone["item"].to_list()[2:]
    assert list_complements(model, "printer-4", where="category = 'ink'", exclude="ink-0") == ["ink-1", "ink-2"]


def test_orders_span_domains():
    events = EVENTS.with_columns(
        domain=pl.when(pl.col("item").str.starts_with("ink")).then(pl.lit("inks")).otherwise(pl.lit("rest"))
    )
    assert list_complements(fit(events), "printer-4", to="inks")[0] == "ink-1"


def test_huge_baskets_and_old_baskets_beyond_the_limit_are_ignored(monkeypatch):
    monkeypatch.setattr(cooccurrence, "MAX_BASKETS_PER_ITEM", 2)
    huge_basket = [("bot", item, 9) for item in ["pen", *map(str, range(cooccurrence.MAX_BASKET_SIZE))]]
    rows = [("ana", item, day) for day, other in enumerate(["old", "ink", "pad"]) for item in ("pen", other)]
    events = build_table(rows + huge_basket, ("user", "item", "timestamp"))
    model = fit(events.with_columns(START_TIME + DAY * pl.col("timestamp")))
    assert sorted(list_complements(model, "pen")) == ["ink", "pad"]
    assert list_complements(model, "7") == []


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (EVENTS.drop("session"), "neither a session column nor times"),
        (EVENTS.with_columns(session=np.arange(len(EVENTS))), "in which a user has 2 to 500 items"),
    ],
)
def test_log_without_baskets_raises_with_cause(events, message):
    with pytest.raises(kinrec.KinrecError, match=message):
        list_complements(fit(events), "bag")
