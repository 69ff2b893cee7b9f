"""The `kinrec` command: parse, call, print. Commands import what they need when they run, so that help is instant."""

import atexit
import gc
import io
import logging
import sys
from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from typing import Annotated, Any

import typer

from kinrec.api.plugins import PLUGINS_VARIABLE, add_plugins, import_plugins
from kinrec.cli.check import check
from kinrec.cli.compare import compare
from kinrec.cli.data import data
from kinrec.cli.demo import demo
from kinrec.cli.fit import fit
from kinrec.cli.interrupts import handle_termination_signals
from kinrec.cli.model_maintenance import export, info, rollback, update
from kinrec.cli.models import models
from kinrec.cli.option_groups import expand_option_groups
from kinrec.cli.queries import explain, friends, recommend, similar
from kinrec.cli.reproduce import reproduce
from kinrec.cli.serve import serve
from kinrec.cli.terminal import ConsoleLogHandler, RedactingGroup, print_message
from kinrec.cli.tune import tune
from kinrec.utils.errors import KinrecError

USER_ERROR_STATUS = 2
#: Allocations between garbage collections. At Python's default, collections take a quarter of a short command's time.
GC_THRESHOLD = 50_000

app = typer.Typer(
    cls=RedactingGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _register_command(command: Callable[..., None]) -> None:
    expanded_command = expand_option_groups(command)

    @wraps(expanded_command)
    def run_command(**arguments: Any) -> None:
        import_plugins()  # Only after parsing, because --threads must take effect before a plug-in imports Polars.
        expanded_command(**arguments)

    app.command()(run_command)


for command in (
    fit,
    recommend,
    similar,
    friends,
    explain,
    serve,
    update,
    rollback,
    export,
    info,
    check,
    compare,
    tune,
    reproduce,
    models,
    demo,
):
    _register_command(command)
app.add_typer(data)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"kinrec {version('kinrec')}")
        raise typer.Exit


@app.callback()
def _apply_global_options(
    plugin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODULE", help=f"Import a module that registers models. Repeatable; adds to {PLUGINS_VARIABLE}."
        ),
    ] = None,
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Recommend items from all of a user's relations: this catalog, other catalogs, and whom they follow.

    Example: kinrec demo
    """
    if plugin:
        add_plugins(plugin)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack a character of an id.
    logging.getLogger("kinrec").handlers = [ConsoleLogHandler()]
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # Skips the collection at interpreter shutdown.
    try:
        with handle_termination_signals():
            app(arguments, prog_name="kinrec")
    except (KinrecError, OSError) as error:
        print_message(f"Error: {error}")
        sys.exit(USER_ERROR_STATUS)
    except MemoryError as error:
        print_message(f"Error: out of memory. {error}")
        sys.exit(USER_ERROR_STATUS)
