"""A scorer whose top-K runs on the training device, for validation between epochs."""

from dataclasses import dataclass

import numpy as np
import torch

from kinrec.kernels.top_k_torch import select_dot_product_top_k, select_network_top_k
from kinrec.scoring import DomainScorer, Factors, PairNetwork, QueryBatch, Scorer
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix


@dataclass(frozen=True)
class DeviceScorer(Scorer):
    """Gives the lists of `scorer`, up to ties and rounding."""

    scorer: DomainScorer
    device: torch.device

    def select_top_k(self, query: QueryBatch, allowed_mask: BoolArray | None, k: int) -> tuple[IntArray, FloatArray]:
        model: Factors | PairNetwork = self.scorer.domains[query.domain]
        candidates = np.arange(len(model.items)) if allowed_mask is None else np.flatnonzero(allowed_mask)
        users = model.users[query.users]
        if isinstance(model, Factors):
            return select_dot_product_top_k(users, model.items, model.bias, query.seen, candidates, k, self.device)
        return select_network_top_k(users, model.items, model.layers, query.seen, candidates, k, self.device)

    def score(self, query: QueryBatch, candidates: SparseMatrix) -> FloatArray:
        return self.scorer.score(query, candidates)
