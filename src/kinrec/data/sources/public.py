"""Public research data as tables. None of it ships with kinrec."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Any
from zipfile import ZipFile

import polars as pl
from scipy.io import loadmat

from kinrec.data.readers.columns import is_same_name
from kinrec.data.sources.downloads import download_file
from kinrec.utils.errors import KinrecError, build_unknown_name_error
from kinrec.utils.forks import check_fork_safety
from kinrec.utils.keywords import reject_unknown_keywords

NO_TERMS = "Published for research; no licence is stated."
#: Above this id, the trust file numbers users one lower than the rating file. It is inferred, and may be a few ids off.
EPINIONS_LAST_ALIGNED_ID = 2798
RATING_COLUMNS = ["user", "item", "rating"]
LINK_COLUMNS = ["source", "target"]


@dataclass(frozen=True)
class PublicTables:
    """The result of `kinrec.fetch`. `interactions` and `links` are inputs of `kinrec.load`; `items` has titles."""

    interactions: pl.DataFrame
    links: pl.DataFrame | None = None
    items: pl.DataFrame | None = None


@dataclass(frozen=True)
class PublicDataset:
    content: str
    credit: str
    terms: str
    read: Callable[[], PublicTables]


@reject_unknown_keywords
def fetch(name: str, categories: Sequence[str] | bool = False) -> PublicTables:
    """Download a public data set, or take it from the cache.

    Args:
        name: ciao, epinions, lastfm, filmtrust or douban.
        categories: For ciao and epinions: the categories to keep, each as a domain; or True for all of them.
    """
    check_fork_safety()
    if name not in PUBLIC_DATASETS:
        raise build_unknown_name_error("public data set", name, PUBLIC_DATASETS)
    tables = PUBLIC_DATASETS[name].read()
    if not categories:
        return replace(tables, interactions=tables.interactions.drop("category", strict=False))
    if "category" not in tables.interactions.columns:
        raise KinrecError(f"{name} has no categories. Only ciao and epinions do.")
    rows = tables.interactions.rename({"category": "domain"})
    if categories is not True:
        available = rows["domain"].unique().sort().to_list()
        requested = [categories] if isinstance(categories, str) else categories
        rows = rows.filter(pl.col("domain").is_in([_find_category(text, available) for text in requested]))
    return replace(tables, interactions=rows)


def _find_category(text: str, available: list[str]) -> str:
    for name in available:
        if is_same_name(text, name):
            return name
    raise build_unknown_name_error("category", text, available)


def _read_matlab(file: Any, variable: str, columns: list[str]) -> pl.DataFrame:
    return pl.DataFrame(loadmat(file)[variable], schema=dict.fromkeys(columns, pl.Int64), orient="row")


def _read_text_table(name: str, separator: str, columns: list[str], has_header: bool = False) -> pl.DataFrame:
    text = download_file(name).read_bytes()
    table = pl.read_csv(text, separator=separator, has_header=has_header, quote_char=None, infer_schema_length=None)
    return table.select(pl.nth(index).alias(column) for index, column in enumerate(columns))


def _add_category_names(rows: pl.DataFrame, catalog_file: str) -> pl.DataFrame:
    # The file has lost the accent of "Café".
    lines = download_file(catalog_file).read_text("ascii").replace("Caf?", "Café").lower().splitlines()
    names = {int(number): name.strip() for number, _, name in (line.partition(" ") for line in lines if line.strip())}
    return rows.with_columns(pl.col("category").replace_strict(names))


def _read_ciao() -> PublicTables:
    columns = ["user", "item", "category", "rating", "helpfulness", "timestamp"]
    rows = _read_matlab(download_file("ciao/rating_with_timestamp.mat"), "rating", columns).drop("helpfulness")
    links = _read_matlab(download_file("ciao/trustnetwork.mat"), "trustnetwork", LINK_COLUMNS)
    return PublicTables(_add_category_names(rows, "ciao/catalog_ciao.txt"), links)


def _read_epinions() -> PublicTables:
    with ZipFile(download_file("epinions/epinions.zip")) as archive:
        rows = _read_matlab(
            BytesIO(archive.read("epinions/rating.mat")), "rating", ["user", "item", "category", "rating"]
        )
        links = _read_matlab(BytesIO(archive.read("epinions/trustnetwork.mat")), "trustnetwork", LINK_COLUMNS)
    corrected = links.select(pl.col(LINK_COLUMNS) + (pl.col(LINK_COLUMNS) > EPINIONS_LAST_ALIGNED_ID).cast(pl.Int64))
    return PublicTables(_add_category_names(rows, "epinions/catalog_epinion.txt"), corrected)


def _read_lastfm() -> PublicTables:
    return PublicTables(
        _read_text_table("lastfm/user_artists.dat", "\t", ["user", "item", "weight"], has_header=True),
        _read_text_table("lastfm/user_friends.dat", "\t", LINK_COLUMNS, has_header=True),
        _read_text_table("lastfm/artists.dat", "\t", ["item", "title"], has_header=True),
    )


def _read_filmtrust() -> PublicTables:
    return PublicTables(
        _read_text_table("filmtrust/ratings.txt", " ", RATING_COLUMNS),
        _read_text_table("filmtrust/trust.txt", " ", LINK_COLUMNS),
    )


def _read_douban() -> PublicTables:
    files = {"books": "douban/book_ratings.dat", "music": "douban/music_ratings.dat"}
    return PublicTables(
        pl.concat(
            _read_text_table(file, "\t", RATING_COLUMNS).with_columns(domain=pl.lit(name))
            for name, file in files.items()
        )
    )


MTRUST = 'Tang, Gao and Liu, "mTrust: Discerning Multi-Faceted Trust in a Connected World", WSDM 2012'
PUBLIC_DATASETS = {
    "ciao": PublicDataset("Product ratings with times and categories, and trust links", MTRUST, NO_TERMS, _read_ciao),
    "epinions": PublicDataset(
        "Product ratings with categories, and trust links with corrected ids", MTRUST, NO_TERMS, _read_epinions
    ),
    "lastfm": PublicDataset(
        "Play counts of artists, their names, and friends",
        "Cantador, Brusilovsky and Kuflik, HetRec 2011; data from Last.fm (https://www.last.fm)",
        "Non-commercial use only.",
        _read_lastfm,
    ),
    "filmtrust": PublicDataset(
        "Film ratings and trust links",
        'Guo, Zhang and Yorke-Smith, "A Novel Bayesian Similarity Measure for Recommender Systems", IJCAI 2013',
        NO_TERMS,
        _read_filmtrust,
    ),
    "douban": PublicDataset(
        "Ratings of books and of music by the same users",
        'Zhu, Wang, Chen, Liu and Zheng, "A Graphical and Attentional Framework for Dual-Target Cross-Domain '
        'Recommendation", IJCAI 2020',
        NO_TERMS,
        _read_douban,
    ),
}
