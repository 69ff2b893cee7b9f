"""Two-hop paths between users, through the social graph and through shared items, and their features."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels.runtime import CsrArrays
from kinrec.kernels.sparse_accumulator import MAX_ROW_ENTRIES
from kinrec.kernels.sparse_product import gather_product_entries, select_product_top_k
from kinrec.scoring.batches import Features
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    build_one_hot_matrix,
    count_row_entries,
    hstack_matrices,
    padded_to_csr,
    replace_values,
)
from kinrec.utils.type_tags import register_persistent_type

#: For each path: the relation of its first hop, the graph of its second, and its damping exponent. A first hop to a
#: node of degree n has the weight `n ** -damping`.
DEFAULT_PATHS = {
    "followees of followees": ("followees", "followees", 0.5),
    "followers of followees": ("followees", "followers", 0.5),
    "followees of followers": ("followers", "followees", 0.5),
    "followers of followers": ("followers", "followers", 0.5),
    "common neighbors": ("neighbors", "neighbors", 0.25),
    "resource allocation": ("neighbors", "neighbors", 1.0),
    "common items": ("items", "item_users", 0.5),
    "rare common items": ("items", "item_users", 1.0),
    "follower": ("followers", "identity", 0.5),
}
#: For each path to the followees of the nearest users: the path that measures similarity, and its degree.
KNN_PATHS = {"social knn": ("common neighbors", "neighbors"), "interaction knn": ("common items", "items")}


@register_persistent_type("link_prediction_config")
@dataclass(frozen=True)
class LinkPredictionConfig:
    paths: dict[str, tuple[str, str, float]] = field(default_factory=DEFAULT_PATHS.copy)
    #: Each of these paths retrieves `candidate_count` users, and so does popularity.
    candidate_paths: tuple[str, ...] = (
        "resource allocation",
        "social knn",
        "common items",
        "interaction knn",
        "follower",
    )
    candidate_count: int = 32
    #: The number of nearest users in KNN_PATHS, and the exponent of their similarity.
    neighbor_count: int = 50
    similarity_exponent: float = 2
    #: Added to a path sum, as a fraction of its upper bound, before the logarithm.
    log_offset: float = 0.05
    #: A longer row of a graph is subsampled at a constant stride, which bounds the cost of a hub.
    max_row_entries: int = MAX_ROW_ENTRIES


class TwoHopPath(NamedTuple):
    #: The weights of each query user's first hops, with shape (query users, intermediate nodes).
    first_hops: CsrArrays
    #: Shape (intermediate nodes, users).
    graph: CsrArrays


@dataclass(frozen=True)
class PathIndex:
    """The graphs of the training data in which paths take their second hop."""

    interactions: InteractionMatrices
    config: LinkPredictionConfig

    @cached_property
    def graphs(self) -> dict[str, CsrArrays]:
        interactions, user_count = self.interactions, self.interactions.user_count
        graphs = {
            "followees": interactions.followees,
            "followers": interactions.followers,
            "neighbors": interactions.undirected_neighbors,
            "item_users": hstack_matrices(interactions.domains).T.tocsr(),
            "identity": build_one_hot_matrix(np.arange(user_count), user_count),
        }
        return {name: CsrArrays.from_pattern(graph) for name, graph in graphs.items()}

    @cached_property
    def degrees(self) -> dict[str, FloatArray]:
        return _compute_degrees(self.interactions)

    def build_paths(self, users: IntArray, histories: InteractionMatrices) -> dict[str, TwoHopPath]:
        """Return every path of the query `users`, who have one row each in `histories`."""
        first_hops = {
            "followees": histories.followees,
            "followers": histories.followers,
            "neighbors": histories.undirected_neighbors,
            "items": hstack_matrices(histories.domains),
        }
        paths = {}
        for name, (relation, graph_name, damping) in self.config.paths.items():
            matrix, graph = first_hops[relation], self.graphs[graph_name]
            degrees = np.maximum(graph.indptr[matrix.indices + 1] - graph.indptr[matrix.indices], 1)
            paths[name] = TwoHopPath(CsrArrays.from_matrix(replace_values(matrix, degrees**-damping)), graph)
        return paths | {
            name: self._build_knn_path(users, paths[similarity_path], degree_name)
            for name, (similarity_path, degree_name) in KNN_PATHS.items()
        }

    def select_top_k(
        self, path: TwoHopPath, scales: FloatArray, allowed_mask: BoolArray, excluded: CsrArrays, k: int
    ) -> tuple[IntArray, FloatArray]:
        """Return the k users with the highest path sum times `scales`, and those values, with shape (users, k)."""
        return select_product_top_k(*path, scales * allowed_mask, excluded, k, self.config.max_row_entries)

    def extract_features(
        self, histories: InteractionMatrices, paths: dict[str, TwoHopPath], candidates: IntArray
    ) -> Features:
        """Return features of `candidates`, of shape (users, candidates). None depends on the other candidates."""
        features: Features = {}
        for name, path in paths.items():
            first_hops = path.first_hops.replace_values(path.first_hops.data[:, None])
            [sums] = gather_product_entries(
                first_hops, path.graph, self.interactions.user_count, candidates, self.config.max_row_entries
            )
            features[f"{name}: sum"] = np.sqrt(sums)
            if name != "follower":
                row_indices = np.repeat(np.arange(len(candidates)), np.diff(path.first_hops.indptr))
                upper_bounds = np.bincount(row_indices, path.first_hops.data, len(candidates))[:, None] + 1e-12
                features[f"{name}: log fraction"] = np.log(sums / upper_bounds + self.config.log_offset)
        user_degrees, is_follower = _compute_degrees(histories), features["follower: sum"]
        mutual_counts = user_degrees["followees"] + user_degrees["followers"] - user_degrees["neighbors"]
        features |= {
            "follower: mutual count": is_follower * np.log(mutual_counts)[:, None],
            "follower: unreciprocated count": is_follower
            * np.log1p(user_degrees["followers"] - mutual_counts)[:, None],
            "follower: followee count": is_follower * np.log(self.degrees["followees"][candidates]),
            "follower: common neighbors": is_follower * features["common neighbors: log fraction"],
        }
        for name, degrees in self.degrees.items():
            features[f"degree: {name}"] = np.log(degrees[candidates])
            features[f"degree: {name} distance"] = np.abs(np.log(degrees[candidates] / user_degrees[name][:, None]))
        return features

    def _build_knn_path(self, users: IntArray, similarity_path: TwoHopPath, degree_name: str) -> TwoHopPath:
        user_count, scales = self.interactions.user_count, self.degrees[degree_name] ** -0.5
        selves = CsrArrays.from_matrix(build_one_hot_matrix(users, user_count))
        neighbors, cosines = self.select_top_k(
            similarity_path, scales, np.ones(user_count, bool), selves, self.config.neighbor_count
        )
        similarities = (cosines / (cosines[:, :1] + 1e-12)) ** self.config.similarity_exponent
        first_hops = padded_to_csr(neighbors, similarities * self.degrees["followees"][neighbors] ** -0.5, user_count)
        return TwoHopPath(CsrArrays.from_matrix(first_hops), self.graphs["followees"])


def _compute_degrees(interactions: InteractionMatrices) -> dict[str, FloatArray]:
    """Return each row's degree plus one, in each relation."""
    degrees = {
        "followees": count_row_entries(interactions.followees),
        "followers": count_row_entries(interactions.followers),
        "neighbors": count_row_entries(interactions.undirected_neighbors),
        "items": np.sum([count_row_entries(matrix) for matrix in interactions.domains], axis=0),
    }
    return {name: (counts + 1).astype(np.float32) for name, counts in degrees.items()}
