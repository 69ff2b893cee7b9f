"""Model configs: defaults, presets, search spaces, the registry and the optional PyTorch dependency."""

import inspect
import json
import subprocess
import sys
from typing import ClassVar

import numpy as np
import polars as pl
import pytest
from fitted_models import BOOKS, FOLLOWS, get_fitted_model
from polars.testing import assert_frame_equal
from pydantic import Field
from scipy.sparse import eye_array
from synthetic_data import FAST_SETTINGS, build_table, compute_own_group_fraction, generate_purchases

import kinrec
from kinrec.data.interactions import InteractionMatrices
from kinrec.models import MODELS, FitResult, Model, parse_model, register_model
from kinrec.scoring import Factors, FactorScorer
from kinrec.training.search import SearchRange, SearchSpace, select_grids

every_model = pytest.mark.parametrize("name", list(MODELS))


def build_interactions(user_count):
    return InteractionMatrices((eye_array(user_count, 1000, format="csr"),))


@every_model
def test_signature_defaults_equal_instance_values(name):
    parameters = inspect.signature(MODELS[name]).parameters
    assert {key: parameter.default for key, parameter in parameters.items()} == MODELS[name]().model_dump()


@every_model
def test_only_documented_none_defaults_depend_on_the_data(name):
    model = MODELS[name]()
    adapted = model.adapt_to_data(build_interactions(2_000_000))
    for key, field in MODELS[name].model_fields.items():
        assert field.description
        if getattr(adapted, key) != getattr(model, key):
            assert field.default is None
            assert "None:" in field.description


@pytest.mark.parametrize(
    ("spec", "user_count", "expected"),
    [
        ("ials", 1000, {"factors": 256}),
        ("ials", 2_000_000, {"factors": 64}),
        ("daso", 1000, {"dim": 256, "learning_rate": 1e-5, "row_step": 0.5}),
        ("daso", 64 * 512 * 50, {"dim": 64, "learning_rate": 2e-7, "row_step": 0.01}),
        ("daso dim=256 row_step=0.5", 64 * 512 * 50, {"dim": 256, "learning_rate": 2e-7, "row_step": 0.5}),
        ("daso warm_start=false", 2_000_000, {"dim": 128, "row_step": 0.6, "patience": 4}),
        ("daso preset=paper warm_start=true", 2_000_000, {"dim": 256, "embedding_rate": 1e-3, "patience": 3}),
        ("cal", 1000, {"dim": 256, "likelihood": "cosine"}),
        ("cal likelihood=softmax", 1000, {"dim": 256, "row_step": 0.05, "cross_weight": 0.2, "joint_share": None}),
        ("cal likelihood=bernoulli warm_start=false", 1000, {"dim": 200, "dropout": 0.75, "cross_weight": 1}),
        ("cal preset=paper", 2_000_000, {"dim": 200, "learning_rate": 1e-3, "warm_start": False}),
        ("cdae", 2_000_000, {"dim": 64, "learning_rate": 3e-4}),
        ("bpr warm_start=true", 1000, {"dim": 256, "learning_rate": 1e-3, "max_epochs": 15}),
    ],
)
def test_effective_settings_follow_presets_and_data_size(spec, user_count, expected):
    adapted = parse_model(spec).adapt_to_data(build_interactions(user_count))
    assert adapted.model_dump(include=set(expected)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "spec", ["daso dim=1", "cal dropout=1", "bpr learning_rate=0", "mlp max_epochs=0", "cal learning_rate=0"]
)
def test_redeclared_defaults_keep_their_inherited_bounds(spec):
    with pytest.raises(kinrec.KinrecError, match=spec.split()[1]):
        parse_model(spec)


@every_model
def test_search_space_bounds_are_valid_settings(name):
    for key, domain in MODELS[name]().get_tuning_space().items():
        for value in (domain.low, domain.high) if isinstance(domain, SearchRange) else domain:
            assert getattr(MODELS[name](**{key: value}), key) == value
    assert all(grid.start in grid.values for grid in select_grids(MODELS[name].search_space).values())


