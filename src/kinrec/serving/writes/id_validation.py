"""Validating the ids and domains of a write."""

import re
from collections.abc import Callable, Sequence, Set

import numpy as np
import polars as pl

from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.data.input_tables import DEFAULT_DOMAIN
from kinrec.data.readers.tables import NULL_IDS, ROUNDED_ID
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.serving.event_rules import canonicalize_ids
from kinrec.serving.pending_changes import PendingChanges
from kinrec.serving.writes.requests import build_field_error
from kinrec.utils.errors import build_unknown_name_error
from kinrec.utils.limits import MAX_ID_BYTES

#: Returns the path of the field with an index in a batch.
Locator = Callable[[int], Sequence[str | int]]

#: PostgreSQL cannot store NUL, and UTF-8 cannot encode a surrogate.
INVALID_TEXT = re.compile("[\0\ud800-\udfff]")
#: As in a table of text ids, NA can be any id, and None that of an item.
MISSING_USER_IDS = frozenset((*NULL_IDS, ""))
MISSING_ITEM_IDS = MISSING_USER_IDS - {"None"}
ROUNDED_ID_PATTERN = re.compile(ROUNDED_ID)


def locate_field(array_name: str, field_name: str) -> Locator:
    return lambda index: ("body", array_name, index, field_name)


def parse_text(values: Sequence[str | int | None], locate: Locator) -> list[str | None]:
    texts = [None if value is None else str(value) for value in values]
    joined_text = "".join(filter(None, texts))
    if not INVALID_TEXT.search(joined_text) and len(joined_text.encode()) <= MAX_ID_BYTES:
        return texts
    for index, text in enumerate(texts):
        if text and INVALID_TEXT.search(text):
            raise build_field_error(locate(index), "Text must be valid Unicode without the character NUL.")
        if text and len(text.encode()) > MAX_ID_BYTES:
            raise build_field_error(locate(index), f"The text is longer than the limit of {MAX_ID_BYTES:,} bytes.")
    return texts


def parse_ids(values: Sequence[str | int], locate: Locator, missing_ids: Set[str] = MISSING_USER_IDS) -> list[str]:
    """Return the canonical text of `values`. Refuse `missing_ids`, and ids that a reader of tables would refuse."""
    texts = [text or "" for text in parse_text(values, locate)]
    ids = canonicalize_ids(texts)
    for index, text in enumerate(ids):
        if text in missing_ids:
            raise build_field_error(locate(index), f"{text!r} marks a missing value, so it cannot be an id.")
        if ROUNDED_ID_PATTERN.search(texts[index].strip()):
            raise build_field_error(locate(index), "The id was rounded to a float, which merges different ids.")
    return ids


def resolve_domains(
    domains: Sequence[str | None],
    items: Sequence[str],
    snapshot: ModelSnapshot,
    pending: PendingChanges,
    locate: Locator,
) -> list[str]:
    """Return the model's name for each of `domains`. An omitted one is the only domain that has the item."""
    names = list(snapshot.items)
    aliases = {name: name for name in names} | ({None: names[0], DEFAULT_DOMAIN: names[0]} if len(names) == 1 else {})
    resolved_names = [aliases.get(domain, "") for domain in domains]
    if not (unresolved_indices := [index for index, name in enumerate(resolved_names) if not name]):
        return resolved_names
    item_ids = pl.Series([items[index] for index in unresolved_indices])
    is_match = np.array([catalog.find_indices(item_ids) != UNKNOWN_INDEX for catalog in snapshot.items.values()])
    for domain, pending_items in pending.items.items():
        is_match[domain] |= [item in pending_items.new_indices for item in item_ids]
    for index, is_in_domain in zip(unresolved_indices, is_match.T, strict=True):
        if (name := domains[index]) is not None:
            raise build_field_error(locate(index), str(build_unknown_name_error("domain", name[:100], names)))
        if (match_count := is_in_domain.sum()) != 1:
            cause = "is in several domains" if match_count else "is new"
            message = f"domain is required, because the item {cause}. Choose from: {', '.join(names)}."
            raise build_field_error(locate(index), message)
        resolved_names[index] = names[is_in_domain.argmax()]
    return resolved_names
