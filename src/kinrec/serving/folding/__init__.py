"""Folding the changes in the store into the model file, each exactly once."""
