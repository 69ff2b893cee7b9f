"""Recommendations from all of a user's relations: this catalog, other catalogs, and whom they follow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kinrec.api.fitting import fit
    from kinrec.api.loading import load
    from kinrec.api.locking import lock
    from kinrec.api.previous_model import rollback
    from kinrec.api.queries.request import QueryRequest
    from kinrec.api.recommender import Recommender, open
    from kinrec.data.checks import Checkup, check
    from kinrec.data.dataset import Dataset
    from kinrec.data.sources.public import fetch
    from kinrec.evaluation.compare import compare
    from kinrec.evaluation.comparison import Comparison
    from kinrec.evaluation.papers import reproduce
    from kinrec.evaluation.split import Split
    from kinrec.evaluation.tuning import Tuned, tune
    from kinrec.models.auto import Auto
    from kinrec.models.cal import CAL
    from kinrec.models.daso import DASO
    from kinrec.models.ials import IALS
    from kinrec.models.knn import KNN
    from kinrec.models.popular import Popular
    from kinrec.models.trending import Trending
    from kinrec.serving import serve
    from kinrec.utils.errors import KinrecError, ModelFileError

__all__ = [
    "CAL", "DASO", "IALS", "KNN", "Auto", "Checkup", "Comparison", "Dataset", "KinrecError", "ModelFileError",
    "Popular", "QueryRequest", "Recommender", "Split", "Trending", "Tuned", "check", "compare", "fetch", "fit", "load",
    "lock", "open", "reproduce", "rollback", "serve", "tune",
]  # fmt: skip

# Names are imported on first use, so that the command starts before NumPy, Polars and Numba are loaded.
_NAMES_BY_MODULE = {
    "data.checks": ("Checkup", "check"),
    "data.dataset": ("Dataset",),
    "api.loading": ("load",),
    "data.sources.public": ("fetch",),
    "utils.errors": ("KinrecError", "ModelFileError"),
    "evaluation.compare": ("compare",),
    "evaluation.comparison": ("Comparison",),
    "evaluation.papers": ("reproduce",),
    "evaluation.split": ("Split",),
    "evaluation.tuning": ("Tuned", "tune"),
    "api.fitting": ("fit",),
    "models.auto": ("Auto",),
    "models.cal": ("CAL",),
    "models.daso": ("DASO",),
    "models.ials": ("IALS",),
    "models.knn": ("KNN",),
    "models.popular": ("Popular",),
    "models.trending": ("Trending",),
    "api.locking": ("lock",),
    "api.previous_model": ("rollback",),
    "api.queries.request": ("QueryRequest",),
    "api.recommender": ("Recommender", "open"),
    "serving": ("serve",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"kinrec.{module}"), name)
    raise AttributeError(f"module 'kinrec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
