"""Imports flow one way, and a client stays small."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest
import tomli
from commands import ROOT

# A folder may import those in the rows above its own.
LAYERS = [
    {"common"},
    {"numerics", "models"},
    {"tasks"},
    {"strategies"},
    {"aggregation", "attacks"},
    {"flower"},
    {"experiment"},
    {"runs"},
    {"training"},
    {"algorithms", "observers"},
    {"client", "server"},
    {"engines"},
    {"study"},
    {"cli"},
]
# The one way up: `hedgerow.strategies` also offers each rule's Flower strategy, which it loads on first use.
EXCEPTIONS = {("strategies/__init__.py", "flower")}
PACKAGE = ROOT / "hedgerow"
FOLDERS = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
SOURCES = [path.relative_to(PACKAGE) for folder in sorted(FOLDERS) for path in (PACKAGE / folder).rglob("*.py")]


def imported_names(source, path):
    """The dotted names within Hedgerow that a file imports, however and wherever it does so."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), ".".join(("hedgerow", *path.parent.parts)))
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name.removeprefix("hedgerow.") for name in names if name.startswith("hedgerow."))


def imported_folders(source, path):
    return {name.partition(".")[0] for name in imported_names(source, path)} & FOLDERS


@pytest.mark.parametrize(
    "line",
    [
        "import hedgerow.cli",
        "import os, hedgerow.cli.console as c",
        "from hedgerow import cli",
        "from hedgerow.cli import main",
        "from .. import cli",
        "def later():\n    from ..cli.console import log",
    ],
)
def test_every_spelling_of_an_import_is_seen(line):
    assert imported_folders(line, Path("server/loop.py")) == {"cli"}


def test_imports_flow_one_way():
    rows = {folder: row for row, layer in enumerate(LAYERS) for folder in layer}
    assert rows.keys() == FOLDERS
    upward = {
        (path.as_posix(), other)
        for path in SOURCES
        for other in imported_folders((PACKAGE / path).read_text(), path) - {path.parts[0]}
        if rows[other] >= rows[path.parts[0]]
    }
    assert upward == EXCEPTIONS


def test_no_modules_import_each_other_in_a_circle():
    modules = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): path for path in SOURCES}
    graph = {}
    for module, path in modules.items():
        names = imported_names((PACKAGE / path).read_text(), path)
        homes = {name if name in modules else name.rpartition(".")[0] for name in names} - {module}
        graph[module] = {home for home in homes if (path.as_posix(), home.partition(".")[0]) not in EXCEPTIONS}
    assert set(TopologicalSorter(graph).static_order()) >= modules.keys()


def test_a_bare_checkout_imports_with_its_own_version():
    script = "import hedgerow, hedgerow.server; print(hedgerow.__version__)"
    found = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=ROOT, text=True)
    assert found.strip() == tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_a_client_imports_no_server_plotting_or_ray_code():
    script = "import sys, hedgerow.cli, hedgerow.engines.grpc.client, hedgerow.client.app; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "hedgerow.client.client" in modules
    assert not modules & {"hedgerow.server", "hedgerow.flower.strategy", "matplotlib", "ray", "numba", "pandas"}
