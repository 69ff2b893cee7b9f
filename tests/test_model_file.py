"""The model file."""

import os
import pickle
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import assume, given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from synthetic_data import build_table, fit_quickly, generate_follows, generate_purchases

import kinrec
from kinrec import ModelFileError
from kinrec.persistence import model_file
from kinrec.persistence.migration import migrate_manifest
from kinrec.utils.serialization import deserialize, serialize
from kinrec.utils.tensor_files import read_tensor_file, write_tensor_file
from kinrec.utils.type_tags import PERSISTENT_TYPES, get_field_keys, register_persistent_type

FORMAT_1_DIRECTORY = Path(__file__).with_name("released") / "format-1"


@pytest.fixture(scope="module")
def model():
    return kinrec.fit(kinrec.load(generate_purchases("book"), generate_follows()), "ials", factors=4)


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "shop.kinrec")
    return tmp_path / "shop.kinrec"


def test_a_file_keeps_the_training_record(model, path):
    assert kinrec.open(path).training == model.training


ids = st.text(min_size=1, max_size=5).map(str.strip).filter(lambda id: id and "." not in id)


@given(
    st.one_of(
        *(
            st.lists(st.tuples(kind, kind, ids), min_size=1, max_size=8)
            for kind in (ids, st.integers(-(2**63), 2**63 - 1))
        )
    ),
    st.sampled_from(["auto", "ials", "knn", "popular"]),
)
def test_any_model_gives_equal_results_after_saving(tmp_path_factory, rows, name):
    shared = [(rows[0][0], item, domain) for _, item, domain in rows]
    model = fit_quickly(kinrec.load(build_table(rows + shared, ("user", "item", "domain"))), name)
    path = tmp_path_factory.mktemp("any") / "model"
    model.save(path)
    assert_frame_equal(kinrec.open(path).recommend(keep_seen=True), model.recommend(keep_seen=True), check_exact=True)


@given(st.data())
def test_any_changed_byte_range_is_detected(model, tmp_path_factory, data):
    model.save(path := tmp_path_factory.mktemp("any") / "model")
    content = path.read_bytes()
    start, length, patch = data.draw(
        st.tuples(st.integers(0, len(content)), st.integers(0, 99), st.binary(max_size=99))
    )
    assume((changed := content[:start] + patch + content[start + length :]) != content)
    path.write_bytes(changed)
    with pytest.raises(ModelFileError):
        kinrec.open(path)


def test_a_pickle_is_refused_without_being_run(path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("ran")),)

    path.write_bytes(pickle.dumps(Payload()))
    with pytest.raises(ModelFileError):
        kinrec.open(path)
    assert not path.with_name("ran").exists()


def test_a_flipped_bit_anywhere_is_detected(path):
    content = path.read_bytes()
    for offset in range(0, len(content), 11):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        with pytest.raises(ModelFileError):
            kinrec.open(path)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content[:50],
        lambda content: pickle.dumps({"model": 1}),
        lambda content: safetensors.numpy.save({"weights": np.zeros(2)}),
    ],
)
def test_a_truncated_or_foreign_file_is_refused(path, corrupt):
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ModelFileError, match="not a kinrec model, or it is damaged"):
        kinrec.open(path)


def test_an_unregistered_class_cannot_be_saved(model, path):
    @dataclass(frozen=True)
    class Popen:
        args: str

    with pytest.raises(kinrec.KinrecError, match=r"Popen.*register_persistent_type"):
        model_file.write_model_file(replace(model._snapshot, scorer=Popen("true")), path)


@pytest.mark.parametrize("tag", ["subprocess.Popen", "this", "FactorScorer"])
def test_a_file_constructs_only_registered_types_and_imports_nothing(path, tag):
    manifest, tensors = read_tensor_file(path, model_file.MANIFEST_KEY, "model", model_file.FORMAT_VERSION)
    manifest["parts"] = {"pairs": [["scorer", {"type": tag, "fields": {"args": "true"}}]]}
    write_tensor_file(path, model_file.MANIFEST_KEY, manifest, tensors)
    with pytest.raises(ModelFileError, match=f"'{tag}', which is not registered"):
        kinrec.open(path)
    assert "this" not in sys.modules


