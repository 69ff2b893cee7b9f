"""A domain's events in unlinked temporary files, which are written a range of users at a time and then mapped."""

import tempfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from kinrec.data.attribute_updates import AttributeInput
from kinrec.data.blocks import slice_blocks, split_users
from kinrec.data.catalogs import CatalogLayout, extend_item_ids
from kinrec.data.event_columns import COLUMN_DEFAULTS
from kinrec.data.event_log import DomainEvents, MergedPairs
from kinrec.data.fitted_data import FittedData
from kinrec.data.ids import Vocabulary
from kinrec.utils.arrays import IntArray, build_indptr
from kinrec.utils.errors import KinrecError


class ColumnFile:
    """An array that grows in a file. Its type widens to hold every value."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._dtype: np.dtype[Any] = np.dtype(bool)  # Every other type is wider.
        self.length = 0

    def __del__(self) -> None:
        with suppress(OSError, AttributeError):  # A write, or the creation of the file, may have failed.
            self._file.close()

    def append(self, values: NDArray[Any]) -> None:
        dtype = np.result_type(self._dtype, values)
        if self.length and dtype != self._dtype:
            written = self.map_array()
            self._file, self._dtype, self.length = tempfile.TemporaryFile(), dtype, 0  # noqa: SIM115
            self.append(written)
        self._dtype, self.length = dtype, self.length + len(values)
        for rows in slice_blocks(len(values)):
            self._file.write(np.ascontiguousarray(values[rows], dtype).data)
        self._file.flush()

    def pad_to_length(self, length: int, value: np.generic) -> None:
        """Append `value` up to `length`."""
        self.append(np.broadcast_to(value, length - self.length))

    def map_array(self) -> NDArray[Any]:
        """Return the values. The file is deleted with the array."""
        with self._file:
            return np.asarray(np.memmap(self._file, self._dtype)) if self.length else np.empty(0, self._dtype)


class EventFiles:
    """The events of consecutive ranges of users, and their merged pairs."""

    def __init__(self) -> None:
        self._events, self._pairs, self._seen = (defaultdict[str, ColumnFile](ColumnFile) for _ in range(3))

    def append(self, block: DomainEvents) -> None:
        pairs, matrix = block.pairs, block.pairs.matrix
        seen = block.build_matrix(matrix.data[:0], matrix.indices[:0], np.zeros_like(matrix.indptr))
        seen = seen if pairs.non_positive_matrix is None else pairs.non_positive_matrix
        pair_columns = {"items": matrix.indices, "data": matrix.data, "weights": pairs.weights, "times": pairs.times}
        try:
            _append_columns(self._events, block.indptr, block.stored_columns)
            _append_columns(self._pairs, matrix.indptr, pair_columns)
            _append_columns(self._seen, seen.indptr, {"items": seen.indices, "data": seen.data})
        except OSError as error:
            raise KinrecError(
                f"Cannot write the events to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a larger disk."
            ) from error

    def map_events(self, layout: CatalogLayout) -> DomainEvents:
        """Return the events, whose items have the indices of `layout`, with their `pairs` set."""
        columns, pairs, seen = map(_map_columns, (self._events, self._pairs, self._seen))
        events = DomainEvents(len(layout.catalog), **columns, unlisted_ids_json=layout.unlisted_ids_json)
        if len(pairs["items"]) == len(events):  # As in `DomainEvents.pairs`, so that a model file stores them once.
            pairs |= columns
            if events.weights is not None and events.weights.dtype == np.float32:
                pairs["data"] = events.weights
        matrix, seen_matrix = (
            events.build_matrix(part["data"], part["items"], part["indptr"]) for part in (pairs, seen)
        )
        vars(events)["pairs"] = MergedPairs(
            matrix, pairs["weights"], pairs.get("times"), seen_matrix if seen_matrix.nnz else None
        )
        return events


def add_attribute_ids(data: FittedData, attribute_input: AttributeInput) -> FittedData:
    """Return `data` with the ids of `attribute_input`. Unlike `extend_data`, it copies no domain into memory."""
    log, users = data.interactions.event_log, data.users.extend([rows.ids for rows in attribute_input.users])
    items, domains, old_users = dict(data.items), list(log.domains), data.users.get_old_indices(users)
    for index, (name, catalog) in enumerate(data.items.items()):
        new_ids = [rows.ids for rows in attribute_input.items.get(name, ())]
        if len(users) > len(data.users) or len(catalog.extend(new_ids)) > len(catalog):
            items[name], domains[index] = _reindex_domain(catalog, domains[index], new_ids, old_users)
    return data.replace_events(users, items, replace(log, domains=tuple(domains)))


def _reindex_domain(
    catalog: Vocabulary, events: DomainEvents, new_ids: list[pl.Series], old_users: IntArray
) -> tuple[Vocabulary, DomainEvents]:
    """`old_users` has each user's index in `events`, or -1."""
    item_ids, item_indices = extend_item_ids(catalog, events, new_ids)
    is_listed = item_ids.text.is_in(pl.concat([catalog.text, *new_ids]).implode()).to_numpy()
    layout, files = CatalogLayout.from_masks(item_ids, is_listed), EventFiles()
    for users in split_users(build_indptr(np.append(np.diff(events.indptr), 0)[old_users])):
        block = events.take_users(old_users[users])
        columns = block.to_columns() | {"items": item_indices[block.items]}
        files.append(layout.build_events(columns, block.user_count, len(block)))
    return layout.catalog, files.map_events(layout)


def _append_columns(files: dict[str, ColumnFile], indptr: IntArray, columns: dict[str, Any]) -> None:
    """An optional column that only some blocks have is filled with its default in the others."""
    start = files["items"].length
    files["counts"].append(np.diff(indptr))
    for name, values in columns.items():
        if values is not None:
            if files[name].length < start:
                files[name].pad_to_length(start, COLUMN_DEFAULTS[name])
            files[name].append(values)
    for name in files.keys() & COLUMN_DEFAULTS.keys():
        files[name].pad_to_length(files["items"].length, COLUMN_DEFAULTS[name])


def _map_columns(files: dict[str, ColumnFile]) -> dict[str, NDArray[Any]]:
    columns = {name: file.map_array() for name, file in files.items()}
    columns["indptr"] = build_indptr(columns.pop("counts")).astype(np.int32)
    return columns
