"""Replacing a large model's retrieval with a cheaper one, if held-out queries show that it is as accurate."""

from dataclasses import replace

import numpy as np

from kinrec.models.auto.ablation import compute_relative_gain, evaluate_ndcg
from kinrec.models.auto.folds import Fold, list_largest_domains
from kinrec.scoring import PipelineScorer

#: The relative loss of NDCG, plus its standard error, may be at most this.
MAX_NDCG_LOSS = 0.01
#: With fewer held-out queries, a loss could go unnoticed.
MIN_QUERY_COUNT = 1000


def reduce_query_cost(scorer: PipelineScorer, fold: Fold) -> PipelineScorer:
    """Return `scorer`, which is fitted on `fold.train`, with cheaper stages, or else unchanged."""
    labeled_queries = [q for domain in list_largest_domains(fold.train) if len(q := fold.known_user_queries[domain])]
    if sum(map(len, labeled_queries)) < MIN_QUERY_COUNT:
        return scorer
    stages = tuple(stage.reduce_query_cost() for stage in scorer.stage_set.stages)
    reduced_scorer = replace(scorer, stage_set=replace(scorer.stage_set, stages=stages))
    ndcg, reduced_ndcg = (
        np.concatenate([evaluate_ndcg(candidate, labeled_query) for labeled_query in labeled_queries])
        for candidate in (scorer, reduced_scorer)
    )
    return reduced_scorer if sum(compute_relative_gain(ndcg, reduced_ndcg)) <= MAX_NDCG_LOSS else scorer
