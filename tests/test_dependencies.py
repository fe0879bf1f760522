"""What the source takes from other packages is declared in pyproject.toml, or listed in private_names.py."""

import ast
import re
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.private_names import OF_BUILDING_AND_READING, PRIVATE_NAMES
from tests.support.building import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
USERS_EXTRAS = [lines for name, lines in PROJECT["optional-dependencies"].items() if name not in ("dev", "benchmark")]
REQUIREMENTS = [Requirement(line) for lines in [PROJECT["dependencies"], *USERS_EXTRAS] for line in lines]
PACKAGE_OF_MODULE = {"backports": "backports-zstd", "fasttext": "fasttext-community", "yaml": "pyyaml"}
STANDARD_MODULES = {*sys.stdlib_module_names, "compression"}  # That came with Python 3.14.
DOCUMENTED_BY_PYTHON = {"_asdict", "_replace", "_fields", "_make", "_exit"}

SOURCE_FILES = [path for folder in ("shardmill", "tasks", "flows") for path in (ROOT / folder).rglob("*.py")]
NODES_BY_FILE = [list(ast.walk(ast.parse(path.read_text()))) for path in SOURCE_FILES]
NODES = [node for nodes in NODES_BY_FILE for node in nodes]


def imported_names():
    for node in NODES:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "import_extra":
            module = node.args[0]
            yield module.value if isinstance(module, ast.Constant) else "shardmill"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_every_package_that_is_imported_is_declared():
    modules = {name.partition(".")[0] for name in imported_names()} - STANDARD_MODULES - {"shardmill"}
    imported = {canonicalize_name(PACKAGE_OF_MODULE.get(module, module)) for module in modules}
    assert imported - {canonicalize_name(requirement.name) for requirement in REQUIREMENTS} == set()


def names_defined(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.attr if isinstance(node, ast.Attribute) else node.id


def attributes_of_other_packages():
    """An attribute of `self` is ours if any of our files defines it. Any other is ours only if its own file does."""
    defined_anywhere = set(names_defined(NODES))
    for nodes in NODES_BY_FILE:
        defined_here = set(names_defined(nodes))
        for node in nodes:
            if isinstance(node, ast.Attribute):
                is_of_self = getattr(node.value, "id", None) == "self"
                if node.attr not in (defined_anywhere if is_of_self else defined_here):
                    yield node.attr


def test_every_private_name_of_another_package_is_listed():
    imported = {step for name in imported_names() if not name.startswith("shardmill.") for step in name.split(".")}
    used = set(filter(is_private, {*imported, *attributes_of_other_packages()})) - DOCUMENTED_BY_PYTHON
    assert "_strip_protocol" in used
    assert used - {private.name for private in PRIVATE_NAMES} == set()


@pytest.mark.parametrize("private", OF_BUILDING_AND_READING, ids=str)
def test_a_private_name_is_still_there(private):
    private.check()


def test_each_listed_name_is_still_used_where_the_list_says():
    for private in PRIVATE_NAMES:
        assert private.name.removesuffix("_loop") in (ROOT / private.used_in).read_text(), str(private)


@pytest.mark.parametrize("package", sorted({private.package for private in PRIVATE_NAMES} - {"python"}))
def test_a_package_whose_private_names_are_used_has_an_upper_bound(package):
    requirements = [requirement for requirement in REQUIREMENTS if requirement.name == package]
    assert requirements
    for requirement in requirements:
        assert "<" in {specifier.operator for specifier in requirement.specifier}


def test_the_docker_image_has_every_extra_but_those_for_training():
    extras = re.search(r"(?m)^ARG EXTRAS=(.+)", (ROOT / "docker/Dockerfile").read_text())[1].split(",")
    for_training = {"torch", "lightning", "transformers", "trl", "tensorflow", "jax"}
    assert set(extras) == PROJECT["optional-dependencies"].keys() - for_training - {"dev", "benchmark"}
