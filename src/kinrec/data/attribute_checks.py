"""Checking that attribute tables describe the ids of the events."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from kinrec.data.attribute_updates import AttributeInput
from kinrec.data.dataset import Finding
from kinrec.data.fitted_data import FittedData
from kinrec.data.ids import Vocabulary
from kinrec.data.readers.attribute_tables import AttributeRows

#: It is a warning if a smaller fraction both of the rows and of the ids with events match.
MIN_MATCHED_FRACTION = 0.5


def check_attribute_ids(data: FittedData, attribute_input: AttributeInput) -> Iterator[Finding]:
    """`data` has only the ids of the events and links."""
    for name, tables in attribute_input.items.items():
        yield from _check_tables(
            tables, data.items[name], "item", "items" if len(data.items) == 1 else f"items of {name}"
        )
    if attribute_input.users:
        yield from _check_tables(attribute_input.users, data.users, "user", "users")


def _check_tables(tables: Sequence[AttributeRows], known_ids: Vocabulary, role: str, noun: str) -> Iterator[Finding]:
    ids, location = pl.concat([rows.ids for rows in tables]).unique(maintain_order=True), tables[0].location
    is_described = known_ids.text.is_in(ids.implode())
    matched_count = int(np.count_nonzero(is_described))
    if ids.is_empty():
        yield Finding("error", f"{location} has no row with an id.")
    elif matched_count < MIN_MATCHED_FRACTION * min(len(ids), len(known_ids)):
        unmatched_ids = ids.filter(~ids.is_in(known_ids.text.implode()))
        yield Finding(
            "warning" if matched_count else "error",
            f"{location} describes {matched_count:,} of the {len(known_ids):,} {noun} with events. Its column "
            f"{tables[0].id_column!r} has ids such as {unmatched_ids[0]!r}, and the events have ids such as "
            f"{known_ids.text.filter(~is_described)[0]!r}. Write them alike, or set --column {role}=NAME.",
        )
    elif len(ids) > matched_count:
        yield Finding(
            "note", f"{noun[0].upper()}{noun[1:]} with attributes but no positive event: {len(ids) - matched_count:,}."
        )
    for rows in tables:
        for name in (name for name, column_type in rows.inferred_types.items() if column_type is None):
            yield Finding("note", f"{rows.location}: the column {name!r} is unused, because no kind holds its values.")
