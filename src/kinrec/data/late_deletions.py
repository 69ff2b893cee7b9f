"""Finding what a model must forget for deletions that were recorded elsewhere: in another model, or in a store."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from kinrec.data.event_batches import EventBatch
from kinrec.data.event_columns import Origin, get_column, take_events
from kinrec.data.event_log import get_all_item_ids
from kinrec.data.fitted_data import FittedData
from kinrec.data.forgetting import find_forgotten_events
from kinrec.data.tombstones import Tombstones


@dataclass(frozen=True)
class LateDeletions:
    """A user who has returned is forgotten whole, so that their embedding starts again, and gets their events back."""

    user_ids: pl.Series
    #: The events of those users, and with them as items, that are dated after the deletion.
    later_events: list[EventBatch]
    #: The model's tombstones afterward. They are the same object if they have not changed.
    tombstones: Tombstones

    @classmethod
    def from_tombstones(
        cls, data: FittedData, tombstones: Tombstones, last_import_time: float, new_user_ids: pl.Series | None = None
    ) -> Self:
        """Find the users of `tombstones` whose deletion `data` has not applied yet.

        Args:
            last_import_time: The Unix time at which the tables of `data` were last read. A later deletion removes all
                events of its user, even those that are dated in the future.
            new_user_ids: Users whose events are about to be added. Their deletions count as applied.
        """
        log = data.interactions.event_log
        item_ids = [get_all_item_ids(data.vocabularies[index], log.domains[index]) for index in log.user_item_domains]
        ids = pl.concat([data.users.text, *item_ids, *([] if new_user_ids is None else [new_user_ids])]).unique()
        times = tombstones.get_deletion_times(ids)
        ids, times = ids.filter(~np.isnan(times)), times[~np.isnan(times)]
        if log.tombstones:
            is_applied = log.tombstones.get_deletion_times(ids) >= times
            ids, times = ids.filter(~is_applied), times[~is_applied]
        merged = log.tombstones.merge(tombstones).add_ids(ids, times) if log.tombstones else tombstones
        if ids.is_empty():
            return cls(ids, [], merged)
        cutoffs = Tombstones().add_ids(ids, np.where(times < last_import_time, times, np.inf))
        later_events, outdated_ids = _split_events(data, ids, cutoffs)
        # Links and attributes have no times. They stay if every event of their user is later than the deletion.
        returned_ids = _collect_user_ids(data, later_events)
        is_known = ids.is_in(pl.concat([data.users.text, *item_ids]).implode())
        ids = ids.filter(is_known & (ids.is_in(outdated_ids.implode()) | ~ids.is_in(returned_ids.implode())))
        return cls(ids, _split_events(data, ids, cutoffs)[0], merged)


def _split_events(data: FittedData, user_ids: pl.Series, cutoffs: Tombstones) -> tuple[list[EventBatch], pl.Series]:
    """Return the events of `user_ids` that follow `cutoffs`, and the users of their other events."""
    log, later_events, earlier_events = data.interactions.event_log, [], []
    is_selected_user = data.users.text.is_in(user_ids.implode()).to_numpy()
    for index, (name, events) in enumerate(zip(data.items, log.domains, strict=True)):
        item_ids, is_selected = get_all_item_ids(data.items[name], events), is_selected_user[events.users]
        if index in log.user_item_domains:
            is_selected |= item_ids.is_in(user_ids.implode()).to_numpy()[events.items]
        if not is_selected.any():
            continue
        columns = take_events(events.to_columns(), is_selected)
        # An event from a store was received before the deletion, and an undated one has the time of another.
        is_dated = get_column(columns, "origins") == Origin.TABLE
        ids = data.users.text[columns.pop("users")], item_ids[columns.pop("items")]
        batch = EventBatch(name, *ids, columns, np.zeros(len(is_dated), np.int32))
        is_later = is_dated & ~find_forgotten_events(
            batch, cutoffs, log.ticks_per_second, index in log.user_item_domains
        )
        later_events.append(batch.filter(is_later, Counter(), ""))
        earlier_events.append(batch.filter(~is_later, Counter(), ""))
    return list(filter(len, later_events)), _collect_user_ids(data, earlier_events)


def _collect_user_ids(data: FittedData, batches: list[EventBatch]) -> pl.Series:
    names = {list(data.items)[index] for index in data.interactions.event_log.user_item_domains}
    item_ids = [batch.item_ids for batch in batches if batch.domain in names]
    return pl.concat([data.users.text.clear(), *(batch.user_ids for batch in batches), *item_ids])
