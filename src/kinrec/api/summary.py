"""Text summaries of a model's training record and contents."""

from typing import Any

from kinrec.data.attribute_summary import format_attributes
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.scoring import NetworkScorer
from kinrec.training.validation import VALIDATION_K


def format_training_summary(snapshot: ModelSnapshot) -> str:
    training = snapshot.training
    lines = [f"model: {training.model}"]
    if training.chosen:
        lines.append("chosen: " + ", ".join(f"{name}={value:g}" for name, value in training.chosen.items()))
    lines += training.notes
    if training.quality is not None:
        candidates = "a shortlist" if isinstance(snapshot.scorer, NetworkScorer) else "the full catalog"
        lines.append(f"validation NDCG@{VALIDATION_K}, ranking {candidates}: {training.quality:.4f}")
    if training.contributions:
        lines.append("relative NDCG gain of each component, by ablation:")
        domains = list(snapshot.items)
        labels = [_format_ablation_label(ablation, domains) for ablation in training.contributions]
        for label, ablation in zip(labels, training.contributions, strict=True):
            lines.append(f"  {label:{max(map(len, labels))}}  {ablation['gain']:+6.1%} ± {ablation['error']:.1%}")
    return "\n".join(lines)


def format_model_info(info: dict[str, Any]) -> str:
    """Format the sizes, settings and updates in the result of `Recommender.info`."""
    times = {"fitted": info["fitted_at"], "updated": info["updated_at"]}
    lines = ["; ".join([f"id: {info['id']}", *(f"{label}: {time}" for label, time in times.items() if time)])]
    lines += ["events from {} to {}".format(*info["data_range"])] if info["data_range"] else []
    lines.append(f"{info['users']:,} users")
    for name, domain in info["domains"].items():
        counts = "{interactions:,} interactions of {users:,} users with {items:,} items".format(**domain)
        lines.append(f"{name}: {counts}{', with times' * domain['has_times']}")
    lines += [] if info["links"] is None else [f"links: {info['links']:,}"]
    lines += format_attributes(info["attributes"])
    rules = {
        "standing rule": info["where"],
        "objective": ", ".join(f"{name} {weight:g}" for name, weight in info["event"].items()),
        "events that hide an item": ", ".join(info["seen_event"]),
    }
    lines += [f"{label}: {text}" for label, text in rules.items() if text]
    lines.append(f"can: {', '.join(info['can'])}")
    for label in "settings", "reading":
        if assignments := [f"{key}={value}" for key, value in info[label].items() if value not in (None, {})]:
            lines.append(f"{label}: {', '.join(assignments)}")
    lines.append(f"seed: {info['seed']}; file format: {info['format']}")
    lines += [f"update {number}: {format_update_counts(counts)}" for number, counts in enumerate(info["updates"], 1)]
    return "\n".join(lines)


def format_update_counts(counts: dict[str, int], separator: str = "; ") -> str:
    return separator.join(f"{change}: {count:,}" for change, count in counts.items()) or "nothing changed"


def _format_ablation_label(ablation: dict[str, Any], domains: list[str]) -> str:
    if ablation["kind"] == "domain":
        return f"a user's {domains[ablation['name']]}, in other domains"
    return "a user's links" if ablation["kind"] == "links" else f"source: {ablation['name']}"
