"""Building a `Dataset` from tables."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Unpack, cast

import numpy as np
import polars as pl

from kinrec.data.attribute_checks import check_attribute_ids
from kinrec.data.attribute_updates import AttributeInput
from kinrec.data.catalogs import build_domain
from kinrec.data.dataset import Dataset, Finding
from kinrec.data.event_batches import (
    MERGED_EVENTS_NOTE,
    EventBatch,
    append_batches,
    classify_tables,
    drop_repeated_files,
    group_batches,
)
from kinrec.data.event_columns import NO_EVENTS, build_pair_keys, hash_ids
from kinrec.data.event_log import EventLog
from kinrec.data.feedback import FeedbackRule
from kinrec.data.ids import Vocabulary, get_unique_ids
from kinrec.data.input_tables import InputTables, Tables
from kinrec.data.overlap import check_overlap
from kinrec.data.read_options import LoadOptions, ReadOptions, StoredOptions
from kinrec.data.readers.columns import is_same_name
from kinrec.data.readers.tables import TableInput
from kinrec.data.shards.event_files import add_attribute_ids
from kinrec.data.shards.shuffle import shuffle_events
from kinrec.data.shards.summaries import ShardedTables
from kinrec.data.user_items import find_user_item_domains
from kinrec.utils.arrays import IntArray
from kinrec.utils.errors import KinrecError, build_unknown_name_error
from kinrec.utils.forks import check_fork_safety
from kinrec.utils.workers import Workers

#: Dropping at least this fraction of a table's rows for missing ids is a warning.
MAX_DROPPED_FRACTION = 0.5


def build_dataset(
    tables: Tables, links: TableInput | None, workers: Workers | None = None, **options: Unpack[LoadOptions]
) -> Dataset:
    """As `kinrec.load`, but inconsistent tables give a finding instead of an exception.

    `workers` read the events, or raise ShardingError.
    """
    check_fork_safety()
    items, user_features = options.pop("items", None), options.pop("user_features", None)
    rule = FeedbackRule.from_options(options.pop("event", None), options.pop("seen_event", None))
    read_options = ReadOptions().with_options(**cast(StoredOptions, options))
    input_tables = (
        ShardedTables.from_tables(tables, links, read_options, workers)
        if workers
        else InputTables.read(tables, links, read_options, encodes_text=True)
    )
    _check_options(input_tables)
    data = _index_tables(input_tables, EventLog(feedback_rule=rule))
    data.events.feedback_rule.check_named_types()
    _check_not_empty(data, input_tables)
    matrices = (events.pairs.matrix for events in data.events.domains)
    user_item_domains = find_user_item_domains(data.users, data.items.values(), matrices)
    # Later tables are read with the columns that were chosen by their values, if every table chose the same ones.
    pinned_columns = set.intersection(*(set(table.pinned_columns.items()) for table in input_tables.tables))
    data = replace(
        data,
        events=replace(data.events, user_item_domains=user_item_domains),
        read_options=data.read_options.with_options(columns=dict(sorted(pinned_columns))),
        findings=(*_check_tables(input_tables), *check_overlap(data, input_tables.group_by_domain())),
        table_descriptions=tuple(line for table in input_tables.all_tables for line in table.report.format_lines()),
    )
    attribute_input = AttributeInput.read(items, user_features, data.fitted_data, input_tables.read_options)
    _check_named_columns(input_tables, attribute_input)
    del input_tables  # Frees the rows before new items copy the log.
    return _add_attributes(data, attribute_input, is_mapped=workers is not None) if attribute_input.tables else data


def read_further_tables(tables: Tables, data: Dataset) -> Dataset:
    """Read `tables`, such as test rows, with the options, the feedback rule and the time scale of `data`."""
    input_tables = InputTables.read(tables, None, data.read_options, encodes_text=True)
    return _index_tables(input_tables, EventLog((), data.events.feedback_rule, data.events.time_scale))


def _index_tables(input_tables: InputTables, empty_log: EventLog) -> Dataset:
    """Build the vocabularies, the log and the links. `empty_log` has the rule and time scale to start from."""
    if not input_tables.domain_tables:
        raise KinrecError(f"The tables hold no interactions.{_format_notes(input_tables.notes)}")
    notes, links = input_tables.notes.copy(), input_tables.links
    batches, log = classify_tables(input_tables, input_tables.group_by_domain(), empty_log, notes)
    active_users = Vocabulary.from_columns([batch.user_ids for batch in batches])
    users = active_users if links is None else Vocabulary.from_columns([active_users.ids, *links.get_columns()])
    item_ids = {
        name: Vocabulary.from_columns([batch.item_ids for batch in domain_batches])
        for name, domain_batches in group_batches(batches).items()
    }
    if isinstance(input_tables, ShardedTables):
        notes = input_tables.notes.copy()  # Without the counts of the stand-in rows.
        items, log = shuffle_events(input_tables, users, item_ids, log, notes)
    else:
        items, log = _build_domains(batches, users, item_ids, log, notes)
    if links is not None:
        notes["users known only from links"] += len(users) - len(active_users)
        links = _index_links(links, users, input_tables.read_options.undirected, notes)
    return Dataset(users, items, log, links, dict(+notes), input_tables.read_options)


def _build_domains(
    batches: list[EventBatch], users: Vocabulary, item_ids: dict[str, Vocabulary], log: EventLog, notes: Counter[str]
) -> tuple[dict[str, Vocabulary], EventLog]:
    """Return the catalogs, and `log` with the events of `batches`."""
    user_hashes, id_hashes = None, {}
    for position, batch in enumerate(batches):
        user_indices, item_indices = (
            users.get_indices(batch.user_ids),
            item_ids[batch.domain].get_indices(batch.item_ids),
        )
        batches[position] = batch.with_indices(user_indices, item_indices)
        if "times" not in batch.columns:
            # Hashing each distinct id once is faster than hashing the id columns.
            user_hashes = hash_ids(users.ids) if user_hashes is None else user_hashes
            id_hashes[position] = user_hashes[user_indices], hash_ids(item_ids[batch.domain].ids)[item_indices]
    batches, log = drop_repeated_files(batches, id_hashes, log, notes)
    items, domains = {}, []
    for name, domain_batches in group_batches(batches).items():
        columns = append_batches(NO_EVENTS, domain_batches, 1, -np.inf, notes)
        items[name], events = build_domain(columns, item_ids[name], len(users))
        domains.append(events)
        notes[MERGED_EVENTS_NOTE] += events.count_merged_events()
    return items, replace(log, domains=tuple(domains))


def _add_attributes(data: Dataset, attribute_input: AttributeInput, is_mapped: bool) -> Dataset:
    fitted_data = add_attribute_ids(data.fitted_data, attribute_input) if is_mapped else data.fitted_data
    extended = attribute_input.extend_data(fitted_data)
    links = data.links
    if links is not None:
        new_indices = extended.users.get_old_indices(data.users)
        links = pl.DataFrame({endpoint.name: new_indices[endpoint.to_numpy()] for endpoint in links})
    return replace(
        data,
        users=extended.users,
        items=extended.items,
        events=extended.interactions.event_log,
        links=links,
        attributes=extended.interactions.attributes,
        notes=dict(Counter(data.notes) + attribute_input.notes),
        findings=(*data.findings, *check_attribute_ids(data.fitted_data, attribute_input)),
    )


def _check_named_columns(input_tables: InputTables, attribute_input: AttributeInput) -> None:
    """Raise KinrecError if an option names a column that no table has."""
    options = input_tables.read_options
    names = list(dict.fromkeys(name for rows in attribute_input.tables for name in rows.inferred_types))
    for name in options.attribute:
        if not any(is_same_name(name, other) for other in names):
            raise build_unknown_name_error("attribute column, as in --attribute,", name, names)
    input_tables.check_columns_exist(options.columns, [*names, *(rows.id_column for rows in attribute_input.tables)])


def _check_options(input_tables: InputTables) -> None:
    options, link_table = input_tables.read_options, input_tables.link_table
    if options.min_rating is not None and not any("rating" in table.header for table in input_tables.tables):
        raise KinrecError("min_rating is set, but no table has a rating column. Name it with --column rating=NAME.")
    if options.undirected and link_table is None:
        raise KinrecError("--undirected applies to links, but none are given. Give them with --links.")
    if link_table and input_tables.links is not None and input_tables.links.is_empty():
        raise KinrecError(f"{link_table.location} holds no link between two users.{_format_notes(input_tables.notes)}")


def _check_not_empty(data: Dataset, input_tables: InputTables) -> None:
    """Raise KinrecError, with the cause, if a domain has no positive pair."""
    for name, domain in data.domains.items():
        if not domain.events.pairs.matrix.nnz:
            classify_tables(
                input_tables, {name: input_tables.group_by_domain()[name]}, data.events, notes := Counter[str]()
            )
            raise KinrecError(
                f"The tables hold no interactions in {name!r}: none of its {len(domain.events):,} events leaves a "
                f"positive pair.{_format_notes(notes)} If a column is not feedback, ignore it with --column ROLE=."
            )


def _format_notes(notes: Counter[str]) -> str:
    return "".join(f" {note.capitalize()}: {count:,}." for note, count in (+notes).items())


def _check_tables(input_tables: InputTables) -> Iterator[Finding]:
    """Yield the readers' warnings, and one for each table that loses most of its rows to missing ids."""
    for table, counts in zip(input_tables.all_tables, input_tables.count_missing_ids(), strict=True):
        yield from (Finding("warning", text) for text in table.report.warnings)
        if 0 < (dropped_count := counts["incomplete_rows"]) >= MAX_DROPPED_FRACTION * counts["rows"]:
            role = max(table.header, key=counts.__getitem__)
            yield Finding(
                "warning",
                f"{table.location}: {dropped_count:,} of {counts['rows']:,} rows are left out for a missing id, "
                f"mostly in the column {table.header[role]!r}. "
                f"If another column is the {role}, name it with --column {role}=NAME.",
            )


def _index_links(links: pl.DataFrame, users: Vocabulary, undirected: bool, notes: Counter[str]) -> pl.DataFrame:
    """Return the distinct links as sorted user indices."""

    def sort_distinct(keys: IntArray) -> IntArray:
        keys = np.sort(keys)
        return np.asarray(keys[np.append(True, keys[1:] != keys[:-1])])

    sources, targets = (users.get_indices(endpoint) for endpoint in links)
    keys = sort_distinct(build_pair_keys(sources, targets))
    directed_count = len(keys)
    if undirected:
        keys = sort_distinct(np.append(keys, build_pair_keys(targets, sources)))
    edges = pl.DataFrame({"source": (keys >> 32).astype(np.int32), "target": keys.astype(np.int32)})
    notes["repeated links merged"] += len(links) - directed_count
    notes["links added in the other direction"] += len(edges) - directed_count
    notes["users who follow nobody"] += len(users) - len(get_unique_ids(edges["source"]))
    return edges
