"""Progress bars, on a terminal only."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

#: Takes the steps of a stage, its name and the maximum step count, and yields the steps while it reports progress.
Progress: TypeAlias = Callable[[Iterable[Any], str, int], Iterable[Any]]


def iterate_without_progress(steps: Iterable[Any], stage: str, total: int) -> Iterable[Any]:
    return steps


@contextmanager
def show_progress_bars(enabled: bool) -> Iterator[Progress]:
    """Yield a `Progress` that draws bars on standard error, if `enabled` and that is a terminal."""
    if not (enabled and sys.stderr and sys.stderr.isatty()):
        yield iterate_without_progress
        return
    from rich import console, progress

    columns = ("{task.description}", progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bars:

        def track_steps(steps: Iterable[Any], stage: str, total: int) -> Iterator[Any]:
            task = bars.add_task(stage, total=total)
            try:
                for step in steps:
                    yield step
                    bars.advance(task)
            finally:
                bars.remove_task(task)

        yield track_steps
