"""Runs one benchmark suite. Measure times on an idle machine.

A suite is a module with `run_suite(arguments)` and, if it has options, `add_arguments(parser)`.
"""

import argparse
import ast
import importlib
import logging
import sys
from pathlib import Path

from benchmarks.support.datasets import DIRECTORY_VARIABLES

#: By package, its suites. A module's name has underscores for the hyphens.
SUITES = {
    "accuracy": (
        "event-logs",
        "event-types",
        "static",
        "new-items",
        "similar-items",
        "complements",
        "small-data",
        "new-users",
        "noise",
        "friends",
        "updates",
        "feed",
    ),
    "speed": ("verbs", "auto", "ials", "loading", "databases", "rules"),
    "server": ("serving", "soak"),
    "scaling": ("scale", "cluster", "cluster-memory", "gpu"),
    "papers": ("daso-cal", "mixture-prior", "baseline-speed"),
}
MODULE_NAMES = {name: f"{package}.{name.replace('-', '_')}" for package, names in SUITES.items() for name in names}


def read_summary(suite_name: str) -> str:
    """Return the first line of a suite's docstring, without importing the libraries that the suite needs."""
    path = Path(__file__).parent.joinpath(*MODULE_NAMES[suite_name].split(".")).with_suffix(".py")
    return (ast.get_docstring(ast.parse(path.read_text("utf-8"))) or "").partition("\n")[0]


def format_suite_list() -> str:
    lines = ["usage: python -m benchmarks SUITE [--help] [OPTION...]"]
    for package, names in SUITES.items():
        lines += ["", f"{package}:", *(f"  {name:16}{read_summary(name)}" for name in names)]
    lines += ["", "environment variables:"]
    lines += [f"  {name:16}The directory with {content}." for name, content in DIRECTORY_VARIABLES.items()]
    return "\n".join(lines)


def main(words: list[str]) -> None:
    if not words or words[0] in ("-h", "--help"):
        print(format_suite_list())
        return
    name, *options = words
    if name not in MODULE_NAMES:
        sys.exit(f"There is no suite {name!r}.\n\n{format_suite_list()}")
    suite = importlib.import_module(f"benchmarks.{MODULE_NAMES[name]}")
    parser = argparse.ArgumentParser(
        f"python -m benchmarks {name}", description=suite.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if hasattr(suite, "add_arguments"):
        suite.add_arguments(parser)
    suite.run_suite(parser.parse_args(options))


if __name__ == "__main__":
    logging.getLogger("kinrec").setLevel(logging.ERROR)
    main(sys.argv[1:])
