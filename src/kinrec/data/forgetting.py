"""Removing users and items from a model's data, and keeping them out of later updates."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from kinrec.data.catalogs import build_domain, reindex_items
from kinrec.data.event_batches import EventBatch
from kinrec.data.event_log import DomainEvents, EventLog, get_all_item_ids
from kinrec.data.fitted_data import FittedData
from kinrec.data.ids import UNKNOWN_INDEX, Vocabulary
from kinrec.data.interactions import reindex_matrix
from kinrec.data.tombstones import Tombstones
from kinrec.utils.arrays import BoolArray, count_column_entries, count_row_entries
from kinrec.utils.errors import KinrecError, build_unknown_name_error

UNKNOWN_USERS_NOTE = "users to forget that the model lacks"
UNKNOWN_ITEMS_NOTE = "items to forget that the model lacks"


def forget_users(old_data: FittedData, user_ids: pl.Series, counts: Counter[str]) -> FittedData:
    """Also remove the items and users that are known only through `user_ids`, since they would identify them."""
    old, log = old_data.interactions, old_data.interactions.event_log
    tombstones, user_indices = log.tombstones or Tombstones(), old_data.users.find_indices(user_ids)
    is_new_id = ~tombstones.contains_ids(user_ids.filter(user_indices == UNKNOWN_INDEX))
    counts.update({UNKNOWN_USERS_NOTE: int(is_new_id.sum()), "users already forgotten": int((~is_new_id).sum())})
    log = replace(log, tombstones=tombstones.add_ids(user_ids, _get_deletion_time(log)))

    forgotten_indices = np.unique(user_indices[user_indices != UNKNOWN_INDEX])
    remaining_indices = np.arange(old.user_count)
    remaining_indices[forgotten_indices] = UNKNOWN_INDEX
    graph = reindex_matrix(old.followees, remaining_indices, remaining_indices)[0]
    domains = list(log.take_users(remaining_indices).domains)
    own_items = dict.fromkeys(log.user_item_domains, user_ids)
    for index, item_ids in own_items.items():
        domains[index] = _drop_items(old_data.vocabularies[index], domains[index], item_ids)
    is_used = (
        count_row_entries(graph) + count_column_entries(graph) + sum(np.diff(events.indptr) for events in domains) > 0
    )
    if old.attributes.users:
        is_used |= old.attributes.users.has_row & (remaining_indices != UNKNOWN_INDEX)
    users, used_indices = replace(old_data.users, text=old_data.users.text.filter(is_used)), np.flatnonzero(is_used)
    log = replace(log, domains=tuple(events.take_users(used_indices) for events in domains))
    new_data = _rebuild_catalogs(old_data, users, log, own_items)
    new_data.check_not_empty("only these users have any")
    removed = old_data.count_contents() - new_data.count_contents()
    counts["users forgotten"] += len(forgotten_indices)
    counts["interactions forgotten"] += removed["interactions"]
    counts["links forgotten"] += removed["links"]
    counts["items that only they had"] += removed["items"]
    counts["users known only from links with them"] += removed["users"] - len(forgotten_indices)
    return new_data


def forget_items(old_data: FittedData, rows: pl.DataFrame, counts: Counter[str]) -> FittedData:
    """Remove the events and attributes of `rows`, which has `item` and optionally `domain`. Their users remain."""
    log, item_ids = old_data.interactions.event_log, _group_items(old_data, rows, counts)
    domains, tombstones, removed_ids = list(log.domains), dict(log.item_tombstones), {}
    for index, (name, catalog) in enumerate(old_data.items.items()):
        if len(ids := item_ids[name]):
            domains[index], removed_ids[index] = _drop_items(catalog, domains[index], ids), ids
            tombstones[name] = tombstones.get(name, Tombstones()).add_ids(ids, np.inf)
    log = replace(log, domains=tuple(domains), item_tombstones=tombstones)
    new_data = _rebuild_catalogs(old_data, old_data.users, log, removed_ids)
    new_data.check_not_empty("all its interactions are with these items")
    counts["interactions forgotten"] += (old_data.count_contents() - new_data.count_contents())["interactions"]
    return new_data


def drop_forgotten_events(batch: EventBatch, log: EventLog, are_items_users: bool, notes: Counter[str]) -> EventBatch:
    """Drop the events of forgotten items, and those of forgotten users unless their time is after the deletion."""
    if item_tombstones := log.item_tombstones.get(batch.domain):
        is_allowed = ~item_tombstones.contains_ids(batch.item_ids)
        batch = batch.filter(is_allowed, notes, "rows left out because their item was forgotten")
    if log.tombstones is None:
        return batch
    is_forgotten = find_forgotten_events(batch, log.tombstones, log.ticks_per_second, are_items_users)
    return batch.filter(~is_forgotten, notes, "rows left out because their user was forgotten")


def find_forgotten_events(
    batch: EventBatch, tombstones: Tombstones, ticks_per_second: float | None, are_items_users: bool
) -> BoolArray:
    """Return the mask of the events of the users of `tombstones` that have no calendar time after the deletion."""
    times = batch.columns.get("times", -np.inf) / ticks_per_second if ticks_per_second else -np.inf
    return tombstones.find_forgotten_events(times, batch.user_ids, *([batch.item_ids] if are_items_users else []))


def drop_forgotten_links(links: pl.DataFrame, tombstones: Tombstones, notes: Counter[str]) -> pl.DataFrame:
    is_allowed = ~find_forgotten_links(links, tombstones)
    notes["links left out because one of their users was forgotten"] += int((~is_allowed).sum())
    return links.filter(is_allowed)


def find_forgotten_links(links: pl.DataFrame, tombstones: Tombstones) -> BoolArray:
    """Links have no times, so none can be shown to be later than a deletion."""
    return tombstones.find_forgotten_events(-np.inf, *links)


def _group_items(data: FittedData, rows: pl.DataFrame, counts: Counter[str]) -> dict[str, pl.Series]:
    """Return the ids of `rows` by domain name. An unknown id without a domain is in every domain."""
    ids, log, names = rows["item"], data.interactions.event_log, list(data.items)
    row_domains = rows["domain"] if "domain" in rows.columns and len(names) > 1 else ids.clear(len(ids))
    for name in set(row_domains.drop_nulls()) - set(names):
        raise build_unknown_name_error("domain", name, names)
    is_eligible = np.array([row_domains.fill_null(name) == name for name in names])
    all_ids = map(get_all_item_ids, data.items.values(), log.domains)
    is_match = is_eligible & np.array([ids.is_in(domain_ids.implode()) for domain_ids in all_ids])
    if (is_ambiguous := is_match.sum(axis=0) > 1).any():
        raise KinrecError(
            f"The item {ids.filter(is_ambiguous)[0]!r} is in several domains. Choose one with --domain, or give a "
            "table of item and domain."
        )
    is_known, was_forgotten = is_match.any(axis=0), np.zeros(len(ids), bool)
    for name, tombstones in log.item_tombstones.items():
        if name in names:
            was_forgotten |= is_eligible[names.index(name)] & tombstones.contains_ids(ids)
    counts["items forgotten"] += int(is_known.sum())
    counts["items already forgotten"] += int((~is_known & was_forgotten).sum())
    counts[UNKNOWN_ITEMS_NOTE] += int((~is_known & ~was_forgotten).sum())
    masks = is_match | (is_eligible & ~is_known & ~was_forgotten)
    return {name: ids.filter(mask) for name, mask in zip(names, masks, strict=True)}


def _drop_items(catalog: Vocabulary, events: DomainEvents, item_ids: pl.Series) -> DomainEvents:
    is_dropped = get_all_item_ids(catalog, events).is_in(item_ids.implode()).to_numpy()
    return events.filter(~is_dropped[events.items])


def _rebuild_catalogs(
    old_data: FittedData, users: Vocabulary, log: EventLog, removed_ids: Mapping[int, pl.Series]
) -> FittedData:
    """Drop the items that have no event in `log`, except those with attributes that are not in `removed_ids`."""
    items, domains = {}, []
    for index, ((name, catalog), events) in enumerate(zip(old_data.items.items(), log.domains, strict=True)):
        listed_ids = old_data.get_described_items(index)
        if index in removed_ids:
            listed_ids = listed_ids.filter(~listed_ids.is_in(removed_ids[index].implode()))
        item_ids, columns = reindex_items(catalog, events)
        items[name], rebuilt_events = build_domain(columns, item_ids, len(users), len(events), listed_ids)
        domains.append(rebuilt_events)
    return old_data.replace_events(users, items, replace(log, domains=tuple(domains)))


def _get_deletion_time(log: EventLog) -> float:
    """Return the present in Unix seconds, or the time of the latest event if that is in the future."""
    if not (ticks := log.ticks_per_second):
        return time.time()
    return max(time.time(), *(events.latest_time / ticks for events in log.domains))
