"""Writing and reading the store."""

import hashlib
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
import sqlalchemy as sa

from kinrec.data.tombstones import Tombstones
from kinrec.serving.store import schema
from kinrec.serving.store.bulk_statements import insert_rows, look_up_keys
from kinrec.serving.store.engines import (
    StoreError,
    StoreLocation,
    convert_errors,
    create_engine,
    format_location,
    parse_store_location,
)
from kinrec.serving.store.id_buckets import compute_id_buckets
from kinrec.serving.store.records import (
    EVENT_SCHEMA,
    LINK_SCHEMA,
    Changes,
    Deletion,
    Event,
    ItemChange,
    Link,
    StoredEvent,
    StoreHead,
    WriteResult,
)
from kinrec.utils.arrays import IntArray

#: Events and items are refused while the served model lacks this many changes, which an update must hold in memory.
MAX_BACKLOG = 5_000_000

Row = Sequence[Any]

_HEAD_COLUMNS = [schema.state.c[name] for name in StoreHead._fields]
_EVENT_COLUMNS = [schema.events.c[name] for name in EVENT_SCHEMA]
_LINK_COLUMNS = [schema.links.c[name] for name in LINK_SCHEMA]
_HASHES: sa.BindParameter[Any] = sa.bindparam("hashes", expanding=True)
_AFTER = sa.bindparam("after", type_=sa.BigInteger)

LOCK_STATE = schema.state.update().values(position=schema.state.c.position).returning(*_HEAD_COLUMNS)
SELECT_HEAD_AND_USER_EVENTS = (
    sa.select(*_HEAD_COLUMNS, *_EVENT_COLUMNS)
    .outerjoin_from(
        schema.state, schema.events, schema.events.c.user_hash.in_(_HASHES) & (schema.events.c.position > _AFTER)
    )
    .order_by(schema.events.c.position.desc())
    .limit(sa.bindparam("limit"))
)
SELECT_USER_LINKS = (
    sa.select(schema.links.c.source, schema.links.c.target)
    .where(
        schema.links.c.source_hash.in_(_HASHES)
        | schema.links.c.target_hash.in_(sa.bindparam("targets", expanding=True)),
        schema.links.c.position > _AFTER,
    )
    .order_by(schema.links.c.position.desc())
    .limit(sa.bindparam("limit"))
)


@dataclass
class _Transaction:
    """A write that holds the lock on the state row."""

    connection: sa.Connection
    head: StoreHead
    received_at: float

    def check_backlog(self, watermark: int) -> None:
        if self.head.position - watermark >= MAX_BACKLOG:
            raise StoreError(
                f"The store has {MAX_BACKLOG:,} changes that are not in the model yet, which is the limit."
            )

    def append_rows(self, table: sa.Table, rows: list[dict[str, Any]], head_field: str = "position") -> None:
        """Insert `rows` at the next positions, and advance `position` and `head_field` of the head."""
        for position, row in enumerate(rows, self.head.position + 1):
            row.update(position=position, received_at=self.received_at)
        if rows:
            insert_rows(self.connection, table, rows)
            self.head = self.head._replace(**dict.fromkeys(("position", head_field), rows[-1]["position"]))


