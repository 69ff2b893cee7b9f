"""Writing a model file: concurrent writers, and the guard against truncated input."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest
from synthetic_data import build_table, generate_purchases

import kinrec

PURCHASES = generate_purchases("book")
HOLD_LOCK = "import kinrec, sys\nwith kinrec.lock('model'):\n print(flush=True)\n sys.stdin.read()"


def fit_popular(rows=PURCHASES):
    return kinrec.fit(kinrec.load(rows), "popular")


@pytest.fixture
def model_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit_popular().save("model")
    return Path("model")


@pytest.fixture
def start_python():
    processes = []

    def start_process(*arguments):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        processes.append(subprocess.Popen([sys.executable, *arguments], text=True, **pipes))
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()


def test_concurrent_updates_all_apply_after_the_lock_holder_is_killed(model_path, start_python):
    Path("link").symlink_to(model_path)
    holder = start_python("-c", HOLD_LOCK)
    holder.stdout.readline()
    paths_by_user = {"red-1": "model", "red-2": "link", "blue-3": str(model_path.resolve())}
    updates = [start_python("-m", "kinrec", "update", path, "--forget", user) for user, path in paths_by_user.items()]
    for update in updates:
        assert "Waiting for another writer" in update.stderr.readline()
    updates[-1].kill()
    holder.send_signal(signal.SIGKILL)
    assert [update.wait(120) for update in updates] == [0, 0, -signal.SIGKILL]
    assert [user in kinrec.open(model_path) for user in paths_by_user] == [False, False, True]
    assert {path.name for path in Path().iterdir()} == {"model", "link"}


def test_fit_waits_for_the_lock_before_replacing_the_file(model_path, start_python):
    generate_purchases("film").write_csv("films.csv")
    with kinrec.lock(model_path):
        fit = start_python("-m", "kinrec", "fit", "films.csv", "--model", "popular", "--out", "model")
        assert any("Waiting for another writer" in line for line in fit.stderr)
        assert "book" in kinrec.open(model_path).history("red-1")["item"][0]
    assert fit.wait(120) == 0
    assert "film" in kinrec.open(model_path).history("red-1")["item"][0]


def test_updates_from_threads_all_apply_under_the_lock(model_path):
    def forget_user(user):
        with kinrec.lock(model_path):
            kinrec.open(model_path).update(forget=user).save(model_path)

    users = [f"red-{number}" for number in range(12)]
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(forget_user, users))
    assert not set(users) & set(kinrec.open(model_path).users)


def test_saving_an_update_of_an_outdated_model_is_refused(model_path):
    first, second = kinrec.open(model_path), kinrec.open(model_path)
    (updated := first.update(forget="red-1")).save(model_path)
    updated.update(forget="red-2").save(model_path)
    with pytest.raises(kinrec.KinrecError, match="has changed since this model was opened"):
        second.update(forget="red-3").save(model_path)
    assert "red-2" not in kinrec.open(model_path)
    second.update(forget="red-3").save(model_path, force=True)
    assert not any(user in kinrec.open(model_path) for user in ("red-2", "red-3"))


@pytest.mark.parametrize("force", [False, True])
def test_fit_of_a_stale_export_keeps_the_deletions_of_the_replaced_file(model_path, force):
    rows = PURCHASES.select("user", "item", timestamp=1_700_000_000)
    kinrec.open(model_path).update(forget=["red-1", "red-2"]).save(model_path)
    is_new_event = pl.col("user") == "red-2"
    fit_popular(rows.filter(pl.col("user") != "red-1", ~is_new_event)).save(model_path, force=force)
    fit_popular(rows.with_columns(pl.col("timestamp") + 3 * 10**9 * is_new_event)).save(model_path, force=force)
    model = kinrec.open(model_path)
    assert b'"red-1"' not in model_path.read_bytes()
    assert "red-2" in model
    assert "red-1" not in model.update(rows)


def test_deletions_do_not_apply_to_a_model_of_other_users(model_path):
    kinrec.open(model_path).update(forget="red-1").save(model_path)
    fit_popular(pl.DataFrame({"user": ["red-1", "a", "b"], "item": "x"})).save(model_path)
    assert "red-1" in kinrec.open(model_path)


def test_fit_of_a_truncated_export_needs_force(model_path, run):
    PURCHASES.head(199).write_csv("truncated.csv")
    fit, original_bytes = ("fit", "truncated.csv", "--model", "popular", "--out", "model"), model_path.read_bytes()
    status, _, stderr = run(*fit)
    assert (status, model_path.read_bytes()) == (2, original_bytes)
    assert all(text in stderr for text in ["400 events", "199 events", "--force"])
    assert run(*fit, "--force")[0] == 0
    assert len(kinrec.open(model_path).users) == 40


@pytest.mark.parametrize("rows", [PURCHASES.head(20), PURCHASES.gather_every(5)], ids=["few users", "short histories"])
def test_save_of_a_truncated_model_needs_force_even_after_an_update(model_path, rows):
    for model in fit_popular(rows), fit_popular(rows).update(forget="red-1"):
        with pytest.raises(kinrec.KinrecError, match="force=True"):
            model.save(model_path)
    fit_popular(rows).save(model_path, force=True)
    assert kinrec.open(model_path).info()["domains"]["items"]["interactions"] == len(rows)


@pytest.mark.parametrize("rows", [PURCHASES.head(200), build_table([("other", "x")])], ids=["half", "other users"])
def test_half_the_events_or_other_users_replace_a_model(model_path, rows):
    fit_popular(rows).save(model_path)
    assert set(kinrec.open(model_path).users) == set(rows["user"])


def test_repeated_events_count_toward_the_guard(model_path):
    repeated = pl.concat(PURCHASES.with_columns(timestamp=1_700_000_000 + day * 86_400) for day in range(3))
    fit_popular(repeated).save(model_path)
    with pytest.raises(kinrec.KinrecError, match="1,200 events"):
        fit_popular(repeated.head(len(PURCHASES))).save(model_path)


def test_memory_mapped_model_survives_a_replacement_of_its_file(model_path):
    mapped, expected = kinrec.open(model_path, memory_map=True), kinrec.open(model_path).recommend()
    mapped.update(forget="red-1").save(model_path)
    assert mapped.recommend().equals(expected)


def test_a_damaged_file_is_replaced(model_path):
    model_path.write_bytes(model_path.read_bytes()[:-9])
    fit_popular(PURCHASES.head(5)).save(model_path)
    assert len(kinrec.open(model_path).users) == 1


def test_forgetting_most_users_needs_no_force(model_path, run):
    model = fit_popular()
    model.save("copy")
    model.update(forget=model.users[:70]).update(forget=model.users[70]).save("copy")
    model.users[:70].to_frame().write_csv("users.csv")
    assert run("update", "model", "--forget-users", "users.csv")[0] == 0
    assert [len(kinrec.open(path).users) for path in ("copy", "model")] == [9, 10]
