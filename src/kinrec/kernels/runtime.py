"""Kernel compilation and threading.

Kernels release the GIL and run on Python threads, each over its own block of rows. Unlike Numba's threading layers,
that is safe both after a fork and under concurrent callers.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable
from threadpoolctl import ThreadpoolController

from kinrec.kernels.cache import enable_cache
from kinrec.utils.arrays import FloatArray, IntArray, SparseMatrix
from kinrec.utils.errors import check_count
from kinrec.utils.processes import get_cpu_count, get_default_thread_count

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")
#: Applies a function to each block, possibly in parallel, and returns the results in order.
BlockMapper = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]

JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
#: Sums may be reordered so that they vectorize; infinities keep their meaning.
FASTMATH_FLAGS = {"reassoc", "contract", "nsz"}


class CsrArrays(NamedTuple):
    """A CSR matrix with fixed index dtypes, so that each kernel is compiled once.

    `indices` is unsigned, which removes the negative-index check wherever a column is used as an index.
    """

    indptr: IntArray
    indices: IntArray
    data: FloatArray

    @staticmethod
    def from_matrix(matrix: SparseMatrix) -> "CsrArrays":
        columns = matrix.indices.astype(np.int32, copy=False).view(np.uint32)
        return CsrArrays(matrix.indptr.astype(np.int64), columns, matrix.data)

    @staticmethod
    def from_pattern(matrix: SparseMatrix) -> "CsrArrays":
        """Return `matrix` without values. In a sparse product, each of its entries counts as 1."""
        return CsrArrays.from_matrix(matrix).replace_values(np.empty(0, np.float32))

    def replace_values(self, values: FloatArray) -> "CsrArrays":
        return CsrArrays(self.indptr, self.indices, values)


def compile_kernel(function: Function) -> Function:
    """Compile `function` on its first call, and cache the machine code.

    Each NumPy function takes seconds to compile, so kernels use explicit loops.
    """
    return enable_cache(cast(Function, numba.njit(**JIT_OPTIONS, fastmath=FASTMATH_FLAGS)(function)))


def compile_scalar_kernel(function: Function) -> Function:
    """Like `compile_kernel`, for loops with random memory access, which vectorization would slow down."""
    return enable_cache(cast(Function, numba.njit(**JIT_OPTIONS, fastmath=False)(function)))


def compile_subroutine(function: Function) -> Function:
    """Make `function` callable from kernels. It is compiled and cached only inside them; outside it is Python."""
    return cast(Function, register_jitable(**JIT_OPTIONS, fastmath=FASTMATH_FLAGS)(function))


def compile_scalar_subroutine(function: Function) -> Function:
    """Like `compile_subroutine`, without vectorized sums."""
    return cast(Function, register_jitable(**JIT_OPTIONS, fastmath=False)(function))


def resolve_thread_count(threads: int | None) -> int:
    """Return `threads`, capped at the CPUs that this process may use, or the default thread count for None."""
    return get_default_thread_count() if threads is None else min(check_count("threads", threads), get_cpu_count())


def split_range(length: int, block_size: int) -> list[slice]:
    """Split range(length) into consecutive slices of at most `block_size` indices."""
    return [slice(start, min(start + block_size, length)) for start in range(0, length, block_size)]


@cache
def _list_blas_libraries() -> list[Any]:
    import_module("scipy.linalg")  # Kernels multiply matrices with its BLAS, which must be loaded to be limited.
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _SingleThreadedBlas:
    """A reference-counted limit of one BLAS thread, since that limit applies to the whole process."""

    def __init__(self) -> None:
        self._lock, self._reference_count = threading.Lock(), 0
        self._thread_counts: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._reference_count:
                self._thread_counts = [(library, library.get_num_threads()) for library in _list_blas_libraries()]
                for library, _ in self._thread_counts:
                    library.set_num_threads(1)
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                for library, thread_count in self._thread_counts:
                    library.set_num_threads(thread_count)


single_threaded_blas = _SingleThreadedBlas()


@contextmanager
def create_block_mapper(threads: int) -> Iterator[BlockMapper]:
    """Yield a `BlockMapper` on `threads` threads. BLAS is limited to one, as its idle threads would busy-wait."""
    with single_threaded_blas, ThreadPoolExecutor(threads) if threads > 1 else nullcontext() as pool:
        yield lambda function, blocks: list((pool.map if pool else map)(function, blocks))


def run_with_block_mapper(function: Callable[[BlockMapper, Any], Result], threads: int, shard: Any) -> Result:
    """Return `function(map_blocks, shard)`. Unlike a `BlockMapper`, a partial of this can be sent to a worker."""
    with create_block_mapper(threads) as map_blocks:
        return function(map_blocks, shard)


def map_index_blocks(
    function: Callable[[IntArray], Result], length: int, block_size: int, threads: int
) -> list[Result]:
    """Call `function` with each block of at most `block_size` indices of range(length)."""
    if 0 < length <= block_size:
        with single_threaded_blas:
            return [function(np.arange(length))]
    with create_block_mapper(threads) as map_blocks:
        return map_blocks(function, [np.arange(block.start, block.stop) for block in split_range(length, block_size)])
