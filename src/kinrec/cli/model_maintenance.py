"""kinrec update, rollback, export and info"""

import json
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import kinrec
from kinrec.cli import options
from kinrec.cli.options import combine_ids, find_paths, parse_optional_tables
from kinrec.cli.queries import open_recommender
from kinrec.cli.terminal import escape_control_codes, print_message
from kinrec.utils.errors import KinrecError
from kinrec.utils.files import check_writable


def update(
    *,
    model: options.ModelFile,
    tables: Annotated[list[str] | None, Argument(metavar="[TABLE]...", help="New events: PATH or NAME=PATH.")] = None,
    links: options.NewLinks = None,
    items: options.ItemAttributes = None,
    user_features: options.UserFeatures = None,
    where: Annotated[str | None, Option(metavar="EXPRESSION", help="Replace the standing rule; '' removes it.")] = None,
    forget: Annotated[list[str] | None, Option(metavar="USER", help="Remove a user. Repeat for several.")] = None,
    forget_users: Annotated[
        options.TableLocation | None, options.build_table_option("Remove the users in this table.")
    ] = None,
    forget_item: Annotated[list[str] | None, Option(metavar="ID", help="Remove an item. Repeat for several.")] = None,
    domain: Annotated[str | None, Option(metavar="NAME", help="The domain of --forget-item.")] = None,
    out: Annotated[Path | None, Option(metavar="MODEL", help="The file to write.  [default: MODEL itself]")] = None,
    force: options.Force = False,
    parse_options: options.ParseGroup,
    threads: options.Threads = None,
) -> None:
    """Add events, links and attributes to a model, or forget users and items.

    Concurrent updates of one file run one after another, and all apply.

    Example: kinrec update shop.kinrec books=today.csv --links new-follows.csv --forget ana
    """
    from kinrec.api.summary import format_update_counts

    start_time, output_path, new_tables = time.perf_counter(), out or model, parse_optional_tables(tables)
    forgotten_users = combine_ids(forget, forget_users, "--forget")
    item_tables, item_ids = parse_optional_tables(items), combine_ids(forget_item, None, "--forget-item")
    if domain and not item_ids:
        raise KinrecError("--domain applies to --forget-item. Name the domain of a table with NAME=PATH.")
    check_writable(output_path, find_paths([new_tables, links, item_tables, user_features, forget_users]))
    with kinrec.lock(output_path):
        updated = kinrec.open(model).update(
            new_tables,
            links,
            items=item_tables,
            user_features=user_features,
            forget=forgotten_users,
            forget_item=item_ids and [{"item": item, "domain": domain} for item in item_ids],
            where=where,
            threads=threads,
            **parse_options,
        )
        updated.save(output_path, force=force)
    print_message(format_update_counts(updated.training.updates[-1], "\n"))
    print_message(f"Saved {output_path} after {time.perf_counter() - start_time:.1f} s.")


def rollback(model: options.ModelFile) -> None:
    """Restore the model that the last fit or update replaced. Forgotten users and items stay forgotten.

    A running server adds its stored events to it. A second rollback undoes the first.

    Example: kinrec rollback shop.kinrec
    """
    model_id = kinrec.rollback(model)
    print_message(escape_control_codes(f"{model} is now the model {model_id}. Run this again to undo the rollback."))


def export(
    *,
    model: options.ModelFile,
    out: Annotated[Path, Option(metavar="DIRECTORY", help="Where to write users.parquet and items.parquet.")],
    domain: options.Domain = None,
    all_embeddings: Annotated[
        bool, Option("--all-embeddings", help="Instead, write each table and code kept by --set keep_embeddings=true.")
    ] = False,
    titles: options.Titles = None,
    parse_options: options.TextGroup,
) -> None:
    """Write a factor model's user and item embeddings, for an inner-product index.

    Example: kinrec export shop.kinrec --domain books --out vectors
    """
    for path in out / "users.parquet", out / "items.parquet":
        if path.exists():
            check_writable(path, find_paths([model, parse_optional_tables(titles)]))
    paths = open_recommender(model, titles, parse_options).export(out, domain, all_embeddings=all_embeddings)
    print_message(f"Wrote {', '.join(map(str, paths[:-1]))}{' and ' * (len(paths) > 1)}{paths[-1]}.")


def info(model: options.ModelFile, as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> None:
    """Show a model file's contents and training record.

    Example: kinrec info shop.kinrec
    """
    from kinrec.api.summary import format_model_info

    recommender = kinrec.open(model)
    if as_json:
        print(json.dumps(recommender.info(), indent=2))
    else:
        print(escape_control_codes(f"{recommender.summary()}\n{format_model_info(recommender.info())}"))
