"""The non-personalized popularity baseline."""

from typing import ClassVar

from kinrec.data.updates import DatasetUpdate
from kinrec.models.base import Basis, FitResult, Model
from kinrec.scoring import FactorScorer, Scorer
from kinrec.training.context import FitContext


class Popular(Model):
    """The items with the most users."""

    name: ClassVar[str] = "popular"
    bases: ClassVar[tuple[Basis, ...]] = ()

    def fit(self, context: FitContext) -> FitResult:
        return FitResult(FactorScorer.from_popularity(context.interactions.domains))

    def update(self, scorer: Scorer, change: DatasetUpdate, context: FitContext) -> Scorer:
        return self.fit(context).scorer
