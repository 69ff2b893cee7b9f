"""kinrec recommend, similar, friends and explain. Without --out, a terminal gets a table and a pipe gets CSV."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from typer import Option

import kinrec
from kinrec.cli import options
from kinrec.cli.option_groups import OptionGroup
from kinrec.cli.options import combine_ids, find_paths, parse_optional_tables
from kinrec.cli.terminal import print_message, print_table
from kinrec.utils.errors import KinrecError
from kinrec.utils.files import check_new_directory, check_writable

if TYPE_CHECKING:
    import polars as pl

    from kinrec.api.queries.batches import ResultBatches
    from kinrec.data.read_options import ParseOptions

TERMINAL_PAGE_ROWS = 1000


def parse_user_fields(
    user: options.User = None,
    users: options.Users = None,
    history: options.History = None,
    links: options.NewLinks = None,
) -> dict[str, Any]:
    return {"users": combine_ids(user, users, "--user"), "history": parse_optional_tables(history), "links": links}


def parse_list_fields(
    k: options.K = 10, only: options.Only = None, exclude: options.Exclude = None, threads: options.Threads = None
) -> dict[str, Any]:
    return {"k": k, "only": only, "exclude": exclude, "threads": threads}


def parse_rule_fields(
    where: Annotated[
        str | None, Option(metavar="EXPRESSION", help="List only the items that meet this SQL condition.")
    ] = None,
    max_per: Annotated[
        list[str] | None, Option(metavar="COLUMN=N", help="List at most N items with one value of an attribute.")
    ] = None,
    diversity: Annotated[float, Option(metavar="0..1", help="Demote items that resemble earlier ones.")] = 0,
    boost: Annotated[
        list[str] | None,
        Option(metavar="EXPRESSION=FACTOR", help="Multiply the relevance of the items that meet a SQL condition."),
    ] = None,
    offset: Annotated[int, Option(metavar="N", help="Skip the first N items of each list.")] = 0,
) -> dict[str, Any]:
    return {"where": where, "max_per": max_per, "diversity": diversity, "boost": boost, "offset": offset}


def parse_history_fields(
    basket: Annotated[
        options.TableLocation | None,
        options.build_table_option("The latest items of the users, or of an anonymous user."),
    ] = None,
    keep_seen: Annotated[bool, Option("--keep-seen", help="Also list items from the user's history.")] = False,
    seen_only: Annotated[bool, Option("--seen-only", help="List only items from the user's history.")] = False,
    seen_event: Annotated[
        list[str] | None, Option(metavar="NAME", help="An event type that makes an item seen.  [default: as fitted]")
    ] = None,
) -> dict[str, Any]:
    return {"basket": basket, "keep_seen": keep_seen, "seen_only": seen_only, "seen_event": seen_event or None}


#: Groups of the fields of `QueryRequest`.
UserFields: TypeAlias = Annotated[dict[str, Any], OptionGroup(parse_user_fields)]
ListFields: TypeAlias = Annotated[dict[str, Any], OptionGroup(parse_list_fields)]
RuleFields: TypeAlias = Annotated[dict[str, Any], OptionGroup(parse_rule_fields)]
HistoryFields: TypeAlias = Annotated[dict[str, Any], OptionGroup(parse_history_fields)]


def recommend(
    *,
    model: options.ModelFile,
    user_fields: UserFields,
    anonymous: Annotated[bool, Option("--anonymous", help="One list for a user without an id.")] = False,
    history_fields: HistoryFields,
    domain: options.Domain = None,
    list_fields: ListFields,
    rule_fields: RuleFields,
    titles: options.Titles = None,
    out: options.Out = None,
    parse_options: options.ParseGroup,
    cluster: options.Cluster = None,
) -> None:
    """List the top items for some users, or for every user.

    Example: kinrec recommend shop.kinrec --user ana --where "price < 500" --max-per brand=2
    """
    fields = {**user_fields, **history_fields, **list_fields, **rule_fields, "parse_options": parse_options}
    request = kinrec.QueryRequest(anonymous=anonymous, domain=domain, cluster=cluster, **fields)
    _write_results(_execute_request(request, model, titles, out), out)


def similar(
    *,
    model: options.ModelFile,
    item: Annotated[list[str] | None, Option(metavar="ID", help="Repeat for several.  [default: every item]")] = None,
    kind: Annotated[
        Literal["similar", "together"], Option(help="Substitutes, or complements from orders and sessions.")
    ] = "similar",
    domain: Annotated[str | None, Option(metavar="NAME", help="The item's domain, if its id is in several.")] = None,
    to: Annotated[str | None, Option(metavar="NAME", help="The domain to list.  [default: the item's own]")] = None,
    list_fields: ListFields,
    rule_fields: RuleFields,
    titles: options.Titles = None,
    out: options.Out = None,
    parse_options: options.TextGroup,
) -> None:
    """List an item's nearest neighbors, in its own domain or another.

    Example: kinrec similar shop.kinrec --item Dune --domain movies --to books
    """
    items = combine_ids(item, None, "--item")
    request = kinrec.QueryRequest(
        "similar",
        items=items,
        domain=domain,
        to=to,
        kind=kind,
        parse_options=parse_options,
        **list_fields,
        **rule_fields,
    )
    _write_results(_execute_request(request, model, titles, out), out)


def friends(
    *,
    model: options.ModelFile,
    user_fields: UserFields,
    list_fields: ListFields,
    out: options.Out = None,
    parse_options: options.ParseGroup,
) -> None:
    """List users to follow, for some users or for every user.

    Example: kinrec friends shop.kinrec --user ana
    """
    request = kinrec.QueryRequest("friends", parse_options=parse_options, **user_fields, **list_fields)
    _write_results(_execute_request(request, model, None, out), out)


def explain(
    *,
    model: options.ModelFile,
    user_fields: UserFields,
    item: Annotated[list[str] | None, Option(metavar="ID", help="Repeat for several.  [default: the top k]")] = None,
    domain: options.Domain = None,
    list_fields: ListFields,
    history_fields: HistoryFields,
    rule_fields: RuleFields,
    reasons: Annotated[int, Option(metavar="N", help="The maximum number of reasons for an item.")] = 3,
    titles: options.Titles = None,
    out: options.Out = None,
    parse_options: options.ParseGroup,
) -> None:
    """Show which of a user's items and links contribute most to a recommendation.

    Example: kinrec explain shop.kinrec --user ana --item Dune --domain books
    """
    if not user_fields["users"] and not history_fields["basket"]:
        raise KinrecError("explain needs --user ID, --users FILE or --basket FILE.")
    fields = {**user_fields, **history_fields, **list_fields, **rule_fields, "parse_options": parse_options}
    items = combine_ids(item, None, "--item")
    request = kinrec.QueryRequest("explain", items=items, domain=domain, reasons=reasons, **fields)
    result = _execute_request(request, model, titles, out).collect()
    if result.is_empty():
        print_message("There are no reasons: no interaction or link of the user raises these scores.")
    _write_results([result], out)


def open_recommender(
    model: Path, titles: list[str] | None, parse_options: "ParseOptions", memory_map: bool = False
) -> "kinrec.Recommender":
    recommender, title_tables = kinrec.open(model, memory_map), parse_optional_tables(titles)
    return recommender.with_titles(title_tables, **parse_options) if title_tables else recommender


def _execute_request(
    request: "kinrec.QueryRequest", model: Path, titles: list[str] | None, output_path: Path | None
) -> "ResultBatches":
    """Validate `output_path` before any work, then open `model` and execute `request`."""
    if output_path and not output_path.suffix:
        check_new_directory(output_path)
    elif output_path:
        check_writable(output_path, find_paths([model, parse_optional_tables(titles), vars(request)]))
    # A query for all users or a table of them copies the file, which could be overwritten while the query runs.
    # On a cluster that is detected.
    subjects = request.items if request.verb == "similar" else request.users
    is_short = request.is_anonymous or (isinstance(subjects, list) and all(isinstance(id_, str) for id_ in subjects))
    memory_map = is_short or request.cluster is not None
    return open_recommender(model, titles, request.parse_options or {}, memory_map).execute(request)


def _write_results(batches: Iterable["pl.DataFrame"], output_path: Path | None) -> None:
    from kinrec.api.queries.batches import ResultBatches
    from kinrec.data.output import write_batches, write_csv

    if output_path and isinstance(batches, ResultBatches):
        batches.write(output_path)
    elif output_path:
        write_batches(batches, output_path)
    elif sys.stdout.isatty():
        for batch in batches:
            for page in batch.iter_slices(TERMINAL_PAGE_ROWS):
                print_table(page.columns, page.rows())
    else:
        write_csv(batches, sys.stdout.buffer)
