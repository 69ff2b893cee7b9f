"""The data sets and scripts that the environment variables DATA, LOGS and TOOLS locate."""

import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import polars as pl

import kinrec

SOCIAL_BENCHMARKS = ("ciao", "lastfm", "douban-book", "yelp")
MULTI_DOMAIN_BENCHMARKS = ("epinions-3", "douban-book-music", "amazon-movie-music")
CORE_BENCHMARKS = SOCIAL_BENCHMARKS + MULTI_DOMAIN_BENCHMARKS
#: The `columns` option with which every rating is a positive interaction, as in the papers.
IGNORE_RATINGS = {"rating": ""}
#: By variable, what its directory holds.
DIRECTORY_VARIABLES = {
    "DATA": "the static benchmarks, one in each subdirectory",
    "LOGS": "the event logs, one in each subdirectory",
    "TOOLS": "the scripts of the event logs' tasks and peers",
}


@dataclass(frozen=True)
class Benchmark:
    """A directory with train, valid and test.parquet, and optionally links.parquet."""

    directory: Path

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def links_path(self) -> Path | None:
        return path if (path := self.get_path("links")).exists() else None

    def get_path(self, table_name: str) -> Path:
        return self.directory / f"{table_name}.parquet"

    def read_table(self, *table_names: str) -> pl.DataFrame:
        """Return the concatenation of the tables `table_names`."""
        return pl.read_parquet([self.get_path(name) for name in table_names])

    def read_split(self, use_validation: bool) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the training and held-out interactions: train and valid, or else train + valid and test."""
        if use_validation:
            return self.read_table("train"), self.read_table("valid")
        return self.read_table("train", "valid"), self.read_table("test")

    def load_dataset(self, *partitions: str) -> kinrec.Dataset:
        return kinrec.load(self.read_table(*partitions), self.links_path)

    def build_input_arguments(self, *partitions: str) -> list[object]:
        """Return the command-line arguments that read `partitions` and any links."""
        return [*map(self.get_path, partitions), *(["--links", self.links_path] if self.links_path else [])]


def get_directory(variable: str) -> Path:
    """Return the directory that the environment variable `variable` names, or exit if there is none."""
    value = os.environ.get(variable, "")
    if not (value and Path(value).is_dir()):
        sys.exit(f"Set {variable} to the directory with {DIRECTORY_VARIABLES[variable]}, not {value!r}.")
    return Path(value)


def get_benchmark(name: str) -> Benchmark:
    return Benchmark(get_directory("DATA") / name)


def get_log(name: str) -> Benchmark:
    return Benchmark(get_directory("LOGS") / name)


def import_tool(name: str) -> ModuleType:
    """Import the script `name` from TOOLS."""
    if (directory := str(get_directory("TOOLS"))) not in sys.path:
        sys.path.append(directory)
    return importlib.import_module(name)
