"""The baselines that are ablations of CAL. `darec` imports PyTorch, and is imported only for training."""

from kinrec.models.baselines.autoencoders.models import AAE, CDAE, AAEPlus, AAEPlusPlus, DARec

__all__ = ["AAE", "CDAE", "AAEPlus", "AAEPlusPlus", "DARec"]
