"""The data of a model after an update, which adds events, links and attributes, and removes users and items."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from kinrec.data.attribute_updates import AttributeInput
from kinrec.data.catalogs import build_domain, reindex_items
from kinrec.data.event_batches import (
    EventBatch,
    classify_tables,
    drop_repeated_files,
    group_batches,
)
from kinrec.data.event_columns import EventColumns, Origin, hash_ids
from kinrec.data.event_log import EventLog
from kinrec.data.event_merging import MATCHED_EVENTS_NOTE, MAY_BE_EXPORTED_COLUMN, EventMerger
from kinrec.data.fitted_data import FittedData
from kinrec.data.forgetting import drop_forgotten_events, drop_forgotten_links, forget_items, forget_users
from kinrec.data.fresh_interactions import get_directed_links, merge_links
from kinrec.data.ids import UNKNOWN_INDEX, Vocabulary
from kinrec.data.input_tables import InputTables, Tables
from kinrec.data.interactions import SOCIAL_GRAPH_INDEX, InteractionMatrices, reindex_matrix
from kinrec.data.read_options import ReadOptions
from kinrec.utils.arrays import FloatArray, IntArray, SparseMatrix

UNUSED_TIMES_NOTE = "events whose times are stored but not used, because the model was fitted without times"


@dataclass(frozen=True)
class StoreEvents:
    """Events from a server's store, from which those that precede a deletion have been removed."""

    tables: InputTables
    #: `Origin.STORE` or `Origin.STAMPED_STORE`.
    origin: Origin
    #: Whether they were received before the model's tables were read, which may hold them with other times.
    may_be_exported: bool


@dataclass(frozen=True)
class DataChanges:
    """The input of an update. Each part is optional."""

    read_options: ReadOptions
    tables: InputTables | None = None
    #: Unparsed, because an item's domain may follow from the events in `tables`.
    items: Tables | None = None
    user_features: Tables | None = None
    #: Text ids.
    forgotten_users: pl.Series | None = None
    #: `item` and optionally `domain`, as text.
    forgotten_items: pl.DataFrame | None = None
    store_events: Sequence[StoreEvents] = ()
    #: Events that were taken from this model's log.
    restored_events: Sequence[EventBatch] = ()


@dataclass(frozen=True)
class DatasetUpdate:
    """Vocabularies stay sorted, so adding or removing an id changes the indices of others."""

    fitted_data: FittedData
    #: The interactions before the update, with the new indices.
    before: InteractionMatrices
    #: The old index, or UNKNOWN_INDEX, of each item of each domain, and last of each user.
    old_indices: tuple[IntArray, ...]
    #: The old length of each of those vocabularies.
    old_sizes: tuple[int, ...]
    #: The number of things that were added, dropped and forgotten, by description.
    counts: dict[str, int]
    #: False if the update changes only attributes, and adds only ids without events. No parameter should move then.
    has_new_events: bool = True

    @classmethod
    def from_changes(cls, old_data: FittedData, changes: DataChanges) -> Self:
        """Add the events, links and attributes of `changes`, and then remove its users and items, new rows included."""
        new_data, counts = old_data, Counter[str]()
        if changes.tables:
            new_data = _add_tables(new_data, changes.tables, changes.read_options.undirected, counts)
        if changes.store_events:
            new_data = _add_store_events(new_data, changes.store_events, counts)
        if changes.restored_events:
            log = new_data.interactions.event_log
            new_data = _add_events(new_data, log, changes.restored_events, EventMerger.restore_events, counts)
        attribute_input = AttributeInput.read(changes.items, changes.user_features, new_data, changes.read_options)
        if attribute_input.tables:
            new_data = _add_attributes(new_data, attribute_input, counts)
        counts.update(attribute_input.notes)
        differences = new_data.count_contents()
        differences.subtract(old_data.count_contents())
        sizes = {f"{kind} {'added' if count > 0 else 'removed'}": abs(count) for kind, count in differences.items()}
        counts = Counter(sizes | counts)
        if changes.forgotten_users is not None and len(changes.forgotten_users):
            new_data = forget_users(new_data, changes.forgotten_users, counts)
        if changes.forgotten_items is not None:
            new_data = forget_items(new_data, changes.forgotten_items, counts)
        old, new, old_indices = (
            old_data.interactions,
            new_data.interactions,
            old_data.get_old_indices(new_data.vocabularies),
        )
        before = old.remap_indices(old_indices)
        has_new_events = (
            len(new.event_log) != len(old.event_log)
            or counts["interactions forgotten"] + counts["links forgotten"] + counts[MATCHED_EVENTS_NOTE] > 0
            or (new.followees - before.followees).nnz > 0
        )
        return cls(new_data, before, old_indices, tuple(map(len, old_data.vocabularies)), dict(+counts), has_new_events)

    @property
    def after(self) -> InteractionMatrices:
        return self.fitted_data.interactions

    @property
    def has_changes(self) -> bool:
        """False if the model had all of the input already, and nothing to forget."""
        is_reindexed = any(
            not np.array_equal(indices, np.arange(size))
            for indices, size in zip(self.old_indices, self.old_sizes, strict=True)
        )
        return self.has_new_events or is_reindexed or self.before.attributes != self.after.attributes

    def reindex_table(self, table: FloatArray, relation: int = SOCIAL_GRAPH_INDEX) -> FloatArray:
        """Reorder `table`, which has a row per old item of the domain `relation` or per old user. New ids get zeros."""
        old_indices = self.old_indices[relation]
        reindexed_table = table.take(old_indices, axis=0)
        reindexed_table[old_indices == UNKNOWN_INDEX] = 0
        return reindexed_table

    def reindex_item_matrices(self, matrices: Sequence[SparseMatrix]) -> tuple[SparseMatrix, ...]:
        """Reorder the rows and columns of each domain's (items, items) matrix. New items have no entries."""
        pairs = zip(matrices, self.old_indices, strict=False)
        return tuple(reindex_matrix(matrix, old_indices, old_indices)[0] for matrix, old_indices in pairs)


