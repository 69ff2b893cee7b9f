"""Detecting tables that should share their users but do not, and the likely cause."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import polars as pl

from kinrec.data.dataset import Dataset, Finding
from kinrec.data.ids import get_unique_ids
from kinrec.data.input_tables import DomainTable
from kinrec.utils.arrays import BoolArray, IntArray

#: Fractions of the smaller set of users. An overlap below the first is a finding. One below the second is a finding
#: if normalizing the ids would double it.
MIN_OVERLAP, EXPECTED_OVERLAP = 0.05, 0.5
#: Diagnosing a cause reads every id, so it is limited to this many tables or domains.
MAX_DIAGNOSED_TABLES = 8
ADVICE = "Check which column is the user, and that every table formats ids in the same way."


@dataclass(frozen=True)
class IdSets:
    """The distinct text ids of a table or a domain."""

    users: pl.Series
    items: pl.Series


def count_user_domains(domain_user_indices: Sequence[IntArray], user_count: int) -> IntArray:
    """Return the number of domains of each user, with shape (users,), from each domain's distinct user indices."""
    return np.bincount(np.concatenate(domain_user_indices), minlength=user_count)


def check_overlap(data: Dataset, domain_tables: Mapping[str, Sequence[DomainTable]]) -> Iterator[Finding]:
    """Yield findings on the overlap between domains, between the tables of one domain, and with the links."""
    domain_counts = count_user_domains(list(data.domain_user_indices.values()), len(data.users))
    if len(data.domains) > 1:
        yield from islice(_check_domains(data, domain_counts), MAX_DIAGNOSED_TABLES if len(data.domains) > 2 else 1)
    for tables in domain_tables.values():
        if len(tables) > 1:
            yield from _check_tables(tables[:MAX_DIAGNOSED_TABLES])
    if data.links is not None:
        yield from islice(_check_links(data, data.links, domain_counts > 0), 1)


def _check_domains(data: Dataset, domain_counts: IntArray) -> Iterator[Finding]:
    active_count, low_overlaps = int(np.count_nonzero(domain_counts)), []
    for name, user_indices in data.domain_user_indices.items():
        shared_count = int(np.count_nonzero(domain_counts[user_indices] > 1))
        if shared_count < EXPECTED_OVERLAP * min(len(user_indices), active_count - len(user_indices) + shared_count):
            low_overlaps.append((shared_count / len(user_indices), name))
    for _, name in sorted(low_overlaps)[:MAX_DIAGNOSED_TABLES]:
        other_names, other_counts = [other for other in data.domains if other != name], domain_counts.copy()
        other_counts[data.domain_user_indices[name]] -= 1
        domain_ids = IdSets(data.users.text.gather(data.domain_user_indices[name]), data.items[name].text)
        other_items = pl.concat(data.items[other].text for other in other_names)
        other_ids = IdSets(data.users.text.filter(other_counts > 0), other_items)
        other_label = other_names[0] if len(other_names) == 1 else "the other domains"
        subject = f"{name} and {other_label} share {_format_overlap(domain_ids, other_ids)}."
        is_disjoint = _compute_overlap(domain_ids.users, other_ids.users) < MIN_OVERLAP
        if is_disjoint and (finding := _detect_swapped_columns(domain_ids, other_ids, subject, is_same_domain=False)):
            yield finding
        elif cause := _diagnose_id_format(domain_ids.users, other_ids.users):
            yield Finding("warning", f"{subject} {cause}")
        elif is_disjoint:
            yield Finding("warning", f"{subject} With so little overlap, neither helps the other. {ADVICE}")


def _check_tables(tables: Sequence[DomainTable]) -> Iterator[Finding]:
    """Tables of one domain can hold different users, so a low overlap is a finding only with a diagnosed cause."""
    first_ids, *other_id_sets = (
        IdSets(*(get_unique_ids(table.rows[role]).cast(pl.String) for role in ("user", "item"))) for table in tables
    )
    for table, ids in zip(tables[1:], other_id_sets, strict=True):
        subject = f"{table.location} and {tables[0].location} share {_format_overlap(ids, first_ids)}."
        if finding := _detect_swapped_columns(ids, first_ids, subject, is_same_domain=True):
            yield finding
        elif cause := _diagnose_id_format(ids.users, first_ids.users):
            yield Finding("warning", f"{subject} {cause}")


