"""A cache of completed runs, and Markdown tables."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


class ResultCache:
    """Completed runs by key, persisted as JSON if `path` is set, so that an interrupted benchmark resumes."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.results = json.loads(path.read_text()) if path and path.exists() else {}

    def get_or_compute(self, key: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if key not in self.results:
            self.results[key] = function(*arguments)
            if self.path:
                self.path.write_text(json.dumps(self.results, indent=1))
        return self.results[key]


def add_cache_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--results", type=Path, help="a JSON file that caches completed runs")


def format_by_domain(ndcg: dict[str, float]) -> str:
    return ", ".join(f"{value:.4f}" for value in ndcg.values())


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")
