"""Reading a path: resolves directories, archives and compression, and selects the format by suffix."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path, PurePath
from typing import IO, Any
from urllib.parse import unquote
from zipfile import BadZipFile, ZipFile

import polars as pl
from polars.exceptions import PanicException, PolarsError

from kinrec.data.readers.binary import TableReaders, read_columnar, read_matlab, read_matrix_market, read_workbook
from kinrec.data.readers.columns import ColumnSpec
from kinrec.data.readers.databases.tables import SQLITE_MAGIC, read_database_file, read_database_server
from kinrec.data.readers.raw_table import RawTable
from kinrec.data.readers.text import decode_text, read_delimited, read_json
from kinrec.utils.database_sources import DatabaseSource
from kinrec.utils.database_urls import redact_url
from kinrec.utils.errors import KinrecError, build_unknown_name_error
from kinrec.utils.limits import check_memory
from kinrec.utils.paths import JSON_LINES_SUFFIXES, PARQUET_SUFFIXES, find_containing_file, is_hidden, list_files

DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
READ_ERRORS = (OSError, EOFError, BadZipFile, zlib.error, lzma.LZMAError, PolarsError, PanicException)
#: The metadata by which a directory is recognized as a table whose files include deleted and superseded rows.
TABLE_FORMATS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata/*.metadata.json": "an Iceberg"}
#: A lower bound on the memory that a byte of text takes while it is parsed.
TEXT_MEMORY_FACTOR = 8
CHUNK_BYTES = 2**26


def read_source(source: DatabaseSource, spec: ColumnSpec) -> RawTable:
    """The selector of a workbook or an archive names one of its tables, as that of a database does."""
    if isinstance(source.database, str):
        return read_database_server(source.database, source.selector, spec)
    return _read_file(source.database, source.database, source.selector, spec)


def read_path(path: Path, spec: ColumnSpec) -> list[RawTable]:
    """Return a table for each file that `path` denotes."""
    container = find_containing_file(path)
    return [
        _read_file(file, path, "/".join(path.parts[len(file.parts) :]) if container else "", spec)
        for file in list_table_files(path)
    ]


def list_table_files(path: Path) -> list[Path]:
    """Return the files that `path` denotes, or raise KinrecError if they are not a whole table."""
    container, files = find_containing_file(path), list_files(path)
    if not files:
        reason = "the directory has no Parquet file" if path.is_dir() else "No such file or directory"
        raise KinrecError(f"Cannot read {redact_url(str(path))}: {reason}.")
    for directory in {file.absolute().parent for file in files if not container or file.suffix in PARQUET_SUFFIXES}:
        _check_directory(directory)
    return files


def scan_parquet(file: Path) -> pl.LazyFrame:
    return pl.scan_parquet(file.resolve(), glob=False, hive_partitioning=False)


def parse_partitions(file: Path, root: Path) -> dict[str, str | None]:
    """Return the Hive partitions of the directories between `root` and `file`."""
    pairs = (name.split("=", 1) for name in file.parent.parts if "=" in name and name not in root.parts)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def build_read_error(location: object, error: BaseException) -> KinrecError:
    reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
    return KinrecError(f"Cannot read {location}: {reason.rstrip('.')}.")


def _check_directory(directory: Path) -> None:
    for ancestor in (directory, *directory.parents):
        for marker, name in TABLE_FORMATS.items():
            with suppress(OSError):  # An ancestor may not be readable.
                if any(ancestor.glob(marker)):
                    raise KinrecError(
                        f"{ancestor} is {name} table, whose files include deleted rows. Export it as Parquet."
                    )
    root = next(ancestor for ancestor in (directory, *directory.parents) if "=" not in ancestor.name)
    if "_temporary" in directory.parts or any(root.glob("_temporary/*")):
        raise KinrecError(f"{root} is the output of an unfinished Spark job: it has a _temporary directory.")


def _read_file(file: Path, root: Path, member: str, spec: ColumnSpec) -> RawTable:
    """`member` names one of several tables in the file. The directories below `root` may be Hive partitions."""
    try:
        if (table := read_database_file(file, member, spec)) is not None:
            return table
        with file.open("rb") as stream:
            if file.suffix.lower() not in PARQUET_SUFFIXES or member:
                return _read_stream(stream, file.stat().st_size, file, member, spec, str(file))
        return read_columnar(scan_parquet(file), str(file), parse_partitions(file, root), spec)
    except READ_ERRORS as error:
        raise build_read_error(redact_url(str(file)), error) from None


def _read_stream(
    stream: IO[bytes], size: int, name: PurePath, member: str, spec: ColumnSpec, location: str
) -> RawTable:
    """`size` is the stream's length in bytes, or 0 if that is unknown."""
    suffix = name.suffix.lower()
    if suffix in DECOMPRESSORS:
        return _read_stream(DECOMPRESSORS[suffix](stream), 0, name.with_suffix(""), member, spec, location)
    if suffix == ".zip":
        with ZipFile(stream) as archive:
            names = [
                name
                for name in archive.namelist()
                if not name.endswith(("/", ".zip")) and not is_hidden(PurePath(name))
            ]
            return _select_table(
                {name: partial(_read_member, archive, name, spec) for name in names}, member, spec, location
            )
    content = _read_bytes(stream, size, location)
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods", ".mat"):
        readers = (read_matlab if suffix == ".mat" else read_workbook)(content, location, spec)
        return _select_table(readers, member, spec, location)
    if content.startswith(SQLITE_MAGIC):
        raise KinrecError(f"{location} is a SQLite database, which must be a regular, uncompressed file.")
    if member:
        raise KinrecError(f"Cannot read {location}/{member}: {location} is a file with one table.")
    if suffix in (*PARQUET_SUFFIXES, ".arrow", ".feather"):
        scan = pl.scan_parquet if suffix in PARQUET_SUFFIXES else pl.scan_ipc
        return read_columnar(scan(BytesIO(content)), location, {}, spec)
    text, encoding = decode_text(content, location, spec.options.encoding)
    del content
    if suffix in (".json", *JSON_LINES_SUFFIXES):
        return replace(read_json(text, location), encoding=encoding)
    read = read_matrix_market if text.startswith("%%MatrixMarket") else read_delimited
    return replace(read(text, location, spec), encoding=encoding)


