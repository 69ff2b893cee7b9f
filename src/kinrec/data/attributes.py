"""Item and user attributes, stored as typed tables whose rows are aligned with the vocabularies."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self, TypeAlias

import numpy as np
import polars as pl

from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray
from kinrec.utils.type_tags import register_persistent_type

#: Their data types are String, List(String), Float64, Boolean, Datetime (UTC, without a zone), String, Array(Float32).
AttributeKind: TypeAlias = Literal["category", "tags", "number", "boolean", "date", "text", "vector"]


@register_persistent_type("column_type")
@dataclass(frozen=True)
class ColumnType:
    """A column's kind, and how later values of it are parsed."""

    kind: AttributeKind
    #: Between the tags of a string. If it is None, it is detected.
    separator: str | None = None
    #: The length of a vector.
    size: int | None = None


@register_persistent_type("attribute_table")
@dataclass(frozen=True, eq=False)
class AttributeTable:
    """One row per id of a vocabulary, in its order. A missing value is null."""

    #: The table as a Parquet file, which holds text, lists and dates as well as numbers.
    parquet_bytes: IntArray
    types: dict[str, ColumnType]
    #: The number of non-null values of each column.
    value_counts: dict[str, int]
    #: Whether an input table listed the id, with shape (ids,). Such an id stays in its vocabulary without events.
    has_row: BoolArray
    #: The name of the `title` column and of the `published` column, if the table has them.
    roles: dict[str, str]

    @classmethod
    def from_frame(
        cls, frame: pl.DataFrame, types: Mapping[str, ColumnType], has_row: BoolArray, roles: Mapping[str, str]
    ) -> Self:
        frame.write_parquet(buffer := io.BytesIO(), compression="lz4", statistics=False)
        value_counts = {column.name: column.count() for column in frame}
        table = cls(np.frombuffer(buffer.getvalue(), np.uint8), dict(types), value_counts, has_row, dict(roles))
        table.__dict__["frame"] = frame  # Fills the cache.
        return table

    @classmethod
    def create_empty(cls, row_count: int) -> Self:
        return cls.from_frame(pl.DataFrame(), {}, np.zeros(row_count, bool), {})

    def __len__(self) -> int:
        return len(self.has_row)

    @cached_property
    def frame(self) -> pl.DataFrame:
        """The attribute columns, without the ids. A table of ids alone has no columns."""
        return pl.read_parquet(self.parquet_bytes.tobytes())

    @cached_property
    def kinds(self) -> dict[str, AttributeKind]:
        return {name: column_type.kind for name, column_type in self.types.items()}

    @property
    def titles(self) -> pl.Series | None:
        return self.frame[self.roles["title"]] if "title" in self.roles else None

    @cached_property
    def published_times(self) -> FloatArray | None:
        """Unix seconds if `published` has dates, and else its numbers, with -inf for a missing value."""
        if (name := self.roles.get("published")) is None:
            return None
        times = self.frame[name].dt.epoch("us") / 1e6 if self.kinds[name] == "date" else self.frame[name]
        return times.fill_null(-np.inf).to_numpy()

    def get_columns(self, kind: AttributeKind) -> list[str]:
        return [name for name, column_kind in self.kinds.items() if column_kind == kind]

    def take_rows(self, old_indices: IntArray) -> Self:
        """Return a row for each of `old_indices`. UNKNOWN_INDEX gives a row of nulls."""
        if np.array_equal(old_indices, np.arange(len(self))):
            return self
        frame = gather_rows(self.frame, old_indices)
        return self.from_frame(frame, self.types, np.append(self.has_row, False)[old_indices], self.roles)

    def find_changed_rows(self, old: "AttributeTable | None") -> IntArray:
        """Return the indices of the rows that differ from those of `old`, which is aligned with the same ids."""
        if old is self:
            return np.empty(0, np.int32)
        old = old or self.create_empty(len(self))
        is_changed = self.has_row != old.has_row
        for column in self.frame:
            old_column = old.frame[column.name] if old.value_counts.get(column.name) else column.clear(len(self))
            is_changed |= column.ne_missing(old_column).to_numpy()
        return np.flatnonzero(is_changed)

    def to_frame(self, ids: pl.Series) -> pl.DataFrame:
        """Return the rows that an input table listed, after a column of their `ids`, which has shape (ids,)."""
        return pl.DataFrame([ids, *self.frame]).filter(self.has_row)


@register_persistent_type("attributes")
@dataclass(frozen=True)
class Attributes:
    """The attribute tables of all users and, by domain index, of the items. Each is optional."""

    users: AttributeTable | None = None
    items: dict[int, AttributeTable] = field(default_factory=dict)

    def remap_indices(self, old_indices: Sequence[IntArray]) -> Self:
        """`old_indices` has the old index, or UNKNOWN_INDEX, of each item of each domain, and last of each user."""
        items = {domain: table.take_rows(old_indices[domain]) for domain, table in self.items.items()}
        return type(self)(self.users and self.users.take_rows(old_indices[-1]), items)

    def select_domains(self, old_domains: Sequence[int]) -> Self:
        """Return the tables of `old_domains`, numbered by position."""
        return type(self)(
            self.users, {new: self.items[old] for new, old in enumerate(old_domains) if old in self.items}
        )


def gather_rows(frame: pl.DataFrame, indices: IntArray) -> pl.DataFrame:
    """Return the rows of `frame` at `indices`, with nulls for UNKNOWN_INDEX."""
    return frame.select(pl.all().gather(pl.Series(indices).replace(UNKNOWN_INDEX, None)))
