"""Seconds from a file to a sparse matrix, beside pandas and SciPy."""

import argparse
import gzip
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from scipy.sparse import csr_array

import kinrec
from benchmarks.support.datasets import IGNORE_RATINGS
from benchmarks.support.results import print_header, print_row

DATE_FORMATS = {"iso-dates.csv": "%Y-%m-%d %H:%M:%S", "day-first.csv": "%d/%m/%Y %H:%M"}

PandasReader = Callable[[Path], pd.DataFrame]


def write_files(directory: Path, row_count: int) -> dict[str, PandasReader]:
    """Write the same interactions in several formats, and return the pandas reader by file name."""
    rng = np.random.default_rng(0)
    interactions = pl.DataFrame(
        {
            "user": rng.integers(row_count // 10, size=row_count),
            "item": rng.zipf(1.1, row_count) % (row_count // 50),
            "rating": rng.integers(1, 6, row_count),
            "timestamp": rng.integers(1_500_000_000, 1_700_000_000, row_count),
        }
    ).with_columns(user="u" + pl.col("user").cast(pl.String))
    interactions.write_parquet(directory / "plain.parquet")
    interactions.write_csv(directory / "plain.csv")
    (directory / "plain.csv.gz").write_bytes(gzip.compress(interactions.write_csv().encode(), 3))
    interactions.write_csv(directory / "quoted.csv", quote_style="always")
    interactions.write_csv(directory / "spaces.txt", separator=" ", include_header=False)
    read_csv = partial(pd.read_csv, dtype={"user": str, "item": str})
    readers: dict[str, PandasReader] = {
        "plain.parquet": pd.read_parquet,
        **dict.fromkeys(["plain.csv", "plain.csv.gz", "quoted.csv"], read_csv),
        "spaces.txt": partial(read_csv, sep=" ", names=interactions.columns),
    }
    for name, date_format in DATE_FORMATS.items():
        interactions.with_columns(pl.from_epoch("timestamp")).write_csv(directory / name, datetime_format=date_format)
        readers[name] = partial(read_csv, parse_dates=["timestamp"], date_format=date_format)
    return readers


def load_with_pandas(read_frame: PandasReader, path: Path) -> csr_array:
    frame = read_frame(path)
    return csr_array((np.ones(len(frame), np.float32), [pd.factorize(frame[column])[0] for column in ("user", "item")]))


def load_with_kinrec(path: Path) -> csr_array:
    return kinrec.load(path, columns=IGNORE_RATINGS).interactions.domains[0]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 2_000_000])


def run_suite(arguments: argparse.Namespace) -> None:
    for row_count in arguments.rows:
        with tempfile.TemporaryDirectory() as directory:
            readers = write_files(Path(directory), row_count)
            print_header(f"{row_count:,} rows", "kinrec, s", "pandas, s")
            for name, read_frame in readers.items():
                path = Path(directory, name)
                loaders = partial(load_with_kinrec, path), partial(load_with_pandas, read_frame, path)
                print_row(name, *(f"{min(timeit.repeat(loader, number=1, repeat=3)):.3f}" for loader in loaders))