class TruncatedSVD(Model):
    """A model defined outside the package."""

    name: ClassVar[str] = "truncated-svd"
    search_space: ClassVar[SearchSpace] = {"rank": (1, 2, 4)}

    rank: int = Field(2, ge=1)
    """The number of singular vectors."""

    def fit(self, context):
        return FitResult(FactorScorer(tuple(map(self._compute_factors, context.interactions.domains))))

    def update(self, scorer, change, context):
        return self.fit(context).scorer

    def _compute_factors(self, matrix):
        items = np.linalg.eigh((matrix.T @ matrix).toarray())[1][:, -self.rank :].copy()
        return Factors(matrix @ items, items, np.zeros(len(items), np.float32))


@pytest.fixture
def external_name():
    yield register_model(TruncatedSVD).name
    del MODELS[TruncatedSVD.name]


def test_registered_model_is_fitted_saved_and_updated_by_name(external_name, tmp_path):
    kinrec.fit(kinrec.load(BOOKS), f"{external_name} rank=2").save(tmp_path / "model.kinrec")
    new_interactions = build_table([("red-new", "red-book-0"), ("red-new", "red-book-1")])
    recommendations = kinrec.open(tmp_path / "model.kinrec").update(new_interactions).recommend(k=3)
    assert compute_own_group_fraction(recommendations) == 1
    assert recommendations.filter(user="red-new")["basis"].to_list() == ["history"] * 3


def test_registered_model_is_compared_tuned_and_listed_by_name(external_name, run):
    data = kinrec.load(generate_purchases("book", range(150)))
    assert external_name in kinrec.compare(data, [external_name, "popular"], progress=False).metrics["model"]
    assert kinrec.tune(data, external_name, trials=3, progress=False).model.rank > 1
    exit_code, output, _ = run("models", "--json")
    assert not exit_code
    assert json.loads(output)[-1]["settings"] == {
        "rank": {"default": 2, "description": "The number of singular vectors."}
    }


@pytest.mark.parametrize(("name", "message"), [("ials", "already registered"), ("two words", "must consist of")])
def test_register_model_rejects_duplicate_and_malformed_names(name, message):
    with pytest.raises(kinrec.KinrecError, match=message):
        register_model(type("Other", (TruncatedSVD,), {"name": name, "__module__": __name__}))
    assert MODELS["ials"] is kinrec.IALS


def test_register_model_rejects_a_class_without_fit():
    with pytest.raises(kinrec.KinrecError, match="implements fit"):
        register_model(Model)


WITHOUT_TORCH_SCRIPT = """
import json, sys
sys.modules["torch"] = None
import kinrec
from kinrec.utils.errors import MissingExtraError

data, errors = kinrec.load("books.parquet", "follows.parquet"), {}
for spec, settings in json.loads(sys.argv[1]).items():
    try:
        kinrec.fit(data, spec, **settings).recommend(k=1)
    except MissingExtraError as error:
        errors[spec] = str(error)
for name in "daso", "cal":
    model = kinrec.open(f"{name}.kinrec")
    model.warm()
    model.update({"books": "new.parquet"}).recommend().write_parquet(f"{name}.parquet")
print(json.dumps(errors))
"""


def test_only_fitting_a_neural_model_needs_torch(tmp_path):
    new_interactions = build_table([("red-new", "red-book-0"), ("red-0", "red-book-new")])
    for stem, table in {"books": BOOKS, "follows": FOLLOWS, "new": new_interactions}.items():
        table.write_parquet(tmp_path / f"{stem}.parquet")
    for name in "daso", "cal":
        get_fitted_model(name).save(tmp_path / f"{name}.kinrec")
    specs = {name: FAST_SETTINGS.get(name, {}) for name in MODELS} | {"auto effort=high": {}}

    command = [sys.executable, "-c", WITHOUT_TORCH_SCRIPT, json.dumps(specs)]
    errors = json.loads(subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout)

    assert set(specs) - set(errors) == {
        "auto",
        "ials",
        "knn",
        "popular",
        "trending",
        "bpr",
        "sbpr",
        "socialmf",
        "pmf",
        "cmf",
    }
    assert all("pip install 'kinrec[neural]'" in message for message in errors.values())
    for name in "daso", "cal":
        expected = get_fitted_model(name).update({"books": new_interactions}).recommend()
        assert_frame_equal(pl.read_parquet(tmp_path / f"{name}.parquet"), expected)
