"""Reading the ratings-only files of the Amazon reviews into one table with a domain per file."""

from collections.abc import Mapping
from pathlib import Path

import polars as pl

from kinrec.data.dataset import KEY_COLUMNS
from kinrec.utils.errors import KinrecError

CREDIT = "McAuley et al., Amazon reviews (2014, 2018 and 2023): https://cseweb.ucsd.edu/~jmcauley/datasets.html"
ASIN = r"^(B[0-9A-Z]{9}|\d{9}[\dX])$"
HEADER_2023 = ("user_id", "parent_asin", "rating", "timestamp")


def read_amazon(files: Mapping[str, Path]) -> pl.DataFrame:
    """Return `domain, user, item, rating, timestamp`, with times in seconds and each pair's latest rating."""
    rows = pl.concat(_read_ratings(path).with_columns(domain=pl.lit(domain)) for domain, path in files.items())
    return (
        rows.sort("timestamp", "rating")
        .unique(KEY_COLUMNS, keep="last")
        .select(*KEY_COLUMNS, "rating", "timestamp")
        .sort(KEY_COLUMNS)
    )


def _read_ratings(path: Path) -> pl.DataFrame:
    """The 2014 edition has user, item, rating, time; 2018 has the item first; 2023 has a header and milliseconds."""
    try:
        with path.open("rb") as file:
            cells = pl.read_csv(file, has_header=False, infer_schema=False)
        is_2023 = cells.row(0)[:4] == HEADER_2023
        cells = cells[int(is_2023) :]
        is_item_column = [
            cells.to_series(index).str.contains(ASIN).sum() > len(cells) / 2 for index in range(min(cells.width, 2))
        ]
        if cells.width < 4 or sum(is_item_column) != 1:
            raise KinrecError(f"{path} is not an Amazon ratings file: a user, a product's ASIN, a rating and a time.")
        return cells.select(
            user=pl.nth(is_item_column.index(False)),
            item=pl.nth(is_item_column.index(True)),
            rating=pl.nth(2).cast(pl.Float64),
            timestamp=pl.nth(3).cast(pl.Int64) // (1000 if is_2023 else 1),
        ).drop_nulls(["user", "item"])
    except OSError as error:
        raise KinrecError(f"Cannot read {path}: {error.strerror or error}.") from error
    except pl.exceptions.PolarsError as error:
        raise KinrecError(f"Cannot read {path} as Amazon ratings: {str(error).splitlines()[0]}") from error
