"""Validating posted items. Each value is stored in one JSON form for its column's kind, however it was written."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import polars as pl

from kinrec.data.attributes import AttributeTable, ColumnType
from kinrec.data.read_options import ReadOptions
from kinrec.data.readers.attribute_kinds import infer_column_type
from kinrec.data.readers.attribute_tables import INDEX_NAME
from kinrec.data.readers.attribute_values import clean_cells, parse_values
from kinrec.data.readers.columns import normalize_name
from kinrec.data.readers.numbers import CellError
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.serving.pending_changes import PendingChanges
from kinrec.serving.store import ItemChange
from kinrec.serving.writes.id_validation import INVALID_TEXT, MISSING_USER_IDS, locate_field, parse_ids, resolve_domains
from kinrec.serving.writes.requests import ItemsBody, build_field_error

#: Each new attribute adds a value for every item of the domain.
MAX_ATTRIBUTES, MAX_NAME_LENGTH = 256, 200
#: Numbers are features in single precision, which must hold their squares.
MAX_NUMBER = 10**18
#: Attributes pass through the reader of tables, which takes NA alone for a missing id.
MISSING_ATTRIBUTE_IDS = MISSING_USER_IDS | {"NA"}

#: The index of a posted item, the attribute's name as it was sent, and its value.
Cell = tuple[int, str, Any]


def parse_items(batch: ItemsBody, snapshot: ModelSnapshot, pending: PendingChanges) -> list[ItemChange]:
    ids = parse_ids([entry.item for entry in batch.items], locate_field("items", "item"), MISSING_ATTRIBUTE_IDS)
    locate_domain = locate_field("items", "domain")
    domains = resolve_domains([entry.domain for entry in batch.items], ids, snapshot, pending, locate_domain)
    changes = [ItemChange(item, domain, {}) for item, domain in zip(ids, domains, strict=True)]
    for domain_index, domain in enumerate(snapshot.items):
        cells = [
            (index, name, value)
            for index, entry in enumerate(batch.items)
            if domains[index] == domain
            for name, value in (entry.model_extra or {}).items()
        ]
        if not cells:
            continue
        table = pending.get_items(snapshot, domain_index).table
        for name, column_cells in _group_by_column(cells, table).items():
            column_type = table.types[name] if table.value_counts.get(name) else None
            for index, value in _parse_column(name, column_cells, column_type, snapshot.read_options):
                changes[index].attributes[name] = value
    return changes


def _group_by_column(cells: Sequence[Cell], table: AttributeTable) -> dict[str, list[Cell]]:
    """Names match whatever their case, and `title` and `published` also name the columns with those roles."""
    names, columns = table.roles | {name.casefold(): name for name in table.types}, defaultdict[str, list[Cell]](list)
    column_count = len(table.types)
    for cell in cells:
        name = cell[1].strip()
        if name.casefold() not in names:
            is_reserved = re.fullmatch(f"{INDEX_NAME}|item|domain", normalize_name(name))
            if is_reserved or INVALID_TEXT.search(name) or len(name) > MAX_NAME_LENGTH:
                raise _build_cell_error(cell, "This cannot be the name of an attribute.")
            if (column_count := column_count + 1) > MAX_ATTRIBUTES:
                raise _build_cell_error(cell, f"A domain can get new attributes only up to {MAX_ATTRIBUTES} in all.")
        columns[names.setdefault(name.casefold(), name)].append(cell)
    return columns


def _parse_column(
    name: str, cells: Sequence[Cell], column_type: ColumnType | None, options: ReadOptions
) -> list[tuple[int, Any]]:
    """Return the index and the stored value of each of `cells`. Without `column_type`, the first values imply it."""
    cells_by_type, values = defaultdict[pl.DataType, list[Cell]](list), list[tuple[int, Any]]()
    for cell in cells:
        index, _, value = cell
        if value is None or value == [] or (isinstance(value, str) and not value.strip()):
            values.append((index, None))
        else:
            cells_by_type[_get_data_type(cell)].append(cell)
    for data_type, group in cells_by_type.items():
        column = clean_cells(pl.Series(name, [value for _, _, value in group], data_type), is_typed=True)
        column_type = column_type or infer_column_type(column, is_typed=True) or ColumnType("category")
        if (parsed := _parse_values(column, column_type, options)) is None:
            invalid_cells = (
                cell
                for row, cell in enumerate(group)
                if _parse_values(column[row : row + 1], column_type, options) is None
            )
            cell = next(invalid_cells, group[-1])
            size = f" of {column_type.size} numbers" if column_type.size else ""
            raise _build_cell_error(cell, f"{cell[2]!r:.60} is not a value of the kind {column_type.kind}{size}.")
        if isinstance(parsed.dtype, pl.Array):
            column_type = ColumnType("vector", size=parsed.dtype.size)
        parsed = parsed.dt.to_string("%FT%T%.f") if column_type.kind == "date" else parsed
        values += zip((index for index, _, _ in group), parsed.to_list(), strict=True)
    return values


def _get_data_type(cell: Cell) -> pl.DataType:
    elements = cell[2] if (is_list := isinstance(cell[2], list)) else [cell[2]]
    types = set(map(type, elements))
    if types == {str} and not any(map(INVALID_TEXT.search, elements)):
        data_type: pl.DataType = pl.String()
    elif types <= {int, float} and all(abs(number) <= MAX_NUMBER for number in elements):
        data_type = pl.Float64() if float in types else pl.Int64()
    elif types == {bool} and not is_list:
        data_type = pl.Boolean()
    else:
        message = (
            "A value must be valid text without NUL, a number up to 1e18, a boolean, or a list of texts or numbers."
        )
        raise _build_cell_error(cell, message)
    return pl.List(data_type) if is_list else data_type


def _parse_values(column: pl.Series, column_type: ColumnType, options: ReadOptions) -> pl.Series | None:
    """Return None if any value is invalid. A table may have a few, but a request can be corrected."""
    try:
        values, _ = parse_values(column, column_type, options, is_point_default=True)
    except (CellError, pl.exceptions.PolarsError):
        return None
    return None if values.has_nulls() else values


def _build_cell_error(cell: Cell, message: str) -> Exception:
    return build_field_error(("body", "items", cell[0], cell[1][:MAX_NAME_LENGTH]), message)
