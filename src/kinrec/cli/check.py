"""kinrec check"""

from typing import Annotated

import typer

import kinrec
from kinrec.cli import options
from kinrec.cli.terminal import escape_control_codes


def check(
    *,
    tables: options.Tables,
    links: options.Links = None,
    load_options: options.LoadGroup,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with status 1 on a warning or an error.")] = False,
) -> None:
    """Show how tables are parsed, and report problems in the data.

    Example: kinrec check books=books.csv movies=movies.xlsx --links follows.csv
    """
    checkup = kinrec.check(options.parse_tables(tables), links, **load_options)
    print(escape_control_codes(str(checkup)))
    if strict and checkup.serious:
        raise typer.Exit(1)
