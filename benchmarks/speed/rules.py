"""The CPU time of single-user requests with rules, relative to plain ones.

Each variant serves the same sampled users, as the server does for
GET /recommend but without HTTP, whose constant cost would lower every ratio.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import polars as pl

import kinrec
from benchmarks.support.datasets import get_log
from benchmarks.support.results import print_header, print_row

USER_COUNT = 300


def load_model(directory: Path, model_name: str, cache_path: Path | None) -> kinrec.Recommender:
    if cache_path and cache_path.exists():
        return kinrec.open(cache_path)
    events = pl.read_parquet(directory / "train.parquet")
    items = pl.read_parquet(directory / "items.parquet").join(events, on=["domain", "item"], how="semi")
    model = kinrec.fit(kinrec.load(events, items=items), model_name)
    if cache_path:
        model.save(cache_path)
    return model


def measure_request(model: kinrec.Recommender, user: object, rules: dict[str, object]) -> tuple[float, int]:
    """Return the CPU milliseconds of one request, and the length of its list."""
    start_time = time.process_time()
    [record] = model.execute(kinrec.QueryRequest(users=user, threads=1, **rules)).iter_records()
    return 1000 * (time.process_time() - start_time), len(record["items"])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log", default="ta-feng", help="a log with items.parquet")
    parser.add_argument("--where", default="price < 100")
    parser.add_argument("--max-per", default="category=2")
    parser.add_argument("--model", default="auto")
    parser.add_argument("--cache", type=Path, help="A model file to open, or to write after the fit.")


def run_suite(arguments: argparse.Namespace) -> None:
    model = load_model(get_log(arguments.log).directory, arguments.model, arguments.cache)
    variants = {
        "plain": {},
        "filter": {"where": arguments.where},
        "filter and cap": {"where": arguments.where, "max_per": arguments.max_per},
        "diversity": {"diversity": 0.5},
        "boost": {"boost": {arguments.where: 2}},
    }
    users = model.users.sample(USER_COUNT + 1, seed=0)
    # The variants alternate, so that a change in the machine's load affects all alike. The first user warms up.
    results = np.array([[measure_request(model, user, rules) for rules in variants.values()] for user in users])[1:]
    print_header("Request", "Mean ms", "× plain", "99th percentile ms", "Mean length")
    for name, (durations, lengths) in zip(variants, results.transpose(1, 2, 0), strict=True):
        ratio, percentile = durations.mean() / results[:, 0, 0].mean(), np.percentile(durations, 99)
        print_row(name, f"{durations.mean():.2f}", f"{ratio:.2f}", f"{percentile:.2f}", f"{lengths.mean():.1f}")
