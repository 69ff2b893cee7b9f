"""The description of how a table was read, which `check` and `fit` print."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import polars as pl

from kinrec.data.readers.columns import INTERACTION_SCHEMA, ColumnSpec
from kinrec.data.readers.raw_table import RawTable


@dataclass(frozen=True)
class TableReport:
    #: The table's location and format.
    heading: str
    #: For each role, the name of its column and a sample value.
    columns: Mapping[str, tuple[str, str]]
    unused_columns: tuple[str, ...]
    warnings: tuple[str, ...]

    @classmethod
    def from_table(cls, table: RawTable, header: Mapping[str, str], rows: pl.DataFrame, spec: ColumnSpec) -> Self:
        """`header` names each role's column, and `rows` has the unparsed values by role."""
        heading = table.location + (f", encoding {table.encoding}" if table.encoding else "")
        heading += f", separator {table.separator!r}" if table.separator else ""
        heading += "" if table.has_header else ", no header: roles are inferred from positions and values"
        samples = {column.name: str(column.drop_nulls().first()) for column in rows if column.count()}
        columns = {role: (name, samples.get(role, "")) for role, name in header.items()}
        unused = tuple(name for name in table.names if name and name not in header.values())
        is_guessed = spec.schema is INTERACTION_SCHEMA and not table.has_header and not spec.has_numbered_ids
        return cls(heading, columns, unused, _check_user_column(table.location, rows) if is_guessed else ())

    def format_lines(self) -> list[str]:
        lines = [f"  {role}: column {name!r}, such as {sample[:40]!r}" for role, (name, sample) in self.columns.items()]
        unused = ", ".join(map(repr, self.unused_columns[:30])) + (", ..." if len(self.unused_columns) > 30 else "")
        return [self.heading, *lines, *([f"  unused columns: {unused}"] if unused else [])]


def _check_user_column(location: str, rows: pl.DataFrame) -> tuple[str, ...]:
    """Return a warning if the first column of a table without a header may not be the user."""
    user_count, item_count = rows.select(pl.col("user", "item").approx_n_unique()).row(0)
    prefix = f"{location} has no header, and column 1 is read as the user"
    if item_count >= max(10, 2 * user_count, len(rows) / 5):
        return (f"{prefix}, but column 2 has more values. If they are swapped, set --column user=2 --column item=1.",)
    if user_count > 10 and (rows["user"].cast(pl.Int64, strict=False).diff()[1:] == 1).fill_null(False).all():
        return (f"{prefix}, but it numbers the rows. If it is an index, set --column user=2 --column item=3.",)
    return ()
