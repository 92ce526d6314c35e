"""Imports run one way, as docs/architecture.md says."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FILES = {
    ".".join(file.relative_to(ROOT / top).with_suffix("").parts): file
    for top in ("client", "server", "shared")
    for file in (ROOT / top).rglob("*.py")
}
ABOVE_THE_WORK = (
    "zmq",
    "socket",
    "umekomi.",
    *(f"umekomi_server.{name}" for name in ("serving", "processes", "gateways")),
)


def imported_by(module):
    """With those inside functions. `from a import b` counts as `a.b`, where that is a module of ours."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {own if (own := f"{node.module}.{alias.name}") in FILES else node.module for alias in node.names}
    return {f"{name}.__init__" if f"{name}.__init__" in FILES else name for name in found}


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("umekomi_shared.", ("umekomi.", "umekomi_server")),
        ("umekomi.", ("umekomi_server", "torch")),
        ("umekomi_server.", ("umekomi.cli",)),
        (
            "umekomi_server.spec.",
            (*ABOVE_THE_WORK, "umekomi_server.outputs", "umekomi_server.text", "umekomi_server.model"),
        ),
        ("umekomi_server.outputs.", ABOVE_THE_WORK),
        ("umekomi_server.processes.", ("umekomi_server.serving", "umekomi_server.gateways")),
        ("umekomi_server.text.", (*ABOVE_THE_WORK, "umekomi_server.model", "torch")),
        ("umekomi_server.model.", (*ABOVE_THE_WORK, "umekomi_server.text")),
        ("umekomi_server.serving.", ("umekomi_server.gateways", "umekomi_server.training", "umekomi_server.corpus")),
    ],
)
def test_a_package_imports_nothing_above_or_beside_it(package, forbidden):
    modules = [module for module in FILES if module.startswith(package)]
    assert modules
    assert not [(module, name) for module in modules for name in imported_by(module) if name.startswith(forbidden)]


def test_no_module_imports_itself_by_way_of_others():
    order = graphlib.TopologicalSorter({module: imported_by(module) for module in FILES}).static_order()
    assert set(order) >= set(FILES)
