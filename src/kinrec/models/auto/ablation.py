"""The NDCG gain of each feature group and of each relation, on held-out interactions."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.auto.examples import Examples
from kinrec.models.auto.folds import Fold, LabeledQuery, list_largest_domains
from kinrec.models.auto.linear_ranker import LinearPrior, fit_linear_weights
from kinrec.models.base import AblationGain
from kinrec.scoring import PipelineScorer
from kinrec.scoring.ranking.linear import compute_linear_scores
from kinrec.training.metrics import compute_ndcg
from kinrec.training.validation import VALIDATION_K
from kinrec.utils.arrays import FloatArray, compute_hit_mask, count_row_entries

#: The approximate maximum number of queries behind the gain of a feature group, and of a relation.
FEATURE_SAMPLE_SIZE, RELATION_SAMPLE_SIZE = 3000, 1500
#: These groups describe the user, or combine other groups.
UNREPORTED_GROUPS = ("user", "knn")


def ablate_feature_groups(examples: Examples, prior: LinearPrior) -> Iterator[AblationGain]:
    """Compare the linear ranker with one that is trained without a feature group, on the same candidates."""
    is_sampled = np.arange(len(examples)) % (len(examples) // FEATURE_SAMPLE_SIZE + 1) == 0
    if not len(sample := examples.filter_groups((examples.users >= 0) & is_sampled)):
        return
    sample = sample.normalize_gains()
    weights = fit_linear_weights(sample, prior)
    ndcg = sample.compute_ndcg(compute_linear_scores(weights, sample.features))
    for group in dict.fromkeys(sample.feature_groups):
        if group not in UNREPORTED_GROUPS:
            ablated_weights = fit_linear_weights(sample, prior, weights, np.array(sample.feature_groups) != group)
            ablated_ndcg = sample.compute_ndcg(compute_linear_scores(ablated_weights, sample.features))
            yield AblationGain("source", group, *compute_relative_gain(ndcg, ablated_ndcg))


def ablate_relations(scorer: PipelineScorer, fold: Fold) -> Iterator[AblationGain]:
    """Compare users' recommendations with those that they get when one relation is removed from their histories."""
    if len(fold.train.relations) == 1:
        return
    domains = list_largest_domains(fold.train)
    queries = (fold.known_user_queries[domain] for domain in domains)
    labeled_queries = [
        q.take(np.flatnonzero(count_row_entries(q.relevant_items))) for q in queries if q.relevant_items.nnz
    ]
    if not labeled_queries:
        return
    stride, baselines = sum(map(len, labeled_queries)) // RELATION_SAMPLE_SIZE + 1, []
    for labeled_query in labeled_queries:
        sample = labeled_query.take(np.arange(0, len(labeled_query), stride))
        histories = fold.train.take_users(sample.query.users)
        baselines.append((sample, histories, evaluate_ndcg(scorer, sample, histories)))
    if fold.train.social_graph is not None:
        pairs = [(ndcg, evaluate_ndcg(scorer, sample, histories.drop_edges())) for sample, histories, ndcg in baselines]
        yield AblationGain("links", None, *compute_relative_gain(*np.hstack(pairs)))
    for domain in domains:
        pairs = [
            (ndcg, evaluate_ndcg(scorer, sample, _drop_domain(histories, domain)))
            for sample, histories, ndcg in baselines
            if sample.query.domain != domain
        ]
        if pairs:
            yield AblationGain("domain", domain, *compute_relative_gain(*np.hstack(pairs)))


def _drop_domain(histories: InteractionMatrices, domain: int) -> InteractionMatrices:
    return histories.filter_entries([np.full(matrix.nnz, i != domain) for i, matrix in enumerate(histories.domains)])


def evaluate_ndcg(
    scorer: PipelineScorer, labeled_query: LabeledQuery, histories: InteractionMatrices | None = None
) -> FloatArray:
    """Return each user's NDCG, with `histories` instead of their training data if given."""
    items, _ = scorer.select_top_k(replace(labeled_query.query, fresh_interactions=histories), None, VALIDATION_K)
    relevant_items = labeled_query.relevant_items
    return compute_ndcg(compute_hit_mask(items, relevant_items), count_row_entries(relevant_items), VALIDATION_K)


def compute_relative_gain(ndcg: FloatArray, ablated_ndcg: FloatArray) -> tuple[float, float]:
    """Return the relative gain over paired queries, and its standard error."""
    gains = (ndcg - ablated_ndcg) / max(ablated_ndcg.mean(), 1e-9)
    return float(gains.mean()), float(gains.std() / np.sqrt(len(gains)))
