"""The public surface, line by line. A line of public.txt may never go or change; a new one is a promise for good."""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import click
import pydantic
import pytest

from shardmill.cli import cli

PROMISED = Path(__file__).with_name("public.txt").read_text().splitlines()


def arguments(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            where = f"{place}: " if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else ""
            default = parameter.default
            shown = f"{type(default).__name__}()" if isinstance(default, pydantic.BaseModel) else repr(default)
            yield f"{name}({where}{parameter.name}{'' if default is parameter.empty else '=' + shown})"


def members(name, value):
    if not inspect.isclass(value):
        yield from arguments(name, getattr(value, "fn", value))
        return
    if issubclass(value, pydantic.BaseModel):
        yield from (f"{name}.{key}={field.default!r}" for key, field in value.model_fields.items())
    elif dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
    else:
        yield from [name] if issubclass(value, Exception) else arguments(name, value.__init__)
    for key in vars(value):
        if not key.startswith(("_", "model_")):
            member = getattr(value, key)
            yield from arguments(f"{name}.{key}", member) if callable(member) else [f"{name}.{key}"]


def surface(module):
    if module == "cli":
        for name, command in cli.commands.items():
            for parameter in command.params:
                flags = parameter.opts if isinstance(parameter, click.Option) else [parameter.name.upper()]
                yield from (f"cli:{name} {flag}" for flag in flags)
    else:
        found = import_module(module)
        yield from (line for name in found.__all__ for line in members(f"{module}:{name}", getattr(found, name)))


NEEDS = {"shardmill.torch": "torch", "shardmill.lightning": "torchdata", "shardmill.tensorflow": "tensorflow"}
MODULES = ["cli", "shardmill", "shardmill.flows", *NEEDS]


@pytest.mark.parametrize("module", MODULES)
def test_exactly_what_was_promised_is_public(module):
    if module in NEEDS:
        pytest.importorskip(NEEDS[module])
    assert set(surface(module)) == {line for line in PROMISED if line.startswith(f"{module}:")}
