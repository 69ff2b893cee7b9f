"""The second pass: workers partition their shards' events by ranges of users, and then sort and merge each range."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from kinrec.data.catalogs import CatalogLayout, find_listed_items
from kinrec.data.deduplication import find_repeated_files, sum_file_hashes
from kinrec.data.event_batches import (
    MERGED_EVENTS_NOTE,
    REPEATED_EVENTS_NOTE,
    EventBatch,
    append_batches,
    classify_rows,
)
from kinrec.data.event_columns import NO_EVENTS, EventColumns, hash_ids, take_events
from kinrec.data.event_log import DomainEvents, EventLog
from kinrec.data.feedback import FeedbackRule
from kinrec.data.ids import Vocabulary
from kinrec.data.input_tables import split_by_domain
from kinrec.data.read_options import ReadOptions
from kinrec.data.shards.event_files import EventFiles
from kinrec.data.shards.parquet import Shard, ShardingError, compute_shard_size
from kinrec.data.shards.summaries import ShardedTables
from kinrec.utils.arrays import BoolArray, IntArray


class Piece(NamedTuple):
    """The events of one shard, domain and range of users. `users` count from the start of the range."""

    domain: str
    columns: EventColumns
    files: IntArray


@dataclass
class EventSummary:
    """What the merging of any range must know about the events of all shards."""

    #: By domain, the items with a positive event, and the latest time.
    listed_masks: dict[str, BoolArray] = field(default_factory=dict)
    latest_times: dict[str, float] = field(default_factory=dict)
    #: As from `sum_file_hashes`.
    hash_sums: Counter[int] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)

    def add_summary(self, other: "EventSummary") -> None:
        for domain, is_listed in other.listed_masks.items():
            self.listed_masks[domain] = is_listed | self.listed_masks.get(domain, False)
            self.latest_times[domain] = max(other.latest_times[domain], self.latest_times.get(domain, -np.inf))
        self.hash_sums.update(other.hash_sums)
        self.notes.update(other.notes)


def shuffle_events(
    tables: ShardedTables, users: Vocabulary, item_ids: dict[str, Vocabulary], log: EventLog, notes: Counter[str]
) -> tuple[dict[str, Vocabulary], EventLog]:
    """Return the catalogs, and `log` with the events of `tables` in temporary files. `log` has the feedback rule."""
    workers, summary = tables.workers, EventSummary(notes=notes)
    row_count = sum(shard.row_count for shard in tables.shards)
    range_count = row_count // compute_shard_size(row_count) + 1
    quantiles = np.quantile(users.get_indices(tables.sampled_users), np.arange(1, range_count) / range_count)
    boundaries = np.unique([0, *quantiles.astype(int), len(users)])
    partition = partial(_partition_shard, tables.read_options, log.feedback_rule, users, item_ids, boundaries)
    shard_pieces = []
    for shard_summary, pieces in workers.scatter(partition, tables.shards, len(boundaries) - 1):
        summary.add_summary(shard_summary)
        shard_pieces.append(pieces)

    repeated_files, file_digests = find_repeated_files(summary.hash_sums, log.file_digests)
    layouts = {name: CatalogLayout.from_masks(ids, summary.listed_masks[name]) for name, ids in item_ids.items()}
    merge = partial(_merge_range, layouts, summary.latest_times, repeated_files)
    files = {name: EventFiles() for name in layouts}
    for blocks, range_notes in workers.starmap(merge, zip(np.diff(boundaries).tolist(), *shard_pieces, strict=True)):
        notes.update(range_notes)
        for name in files:
            files[name].append(blocks.pop(name))
    domains = tuple(files[name].map_events(layout) for name, layout in layouts.items())
    for name, events in zip(layouts, domains, strict=True):
        if not events.pairs.matrix.nnz:
            raise ShardingError(f"No event of {name!r} leaves a positive pair.")
    catalogs = {name: layout.catalog for name, layout in layouts.items()}
    return catalogs, replace(log, domains=domains, file_digests=file_digests)


def _partition_shard(
    options: ReadOptions,
    rule: FeedbackRule,
    users: Vocabulary,
    item_ids: dict[str, Vocabulary],
    boundaries: IntArray,
    shard: Shard,
) -> tuple[EventSummary, list[list[Piece]]]:
    """Return a summary, and for each range of users between `boundaries` a piece of each domain."""
    table, summary = shard.read(options), EventSummary()
    pieces: list[list[Piece]] = [[] for _ in boundaries[1:]]
    for domain_table in split_by_domain(table, shard.table_index, shard.name, Counter()):
        batch = classify_rows(domain_table.rows, table.header, domain_table.domain, rule, options, summary.notes)
        domain, items = batch.domain, item_ids[batch.domain]
        columns = batch.columns | {
            "users": users.get_indices(batch.user_ids),
            "items": items.get_indices(batch.item_ids),
        }
        summary.listed_masks[domain] = find_listed_items(columns, len(items))
        summary.latest_times[domain] = columns["times"].max() if "times" in columns else -np.inf
        if "times" not in columns:
            id_hashes = hash_ids(users.ids)[columns["users"]], hash_ids(items.ids)[columns["items"]]
            summary.hash_sums.update(sum_file_hashes(domain, id_hashes, batch.columns, batch.files))
        range_indices = (boundaries.searchsorted(columns["users"], "right") - 1).astype(np.uint16)
        columns["users"] = (columns["users"] - boundaries[range_indices]).astype(np.int32)
        order = np.argsort(range_indices, kind="stable")
        ends = np.bincount(range_indices, minlength=len(pieces)).cumsum()
        for range_pieces, rows in zip(pieces, np.split(order, ends[:-1]), strict=True):
            range_pieces.append(Piece(domain, take_events(columns, rows), batch.files[rows]))
    return summary, pieces


def _merge_range(
    layouts: dict[str, CatalogLayout],
    latest_times: dict[str, float],
    repeated_files: list[int],
    user_count: int,
    *shard_pieces: Sequence[Piece],
) -> tuple[dict[str, DomainEvents], Counter[str]]:
    """Return each domain's events of a range of `user_count` users, with their `pairs` computed, and the notes."""
    batches, notes, blocks = defaultdict(list), Counter[str](), {}
    for domain, columns, files in (piece for pieces in shard_pieces for piece in pieces):
        batch = EventBatch(domain, pl.Series(columns["users"]), pl.Series(columns["items"]), columns, files)
        batches[domain].append(batch.filter(~np.isin(files, repeated_files), notes, REPEATED_EVENTS_NOTE))
    for domain, layout in layouts.items():
        columns = append_batches(NO_EVENTS, batches[domain], 1, latest_times[domain], notes)
        blocks[domain] = layout.build_events(columns, user_count)
        notes[MERGED_EVENTS_NOTE] += blocks[domain].count_merged_events()
    return blocks, notes
