"""All relations stacked horizontally into one matrix, with one row per user."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from kinrec.data.interactions import SOCIAL_GRAPH_INDEX, InteractionMatrices, normalize_weights
from kinrec.utils.arrays import (
    FloatArray,
    IntArray,
    SparseMatrix,
    count_column_entries,
    count_row_entries,
    get_row_indices,
    hstack_matrices,
    replace_values,
)


@dataclass(frozen=True)
class JointMatrix:
    """The input of iALS, in which items that must end with equal embeddings share a column.

    Those are the items of one single user with equal weights, and the items without users. Merging them is exact, and
    removes most of a long tail.
    """

    #: The normalized interaction weights, with shape (users, columns).
    weights: SparseMatrix
    #: Per relation, the column index of each of its items.
    item_columns: tuple[IntArray, ...]
    #: Per column, the number of items merged into it.
    column_multiplicities: IntArray
    #: Per column, its domain index or `SOCIAL_GRAPH_INDEX`.
    column_relations: IntArray
    #: Interaction counts per user and per column, divided by the typical count.
    user_degrees: FloatArray
    item_degrees: FloatArray
    #: The typical interaction count of a user.
    typical_user_degree: float

    @classmethod
    def from_interactions(cls, interactions: InteractionMatrices) -> Self:
        matrices = list(map(normalize_weights, interactions.domains))
        if interactions.social_graph is not None:
            matrices.append(interactions.undirected_neighbors)
        merged_matrices, local_columns = zip(*map(merge_equivalent_items, matrices), strict=True)
        widths = [matrix.shape[1] for matrix in merged_matrices]
        offsets = np.cumsum([0, *widths[:-1]])
        item_columns = tuple(columns + offset for columns, offset in zip(local_columns, offsets, strict=True))
        relation_indices = [*range(len(interactions.domains)), SOCIAL_GRAPH_INDEX][: len(widths)]
        user_degrees = np.sum([count_row_entries(matrix) for matrix in interactions.domains], axis=0)
        item_degrees = [
            _normalize_degrees(count_column_entries(merged), count_column_entries(original))
            for merged, original in zip(merged_matrices, matrices, strict=True)
        ]
        return cls(
            weights=hstack_matrices(merged_matrices),
            item_columns=item_columns,
            column_multiplicities=np.bincount(np.concatenate(item_columns)),
            column_relations=np.repeat(relation_indices, widths),
            user_degrees=_normalize_degrees(user_degrees, user_degrees),
            item_degrees=np.concatenate(item_degrees),
            typical_user_degree=_compute_typical_degree(user_degrees),
        )

    @cached_property
    def row_indices(self) -> IntArray:
        return get_row_indices(self.weights)

    @cached_property
    def _transposed_entry_indices(self) -> SparseMatrix:
        matrix = self.weights
        return csr_array((np.arange(matrix.nnz), matrix.indices, matrix.indptr), shape=matrix.shape).T.tocsr()

    def build_matrix_and_transpose(self, values: FloatArray) -> tuple[SparseMatrix, SparseMatrix]:
        """Return `values`, of shape (nnz,), in the sparsity pattern of `weights` and in that of its transpose."""
        transposed = self._transposed_entry_indices
        return replace_values(self.weights, values), replace_values(transposed, values[transposed.data])


def merge_equivalent_items(matrix: SparseMatrix) -> tuple[SparseMatrix, IntArray]:
    """Return `matrix` with one column per group of equivalent items, and each item's column index."""
    user_counts = count_column_entries(matrix)
    is_single_user, unused_items = user_counts[matrix.indices] == 1, np.flatnonzero(user_counts == 0)
    items, users = matrix.indices[is_single_user], get_row_indices(matrix)[is_single_user]
    user_and_weight = users.astype(np.int64) << 32 | matrix.data[is_single_user].view(np.uint32)
    _, first_indices, group_indices = np.unique(user_and_weight, return_index=True, return_inverse=True)
    representatives = np.arange(matrix.shape[1])
    representatives[items] = items[first_indices][group_indices]
    representatives[unused_items] = unused_items[:1]
    unique_representatives, item_columns = np.unique(representatives, return_inverse=True)
    return matrix[:, unique_representatives], item_columns


def _compute_typical_degree(degrees: IntArray) -> float:
    """Return the degree-weighted geometric mean of `degrees`."""
    return float(np.exp(np.log(np.maximum(degrees, 1)) @ degrees / max(degrees.sum(), 1)))


def _normalize_degrees(degrees: IntArray, reference_degrees: IntArray) -> FloatArray:
    return np.asarray(np.maximum(degrees, 1) / _compute_typical_degree(reference_degrees), np.float32)
