"""The default model: the training of the retrieval and ranking pipeline in `kinrec.scoring`."""

from kinrec.models.auto.model import Auto

__all__ = ["Auto"]
