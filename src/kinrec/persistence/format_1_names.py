"""The names that format 1 stores, and those that replace them."""

#: By class name.
CLASS_TAGS = {
    "Relations": "interaction_matrices",
    "Factors": "factors",
    "FactorScorer": "factor_scorer",
    "Columns": "relation_loss_terms",
    "LeastSquares": "least_squares_fold_in",
    "Translated": "projected_fold_in",
    "Encoder": "encoder_weights",
    "Encoded": "encoder_fold_in",
    "PairNetwork": "pair_network",
    "NetworkScorer": "network_scorer",
    "Voting": "knn_config",
    "NeighbourScorer": "knn_scorer",
    "FriendScorer": "friend_scorer",
    "Forest": "tree_ensemble",
    "Ranker": "ranker",
    "Sources": "stage_set",
    "TwoStageScorer": "pipeline_scorer",
}
#: By class name, the fields whose key changed.
FIELD_KEYS = {
    "Relations": {
        "links": "social_graph",
        "times": "timestamps",
        "inbound": "inbound_edges",
        "dismissed": "non_positive_items",
    },
    "Factors": {"folding": "fold_in"},
    "Columns": {"vectors": "embeddings"},
    "LeastSquares": {"relations": "relation_terms", "usual": "mean_user_embedding"},
    "Translated": {"source": "least_squares", "layer": "projection"},
    "Encoder": {"columns": "column_embeddings", "length": "norm"},
    "Encoded": {"embedding": "user_embeddings", "guess": "cold_start_scale"},
    "NeighbourScorer": {"similar": "item_similarities", "relations": "interactions", "voting": "config"},
    "FriendScorer": {"relations": "interactions"},
    "Ranker": {"names": "feature_names", "tail_weights": "non_candidate_weights", "forest": "tree_ensemble"},
    "TwoStageScorer": {"sources": "stage_set", "warm": "warm_rankers", "cold": "cold_rankers"},
}

#: A feature's name is "group: feature". Those that are not listed here are unchanged.
FEATURE_GROUPS = {
    "like users": "user knn",
    "like items": "item knn",
    "plain ials": "domain_ials",
    "followed by friends": "followees of followees",
    "follows friends": "followers of followees",
    "followed by followers": "followees of followers",
    "follows followers": "followers of followers",
    "shared contacts": "common neighbors",
    "rare contacts": "resource allocation",
    "shared items": "common items",
    "rare items": "rare common items",
    "followed by circle": "social knn",
    "followed by like users": "interaction knn",
}
FACTOR_MODEL_GROUPS = ("ials", "plain ials", "daso", "cal")
#: By old group.
FEATURES = {
    "like users": {
        "user votes": "score",
        "like users": "similarity sum",
        "nearest users": "cubed similarity sum",
        "surprising users": "residual similarity sum",
    },
    "like items": {
        "item votes": "score",
        "item vote squares": "squared similarity sum",
        "surprising item votes": "residual score",
        "best item vote": "max similarity",
        "squares": "squared cosine sum",
        "fourths": "fourth-power cosine sum",
        "surprising": "residual cosine sum",
        "nearest": "max cosine",
    },
    "friends": {
        "same circle": "common neighbor sum",
        "contacts": "neighbor sum",
        "like contacts": "similar neighbor sum",
        "followed": "followee sum",
        "count": "followee count",
    },
    "other domains": {
        "like elsewhere": "user similarity sum",
        "squares elsewhere": "squared cosine sum",
        "fourths elsewhere": "fourth-power cosine sum",
        "nearest elsewhere": "max cosine",
    },
    "weights and times": {
        "emphasised item votes": "decayed item score",
        "emphasised users": "decayed user sum",
        "emphasised contacts": "decayed neighbor sum",
        "emphasised": "decayed cosine sum",
        "strength": "mean weight",
        "latest": "short-term demand",
        "recent": "medium-term demand",
        "season": "long-term demand",
        "idle": "idle time",
    },
    "ials": {
        "coarse": "rank-16 score",
        "middle": "rank-64 score",
        "length": "item norm",
        "fit": "mean training score",
        "coherence": "user coherence",
    },
    "popularity": {
        "users": "log user count",
        "rarity": "inverse user count",
        "activity": "mean user activity",
        "audience": "mean user popularity",
        "audience distance": "user popularity distance",
        "activity distance": "user activity distance",
    },
    "user": {
        "activity elsewhere": "other-domain activity",
        "contacts": "neighbor count",
        "popularity": "mean item popularity",
        "length": "embedding norm",
        "is new": "is unknown",
    },
    "follower": {
        "of someone who follows back": "mutual count",
        "among many ignored": "unreciprocated count",
        "who follows many": "followee count",
        "with shared contacts": "common neighbors",
    },
    "degree": {
        "follows": "followees",
        "contacts": "neighbors",
        "gap in follows": "followees distance",
        "gap in followers": "followers distance",
        "gap in contacts": "neighbors distance",
        "gap in items": "items distance",
    },
}


def rename_feature(name: str) -> str:
    group, _, feature = name.partition(": ")
    if feature == "share":
        feature = "log relative score" if group in FACTOR_MODEL_GROUPS else "log fraction"
    return f"{FEATURE_GROUPS.get(group, group)}: {FEATURES.get(group, {}).get(feature, feature)}"
