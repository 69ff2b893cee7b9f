"""Time, peak memory and accuracy of whole commands on a generated log of 100 million events."""

import argparse
from pathlib import Path

import polars as pl

from benchmarks.support.generated_log import generate_log
from benchmarks.support.metrics import K, compute_ndcg
from benchmarks.support.processes import compile_kernels, measure_command
from benchmarks.support.results import print_header, print_row

#: The number of users of the test events who get lists.
TEST_USER_COUNT = 20_000


def measure_model(directory: Path, model_name: str, settings: list[str], test: pl.DataFrame) -> list[str]:
    """Return the cells of a row. The test events are each a target, whether or not their item is new to the user."""
    model_path, users_path, lists_path = (directory / name for name in ("model.kinrec", "users.csv", "lists.parquet"))
    model_path.unlink(missing_ok=True)
    test.select("user").unique().write_csv(users_path)
    inputs = directory / "events", "--items", directory / "items.parquet"
    fit = measure_command("fit", *inputs, "--model", model_name, *settings, "--out", model_path)
    one_list = measure_command("recommend", model_path, "--user", test["user"][0])
    lists = measure_command("recommend", model_path, "--users", users_path, "--out", lists_path)
    [ndcg] = compute_ndcg(pl.read_parquet(lists_path), test).values()
    size = f"{model_path.stat().st_size / 1e9:.1f}"
    return [*fit.format_cells(), size, f"{one_list.seconds:.1f}", *lists.format_cells(), f"{ndcg:.4f}"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, help="for the generated log, which is reused, and the model")
    parser.add_argument("--events", type=int, default=100_000_000)
    parser.add_argument("--models", nargs="+", default=["auto", "trending"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of each model")


def run_suite(arguments: argparse.Namespace) -> None:
    if not (directory := arguments.directory / str(arguments.events)).exists():
        generate_log(directory, arguments.events)
    test = pl.read_parquet(directory / "test.parquet").select("user", "item", domain=pl.lit("items")).unique()
    users = test["user"].unique().sort().shuffle(seed=0).head(TEST_USER_COUNT)
    test, settings = test.filter(pl.col("user").is_in(users.implode())), [f"--set={pair}" for pair in arguments.set]
    compile_kernels()
    list_columns = "One list, s", f"{len(users):,} lists, s", "Peak GB"
    print_header("Model", "Fit, s", "Peak GB", "File, GB", *list_columns, f"NDCG@{K}")
    for name in arguments.models:
        print_row(name, *measure_model(directory, name, settings, test))
