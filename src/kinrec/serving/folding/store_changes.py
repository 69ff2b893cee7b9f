"""Applying the changes that follow a model's watermark to that model."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import polars as pl

from kinrec.api.deletions import apply_user_tombstones
from kinrec.api.updating import apply_update, supports_new_events
from kinrec.data.event_columns import Origin
from kinrec.data.updates import DataChanges, DatasetUpdate, StoreEvents
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.serving.event_rules import build_input_tables, find_forgotten_rows, get_user_columns
from kinrec.serving.store import Changes, EventStore, build_item_tables
from kinrec.utils.errors import KinrecError

#: Rows are read this many positions at a time, since Python objects take several times the memory of a frame.
READ_BATCH_POSITIONS = 100_000
#: More invalid rows in one fold show that the model does not suit the store. Skipping them would hide that.
MAX_INVALID_ROWS = 100


def generate_folded_models(snapshot: ModelSnapshot, store: EventStore, threads: int) -> Iterator[ModelSnapshot]:
    """Yield `snapshot` with the deletions in `store`, and then with its other changes, each time if there are any.

    Each model is consistent with its watermark, so the first can be used even if the second raises KinrecError.
    """
    watermark, end = snapshot.watermarks.get(store.store_id, 0), store.read_head().position
    changes = _select_usable_rows(snapshot, _read_rows(store, watermark, end))
    # Also those before the watermark, as an update may since have read a deleted user from a table.
    if deletions := store.read_deletions(0, end):
        user_ids = pl.concat(get_user_columns(snapshot, changes.events))
        reduced = apply_user_tombstones(snapshot, store.build_tombstones(deletions), threads, user_ids)
        if reduced is not snapshot:
            yield (snapshot := replace(reduced, identity=reduced.identity.mark_updated()))
    if end > watermark:
        snapshot = snapshot.replace_events()
        if tombstones := snapshot.events.tombstones:
            is_forgotten = find_forgotten_rows(snapshot, tombstones, changes.events)
            changes = replace(changes, events=changes.events.filter(~is_forgotten))
        snapshot = _RowApplier(threads).apply_valid_rows(snapshot, changes)
        watermarks = snapshot.watermarks | {store.store_id: end}
        yield replace(snapshot, identity=snapshot.identity.mark_updated(), watermarks=watermarks)


def _read_rows(store: EventStore, after: int, end: int) -> Changes:
    """Return all in one, because events are matched with those of tables in one pass."""
    starts = range(after, end, READ_BATCH_POSITIONS) or [end]
    batches = [store.read_changes(start, min(READ_BATCH_POSITIONS, end - start)) for start in starts]
    events, links = pl.concat(batch.events for batch in batches), pl.concat(batch.links for batch in batches)
    return Changes(end, events, links, [row for batch in batches for row in batch.items], [])


@dataclass
class _RowApplier:
    threads: int
    invalid_count: int = 0

    def apply_valid_rows(self, snapshot: ModelSnapshot, changes: Changes) -> ModelSnapshot:
        """Bisect `changes` to skip a row that the model refuses. A failure of the scorer is never a row's fault."""
        if not (row_count := len(changes.events) + len(changes.links) + len(changes.items)):
            return snapshot
        try:
            update = DatasetUpdate.from_changes(snapshot.fitted_data, _read_changes(snapshot, changes))
        except KinrecError as error:
            if row_count > 1:
                for rows in slice(row_count // 2), slice(row_count // 2, None):
                    snapshot = self.apply_valid_rows(snapshot, _slice_changes(changes, rows))
                return snapshot
            if (invalid_count := self.invalid_count + 1) > MAX_INVALID_ROWS:
                raise KinrecError(f"The model refuses over {MAX_INVALID_ROWS} stored rows. {error}") from error
            self.invalid_count = invalid_count
            logging.getLogger("kinrec").warning("A stored row is left out of the model. %s", error)
            return snapshot
        return apply_update(snapshot, update, self.threads)


def _select_usable_rows(snapshot: ModelSnapshot, changes: Changes) -> Changes:
    """The other rows stay in the store, for a later model that has their domain or can use them."""
    domains, accepts_events = list(snapshot.items), supports_new_events(snapshot)
    events = changes.events.filter(pl.col("domain").is_in(domains if accepts_events else []))
    links = (
        changes.links if accepts_events and snapshot.interactions.social_graph is not None else changes.links.clear()
    )
    return replace(changes, events=events, links=links, items=[row for row in changes.items if row.domain in domains])


def _slice_changes(changes: Changes, rows: slice) -> Changes:
    """`rows` numbers the events first, then the links, then the item changes."""
    link_start, item_start = len(changes.events), len(changes.events) + len(changes.links)
    start, stop, _ = rows.indices(item_start + len(changes.items))
    events, links, items = (
        slice(max(start - offset, 0), max(stop - offset, 0)) for offset in (0, link_start, item_start)
    )
    return replace(changes, events=changes.events[events], links=changes.links[links], items=changes.items[items])


def _read_changes(snapshot: ModelSnapshot, changes: Changes) -> DataChanges:
    """The store's columns are named by their roles, whatever the tables of the fit called them."""
    fit_options = snapshot.read_options
    keys = pl.col("timestamp").is_null(), pl.col("received_at") <= snapshot.last_import_time
    store_events = [
        StoreEvents(
            build_input_tables(snapshot, {frame["domain"][0]: frame for frame in events.partition_by("domain")}),
            Origin.STAMPED_STORE if is_stamped else Origin.STORE,
            bool(may_be_exported),
        )
        for (is_stamped, may_be_exported), events in changes.events.group_by(keys, maintain_order=True)
    ]
    return DataChanges(
        replace(fit_options, columns={**fit_options.columns, "item": "item", "domain": ""}),
        build_input_tables(snapshot, {}, changes.links.drop("position")) if len(changes.links) else None,
        build_item_tables(changes.items) or None,
        store_events=store_events,
    )
