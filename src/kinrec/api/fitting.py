"""Fitting a model to a dataset."""

import json
import logging
import os
import time
from collections.abc import Iterable
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any, get_args

from kinrec.api.callbacks import open_callbacks
from kinrec.api.recommender import Recommender
from kinrec.api.updating import resolve_standing_rule
from kinrec.data.checks import check
from kinrec.data.dataset import Dataset
from kinrec.data.read_options import LoadOptions
from kinrec.kernels.runtime import resolve_thread_count
from kinrec.models import DEFAULT_MODEL, Model, parse_model
from kinrec.models.trending import select_fallback_half_life
from kinrec.persistence.identity import ModelIdentity, format_time
from kinrec.persistence.snapshot import ModelSnapshot, TrainingRecord
from kinrec.training.callbacks import Callback
from kinrec.training.checkpoint import Checkpoint
from kinrec.training.cluster import connect_workers
from kinrec.training.context import Device, FitContext
from kinrec.training.progress import show_progress_bars
from kinrec.utils.errors import DivergenceError, KinrecError, build_unknown_name_error, check_seed, require_extra
from kinrec.utils.files import check_writable
from kinrec.utils.forks import check_fork_safety
from kinrec.utils.paths import expand_path
from kinrec.utils.serialization import serialize
from kinrec.utils.tensor_files import compute_checksum


def fit(
    data: Dataset,
    model: str | Model = DEFAULT_MODEL,
    *,
    where: str | None = None,
    seed: int = 0,
    device: Device = "auto",
    threads: int | None = None,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool = False,
    cluster: str | None = None,
    callbacks: Iterable[Callback] = (),
    tensorboard: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Recommender:
    """Fit a model. It selects unset hyperparameters on validation data, and then trains on all the data.

    Args:
        data: The result of `kinrec.load`.
        model: A name from `kinrec models`, the .json file that `tune` wrote, or a model such as `kinrec.DASO(dim=128)`.
        where: The standing rule: an SQL expression over an item's id and attributes that every listed item must meet.
        seed: On one CPU, the same data, seed and number of threads give the same model.
        device: Where networks are trained. "auto" selects a CUDA GPU if there is one and it is not busy.
        threads: The number of CPU threads. By default, as many as the affinity mask, cgroup quota and
            OMP_NUM_THREADS allow.
        progress: Whether to show progress bars when standard error is a terminal.
        checkpoint: A file in which a neural fit saves its state after each epoch. Delete it once the model is saved.
        resume: Whether to continue from that file. The result equals that of an uninterrupted fit.
        cluster: "local", or the address of a Ray cluster, to distribute the fit. `threads` is then per task.
        callbacks: Functions that receive an `EpochEnd` after each epoch, and can stop training.
        tensorboard: A directory in which to write the learning curves as TensorBoard logs.
        settings: Hyperparameters, if `model` is a name.
    """
    if not isinstance(data, Dataset):
        raise KinrecError(f"data must be the result of kinrec.load, got {type(data).__name__}.")
    check_fork_safety()
    check_device(device, cluster)
    if resume and cluster:
        raise KinrecError("A fit on a cluster keeps no checkpoint, so it cannot resume.")
    for name in sorted(settings.keys() & LoadOptions.__annotations__.keys()):
        raise KinrecError(f"{name} describes the data. Pass it to kinrec.load.").with_argument(name)
    standing_rule = resolve_standing_rule(where, data.items, data.attributes)
    model = resolve_model(model, settings)
    model.check_data(data.interactions)
    context = FitContext(data.interactions, check_seed(seed), resolve_thread_count(threads), device)
    opened_checkpoint = _open_checkpoint(None if cluster else checkpoint, resume, model, context)
    log_data_findings(data)
    with (
        open_callbacks(callbacks, tensorboard, model, cluster) as callbacks,
        connect_workers(cluster, threads, device) as workers,
        show_progress_bars(progress) as track,
    ):
        context = replace(context, progress=track, checkpoint=opened_checkpoint, workers=workers, callbacks=callbacks)
        try:
            return train_recommender(data, model, context, standing_rule)
        except DivergenceError:
            if opened_checkpoint:  # Resuming from it would diverge again.
                opened_checkpoint.remove_file()
            raise


def log_data_findings(data: Dataset) -> None:
    for finding in check(data).serious:
        logging.getLogger("kinrec").warning("%s", finding)


def _open_checkpoint(
    path: str | os.PathLike[str] | None, resume: bool, model: Model, context: FitContext
) -> Checkpoint | None:
    if resume and path is None:
        raise KinrecError("resume needs the checkpoint path of the interrupted fit.")
    if resume and not model.uses_torch:
        logging.getLogger("kinrec").warning("Only neural models keep checkpoints, so %s starts again.", model.name)
    if path is None or not model.uses_torch:
        return None
    with require_extra("neural"):
        from kinrec.training.devices import get_device

    check_writable(expand_path(path))
    tree, arrays = serialize(context.interactions)
    fit_identity = [version("kinrec"), model.name, model.model_dump(), context.seed, get_device(context).type, tree]
    return Checkpoint.open(expand_path(path), compute_checksum(json.dumps(fit_identity), arrays), resume)


def train_recommender(
    data: Dataset, model: Model, context: FitContext, standing_rule: str | None = None
) -> Recommender:
    """Fit on the interactions of `context`. All those of `data` count as seen."""
    model, start_time = model.adapt_to_data(context.interactions), time.time()
    result = model.fit(context)
    curve = [[epoch, ndcg] for epoch, ndcg in result.curve.items()]
    ablation_gains = [asdict(gain) for gain in result.ablation_gains]
    training = TrainingRecord(
        model.name,
        model.model_dump(),
        context.seed,
        result.best_params,
        result.validation_ndcg,
        curve,
        ablation_gains,
        list(result.notes),
        learning_curves=result.learning_curves.to_record(),
    )
    items = {name: domain.items for name, domain in data.domains.items()}
    snapshot = ModelSnapshot(
        data.users,
        items,
        context.interactions,
        result.scorer,
        model.bases,
        training,
        data.read_options,
        standing_rule,
        fallback_half_life=select_fallback_half_life(model, result, context.interactions),
        embeddings=tuple(result.embeddings),
        identity=ModelIdentity(fitted_at=format_time(time.time())),
        last_import_time=start_time,
    )
    return Recommender(snapshot, seen=data.interactions)


def resolve_model(model: str | Model, settings: dict[str, Any]) -> Model:
    if isinstance(model, str):
        return parse_model(model, settings)
    if not isinstance(model, Model):
        raise KinrecError(f"model must be a name, or an instance such as kinrec.DASO(), got {model!r}.")
    if settings:
        raise KinrecError(f"Pass {', '.join(settings)} to kinrec.{type(model).__name__}(...), with its other settings.")
    return model


def check_device(device: Device, cluster: str | None) -> None:
    if device not in get_args(Device):
        raise build_unknown_name_error("device", str(device), get_args(Device))
    if device == "cuda" and not cluster:
        with require_extra("neural"):
            import torch

        if not torch.cuda.is_available():
            raise KinrecError("PyTorch finds no CUDA GPU here. Use the device cpu or auto.")
