"""The inputs of the suite `verbs`: a shop's timed events, item attributes, user names and links.

No default was selected on this generator.
"""

from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

EVENTS_PER_USER, EVENTS_PER_ITEM, EVENTS_PER_SESSION, LINKS_PER_USER = 16, 60, 4, 3
CATEGORY_COUNT, BRAND_COUNT = 40, 200
#: The probability that a session is in its user's own category.
OWN_CATEGORY_PROBABILITY = 0.6
EVENT_PROBABILITIES = {"view": 0.8, "cart": 0.12, "purchase": 0.08}
START_TIME, DURATION_SECONDS = 1_700_000_000, 180 * 86_400
SYLLABLES = pl.Series("an bel cor da el fi gar hé is jo ka lu mü no pe ri".split())  # noqa: SIM905


def generate_names(count: int, word_count: int, rng: np.random.Generator) -> pl.Series:
    def generate_words() -> pl.Series:
        first, second, third = (SYLLABLES[rng.integers(len(SYLLABLES), size=count)] for _ in range(3))
        return first.str.to_titlecase() + second + third

    return pl.select(pl.concat_str([generate_words() for _ in range(word_count)], separator=" ")).to_series()


def sample_members(categories: NDArray[np.int64], member_count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Return an index below `member_count` for each of `categories`. Index i is in category i % CATEGORY_COUNT."""
    ranks = rng.random(len(categories)) ** 2.5 * (member_count // CATEGORY_COUNT)
    return categories + CATEGORY_COUNT * ranks.astype(int)


def write_inputs(directory: Path, event_count: int) -> None:
    """Write events, items, users and links.parquet."""
    rng = np.random.default_rng(0)
    user_count, item_count = event_count // EVENTS_PER_USER, event_count // EVENTS_PER_ITEM
    user_ids, item_ids = (
        prefix + pl.int_range(count, eager=True).cast(pl.String)
        for prefix, count in (("u", user_count), ("sku-", item_count))
    )
    session_count, activity = event_count // EVENTS_PER_SESSION, rng.lognormal(0, 1, user_count)
    session_users = rng.choice(user_count, session_count, p=activity / activity.sum())
    is_own_category = rng.random(session_count) < OWN_CATEGORY_PROBABILITY
    session_categories = np.where(is_own_category, session_users, np.arange(session_count)) % CATEGORY_COUNT
    session_times = START_TIME + rng.integers(DURATION_SECONDS, size=session_count)
    sessions = rng.integers(session_count, size=event_count)
    event_types = rng.choice(len(EVENT_PROBABILITIES), event_count, p=list(EVENT_PROBABILITIES.values()))
    sources = rng.integers(user_count, size=LINKS_PER_USER * user_count)
    tables = {
        "events": pl.DataFrame(
            {
                "user": user_ids[session_users[sessions]],
                "item": item_ids[sample_members(session_categories[sessions], item_count, rng)],
                "event": pl.Series(list(EVENT_PROBABILITIES))[event_types],
                "session": sessions,
                "timestamp": session_times[sessions] + rng.integers(1800, size=event_count),
            }
        ).sort("timestamp"),
        "items": pl.DataFrame(
            {
                "item": item_ids,
                "title": generate_names(item_count, 3, rng),
                "category": "category-" + pl.Series(np.arange(item_count) % CATEGORY_COUNT).cast(pl.String),
                "brand": "brand-" + pl.Series(rng.integers(BRAND_COUNT, size=item_count)).cast(pl.String),
                "price": rng.lognormal(3, 1, item_count).round(2),
            }
        ),
        "users": pl.DataFrame({"user": user_ids, "name": generate_names(user_count, 2, rng)}),
        "links": pl.DataFrame(
            {"source": user_ids[sources], "target": user_ids[sample_members(sources % CATEGORY_COUNT, user_count, rng)]}
        ),
    }
    directory.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        table.write_parquet(directory / f"{name}.parquet")
