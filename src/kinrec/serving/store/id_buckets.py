"""An 8-bit checksum of user ids, with which a deleted user is found without the salted hash of every id."""

import numpy as np
import polars as pl
from numpy.typing import NDArray


def compute_id_buckets(ids: pl.Series) -> NDArray[np.uint8]:
    """Return, for each text id, the sum of the cubes of its bytes modulo 256. It is part of the store's schema."""
    if ids.is_empty():
        return np.empty(0, np.uint8)
    ids = ids.str.strip_suffix(".0")  # As in `Tombstones.hash_ids`.
    # The terminator, which adds nothing to a sum, keeps each id's range from being empty.
    id_bytes = np.frombuffer(f"{ids.str.join(chr(0)).item()}\0".encode(), np.uint8)
    lengths = ids.str.len_bytes().to_numpy().astype(np.int64) + 1
    return np.asarray(np.add.reduceat(id_bytes * id_bytes * id_bytes, lengths.cumsum() - lengths, dtype=np.uint8))
