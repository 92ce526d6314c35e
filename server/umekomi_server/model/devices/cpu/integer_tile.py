"""The innermost loop of a linear layer in integers, written in LLVM's IR. Nothing in it checks bounds.

A cell is 32 bits: two int16, or four 8-bit integers. One instruction multiplies the numbers of two cells pairwise, and
adds all the products to an int32. It does that for each cell of a register.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from umekomi_server.model.devices.cpu.simd import FEATURES, LANES, VECTOR, broadcast, call, read

HAS_VNNI = "+avx512vnni" in FEATURES or "+avxvnni" in FEATURES
HAS_INT16 = "+avx512bw" in FEATURES if LANES == 32 else "+avx2" in FEATURES
# Inputs are cut into blocks of this many cells. A block's weights for LANES outputs fit in the L1 cache.
BLOCK_CELLS = 192
# The sums of a tile fill three quarters of the registers. Short tiles take the rows that are left over.
TILE_ROWS = 12 if LANES == 32 else 6
SHORT_TILE_ROWS = TILE_ROWS // 3

_REGISTER_CELLS = LANES // 2  # A vector is two registers.
_I32 = ir.IntType(32)
_INTS, _FLOATS = ir.VectorType(_I32, _REGISTER_CELLS), ir.VectorType(ir.FloatType(), _REGISTER_CELLS)


def _tile_of(rows: int) -> Any:
    @intrinsic
    def add_tile(
        _: Any, sums: Any, inputs: Any, steps: Any, weights: Any, starts: Any, depth: Any, scale: Any, prefetch: Any
    ) -> Any:
        """For one block and LANES outputs, add `(inputs @ weights) * step * scale` to each of the tile's rows of sums.

        `starts` says where the tile begins in each of the four arrays, in cells. A row of the inputs is BLOCK_CELLS
        after the one before, and has a step. The weights are a vector for each of the `depth` cells. Meanwhile, it
        prefetches later weights. `prefetch` has the distance to the first of those, and the stride, in bytes.
        """
        multiply_add = _multiply_add_int16 if inputs.dtype == types.int16 else _multiply_add_int8

        def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
            number = ir.IntType(64)
            arrays = [context.make_array(signature.args[at])(context, builder, values[at]).data for at in range(4)]
            sums, inputs, steps, weights = (
                builder.gep(builder.bitcast(array, _I32.as_pointer()), [start])
                for array, start in zip(arrays, cgutils.unpack_tuple(builder, values[4]))
            )
            first_ahead, stride_ahead = cgutils.unpack_tuple(builder, values[7])
            prefetched = builder.gep(builder.bitcast(weights, ir.IntType(8).as_pointer()), [first_ahead])
            halves = (0, _REGISTER_CELLS)
            totals = [[cgutils.alloca_once_value(builder, _INTS(None)) for _ in halves] for _ in range(rows)]

            with cgutils.for_range(builder, values[5]) as loop:
                vector = builder.gep(weights, [builder.mul(loop.index, number(LANES))])
                registers = [read(builder, builder.gep(vector, [number(half)]), _INTS) for half in halves]
                address = builder.gep(prefetched, [builder.mul(loop.index, stride_ahead)])
                call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _I32(0), _I32(2), _I32(1)])  # into L2
                column = builder.gep(inputs, [loop.index])
                for row in range(rows):
                    cell = builder.load(builder.gep(column, [number(row * BLOCK_CELLS)]))
                    cells = broadcast(builder, cell, _REGISTER_CELLS)
                    for total, register in zip(totals[row], registers):
                        builder.store(multiply_add(builder, builder.load(total), cells, register), total)

            for row in range(rows):
                step = read(builder, builder.gep(steps, [number(row)]), ir.FloatType())
                for total, half in zip(totals[row], halves):
                    scale = builder.shuffle_vector(
                        values[6], values[6], _INTS(list(range(half, half + _REGISTER_CELLS)))
                    )
                    scaled = builder.fmul(builder.sitofp(builder.load(total), _FLOATS), scale)
                    address = builder.gep(sums, [number(row * LANES + half)])
                    operands = [scaled, broadcast(builder, step, _REGISTER_CELLS), read(builder, address, _FLOATS)]
                    added = call(builder, f"llvm.fmuladd.v{_REGISTER_CELLS}f32", _FLOATS, operands)
                    builder.store(added, builder.bitcast(address, _FLOATS.as_pointer()), align=4)

        four, two = types.UniTuple(types.intp, 4), types.UniTuple(types.intp, 2)
        return types.void(sums, inputs, steps, weights, four, types.intp, VECTOR, two), build

    return add_tile


def _multiply_add_int16(builder: Any, totals: Any, inputs: Any, weights: Any) -> Any:
    if HAS_VNNI:
        return call(builder, f"llvm.x86.avx512.vpdpwssd.{32 * _REGISTER_CELLS}", _INTS, [totals, inputs, weights])
    name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 32 else "llvm.x86.avx2.pmadd.wd"
    factors = [builder.bitcast(cells, ir.VectorType(ir.IntType(16), LANES)) for cells in (inputs, weights)]
    return builder.add(totals, call(builder, name, _INTS, factors))


def _multiply_add_int8(builder: Any, totals: Any, inputs: Any, weights: Any) -> Any:
    """The inputs are unsigned, and the weights signed. LLVM gives AVX-VNNI the name of AVX-512's instruction."""
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * _REGISTER_CELLS}", _INTS, [totals, inputs, weights])


add_tile, add_short_tile = _tile_of(TILE_ROWS), _tile_of(SHORT_TILE_ROWS)
