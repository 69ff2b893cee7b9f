"""The recently served lists of one model, which are reused for as long as they would be computed alike."""

from collections import OrderedDict
from typing import Any, TypeAlias
from weakref import ref

from kinrec.api.overrides import pack_available_mask
from kinrec.api.recommender import Recommender

#: Over all lists. An entry takes about 400 bytes.
MAX_CACHED_ENTRIES = 100_000

Record: TypeAlias = dict[str, Any]
#: The user, the domain and k.
ListKey: TypeAlias = tuple[str, str, int]


class ListCache:
    """The least recently used list is evicted first. Only the batcher's thread uses it."""

    def __init__(self) -> None:
        self._records, self._entry_count = OrderedDict[ListKey, Record](), 0
        #: By domain, the model and the packed mask of available items with which the lists were computed.
        self._states: dict[str, tuple[ref[Recommender], bytes]] = {}

    def clear_if_outdated(self, model: Recommender, domain: str) -> None:
        """An item can become available with time alone, through `published` or the standing rule."""
        state = ref(model), pack_available_mask(model, domain)
        if self._states.setdefault(domain, state) != state:
            self._records, self._entry_count, self._states = OrderedDict(), 0, {domain: state}

    def get_record(self, key: ListKey) -> Record | None:
        if (record := self._records.get(key)) is not None:
            self._records.move_to_end(key)
        return record

    def add_record(self, key: ListKey, record: Record) -> None:
        """`key` must not be in the cache. A list counts as its k entries, so that empty ones are bounded too."""
        self._records[key] = record
        self._entry_count += key[-1] + 1
        while self._entry_count > MAX_CACHED_ENTRIES:
            self._entry_count -= self._records.popitem(last=False)[0][-1] + 1
