"""The iALS loss over a joint matrix."""

from dataclasses import dataclass

import numpy as np

from kinrec.data.interactions import SOCIAL_GRAPH_INDEX
from kinrec.models.ials.joint import JointMatrix
from kinrec.utils.arrays import FloatArray

MIN_RIDGE = 1e-6


@dataclass(frozen=True)
class IALSLoss:
    """The hyperparameters of the loss. The settings of `IALS` describe them."""

    regularization: float
    alpha: float
    item_ridge_power: float = 0.0
    user_ridge_power: float = 0.0
    popularity_damping: float = 0.0
    link_weight: float = 1.0
    other_domain_weight: float = 1.0

    @property
    def ridge(self) -> float:
        return max(self.regularization, MIN_RIDGE)

    def compute_column_confidences(self, joint: JointMatrix) -> FloatArray:
        """Return the confidence of an interaction of weight 1, with shape (columns,)."""
        return self.alpha * joint.item_degrees**-self.popularity_damping

    def compute_confidences(self, joint: JointMatrix) -> FloatArray:
        """Return the confidence of each interaction, with shape (nnz,)."""
        column_confidences = self.compute_column_confidences(joint)
        return np.asarray(joint.weights.data * column_confidences[joint.weights.indices], np.float32)

    def compute_column_weights(self, joint: JointMatrix) -> FloatArray:
        """Return the weight of each column's loss terms, with shape (columns,)."""
        relation_weights = np.where(joint.column_relations == SOCIAL_GRAPH_INDEX, self.link_weight, 1)
        return np.asarray(relation_weights * joint.column_multiplicities, np.float32)

    def compute_ridges(self, joint: JointMatrix) -> tuple[FloatArray, FloatArray]:
        """Return the L2 penalties, with shapes (users,) and (columns,)."""
        return (
            self.ridge * joint.user_degrees**self.user_ridge_power,
            self.ridge * joint.item_degrees**self.item_ridge_power,
        )

    def estimate_noise_ratio(self, joint: JointMatrix) -> float:
        """Estimate the largest singular value of shuffled data, in units of the regularization.

        A factor is nonzero where its singular value exceeds the regularization, so this puts all data on one scale.
        """
        user_ridges, column_ridges = self.compute_ridges(joint)
        rows, columns = joint.row_indices, joint.weights.indices
        squares = np.square(self.compute_confidences(joint), dtype=np.float64)
        squares *= (self.compute_column_weights(joint) / column_ridges)[columns] / user_ridges[rows]
        marginals = np.bincount(rows, squares), np.bincount(columns, squares)
        return float(sum(np.sqrt(np.average(sums, weights=sums)) for sums in marginals))