def test_a_class_and_its_fields_can_be_renamed_without_changing_the_file():
    @register_persistent_type("test.renamed")
    @dataclass(frozen=True)
    class Renamed:
        new_name: int = field(metadata={"key": "old_name"})

    tree = {"type": "test.renamed", "fields": {"old_name": 3}}
    assert serialize(Renamed(3)) == (tree, {})
    assert deserialize(tree, {}) == Renamed(3)


def list_typed_nodes(node):
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    own = [node] if isinstance(node, dict) and "type" in node else []
    return own + [descendant for child in children for descendant in list_typed_nodes(child)]


@pytest.mark.parametrize("fixture", sorted(FORMAT_1_DIRECTORY.glob("*.kinrec")), ids=lambda path: path.stem)
def test_the_migration_sets_every_scoring_field_so_that_no_default_can_change_an_old_model(fixture):
    manifest, tensors = read_tensor_file(fixture, model_file.MANIFEST_KEY, "model", 1)
    nodes = list_typed_nodes(migrate_manifest(manifest, tensors)["parts"])
    scoring_nodes = [node for node in nodes if PERSISTENT_TYPES[node["type"]].__module__.startswith("kinrec.scoring")]
    assert scoring_nodes
    for node in scoring_nodes:
        assert set(node["fields"]) == set(get_field_keys(PERSISTENT_TYPES[node["type"]]).values()), node["type"]


def test_memory_mapped_arrays_are_views_of_the_file_and_give_the_same_results(model, path):
    snapshot = model_file.read_model_file(path, memory_map=True)
    assert not snapshot.scorer.domains[0].items.flags.owndata
    assert isinstance(snapshot.interactions.domains[0].indices.base.base, memoryview)
    assert_frame_equal(kinrec.Recommender(snapshot).recommend(), model.recommend(), check_exact=True)


def test_shared_arrays_are_saved_once(path):
    with safetensors.safe_open(path, framework="numpy") as file:
        shapes = [file.get_tensor(name).shape for name in file.offset_keys()]
    assert shapes.count((24, 4)) == 1


def test_a_newer_file_asks_for_an_upgrade(model, path, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(model_file, "FORMAT_VERSION", model_file.FORMAT_VERSION + 1)
        model.save(path)
    with pytest.raises(ModelFileError, match=r"newer kinrec.*upgrade"):
        kinrec.open(path)


def test_saving_over_a_private_file_keeps_it_private(model, path):
    path.chmod(0o600)
    model.save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_id_times_and_data_range_are_stored(tmp_path):
    rows = [
        {"user": "a", "item": "x", "timestamp": "2024-01-02"},
        {"user": "b", "item": "y", "timestamp": "2024-03-04"},
    ]
    (fitted := kinrec.fit(kinrec.load(rows), "popular")).save(tmp_path / "model")
    info = kinrec.open(tmp_path / "model").info()
    assert info == fitted.info()
    assert (info["data_range"], info["updated_at"]) == (["2024-01-02T00:00:00Z", "2024-03-04T00:00:00Z"], None)
    updated = fitted.update([{"user": "a", "item": "y", "timestamp": "2024-05-06"}]).info()
    assert updated["id"] != info["id"]
    assert updated["updated_at"] >= updated["fitted_at"] == info["fitted_at"]
    assert updated["data_range"][1] == "2024-05-06T00:00:00Z"


def test_format_1_file_has_a_stable_id_and_no_fit_time():
    directory = Path(__file__).parent / "released" / "format-1"
    first, second, other = (kinrec.open(directory / f"{name}.kinrec").info() for name in ("cal", "cal", "mlp"))
    assert first["id"] == second["id"] != other["id"]
    assert first["fitted_at"] is None
