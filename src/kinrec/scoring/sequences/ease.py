"""A sparse, time-decayed EASE (Steck, 2019): the ridge regression of each item on all others."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.linalg import lapack
from scipy.sparse import csr_array

from kinrec.scoring.sequences.item_graph import ItemGraphStage
from kinrec.scoring.sequences.timeline import TrainingEvents
from kinrec.scoring.stages import StageContext, register_stage
from kinrec.utils.arrays import (
    SparseMatrix,
    count_column_entries,
    count_row_entries,
    create_empty_matrix,
    get_row_indices,
    replace_values,
)


@register_stage
@dataclass(frozen=True)
class EASE(ItemGraphStage):
    """It covers the items with the most recent users, and keeps the weights of the largest magnitude."""

    name: ClassVar[str] = "ease"

    candidate_fraction: float = 0.25
    neighbor_count: int = 256
    half_life: float = 4.0
    retrieval_weights: tuple[float, ...] = (0.5, 0.5, 1, 0.5, 0.1)
    demand_exponent: float = 0.5
    #: The fit takes time in proportion to its cube.
    max_item_count: int = 2000
    ridge: float = 50.0
    #: A user's row is divided by its number of items to this power.
    activity_exponent: float = 0.2

    def build_graph(self, training: TrainingEvents, context: StageContext) -> SparseMatrix:
        events, item_count = training.sequences, training.sequences.shape[1]
        matrix = events.build_group_matrix(events.rows, training.compute_decay(self.half_life))
        demand = events.sum_by_item(training.compute_decay(1) * events.is_first) * (count_column_entries(matrix) > 1)
        items = np.sort(np.argsort(-demand, kind="stable")[: min(self.max_item_count, np.count_nonzero(demand))])
        if len(items) < 2:
            return create_empty_matrix(item_count, item_count)
        matrix = csr_array(matrix[:, items])
        scales = count_row_entries(matrix)[get_row_indices(matrix)] ** -self.activity_exponent
        matrix = replace_values(matrix, matrix.data * scales)
        gram = (matrix.T @ matrix).toarray(order="F")
        gram[np.diag_indices_from(gram)] += self.ridge
        inverse = lapack.spotri(lapack.spotrf(gram, overwrite_a=True)[0], overwrite_c=True)[0]
        diagonal = inverse.diagonal().copy()
        weights = np.add(inverse, inverse.T, order="C")
        weights /= -diagonal
        np.fill_diagonal(weights, 0)
        count = min(self.neighbor_count, len(items))
        columns = np.argpartition(np.abs(weights), -count, axis=1)[:, -count:]
        values = np.take_along_axis(weights, columns, axis=1)
        indices = np.repeat(items, count).astype(np.int32), items[columns.ravel()].astype(np.int32)
        graph = csr_array((values.ravel(), indices), shape=(item_count, item_count))
        graph.eliminate_zeros()
        return graph
