"""Errors, array helpers, atomic files and resource limits."""
