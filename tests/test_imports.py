"""Imports run one way."""

import ast
import os
from pathlib import Path

import pytest

from tests.support.building import ROOT

LAYERS = [
    *("errors", "common", "storage", "format", "options", "reader", "export"),
    *("chat", "records", "sources", "tokenizer", "curate", "dedup", "report", "pipeline", "explore", "browse"),
    *("tasks", "flows"),
    *("integrations", "torch", "lightning", "tensorflow", "transformers", "__init__", "cli", "__main__"),
]
"""Each may import only those before it."""
READING = {"reader", "integrations", "torch", "lightning", "tensorflow", "transformers", "__init__"}
PACKAGE = ROOT / "shardmill"
FILES = [
    Path(top, name) for top, _, names in os.walk(PACKAGE, followlinks=True) for name in names if name[-3:] == ".py"
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1])
    if layer in READING:  # a training node loads nothing of building
        allowed &= {"errors", "common", "options", "storage", "format", *READING}
    files = [path for path in FILES if path.relative_to(PACKAGE).parts[0].removesuffix(".py") == layer]
    assert files
    for path in files:
        for top, second, *_ in ([*name.split("."), ""] for name in imports(path)):
            assert layer == "flows" or top not in ("prefect", "dask", "distributed"), path
            assert top != "shardmill" or second not in LAYERS or second in allowed, f"{path} imports {second}"


def test_every_module_has_a_layer():
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in FILES} == set(LAYERS)
