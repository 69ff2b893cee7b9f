"""A feed replayed hour by hour, beside "newest first" and 24-hour trending.

`auto` is fitted once, with default settings, on the data before the period. At the start of each hour, `update` adds
the earlier events and the hour's items, as the server's scheduled update does. Each user who is active in that hour
gets a list, whose relevant items are those that they first interact with in that hour. Every method is scored twice:
with and without the items that are published during the hour.
"""

import argparse
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

import kinrec
from benchmarks.support.datasets import get_log
from benchmarks.support.metrics import K, compute_ndcg
from benchmarks.support.results import print_header, print_row

SECONDS_PER_HOUR, TRENDING_HOURS = 3600, 24
BASELINES = ("newest first", "24-hour trending")


class Step(NamedTuple):
    start_time: int
    #: Those before `start_time`.
    events: pl.DataFrame
    #: Those that are published before the end of this hour.
    items: pl.DataFrame
    #: `user, domain, item` of the pairs that first occur in this hour.
    targets: pl.DataFrame


def generate_steps(known: pl.DataFrame, period: pl.DataFrame, items: pl.DataFrame) -> Iterator[Step]:
    """Yield the hours of `period` that have a new pair."""
    events = pl.concat([known, period])
    first_events = events.group_by("user", "domain", "item").agg(pl.min("timestamp"))
    start_time = period["timestamp"].min()
    hour_start = start_time + (pl.col("timestamp") - start_time) // SECONDS_PER_HOUR * SECONDS_PER_HOUR
    new_pairs = first_events.filter(pl.col("timestamp") >= start_time).sort("timestamp")
    for (hour,), targets in new_pairs.group_by(hour_start, maintain_order=True):
        published_items = items.filter(pl.col("published") < hour + SECONDS_PER_HOUR)
        yield Step(hour, events.filter(pl.col("timestamp") < hour), published_items, targets.drop("timestamp"))


def rank_baseline(step: Step, name: str) -> pl.DataFrame:
    """Return each user's unseen items, by publication time or by their users in the last day and then by that time."""
    recent_events = step.events.filter(pl.col("timestamp") >= step.start_time - TRENDING_HOURS * SECONDS_PER_HOUR)
    user_counts = recent_events.group_by("item").agg(user_count=pl.col("user").n_unique())
    items = step.items.select("domain", "item", "published").join(user_counts, "item", "left").fill_null(0)
    keys = ["published"] if name == "newest first" else ["user_count", "published"]
    pairs = step.targets.select("user").unique().join(items, how="cross").join(step.events, ["user", "item"], "anti")
    return pairs.sort(*keys, "item", descending=True).with_columns(rank=pl.int_range(1, pl.len() + 1).over("user"))


def replay_model(steps: list[Step]) -> Iterator[tuple[Step, kinrec.Recommender]]:
    """Yield each step with the model at its start."""
    model = kinrec.fit(kinrec.load(steps[0].events, items=steps[0].items))
    yield steps[0], model
    for previous, step in pairwise(steps):
        items = step.items.join(previous.items, "item", "anti")
        events = step.events.filter(pl.col("timestamp") >= previous.start_time)
        yield step, (model := model.update(events, items=items if len(items) else None))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log", default="deskdrop", help="a log of one domain, whose items have `published`")
    parser.add_argument("--period", choices=["valid", "test"], default="valid")


def run_suite(arguments: argparse.Namespace) -> None:
    log, rows = get_log(arguments.log), []
    steps = list(generate_steps(*log.read_split(arguments.period == "valid"), log.read_table("items")))
    for step, model in replay_model(steps):
        users, is_earlier = step.targets["user"].unique(), pl.col("published") < step.start_time
        for label, items in ("before the hour", step.items.filter(is_earlier)), ("up to its end", step.items):
            lists = {name: rank_baseline(step._replace(items=items), name) for name in BASELINES}
            lists["auto"] = model.recommend(users, k=K, exclude=step.items.join(items, "item", "anti")["item"])
            ndcg = {name: sum(compute_ndcg(frame, step.targets).values()) for name, frame in lists.items()}
            rows.append({"label": label, "lists": len(users)} | ndcg)
    print_header("Items published", "Hours", "Lists", *BASELINES, "auto", "× the better baseline")
    for (label,), results in pl.DataFrame(rows).group_by("label", maintain_order=True):
        means = [np.average(results[name], weights=results["lists"]) for name in (*BASELINES, "auto")]
        cells = *(f"{mean:.4f}" for mean in means), f"{means[-1] / max(means[:-1]):.2f}"
        print_row(label, len(results), results["lists"].sum(), *cells)
