"""Running a Numba function on the OpenMP threads that torch already has.

They start within a microsecond or two, so even one sentence's linear layer is worth sharing. Python's threads take a
hundred times as long. Numba's own would compete with torch's for the cores, and some of its kinds abort if two shards
call at once.
"""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_BYTES, _I32, _I64 = ir.IntType(8).as_pointer(), ir.IntType(32), ir.IntType(64)
_THREAD_BODY = ir.FunctionType(ir.VoidType(), [_BYTES])
_GOMP_PARALLEL = ir.FunctionType(ir.VoidType(), [_THREAD_BODY.as_pointer(), _BYTES, _I32, _I32])


def _find_gomp_parallel() -> int:
    """GNU's, LLVM's and Intel's OpenMP all have this function. A torch that was built without OpenMP gives 0."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(function, ctypes.c_void_p).value or 0 if function else 0


# The address is passed on each call. Compiled into a kernel, it would keep the kernel from being cached.
GOMP_PARALLEL_ADDRESS = _find_gomp_parallel()


def on_threads(function: Any) -> Any:
    """Return `run(gomp_parallel, parts, arguments)`, for compiled code to call.

    That calls `function(part, parts, *arguments)` for each part, and returns False if any of those calls raised.
    """

    @intrinsic
    def run(_: Any, gomp_parallel: Any, parts: Any, arguments: Any) -> Any:
        argument_types = (types.int64, types.int64, *arguments.types)
        function.compile(argument_types)
        compiled = function.overloads[argument_types]

        def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            address, count, packed = values
            # What the threads share: the next part to take, a flag of failure, the number of parts, and the arguments.
            fields = cgutils.make_anonymous_struct(builder, [_I64(0), _I64(0), count, packed])
            shared = cgutils.alloca_once_value(builder, fields)
            body = _thread_body(context, builder.module, compiled, shared.type)
            data = builder.bitcast(shared, _BYTES)
            is_shared = builder.and_(builder.icmp_signed(">", count, _I64(1)), cgutils.is_not_null(builder, address))
            with builder.if_else(is_shared) as (on_several_threads, on_this_thread):
                with on_several_threads:
                    parallel = builder.inttoptr(address, _GOMP_PARALLEL.as_pointer())
                    # Like torch, it asks for the default number of threads. Any other would resize OpenMP's team.
                    builder.call(parallel, [body, data, _I32(0), _I32(0)])
                with on_this_thread:
                    builder.call(body, [data])
            return cgutils.is_null(builder, builder.load(cgutils.gep_inbounds(builder, shared, 0, 1)))

        return types.boolean(types.int64, types.int64, arguments), build

    return run


def _thread_body(context: Any, module: Any, compiled: Any, shared_type: Any) -> Any:
    """The function that each thread runs. It takes parts until none is left."""
    body = ir.Function(module, _THREAD_BODY, module.get_unique_name("thread_body"))
    body.linkage = "internal"
    body.attributes.add("noinline")  # Otherwise the kernel is compiled a second time, into its caller.
    builder = ir.IRBuilder(body.append_basic_block())
    shared = builder.bitcast(body.args[0], shared_type)
    next_part, has_failed, count, packed = (cgutils.gep_inbounds(builder, shared, 0, field) for field in range(4))
    take, work, done = (body.append_basic_block(name) for name in ("take", "work", "done"))
    builder.branch(take)

    builder.position_at_end(take)
    part, parts = builder.atomic_rmw("add", next_part, _I64(1), "monotonic"), builder.load(count)
    builder.cbranch(builder.icmp_signed("<", part, parts), work, done)

    builder.position_at_end(work)
    arguments = [part, parts, *cgutils.unpack_tuple(builder, builder.load(packed))]
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, arguments)
    with builder.if_then(status.is_error):
        builder.store(_I64(1), has_failed)
    builder.branch(take)

    builder.position_at_end(done)
    builder.ret_void()
    return body
