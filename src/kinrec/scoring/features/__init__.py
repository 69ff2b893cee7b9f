"""Feature extractors: the inputs of the ranker. No feature is an id, or depends on the order of input rows."""
