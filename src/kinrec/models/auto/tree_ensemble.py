"""Training the ranker's trees: LightGBM continues from the linear scores, under the same softmax loss."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from kinrec.models.auto.examples import Examples
from kinrec.scoring.ranking.ranker import TreeEnsemble
from kinrec.training.context import FitContext
from kinrec.training.progress import Progress, iterate_without_progress
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray
from kinrec.utils.processes import has_openmp_conflict, run_isolated_from_torch

LEAF_COUNT = 16
#: Random thresholds and strong penalties, because there are only a few thousand positive examples.
LIGHTGBM_PARAMS = {
    "num_leaves": LEAF_COUNT, "learning_rate": 0.12, "extra_trees": True, "feature_fraction": 0.4, "lambda_l2": 30,
    "min_sum_hessian_in_leaf": 10, "max_bin": 63, "bin_construct_sample_cnt": 30_000, "use_missing": False,
    "deterministic": True, "force_col_wise": True, "objective": "none", "metric": "none", "verbosity": -1,
}  # fmt: skip
EARLY_STOPPING_ROUNDS = 20
#: The expected number of sampled negatives in a query group.
NEGATIVE_COUNT = 32


@dataclass(frozen=True)
class SampledExamples:
    """Every relevant candidate, and negatives that are sampled with a preference for high linear scores."""

    #: The features and the score gap, with shape (rows, features + 1). The next two have shape (rows,).
    inputs: FloatArray
    #: The score gap minus the log of the sampling probability, which corrects the softmax for the sampling.
    offsets: FloatArray
    targets: FloatArray
    #: The number of consecutive rows in each query group, with shape (groups,).
    group_sizes: IntArray

    @classmethod
    def from_examples(
        cls, examples: Examples, group_mask: BoolArray, score_gaps: FloatArray, rng: np.random.Generator
    ) -> Self:
        probabilities = softmax(np.where(examples.item_mask, score_gaps / 2, -np.inf), axis=1)
        probabilities = np.minimum(NEGATIVE_COUNT * probabilities, 1)
        probabilities[examples.is_relevant] = 1
        mask = (rng.random(probabilities.shape, np.float32) < probabilities) & group_mask[:, None]
        features = examples.features.reshape(len(examples.features), -1).compress(mask.ravel(), axis=1)
        offsets, group_sizes = score_gaps[mask] - np.log(probabilities[mask]), mask.sum(axis=1)[mask.any(axis=1)]
        return cls(np.vstack([features, score_gaps[mask]]).T, offsets, examples.targets[mask], group_sizes)

    def compute_probabilities(self, tree_scores: FloatArray) -> FloatArray:
        exponentials = np.exp(np.clip(self.offsets + tree_scores.astype(np.float32), -40, 40))
        return exponentials / self.sum_within_groups(exponentials)

    def sum_within_groups(self, values: FloatArray) -> FloatArray:
        """Return, for each row, the sum of `values` over its query group."""
        return np.repeat(np.add.reduceat(values, np.cumsum(self.group_sizes) - self.group_sizes), self.group_sizes)

    def compute_loss(self, tree_scores: FloatArray) -> float:
        positives = np.flatnonzero(self.targets)
        return -float(self.targets[positives] @ np.log(self.compute_probabilities(tree_scores)[positives], dtype=float))


def fit_tree_ensemble(
    examples: Examples,
    score_gaps: FloatArray,
    validation_mask: BoolArray,
    excluded_features: Collection[str],
    max_trees: int,
    context: FitContext,
) -> TreeEnsemble | None:
    """Train on the groups outside `validation_mask`, and keep the trees that minimize the loss inside it, if any."""
    rng = np.random.default_rng(context.seed)
    train, validation = (
        SampledExamples.from_examples(examples, mask, score_gaps, rng) for mask in (~validation_mask, validation_mask)
    )
    train.inputs[:, np.flatnonzero(np.isin(examples.feature_names, list(excluded_features)))] = 0
    params = LIGHTGBM_PARAMS | {"num_threads": context.threads, "seed": int(rng.integers(2**31))}
    progress = iterate_without_progress if has_openmp_conflict() else context.progress
    return run_isolated_from_torch(_run_boosting, train, validation, params, max_trees, progress)


def _run_boosting(
    train: SampledExamples, validation: SampledExamples, params: dict[str, Any], max_trees: int, progress: Progress
) -> TreeEnsemble | None:
    import lightgbm

    target_sums = train.sum_within_groups(train.targets)

    def compute_derivatives(tree_scores: FloatArray, _: object) -> tuple[FloatArray, FloatArray]:
        expected_targets = target_sums * train.compute_probabilities(tree_scores)
        return expected_targets - train.targets, expected_targets

    def evaluate(tree_scores: FloatArray, _: object) -> tuple[str, float, bool]:
        return "loss", validation.compute_loss(tree_scores), False

    dataset = lightgbm.Dataset(train.inputs, train.targets, params=params | {"feature_pre_filter": False})
    booster = lightgbm.Booster(params, dataset)
    booster.add_valid(dataset.create_valid(validation.inputs, validation.targets, params=dataset.params), "validation")
    losses = [validation.compute_loss(np.zeros(len(validation.targets)))]
    for _ in progress(range(max_trees), "Training trees", max_trees):
        if len(losses) - np.argmin(losses) > EARLY_STOPPING_ROUNDS or booster.update(fobj=compute_derivatives):
            break
        losses.append(booster.eval_valid(evaluate)[0][2])
    tree_count = int(np.argmin(losses))
    return convert_trees(booster.dump_model(tree_count)["tree_info"]) if tree_count else None


def convert_trees(trees: list[dict[str, Any]]) -> TreeEnsemble:
    """Convert LightGBM's `tree_info`. A smaller tree's unused splits are unreachable, and point to its first leaf."""
    split_count = LEAF_COUNT - 1
    splits = np.tile(np.array([0, split_count, split_count], np.int32), (len(trees), split_count, 1))
    thresholds, leaves = np.zeros((len(trees), split_count)), np.zeros((len(trees), LEAF_COUNT), np.float32)

    def convert_node(tree_index: int, node: dict[str, Any]) -> int:
        if "split_index" not in node:
            leaves[tree_index, leaf_index := node.get("leaf_index", 0)] = node["leaf_value"]
            return int(split_count + leaf_index)
        children = convert_node(tree_index, node["left_child"]), convert_node(tree_index, node["right_child"])
        splits[tree_index, node["split_index"]] = node["split_feature"], *children
        thresholds[tree_index, node["split_index"]] = node["threshold"]
        return int(node["split_index"])

    for tree_index, tree in enumerate(trees):
        convert_node(tree_index, tree["tree_structure"])
    # Thresholds are rounded down, so that every float32 input stays on its side.
    rounded = thresholds.astype(np.float32)
    rounded = np.where(rounded > thresholds, np.nextafter(rounded, np.float32(-np.inf)), rounded)
    return TreeEnsemble(splits, rounded, leaves)
