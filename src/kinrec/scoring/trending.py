"""Item scores from recent demand: user counts with exponential time decay."""

import numpy as np

from kinrec.data.baskets import SECONDS_PER_DAY
from kinrec.data.blocks import slice_blocks
from kinrec.data.interactions import InteractionMatrices
from kinrec.scoring.base import Scorer
from kinrec.scoring.factor_scorer import FactorScorer
from kinrec.scoring.factors import Factors
from kinrec.scoring.time_decay import MAX_TIME_OUTLIERS, find_current_time
from kinrec.utils.arrays import TIE_BREAK_SCALE, FloatArray, count_column_entries


def get_ticks_per_day(interactions: InteractionMatrices) -> float:
    """Return the length of a day in the unit of the timestamps, or 1 if they are ordinal."""
    ticks_per_second = interactions.event_log.ticks_per_second
    return ticks_per_second * SECONDS_PER_DAY if ticks_per_second else 1.0


def compute_pair_ages(interactions: InteractionMatrices, domain: int) -> FloatArray:
    """Return the age in days of each pair's latest positive event, with shape (nnz,). A missing time gives inf."""
    times = interactions.timestamps[domain]
    return _compute_ages(times, _find_reference_time(times), get_ticks_per_day(interactions))


def build_trending_scorer(
    interactions: InteractionMatrices, half_life: float | None, scorer: Scorer | None = None
) -> FactorScorer:
    """Score an item by its users, each weighted by 0.5 ** (age / `half_life`), with both in days.

    The score is the plain user count if `half_life` is None, and in a domain without times. The extra demand
    that `scorer` predicts is added, as a fraction of the sum of the scores.
    """
    domains = []
    for domain, matrix in enumerate(interactions.domains):
        scores = count_column_entries(matrix).astype(np.float64)
        if half_life is not None and domain in interactions.timestamps:
            tie_break_bias = TIE_BREAK_SCALE * scores / scores.max(initial=1)
            scores = _compute_decayed_counts(interactions, domain, half_life) + tie_break_bias
        if scorer and (extra_demand := scorer.get_extra_demand(domain)) is not None:
            scores += extra_demand * scores.sum()
        domains.append(Factors.from_item_scores(scores))
    return FactorScorer(tuple(domains))


def _compute_decayed_counts(interactions: InteractionMatrices, domain: int, half_life: float) -> FloatArray:
    matrix, times = interactions.domains[domain], interactions.timestamps[domain]
    counts, reference_time = np.zeros(matrix.shape[1]), _find_reference_time(times)
    for rows in slice_blocks(matrix.nnz):
        ages = _compute_ages(times[rows], reference_time, get_ticks_per_day(interactions))
        np.add.at(counts, matrix.indices[rows], np.exp2(-ages / np.float64(half_life)))
    return counts


def _find_reference_time(times: FloatArray) -> float | None:
    """Return `find_current_time` of the finite `times`, if there are any. It depends only on the latest ones."""
    latest_times, kept_count = np.empty(0), 100 * MAX_TIME_OUTLIERS
    for rows in slice_blocks(len(times)):
        latest_times = np.append(latest_times, times[rows][np.isfinite(times[rows])])
        if len(latest_times) > kept_count:
            latest_times = np.partition(latest_times, -kept_count)[-kept_count:]
    return find_current_time(latest_times) if len(latest_times) else None


def _compute_ages(times: FloatArray, reference_time: float | None, ticks_per_day: float) -> FloatArray:
    if reference_time is None:
        return np.zeros(len(times), np.float32)
    return np.asarray((reference_time - times).clip(0) / ticks_per_day, np.float32)
