"""Commands and servers in child processes."""

import importlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import psutil

#: Runs a command from a small process, because a child's peak RSS starts at that of its parent.
MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6)
"""


class ResourceUsage(NamedTuple):
    seconds: float
    #: The peak RSS.
    gigabytes: float

    def format_cells(self) -> tuple[str, str]:
        return f"{self.seconds:.1f}", f"{self.gigabytes:.2f}"


def measure_command(*arguments: object) -> ResourceUsage:
    """Run `kinrec` with `arguments` once."""
    command = [sys.executable, "-c", MEASUREMENT_SCRIPT, sys.executable, "-m", "kinrec", *map(str, arguments)]
    return ResourceUsage(*map(float, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()))


def compile_kernels() -> None:
    """Fill the kernel cache, so that no later command includes compilation."""
    measure_command("demo")


@contextmanager
def run_server(
    *arguments: object, output: IO[str] | int = subprocess.DEVNULL, **environment: str
) -> Iterator[tuple[int, psutil.Process]]:
    """Run `python -m` with `arguments`, in which `{port}` is a free port. Yield once it accepts connections."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *(str(argument).format(port=port) for argument in arguments)]
    with subprocess.Popen(command, env=os.environ | environment, stdout=output, stderr=output) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.02)
            yield port, psutil.Process(server.pid)
        finally:
            server.terminate()


def run_postgresql() -> AbstractContextManager[Any]:
    """Run the tests' PostgreSQL server on a loopback port."""
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    return importlib.import_module("postgresql").run_postgresql()
