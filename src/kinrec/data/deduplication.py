"""Counting each event once, however often it is read: in a retried update, or in overlapping exports."""

import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl

from kinrec.data.blocks import map_row_blocks
from kinrec.data.event_columns import (
    EventColumns,
    HashArray,
    build_pair_keys,
    get_column,
    hash_rows,
    take_events,
)
from kinrec.data.feedback import Reason, get_feedback
from kinrec.utils.arrays import BoolArray, IntArray

#: These columns tell two events apart only if every source of events has them.
DISTINGUISHING_COLUMNS = ("weights", "ratings", "types", "sessions")
#: The file index of the events that the log holds already.
STORED_FILE_INDEX = -1
#: One instant, read from a number and from a date, can differ in the last bit, so times are compared after rounding.
TIME_DECIMALS = 3


def sum_file_hashes(
    domain: str, id_hashes: Sequence[HashArray], columns: EventColumns, files: IntArray
) -> Counter[int]:
    """Return, by file index, a sum of row hashes that does not depend on the order of the rows.

    `id_hashes` has the hashed user and item id of each row, and the rows of each file are contiguous.
    """
    row_hashes = hash_rows([*id_hashes, *(columns[name] for name in sorted(columns))], zlib.crc32(domain.encode()))
    starts = np.flatnonzero(np.append(True, files[1:] != files[:-1]))
    return Counter(dict(zip(files[starts].tolist(), np.add.reduceat(row_hashes, starts).tolist(), strict=True)))


def find_repeated_files(hash_sums: Counter[int], file_digests: HashArray) -> tuple[list[int], HashArray]:
    """Return the files whose content equals that of an earlier file or of `file_digests`, and all digests."""
    digests, repeated_files = set(file_digests.tolist()), []
    for file_index, hash_sum in sorted(hash_sums.items()):
        if (digest := hash_sum % 2**64) in digests:
            repeated_files.append(file_index)
        digests.add(digest)
    return repeated_files, np.array(sorted(digests), np.uint64)


def find_repeated_events(
    stored: EventColumns, batches: Sequence[EventColumns], files: Sequence[IntArray]
) -> list[BoolArray]:
    """Return for each of `batches` the mask of the events that `stored` or an earlier file has already.

    `files` has the file index of each event of each batch. Equal events within one file are true repeats, so an event
    counts as often as it occurs in the file that has it most often.
    """
    sizes = [len(file_indices) for file_indices in files]
    has_stored_events = len(stored["users"]) > 0
    if len(batches) == 1 and sizes[0] and files[0].min() == files[0].max():
        latest_time = get_column(stored, "times").max(initial=-np.inf)
        if not has_stored_events or get_column(batches[0], "times").min() > latest_time + 10.0**-TIME_DECIMALS:
            return [np.zeros(sizes[0], bool)]
    sources = [stored, *batches] if has_stored_events else batches
    names = [name for name in DISTINGUISHING_COLUMNS if all(name in columns for columns in sources)]
    if has_stored_events:
        new_users = np.concatenate([columns["users"] for columns in batches])
        stored = take_events(stored, np.isin(stored["users"], new_users, kind="table"))
    hashes = np.concatenate([_hash_events(columns, names) for columns in (stored, *batches)])
    all_files = np.concatenate([np.full(len(stored["users"]), STORED_FILE_INDEX, np.int32), *files])
    masks = np.split(_find_repeated_hashes(hashes, all_files)[len(stored["users"]) :], np.cumsum(sizes)[:-1])
    merged = take_events(stored, get_column(stored, "reasons") == Reason.MERGED_PAIR)
    if len(merged["users"]):
        masks = [mask | _find_merged_events(merged, columns) for mask, columns in zip(masks, batches, strict=True)]
    return masks


def find_exported_events(stored: EventColumns, columns: EventColumns) -> BoolArray:
    """Return the mask of the events of `columns`, which have no times, that repeat `stored`.

    It is all false unless they have a row for the pair of every stored event, as a cumulative export does.
    """
    files = np.zeros(len(columns["users"]), np.int32)
    if len(files) >= len(stored["users"]):
        stored_pairs, pairs = ({name: events[name] for name in ("users", "items")} for events in (stored, columns))
        if find_repeated_events(stored_pairs, [pairs], [files])[0].sum() == len(stored["users"]):
            untimed = {name: values for name, values in stored.items() if name != "times"}
            return find_repeated_events(untimed, [columns], [files])[0]
    return np.zeros(len(files), bool)


def _hash_events(columns: EventColumns, names: Sequence[str]) -> HashArray:
    def hash_block(rows: slice) -> HashArray:
        block = take_events(columns, rows)
        pair_keys, feedback = (
            build_pair_keys(block["users"], block["items"]),
            get_feedback(get_column(block, "reasons")),
        )
        times = np.round(get_column(block, "times"), TIME_DECIMALS)
        return hash_rows([pair_keys, feedback, times, *(get_column(block, name) for name in names)])

    return map_row_blocks(hash_block, len(columns["users"]))


def _find_repeated_hashes(hashes: HashArray, files: IntArray) -> BoolArray:
    """Return the mask of the nth occurrences of a hash in a file, if an earlier file has at least n as well."""
    is_repeated, sorted_hashes = np.zeros(len(hashes), bool), np.sort(hashes)
    if not len(shared_hashes := sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]):
        return is_repeated
    indices = pl.Series(hashes).is_in(pl.Series(shared_hashes).implode()).arg_true().to_numpy()
    indices = indices[np.lexsort((files[indices], hashes[indices]))]
    hashes, files, positions = hashes[indices], files[indices], np.arange(len(indices))
    is_first = np.append(True, (hashes[1:] != hashes[:-1]) | (files[1:] != files[:-1]))
    occurrences = positions - np.maximum.accumulate(positions * is_first)
    is_repeated[indices] = True
    is_repeated[indices[np.unique(hash_rows([hashes, occurrences]), return_index=True)[1]]] = False
    return is_repeated


def _find_merged_events(merged: EventColumns, columns: EventColumns) -> BoolArray:
    """Return the mask of the positive events that an event of `merged`, which sums a pair up to its time, includes."""
    merged_keys, keys = (build_pair_keys(events["users"], events["items"]) for events in (merged, columns))
    order = np.argsort(merged_keys)
    indices = order.take(np.searchsorted(merged_keys[order], keys), mode="clip")
    is_earlier = (merged_keys[indices] == keys) & (get_column(columns, "times") <= get_column(merged, "times")[indices])
    return np.asarray(is_earlier & (get_column(columns, "reasons") < Reason.SEEN_TYPE))
