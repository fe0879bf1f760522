"""The flags of a build, which are made from the option models, and the job that a command line amounts to."""

import json
from collections.abc import Iterable, Iterator
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from shardmill.errors import UsageError
from shardmill.options import GROUPS, Job, RunOptions, comma_separated, make_job
from shardmill.options.declare import flag_of, metavar_of

_SPELLINGS = {
    "output": ["--output", "-o"],
    "splits": ["--split"],
    "thresholds": ["--threshold"],
    "source_options": ["--source-option"],
    "output_options": ["--output-option"],
}
"""The flags that aren't simply their option's name."""

storage_option = click.option(
    "--storage-option", "storage", metavar="KEY=VALUE", multiple=True, help="An fsspec setting. Repeatable."
)
version_option = click.option("--version", type=int, metavar="N", help="The version. Default: the latest.")


class JobField(NamedTuple):
    """One option of a job."""

    group: str | None  # such as "read", or None for an option at the top level
    name: str
    declaration: FieldInfo


def job_fields() -> Iterator[JobField]:
    """Yield every option that has a flag. The sources are arguments instead."""
    for name, declaration in Job.model_fields.items():
        if name != "sources" and name not in GROUPS:
            yield JobField(None, name, declaration)
    for group, model in GROUPS.items():
        for name, declaration in model.model_fields.items():
            yield JobField(group, name, declaration)


def make_option(name: str, declaration: FieldInfo) -> click.Option:
    settings = _settings_for(declaration.annotation)
    help_text = str(declaration.description)
    if declaration.default:
        help_text += f" Default: {declaration.default}."
    if settings.get("multiple"):
        help_text += " Repeatable."
    return click.Option([*_flags_of(name), name], help=help_text, metavar=metavar_of(declaration), **settings)


def _settings_for(annotation: Any) -> dict[str, Any]:
    """Return how click should take an option of this type. The models check the values, so most are taken as text."""
    if get_origin(annotation) in (Union, UnionType):  # X | None
        annotation = next(member for member in get_args(annotation) if member is not NoneType)
    if annotation is bool:
        return {"is_flag": True}
    if annotation in (int, float):
        return {"type": annotation}
    if get_origin(annotation) is Literal:
        return {"type": click.Choice(get_args(annotation))}
    return {"type": str, "multiple": get_origin(annotation) in (list, dict)}


def _flags_of(name: str) -> list[str]:
    return _SPELLINGS.get(name, [flag_of(name)])


class JobCommand(click.Command):
    """A command that takes every option of a build, and lists them by group in its help."""

    def __init__(self, name: str, params: list[click.Parameter], **kwargs: Any) -> None:
        sources = click.Argument(["sources"], nargs=-1)
        options = [make_option(field.name, field.declaration) for field in job_fields()]
        config = click.Option(["--config"], metavar="JOB.yaml", help="A job file. Flags override it.")
        super().__init__(name, params=[sources, *options, config, *params], **kwargs)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        group_by_name = {field.name: field.group for field in job_fields()}
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        for group in (None, *GROUPS):
            entries = [
                option.get_help_record(ctx) for option in options if group_by_name.get(str(option.name)) == group
            ]
            with formatter.section(f"{group.capitalize()} options" if group else "Options"):
                formatter.write_dl([entry for entry in entries if entry])


def job_from(values: dict[str, Any]) -> Job:
    """Return the job of the running `JobCommand`: that of its job file, if any, overridden by the flags typed."""
    from shardmill.options.job_file import load_job_file

    parameters = {}
    if values["config"]:
        job_file = load_job_file(values["config"])
        if job_file.is_workflow:
            raise UsageError(f"{job_file.path} has several builds or exports. Use: shardmill run {values['config']}")
        parameters = job_file.parameters
    if values["sources"]:
        parameters["sources"] = list(values["sources"])
    if values["no_tokenize"]:
        parameters.pop("tokenizer", None)
    typed_flags = apply_flags(parameters, values)
    return make_job(parameters, typed_flags)


def apply_flags(parameters: dict[str, Any], values: dict[str, Any]) -> dict[str, str]:
    """Put those of the running command's `values` that were typed into a job's parameters.

    Return their flags by their places in a job file, so that an error can name what the user wrote.
    """
    context = click.get_current_context()
    typed = [
        field
        for field in job_fields()
        if field.name in values and context.get_parameter_source(field.name) == click.core.ParameterSource.COMMANDLINE
    ]
    names_a_scheduler = any(field.name in ("scheduler", "scheduler_file") for field in typed)
    if names_a_scheduler and isinstance(parameters.get("run"), dict):
        for name in ("scheduler", "scheduler_file", "cluster"):  # The flag overrides any other cluster.
            parameters["run"].pop(name, None)
    for field in typed:
        _override(parameters, field, values[field.name])
    return {_place_of(field): _flags_of(field.name)[0] for field in typed}


def run_flags(*names: str) -> list[click.Parameter]:
    """Return the flags of these options of `RunOptions`, or of all."""
    return [make_option(name, RunOptions.model_fields[name]) for name in names or RunOptions.model_fields]


def _place_of(field: JobField) -> str:
    return f"{field.group}.{field.name}" if field.group else field.name


def _override(parameters: dict[str, Any], field: JobField, typed: Any) -> None:
    """Put a flag's value into a job file's parameters."""
    if field.group and not isinstance(parameters.get(field.group), dict):
        parameters[field.group] = {}
    group = parameters[field.group] if field.group else parameters
    before = group.get(field.name)
    value = _parse(field.name, typed)
    if field.name in ("thresholds", "cluster") and isinstance(before, dict):  # Each overrides only its own key.
        value = before | value
    if _leaves_some_out(before, value):
        flag = _flags_of(field.name)[0]
        remedy = "To keep those values, pass them as flags too."
        click.echo(f"warning: {flag} replaces all of the job file's {_place_of(field)}. {remedy}", err=True)
    group[field.name] = value


def _parse(name: str, typed: Any) -> Any:
    """Return a flag's value as a job file would have it."""
    if name == "splits":
        sources_by_split: dict[str, list[str]] = {}
        for item in typed:
            split, source = _key_and_value(item, "--split NAME=SOURCE")
            sources_by_split.setdefault(split, []).append(source)
        return sources_by_split
    if name == "thresholds":
        return store_options(typed, "--threshold RULE=VALUE")
    if name in ("source_options", "output_options", "cluster"):
        return store_options(typed)
    return list(typed) if isinstance(typed, tuple) else typed


def _leaves_some_out(before: Any, after: Any) -> bool:
    """Return whether a repeatable flag lacks a value that the job file has."""
    if not before or not isinstance(after, list | dict):
        return False
    items_before = before if isinstance(before, list | dict) else [before]
    had = comma_separated([str(item) for item in items_before])
    has = comma_separated(list(after))
    return any(value not in has for value in had)


def store_options(items: Iterable[str], form: str = "KEY=VALUE") -> dict[str, Any]:
    """Parse KEY=VALUE pairs. A value is JSON if it parses as that, and otherwise text."""
    options = {}
    for item in items:
        key, text = _key_and_value(item, form)
        try:
            options[key] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            options[key] = text
    return options


def _key_and_value(item: str, form: str) -> tuple[str, str]:
    key, _, value = item.partition("=")
    if not key or not value:
        raise UsageError(f'"{key}" lacks a name or a value. Write it as {form}.')
    return key, value
