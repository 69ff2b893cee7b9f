"""Item graphs from counts: which items follow each other, and which share a session."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array, vstack

from kinrec.data.blocks import split_rows
from kinrec.data.splits import subsample_rows
from kinrec.kernels.runtime import CsrArrays, create_block_mapper
from kinrec.kernels.sparse_product import select_product_top_k
from kinrec.scoring.sequences.item_graph import ItemGraphStage
from kinrec.scoring.sequences.timeline import TrainingEvents
from kinrec.scoring.stages import StageContext, register_stage
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    build_matrix,
    build_one_hot_matrix,
    count_row_entries,
    get_row_indices,
    padded_to_csr,
    replace_values,
)

#: A larger step or session is subsampled, because its cost is quadratic.
MAX_GROUP_SIZE = 200
#: A task counts the pairs of a range of items that has about this many items and groups in all.
BLOCK_ENTRIES = 2**14


@dataclass(frozen=True)
class CooccurrenceStage(ItemGraphStage):
    """An edge's count is divided by the smoothed counts of its two items, each to a power."""

    source_exponent: float = 0.75
    target_exponent: float = 0.25
    count_offset: float = 2.0

    def _count_pairs(
        self,
        sources: SparseMatrix,
        targets: SparseMatrix,
        training: TrainingEvents,
        threads: int,
        map_groups: Callable[[CsrArrays], CsrArrays] = lambda rows: rows,
    ) -> SparseMatrix:
        """Return the largest off-diagonal entries of the normalized `sources.T @ targets`, of shape (groups, items).

        `map_groups` converts rows of `sources.T` to weights of the groups that their items are counted with.
        """
        events, item_count, target_arrays = training.sequences, sources.shape[1], CsrArrays.from_matrix(targets)
        counts = events.sum_by_item(training.compute_decay(self.half_life) * events.is_first_in_session)
        counts += np.float32(self.count_offset)
        source_scales, target_scales = counts**-self.source_exponent, counts**-self.target_exponent
        item_groups = replace_values(sources, sources.data * source_scales[sources.indices]).T.tocsr()

        def count_block(items: slice) -> SparseMatrix:
            rows = map_groups(CsrArrays.from_matrix(item_groups[items]))
            diagonal = CsrArrays.from_matrix(build_one_hot_matrix(np.arange(items.start, items.stop), item_count))
            top_products = select_product_top_k(rows, target_arrays, target_scales, diagonal, self.neighbor_count)
            block = padded_to_csr(*top_products, item_count)
            return build_matrix(block.data, block.indices.astype(np.int32), block.indptr.astype(np.int32), item_count)

        with create_block_mapper(threads) as map_blocks:
            blocks = map_blocks(count_block, split_rows(item_groups.indptr + np.arange(item_count + 1), BLOCK_ENTRIES))
        return csr_array(vstack(blocks, format="csr"))


@register_stage
@dataclass(frozen=True)
class Transitions(CooccurrenceStage):
    """How often an item is new to a user within a few steps after another item."""

    name: ClassVar[str] = "transitions"

    candidate_fraction: float = 0.2
    #: A transition over d steps has the weight 1 / d, up to this distance.
    max_distance: int = 8
    #: The weight of a transition in the reverse direction.
    reverse_weight: float = 0.3

    def build_graph(self, training: TrainingEvents, context: StageContext) -> SparseMatrix:
        events = training.sequences
        sources = _build_group_matrix(training, events.steps, events.is_positive, context.seed)
        weights = training.compute_decay(self.half_life) * events.is_first
        targets = _build_group_matrix(training, events.steps, weights, context.seed)
        step_rows = np.zeros(sources.shape[0], np.int32)
        step_rows[events.steps] = events.rows
        offsets = np.delete(np.arange(-self.max_distance, self.max_distance + 1, dtype=np.int32), self.max_distance)
        offset_weights = (np.where(offsets > 0, 1, self.reverse_weight) / np.abs(offsets)).astype(np.float32)

        def add_nearby_steps(rows: CsrArrays) -> CsrArrays:
            steps = rows.indices.view(np.int32)[:, None]
            nearby_steps = (steps + offsets).clip(0, len(step_rows) - 1)
            is_same_user = (step_rows[nearby_steps] == step_rows[steps]) & (nearby_steps - steps == offsets)
            weights = rows.data[:, None] * offset_weights * is_same_user
            return CsrArrays(rows.indptr * len(offsets), nearby_steps.ravel().view(np.uint32), weights.ravel())

        return self._count_pairs(sources, targets, training, context.threads, add_nearby_steps)


@register_stage
@dataclass(frozen=True)
class SessionNeighbors(CooccurrenceStage):
    """How often two items are in one session or order."""

    name: ClassVar[str] = "sessions"

    candidate_fraction: float = 0.1
    retrieval_weights: tuple[float, ...] = (1, 1, 0.1, 0, 0)

    def build_graph(self, training: TrainingEvents, context: StageContext) -> SparseMatrix:
        events = training.sequences
        sources = _build_group_matrix(training, events.sessions, events.is_positive, context.seed)
        targets = _build_group_matrix(training, events.sessions, training.compute_decay(self.half_life), context.seed)
        return self._count_pairs(sources, targets, training, context.threads)


def _build_group_matrix(
    training: TrainingEvents, groups: IntArray, weights: FloatArray | BoolArray, seed: int
) -> SparseMatrix:
    """Return the weights by group and item, divided by the fourth root of the group's size."""
    matrix = training.sequences.build_group_matrix(groups, weights)
    if count_row_entries(matrix).max() > MAX_GROUP_SIZE:
        matrix = csr_array(matrix.multiply(subsample_rows(matrix, MAX_GROUP_SIZE, np.random.default_rng(seed))))
    return replace_values(matrix, matrix.data * count_row_entries(matrix)[get_row_indices(matrix)] ** -0.25)
