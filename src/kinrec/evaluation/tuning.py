"""Hyperparameter search over a model's declared search space, with Optuna. The test set is never read."""

import json
import logging
import math
import os
import time
from dataclasses import dataclass, replace
from typing import Any, Self

from kinrec.api.fitting import check_device, resolve_model
from kinrec.data.dataset import Dataset
from kinrec.evaluation.protocol import EvaluationProtocol
from kinrec.evaluation.split import Split
from kinrec.kernels.runtime import resolve_thread_count
from kinrec.models import Model, create_model, read_settings
from kinrec.training.cluster import connect_workers
from kinrec.training.context import Device, FitContext
from kinrec.training.progress import show_progress_bars
from kinrec.training.validation import MAX_VALIDATION_USERS, VALIDATION_K
from kinrec.utils.errors import KinrecError, check_count, check_seed
from kinrec.utils.files import write_text
from kinrec.utils.forks import check_fork_safety
from kinrec.utils.keywords import reject_unknown_keywords
from kinrec.utils.paths import expand_path

DEFAULT_TRIAL_COUNT = 30


@reject_unknown_keywords
@dataclass(frozen=True)
class Tuned:
    """The result of `kinrec.tune`. `compare` accepts it or its file, and `fit` accepts its `model` or its file."""

    model: Model
    record: dict[str, Any]
    """`model`, `settings` and `quality` (validation NDCG) of the best trial; `popular_quality`, the validation NDCG of
    the popularity baseline, and `beats_popular`; `space`; `trials`; `split`, `fingerprint`, `seed` and `versions`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        write_text(expand_path(path), json.dumps(self.record, indent=2) + "\n")

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        record = read_settings(expand_path(path))
        return cls(create_model(record["model"], record["settings"]), record)


def tune(
    data: Dataset | Split,
    model: str | Model,
    *,
    trials: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    device: Device = "auto",
    threads: int | None = None,
    progress: bool = True,
    cluster: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Tuned:
    """Return the settings with the highest validation NDCG.

    The first trial uses the defaults, so the result is never worse than those. The popularity baseline is evaluated
    too, and a warning is logged if no trial beats it.

    Args:
        data: A `kinrec.Split`, whose task the trials predict, or a `kinrec.Dataset`, which is split as in `compare`.
        model: A model name or instance. Explicitly specified settings stay fixed.
        trials: The maximum number of trials. The default is 30, or no limit if `seconds` is specified.
        seconds: The time budget. No trial starts after it has elapsed.
        seed: The seed of the sampler and of each fit.
        device: The device that trains neural models.
        threads: The number of CPU threads. The default is all available threads.
        progress: Whether to show progress bars when standard error is a terminal.
        cluster: "local" or the address of a Ray cluster that executes the trials. `threads` then applies per task.
        cache: A directory that keeps each finished trial. The same search resumes from it, or continues with more.
        settings: Fixed settings, if `model` is a name.
    """
    check_fork_safety()
    from kinrec.evaluation.trials import TrialSearch, create_search_context, open_trial_cache

    split, model = data if isinstance(data, Split) else Split.of(data), resolve_model(model, settings)
    if not model.get_tuning_space().keys() - model.explicit_params.keys():
        raise KinrecError(f"{model.name} has no setting left to tune.")
    if seconds is not None and not seconds > 0:
        raise KinrecError(f"seconds must be positive, got {seconds!r}.")
    default_trial_count = math.inf if seconds else DEFAULT_TRIAL_COUNT
    max_trial_count = default_trial_count if trials is None else check_count("trials", trials)
    check_device(device, cluster)
    model.check_data(split.dataset.interactions)
    trial_cache = None if cache is None else open_trial_cache(expand_path(cache))
    context = FitContext(split.dataset.interactions, check_seed(seed), resolve_thread_count(threads), device)
    protocol = None
    if split.task in (None, "novel"):  # The models' own validation predicts that task, and is faster.
        context = create_search_context(split, context)
    else:
        protocol = EvaluationProtocol(split.build_validation_split(), VALIDATION_K, max_users=MAX_VALIDATION_USERS)
    with connect_workers(cluster, threads, device) as workers, show_progress_bars(progress) as track:
        context = replace(context, progress=track, workers=workers)
        search = TrialSearch(split, model, context, cache=trial_cache, protocol=protocol)
        deadline = time.monotonic() + (seconds or math.inf)
        search.submit_trial()
        while search.running:
            search.collect_trial()
            while len(search.running) < workers.count and len(search.trials) < max_trial_count:
                if time.monotonic() >= deadline:
                    break
                search.submit_trial()
        record = search.build_record()
    if not record["beats_popular"]:
        logging.getLogger("kinrec").warning(
            "No trial of %s beats popular: validation NDCG@%d is %.4f at best, and %.4f for popular. "
            "Use the model popular or auto on this data.",
            model.name, VALIDATION_K, record["quality"], record["popular_quality"],
        )  # fmt: skip
    return Tuned(type(model)(**record["settings"]), record)
