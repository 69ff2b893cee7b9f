"""The syntax that names a table or a query in a database: DATABASE#TABLE or DATABASE#SELECT ..."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kinrec.utils.database_urls import MASK, SCHEME, redact_url
from kinrec.utils.paths import expand_path

SQLITE_SUFFIXES = (".db", ".db3", ".sqlite", ".sqlite3", ".store")
DATABASE_SUFFIXES = (*SQLITE_SUFFIXES, ".duckdb", ".ddb")
QUERY_START = r"\s*(?:(?i:select|with|values|from)[\s*(]|\(|--|/\*)"
#: A password may contain "#". So a query starts after the credentials, and a table's name has no "#" or "@".
SELECTOR = re.compile(rf"#({QUERY_START}.*|[^#@]*)\Z", re.DOTALL)
FILE_URL = re.compile(r"(?i)(?:sqlite|duckdb)(?:\+\w+)?:///(.+)")
CREDENTIALS = re.compile(r"[^/]*//[^/\s]*@|")


def is_query(selector: str) -> bool:
    return re.match(QUERY_START, selector) is not None


@dataclass(frozen=True, repr=False)
class DatabaseSource(os.PathLike[str]):
    """A table input in a database. Unlike a `Path` it keeps its text exactly, and prints without a password."""

    #: A file, or the URL of a server.
    database: Path | str
    #: The name of a table, a query, or empty for the default table.
    selector: str

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Return None if `text` is a plain path, which may be that of a database file."""
        credentials = CREDENTIALS.match(text) if SCHEME.match(text) else None
        match = SELECTOR.search(text, credentials.end() if credentials else 0)
        database, selector = (text[: match.start()], match[1]) if match else (text, "")
        if credentials:
            file_url = FILE_URL.fullmatch(database)
            return cls(expand_path(file_url[1]) if file_url else database, selector)
        if not match or not database or os.path.exists(expand_path(text)):  # noqa: PTH110 - no error for long text
            return None
        path = expand_path(database)
        is_source = is_query(selector) or path.suffix.lower() in DATABASE_SUFFIXES or os.path.isfile(path)  # noqa: PTH113
        return cls(path, selector) if is_source else None

    def __fspath__(self) -> str:
        return f"{self.database}#{self.selector}"

    def __repr__(self) -> str:
        database = redact_url(str(self.database))
        # The selector may be the end of a password parameter.
        return f"{database}#{redact_url(self.selector)}" if self.selector and not database.endswith(MASK) else database
