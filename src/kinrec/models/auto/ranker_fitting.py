"""Fitting the rankers of each segment to the examples of the folds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kinrec.models.auto.examples import Examples
from kinrec.models.auto.linear_ranker import LinearPrior, fit_domain_weights
from kinrec.models.auto.ranker_training import VALIDATION_USER_INTERVAL, RankerTrainingData
from kinrec.models.auto.tree_ensemble import fit_tree_ensemble
from kinrec.scoring.ranking.linear import compute_linear_scores
from kinrec.scoring.ranking.ranker import Ranker
from kinrec.scoring.ranking.segments import Segment
from kinrec.training.context import FitContext
from kinrec.utils.arrays import BoolArray, FloatArray

#: With fewer query groups, trees would fit only noise, and the linear ranker needs all the groups.
MIN_TREE_QUERY_GROUPS = 300
#: With fewer held-out repeats, a segment has no ranker of repeats of its own.
MIN_REPEAT_COUNT = 30
REPEAT_PRIOR = LinearPrior({}, ridge=20.0)


@dataclass(frozen=True)
class RankerFitter:
    data: RankerTrainingData
    prior: LinearPrior
    max_trees: int
    #: The features that the trees may not split on.
    linear_only_features: frozenset[str]
    context: FitContext

    def fit_rankers(self, segment: Segment) -> list[Ranker]:
        """Return a ranker of new items for each domain. They share one tree ensemble."""
        domain_count = len(self.context.interactions.domains)
        if (examples := self.data.candidates.get(segment)) is None:
            return [Ranker.from_weights(self.prior.weights)] * domain_count
        fit_weights = partial(fit_domain_weights, domain_count=domain_count, prior=self.prior)
        examples = examples.normalize_gains()
        weights = non_candidate_weights = fit_weights(self._hide_validation_labels(examples))
        if non_candidates := self.data.non_candidates.get(segment):
            non_candidate_weights = fit_weights(non_candidates.normalize_gains())
        rankers = [Ranker(examples.feature_names, *pair) for pair in zip(weights, non_candidate_weights, strict=True)]
        return self._add_trees(rankers, examples, _apply_domain_rankers(Ranker.compute_score_gaps, rankers, examples))

    def fit_repeat_rankers(self) -> tuple[Ranker, ...]:
        """Return a ranker of history items for each segment, or none at all if users rarely return to an item."""
        rankers = {}
        for segment, examples in self.data.repeats.items():
            if examples.is_relevant[:, :-1].sum() >= MIN_REPEAT_COUNT:
                normalized = examples.normalize_gains()
                [weights] = fit_domain_weights(self._hide_validation_labels(normalized), 1, REPEAT_PRIOR)
                ranker = Ranker(examples.feature_names, weights, weights)
                [rankers[segment]] = self._add_trees(
                    [ranker], normalized, compute_linear_scores(weights, examples.features)
                )
        return tuple(rankers.get(segment, rankers[min(rankers)]) for segment in Segment) if rankers else ()

    def evaluate_ndcg(self, rankers: Mapping[Segment, list[Ranker]]) -> float:
        """Return the mean NDCG over the queries of the validation users."""
        ndcg_sum = 0.0
        for segment, examples in self.data.candidates.items():
            if subset := examples.filter_groups((examples.users >= 0) & self.data.validation_user_mask[examples.users]):
                scores = _apply_domain_rankers(Ranker.score_candidates, rankers[segment], subset)
                ndcg_sum += subset.compute_ndcg(scores).sum()
        return float(ndcg_sum / max(self.data.validation_query_count, 1))

    def _add_trees(self, rankers: list[Ranker], examples: Examples, linear_scores: FloatArray) -> list[Ranker]:
        validation_mask = self._select_validation_groups(examples)
        if not self.max_trees or validation_mask.all() or not validation_mask.any():
            return rankers
        tree_ensemble = fit_tree_ensemble(
            examples, linear_scores, validation_mask, self.linear_only_features, self.max_trees, self.context
        )
        return [replace(ranker, tree_ensemble=tree_ensemble) for ranker in rankers]

    def _hide_validation_labels(self, examples: Examples) -> Examples:
        return replace(examples, gains=examples.gains * ~self._select_validation_groups(examples)[:, None])

    def _select_validation_groups(self, examples: Examples) -> BoolArray:
        is_nth_group = np.arange(len(examples)) % VALIDATION_USER_INTERVAL == 0
        validation_mask = np.where(examples.users < 0, is_nth_group, self.data.validation_user_mask[examples.users])
        return np.asarray(validation_mask & (len(examples) >= MIN_TREE_QUERY_GROUPS))


def _apply_domain_rankers(
    method: Callable[[Ranker, FloatArray, BoolArray], FloatArray], rankers: list[Ranker], examples: Examples
) -> FloatArray:
    values = np.empty(examples.item_mask.shape, np.float32)
    for domain in np.unique(examples.domains):
        subset = examples.filter_groups(group_mask := examples.domains == domain)
        values[group_mask] = method(rankers[domain], subset.features, subset.item_mask)
    return values
