"""kinrec serve"""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

import kinrec
from kinrec.cli import options
from kinrec.cli.interrupts import restore_signal_handlers
from kinrec.cli.options import parse_optional_tables


def serve(
    model: options.ModelFile,
    host: Annotated[
        str | None, Option(metavar="ADDRESS", help="Any but loopback requires KINREC_TOKEN.  [default: 127.0.0.1]")
    ] = None,
    port: Annotated[int | None, Option(metavar="N", help="[default: 8000]")] = None,
    workers: Annotated[
        int | None,
        Option(min=1, max=256, metavar="N", envvar="WEB_CONCURRENCY", help="Processes, by default 1."),
    ] = None,
    store: Annotated[
        str | None, Option(metavar="URL", help="PostgreSQL or a SQLite file, for events.  [default: MODEL.store]")
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings.")] = None,
    update_interval: Annotated[
        float | None, Option(metavar="SECONDS", help="How often stored events update the model.  [default: 60]")
    ] = None,
    stale_timeout: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Exit if a changed model file cannot be loaded for this long.  [default: 60]"),
    ] = None,
    log_requests: Annotated[bool | None, Option(help="Log a line of JSON for each request.  [default: on]")] = None,
    titles: options.Titles = None,
    *,
    parse_options: options.TextGroup,
) -> None:
    """Serve a model over HTTP, with a page to browse it at /.

    The model file is reloaded when it changes. If KINREC_TOKEN is set, requests must send it as a bearer token. An
    option overrides its environment variable, such as KINREC_STORE, which overrides the config file.

    Example: kinrec serve shop.kinrec --items books=titles.csv --port 8000
    """
    restore_signal_handlers()
    logging.getLogger("kinrec").handlers.clear()  # The server installs its JSON handler in their place.
    kinrec.serve(
        model,
        host,
        port,
        config=config,
        workers=workers,
        store=store,
        update_interval=update_interval,
        stale_timeout=stale_timeout,
        log_requests=log_requests,
        titles=parse_optional_tables(titles),
        columns=parse_options["columns"] or None,
        encoding=parse_options.get("encoding"),
        separator=parse_options.get("separator"),
    )
