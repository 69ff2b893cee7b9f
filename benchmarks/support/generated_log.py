"""A synthetic shop log of any size: timed, typed events in sessions, over a changing catalog with attributes."""

from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

EVENTS_PER_USER, EVENTS_PER_ITEM, ITEMS_PER_CATEGORY, ITEMS_PER_BRAND = 20, 200, 500, 100
#: Each file holds a consecutive interval of time, with this many events.
FILE_EVENTS = 2_000_000
START_TIME, DURATION, MEAN_SESSION_LENGTH = 1_700_000_000, 365 * 86_400, 4
#: The test events follow the log, and number this fraction of it, up to FILE_EVENTS.
TEST_FRACTION = 0.05
#: The probabilities that a session is in the user's first category, their second, or a random one.
CATEGORY_WEIGHTS = (0.55, 0.25, 0.2)
#: The probability that an item is near the session's first one, among the items of its category.
NEIGHBOR_PROBABILITY = 0.4
EVENT_TYPES = {"view": 0.85, "cart": 0.1, "purchase": 0.05}


class SessionSampler:
    """Users have two categories and a power-law activity. Within a category, the popular items shift over time."""

    def __init__(self, event_count: int, seed: int) -> None:
        self.rng, self.event_count = np.random.default_rng(seed), event_count
        self.item_count = max(event_count // EVENTS_PER_ITEM, 100)
        self.category_count = max(self.item_count // ITEMS_PER_CATEGORY, 10)
        user_count = event_count // EVENTS_PER_USER
        self.user_categories = self.rng.integers(self.category_count, size=(user_count, 2), dtype=np.int32)
        self.cumulative_activity = np.minimum(1 + self.rng.pareto(1.6, user_count), 500).cumsum()

    def sample_events(self, start: int, stop: int) -> pl.DataFrame:
        """Return the events with the numbers from `start` to `stop`, by the start times of their sessions."""
        rng, count, category_size = self.rng, stop - start, self.item_count // self.category_count
        is_first = rng.random(count) < 1 / MEAN_SESSION_LENGTH
        is_first[0] = True
        sessions, firsts = is_first.cumsum() - 1, np.flatnonzero(is_first)
        users, categories = self._sample_users(len(firsts))
        progress = (start + firsts[sessions]) / self.event_count
        ranks = ((progress / 4 - rng.random(count) ** 3) * category_size).astype(int)
        is_neighbor = ~is_first & (rng.random(count) < NEIGHBOR_PROBABILITY)
        ranks = np.where(is_neighbor, ranks[firsts[sessions]] + rng.integers(-3, 4, count), ranks) % category_size
        seconds = START_TIME + (progress * DURATION).astype(int) + 30 * (np.arange(count) - firsts[sessions])
        types = rng.choice(len(EVENT_TYPES), count, p=list(EVENT_TYPES.values()))
        columns = {
            "user": users[sessions],
            "item": categories[sessions] + self.category_count * ranks,
            "timestamp": (1000 * seconds).astype("datetime64[ms]"),
            "event": pl.Series(list(EVENT_TYPES)).gather(types),
            "session": start + firsts[sessions],
        }
        return pl.DataFrame(columns)

    def sample_items(self) -> pl.DataFrame:
        items = np.arange(self.item_count)
        columns = {
            "item": items,
            "category": items % self.category_count,
            "brand": self.rng.integers(max(self.item_count // ITEMS_PER_BRAND, 5), size=len(items)),
            "price": self.rng.lognormal(3, 1, len(items)).round(2),
        }
        return pl.DataFrame(columns).with_columns(
            category=pl.format("category {}", "category"),
            brand=pl.format("brand {}", "brand"),
            title=pl.format("maker{} type{} model{}", "brand", "category", "item"),
        )

    def _sample_users(self, count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the user and the category of `count` sessions."""
        rng = self.rng
        users = rng.permutation(
            self.cumulative_activity.searchsorted(np.sort(rng.random(count)) * self.cumulative_activity[-1])
        )
        kinds = rng.choice(3, count, p=CATEGORY_WEIGHTS)
        return users, np.where(
            kinds < 2, self.user_categories[users, kinds % 2], rng.integers(self.category_count, size=count)
        )


def generate_log(directory: Path, event_count: int, seed: int = 0) -> None:
    """Write the files of events/, items.parquet, and the later events of test.parquet."""
    sampler = SessionSampler(event_count, seed)
    (directory / "events").mkdir(parents=True, exist_ok=True)
    for index, start in enumerate(range(0, event_count, FILE_EVENTS)):
        events = sampler.sample_events(start, min(start + FILE_EVENTS, event_count))
        events.write_parquet(directory / "events" / f"{index:04}.parquet", compression="lz4")
    test_count = min(int(TEST_FRACTION * event_count), FILE_EVENTS)
    sampler.sample_events(event_count, event_count + test_count).write_parquet(directory / "test.parquet")
    sampler.sample_items().write_parquet(directory / "items.parquet")
