"""Parsing database URLs, and keeping their passwords out of messages, also if a URL is malformed."""

import re
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, unquote

from kinrec.utils.errors import KinrecError

if TYPE_CHECKING:
    from sqlalchemy import URL

MASK = "***"
#: The SQLAlchemy driver name for each accepted scheme.
DRIVER_NAMES = {"sqlite": "sqlite", "duckdb": "duckdb"}
DRIVER_NAMES |= dict.fromkeys(("postgresql", "postgres"), "postgresql+psycopg")
SCHEME = re.compile(r"([A-Za-z][A-Za-z\d]+)(?:\+\w+)?://")
#: What follows the scheme. The password extends to the last "@" before the path.
SERVER_URL = re.compile(
    r"(?:(?P<username>[^:/?]*)(?::(?!\d+\?\w+=)(?P<password>[^/]*))?@)?"
    r"(?P<host>\[[^\]/@]*\]|[^:/?@#]*)(?::(?P<port>\d{1,5}))?"
    r"(?:/(?P<database>[^?@#]*))?(?:\?(?P<query>\w+=[^&]*(?:&\w+=[^&]*)*))?"
)
PASSWORD_PARAMETER = re.compile(r"(?i)(?:pass(?:w(?:or)?d)?|pwd|token|secret)\s*=")
#: The scheme, if any, and the user name with its colon.
PASSWORD_PREFIX = re.compile(r"(?:[^:]*:/+)?+[^:]*:")
#: In a URL without a host, the password is in the position of the port.
INVALID_PORT_PREFIX = re.compile(r":/+[^:/@\[]*:(?!\d{1,5}\b|$)")


def redact_url(url: str) -> str:
    """Return `url`, or a connection string, with a mask over everything that may be a part of a password."""
    head, _, tail = url.rpartition("@")
    user_prefix = PASSWORD_PREFIX.match(head)
    if parameter := PASSWORD_PARAMETER.search(url):
        if parameter.end() <= len(head) or not user_prefix:
            return url[: min(match.end() for match in (parameter, user_prefix) if match)] + MASK
        tail = url[len(head) + 1 : parameter.end()] + MASK
    if user_prefix:
        return f"{user_prefix[0]}{MASK}@{tail}"
    return url[: port_prefix.end()] + MASK if (port_prefix := INVALID_PORT_PREFIX.search(url)) else url


def redact_passwords(text: str) -> str:
    """Return `text`, such as a message of another library, with `redact_url` applied to each word that may be a URL."""
    return re.sub(r"\S+", lambda word: redact_url(word[0]) if re.search("[/=]", word[0]) else word[0], text)


def parse_database_url(text: str) -> "URL":
    """Parse the URL of a SQLite, DuckDB or PostgreSQL database. Show the result only through `redact_url`.

    SQLAlchemy's own parser takes the end of a password with an "@" for the host, which a driver's errors then show.
    """
    from sqlalchemy import URL

    scheme = SCHEME.match(text)
    if not scheme or (driver_name := DRIVER_NAMES.get(scheme[1].lower())) is None:
        raise KinrecError(f"The URL {redact_url(text)} must start with postgresql://, sqlite:/// or duckdb:///.")
    location = text[scheme.end() :]
    if not driver_name.startswith("postgresql"):
        if not location.startswith("/") or location == "/":
            raise KinrecError(f"The URL {redact_url(text)} must have the form {driver_name}:///PATH.")
        return URL.create(driver_name, database=location[1:])
    if (match := SERVER_URL.fullmatch(location)) is None:
        raise KinrecError(
            f"The URL {redact_url(text)} must have the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE. "
            "In a password, write / as %2F, # as %23 and & as %26."
        )
    query = dict(parse_qsl((match["query"] or "").replace("+", "%2B")))  # For libpq, "+" is not a space.
    username, password, host, database = (
        unquote(match[name] or "") or None for name in ("username", "password", "host", "database")
    )
    port = int(match["port"]) if match["port"] else None
    password = query.pop("password", password)
    return URL.create(driver_name, username, password, host and host.strip("[]"), port, database, query)
