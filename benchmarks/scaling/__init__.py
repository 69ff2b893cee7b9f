"""Large data, clusters and GPUs."""