def _check_links(data: Dataset, links: pl.DataFrame, is_active: BoolArray) -> Iterator[Finding]:
    endpoints = {f"{endpoint.name}s of": get_unique_ids(endpoint) for endpoint in links}
    for label, user_indices in {"users in": get_unique_ids(pl.concat(endpoints.values())), **endpoints}.items():
        overlap = is_active[user_indices.to_numpy()].sum() / min(len(user_indices), is_active.sum())
        if overlap >= EXPECTED_OVERLAP:
            continue
        linked_ids, active_ids = data.users.text.gather(user_indices), data.users.text.filter(is_active)
        cause = _diagnose_id_format(linked_ids, active_ids)
        if overlap < MIN_OVERLAP or cause:
            if not cause and any(_compute_containment(linked_ids, items.text) > 0.9 for items in data.items.values()):
                cause = "They are ids of items, so columns are probably swapped: check which is the user."
            shared_count = _count_shared(linked_ids, active_ids)
            subject = f"{shared_count:,} of the {len(linked_ids):,} {label} the links appear in the interactions."
            is_unusable = overlap == 0 and label == "users in"
            # A few accounts that everyone follows need no interactions of their own.
            if cause or label != "targets of":
                yield Finding("error" if is_unusable else "warning", f"{subject} {cause or ADVICE}")


def _detect_swapped_columns(first: IdSets, second: IdSets, subject: str, is_same_domain: bool) -> Finding | None:
    """Numbered items match numbered users by chance, but then the items of `first` and `second` match as well."""
    cross_matches = [
        (_compute_containment(ids.items, other_ids.users), len(ids.items))
        for ids, other_ids in ((first, second), (second, first))
    ]
    fraction, item_count = max(cross_matches)
    is_likely = fraction > 0.5
    is_certain = (
        is_likely and not _count_shared(first.users, second.users) and not _count_shared(first.items, second.items)
    )
    if is_same_domain:
        direct_match = min(
            _compute_containment(first.users, second.users), _compute_containment(first.items, second.items)
        )
        is_likely = (
            min(cross_matches[0][0], _compute_containment(first.users, second.items)) > 0.9 and direct_match < 0.7
        )
    if not (is_certain or is_likely):
        return None
    return Finding(
        "error" if is_certain else "warning",
        f"{subject} But {round(fraction * item_count):,} of the {item_count:,} items of one are users of the other, so "
        "the user and item columns are probably swapped in one of them.",
    )


def _diagnose_id_format(first_ids: pl.Series, second_ids: pl.Series) -> str | None:
    """Describe the first of `ID_NORMALIZERS` that would double the overlap, if any does."""
    overlap = _compute_overlap(first_ids, second_ids)
    for cause, normalize_ids in ID_NORMALIZERS.items() if overlap < EXPECTED_OVERLAP else ():
        first_keys, second_keys = (
            pl.DataFrame({"id": ids, "key": normalize_ids(ids)}).unique("key") for ids in (first_ids, second_ids)
        )
        matches = first_keys.join(second_keys, on="key").sort("id")
        if len(matches) / min(len(first_ids), len(second_ids)) >= max(2 * overlap, overlap + 2 * MIN_OVERLAP):
            example = matches.filter(pl.col("id") != pl.col("id_right")).row(0, named=True)
            return (
                f"The likely cause is {cause}, as in {example['id']!r} and {example['id_right']!r}: "
                f"without that difference, {len(matches):,} would match."
            )
    return None


def _strip_common_prefix(ids: pl.Series) -> pl.Series:
    """Trailing digits of the common prefix are kept, since they belong to the numbers."""
    prefix = os.path.commonprefix([str(ids.min()), str(ids.max())])  # noqa: RUF071 - these are not paths
    return ids.str.strip_prefix(prefix.rstrip("0123456789")) if len(ids) > 1 else ids


def _strip_zeros(ids: pl.Series) -> pl.Series:
    return ids.str.replace(r"^(\D*)0+(\d)", "${1}${2}").str.replace(r"[.,]0+$", "")


ID_NORMALIZERS: dict[str, Callable[[pl.Series], pl.Series]] = {
    "letter case": lambda ids: ids.str.to_lowercase(),
    "zeros before or after a number": _strip_zeros,
    "the encoding of accents": lambda ids: ids.str.normalize("NFKC"),
    "a prefix": _strip_common_prefix,
    "a suffix": lambda ids: _strip_common_prefix(ids.str.reverse()).str.reverse(),
    "a prefix, with zeros or letter case": lambda ids: _strip_zeros(_strip_common_prefix(ids)).str.to_lowercase(),
}


def _count_shared(first_ids: pl.Series, second_ids: pl.Series) -> int:
    return int(first_ids.is_in(second_ids.implode()).sum())


def _compute_containment(first_ids: pl.Series, second_ids: pl.Series) -> float:
    return _count_shared(first_ids, second_ids) / len(first_ids)


def _compute_overlap(first_ids: pl.Series, second_ids: pl.Series) -> float:
    return _count_shared(first_ids, second_ids) / min(len(first_ids), len(second_ids))


def _format_overlap(first: IdSets, second: IdSets) -> str:
    return f"{_count_shared(first.users, second.users):,} users, of {len(first.users):,} and {len(second.users):,}"
