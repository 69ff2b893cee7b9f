"""Pairing events from a server's store with their copies in tables, which can have other times, or none."""

from collections.abc import Callable

import numpy as np
import polars as pl

from kinrec.data.event_columns import EventColumns, Origin, build_pair_keys, get_column, hash_rows
from kinrec.data.feedback import get_feedback
from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.utils.arrays import FloatArray, IntArray

#: One instant, read from a number and from a date, can differ in the last bits.
EXACT_TOLERANCE_SECONDS = 1e-5
#: The largest difference between an event's time in a table and the time at which the server received it.
RECEIPT_TOLERANCE_SECONDS = 60
MILLISECOND, MINUTE_SECONDS, DAY_SECONDS = 0.001, 60, 86_400
#: An export holds every event of a period, whereas repeated pairs match by chance only here and there. So a match
#: without a time needs a run of this many matching events of its type, or of over half of them.
MIN_UNDATED_RUN_LENGTH = 16

#: Returns the earliest and the latest time of a store event that can match each of the given table events.
WindowFunction = Callable[[IntArray], tuple[FloatArray, FloatArray]]


class StoreMatcher:
    """Matches store events one to one with table events of the same user, item, feedback class and type.

    A missing type matches any. Each method takes indices of store events in `columns`, and returns for each the index
    of its table event, or UNKNOWN_INDEX. No table event is returned twice.
    """

    def __init__(self, columns: EventColumns, table_indices: IntArray, ticks_per_second: float | None) -> None:
        self._columns, self._ticks = columns, ticks_per_second
        self._times = get_column(columns, "times") / (ticks_per_second or 1)
        self._types, self._origins = get_column(columns, "types"), get_column(columns, "origins")
        is_dated = (self._origins != Origin.UNDATED_TABLE) & (self._times > -np.inf)
        self._dated_indices = table_indices[is_dated[table_indices]]
        self._undated_indices = table_indices[~is_dated[table_indices]]
        self._is_matched = np.zeros(len(self._times), bool)

    def match_exactly(self, store_indices: IntArray) -> IntArray:
        """Match events with equal times."""

        def get_windows(indices: IntArray) -> tuple[FloatArray, FloatArray]:
            return self._times[indices] - EXACT_TOLERANCE_SECONDS, self._times[indices] + EXACT_TOLERANCE_SECONDS

        return self._match_events(store_indices, self._dated_indices, get_windows, allows_equal_times=True)

    def match_approximately(self, store_indices: IntArray) -> IntArray:
        """Match events whose times differ: by a table's precision, by the delay of a post, or because one has none."""
        matches = np.full(len(store_indices), UNKNOWN_INDEX)
        is_stamped = self._origins[store_indices] == Origin.STAMPED_STORE
        if self._ticks:
            for mask, tolerance in (~is_stamped, 0), (is_stamped, RECEIPT_TOLERANCE_SECONDS):
                matches[mask] = self._match_rounded(store_indices[mask], tolerance)
        else:  # The time of receipt is not on an ordinal scale.
            matches[is_stamped] = self._match_undated(store_indices[is_stamped], self._dated_indices)
        is_open = matches == UNKNOWN_INDEX
        matches[is_open] = self._match_undated(store_indices[is_open], self._undated_indices)
        return matches

    def _match_rounded(self, store_indices: IntArray, tolerance: float) -> IntArray:
        """A table can cut its times to the day or the minute, and cut or round them to the second or millisecond."""

        def get_windows(indices: IntArray) -> tuple[FloatArray, FloatArray]:
            all_times = self._times[self._dated_indices[~self._is_matched[self._dated_indices]]]
            has_minutes = np.mean(all_times % MINUTE_SECONDS == 0) > 0.5
            times = self._times[indices]
            precisions = np.select(
                [times % DAY_SECONDS == 0, has_minutes & (times % MINUTE_SECONDS == 0), times % 1 == 0],
                [DAY_SECONDS, MINUTE_SECONDS, 1],
                MILLISECOND,
            )
            return times - np.minimum(precisions, 0.5) - tolerance, times + precisions + tolerance

        return self._match_events(store_indices, self._dated_indices, get_windows, allows_equal_times=False)

    def _match_undated(self, store_indices: IntArray, table_indices: IntArray) -> IntArray:
        def get_windows(indices: IntArray) -> tuple[FloatArray, FloatArray]:
            return np.full(len(indices), -np.inf), np.full(len(indices), np.inf)

        matches = self._match_events(store_indices, table_indices, get_windows, allows_equal_times=True)
        if (matches == UNKNOWN_INDEX).all():
            return matches
        columns = {"type": self._types[store_indices], "time": self._times[store_indices], "match": matches}
        run = pl.struct("type", is_matched=pl.col("match") != UNKNOWN_INDEX).rle_id()
        min_length = (pl.len().over("type") // 2 + 1).clip(upper_bound=MIN_UNDATED_RUN_LENGTH)
        events = pl.DataFrame(columns).with_row_index().sort("type", "time", "index").with_columns(run=run)
        matches[events.filter(pl.len().over("run") < min_length)["index"].to_numpy()] = UNKNOWN_INDEX
        return matches

    def _match_events(
        self, store_indices: IntArray, table_indices: IntArray, get_windows: WindowFunction, allows_equal_times: bool
    ) -> IntArray:
        matches, users = np.full(len(store_indices), UNKNOWN_INDEX), self._columns["users"]
        table_indices = table_indices[np.isin(users[table_indices], users[store_indices])]
        has_store_type, has_table_type = self._types[store_indices] >= 0, self._types[table_indices] >= 0
        for store_mask, table_mask, compares_types in (
            (has_store_type, has_table_type, True),
            (np.ones_like(has_store_type), ~has_table_type, False),
            (~has_store_type, has_table_type, False),
        ):
            positions = np.flatnonzero(store_mask & (matches == UNKNOWN_INDEX))
            candidates = table_indices[table_mask & ~self._is_matched[table_indices]]
            if not len(positions) or not len(candidates):
                continue
            store_events = self._build_frame(store_indices[positions], compares_types).with_columns(index=positions)
            starts, ends = get_windows(candidates)
            table_events = self._build_frame(candidates, compares_types).with_columns(start=starts, end=ends)
            matched_positions, matched_indices = _pair_in_order(store_events, table_events, allows_equal_times)
            matches[matched_positions], self._is_matched[matched_indices] = matched_indices, True
        return matches

    def _build_frame(self, indices: IntArray, compares_types: bool) -> pl.DataFrame:
        pair_keys = build_pair_keys(self._columns["users"][indices], self._columns["items"][indices])
        feedback = get_feedback(get_column(self._columns, "reasons")[indices])
        keys = hash_rows([pair_keys, feedback, *([self._types[indices]] if compares_types else [])])
        return pl.DataFrame({"key": keys, "time": self._times[indices], "index": indices})


def _pair_in_order(
    store_events: pl.DataFrame, table_events: pl.DataFrame, allows_equal_times: bool
) -> tuple[list[int], list[int]]:
    """Give each store event the earliest free table event of its key whose window, `start` to `end`, has its time.

    Both frames have `key`, `time` and `index`. Returns the two `index` values of each pair.
    """
    store_events = store_events.join(table_events, "key", "semi").sort("key", "time", "index")
    table_rows = table_events.join(store_events, "key", "semi").sort("key", "end", "index").iter_rows()
    store_indices, table_indices, row = list[int](), list[int](), next(table_rows, None)
    for key, time, store_index in store_events.iter_rows():
        while row:
            table_key, table_time, table_index, start, end = row
            if (table_key, start) > (key, time):
                break
            row = next(table_rows, None)
            if table_key == key and time < end and (allows_equal_times or time != table_time):
                store_indices.append(store_index)
                table_indices.append(table_index)
                break
    return store_indices, table_indices
