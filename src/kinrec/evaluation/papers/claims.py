"""The decision rules that give each claim of the papers a verdict."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from kinrec.evaluation.statistics import SIGNIFICANCE_LEVEL, compute_paired_p_value
from kinrec.evaluation.text_tables import TextTable
from kinrec.utils.arrays import FloatArray

SUPPORTED, REFUTED, INCONCLUSIVE = "held", "not held", "not testable on this data"
#: The largest range of a metric, relative to its maximum, that counts as stable.
MAX_STABLE_RANGE = 0.1


@dataclass(frozen=True)
class Claim:
    text: str
    verdict: str
    details: str

    @classmethod
    def from_differences(cls, text: str, cases: Iterable[FloatArray], *, allow_losses: bool = False) -> Self:
        """Test the claim that the per-user differences of each case, of shape (users,), have a positive mean.

        It is supported if most cases are significant wins. One significant loss refutes it, unless `allow_losses` is
        set and there are more wins than losses.
        """
        signs = [np.sign(case.mean()) * (compute_paired_p_value(case) < SIGNIFICANCE_LEVEL) for case in cases]
        if not signs:
            return cls(text, INCONCLUSIVE, "its data is missing")
        wins, losses = signs.count(1), signs.count(-1)
        is_refuted = losses > 0 and not (allow_losses and wins > losses)
        verdict = REFUTED if is_refuted else SUPPORTED if 2 * wins > len(signs) else INCONCLUSIVE
        return cls(text, verdict, f"{wins} for, {losses} against, {len(signs) - wins - losses} within noise")

    @classmethod
    def from_stability(cls, text: str, series: Iterable[Sequence[float]]) -> Self:
        """Test the claim that the values of each series vary by at most MAX_STABLE_RANGE."""
        relative_range = max(1 - min(values) / max(*values, 1e-12) for values in series)
        verdict = SUPPORTED if relative_range <= MAX_STABLE_RANGE else REFUTED
        return cls(text, verdict, f"varies by up to {relative_range:.0%}")

    def to_dict(self) -> dict[str, str]:
        return {"text": self.text, "verdict": self.verdict, "evidence": self.details}


def build_claim_table(claims: Iterable[Claim]) -> TextTable:
    rows = [[claim.text, f"**{claim.verdict}**", claim.details] for claim in claims]
    return TextTable("The paper's claims:", ["Claim", "Verdict", "Cases"], rows)
