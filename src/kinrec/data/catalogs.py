"""Building a domain's catalog together with the events that index it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from kinrec.data.event_columns import EventColumns, get_column
from kinrec.data.event_log import DomainEvents, get_all_item_ids
from kinrec.data.feedback import Reason
from kinrec.data.ids import Vocabulary
from kinrec.utils.arrays import BoolArray, IntArray


@dataclass(frozen=True)
class CatalogLayout:
    """The order of a domain's items in its events: the catalog, and then the unlisted items."""

    catalog: Vocabulary
    #: For each id of the vocabulary that the layout is built from, its index in this order. None if they are equal.
    new_indices: IntArray | None = None
    unlisted_ids_json: IntArray | None = None

    @classmethod
    def from_masks(cls, item_ids: Vocabulary, is_listed: BoolArray, is_used: BoolArray | bool = True) -> Self:
        """The ids that are neither listed nor used are dropped."""
        if is_listed.all():
            return cls(item_ids)
        catalog, is_unlisted = replace(item_ids, text=item_ids.text.filter(is_listed)), is_used & ~is_listed
        new_indices = np.where(is_listed, np.cumsum(is_listed), len(catalog) + np.cumsum(is_unlisted)) - 1
        unlisted_json = np.frombuffer(json.dumps(item_ids.text.filter(is_unlisted).to_list()).encode(), np.uint8)
        return cls(catalog, new_indices.astype(np.int32), unlisted_json if is_unlisted.any() else None)

    def build_events(self, columns: EventColumns, user_count: int, stored_count: int = 0) -> DomainEvents:
        """As `DomainEvents.from_columns`, for `items` that index the vocabulary that the layout is built from."""
        if self.new_indices is not None:
            columns = columns | {"items": self.new_indices[columns["items"]]}
        events = DomainEvents.from_columns(columns, user_count, len(self.catalog), stored_count)
        return replace(events, unlisted_ids_json=self.unlisted_ids_json)


def build_domain(
    columns: EventColumns,
    item_ids: Vocabulary,
    user_count: int,
    stored_count: int = 0,
    listed_ids: pl.Series | None = None,
) -> tuple[Vocabulary, DomainEvents]:
    """Return the catalog and the events of `columns`, whose `items` index `item_ids`. Unused ids are dropped.

    `stored_count` is that of `DomainEvents.from_columns`. `listed_ids` need no positive event to be in the catalog.
    """
    is_used, is_listed = np.zeros(len(item_ids), bool), find_listed_items(columns, len(item_ids))
    is_used[columns["items"]] = True
    if listed_ids is not None:
        is_listed |= item_ids.text.is_in(listed_ids.implode()).to_numpy()
    layout = CatalogLayout.from_masks(item_ids, is_listed, is_used)
    return layout.catalog, layout.build_events(columns, user_count, stored_count)


def find_listed_items(columns: EventColumns, item_count: int) -> BoolArray:
    """Return the mask of the items that have a positive event, with shape (item_count,)."""
    is_listed = np.zeros(item_count, bool)
    is_listed[columns["items"][get_column(columns, "reasons") < Reason.SEEN_TYPE]] = True
    return is_listed


def reindex_items(
    catalog: Vocabulary, events: DomainEvents, new_ids: Sequence[pl.Series] = ()
) -> tuple[Vocabulary, EventColumns]:
    """Return one vocabulary of the catalog, the unlisted items and `new_ids`, and `events` with indices into it."""
    columns = events.to_columns()
    if events.unlisted_ids_json is None and not new_ids:
        return catalog, columns
    item_ids, new_indices = extend_item_ids(catalog, events, new_ids)
    if len(item_ids) > len(catalog):
        columns["items"] = new_indices[columns["items"]]
    return item_ids, columns


def extend_item_ids(
    catalog: Vocabulary, events: DomainEvents, new_ids: Sequence[pl.Series]
) -> tuple[Vocabulary, IntArray]:
    """Return the vocabulary of `reindex_items`, and the index in it of each item of `events`."""
    old_ids = get_all_item_ids(catalog, events)
    item_ids = replace(catalog, text=old_ids if len(old_ids) == len(catalog) else old_ids.sort()).extend(new_ids)
    if len(item_ids) == len(catalog):
        return item_ids, np.arange(len(catalog), dtype=np.int32)
    return item_ids, item_ids.get_indices(old_ids)
