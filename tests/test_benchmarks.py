"""The benchmark runner lists its suites, and each suite loads."""

import re
import shlex
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from benchmarks.__main__ import MODULE_NAMES, main

ROOT = Path(__file__).parent.parent
#: The extra `benchmarks` has these, and the tests' environment does not.
PEER_MODULES = ("cornac", "implicit", "implicit.als", "implicit.bpr", "implicit.nearest_neighbours")
DOCUMENTED_COMMANDS = [
    command
    for path in sorted(ROOT.glob("docs/*.md"))
    for command in re.findall(r"python -m benchmarks ([a-z][^`\n]*)", path.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def stub_peers(monkeypatch):
    for name in PEER_MODULES:
        monkeypatch.setitem(sys.modules, name, MagicMock())


def test_list_has_every_module_that_is_a_suite(capsys):
    main([])
    paths = [path for path in ROOT.glob("benchmarks/*/*.py") if "def run_suite(" in path.read_text("utf-8")]
    listed_names = re.findall(r"^  ([a-z-]+) +\S", capsys.readouterr().out, re.MULTILINE)
    assert sorted(listed_names) == sorted(path.stem.replace("_", "-") for path in paths)


@pytest.mark.parametrize("name", MODULE_NAMES)
def test_help_loads(name, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([name, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: python -m benchmarks {name}")


@pytest.mark.parametrize("command", DOCUMENTED_COMMANDS)
def test_documented_command_parses(command, monkeypatch):
    words, run_suite = shlex.split(command), MagicMock()
    monkeypatch.setattr(f"benchmarks.{MODULE_NAMES[words[0]]}.run_suite", run_suite)
    main(words)
    run_suite.assert_called_once()


def test_unset_directory_variable_is_named(monkeypatch):
    monkeypatch.delenv("LOGS", raising=False)
    with pytest.raises(SystemExit, match="Set LOGS to"):
        main(["feed"])
