"""A dataset split into training, validation and test sets."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, Unpack

import numpy as np
import polars as pl

from kinrec.api.loading import load
from kinrec.data import splits
from kinrec.data.dataset import KEY_COLUMNS, Dataset
from kinrec.data.event_columns import get_column
from kinrec.data.event_matching import find_events
from kinrec.data.input_tables import Tables
from kinrec.data.interactions import InteractionMatrices
from kinrec.data.load import read_further_tables
from kinrec.data.read_options import LoadOptions
from kinrec.data.readers.tables import TableInput
from kinrec.data.splits import TEST, TRAIN, UNUSED, VALID
from kinrec.evaluation.fingerprints import hash_dataset
from kinrec.evaluation.periods import Cutoff, Horizon, Period, compute_windows
from kinrec.evaluation.tasks import TASK_DESCRIPTIONS, GroundTruth, list_pairs
from kinrec.training.validation import ValidationSet
from kinrec.utils.arrays import BoolArray, IntArray
from kinrec.utils.errors import KinrecError, build_unknown_name_error, check_count, check_seed
from kinrec.utils.forks import check_fork_safety
from kinrec.utils.keywords import reject_unknown_keywords

#: By method name, the description in results and the strategy.
SEEDED_METHODS: dict[str, tuple[str, splits.SplitStrategy]] = {
    "random": ("random 80/10/10, seed {seed}", splits.partition_randomly),
    "leave-one-out": ("leave one out, seed {seed}", splits.partition_leave_one_out),
    "cold-users": ("cold users, 80/10/10, seed {seed}", splits.partition_cold_users),
}
SPLIT_METHODS = ("time", *SEEDED_METHODS)


@reject_unknown_keywords
@dataclass(frozen=True, repr=False)
class Split:
    """The training, validation and test sets that `compare` and `tune` use.

    With several windows, the fields describe the earliest, so that nothing is tuned on the test set of any window.
    """

    name: str
    #: The training and validation events. It contains nothing from the test set, not even an id or its attributes.
    dataset: Dataset
    #: By domain, the partition of each event of `dataset`: TRAIN, VALID or UNUSED.
    partitions: dict[str, IntArray]
    ground_truth: GroundTruth
    #: A key of TASK_DESCRIPTIONS. With None, the targets are the unseen test items of any user.
    task: str | None = None
    #: None unless the test events follow all others.
    period: Period | None = None
    later_windows: tuple[Self, ...] = ()
    #: Why data with times was not split by time by default.
    fallback_reason: str | None = None

    def __post_init__(self) -> None:
        for name, train_mask in _select_partitions(self.partitions, TRAIN).items():
            if not splits.has_positive_event(self.dataset.domains[name].events, train_mask):
                raise KinrecError(f"The split ({self.name}) leaves no training interactions in the domain {name!r}.")

    @classmethod
    def of(
        cls,
        data: Dataset,
        method: str | None = None,
        seed: int | None = None,
        *,
        cutoff: Cutoff | None = None,
        horizon: Horizon | None = None,
        windows: int | None = None,
        task: str | None = None,
    ) -> Self:
        """Split `data`.

        Args:
            data: The result of `kinrec.load`.
            method: "time", "random", "leave-one-out" or "cold-users". The default is "time" if `data` can be split by
                time and `seed` is None, and otherwise "random".
            seed: The seed of a method other than "time". The default is 0.
            cutoff: The date at which the test period starts. By default, the period ends with the latest event.
            horizon: The length of the test period, such as "14d" or a `timedelta`. By default, the period has the
                events from `cutoff` on, or else the latest 10% of the events.
            windows: The number of adjacent test periods, of which that is the last. Each has its own training set.
            task: "novel", which is the default, "repeat", "next" or "cold".
        """
        check_fork_safety()
        if not isinstance(data, Dataset):
            raise KinrecError(f"data must be the result of kinrec.load or a kinrec.Split, got {type(data).__name__}.")
        if method not in (None, *SPLIT_METHODS):
            raise build_unknown_name_error("split", str(method), SPLIT_METHODS)
        _check_task(task)
        time_options = {"cutoff": cutoff, "horizon": horizon, "windows": windows, "task": task}
        explicit_options = [name for name, value in time_options.items() if value is not None]
        if method == "time" or (explicit_options and method is None):
            return cls._split_by_time(data, cutoff, horizon, 1 if windows is None else windows, task or "novel")
        if explicit_options:
            raise KinrecError(f"{explicit_options[0]} applies to the time split only, but the split is {method!r}.")
        fallback_reason = None
        if method is None and seed is None and data.interactions.timestamps:
            try:
                return cls._split_by_time(data, None, None, 1, "novel")
            except KinrecError as error:
                fallback_reason = str(error)
        description, strategy = SEEDED_METHODS[method or "random"]
        partitions = strategy(data.interactions, np.random.default_rng(seed := check_seed(0 if seed is None else seed)))
        split = cls._from_partitions(description.format(seed=seed), data, partitions, None)
        return replace(split, fallback_reason=fallback_reason)

    @classmethod
    def given(
        cls,
        train: Tables,
        valid: Tables | None = None,
        test: Tables | None = None,
        links: TableInput | None = None,
        *,
        task: str | None = None,
        **options: Unpack[LoadOptions],
    ) -> Self:
        """Load a predefined split. The tables, `links` and `options` are as for `kinrec.load`, and `task` as for `of`.

        Each event stays in the partition of its table. Without `task`, a pair is a target only in the earliest
        partition that has it, and every test user is evaluated.
        """
        _check_task(task)
        data = dataset = load([train] if valid is None else [train, valid], links, **options)
        if data.attributes.items or data.attributes.users:
            dataset = data.filter_events(
                {name: np.ones(len(domain.events), bool) for name, domain in data.domains.items()}
            )
        train_masks = find_events(dataset, dataset if valid is None else read_further_tables(train, dataset))
        partitions = {domain: np.where(mask, TRAIN, VALID) for domain, mask in train_masks.items()}
        name = "given files" if task is None else f"given files, task {task}"
        if test is None:
            return cls(
                name, dataset, partitions, GroundTruth(pl.DataFrame(schema=dict.fromkeys(KEY_COLUMNS, pl.String)))
            )
        test_dataset = read_further_tables(test, dataset)
        if unknown_domains := sorted(test_dataset.domains.keys() - dataset.domains.keys()):
            kind = "training domain, as in the test set,"
            raise build_unknown_name_error(kind, unknown_domains[0], dataset.domains)
        ground_truth = GroundTruth.from_datasets(task, data, dataset, test_dataset)
        notes = {f"test {note}": count for note, count in test_dataset.notes.items() if "left out" in note}
        period = Period.from_logs(dataset.events, test_dataset.events)
        return cls(name, dataset, partitions, replace(ground_truth, notes=notes | ground_truth.notes), task, period)

    @classmethod
    def _split_by_time(
        cls, data: Dataset, cutoff: Cutoff | None, horizon: Horizon | None, window_count: int, task: str
    ) -> Self:
        for name, domain in data.domains.items():
            if domain.events.times is None:
                raise KinrecError(f"A time split needs timestamps in every domain, but {name!r} has none.")
        windows = compute_windows(data, cutoff, horizon, check_count("windows", window_count))
        name, window_splits = f"by time, task {task}" + f", {len(windows)} windows" * (len(windows) > 1), []
        for window in windows:
            partitions = [
                window.partition_events(get_column(events.to_columns(), "times")) for events in data.events.domains
            ]
            window_splits.append(split := cls._from_partitions(name, data, partitions, task))
            split.check_has_targets()
        return replace(window_splits[0], later_windows=tuple(window_splits[1:]))

    @classmethod
    def _from_partitions(cls, name: str, data: Dataset, partitions: splits.Partitions, task: str | None) -> Self:
        by_domain = dict(zip(data.domains, partitions, strict=True))
        train, dataset, test = (
            data.filter_events(_select_partitions(by_domain, *selection))
            for selection in ([TRAIN], [TRAIN, VALID], [TEST])
        )
        by_domain = {domain: np.where(mask, TRAIN, VALID) for domain, mask in find_events(dataset, train).items()}
        period = Period.from_logs(dataset.events, test.events) if task else None
        return cls(name, dataset, by_domain, GroundTruth.from_datasets(task, data, dataset, test), task, period)

    @property
    def test(self) -> pl.DataFrame:
        """The targets: `domain, user, item` as text."""
        return self.ground_truth.targets

    @property
    def notes(self) -> dict[str, int]:
        """The number of test rows that were dropped, by reason."""
        return self.ground_truth.notes

    @property
    def windows(self) -> list[Self]:
        """The split of each test period, in chronological order."""
        return [replace(self, later_windows=()), *self.later_windows] if self.later_windows else [self]

    @cached_property
    def seen_pairs(self) -> pl.DataFrame:
        """`domain, user, item` as text, for every pair that lists must exclude in this task."""
        pairs = list_pairs(self.dataset).filter(pl.col("is_seen") & (self.task != "repeat")).select(KEY_COLUMNS)
        history_pairs = self.ground_truth.history_seen_pairs
        return pairs if history_pairs is None else pl.concat([pairs, history_pairs])

    def check_has_targets(self) -> None:
        if self.test.is_empty():
            dates = f" in {self.period.test_description}" if self.period else ""
            reasons = "".join(f" {note.capitalize()}: {count:,}." for note, count in self.notes.items() if count)
            raise KinrecError(f"The split ({self.name}) has an empty test set{dates}.{reasons}")

    def get_partition_frame(self, *partitions: int) -> pl.DataFrame:
        """Return `domain, user, item, weight, timestamp`, one row per positive pair, from the selected `partitions`."""
        return self.dataset.filter_events(_select_partitions(self.partitions, *partitions)).to_frame()

    def get_interactions(self, *partitions: int) -> InteractionMatrices:
        """Return the matrices of the events of `partitions`.

        They have timestamps only if the split is chronological. Otherwise a model would learn to predict the future,
        and be tested on the past.
        """
        interactions = self.dataset.interactions
        if not splits.is_chronological(interactions, list(self.partitions.values())):
            interactions = replace(interactions, timestamps={})
        return interactions.filter_events(list(_select_partitions(self.partitions, *partitions).values()))

    def build_validation_set(self, threads: int) -> ValidationSet | None:
        train = self.get_interactions(TRAIN)
        holdouts = splits.build_holdout_matrices(train, self.get_interactions(VALID))
        return ValidationSet.from_holdouts(train, holdouts, threads)

    def build_validation_split(self) -> Self:
        """Return the split of the same task whose test set is this one's validation set."""
        partitions = [np.where(partition == VALID, TEST, partition) for partition in self.partitions.values()]
        return self._from_partitions(f"validation set of {self.name}", self.dataset, partitions, self.task)

    def select_relations(self, domains: list[str], links: bool) -> Self:
        """Return the split restricted to `domains`, with the social graph only if `links` is set."""
        dataset = self.dataset.select_domains(domains, keep_links=links)
        partitions = {name: self.partitions[name] for name in dataset.domains}
        return replace(
            self, dataset=dataset, partitions=partitions, ground_truth=self.ground_truth.select_domains(domains)
        )

    def subsample_domain(self, domain: str, fraction: float) -> Self:
        """Keep `fraction` of the training pairs of `domain`. A smaller fraction gives a subset of a larger one."""
        partition, domain_data = self.partitions[domain], self.dataset.domains[domain]
        is_dropped_pair = np.random.default_rng(0).random(len(domain_data.interactions)) >= fraction
        is_dropped = (partition == TRAIN) & splits.broadcast_to_events(domain_data.events, is_dropped_pair, False)
        return replace(self, partitions=self.partitions | {domain: np.where(is_dropped, UNUSED, partition)})

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every id, event, link and attribute, and of each event's partition, independent of the row order.

        It covers the test set only without a task, so that the tasks of one cutoff can share tuned settings.
        """
        return hash_dataset(self.dataset, self.partitions, None if self.task else self.test)

    def __repr__(self) -> str:
        event_counts = np.bincount(np.concatenate(list(self.partitions.values())), minlength=2)
        return (
            f"<Split: {self.name}; {event_counts[TRAIN]:,} training events, {event_counts[VALID]:,} validation events "
            f"and {len(self.test):,} test interactions{' in the first window' * bool(self.later_windows)}>"
        )


def sample_users(frame: pl.DataFrame, count: int) -> pl.Series:
    """Return at most `count` distinct values of the column `user`. The sample is independent of the row order."""
    users = frame["user"].unique().sort()
    return users.gather(np.random.default_rng(0).permutation(len(users))[:count])


def _select_partitions(partitions: dict[str, IntArray], *selection: int) -> dict[str, BoolArray]:
    """Return, by domain, the mask of the events whose partition is in `selection`."""
    return {name: np.isin(partition, selection) for name, partition in partitions.items()}


def _check_task(task: str | None) -> None:
    if task not in (None, *TASK_DESCRIPTIONS):
        raise build_unknown_name_error("task", str(task), TASK_DESCRIPTIONS)
