"""Selecting a table or a query in any database, and reading it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from textwrap import shorten

import polars as pl

from kinrec.data.readers.columns import ColumnSpec
from kinrec.data.readers.databases.base import Database, DatabaseError, TableName, concatenate_chunks
from kinrec.data.readers.databases.sqlite import is_sqlite_file, open_sqlite
from kinrec.data.readers.databases.store import STORE_READERS, STORE_VIEW
from kinrec.data.readers.raw_table import RawTable
from kinrec.utils.database_sources import SQLITE_SUFFIXES, is_query
from kinrec.utils.database_urls import parse_database_url, redact_passwords, redact_url
from kinrec.utils.errors import KinrecError, build_unknown_name_error
from kinrec.utils.limits import MAX_ROWS, check_limit, check_memory

SQLITE_MAGIC, DUCKDB_MAGIC = b"SQLite format 3\0", b"DUCK"
MAX_LISTED_TABLES = 50
MAX_QUERY_WIDTH = 60
#: The available memory is checked after each such number of bytes.
MEMORY_CHECK_BYTES = 2**25


def read_database_file(path: Path, selector: str, spec: ColumnSpec) -> RawTable | None:
    """Return the table or query `selector` of the file `path`, or None if that is no database."""
    if not path.is_file():  # Reading the header would consume a pipe.
        return None
    suffix = path.suffix.lower()
    if suffix in SQLITE_SUFFIXES and is_sqlite_file(path):
        return _read_database(open_sqlite(path), str(path), selector, spec)
    with path.open("rb") as stream:
        header = stream.read(len(SQLITE_MAGIC))
    if header == SQLITE_MAGIC:
        return _read_database(open_sqlite(path), str(path), selector, spec)
    if header[8:12] == DUCKDB_MAGIC and header.endswith(b"\0"):
        from kinrec.data.readers.databases.duckdb import open_duckdb

        return _read_database(open_duckdb(path), str(path), selector, spec)
    return None


def read_database_server(url: str, selector: str, spec: ColumnSpec) -> RawTable:
    """Return the table or query `selector` of the PostgreSQL database at `url`."""
    parsed_url = parse_database_url(url)  # Another scheme is an error also without the extra.
    from kinrec.data.readers.databases.postgresql import open_postgresql

    return _read_database(open_postgresql(parsed_url), redact_url(url), selector, spec)


def _read_database(
    connection: AbstractContextManager[Database], location: str, selector: str, spec: ColumnSpec
) -> RawTable:
    try:
        with connection as database:
            if is_query(selector):
                return _read_query(database, selector, f"{location}#{_shorten_query(selector)}")
            return _read_named_table(database, selector, location, spec)
    except DatabaseError as error:
        reason = redact_passwords(str(error).partition("\n")[0].rstrip("."))
        raise KinrecError(f"Cannot read {location}: {reason}.") from None


def _read_named_table(database: Database, name: str, location: str, spec: ColumnSpec) -> RawTable:
    """Without `name`, read the only table, or the rows of a server's store that `spec` describes."""
    table_names = database.list_tables()
    tables = {_format_name(table): table for table in sorted(table_names)}
    if not name and STORE_VIEW in tables and spec.schema.required in STORE_READERS:
        query, convert_table = STORE_READERS[spec.schema.required]
        return convert_table(_read_query(database, query, location))
    if not tables:
        raise KinrecError(f"{location} has no table.")
    if not name and len(tables) > 1:
        names = ", ".join(map(repr, list(tables)[:MAX_LISTED_TABLES])) + ", ..." * (len(tables) > MAX_LISTED_TABLES)
        example = f"{location}#{next(iter(tables))}"
        raise KinrecError(f"{location} holds several tables: {names}. Name one, as in {example}, or #SELECT ...")
    name = name or next(iter(tables))
    if (table_name := ({".".join(table.parts[-2:]): table for table in table_names} | tables).get(name)) is None:
        raise build_unknown_name_error(f"table in {location} called", name, tables)
    quoted_name = ".".join('"' + part.replace('"', '""') + '"' for part in table_name.parts)
    return _read_query(database, f"SELECT * FROM {quoted_name}", f"{location}#{name}")


def _read_query(database: Database, query: str, location: str) -> RawTable:
    names, batches = database.execute_query(query)
    stored_batches: list[Sequence[pl.Series]] = []
    row_count = byte_count = checked_byte_count = 0
    with closing(batches):
        for batch in batches:
            stored_batches.append(batch)
            check_limit(row_count := row_count + len(batch[0]), MAX_ROWS, location, "rows")
            byte_count += sum(int(column.estimated_size()) for column in batch)
            if byte_count > checked_byte_count + MEMORY_CHECK_BYTES:  # Loading copies the rows at least once.
                advice = "Select fewer rows or columns with a query."
                check_memory(checked_byte_count := byte_count, f"Reading even the start of {location}", advice)
    columns = [concatenate_chunks([batch[index] for batch in stored_batches]) for index in range(len(names))]
    # A table of strings alone is an imported text file, and its values are parsed like those of one.
    is_typed = any(column.dtype != pl.String for column in columns)
    return RawTable(location, names, columns.__getitem__, is_typed=is_typed)


def _format_name(table: TableName) -> str:
    return ".".join(table.parts[-1 if table.is_visible else -2 :])


def _shorten_query(query: str) -> str:
    return shorten(redact_url(query), MAX_QUERY_WIDTH, placeholder=" ...")
