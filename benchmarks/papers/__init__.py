"""DASO, CAL and their baselines."""
