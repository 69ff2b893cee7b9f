"""Each stored event is in the served model exactly once, whatever happens to its file."""

import itertools
import os
import random
import shutil
import time
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest import mock

import polars as pl
import pytest

import kinrec
from kinrec.persistence.model_file import read_model_file
from kinrec.serving.folding import file_update, store_changes
from kinrec.serving.folding.file_update import fold_file
from kinrec.serving.folding.succession import ModelSuccession
from kinrec.serving.store import Event, EventStore, ItemChange, Link
from kinrec.utils.files import get_file_signature

START_TIME = 1_800_000_000
DAY = 86_400
USERS, ITEMS = ["ana", "bo", "cy"], ["x", "y"]
#: Two weeks before the store's first event. Its last users keep any two models related.
HISTORY = [
    (user, "x", (START_TIME // DAY - 14.0) * DAY) for user in [*USERS, *(f"other-{number}" for number in range(4))]
]
#: The precisions of exported times, in milliseconds.
TIME_PRECISIONS = [1, 1000, 60_000, 1000 * DAY]


class Crash(BaseException):
    pass


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each reading of the time advances it."""
    ticks = itertools.count()
    offset = [0.0]
    monkeypatch.setattr(time, "time", lambda: START_TIME + offset[0] + next(ticks) * 0.0037)
    return offset


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with EventStore("model.store") as store:
        yield store


def build_table(rows):
    return pl.DataFrame(rows, ["user", "item", "timestamp"][: len(rows[0])], orient="row")


def fit_model(tables, name="popular", **options):
    return kinrec.fit(kinrec.load(tables, **options), name)


def count_events(snapshot):
    [events], [catalog] = snapshot.events.domains, snapshot.items.values()
    return Counter(zip(snapshot.users.text[events.users], catalog.text[events.items], strict=True))


def post_events(store, *pairs, **fields):
    store.add_events([Event(user, item, "items", **fields) for user, item in pairs])


def fold_store(store, is_new_model=True):
    fold_file(path := Path("model"), get_file_signature(path), store, is_new_model, 1)
    return kinrec.open(path)


class Simulation:
    """A shop that posts every event, with the steps of a server and of its operator."""

    def __init__(self, store, clock, seed):
        self.store, self.clock, self.rng, self.path = store, clock, random.Random(seed), Path("model")
        self.precision = TIME_PRECISIONS[seed % len(TIME_PRECISIONS)]
        #: The shop's own log keeps the events of deleted users.
        self.shop_events, self.expected = list(HISTORY), Counter(row[:2] for row in HISTORY)
        fit_model(self.export_events()).save(self.path)
        self.restart_server()

    def export_events(self, since=0):
        rows = [
            (*row[:2], int(row[2] * 1000) // self.precision * self.precision / 1000)
            for row in self.shop_events
            if row[2] >= since
        ]
        return build_table(rows)

    def post_events(self):
        pairs = [(self.rng.choice(USERS), self.rng.choice(ITEMS)) for _ in range(self.rng.randint(1, 3))]
        self.shop_events += [(*pair, time.time()) for pair in pairs]
        self.clock[0] += self.rng.uniform(0, 5)
        for user, item, timestamp in self.shop_events[-len(pairs) :]:
            post_events(self.store, (user, item), timestamp=self.rng.choice([timestamp, None]))
        self.expected.update(pairs)

    def delete_user(self):
        self.store.delete_user(user := self.rng.choice(USERS))
        self._record_deletion(user)

    def forget_user(self):
        kinrec.open(self.path).update(forget=[user := self.rng.choice(USERS)], where="").save(self.path)
        self._record_deletion(user)

    def update_model(self):
        since = self.rng.choice(self.shop_events)[2] // DAY * DAY
        self._replace_model(kinrec.open(self.path).update(self.export_events(since)))

    def refit_model(self):
        events = self.store.read_changes(0).events
        stored = events.select("user", "item", pl.col("timestamp").fill_null(pl.col("received_at")))
        tables = self.rng.choice([[self.export_events()], [build_table(HISTORY)]])
        self._replace_model(fit_model(tables + [stored] * (len(stored) and self.rng.randint(0, 1))))

    def roll_back(self):
        if Path("model.previous").exists():
            kinrec.rollback(self.path)

    def fold_store(self):
        self.load_model()
        crash = mock.patch.object(
            *self.rng.choice([(Path, "replace"), (file_update, "forget_in_file")]), side_effect=Crash
        )
        state = self.succession.file_state
        with crash if self.rng.random() < 0.3 else nullcontext(), suppress(Crash):
            fold_file(self.path, state.signature, self.store, state.is_new_model, 1)
            state.is_new_model, state.previous_signature = False, get_file_signature(Path("model.previous"))
            assert count_events(read_model_file(self.path)) == self.expected
            self._check_deleted_users_are_in_no_file()

    def restart_server(self):
        self.succession = ModelSuccession(self.path, self.store)
        self.load_model()

    def load_model(self):
        """A request gets the served model's events, and those after its watermark."""
        state, signature = self.succession.file_state, get_file_signature(self.path)
        if state is None or state.signature != signature:
            self.served = self.succession.prepare_model(read_model_file(self.path), signature)
            self.succession.record_served(self.served)
            if self.succession.file_state.is_new_model:
                assert count_events(self.served) == self.expected

    def _replace_model(self, model):
        swap = self.rng.choice([None, shutil.move, shutil.copyfile])
        if swap is None:
            model.save(self.path, force=True)
            return
        self.load_model()
        Path("next").unlink(missing_ok=True)
        model.save("next")
        swap("next", self.path)
        self.load_model()

    def _record_deletion(self, user):
        self.expected = Counter({pair: count for pair, count in self.expected.items() if pair[0] != user})
        self.clock[0] += DAY  # An export that has only dates cannot tell later events from those of that day.

    def _check_deleted_users_are_in_no_file(self):
        for user in set(USERS) - {user for user, _ in self.expected}:
            assert user not in self.store.read_changes(0).events["user"]
            for path in filter(Path.exists, [self.path, Path("model.previous")]):
                assert f'"{user}"'.encode() not in path.read_bytes()


@pytest.mark.parametrize("seed", range(int(os.environ.get("KINREC_TEST_SEEDS", len(TIME_PRECISIONS)))))
def test_random_interleavings_neither_lose_nor_repeat_an_event(store, clock, seed, monkeypatch):
    monkeypatch.setattr(store_changes, "READ_BATCH_POSITIONS", 7)
    simulation = Simulation(store, clock, seed)
    weights = {"post_events": 8, "fold_store": 5, "refit_model": 3, "update_model": 3, "roll_back": 2}
    weights |= dict.fromkeys(["delete_user", "forget_user", "restart_server", "load_model"], 1)
    for step in [*simulation.rng.choices(list(weights), list(weights.values()), k=30), "restart_server"]:
        getattr(simulation, step)()
        clock[0] += simulation.rng.choice([1, 20, 600, DAY])


def test_repeats_of_fitted_pairs_count_also_after_a_refit_without_times(store):
    history = build_table([row[:2] for row in HISTORY])
    fit_model(history).save("model")
    pairs = [("ana", "x"), ("ana", "y"), ("bo", "y")]
    post_events(store, *pairs)
    expected = Counter([*history.rows(), *pairs])
    assert count_events(fold_store(store).snapshot) == expected
    export = build_table([*history.rows(), *pairs])
    for model in fit_model(history), fit_model(export), kinrec.open("model").update(export):
        model.save("model", force=True)
        assert count_events(fold_store(store).snapshot) == expected


def test_repeat_of_a_recent_event_counts_if_it_is_posted_after_the_fit(store):
    fit_model(build_table([("ana", "x", START_TIME - 5)])).save("model")
    post_events(store, ("ana", "x"), ("ana", "x"))
    assert count_events(fold_store(store).snapshot) == {("ana", "x"): 3}


def test_events_of_other_types_are_no_copies(store):
    post_events(store, ("ana", "x"), event="view")
    post_events(store, ("ana", "x"), event="purchase")
    fit_model(build_table([("ana", "x", START_TIME)]).with_columns(event=pl.lit("purchase"))).save("model")
    events = fold_store(store).snapshot.events
    assert sorted(events.type_names[code] for code in events.domains[0].types) == ["purchase", "view"]


@pytest.mark.parametrize("times", [[1, 2, 3], [START_TIME + 9 * DAY] * 3], ids=["ordinal", "future"])
def test_deleted_user_starts_a_new_history_on_any_time_scale(store, times):
    history = build_table(list(zip(USERS, "xxy", times, strict=True)))
    fit_model(history, "knn").save("model")
    store.delete_user("ana")
    post_events(store, ("ana", "y"))
    for _ in range(2):
        assert fold_store(store).history("ana")["item"].to_list() == ["y"]


def test_fold_adds_links_and_items_and_keeps_the_id_and_the_training_record(store):
    history = build_table(HISTORY).rename({"user": "a", "item": "b"})
    options = {"columns": {"user": "a", "item": "b"}, "items": [{"b": "x", "price": 1.5}]}
    (model := fit_model(history, "knn", links=[("ana", "bo")], **options)).save("model")
    store.add_events([Event("di", "z", "items")], [Link("di", "ana")])
    store.add_items([ItemChange("z", "items", {"price": 7}), ItemChange("x", "items", {"price": 9})])
    folded = fold_store(store)
    assert folded.recommend("di", keep_seen=True, where="price = 7")["item"].to_list() == ["z"]
    assert (folded.info()["links"], folded.info()["id"], folded.training) == (2, model.info()["id"], model.training)
    signature = get_file_signature(Path("model"))
    fold_store(store)
    assert get_file_signature(Path("model")) == signature
    assert not Path("model.previous").exists()


def test_invalid_rows_are_skipped_but_too_many_fail_the_fold_after_its_deletions(store, monkeypatch):
    fit_model(build_table(HISTORY), items=[{"item": "x", "price": 1.5}]).save("model")
    invalid_row = ItemChange("bad", "items", {"price": "free"})
    store.add_items([invalid_row, ItemChange("good", "items", {"price": 2})])
    store.add_events([Event("ana", "y", "items"), Event("ana", "y", "films")], [Link("ana", "bo")])
    assert fold_store(store).snapshot.items["items"].text.to_list() == ["good", "x", "y"]
    monkeypatch.setattr(store_changes, "MAX_INVALID_ROWS", 0)
    store.add_items([invalid_row])
    store.delete_user("ana")
    with pytest.raises(kinrec.KinrecError, match="refuses over 0 stored rows"):
        fold_store(store)
    assert "ana" not in kinrec.open("model")


def test_fold_does_not_overwrite_a_swap_that_happens_during_it(store):
    fit_model(build_table(HISTORY)).save("model")
    fit_model(build_table(HISTORY), "knn").save("next")
    post_events(store, ("ana", "y"))
    with mock.patch.object(file_update, "write_model_file", side_effect=lambda *_: shutil.move("next", "model")):
        assert fold_store(store).training.model == "knn"


def test_update_and_refit_are_saved_without_force_after_a_fold(store):
    fit_model(build_table(HISTORY)).save("model")
    updated = kinrec.open("model").update([("bo", "y")])
    post_events(store, *[("ana", "y")] * 20)
    for model, count in (updated, 28), (fit_model(build_table(HISTORY)), 27):
        fold_store(store)
        model.save("model")
        assert count_events(fold_store(store).snapshot).total() == count


def test_servers_that_share_a_store_each_fold_their_own_file(store_url, tmp_path):
    with EventStore(store_url) as store:
        paths = [tmp_path / "first", tmp_path / "second"]
        for path in paths:
            fit_model(build_table(HISTORY)).save(path)
        post_events(store, ("ana", "y"), ("bo", "y"))
        kinrec.open(paths[0]).update(forget="bo").save(paths[0])
        for path in paths:
            fold_file(path, get_file_signature(path), store, True, 1)
            post_events(store, ("ana", "y"))
    assert [count_events(read_model_file(path))["ana", "y"] for path in paths] == [1, 2]
    assert not any("bo" in kinrec.open(path) for path in paths)


def test_folded_event_weighs_as_much_as_a_fitted_one_and_keeps_the_id_na(store):
    repeats = [(user, item, start + offset) for user, item, start in HISTORY for offset in range(3)]
    fit_model(build_table(repeats), "knn").save("model")
    post_events(store, ("NA", "x"))
    assert fold_store(store).history("NA").select("item", "weight").rows() == [("x", 1)]
