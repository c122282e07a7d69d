"""What serves other people's apps uses only Flower's public names; our own server says when it cannot run."""

import ast
import subprocess
import sys
from importlib import import_module

import pytest
from commands import ROOT

from hedgerow import HedgerowError, protect
from hedgerow.flower import versions

PUBLIC = {"app", "client", "clientapp", "common", "serverapp", "serverapp.strategy", "server.strategy"}


def test_the_adapter_imports_only_what_flower_exports():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "hedgerow/flower").glob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("flwr")]
    assert len(imports) > 10
    for node in imports:
        assert node.module.removeprefix("flwr.") in PUBLIC
        assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__)
    assert not [a.name for node in nodes if isinstance(node, ast.Import) for a in node.names if "flwr" in a.name]


def test_protect_names_the_flower_that_it_needs(monkeypatch):
    monkeypatch.setattr(versions, "version", lambda name: "1.12.0")
    with pytest.raises(HedgerowError, match=r"Flower 1\.21 or newer, but 1\.12\.0"):
        protect(object(), "median")


@pytest.mark.skipif(versions.installed() == versions.SERVER, reason="the server runs on this Flower")
@pytest.mark.parametrize("command", ["server", "run --engine grpc"])
def test_the_server_says_that_it_needs_another_flower(command):
    ended = subprocess.run(
        [sys.executable, "-m", "hedgerow", *command.split()], capture_output=True, text=True, timeout=300
    )
    assert ended.returncode == 1 and "need Flower 1.42" in ended.stderr and "Traceback" not in ended.stderr
