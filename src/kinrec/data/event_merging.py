"""Adding events to a domain's log, so that one that arrives both in a table and through a store counts once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kinrec.data.deduplication import find_exported_events
from kinrec.data.event_batches import REPEATED_EVENTS_NOTE, EventBatch, append_batches
from kinrec.data.event_columns import EventColumns, Origin, concatenate_events, get_column, take_events
from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.data.store_matching import StoreMatcher
from kinrec.utils.arrays import BoolArray, IntArray

MATCHED_EVENTS_NOTE = "events counted once because both a table and a server's store have them"
#: An extra column of a batch from a store: whether the event was received before the model's tables were read.
MAY_BE_EXPORTED_COLUMN = "may_be_exported"


@dataclass(frozen=True)
class EventMerger:
    """Each method takes batches with their indices, and returns all events and how many of the first are old."""

    #: The events of the log, with the indices that the batches use.
    old_events: EventColumns
    ticks_per_second: float | None
    #: With `current_time`, as for `append_batches`.
    default_weight: float
    current_time: float
    notes: Counter[str]

    def merge_table_events(self, batches: Sequence[EventBatch]) -> tuple[EventColumns, int]:
        """Add the events that no earlier table had. Each replaces its copy from a store, as it would in a new fit."""
        is_store_event = find_store_events(self.old_events)
        old_table_events = take_events(self.old_events, ~is_store_event) if is_store_event.any() else self.old_events
        batches = [self._drop_exported_events(old_table_events, batch) for batch in batches]
        columns = append_batches(old_table_events, batches, self.default_weight, self.current_time, self.notes)
        if not is_store_event.any():
            return columns, len(is_store_event)
        columns = self._append_events(
            [take_events(columns, np.arange(len(old_table_events["users"]), len(columns["users"])))]
        )
        matcher = StoreMatcher(columns, np.arange(len(is_store_event), len(columns["users"])), self.ticks_per_second)
        matches = matcher.match_exactly(store_indices := np.flatnonzero(is_store_event))
        is_open = matches == UNKNOWN_INDEX
        matches[is_open] = matcher.match_approximately(store_indices[is_open])
        columns["origins"][matches[matches != UNKNOWN_INDEX]] = Origin.BOTH
        return self._drop_copies(columns, store_indices[matches != UNKNOWN_INDEX])

    def merge_store_events(self, batches: Sequence[EventBatch]) -> tuple[EventColumns, int]:
        """Add the events of which no table had a copy. Equal events from a store are distinct."""
        no_events = take_events(self.old_events, np.empty(0, np.int32))
        new_events = [
            append_batches(no_events, [batch], self.default_weight, self.current_time, self.notes)
            | {"origins": batch.columns["origins"]}
            for batch in batches
        ]
        may_be_exported = np.concatenate([events.pop(MAY_BE_EXPORTED_COLUMN) for events in new_events])
        columns, old_count = self._append_events(new_events), len(self.old_events["users"])
        origins, store_indices = columns["origins"], np.arange(old_count, len(columns["users"]))
        table_indices = np.flatnonzero(origins[:old_count] <= Origin.UNDATED_TABLE)
        matcher = StoreMatcher(columns, table_indices, self.ticks_per_second)

        positions = np.flatnonzero(may_be_exported | (origins[old_count:] == Origin.STORE))
        matches = matcher.match_exactly(store_indices[positions])
        positions, matches = positions[matches != UNKNOWN_INDEX], matches[matches != UNKNOWN_INDEX]
        # The fit may have read such an event from the store itself, and a second copy from an export.
        exact_copies, store_indices[positions] = store_indices[positions], matches
        origins[matches] = origins[exact_copies]

        matches = matcher.match_approximately(store_indices := store_indices[may_be_exported])
        origins[matches[matches != UNKNOWN_INDEX]] = Origin.BOTH
        return self._drop_copies(columns, np.append(exact_copies, store_indices[matches != UNKNOWN_INDEX]))

    def restore_events(self, batches: Sequence[EventBatch]) -> tuple[EventColumns, int]:
        """Add events that were taken from a log, as they are."""
        columns = self._append_events([batch.columns | (batch.indices or {}) for batch in batches])
        return columns, len(self.old_events["users"])

    def _drop_exported_events(self, old_table_events: EventColumns, batch: EventBatch) -> EventBatch:
        if "times" in batch.columns:
            return batch
        is_repeated = find_exported_events(old_table_events, batch.columns | (batch.indices or {}))
        return batch.filter(~is_repeated, self.notes, REPEATED_EVENTS_NOTE)

    def _append_events(self, new_events: Sequence[EventColumns]) -> EventColumns:
        """The result has its own array of `origins`."""
        columns = concatenate_events([self.old_events, *new_events])
        return columns | {"origins": get_column(columns, "origins").copy()}

    def _drop_copies(self, columns: EventColumns, indices: IntArray) -> tuple[EventColumns, int]:
        self.notes[MATCHED_EVENTS_NOTE] += len(indices)
        is_kept = np.ones(len(columns["users"]), bool)
        is_kept[indices] = False
        return take_events(columns, is_kept), int(is_kept[: len(self.old_events["users"])].sum())


def find_store_events(columns: EventColumns) -> BoolArray:
    """Return the mask of the events from a store that no table is known to have."""
    return np.asarray(get_column(columns, "origins") >= Origin.STORE)
