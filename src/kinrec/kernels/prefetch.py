"""Hints that start loading memory which a kernel will soon read. They change no result, and any address is safe."""

from collections.abc import Callable
from typing import Any, SupportsInt

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from kinrec.kernels.runtime import CsrArrays, compile_subroutine
from kinrec.utils.arrays import FloatArray

#: A loop over scattered embeddings prefetches those of the step this far ahead.
PREFETCH_DISTANCE = 4
CACHE_LINE_BYTES = 64


def _define_prefetch(_: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, int32 = cgutils.voidptr_t, ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        for_reading, high_locality, data_cache = int32(0), int32(3), int32(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), for_reading, high_locality, data_cache])

    return numba.void(address), generate_code


_prefetch_address: Callable[[SupportsInt], None] = intrinsic(_define_prefetch)


@compile_subroutine
def prefetch_row(table: FloatArray, row: int) -> None:
    address = np.int64(table.ctypes.data) + row * table.strides[0]
    for offset in range(0, table.strides[0], CACHE_LINE_BYTES):
        _prefetch_address(address + offset)


@compile_subroutine
def prefetch_sparse_row(matrix: CsrArrays, row: int) -> None:
    """Prefetch the first column indices of `row`."""
    _prefetch_address(np.int64(matrix.indices.ctypes.data) + matrix.indptr[row] * matrix.indices.itemsize)