def _read_bytes(stream: IO[bytes], size: int, location: str) -> bytes:
    """Fail as soon as the content cannot fit in memory. A compressed stream does not declare its size."""
    advice, chunks, length = "Use Parquet, or a sample of the users.", [], 0
    check_memory(size * TEXT_MEMORY_FACTOR, f"Reading {location}", advice)
    while chunk := stream.read(CHUNK_BYTES):
        chunks.append(chunk)
        if (length := length + len(chunk)) > size:
            check_memory(length * TEXT_MEMORY_FACTOR, f"Reading even the start of {location}", advice)
    return b"".join(chunks)


def _read_member(archive: ZipFile, name: str, spec: ColumnSpec, location: str) -> RawTable:
    if archive.getinfo(name).flag_bits & 1:
        raise KinrecError(f"{location} has a password.")
    with archive.open(name) as stream:
        return _read_stream(stream, archive.getinfo(name).file_size, PurePath(name), "", spec, location)


def _select_table(readers: TableReaders, member: str, spec: ColumnSpec, location: str) -> RawTable:
    """Return the table named `member`, or the only table, or the only one whose header has the required columns."""
    if member:
        if member not in readers:
            raise build_unknown_name_error(f"table in {location} called", member, readers)
        return readers[member](f"{location}/{member}")
    if not readers:
        raise KinrecError(f"{location} is empty.")
    if len(readers) == 1:
        return next(iter(readers.values()))(location)
    matches = {}
    for name, read in readers.items():
        with suppress(KinrecError):
            if (table := read(f"{location}/{name}")).has_header and spec.has_required_columns(table.names):
                matches[name] = table
    if len(matches) != 1:
        names = list(matches or readers)[:20]
        raise KinrecError(f"{location} holds several tables: {str(names)[1:-1]}. Name one, as in {location}/{names[0]}")
    [table] = matches.values()
    reason = f"other tables beside {table.location}, not read as this one"
    return replace(table, notes={**table.notes, reason: len(readers) - 1})
