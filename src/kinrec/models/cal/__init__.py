"""CAL. All modules but `config` and `model` import PyTorch, and are imported only for training."""

from kinrec.models.cal.model import CAL

__all__ = ["CAL"]
