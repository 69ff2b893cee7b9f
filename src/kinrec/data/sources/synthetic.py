"""A synthetic shop, for trying kinrec without data."""

from dataclasses import dataclass
from datetime import datetime
from itertools import product

import numpy as np
import polars as pl

from kinrec.utils.arrays import FloatArray, IntArray

THEMES = ("Space", "Mystery", "Ocean", "Desert", "Jazz Age", "Dragon", "Garden", "Winter", "Robot", "Pirate")
FORMATS = {
    "books": ("Novel", "Atlas", "Handbook", "Anthology"),
    "movies": ("Epic", "Documentary", "Comedy", "Thriller"),
    "music": ("Sessions", "Suite", "Live Album", "Soundtrack"),
}
VOLUME_COUNT = 6
#: The probability that a shopper buys in a domain, or follows anyone.
ACTIVITY_PROBABILITY = 0.75
START_TIME, DAY_COUNT = datetime(2025, 1, 1), 120
#: The mean number of days from an item's publication to a purchase of it.
MEAN_PURCHASE_DELAY = 20
#: A shopper's purchases within a period of this many days share a session.
SESSION_PERIOD_DAYS = 10
#: Every 12th product is out of stock.
OUT_OF_STOCK_INTERVAL = 12
#: An item's id as a URL-safe SKU, such as "ocean-atlas-2".
SKU = pl.col("item").str.to_lowercase().str.replace_all(" ", "-").alias("sku")


@dataclass(frozen=True)
class Shop:
    #: `user, domain, item`, without repeated pairs.
    purchases: pl.DataFrame
    #: `source, target`.
    follows: pl.DataFrame
    #: `domain, item, title, theme, category, price, published`.
    items: pl.DataFrame
    #: The purchases, each after the views that led to it: `user, domain, item, event, session, timestamp`.
    events: pl.DataFrame

    @property
    def log(self) -> pl.DataFrame:
        """`events` as a shop with one catalog exports them, under its own column names."""
        return self.events.select(
            created_at="timestamp", session_id="session", customer_id="user", event_type="event", sku=SKU
        )

    @property
    def products(self) -> pl.DataFrame:
        """The catalog of `log`: `sku, title, theme, category, price, published, in_stock`."""
        is_in_stock = (pl.int_range(pl.len()) + 1) % OUT_OF_STOCK_INTERVAL != 0
        return self.items.select(SKU, pl.exclude("domain", "item"), in_stock=is_in_stock)


def generate_shop(n_users: int = 500, seed: int = 0) -> Shop:
    """Generate shoppers who prefer a few themes, buy them in every domain, and follow shoppers with similar ones."""
    rng = np.random.default_rng(seed)
    users = np.array([f"shopper-{number + 1:03}" for number in range(n_users)])
    preferences = rng.dirichlet(np.full(len(THEMES), 0.12), n_users)
    purchases = []
    for domain, formats in FORMATS.items():
        names = [
            [f"{theme} {format_name} {volume + 1}" for format_name in formats for volume in range(VOLUME_COUNT)]
            for theme in THEMES
        ]
        affinity = np.repeat(preferences + 0.005, len(names[0]), axis=1) * rng.lognormal(0, 0.8, np.size(names))
        buyers, items = _sample_columns(affinity, rng)
        purchases.append(pl.DataFrame({"user": users[buyers], "domain": domain, "item": np.ravel(names)[items]}))
    followers, followed = _sample_columns((preferences @ preferences.T) ** 2 * (1 - np.eye(n_users)), rng)
    follows, catalog = pl.DataFrame({"source": users[followers], "target": users[followed]}), _generate_items(rng)
    events = _generate_events(all_purchases := pl.concat(purchases), catalog, rng)
    return Shop(all_purchases, follows, catalog.drop("day"), events)


def _generate_items(rng: np.random.Generator) -> pl.DataFrame:
    """Return `Shop.items` and `day`, the number of days from START_TIME to the publication."""
    rows = [
        (domain, f"{theme} {category} {volume}", f"The {theme} {category}, volume {volume}", theme, category)
        for domain, formats in FORMATS.items()
        for theme, category, volume in product(THEMES, formats, range(1, VOLUME_COUNT + 1))
    ]
    items = pl.DataFrame(rows, ["domain", "item", "title", "theme", "category"], orient="row")
    days = pl.Series(rng.integers(0, DAY_COUNT - 10, len(items)))
    prices = rng.integers(5, 40, len(items)) + 0.5
    return items.with_columns(
        price=prices, published=pl.lit(START_TIME.date()) + pl.duration(days=pl.lit(days)), day=days
    )


def _generate_events(purchases: pl.DataFrame, items: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
    """Schedule each purchase after its item's publication, and add a view of another volume and a cart before it."""
    rows = purchases.join(items.select("domain", "item", "day"), ["domain", "item"], maintain_order="left")
    first_days = rows["day"].to_numpy()
    days = first_days + rng.exponential(MEAN_PURCHASE_DELAY, len(rows)) % (DAY_COUNT - first_days)
    rows = rows.with_row_index("purchase").with_columns(day=days, period=days // SESSION_PERIOD_DAYS)
    rows = rows.with_columns(
        day=pl.max("day").over("user", "period"), session=pl.struct("user", "period").rank("dense")
    )
    other_volumes = pl.col("item").str.head(-1) + pl.Series(rng.integers(VOLUME_COUNT, size=len(rows)) + 1).cast(
        pl.String
    )
    views = rows.with_columns(item=other_volumes).join(
        items, ["domain", "item"], suffix="_published", maintain_order="left"
    )
    steps = {
        "view": views.filter(pl.col("day") >= pl.col("day_published")).select(rows.columns),
        "cart": rows,
        "purchase": rows,
    }
    events = pl.concat(frame.with_columns(event=pl.lit(name)) for name, frame in steps.items())
    events = events.sort(pl.col("event") == "purchase", "purchase", maintain_order=True)
    seconds = (pl.col("day") * 86_400).cast(pl.Int64) + 40 * pl.int_range(pl.len()).over("session")
    timestamp = pl.lit(START_TIME) + pl.duration(seconds=seconds)
    return events.select("user", "domain", "item", "event", "session", timestamp=timestamp).sort("timestamp", "user")


def _sample_columns(affinity: FloatArray, rng: np.random.Generator) -> tuple[IntArray, IntArray]:
    """Sample a few distinct columns for most rows of `affinity`, in proportion to it. Return (rows, columns)."""
    counts = (2 + rng.poisson(5, len(affinity))) * (rng.random(len(affinity)) < ACTIVITY_PROBABILITY)
    order = np.argsort(-affinity / rng.exponential(size=affinity.shape), axis=1)
    rows, positions = np.nonzero(np.arange(affinity.shape[1]) < counts[:, None])
    return rows, order[rows, positions]
