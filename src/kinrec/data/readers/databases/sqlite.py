"""Reading SQLite, in which each value has a type of its own."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import polars as pl

from kinrec.data.readers.databases.base import (
    BATCH_ROWS,
    DatabaseError,
    QueryResult,
    TableName,
    build_subquery,
    concatenate_chunks,
)

DTYPES: dict[type, type[pl.DataType]] = {int: pl.Int64, float: pl.Float64, str: pl.String, bytes: pl.Binary}
TABLE_QUERY = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"


@dataclass(frozen=True)
class SQLiteDatabase:
    connection: sqlite3.Connection

    def list_tables(self) -> list[TableName]:
        return [TableName(("main", name), True) for (name,) in self.connection.execute(TABLE_QUERY)]

    def execute_query(self, query: str) -> QueryResult:
        # A read-only connection would still run VACUUM INTO, which writes a file.
        cursor = self.connection.execute(f"SELECT * FROM {build_subquery(query)}")
        names = [name for name, *_ in cursor.description]
        # Unlike a list of rows, a flat list of cells causes no garbage collections.
        cell_lists = iter(lambda: list(chain.from_iterable(islice(cursor, BATCH_ROWS))), [])
        batches = ([_build_column(cells[index :: len(names)]) for index in range(len(names))] for cells in cell_lists)
        return QueryResult(names, batches)


@contextmanager
def open_sqlite(path: Path) -> Iterator[SQLiteDatabase]:
    try:
        with closing(_open_connection(path)) as connection:
            yield SQLiteDatabase(connection)
    except sqlite3.Error as error:
        raise DatabaseError(str(error)) from None


def is_sqlite_file(path: Path) -> bool:
    """SQLite reads the header, because closing the file otherwise would release this process's locks on it."""
    try:
        with closing(_open_connection(path)) as connection:
            connection.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        return error.sqlite_errorcode != sqlite3.SQLITE_NOTADB
    return True


def _open_connection(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def _build_column(cells: Sequence[Any]) -> pl.Series:
    types = set(map(type, cells)) - {type(None)}
    if len(types) <= 1 or types == {int, float}:
        return pl.Series(cells, dtype=pl.Float64 if float in types else next(map(DTYPES.get, types), pl.Null))
    # An imported CSV file has empty strings for its missing numbers.
    cells = [None if cell == "" else cell for cell in cells]
    typed_cells = [[cell if type(cell) is cell_type else None for cell in cells] for cell_type in types]
    stacked = concatenate_chunks(list(map(_build_column, typed_cells)))
    columns = (stacked.slice(index * len(cells), len(cells)) for index in range(len(types)))
    return pl.select(pl.coalesce(columns)).to_series()
