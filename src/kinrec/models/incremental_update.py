"""Updating DASO and CAL by fold-in. A saved model has no discriminators or optimizer state to resume training from."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.data.interactions import SOCIAL_GRAPH_INDEX
from kinrec.data.updates import DatasetUpdate
from kinrec.kernels.least_squares import FOLD_IN_CG_STEPS, LeastSquaresProblem, solve_fold_in
from kinrec.kernels.runtime import map_index_blocks
from kinrec.scoring import Factors, FactorScorer, Scorer
from kinrec.scoring.fold_in import BLOCK_USERS
from kinrec.scoring.remapping import EmbeddingRemapper
from kinrec.utils.arrays import FloatArray, IntArray, SparseMatrix, count_row_entries, replace_values, take_rows

#: The hyperparameters of the least-squares problem that derives an item's features from its users.
FEATURE_CONFIDENCE, FEATURE_RIDGE = 4.0, 8.0
#: The regression from those features to an embedding table is fitted on the items of this many interactions.
REGRESSION_SAMPLE_SIZE, REGRESSION_RIDGE = 10_000, 0.3
#: The fraction of its predicted shift that an existing item takes, since its users move toward it too.
EXISTING_ITEM_STEP_SIZE = 0.6


def update_by_fold_in(scorer: Scorer, change: DatasetUpdate, threads: int) -> FactorScorer:
    """Shift the embeddings of the items whose users changed, then those of the users whose interactions changed."""
    assert isinstance(scorer, FactorScorer)
    reindexed = EmbeddingRemapper(change.reindex_table, change.reindex_table).remap_scorer(scorer)
    new_users = np.flatnonzero(change.old_indices[SOCIAL_GRAPH_INDEX] == UNKNOWN_INDEX)
    provisional = _update_users(reindexed, reindexed, change, new_users, threads)

    @cache
    def get_item_updater(relation: int) -> ItemEmbeddingUpdater:
        users = provisional.domains[max(relation, 0)].users
        before, after = (matrices.relations[relation].T.tocsr() for matrices in (change.before, change.after))
        return ItemEmbeddingUpdater(before, after, users, threads)

    shifted = EmbeddingRemapper(
        lambda embeddings: embeddings, lambda embeddings, relation: get_item_updater(relation).update(embeddings)
    ).remap_scorer(reindexed)
    before, after = ((*matrices.domains, matrices.undirected_neighbors) for matrices in (change.before, change.after))
    changed_users = np.unique(np.concatenate([new_users, *map(_find_changed_rows, before, after)]))
    updated, prior = _update_users(shifted, reindexed, change, changed_users, threads), scorer.popularity_prior
    return replace(updated, popularity_prior=prior and prior.update(change.after))


def _update_users(
    new: FactorScorer, old: FactorScorer, change: DatasetUpdate, user_indices: IntArray, threads: int
) -> FactorScorer:
    """Return `new` with `user_indices` folded in. Each keeps the residual of their trained embedding in `old`."""
    is_fitted = change.old_indices[SOCIAL_GRAPH_INDEX][user_indices] != UNKNOWN_INDEX
    fitted_indices, query_indices = user_indices[is_fitted], np.where(is_fitted, user_indices, UNKNOWN_INDEX)
    before, after = change.before.take_users(fitted_indices), change.after.take_users(user_indices)

    def update_factors(new_factors: Factors, old_factors: Factors) -> Factors:
        assert new_factors.fold_in
        assert old_factors.fold_in
        embeddings = old_factors.users.copy()
        if len(fitted_indices):
            embeddings[fitted_indices] -= old_factors.fold_in.compute_embeddings(fitted_indices, before, threads)
        if len(user_indices):
            embeddings[user_indices] += new_factors.fold_in.compute_embeddings(query_indices, after, threads)
        return replace(new_factors, users=embeddings)

    relation_factors = list(map(update_factors, new.relation_factors, old.relation_factors))
    return FactorScorer.from_relation_factors(relation_factors, len(new.domains))


@dataclass(frozen=True)
class ItemEmbeddingUpdater:
    """Updates the item embedding tables of one relation, by a linear regression on features of each item's users."""

    #: Shape (items, users).
    item_users_before: SparseMatrix
    item_users_after: SparseMatrix
    #: Shape (users, dim).
    user_embeddings: FloatArray
    threads: int

    def update(self, embeddings: FloatArray) -> FloatArray:
        """Return `embeddings`, of shape (items, any), with each changed item shifted as the regression predicts."""
        if not len(self._changed_items):
            return embeddings
        sampled_items, pseudo_inverse = self._regression
        updated = embeddings.copy()
        updated[self._changed_items] += self._feature_shifts @ (pseudo_inverse @ embeddings[sampled_items])
        return updated

    @cached_property
    def _changed_items(self) -> IntArray:
        return _find_changed_rows(self.item_users_before, self.item_users_after)

    @cached_property
    def _feature_shifts(self) -> FloatArray:
        items, before, after = self._changed_items, self.item_users_before, self.item_users_after
        had_users = count_row_entries(before)[items, None] > 0
        step_sizes = np.where(had_users, np.float32(EXISTING_ITEM_STEP_SIZE), np.float32(1))
        return step_sizes * (self._compute_features(after, items) - self._compute_features(before, items))

    @cached_property
    def _regression(self) -> tuple[IntArray, FloatArray]:
        """Items sampled by popularity, and the regularized pseudo-inverse of their features."""
        before = self.item_users_before
        entry_indices = np.linspace(0, before.nnz, min(REGRESSION_SAMPLE_SIZE, before.nnz), endpoint=False)
        sampled_items = np.unique(np.searchsorted(before.indptr, entry_indices, side="right") - 1)
        features = self._compute_features(before, sampled_items).astype(np.float64)
        gram = features.T @ features
        gram += REGRESSION_RIDGE * (np.median(gram.diagonal()) + 1e-9) * np.eye(len(gram))
        return sampled_items, np.linalg.solve(gram, features.T).astype(np.float32)

    @cached_property
    def _whitened_users(self) -> FloatArray:
        eigenvalues, basis = np.linalg.eigh(self.user_embeddings.T @ self.user_embeddings)
        scales = np.sqrt(eigenvalues.clip(0) + 1e-2 * eigenvalues.mean() + 1e-20)
        return np.asarray(self.user_embeddings @ (basis / scales))

    def _compute_features(self, item_users: SparseMatrix, item_indices: IntArray) -> FloatArray:
        """Return each item's iALS embedding, log popularity and intercept, with shape (items, dim + 2).

        An item without users gets zeros.
        """
        users = self._whitened_users
        user_count, dim = users.shape

        def compute_block(positions: IntArray) -> FloatArray:
            rows, ones = take_rows(item_users, item_indices[positions]), np.ones(len(positions), np.float32)
            confidences = replace_values(rows, np.full(rows.nnz, FEATURE_CONFIDENCE))
            initial_embeddings = np.zeros((len(positions), dim), np.float32)
            problem = LeastSquaresProblem(confidences, ones, FEATURE_RIDGE * ones, initial_embeddings)
            embeddings = solve_fold_in(
                problem, users, np.ones(user_count, np.float32), np.ones(dim, np.float32), FOLD_IN_CG_STEPS
            )
            degrees = count_row_entries(rows)
            return np.column_stack([embeddings, np.log1p(degrees), degrees > 0]).astype(np.float32)

        return np.concatenate(map_index_blocks(compute_block, len(item_indices), BLOCK_USERS, self.threads))


def _find_changed_rows(before: SparseMatrix, after: SparseMatrix) -> IntArray:
    return np.flatnonzero(count_row_entries(after - before))
