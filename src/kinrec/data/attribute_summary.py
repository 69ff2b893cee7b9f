"""The kind and coverage of each attribute, as `check`, `fit` and `info` show them."""

from collections.abc import Iterator, Sequence
from typing import Any

from kinrec.data.attributes import Attributes, AttributeTable

MAX_SUMMARY_COLUMNS = 50


def describe_attributes(attributes: Attributes, domains: Sequence[str]) -> dict[str, Any]:
    """Return JSON-compatible descriptions of the tables of `items`, by domain name, and of `users`."""
    return {
        "items": {domains[index]: _describe_table(table) for index, table in sorted(attributes.items.items())},
        "users": attributes.users and _describe_table(attributes.users),
    }


def format_attributes(description: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that show a result of `describe_attributes`."""
    tables = [(f"attributes of {name}", "items", table) for name, table in description["items"].items()]
    tables += [("user features", "users", description["users"])] if description["users"] else []
    for heading, noun, table in tables:
        yield f"{heading}: {table['rows']:,} of {table['ids']:,} {noun} have a row"
        for name, column in list(table["columns"].items())[:MAX_SUMMARY_COLUMNS]:
            role = f", the {column['role']} column" if column["role"] not in (None, name) else ""
            yield f"  {name}: {column['kind']}{role}, {column['count']:,} {noun} ({column['count'] / table['ids']:.1%})"
        if len(table["columns"]) > MAX_SUMMARY_COLUMNS:
            yield f"  and {len(table['columns']) - MAX_SUMMARY_COLUMNS:,} more columns"


def _describe_table(table: AttributeTable) -> dict[str, Any]:
    roles = {name: role for role, name in table.roles.items()}
    columns = {
        name: {"kind": kind, "count": table.value_counts[name], "role": roles.get(name)}
        for name, kind in table.kinds.items()
    }
    return {"ids": len(table), "rows": int(table.has_row.sum()), "columns": columns}
