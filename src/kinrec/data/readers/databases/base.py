"""The interface of a database connection, and the conversion of its values to the types that files have."""

from collections.abc import Generator, Sequence
from typing import NamedTuple, Protocol

import polars as pl

BATCH_ROWS = 50_000
#: A whole float such as 7.0, or a decimal such as 7.00, may be an id.
ZERO_FRACTION = r"^(-?\d+)\.0+$"


class TableName(NamedTuple):
    #: The unquoted identifiers, ending in the schema and the table.
    parts: tuple[str, ...]
    #: Whether the table is found without its schema.
    is_visible: bool


class QueryResult(NamedTuple):
    names: Sequence[str]
    #: Each batch has a series per column. A column's type may differ between batches.
    batches: Generator[Sequence[pl.Series], None, None]


class Database(Protocol):
    """A read-only connection."""

    def list_tables(self) -> list[TableName]:
        """Return the tables and views, except the system's."""

    def execute_query(self, query: str) -> QueryResult:
        """Run `query`, which must be a single statement."""


class DatabaseError(Exception):
    """Raised with a driver's message. `read_database` adds the location."""


def build_subquery(query: str) -> str:
    """Return `query`, which may end in a semicolon or a comment, for a FROM clause, where it can only be a SELECT."""
    return f"(\n{query.rstrip().removesuffix(';')}\n) AS query"


def parse_decimals(text: pl.Series) -> pl.Series:
    """Return Float64 values if any has a fraction, and else Int64 values, or their digits if they exceed that."""
    text = text.str.replace(ZERO_FRACTION, "$1")
    if not text.str.contains(r"^-?\d+$").all():
        return text.cast(pl.Float64)
    return integers if (integers := text.cast(pl.Int64, strict=False)).count() == text.count() else text


def concatenate_chunks(chunks: Sequence[pl.Series]) -> pl.Series:
    """Return one column. If the types of `chunks` differ, it has floats, or strings unless all are numbers."""
    dtypes = {chunk.dtype for chunk in chunks if chunk.count()}
    if len(dtypes) > 1 and not all(dtype.is_numeric() for dtype in dtypes):
        return pl.concat(map(_format_strings, chunks))
    dtype = pl.Float64 if len(dtypes) > 1 else next(iter(dtypes), pl.String)
    column = pl.concat([pl.Series(dtype=dtype), *(chunk.cast(dtype) for chunk in chunks)])
    return _format_strings(column) if dtype == pl.Binary and (column.bin.size() == 16).all() else column


def _format_strings(chunk: pl.Series) -> pl.Series:
    """A binary value of 16 bytes is a UUID."""
    if chunk.dtype == pl.Binary:
        return chunk.bin.encode("hex").str.replace("^(.{8})(.{4})(.{4})(.{4})(.{12})$", "$1-$2-$3-$4-$5")
    return chunk.cast(pl.String).str.replace(ZERO_FRACTION, "$1") if chunk.dtype.is_float() else chunk.cast(pl.String)
