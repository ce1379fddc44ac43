"""A Numba type for a SIMD vector of LANES float32 values, which stays in registers.

Left to itself LLVM vectorises only innermost loops, so OMP's sums go through memory at each term,
which is four times slower. LLVM maps this type to the processor's own vectors, of any width.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, overload, register_model

LANES = 32
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_LANE_NUMBERS = _VECTOR([float(lane) for lane in range(LANES)])
_INT, _BYTE = ir.IntType(32), ir.IntType(8)
_CACHE_LINE = 64  # bytes


class _Lanes(types.Type):
    pass


_lanes = _Lanes("Lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), _VECTOR.as_pointer())


def _broadcast(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), number, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, LANES)(None))


def _call(builder: Any, name: str, result: Any, given: list[Any], **flags: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in given])
    return builder.call(
        get_or_insert_function(builder.module, kind, f"llvm.{name}"), given, **flags
    )


def _reduce(builder: Any, name: str, vector: Any) -> Any:
    name = f"vector.reduce.{name}.v{LANES}f32"
    return _call(builder, name, ir.FloatType(), [vector], fastmath=("fast",))


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """The values of a C-ordered float32 array from a flat offset on. Bounds are not checked."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=4)

    return _lanes(array, types.int64), build


@intrinsic
def masked_load(_: Any, array: Any, offset: Any, count: Any) -> Any:
    """As load, but at most so many values are read, and the other lanes are zero."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wanted = builder.fcmp_ordered("<", _LANE_NUMBERS, _broadcast(builder, args[2]))
        address = _address(context, builder, signature, args)
        given = [address, _INT(4), wanted, _VECTOR(None)]
        return _call(builder, f"masked.load.v{LANES}f32.p0", _VECTOR, given)

    return _lanes(array, types.int64, types.float32), build


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start fetching what load would read. An offset past the array's end is harmless."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first = builder.bitcast(_address(context, builder, signature, args), _BYTE.as_pointer())
        for byte in range(0, 4 * LANES, _CACHE_LINE):
            # The constants mean: for reading, into every level of cache, and data rather than code.
            given = [builder.gep(first, [_INT(byte)]), _INT(0), _INT(3), _INT(1)]
            _call(builder, "prefetch.p0", ir.VoidType(), given)

    return types.void(array, types.int64), build


@intrinsic
def store(_: Any, array: Any, offset: Any, values: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args), align=4)

    return types.void(array, types.int64, _lanes), build


@intrinsic
def broadcast(_: Any, number: Any) -> Any:
    """One number in every lane."""
    return _lanes(types.float32), lambda context, builder, signature, args: _broadcast(
        builder, *args
    )


@intrinsic
def if_greater(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args[:2]), *args[2:])

    return _lanes(_lanes, _lanes, _lanes, _lanes), build


@intrinsic
def argmax(_: Any, scores: Any, offsets: Any) -> Any:
    """The index of the highest score: its lane plus that lane's offset. Ties go to the first."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        top = _broadcast(builder, _reduce(builder, "fmax", args[0]))
        is_top = builder.bitcast(builder.fcmp_unordered(">=", args[0], top), _INT)
        lane = builder.cttz(is_top, ir.IntType(1)(1))
        offset = builder.fptosi(builder.extract_element(args[1], lane), _INT)
        return builder.zext(builder.add(offset, lane), ir.IntType(64))

    return types.int64(_lanes, _lanes), build


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=("contract",))

        return _lanes(_lanes, _lanes), build

    @overload(symbol)
    def typed(left, right):  # type: ignore[no-untyped-def]  # Numba wants the lambda's signature
        return (lambda left, right: apply(left, right)) if left == right == _lanes else None


_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
