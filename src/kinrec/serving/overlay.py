"""Applying to each request what the store has received after the served model's watermark."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import polars as pl

from kinrec.api.overrides import get_fresh_history
from kinrec.api.queries.batches import ResultBatches
from kinrec.api.queries.request import QueryRequest
from kinrec.api.recommender import Recommender
from kinrec.data.input_tables import InputTables
from kinrec.serving.event_rules import build_input_tables, canonicalize_ids, drop_forgotten_rows
from kinrec.serving.hot_reload import LoadedModel, Watcher
from kinrec.serving.list_cache import ListCache, Record
from kinrec.serving.pending_changes import PendingChanges
from kinrec.serving.requests import MAX_FRESH_ROWS
from kinrec.serving.store import Deletion, EventStore, ItemChange, Link, StoredEvent, build_event_columns
from kinrec.serving.store_access import StoreReader
from kinrec.utils.errors import KinrecError

#: A list uses at most this many of a user's events and links that are not yet in the model: the latest.
MAX_USER_ROWS = MAX_FRESH_ROWS
UNUSED_EVENTS_NOTE = "lists computed without the latest posted events"


class Lookup(NamedTuple):
    """What one request reads from the store."""

    events: Sequence[StoredEvent]
    links: Sequence[Link]
    #: The position of the latest item change or deletion, and those of them that the process has not applied yet.
    position: int
    item_changes: Sequence[ItemChange] = ()
    deletions: Sequence[Deletion] = ()


@dataclass
class PendingCache:
    changes: PendingChanges
    lists: ListCache = field(default_factory=ListCache)
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True)
class LiveModel:
    """One loaded model and the store. Each method reads the store once, so call it off the event loop."""

    #: Without the changes in the store.
    model: Recommender
    watermark: int
    _reader: StoreReader
    _cache: PendingCache

    def read_pending_changes(self) -> PendingChanges:
        return self._look_up([])[0]

    def read_model(self) -> Recommender:
        """Return the model with the latest attributes, and without the deleted users."""
        return self.read_pending_changes().model or self.model

    def execute_request(self, request: QueryRequest) -> ResultBatches:
        """Execute `request` with the latest events and links of its `users`, which must be None, a str or a list."""
        users = [request.users] if isinstance(request.users, str) else cast(list[str], request.users or [])
        return self._execute_with_lookup(request, users, *self._look_up(users))

    def recommend_records(self, users: list[str], domain: str, k: int) -> list[Record]:
        """Return a list without options for each of `users`, who are distinct. Do not modify the results.

        The list of a user without unfolded events or links is reused until the model or its items change.
        """
        pending, lookup = self._look_up(users)
        model, cache = pending.model or self.model, self._cache.lists
        cache.clear_if_outdated(model, domain)
        is_cacheable = not lookup.links if lookup else not self._reader.store
        changed_users = {event.user for event in lookup.events} if lookup else set()
        keys = {
            user: (user, domain, k)
            for user, canonical_id in zip(users, canonicalize_ids(users), strict=True)
            if is_cacheable and canonical_id not in changed_users
        }
        records = {user: record for user, key in keys.items() if (record := cache.get_record(key))}
        if missing_users := [user for user in users if user not in records]:
            request = QueryRequest(users=missing_users, domain=domain, k=k, threads=1)
            result = self._execute_with_lookup(request, missing_users, pending, lookup)
            notes = {"notes": {UNUSED_EVENTS_NOTE: 1}} if UNUSED_EVENTS_NOTE in result.notes else {}
            for user, record in zip(missing_users, result.iter_records(), strict=True):
                records[user] = record | notes
                if user in keys:
                    cache.add_record(keys[user], record)
        return [records[user] for user in users]

    def _execute_with_lookup(
        self, request: QueryRequest, users: Sequence[str], pending: PendingChanges, lookup: Lookup | None
    ) -> ResultBatches:
        model, is_complete = pending.model or self.model, lookup is not None or not self._reader.store
        if tables := self._build_tables(lookup):
            try:
                return model.execute(_add_fresh_tables(request, tables))
            except KinrecError:  # They may have another time scale. An error of the request itself is raised below.
                is_complete = False
        result = model.execute(request)
        if users and not is_complete:
            result.notes[UNUSED_EVENTS_NOTE] = len(users)
        return result

    def read_history(self, user: str) -> pl.DataFrame:
        """Return `Recommender.history` with the latest events."""
        pending, lookup = self._look_up([user])
        return get_fresh_history(pending.model or self.model, user, self._build_tables(lookup))

    def read_lag(self) -> tuple[int, float] | None:
        """Return the number of changes that the model lacks, and the age in seconds of the oldest event among them."""

        def read_store(store: EventStore) -> tuple[int, float]:
            receipt_time = store.read_receipt_time(self.watermark)
            lag_seconds = 0 if receipt_time is None else time.time() - receipt_time
            return max(store.read_head().position - self.watermark, 0), max(lag_seconds, 0)

        return self._reader.run(read_store)

    def _look_up(self, users: Sequence[str]) -> tuple[PendingChanges, Lookup | None]:
        """If the store is down, return the last known changes and None."""
        cache, known = self._cache, self._cache.changes
        lookup = self._reader.run(partial(self._read_store, canonicalize_ids(users), known.position))
        if lookup and self._reader.store and lookup.position > known.position:
            with cache.lock:
                if lookup.position > cache.changes.position:
                    cache.changes = known.add_changes(
                        self.model, self._reader.store, lookup.position, lookup.item_changes, lookup.deletions
                    )
        return cache.changes, lookup

    def _read_store(self, users: Sequence[str], known_position: int, store: EventStore) -> Lookup:
        """It takes one round trip, unless the head shows changes of other kinds than events."""
        head, events = store.read_user_events(users, self.watermark, MAX_USER_ROWS)
        if len(events) == MAX_USER_ROWS and len(users) > 1:
            events = [
                row for user in set(users) for row in store.read_user_events([user], self.watermark, MAX_USER_ROWS)[1]
            ]
        links = []
        if users and head.link_position > self.watermark:
            undirected = self.model.snapshot.read_options.undirected
            links = store.read_user_links(users, self.watermark, MAX_USER_ROWS * len(users), undirected)
        if (position := max(head.item_position, head.deletion_position)) <= known_position:
            return Lookup(events, links, position)
        item_changes = store.read_items(known_position, position)
        return Lookup(events, links, position, item_changes, store.read_deletions(known_position, position))

    def _build_tables(self, lookup: Lookup | None) -> InputTables | None:
        """Return the rows of `lookup` that the model can use. An earlier model may have accepted others."""
        snapshot = self.model.snapshot
        if not lookup or not (lookup.events or lookup.links) or not snapshot.scorer.supports_fresh_interactions:
            return None
        events, links = drop_forgotten_rows(snapshot, lookup.events, lookup.links)
        rows_by_domain = defaultdict[str, list[StoredEvent]](list)
        for event in events:
            rows_by_domain[event.domain].append(event)
        columns = {name: build_event_columns(rows) for name, rows in rows_by_domain.items() if name in snapshot.items}
        has_links = links and snapshot.interactions.social_graph is not None
        return build_input_tables(
            snapshot, columns, pl.DataFrame(links, Link._fields, orient="row") if has_links else None
        )


def _add_fresh_tables(request: QueryRequest, tables: InputTables) -> QueryRequest:
    """The request's own `history` and `links` are frames that still need parsing, so they take the slower path."""
    if request.history is None and request.links is None:
        return replace(request, history=tables)
    history = [*(table.rows.drop("file") for table in tables.tables), *cast(list[pl.DataFrame], request.history or [])]
    links = [frame for frame in (tables.links, request.links) if isinstance(frame, pl.DataFrame)]
    return replace(request, history=history or None, links=pl.concat(links) if links else None)


class Overlay:
    """The served model of a process, with its store."""

    def __init__(self, watcher: Watcher[LoadedModel], store: EventStore | None) -> None:
        self._watcher, self.reader = watcher, StoreReader(store)
        self._caches = WeakKeyDictionary[Recommender, PendingCache]()

    def get_model(self, model: Recommender | None = None) -> LiveModel:
        """Return `model`, or the current one. A request takes it once, so that a reload cannot mix two."""
        model, store = model or self._watcher.current.model, self.reader.store
        watermark = model.snapshot.watermarks.get(store.store_id, 0) if store else 0
        cache = self._caches.get(model) or self._caches.setdefault(model, PendingCache(PendingChanges(watermark)))
        return LiveModel(model, watermark, self.reader, cache)
