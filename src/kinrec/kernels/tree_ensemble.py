"""Inference for an ensemble of small decision trees."""

import numpy as np

from kinrec.kernels.runtime import compile_scalar_kernel
from kinrec.kernels.simd import LANE_COUNT, broadcast_scalar, load_vector, select_at_most, store_vector
from kinrec.utils.arrays import FloatArray, IntArray

BLOCK_VECTORS = 16
BLOCK_SAMPLES = BLOCK_VECTORS * LANE_COUNT


@compile_scalar_kernel
def predict_tree_ensemble(
    features: FloatArray, last_feature: FloatArray, splits: IntArray, thresholds: FloatArray, leaves: FloatArray
) -> FloatArray:
    """Return the sum of the trees for each sample of `features`, of shape (features, samples), and `last_feature`.

    `splits` has shape (trees, splits, 3): a feature index, the child for values up to `thresholds[tree, node]`, and the
    other child. A node precedes its children, and `leaves`, with shape (trees, leaves), are numbered after all splits.
    Trees are evaluated bottom-up for a block of samples: more comparisons than a traversal, but vectorized and
    branch-free.
    """
    sample_count, split_count = len(last_feature), splits.shape[1]
    predictions = np.zeros(sample_count + BLOCK_SAMPLES, np.float32)
    inputs = np.zeros((len(features) + 1, BLOCK_SAMPLES), np.float32)
    # A split has a value for each sample of the block. A leaf has a single vector, which is read with a stride of 0.
    node_values = np.empty((split_count + leaves.shape[1], BLOCK_SAMPLES), np.float32)
    for start in range(0, sample_count, BLOCK_SAMPLES):
        for feature in range(len(inputs)):
            values = (features[feature] if feature < len(features) else last_feature)[start : start + BLOCK_SAMPLES]
            for sample in range(len(values)):
                inputs[feature, sample] = values[sample]
        for tree in range(len(splits)):
            for leaf in range(leaves.shape[1]):
                store_vector(node_values, (split_count + leaf) * BLOCK_VECTORS, broadcast_scalar(leaves[tree, leaf]))
            for node in range(split_count - 1, -1, -1):
                feature, left, right = splits[tree, node, 0], splits[tree, node, 1], splits[tree, node, 2]
                threshold = broadcast_scalar(thresholds[tree, node])
                for offset in range(BLOCK_VECTORS):
                    selected = select_at_most(
                        load_vector(inputs, feature * BLOCK_VECTORS + offset),
                        threshold,
                        load_vector(node_values, left * BLOCK_VECTORS + offset * (left < split_count)),
                        load_vector(node_values, right * BLOCK_VECTORS + offset * (right < split_count)),
                    )
                    store_vector(node_values, node * BLOCK_VECTORS + offset, selected)
            for offset in range(BLOCK_VECTORS):
                index = start // LANE_COUNT + offset
                store_vector(predictions, index, load_vector(predictions, index) + load_vector(node_values, offset))
    return predictions[:sample_count]
