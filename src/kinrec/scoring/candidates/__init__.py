"""Candidate generators: the retrieval stages of the pipeline."""
