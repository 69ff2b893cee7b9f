"""Choosing the embedding dimension of the joint iALS, which dominates the size and the time of a large model."""

from dataclasses import replace

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.auto.stage_models import JointIALS, StageModelTrainer
from kinrec.models.base import EMBEDDING_DIM_MULTIPLE, limit_embedding_dim
from kinrec.scoring import FactorScorer
from kinrec.training.context import FitContext

INTERACTIONS_PER_FACTOR, DEFAULT_FACTOR_RANGE = 2000, (256, 512)
#: Rolling folds fit iALS many times, and leave the fine detail to the item graphs.
EVENT_LOG_FACTORS = 64
#: Large data gets only this many factors, unless a trial fit with up to twice as many validates better.
REDUCED_FACTORS, TRIAL_ITERATIONS = 128, 3


def compute_default_factor_count(interactions: InteractionMatrices, is_rolling: bool = False) -> int:
    interaction_count = sum(matrix.nnz for matrix in interactions.domains)
    factor_count = np.clip(interaction_count / INTERACTIONS_PER_FACTOR, *DEFAULT_FACTOR_RANGE)
    rounded_count = EMBEDDING_DIM_MULTIPLE * round(factor_count / EMBEDDING_DIM_MULTIPLE)
    return limit_embedding_dim(EVENT_LOG_FACTORS if is_rolling else rounded_count, interactions)


def reduce_factor_count(factor_count: int, context: FitContext) -> int:
    """Return REDUCED_FACTORS if the later factors of a trial fit lower its validation NDCG, and else `factor_count`.

    Factors are ordered by importance, so the leading ones rank almost as a smaller fit does.
    """
    if factor_count <= REDUCED_FACTORS or not (validation := context.validation):
        return factor_count
    trainer = StageModelTrainer.from_context(context, min(factor_count, 2 * REDUCED_FACTORS), tune=False)
    settings = trainer.settings[JointIALS.name] | {"iterations": TRIAL_ITERATIONS}
    scorer, _ = trainer.fit(JointIALS.name, settings, validation.train)
    assert isinstance(scorer, FactorScorer)
    leading_factors = (
        replace(factors, users=factors.users[:, :REDUCED_FACTORS], items=factors.items[:, :REDUCED_FACTORS].copy())
        for factors in scorer.domains
    )
    reduced_ndcg = validation.evaluate_ndcg(FactorScorer(tuple(leading_factors)))
    return REDUCED_FACTORS if reduced_ndcg >= validation.evaluate_ndcg(scorer) else factor_count
