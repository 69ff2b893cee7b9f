"""Connections to a store's database, with the settings that make writes durable and waits bounded."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import sqlalchemy as sa

from kinrec.utils.database_urls import parse_database_url
from kinrec.utils.errors import KinrecError
from kinrec.utils.paths import expand_path

#: For a connection, a lock, or a reply from an unreachable host.
TIMEOUT_SECONDS = 10
SQLITE_RETRY_DELAY_SECONDS = 0.01

StoreLocation: TypeAlias = str | os.PathLike[str] | sa.URL


class StoreError(KinrecError):
    """The store cannot be opened, read or written."""


def parse_store_location(location: StoreLocation, directory: Path = Path()) -> sa.URL:
    """Return the URL of `location`: a SQLite or PostgreSQL URL, or a SQLite file's path relative to `directory`."""
    if isinstance(location, sa.URL):
        return location
    path = os.fspath(location)
    # A mistyped URL or a connection string must not become the name of a file, which messages would show.
    if isinstance(location, str) and not Path(path).is_absolute() and (":" in path or "password=" in path):
        url = parse_database_url(location)
        if url.get_backend_name() == "postgresql":
            return url
        path = str(url.database) if url.drivername == "sqlite" else ""
    if path in ("", ":memory:"):
        raise StoreError("store must be a path, sqlite:///PATH or postgresql://USER@HOST/DATABASE.")
    return sa.URL.create("sqlite", database=str((directory / expand_path(path)).absolute()))


def format_location(url: sa.URL) -> str:
    """Return `url` without its password, and without its parameters, which can hold secrets too."""
    return str(url.database) if url.drivername == "sqlite" else str(url.set(drivername="postgresql", query={}))


def create_engine(url: sa.URL, **options: Any) -> sa.Engine:
    """`options` are those of SQLAlchemy. A SQLite file is created with mode 0600, which its journal inherits."""
    if is_sqlite := url.drivername == "sqlite":
        # Closing a descriptor of an existing file would release the locks of this process's SQLite connections.
        with suppress(FileExistsError):
            Path(str(url.database)).touch(0o600, exist_ok=False)
        arguments: dict[str, Any] = {"timeout": TIMEOUT_SECONDS}
    else:
        arguments = {"connect_timeout": TIMEOUT_SECONDS, "tcp_user_timeout": 1000 * TIMEOUT_SECONDS}
        arguments = {name: value for name, value in arguments.items() if name not in url.query}
    engine = sa.create_engine(url, connect_args=arguments, hide_parameters=True, **options)
    sa.event.listen(engine, "connect", _configure_sqlite if is_sqlite else _configure_postgresql)
    return engine


@contextmanager
def convert_errors(url: sa.URL) -> Iterator[None]:
    """Raise StoreError with the first line of a database error. Later lines can quote the values of a row."""
    try:
        yield
    except (sa.exc.SQLAlchemyError, OSError) as error:
        cause = str(getattr(error, "orig", None) or getattr(error, "strerror", None) or error).partition("\n")[0]
        raise StoreError(f"Cannot use the store {format_location(url)}: {cause.rstrip('.')}.") from None


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        try:
            connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON")
            return
        except sqlite3.OperationalError as error:  # Switching a new file to WAL does not wait for a lock.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(SQLITE_RETRY_DELAY_SECONDS)


def _configure_postgresql(connection: Any, _: object) -> None:
    # A server that freezes within a write must not block the others.
    settings = dict.fromkeys(("lock_timeout", "idle_in_transaction_session_timeout"), f"{TIMEOUT_SECONDS}s")
    # A cached plan that scans a small table stays in use until the next ANALYZE, however fast the table grows.
    settings |= {"enable_seqscan": "off", "jit": "off"}
    connection.execute("; ".join(f"SET {name} = '{value}'" for name, value in settings.items()))
    connection.commit()
