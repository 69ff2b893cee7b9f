"""Loading Parquet tables on the workers of a cluster, so that the calling process never holds all their rows."""
