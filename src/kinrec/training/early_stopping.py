"""Evaluating epochs on the validation set, and selecting the best of them or the warm start."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from kinrec.scoring import Scorer
from kinrec.training import distributed
from kinrec.training.curves import GAIN_ERROR_METRIC, VALIDATION_METRIC, WARM_START_METRIC, LearningCurves
from kinrec.utils.arrays import FloatArray
from kinrec.utils.errors import DivergenceError

DIVERGENCE_MESSAGE = (
    "Training diverged: the scores are no longer finite. Lower learning_rate, or row_step if the model has it."
)
#: An epoch replaces the warm start if its mean gain exceeds this many standard errors: a one-sided test at 10%.
MIN_GAIN_STANDARD_ERRORS = 1.28


@dataclass(frozen=True)
class EpochSelection:
    """The number of epochs for the final fit, with its validation NDCG."""

    epoch: int
    validation_ndcg: float | None = None
    #: Whether the warm start itself is the result. `epoch` is then 0.
    keeps_warm_start: bool = False
    notes: tuple[str, ...] = ()

    @classmethod
    def from_best_epoch(cls, curves: LearningCurves, allow_fallback: bool) -> Self:
        """Select the best epoch or, with `allow_fallback`, a warm start that it does not beat beyond the noise."""
        metrics = curves.get_metrics("validation", epoch := find_best_epoch(curves))
        if not allow_fallback or (
            metrics[VALIDATION_METRIC] - metrics[WARM_START_METRIC]
            > MIN_GAIN_STANDARD_ERRORS * metrics[GAIN_ERROR_METRIC]
        ):
            return cls.from_epoch(curves, epoch, allow_fallback)
        gain = _format_gain(metrics)
        note = f"training added nothing beyond validation noise, so the warm start is kept (best epoch: {gain})"
        return cls(0, metrics[WARM_START_METRIC], True, (note,))

    @classmethod
    def from_epoch(cls, curves: LearningCurves, epoch: int, allow_fallback: bool) -> Self:
        """Select `epoch`. With `allow_fallback`, epoch 0 means the warm start itself."""
        metrics = curves.get_metrics("validation", epoch)
        ndcg, start_ndcg = metrics.get(VALIDATION_METRIC), metrics.get(WARM_START_METRIC)
        if allow_fallback and not epoch:
            return cls(0, start_ndcg, True)
        if start_ndcg is None:
            return cls(epoch, ndcg)
        note = f"training added {_format_gain(metrics)} to the warm start's validation NDCG, {start_ndcg:.4f}"
        return cls(epoch, ndcg, notes=(note,))


def find_best_epoch(curves: LearningCurves) -> int:
    """Return the earliest trained epoch with the highest validation NDCG, or 0 if none has been evaluated.

    Epoch 0 does not count, so that early stopping lets a model recover from an initial dip.
    """
    curve = curves.get_curve(VALIDATION_METRIC)
    return max(filter(None, curve), key=curve.__getitem__, default=0)


def _format_gain(metrics: dict[str, float]) -> str:
    start_ndcg = metrics[WARM_START_METRIC]
    gain, error = np.array([metrics[VALIDATION_METRIC] - start_ndcg, metrics[GAIN_ERROR_METRIC]]) / (start_ndcg or 1)
    return f"{gain:+.1%} ± {error:.1%}"


@dataclass
class EpochValidator:
    """Records the validation NDCG of epochs in `curves`, and decides when to stop."""

    curves: LearningCurves
    #: Returns each validation user's NDCG.
    compute_user_ndcg: Callable[[Scorer], FloatArray]
    check_every: int
    #: None disables early stopping, and makes the last epoch the best.
    patience: int | None
    #: Whether to copy the best epoch's scorer to `best_scorer`.
    keep_scorer: bool = False
    best_scorer: Scorer | None = None
    _warm_start_ndcg: FloatArray | None = None

    def evaluate_warm_start(self, scorer: Scorer) -> None:
        """Set the baseline with which each epoch is compared, user by user."""
        self._warm_start_ndcg = distributed.run_on_rank_zero(partial(self.compute_user_ndcg, scorer))

    def evaluate_epoch(self, epoch: int, scorer: Scorer) -> bool:
        """Return whether to stop, because training has diverged or `patience` epochs have brought no improvement."""
        if not scorer.is_finite:
            if self.patience is None or not find_best_epoch(self.curves):
                raise DivergenceError(DIVERGENCE_MESSAGE)
            return True
        user_ndcg = distributed.run_on_rank_zero(partial(self.compute_user_ndcg, scorer))
        metrics = {VALIDATION_METRIC: float(user_ndcg.mean())}
        if self._warm_start_ndcg is not None:
            metrics[WARM_START_METRIC] = float(self._warm_start_ndcg.mean())
            metrics[GAIN_ERROR_METRIC] = float((user_ndcg - self._warm_start_ndcg).std(ddof=1) / len(user_ndcg) ** 0.5)
        self.curves.add_metrics("validation", epoch, metrics)
        best_epoch = find_best_epoch(self.curves)
        if self.keep_scorer and (self.patience is None or epoch == best_epoch):
            self.best_scorer = deepcopy(scorer)
        return self.patience is not None and epoch - best_epoch >= self.patience
