"""Terminal output. Ids are printed as plain text, never as markup or control codes."""

import logging
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from typer.core import TyperGroup

from kinrec.utils.database_urls import redact_passwords

if TYPE_CHECKING:
    from kinrec.evaluation.text_tables import TextTable

#: Includes the line separators and the bidirectional text controls.
CONTROL_CODES = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
PIPE_WIDTH = 160


def escape_control_codes(text: str) -> str:
    return CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], text)


def print_message(message: str) -> None:
    """Print to standard error, which keeps standard output for results."""
    print(escape_control_codes(redact_passwords(message)), file=sys.stderr)


class RedactingGroup(TyperGroup):
    """Removes passwords from Typer's usage errors, which repeat an unexpected or invalid argument."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:  # The class of usage errors is not public.
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = redact_passwords(message)
            raise


class ConsoleLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


def print_text_table(text_table: "TextTable") -> None:
    print(f"\n{escape_control_codes(text_table.title)}")
    print_table(text_table.header, text_table.rows)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box, console, table

    columns = (table.Column(_format_cell(name), overflow="fold") for name in header)
    rich_table = table.Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        rich_table.add_row(*map(_format_cell, row))
    console.Console(
        width=None if sys.stdout.isatty() else PIPE_WIDTH, markup=False, emoji=False, highlight=False
    ).print(rich_table)


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.4f}" if isinstance(value, float) else escape_control_codes(str(value)).replace("\n", r"\n")
