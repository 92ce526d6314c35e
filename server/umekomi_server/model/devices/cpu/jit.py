"""Compiling a Numba kernel, and sharing its work among threads."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.core.caching import FunctionCache

from umekomi_server.model.devices.cpu.openmp import GOMP_PARALLEL_ADDRESS, on_threads

# Numba's wrappers for callers in Python and C take long to compile, and only a kernel's entry needs one.
_compile_inner = functools.partial(numba.njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = _compile_inner(forceinline=True)  # for a function that only kernels call
NO_ROWS = np.empty((0, 0), np.float32)  # for an array that is left out. None would have the kernel compiled again.
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).digest()


class _Cache(FunctionCache):
    """Numba's own cache raises on a damaged file or a full disk. This one compiles the kernel again instead."""

    def _index_key(self, *key: Any) -> Any:
        """Numba notices changes only in a kernel's own file, but kernels compile in code from the files beside it."""
        return *super()._index_key(*key), _SOURCE_DIGEST

    def load_overload(self, *key: Any) -> Any:
        try:
            return super().load_overload(*key)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *entry: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(*entry)


def kernel(grain: int) -> Callable[[Any], Callable[..., None]]:
    """Compile a function whose first arguments are `part` and `parts`, and run all its parts on torch's threads.

    Callers leave those two arguments out. There is a part for each `grain` elements of the first array, up to the
    number of threads that torch would give the caller.
    """

    def compile_kernel(function: Any) -> Callable[..., None]:
        run_parts = on_threads(_compile_inner(function))

        def entry(gomp_parallel: int, parts: int, *arguments: Any) -> bool:
            return run_parts(gomp_parallel, parts, arguments)

        entry.__qualname__ = f"{function.__qualname__}_on_threads"  # Each kernel's symbol must have its own name.
        compiled = numba.njit(entry, nogil=True, no_cfunc_wrapper=True)
        with contextlib.suppress(RuntimeError):  # No folder can be written, so it is compiled at each start.
            compiled._cache = _Cache(function)

        def run(*arguments: Any) -> None:
            parts = min(arguments[0].size // grain, torch.get_num_threads()) or 1
            if not compiled(GOMP_PARALLEL_ADDRESS, parts, *arguments):
                raise RuntimeError(f"the kernel {function.__name__} failed, perhaps for want of memory")

        return run

    return compile_kernel


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A view of the tensor. numpy has no bfloat16, so uint16 stands for it."""
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()
