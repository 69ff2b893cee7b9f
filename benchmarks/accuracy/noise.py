"""The change in NDCG@10 of `auto` from shuffled links, and from a shuffled second domain."""

import argparse
from collections.abc import Iterator

import numpy as np
import polars as pl

import kinrec
from benchmarks.support.datasets import get_benchmark
from benchmarks.support.metrics import compute_geometric_mean, evaluate_model
from benchmarks.support.results import print_header, print_row

#: The dataset without the signal, the dataset with it, and the holdout.
Experiment = tuple[kinrec.Dataset, kinrec.Dataset, pl.DataFrame]


def build_experiments(use_validation: bool) -> Iterator[tuple[str, Experiment]]:
    benchmark, rng = get_benchmark("douban-book"), np.random.default_rng(0)
    (train, holdout), edges = benchmark.read_split(use_validation), benchmark.read_table("links")
    baseline = kinrec.load(train)
    edges = edges.with_columns(source=rng.permutation(edges["source"]), target=rng.permutation(edges["target"]))
    yield "Shuffled links: douban-book", (baseline, kinrec.load(train, edges), holdout)
    noise = train.with_columns(item=rng.permutation(train["item"]), domain=pl.lit("noise"))
    yield "A shuffled second domain: douban-book", (baseline, kinrec.load([train, noise]), holdout)


def evaluate_seeds(dataset: kinrec.Dataset, holdout: pl.DataFrame, seed_count: int) -> list[float]:
    models = (kinrec.fit(dataset, seed=seed) for seed in range(seed_count))
    return [compute_geometric_mean(evaluate_model(model, holdout).values()) for model in models]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="rows whose label contains a TEXT")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--valid", action="store_true", help="evaluate on the validation set, for development")


def run_suite(arguments: argparse.Namespace) -> None:
    print_header("Added", "NDCG@10 without", "With", "Change, by seed")
    for label, (*datasets, holdout) in build_experiments(arguments.valid):
        if any(text in label for text in arguments.only):
            without_signal, with_signal = (evaluate_seeds(dataset, holdout, arguments.seeds) for dataset in datasets)
            changes = ", ".join(f"{ratio - 1:+.1%}" for ratio in np.divide(with_signal, without_signal))
            print_row(label, f"{np.mean(without_signal):.4f}", f"{np.mean(with_signal):.4f}", changes)
