"""Reading a table of ids with any attribute columns, and parsing its columns by kind."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import polars as pl

from kinrec.data.attributes import ColumnType
from kinrec.data.formulas import unescape_formulas
from kinrec.data.ids import clean_ids
from kinrec.data.read_options import ReadOptions
from kinrec.data.readers.attribute_kinds import infer_column_type
from kinrec.data.readers.attribute_values import clean_cells, parse_values
from kinrec.data.readers.columns import ColumnSpec, is_same_name, normalize_name
from kinrec.data.readers.files import READ_ERRORS, build_read_error
from kinrec.data.readers.numbers import CellError
from kinrec.data.readers.raw_table import RawTable
from kinrec.data.readers.roles import format_option
from kinrec.data.readers.tables import TableInput, check_ids, read_raw_tables
from kinrec.utils.errors import KinrecError

#: With fewer rows, the values do not show which of several columns holds the ids.
MIN_MATCHED_ROWS = 10
ID_SAMPLE_SIZE = 10_000
#: The row index that pandas writes.
INDEX_NAME = r"(unnamed0|indexlevel0)?"


@dataclass(frozen=True)
class AttributeRows:
    """The rows of one input table. Each has an id."""

    location: str
    #: The name of the column that holds `ids`.
    id_column: str
    #: As text.
    ids: pl.Series
    #: The other columns, as `clean_cells` returns them.
    cells: pl.DataFrame
    #: For a list of dicts, whether each row has each key that some row lacks.
    key_masks: pl.DataFrame
    #: Each row's number in its file.
    row_numbers: pl.Series
    #: The type that the whole table implies for each column, or None if no kind can hold it.
    inferred_types: dict[str, ColumnType | None]
    is_point_default: bool

    def filter(self, row_mask: pl.Series) -> Self:
        cells, key_masks = (frame.filter(row_mask) if frame.width else frame for frame in (self.cells, self.key_masks))
        ids, row_numbers = self.ids.filter(row_mask), self.row_numbers.filter(row_mask)
        return replace(self, ids=ids, cells=cells, key_masks=key_masks, row_numbers=row_numbers)

    def parse_column(self, name: str, column_type: ColumnType, options: ReadOptions, notes: Counter[str]) -> pl.Series:
        """Return the column `name` in the data type of `column_type`, and count its invalid values in `notes`."""
        try:
            values, invalid_count = parse_values(self.cells[name], column_type, options, self.is_point_default)
        except CellError as error:
            index = error.args[0].arg_true()[0]
            raise KinrecError(
                f"{self.location}, row {self.row_numbers[index]}, column {name!r}: "
                f"{self.cells[name][index : index + 1].to_list()[0]!r:.60} {error.args[1]} The column has the kind "
                f"{column_type.kind}. To read it as another kind, fit with --attribute {name}=KIND."
            ) from None
        notes[f"values of {name!r} left out because they are no {column_type.kind}"] += invalid_count
        return values


def read_attribute_rows(table_input: TableInput, spec: ColumnSpec, label: str, notes: Counter[str]) -> AttributeRows:
    """Read a table whose schema requires one id. `label` is the location of a Python object."""
    [role] = spec.schema.required
    location, files = read_raw_tables(table_input, spec, label)
    files = [replace(file, read_column=cache(file.read_column)) for file in files]
    is_typed, frames = files[0].is_typed, []
    try:
        id_column = files[0].names[_find_id_column(files[0], spec)]
        for file in files:
            index = file.names.index(id_column) if id_column in file.names else _find_id_column(file, spec)
            ids = _read_ids(file, index, spec)
            row_numbers = pl.int_range(1, len(ids) + 1, eager=True) if file.row_numbers is None else file.row_numbers
            # The names of attribute columns are stripped, so they cannot collide with these.
            keys = pl.DataFrame({" id": ids, " row": row_numbers})
            frames.append(keys.hstack([clean_cells(column, is_typed) for column in _read_columns(file, index)]))
        rows = frames[0] if len(frames) == 1 else pl.concat(frames, how="diagonal_relaxed")
    except READ_ERRORS as error:
        raise build_read_error(location, error) from error
    cells = rows.drop(" id", " row")
    types = {column.name: infer_column_type(column, is_typed) for column in cells}
    key_masks = _find_given_keys(files[0].records, cells.columns)
    table = AttributeRows(
        location, id_column, rows[" id"], cells, key_masks, rows[" row"], types, files[0].is_point_default
    )
    notes[f"rows of {role} attributes left out for a missing id"] += table.ids.null_count()
    return table.filter(table.ids.is_not_null())


def _find_id_column(table: RawTable, spec: ColumnSpec) -> int:
    """Return the column with the best name, unless the name is vague and another column has more known ids."""
    [role] = spec.schema.required
    if not table.has_header:
        return 0
    named = [index for group in spec.find_candidates(role, table.names) for index in group]
    exact_names = role, f"{role}id", spec.options.columns.get(role, role)
    if named and any(is_same_name(table.names[named[0]], name) for name in exact_names):
        return named[0]
    row_count = min(len(table.read_column(0)), ID_SAMPLE_SIZE) if table.names else 0
    if named and (len(named) == 1 or row_count < MIN_MATCHED_ROWS):
        return named[0]
    counts = {index: _count_known(table, index, spec) for index in named or range(len(table.names))}
    best = max(counts, key=counts.__getitem__, default=0)
    if counts.get(best, 0) > row_count / (10 if named else 2):
        return best
    if named:
        return named[0]
    names = ", ".join(repr(name[:40]) for name in table.names[:30])
    raise KinrecError(f"{table.location}: found no {role} column among {names}. Name it with {format_option(role)}.")


def _count_known(table: RawTable, index: int, spec: ColumnSpec) -> int:
    column = table.read_column(index)[:ID_SAMPLE_SIZE]
    is_id_type = column.dtype == pl.String or column.dtype.is_integer()
    return spec.count_known(column.drop_nulls().unique().cast(pl.String).to_list()) if is_id_type else 0


def _read_ids(table: RawTable, index: int, spec: ColumnSpec) -> pl.Series:
    location = f"{table.location}, column {table.names[index]!r}"
    ids = clean_ids(table.read_column(index), location).cast(pl.String)
    try:
        return check_ids(ids if table.separator is None else unescape_formulas(ids), spec.schema.required[0], spec)
    except CellError as error:
        raise KinrecError(f"{location}: {ids.filter(error.args[0])[0]!r:.60} {error.args[1]}") from None


def _read_columns(table: RawTable, id_index: int) -> list[pl.Series]:
    columns: dict[str, pl.Series] = {}
    for index, name in enumerate(table.names):
        if index == id_index or re.fullmatch(INDEX_NAME, normalize_name(name)):
            continue
        for column in _flatten_fields(
            table.read_column(index).alias(name.strip() if table.has_header else f"column_{name}")
        ):
            if columns.setdefault(column.name.casefold(), column) is not column:
                raise KinrecError(f"{table.location} has several columns named {column.name!r}. Rename all but one.")
    return list(columns.values())


def _flatten_fields(column: pl.Series) -> Iterator[pl.Series]:
    """Yield `column`, or the fields of a nested object as `parent_field`."""
    if not isinstance(column.dtype, pl.Struct):
        yield column
        return
    for field in column.struct.unnest():
        yield from _flatten_fields(field.alias(f"{column.name}_{field.name}"))


def _find_given_keys(records: Sequence[Mapping[str, object]], names: list[str]) -> pl.DataFrame:
    masks = {name: [name in row for row in records] for name in names}
    return pl.DataFrame({name: mask for name, mask in masks.items() if any(mask) and not all(mask)})
