"""Splitting Parquet tables into shards of rows, and parsing one shard as a part of its table."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Self, cast

import polars as pl

from kinrec.data.input_tables import Tables, flatten_tables
from kinrec.data.read_options import ReadOptions
from kinrec.data.readers.binary import read_columnar
from kinrec.data.readers.columns import INTERACTION_SCHEMA, ColumnSpec
from kinrec.data.readers.files import READ_ERRORS, build_read_error, list_table_files, parse_partitions, scan_parquet
from kinrec.data.readers.raw_table import RawTable
from kinrec.data.readers.roles import SAMPLE_SIZE
from kinrec.data.readers.tables import Table, TableInput, parse_table
from kinrec.utils.database_sources import DatabaseSource
from kinrec.utils.errors import KinrecError
from kinrec.utils.files import FileSignature, get_file_signature, is_same_version
from kinrec.utils.limits import MAX_ROWS, check_limit
from kinrec.utils.paths import PARQUET_SUFFIXES, expand_path

MIN_SHARD_ROWS = 2**20
#: A shard is split into about as many pieces as there are shards, each of at least this many rows. Ray would keep
#: much smaller pieces in the calling process.
MIN_PIECE_ROWS = 2**15


class ShardingError(KinrecError):
    """The calling process must read the tables. The message, if there is one, says why."""


@dataclass(frozen=True)
class FileRange:
    """The rows from `start` to `stop` of a Parquet file."""

    location: str
    #: Resolved, because a worker has another working directory.
    path: Path
    signature: FileSignature | None
    partitions: dict[str, str | None]
    #: The index of the file among all input files.
    file_index: int
    start: int
    stop: int

    @classmethod
    def from_file(cls, file: Path, root: Path, file_index: int) -> Self:
        signature = get_file_signature(file)
        try:
            row_count = scan_parquet(file).select(pl.len()).collect().item()
        except READ_ERRORS as error:
            raise build_read_error(file, error) from None
        return cls(str(file), file.resolve(), signature, parse_partitions(file, root), file_index, 0, row_count)

    def check_version(self) -> None:
        if not is_same_version(get_file_signature(self.path), self.signature):
            raise ShardingError(f"A worker lacks {self.path}, or has another version of it.")

    def read(self, spec: ColumnSpec) -> RawTable:
        self.check_version()
        frame = scan_parquet(self.path).slice(self.start, self.stop - self.start)
        try:
            table = read_columnar(frame, self.location, self.partitions, spec)
        except READ_ERRORS as error:
            raise ShardingError(f"On a worker: {build_read_error(self.location, error)}") from None
        return replace(table, row_numbers=pl.int_range(self.start + 1, self.stop + 1, dtype=pl.UInt32, eager=True))


@dataclass(frozen=True)
class Shard:
    """Consecutive rows of one table."""

    table_index: int
    #: The name of the table's domain, if it has one.
    name: str | None
    location: str
    table_row_count: int
    #: The position of the shard's first row in the table.
    offset: int
    #: The table's first rows, from which the roles of its columns are inferred.
    head: FileRange
    ranges: list[FileRange]

    @property
    def row_count(self) -> int:
        return sum(rows.stop - rows.start for rows in self.ranges)

    def read(self, options: ReadOptions) -> Table:
        """Parse the shard. Its `file` column has indices among all input files.

        Formats are inferred from whole columns, so each shard is parsed after the table's first rows, and must not
        change how those are parsed.
        """
        spec = ColumnSpec(INTERACTION_SCHEMA, options, encodes_text=True)
        head = parse_table(self.location, [self.head.read(spec)], spec)
        table = parse_table(self.location, [rows.read(spec) for rows in (self.head, *self.ranges)], spec)
        for rows in self.ranges:
            rows.check_version()
        has_same_head = table.rows.head(len(head.rows)).cast(pl.String).equals(head.rows.cast(pl.String))
        if not has_same_head or head.time_scale not in (None, table.time_scale):
            raise ShardingError(f"{self.ranges[0].location} has other formats than the first rows of {self.location}.")
        shard_rows = table.rows.slice(len(head.rows))
        file_indices = pl.Series("file", [rows.file_index for rows in (self.head, *self.ranges)], pl.UInt32)
        return replace(table, rows=shard_rows.with_columns(file_indices.gather(shard_rows["file"])))


def plan_shards(tables: Tables) -> list[Shard]:
    """Return at least one shard for each table, from the files' metadata. Every table must be Parquet files."""
    named_inputs, file_indices = list(flatten_tables(tables)), count()
    names, roots = [name for name, _ in named_inputs], [_get_path(table) for _, table in named_inputs]
    file_lists = [list_table_files(root) for root in roots]
    if not roots or any(
        file.suffix.lower() not in PARQUET_SUFFIXES or not file.is_file() or file in root.parents
        for root, files in zip(roots, file_lists, strict=True)
        for file in files
    ):
        raise ShardingError
    table_files = [
        [FileRange.from_file(file, root, next(file_indices)) for file in files]
        for root, files in zip(roots, file_lists, strict=True)
    ]
    row_count = sum(file.stop for files in table_files for file in files)
    check_limit(row_count, MAX_ROWS, "The tables", "rows")
    return [
        shard
        for table_index, (name, root, files) in enumerate(zip(names, roots, table_files, strict=True))
        for shard in _split_table(table_index, name, root, files, compute_shard_size(row_count))
    ]


def compute_shard_size(row_count: int) -> int:
    """Return the rows of a full shard, and of a range of users, for tables of `row_count` rows in all."""
    return max(MIN_SHARD_ROWS, math.isqrt(row_count * MIN_PIECE_ROWS))


def _get_path(table: TableInput) -> Path:
    is_path = isinstance(table, str | os.PathLike) and not isinstance(table, DatabaseSource)
    if not is_path or not (name := os.fspath(cast(str, table))) or DatabaseSource.parse(name):
        raise ShardingError
    return expand_path(name)


def _split_table(
    table_index: int, name: str | None, root: Path, files: list[FileRange], shard_size: int
) -> Iterator[Shard]:
    """Small files share a shard, and a large file spans several. An empty file is one empty range."""
    shard_ranges, row_count = defaultdict[int, list[FileRange]](list), 0
    for file in files:
        starts = [0, *range(shard_size - row_count % shard_size, file.stop, shard_size)]
        for start, stop in zip(starts, [*starts[1:], file.stop], strict=True):
            shard_ranges[(row_count + start) // shard_size].append(replace(file, start=start, stop=stop))
        row_count += file.stop
    location = files[0].location if len(files) == 1 else str(root)
    head = replace(files[0], stop=min(files[0].stop, SAMPLE_SIZE))
    for index, ranges in shard_ranges.items():
        yield Shard(table_index, name, location, row_count, index * shard_size, head, ranges)
