"""Selecting the popularity prior of `auto`, with rankers that have not seen the users they are evaluated on."""

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.auto.examples import Examples
from kinrec.models.auto.linear_ranker import HOLDOUT_PRIOR, align_weights, fit_linear_weights
from kinrec.models.auto.ranker_fitting import MIN_TREE_QUERY_GROUPS
from kinrec.models.auto.ranker_training import RankerTrainingData
from kinrec.models.auto.stage_models import StageModelTrainer
from kinrec.models.prior_selection import Holdout, PriorSelection, select_popularity_prior
from kinrec.models.prior_statistics import DomainGroup
from kinrec.scoring import PipelineScorer, Scorer
from kinrec.scoring.features.popularity import LOG_USER_COUNT
from kinrec.scoring.ranking.linear import compute_linear_scores
from kinrec.scoring.ranking.ranker import Ranker
from kinrec.scoring.ranking.segments import Segment
from kinrec.scoring.stage_set import StageSet

#: The approximate maximum number of query groups behind each of the cross-fitted rankers.
CROSS_FIT_SAMPLE_SIZE = 1000


def select_pipeline_prior(
    stage_set: StageSet, trainer: StageModelTrainer, data: RankerTrainingData | None
) -> PriorSelection:
    """Evaluate cross-fitted rankers, because the final ones have been trained on most held-out interactions."""
    domain_count, examples = len(stage_set.interactions.domains), data.candidates if data else {}
    warm_rankers, cold_rankers = (
        [_cross_fit_ranker(examples.get(segment), parity) for parity in ((0, 1) if data else (0,))]
        for segment in (Segment.WARM, Segment.COLD)
    )
    if Segment.WARM in examples and _is_decisively_ahead(examples[Segment.WARM], warm_rankers, domain_count):
        return PriorSelection()

    def build_scorers(fitted: StageSet) -> list[Scorer]:
        pairs = zip(warm_rankers, cold_rankers, strict=True)
        return [PipelineScorer(fitted, [warm] * domain_count, [cold] * domain_count) for warm, cold in pairs]

    def fit_scorers(train: InteractionMatrices) -> list[Scorer]:
        return build_scorers(stage_set.fit(trainer.create_stage_context(train)))

    holdout = None
    if data:
        labeled_queries = data.last_fold.known_user_queries
        queries, relevant_items = zip(*((q.query, q.relevant_items) for q in labeled_queries), strict=True)
        holdout = Holdout.from_queries(data.last_fold.train, queries, relevant_items, build_scorers(data.stage_set))
    return select_popularity_prior(
        trainer.context, fit_scorers, holdout, has_normalized_scores=True, learns_popularity=bool(data)
    )


def _cross_fit_ranker(examples: Examples | None, parity: int) -> Ranker:
    """Return a linear ranker for the users whose index has this `parity`, trained on the others."""
    if examples:
        is_sampled = np.arange(len(examples)) % (len(examples) // (2 * CROSS_FIT_SAMPLE_SIZE) + 1) == 0
        examples = examples.filter_groups(is_sampled & (examples.users >= 0) & (examples.users % 2 != parity))
    if not examples:
        return Ranker.from_weights(HOLDOUT_PRIOR.weights)
    weights = fit_linear_weights(examples.normalize_gains(), HOLDOUT_PRIOR)
    return Ranker(examples.feature_names, weights, weights)


def _is_decisively_ahead(examples: Examples, rankers: list[Ranker], domain_count: int) -> bool:
    """Whether the stored examples already show that no domain needs a popularity prior, which saves its queries.

    In every domain, the cross-fitted `rankers` must decisively lead the most popular candidates, and must not trail
    them for the users with a single interaction.
    """
    features = dict(zip(examples.feature_names, examples.features, strict=True))
    even_scores, odd_scores = (
        compute_linear_scores(align_weights(ranker.named_weights, examples).astype(np.float32), examples.features)
        for ranker in rankers
    )
    scores = np.where(examples.users[:, None] % 2 == 0, even_scores, odd_scores)
    ndcg = np.column_stack([examples.compute_ndcg(scores), examples.compute_ndcg(features[LOG_USER_COUNT])])
    leads, has_single_interaction = ndcg[:, 0] - ndcg[:, 1], features["user: activity"][:, 0] < np.log1p(1.5)
    for domain in range(domain_count):
        mask = (examples.domains == domain) & (examples.users >= 0)
        if mask.sum() < MIN_TREE_QUERY_GROUPS or leads[mask & has_single_interaction].sum() < 0:
            return False
        if not DomainGroup.from_ndcg(domain, examples.users[mask], ndcg[mask]).is_decisive:
            return False
    return True
