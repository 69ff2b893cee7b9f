"""kinrec data"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer
from typer import Argument, Option

import kinrec
from kinrec.cli.options import parse_named_path
from kinrec.cli.terminal import print_message
from kinrec.utils.errors import KinrecError
from kinrec.utils.files import check_new_directory, make_directory, write_text

if TYPE_CHECKING:
    import polars as pl

Out: TypeAlias = Annotated[Path, Option(metavar="DIRECTORY", help="A new directory for the tables.")]

data = typer.Typer(name="data")


@data.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context) -> None:
    """List and fetch public datasets, or prepare Amazon ratings.

    Example: kinrec data fetch lastfm --out lastfm
    """
    if context.invoked_subcommand is None:
        list_datasets()


@data.command("list")
def list_datasets() -> None:
    """List the datasets, with their terms and credit.

    Example: kinrec data list
    """
    from kinrec.data.sources.public import PUBLIC_DATASETS

    for name, dataset in PUBLIC_DATASETS.items():
        print(f"{name}: {dataset.content}.\n  Terms: {dataset.terms}\n  Credit: {dataset.credit}.")


@data.command()
def fetch(
    name: Annotated[str, Argument(help="See `kinrec data list`.")],
    out: Out,
    category: Annotated[
        list[str] | None, Option(metavar="NAME", help="Keep this category, as a domain. Repeat for several.")
    ] = None,
    by_category: Annotated[bool, Option("--by-category", help="Make every category a domain.")] = False,
) -> None:
    """Download a dataset, check it, and write it as Parquet.

    Example: kinrec data fetch epinions --category books --category movies --out epinions
    """
    from kinrec.data.sources.public import PUBLIC_DATASETS

    check_new_directory(out)
    tables = kinrec.fetch(name, category or by_category)
    _write_dataset(vars(tables), out, f"Terms: {PUBLIC_DATASETS[name].terms}\nCredit: {PUBLIC_DATASETS[name].credit}.")


@data.command()
def amazon(
    files: Annotated[list[str], Argument(metavar="NAME=FILE...", help="Ratings-only CSV files, one for each domain.")],
    out: Out,
    min_user_rows: Annotated[int, Option(min=1, metavar="N", help="The minimum per user and domain.")] = 5,
    min_item_rows: Annotated[int, Option(min=1, metavar="N", help="The minimum per item.")] = 5,
    shared_users: Annotated[bool, Option(help="Keep only users who are in every domain.")] = True,
) -> None:
    """Prepare Amazon ratings files that you have downloaded.

    Example: kinrec data amazon movies=Movies_and_TV.csv music=CDs_and_Vinyl.csv --out amazon-movie-music
    """
    from kinrec.data.sources.amazon import CREDIT, read_amazon
    from kinrec.data.sources.k_core import filter_k_core

    check_new_directory(out)
    domains = {name or path.name.partition(".")[0]: path for name, path in map(parse_named_path, files)}
    if len(domains) < len(files):
        raise KinrecError("Two files have the same domain name. Name each, as in movies=FILE.")
    rows = read_amazon(domains)
    k_core = filter_k_core(rows, min_user_rows, min_item_rows, shared_users)
    print_message(f"The filters keep {len(k_core):,} of {len(rows):,} pairs, and {k_core['user'].n_unique():,} users.")
    _write_dataset({"interactions": k_core}, out, f"Credit: {CREDIT}")


def _write_dataset(tables: Mapping[str, "pl.DataFrame | None"], directory: Path, credit: str) -> None:
    from kinrec.data.output import write_tables

    paths = write_tables(tables, make_directory(directory))
    write_text(directory / "SOURCE.txt", credit + "\n")
    print_message(f"Wrote {', '.join(map(str, paths))}.\n{credit}")
