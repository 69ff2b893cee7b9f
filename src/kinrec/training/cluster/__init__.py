"""Distributed execution on Ray."""

from kinrec.training.cluster.connection import connect_workers

__all__ = ["connect_workers"]
