"""Baselines that score a (user, item) pair with a network. Only `config` and `models` are free of PyTorch."""

from kinrec.models.baselines.pairs.models import MLP, CoNet, GraphRec

__all__ = ["MLP", "CoNet", "GraphRec"]
