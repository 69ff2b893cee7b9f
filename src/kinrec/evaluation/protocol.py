"""The evaluation protocol: the split, test users and candidates that all models of a comparison share."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from kinrec.data.dataset import KEY_COLUMNS
from kinrec.data.ids import UNKNOWN_INDEX, restore_id_type, unify_id_types
from kinrec.data.interactions import build_binary_matrix
from kinrec.data.output import write_tables
from kinrec.data.splits import TRAIN, VALID
from kinrec.evaluation.fingerprints import hash_frames
from kinrec.evaluation.split import Split, sample_users
from kinrec.evaluation.tasks import ITEM_COLUMNS
from kinrec.kernels.sampling import sample_distinct_negatives
from kinrec.utils.errors import KinrecError, check_count
from kinrec.utils.files import check_new_directory, make_directory
from kinrec.utils.limits import check_memory

#: The columns that identify one ranked list.
QUERY_COLUMNS = ["domain", "user"]
#: The memory of one row of a recommendation frame, including its sorted copy.
ROW_BYTES = 100


@dataclass(frozen=True)
class EvaluationProtocol:
    split: Split
    #: The number of recommendations per user.
    k: int
    #: The number of sampled items that are ranked with each user's test items. None ranks the full catalog.
    negatives: int | None = None
    #: Evaluate a fixed sample of at most this many test users: per domain, unless the split has a task.
    max_users: int | None = None
    #: Whether the final model is trained on the validation set too.
    refit: bool = True
    #: For an ablation, the users of the full run. A new sample from fewer domains would differ.
    test_users: pl.Series | None = None

    def __post_init__(self) -> None:
        for name in "k", "negatives", "max_users":
            if (value := getattr(self, name)) is not None:
                check_count(name, value)
        self.split.check_has_targets()
        if self.negatives and self.split.task in ("next", "cold"):
            raise KinrecError(
                f"negatives does not apply to the task {self.split.task}, which ranks all its candidates."
            )
        domains, list_length = self.split.dataset.domains, self.negatives or self.k
        row_count = sum(len(users) * min(list_length, len(domains[name].items)) for name, users in self.users.items())
        check_memory(row_count * ROW_BYTES, f"Ranking {row_count:,} rows", "Lower k or negatives, or set max_users.")

    @property
    def training_partitions(self) -> tuple[int, ...]:
        return (TRAIN, VALID) if self.refit else (TRAIN,)

    @property
    def ranking_description(self) -> str:
        candidates = "all new items" if self.split.task == "cold" else "full catalogue"
        ranking = f"{self.negatives:,} sampled negatives" if self.negatives else candidates
        return ranking if len(self.test) == len(self.split.test) else f"{ranking}, {self.max_users:,} sampled users"

    @cached_property
    def config(self) -> dict[str, Any]:
        config = {
            "split": self.split.name,
            "ranking": self.ranking_description,
            "fingerprint": self.split.fingerprint,
            "k": self.k,
            "refit": self.refit,
        }
        if self.split.task:
            config["test_fingerprint"] = hash_frames(
                [self.test, self.history, *(self.split.ground_truth.new_items or {}).values()]
            )
        return config

    @cached_property
    def test(self) -> pl.DataFrame:
        """The test interactions of the evaluated users: `domain, user, item`, as text."""
        if self.max_users is None:
            return self.split.test
        if self.split.task:  # One sample for all domains.
            users = self.test_users
            if users is None:
                users = sample_users(self.restore_id_types(self.split.test), self.max_users).cast(pl.String)
            return self.split.test.filter(pl.col("user").is_in(users.implode()))
        return pl.concat(
            test.filter(pl.col("user").is_in(sample_users(test, self.max_users).implode()))
            for test in self.split.test.partition_by("domain")
        )

    @cached_property
    def test_by_domain(self) -> dict[str, pl.DataFrame]:
        return partition_by_domain(self.test)

    @cached_property
    def users(self) -> dict[str, pl.Series]:
        """The sorted ids of the evaluated users, by domain."""
        return {domain: test["user"].unique().sort() for domain, test in self.test_by_domain.items()}

    @cached_property
    def history(self) -> pl.DataFrame | None:
        """For the task `next`, the test events that the queries of the evaluated users include."""
        history = self.split.ground_truth.history
        return None if history is None else history.join(self.test, on="user", how="semi", maintain_order="left")

    @cached_property
    def candidates(self) -> pl.DataFrame:
        """The test items and sampled negatives of each user, shuffled so that tied scores favor neither."""
        frames = []
        for domain, test in self.test_by_domain.items():
            rng = np.random.default_rng(0)
            pairs = pl.concat([test, self._sample_negatives(domain, rng)])
            frames.append(pairs[rng.permutation(len(pairs))].sort("user", maintain_order=True))
        return pl.concat(frames)

    def _sample_negatives(self, domain: str, rng: np.random.Generator) -> pl.DataFrame:
        """Sample uniformly without replacement from the items that are neither seen nor test items of each user."""
        dataset, users, test = self.split.dataset, self.users[domain], self.test_by_domain[domain]
        items, domain_index = dataset.domains[domain].items, list(dataset.domains).index(domain)
        seen = dataset.interactions.get_seen_items(domain_index, dataset.users.get_indices(users))
        test_users, test_items = users.search_sorted(test["user"]).to_numpy(), items.get_indices(test["item"])
        in_catalog = test_items != UNKNOWN_INDEX
        excluded = csr_array(seen + build_binary_matrix(test_users[in_catalog], test_items[in_catalog], seen.shape))
        excluded.sort_indices()
        user_indices, item_indices = sample_distinct_negatives(excluded, self.negatives or 0, rng)
        negatives = pl.DataFrame({"user": users.gather(user_indices), "item": items.text.gather(item_indices)})
        return negatives.with_columns(domain=pl.lit(domain)).select(KEY_COLUMNS)

    def filter_allowed_pairs(self, pairs: pl.DataFrame) -> pl.DataFrame:
        """Return the rows of `pairs`, with `domain, user, item` as text, that a list of the task may contain."""
        if (new_items := self.split.ground_truth.new_item_pairs) is not None:
            return pairs.join(new_items, on=ITEM_COLUMNS, how="semi", maintain_order="left")
        return pairs.join(self.split.seen_pairs, on=KEY_COLUMNS, how="anti", maintain_order="left")

    def rank_scores(self, scores: pl.DataFrame) -> pl.DataFrame:
        """Return `domain, user, item, rank` for each user's k rows with the highest non-null `score`."""
        sorted_scores = scores.drop_nulls("score").sort("score", descending=True, maintain_order=True)
        rank = pl.int_range(1, pl.len() + 1, dtype=pl.Int32).over(QUERY_COLUMNS)
        return sorted_scores.select(*KEY_COLUMNS, rank=rank).filter(pl.col("rank") <= self.k)

    def restore_id_types(self, pairs: pl.DataFrame) -> pl.DataFrame:
        """Cast the text columns `item` and any `user` to integers where the training set has integer ids."""
        dataset = self.split.dataset
        item_ids = unify_id_types([domain.items for domain in dataset.domains.values()])[0]
        training_ids = {"user": dataset.users.ids, "item": item_ids}
        return pairs.with_columns(
            restore_id_type(pairs[name], ids.dtype.is_integer()) for name, ids in training_ids.items() if name in pairs
        )

    def save(self, output_directory: Path) -> None:
        """Write the partitions and whatever else a model may read as Parquet files, for other libraries."""
        if self.split.later_windows:
            raise KinrecError("--save-split writes one window. Omit --windows, and select each with --cutoff.")
        tables = {
            "train": self.split.get_partition_frame(TRAIN),
            "valid": self.split.get_partition_frame(VALID),
            "links": self.split.dataset.get_link_frame(),
            "test": self.restore_id_types(self.test),
            "items": self._concatenate_items(self.split.dataset.get_item_frames()),
            "user_features": self.split.dataset.get_user_frame(),
            "history": None if self.history is None else self.restore_id_types(self.history),
            "new_items": self._concatenate_items(self.split.ground_truth.new_items or {}),
            "candidates": self.restore_id_types(self.candidates) if self.negatives else None,
        }
        check_new_directory(output_directory)
        write_tables(tables, make_directory(output_directory))

    def _concatenate_items(self, item_frames: dict[str, pl.DataFrame]) -> pl.DataFrame | None:
        frames = [
            frame.with_columns(pl.col("item").cast(pl.String), domain=pl.lit(name))
            for name, frame in item_frames.items()
        ]
        return self.restore_id_types(pl.concat(frames, how="diagonal_relaxed")) if frames else None


def partition_by_domain(frame: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """Return the rows of `frame` by their `domain`, in order of first occurrence."""
    return {domain_frame["domain"][0]: domain_frame for domain_frame in frame.partition_by("domain")}
