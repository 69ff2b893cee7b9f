"""The scorer of models that apply a multilayer perceptron to each (user, item) pair."""

from dataclasses import dataclass

import numpy as np

from kinrec.kernels import pair_network
from kinrec.scoring.base import MAX_SAFE_SCORE, DomainScorer
from kinrec.scoring.query import QueryBatch
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix
from kinrec.utils.type_tags import register_persistent_type


@register_persistent_type("pair_network")
@dataclass(frozen=True)
class PairNetwork:
    """One domain's perceptron. The pre-activation of its first layer is `users[user] + items[item]`."""

    #: Shape (users, width).
    users: FloatArray
    #: Shape (items, width).
    items: FloatArray
    layers: pair_network.Layers

    @property
    def activation_bound(self) -> float:
        """An upper bound on the magnitude of every activation."""
        bounds = [float(np.abs(self.users).max()) + float(np.abs(self.items).max())]
        for layer in self.layers:
            bounds.append(max(bounds[-1], 1) * float(np.abs(layer).sum(axis=0, dtype=float).max()))
        return float(np.max(bounds))


@register_persistent_type("network_scorer")
@dataclass(frozen=True)
class NetworkScorer(DomainScorer):
    domains: tuple[PairNetwork, ...]

    @property
    def is_finite(self) -> bool:
        return all(network.activation_bound < MAX_SAFE_SCORE for network in self.domains)

    def select_top_k(self, query: QueryBatch, allowed_mask: BoolArray | None, k: int) -> tuple[IntArray, FloatArray]:
        network = self.domains[query.domain]
        allowed_items = np.arange(len(network.items)) if allowed_mask is None else np.flatnonzero(allowed_mask)
        users, k = network.users[query.users], min(k, len(allowed_items))
        return pair_network.select_top_k(
            users, network.items, network.layers, query.seen, allowed_items, k, query.threads
        )

    def score(self, query: QueryBatch, candidates: SparseMatrix) -> FloatArray:
        network = self.domains[query.domain]
        return pair_network.score_pairs(network.users[query.users], network.items, network.layers, candidates)
