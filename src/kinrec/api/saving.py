"""Saving a model without losing a concurrent update or a deletion, or replacing it with a fit of truncated data."""

import logging
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from kinrec.api.deletions import has_most_users, inherit_deletions, inherit_predecessor_deletions
from kinrec.api.lineage import ModelLineage, SourceFile, count_events
from kinrec.api.locking import lock
from kinrec.api.previous_model import forget_in_file, get_previous_path, inherit_previous_deletions, keep_as_previous
from kinrec.data.event_columns import Origin
from kinrec.data.ids import Vocabulary
from kinrec.kernels.runtime import resolve_thread_count
from kinrec.persistence.model_file import ModelOutline, read_model_outline, write_model_file
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.utils.errors import KinrecError, ModelFileError

#: A model needs this fraction of the events of the model that it replaces.
MIN_EVENT_FRACTION = 0.5


def save_snapshot(snapshot: ModelSnapshot, lineage: ModelLineage, path: Path, force: bool) -> None:
    """Write `snapshot` under the file's lock. Unless `force`, raise KinrecError rather than lose data."""
    source = lineage.source_file if lineage.source_file and lineage.source_file.path == path.resolve() else None
    with lock(path):
        if stored := _read_stored_model(path):
            if not force:
                _check_replacement(snapshot, lineage, source, stored, path)
            snapshot = _keep_deletions(snapshot, stored, path)
        log, apply_deletions = snapshot.interactions.events, None
        if log and log.has_tombstones:
            apply_deletions = partial(inherit_deletions, log=log, threads=resolve_thread_count(None))
        is_replacement = stored is not None and stored.identity.id != snapshot.identity.id
        if apply_deletions and not is_replacement:
            forget_in_file(get_previous_path(path), apply_deletions)
        with keep_as_previous(path, apply_deletions) if is_replacement else nullcontext():
            write_model_file(snapshot, path)
        if source:
            source.record_write(snapshot)


def check_event_loss(path: Path, users: Vocabulary, event_count: int) -> None:
    """Raise KinrecError if `path` holds a model of the same `users` with more than twice `event_count` events."""
    if stored := _read_stored_model(path):
        _check_event_count(stored, path, users, event_count)


def _read_stored_model(path: Path) -> ModelOutline | None:
    """Return None if there is no usable model to protect."""
    try:
        return read_model_outline(path, memory_map=True)
    except ModelFileError:
        return None


def _check_replacement(
    snapshot: ModelSnapshot, lineage: ModelLineage, source: SourceFile | None, stored: ModelOutline, path: Path
) -> None:
    if source is None or lineage.ancestor_event_count is None:
        event_count = max(lineage.ancestor_event_count or 0, count_events(snapshot.interactions))
        _check_event_count(stored, path, snapshot.users, event_count)
    elif not source.is_current(stored):
        raise KinrecError(
            f"{path} has changed since this model was opened, and saving the update would undo that change. "
            "Open, update and save it within `with kinrec.lock(path):`, or pass force=True."
        )


def _check_event_count(stored: ModelOutline, path: Path, users: Vocabulary, event_count: int) -> None:
    """The events that only a server's store had do not count, since the server adds them to the new model too."""
    stored_event_count = count_events(stored.interactions)
    for events in stored.interactions.events.domains if stored.interactions.events else ():
        stored_event_count -= 0 if events.origins is None else int((events.origins >= Origin.STORE).sum())
    if event_count < MIN_EVENT_FRACTION * stored_event_count and has_most_users(stored.users, users):
        raise KinrecError(
            f"{path} holds {stored_event_count:,} events of {len(stored.users):,} users, and the new model only "
            f"{event_count:,} events of {len(users):,} users, so its input may be truncated. The file is unchanged. "
            "To replace it, pass --force (in Python, force=True)."
        )


def _keep_deletions(snapshot: ModelSnapshot, stored: ModelOutline, path: Path) -> ModelSnapshot:
    """Return `snapshot` without the ids that `stored` or its previous model has forgotten."""
    threads = resolve_thread_count(None)
    reduced_snapshot = inherit_previous_deletions(
        inherit_predecessor_deletions(snapshot, stored, threads), path, threads
    )
    if reduced_snapshot is snapshot:
        return snapshot
    removed = snapshot.fitted_data.count_contents() - reduced_snapshot.fitted_data.count_contents()
    for kind in filter(removed.get, ("users", "items")):
        logging.getLogger("kinrec").warning(
            "%s left out because of the replaced model's deletions: %d", kind, removed[kind]
        )
    return reduced_snapshot
