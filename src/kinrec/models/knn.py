"""User-based and item-based nearest neighbors."""

from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import ClassVar

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from kinrec.data.interactions import InteractionMatrices
from kinrec.data.updates import DatasetUpdate
from kinrec.kernels.runtime import CsrArrays, map_index_blocks, split_range
from kinrec.kernels.similar_items import compute_item_neighbors
from kinrec.kernels.sparse_accumulator import MAX_ROW_ENTRIES
from kinrec.models.base import ALL_BASES, FLOAT_BYTES, Basis, FitResult, Model
from kinrec.models.prior_selection import Holdout, PriorSelection, select_popularity_prior
from kinrec.scoring import KNNConfig, KNNScorer, Scorer
from kinrec.scoring.friends import FriendScorer
from kinrec.training.context import FitContext
from kinrec.training.search import ParameterGrid, SearchSpace, get_initial_params, run_coordinate_search, select_grids
from kinrec.utils.arrays import (
    FloatArray,
    IntArray,
    SparseMatrix,
    build_indptr,
    count_row_entries,
    get_row_indices,
    replace_values,
)

ITEM_BLOCK_SIZE = 4096
#: A query reads every domain, so the search evaluates only the largest ones.
MAX_TUNING_DOMAINS = 8


class KNN(Model):
    """User-based nearest neighbors over every relation, combined with item-based nearest neighbors."""

    name: ClassVar[str] = "knn"
    bases: ClassVar[tuple[Basis, ...]] = ALL_BASES
    search_space: ClassVar[SearchSpace] = {
        "item_weight": ParameterGrid((0.01, 0.3, 1, 2, 4, 10), start=1),
        "link_weight": ParameterGrid((0.01, 0.1, 0.3, 0.6, 1.2), start=0.3),
        "other_domain_weight": ParameterGrid((0.01, 0.15, 0.4, 0.8, 1.5), start=0.4),
        "popularity_damping": ParameterGrid((-0.2, -0.1, 0, 0.1, 0.2, 0.35, 0.5), start=0),
        "sharpness": ParameterGrid((0.5, 1, 2, 3, 4.5), start=2),
        "neighbours": ParameterGrid((30, 70, 150, 300, 600), start=150),
        "similar_items": (30, 100, 300),
    }

    neighbours: int | None = Field(None, ge=1, le=100_000)
    """The number of nearest users whose items are scored. None: selected on the validation set."""
    similar_items: int = Field(100, ge=1, le=10_000)
    """The number of nearest items kept per item."""
    sharpness: float | None = Field(None, ge=0, le=6)
    """The exponent on user similarities. None: selected on the validation set."""
    item_weight: float | None = Field(None, ge=0, le=1e3)
    """The weight of item-based scores relative to user-based scores. None: selected on the validation set."""
    link_weight: float | None = Field(None, ge=1e-3, le=1e3)
    """The weight of follows and common neighbors in user similarity. None: selected on the validation set."""
    other_domain_weight: float | None = Field(None, ge=1e-3, le=1e3)
    """The weight of other domains in user similarity. None: selected on the validation set."""
    popularity_damping: float | None = Field(None, ge=-1, le=1)
    """Scores are divided by item popularity to this power. None: selected on the validation set."""
    hedge: float = Field(1.5, ge=0, le=1e3)
    """The additional weight of popularity for users without interactions in the domain."""
    popularity_prior: bool = True
    """Add a popularity prior to the scores, with a weight per domain that is selected on held-out interactions."""

    def estimate_memory(self, interactions: InteractionMatrices) -> float:
        neighbor_count = 0.0
        for matrix in interactions.domains:
            # An item has at most as many neighbors as its users have other items.
            bounds = replace_values(matrix, count_row_entries(matrix)[get_row_indices(matrix)] - 1.0).sum(axis=0)
            neighbor_count += float(bounds.clip(max=min(self.similar_items, len(bounds))).sum())
        return super().estimate_memory(interactions) + 4 * FLOAT_BYTES * neighbor_count

    def fit(self, context: FitContext) -> FitResult:
        has_no_effect = {
            "link_weight": context.interactions.social_graph is None,
            "other_domain_weight": len(context.interactions.domains) == 1,
        }
        grids = {
            name: grid
            for name, grid in select_grids(self.search_space).items()
            if getattr(self, name) is None and not has_no_effect.get(name)
        }
        config, validation_ndcg, holdout = self.initial_config, None, None
        if (grids or self.popularity_prior) and (validation := context.validation):
            validation = validation.select_largest_domains(MAX_TUNING_DOMAINS)
            scorer = self.build_scorer(validation.train, config, context)
            if grids:
                names = context.progress(grids, "Tuning", len(grids))
                config, validation_ndcg = run_coordinate_search(
                    config, grids, names, lambda trial: validation.evaluate_ndcg(replace(scorer, config=trial))
                )
            holdout = Holdout.from_validation(validation, replace(scorer, config=config))
        selection = PriorSelection()
        if self.popularity_prior:
            selection = select_popularity_prior(
                context, lambda train: [self.build_scorer(train, config, context)], holdout, has_normalized_scores=True
            )
        best_params = {name: value for name, value in asdict(config).items() if name in grids}
        scorer = replace(self._build_final_scorer(config, context), popularity_prior=selection.prior)
        return FitResult(scorer, best_params, validation_ndcg, notes=selection.notes)

    def update(self, scorer: Scorer, change: DatasetUpdate, context: FitContext) -> Scorer:
        assert isinstance(scorer, KNNScorer)
        prior = scorer.popularity_prior and scorer.popularity_prior.update(change.after)
        return replace(self._build_final_scorer(self.initial_config, context), popularity_prior=prior)

    @property
    def initial_config(self) -> KNNConfig:
        """The scoring settings, with each unset one at the start of its grid."""
        initial_params = get_initial_params(select_grids(self.search_space))
        explicit_params = self.model_dump(exclude={"similar_items", "popularity_prior"}, exclude_none=True)
        return KNNConfig(**initial_params | explicit_params)

    def build_scorer(self, interactions: InteractionMatrices, config: KNNConfig, context: FitContext) -> KNNScorer:
        similarities = tuple(self._compute_item_similarities(matrix, context) for matrix in interactions.domains)
        return KNNScorer(similarities, interactions, config)

    def _build_final_scorer(self, config: KNNConfig, context: FitContext) -> KNNScorer:
        scorer = self.build_scorer(context.interactions, config, context)
        return replace(scorer, friend_scorer=FriendScorer.from_prior(context.interactions))

    def _compute_item_similarities(self, matrix: SparseMatrix, context: FitContext) -> SparseMatrix:
        """Return the (items, items) matrix of each item's nearest neighbors in the (users, items) `matrix`."""
        compute_shard = partial(
            _compute_shard_neighbors,
            CsrArrays.from_matrix(matrix.T.tocsr()),
            CsrArrays.from_matrix(matrix),
            self.similar_items,
            context.worker_threads,
        )
        item_count, workers = matrix.shape[1], context.workers
        shard_size = workers.compute_shard_size(item_count, ITEM_BLOCK_SIZE)
        blocks = chain.from_iterable(workers.map(compute_shard, split_range(item_count, shard_size)))
        neighbor_counts, neighbors, similarities = map(np.concatenate, zip(*blocks, strict=True))
        indptr = build_indptr(neighbor_counts).astype(np.int32 if len(neighbors) < 2**31 else np.int64)
        return csr_array((similarities, neighbors, indptr), shape=(item_count, item_count))


def _compute_shard_neighbors(
    item_users: CsrArrays, user_items: CsrArrays, max_neighbors: int, threads: int, shard: slice
) -> list[tuple[IntArray, IntArray, FloatArray]]:
    """Return neighbor counts, neighbor indices and similarities for each block of the items in `shard`."""

    def compute_block(offsets: IntArray) -> tuple[IntArray, IntArray, FloatArray]:
        start, stop = shard.start + int(offsets[0]), shard.start + int(offsets[-1]) + 1
        return compute_item_neighbors(item_users, user_items, start, stop, max_neighbors, MAX_ROW_ENTRIES)

    return map_index_blocks(compute_block, shard.stop - shard.start, ITEM_BLOCK_SIZE, threads)
