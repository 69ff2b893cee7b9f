"""Dictionary encoding of long text columns, so that each distinct value is stored, cleaned and looked up once."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from kinrec.data.blocks import map_row_blocks
from kinrec.utils.arrays import IntArray

#: The type of every encoded column. Polars frees the dictionary together with the last such column.
ENCODED_TEXT = pl.Categorical(pl.Categories("text", "kinrec"))
NULL_CODE = 2**32 - 1


@dataclass(frozen=True)
class DistinctValues:
    """Lets a function of each value run on `values`, instead of on every row of `column`."""

    column: pl.Series
    #: The distinct strings of a text column, with a null if it has any. For any other column, that column.
    values: pl.Series
    #: Each row's index in `values`, or None if those are the rows.
    indices: IntArray | None = None

    @classmethod
    def from_column(cls, column: pl.Series) -> Self:
        """Reduce `column` only if it is encoded."""
        if column.dtype != ENCODED_TEXT:
            return cls(column, column)
        physical = column.to_physical()
        codes = (physical.fill_null(NULL_CODE) if physical.has_nulls() else physical).to_numpy().view(np.int32)
        rows = np.full(codes.max(initial=0) + 2, -1, np.int32)  # The last element is that of NULL_CODE, now -1.
        rows[codes] = np.arange(len(codes), dtype=np.int32)
        indices = np.cumsum(rows >= 0, dtype=np.uint32) - np.uint32(1)
        return cls(column, column.gather(rows[rows >= 0]).cast(pl.String), _take_in_blocks(indices, codes))

    @classmethod
    def from_text(cls, column: pl.Series) -> Self:
        """Also reduce plain strings, by sorting their hashes. That is several times as fast as a hash table."""
        if column.dtype != pl.String:
            return cls.from_column(column)
        column, index_mask = column.rechunk(), np.uint64((1 << len(column).bit_length()) - 1)
        hashes, is_first = column.hash().to_numpy(), np.ones(len(column), bool)
        keys = map_row_blocks(
            lambda rows: hashes[rows] & ~index_mask | np.arange(rows.start, rows.stop, dtype=np.uint64), len(hashes)
        )
        keys.sort()
        is_first[1:] = keys[1:] ^ keys[:-1] > index_mask
        order, indices = np.bitwise_and(keys, index_mask, out=keys).view(np.int64), np.empty(len(keys), np.uint32)
        indices[order] = np.cumsum(is_first, dtype=np.uint32) - np.uint32(1)
        values = column.gather(order[is_first])
        # A row whose hash collides with that of another string gets a value of its own.
        collisions = values.gather(indices).ne_missing(column).arg_true()
        indices[collisions.to_numpy()] = np.arange(len(values), len(values) + len(collisions))
        return cls(column, values.append(column.gather(collisions)), indices)

    def expand_array(self, results: NDArray[Any]) -> NDArray[Any]:
        """Return for each row its element of `results`, which has one for each of `values`."""
        return results if self.indices is None else _take_in_blocks(results, self.indices)

    def expand_series(self, results: pl.Series) -> pl.Series:
        """As `expand_array`. The text of a reduced column is returned encoded."""
        if self.indices is None:
            return results
        if self.column.dtype == ENCODED_TEXT and results.equals(self.values, check_dtypes=True):
            return self.column
        return (results.cast(ENCODED_TEXT) if results.dtype == pl.String else results).gather(self.indices)


def encode_text(column: pl.Series) -> pl.Series:
    """Return strings as ENCODED_TEXT, and any other column unchanged."""
    distinct = DistinctValues.from_text(column)
    return distinct.expand_series(distinct.values)


def _take_in_blocks(values: NDArray[Any], indices: IntArray) -> NDArray[Any]:
    return map_row_blocks(lambda rows: values.take(indices[rows]), len(indices))
