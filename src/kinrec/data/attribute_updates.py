"""Adding input tables of attributes to the data of a load or an update."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl

from kinrec.data.attribute_merging import merge_rows
from kinrec.data.attributes import Attributes, AttributeTable
from kinrec.data.catalogs import build_domain, reindex_items
from kinrec.data.fitted_data import FittedData
from kinrec.data.ids import UNKNOWN_INDEX, Vocabulary, clean_ids, count_known_ids
from kinrec.data.input_tables import DEFAULT_DOMAIN, Tables, flatten_tables
from kinrec.data.read_options import ReadOptions
from kinrec.data.readers.attribute_tables import AttributeRows, read_attribute_rows
from kinrec.data.readers.columns import ITEM_ATTRIBUTE_SCHEMA, USER_ATTRIBUTE_SCHEMA, ColumnSpec, TableSchema
from kinrec.data.tombstones import Tombstones
from kinrec.utils.errors import KinrecError, attach_argument_name, build_unknown_name_error


@dataclass(frozen=True)
class AttributeInput:
    """The attribute tables of one call. A later table overrides an earlier one."""

    #: By domain name.
    items: dict[str, list[AttributeRows]]
    users: list[AttributeRows]
    read_options: ReadOptions
    #: The number of dropped rows and values, by reason.
    notes: Counter[str] = field(default_factory=Counter)

    @classmethod
    def read(cls, items: Tables | None, users: Tables | None, data: FittedData, options: ReadOptions) -> Self:
        """Read the tables, and assign each item to a domain of `data`. The rows of forgotten ids are dropped."""
        self, log = cls({}, [], options), data.interactions.event_log
        with attach_argument_name("items"):
            spec = _build_spec(ITEM_ATTRIBUTE_SCHEMA, options, data.items.values())
            for name, table_input in () if items is None else flatten_tables(items):
                table = read_attribute_rows(table_input, spec, "The table of items", self.notes)
                for domain, rows in _split_by_domain(table, name, spec, data.items, self.notes):
                    rows = _drop_forgotten_rows(rows, log.item_tombstones.get(domain), "item", self.notes)
                    self.items.setdefault(domain, []).append(rows)
        with attach_argument_name("user_features"):
            spec = _build_spec(USER_ATTRIBUTE_SCHEMA, options, [data.users])
            for _, table_input in () if users is None else flatten_tables(users):
                rows = read_attribute_rows(table_input, spec, "The table of user features", self.notes)
                # A forgotten user who has returned with later events is known again.
                self.users.append(_drop_forgotten_rows(rows, log.tombstones, "user", self.notes, data.users))
        return self

    @property
    def tables(self) -> list[AttributeRows]:
        return [*(rows for tables in self.items.values() for rows in tables), *self.users]

    def extend_data(self, data: FittedData) -> FittedData:
        """Return `data` with these rows. Their ids join the vocabularies."""
        log, users = data.interactions.event_log, data.users.extend([rows.ids for rows in self.users])
        items, domains = dict(data.items), list(log.domains)
        if len(users) > len(data.users):
            domains = list(log.take_users(data.users.get_old_indices(users)).domains)
        for index, (name, catalog) in enumerate(data.items.items()):
            new_ids = [rows.ids for rows in self.items.get(name, ())]
            if any((catalog.find_indices(ids) == UNKNOWN_INDEX).any() for ids in new_ids):
                item_ids, columns = reindex_items(catalog, domains[index], new_ids)
                listed_ids = pl.concat([catalog.text, *new_ids])
                items[name], domains[index] = build_domain(
                    columns, item_ids, len(users), len(domains[index]), listed_ids
                )
        data = data.replace_events(users, items, replace(log, domains=tuple(domains)))

        attributes = data.interactions.attributes
        item_tables = dict(attributes.items)
        for index, (name, catalog) in enumerate(items.items()):
            if table := self._merge_tables(item_tables.get(index), catalog, self.items.get(name, ()), "item"):
                item_tables[index] = table
        attributes = Attributes(self._merge_tables(attributes.users, users, self.users, "user"), item_tables)
        return replace(data, interactions=replace(data.interactions, attributes=attributes))

    def _merge_tables(
        self, table: AttributeTable | None, ids: Vocabulary, tables: Sequence[AttributeRows], role: str
    ) -> AttributeTable | None:
        for rows in (rows for rows in tables if len(rows.ids)):
            is_last = rows.ids.is_last_distinct()
            self.notes[f"rows of {role} attributes replaced by a later row of their id"] += int((~is_last).sum())
            rows = rows.filter(is_last)
            table = table or AttributeTable.create_empty(len(ids))
            table = merge_rows(table, rows, ids.find_indices(rows.ids), self.read_options, self.notes)
        return table


def _build_spec(schema: TableSchema, options: ReadOptions, vocabularies: Collection[Vocabulary]) -> ColumnSpec:
    # Column numbers describe the event tables.
    columns = {role: name for role, name in options.columns.items() if not name.isdecimal()}
    return ColumnSpec(schema, replace(options, columns=columns), lambda ids: count_known_ids(ids, vocabularies))


def _drop_forgotten_rows(
    rows: AttributeRows,
    tombstones: Tombstones | None,
    role: str,
    notes: Counter[str],
    known_ids: Vocabulary | None = None,
) -> AttributeRows:
    if tombstones is None:
        return rows
    is_allowed = ~tombstones.contains_ids(rows.ids)
    if known_ids is not None:
        is_allowed |= known_ids.find_indices(rows.ids) != UNKNOWN_INDEX
    notes[f"rows of attributes left out because their {role} was forgotten"] += int((~is_allowed).sum())
    return rows.filter(pl.Series(is_allowed))


def _split_by_domain(
    rows: AttributeRows, name: str | None, spec: ColumnSpec, catalogs: Mapping[str, Vocabulary], notes: Counter[str]
) -> Iterator[tuple[str, AttributeRows]]:
    """A row's domain is the table's `name`, or its `domain` cell, or else the one that has its id."""
    domains, row_domains = list(catalogs), pl.repeat(None, len(rows.ids), dtype=pl.String, eager=True)
    if name is not None and name not in domains and (len(domains) > 1 or name != DEFAULT_DOMAIN):
        raise build_unknown_name_error(f"domain, as for {rows.location},", name, domains)
    if "domain" in spec.roles and (groups := spec.find_candidates("domain", rows.cells.columns)):
        column = clean_ids(rows.cells.to_series(groups[0][0]), rows.location).cast(pl.String)
        # With one domain, a column that never names it is an attribute, such as the site of an article.
        if len(domains) > 1 or domains[0] in column or not column.count():
            rows, row_domains = replace(rows, cells=rows.cells.drop(column.name)), column
    if name is not None or len(domains) == 1:
        domains = [name] if name and name in catalogs else domains
        row_domains = row_domains.fill_null(domains[0])
    elif row_domains.null_count():
        row_domains = _infer_domains(rows, row_domains, catalogs)
    is_assigned = row_domains.is_in(domains).fill_null(False)
    if len(row_domains) and not is_assigned.any():
        raise build_unknown_name_error(f"domain, as in {rows.location},", row_domains.drop_nulls()[0], domains)
    notes["rows of item attributes left out for a missing or unknown domain"] += int((~is_assigned).sum())
    for domain in domains:
        if (row_mask := row_domains.eq_missing(domain)).any() or row_domains.is_empty():
            yield domain, rows if row_mask.all() else rows.filter(row_mask)


def _infer_domains(rows: AttributeRows, row_domains: pl.Series, catalogs: Mapping[str, Vocabulary]) -> pl.Series:
    """Fill the nulls of `row_domains`. If every known id is in one domain, the unknown ids are new items of it."""
    is_match = np.array([catalog.find_indices(rows.ids) != UNKNOWN_INDEX for catalog in catalogs.values()])
    match_counts, names = is_match.sum(axis=0), pl.Series(list(catalogs))
    advice = "Name the table, as in --items NAME=PATH, or give it a domain column."
    if (is_ambiguous := (match_counts > 1) & row_domains.is_null().to_numpy()).any():
        raise KinrecError(
            f"In {rows.location}, the item {rows.ids.filter(is_ambiguous)[0]!r} is in several domains. {advice}"
        )
    row_domains = row_domains.fill_null(names.gather(is_match.argmax(axis=0)).set(pl.Series(match_counts == 0), None))
    if not row_domains.count():
        raise KinrecError(f"The domain of {rows.location} is unknown, as it has no known item. {advice}")
    distinct_domains = row_domains.drop_nulls().unique()
    return row_domains.fill_null(distinct_domains[0]) if len(distinct_domains) == 1 else row_domains
