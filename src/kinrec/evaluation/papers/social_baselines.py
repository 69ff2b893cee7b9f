"""The search spaces of the DASO paper's baselines that share no code with DASO."""

from kinrec.training.search import SearchRange, TuningSpace

FACTOR_SPACE: TuningSpace = {
    "dim": (64, 128),
    "learning_rate": SearchRange(0.02, 0.15),
    "regularization": SearchRange(0.004, 0.08),
}
SOCIAL_FACTOR_SPACE: TuningSpace = {
    **FACTOR_SPACE,
    "regularization": SearchRange(0.002, 0.02),
    "social_weight": SearchRange(0.5, 50),
}
SOCIAL_BASELINE_SEARCHES: dict[str, TuningSpace] = {
    "bpr": FACTOR_SPACE,
    "sbpr": FACTOR_SPACE,
    "socialmf": SOCIAL_FACTOR_SPACE,
    "deepsor": SOCIAL_FACTOR_SPACE,
    "graphrec": {
        "dim": (32, 64),
        "learning_rate": SearchRange(0.001, 0.015),
        "row_step": SearchRange(0.3, 4),
        "dropout": SearchRange(0, 0.5),
    },
}
