"""The baselines of the DASO and CAL papers."""
