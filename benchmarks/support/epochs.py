"""The duration of one training epoch."""

from functools import partial

import numpy as np

import kinrec
from benchmarks.support.timing import measure_median
from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels.runtime import resolve_thread_count
from kinrec.models.ials.factorization import factorize
from kinrec.models.ials.joint import JointMatrix
from kinrec.models.ials.tuning import LossSearchSpace
from kinrec.models.initialization import WarmStart
from kinrec.models.neural import NeuralModel
from kinrec.models.warm_start import WarmStartModel
from kinrec.training.batches import BatchTrainer
from kinrec.training.context import Device, FitContext
from kinrec.training.matrices import UserBatch


def create_context(interactions: InteractionMatrices, device: Device = "auto") -> FitContext:
    return FitContext(interactions, threads=resolve_thread_count(None), device=device)


def measure_epoch(model: WarmStartModel, context: FitContext, repeat_count: int) -> float:
    """Return the median seconds of `repeat_count` epochs. Any warm start is an untuned iALS, and is not timed."""
    model, warm_start = model.adapt_to_data(context.interactions), None
    if model.warm_start:
        space, joint = LossSearchSpace({}), JointMatrix.from_interactions(context.interactions)
        loss = space.build_loss(space.initial_params, joint)
        factorization = factorize(joint, loss, model.embedding_dim, kinrec.IALS().iterations, context)
        warm_start = WarmStart.from_factorization(factorization)
    with model.create_training_scope(context):
        trainer, rng = model.create_trainer(context.interactions, warm_start, context), np.random.default_rng(0)
        if isinstance(model, NeuralModel):  # One untimed step initializes PyTorch.
            assert isinstance(trainer, BatchTrainer)
            trainer.step(UserBatch.from_indices(trainer.users[: model.batch_size], trainer.device), rng)
        return measure_median(partial(trainer.train_epoch, rng), repeat_count)
