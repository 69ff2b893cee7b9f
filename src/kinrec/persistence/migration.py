"""Migration of format 1 to the current format, on read.

It rewrites the manifest's JSON tree, and names only type tags and field keys, so renaming a class never changes it.
The constants here are those that the release of format 1 had in its code. They must not follow later defaults.
"""

import json
from typing import Any, TypeAlias

from kinrec.persistence.format_1_names import CLASS_TAGS, FIELD_KEYS, rename_feature
from kinrec.utils.arrays import Tensors
from kinrec.utils.tensor_files import compute_checksum

Node: TypeAlias = Any

MAX_ROW_ENTRIES, LOG_OFFSET = 1024, 0.1
TIME_DECAY = {"type": "time_decay", "fields": {"mean_lifetime": 0.15, "decay_exponent": 0.7}}
LINK_PREDICTION_PATHS = [
    ["followees of followees", ["followees", "followees", 0.5]],
    ["followers of followees", ["followees", "followers", 0.5]],
    ["followees of followers", ["followers", "followees", 0.5]],
    ["followers of followers", ["followers", "followers", 0.5]],
    ["common neighbors", ["neighbors", "neighbors", 0.25]],
    ["resource allocation", ["neighbors", "neighbors", 1.0]],
    ["common items", ["items", "item_users", 0.5]],
    ["rare common items", ["items", "item_users", 1.0]],
    ["follower", ["followers", "identity", 0.5]],
]
LINK_PREDICTION_CONFIG = {
    "paths": {"pairs": LINK_PREDICTION_PATHS},
    "candidate_paths": ["resource allocation", "social knn", "common items", "interaction knn", "follower"],
    "candidate_count": 32,
    "neighbor_count": 50,
    "similarity_exponent": 2,
    "log_offset": 0.05,
    "max_row_entries": MAX_ROW_ENTRIES,
}
DOMAIN_IALS_LOSS_PARAMS = {
    "regularization": 0.33, "alpha": 3, "item_ridge_power": 0.35, "user_ridge_power": 0.25, "popularity_damping": 0,
    "link_weight": 1, "other_domain_weight": 1,
}  # fmt: skip
#: By type tag, the fields that format 1 lacks.
ADDED_FIELDS: dict[str, dict[str, Node]] = {
    "least_squares_fold_in": {"step_count": 8},
    "encoder_weights": {"activation": "relu"},
    "factor_scorer": {"popularity_prior": None},
    "pipeline_scorer": {"session_rankers": [], "repeat_rankers": []},
    "knn_scorer": {
        "time_decay": TIME_DECAY,
        "max_row_entries": MAX_ROW_ENTRIES,
        "tie_break_scale": 1e-5,
        "popularity_prior": None,
        "column_users": None,
    },
    "friend_scorer": {"config": {"type": "link_prediction_config", "fields": LINK_PREDICTION_CONFIG}},
}


