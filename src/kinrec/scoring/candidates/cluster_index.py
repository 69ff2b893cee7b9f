"""Approximate retrieval from a large catalog: an inverted file of k-means clusters of the item embeddings."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kinrec.kernels.cluster_search import scan_clusters
from kinrec.kernels.dense import compute_partial_dot_products
from kinrec.kernels.heaps import NO_ITEM
from kinrec.kernels.runtime import CsrArrays, split_range
from kinrec.scoring.factors import Factors
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    build_indptr,
    build_one_hot_matrix,
    compute_row_norms,
    count_row_entries,
)
from kinrec.utils.type_tags import register_persistent_type

#: The number of clusters is this multiple of the square root of the number of items.
CLUSTER_COUNT_FACTOR = 2
#: k-means runs on a sample of this many items for each cluster.
SAMPLES_PER_CLUSTER, KMEANS_ITERATIONS = 24, 4
ASSIGNMENT_BLOCK_SIZE = 4096


@register_persistent_type("cluster_index")
@dataclass(frozen=True)
class ClusterIndex:
    """It holds no copy of the embeddings, so a query reads only those of the clusters that it scans."""

    #: Shape (clusters, dim).
    centroids: FloatArray
    #: Cluster c holds `items[indptr[c] : indptr[c + 1]]`, by descending norm.
    indptr: IntArray
    items: IntArray

    @classmethod
    def from_embeddings(cls, embeddings: FloatArray) -> Self:
        """Cluster `embeddings`, of shape (items, dim). Those of a high norm, which lead most lists, count most."""
        norms = compute_row_norms(embeddings)
        order, cluster_count = np.argsort(-norms, kind="stable"), int(CLUSTER_COUNT_FACTOR * len(norms) ** 0.5)
        cumulative_norms = norms[order].cumsum(dtype=np.float64)
        quantiles = np.linspace(0, cumulative_norms[-1], SAMPLES_PER_CLUSTER * cluster_count, endpoint=False)
        samples = embeddings[order[cumulative_norms.searchsorted(quantiles)]]
        centroids = samples[::SAMPLES_PER_CLUSTER].copy()
        for _ in range(KMEANS_ITERATIONS):
            members = build_one_hot_matrix(_find_nearest_centroids(samples, centroids), cluster_count).T
            sizes = members.sum(axis=1)[:, None]
            np.divide(members @ samples, sizes, out=centroids, where=sizes > 0)
        clusters = _find_nearest_centroids(embeddings, centroids)
        items = order[np.argsort(clusters[order], kind="stable")].astype(np.uint32)
        return cls(centroids, build_indptr(np.bincount(clusters, minlength=cluster_count)), items)

    def select_items(
        self,
        factors: Factors,
        users: FloatArray,
        seen: SparseMatrix,
        allowed_mask: BoolArray | None,
        count: int,
        scan_count: int,
    ) -> IntArray:
        """Return about the `count` best items of each of the embeddings `users`, in no order and padded with NO_ITEM.

        Clusters are scanned by the descending score of their centroid, for at least `scan_count` allowed, unseen items.
        """
        indptr, items = self.indptr, self.items
        if allowed_mask is not None:
            is_allowed = allowed_mask[items]
            indptr, items = build_indptr(is_allowed.astype(np.int32))[indptr], items[is_allowed]
        clusters = np.tile(np.arange(len(self.centroids), dtype=np.int32), (len(users), 1))
        [centroid_scores] = compute_partial_dot_products(users, self.centroids, clusters, np.array([users.shape[1]]))
        order = np.argsort(-centroid_scores, axis=1)
        sizes, budgets = np.diff(indptr)[order], scan_count + count_row_entries(seen)[:, None]
        scan_counts = np.empty_like(sizes)
        np.put_along_axis(scan_counts, order, (budgets - sizes.cumsum(axis=1) + sizes).clip(0, sizes), axis=1)
        shape = len(users), count
        top_items, top_scores = np.full(shape, NO_ITEM, np.int32), np.full(shape, -np.inf, np.float32)
        arrays = CsrArrays(indptr, items, np.empty(0, np.float32)), scan_counts, CsrArrays.from_matrix(seen)
        scan_clusters(users, factors.items, factors.bias, *arrays, top_items, top_scores)
        return top_items


def _find_nearest_centroids(embeddings: FloatArray, centroids: FloatArray) -> IntArray:
    offsets = compute_row_norms(centroids) ** 2 / 2
    blocks = split_range(len(embeddings), ASSIGNMENT_BLOCK_SIZE)
    return np.concatenate([(embeddings[rows] @ centroids.T - offsets).argmax(axis=1) for rows in blocks])
