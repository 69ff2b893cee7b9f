"""Resolving the users and items that a request names to indices."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import polars as pl

from kinrec.data.ids import UNKNOWN_INDEX, Vocabulary, clean_ids, count_known_ids
from kinrec.data.input_tables import Tables, flatten_tables
from kinrec.data.read_options import ReadOptions
from kinrec.data.readers.columns import ITEM_SCHEMA, TITLE_SCHEMA, USER_SCHEMA, ColumnSpec, TableSchema
from kinrec.data.readers.tables import TableInput, is_table, read_table
from kinrec.utils.arrays import IntArray
from kinrec.utils.errors import KinrecError, build_unknown_name_error

#: One id, several ids, or a table. A string is always an id here, so a file is passed as a `Path`.
Selection: TypeAlias = str | int | Iterable[Any] | TableInput
EXCLUSION_SCHEMA = replace(ITEM_SCHEMA, optional=(*ITEM_SCHEMA.optional, "user"))


class UserExclusions(NamedTuple):
    """Pairs of a user and an item that must not be listed."""

    #: Text ids, with shape (pairs,).
    user_ids: pl.Series
    #: Per domain, each pair's item index or UNKNOWN_INDEX.
    item_indices: list[IntArray]


@dataclass(frozen=True)
class Selector:
    """Reads the selections of one request, and records what it could not use."""

    users: Vocabulary
    item_vocabularies: Mapping[str, Vocabulary]
    options: ReadOptions
    #: Counts of the skipped rows and unknown ids, by reason.
    notes: Counter[str] = field(default_factory=Counter)
    #: For each selection's label, its ids that the model lacks, in input order. Labels without any are absent.
    unknown_ids: dict[str, list[str]] = field(default_factory=dict)

    def read_user_ids(self, selection: Selection, label: str = "users") -> pl.Series:
        """Return the distinct user ids as strings, in input order. A list may mix ids and tables."""
        if isinstance(selection, list) and selection and is_table(selection[-1]) and not isinstance(selection[-1], str):
            return pl.concat(self.read_user_ids(element, label) for element in selection).unique(maintain_order=True)
        return self._read_rows(selection, USER_SCHEMA, [self.users], label)["user"]

    def read_user_indices(self, selection: Selection, label: str) -> IntArray:
        """Return the index of each distinct user, or UNKNOWN_INDEX, and record the unknown ids under `label`."""
        ids = self.read_user_ids(selection, label)
        indices = self.users.find_indices(ids)
        self._record_unknown_ids("users", label, ids.filter(indices == UNKNOWN_INDEX))
        return indices

    def read_items(self, selection: Selection, label: str) -> tuple[pl.DataFrame, list[IntArray]]:
        """Return the distinct rows of `selection` and, per domain, each row's item index or UNKNOWN_INDEX."""
        rows = self._read_rows(selection, ITEM_SCHEMA, self.item_vocabularies.values(), label)
        return rows, self._resolve_items(rows, label)

    def read_exclusions(self, selection: Selection) -> tuple[list[IntArray], UserExclusions | None]:
        """Return the indices of `read_items` for the rows without a user, and the other rows.

        `selection` can also map users to their items.
        """
        spec = ColumnSpec(EXCLUSION_SCHEMA, self.options)
        if isinstance(selection, Mapping) and not spec.has_required_columns(list(map(str, selection))):
            rows = _build_pairs(selection)
        else:
            rows = self._read_rows(selection, EXCLUSION_SCHEMA, self.item_vocabularies.values(), "exclude")
        indices = self._resolve_items(rows, "exclude")
        if "user" not in rows or not (has_user := rows["user"].is_not_null().to_numpy()).any():
            return indices, None
        exclusions = UserExclusions(rows["user"].drop_nulls(), [items[has_user] for items in indices])
        return [items[~has_user] for items in indices], exclusions

    def read_titles(self, tables: Tables) -> list[pl.Series]:
        """Return, per domain, the first title of each item, or null."""
        titles = [pl.repeat(None, len(items), dtype=pl.String, eager=True) for items in self.item_vocabularies.values()]
        for domain_name, table_input in flatten_tables(tables):
            table = read_table(table_input, ColumnSpec(TITLE_SCHEMA, self.options), "The table of items")
            rows = table.rows.select(list(table.header)).cast(pl.String).drop_nulls(["item", "title"])
            rows = rows.with_columns(domain=pl.lit(domain_name)) if domain_name else rows
            indices = self._find_item_indices(rows, table.location)
            if np.equal(indices, UNKNOWN_INDEX).all():
                raise KinrecError(
                    f"{table.location} has a title for none of the model's items. Is its item column right?"
                )
            advice = "Name it, as in --items NAME=PATH, or give"
            _check_single_domain(rows, indices, f"In {table.location}, the", advice)
            for domain_index, domain_indices in enumerate(indices):
                items, first_rows = np.unique(domain_indices, return_index=True)
                is_known = items != UNKNOWN_INDEX
                new_titles = titles[domain_index].clear(len(titles[domain_index]))
                new_titles = new_titles.scatter(items[is_known], rows["title"].gather(first_rows[is_known]))
                titles[domain_index] = titles[domain_index].fill_null(new_titles)
        return titles

    def read_basket(self, selection: Selection) -> list[IntArray]:
        """Return, per domain, the distinct indices of the basket's items, in the order of their last occurrence."""
        rows = self._read_rows(selection, ITEM_SCHEMA, self.item_vocabularies.values(), "the basket", "last")
        indices = self._resolve_items(rows, "the basket")
        _check_single_domain(rows, indices, "The basket's", "Give")
        return [np.array(list(dict.fromkeys(items[items != UNKNOWN_INDEX])), np.int32) for items in indices]

    def _resolve_items(self, rows: pl.DataFrame, label: str) -> list[IntArray]:
        indices = self._find_item_indices(rows, label)
        self._record_unknown_ids("items", label, rows["item"].filter(np.max(indices, axis=0) == UNKNOWN_INDEX))
        return indices

    def _record_unknown_ids(self, entity: str, label: str, ids: pl.Series) -> None:
        self.notes[f"{entity} in {label} that the model lacks"] += len(ids)
        if len(ids):
            self.unknown_ids.setdefault(label, []).extend(ids)

    def _find_item_indices(self, rows: pl.DataFrame, label: str) -> list[IntArray]:
        domains = list(self.item_vocabularies)
        # A single-domain model ignores a `domain` column that never names its domain.
        uses_domain_column = "domain" in rows.columns and (len(domains) > 1 or domains[0] in rows["domain"])
        if uses_domain_column and len(rows) and not rows["domain"].is_in(domains).fill_null(True).any():
            raise build_unknown_name_error(f"domain, as in {label},", rows["domain"][0], domains)
        indices = [items.find_indices(rows["item"]) for items in self.item_vocabularies.values()]
        if not uses_domain_column:
            return indices
        return [
            np.where(rows["domain"].fill_null(name) == name, domain_indices, UNKNOWN_INDEX)
            for name, domain_indices in zip(domains, indices, strict=True)
        ]

    def _read_rows(
        self,
        selection: Selection,
        schema: TableSchema,
        vocabularies: Collection[Vocabulary],
        label: str,
        keep: Literal["first", "last"] = "first",
    ) -> pl.DataFrame:
        """Return the distinct rows as strings, in input order. `keep` selects the position of a repeated row."""
        [role] = schema.required
        if is_table(selection) and not isinstance(selection, str):
            count_known = partial(count_known_ids, vocabularies=vocabularies)
            table = read_table(selection, ColumnSpec(schema, self.options, count_known), label)
            rows = table.rows.select(list(table.header))
            self.notes.update(table.notes)
        else:
            ids = _build_id_column(selection, label)
            if len(ids) == ids.count() == 1:  # Each query on a frame would cost more than the rest of this call.
                return ids.cast(pl.String).to_frame(role)
            rows = ids.to_frame(role)
        self.notes[f"rows of {label} left out for a missing id"] += rows[role].null_count()
        return rows.drop_nulls(role).cast(pl.String).unique(keep=keep, maintain_order=True)


