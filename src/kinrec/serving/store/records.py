"""What the store takes and returns. Ids are canonical text, and domains are the model's names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

#: The columns of `Changes.events`. An omitted field is null.
EVENT_SCHEMA = pl.Schema(
    {"position": pl.Int64, "received_at": pl.Float64}
    | dict.fromkeys(("user", "item", "domain", "event", "session"), pl.String)
    | dict.fromkeys(("timestamp", "weight", "rating", "label"), pl.Float64)
)
LINK_SCHEMA = pl.Schema({"position": pl.Int64, "source": pl.String, "target": pl.String})


class Event(NamedTuple):
    user: str
    item: str
    domain: str
    event: str | None = None
    session: str | None = None
    #: Unix seconds, or an ordinal time.
    timestamp: float | None = None
    weight: float | None = None
    rating: float | None = None
    label: float | None = None
    id: str | None = None


class StoredEvent(NamedTuple):
    """A row of EVENT_SCHEMA."""

    position: int
    #: In Unix time.
    received_at: float
    user: str
    item: str
    domain: str
    event: str | None
    session: str | None
    timestamp: float | None
    weight: float | None
    rating: float | None
    label: float | None


class Link(NamedTuple):
    source: str
    target: str


class ItemChange(NamedTuple):
    item: str
    domain: str
    #: JSON values by column name. None clears a value, and other columns do not change.
    attributes: dict[str, Any]
    #: In Unix time. The store sets it.
    received_at: float = 0


class Deletion(NamedTuple):
    position: int
    #: In Unix time.
    received_at: float
    #: As `EventStore.hash_users` returns it.
    user_hash: int
    #: As `compute_id_buckets` returns it.
    user_bucket: int


class StoreHead(NamedTuple):
    """The position of the latest change, and of the latest of each rarer kind. It is 0 if there is none."""

    position: int
    link_position: int
    item_position: int
    deletion_position: int


class WriteResult(NamedTuple):
    """The counts of a batch's events and links."""

    accepted: int = 0
    #: Events whose id was stored before, or is repeated in the batch.
    duplicates: int = 0
    #: Those that were left out because of a deletion.
    forgotten: int = 0


@dataclass(frozen=True)
class Changes:
    """The changes in a range of positions, each kind in order. Rows of a user in `deletions` follow the deletion."""

    #: The end of the range, which is the watermark of a model that has these changes.
    position: int
    #: With EVENT_SCHEMA.
    events: pl.DataFrame
    #: With LINK_SCHEMA.
    links: pl.DataFrame
    items: list[ItemChange]
    deletions: list[Deletion]


def build_event_columns(events: Sequence[StoredEvent]) -> list[pl.Series]:
    """Return the columns of EVENT_SCHEMA that have a value. For a few events, this is faster than a frame of rows."""
    columns = zip(EVENT_SCHEMA.items(), zip(*events, strict=True), strict=True)
    return [pl.Series(name, values, dtype) for (name, dtype), values in columns if values.count(None) < len(values)]


def split_events(event_columns: Iterable[pl.Series], has_ordinal_times: bool) -> list[pl.DataFrame]:
    """Return the events, of which there must be some, as input tables whose columns are named by their roles.

    There is one table for each set of fields, so that an omitted field gets its default instead of a null. An omitted
    timestamp is the time of receipt, unless the model `has_ordinal_times`.
    """
    columns = {column.name: column for column in event_columns if column.count() and column.name != "position"}
    received_times = columns.pop("received_at").alias("timestamp")
    if not has_ordinal_times and (times := columns.setdefault("timestamp", received_times)).has_nulls():
        columns["timestamp"] = times.fill_null(received_times)
    tables = [pl.DataFrame(list(columns.values()))]
    for name in "timestamp", "weight", "rating", "label":
        if name in columns and columns[name].has_nulls():
            masks = pl.col(name).is_null(), pl.col(name).is_not_null()
            tables = [part for table in tables for mask in masks if len(part := table.filter(mask))]
    if len(tables) == 1:
        return tables
    return [pl.DataFrame([column for column in table if column.count()]) for table in tables]


def build_item_tables(changes: Iterable[ItemChange]) -> dict[str, list[dict[str, Any]]]:
    """Return `changes` as `items` of an update: by domain, one row for each item, with its latest values."""
    rows: dict[str, dict[str, dict[str, Any]]] = {}
    for change in changes:
        rows.setdefault(change.domain, {}).setdefault(change.item, {"item": change.item}).update(change.attributes)
    return {domain: list(domain_rows.values()) for domain, domain_rows in rows.items()}
