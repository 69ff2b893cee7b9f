"""Whether a CUDA GPU can take a fit, and what its resource errors mean for the user."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from kinrec.utils.errors import KinrecError

#: With less free memory than this, other processes occupy the GPU, and even a small fit would fail.
MIN_FREE_BYTES = 2**30
#: Only PyTorch's allocator raises OutOfMemoryError. CUDA and its libraries give a RuntimeError with one of these texts.
OUT_OF_MEMORY_TEXTS = ("CUDA out of memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
BUSY_TEXT = "busy or unavailable"


def is_gpu_usable() -> bool:
    """Return whether a CUDA GPU exists, accepts this process and has free memory. A busy one is logged."""
    import torch

    if not torch.cuda.is_available():
        return False
    try:
        # Memory that this process's caching allocator has reserved, but not allocated, is free to it too.
        free_bytes = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
    else:
        if free_bytes >= MIN_FREE_BYTES:
            return True
        reason = f"{free_bytes / 1e9:.2f} GB of its memory is free"
    logging.getLogger("kinrec").warning("The GPU is busy (%s), so training runs on the CPU.", reason)
    return False


@contextmanager
def translate_cuda_errors() -> Iterator[None]:
    """Raise a KinrecError for a GPU that is out of memory or held by another process."""
    try:
        yield
    except RuntimeError as error:
        if any(text in str(error) for text in OUT_OF_MEMORY_TEXTS):
            raise KinrecError(
                "The GPU ran out of memory. Lower batch_size or dim, stop other processes on the GPU, or set device "
                "to cpu."
            ) from error
        if BUSY_TEXT in str(error):
            raise KinrecError("The GPU is busy or unavailable. Set device to cpu or auto.") from error
        raise
