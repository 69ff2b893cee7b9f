"""A table whose columns have no roles yet, and locating one in a grid of text cells."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import polars as pl

from kinrec.data.readers.columns import TITLE_SCHEMA, ColumnSpec, normalize_name
from kinrec.utils.errors import KinrecError

#: The header is among this many non-empty rows.
HEADER_SEARCH_ROWS = 30
#: The first cell of a row of totals, of psql's row count, or of a closing code fence.
FOOTER_LABEL = r"(?i)((grand |sub)?totals?|sum|(gesamt)?summe|gesamt(ergebnis)?|合计|合計|итого):?|\(\d+ rows\)|```"
NUMBER_OR_DATE = r"^-?\d[\d.,:/ -]*$"


@dataclass(frozen=True)
class RawTable:
    location: str
    #: Without a header, the column numbers from 1.
    names: Sequence[str]
    #: Reads the column at an index, so that unused columns are never loaded.
    read_column: Callable[[int], pl.Series]
    has_header: bool = True
    #: Each row's number in the source, unless the rows are numbered consecutively from 1.
    row_numbers: pl.Series | None = None
    #: Counts of what was skipped, by reason.
    notes: Mapping[str, int] = field(default_factory=dict)
    encoding: str | None = None
    separator: str | None = None
    #: Whether the text 1.500 means 1.5. Semicolon-separated files and workbooks often have decimal commas.
    is_point_default: bool = True
    #: False for a text file or a workbook, in which numbers are strings too.
    is_typed: bool = True
    #: For a list of dicts, the rows, which may each lack some columns.
    records: Sequence[Mapping[str, object]] = ()

    @classmethod
    def from_frame(cls, frame: pl.DataFrame, location: str) -> Self:
        return cls(location, frame.columns, frame.to_series)

    def drop_header(self) -> Self:
        return replace(self, names=[str(index + 1) for index in range(len(self.names))], has_header=False)


def find_header(rows: Sequence[Sequence[str]], spec: ColumnSpec) -> tuple[int, int]:
    """Return the index of the table's first row, and its count of id column names, which is 0 for a data row."""
    cell_counts = [sum(map(bool, row)) for row in rows]
    # A row with one cell is a title, unless the table has one column.
    first, *later = (index for index, count in enumerate(cell_counts) if count >= min(2, max(cell_counts)))
    names = [set(filter(spec.header_pattern.fullmatch, map(normalize_name, row))) for row in rows]
    numbered_users = [cell for row in rows for cell in row if re.fullmatch(r"user\d+", normalize_name(cell))]
    if len(numbered_users) != 2 or "source" not in spec.schema.required:  # Then user1 and user2 are ids.
        names = [row_names - {"user1", "user2"} for row_names in names]
    name_counts = list(map(len, names))
    if spec.schema.is_list:  # The data starts at the first known id, even if that is spelled like a column name.
        explicit_names = set(map(normalize_name, spec.options.columns.values())) | {"user", "userid"}
        for index in (index for index, row_names in enumerate(names) if row_names and not row_names & explicit_names):
            name_counts[index] *= not spec.count_known([row[0] for row in rows[: index + 1]])
    candidates = [first, *(index for index in later if name_counts[index] >= len(spec.schema.required))]
    if spec.schema.has_attributes:  # An attribute's value, such as "book", may be spelled like a column name.
        if spec.count_known(rows[first][:1]) and names[first].isdisjoint(("item", "user", "id")):
            return first, 0
        wider_rows = [index for index in candidates if cell_counts[index] > cell_counts[first]]
        candidates = [first] if name_counts[first] else [first, *wider_rows[:1]]
    # A title may mention users and items, but among more words than a header has.
    best = max(candidates, key=lambda row: (min(name_counts[row], 2), name_counts[row] / max(cell_counts[row], 1)))
    return best, name_counts[best]


