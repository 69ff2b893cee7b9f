"""Reading PostgreSQL through COPY, whose CSV output Polars parses."""

import operator
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from typing import TYPE_CHECKING, Any

import polars as pl

from kinrec.data.readers.databases.base import (
    BATCH_ROWS,
    DatabaseError,
    QueryResult,
    TableName,
    build_subquery,
    parse_decimals,
)
from kinrec.utils.errors import require_extra

with require_extra("postgresql"):
    import psycopg

if TYPE_CHECKING:
    from sqlalchemy import URL

CONNECT_TIMEOUT_SECONDS = 10
DTYPES = dict.fromkeys(("int2", "int4", "int8"), pl.Int64) | dict.fromkeys(("float4", "float8"), pl.Float64)
TIME_FORMATS = {"date": "%F", "timestamp": "%F %T%.f", "timestamptz": "%F %T%.f"}
#: Expressions for the types whose output depends on the session. Setting its time zone would change a query's meaning.
OUTPUT_EXPRESSIONS = {"timestamptz": "{} AT TIME ZONE 'UTC'", "bytea": "encode({}, 'hex')"}
TABLE_QUERY = """
    SELECT nspname, relname, pg_table_is_visible(pg_class.oid)
    FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname !~ '^(pg_|information_schema$)'
"""


@dataclass(frozen=True)
class PostgreSQLDatabase:
    connection: psycopg.Connection[tuple[Any, ...]]

    def list_tables(self) -> list[TableName]:
        return [TableName(row[:2], row[2]) for row in self.connection.execute(TABLE_QUERY)]

    def execute_query(self, query: str) -> QueryResult:
        subquery = build_subquery(query)
        # Binary results need the extended protocol, in which the server refuses a second statement.
        columns = self.connection.execute(f"SELECT * FROM {subquery} LIMIT 0", binary=True).description or []
        types = (psycopg.postgres.types.get(column.type_code) for column in columns)
        type_names = [
            column_type.name if column_type and column_type.oid == column.type_code else "text"
            for column, column_type in zip(columns, types, strict=True)
        ]
        return QueryResult([column.name for column in columns], self._copy_batches(subquery, type_names))

    def _copy_batches(self, subquery: str, type_names: Sequence[str]) -> Generator[list[pl.Series], None, None]:
        aliases = [f"c{index}" for index in range(len(type_names))]
        outputs = (
            OUTPUT_EXPRESSIONS.get(name, "{}").format(alias) for alias, name in zip(aliases, type_names, strict=True)
        )
        header = ",".join(aliases)
        schema = {alias: DTYPES.get(name, pl.String) for alias, name in zip(aliases, type_names, strict=True)}
        statement = f"COPY (SELECT {', '.join(outputs)} FROM {subquery}({header})) TO STDOUT (FORMAT csv)"
        with self.connection.cursor().copy(statement) as copy:
            rows = iter(copy)
            while text := reduce(operator.iadd, islice(rows, BATCH_ROWS), bytearray()):
                frame = pl.read_csv(f"{header}\n".encode() + text, schema=schema)
                yield list(map(_parse_column, frame, type_names))


@contextmanager
def open_postgresql(url: "URL") -> Iterator[PostgreSQLDatabase]:
    parameters: dict[str, Any] = {
        "connect_timeout": CONNECT_TIMEOUT_SECONDS,
        **url.translate_connect_args(username="user", database="dbname"),
        **url.query,
        "client_encoding": "utf8",
    }
    try:
        with psycopg.connect(psycopg.conninfo.make_conninfo(**parameters)) as connection:
            connection.read_only = True
            connection.execute("SET LOCAL DateStyle = ISO; SET LOCAL extra_float_digits = 1")
            yield PostgreSQLDatabase(connection)
    except psycopg.Error as error:
        raise DatabaseError(str(error)) from None


def _parse_column(column: pl.Series, type_name: str) -> pl.Series:
    if type_name in TIME_FORMATS:  # A value such as "infinity" stays text, so that an error can show it.
        times = column.str.to_datetime(TIME_FORMATS[type_name], time_unit="us", strict=False)
        return times if times.count() == column.count() else column
    if type_name == "bool":
        return column == "t"
    if type_name == "bytea":
        return column.str.decode("hex")
    return parse_decimals(column) if type_name == "numeric" else column
