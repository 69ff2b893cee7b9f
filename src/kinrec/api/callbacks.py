"""The `callbacks` and `tensorboard` arguments of `kinrec.fit`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from kinrec.models import Model
from kinrec.models.iterative import IterativeModel
from kinrec.training.callbacks import Callback, open_tensorboard_logger
from kinrec.utils.errors import KinrecError
from kinrec.utils.paths import expand_path


@contextmanager
def open_callbacks(
    callbacks: Iterable[Callback], tensorboard: str | os.PathLike[str] | None, model: Model, cluster: str | None
) -> Iterator[tuple[Callback, ...]]:
    """Validate the arguments, and yield `callbacks` followed by the TensorBoard logger, if any."""
    if not (isinstance(callbacks, Iterable) and all(map(callable, callbacks := tuple(callbacks)))):
        raise KinrecError(f"callbacks must be a list of functions that take one argument, got {callbacks!r}.")
    if (callbacks or tensorboard) and not isinstance(model, IterativeModel):
        raise KinrecError(
            f"callbacks and tensorboard need a model that trains in epochs, such as daso, cal or bpr, got {model.name}."
        )
    if (callbacks or tensorboard) and cluster:
        raise KinrecError("callbacks and tensorboard cannot be combined with cluster. Use learning_curves() instead.")
    if not tensorboard:
        yield tuple(callbacks)
        return
    with open_tensorboard_logger(expand_path(tensorboard)) as log_epoch:
        yield *callbacks, log_epoch
