"""Results on disk, so that a job resumes after an interruption and several processes can share its tasks."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic

from filelock import FileLock, Timeout

from kinrec.utils.files import make_directory
from kinrec.utils.workers import PendingResult, Result


@dataclass(frozen=True)
class TaskCache(Generic[Result]):
    """One file per task in `directory`. A process locks a task while it runs it, and the lock ends if it dies."""

    directory: Path
    suffix: str
    #: Returns None if the file is missing or corrupt, so that the task is repeated.
    read_result: Callable[[Path], Result | None]
    write_result: Callable[[Path, Result], None]
    _unfinished_tasks: dict[Path, PendingResult[Result]] = field(default_factory=dict)

    def submit_once(self, key: Any, submit_task: Callable[[], PendingResult[Result]]) -> PendingResult[Result]:
        """Call `submit_task` unless the JSON value `key` has a result. Return a function that waits for the result."""
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]
        path = make_directory(self.directory) / f"{digest}{self.suffix}"
        if (result := self.read_result(path)) is not None:
            return lambda: result
        if path not in self._unfinished_tasks:
            self._unfinished_tasks[path] = submit_task()
        return partial(self._wait_for_result, path, self._unfinished_tasks[path])

    def _wait_for_result(self, path: Path, task: PendingResult[Result]) -> Result:
        """While another process runs the task of `path`, run the other submitted tasks that nobody has locked."""
        for other_path, other_task in list(self._unfinished_tasks.items()):
            with suppress(Timeout):
                return self._run_task(path, task, blocking=False)
            with suppress(Timeout):
                self._run_task(other_path, other_task, blocking=False)
        return self._run_task(path, task, blocking=True)

    def _run_task(self, path: Path, task: PendingResult[Result], blocking: bool) -> Result:
        with FileLock(path.with_suffix(".lock"), blocking=blocking):
            if (result := self.read_result(path)) is None:
                self.write_result(path, result := task())
        self._unfinished_tasks.pop(path, None)
        return result