def _check_single_domain(rows: pl.DataFrame, indices: list[IntArray], subject: str, advice: str) -> None:
    if len(ambiguous := rows["item"].filter(np.not_equal(indices, UNKNOWN_INDEX).sum(axis=0) > 1)):
        raise KinrecError(f"{subject} item {ambiguous[0]!r} is in several domains. {advice} it a domain column.")


def _build_pairs(items_by_user: Mapping[Any, Any]) -> pl.DataFrame:
    """Return `user, item` as strings."""
    item_columns = [_build_id_column(items, "exclude").cast(pl.String) for items in items_by_user.values()]
    user_ids = _build_id_column(list(items_by_user), "exclude").cast(pl.String)
    user_indices = np.repeat(np.arange(len(user_ids)), np.array(list(map(len, item_columns)), int))
    item_ids = pl.concat([pl.Series(dtype=pl.String), *item_columns])
    return pl.DataFrame({"user": user_ids[user_indices], "item": item_ids}).drop_nulls("item")


def _build_id_column(ids: Any, label: str) -> pl.Series:
    values = [ids] if isinstance(ids, str | Real) else ids.tolist() if hasattr(ids, "tolist") else ids
    try:
        column = pl.Series(values)
    except TypeError:
        if not isinstance(values, Iterable):
            raise KinrecError(f"{label} must be ids or a table, not {type(ids).__name__}.") from None
        return pl.concat(clean_ids(pl.Series([value]), label).cast(pl.String) for value in values)  # Mixed types.
    return clean_ids(column, label)
