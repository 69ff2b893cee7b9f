"""The events and links of one request, merged with those that a fitted model has of the same users."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from kinrec.data.event_batches import EventBatch, append_batches, classify_tables, group_batches
from kinrec.data.event_columns import EventColumns, concatenate_events
from kinrec.data.event_log import DomainEvents, EventLog
from kinrec.data.fitted_data import FittedData
from kinrec.data.ids import UNKNOWN_INDEX, Vocabulary
from kinrec.data.input_tables import InputTables
from kinrec.data.interactions import InteractionMatrices, build_binary_matrix
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix, take_rows

UNKNOWN_ITEMS_NOTE = "rows left out for an item that the model lacks"
UNUSABLE_ITEMS_NOTE = "rows left out for an item without events, which this model cannot use"
#: With ordinal times, the step between undated events, as a fraction of the time from the median event to the latest.
ORDINAL_STEP_FRACTION = 1e-7
#: The session key of a basket. The keys of other sessions are hashes.
BASKET_SESSION = np.uint32(1)


@dataclass(frozen=True)
class FreshInput:
    """What a request knows about its users beyond the model."""

    tables: InputTables | None = None
    undirected: bool = False
    #: Per domain, item indices in chronological order. They are the latest events of each of `basket_user_ids`.
    basket: Sequence[IntArray] | None = None
    #: Text ids. None stands for one anonymous user, whose id is null.
    basket_user_ids: pl.Series | None = None
    #: By domain index, the items that the model can use, with shape (items,). Without an entry, it can use all.
    usable_masks: Mapping[int, BoolArray] = field(default_factory=dict)


@dataclass(frozen=True)
class FreshInteractions:
    users: Vocabulary
    #: One row for each of `users`, with both their fitted and their fresh interactions.
    interactions: InteractionMatrices
    #: The indices in `users` of those with a usable fresh event or link.
    changed_indices: IntArray
    #: The number of rows that were dropped or not positive, by reason.
    notes: dict[str, int]

    @classmethod
    def from_input(cls, fresh: FreshInput, fitted_data: FittedData) -> Self:
        """Merge `fresh` with the fitted interactions of the users that it names."""
        notes, log, batches, link_frames = Counter[str](), fitted_data.interactions.event_log, list[EventBatch](), []
        if tables := fresh.tables:
            fitted_data.check_accepts_links(tables)
            notes.update(tables.notes)
            batches, log = classify_tables(tables, tables.group_by_domain(list(fitted_data.items)), log, notes)
            link_frames = get_directed_links(tables, fresh.undirected)
        user_columns = [*(batch.user_ids for batch in batches), *(links["source"] for links in link_frames)]
        users, fitted_indices, basket_rows = _collect_users(fresh, user_columns, fitted_data.users)
        batches = [_index_batch(batch, users, fitted_data, fresh.usable_masks, notes) for batch in batches]
        basket_columns = _build_basket_columns(fresh, basket_rows, notes)
        interactions = _merge_events(fitted_data, log, fitted_indices, group_batches(batches), basket_columns, notes)
        is_changed = np.zeros(len(users), bool)
        for columns in *(batch.indices or {} for batch in batches), *basket_columns.values():
            is_changed[columns["users"]] = True
        if link_frames:
            graph, source_indices = merge_links(interactions.followees, link_frames, users, fitted_data.users, notes)
            interactions, is_changed[source_indices] = replace(interactions, social_graph=graph), True
        return cls(users, interactions, np.flatnonzero(is_changed), dict(+notes))

    def find_indices(self, user_ids: pl.Series) -> IntArray:
        """Return the index in `users` of each text id, or UNKNOWN_INDEX if that user has nothing fresh."""
        if not len(self.changed_indices):
            return np.full(len(user_ids), UNKNOWN_INDEX)
        indices, is_changed = self.users.find_indices(user_ids), np.zeros(len(self.users), bool)
        is_changed[self.changed_indices] = True
        return np.where(is_changed[indices], indices, UNKNOWN_INDEX)


def get_directed_links(input_tables: InputTables, undirected: bool) -> list[pl.DataFrame]:
    """Return the positive and the negative links as text, in both directions if `undirected`, or [] without a table."""
    frames = [links.cast(pl.String) for links in (input_tables.links, input_tables.negative_links) if links is not None]
    return (
        [pl.concat([links, links.select(source="target", target="source")]) for links in frames]
        if undirected
        else frames
    )


def merge_links(
    graph: SparseMatrix, link_frames: Sequence[pl.DataFrame], rows: Vocabulary, columns: Vocabulary, notes: Counter[str]
) -> tuple[SparseMatrix, IntArray]:
    """Add the positive links of `link_frames`, as from `get_directed_links`, to `graph`, and remove the negative ones.

    `rows` and `columns` are the users along the axes of `graph`. Returns the graph and the rows of the usable links.
    """
    changed_rows = []
    for links, is_positive in zip(link_frames, (True, False), strict=True):
        if links.is_empty():
            continue
        sources, targets = rows.find_indices(links["source"]), columns.find_indices(links["target"])
        is_usable = (sources != UNKNOWN_INDEX) & (targets != UNKNOWN_INDEX)
        edges = build_binary_matrix(sources[is_usable], targets[is_usable], graph.shape)
        graph = csr_array(graph.maximum(edges) if is_positive else graph - graph.multiply(edges))
        notes["links left out for a target that the model lacks"] += int((~is_usable).sum()) * is_positive
        changed_rows.append(sources[is_usable])
    return graph, np.concatenate([np.empty(0, np.int32), *changed_rows])


def _collect_users(
    fresh: FreshInput, id_columns: list[pl.Series], fitted_users: Vocabulary
) -> tuple[Vocabulary, IntArray, IntArray]:
    """Return the users of `id_columns` and of the basket, their fitted indices, and the indices of the basket's."""
    if fresh.basket is not None and fresh.basket_user_ids is None:
        return Vocabulary(fitted_users.text.clear(1), False), np.array([UNKNOWN_INDEX]), np.array([0])
    basket_ids = fitted_users.text.clear() if fresh.basket_user_ids is None else fresh.basket_user_ids
    users = Vocabulary.from_columns([basket_ids, *id_columns])
    return users, fitted_users.find_indices(users.text), users.find_indices(basket_ids)


