"""Reading DuckDB through Arrow."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from kinrec.data.readers.databases.base import DatabaseError, QueryResult, TableName, parse_decimals
from kinrec.utils.errors import require_extra

with require_extra("duckdb"):
    import duckdb
    import pyarrow  # type: ignore[import-untyped]

DECIMAL_TYPES = ("decimal", "hugeint", "uhugeint", "bignum", "varint")
#: Types that Polars lacks, or that reach it as opaque bytes.
TEXT_TYPES = (*DECIMAL_TYPES, "uuid", "enum", "interval", "bit", "union", "variant", "geometry", "time with time zone")
TABLE_QUERY = """
    SELECT table_catalog, table_schema, table_name, table_schema = current_schema()
    FROM information_schema.tables WHERE table_catalog = current_database()
"""


@dataclass(frozen=True)
class DuckDBDatabase:
    connection: duckdb.DuckDBPyConnection

    def list_tables(self) -> list[TableName]:
        return [TableName(row[:3], row[3]) for row in self.connection.execute(TABLE_QUERY).fetchall()]

    def execute_query(self, query: str) -> QueryResult:
        # A read-only connection would still run COPY ... TO, which writes a file.
        statement_types = [statement.type for statement in self.connection.extract_statements(query)]
        if statement_types != [duckdb.StatementType.SELECT]:
            raise DatabaseError("the query must be a single SELECT statement")
        relation = self.connection.sql(query)
        # Polars lacks intervals also within a list or a struct.
        type_names = ["interval" if "INTERVAL" in str(sql_type) else sql_type.id for sql_type in relation.types]
        projection = (
            f"#{number}{'::VARCHAR' * (type_name in TEXT_TYPES)} AS c{number}"
            for number, type_name in enumerate(type_names, 1)
        )
        reader = pyarrow.RecordBatchReader.from_stream(relation.project(", ".join(projection)))
        batches = (list(map(_convert_column, pl.DataFrame(batch), type_names)) for batch in reader)
        return QueryResult(relation.columns, batches)


@contextmanager
def open_duckdb(path: Path) -> Iterator[DuckDBDatabase]:
    try:
        with duckdb.connect(path.absolute(), read_only=True) as connection:
            yield DuckDBDatabase(connection)
    except (duckdb.Error, pyarrow.ArrowException) as error:
        raise DatabaseError(str(error)) from None


def _convert_column(column: pl.Series, type_name: str) -> pl.Series:
    return parse_decimals(column) if type_name in DECIMAL_TYPES else column
