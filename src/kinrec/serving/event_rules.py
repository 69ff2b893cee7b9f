"""The rules that posted events share with a model's own: the spelling of ids, the time scale, and deletions."""

import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import TypeVar

import numpy as np
import polars as pl

from kinrec.data.forgetting import find_forgotten_links
from kinrec.data.ids import clean_ids
from kinrec.data.input_tables import InputTables
from kinrec.data.tombstones import Tombstones
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.serving.store.records import EVENT_SCHEMA, Event, ItemChange, Link, StoredEvent, split_events
from kinrec.utils.arrays import BoolArray

#: The fields of an event that decide whether a deletion covers it.
DELETION_SCHEMA = {name: EVENT_SCHEMA[name] for name in ("user", "item", "domain", "timestamp", "received_at")}

EventRow = TypeVar("EventRow", Event, StoredEvent)
ItemRow = TypeVar("ItemRow", Event, StoredEvent, ItemChange)


def canonicalize_ids(ids: Sequence[str]) -> list[str]:
    """Return each of `ids` as `clean_ids` returns it alone, and "" for a missing one."""

    def clean_texts(texts: Sequence[str]) -> list[str]:
        return [text or "" for text in clean_ids(pl.Series(texts, dtype=pl.String), "ids").to_list()]

    texts = clean_texts(ids)
    # Whether "7.0" is 7 depends on the other ids of its column.
    aliases = {text: clean_texts([text])[0] for text in set(texts) if text.endswith(".0")}
    return [aliases.get(text, text) for text in texts]


def has_ordinal_times(snapshot: ModelSnapshot) -> bool:
    return snapshot.events.ticks_per_second is None


def build_input_tables(
    snapshot: ModelSnapshot, events_by_domain: Mapping[str, Iterable[pl.Series]], links: pl.DataFrame | None = None
) -> InputTables:
    """Wrap stored rows, which were parsed when they were posted. Events are columns of EVENT_SCHEMA."""
    is_ordinal = has_ordinal_times(snapshot)
    frames = [(name, frame) for name, events in events_by_domain.items() for frame in split_events(events, is_ordinal)]
    return InputTables.from_parsed_rows(frames, links, snapshot.read_options, "ordinal" if is_ordinal else "unix")


def drop_forgotten_rows(
    snapshot: ModelSnapshot, events: Sequence[EventRow], links: Sequence[Link], tombstones: Tombstones | None = None
) -> tuple[Sequence[EventRow], Sequence[Link]]:
    """Return the events and links that an update would not leave out for the model's deletions or for `tombstones`."""
    events = drop_forgotten_items(snapshot, events)
    for user_tombstones in filter(None, (snapshot.events.tombstones, tombstones)):
        now = time.time()
        rows = [(row.user, row.item, row.domain, row.timestamp, getattr(row, "received_at", now)) for row in events]
        is_forgotten = find_forgotten_rows(snapshot, user_tombstones, pl.DataFrame(rows, DELETION_SCHEMA, orient="row"))
        events = list(compress(events, ~is_forgotten))
        if links:
            links = list(compress(links, ~find_forgotten_links(pl.DataFrame(links, orient="row"), user_tombstones)))
    return events, links


def find_forgotten_rows(snapshot: ModelSnapshot, tombstones: Tombstones, events: pl.DataFrame) -> BoolArray:
    """Return the mask of the posted `events`, with DELETION_SCHEMA, that `tombstones` cover.

    Unlike the events of a table, these have a time of receipt, which is comparable on any time scale.
    """
    times = events["received_at"].to_numpy()
    if not has_ordinal_times(snapshot):
        times = np.fmin(times, events["timestamp"].to_numpy())
    return tombstones.find_forgotten_events(times, *get_user_columns(snapshot, events))


def get_user_columns(snapshot: ModelSnapshot, events: pl.DataFrame) -> list[pl.Series]:
    """Return the users of `events` and, if a domain's items are users, those items, with the user in other rows."""
    if not (names := [list(snapshot.items)[index] for index in snapshot.user_item_domains]):
        return [events["user"]]
    return [events["user"], events["item"].zip_with(events["domain"].is_in(names), events["user"])]


def drop_forgotten_items(snapshot: ModelSnapshot, rows: Sequence[ItemRow]) -> Sequence[ItemRow]:
    for domain, tombstones in snapshot.events.item_tombstones.items():
        is_allowed = ~tombstones.contains_ids(pl.Series([row.item for row in rows], dtype=pl.String))
        rows = list(compress(rows, is_allowed | np.array([row.domain != domain for row in rows], bool)))
    return rows
