"""The private names of other libraries that umekomi uses, for want of public ones.

setup.cfg has an upper bound on each of these libraries. Raise it once these tests pass with the new version.
"""

import inspect
import pkgutil

import numba
import pytest


@pytest.mark.parametrize(
    "name",
    [
        "torch:ops.mkldnn._linear_pointwise.default",
        "torch:ops.mkldnn._reorder_linear_weight",
        "torch:_C.__file__",
        "numba.core.base:BaseContext.add_linking_libs",
        "numba.core.base:BaseContext.call_internal_no_propagate",
        "numba.core.caching:FunctionCache._index_key",
        "numba.core.caching:FunctionCache.flush",
        "numba.core.caching:FunctionCache.load_overload",
        "numba.core.caching:FunctionCache.save_overload",
        "numba.core.cgutils:for_range",
        "numba.core.registry:cpu_target.target_context",
    ],
)
def test_the_name_exists(name):
    assert pkgutil.resolve_name(name) is not None


def test_a_numba_function_keeps_its_cache_where_ours_is_put():
    assert hasattr(numba.njit(lambda: 0)._cache, "load_overload")


@pytest.mark.parametrize(
    ("name", "used_in"),
    [
        ("self.start_api_server(", "ray._private.node:Node.start_head_processes"),
        ("ray_constants.ENABLE_RAY_CLUSTER", "ray._private.services"),
    ],
)
def test_ray_still_goes_through_what_is_replaced_to_keep_it_private(name, used_in):
    assert name in inspect.getsource(pkgutil.resolve_name(used_in))
