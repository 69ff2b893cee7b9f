"""iALS: a model of its own, a candidate generator of `auto`, and the warm start of iterative models."""

from kinrec.models.ials.model import IALS

__all__ = ["IALS"]
