"""The periods of the event logs, and the tasks that are evaluated on them."""

import argparse
from collections.abc import Iterator

import polars as pl

import kinrec
from benchmarks.support.datasets import Benchmark, import_tool
from benchmarks.support.results import add_cache_argument

TASKS = {
    "online-retail": ("novel", "repeat"),
    "ta-feng": ("novel", "repeat"),
    "rees46-electronics": ("novel", "next"),
    "movietweetings": ("novel", "next"),
    "deskdrop": ("novel", "next"),
    "ciao-time": ("novel",),
}
ITEM_KEY = ["domain", "item"]


def split_periods(log: Benchmark, window: int) -> list[pl.DataFrame]:
    """Return the train, valid and test events, moved `window` periods into the past."""
    if not window:
        return [log.read_table(name) for name in ("train", "valid", "test")]
    events, time_column = log.read_table("train", "valid"), pl.col("timestamp")
    train_end = log.read_table("train")["timestamp"].max()
    duration = events["timestamp"].max() - train_end
    valid_end = train_end - (window - 1) * duration
    bounds = [(-(2**62), valid_end - duration), (valid_end - duration, valid_end), (valid_end, valid_end + duration)]
    return [events.filter(time_column.is_between(start, end, closed="right")) for start, end in bounds]


def evaluate_tasks(
    model: kinrec.Recommender, task_names: tuple[str, ...], known: pl.DataFrame, period: pl.DataFrame
) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield each task's NDCG, and the fraction of its targets among known items that a list of all candidates has."""
    tasks = import_tool("temporal_tasks")
    for name in task_names:
        task = tasks.build_task(name, known, period)
        lists = model.recommend(
            task.targets["user"].unique().sort(),
            k=kinrec.Auto().candidates,
            history=task.history if len(task.history) else None,
            keep_seen=name == "repeat",
        ).cast(task.targets.schema)
        known_targets = task.targets.join(known, on=ITEM_KEY, how="semi")
        recall = len(known_targets.join(lists, on=tasks.KEY, how="semi")) / len(known_targets)
        yield name, {"ndcg": tasks.compute_ndcg(lists, task.targets), "recall": recall}


def add_period_arguments(parser: argparse.ArgumentParser, log_names: list[str]) -> None:
    """Add the options that select the logs and their periods."""
    add_cache_argument(parser)
    parser.add_argument("--only", nargs="+", default=log_names, choices=log_names, metavar="LOG")
    parser.add_argument("--period", choices=["valid", "test"], default="valid", help="the latest period to evaluate")
    parser.add_argument("--windows", type=int, default=1, help="the number of consecutive periods to evaluate")
