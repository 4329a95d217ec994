"""Flower's internals are imported in three places, so that an upgrade of Flower has three to check."""

import ast
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("client_app", "conf", "server_app", "strategies", "task", "undrift")
ALLOWED = ("strategies/transport", "undrift/engines", "undrift/deploy/flower")
PUBLIC = (
    "flwr.app",
    "flwr.clientapp",
    "flwr.serverapp",
    "flwr.common",
    "flwr.client",
    "flwr.server",
)


def is_public(dotted):
    """Flower's own rule: each name on the way is in its parent's `__all__`."""
    if dotted == "flwr" or dotted in PUBLIC:
        return True
    parent, _, name = dotted.rpartition(".")
    return is_public(parent) and name in getattr(importlib.import_module(parent), "__all__", ())


def internals_in(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + alias.name for alias in node.names]
    return [name for name in names if name.split(".")[0] == "flwr" and not is_public(name)]


def test_the_check_tells_internals_from_the_public_api():
    source = "import flwr.supercore\nfrom flwr.common import FitIns, constant\nfrom flwr.server.strategy import Strategy"
    assert internals_in(source) == ["flwr.supercore", "flwr.common.constant"]


@pytest.mark.parametrize("package", PACKAGES)
def test_flowers_internals_stay_in_their_three_places(package):
    paths = [path.relative_to(ROOT) for path in (ROOT / package).rglob("*.py")]
    outside = [path for path in paths if not any(map(path.is_relative_to, ALLOWED))]
    found = {str(path): internals_in((ROOT / path).read_text()) for path in outside}
    assert {path: names for path, names in found.items() if names} == {}
