"""The stage that favors newly published items in a model that is updated often, as far as past launches justify it."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from kinrec.data.updates import DatasetUpdate
from kinrec.scoring.batches import UserContext
from kinrec.scoring.content.adoptions import Adoptions, get_adoptions
from kinrec.scoring.content.new_item_model import WINDOW_FRACTION
from kinrec.scoring.reranking.base import Reranker
from kinrec.scoring.stages import StageContext, register_stage
from kinrec.utils.arrays import FloatArray, IntArray

#: A hazard rate is shrunk to the average rate by this many pairs.
PRIOR_PAIR_COUNT = 0.5
#: The width of the first bin of ages. Each later bin doubles the age.
FIRST_BIN_WIDTH = 4


class LaunchCurve(NamedTuple):
    """The expected number of an item's pairs up to each age. An age is the number of all pairs since publication."""

    ages: FloatArray
    pair_counts: FloatArray

    @classmethod
    def from_ages(cls, adoptions: Adoptions, item_ages: FloatArray) -> Self:
        """Estimate it on the items that were published during the log. `item_ages` has shape (items,)."""
        pair_count, items = adoptions.matrix.nnz, adoptions.matrix.indices
        edges = np.append(0, FIRST_BIN_WIDTH * 2.0 ** np.arange(np.log2(pair_count) + 1))
        is_launched = item_ages < pair_count
        pair_ages = item_ages[items] - 1 - np.round(adoptions.ages * pair_count)
        counts = np.histogram(pair_ages[is_launched[items]], edges)[0]
        exposures = np.diff([np.minimum(item_ages[is_launched], edge).sum() for edge in edges])
        rates = (counts + PRIOR_PAIR_COUNT) / (exposures + PRIOR_PAIR_COUNT * len(item_ages))
        return cls(edges, np.append(0, np.cumsum(rates * np.diff(edges))))

    def count_pairs(self, start_ages: FloatArray, end_ages: FloatArray) -> FloatArray:
        return np.asarray(np.interp(end_ages, *self) - np.interp(start_ages, *self))

    def compute_hazards(self, ages: FloatArray, horizon: float) -> FloatArray:
        """Return the expected fraction of the next `horizon` pairs that an item of each of `ages` gets."""
        return self.count_pairs(ages, ages + horizon) / horizon


@register_stage
@dataclass(frozen=True)
class LaunchRanker(Reranker):
    """Converts scores from the long window that the rankers predict to the interval until the next update.

    It changes nothing after a fit, nor where an item's demand does not depend on its age. The dicts are by domain
    index, and have the domains with publication times that an update has added pairs to.
    """

    name: ClassVar[str] = "launches"

    min_horizon: float = 4.0
    #: The expected number of pairs until the next update: a geometric moving average over the updates.
    horizons: dict[int, float] = field(default_factory=dict)
    #: The log of the factor on each item's odds, with shape (items,).
    log_factors: dict[int, FloatArray] = field(default_factory=dict, repr=False)
    #: The fraction of all pairs that each item is expected to gain by the conversion, with shape (items,).
    extra_demands: dict[int, FloatArray] = field(default_factory=dict, repr=False)

    def adapt_to_data(self, context: StageContext) -> Self | None:
        return self if _list_dated_domains(context) else None

    def update(self, context: StageContext, update: DatasetUpdate) -> Self:
        horizons, log_factors, extra_demands = dict(self.horizons), {}, {}
        for domain in _list_dated_domains(context):
            window = max(WINDOW_FRACTION * context.interactions.domains[domain].nnz, self.min_horizon)
            if (added_count := update.after.domains[domain].nnz - update.before.domains[domain].nnz) > 0:
                horizon = np.sqrt(horizons.get(domain, window) * added_count)
                horizons[domain] = float(np.clip(horizon, self.min_horizon, window))
            if domain in horizons:
                log_factors[domain], extra_demands[domain] = _convert_horizon(context, domain, window, horizons[domain])
        return replace(self, horizons=horizons, log_factors=log_factors, extra_demands=extra_demands)

    def rerank_items(self, users: UserContext, items: IntArray, scores: FloatArray) -> FloatArray:
        return scores + self.log_factors[users.domain][items] if users.domain in self.log_factors else scores

    def get_extra_demand(self, domain: int) -> FloatArray | None:
        return self.extra_demands.get(domain)


def _list_dated_domains(context: StageContext) -> list[int]:
    interactions = context.interactions
    return [domain for domain in interactions.timestamps if interactions.get_published_times(domain) is not None]


def _convert_horizon(
    context: StageContext, domain: int, window: float, horizon: float
) -> tuple[FloatArray, FloatArray]:
    """Return the values of `LaunchRanker.log_factors` and `extra_demands`."""
    adoptions, published_times = get_adoptions(context, domain), context.interactions.get_published_times(domain)
    assert published_times is not None
    # An item without a publication time counts as older than the log.
    ages = np.where(np.isfinite(published_times), adoptions.compute_published_ages(published_times), 1)
    ages = np.round(ages * adoptions.matrix.nnz)
    curve, is_new = LaunchCurve.from_ages(adoptions, ages), ~adoptions.has_users
    hazards, window_hazards = curve.compute_hazards(ages, horizon), curve.compute_hazards(ages, window)
    # An item without events has missed the pairs that were expected since its publication.
    hazards[is_new] /= 1 + curve.count_pairs(np.zeros(1), ages[is_new])
    hazards[is_new] /= max(hazards[is_new].sum(), 1)
    factors = hazards / window_hazards
    # The odds of new items are relative to all the others, so the others keep their total.
    factors[~is_new] /= np.average(factors[~is_new], weights=window_hazards[~is_new])
    return np.log(factors).astype(np.float32), (hazards - window_hazards).clip(0).astype(np.float32)
