"""Calling the table reader directly, below the rules that give its values a meaning."""

from pathlib import Path

import polars as pl

from kinrec.data.ids import Vocabulary
from kinrec.data.read_options import ReadOptions
from kinrec.data.readers.columns import INTERACTION_SCHEMA, ColumnSpec
from kinrec.data.readers.tables import read_table
from kinrec.data.selection import Selector


def read_input(table_input, schema=INTERACTION_SCHEMA, **options):
    return read_table(table_input, ColumnSpec(schema, ReadOptions().with_options(**options)), "The table")


def read_text(content, schema=INTERACTION_SCHEMA, name="rows.csv", **options):
    """Write `content` to the file `name` in the working directory, and read it."""
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_input(name, schema, **options)


def build_selector(users=("a",), items=("x",)):
    user_vocabulary, item_vocabulary = (Vocabulary.from_columns([pl.Series(ids)]) for ids in (users, items))
    return Selector(user_vocabulary, {"items": item_vocabulary}, ReadOptions())
