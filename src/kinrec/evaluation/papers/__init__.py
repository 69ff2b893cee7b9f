"""The experiments of the DASO and CAL papers."""

from kinrec.evaluation.papers.reproduction import reproduce

__all__ = ["reproduce"]
