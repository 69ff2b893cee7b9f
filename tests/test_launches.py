"""Newly published items in a model that is updated often."""

import numpy as np
import polars as pl
import pytest

import kinrec
from kinrec.scoring.content.launches import LaunchRanker

START_TIME, EVENTS_PER_LAUNCH, LAUNCH_COUNT, UPDATE_COUNT = 1_700_000_000, 20, 100, 8


def generate_log(is_feed):
    """One item is published every EVENTS_PER_LAUNCH seconds. A feed's users choose the latest, and a shop's any."""
    rng, seconds = np.random.default_rng(0), np.arange(EVENTS_PER_LAUNCH * LAUNCH_COUNT)
    numbers = np.arange(-200, LAUNCH_COUNT)
    latest = seconds // EVENTS_PER_LAUNCH
    chosen = latest + 1 - rng.geometric(0.6, len(seconds)) if is_feed else rng.integers(-200, latest + 1)
    events = {"user": rng.integers(300, size=len(seconds)), "item": chosen, "timestamp": START_TIME + seconds + 1}
    return pl.DataFrame(events), build_items(numbers, START_TIME + numbers * EVENTS_PER_LAUNCH)


def build_items(numbers, published_times):
    return pl.DataFrame({"item": numbers, "topic": [f"topic {number % 5}" for number in numbers]}).with_columns(
        published=pl.from_epoch(pl.Series(np.broadcast_to(published_times, len(numbers)).copy()))
    )


def fit_and_update(is_feed):
    """Return the fitted model, and that model after one update for each of the last events."""
    events, items = generate_log(is_feed)
    fitted = model = kinrec.fit(kinrec.load(events[:-UPDATE_COUNT], items=items), factors=8, folds=1)
    for event in events[-UPDATE_COUNT:].iter_slices(1):
        model = model.update(event)
    return fitted, model


def publish_items(model, count):
    return model.update(items=build_items(1000 + np.arange(count), START_TIME + EVENTS_PER_LAUNCH * LAUNCH_COUNT + 1))


def get_log_factors(model):
    [stage] = [stage for stage in model._snapshot.scorer.stage_set.stages if isinstance(stage, LaunchRanker)]
    return stage.log_factors


@pytest.fixture(scope="module")
def feed_models():
    return fit_and_update(is_feed=True)


def test_new_item_leads_a_feed_that_is_updated_often(feed_models):
    model = publish_items(feed_models[1], 1)
    assert (model.recommend(range(50), k=3)["item"] == 1000).sum() >= 45
    assert 1000 in model.recommend(anonymous=True, k=3)["item"]


def test_model_without_updates_of_events_keeps_its_long_horizon(feed_models):
    model = publish_items(feed_models[0], 1)
    assert not get_log_factors(model)
    assert 1000 not in model.recommend(anonymous=True)["item"]


def test_many_new_items_do_not_displace_the_item_in_demand(feed_models):
    top_item = feed_models[1].recommend(anonymous=True, k=1)["item"].item()
    assert publish_items(feed_models[1], 500).recommend(anonymous=True, k=1)["item"].item() == top_item


def test_shop_whose_demand_does_not_depend_on_age_is_nearly_unchanged():
    model = publish_items(fit_and_update(is_feed=False)[1], 1)
    assert np.quantile(np.abs(get_log_factors(model)[0]), 0.9) < 0.5
    assert 1000 not in model.recommend(anonymous=True)["item"]
