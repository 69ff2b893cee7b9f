"""Public, downloaded and generated data sets."""