def extract_table(grid: pl.DataFrame, location: str, spec: ColumnSpec, separator: str | None = None) -> RawTable:
    """Return the table in `grid`, which has a row of strings for each source row, including any titles."""
    columns = [str(index) for index in range(grid.width)]
    stripped = (pl.nth(index).str.strip_chars() for index in range(grid.width))
    cells = grid.select(pl.when(cell != "").then(cell).alias(str(index)) for index, cell in enumerate(stripped))
    cells = cells.with_row_index("row", offset=1).filter(pl.any_horizontal(False, pl.col(columns).is_not_null()))
    if cells.is_empty():
        raise KinrecError(f"{location} is empty.")
    top_rows = cells.head(HEADER_SEARCH_ROWS).select(columns).fill_null("").rows()
    start, name_count = find_header(top_rows, spec)
    header, body, required = top_rows[start], cells[start:], set(spec.schema.required)
    is_numeric = body.head(1000).select(pl.col(columns).str.contains(NUMBER_OR_DATE))
    has_header = bool(name_count) or _has_unrecognized_header(header, is_numeric, spec)
    if spec.schema.has_attributes:
        has_header |= not any(is_numeric.row(0)) and not spec.count_known(header[:1])
    elif name_count < len(required) and len(header) > 2 and not spec.has_numbered_ids:
        has_index = normalize_name(header[0]) in ("", "unnamed0")
        if header[has_index:] == tuple(columns[: grid.width - has_index]) and grid.width <= 4 + has_index:
            if has_index or "0" not in body["0"][1:]:  # pandas wrote its default labels, and perhaps its row index.
                body, columns = body[1:], columns[has_index:]
        elif _is_pivot_table(body.drop("row"), is_numeric, has_index or bool(name_count)):
            raise KinrecError(f"{location} is a pivot table. Unpivot it to the columns user, item and rating.")
    if has_header:
        width = max(index for index, name in enumerate(header) if name) + 1
        body = body.filter(~pl.all_horizontal(map(_equals_name, columns, header)))  # Concatenated files repeat it.
        overflow = body.filter(pl.any_horizontal(False, pl.col(columns[width:]).is_not_null()))["row"]
        ends_with_title = re.search("(title|name)$", normalize_name(header[width - 1])) and (
            spec.schema is TITLE_SCHEMA or spec.schema.has_attributes
        )
        # If only numbers precede the last column, an unquoted separator can only have split the title.
        if len(overflow) and separator and ends_with_title and all(map(pl.Series.all, is_numeric[1:, 1 : width - 1])):
            titles = grid.select(pl.concat_str(grid.columns[width - 1 :], separator=separator, ignore_nulls=True))[:, 0]
            body = body.with_columns(titles[body["row"] - 1].str.strip_chars(f" {separator}").alias(columns[width - 1]))
        elif len(overflow):
            raise KinrecError(
                f"{location}, row {overflow[0]}, column {width + 1}: more cells than the header has names. "
                "Name every column, quote each cell that contains the separator, or set --separator."
            )
    notes = {"titles and repeated headers skipped": len(cells) - len(body) - has_header}
    if spec.schema.has_attributes and len(body) > 1 and _is_footer(body.select(columns).row(-1), spec):
        body, notes["footers skipped"] = body[:-1], 1
    table = RawTable(location, header[-len(columns) :], body.select(columns).to_series, True, body["row"], notes)
    table = replace(table, is_point_default=separator not in (";", None), is_typed=False)
    # Column numbers replace only names that are not recognized.
    uses_names = name_count >= len(required) or (has_header and not spec.explicit_indices.keys() >= required)
    return table if uses_names else table.drop_header()


def _equals_name(column: str, name: str) -> pl.Expr:
    return pl.col(column).eq_missing(name or None) | pl.col(column).eq_missing(f"\ufeff{name}")


def _is_footer(row: Sequence[str | None], spec: ColumnSpec) -> bool:
    """Return whether `row` is a label such as "Total", and then only numbers. Among events, it lacks an id instead."""
    label, *values = filter(None, row)
    has_only_numbers = all(re.search(r"\d", value) for value in values)
    return bool(re.fullmatch(FOOTER_LABEL, label)) and has_only_numbers and not spec.count_known([label])


def _has_unrecognized_header(header: Sequence[str], is_numeric: pl.DataFrame, spec: ColumnSpec) -> bool:
    """Return whether the first row has only words, one of them above a column of numbers."""
    if len(is_numeric) <= 3 or any(is_numeric.row(0)) or spec.count_known(header[:1]):
        return False
    return any(column[0] is not None and column[1:].all() and column.any() for column in is_numeric)


def _is_pivot_table(cells: pl.DataFrame, is_numeric: pl.DataFrame, has_corner_label: bool) -> bool:
    """Return whether `cells` is a matrix of numbers, with a row per user and a column per item."""
    if cells.width < 4 or len(cells) < 3 or not all(column.all() for column in is_numeric[1:, 1:]):
        return False
    has_corner_label |= is_numeric[0, 0] is False and is_numeric[1:, 0].all()
    if cells["0"].is_unique().all():
        return cells.width > 10 or (has_corner_label and all(is_numeric.row(0)[1:]))
    return cells.width > 10 and cells["0"].n_unique() + cells["1"].n_unique() <= 12  # It has ratings but no labels.
