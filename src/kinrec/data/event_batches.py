"""From input tables to classified events, and from those to a log. Load, updates and fresh rows share these steps."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from kinrec.data.blocks import map_row_blocks
from kinrec.data.deduplication import find_repeated_events, find_repeated_files, sum_file_hashes
from kinrec.data.encoded_text import DistinctValues
from kinrec.data.event_columns import (
    EventColumns,
    HashArray,
    Origin,
    concatenate_events,
    get_column,
    hash_ids,
    take_events,
)
from kinrec.data.event_log import EventLog
from kinrec.data.feedback import (
    OPINION_COLUMN,
    QUANTITY_COLUMN,
    REASON_DESCRIPTIONS,
    FeedbackRule,
    Reason,
)
from kinrec.data.ids import get_unique_ids
from kinrec.data.input_tables import DomainTable, InputTables
from kinrec.data.rating_scales import MIN_DISTRIBUTION_SIZE, RatingScale
from kinrec.data.read_options import ReadOptions
from kinrec.data.readers.tables import Table
from kinrec.data.time_scale import TimeScale
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray

#: A domain with fewer ratings takes its scale from all ratings of its tables, which can span several domains.
MIN_SCALE_RATINGS = 100
FIVE_STAR_SCALE = RatingScale(2.5)
REPEATED_EVENTS_NOTE = "events left out because an earlier file or the model has them"
MERGED_EVENTS_NOTE = "positive events merged into a repeated pair, or canceled"


@dataclass(frozen=True)
class EventBatch:
    """The classified events of one table in one domain."""

    domain: str
    user_ids: pl.Series
    item_ids: pl.Series
    #: The optional event columns. `times` is present exactly if the table has a time column.
    columns: EventColumns
    #: The index of each event's file among all input files, with shape (events,).
    files: IntArray
    #: The `users` and `items` columns, once the ids have been looked up.
    indices: EventColumns | None = None

    def __len__(self) -> int:
        return len(self.files)

    def filter(self, event_mask: BoolArray, notes: Counter[str], note: str) -> Self:
        """Return the events of `event_mask`, and add the number of the others to `notes[note]`."""
        if event_mask.all():
            return self
        notes[note] += int((~event_mask).sum())
        ids = self.user_ids.filter(event_mask), self.item_ids.filter(event_mask)
        indices = self.indices and take_events(self.indices, event_mask)
        return type(self)(self.domain, *ids, take_events(self.columns, event_mask), self.files[event_mask], indices)

    def with_indices(self, user_indices: IntArray, item_indices: IntArray) -> Self:
        return replace(self, indices={"users": user_indices, "items": item_indices})


def classify_tables(
    input_tables: InputTables, domain_tables: Mapping[str, Sequence[DomainTable]], log: EventLog, notes: Counter[str]
) -> tuple[list[EventBatch], EventLog]:
    """Classify the rows of `domain_tables` as `log` did its own, and add the non-positive ones to `notes` by reason.

    Returns:
        The batches, and `log` with the event types, rating scales and time scale that it lacked.
    """
    assumed_scales = _get_assumed_scales(log, input_tables.tables, domain_tables)
    rule = replace(log.feedback_rule, rating_scales=log.feedback_rule.rating_scales | assumed_scales)
    rule = _extend_feedback_rule(rule, input_tables.tables, domain_tables)
    time_scale, time_factors = _get_time_factors(log.time_scale, input_tables.tables)
    first_files = np.cumsum([0, *(len(table.files) for table in input_tables.tables)])
    batches = []
    for domain, tables in domain_tables.items():
        for domain_table in tables:
            header, factor = input_tables.tables[index := domain_table.table_index].header, time_factors[index]
            rows = domain_table.rows
            batch = classify_rows(rows, header, domain, rule, input_tables.read_options, notes, int(first_files[index]))
            if factor != 1:
                batch.columns["times"] = batch.columns["times"] * factor
            batches.append(batch)
    scales = {domain: scale for domain, scale in rule.rating_scales.items() if domain not in assumed_scales}
    return batches, replace(log, feedback_rule=replace(rule, rating_scales=scales), time_scale=time_scale)


def classify_rows(
    rows: pl.DataFrame,
    header: Mapping[str, str],
    domain: str,
    rule: FeedbackRule,
    options: ReadOptions,
    notes: Counter[str],
    first_file: int = 0,
) -> EventBatch:
    """Classify the rows of a `DomainTable` by a `rule` that has their event types. `first_file` offsets `file`."""
    columns = _read_feedback_columns(rows, header, rule)
    if columns:
        columns["reasons"] = rule.classify_events(columns, domain, options.min_rating)
        columns.pop("labels", None)
        notes.update(_count_reasons(columns["reasons"], rule.get_threshold(domain), options.min_rating))
    if "timestamp" in rows.columns:
        columns["times"] = _fill_missing(rows["timestamp"], -np.inf)
    if "session" in rows.columns:
        columns["sessions"] = _hash_sessions(rows["session"])
    return EventBatch(
        domain, rows["user"], rows["item"], columns, (rows["file"] + first_file).to_numpy().view(np.int32)
    )


def group_batches(batches: Sequence[EventBatch]) -> dict[str, list[EventBatch]]:
    """Return the non-empty batches by domain name."""
    batches_by_domain = defaultdict(list)
    for batch in filter(len, batches):
        batches_by_domain[batch.domain].append(batch)
    return dict(batches_by_domain)


def drop_repeated_files(
    batches: Sequence[EventBatch], id_hashes: Mapping[int, Sequence[HashArray]], log: EventLog, notes: Counter[str]
) -> tuple[list[EventBatch], EventLog]:
    """Drop the files without a time column that `log` or `batches` has already, and record the others in `log`.

    `id_hashes` has the hashed user and item ids of each batch without times, by its position in `batches`.
    """
    hash_sums = Counter[int]()
    for position, hashes in id_hashes.items():
        batch = batches[position]
        hash_sums.update(sum_file_hashes(batch.domain, hashes, batch.columns, batch.files))
    repeated_files, file_digests = find_repeated_files(hash_sums, log.file_digests)
    if repeated_files:
        batches = [
            batch.filter(~np.isin(batch.files, repeated_files), notes, REPEATED_EVENTS_NOTE) for batch in batches
        ]
    return list(batches), replace(log, file_digests=file_digests)


def append_batches(
    stored: EventColumns, batches: Sequence[EventBatch], default_weight: float, current_time: float, notes: Counter[str]
) -> EventColumns:
    """Return the `stored` events of a domain, followed by the events of `batches` that it does not have yet.

    Args:
        stored: The events in the log, with the indices that `batches` use.
        batches: Batches of the same domain, with their `indices`.
        default_weight: The weight of the events of a table without weights.
        current_time: The latest time in the domain's log. The events of a table without a time column get this time,
            or the latest one of `batches` if that is later.
        notes: Counts the repeated events.
    """
    batch_columns = [batch.columns | (batch.indices or {}) for batch in batches]
    timed = [position for position, columns in enumerate(batch_columns) if "times" in columns]
    if timed:
        masks = find_repeated_events(stored, [batch_columns[i] for i in timed], [batches[i].files for i in timed])
        for position, is_repeated in zip(timed, masks, strict=True):
            current_time = max(current_time, batch_columns[position]["times"].max(initial=-np.inf))
            if is_repeated.any():
                notes[REPEATED_EVENTS_NOTE] += int(is_repeated.sum())
                batch_columns[position] = take_events(batch_columns[position], ~is_repeated)
    for columns in batch_columns:
        if "weights" not in columns and default_weight != 1:
            columns["weights"] = np.full(len(columns["users"]), default_weight)
        if "times" not in columns and current_time > -np.inf:
            columns["times"] = get_column(columns, "times").clip(current_time)
            columns["origins"] = np.full(len(columns["users"]), Origin.UNDATED_TABLE, np.uint8)
    return concatenate_events([stored, *batch_columns])


def _get_assumed_scales(
    log: EventLog, tables: Sequence[Table], domain_tables: Mapping[str, Sequence[DomainTable]]
) -> dict[str, RatingScale]:
    """Return five stars for each fitted domain without a scale whose new ratings are too few to show one.

    Otherwise a single one-star rating would be a constant column. An unnamed column of ones still is.
    """
    scales = {}
    for domain, own_tables in domain_tables.items() if log.domains else ():
        frames = [
            table.rows for table in own_tables if not tables[table.table_index].header.get("rating", "3").isdecimal()
        ]
        if domain not in log.feedback_rule.rating_scales and 0 < sum(map(len, frames)) < MIN_DISTRIBUTION_SIZE:
            ratings = _get_ratings(frames)
            if ((ratings >= 1) & (ratings <= 5)).all() or not ratings.any():
                scales[domain] = FIVE_STAR_SCALE
    return scales


def _extend_feedback_rule(
    rule: FeedbackRule, tables: Sequence[Table], domain_tables: Mapping[str, Sequence[DomainTable]]
) -> FeedbackRule:
    rule = rule.add_types(
        name
        for table in tables
        if "event" in table.header
        for name in get_unique_ids(table.rows["event"])
        if name is not None
    )
    scales = dict(rule.rating_scales)
    pooled_scales: dict[tuple[object, ...], RatingScale] = {}
    for domain, own_tables in domain_tables.items():
        scale = scales.get(domain, RatingScale())
        if scale.threshold is not None or not (
            rated := [table for table in own_tables if "rating" in table.rows.columns]
        ):
            continue
        if len(ratings := _get_ratings([table.rows for table in rated])) >= MIN_SCALE_RATINGS:
            scales[domain] = scale.add_ratings(ratings)
            continue
        if (key := (scale, *(table.table_index for table in rated))) not in pooled_scales:
            pooled_scales[key] = scale.add_ratings(_get_ratings([tables[table.table_index].rows for table in rated]))
        scales[domain] = pooled_scales[key]
    return replace(rule, rating_scales=scales)


def _get_ratings(frames: Sequence[pl.DataFrame]) -> FloatArray:
    ratings = np.concatenate([frame["rating"].to_numpy() for frame in frames])
    return np.asarray(ratings[np.isfinite(ratings)], np.float32)


def _get_time_factors(time_scale: TimeScale | None, tables: Sequence[Table]) -> tuple[TimeScale | None, list[float]]:
    """Return `time_scale`, or else that of the first table with times, and each table's conversion factor to it."""
    factors = [1.0] * len(tables)
    for index, table in enumerate(tables):
        if "timestamp" in table.header and len(times := _drop_missing(table.rows["timestamp"])):
            table_scale = TimeScale.from_table(times, table.time_scale == "unix")
            time_scale = time_scale or table_scale
            factors[index] = time_scale.get_conversion_factor(table_scale, table.location)
    return time_scale, factors


