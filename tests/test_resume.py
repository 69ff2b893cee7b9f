"""An interrupted neural fit resumes from its checkpoint, and gives the result of an uninterrupted one."""

from contextlib import suppress

import pytest
from polars.testing import assert_frame_equal
from synthetic_data import fit_quickly, generate_follows, generate_purchases

import kinrec
from kinrec import KinrecError
from kinrec.models import MODELS
from kinrec.training import checkpoint, loop

DATA = kinrec.load(
    {"books": generate_purchases("book"), "films": generate_purchases("film", seed=1)}, generate_follows()
)
SHORT_FIT_SETTINGS = {"dim": 8, "max_epochs": 4, "check_every": 1, "device": "cpu"}


@pytest.fixture
def epochs(monkeypatch):
    """Records the epochs that run. The one at `interrupt_index` in the log raises KeyboardInterrupt."""

    class EpochLog(list):
        interrupt_index = None

    epoch_log, run_epochs = EpochLog(), loop.run_epochs

    def run_and_log_epochs(*arguments):
        for epoch in run_epochs(*arguments):
            if not epoch:
                yield epoch
                continue
            if len(epoch_log) == epoch_log.interrupt_index:
                epoch_log.interrupt_index = None
                raise KeyboardInterrupt
            epoch_log.append(epoch)
            yield epoch

    monkeypatch.setattr(loop, "run_epochs", run_and_log_epochs)
    monkeypatch.setattr(checkpoint, "MAX_WRITE_TIME_FRACTION", 1e9)
    return epoch_log


@pytest.fixture
def checkpoint_path(epochs, tmp_path):
    epochs.interrupt_index = 2
    with suppress(KeyboardInterrupt):
        fit_quickly(DATA, "cal", checkpoint=tmp_path / "checkpoint", **SHORT_FIT_SETTINGS)
    return tmp_path / "checkpoint"


@pytest.mark.parametrize(
    "variant",
    [
        *(name for name, model in MODELS.items() if model.uses_torch),
        "daso preset=paper",
        "cal preset=paper",
        "daso epochs=4",
    ],
)
def test_a_resumed_fit_repeats_no_epoch_and_gives_the_same_model(variant, epochs, tmp_path):
    settings = SHORT_FIT_SETTINGS | ({"pretrain_epochs": 2} if variant == "irgan" else {})
    if variant.split()[0] in ("daso", "cal"):  # The fits that select the prior are not checkpointed.
        settings |= {"popularity_prior": False, "warm_start_fallback": False}
    uninterrupted, expected_epochs = fit_quickly(DATA, variant, **settings), list(epochs)
    for interrupt_index in 2, len(expected_epochs) - 1:
        epochs.clear()
        epochs.interrupt_index, path = interrupt_index, tmp_path / str(interrupt_index)
        with pytest.raises(KeyboardInterrupt):
            fit_quickly(DATA, variant, checkpoint=path, **settings)
        resumed = fit_quickly(DATA, variant, checkpoint=path, resume=True, **settings)
        assert epochs == expected_epochs
        assert resumed.training == uninterrupted.training
        assert_frame_equal(resumed.recommend(), uninterrupted.recommend(), check_exact=True)


def test_a_resumed_fit_selects_the_same_popularity_prior(checkpoint_path):
    resumed = fit_quickly(DATA, "cal", checkpoint=checkpoint_path, resume=True, **SHORT_FIT_SETTINGS)
    uninterrupted = fit_quickly(DATA, "cal", **SHORT_FIT_SETTINGS)
    assert resumed.training == uninterrupted.training
    assert_frame_equal(resumed.recommend(), uninterrupted.recommend(), check_exact=True)


def test_a_resumed_fit_does_not_tune_its_warm_start_again(checkpoint_path, monkeypatch):
    monkeypatch.delattr(kinrec.IALS, "tune")
    assert (
        "ials.alpha"
        in fit_quickly(DATA, "cal", checkpoint=checkpoint_path, resume=True, **SHORT_FIT_SETTINGS).training.chosen
    )


@pytest.mark.parametrize(
    ("data", "change"),
    [(DATA, {"seed": 1}), (DATA, {"dropout": 0.1}), (kinrec.load(generate_purchases("book"), generate_follows()), {})],
)
def test_a_checkpoint_of_another_fit_is_rejected_and_preserved(checkpoint_path, data, change):
    original_bytes = checkpoint_path.read_bytes()
    with pytest.raises(KinrecError, match="other data, settings, seed"):
        fit_quickly(data, "cal", checkpoint=checkpoint_path, resume=True, **SHORT_FIT_SETTINGS | change)
    assert checkpoint_path.read_bytes() == original_bytes


def test_a_damaged_checkpoint_is_rejected_and_another_file_is_never_overwritten(checkpoint_path):
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-1])
    with pytest.raises(KinrecError, match="damaged"):
        fit_quickly(DATA, "cal", checkpoint=checkpoint_path, resume=True, **SHORT_FIT_SETTINGS)
    with pytest.raises(KinrecError, match="existing file is not a checkpoint"):
        fit_quickly(DATA, "cal", checkpoint=checkpoint_path, **SHORT_FIT_SETTINGS)


@pytest.mark.parametrize(("name", "expected_warning"), [("cal", "no checkpoint"), ("ials", "starts again")])
def test_resuming_without_a_checkpoint_starts_a_new_fit_and_warns(name, expected_warning, tmp_path, caplog):
    assert fit_quickly(DATA, name, checkpoint=tmp_path / "checkpoint", resume=True).training.model == name
    assert expected_warning in caplog.text


def test_a_fit_that_diverges_leaves_no_checkpoint(epochs, tmp_path):
    with pytest.raises(KinrecError, match="diverged"):
        fit_quickly(DATA, "cal preset=paper", epochs=3, learning_rate=1e30, checkpoint=tmp_path / "checkpoint")
    assert not any(tmp_path.iterdir())
