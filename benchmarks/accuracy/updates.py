"""The time and NDCG@10 of `update` with 5% of the data, beside a refit.

Half of the new data is sampled uniformly, and half is all the data of new users.
"""

import argparse
from functools import partial

import numpy as np
import polars as pl

import kinrec
from benchmarks.support.datasets import get_benchmark
from benchmarks.support.metrics import compute_ratio, evaluate_model
from benchmarks.support.results import print_header, print_row
from benchmarks.support.timing import time_call

UPDATE_FRACTION = 0.05


def split_tables(tables: list[pl.DataFrame], users: pl.Series) -> list[tuple[pl.DataFrame, pl.DataFrame]]:
    """Return, for each table, its rows for the initial fit and its rows for the update."""
    rng, partitions = np.random.default_rng(0), []
    new_users = users.filter(rng.random(len(users)) < UPDATE_FRACTION / 2).implode()
    for table in tables:
        user_columns = pl.col("user") if "user" in table.columns else pl.col("source", "target")
        is_sampled = pl.Series(rng.random(len(table)) < UPDATE_FRACTION / 2)
        is_new = pl.any_horizontal(user_columns.is_in(new_users)) | is_sampled
        partitions.append((table.filter(~is_new), table.filter(is_new)))
    return partitions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", default=["ciao", "lastfm", "epinions-3"])
    parser.add_argument("--models", nargs="+", default=["auto", "ials", "knn", "daso", "cal"])
    parser.add_argument("--valid", action="store_true", help="fit on train, and evaluate on valid")
    parser.add_argument("--threads", type=int)


def run_suite(arguments: argparse.Namespace) -> None:
    print_header("Benchmark", "Model", "Refit, s", "Update, s", "Time × refit", "NDCG@10 × refit: stale", "updated")
    for name in arguments.only:
        benchmark = get_benchmark(name)
        (train, holdout), edges = benchmark.read_split(arguments.valid), benchmark.read_table("links")
        initial_tables, new_tables = zip(*split_tables([train, edges], train["user"].unique().sort()), strict=True)
        for model_name in arguments.models:
            fit_model = partial(kinrec.fit, model=model_name, threads=arguments.threads)
            stale_model = fit_model(kinrec.load(*initial_tables))
            stale_model.update(new_tables[0].head(50))  # Loads the update kernels, as the first fit does for the refit.
            refit_model, refit_seconds = time_call(partial(fit_model, kinrec.load(train, edges)))
            updated_model, seconds = time_call(partial(stale_model.update, *new_tables, threads=arguments.threads))
            refit_ndcg = evaluate_model(refit_model, holdout)
            ratios = (
                compute_ratio(evaluate_model(model, holdout), refit_ndcg) for model in (stale_model, updated_model)
            )
            time_cells = f"{refit_seconds:.1f}", f"{seconds:.2f}", f"{seconds / refit_seconds:.0%}"
            print_row(name, model_name, *time_cells, *(f"{ratio:.3f}" for ratio in ratios))
