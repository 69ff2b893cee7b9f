"""A real PostgreSQL server from Debian's package, on a loopback port."""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from servers import find_free_port

PASSWORD = "s3cret-pw"


class PostgresServer:
    def __init__(self, binary_directory, directory):
        self._binary_directory, self._directory, self.port = binary_directory, directory, find_free_port()
        # PostgreSQL refuses to run as root.
        self._account = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.geteuid() == 0 else {}
        (directory / "password").write_text(PASSWORD)
        if self._account:
            shutil.chown(directory, "nobody")
            shutil.chown(directory / "password", "nobody")
        options = "--username=kinrec --pwfile=password --auth=password --encoding=UTF8 --no-locale --no-sync"
        self._run_program("initdb", *options.split())

    def start(self, *settings):
        """Each of `settings` is NAME=VALUE."""
        settings = f"port={self.port}", "listen_addresses=127.0.0.1", "unix_socket_directories=", *settings
        self._run_program("pg_ctl", "start", "--log=log", "-o", " ".join(f"-c {setting}" for setting in settings))

    def stop(self):
        self._run_program("pg_ctl", "stop", "--mode=immediate")

    def get_url(self, database="postgres"):
        return f"postgresql://kinrec:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        """Return the URL of a new, empty database."""
        name = f"test_{secrets.token_hex(4)}"
        self.execute_sql(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def execute_sql(self, statement):
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            connection.execute(statement)

    def _run_program(self, name, *arguments):
        command = [self._binary_directory / name, "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self._directory, check=True, stdout=subprocess.DEVNULL, **self._account)


@contextmanager
def run_postgresql(*settings):
    """Yield a started PostgresServer, or skip the test if none is installed."""
    if not (programs := sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))):
        pytest.skip("PostgreSQL is not installed: apt-get install postgresql")
    with tempfile.TemporaryDirectory(prefix="postgresql-") as directory:
        server = PostgresServer(programs[-1].parent, Path(directory))
        server.start(*settings)
        try:
            yield server
        finally:
            server.stop()
