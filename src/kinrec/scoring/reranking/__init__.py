"""Rerankers: adjustments of the scores after the ranker."""
