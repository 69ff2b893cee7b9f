"""Vectors of eight float32 lanes for kernels, which LLVM lowers to the SIMD instructions of the host CPU.

Numba vectorizes long loops, but not the few operations on one short row that a sparse traversal makes at each entry.
Every operation here is elementwise, so a lane rounds as scalar code does. None can be called from Python.
"""

import operator
from collections.abc import Callable
from typing import Any, Protocol, SupportsFloat, SupportsInt

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from kinrec.utils.arrays import FloatArray

LANE_COUNT = 8
LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)


class Vector(Protocol):
    """The static type of a vector. A scalar on the right of an operator must be float32, and is broadcast."""

    def __add__(self, other: "Vector") -> "Vector": ...
    def __mul__(self, other: "Vector | SupportsFloat") -> "Vector": ...


class VectorType(types.Type):  # type: ignore[misc]
    """The Numba type of a vector."""


VECTOR = VectorType("float32x8")
register_model(VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, LLVM_VECTOR))


def _insert_lanes(builder: Any, lanes: list[Any]) -> Any:
    vector = ir.Constant(LLVM_VECTOR, ir.Undefined)
    for index, lane in enumerate(lanes):
        vector = builder.insert_element(vector, lane, ir.IntType(32)(index))
    return vector


def _get_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(data, LLVM_VECTOR.as_pointer()), [index])


def _is_vector_array(array: Any) -> bool:
    return bool(array.dtype == types.float32 and array.layout == "C")


def _define_load(_: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, signature, arguments), align=4)

    return (VECTOR(array, index), generate_code) if _is_vector_array(array) else None


def _define_store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_vector_pointer(context, builder, signature, arguments), align=4)

    return (types.void(array, index, VECTOR), generate_code) if _is_vector_array(array) else None


def _define_build(_: Any, lanes: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = [builder.extract_value(arguments[0], index) for index in range(len(lanes))]
        values = [context.cast(builder, *pair, types.float32) for pair in zip(values, lanes, strict=True)]
        return _insert_lanes(builder, values + [ir.FloatType()(0)] * (LANE_COUNT - len(values)))

    return VECTOR(lanes), generate_code


def _define_broadcast(_: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _insert_lanes(builder, [arguments[0]] * LANE_COUNT)

    return VECTOR(types.float32), generate_code


def _define_select(_: Any, value: Any, bound: Any, if_true: Any, if_false: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<=", *arguments[:2]), *arguments[2:])

    return VECTOR(VECTOR, VECTOR, VECTOR, VECTOR), generate_code


def _register_operator(function: Callable[[Any, Any], Any], instruction: str) -> None:
    def infer_type(left: Any, right: Any) -> Any:
        return VECTOR if left == VECTOR and right in (VECTOR, types.float32) else None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = arguments
        right = right if signature.args[1] == VECTOR else _insert_lanes(builder, [right] * LANE_COUNT)
        return getattr(builder, instruction)(left, right)

    type_callable(function)(lambda _: infer_type)
    for right_type in VectorType, types.float32:
        lower_builtin(function, VectorType, right_type)(generate_code)


_register_operator(operator.add, "fadd")
_register_operator(operator.mul, "fmul")

#: Read and write the elements from `LANE_COUNT * index` of a C-contiguous float32 array. Bounds are not checked.
load_vector: Callable[[FloatArray, SupportsInt], Vector] = intrinsic(_define_load)
store_vector: Callable[[FloatArray, SupportsInt, Vector], None] = intrinsic(_define_store)
#: Return the vector of a tuple of at most LANE_COUNT numbers. The remaining lanes are 0.
build_vector: Callable[[tuple[SupportsFloat, ...]], Vector] = intrinsic(_define_build)
broadcast_scalar: Callable[[SupportsFloat], Vector] = intrinsic(_define_broadcast)
#: Return `if_true if value <= bound else if_false` in each lane, for the arguments value, bound, if_true, if_false.
select_at_most: Callable[[Vector, Vector, Vector, Vector], Vector] = intrinsic(_define_select)
