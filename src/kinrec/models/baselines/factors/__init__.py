"""Matrix factorizations trained by stochastic gradient descent on the CPU."""

from kinrec.models.baselines.factors.deepsor import DeepSoR
from kinrec.models.baselines.factors.pairwise import BPR, SBPR
from kinrec.models.baselines.factors.pointwise import CMF, PMF
from kinrec.models.baselines.factors.socialmf import SocialMF

__all__ = ["BPR", "CMF", "PMF", "SBPR", "DeepSoR", "SocialMF"]
