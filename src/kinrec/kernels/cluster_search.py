"""Top-K of `user · item + bias` over the leading items of some clusters."""

from kinrec.kernels.heaps import is_worse, replace_root
from kinrec.kernels.prefetch import PREFETCH_DISTANCE, prefetch_row
from kinrec.kernels.runtime import CsrArrays, compile_kernel
from kinrec.kernels.top_k import contains_entry
from kinrec.utils.arrays import FloatArray, IntArray


@compile_kernel
def scan_clusters(
    users: FloatArray, embeddings: FloatArray, bias: FloatArray, clusters: CsrArrays, scan_counts: IntArray,
    seen: CsrArrays, items: IntArray, scores: FloatArray,
) -> None:  # fmt: skip
    """Push the unseen among each cluster's first `scan_counts[user, cluster]` items onto the heaps `items`, `scores`.

    The outer loop is over clusters, so that a cluster's embeddings stay in the cache for all users.
    """
    for cluster in range(scan_counts.shape[1]):
        start, cached_stop = clusters.indptr[cluster], 0
        for row in range(len(users)):
            for entry in range(start, start + scan_counts[row, cluster]):
                if entry >= cached_stop:
                    later_entry, cached_stop = min(entry + PREFETCH_DISTANCE, len(clusters.indices) - 1), entry + 1
                    prefetch_row(embeddings, clusters.indices[later_entry])
                item = clusters.indices[entry]
                score = bias[item]
                for f in range(users.shape[1]):
                    score += users[row, f] * embeddings[item, f]
                if is_worse(scores[row, 0], items[row, 0], score, item) and not contains_entry(seen, row, item):
                    replace_root(items[row], scores[row], items.shape[1], item, score)
