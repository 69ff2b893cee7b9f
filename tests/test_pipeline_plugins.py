"""Stages defined outside the package are fitted, saved, opened, updated and served."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from external_stages import ParityFeatures, RarestCandidates
from polars.testing import assert_frame_equal
from servers import run_server

import kinrec
from kinrec.scoring import CandidateGenerator, FactorModelFeatures, FeatureExtractor, register_stage
from kinrec.scoring.stages import STAGES

ITEM_COUNT, RAREST_ITEM = 900, "item-900"
SETTINGS = {"factors": 4, "folds": 1, "max_trees": 5}


@pytest.fixture(scope="module")
def data():
    """Each user has items of one parity, too sparsely for collaborative filtering to find all of them."""
    rng, users = np.random.default_rng(0), np.repeat(np.arange(700), 4)
    items = np.append(rng.integers(ITEM_COUNT // 2, size=len(users)) * 2 + users % 2, np.tile(np.arange(ITEM_COUNT), 2))
    users = np.append(users, 1000 + np.arange(2 * ITEM_COUNT))  # Every item has at least two users, but the last.
    events = [(user, f"item-{item:03}") for user, item in zip(users.tolist(), items, strict=True)] + [(0, RAREST_ITEM)]
    return kinrec.load(pl.DataFrame(events, ["user", "item"], orient="row"))


@pytest.fixture(scope="module")
def model(data):
    return kinrec.fit(data, stages="rarest, parity, rarest_boost", **SETTINGS)


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "model.kinrec")
    return tmp_path / "model.kinrec"


@pytest.fixture
def restore_stage_registry():
    with patch.dict(STAGES):
        yield


def test_the_generator_retrieves_an_item_that_the_built_in_ones_miss(model):
    users = list(range(1, 41))
    assert model.recommend(users, k=1)["item"].to_list() == [RAREST_ITEM] * len(users)
    with patch.object(RarestCandidates, "generate_candidates", lambda self, users, *_: np.empty((len(users), 0), int)):
        assert (model.recommend(users, k=1)["item"] == RAREST_ITEM).mean() < 0.5


def test_the_pipeline_applies_the_filters_that_a_generator_ignores(model):
    assert RAREST_ITEM not in model.recommend([0], k=100)["item"]
    assert RAREST_ITEM not in model.recommend([1], k=100, exclude=[RAREST_ITEM])["item"]
    assert model.recommend([1], only=["item-007"], keep_seen=True)["item"].to_list() == ["item-007"]


def test_the_ranker_learns_the_feature_and_the_summary_reports_it(model):
    [ranker] = model._snapshot.scorer.warm_rankers
    assert ranker.weights[ranker.feature_names.index("parity: match")] > 0.2
    assert "source: parity" in model.summary()


def test_stages_are_saved_opened_and_updated(model, path):
    opened = kinrec.open(path)
    assert_frame_equal(opened.recommend(range(20)), model.recommend(range(20)), check_exact=True)
    updated = opened.update(pl.DataFrame({"user": [2, 3, 4, 5], "item": [RAREST_ITEM] * 3 + ["item-901"]}))
    assert len(updated._snapshot.scorer.stage_set.stages_by_name[ParityFeatures.name].signs[0]) == ITEM_COUNT + 2
    assert updated.recommend([1], k=1)["item"].item() == "item-901"


def test_a_server_with_the_plugin_gives_the_same_list(model, path):
    environment = {"KINREC_PLUGINS": "external_stages", "PYTHONPATH": ":".join(sys.path)}
    with run_server(path, environment=environment) as client:
        response = client.get("/recommend", params={"user": 1, "k": 5}).json()
    assert [entry["item"] for entry in response["items"]] == model.recommend([1], k=5)["item"].to_list()


def test_opening_does_not_import_the_plugin(path):
    command = [sys.executable, "-m", "kinrec", "info", path]
    result = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert result.returncode == 2
    assert "'stage.rarest', which is not registered" in result.stderr


def test_an_unknown_stage_is_rejected(data):
    with pytest.raises(kinrec.KinrecError, match="Did you mean 'parity'"):
        kinrec.fit(data, stages="party")


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (FeatureExtractor, {"extract_features": lambda _, batch: {"x: y": batch.items * np.nan}}, "'x: y'.*NaN"),
        (FeatureExtractor, {"extract_features": lambda _, batch: {"knn: score": batch.items}}, "repeats the feature"),
        (CandidateGenerator, {"generate_candidates": lambda _, users, *__: np.full((len(users), 1), 10**6)}, "index"),
        (FactorModelFeatures, {"model_name": "bpr"}, "no fold-in"),
    ],
)
def test_a_faulty_stage_gets_an_error_that_names_the_cause(data, restore_stage_registry, base, members, message):
    register_stage(
        dataclass(frozen=True)(type("Faulty", (base,), {"name": "faulty", "__module__": __name__} | members))
    )
    with pytest.raises(kinrec.KinrecError, match=message):
        kinrec.fit(data, stages="faulty", **SETTINGS)
