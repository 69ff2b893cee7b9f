"""Finds the events of one dataset in another, whose vocabularies and event order may differ."""

import numpy as np

from kinrec.data.dataset import Dataset
from kinrec.data.event_columns import COLUMN_DEFAULTS, EventColumns, HashArray, get_column, hash_rows
from kinrec.data.event_log import get_all_item_ids
from kinrec.data.ids import Vocabulary
from kinrec.utils.arrays import BoolArray

#: Times are not compared, since a table without a time column gets its times from the tables that it is loaded with.
COMPARED_COLUMNS = tuple(name for name in COLUMN_DEFAULTS if name not in ("times", "origins"))


def find_events(dataset: Dataset, subset: Dataset) -> dict[str, BoolArray]:
    """Return, for each domain of `dataset`, the mask of the events that `subset` has too.

    Both must use the same feedback rule. If `subset` has only n of a pair's equal events, the n earliest match.
    """
    user_indices, masks = dataset.users.get_indices(subset.users.text), {}
    for name, domain in dataset.domains.items():
        if (subset_domain := subset.domains.get(name)) is None:
            masks[name] = np.zeros(len(domain.events), bool)
            continue
        item_ids = Vocabulary(get_all_item_ids(domain.items, domain.events), has_integer_ids=False)
        item_indices = item_ids.get_indices(get_all_item_ids(subset_domain.items, subset_domain.events))
        columns = subset_domain.events.to_columns()
        columns |= {"users": user_indices[columns["users"]], "items": item_indices[columns["items"]]}
        masks[name] = _match_multiset(_hash_events(domain.events.to_columns()), _hash_events(columns))
    return masks


def _match_multiset(keys: HashArray, subset_keys: HashArray) -> BoolArray:
    """Return the mask of the first n occurrences in `keys` of each key that occurs n times in `subset_keys`."""
    order, mask = np.argsort(keys, kind="stable"), np.empty(len(keys), bool)
    keys, subset_keys = keys[order], np.sort(subset_keys)
    occurrences = np.arange(len(keys)) - np.searchsorted(keys, keys)
    mask[order] = occurrences < np.searchsorted(subset_keys, keys, side="right") - np.searchsorted(subset_keys, keys)
    return mask


def _hash_events(columns: EventColumns) -> HashArray:
    return hash_rows([columns["users"], columns["items"], *(get_column(columns, name) for name in COMPARED_COLUMNS)])