def _read_feedback_columns(rows: pl.DataFrame, header: Mapping[str, str], rule: FeedbackRule) -> EventColumns:
    """Return the columns of `rows` that `FeedbackRule.classify_events` takes. `header` names each role's column."""
    columns: EventColumns = {}
    if "event" in header:
        types = DistinctValues.from_column(rows["event"])
        codes = types.values.cast(pl.Enum(list(rule.type_reasons))).to_physical().cast(pl.Int32).fill_null(-1)
        columns["types"] = types.expand_array(codes.to_numpy().astype(np.min_scalar_type(-1 - len(rule.type_reasons))))
    if "weight" in header:
        is_unit = "event" in header or QUANTITY_COLUMN.search(header["weight"])
        columns["weights"] = _fill_missing(rows["weight"], 1 if is_unit else 0)
    if "rating" in header:
        # In single precision, so that a Float32 3.1 is not below min_rating=3.1.
        columns["ratings"] = _fill_missing(rows["rating"], -np.inf).astype(np.float32)
    if "label" in header:
        labels = rows["label"].to_numpy()
        is_dislike = (labels == 0) & bool(OPINION_COLUMN.search(header["label"]))
        columns["labels"] = np.where(is_dislike, -1, np.nan_to_num(labels))
    return columns


def _hash_sessions(column: pl.Series) -> IntArray:
    """Return the values of `DomainEvents.sessions`."""

    def hash_block(rows: slice) -> IntArray:
        keys = hash_ids(ids := sessions.values[rows]) % np.uint64(2**32 - 1) + np.uint64(1)
        return np.asarray(keys.astype(np.uint32) * ids.is_not_null().to_numpy())

    sessions = DistinctValues.from_column(column)
    return sessions.expand_array(map_row_blocks(hash_block, len(sessions.values)))


def _drop_missing(column: pl.Series) -> FloatArray:
    return (column.drop_nulls() if column.has_nulls() else column).to_numpy()


def _fill_missing(column: pl.Series, default: float) -> FloatArray:
    values = column.to_numpy()
    return np.where(np.isnan(values), default, values) if column.null_count() else values


def _count_reasons(reasons: IntArray, threshold: float | None, min_rating: float | None) -> dict[str, int]:
    counts = np.bincount(reasons[reasons >= Reason.SEEN_TYPE])
    return {
        REASON_DESCRIPTIONS[Reason(int(code))].format(threshold=threshold, min_rating=min_rating): int(counts[code])
        for code in np.flatnonzero(counts)
    }
