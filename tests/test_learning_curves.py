"""Learning curves, callbacks, the fallback to the warm start, and the export of embedding tables."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from synthetic_data import build_table, fit_quickly, generate_follows, generate_purchases

import kinrec
from kinrec import KinrecError
from kinrec.models import MODELS
from kinrec.training.curves import EpochLosses, LearningCurves
from kinrec.training.early_stopping import EpochSelection, EpochValidator

DATA = kinrec.load(
    {"books": generate_purchases("book"), "films": generate_purchases("film", seed=1)}, generate_follows()
)
WARM_START = {"ials.alpha": 10, "ials.regularization": 10, "ials.link_weight": 0.3, "ials.other_domain_weight": 0.5}
EXPECTED_LOSS_TERMS = {
    "daso": ("generator", "discriminator", "cycle"),
    "cal": ("reconstruction", "discriminator"),
    "socialmf": ("pointwise", "social"),
}


@pytest.fixture(scope="module", params=EXPECTED_LOSS_TERMS)
def model(request):
    settings = {} if request.param == "socialmf" else WARM_START
    return fit_quickly(DATA, request.param, epochs=2, check_every=1, keep_embeddings=True, **settings)


def test_fixed_epochs_record_every_loss_term_and_the_validation_metric_from_epoch_0(model, tmp_path):
    curves = model.learning_curves()
    assert curves.select("stage", "epoch").rows() == [(stage, n) for stage in ("validation", "final") for n in range(3)]
    assert curves["validation_ndcg"].is_null().to_list() == [False] * 3 + [True] * 3
    assert model.training.curve == [list(row) for row in curves.select("epoch", "validation_ndcg").rows()[:3]]
    losses = curves.select("^.*_loss$")
    assert all(any(term in column for column in losses.columns) for term in EXPECTED_LOSS_TERMS[model.training.model])
    assert np.isfinite(losses.to_numpy()).all()
    model.save(tmp_path / "model")
    assert_frame_equal(kinrec.open(tmp_path / "model").learning_curves(), curves)
    panels = {point["metric"] for point in model.plot_learning_curves().data["values"]}
    assert panels == {"validation_ndcg", *losses.columns}


def test_recording_the_validation_curve_does_not_change_the_model():
    recorded, unrecorded = (fit_quickly(DATA, "bpr", epochs=3, validation_curve=flag) for flag in (True, False))
    assert set(unrecorded.learning_curves()["stage"]) == {"final"}
    assert unrecorded.learning_curves()["pairwise_loss"][0] == pytest.approx(np.log(2), abs=0.01)
    assert_frame_equal(recorded.recommend(), unrecorded.recommend(), check_exact=True)


def test_loss_terms_are_summed_without_reading_a_tensor():
    losses = EpochLosses().add({"cycle": torch.ones((), device="meta")}).add({"cycle": torch.ones((), device="meta")})
    with pytest.raises(RuntimeError, match="meta"):  # A meta tensor has no value, so any read fails.
        losses.compute_means()


def test_loss_terms_are_averaged_over_steps_and_then_over_domains():
    losses = EpochLosses.from_parts([EpochLosses().add({"a": 1.0}).add({"a": 3.0}), EpochLosses().add({"a": 6.0})])
    assert (losses.get_first_values(), losses.compute_means()) == ({"a": 3.5}, {"a": 4.0})


@pytest.mark.parametrize("settings", [{}, {"epochs": 9}])
def test_a_callback_sees_each_epoch_and_stops_training(settings):
    events = []

    def stop_at_epoch_2(event):
        events.append((event.stage, event.epoch, "pairwise_loss" in event.metrics))
        if event.epoch == 2:
            event.stop_training()

    stopped = fit_quickly(DATA, "bpr", callbacks=[stop_at_epoch_2], **settings)
    assert events == [(stage, epoch, epoch > 0) for stage in ("validation", "final") for epoch in range(3)]
    assert stopped.training.chosen == {"epochs": 2}
    assert_frame_equal(stopped.recommend(), fit_quickly(DATA, "bpr", epochs=2).recommend(), check_exact=True)


def test_tensorboard_logs_equal_the_frame(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    generate_purchases("book").write_csv("rows.csv")
    assert run("fit", "rows.csv", "--model", "bpr epochs=2", "--tensorboard", "logs", "--out", "model")[0] == 0
    logs = EventAccumulator("logs").Reload()
    points = kinrec.open("model").learning_curves().unpivot(index=["stage", "epoch"]).drop_nulls()
    expected = {(f"{stage}/{metric}", epoch): value for stage, epoch, metric, value in points.rows()}
    logged = {(tag, scalar.step): scalar.value for tag in logs.Tags()["scalars"] for scalar in logs.Scalars(tag)}
    assert logged == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bpr", {"callbacks": print}, "list of functions"),
        ("ials", {"tensorboard": "logs"}, "trains in epochs"),
        ("bpr", {"callbacks": [print], "cluster": "local"}, "cluster"),
    ],
)
def test_unusable_callbacks_raise_with_cause(name, options, message):
    with pytest.raises(KinrecError, match=message):
        kinrec.fit(DATA, name, **options)


def select_epoch(ndcg_by_epoch, warm_start_ndcg=None):
    """Run early stopping with a patience of 2 on each epoch's per-user NDCG. NaN is a diverged epoch."""
    validator = EpochValidator(LearningCurves(), lambda scorer: np.array(scorer.ndcg, ndmin=1), 1, patience=2)
    if warm_start_ndcg is not None:
        validator.evaluate_warm_start(SimpleNamespace(ndcg=warm_start_ndcg))
    for epoch, ndcg in enumerate(ndcg_by_epoch):
        if validator.evaluate_epoch(epoch, SimpleNamespace(ndcg=ndcg, is_finite=np.isfinite(ndcg).all())):
            break
    return EpochSelection.from_best_epoch(validator.curves, allow_fallback=warm_start_ndcg is not None)


