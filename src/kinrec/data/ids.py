"""Ids: one canonical spelling for each, whatever its column's type, and its index in a vocabulary."""

import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self, cast

import numpy as np
import polars as pl

from kinrec.data.blocks import map_row_blocks
from kinrec.data.encoded_text import ENCODED_TEXT, DistinctValues
from kinrec.utils.arrays import IntArray
from kinrec.utils.errors import KinrecError

UNKNOWN_INDEX = -1
#: The columns that identify an interaction.
KEY_COLUMNS = ["domain", "user", "item"]
#: Integer ids whose range is at most this multiple of their count use a lookup array, which is faster than hashing.
MAX_DENSE_RANGE_FACTOR = 8
#: Up to this many ids are checked or looked up one by one, which avoids the fixed overhead of Polars queries.
MAX_SCALAR_IDS = 64
#: An id that no rule of `clean_ids` changes.
PLAIN_ID = re.compile(r"[!-~]+(?<!\.0)")


def clean_ids(column: pl.Series, location: str) -> pl.Series:
    """Return `column` as integers or strings, with null for a missing id. `location` prefixes error messages.

    pandas converts an integer column with a null to floats, and writes 7 as "7.0". Both are read as 7.
    """
    if column.dtype.is_integer() or _has_few_plain_ids(column):
        return column
    if column.dtype.is_float():
        column = column.fill_nan(None)
        exact_limit = 2**24 if column.dtype == pl.Float32 else 2**53
        if (is_rounded := column.abs() >= exact_limit).any():
            raise KinrecError(
                f"{location}: the id {column.filter(is_rounded)[0]!r} is stored as a float, too large to be exact. "
                "Give the ids as integers or text."
            )
        if (column == column.floor()).all():
            return column.cast(pl.Int64)
    if isinstance(column.dtype, pl.Decimal) and column.dtype.scale == 0:  # Data warehouses export integers this way.
        return restore_id_type(column.cast(pl.String), integers=True)
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary, pl.Duration):
        raise KinrecError(f"{location}: ids must be integers or text, not {column.dtype}.")
    text = normalize_unicode(column.cast(pl.String)).str.strip_chars()
    text = text.set(is_empty, None) if (is_empty := (text == "").fill_null(False)).any() else text
    has_float_suffix = text.str.ends_with(".0").all() and text.str.contains(r"^-?\d+\.0$").all()
    return text.str.strip_suffix(".0") if has_float_suffix else text


def _has_few_plain_ids(column: pl.Series) -> bool:
    is_short_text = column.dtype == pl.String and len(column) <= MAX_SCALAR_IDS
    return is_short_text and all(PLAIN_ID.fullmatch(value or "") for value in column.to_list())


def normalize_unicode(text: pl.Series) -> pl.Series:
    """Give strings that render alike one spelling: composed accents, plain spaces and no zero-width spaces."""
    if text.str.len_bytes().equals(text.str.len_chars()):
        return text
    return text.str.normalize("NFC").str.replace_all("[\xa0\u2007\u202f]", " ").str.replace_all("[\u200b\ufeff]", "")


