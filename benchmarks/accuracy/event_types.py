"""How well `auto` predicts purchases with and without event types.

Only purchases are targets. "Next period" is the task `repeat` of temporal_tasks.py in TOOLS. The other two predict
a user's first purchase of the period: from their events before they first touch that item, or before they purchase it.
"""

import argparse
from typing import Any

import polars as pl

import kinrec
from benchmarks.support.datasets import get_log, import_tool
from benchmarks.support.metrics import K
from benchmarks.support.periods import split_periods
from benchmarks.support.results import print_header, print_row

PURCHASE = "purchase"
VARIANTS: dict[str, dict[str, Any]] = {
    "Types ignored": {"columns": {"event": ""}},
    "Default": {},
    f"`--event {PURCHASE}=1`": {"event": {PURCHASE: 1}},
}


def build_purchase_task(period: pl.DataFrame, is_item_new: bool) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return each user's first purchase of the period, and their earlier events."""
    targets = period.filter(event=PURCHASE).sort("timestamp", "item").unique("user", keep="first")
    key = ["user", "domain", "item"]
    end_events = period.join(targets, on=key, how="semi") if is_item_new else targets
    end_times = end_events.group_by("user").agg(end=pl.min("timestamp"))
    history = period.join(end_times, on="user").filter(pl.col("timestamp") < pl.col("end")).drop("end")
    return targets.join(history, on="user", how="semi").select(key), history


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log", default="rees46-electronics")
    parser.add_argument("--period", choices=["valid", "test"], default="valid")


def run_suite(arguments: argparse.Namespace) -> None:
    tasks = import_tool("temporal_tasks")
    *earlier, period = split_periods(get_log(arguments.log), int(arguments.period == "valid"))
    known = pl.concat(earlier)
    period_targets = tasks.build_task("repeat", known, period.filter(event=PURCHASE)).targets
    queries = {
        "Next period": (period_targets, None, True),
        "Before the first view": (*build_purchase_task(period, is_item_new=True), False),
        "Before the purchase": (*build_purchase_task(period, is_item_new=False), True),
    }
    print_header(f"NDCG@{K}", *(f"{name} ({rows['user'].n_unique():,} users)" for name, (rows, *_) in queries.items()))
    for name, options in VARIANTS.items():
        model = kinrec.fit(kinrec.load(known, **options), progress=False)
        lists = (
            (model.recommend(targets["user"].unique(), k=K, history=history, keep_seen=keep_seen), targets)
            for targets, history, keep_seen in queries.values()
        )
        print_row(name, *(f"{tasks.compute_ndcg(*pair):.4f}" for pair in lists))
