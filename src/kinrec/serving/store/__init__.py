"""The durable store of the events, links, item changes and deletions that a server receives."""

from kinrec.serving.store.engines import StoreError
from kinrec.serving.store.event_store import EventStore
from kinrec.serving.store.records import (
    EVENT_SCHEMA,
    Changes,
    Deletion,
    Event,
    ItemChange,
    Link,
    StoredEvent,
    StoreHead,
    WriteResult,
    build_event_columns,
    build_item_tables,
    split_events,
)

__all__ = [
    "EVENT_SCHEMA",
    "Changes",
    "Deletion",
    "Event",
    "EventStore",
    "ItemChange",
    "Link",
    "StoreError",
    "StoreHead",
    "StoredEvent",
    "WriteResult",
    "build_event_columns",
    "build_item_tables",
    "split_events",
]