class EventStore:
    """A log of changes in SQLite or PostgreSQL. Threads can share it, and every method can raise StoreError.

    Writers take turns, so a reader that sees a position also sees every earlier one. A write is durable on return.
    """

    def __init__(self, location: StoreLocation) -> None:
        """Open the store at a URL or the path of a SQLite file, and create it unless it exists."""
        self._url = parse_store_location(location)
        self.is_sqlite = self._url.drivername == "sqlite"
        #: Without the password.
        self.location = format_location(self._url)
        with convert_errors(self._url):
            self._write_engine = create_engine(self._url, pool_pre_ping=True)
            self._read_engine = create_engine(self._url, isolation_level="AUTOCOMMIT", pool_reset_on_return=None)
        try:
            self.store_id, self.salt = self._initialize_schema()
        except StoreError:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._write_engine.dispose()
        self._read_engine.dispose()

    def hash_users(self, users: Iterable[str]) -> list[int]:
        """Return the hashes of `Tombstones` with this store's salt, as signed integers."""
        hashes: list[int] = Tombstones(self.salt).hash_ids(users).view(np.int64).tolist()
        return hashes

    def build_tombstones(self, deletions: Collection[Deletion]) -> Tombstones:
        """Return tombstones, with Unix times, that recognize the users of `deletions` among any ids."""
        times = {deletion.user_hash % 2**64: deletion.received_at for deletion in deletions}
        hashes = sorted(times)
        return Tombstones(self.salt, np.array(hashes, np.uint64), np.array([times[key] for key in hashes], float))

    def find_deleted_users(self, user_ids: pl.Series, deletions: Collection[Deletion]) -> IntArray:
        """Return the indices of those text `user_ids` that are the users of `deletions`."""
        indices = np.flatnonzero(np.isin(compute_id_buckets(user_ids), [row.user_bucket for row in deletions]))
        return indices[self.build_tombstones(deletions).contains_ids(user_ids[indices])]

    def add_events(self, events: Sequence[Event], links: Sequence[Link] = (), watermark: int = 0) -> WriteResult:
        """Append `events` and `links` in one transaction.

        An event is left out if its id was stored before, or if its timestamp precedes the deletion of its user. So is
        every link of a deleted user, as in a model. For `watermark`, see `_begin_write`.
        """
        id_hashes = [None if event.id is None else self._hash_event_id(event.id) for event in events]
        user_hashes = self.hash_users(event.user for event in events)
        link_hashes = [self.hash_users(link) for link in links]
        with self._begin_write(watermark) as transaction:
            transaction.check_backlog(watermark)
            connection, deletion_times = transaction.connection, dict[int, float]()
            is_new = _claim_event_ids(connection, id_hashes)
            if transaction.head.deletion_position:
                deletions, all_hashes = schema.deletions.c, set(user_hashes).union(*link_hashes)
                deletion_times = look_up_keys(connection, deletions.user_hash, deletions.received_at, all_hashes)
            event_rows = [
                {**event._asdict(), "user_hash": user_hash}
                for event, user_hash, is_event_new in zip(events, user_hashes, is_new, strict=True)
                if is_event_new
                and (event.timestamp is None or event.timestamp > deletion_times.get(user_hash, -np.inf))
            ]
            link_rows = [
                {**link._asdict(), "source_hash": hashes[0], "target_hash": hashes[1]}
                for link, hashes in zip(links, link_hashes, strict=True)
                if deletion_times.keys().isdisjoint(hashes)
            ]
            transaction.append_rows(schema.events, event_rows)
            transaction.append_rows(schema.links, link_rows, "link_position")
        accepted_count = len(event_rows) + len(link_rows)
        return WriteResult(accepted_count, is_new.count(False), sum(is_new) + len(links) - accepted_count)

    def add_items(self, changes: Sequence[ItemChange], watermark: int = 0) -> None:
        with self._begin_write(watermark) as transaction:
            transaction.check_backlog(watermark)
            transaction.append_rows(schema.items, [change._asdict() for change in changes], "item_position")

    def delete_user(
        self, user: str, user_item_domains: Collection[str] = (), watermark: int = 0, deleted_at: float | None = None
    ) -> None:
        """Remove the events and links of `user`, also as an item of `user_item_domains`, and record the deletion.

        `deleted_at` is the Unix time of a deletion that was made elsewhere. Rows that were received later stay.
        """
        [user_hash], events, links, deletions = self.hash_users([user]), schema.events, schema.links, schema.deletions
        conditions = [
            (events, events.c.user_hash == user_hash),
            (links, (links.c.source_hash == user_hash) | (links.c.target_hash == user_hash)),
        ]
        for table in (events, schema.items) if user_item_domains else ():
            conditions.append((table, (table.c.item == user) & table.c.domain.in_(user_item_domains)))
        with self._begin_write(watermark) as transaction:
            for table, condition in conditions:
                is_earlier = sa.true() if deleted_at is None else table.c.received_at <= deleted_at
                transaction.connection.execute(table.delete().where(condition, is_earlier))
            transaction.connection.execute(deletions.delete().where(deletions.c.user_hash == user_hash))
            transaction.received_at = deleted_at or transaction.received_at
            row = {"user_hash": user_hash, "user_bucket": compute_id_buckets(pl.Series([user])).item()}
            transaction.append_rows(deletions, [row], "deletion_position")
        if self.is_sqlite:  # The write-ahead log still has the deleted rows.
            self._fetch_rows(sa.text("PRAGMA wal_checkpoint(TRUNCATE)"))

    def read_head(self) -> StoreHead:
        return StoreHead(*self._fetch_rows(sa.select(*_HEAD_COLUMNS))[0])

    def read_changes(self, after: int, limit: int | None = None) -> Changes:
        """Return the changes at up to `limit` positions that follow the position `after`."""
        end = max(after, self.read_head().position)
        end = end if limit is None else min(end, after + limit)
        events = self._fetch_range(_EVENT_COLUMNS, after, end)
        links = self._fetch_range(_LINK_COLUMNS, after, end)
        frames = pl.DataFrame(events, EVENT_SCHEMA, orient="row"), pl.DataFrame(links, LINK_SCHEMA, orient="row")
        return Changes(end, *frames, self.read_items(after, end), self.read_deletions(after, end))

    def read_items(self, after: int, end: int) -> list[ItemChange]:
        """Return the item changes after the position `after`, up to and including `end`."""
        columns = [schema.items.c[name] for name in ItemChange._fields]
        return [ItemChange(*row) for row in self._fetch_range(columns, after, end)]

    def read_deletions(self, after: int, end: int) -> list[Deletion]:
        """Return the deletions after the position `after`, up to and including `end`."""
        columns = [schema.deletions.c[name] for name in Deletion._fields]
        return [Deletion(*row) for row in self._fetch_range(columns, after, end)]

    def read_user_events(self, users: Sequence[str], after: int, limit: int) -> tuple[StoreHead, list[StoredEvent]]:
        """Return the head and the last `limit` events of `users` after the position `after`.

        It takes one round trip.
        """
        rows = self._fetch_rows(SELECT_HEAD_AND_USER_EVENTS, hashes=self.hash_users(users), after=after, limit=limit)
        width = len(_HEAD_COLUMNS)
        return StoreHead(*rows[0][:width]), [
            StoredEvent(*row[width:]) for row in reversed(rows) if row[width] is not None
        ]

    def read_user_links(self, users: Sequence[str], after: int, limit: int, undirected: bool) -> list[Link]:
        """Return the last `limit` links after the position `after` from `users`, and if `undirected` also to them."""
        hashes = self.hash_users(users)
        targets = hashes if undirected else []
        rows = self._fetch_rows(SELECT_USER_LINKS, hashes=hashes, targets=targets, after=after, limit=limit)
        return [Link(*row) for row in rows]

    def read_receipt_time(self, after: int) -> float | None:
        """Return the Unix time at which the first event after the position `after` was received, if there is one."""
        position = schema.events.c.position
        rows = self._fetch_rows(
            sa.select(schema.events.c.received_at).where(position > after).order_by(position).limit(1)
        )
        return float(rows[0][0]) if rows else None

    def read_first_receipt_times(self, user_item_domains: Collection[str]) -> pl.DataFrame:
        """Return `user, received_at` of each user's first event or link, also as an item of `user_item_domains`."""
        events, links = schema.events.c, schema.links.c
        rows = sa.union_all(
            *(sa.select(column, column.table.c.received_at) for column in (events.user, links.source, links.target)),
            sa.select(events.item, events.received_at).where(events.domain.in_(user_item_domains)),
        ).subquery()
        first_rows = self._fetch_rows(sa.select(rows.c.user, sa.func.min(rows.c.received_at)).group_by(rows.c.user))
        return pl.DataFrame(list(map(tuple, first_rows)), {"user": pl.String, "received_at": pl.Float64}, orient="row")

    def _initialize_schema(self) -> tuple[str, str]:
        """Return the store's id and salt."""
        with convert_errors(self._url), self._write_engine.begin() as connection:
            schema.create_schema(connection)
            if (version := connection.scalar(sa.select(schema.state.c.schema_version))) != schema.SCHEMA_VERSION:
                raise StoreError(
                    f"The store {self.location} has schema version {version}, but this kinrec reads version "
                    f"{schema.SCHEMA_VERSION}. Upgrade kinrec."
                )
            store_id, salt = connection.execute(sa.select(schema.state.c.store_id, schema.state.c.salt)).one()
            return store_id, salt

    @contextmanager
    def _begin_write(self, watermark: int) -> Iterator[_Transaction]:
        """New positions follow the served model's `watermark`, which a store restored from a backup is behind."""
        with convert_errors(self._url), self._write_engine.begin() as connection:
            head = StoreHead(*connection.execute(LOCK_STATE).one())
            transaction = _Transaction(connection, head._replace(position=max(head.position, watermark)), time.time())
            yield transaction
            connection.execute(schema.state.update(), transaction.head._asdict())

    def _hash_event_id(self, event_id: str) -> str:
        return hashlib.blake2b(f"{self.salt}{event_id}".encode(), digest_size=16).hexdigest()

    def _fetch_range(self, columns: Sequence[sa.ColumnElement[Any]], after: int, end: int) -> list[Row]:
        position = columns[0].table.c.position
        rows = self._fetch_rows(sa.select(*columns).where(position > after, position <= end).order_by(position))
        return list(map(tuple, rows))

    def _fetch_rows(self, statement: sa.Executable, **parameters: Any) -> Sequence[Row]:
        """A pooled connection that the database has closed is replaced. A ping would double the round trips."""
        with convert_errors(self._url):
            try:
                with self._read_engine.connect() as connection:
                    return connection.execute(statement, parameters).all()
            except sa.exc.DBAPIError as error:
                if not error.connection_invalidated:
                    raise
            with self._read_engine.connect() as connection:
                return connection.execute(statement, parameters).all()


def _claim_event_ids(connection: sa.Connection, id_hashes: Sequence[str | None]) -> list[bool]:
    """Record the new ones of `id_hashes`, and return whether each is None, or new and the first of its value."""
    column, new_hashes = schema.event_ids.c.id_hash, set(filter(None, id_hashes))
    new_hashes -= look_up_keys(connection, column, column, new_hashes).keys()
    insert_rows(connection, schema.event_ids, [{"id_hash": id_hash} for id_hash in new_hashes])
    is_new = []
    for id_hash in id_hashes:
        is_new.append(id_hash is None or id_hash in new_hashes)
        new_hashes.discard(id_hash)
    return is_new
