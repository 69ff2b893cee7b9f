"""The process that runs folds, so that they take neither the GIL nor the memory of the processes that serve.

It reads one request per line of JSON from its standard input, and exits when that closes, as it does when the server
is killed. `multiprocessing` would import the server's `__main__` again.
"""

import json
import logging
import os
import queue
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kinrec.api.plugins import import_plugins
from kinrec.serving.folding.file_update import fold_file
from kinrec.serving.logs import configure_logs
from kinrec.serving.store import EventStore
from kinrec.utils.errors import KinrecError
from kinrec.utils.files import FileSignature, remove_temporary_directories
from kinrec.utils.limits import release_memory
from kinrec.utils.processes import get_default_thread_count

#: At this niceness, a fold gets a quarter of a core that queries need too.
NICENESS = 5
#: A fold uses one thread for this many CPUs.
CPUS_PER_THREAD = 4
EXIT_TIMEOUT_SECONDS = 1


class FoldRequest(NamedTuple):
    """The arguments of `fold_file`. `store_url` has the password, so it is never an argument of the process."""

    path: str
    signature: FileSignature
    store_url: str
    is_new_model: bool


class FoldResult(NamedTuple):
    error_message: str | None = None
    change_count: int = 0
    cpu_seconds: float = 0


class FoldProcess:
    """The server's handle. The process starts with the first request, and again if it has died."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._is_stopped = threading.Lock(), False

    def run_fold(self, request: FoldRequest) -> FoldResult:
        try:
            with self._lock:
                if self._is_stopped:
                    return FoldResult()
                if self._process is None or self._process.poll() is not None:
                    self._end_process()
                    self._process = _start_process()
                assert self._process.stdin is not None
                self._process.stdin.write(f"{json.dumps(request)}\n".encode())
            assert self._process.stdout is not None
            if reply := self._process.stdout.readline():
                return FoldResult(*json.loads(reply))
            return FoldResult(f"The fold process ended with status {self._process.wait()}.")
        except (OSError, ValueError) as error:  # ValueError if `stop` has closed the pipe.
            return FoldResult(f"Cannot run the fold process: {error}.")

    def stop(self) -> None:
        """End the process for good, also while another thread is in `run_fold`."""
        with self._lock:
            self._is_stopped = True
            self._end_process()

    def _end_process(self) -> None:
        if self._process and self._process.stdin:
            with self._process as process:
                self._process.stdin.close()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(EXIT_TIMEOUT_SECONDS)
                process.kill()


def _start_process() -> "subprocess.Popen[bytes]":
    threads = str(max(get_default_thread_count() // CPUS_PER_THREAD, 1))
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": threads, "POLARS_MAX_THREADS": threads}
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve_requests; serve_requests({threads})"],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | variables,
        process_group=0,  # Ctrl-C reaches only the server, which stops it.
    )
    if sys.platform != "win32":
        os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + NICENESS)
    return process


def serve_requests(threads: int) -> None:
    """The main function of the process."""
    lines = queue.SimpleQueue[str]()

    def read_until_closed() -> None:
        for line in sys.stdin:
            lines.put(line)
        remove_temporary_directories()
        os._exit(0)

    threading.Thread(target=read_until_closed, daemon=True).start()
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a plug-in prints is no reply.
    configure_logs()
    import_plugins()
    while True:
        result = _run_request(FoldRequest(*json.loads(lines.get())), threads)
        print(json.dumps(result), file=replies, flush=True)
        release_memory()


def _run_request(request: FoldRequest, threads: int) -> FoldResult:
    start_time = time.process_time()
    try:
        with EventStore(request.store_url) as store:
            change_count = fold_file(Path(request.path), tuple(request.signature), store, request.is_new_model, threads)
    except KinrecError as error:
        return FoldResult(str(error))
    except Exception as error:  # Its message can contain an id, which the log handler leaves out.
        logging.getLogger("kinrec").exception("The fold raised an exception.")
        return FoldResult(f"The fold raised {type(error).__name__}.")
    return FoldResult(None, change_count, time.process_time() - start_time)
