"""Statements that take a whole batch as one JSON parameter.

With a parameter for each value, SQLAlchemy and the drivers do Python work for each, and SQLite's driver waits for the
GIL after every row, which is slow while other threads serve queries.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB


def insert_rows(connection: sa.Connection, table: sa.Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """Each of `rows` has a value for every column of `table`."""
    names = table.columns.keys()
    if rows:
        arrays = [[row[name] for name in names] for row in rows]
        connection.execute(_build_insert(table, connection.dialect.name), {"rows": json.dumps(arrays)})


def look_up_keys(
    connection: sa.Connection, key_column: sa.Column[Any], value_column: sa.Column[Any], keys: Collection[Any]
) -> dict[Any, Any]:
    """Return the value of each of `keys` that is in `key_column`, which must be unique."""
    statement = _build_lookup(key_column, value_column, connection.dialect.name)
    return dict(connection.execute(statement, {"rows": json.dumps([[key] for key in keys])}).all()) if keys else {}


@cache
def _build_insert(table: sa.Table, dialect_name: str) -> sa.Insert:
    return table.insert().from_select(
        list(table.columns), sa.select(*_extract_fields(list(table.columns), dialect_name))
    )


@cache
def _build_lookup(key_column: sa.Column[Any], value_column: sa.Column[Any], dialect_name: str) -> sa.Select[Any, Any]:
    """A scalar subquery always probes the index. A join could get a plan that suits only the table's first rows."""
    [key] = _extract_fields([key_column], dialect_name)
    value = sa.select(value_column).where(key_column == key).scalar_subquery()
    return sa.select(key, value).where(value.is_not(None))


def _extract_fields(columns: Collection[sa.Column[Any]], dialect_name: str) -> list[sa.ColumnElement[Any]]:
    """Return the fields of the arrays in the parameter `rows`, with the types of `columns`."""
    text = sa.bindparam("rows", type_=sa.Text)
    is_sqlite = dialect_name == "sqlite"
    arrays = sa.func.json_each(text) if is_sqlite else sa.func.jsonb_array_elements(sa.cast(text, JSONB))
    array = arrays.table_valued(sa.column("value", sa.JSON)).c.value
    return [_convert_field(array[index], column) for index, column in enumerate(columns)]


def _convert_field(field: Any, column: sa.Column[Any]) -> Any:
    if isinstance(column.type, sa.JSON):
        return field
    # SQLite would round a float to 15 digits as text, and PostgreSQL's `as_integer` has only 32 bits.
    return field.as_float() if isinstance(column.type, sa.Double) else sa.cast(field.as_string(), column.type)
