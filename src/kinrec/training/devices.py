"""The device, seed and thread count of PyTorch during a fit."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from kinrec.training.context import FitContext
from kinrec.training.cuda import translate_cuda_errors


def get_device(context: FitContext) -> torch.device:
    return torch.device("cuda" if context.uses_gpu else "cpu")


@contextmanager
def configure_torch(context: FitContext) -> Iterator[None]:
    """Apply `context.seed` and `context.threads`, and restore the caller's generators and thread count on exit."""
    previous_threads = torch.get_num_threads()
    torch.set_num_threads(context.threads)
    # Weight decay and softmax tails produce denormal numbers, which are slow on many CPUs.
    torch.set_flush_denormal(True)
    try:
        with (
            translate_cuda_errors(),
            torch.random.fork_rng(devices=[torch.cuda.current_device()] if context.uses_gpu else []),
            torch.enable_grad(),
        ):
            torch.default_generator.manual_seed(context.seed)
            if context.uses_gpu:
                torch.cuda.manual_seed(context.seed)
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(previous_threads)
