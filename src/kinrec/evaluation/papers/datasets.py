"""Loads the datasets of the experiments from a directory, or downloads them."""

from pathlib import Path

import polars as pl

from kinrec.api.loading import load
from kinrec.data.readers.tables import TableInput
from kinrec.data.sources.k_core import filter_k_core
from kinrec.data.sources.public import PublicTables, fetch
from kinrec.data.splits import TRAIN, VALID
from kinrec.evaluation.split import Split, sample_users

PARTITION_NAMES = ("train", "valid", "test")
QUICK_USER_COUNT = 300
#: Both papers treat every rated item as a positive interaction, so a rating column is ignored.
IGNORE_RATINGS = {"rating": ""}


def load_split(name: str, data_directory: Path | None, method: str) -> Split | None:
    """Return the split of the dataset `name`, or None if it is unavailable.

    The subdirectory `name` of `data_directory` holds one Parquet file per partition, or `interactions.parquet`, which
    is split by `method`. Without `data_directory`, the dataset is downloaded and split by `method`.
    """
    if data_directory is None:
        tables = _fetch_dataset(name)
        return Split.of(load(tables.interactions, tables.links), method) if tables else None
    paths = {path.stem: path for path in (data_directory / name).glob("*.parquet")}
    if all(partition in paths for partition in PARTITION_NAMES):
        return Split.given(paths["train"], paths["valid"], paths["test"], paths.get("links"), columns=IGNORE_RATINGS)
    if "interactions" in paths:
        return Split.of(load(paths["interactions"], paths.get("links"), columns=IGNORE_RATINGS), method)
    return None


def subsample_split(split: Split) -> Split:
    """Keep QUICK_USER_COUNT of the test users, and the links among them."""
    user_ids = sample_users(split.test, QUICK_USER_COUNT).implode()

    def filter_users(frame: pl.DataFrame, *columns: str) -> TableInput:
        return frame.filter(pl.all_horizontal(pl.col(columns).cast(pl.String).is_in(user_ids)))

    frames = split.get_partition_frame(TRAIN), split.get_partition_frame(VALID), split.test
    train, valid, test = (filter_users(frame, "user") for frame in frames)
    links = split.dataset.get_link_frame()
    return Split.given(train, valid, test, None if links is None else filter_users(links, "source", "target"))


def _fetch_dataset(name: str) -> PublicTables | None:
    """Return binary interactions, since the papers use neither ratings nor counts."""
    match name:
        case "ciao" | "epinions":
            tables = fetch(name)
            linked_users = pl.concat(tables.links.get_columns() if tables.links is not None else []).implode()
            interactions = tables.interactions.filter(pl.col("user").is_in(linked_users))
            return PublicTables(interactions.select("user", "item").unique(), tables.links)
        case "lastfm":
            tables = fetch(name)
            return PublicTables(tables.interactions.select("user", "item"), tables.links)
        case "douban-book-music":
            return PublicTables(fetch("douban").interactions.drop("rating"))
        case "epinions-3":
            interactions = fetch("epinions", ["books", "movies", "music"]).interactions.drop("rating").unique()
            return PublicTables(filter_k_core(interactions, min_user_rows=1, min_item_rows=3, shared_users=True))
    return None
