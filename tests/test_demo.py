from functools import partial
from importlib import import_module
from pathlib import Path

import polars as pl

import kinrec
from kinrec.data.sources import synthetic


def test_events_have_the_purchases_and_follow_their_items_publication():
    shop = synthetic.generate_shop(50)
    purchases = shop.events.filter(event="purchase").select(shop.purchases.columns)
    assert sorted(purchases.rows()) == sorted(shop.purchases.rows())
    events = shop.events.join(shop.items, on=["domain", "item"])
    assert len(events.filter(pl.col("timestamp") >= pl.col("published"))) == len(shop.events)


def test_demo_prints_a_verdict_and_writes_tables_and_a_report(run, monkeypatch):
    # The models have their own tests, so this one fits short ones, on a small shop and without PyTorch.
    monkeypatch.setattr(synthetic, "generate_shop", partial(synthetic.generate_shop, 100))
    monkeypatch.setattr(kinrec, "fit", partial(kinrec.fit, max_trees=2, factors=8, threads=1))
    monkeypatch.setattr(import_module("kinrec.cli.demo"), "FOLD_COUNT", 1)
    monkeypatch.setattr(import_module("kinrec.cli.demo"), "MODEL_NAMES", ("popular", "daso"))
    monkeypatch.setattr("kinrec.models.base.find_spec", lambda name: None)
    status, stdout, _ = run("demo", "--tables", "shop", "--report", "demo.html")
    assert status == 0
    expected_texts = "synthetic", "other-domains", "friends", "Lift over trending", "Skipped daso.", "kinrec[neural]"
    assert all(text in stdout for text in expected_texts)
    assert all(f"\n{caption}: " in stdout for caption in ("Time split", "Session", "Attributes", "Cold start"))
    assert stdout.rstrip().endswith("demo.html")
    report = Path("demo.html").read_text("utf-8")
    assert all(text in report for text in ("The data is synthetic", "2025-04-30", ", volume "))
    assert list(kinrec.load("shop/purchases.csv", "shop/follows.csv").domains) == ["books", "movies", "music"]
    assert kinrec.load("shop/events.csv", items="shop/items.csv").events.type_names == ["cart", "purchase", "view"]
    assert list(kinrec.load("shop/log.csv", items="shop/products.csv").domains) == ["items"]
