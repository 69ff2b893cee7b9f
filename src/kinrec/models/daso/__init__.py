"""DASO and IRGAN. `game`, `network` and `trainer` import PyTorch, and are imported only for training."""

from kinrec.models.daso.model import DASO, IRGAN

__all__ = ["DASO", "IRGAN"]
