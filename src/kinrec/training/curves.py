"""Learning curves: the loss terms and the validation metrics of a fit, by epoch."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

#: A fit trains on the training part of a validation split, and then from the start on all interactions.
Stage: TypeAlias = Literal["validation", "final"]
#: By name, the scalar value of each loss term in one step: a float, or a tensor that stays on its device.
LossTerms: TypeAlias = Mapping[str, Any]
#: By stage and metric, the pairs [epoch, value]. Model files, checkpoints and run records store this form.
CurveRecord: TypeAlias = dict[str, dict[str, list[list[float]]]]

LOSS_SUFFIX = "_loss"
VALIDATION_METRIC = "validation_ndcg"
#: The validation NDCG of the warm start, and the standard error of an epoch's mean per-user difference from it.
WARM_START_METRIC, GAIN_ERROR_METRIC = "warm_start_ndcg", "gain_standard_error"


class EpochLosses:
    """Running sums of the loss terms of an epoch's steps. `add` does not synchronize with the device."""

    def __init__(self) -> None:
        self._first_values: dict[str, Any] = {}
        self._sums: dict[str, Any] = {}
        self._counts = Counter[str]()

    def add(self, terms: LossTerms) -> Self:
        for name, term in terms.items():
            value = term.detach() if hasattr(term, "detach") else term
            self._sums[name] = self._sums.get(name, 0.0) + value
            self._first_values.setdefault(name, self._sums[name])
            self._counts[name] += 1
        return self

    def get_first_values(self) -> dict[str, float]:
        """Return each term in the first step that has it."""
        return {name: float(value) for name, value in self._first_values.items()}

    def compute_means(self) -> dict[str, float]:
        """Return each term's mean over the steps that have it."""
        return {name: float(total) / self._counts[name] for name, total in self._sums.items()}

    @classmethod
    def from_parts(cls, parts: "list[EpochLosses]") -> Self:
        """Return the mean over independent trainers, each counting once."""
        first_values, means = cls(), cls()
        for part in parts:
            first_values.add(part.get_first_values())
            means.add(part.compute_means())
        means._first_values = first_values.compute_means()
        return means


@dataclass
class LearningCurves:
    #: By stage, metric and epoch. A value that is not finite is omitted, because JSON cannot store it.
    values: dict[str, dict[str, dict[int, float]]] = field(default_factory=dict)

    def add_metrics(self, stage: Stage, epoch: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if math.isfinite(value):
                self.values.setdefault(stage, {}).setdefault(name, {})[epoch] = value

    def add_losses(self, stage: Stage, epoch: int, losses: EpochLosses) -> None:
        """Record the mean of each term. Epoch 0 has the terms of the first step, which sees the initial weights."""
        first_values = losses.get_first_values() if epoch == 1 else {}
        for term_epoch, terms in (0, first_values), (epoch, losses.compute_means()):
            self.add_metrics(stage, term_epoch, {name + LOSS_SUFFIX: value for name, value in terms.items()})

    def get_curve(self, metric: str, stage: Stage = "validation") -> dict[int, float]:
        return self.values.get(stage, {}).get(metric, {})

    def get_metrics(self, stage: Stage, epoch: int) -> dict[str, float]:
        return {name: curve[epoch] for name, curve in self.values.get(stage, {}).items() if epoch in curve}

    def to_record(self) -> CurveRecord:
        return {
            stage: {name: [[epoch, value] for epoch, value in curve.items()] for name, curve in curves.items()}
            for stage, curves in self.values.items()
        }

    @classmethod
    def from_record(cls, record: CurveRecord) -> Self:
        return cls(
            {
                stage: {name: {int(epoch): value for epoch, value in pairs} for name, pairs in curves.items()}
                for stage, curves in record.items()
            }
        )