@dataclass(frozen=True)
class Vocabulary:
    """Distinct ids as sorted strings, so that neither row order nor id type changes a model."""

    text: pl.Series
    has_integer_ids: bool

    @classmethod
    def from_columns(cls, columns: Sequence[pl.Series]) -> Self:
        texts = [get_unique_ids(column).cast(pl.String) for column in columns]
        text = texts[0] if len(texts) == 1 else get_unique_ids(pl.concat(texts))
        return cls(text.sort(), all(column.dtype.is_integer() for column in columns))

    def __len__(self) -> int:
        return len(self.text)

    @cached_property
    def ids(self) -> pl.Series:
        """The ids in their input type."""
        return restore_id_type(self.text, self.has_integer_ids)

    def extend(self, columns: Sequence[pl.Series]) -> Self:
        """Return a vocabulary with the ids of `columns` added. It keeps the id type if the new ids fit it."""
        text = type(self).from_columns([self.text.clear(), *columns]).text
        new_ids = text.filter(self.find_indices(text) == UNKNOWN_INDEX)
        return type(self)(pl.concat([self.text, new_ids]).sort(), self.has_integer_ids)

    def select(self, indices: pl.Series) -> tuple[Self, pl.Series]:
        """Return the vocabulary of only `indices`, and the old index of each of its ids."""
        old_indices = indices.unique().sort()
        return type(self)(self.text.gather(old_indices), self.has_integer_ids), old_indices

    def get_indices(self, ids: pl.Series) -> IntArray:
        """Return the index of each of `ids`, or UNKNOWN_INDEX, with shape (len(ids),)."""
        if ids.dtype == ENCODED_TEXT:
            distinct = DistinctValues.from_column(ids)
            return distinct.expand_array(self.get_indices(distinct.values))
        keys, ids = (self.ids, ids) if ids.dtype == self.ids.dtype else (self.text, ids.cast(pl.String))
        if (id_range := _get_dense_range(keys)) and ids.null_count() == 0:
            # The first and last entries stand for every id below and above the range.
            lookup, offset = np.full(len(id_range) + 2, UNKNOWN_INDEX, np.int32), id_range.start - 1
            lookup[keys.to_numpy() - offset] = np.arange(len(keys))
            return map_row_blocks(
                lambda rows: lookup[ids[rows].clip(offset, id_range.stop).to_numpy() - offset], len(ids)
            )
        joined = ids.to_frame("id").join(keys.to_frame("id").with_row_index(), "id", "left", maintain_order="left")
        return np.asarray(joined["index"].cast(pl.Int32).fill_null(UNKNOWN_INDEX))

    def get_old_indices(self, new_ids: "Vocabulary") -> IntArray:
        """Return the index in this vocabulary, or UNKNOWN_INDEX, of each of `new_ids`."""
        return (
            np.arange(len(self), dtype=np.int32) if self.text.equals(new_ids.text) else self.get_indices(new_ids.text)
        )

    def get_index(self, value: object) -> int:
        """Return the index of the id that is spelled exactly as `value`, or UNKNOWN_INDEX."""
        if type(value) not in (str, int):
            return UNKNOWN_INDEX
        index = bisect_left(self.text, str(value))
        return index if index < len(self) and self.text[index] == str(value) else UNKNOWN_INDEX

    def find_indices(self, text: pl.Series) -> IntArray:
        """Like `get_indices`, but by binary search, for the few cleaned ids of a request."""
        indices = self._search_sorted(text)
        if (indices == UNKNOWN_INDEX).any():
            # "7.0" is stored unchanged beside "7.5", but `clean_ids` turns it into "7" when it is requested alone.
            indices = np.where(indices == UNKNOWN_INDEX, self._search_sorted(text, ".0"), indices)
            if aliases := self._unnormalized_indices:
                indices = np.where(indices == UNKNOWN_INDEX, [aliases.get(key, UNKNOWN_INDEX) for key in text], indices)
        return indices.astype(np.int32)

    @cached_property
    def _unnormalized_indices(self) -> dict[str, int]:
        """By canonical spelling, the ids that a format-1 model file stores without Unicode normalization."""
        if self.has_integer_ids:
            return {}
        normalized = normalize_unicode(self.text)
        indices = (normalized != self.text).arg_true()
        return dict(zip(normalized.gather(indices), indices, strict=True))

    def _search_sorted(self, text: pl.Series, suffix: str = "") -> IntArray:
        if len(text) <= MAX_SCALAR_IDS or not len(self):
            ids = text.to_list()
            indices_by_id = {value: self.get_index(value and value + suffix) for value in set(ids)}
            return np.array([indices_by_id[value] for value in ids], int)
        indices = self.text.search_sorted(keys := text + suffix).clip(upper_bound=len(self) - 1)
        is_match = (self.text.gather(indices) == keys).to_numpy()
        return np.where(is_match, indices.cast(pl.Int64).to_numpy(), UNKNOWN_INDEX)


def count_known_ids(ids: Sequence[str], vocabularies: Collection[Vocabulary]) -> int:
    """Return the number of `ids` that any of `vocabularies` has."""
    text = pl.Series(ids, dtype=pl.String)
    return int(np.any([vocabulary.find_indices(text) != UNKNOWN_INDEX for vocabulary in vocabularies], axis=0).sum())


def get_unique_ids(ids: pl.Series) -> pl.Series:
    """Return the distinct values of `ids`, in no particular order."""
    if ids.dtype == ENCODED_TEXT:
        return DistinctValues.from_column(ids).values
    if len(ids) <= MAX_SCALAR_IDS:
        return pl.Series(ids.name, list(dict.fromkeys(ids.to_list())), ids.dtype)
    if not (id_range := _get_dense_range(ids)):
        return ids.unique()
    is_present = np.zeros(len(id_range), bool)
    for chunk in ids.get_chunks():
        is_present[chunk.to_numpy() - id_range.start] = True
    return pl.Series(ids.name, np.flatnonzero(is_present) + id_range.start, ids.dtype)


def _get_dense_range(ids: pl.Series) -> range:
    """Return the range from the minimum id to the maximum, or an empty range unless `ids` are dense integers."""
    if ids.dtype not in (pl.Int32, pl.Int64) or ids.is_empty() or ids.null_count():
        return range(0)
    low, high = cast(int, ids.min()), cast(int, ids.max())
    is_dense = high - low < MAX_DENSE_RANGE_FACTOR * len(ids) and max(-low, high) < 2**30
    return range(low, high + 1) if is_dense else range(0)


def unify_id_types(vocabularies: Collection[Vocabulary]) -> list[pl.Series]:
    """Return each vocabulary's ids in a common type: their input type if all agree, and else strings."""
    has_one_type = len({vocabulary.ids.dtype for vocabulary in vocabularies}) == 1
    return [vocabulary.ids if has_one_type else vocabulary.text for vocabulary in vocabularies]


def restore_id_type(text: pl.Series, integers: bool) -> pl.Series:
    """Cast `text` back to integers if `integers` is set and the cast is lossless."""
    for dtype in (pl.Int64, pl.UInt64) if integers else ():
        numbers = text.cast(dtype, strict=False)
        if numbers.cast(pl.String).equals(text):
            return numbers
    return text
