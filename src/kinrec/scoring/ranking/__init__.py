"""The ranker: a linear model of the features, and gradient-boosted trees that correct it."""
