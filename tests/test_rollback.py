"""The previous model, and the rollback to it."""

import shutil
import time
from pathlib import Path

import polars as pl
import pytest
from synthetic_data import generate_purchases

import kinrec
from kinrec.persistence.model_file import read_model_file
from kinrec.serving.folding.succession import ModelSuccession
from kinrec.utils.files import create_temporary_directory, get_file_signature

PURCHASES = generate_purchases("book").select("user", "item", timestamp=1_700_000_000)


def fit_model(name="popular", rows=PURCHASES):
    return kinrec.fit(kinrec.load(rows), name)


def get_model_id(path="model"):
    return kinrec.open(path).info()["id"]


@pytest.fixture(autouse=True)
def first_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit_model().save("model")
    return get_model_id()


def test_rollback_undoes_the_last_fit_but_not_deletions_and_a_second_one_undoes_it(first_id, run):
    Path("model").chmod(0o640)
    (second := fit_model("knn")).save("model")
    item = PURCHASES["item"][0]
    assert run("update", "model", "--forget", "red-1", "--forget-item", item)[0] == 0
    for expected_id in first_id, second.info()["id"]:
        status, _, stderr = run("rollback", "model")
        assert (status, get_model_id(), expected_id in stderr) == (0, expected_id, True)
        for path in Path("model"), Path("model.previous"):
            assert path.stat().st_mode & 0o777 == 0o640
            assert not any(f'"{name}"'.encode() in path.read_bytes() for name in ("red-1", item))
            assert "red-1" not in kinrec.open(path).update(PURCHASES)


def test_retried_update_is_no_step_of_its_own(first_id):
    for _ in range(2):
        kinrec.open("model").update([("new", "x", 1_700_000_001)], forget="red-1").save("model")
        assert "red-1" not in kinrec.open("model.previous")
    assert kinrec.rollback("model") == first_id


def test_rollback_needs_a_previous_model_and_replaces_a_damaged_one(first_id):
    with pytest.raises(kinrec.KinrecError, match="no model to roll back to"):
        kinrec.rollback("model")
    fit_model().save("model")
    Path("model").write_text("damaged")
    assert kinrec.rollback("model") == get_model_id() == first_id


def test_previous_model_is_deleted_if_it_cannot_forget():
    fit_model(rows=PURCHASES.filter(user="red-1")).save("model", force=True)
    fit_model().update(forget="red-1").save("model")
    assert not Path("model.previous").exists()


@pytest.mark.parametrize("swap", [shutil.move, shutil.copyfile])
def test_rollback_after_a_swap_under_a_server_restores_the_served_model(swap):
    fit_model("knn").update(forget="red-1").save(path := Path("model"))
    served_id, succession = get_model_id(), ModelSuccession(path, None)
    fit_model().save("next")
    for change_file in lambda: None, lambda: swap("next", path):
        change_file()
        succession.record_served(served := succession.prepare_model(read_model_file(path), get_file_signature(path)))
        assert "red-1" not in served.users.text
    assert kinrec.rollback(path) == served_id


def test_refit_keeps_only_the_later_events_of_a_returning_user():
    kinrec.open("model").update(forget="red-1").save("model")
    later_row = pl.DataFrame({"user": "red-1", "item": "new", "timestamp": int(time.time()) + 60}, PURCHASES.schema)
    fit_model("knn", pl.concat([PURCHASES, later_row])).save("model")
    assert kinrec.open("model").history("red-1")["item"].to_list() == ["new"]


def test_save_removes_what_a_killed_writer_has_left():
    with create_temporary_directory(Path("model")) as directory:
        shutil.copytree(directory, "copy")
    Path("copy").rename(directory)
    kinrec.open("model").update(forget="red-1").save("model")
    assert [path.name for path in Path().iterdir()] == ["model"]
