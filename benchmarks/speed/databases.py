"""Seconds for `kinrec.load` from each database, beside Parquet and `pandas.read_sql`.

It starts a PostgreSQL server, whose own CPU time counts only in the wall time.
"""

import argparse
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import psycopg

import kinrec
from benchmarks.support.datasets import get_log
from benchmarks.support.processes import run_postgresql
from benchmarks.support.results import print_header, print_row

REPEAT_COUNT = 3


def write_databases(events: pl.DataFrame, directory: Path, url: str) -> None:
    columns = ", ".join(
        f'"{name}" {"TEXT" if dtype == pl.String else "BIGINT" if dtype.is_integer() else "FLOAT8"}'
        for name, dtype in events.schema.items()
    )
    with closing(sqlite3.connect(directory / "events.db")) as connection, connection:
        connection.execute(f"CREATE TABLE events ({columns})")
        connection.executemany(f"INSERT INTO events VALUES ({', '.join('?' * events.width)})", events.iter_rows())
    with duckdb.connect(directory / "events.duckdb") as connection:
        connection.from_arrow(events.to_arrow()).create("events")
    with psycopg.connect(url) as connection:
        connection.execute(f"CREATE TABLE events ({columns})")
        with connection.cursor().copy("COPY events FROM STDIN (FORMAT csv, HEADER)") as copy:
            copy.write(events.write_csv())


def measure_load(name: str, get_table: Callable[[], object], expected: pl.DataFrame) -> None:
    times = []
    for _ in range(REPEAT_COUNT):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        data = kinrec.load(get_table())
        times.append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
    if not data.to_frame().equals(expected):
        sys.exit(f"{name} gives other events than Parquet.")
    wall_seconds, cpu_seconds = map(min, zip(*times, strict=True))
    print_row(name, f"{wall_seconds:.2f}", f"{cpu_seconds:.2f}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log", default="online-retail")


def run_suite(arguments: argparse.Namespace) -> None:
    path = get_log(arguments.log).get_path("train")
    events, expected = pl.read_parquet(path), kinrec.load(path).to_frame()
    with tempfile.TemporaryDirectory() as directory, run_postgresql() as server:
        url, sqlite_path = server.get_url(), f"{directory}/events.db"
        write_databases(events, Path(directory), url)
        inputs = {
            "Parquet": lambda: path,
            "DuckDB": lambda: f"{directory}/events.duckdb",
            "SQLite": lambda: sqlite_path,
            "SQLite, pandas.read_sql": lambda: pd.read_sql("SELECT * FROM events", f"sqlite:///{sqlite_path}"),
            "PostgreSQL": lambda: url,
            "PostgreSQL, pandas.read_sql": lambda: pd.read_sql(
                "SELECT * FROM events", url.replace(":", "+psycopg:", 1)
            ),
        }
        print(f"{len(events):,} rows, best of {REPEAT_COUNT}")
        print_header("Input", "Wall, s", "CPU, s")
        for name, get_table in inputs.items():
            measure_load(name, get_table, expected)
