"""Numba kernels for what lies between a CPU's matrix products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from umekomi_server.model.devices.cpu.jit import inlined, kernel
from umekomi_server.model.devices.cpu.simd import LANES, ROWS, as_exponent, full, load, paired, product, store, total

_LANE_NUMBERS = np.arange(LANES, dtype=np.float32)


@kernel(grain=1 << 20)
def add_norm(part: int, parts: int, x: Any, residual: Any, gain: Any, bias: Any, eps: float, out: Any) -> None:
    rows, width = x.shape
    for row in range(part * rows // parts, (part + 1) * rows // parts):
        start, sums, squares = row * width, full(0), full(0)
        for at in range(start, start + width, LANES):
            value = load(x, at) + load(residual, at)
            store(out, at, value)
            sums = sums + value
        mean = total(sums) / width
        for at in range(start, start + width, LANES):
            squares = squares + (load(out, at) - mean) * (load(out, at) - mean)
        scale = 1 / math.sqrt(total(squares) / width + eps)
        for at in range(0, width, LANES):
            store(out, start + at, (load(out, start + at) - mean) * scale * load(gain, at) + load(bias, at))


@kernel(grain=1 << 18)
def attention(part: int, parts: int, qkv: Any, ends: Any, heads: int, reach: int, out: Any) -> None:
    """Queries go LANES at a time, one in each place of a vector, so that softmax runs down whole vectors."""
    width, per_cell = out.shape[1], 4 // qkv.itemsize
    head, start = width // heads, 0
    while start < len(ends) and start < ends[start] <= len(ends):
        window, length = qkv[start : ends[start]], ends[start] - start
        # Scores have a vector for each key. So have values, in a strip for each LANES of a head's columns.
        strip = (length + ROWS) * LANES
        queries, scores, values = _scratch(head * LANES), _scratch(strip), _scratch(head // LANES * strip)
        shares = _scratch(LANES)
        for column in range(part * head, width, parts * head):
            for at in range(0, head, LANES):
                _lay_out(window, 2 * width + column + at, 3 * width, length, values[at // LANES * strip :], qkv)
            for first in range(0, length, LANES):
                count = min(LANES, length - first)
                near, far = max(0, first - reach) // 2 * 2, min(length, first + count + reach)  # from a cell's edge
                _score(window[first : first + count], window[near:far], column, head, queries, scores)
                if reach < length:
                    _mask(scores, far - near, first - near, reach)
                store(shares, 0, full(1) / _exponentiate(scores, far - near, math.log2(math.e) / math.sqrt(head)))
                depth = _lay_out(scores, 0, LANES, far - near, scores, qkv)  # It never writes ahead of its reading.
                rows = out[start + first : start + first + count]
                for at in range(0, head, LANES):
                    in_reach = values[at // LANES * strip + near // per_cell * LANES :]
                    _blend(scores, shares, in_reach, depth, rows, column + at)
        start += length
    out[start:] = 0


@inlined
def _score(asking: Any, asked: Any, column: int, head: int, queries: Any, out: Any) -> None:
    """One head's products of the queries in some rows of qkv with the keys in others."""
    per_cell, width = 4 // asking.itemsize, asking.shape[1] // 3
    row_cells, depth = 3 * width // per_cell, head // per_cell
    _transpose(asking.reshape(-1).view(np.float32)[column // per_cell :], row_cells, len(asking), depth, queries)
    keys = asked.reshape(-1).view(np.float32)[(width + column) // per_cell :]
    for key in range(0, len(asked), ROWS):
        tile = product(keys[key * row_cells :], (row_cells, 1), len(asked) - key, queries, depth, asked)
        for row, score in enumerate(tile):
            store(out, (key + row) * LANES, score)


@inlined
def _blend(weights: Any, shares: Any, values: Any, depth: int, out: Any, column: int) -> None:
    """LANES columns of each query's weighted mean of the values."""
    for query in range(0, len(out), ROWS):
        for row, blend in enumerate(product(weights[query:], (1, LANES), ROWS, values, depth, out)):
            if query + row < len(out):
                store(out, (query + row) * out.shape[1] + column, blend * shares[query + row])


@inlined
def _scratch(size: int) -> Any:
    """It begins at a cache line."""
    cells = np.empty(size + 16, np.float32)
    return cells[-(cells.ctypes.data // 4) & 15 :]


@inlined
def _transpose(cells: Any, row_cells: int, rows: int, depth: int, out: Any) -> None:
    for cell in range(depth):
        store(out, cell * LANES, full(0))
    for row in range(rows):
        for cell in range(depth):
            out[np.uintp(cell * LANES + row)] = cells[np.uintp(row * row_cells + cell)]


@inlined
def _lay_out(source: Any, first: int, stride: int, count: int, out: Any, like: Any) -> int:
    """Vectors as cells of the type of `like`, in which `product` runs down them. Returns their depth."""
    if like.itemsize == 4:
        for at in range(count):
            store(out, at * LANES, load(source, first + at * stride))
        return count
    for at in range(0, count, 2):
        second = load(source, first + (at + 1) * stride) if at + 1 < count else full(0)
        store(out, at // 2 * LANES, paired(load(source, first + at * stride), second))
    return (count + 1) // 2


@inlined
def _mask(scores: Any, keys: int, first_query: int, reach: int) -> None:
    for key in range(keys):
        distance = load(_LANE_NUMBERS, 0) + (first_query - key)
        store(scores, key * LANES, load(scores, key * LANES) - max(distance * distance - reach * reach, 0) * 1e30)


@inlined
def _exponentiate(scores: Any, keys: int, scale: float) -> Any:
    """The numerators of softmax, in place. Returns its denominators."""
    best, mass = load(scores, 0), full(0)
    for at in range(0, keys * LANES, LANES):
        best = max(best, load(scores, at))
    for at in range(0, keys * LANES, LANES):
        weight = _exp2((load(scores, at) - best) * scale)
        store(scores, at, weight)
        mass = mass + weight
    return mass


@inlined
def _exp2(x: Any) -> Any:
    """Within 3e-7 for x up to 0. Adding 1.5 * 2**23 rounds to a whole number, and leaves that in the lowest bits."""
    x, shift = max(x, -127), 1.5 * 2**23 + 127
    whole = x + shift
    rest = x - (whole - shift)
    high_terms = ((rest * 0.0013276471 + 0.0096755413) * rest + 0.0555071327) * rest + 0.2402211972
    return ((high_terms * rest + 0.6931469671) * rest + 1.0000000717) * as_exponent(whole)
