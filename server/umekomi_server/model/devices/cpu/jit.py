"""Compiling a Numba kernel, and sharing its work among threads."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from numba.core.caching import FunctionCache

inlined = numba.njit(forceinline=True, error_model="numpy")  # for a function that only kernels call


class _Cache(FunctionCache):
    """Numba's own cache raises on a damaged file or a full disk. This one compiles the kernel again instead."""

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
    """Compile a function whose first arguments are `part` and `parts`, and run all its parts on threads.

    Callers leave those two arguments out. There is a part for each `grain` elements of the first array, up to torch's
    number of threads. Numba's own threads are not used, because they abort if two shards call a kernel at once.
    """

    def compile_kernel(function: Any) -> Callable[..., None]:
        compiled = numba.njit(function, nogil=True, error_model="numpy")
        with contextlib.suppress(RuntimeError):  # No folder can be written, so it is compiled at each start.
            compiled._cache = _Cache(function)

        def run(*arguments: Any) -> None:
            parts = min(arguments[0].size // grain, torch.get_num_threads()) or 1
            others = [_helpers().submit(compiled, part, parts, *arguments) for part in range(1, parts)]
            compiled(0, parts, *arguments)
            for other in others:
                other.result()

        return run

    return compile_kernel


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A view of the tensor. numpy has no bfloat16, so uint16 stands for it."""
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1024, "umekomi-kernel")  # It starts a thread only when none is idle.
