"""The non-personalized model of recent demand, and the selection of its half-life."""

from itertools import pairwise
from typing import ClassVar

import numpy as np
from pydantic import Field

from kinrec.data.interactions import InteractionMatrices
from kinrec.data.updates import DatasetUpdate
from kinrec.models.base import Basis, FitResult, Model
from kinrec.scoring import Scorer
from kinrec.scoring.trending import build_trending_scorer, compute_pair_ages, get_ticks_per_day
from kinrec.training.context import FitContext
from kinrec.utils.arrays import FloatArray

#: The quantiles of the pairs' times that delimit the consecutive validation windows.
WINDOW_QUANTILES = (0.85, 0.9, 0.95)
#: The candidate half-lives, longest first, as multiples of the log's time span rounded to a power of 2.
SPAN_MULTIPLES = 2.0 ** np.array([4, *range(0, -12, -1)])
#: The multiple for a log with fewer than MIN_VALIDATION_PAIRS pairs in the validation windows.
DEFAULT_SPAN_MULTIPLE, MIN_VALIDATION_PAIRS = 1 / 8, 50
#: The length of the validated lists. It exceeds a typical k, which reduces the variance.
VALIDATION_K = 50
#: The longest half-life within this fraction of the best DCG is selected, as its lists are the most stable.
GAIN_TOLERANCE = 0.01
#: The selection samples users down to about this many events.
MAX_SELECTION_EVENTS = 1_000_000


class Trending(Model):
    """The items with the most recent users. Without times, it equals popular."""

    name: ClassVar[str] = "trending"
    bases: ClassVar[tuple[Basis, ...]] = ()

    half_life: float | None = Field(None, gt=0)
    """The age at which a user counts half: in days, or in the unit of ordinal times."""

    def fit(self, context: FitContext) -> FitResult:
        half_life = self.half_life or select_half_life(context.interactions)
        best_params = {"half_life": half_life} if half_life and not self.half_life else {}
        return FitResult(build_trending_scorer(context.interactions, half_life), best_params)

    def update(self, scorer: Scorer, change: DatasetUpdate, context: FitContext) -> Scorer:
        return build_trending_scorer(context.interactions, self.half_life)


def select_fallback_half_life(model: Model, result: FitResult, interactions: InteractionMatrices) -> float | None:
    """Return the half-life of the lists for users whom `model` cannot personalize for. None is no decay."""
    if isinstance(model, Trending):
        return model.half_life or result.best_params.get("half_life")
    return select_half_life(interactions) if model.bases else None


def select_half_life(interactions: InteractionMatrices) -> float | None:
    """Return the half-life with the highest DCG over the validation windows, or None without two distinct times."""
    stride = sum(map(len, interactions.timestamps.values())) // MAX_SELECTION_EVENTS + 1
    times = np.concatenate([np.empty(0), *(times[::stride] for times in interactions.timestamps.values())])
    times = times[np.isfinite(times)]
    if not len(times) or not np.ptp(times):
        return None
    time_span = np.ptp(np.quantile(times, [0.01, 0.99])) or np.ptp(times)
    rounded_span = 2 ** np.round(np.log2(time_span / get_ticks_per_day(interactions)))
    half_lives, gains, pair_count = rounded_span * SPAN_MULTIPLES, np.zeros(len(SPAN_MULTIPLES)), 0
    sample, cutoffs = _sample_users(interactions), np.quantile(times, WINDOW_QUANTILES, method="inverted_cdf")
    for cutoff, (past, future) in zip(cutoffs, pairwise([*map(sample.as_of, cutoffs), sample]), strict=True):
        for domain, future_times in future.timestamps.items():
            matrix = future.domains[domain]
            demand = np.bincount(matrix.indices, future_times > cutoff, matrix.shape[1]).astype(np.float64)
            gains += _compute_gains(past, domain, half_lives, demand)
            pair_count += int(demand.sum())
    if pair_count < MIN_VALIDATION_PAIRS:
        return float(rounded_span * DEFAULT_SPAN_MULTIPLE)
    return float(half_lives[np.argmax(gains >= (1 - GAIN_TOLERANCE) * gains.max())])


def _sample_users(interactions: InteractionMatrices) -> InteractionMatrices:
    log = interactions.event_log
    if (stride := -(-len(log) // MAX_SELECTION_EVENTS)) == 1:
        return interactions
    is_sampled = np.arange(interactions.user_count) % stride == 0
    return interactions.filter_events([is_sampled.repeat(np.diff(events.indptr)) for events in log.domains])


def _compute_gains(past: InteractionMatrices, domain: int, half_lives: FloatArray, demand: FloatArray) -> FloatArray:
    """Return the DCG of each half-life's list, where `demand`, of shape (items,), is the gain of each item."""
    matrix, ages, gains = past.domains[domain], compute_pair_ages(past, domain), []
    k = min(VALIDATION_K, len(demand))
    for half_life in half_lives:
        scores = np.bincount(matrix.indices, np.exp2(-ages / np.float32(half_life)), len(demand))
        items = np.argpartition(-scores, k - 1)[:k]
        gains.append(demand[items[np.argsort(-scores[items], kind="stable")]] @ (1 / np.log2(np.arange(k) + 2)))
    return np.array(gains)
