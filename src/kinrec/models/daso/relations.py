"""The data of each game: a domain or the social graph, with its loss weights, over the columns of the softmax."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.daso.columns import ColumnGroups
from kinrec.models.daso.config import GameConfig
from kinrec.scoring import Factors
from kinrec.utils.arrays import (
    FloatArray,
    IntArray,
    SparseMatrix,
    count_column_entries,
    count_row_entries,
    get_row_indices,
    normalize_rows,
    replace_values,
    replace_values_and_prune,
)

#: The upper bound of `min_item_users` where it is derived from the data.
MAX_DEFAULT_MIN_ITEM_USERS = 4
#: Added to each item's popularity, in units of a mean interaction, so that an item without users has a finite bias.
POPULARITY_SMOOTHING = 0.5
#: An item that is placed at its users has this norm with `min_item_users` of them, and less in proportion. At norm 1,
#: an item with one user would be the first recommendation to every similar user.
RARE_ITEM_NORM = 0.5


@dataclass(frozen=True)
class Relation:
    #: Shape (users, items). The items of the social graph are users.
    all_interactions: SparseMatrix
    config: GameConfig
    is_social: bool = False

    @cached_property
    def min_item_users(self) -> int:
        if self.is_social:
            return 0
        if self.config.min_item_users is not None:
            return self.config.min_item_users
        degrees = _get_item_degrees(self.all_interactions)
        return min(MAX_DEFAULT_MIN_ITEM_USERS, int(np.median(degrees)) if len(degrees) else 0)

    @cached_property
    def matrix(self) -> SparseMatrix:
        """The interactions to train on. In a cosine softmax, a rare item would only copy and then attract its users."""
        min_degree = self.min_item_users if self.config.cosine else 0
        keep_mask = _get_item_degrees(self.all_interactions) >= min_degree
        return replace_values_and_prune(self.all_interactions, keep_mask.astype(np.float32))

    @cached_property
    def groups(self) -> ColumnGroups:
        if self.is_social:
            return ColumnGroups(np.arange(self.matrix.shape[1]))
        return ColumnGroups.from_interactions(self.matrix, self.min_item_users)

    @cached_property
    def positives(self) -> SparseMatrix:
        """The loss weights, with shape (users, columns). Over the users who have any, their sums have a mean of 1."""
        weights = _get_user_degrees(self.matrix) ** (self.config.activity_power - 1)
        if self.config.weigh_entries:
            weights /= np.sqrt(_get_item_degrees(self.matrix))
        weights *= np.count_nonzero(count_row_entries(self.matrix)) / max(weights.sum(), 1e-12)
        return self.groups.sum_columns(replace_values(self.matrix, weights))

    @cached_property
    def popularity(self) -> FloatArray:
        """The loss weight per item of each column, in units of a mean interaction, smoothed."""
        totals = self.positives.sum(axis=0)
        counts = totals * (self.matrix.nnz / max(totals.sum(), 1e-12))
        return np.asarray(counts / self.groups.sizes + POPULARITY_SMOOTHING)

    @cached_property
    def log_multiplicities(self) -> FloatArray:
        """The term of each column's bias for its number of items. A cosine softmax counts all unused items as one."""
        is_counted = (count_column_entries(self.positives) > 0) | (not self.config.cosine)
        return np.asarray(np.log(self.groups.sizes, dtype=np.float32) * is_counted)

    def build_aggregation_matrix(self, weight: float) -> SparseMatrix:
        """Return `weight` times the symmetrically normalized adjacency matrix, with shape (users, columns)."""
        weights = weight / np.sqrt(_get_user_degrees(self.matrix) * _get_item_degrees(self.matrix))
        return self.groups.sum_columns(replace_values(self.matrix, weights))

    def expand_factors(self, factors: Factors) -> Factors:
        """Convert a generator's `factors` from columns to items."""
        columns = self.groups.item_columns
        factors = replace(factors, items=factors.items[columns], bias=(factors.bias - self.log_multiplicities)[columns])
        if self.config.cosine and not self.is_social:
            item_indices, item_users = self._untrained_items
            counts = count_row_entries(item_users)
            norms = (RARE_ITEM_NORM * counts / max(self.min_item_users, 1)).astype(np.float32)
            factors.items[item_indices] = norms[:, None] * normalize_rows(item_users @ factors.users)
            factors.bias[item_indices] = self.config.popularity_power * np.log(counts + POPULARITY_SMOOTHING)
        return factors

    @cached_property
    def _untrained_items(self) -> tuple[IntArray, SparseMatrix]:
        """The items that `matrix` lacks, and their users, with shape (those items, users)."""
        item_indices = np.flatnonzero(count_column_entries(self.matrix) == 0)
        item_users = self.all_interactions[:, item_indices].T.tocsr()
        return item_indices, replace_values(item_users, np.ones(item_users.nnz))


def build_relations(interactions: InteractionMatrices, config: GameConfig) -> list[Relation]:
    """Return each domain, and last the undirected social graph, which may have no edges."""
    domains = [Relation(matrix, config) for matrix in interactions.domains]
    return [*domains, Relation(interactions.undirected_neighbors, config, is_social=True)]


def _get_user_degrees(matrix: SparseMatrix) -> FloatArray:
    """Return the number of entries in each entry's row."""
    return count_row_entries(matrix)[get_row_indices(matrix)].astype(np.float32)


def _get_item_degrees(matrix: SparseMatrix) -> FloatArray:
    """Return the number of entries in each entry's column."""
    return count_column_entries(matrix)[matrix.indices].astype(np.float32)
