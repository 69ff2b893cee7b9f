"""The options that several commands share, and the parsing of their values."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import typer

from kinrec.cli.option_groups import OptionGroup
from kinrec.utils.database_sources import DatabaseSource
from kinrec.utils.errors import KinrecError
from kinrec.utils.paths import expand_path, list_files

if TYPE_CHECKING:
    from kinrec.data.read_options import LoadOptions, ParseOptions


#: A `Path` or a `DatabaseSource`.
TableLocation: TypeAlias = os.PathLike[str]


def parse_table(text: str) -> TableLocation:
    return DatabaseSource.parse(text) or expand_path(text)


def build_table_option(help_text: str) -> Any:
    """Build an option of the type `TableLocation`. As a `Path`, a URL or a query would lose some of its slashes."""
    return typer.Option(metavar="TABLE", parser=parse_table, help=help_text)


def _limit_polars_threads(threads: int | None) -> int | None:
    if threads:  # Polars reads this once, when it is imported.
        os.environ["POLARS_MAX_THREADS"] = str(min(threads, os.cpu_count() or 1))
    return threads


Threads: TypeAlias = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", callback=_limit_polars_threads, help="CPU threads to use.  [default: all]"),
]
Tables: TypeAlias = Annotated[
    list[str],
    typer.Argument(
        metavar="TABLE...",
        help="Interactions: PATH, DATABASE#TABLE or 'DATABASE#SELECT ...'. NAME= before it names a domain.",
    ),
]
Links: TypeAlias = Annotated[TableLocation | None, build_table_option("The social graph: source follows target.")]
Columns: TypeAlias = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="ROLE=NAME", help="Assign a role to a column, by name or number: user=kunde."),
]
Dates: TypeAlias = Annotated[
    Literal["day-first", "month-first", "year-first"] | None, typer.Option(help="How to read a date like 01/02/24.")
]
Decimal: TypeAlias = Annotated[Literal["point", "comma"] | None, typer.Option(help="How to read a number like 1,500.")]
Encoding: TypeAlias = Annotated[
    str | None, typer.Option(metavar="NAME", help="The encoding of text tables, such as cp1252.  [default: detected]")
]
Separator: TypeAlias = Annotated[
    str | None, typer.Option(metavar="TEXT", help="The field separator, or tab or space.  [default: detected]")
]
MinRating: TypeAlias = Annotated[
    float | None, typer.Option(metavar="N", help="The lowest positive rating.  [default: inferred from the scale]")
]
Undirected: TypeAlias = Annotated[bool, typer.Option("--undirected", help="Add the reverse of each link.")]
Settings: TypeAlias = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a hyperparameter of the model.")
]
ModelFile: TypeAlias = Annotated[Path, typer.Argument(metavar="MODEL", help="A file that `kinrec fit` wrote.")]
User: TypeAlias = Annotated[list[str] | None, typer.Option(metavar="ID", help="Repeat for several.")]
Users: TypeAlias = Annotated[TableLocation | None, build_table_option("A table with a user column.")]
Domain: TypeAlias = Annotated[str | None, typer.Option(metavar="NAME", help="[default: every domain]")]
K: TypeAlias = Annotated[int, typer.Option("-k", "--k", metavar="N", help="The maximum length of a list.")]
Out: TypeAlias = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write .csv, .tsv, .parquet or .jsonl; or a directory of Parquet.")
]
History: TypeAlias = Annotated[
    list[str] | None, typer.Option(metavar="TABLE", help="Interactions that the model lacks: PATH or NAME=PATH.")
]
NewLinks: TypeAlias = Annotated[TableLocation | None, build_table_option("Links that the model lacks.")]
Only: TypeAlias = Annotated[TableLocation | None, build_table_option("List only the ids in this table.")]
Exclude: TypeAlias = Annotated[TableLocation | None, build_table_option("Never list the ids in this table.")]
Titles: TypeAlias = Annotated[
    list[str] | None,
    typer.Option("--items", metavar="TABLE", help="Add titles from a table of item, title: PATH or NAME=PATH."),
]
ItemAttributes: TypeAlias = Annotated[
    list[str] | None, typer.Option(metavar="TABLE", help="Item attributes: PATH, or NAME=PATH for a domain.")
]
UserFeatures: TypeAlias = Annotated[TableLocation | None, build_table_option("User attributes.")]
AttributeKinds: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN=KIND", help="Override the kind that `check` shows for an attribute, or ignore it."),
]
EventWeights: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=WEIGHT", help="An event type to predict, and its weight.  [default: all positive ones]"),
]
SeenEvents: TypeAlias = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="An event type that hides its item.  [default: all]")
]
Cluster: TypeAlias = Annotated[
    str | None, typer.Option(metavar="local|ADDRESS", help="Distribute over Ray; --threads is then per task.")
]
Device: TypeAlias = Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="Where networks are trained.")]
Force: TypeAlias = Annotated[
    bool, typer.Option("--force", help="Replace a model of the same users that has over twice the events.")
]


def parse_key_values(arguments: list[str] | None, expected_form: str) -> dict[str, str]:
    """Parse the KEY=VALUE arguments of an option. The last value of a key wins."""
    parsed = {}
    for argument in arguments or ():
        key, equals, value = argument.partition("=")
        if not key or not equals:
            raise KinrecError(f"Expected {expected_form}, not {argument!r}.")
        parsed[key.strip()] = value.strip()
    return parsed


def parse_text_options(
    column: Columns = None, encoding: Encoding = None, separator: Separator = None
) -> "ParseOptions":
    return {"columns": parse_key_values(column, "--column ROLE=NAME"), "encoding": encoding, "separator": separator}


#: For tables of ids or titles, which have no dates or numbers.
TextGroup: TypeAlias = Annotated["ParseOptions", OptionGroup(parse_text_options)]


def parse_format_options(text_options: TextGroup, dates: Dates = None, decimal: Decimal = None) -> "ParseOptions":
    return {**text_options, "dates": dates, "decimal": decimal}


ParseGroup: TypeAlias = Annotated["ParseOptions", OptionGroup(parse_format_options)]


def parse_load_options(
    *,
    items: ItemAttributes = None,
    user_features: UserFeatures = None,
    attribute: AttributeKinds = None,
    event: EventWeights = None,
    seen_event: SeenEvents = None,
    parse_options: ParseGroup,
    min_rating: MinRating = None,
    undirected: Undirected = False,
) -> "LoadOptions":
    return {
        **parse_options,
        "min_rating": min_rating,
        "undirected": undirected,
        "items": parse_optional_tables(items),
        "user_features": user_features,
        "attribute": parse_key_values(attribute, "--attribute COLUMN=KIND"),
        "event": _parse_event_weights(event),
        "seen_event": seen_event,
    }


def _parse_event_weights(arguments: list[str] | None) -> dict[str, float]:
    weights = {}
    for name, text in parse_key_values(arguments, "--event NAME=WEIGHT").items():
        try:
            weights[name] = float(text)
        except ValueError:
            raise KinrecError(f"The weight in --event {name}={text} must be a number, such as 1 or 0.3.") from None
    return weights


#: The keyword arguments of `kinrec.load`.
LoadGroup: TypeAlias = Annotated["LoadOptions", OptionGroup(parse_load_options)]


def combine_ids(
    ids: list[str] | None, table: TableLocation | None, option_name: str
) -> list[str | TableLocation] | None:
    """Return the ids of a repeated option and a table of ids as one selection, or None if there are neither."""
    if ids and not all(map(str.strip, ids)):
        raise KinrecError(f"{option_name} needs an id, but is empty.")
    return [*(ids or ()), *filter(None, [table])] or None


def split_name(argument: str) -> tuple[str | None, str]:
    """Split TABLE or NAME=TABLE. An "=" in a URL, a query or an existing path, such as a partition, splits nothing."""
    source = DatabaseSource.parse(argument)
    location = str(source.database) if source else argument
    name, equals, path = location.partition("=")
    is_in_password = ":" in name and "@" in path
    if not equals or not name or {"/", os.sep} & set(name) or is_in_password or list_files(expand_path(location)):
        return None, argument
    if not path:
        raise KinrecError(f"Expected PATH or NAME=PATH, not {argument!r}.")
    return name, argument.partition("=")[2]


def parse_named_path(argument: str) -> tuple[str | None, Path]:
    name, path = split_name(argument)
    return name, expand_path(path)


def parse_tables(arguments: list[str]) -> list[TableLocation | dict[str, TableLocation]]:
    """Convert TABLE arguments to the form that `kinrec.load` takes."""
    tables = ((name, parse_table(table)) for name, table in map(split_name, arguments))
    return [{name: table} if name else table for name, table in tables]


def parse_optional_tables(arguments: list[str] | None) -> list[TableLocation | dict[str, TableLocation]] | None:
    return parse_tables(arguments) if arguments else None


def find_paths(value: object) -> Iterator[Path]:
    """Yield every path in a parsed argument, or in nested lists and mappings of them."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, DatabaseSource):
        yield from find_paths(value.database)
    elif isinstance(value, list | Mapping):
        for element in value.values() if isinstance(value, Mapping) else value:
            yield from find_paths(element)


def list_input_paths(*table_arguments: list[str] | None, links: TableLocation | None) -> list[Path]:
    """Return the paths of unparsed TABLE arguments and `links`."""
    return list(find_paths([*map(parse_optional_tables, table_arguments), links]))
