"""A vector of LANES float32 numbers for Numba, which LLVM lowers to the registers of whatever CPU it runs on.

Arrays are indexed as if flat, and nothing checks their bounds. uint16 stands for bfloat16. A cell is 32 bits: one
float32 or two bfloat16.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
# `matmul_tile` keeps ROWS vectors of sums, which fill half of the CPU's registers.
LANES, ROWS = (32, 8) if "+avx512f" in FEATURES else (16, 4)
_FLOATS, _INTS, _HALVES = (ir.VectorType(lane, LANES) for lane in (ir.FloatType(), ir.IntType(32), ir.IntType(16)))
_SIXTEEN = _INTS([16] * LANES)


class _Vector(types.Type):
    pass


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, _FLOATS)


VECTOR = _Vector(f"float32x{LANES}")


@intrinsic
def full(_: Any, number: Any) -> Any:
    return VECTOR(types.float32), lambda _, builder, __, values: broadcast(builder, values[0])


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    if array.dtype not in (types.float32, types.uint16):
        return None  # Numba then refuses to compile the kernel for this type.

    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address = address_in(context, builder, array, values)
        if array.dtype == types.float32:
            return read(builder, address, _FLOATS)
        return builder.bitcast(builder.shl(builder.zext(read(builder, address, _HALVES), _INTS), _SIXTEEN), _FLOATS)

    return VECTOR(array, types.intp), build


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, values: Any) -> None:
        address, lanes = address_in(context, builder, array, values), values[2]
        if array.dtype == types.uint16:
            lanes = builder.trunc(_to_bfloat16(builder, lanes), _HALVES)
        elif array.dtype in (types.int16, types.uint8):
            # Adding 1.5 * 2**23 rounds to a whole number, and leaves that in the lowest bits.
            whole = builder.bitcast(builder.fadd(lanes, _FLOATS([1.5 * 2**23] * LANES), flags=["contract"]), _INTS)
            lanes = builder.trunc(whole, ir.VectorType(ir.IntType(array.dtype.bitwidth), LANES))
        builder.store(lanes, builder.bitcast(address, lanes.type.as_pointer()), align=1)

    return types.void(array, types.intp, VECTOR), build


@intrinsic
def pack_pairs(_: Any, first: Any, second: Any) -> Any:
    """Round both vectors to bfloat16, and put each lane of the two into one cell."""

    def build(_: Any, builder: Any, __: Any, values: Any) -> Any:
        low, high = (_to_bfloat16(builder, value) for value in values)
        return builder.bitcast(builder.or_(low, builder.shl(high, _SIXTEEN)), _FLOATS)

    return VECTOR(VECTOR, VECTOR), build


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, values: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        return call(builder, name, ir.FloatType(), [ir.FloatType()(0), *values], fastmath=["reassoc"])

    return types.float32(VECTOR), build


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", ir.FloatType(), values, fastmath=["nnan"])

    return types.float32(VECTOR), build


@intrinsic
def as_exponent(_: Any, vector: Any) -> Any:
    """Shift the lowest bits of each lane into the exponent field, which gives a power of two."""

    def build(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(values[0], _INTS), _INTS([23] * LANES)), _FLOATS)

    return VECTOR(VECTOR), build


@intrinsic
def matmul_tile(_: Any, left: Any, steps: Any, rows: Any, right: Any, depth: Any, like: Any) -> Any:
    """Multiply ROWS rows of `left` by `right`, and return a vector for each row.

    A row has `depth` cells, in the type of the array `like`. `steps` has the strides of `left`, in cells: to the next
    row, and to the next cell. If it has fewer `rows` than ROWS, the last one repeats. `right` is `depth` vectors.
    """
    multiply_add = _multiply_add if like.dtype == types.float32 else _multiply_add_pairs

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lefts, rights = (context.make_array(signature.args[at])(context, builder, values[at]).data for at in (0, 3))
        (row_step, cell_step), count = cgutils.unpack_tuple(builder, values[1]), values[2]
        number, last = count.type, builder.sub(count, count.type(1))
        row_numbers = [
            builder.select(builder.icmp_signed("<", number(row), count), number(row), last) for row in range(ROWS)
        ]
        starts = [builder.gep(lefts, [builder.mul(row, row_step)]) for row in row_numbers]
        sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in starts]
        with cgutils.for_range(builder, values[4]) as loop:
            vector = read(builder, builder.gep(rights, [builder.mul(loop.index, number(LANES))]), _FLOATS)
            for start, into in zip(starts, sums):
                cell = broadcast(builder, builder.load(builder.gep(start, [builder.mul(loop.index, cell_step)])))
                builder.store(multiply_add(builder, cell, vector, builder.load(into)), into)
        return context.make_tuple(builder, signature.return_type, [builder.load(into) for into in sums])

    tile, two_steps = types.UniTuple(VECTOR, ROWS), types.UniTuple(types.intp, 2)
    return tile(left, two_steps, types.intp, right, types.intp, like), build


def _multiply_add(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, [a, b, sums])


def _multiply_add_pairs(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    if "+avx512bf16" not in FEATURES:
        for part in (lambda x: builder.shl(x, _SIXTEEN), lambda x: builder.and_(x, _INTS([-1 << 16] * LANES))):
            factors = [builder.bitcast(part(builder.bitcast(x, _INTS)), _FLOATS) for x in (a, b)]
            sums = _multiply_add(builder, factors[0], factors[1], sums)
        return sums
    results = []
    for first in (0, 16):
        register = ir.VectorType(ir.IntType(32), 16)(list(range(first, first + 16)))
        half_sums, *factors = (builder.shuffle_vector(x, x, register) for x in (sums, a, b))
        factors = [builder.bitcast(x, ir.VectorType(ir.IntType(32), 16)) for x in factors]
        results.append(call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", half_sums.type, [half_sums, *factors]))
    return builder.shuffle_vector(*results, _INTS(list(range(LANES))))


def broadcast(builder: Any, number: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, lanes)(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)(None))


def address_in(context: Any, builder: Any, array: Any, values: Any) -> Any:
    if array.layout != "C":
        raise TypeError("a kernel's arrays must be contiguous")
    return builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])


def read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=2)


def _to_bfloat16(builder: Any, vector: Any) -> Any:
    """The nearest bfloat16, in the low half of each lane."""
    return builder.lshr(builder.add(builder.bitcast(vector, _INTS), _INTS([0x8000] * LANES)), _SIXTEEN)


def call(builder: Any, name: str, result: Any, values: list[Any], **flags: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values, **flags)


def _define(function: Any, build: Callable[[Any, Any, Any], Any]) -> None:
    """Let kernels call the function on a vector and a second vector or a number."""
    type_callable(function)(lambda _: lambda a, b: VECTOR if a == VECTOR else None)

    @lower_builtin(function, _Vector, _Vector)
    @lower_builtin(function, _Vector, types.Number)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (a, b), kind = values, signature.args[1]
        return build(
            builder, a, b if kind == VECTOR else broadcast(builder, context.cast(builder, b, kind, types.float32))
        )


_define(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_define(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
_define(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define(max, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))
_define(min, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))
