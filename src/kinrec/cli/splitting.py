"""The split options that `compare` and `tune` share, so that both build the same split."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from typer import Option

import kinrec
from kinrec.cli.option_groups import OptionGroup
from kinrec.cli.options import TableLocation, parse_optional_tables, parse_tables
from kinrec.utils.errors import KinrecError

if TYPE_CHECKING:
    from kinrec.data.read_options import LoadOptions

Task: TypeAlias = Annotated[
    Literal["novel", "repeat", "next", "cold"] | None,
    Option(help="Predict items new to the user, all items, the next item, or new items.  [default: novel]"),
]
ValidationTables: TypeAlias = Annotated[
    list[str] | None, Option(metavar="TABLE", help="A predefined validation set. TABLE... is then the training set.")
]


def parse_split_options(
    method: Annotated[
        Literal["time", "random", "leave-one-out", "cold-users"] | None,
        Option("--split", help="The split strategy.  [default: time if the tables have times, else random]"),
    ] = None,
    cutoff: Annotated[
        str | None, Option(metavar="DATE", help="The start of the test period.  [default: from --horizon]")
    ] = None,
    horizon: Annotated[
        str | None,
        Option(metavar="DURATION", help="The length of the test period, such as 14d.  [default: 10% of the events]"),
    ] = None,
    windows: Annotated[
        int | None, Option(metavar="N", help="Test on that period and the N - 1 before it, with a fit for each.")
    ] = None,
    split_seed: Annotated[
        int | None, Option(metavar="N", help="The seed of a split that is not by time.  [default: 0]")
    ] = None,
) -> dict[str, Any]:
    return {"method": method, "seed": split_seed, "cutoff": cutoff, "horizon": horizon, "windows": windows}


#: The keyword arguments of `Split.of`, except `task`.
SplitGroup: TypeAlias = Annotated[dict[str, Any], OptionGroup(parse_split_options)]


def split_tables(
    tables: list[str],
    valid: list[str] | None,
    test: list[str] | None,
    links: TableLocation | None,
    load_options: "LoadOptions",
    split_options: dict[str, Any],
    task: str | None,
) -> "kinrec.Split":
    """Return the predefined split if `valid` or `test` is specified, and otherwise split `tables`."""
    if not (valid or test):
        return kinrec.Split.of(kinrec.load(parse_tables(tables), links, **load_options), task=task, **split_options)
    for name, value in split_options.items():
        if value is not None and name != "seed":
            option = "split" if name == "method" else name
            raise KinrecError(f"Specify either --{option}, or predefined partitions with --valid and --test.")
    valid_tables, test_tables = parse_optional_tables(valid), parse_optional_tables(test)
    return kinrec.Split.given(parse_tables(tables), valid_tables, test_tables, links, task=task, **load_options)
