"""NDCG@10 of `auto` on event logs split by time, beside the best of six tuned methods.

TOOLS has temporal_tasks.py, which defines the tasks, and peer_temporal.py. There is one fit for
each log and window, with default settings.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

import kinrec
from benchmarks.support.datasets import Benchmark, get_log, import_tool
from benchmarks.support.metrics import K, compute_geometric_mean
from benchmarks.support.periods import ITEM_KEY, TASKS, add_period_arguments, evaluate_tasks, split_periods
from benchmarks.support.processes import compile_kernels, measure_command
from benchmarks.support.results import ResultCache, print_header, print_row
from benchmarks.support.timing import time_call


def measure_peer(log: Benchmark, window: int) -> dict[str, float]:
    """Return the seconds, and by task the NDCG of the peer or of trending, whichever is higher."""
    with tempfile.TemporaryDirectory() as directory:
        for name, events in zip(("train", "valid", "test"), split_periods(log, window), strict=True):
            events.write_parquet(Path(directory, f"{name}.parquet"))
        run_peer = partial(import_tool("peer_temporal").run_peer, Path(directory), list(TASKS[log.name]))
        results, seconds = time_call(lambda: list(run_peer()))
    return {"seconds": seconds} | {row["task"]: max(row["ndcg@10"], row["trending_ndcg@10"]) for row in results}


def measure_auto(log: Benchmark, window: int, with_attributes: bool, options: list[str]) -> dict[str, Any]:
    train, valid, test = split_periods(log, window)
    known = pl.concat([train, valid])
    with tempfile.TemporaryDirectory() as directory:
        events_path, items_path, model_path = (Path(directory, name) for name in ("log.parquet", "items.parquet", "m"))
        known.write_parquet(events_path)
        arguments = [events_path, *options, *(["--links", log.links_path] if log.links_path else [])]
        if with_attributes and log.get_path("items").exists():
            log.read_table("items").join(known, on=ITEM_KEY, how="semi").write_parquet(items_path)
            arguments += ["--items", items_path]
        usage = measure_command("fit", *arguments, "--out", model_path)
        return usage._asdict() | dict(evaluate_tasks(kinrec.open(model_path), TASKS[log.name], known, test))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_period_arguments(parser, list(TASKS))
    parser.add_argument("--attributes", action="store_true", help="fit with the attributes of the known items")
    parser.add_argument("--no-peer", action="store_true", help="do not run the peer")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of auto")


def run_suite(arguments: argparse.Namespace) -> None:
    compile_kernels()
    cache, ratios = ResultCache(arguments.results), []
    options = [f"--set={pair}" for pair in arguments.set]
    first_window = int(arguments.period == "valid")
    print_header(
        "Log",
        "Window",
        "Task",
        f"NDCG@{K}: peer",
        "auto",
        "× peer",
        "Candidate recall",
        "Seconds: tuning",
        "fit",
        "Peak GB",
    )
    for name in arguments.only:
        for window in range(first_window, first_window + arguments.windows):
            log, key = get_log(name), f"{name} {window}"
            peer = {} if arguments.no_peer else cache.get_or_compute(f"{key} peer", measure_peer, log, window)
            run = cache.get_or_compute(
                f"{key} {arguments.attributes} {options}", measure_auto, log, window, arguments.attributes, options
            )
            for task in TASKS[name]:
                ndcg, peer_ndcg = run[task]["ndcg"], peer.get(task, float("nan"))
                ratios.append(ndcg / peer_ndcg)
                scores = f"{peer_ndcg:.4f}", f"{ndcg:.4f}", f"{ratios[-1]:.2f}", f"{run[task]['recall']:.0%}"
                durations = (f"{result.get('seconds', float('nan')):.0f}" for result in (peer, run))
                print_row(name, window, task, *scores, *durations, f"{run['gigabytes']:.1f}")
    if not arguments.no_peer:
        print(f"\nGeometric mean: {compute_geometric_mean(ratios):.3f} × peer. Lowest: {min(ratios):.2f} × peer")
