"""The scorer of user-based and item-based nearest neighbors."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels import knn
from kinrec.kernels.heaps import NO_ITEM
from kinrec.kernels.runtime import CsrArrays, map_index_blocks
from kinrec.kernels.sparse_accumulator import MAX_ROW_ENTRIES
from kinrec.scoring.base import Scorer
from kinrec.scoring.padding import csr_to_padded
from kinrec.scoring.popularity_prior import PopularityPrior
from kinrec.scoring.query import USER_BLOCK_SIZE, QueryBatch
from kinrec.scoring.time_decay import TimeDecay
from kinrec.utils.arrays import (
    TIE_BREAK_SCALE,
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    count_row_entries,
    hstack_matrices,
)
from kinrec.utils.type_tags import register_persistent_type

#: The width of the padded rows in which `score` passes its candidates to the kernel.
PADDED_WIDTH = 256


@register_persistent_type("knn_config")
@dataclass(frozen=True)
class KNNConfig:
    """The values of the settings of the same names in `KNN`, which documents them."""

    neighbours: float
    sharpness: float
    item_weight: float
    link_weight: float
    other_domain_weight: float
    popularity_damping: float
    hedge: float


@register_persistent_type("knn_scorer")
@dataclass(frozen=True)
class KNNScorer(Scorer):
    #: Per domain, the similarities of each item's nearest items, with shape (items, items).
    item_similarities: tuple[SparseMatrix, ...]
    interactions: InteractionMatrices
    config: KNNConfig
    time_decay: TimeDecay = field(default_factory=TimeDecay)
    #: A longer row of a graph is subsampled at a constant stride, which bounds the cost of a hub.
    max_row_entries: int = MAX_ROW_ENTRIES
    #: The weight of relative popularity in every score, which breaks ties.
    tie_break_scale: float = TIE_BREAK_SCALE
    popularity_prior: PopularityPrior | None = None
    #: The result of `build_column_users`, if it is stored instead of being computed by the first query.
    column_users: "SparseMatrix | None" = None

    @property
    def supports_fresh_interactions(self) -> bool:
        return True

    def build_indexes(self) -> None:
        _ = self.graphs

    def select_top_k(self, query: QueryBatch, allowed_mask: BoolArray | None, k: int) -> tuple[IntArray, FloatArray]:
        if (prior := self.popularity_prior) and prior.replaces_model(query.domain):
            factors = prior.factors[query.domain]
            return factors.select_top_k(factors.get_user_embeddings(query), query, allowed_mask, k)
        items = np.full((len(query.users), k), NO_ITEM, np.int32)
        scores = self._score_in_blocks(query, items, allowed_mask, fill=True)
        return items, np.where(items == NO_ITEM, np.float32(-np.inf), scores)

    def score(self, query: QueryBatch, candidates: SparseMatrix) -> FloatArray:
        if (prior := self.popularity_prior) and prior.replaces_model(query.domain):
            return prior.popularity[query.domain][candidates.indices]
        row_indices, items = csr_to_padded(candidates, PADDED_WIDTH)
        query = replace(query.take(row_indices), threads=query.threads)
        return np.extract(items != NO_ITEM, self._score_in_blocks(query, items, None, fill=False))

    def compute_outputs(
        self,
        query: QueryBatch,
        histories: InteractionMatrices,
        items: IntArray,
        allowed_mask: BoolArray | None,
        fill: bool,
        residual_weights: FloatArray | None = None,
        prior_weight: float = 0.0,
    ) -> FloatArray:
        """Run `knn.compute_knn_scores` on one thread, and return its outputs, with shape (outputs, *items.shape).

        Args:
            query: The users.
            histories: Their interactions, with time-decayed weights.
            items: The item indices to score, with shape (users, candidates).
            allowed_mask: The items that `fill` may select.
            fill: Whether to first replace each NO_ITEM of `items`, in place, with the best remaining item.
            residual_weights: One for each entry of `histories` in the query's domain. If given, the outputs include
                the sums of `knn.USER_SUM_NAMES`.
            prior_weight: The weight of the popularity prior for these users.
        """
        graph, history = self.graphs[query.domain], CsrArrays.from_matrix(histories.domains[query.domain])
        social_relations = () if histories.social_graph is None else (histories.undirected_neighbors,)
        batch = knn.UserBatch(
            users=query.users.astype(np.int32),
            history=history,
            residual_weights=history.data if residual_weights is None else residual_weights,
            columns=CsrArrays.from_matrix(hstack_matrices((*histories.domains, *social_relations))),
            followees=CsrArrays.from_matrix(histories.followees),
            seen_items=CsrArrays.from_matrix(histories.get_interacted_items(query.domain)),
            excluded_items=CsrArrays.from_matrix(query.seen),
        )
        allowed_mask = np.ones(len(graph.popularity), bool) if allowed_mask is None else allowed_mask
        params, with_user_sums = self._build_kernel_params(prior_weight), residual_weights is not None
        return knn.compute_knn_scores(graph, params, batch, allowed_mask, items, fill, with_user_sums)

    def build_column_users(self) -> SparseMatrix:
        """Return the matrix of `knn.KNNGraph.column_users`."""
        interactions = self.interactions
        relations = [self.time_decay.weight_domain(interactions, domain) for domain in range(len(interactions.domains))]
        relations += () if interactions.social_graph is None else (interactions.undirected_neighbors,)
        return hstack_matrices(relations).T.tocsr()

    @cached_property
    def graphs(self) -> list[knn.KNNGraph]:
        """The training data as the kernel reads it, for each domain."""
        interactions, matrices = self.interactions, self.interactions.domains
        column_users = CsrArrays.from_matrix(
            self.build_column_users() if self.column_users is None else self.column_users
        )
        column_offsets = np.cumsum([0, *(matrix.shape[1] for matrix in matrices)]).tolist()
        interaction_counts = sum(map(count_row_entries, matrices))
        column_counts, neighbor_counts = (
            np.diff(column_users.indptr),
            count_row_entries(interactions.undirected_neighbors),
        )

        def build_graph(domain: int, matrix: SparseMatrix) -> knn.KNNGraph:
            start, stop = column_offsets[domain : domain + 2]
            item_counts, user_counts = count_row_entries(matrix), column_counts[start:stop].astype(np.float32)
            weights = column_users.data[column_users.indptr[start] : column_users.indptr[stop]]
            degrees = np.column_stack([item_counts, interaction_counts - item_counts, neighbor_counts])
            return knn.KNNGraph(
                column_users=column_users,
                has_weights=bool((weights != 1).any()),
                item_offset=start,
                neighbor_offset=column_offsets[-1],
                user_items=CsrArrays.from_matrix(matrix),
                item_similarities=CsrArrays.from_matrix(self.item_similarities[domain]),
                user_scales=np.maximum(degrees, 1).astype(np.float32) ** -0.5,
                item_scales=np.maximum(user_counts, 1) ** -self.config.popularity_damping,
                popularity=user_counts / user_counts.max(),
                popularity_order=np.argsort(-user_counts, kind="stable").astype(np.int32),
                max_row_entries=self.max_row_entries,
            )

        return [build_graph(domain, matrix) for domain, matrix in enumerate(matrices)]

    def _build_kernel_params(self, prior_weight: float) -> knn.KNNParams:
        return knn.KNNParams(
            neighbor_count=int(self.config.neighbours),
            similarity_exponent=float(self.config.sharpness),
            item_weight=float(self.config.item_weight),
            link_weight=float(self.config.link_weight),
            other_domain_weight=float(self.config.other_domain_weight),
            warm_popularity_weight=self.tie_break_scale + prior_weight,
            cold_popularity_weight=self.tie_break_scale + self.config.hedge + prior_weight,
        )

    def _score_in_blocks(
        self, query: QueryBatch, items: IntArray, allowed_mask: BoolArray | None, fill: bool
    ) -> FloatArray:
        scores = np.empty(items.shape, np.float32)

        def score_block(prior_weight: float, group_rows: IntArray, positions: IntArray) -> None:
            rows = group_rows[positions]
            block, block_items = query.take(rows), items[rows]
            histories = self.time_decay.weight_histories(block.get_interactions(self.interactions), self.interactions)
            outputs = self.compute_outputs(block, histories, block_items, allowed_mask, fill, None, prior_weight)
            items[rows], scores[rows] = block_items, outputs[knn.SCORE]

        self.build_indexes()
        prior_weights = self._compute_prior_weights(query)
        for weight in np.unique(prior_weights):
            rows = np.flatnonzero(prior_weights == weight)
            map_index_blocks(partial(score_block, float(weight), rows), len(rows), USER_BLOCK_SIZE, query.threads)
        return scores

    def _compute_prior_weights(self, query: QueryBatch) -> FloatArray:
        if not self.popularity_prior:
            return np.zeros(len(query.users))
        history_lengths = count_row_entries(query.get_interactions(self.interactions).domains[query.domain])
        return self.popularity_prior.compute_user_weights(query.domain, history_lengths)
