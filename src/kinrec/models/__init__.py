"""Model configs and their training. Importing this package registers the built-in models, without PyTorch."""

from kinrec.models.auto import Auto
from kinrec.models.base import FitResult, Model
from kinrec.models.baselines.autoencoders import AAE, CDAE, AAEPlus, AAEPlusPlus, DARec
from kinrec.models.baselines.factors import BPR, CMF, PMF, SBPR, DeepSoR, SocialMF
from kinrec.models.baselines.pairs import MLP, CoNet, GraphRec
from kinrec.models.cal import CAL
from kinrec.models.daso import DASO, IRGAN
from kinrec.models.ials import IALS
from kinrec.models.knn import KNN
from kinrec.models.popular import Popular
from kinrec.models.registry import MODELS, create_model, parse_model, read_settings, register_model
from kinrec.models.trending import Trending

__all__ = [
    "DEFAULT_MODEL",
    "MODELS",
    "FitResult",
    "Model",
    "create_model",
    "parse_model",
    "read_settings",
    "register_model",
]

DEFAULT_MODEL = "auto"

for _model_class in (
    Auto, IALS, KNN, DASO, CAL, Popular, Trending,
    BPR, IRGAN, SBPR, SocialMF, DeepSoR, GraphRec,  # The baselines of the DASO paper.
    PMF, MLP, CDAE, AAE, CMF, CoNet, DARec, AAEPlus, AAEPlusPlus,  # The baselines of the CAL paper.
):  # fmt: skip
    register_model(_model_class)
