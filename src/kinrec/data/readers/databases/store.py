"""Reading the store of `kinrec serve`, whose schema is in serving/store/schema.py."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kinrec.data.readers.objects import read_records
from kinrec.data.readers.raw_table import RawTable

#: A database with this view is a store.
STORE_VIEW = "kinrec_source_events"


def _drop_empty_columns(table: RawTable) -> RawTable:
    """The store has a column for every role, but a client posts only some."""
    columns = {name: table.read_column(index) for index, name in enumerate(table.names)}
    columns = {name: column for name, column in columns.items() if column.count()} or columns
    return replace(table, names=list(columns), read_column=list(columns.values()).__getitem__)


def _merge_item_changes(changes: RawTable) -> RawTable:
    """Return a row for each item, with the latest value of each attribute that was posted for it."""
    items: dict[tuple[str, str], dict[str, Any]] = {}
    for item, domain, attributes in zip(*map(changes.read_column, range(3)), strict=True):
        items.setdefault((item, domain), {"item": item, "domain": domain}).update(json.loads(attributes))
    return read_records(list(items.values()), changes.location) if items else changes


#: The query and the conversion of its result, by the roles that a table requires.
STORE_READERS: dict[tuple[str, ...], tuple[str, Callable[[RawTable], RawTable]]] = {
    ("user", "item"): (f"SELECT * FROM {STORE_VIEW}", _drop_empty_columns),
    ("source", "target"): ("SELECT * FROM kinrec_source_links", _drop_empty_columns),
    ("item",): ("SELECT item, domain, attributes FROM kinrec_items ORDER BY position", _merge_item_changes),
}
