"""One fold of a model file."""

from pathlib import Path

from kinrec.api.deletions import apply_user_tombstones, inherit_deletions
from kinrec.api.locking import lock
from kinrec.api.previous_model import forget_in_file, get_previous_path, inherit_previous_deletions
from kinrec.persistence.model_file import read_model_file, write_model_file
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.serving.folding.store_changes import generate_folded_models
from kinrec.serving.store import EventStore
from kinrec.utils.files import FileSignature, get_file_signature, replace_atomically


class _FileChangedError(Exception):
    """Cancels an atomic write."""


def fold_file(path: Path, signature: FileSignature, store: EventStore, is_new_model: bool, threads: int) -> int:
    """Add the changes in `store` to the model file `path`, unless its signature is no longer `signature`.

    One rename writes the changes and the watermark, so a crash at any point neither loses nor repeats one.

    Args:
        is_new_model: Whether something other than a fold has written the file. The model, the previous model and
            the store may then each lack deletions of the others.

    Returns:
        The number of changes that the file has gained.
    """
    with lock(path):
        if get_file_signature(path) != signature:
            return 0
        snapshot = original = read_model_file(path)
        if is_new_model:
            snapshot = inherit_previous_deletions(snapshot, path, threads)
            _delete_forgotten_users(snapshot, store)
        watermark = original.watermarks.get(store.store_id, 0)
        try:
            for folded in generate_folded_models(snapshot, store, threads):
                snapshot = folded
        finally:
            if is_new_model or store.read_head().deletion_position > watermark:
                _forget_in_previous_model(path, snapshot, store, threads)
            is_written = snapshot is not original and _replace_unchanged_file(path, signature, snapshot)
        return snapshot.watermarks.get(store.store_id, 0) - watermark if is_written else 0


def _delete_forgotten_users(snapshot: ModelSnapshot, store: EventStore) -> None:
    """Remove from `store` the rows of the users whom `kinrec update --forget` has removed from the model."""
    if (tombstones := snapshot.events.tombstones) is None:
        return
    domains = [list(snapshot.items)[index] for index in snapshot.user_item_domains]
    users = store.read_first_receipt_times(domains)
    users = users.with_columns(deleted_at=tombstones.get_deletion_times(users["user"])).drop_nans()
    for user, _, deleted_at in users.filter(users["received_at"] <= users["deleted_at"]).iter_rows():
        store.delete_user(user, domains, snapshot.watermarks.get(store.store_id, 0), deleted_at)


def _forget_in_previous_model(path: Path, snapshot: ModelSnapshot, store: EventStore, threads: int) -> None:
    """The previous model can have users whom `snapshot` never had, and so has no tombstone for."""
    deletions = store.read_deletions(0, store.read_head().position)

    def apply_deletions(previous: ModelSnapshot) -> ModelSnapshot:
        previous = inherit_deletions(previous, snapshot.events, threads)
        return apply_user_tombstones(previous, store.build_tombstones(deletions), threads) if deletions else previous

    if deletions or snapshot.events.has_tombstones:
        forget_in_file(get_previous_path(path), apply_deletions)


def _replace_unchanged_file(path: Path, signature: FileSignature, snapshot: ModelSnapshot) -> bool:
    """Return False if mv or cp, which do not take the lock, has changed the file."""
    try:
        with replace_atomically(path) as temporary_path:
            write_model_file(snapshot, temporary_path)
            if get_file_signature(path) != signature:
                raise _FileChangedError
    except _FileChangedError:
        return False
    return True
