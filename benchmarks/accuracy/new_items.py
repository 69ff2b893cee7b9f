"""NDCG@10 on new items beside two peers, and the gain from attributes on the other tasks.

TOOLS has temporal_tasks.py, which defines the tasks, and peer_content.py. Every fit has default
settings and reads the attributes of the known items only. The new items are added by an update.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl

import kinrec
from benchmarks.support.datasets import Benchmark, get_log, import_tool
from benchmarks.support.metrics import K, compute_geometric_mean
from benchmarks.support.periods import ITEM_KEY, TASKS, add_period_arguments, evaluate_tasks, split_periods
from benchmarks.support.results import ResultCache, print_header, print_row

LOG_NAMES = ("ta-feng", "movietweetings", "deskdrop", "online-retail", "rees46-electronics")


def measure_auto(log: Benchmark, window: int, variant: str) -> dict[str, float]:
    """Return the NDCG by task and the fit's CPU seconds. `variant` is none, shuffled, attributes or a text model."""
    tasks, (train, valid, test) = import_tool("temporal_tasks"), split_periods(log, window)
    known, items = pl.concat([train, valid]), log.read_table("items")
    known_items = items.join(known, on=ITEM_KEY, how="semi").sort(ITEM_KEY)
    if variant == "shuffled":
        known_items = known_items.with_columns(pl.col("item").shuffle(0).over("domain"))
    settings = {} if variant in ("none", "shuffled", "attributes") else {"text_model": variant}
    start_time = time.process_time()
    model = kinrec.fit(kinrec.load(known, items=None if variant == "none" else known_items), **settings)
    results = {"seconds": time.process_time() - start_time}
    results |= {task: result["ndcg"] for task, result in evaluate_tasks(model, TASKS[log.name], known, test)}
    if variant not in ("none", "shuffled"):
        targets, new_items = tasks.build_task("cold", known, test).targets, tasks.select_new_items(items, known, test)
        lists = model.update(items=new_items).recommend(targets["user"].unique(), only=new_items.select(ITEM_KEY))
        results["cold"] = tasks.compute_ndcg(lists, targets)
    return results


def measure_content_peer(log: Benchmark, window: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        tables = *split_periods(log, window), log.read_table("items")
        for name, table in zip(("train", "valid", "test", "items"), tables, strict=True):
            table.write_parquet(Path(directory, f"{name}.parquet"))
        return import_tool("peer_content").run_peer(Path(directory))["ndcg@10"]


def measure_lightfm(log: Benchmark, window: int) -> float:
    from benchmarks.peers.lightfm_warp import run_peer

    return run_peer(log.read_table("items"), *split_periods(log, window))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_period_arguments(parser, list(LOG_NAMES))
    parser.add_argument("--lightfm", action="store_true", help="also tune LightFM, which must be installed")
    parser.add_argument("--text-model", help="a model2vec model to fit with")
    parser.add_argument("--no-warm", action="store_true", help="do not fit without attributes or with shuffled ones")


def run_suite(arguments: argparse.Namespace) -> None:
    kinrec.fit(kinrec.load(get_log("deskdrop").read_table("valid")))  # Loads the kernels.
    cache, variant = ResultCache(arguments.results), arguments.text_model or "attributes"
    first_window = int(arguments.period == "valid")
    runs = [(name, first_window + offset) for name in arguments.only for offset in range(arguments.windows)]

    def get_result(function: Callable[..., Any], name: str, window: int, *options: str) -> Any:
        key = " ".join([function.__name__, name, str(window), *options])
        return cache.get_or_compute(key, function, get_log(name), window, *options)

    print_header("Log", "Window", f"NDCG@{K} on new items: TF-IDF", "LightFM", "auto", "× TF-IDF")
    ratios = []
    for run in runs:
        peer_ndcg, ndcg = get_result(measure_content_peer, *run), get_result(measure_auto, *run, variant)["cold"]
        lightfm_cell = f"{get_result(measure_lightfm, *run):.4f}" if arguments.lightfm else ""
        ratios.append(ndcg / peer_ndcg)
        print_row(*run, f"{peer_ndcg:.4f}", lightfm_cell, f"{ndcg:.4f}", f"{ratios[-1]:.2f}")
    print(f"\nGeometric mean: {compute_geometric_mean(ratios):.2f} × TF-IDF")
    if arguments.no_warm:
        return
    print_header("Log", "Window", "Task", f"NDCG@{K} without attributes", "With", "With shuffled", "Fit time")
    gains = []
    for run in runs:
        plain, *others = (get_result(measure_auto, *run, name) for name in ("none", variant, "shuffled"))
        for task in TASKS[run[0]]:
            gains.append([other[task] / plain[task] for other in others])
            cells = (f"{ratio - 1:+.1%}" for ratio in (*gains[-1], others[0]["seconds"] / plain["seconds"]))
            print_row(*run, task, f"{plain[task]:.4f}", *cells)
    gain, shuffled_gain = (compute_geometric_mean(column) - 1 for column in zip(*gains, strict=True))
    print(f"\nGeometric mean: {gain:+.1%} with attributes, {shuffled_gain:+.1%} with shuffled attributes")
