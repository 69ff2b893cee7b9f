"""A linear ranker with a tree ensemble on top."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from kinrec.kernels.row_statistics import LOG_SUM_EXP, MAXIMUM, MINIMUM, summarize_scores
from kinrec.kernels.tree_ensemble import predict_tree_ensemble
from kinrec.scoring.ranking.linear import compute_linear_scores
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray
from kinrec.utils.type_tags import register_persistent_type

MAX_REPEAT_FEATURE = 30.0


@register_persistent_type("tree_ensemble")
@dataclass(frozen=True)
class TreeEnsemble:
    """Gradient-boosted trees, in the layout of `predict_tree_ensemble`."""

    splits: IntArray
    thresholds: FloatArray
    leaves: FloatArray


@register_persistent_type("ranker")
@dataclass(frozen=True)
class Ranker:
    """Its methods take `features` of shape (features, users, candidates), and masks of shape (users, candidates)."""

    feature_names: tuple[str, ...]
    #: The linear model for candidates.
    weights: FloatArray
    #: The linear model for all other items, to which the first would only extrapolate.
    non_candidate_weights: FloatArray
    #: Its inputs are the features, followed by the score gap.
    tree_ensemble: TreeEnsemble | None = None

    @classmethod
    def from_weights(cls, weights: Mapping[str, float]) -> Self:
        """Return a linear ranker with these `weights`, by feature name, for all items."""
        values = np.array(list(weights.values()), np.float32)
        return cls(tuple(weights), values, values)

    @property
    def named_weights(self) -> dict[str, float]:
        return dict(zip(self.feature_names, self.weights.tolist(), strict=True))

    def compute_score_gaps(self, features: FloatArray, item_mask: BoolArray) -> FloatArray:
        """Return each candidate's linear score minus the user's maximum over `item_mask`."""
        scores = compute_linear_scores(self.weights, features)
        return np.asarray(scores - summarize_scores(scores, item_mask)[MAXIMUM])

    def score_candidates(self, features: FloatArray, item_mask: BoolArray) -> FloatArray:
        """Return each candidate's log-probability under a softmax over the user's candidates."""
        scores = self._add_tree_scores(features, self.compute_score_gaps(features, item_mask))
        return np.asarray(scores - summarize_scores(scores, item_mask)[LOG_SUM_EXP])

    def compute_normalization_statistics(self, features: FloatArray, item_mask: BoolArray) -> FloatArray:
        """Return what `score_items` needs of each user's candidates, with shape (users, 4).

        The columns are the maximum of each linear model, the minimum score, and the log-sum-exp of the scores.
        """
        maxima = (
            summarize_scores(compute_linear_scores(weights, features), item_mask)[MAXIMUM]
            for weights in (self.weights, self.non_candidate_weights)
        )
        scores = self._add_tree_scores(features, self.compute_score_gaps(features, item_mask))
        return np.hstack([*maxima, *summarize_scores(scores, item_mask)[[MINIMUM, LOG_SUM_EXP]]])

    def score_items(self, features: FloatArray, statistics: FloatArray, non_candidate_mask: BoolArray) -> FloatArray:
        """Score any items on the scale of `score_candidates`. Non-candidates rank below every candidate."""
        max_linear_score, max_non_candidate_score, min_score, log_sum_exp = statistics.T[:, :, None]
        non_candidate_gaps = max_non_candidate_score - compute_linear_scores(self.non_candidate_weights, features)
        scores = self._add_tree_scores(features, compute_linear_scores(self.weights, features) - max_linear_score)
        scores = np.where(non_candidate_mask, min_score - np.logaddexp(0, non_candidate_gaps), scores)
        return np.asarray(scores - log_sum_exp)

    def score_repeats(self, features: FloatArray) -> FloatArray:
        """Return each item's score minus that of an item whose features are all 0."""
        features = np.pad(clip_repeat_features(features), ((0, 0), (0, 0), (0, 1)))
        scores = self._add_tree_scores(features, compute_linear_scores(self.weights, features))
        return scores[:, :-1] - scores[:, -1:]

    def _add_tree_scores(self, features: FloatArray, score_gaps: FloatArray) -> FloatArray:
        if not (trees := self.tree_ensemble):
            return score_gaps
        inputs = features.reshape(-1, score_gaps.size), score_gaps.ravel()
        tree_scores = predict_tree_ensemble(*inputs, trees.splits, trees.thresholds, trees.leaves)
        return score_gaps + tree_scores.reshape(score_gaps.shape)


def clip_repeat_features(features: FloatArray) -> FloatArray:
    """Bound the features that are normalized by new candidates, of which a user can have none."""
    return features.clip(-MAX_REPEAT_FEATURE, MAX_REPEAT_FEATURE)
