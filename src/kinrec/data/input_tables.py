"""The interaction and link tables of one call, parsed and split by domain, with the caller's own ids."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import polars as pl

from kinrec.data.feedback import build_positive_link_expression
from kinrec.data.read_options import ReadOptions
from kinrec.data.readers.columns import INTERACTION_SCHEMA, LINK_SCHEMA, ColumnSpec, is_same_name
from kinrec.data.readers.tables import Table, TableInput, is_table, read_table
from kinrec.data.readers.timestamps import TimeScale
from kinrec.utils.errors import KinrecError, build_unknown_name_error
from kinrec.utils.limits import MAX_DOMAINS, check_limit

DEFAULT_DOMAIN = "items"

Tables: TypeAlias = (
    TableInput | Mapping[str, TableInput | Sequence[TableInput]] | Sequence[TableInput | Mapping[str, TableInput]]
)


@dataclass(frozen=True)
class DomainTable:
    """The rows of one table that belong to one domain."""

    location: str
    #: The index of the table in `InputTables.tables`.
    table_index: int
    domain: str
    #: The columns of `Table.rows`. There is at least one row, and each has a user and an item.
    rows: pl.DataFrame


@dataclass(frozen=True)
class InputTables:
    tables: list[Table]
    link_table: Table | None
    domain_tables: list[DomainTable]
    #: `source, target` of the positive links.
    links: pl.DataFrame | None
    #: `source, target` of the other links, such as distrust. Each cancels the positive links of its pair.
    negative_links: pl.DataFrame | None
    read_options: ReadOptions
    #: The number of dropped rows, by reason.
    notes: Counter[str]

    @classmethod
    def read(
        cls, tables: Tables, links: TableInput | None, read_options: ReadOptions, encodes_text: bool = False
    ) -> Self:
        """Read `tables` and `links`. If several of them are invalid, one error has the message of each.

        `encodes_text` is that of `ColumnSpec`.
        """
        named_inputs = list(flatten_tables(tables))
        column_spec = ColumnSpec(INTERACTION_SCHEMA, read_options, encodes_text=encodes_text)
        requests = [
            (table, column_spec, f"The table {name!r}" if name else "The table") for name, table in named_inputs
        ]
        if links is not None:
            requests.append((links, replace(column_spec, schema=LINK_SCHEMA), "The table of links"))
        parsed_tables = _read_tables(requests)
        notes = sum((table.notes for table in parsed_tables), Counter[str]())
        link_table = None if links is None else parsed_tables.pop()
        domain_tables = [
            domain_table
            for index, (table, (name, _)) in enumerate(zip(parsed_tables, named_inputs, strict=True))
            for domain_table in split_by_domain(table, index, name, notes)
        ]
        check_limit(len({table.domain for table in domain_tables}), MAX_DOMAINS, "The tables", "domains")
        positive_links, negative_links = _classify_links(link_table, notes) if link_table else (None, None)
        return cls(parsed_tables, link_table, domain_tables, positive_links, negative_links, read_options, notes)

    @classmethod
    def from_parsed_rows(
        cls,
        events: Sequence[tuple[str, pl.DataFrame]],
        links: pl.DataFrame | None,
        read_options: ReadOptions,
        time_scale: TimeScale | None,
    ) -> Self:
        """Wrap rows that `read` has parsed and checked before, at a small fraction of its cost.

        Args:
            events: Domain names, each with a non-empty frame as for `Table.from_parsed_rows`.
            links: `source, target` of positive links.
            time_scale: That of the frames' `timestamp` columns. Calendar times are in seconds.
        """
        tables = [Table.from_parsed_rows(rows, f"The events of {domain!r}", time_scale) for domain, rows in events]
        domain_tables = [
            DomainTable(table.location, index, domain, table.rows)
            for index, (table, (domain, _)) in enumerate(zip(tables, events, strict=True))
        ]
        link_table = None if links is None else Table.from_parsed_rows(links, "The links", None)
        return cls(
            tables, link_table, domain_tables, links, None if links is None else links.clear(), read_options, Counter()
        )

    @property
    def all_tables(self) -> list[Table]:
        return [*self.tables, self.link_table] if self.link_table else self.tables

    def count_missing_ids(self) -> list[Counter[str]]:
        """Return `count_missing_ids` of each of `all_tables`."""
        return list(map(count_missing_ids, self.all_tables))

    def group_by_domain(self, domains: Sequence[str] | None = None) -> dict[str, list[DomainTable]]:
        """Return the tables by domain name, in sorted order.

        If `domains` has the names of a fitted model, any other name is an error, and a table without a name belongs
        to the model's only domain.
        """
        aliases = {DEFAULT_DOMAIN: domains[0]} if domains and len(domains) == 1 else {}
        groups: dict[str, list[DomainTable]] = {}
        for table in sorted(self.domain_tables, key=lambda table: table.domain):
            groups.setdefault(aliases.get(table.domain, table.domain), []).append(table)
        if domains is not None and (unknown_names := sorted(groups.keys() - set(domains))):
            advice = "Name each table of new rows (NAME=PATH), or give it a domain column."
            raise KinrecError(f"{build_unknown_name_error('domain', unknown_names[0], domains)} {advice}")
        return groups

    def check_columns_exist(self, column_names: Mapping[str, str], other_names: Sequence[str] = ()) -> None:
        """Raise KinrecError if a column of `column_names`, which is by role, is in no table, nor in `other_names`."""
        for role, name in column_names.items():
            actual_names = [*(table.header.get(role, "") for table in self.all_tables), *other_names]
            if name not in ("", role) and not any(is_same_name(actual, str(name)) for actual in actual_names):
                subject = "No table without a header" if str(name).isdecimal() else "No table"
                raise KinrecError(f"{subject} has the column {name!r}, which was named as the {role}.")


def count_missing_ids(table: Table) -> Counter[str]:
    """Return the number of missing ids by role, with the numbers of `rows` and of `incomplete_rows`."""
    id_roles = [role for role in ("user", "item", "source", "target", "domain") if role in table.header]
    counts = +Counter({role: table.rows[role].null_count() for role in id_roles})
    complete_count = len(table.rows.select(*counts).drop_nulls()) if counts else len(table.rows)
    return counts + Counter(rows=len(table.rows), incomplete_rows=len(table.rows) - complete_count)


def filter_rows(rows: pl.DataFrame, condition: pl.Expr, notes: Counter[str], reason: str) -> pl.DataFrame:
    """Return the rows that meet `condition`, and add the number of the others to `notes[reason]`."""
    matching_rows = rows.filter(condition)
    notes[reason] += len(rows) - len(matching_rows)
    return matching_rows


def flatten_tables(tables: Tables, name: str | None = None) -> Iterator[tuple[str | None, TableInput]]:
    """Yield the domain name, or None, and the input of each table in the nested lists and mappings of `tables`."""
    if is_table(tables):
        yield name, tables
    elif isinstance(tables, Mapping):
        for domain, nested_tables in tables.items():
            yield from flatten_tables(nested_tables, str(domain))
    elif isinstance(tables, list | tuple):
        for nested_tables in tables:
            yield from flatten_tables(nested_tables, name)
    else:
        yield name, tables


def _read_tables(requests: Sequence[tuple[TableInput, ColumnSpec, str]]) -> list[Table]:
    tables, errors = [], {}
    for request in requests:
        try:
            tables.append(read_table(*request))
        except KinrecError as error:
            errors[str(error)] = error
    if errors:
        raise next(iter(errors.values())) if len(errors) == 1 else KinrecError("\n".join(errors))
    return tables


def split_by_domain(table: Table, table_index: int, name: str | None, notes: Counter[str]) -> list[DomainTable]:
    """Return the rows of each domain that have all their ids. `name` is the domain that the caller gave the table."""
    rows, has_domain_column = table.rows, "domain" in table.header
    # Comparing with the first value is several times faster than counting or partitioning by distinct values.
    if has_domain_column and len(rows) and rows["domain"].eq_missing(first_domain := rows["domain"][0]).all():
        name = name or (None if first_domain is None else str(first_domain))
    elif has_domain_column:
        _check_domain_column(table, name)
    id_roles = ["user", "item", "domain"] if has_domain_column and not name else ["user", "item"]
    if any(rows[role].null_count() for role in id_roles):
        is_complete = pl.all_horizontal(pl.col(id_roles).is_not_null())
        rows = filter_rows(rows, is_complete, notes, "rows left out for a missing user, item or domain")
    if "domain" not in id_roles:
        return [DomainTable(table.location, table_index, name or DEFAULT_DOMAIN, rows)] if len(rows) else []
    partitions = rows.partition_by("domain", as_dict=True).items()
    return [DomainTable(table.location, table_index, str(domain), partition) for (domain,), partition in partitions]


def _check_domain_column(table: Table, name: str | None) -> None:
    domain_count, advice = table.rows["domain"].drop_nulls().n_unique(), "ignore the column with --column domain=."
    if name and domain_count > 1:
        raise KinrecError(
            f"{table.location} is given as the domain {name!r}, but its column {table.header['domain']!r} names "
            f"several. Give it without a name to split it, or {advice}"
        )
    check_limit(domain_count, MAX_DOMAINS, table.location, "domains", f"If its values are not catalogs, {advice}")


def _classify_links(table: Table, notes: Counter[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return `source, target` of the positive links that no other row cancels, and of the non-positive links."""
    endpoints = pl.col("source", "target")
    rows = table.rows.select(endpoints, is_positive=build_positive_link_expression(table.rows))
    rows = filter_rows(rows, pl.all_horizontal(endpoints.is_not_null()), notes, "links left out for a missing user")
    id_type = rows["source"].dtype if rows["source"].dtype == rows["target"].dtype else pl.String
    rows = filter_rows(
        rows, pl.col("source").cast(id_type) != pl.col("target").cast(id_type), notes, "self-links left out"
    )
    if rows["is_positive"].all():
        return rows.drop("is_positive"), rows.drop("is_positive").clear()
    negative_links = rows.filter(~pl.col("is_positive")).select(endpoints)
    links = rows.select(endpoints).join(negative_links, on=["source", "target"], how="anti")
    notes["links left out as negative, false or zero"] += len(rows) - len(links)
    return links, negative_links
