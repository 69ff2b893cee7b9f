"""The in-memory ancestry of a model, from which a save tells an update of a file from its replacement."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from kinrec.data.interactions import InteractionMatrices
from kinrec.persistence.model_file import ModelOutline
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.utils.files import FileSignature, get_file_signature


@dataclass
class SourceFile:
    """The file that a model was opened from, as a model of its lineage last read or wrote it."""

    #: Resolved.
    path: Path
    signature: FileSignature | None
    model_id: str
    watermarks: dict[str, int]

    def is_current(self, stored: ModelOutline) -> bool:
        """A server's fold is no conflict: the server repeats it for a model with an earlier watermark."""
        if stored.identity.id != self.model_id:
            return False
        # The last element is the inode's change time, which the hard link of a failed save has moved.
        is_unchanged = (get_file_signature(self.path) or ())[:-1] == (self.signature or ())[:-1]
        return is_unchanged or stored.watermarks != self.watermarks

    def record_write(self, snapshot: ModelSnapshot) -> None:
        self.signature = get_file_signature(self.path)
        self.model_id, self.watermarks = snapshot.identity.id, snapshot.watermarks


@dataclass(frozen=True)
class ModelLineage:
    #: Every model that descends from one `open` shares this object.
    source_file: SourceFile | None = None
    #: The largest event count of an ancestor, so that forgotten events do not count as lost. None without an update.
    ancestor_event_count: int | None = None

    def add_ancestor(self, snapshot: ModelSnapshot) -> Self:
        event_count = max(self.ancestor_event_count or 0, count_events(snapshot.interactions))
        return replace(self, ancestor_event_count=event_count)


def count_events(interactions: InteractionMatrices) -> int:
    """Without an event log, as in a file of format 1, each stored pair counts as one event."""
    return (
        sum(matrix.nnz for matrix in interactions.domains) if interactions.events is None else len(interactions.events)
    )
