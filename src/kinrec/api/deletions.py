"""Applying the deletions of another model, or of a server's store, to a model."""

import numpy as np
import polars as pl

from kinrec.api.updating import apply_changes
from kinrec.data.event_log import EventLog, get_all_item_ids
from kinrec.data.ids import UNKNOWN_INDEX, Vocabulary
from kinrec.data.late_deletions import LateDeletions
from kinrec.data.tombstones import Tombstones
from kinrec.data.updates import DataChanges
from kinrec.persistence.model_file import ModelOutline
from kinrec.persistence.snapshot import ModelSnapshot

MIN_SHARED_USER_FRACTION = 0.5


def has_most_users(users: Vocabulary, other_users: Vocabulary) -> bool:
    """Return whether `users` has at least half of `other_users`, so that they are models of one application."""
    return float(np.mean(users.find_indices(other_users.text) != UNKNOWN_INDEX)) >= MIN_SHARED_USER_FRACTION


def inherit_predecessor_deletions(
    snapshot: ModelSnapshot, predecessor: ModelSnapshot | ModelOutline, threads: int
) -> ModelSnapshot:
    """As `inherit_deletions`, if the model that `snapshot` replaces has the same users. Either may have far more."""
    log, vocabularies = predecessor.interactions.events, [snapshot.users, predecessor.users]
    if log and log.has_tombstones and has_most_users(*sorted(vocabularies, key=len, reverse=True)):
        return inherit_deletions(snapshot, log, threads)
    return snapshot


def inherit_deletions(snapshot: ModelSnapshot, log: EventLog, threads: int) -> ModelSnapshot:
    """Return `snapshot` without the users and items that `log` has forgotten, or itself if it has their tombstones."""
    if log.item_tombstones:
        snapshot = _apply_item_tombstones(snapshot, log.item_tombstones, threads)
    return apply_user_tombstones(snapshot, log.tombstones, threads) if log.tombstones else snapshot


def apply_user_tombstones(
    snapshot: ModelSnapshot, tombstones: Tombstones, threads: int, new_user_ids: pl.Series | None = None
) -> ModelSnapshot:
    """Remove the users of `tombstones`, except for their events that are dated after the deletion.

    Returns `snapshot` itself if it has applied these deletions. `new_user_ids` are those of `LateDeletions`.
    """
    stored = snapshot.replace_events()
    deletions = LateDeletions.from_tombstones(stored.fitted_data, tombstones, stored.last_import_time, new_user_ids)
    if deletions.tombstones is stored.events.tombstones:
        return snapshot
    if len(deletions.user_ids):
        stored = apply_changes(stored, DataChanges(stored.read_options, forgotten_users=deletions.user_ids), threads)
    if deletions.later_events:
        changes = DataChanges(stored.read_options, restored_events=deletions.later_events)
        stored = apply_changes(stored, changes, threads)
    # Forgetting has set the deletion times to the present, which would keep out events that follow the deletions.
    return stored.replace_events(tombstones=deletions.tombstones)


def _apply_item_tombstones(snapshot: ModelSnapshot, by_domain: dict[str, Tombstones], threads: int) -> ModelSnapshot:
    own = snapshot.events.item_tombstones
    merged = own | {name: own.get(name, tombstones).merge(tombstones) for name, tombstones in by_domain.items()}
    if any(tombstones is not own.get(name) for name, tombstones in merged.items()):
        snapshot = snapshot.replace_events(item_tombstones=merged)
    rows = pl.DataFrame(schema={"item": pl.String, "domain": pl.String})
    for (name, catalog), events in zip(snapshot.items.items(), snapshot.events.domains, strict=True):
        if tombstones := by_domain.get(name):
            ids = get_all_item_ids(catalog, events).alias("item")
            rows.extend(ids.filter(tombstones.contains_ids(ids)).to_frame().with_columns(domain=pl.lit(name)))
    if rows.is_empty():
        return snapshot
    return apply_changes(snapshot, DataChanges(snapshot.read_options, forgotten_items=rows), threads)
