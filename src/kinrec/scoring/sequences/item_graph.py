"""The base of the stages that score an item by its edges from the user's items, in a sparse item-item matrix."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from kinrec.data.updates import DatasetUpdate
from kinrec.kernels.event_sequences import PROFILE_NAMES
from kinrec.kernels.runtime import CsrArrays
from kinrec.kernels.sparse_product import gather_product_entries, select_product_top_k
from kinrec.scoring.batches import CandidateBatch, Features, UserContext
from kinrec.scoring.candidates.base import CandidateGenerator
from kinrec.scoring.features.base import FeatureExtractor
from kinrec.scoring.sequences.timeline import Timeline, TrainingEvents
from kinrec.scoring.stages import StageContext, declare_fitted_field
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix

#: The profiles whose scores are also features without normalization.
ABSOLUTE_PROFILES = np.array([PROFILE_NAMES.index("session"), PROFILE_NAMES.index("all")])


@dataclass(frozen=True)
class ItemGraphStage(CandidateGenerator, FeatureExtractor):
    """Retrieves by, and has a feature for, the product of the user's profiles with the graph."""

    applies_filters: ClassVar[bool] = True
    describes_repeats: ClassVar[bool] = False

    #: The number of edges that are kept for each item.
    neighbor_count: int = 100
    #: The half-life of an event's weight in the graph, in periods.
    half_life: float = 3.0
    #: The weights of PROFILE_NAMES in retrieval.
    retrieval_weights: tuple[float, ...] = (1, 1, 1, 0.3, 0)
    #: Retrieval multiplies a score by the item's demand in about the last period, to this power.
    demand_exponent: float = 0.3
    #: Added to a normalized score before its logarithm.
    log_offset: float = 0.1
    #: Per domain, with shape (items, items).
    graphs: tuple[SparseMatrix, ...] = declare_fitted_field()
    #: Per domain, with shape (items,).
    retrieval_scales: tuple[FloatArray, ...] = declare_fitted_field()

    @abstractmethod
    def build_graph(self, training: TrainingEvents, context: StageContext) -> SparseMatrix:
        """Return the float32 weights from each history item to each candidate, with shape (items, items)."""

    def fit(self, context: StageContext) -> Self:
        graphs, scales = [], []
        for domain in range(len(context.interactions.domains)):
            training = context.get_stage(Timeline).get_training_events(context, domain)
            graphs.append(self.build_graph(training, context))
            demand = training.sequences.sum_by_item(training.compute_decay(0.5) * training.sequences.is_first)
            scales.append((demand + np.float32(0.05)) ** np.float32(self.demand_exponent))
        return replace(self, graphs=tuple(graphs), retrieval_scales=tuple(scales))

    def update(self, context: StageContext, update: DatasetUpdate) -> Self:
        if update.has_new_events:
            return self.fit(context)
        graphs = update.reindex_item_matrices(self.graphs)
        scales = tuple(update.reindex_table(values, domain) for domain, values in enumerate(self.retrieval_scales))
        return replace(self, graphs=graphs, retrieval_scales=scales)

    def build_indexes(self, domain: int) -> None:
        _ = self._graph_arrays

    def generate_candidates(self, users: UserContext, allowed_mask: BoolArray | None, count: int) -> IntArray:
        profiles, scales = users.get_stage(Timeline).get_profiles(users), self.retrieval_scales[users.domain]
        weights = (profiles.data * np.array(self.retrieval_weights, np.float32)).sum(axis=1)
        return select_product_top_k(
            profiles.replace_values(weights),
            self._graph_arrays[users.domain],
            scales if allowed_mask is None else scales * allowed_mask,
            CsrArrays.from_matrix(users.query.seen),
            count,
        )[0]

    def extract_features(self, batch: CandidateBatch) -> Features:
        domain, profiles = batch.users.domain, batch.users.get_stage(Timeline).get_profiles(batch.users)
        scores = gather_product_entries(profiles, self._graph_arrays[domain], self.graphs[domain].shape[1], batch.items)
        # Without normalization, a score shows how strong the evidence is.
        selected = scores[ABSOLUTE_PROFILES]
        absolute_scores = np.copysign(np.sqrt(np.abs(selected)), selected)
        norms = batch.users.memoize("session norms", lambda: _compute_session_norms(profiles))
        values = *batch.normalize_log(self.name, scores, self.log_offset), *absolute_scores, absolute_scores[0] / norms
        return dict(zip(self._feature_names, values, strict=True))

    @cached_property
    def _feature_names(self) -> list[str]:
        names = *PROFILE_NAMES, *(f"absolute {PROFILE_NAMES[index]}" for index in ABSOLUTE_PROFILES), "session mean"
        return [f"{self.name}: {name}" for name in names]

    @cached_property
    def _graph_arrays(self) -> list[CsrArrays]:
        return list(map(CsrArrays.from_matrix, self.graphs))


def _compute_session_norms(profiles: CsrArrays) -> FloatArray:
    """Return the square root of 1 + the weight of each user's session, with shape (users, 1)."""
    user_count = len(profiles.indptr) - 1
    rows = np.arange(user_count).repeat(profiles.indptr[1:] - profiles.indptr[:-1])
    sizes = np.bincount(rows, profiles.data[:, PROFILE_NAMES.index("session")], user_count)
    return np.sqrt(sizes + 1, dtype=np.float32)[:, None]
