"""Flags made from the option models, and the job that a command line amounts to."""

import json
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from shardmill.errors import UsageError
from shardmill.options import GROUPS, Job, comma_separated, make_job

_SPELLINGS = {
    "output": ["--output", "-o"],
    "splits": ["--split"],
    "thresholds": ["--threshold"],
    "source_options": ["--source-option"],
    "output_options": ["--output-option"],
}


def job_fields() -> Iterator[tuple[str | None, str, FieldInfo]]:
    """Each option's group, name and declaration."""
    yield from ((None, name, field) for name, field in Job.model_fields.items() if name not in ("sources", *GROUPS))
    for group, model in GROUPS.items():
        yield from ((group, name, field) for name, field in model.model_fields.items())


def make_option(name: str, field: FieldInfo) -> click.Option:
    kind = field.annotation
    if get_origin(kind) in (Union, UnionType):
        kind = next(member for member in get_args(kind) if member is not NoneType)
    settings: dict[str, Any] = {"type": kind if kind in (int, float) else str}
    if kind is bool:
        settings = {"is_flag": True}
    elif get_origin(kind) is Literal:
        settings = {"type": click.Choice(get_args(kind))}
    elif get_origin(kind) in (list, dict):
        settings["multiple"] = True
    if isinstance(field.json_schema_extra, dict):
        settings["metavar"] = field.json_schema_extra.get("metavar")
    default = f" Default: {field.default}." if field.default else ""
    repeat = " Repeatable." if settings.get("multiple") else ""
    return click.Option([*_spellings(name), name], help=f"{field.description}{default}{repeat}", **settings)


def _spellings(name: str) -> list[str]:
    return _SPELLINGS.get(name, ["--" + name.replace("_", "-")])


class JobCommand(click.Command):
    """A command that takes every option of a build, and lists them by group."""

    def __init__(self, name: str, params: list[click.Parameter], **kwargs: Any) -> None:
        config = click.Option(["--config"], metavar="JOB.yaml", help="A job file. Flags override it.")
        options = [make_option(option, field) for _, option, field in job_fields()]
        super().__init__(name, params=[click.Argument(["sources"], nargs=-1), *options, config, *params], **kwargs)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = {name: group for group, name, _ in job_fields()}
        for group in (None, *GROUPS):
            params = [
                p for p in self.get_params(ctx) if isinstance(p, click.Option) and groups.get(p.name or "") == group
            ]
            with formatter.section(f"{group.capitalize()} options" if group else "Options"):
                formatter.write_dl([record for p in params if (record := p.get_help_record(ctx))])


def job_from(values: dict[str, Any]) -> Job:
    from shardmill.options.job_file import load_job_file

    context = click.get_current_context()
    parameters = load_job_file(values["config"]).parameters if values["config"] else {}
    if values["sources"]:
        parameters["sources"] = list(values["sources"])
    if values["no_tokenize"]:
        parameters.pop("tokenizer", None)
    flags = {}
    for group, name, _ in job_fields():
        if context.get_parameter_source(name) != click.core.ParameterSource.COMMANDLINE:
            continue
        value = list(values[name]) if isinstance(values[name], tuple) else values[name]
        if name == "splits":
            pairs = [_pair(item, "--split NAME=SOURCE") for item in value]
            value = {split: [source for other, source in pairs if other == split] for split, _ in pairs}
        elif name == "thresholds":  # each overrides only its own rule of a job file's
            given = parameters.get("curate")
            before = given.get(name) if isinstance(given, dict) else None
            value = (before if isinstance(before, dict) else {}) | store_options(value, "--threshold RULE=VALUE")
        elif name.endswith("_options"):
            value = store_options(value)
        if group and not isinstance(parameters.get(group), dict):
            parameters[group] = {}
        fields, place = (parameters[group], f"{group}.{name}") if group else (parameters, name)
        flags[place] = flag = _spellings(name)[0]
        if _drops_some(fields.get(name), value):
            message = f"{flag} replaces all of the job file's {place}. To keep those values, pass them as flags too."
            click.echo(f"warning: {message}", err=True)
        fields[name] = value
    return make_job(parameters, flags)


def _drops_some(before: Any, after: Any) -> bool:
    """Whether a repeatable flag leaves out something that the job file has."""
    if not (before and isinstance(after, list | dict)):
        return False
    had = [str(item) for item in (before if isinstance(before, list | dict) else [before])]
    return not set(comma_separated(had)) <= set(comma_separated(list(after)))


def store_options(items: list[str] | tuple[str, ...], form: str = "KEY=VALUE") -> dict[str, Any]:
    """KEY=VALUE pairs, where a value is JSON if it parses as that, and otherwise text."""
    options = {}
    for key, text in (_pair(item, form) for item in items):
        try:
            options[key] = json.loads({"True": "true", "False": "false"}.get(text, text))
        except ValueError:
            options[key] = text
    return options


def _pair(item: str, form: str) -> tuple[str, str]:
    key, equals, value = item.partition("=")
    if not (key and equals and value):
        raise UsageError(f'"{key}" lacks a name or a value. Write it as {form}.')
    return key, value


storage_option = click.option(
    "--storage-option", "storage", metavar="KEY=VALUE", multiple=True, help="An fsspec setting. Repeatable."
)
version_option = click.option("--version", type=int, metavar="N", help="The version. Default: the latest.")
