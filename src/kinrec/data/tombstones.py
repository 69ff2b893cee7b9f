"""Records of forgotten users or items, which keep their events out of later updates without storing their ids."""

import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from kinrec.utils.arrays import BoolArray, FloatArray
from kinrec.utils.type_tags import register_persistent_type


@register_persistent_type("tombstones")
@dataclass(frozen=True)
class Tombstones:
    #: Random for each model, so that hashes cannot be precomputed or matched between model files.
    salt: str = field(default_factory=lambda: secrets.token_hex(16))
    #: The sorted salted hashes of the ids, with shape (forgotten ids,).
    id_hashes: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    #: The Unix time of each deletion in seconds, or inf for an item.
    deletion_times: FloatArray = field(default_factory=lambda: np.empty(0))

    def add_ids(self, ids: pl.Series, deletion_times: FloatArray | float) -> Self:
        """Return these tombstones and those of `ids`, as `merge` does."""
        return self._add_hashes(self.hash_ids(ids), np.full(len(ids), deletion_times))

    def merge(self, other: "Tombstones") -> Self:
        """Return the union, with the later time of a repeated deletion, or this object if it would be equal.

        Hashes with another salt cannot be merged.
        """
        return self._add_hashes(other.id_hashes, other.deletion_times) if other.salt == self.salt else self

    def get_deletion_times(self, ids: pl.Series) -> FloatArray:
        """Return the deletion time of each of `ids`, or NaN for an id that was not forgotten."""
        unique_ids = ids.unique()
        id_hashes = self.hash_ids(unique_ids)
        is_forgotten = np.isin(id_hashes, self.id_hashes)
        if not is_forgotten.any():
            return np.full(len(ids), np.nan)
        times = self.deletion_times[np.searchsorted(self.id_hashes, id_hashes[is_forgotten])]
        return ids.replace_strict(unique_ids.filter(is_forgotten), pl.Series(times), default=np.nan).to_numpy()

    def find_forgotten_events(self, times: FloatArray | float, *user_columns: pl.Series) -> BoolArray:
        """Return the mask of the events whose Unix time does not follow the deletion of each of their users."""
        return np.asarray(times <= np.fmax.reduce([self.get_deletion_times(ids) for ids in user_columns]))

    def _add_hashes(self, id_hashes: NDArray[np.uint64], deletion_times: FloatArray) -> Self:
        all_hashes, all_times = np.append(self.id_hashes, id_hashes), np.append(self.deletion_times, deletion_times)
        order = np.argsort(-all_times, kind="stable")
        unique_hashes, first_positions = np.unique(all_hashes[order], return_index=True)
        if (order[first_positions] < len(self.id_hashes)).all():
            return self
        return replace(self, id_hashes=unique_hashes, deletion_times=all_times[order[first_positions]])

    def contains_ids(self, ids: pl.Series) -> BoolArray:
        return ~np.isnan(self.get_deletion_times(ids))

    def hash_ids(self, ids: Iterable[object]) -> NDArray[np.uint64]:
        # 7, "7" and "7.0" are one id.
        salted_ids = (f"{self.salt}{value}".removesuffix(".0").encode() for value in ids)
        return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in salted_ids), "<u8")
