"""Everything that runs at query time. It needs neither PyTorch nor LightGBM.

Importing this package registers the type tags of all built-in scorers and stages.
"""

from kinrec.scoring.base import DomainScorer, Scorer
from kinrec.scoring.batches import CandidateBatch, Features, UserContext
from kinrec.scoring.candidates.base import CandidateGenerator
from kinrec.scoring.default_stages import DEFAULT_STAGES
from kinrec.scoring.factor_scorer import FactorScorer
from kinrec.scoring.factors import Factors
from kinrec.scoring.features.base import FeatureExtractor, ItemFeatureExtractor
from kinrec.scoring.features.factor_models import FactorModelFeatures
from kinrec.scoring.friends import FriendScorer
from kinrec.scoring.knn import KNNConfig, KNNScorer
from kinrec.scoring.network import NetworkScorer, PairNetwork
from kinrec.scoring.pipeline import PipelineScorer
from kinrec.scoring.popularity_prior import PopularityPrior
from kinrec.scoring.query import QueryBatch
from kinrec.scoring.reranking.base import Reranker
from kinrec.scoring.reranking.popularity_prior import PopularityPriorStage
from kinrec.scoring.stages import Stage, StageContext, declare_fitted_field, register_stage

__all__ = [
    "DEFAULT_STAGES", "CandidateBatch", "CandidateGenerator", "DomainScorer", "FactorModelFeatures", "FactorScorer",
    "Factors", "FeatureExtractor", "Features", "FriendScorer", "ItemFeatureExtractor", "KNNConfig", "KNNScorer",
    "NetworkScorer", "PairNetwork", "PipelineScorer", "PopularityPrior", "PopularityPriorStage", "QueryBatch",
    "Reranker", "Scorer", "Stage", "StageContext", "UserContext", "declare_fitted_field", "register_stage",
]  # fmt: skip
