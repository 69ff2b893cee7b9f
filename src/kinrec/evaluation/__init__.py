"""Offline evaluation: model comparison, hyperparameter tuning, and the experiments of the DASO and CAL papers."""