def _find_indices(vocabulary: Vocabulary, ids: pl.Series) -> IntArray:
    """As `Vocabulary.find_indices`, but faster for many ids."""
    indices = vocabulary.get_indices(ids)
    return vocabulary.find_indices(ids.cast(pl.String)) if (indices == UNKNOWN_INDEX).any() else indices


def _add_tables(old_data: FittedData, input_tables: InputTables, undirected: bool, notes: Counter[str]) -> FittedData:
    old_data.check_accepts_links(input_tables)
    notes.update(input_tables.notes)
    batches, log = classify_tables(
        input_tables, input_tables.group_by_domain(list(old_data.items)), old_data.interactions.event_log, notes
    )
    id_hashes = {
        position: (hash_ids(batch.user_ids), hash_ids(batch.item_ids))
        for position, batch in enumerate(batches)
        if "times" not in batch.columns
    }
    # Files are recognized before tombstones apply, so that a deletion does not make a repeated file look new.
    batches, log = drop_repeated_files(batches, id_hashes, log, notes)
    link_frames = get_directed_links(input_tables, undirected)
    user_item_names = {list(old_data.items)[index] for index in log.user_item_domains}
    batches = [drop_forgotten_events(batch, log, batch.domain in user_item_names, notes) for batch in batches]
    if log.tombstones:
        link_frames[:1] = [drop_forgotten_links(links, log.tombstones, notes) for links in link_frames[:1]]
    link_endpoints = link_frames[0].get_columns() if link_frames else []
    new_data = _add_events(old_data, log, batches, EventMerger.merge_table_events, notes, link_endpoints)
    if link_frames:
        graph = merge_links(new_data.interactions.followees, link_frames, new_data.users, new_data.users, notes)[0]
        new_data = new_data.replace_graph(graph)
    new_data.check_not_empty("these events cancel all of it")
    return new_data


def _add_store_events(old_data: FittedData, groups: Sequence[StoreEvents], notes: Counter[str]) -> FittedData:
    log, batches = old_data.interactions.event_log, []
    for group in groups:
        group_events, log = classify_tables(
            group.tables, group.tables.group_by_domain(list(old_data.items)), log, notes
        )
        for batch in group_events:
            columns = {
                "origins": np.full(len(batch), group.origin, np.uint8),
                MAY_BE_EXPORTED_COLUMN: np.full(len(batch), group.may_be_exported),
            }
            batch = replace(batch, columns=batch.columns | columns)
            batches.append(drop_forgotten_events(batch, replace(log, tombstones=None), False, notes))
    new_data = _add_events(old_data, log, batches, EventMerger.merge_store_events, notes)
    new_data.check_not_empty("these events cancel all of it")
    return new_data


def _add_events(
    old_data: FittedData,
    log: EventLog,
    batches: Sequence[EventBatch],
    merge_events: Callable[[EventMerger, Sequence[EventBatch]], tuple[EventColumns, int]],
    notes: Counter[str],
    other_user_ids: Sequence[pl.Series] = (),
) -> FittedData:
    """Return the data of `log`, which has the events of `old_data`, with `batches` and `other_user_ids` added."""
    old, users = old_data.interactions, old_data.users.extend([*(batch.user_ids for batch in batches), *other_user_ids])
    old_user_indices, batches_by_domain = old_data.users.get_old_indices(users), group_batches(batches)
    items, domains = dict(old_data.items), [events.take_users(old_user_indices) for events in log.domains]
    for index, name in enumerate(old_data.items):
        if not (new_batches := batches_by_domain.get(name)):
            continue
        item_ids, old_events = reindex_items(items[name], domains[index], [batch.item_ids for batch in new_batches])
        new_batches = [
            batch.with_indices(_find_indices(users, batch.user_ids), _find_indices(item_ids, batch.item_ids))
            for batch in new_batches
        ]
        merger = EventMerger(
            old_events, log.ticks_per_second, old.median_weights[index], domains[index].latest_time, notes
        )
        columns, old_count = merge_events(merger, new_batches)
        listed_ids = old_data.get_described_items(index)
        items[name], domains[index] = build_domain(columns, item_ids, len(users), old_count, listed_ids)
        if index not in old.timestamps:
            notes[UNUSED_TIMES_NOTE] += sum(
                int(np.isfinite(batch.columns.get("times", ())).sum()) for batch in new_batches
            )
    return old_data.replace_events(users, items, replace(log, domains=tuple(domains)))


def _add_attributes(old_data: FittedData, attribute_input: AttributeInput, counts: Counter[str]) -> FittedData:
    counts["rows of item attributes"] += sum(
        len(rows.ids) for tables in attribute_input.items.values() for rows in tables
    )
    counts["rows of user features"] += sum(len(rows.ids) for rows in attribute_input.users)
    return attribute_input.extend_data(old_data)