@pytest.mark.parametrize("ndcg_by_epoch", [[5, 1, 3, 2, 3, 9], [0, 1, 3, np.nan, 9]])
def test_early_stopping_keeps_best_trained_epoch_before_plateau_or_divergence(ndcg_by_epoch):
    assert select_epoch(ndcg_by_epoch) == EpochSelection(2, 3)


def test_divergence_in_first_epoch_raises():
    with pytest.raises(KinrecError, match="diverged"):
        select_epoch([0, np.nan])


@pytest.mark.parametrize(
    ("gains", "expected_epoch", "expected_note"),
    [
        ([0.1, 0.1, 0.1, 0.1], 1, "added +20.0% ± 0.0%"),
        ([0.4, -0.2, 0.4, -0.2], 0, "warm start is kept (best epoch: +20.0% ± 34.6%)"),
        ([-0.1, -0.1, -0.1, -0.1], 0, "warm start is kept"),
    ],
)
def test_an_epoch_replaces_the_warm_start_only_beyond_noise(gains, expected_epoch, expected_note):
    start_ndcg = np.full(4, 0.5)
    selection = select_epoch([start_ndcg, start_ndcg + gains], start_ndcg)
    assert (selection.epoch, selection.keeps_warm_start) == (expected_epoch, not expected_epoch)
    assert expected_note in selection.notes[0]


@pytest.mark.parametrize("name", ["daso", "cal"])
@pytest.mark.parametrize("user_count", [40, 10])
def test_harmful_or_unvalidated_training_gives_the_ials_model(name, user_count):
    tables = {domain: generate_purchases(domain, range(user_count), len(domain)) for domain in ("book", "movie")}
    data = kinrec.load(tables, generate_follows(range(user_count), followee_count=10))
    ials_settings = {key.removeprefix("ials."): value for key, value in WARM_START.items()}
    ials = kinrec.fit(data, "ials", factors=16, **ials_settings)

    def scramble_weights(event):
        for tensor in event.trainer.get_state() if event.epoch == 0 else ():
            if isinstance(tensor, torch.Tensor) and tensor.dim() == 2:
                tensor.detach().copy_(tensor.flip(0))

    model = fit_quickly(data, name, max_epochs=1, popularity_prior=False, callbacks=[scramble_weights], **WARM_START)
    assert (model.training.chosen["epochs"], "the warm start is kept" in model.summary()) == (0, True)
    fresh_rows = {"book": build_table([("newcomer", "red-book-1")])}
    assert_frame_equal(model.recommend(history=fresh_rows), ials.recommend(history=fresh_rows))
    assert_frame_equal(model.friends(), ials.friends())
    assert model.update(fresh_rows).recommend("newcomer", "book", k=1)["item"][0].startswith("red")


def test_export_writes_every_table_with_ids_and_an_update_drops_them(model, run):
    model.save("model")
    assert run("export", "model", "--all-embeddings", "--out", "tables")[0] == 0
    frames = model.embeddings()
    assert len(frames) >= 2
    for name, frame in frames.items():
        assert_frame_equal(pl.read_parquet(f"tables/{name}.parquet"), frame)
        assert len(frame.drop("vector").unique()) == len(frame) >= 24
    with pytest.raises(KinrecError, match="keep_embeddings"):  # They would retain the forgotten user's vectors.
        model.update(forget="red-1").embeddings()


def test_exported_tables_reproduce_the_scores():
    model = fit_quickly(DATA, "pmf", epochs=2, keep_embeddings=True)
    frames, best = model.embeddings("films"), model.recommend("red-1", "films", k=1)
    user, item = frames["users"].filter(user="red-1"), frames["items"].filter(item=best["item"][0])
    assert user["vector"].item().dot(item["vector"].item()) == pytest.approx(best["score"][0], rel=1e-4)


def test_documented_subclass_replaces_the_loss_and_the_network():
    page = (Path(__file__).parent.parent / "docs/research.md").read_text("utf-8")
    namespace, input_widths = {"kinrec": kinrec, "data": DATA, "__name__": __name__}, []
    with patch.dict(MODELS):
        exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1].rsplit("model = ", 1)[0], namespace)
    config = namespace["LeastSquaresCAL"](
        dim=16, epochs=1, warm_start=False, discriminator_width=7, adversarial_weight=1
    )

    def zero_discriminators(event):
        for network in event.trainer.discriminators if event.epoch == 0 else ():
            input_widths.append(network[-1].in_features)
            for parameter in network[-1].parameters():
                parameter.data.zero_()

    model = kinrec.fit(DATA, config, callbacks=[zero_discriminators])
    assert set(input_widths) == {7}
    # With an output of 0, each of the three relations costs 1, and not the 2 log 2 of the cross-entropy.
    assert model.learning_curves()["discriminator_loss"][0] == pytest.approx(3)
