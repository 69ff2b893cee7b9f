"""The first pass: workers summarize their shards, and the caller merges the summaries into small stand-in tables."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from kinrec.data.input_tables import DomainTable, InputTables, Tables, count_missing_ids, split_by_domain
from kinrec.data.overlap import MAX_DIAGNOSED_TABLES
from kinrec.data.read_options import ReadOptions
from kinrec.data.readers.binary import ROW_BYTES
from kinrec.data.readers.tables import Table, TableInput
from kinrec.data.shards.parquet import Shard, ShardingError, plan_shards
from kinrec.data.time_scale import get_median_stride
from kinrec.utils.errors import KinrecError
from kinrec.utils.limits import MAX_DOMAINS, check_limit, get_available_memory
from kinrec.utils.workers import Workers

#: A summary has at most this many combinations of a domain, an event type and a rating.
MAX_GROUPS = 2**16
#: The counts of a domain's ratings are scaled down to this total.
MAX_RATINGS = 2**20
#: The user of every nth row is sampled, to balance the ranges of users.
USER_STRIDE = 2**10
#: A table with invalid rows is read again by the caller if this multiple of its minimum size fits in memory.
MEMORY_MARGIN = 2


@dataclass(frozen=True)
class ShardSummary:
    #: Its rows are one for each distinct domain, event type and rating, with their `count`.
    table: Table
    #: By domain, `user, item` of enough rows to hold every distinct id.
    id_rows: dict[str, pl.DataFrame]
    #: The rows of the table that its median time is taken from.
    time_rows: pl.DataFrame
    sampled_users: list[pl.Series]
    missing_counts: Counter[str]
    notes: Counter[str]

    @classmethod
    def from_shard(cls, options: ReadOptions, shard: Shard) -> Self:
        table, notes = shard.read(options), Counter[str]()
        domain_tables = split_by_domain(table, shard.table_index, shard.name, notes)
        groups = _group_rows(
            table.rows.drop("timestamp", "session", strict=False).with_columns(count=pl.lit(1, pl.Int64))
        )
        if len(groups) > MAX_GROUPS:
            raise ShardingError(f"{table.location} has over {MAX_GROUPS:,} distinct ratings or event types.")
        return cls(
            replace(table, rows=_decode_text(groups)),
            {part.domain: _decode_text(_cover_ids(part.rows.select("user", "item"))) for part in domain_tables},
            _sample_times(table.rows, shard),
            [part.rows["user"].gather_every(USER_STRIDE).cast(pl.String) for part in domain_tables],
            count_missing_ids(table),
            notes,
        )


@dataclass(frozen=True)
class ShardedTables(InputTables):
    """Tables with the ids, event types, rating distributions and time scale of the real ones, but few of their rows."""

    workers: Workers
    shards: list[Shard]
    sampled_users: pl.Series
    missing_counts: list[Counter[str]]

    @classmethod
    def from_tables(cls, tables: Tables, links: TableInput | None, options: ReadOptions, workers: Workers) -> Self:
        """Raise ShardingError if the calling process must read `tables`."""
        shards = plan_shards(tables)
        try:
            summaries, id_rows = _summarize_shards(shards, options, workers)
        except KinrecError as error:
            # Only whole columns give every message, and a date that is ambiguous in a shard may not be in its table.
            fits = MEMORY_MARGIN * ROW_BYTES * sum(shard.row_count for shard in shards) < get_available_memory()
            raise ShardingError(str(error)) if fits else error from None
        names = {shard.table_index: shard.name for shard in shards}
        summary_tables, domain_tables, rating_counts = [], list[DomainTable](), Counter[str]()
        for index, own_summaries in enumerate(summaries):
            summary_tables.append(table := _merge_tables(own_summaries))
            for part in split_by_domain(table, index, names[index], Counter()):
                rating_counts[part.domain] += _count_ratings(part.rows)
                domain_tables.append(part)
        check_limit(len(rating_counts), MAX_DOMAINS, "The tables", "domains")
        for position, part in enumerate(domain_tables):
            rows = [_repeat_ratings(part.rows, rating_counts[part.domain]), *id_rows[part.table_index, part.domain]]
            domain_tables[position] = replace(
                part, rows=_concatenate_frames(rows).with_columns(pl.col("file").fill_null(0))
            )
        for index, (table, own_summaries) in enumerate(zip(summary_tables, summaries, strict=True)):
            rows = [_repeat_ratings(table.rows, rating_counts.total()), *(part.time_rows for part in own_summaries)]
            summary_tables[index] = replace(table, rows=_concatenate_frames(rows))
        link_input = InputTables.read([], links, options, encodes_text=True)
        all_summaries = [summary for own_summaries in summaries for summary in own_summaries]
        notes = sum((summary.notes for summary in all_summaries), Counter[str]()) + link_input.notes
        return cls(
            **vars(replace(link_input, tables=summary_tables, domain_tables=domain_tables, notes=notes)),
            workers=workers,
            shards=shards,
            sampled_users=pl.concat(
                [pl.Series(dtype=pl.String), *(users for summary in all_summaries for users in summary.sampled_users)]
            ),
            missing_counts=[sum((part.missing_counts for part in parts), Counter[str]()) for parts in summaries],
        )

    def count_missing_ids(self) -> list[Counter[str]]:
        return [*self.missing_counts, *super().count_missing_ids()[len(self.tables) :]]


def _summarize_shards(
    shards: Sequence[Shard], options: ReadOptions, workers: Workers
) -> tuple[list[list[ShardSummary]], dict[tuple[int, str], list[pl.DataFrame]]]:
    """Return each table's summaries without their `id_rows`, and those by table index and domain.

    The tables of a domain whose overlap is not diagnosed pool their ids, so that memory grows only with the ids.
    """
    summaries: list[list[ShardSummary]] = [[] for _ in range(shards[-1].table_index + 1)]
    id_rows, table_indices = defaultdict[tuple[int, str], list[pl.DataFrame]](list), defaultdict[str, list[int]](list)
    for shard, summary in zip(shards, workers.map(partial(ShardSummary.from_shard, options), shards), strict=True):
        summaries[shard.table_index].append(replace(summary, id_rows={}))
        for domain, rows in summary.id_rows.items():
            if shard.table_index not in (indices := table_indices[domain]) and len(indices) <= MAX_DIAGNOSED_TABLES:
                indices.append(shard.table_index)
            (frames := id_rows[indices[-1], domain]).append(rows)
            if sum(map(len, frames)) >= 2 * len(frames[0]):
                frames[:] = [_cover_ids(_concatenate_frames(frames))]
    return summaries, id_rows


def _sample_times(rows: pl.DataFrame, shard: Shard) -> pl.DataFrame:
    """The sample has a time if `rows` have any."""
    if "timestamp" not in rows.columns:
        return pl.DataFrame()
    times, stride = rows.select("timestamp"), get_median_stride(shard.table_row_count)
    sample = times.gather_every(stride, -shard.offset % stride).drop_nulls()
    return sample if len(sample) else times.drop_nulls().head(1)


def _merge_tables(summaries: Sequence[ShardSummary]) -> Table:
    table, time_scales = summaries[0].table, {summary.table.time_scale for summary in summaries} - {None}
    if len(time_scales) > 1:
        raise ShardingError(f"The times of {table.location} have several formats.")
    rows = _group_rows(_concatenate_frames([summary.table.rows for summary in summaries]))
    return replace(table, rows=rows, time_scale=next(iter(time_scales), None))


def _group_rows(rows: pl.DataFrame) -> pl.DataFrame:
    is_complete = pl.all_horizontal(pl.col("user", "item").is_not_null()).alias("is_complete")
    groups = rows.group_by(pl.col("^(domain|event|rating)$"), is_complete, maintain_order=True)
    return groups.agg(pl.exclude("count").first(), pl.col("count").sum()).drop("is_complete")


def _cover_ids(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.filter(pl.col("user").is_first_distinct() | pl.col("item").is_first_distinct())


def _count_ratings(groups: pl.DataFrame) -> int:
    return int(groups.drop_nulls("rating")["count"].sum()) if "rating" in groups.columns else 0


def _repeat_ratings(groups: pl.DataFrame, total_count: int) -> pl.DataFrame:
    """Repeat each row with a rating by its count, scaled down if `total_count` ratings would be too many."""
    if "rating" not in groups.columns:
        return groups
    counts = np.ceil(groups["count"].to_numpy() / max(total_count / MAX_RATINGS, 1)).astype(int)
    return groups[np.repeat(np.arange(len(groups)), np.where(groups["rating"].is_null(), 1, counts))]


def _concatenate_frames(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """A column that has integers in one frame and text in another becomes text."""
    return pl.concat(frames, how="diagonal_relaxed")


def _decode_text(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(pl.selectors.categorical().cast(pl.String))