def migrate_manifest(manifest: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    """Return `manifest` in the current format. Arrays that the older format lacks are added to `tensors`."""
    if manifest["version"] > 1:
        return manifest
    model_id = f"{compute_checksum(json.dumps(manifest), tensors):012x}"
    roots = _read_mapping(_migrate_node(manifest["parts"], tensors))
    parts = {"interactions": roots["relations"], "scorer": roots["scorer"], "bases": manifest["bases"]}
    parts["identity"] = {"type": "model_identity", "fields": {"id": model_id, "fitted_at": None, "updated_at": None}}
    parts["watermarks"] = _build_mapping({})
    return manifest | {"version": 2, "parts": _build_mapping(parts)}


def _migrate_node(node: Node, tensors: Tensors) -> Node:
    match node:
        case {"class": class_name, "fields": old_fields}:
            tag, keys = CLASS_TAGS[class_name], FIELD_KEYS.get(class_name, {}) | {"friends": "friend_scorer"}
            fields = {keys.get(key, key): _migrate_node(child, tensors) for key, child in old_fields.items()}
            if tag == "ranker":
                fields["feature_names"] = list(map(rename_feature, fields["feature_names"]))
            if tag == "stage_set":
                fields = _migrate_sources(fields, tensors)
            return {"type": tag, "fields": fields | ADDED_FIELDS.get(tag, {})}
        case {"pairs": pairs}:
            return {"pairs": _migrate_node(pairs, tensors)}
        case list():
            return [_migrate_node(child, tensors) for child in node]
    return node


def _migrate_sources(sources: dict[str, Node], tensors: Tensors) -> dict[str, Node]:
    """Return the fields of the stage set that computes what format 1's `Sources` did."""
    interactions = sources["neighbours"]["fields"]["interactions"]
    item_features = [
        {rename_feature(name): array for name, array in _read_mapping(mapping).items()} for mapping in sources["facts"]
    ]
    cold_item_masks = []
    for domain, features in enumerate(item_features):
        tensors[name := f"cold_item_masks.{domain}"] = tensors[features["popularity: log user count"]["tensor"]] == 0
        cold_item_masks.append({"tensor": name})
    stages = [
        *_migrate_candidate_generators(sources, item_features, tensors),
        *_migrate_feature_extractors(sources, item_features, tensors),
        _build_stage("cold_item_penalty", penalty=100.0, cold_item_masks=cold_item_masks),
    ]
    constants = {"candidate_count": 128, "time_decay": TIME_DECAY, "is_windowed": False}
    return {"stages": stages, "interactions": interactions, **constants}


def _migrate_candidate_generators(
    sources: dict[str, Node], item_features: list[dict[str, Node]], tensors: Tensors
) -> list[Node]:
    ials, knn = _read_mapping(sources["factors"])["ials"], sources["neighbours"]
    return [
        _build_stage(
            "ials",
            settings=_build_ials_settings(ials, 5, sources["terms"], tensors),
            scorer=ials,
            candidate_fraction=0.5,
            min_residual=0.02,
            residual_exponent=1.5,
            inverse_popularity_exponent=0.3,
            max_exact_items=None,
            scanned_items_per_candidate=32,
            cluster_indexes=_build_mapping({}),
            inverse_popularity=[features["popularity: inverse user count"] for features in item_features],
        ),
        _build_stage(
            "popular",
            candidate_fraction=0.06,
            timed_candidate_fraction=0.25,
            mean_lifetime=0.04,
            timed_domains=list(_read_mapping(knn["fields"]["interactions"]["fields"]["timestamps"])),
            item_scores=sources["favourites"],
        ),
        _build_stage(
            "knn",
            settings=_build_mapping(knn["fields"]["config"]["fields"] | {"similar_items": 100}),
            scorer=knn,
            max_row_entries=MAX_ROW_ENTRIES,
        ),
    ]


def _migrate_feature_extractors(
    sources: dict[str, Node], item_features: list[dict[str, Node]], tensors: Tensors
) -> list[Node]:
    interactions = sources["neighbours"]["fields"]["interactions"]["fields"]
    is_skipped = {
        "friends": interactions["social_graph"] is None,
        "other domains": len(interactions["domains"]) == 1,
        "weights and times": not sources["has_emphasis"],
    }
    skipped_groups = [group for group in is_skipped if is_skipped[group]]

    def pop_item_features(prefix: str) -> list[Node]:
        names = [name for name in item_features[0] if name.startswith(prefix)]
        return [_build_mapping({name: features.pop(name) for name in names}) for features in item_features if names]

    stages = [
        _build_stage("knn_features", log_offset=LOG_OFFSET, skipped_groups=skipped_groups),
        _build_stage(
            "history_similarity", log_offset=LOG_OFFSET, max_history_length=256, skipped_groups=skipped_groups
        ),
        _build_stage(
            "ials_features",
            log_offset=0.2,
            max_cosine=None,
            truncated_ranks=[16, 64],
            item_features=pop_item_features("ials:"),
        ),
        _build_stage("user_features"),
        _build_stage("popularity_features", item_features=pop_item_features("popularity:")),
    ]
    if weight_features := pop_item_features("weights and times: mean weight"):
        stages.append(_build_stage("item_weight_features", item_features=weight_features))
    if trend_features := pop_item_features("weights and times:"):
        lifetimes = _build_mapping({"short-term demand": 0.01, "medium-term demand": 0.04, "long-term demand": 0.15})
        stages.append(
            _build_stage(
                "trend_features",
                mean_lifetimes=lifetimes,
                demand_offset=0.3,
                age_offset=0.01,
                item_features=trend_features,
            )
        )
    for name, scorer in _read_mapping(sources["factors"]).items():
        if name == "plain ials":
            settings = _build_ials_settings(scorer, 4, _build_mapping(DOMAIN_IALS_LOSS_PARAMS), tensors)
            stages.append(_build_stage("domain_ials", settings=settings, scorer=scorer, log_offset=0.2))
        elif name != "ials":
            stages.append(_build_stage(name, settings=_build_mapping({}), scorer=scorer, log_offset=0.2))
    return stages


def _build_ials_settings(scorer: Node, iterations: int, loss_params: Node, tensors: Tensors) -> Node:
    factor_count = tensors[scorer["fields"]["domains"][0]["fields"]["items"]["tensor"]].shape[1]
    return _build_mapping({"factors": factor_count, "iterations": iterations, "loss_params": loss_params})


def _build_stage(name: str, **fields: Node) -> Node:
    return {"type": f"stage.{name}", "fields": fields}


def _build_mapping(children: dict[Any, Node]) -> Node:
    return {"pairs": [list(pair) for pair in children.items()]}


def _read_mapping(node: Node) -> dict[Any, Node]:
    return dict(node["pairs"])
