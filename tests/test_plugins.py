"""A model defined outside the package, used through the command. Each command runs in a fresh interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from synthetic_data import generate_purchases

from kinrec.api.plugins import PLUGINS_VARIABLE

PLUGIN_SOURCE = '''
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kinrec.models import register_model
from kinrec.models.base import FitResult, Model
from kinrec.scoring import Scorer
from kinrec.utils.type_tags import register_persistent_type

Path("imported").touch()


@register_persistent_type("last_id_scorer")
@dataclass(frozen=True)
class LastIdScorer(Scorer):
    scale: float

    def select_top_k(self, query, allowed_mask, k):
        items = np.tile(np.flatnonzero(allowed_mask)[::-1][:k], (len(query.users), 1))
        return items, self.scale * items

    def score(self, query, candidates):
        return self.scale * candidates.indices


@register_model
class LastId(Model):
    """Ranks items by descending id."""

    name = "last-id"
    scale: float = 1.0
    """Multiplies the scores."""

    def fit(self, context):
        return FitResult(LastIdScorer(self.scale))

    def update(self, scorer, change, context):
        return scorer
'''


def run_kinrec(*arguments, plugins=""):
    # Like the installed script, -P keeps the working directory off sys.path.
    command, environment = [sys.executable, "-P", "-m", "kinrec", *arguments], {**os.environ, PLUGINS_VARIABLE: plugins}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_plugin_model_is_listed_fitted_updated_and_queried(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_models.py").write_text(PLUGIN_SOURCE)
    generate_purchases("book").write_csv("books.csv")
    plugin = "--plugin", "json", "--plugin", "my_models"
    assert "Ranks items by descending id" in run_kinrec(*plugin, "models").stdout
    assert run_kinrec(*plugin, "fit", "books.csv", "--model", "last-id scale=2", "--out", "model").returncode == 0
    assert run_kinrec("update", "model", "--forget", "red-2", plugins="json, my_models").returncode == 0
    stdout = run_kinrec(*plugin, "recommend", "model", "--user", "red-1", "--user", "red-2", "-k", "1").stdout
    lists = pl.read_csv(stdout.encode())
    assert (lists.select("item", "score").row(0), lists["basis"][1]) == (("red-book-9", 46), "popular")

    Path("imported").unlink()
    without_plugin = run_kinrec("info", "model")
    assert (without_plugin.returncode, "--plugin" in without_plugin.stderr) == (2, True)
    assert not Path("imported").exists()


@pytest.mark.parametrize(("name", "message"), [("absent_plugin", "Cannot import"), ("my_models.py", "module name")])
def test_invalid_plugin_exits_2(run, monkeypatch, name, message):
    monkeypatch.setenv(PLUGINS_VARIABLE, "")
    monkeypatch.setattr(sys, "path", list(sys.path))
    status, _, stderr = run("--plugin", name, "models")
    assert (status, message in stderr, name in stderr) == (2, True, True)
