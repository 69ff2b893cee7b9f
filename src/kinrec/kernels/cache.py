"""The on-disk cache of compiled kernels.

Numba invalidates a cached function only when the file that defines it changes. A kernel also inlines subroutines and
constants from other files, so here the cache is invalidated when any of those files changes.
"""

import hashlib
import pickle
import zlib
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys

Dispatcher = TypeVar("Dispatcher")


@cache
def compute_source_hash() -> str:
    """Return the SHA-256 of all the source that kernels compile: this package, and the constants of `utils.arrays`."""
    sources = [source for source in files("kinrec.kernels").iterdir() if source.name.endswith(".py")]
    digest = hashlib.sha256(files("kinrec.utils").joinpath("arrays.py").read_bytes())
    for source in sorted(sources, key=lambda source: source.name):
        digest.update(source.read_bytes())
    return digest.hexdigest()


class VerifiedCacheFile(IndexDataCacheFile):  # type: ignore[misc]
    """Stores each data file with its source hash, key and CRC-32, and treats a mismatch as a miss.

    Damaged machine code still unpickles, and LLVM then aborts the process. Numba also writes the index before the data,
    so after an interrupted or concurrent write the index can name the code of older source or another signature.
    """

    def save(self, key: Any, data: Any) -> None:
        payload = self._dump(data)
        super().save(key, ((self._source_stamp, key, zlib.crc32(payload)), payload))

    def load(self, key: Any) -> Any:
        if (entry := super().load(key)) is None:
            return None
        header, payload = entry
        return pickle.loads(payload) if header == (self._source_stamp, key, zlib.crc32(payload)) else None


class KernelCache(FunctionCache):  # type: ignore[misc]
    """A Numba function cache that is keyed by `compute_source_hash`, and that treats a corrupt file as a miss."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = VerifiedCacheFile(self.cache_path, self._impl.filename_base, compute_source_hash())

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Unlike Numba's, this does not import the compiler's registries, a seventh of the time of a short command."""
        rtsys.initialize(target_context)
        try:
            return self._load_overload(signature, target_context)
        except Exception:  # Unpickling corrupt bytes can raise any exception.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        """Skip the write if the disk is full or a corrupt index could not be replaced: the kernel still runs."""
        with suppress(Exception):
            super().save_overload(signature, compile_result)


def enable_cache(dispatcher: Dispatcher) -> Dispatcher:
    """Cache `dispatcher` beside its source or in the user's cache directory, unless neither is writable."""
    with suppress(RuntimeError):
        dispatcher._cache = KernelCache(dispatcher.py_func)  # type: ignore[attr-defined]
    return dispatcher
