"""Events of one domain as a dict of equally long arrays: concatenating, sorting, hashing and compacting them."""

import zlib
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray

from kinrec.data.blocks import map_blocks, map_row_blocks, partition_events
from kinrec.data.feedback import Reason
from kinrec.utils.arrays import BoolArray, IntArray

#: `users` and `items` hold indices. Every column of `COLUMN_DEFAULTS` is optional.
EventColumns: TypeAlias = dict[str, NDArray[Any]]
HashArray: TypeAlias = NDArray[np.uint64]


class Origin(IntEnum):
    """How an event reached the log, so that it counts once if it comes again by the other way. Model files store it."""

    TABLE = 0
    #: From a table without times. It has the latest time of the log.
    UNDATED_TABLE = 1
    #: From a table and from a server's store.
    BOTH = 2
    STORE = 3
    #: From a store, and posted without a time. It has the time of its receipt.
    STAMPED_STORE = 4


#: The value of each optional column for an event that lacks it, in the order in which the columns break ties.
COLUMN_DEFAULTS: dict[str, np.generic] = {
    "times": np.float64(-np.inf),
    "reasons": np.uint8(Reason.DEFAULT),
    "weights": np.float32(1),
    "ratings": np.float32(-np.inf),
    "types": np.int8(-1),
    "sessions": np.uint32(0),
    "origins": np.uint8(Origin.TABLE),
}
NO_EVENTS: EventColumns = {"users": np.empty(0, np.int32), "items": np.empty(0, np.int32)}
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def get_column(columns: EventColumns, name: str) -> NDArray[Any]:
    """Return the column `name`, filled with its default if it is absent."""
    return columns[name] if name in columns else np.full(len(columns["users"]), COLUMN_DEFAULTS[name])


def take_events(columns: EventColumns, selection: IntArray | BoolArray | slice) -> EventColumns:
    return {name: values[selection] for name, values in columns.items()}


def concatenate_events(batches: Sequence[EventColumns]) -> EventColumns:
    batches = [columns for columns in batches if len(columns["users"])] or batches[:1]
    if len(batches) == 1:
        return dict(batches[0])
    names = dict.fromkeys(name for columns in batches for name in columns)
    return {name: np.concatenate([get_column(columns, name) for columns in batches]) for name in names}


def build_pair_keys(first_indices: IntArray, second_indices: IntArray) -> IntArray:
    """Return one integer per pair of indices, which sorts as the pairs do."""
    return np.asarray(first_indices.astype(np.int64) << 32 | second_indices)


def sort_events(columns: EventColumns, stored_count: int) -> EventColumns:
    """Sort by user, item and time, so that the order of the input rows has no effect.

    Among simultaneous events of a pair, the first `stored_count` events come first and keep their order: they were
    read earlier. The others are ordered by value, negative events last.
    """
    if stored_count == len(columns["users"]) and _are_pairs_sorted(columns["users"], columns["items"]):
        return columns
    sorted_columns = {name: np.empty_like(values) for name, values in columns.items()}
    partitions = partition_events(columns["users"])
    offsets = np.cumsum([0, *map(len, partitions)])

    def sort_partition(index: int) -> None:
        partition = take_events(columns, partitions[index])
        order = _compute_event_order(partition, int(partitions[index].searchsorted(stored_count)))
        for name, values in partition.items():
            sorted_columns[name][offsets[index] : offsets[index + 1]] = values.take(order)

    map_blocks(sort_partition, range(len(partitions)))
    return sorted_columns


def _are_pairs_sorted(users: IntArray, items: IntArray) -> bool:
    def compare_block(rows: slice) -> BoolArray:
        return build_pair_keys(users[rows], items[rows]) <= build_pair_keys(users[1:][rows], items[1:][rows])

    return bool(map_row_blocks(compare_block, max(len(users) - 1, 0)).all())


def _compute_event_order(columns: EventColumns, stored_count: int) -> IntArray:
    users, items, event_count = columns["users"].astype(np.int64), columns["items"], len(columns["users"])
    users -= users.min(initial=2**31)
    order, is_tied = _sort_stably(users * (int(items.max(initial=0)) + 1) + items)
    if not is_tied.any():
        return order
    tie_breakers = [columns[name] for name in COLUMN_DEFAULTS if name in columns and name != "times"]
    if stored_count:
        tie_breakers.insert(0, np.minimum(np.arange(event_count), stored_count))
    if (times := columns.get("times")) is not None:
        # A negative event without a time would otherwise precede the events that it cancels.
        is_undated_negative = (times == -np.inf) & (get_column(columns, "reasons") >= Reason.REMOVAL_TYPE)
        tie_breakers.insert(0, np.where(is_undated_negative, np.inf, times))
    for tie_breaker in tie_breakers:
        values = tie_breaker[order]
        if (is_tied & (values[1:] < values[:-1])).any():
            groups = np.cumsum(np.append(True, ~is_tied))
            positions = np.flatnonzero(np.append(is_tied, False) | np.append(False, is_tied))
            by_value = positions[np.argsort(values[positions])]  # Later tie-breakers order the equal values.
            order[positions] = order[by_value[_sort_stably(groups[by_value])[0]]]
            values = tie_breaker[order]
        is_tied &= values[1:] == values[:-1]
        if not is_tied.any():
            break
    return order


def _sort_stably(keys: IntArray) -> tuple[IntArray, BoolArray]:
    """Return the stable sort order of the non-negative int64 `keys`, and whether each sorted key equals the next."""
    index_bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + index_bits < 64:
        # Sorting keys with their indices in the low bits is several times faster than argsort.
        packed = np.sort(keys << index_bits | np.arange(len(keys)))
        order, keys = packed & (1 << index_bits) - 1, packed >> index_bits
    else:
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
    return order, keys[1:] == keys[:-1]


def compact_columns(columns: EventColumns) -> EventColumns:
    """Return the optional columns that hold a value besides their default, with float32 weights if that is exact."""
    compacted = {
        name: columns[name]
        for name, default in COLUMN_DEFAULTS.items()
        if name in columns and (columns[name] != default).any()
    }
    if "weights" in compacted and ((narrow := compacted["weights"].astype(np.float32)) == compacted["weights"]).all():
        compacted["weights"] = narrow
    return compacted


def hash_ids(ids: pl.Series) -> HashArray:
    """Return a hash of each id, equal for 7 and "7". Unlike `Series.hash`, it is stable across library versions."""
    numbers = ids.cast(pl.Int64, strict=False)
    is_text = numbers.is_null() if ids.dtype.is_integer() else numbers.cast(pl.String).ne_missing(ids)
    hashes = numbers.fill_null(0).to_numpy().astype(np.uint64)
    if is_text.any():
        encoded_ids = ids.filter(is_text).cast(pl.String).fill_null("").cast(pl.Binary).to_list()
        hashes[is_text.to_numpy()] = np.fromiter(map(zlib.crc32, encoded_ids), np.uint64) * HASH_MULTIPLIER
    return hashes


def hash_rows(columns: Iterable[NDArray[Any]], seed: int = 0) -> HashArray:
    """Return a 64-bit hash of each row of `columns`, which depends on their values and not on their precision."""
    first_column, *other_columns = columns
    hashes = np.full(len(first_column), seed + 1, np.uint64) * HASH_MULTIPLIER
    for column in first_column, *other_columns:
        is_float = column.dtype.kind == "f"
        hashes += column.astype(np.float64, copy=False).view(np.uint64) if is_float else column.astype(np.uint64)
        for _ in range(2):
            hashes ^= hashes >> np.uint64(32)
            hashes *= HASH_MULTIPLIER
    return hashes