def _index_batch(
    batch: EventBatch,
    users: Vocabulary,
    fitted_data: FittedData,
    usable_masks: Mapping[int, BoolArray],
    notes: Counter[str],
) -> EventBatch:
    """Return the events of `batch` whose items the model can use, with their indices."""
    items = fitted_data.items[batch.domain].find_indices(batch.item_ids.cast(pl.String))
    batch = batch.with_indices(users.find_indices(batch.user_ids.cast(pl.String)), items)
    batch = batch.filter(items != UNKNOWN_INDEX, notes, UNKNOWN_ITEMS_NOTE)
    usable_mask = usable_masks.get(list(fitted_data.items).index(batch.domain))
    if usable_mask is None:
        return batch
    return batch.filter(usable_mask[items[items != UNKNOWN_INDEX]], notes, UNUSABLE_ITEMS_NOTE)


def _build_basket_columns(fresh: FreshInput, rows: IntArray, notes: Counter[str]) -> dict[int, EventColumns]:
    """Return, by domain index, `users`, `items` and `positions` of the usable items of the basket for each row."""
    basket_columns = {}
    for domain, items in enumerate(fresh.basket or ()):
        if domain in fresh.usable_masks:
            is_usable = fresh.usable_masks[domain][items]
            notes[UNUSABLE_ITEMS_NOTE] += int((~is_usable).sum())
            items = items[is_usable]
        if len(items):
            row_indices, positions = np.indices((len(rows), len(items))).reshape(2, -1)
            basket_columns[domain] = {"users": rows[row_indices], "items": items[positions], "positions": positions}
    return basket_columns


def _merge_events(
    fitted_data: FittedData,
    log: EventLog,
    user_indices: IntArray,
    batches: Mapping[str, Sequence[EventBatch]],
    basket_columns: Mapping[int, EventColumns],
    notes: Counter[str],
) -> InteractionMatrices:
    """Return a row for each of the fitted `user_indices`, with the fresh events, which number users by row."""
    fitted, domains = fitted_data.interactions, []
    for domain, (name, all_events) in enumerate(zip(fitted_data.items, log.domains, strict=True)):
        events = all_events.take_users(user_indices)
        if name in batches or domain in basket_columns:
            columns, weight = events.to_columns(), fitted.median_weights[domain]
            if name in batches:
                current_time = -np.inf if all_events.times is None else np.inf
                columns = append_batches(columns, batches[name], weight, current_time, notes)
            positions = np.empty(0, np.int64)
            if basket := basket_columns.get(domain):
                # A model of format 1 treats a basket as simultaneous events.
                positions = basket["positions"] * (fitted.events is not None)
                columns = concatenate_events([columns, _build_basket_events(basket, all_events, weight)])
            if all_events.times is not None:
                columns["times"] = _assign_current_times(columns, positions, all_events.latest_time, log)
            events = DomainEvents.from_columns(columns, events.user_count, events.item_count, len(events))
        domains.append(events)
    log = replace(log, domains=tuple(domains))
    interactions = InteractionMatrices.from_events(log, None, fitted.timestamps, fitted.attributes)
    if fitted.social_graph is None:
        return replace(interactions, user_indices=user_indices)
    followees, followers = take_rows(fitted.social_graph, user_indices), take_rows(fitted.followers, user_indices)
    return replace(interactions, social_graph=followees, inbound_edges=followers, user_indices=user_indices)


def _build_basket_events(basket: EventColumns, fitted_events: DomainEvents, weight: float) -> EventColumns:
    event_count = len(basket["users"])
    columns = {"users": basket["users"], "items": basket["items"], "weights": np.full(event_count, weight)}
    if fitted_events.times is not None:
        columns["times"] = np.full(event_count, np.inf)
    if fitted_events.sessions is not None:
        columns["sessions"] = np.full(event_count, BASKET_SESSION)
    return columns


def _assign_current_times(
    columns: EventColumns, basket_positions: IntArray, latest_time: float, log: EventLog
) -> FloatArray:
    """Return the times of `columns`, where +inf becomes one step after both `latest_time` and the user's other events.

    The last events are those of `basket_positions`, which follow at a step each. With dates, a step is a second.
    """
    times, users = columns["times"], columns["users"]
    is_undated = times == np.inf
    latest_times = np.full(users.max(initial=0) + 1, latest_time if np.isfinite(latest_time) else 0)
    np.maximum.at(latest_times, users[~is_undated], times[~is_undated])
    step_counts = np.concatenate([np.ones(len(times) - len(basket_positions)), basket_positions + 2])
    steps = np.full(len(latest_times), log.ticks_per_second or 0.0)
    if log.time_scale and not log.ticks_per_second:
        steps = ORDINAL_STEP_FRACTION * np.abs(latest_times - log.time_scale.median_time).clip(1)
    steps = np.maximum(steps, 2 * np.abs(np.spacing(latest_times)))
    return np.where(is_undated, latest_times[users] + step_counts * steps[users], times)
