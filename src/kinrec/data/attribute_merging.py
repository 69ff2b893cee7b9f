"""Merging the rows of an input table into a stored attribute table."""

from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl

from kinrec.data.attributes import AttributeTable, ColumnType, gather_rows
from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.data.read_options import IGNORED_KIND, ReadOptions
from kinrec.data.readers.attribute_tables import AttributeRows
from kinrec.data.readers.columns import ATTRIBUTE_ROLE_SCHEMA, ColumnSpec, is_same_name
from kinrec.utils.arrays import IntArray

#: The kinds that a column needs for each role.
ROLE_KINDS = {"title": ("text", "category"), "published": ("date", "number")}


def merge_rows(
    table: AttributeTable, rows: AttributeRows, indices: IntArray, options: ReadOptions, notes: Counter[str]
) -> AttributeTable:
    """Return `table` with the cells of `rows`, whose ids have the distinct `indices`. Other cells do not change.

    A stored column keeps its type once it has a value.
    """
    source_rows = np.full(len(table), UNKNOWN_INDEX)
    source_rows[indices] = np.arange(len(indices))
    columns, types = table.frame.to_dict(), dict(table.types)
    stored_names = {name.casefold(): name for name in types}
    for input_name in rows.cells.columns:
        name = stored_names.get(input_name.casefold(), input_name)
        has_values = bool(table.value_counts.get(name))
        column_type = types[name] if has_values else _select_type(input_name, rows, options)
        if column_type is None:
            continue
        values = rows.parse_column(input_name, column_type, options, notes)
        if isinstance(values.dtype, pl.Array):
            column_type = replace(column_type, size=values.dtype.size)
        values = gather_rows(values.to_frame(name), source_rows).to_series()
        if has_values:
            is_given = source_rows != UNKNOWN_INDEX
            if input_name in rows.key_masks.columns:
                is_given[indices] = rows.key_masks[input_name].to_numpy()
            values = values.zip_with(pl.Series(is_given), columns[name])
        columns[name], types[name] = values, column_type
    has_row, frame = table.has_row | (source_rows != UNKNOWN_INDEX), pl.DataFrame(columns)
    if types == table.types and np.array_equal(has_row, table.has_row) and frame.equals(table.frame):
        return table
    return AttributeTable.from_frame(frame, types, has_row, _assign_roles(types, options) | table.roles)


def _select_type(name: str, rows: AttributeRows, options: ReadOptions) -> ColumnType | None:
    """Return the type that `options` set for the column `name`, or else the inferred one. None ignores the column."""
    inferred = rows.inferred_types[name]
    kind = next((kind for column, kind in options.attribute.items() if is_same_name(column, name)), None)
    if kind is None and options.columns.get("title") and is_same_name(options.columns["title"], name):
        kind = "text"
    if kind == IGNORED_KIND:
        return None
    return inferred if kind is None or (inferred and inferred.kind == kind) else ColumnType(kind)  # type: ignore[arg-type]


def _assign_roles(types: dict[str, ColumnType], options: ReadOptions) -> dict[str, str]:
    spec, roles = ColumnSpec(ATTRIBUTE_ROLE_SCHEMA, options), {}
    for role in spec.roles:
        names = [name for name, column_type in types.items() if column_type.kind in ROLE_KINDS[role]]
        if groups := [group for group in spec.find_candidates(role, names) if group]:
            roles[role] = names[groups[0][0]]
    return roles
