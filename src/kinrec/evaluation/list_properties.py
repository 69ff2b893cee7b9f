"""Properties of recommendation lists that do not depend on the test set: diversity and the share of new items."""

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from kinrec.data.attributes import AttributeTable
from kinrec.kernels.runtime import split_range
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    compute_row_norms,
    hstack_matrices,
    padded_to_csr,
)

#: Feature vectors are hashed to this many dimensions, which keeps their inner products in expectation.
SKETCH_DIMENSION = 256
#: The number of lists whose summed vectors are in memory at once.
BLOCK_SIZE = 8192


def build_attribute_features(frame: pl.DataFrame, table: AttributeTable) -> "SparseMatrix | None":
    """Return an items × values matrix of the categories and tags of `frame`, or else of the words of its texts.

    `table` has the kinds of the columns. The result is None if there is no such column.
    """
    columns = [frame[name] for kind in ("category", "tags") for name in table.get_columns(kind)]
    columns = columns or [frame[name].str.to_lowercase().str.extract_all(r"\w+") for name in table.get_columns("text")]
    matrices = []
    for column in columns:
        entries = column.to_frame("value").with_row_index()
        entries = (entries.explode("value", empty_as_null=False) if column.dtype == pl.List else entries).drop_nulls()
        rows, codes = (values.to_numpy() for values in entries.unique().select("index", pl.col("value").rank("dense")))
        shape = len(frame), int(codes.max(initial=0)) + 1
        matrices.append(csr_array((np.ones(len(rows), np.float32), (rows, codes)), shape=shape))
    return hstack_matrices(matrices) if matrices else None


def compute_diversity(item_indices: IntArray, features: SparseMatrix) -> FloatArray:
    """Return 1 minus the mean cosine of the `features` rows of each list's item pairs, or 0 for a list without a pair.

    `item_indices` has shape (lists, positions), and an index below 0 is padding.
    """
    is_item = item_indices >= 0
    listed_items, positions = np.unique(np.where(is_item, item_indices, 0), return_inverse=True)
    vectors = _sketch_rows(features[listed_items])
    lists = padded_to_csr(np.where(is_item, positions, -1), np.ones(is_item.shape), len(listed_items))
    # The squared norm of a sum is the sum of all inner products, those of each vector with itself included.
    products = np.concatenate(
        [compute_row_norms(lists[block] @ vectors) ** 2 for block in split_range(len(item_indices), BLOCK_SIZE)]
    )
    pair_products, lengths = products - lists @ compute_row_norms(vectors) ** 2, is_item.sum(axis=1)
    return np.asarray(np.clip(1 - pair_products / np.maximum(lengths * (lengths - 1), 1), 0, 1) * (lengths > 1))


def compute_item_share(item_indices: IntArray, item_mask: BoolArray) -> FloatArray:
    """Return the fraction of each list's items that are in `item_mask`. An index below 0 is padding."""
    is_item = item_indices >= 0
    return np.asarray((item_mask[item_indices] & is_item).sum(axis=1) / np.maximum(is_item.sum(axis=1), 1))


def _sketch_rows(features: SparseMatrix) -> FloatArray:
    """Return a count sketch of each row, with unit or zero length. It is exact for up to SKETCH_DIMENSION columns."""
    rng, column_count = np.random.default_rng(0), features.shape[1]
    buckets, signs = rng.permutation(column_count) % SKETCH_DIMENSION, rng.choice([-1, 1], column_count)
    vectors = (features @ padded_to_csr(buckets[:, None], signs[:, None], SKETCH_DIMENSION)).toarray()
    return np.asarray(vectors / np.maximum(compute_row_norms(vectors), 1e-12)[:, None])
