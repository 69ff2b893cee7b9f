"""The columns of a generator's softmax. Items that share an embedding share a column, which is computed once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from kinrec.models.ials.joint import merge_equivalent_items
from kinrec.utils.arrays import FloatArray, IntArray, SparseMatrix, count_column_entries, replace_values


@dataclass(frozen=True)
class ColumnGroups:
    """A partition of a relation's items. A column's logit is that of each of its items, plus log(its item count)."""

    #: The column index of each item.
    item_columns: IntArray

    @classmethod
    def from_interactions(cls, matrix: SparseMatrix, min_item_users: int) -> Self:
        """Group the items that one and the same user has, and by user count those with fewer than `min_item_users`.

        The first grouping is exact: such items get equal gradients, so embeddings that start equal stay equal. The
        second makes the softmax hierarchical: it chooses a class of rare items, and then uniformly within the class.
        """
        _, item_columns = merge_equivalent_items(replace_values(matrix, np.ones(matrix.nnz, np.float32)))
        user_counts = count_column_entries(matrix)
        keys = np.where(user_counts < min_item_users, -1 - user_counts, item_columns)
        return cls(np.unique(keys, return_inverse=True)[1])

    @cached_property
    def sizes(self) -> IntArray:
        """The number of items in each column."""
        return np.bincount(self.item_columns)

    def sum_columns(self, matrix: SparseMatrix) -> SparseMatrix:
        """Convert `matrix` from shape (users, items) to (users, columns)."""
        summed = csr_array(matrix @ self._indicator)
        summed.sort_indices()
        return summed

    def average_rows(self, values: FloatArray) -> FloatArray:
        """Convert `values` from shape (items, ...) to (columns, ...)."""
        return np.ascontiguousarray(((self._indicator.T @ values).T / self.sizes.astype(np.float32)).T, np.float32)

    @cached_property
    def _indicator(self) -> SparseMatrix:
        item_count = len(self.item_columns)
        entries = np.ones(item_count, np.float32), self.item_columns, np.arange(item_count + 1)
        return csr_array(entries, shape=(item_count, len(self.sizes)))
