"""What a server does with a model that a fold has not written, before it serves it: a refit, a swap or a rollback."""

import logging
from dataclasses import dataclass
from pathlib import Path

from kinrec.api.deletions import inherit_predecessor_deletions
from kinrec.api.locking import lock
from kinrec.api.previous_model import get_previous_path, inherit_previous_deletions, write_previous
from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.serving.folding.store_changes import generate_folded_models
from kinrec.serving.store import EventStore, ItemChange
from kinrec.utils.errors import KinrecError
from kinrec.utils.files import FileSignature, get_file_signature
from kinrec.utils.limits import release_memory

#: A catch-up runs beside the queries.
CATCH_UP_THREADS = 1

logger = logging.getLogger("kinrec")


@dataclass
class FileState:
    """The model file as the server last read it."""

    signature: FileSignature | None
    model_id: str
    watermark: int
    #: That of the previous model's file. A save and a rollback change it, but a swap by mv or cp does not.
    previous_signature: FileSignature | None
    #: True until a fold has checked a file that something else has written.
    is_new_model: bool
    #: Whether the file or the previous model lacks deletions of the other.
    has_deletions_to_write: bool


class ModelSuccession:
    """It changes a model only in memory, so that a file that cannot be written is still served with every change."""

    def __init__(self, path: Path, store: EventStore | None) -> None:
        self.path, self.store = path, store
        self._served: ModelSnapshot | None = None
        self._pending_state: FileState | None = None
        #: None until a model is served.
        self.file_state: FileState | None = None

    def prepare_model(self, snapshot: ModelSnapshot, signature: FileSignature | None) -> ModelSnapshot:
        """Return the model to serve for `snapshot`, which was read from the file with `signature`."""
        watermark = snapshot.watermarks.get(self.store.store_id, 0) if self.store else 0
        is_new_model, reduced, is_swap = not self._is_fold(snapshot, watermark), snapshot, False
        if self._served is None:
            reduced = inherit_previous_deletions(snapshot, self.path, CATCH_UP_THREADS)
        elif is_new_model:
            reduced = inherit_predecessor_deletions(snapshot, self._served, CATCH_UP_THREADS)
            if reduced is not snapshot or self._served.identity.id != snapshot.identity.id:
                is_swap = self._keep_swapped_model(self._served, signature)
        self._pending_state = FileState(
            signature,
            snapshot.identity.id,
            watermark,
            get_file_signature(get_previous_path(self.path)),
            is_new_model,
            has_deletions_to_write=reduced is not snapshot or (is_swap and snapshot.events.has_tombstones),
        )
        return self._catch_up(reduced) if is_new_model else snapshot

    def record_served(self, snapshot: ModelSnapshot) -> None:
        """`snapshot` is the latest result of `prepare_model`, or a copy of it."""
        self._served, self.file_state = snapshot, self._pending_state

    def is_known_item(self, change: ItemChange) -> bool:
        """Return whether the served model has the item of `change`, and each of its attributes."""
        if (snapshot := self._served) is None or change.domain not in snapshot.items:
            return False
        table = snapshot.attributes.items.get(list(snapshot.items).index(change.domain))
        has_columns = table is not None and change.attributes.keys() <= table.types.keys()
        return has_columns and snapshot.items[change.domain].get_index(change.item) != UNKNOWN_INDEX

    def close(self) -> None:
        self._served = None
        release_memory()

    def _is_fold(self, snapshot: ModelSnapshot, watermark: int) -> bool:
        if self._served is None or self.file_state is None:
            return False
        source, served_source = ((model.identity.id, model.training.updates) for model in (snapshot, self._served))
        return source == served_source and watermark > self.file_state.watermark

    def _keep_swapped_model(self, served: ModelSnapshot, signature: FileSignature | None) -> bool:
        """After mv or cp, make `served` the previous model, as a save would have. Return whether that happened."""

        def is_swap() -> bool:
            previous_signature = get_file_signature(get_previous_path(self.path))
            return bool(self.file_state and self.file_state.previous_signature == previous_signature)

        try:
            if is_swap():
                with lock(self.path):  # A save replaces the previous model after the model.
                    if is_swap() and get_file_signature(self.path) == signature:
                        write_previous(served, self.path)
                        return True
        except KinrecError as error:
            logger.warning("The replaced model is not kept for a rollback. %s", error)
        return False

    def _catch_up(self, snapshot: ModelSnapshot) -> ModelSnapshot:
        """After an error, requests still get the changes after the watermark from the store."""
        try:
            for folded in generate_folded_models(snapshot, self.store, CATCH_UP_THREADS) if self.store else ():
                snapshot = folded
        except KinrecError as error:
            logger.warning("The model is served without some of the store's changes. %s", error)
        return snapshot
