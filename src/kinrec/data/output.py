"""Writing result batches to CSV, Parquet or JSON Lines."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

import polars as pl

from kinrec.data.formulas import escape_formulas, needs_escaping
from kinrec.utils.errors import KinrecError
from kinrec.utils.files import (
    PRIVATE_FILE_MODE,
    create_directory_atomically,
    create_temporary_directory,
    replace_atomically,
)
from kinrec.utils.paths import JSON_LINES_SUFFIXES, PARQUET_SUFFIXES


def write_csv(batches: Iterable[pl.DataFrame], file: BinaryIO, separator: str = ",") -> None:
    """Write `batches` under one header, escaping the cells that a spreadsheet would evaluate."""
    escaped_count = 0
    for batch_index, batch in enumerate(batches):
        if formula_count := sum(batch.select(needs_escaping(pl.col(pl.String)).sum()).row(0)):
            batch = batch.with_columns(escape_formulas(pl.col(pl.String)))
        escaped_count += formula_count
        file.write(batch.write_csv(include_header=batch_index == 0, separator=separator).encode())
    if escaped_count:
        logging.getLogger("kinrec").warning(
            "%s cells look like formulas and got a leading ', which kinrec removes when it reads the file. "
            "Parquet and JSON Lines are not escaped.",
            f"{escaped_count:,}",
        )


def _write_delimited(batches: Iterable[pl.DataFrame], path: Path, separator: str) -> None:
    with path.open("wb") as file:
        write_csv(batches, file, separator)


def _write_json_lines(batches: Iterable[pl.DataFrame], path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(batch.write_ndjson().encode() for batch in batches)


def _write_parquet(batches: Iterable[pl.DataFrame], path: Path) -> None:
    # Polars cannot append to a Parquet file, but it can stream many files into one.
    batch_paths = []
    for batch_index, batch in enumerate(batches):
        batch_paths.append(path.with_name(f"{batch_index}.parquet"))
        batch.write_parquet(batch_paths[-1], compression="lz4")
    pl.scan_parquet(batch_paths, glob=False, hive_partitioning=False).sink_parquet(path)


WRITERS: dict[str, Callable[[Iterable[pl.DataFrame], Path], None]] = {
    ".csv": partial(_write_delimited, separator=","),
    ".tsv": partial(_write_delimited, separator="\t"),
    **dict.fromkeys(PARQUET_SUFFIXES, _write_parquet),
    **dict.fromkeys(JSON_LINES_SUFFIXES, _write_json_lines),
}


def write_table(batches: Iterable[pl.DataFrame], path: Path) -> None:
    """Write `batches` atomically, in the format of the suffix of `path`."""
    if path.suffix.lower() not in WRITERS:
        raise KinrecError(f"Cannot tell the format of {path}. End its name with one of {', '.join(WRITERS)}.")
    with replace_atomically(path) as temporary_path:
        WRITERS[path.suffix.lower()](batches, temporary_path)


def write_batches(batches: Iterable[pl.DataFrame], path: Path) -> None:
    """Write one file, or, if `path` has no suffix, a new directory with a Parquet file for each batch."""
    if path.suffix:
        write_table(batches, path)
    else:
        write_parts(lambda _: batches, path)


def write_parts(generate_parts: Callable[[Path], Iterable[pl.DataFrame | Path]], path: Path) -> None:
    """Write the new directory `path` atomically, with a Parquet file for each part.

    `generate_parts` takes a staging directory, and yields frames and the files that `stage_part` has written there.
    Any other file there, as of a task that failed or ran twice, is discarded.
    """
    with (
        create_directory_atomically(path) as output_directory,
        create_temporary_directory(path, is_file=False) as staging_directory,
    ):
        for part_index, part in enumerate(generate_parts(staging_directory)):
            part_path = output_directory / f"part-{part_index:06}.parquet"
            if isinstance(part, Path):
                part.rename(part_path)
            else:
                part.write_parquet(part_path)


def stage_part(staging_directory: Path, frame: pl.DataFrame) -> pl.DataFrame | Path:
    """Return a new file with `frame`, or `frame` if this process cannot write as the owner of `staging_directory`."""
    with suppress(OSError, pl.exceptions.PolarsError):
        (part_path := staging_directory / uuid4().hex).touch(PRIVATE_FILE_MODE)
        if part_path.stat().st_uid == staging_directory.stat().st_uid:
            with part_path.open("wb") as file:
                frame.write_parquet(file)
            return part_path
    return frame


def write_tables(tables: Mapping[str, pl.DataFrame | None], directory: Path) -> list[Path]:
    """Write each table that is not None to `directory` as NAME.parquet, and return the paths."""
    files = {directory / f"{name}.parquet": table for name, table in tables.items() if table is not None}
    with ExitStack() as stack:  # No file is replaced until all are written.
        for path, table in files.items():
            table.write_parquet(stack.enter_context(replace_atomically(path)))
    return list(files)
