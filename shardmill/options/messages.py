"""Explain a mistake in a job's options, in the words of whoever made it: flags, or the fields of a form or a file."""

import difflib
import re
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import ValidationError

from shardmill.errors import UsageError
from shardmill.options.declare import Options
from shardmill.options.job import GROUPS, Job

M = TypeVar("M", bound=Options)

# A message shows users' text in quotes or after "> ". That stays as it is, and so does a command to type.
_FLAG_OR_VERBATIM = re.compile(
    r"""
    ^\ *>\ .*
    | "(?:\\.|[^"\\\n])*"
    | (?<!\w)'(?:\\.|[^'\\\n])*'(?!\w)
    | \bshardmill\ (?:build|inspect|export|verify|gc|run|preview|browse)\ .*
    | (?<![\w/-])--(?P<flag>[a-z-]+)
    """,
    re.VERBOSE | re.MULTILINE,
)


def make_job(parameters: dict[str, Any], flags: dict[str, str] | None = None) -> Job:
    return make_options(Job, parameters, flags)


def make_options(model: type[M], parameters: dict[str, Any], flags: dict[str, str] | None = None) -> M:
    """Return the options that a flow's parameters describe, or raise one plain message with all of their mistakes.

    A parameter that is None takes its default. `flags` has the flag of each field that was typed as one, such as
    --workers for run.workers.
    """
    given = {name: value for name, value in parameters.items() if value is not None}
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise UsageError("\n".join(_explain(problem, model, flags or {}) for problem in error.errors())) from None


def with_field_names(message: str, own: Iterable[str] = ()) -> str:
    """Return the message with each flag replaced by its field, for someone who filled in a form or a job file.

    `own` names the flow's parameters that are in no group.
    """
    fields = _grouped_fields()
    fields |= {name: name for name in (*Job.model_fields, *own)}
    fields |= {"split": "splits", "threshold": "curate.thresholds", "no_shuffle": "shuffle: false"}
    fields |= {"source_option": "source_options", "output_option": "output_options"}

    def field_of(found: re.Match[str]) -> str:
        flag = found["flag"] or ""
        return fields.get(flag.replace("-", "_"), found[0])

    return _FLAG_OR_VERBATIM.sub(field_of, message)


def _grouped_fields() -> dict[str, str]:
    """Return the full name of each option that is in a group, such as run.workers for workers."""
    return {name: f"{group}.{name}" for group, model in GROUPS.items() for name in model.model_fields}


def _explain(problem: Any, model: type[Options], flags: dict[str, str]) -> str:
    """Return one of pydantic's problems as a sentence."""
    field = ".".join(map(str, problem["loc"]))
    place = flags.get(field, field)
    if problem["type"] == "extra_forbidden":
        return f"{place} is not an option. {_suggest_option(str(problem['loc'][-1]), model)}"
    if problem["type"] == "missing":
        return f"{place} is needed."
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UsageError):
        concerns_one_field = place and place not in GROUPS
        return f"{place}: {cause}" if concerns_one_field else str(cause)
    wanted = "Input should map names to values" if problem["type"] in ("model_type", "dict_type") else problem["msg"]
    if isinstance(problem["input"], int | float):  # Text is never repeated, since it may be a secret.
        return f"{place}: {wanted}, not {problem['input']}."
    return f"{place}: {wanted}."


def _suggest_option(unknown: str, model: type[Options]) -> str:
    groups = [group for group in GROUPS if group in model.model_fields]
    fields = {name: f"{group}.{name}" for group in groups for name in GROUPS[group].model_fields}
    fields |= {name: name for name in model.model_fields}
    if close := difflib.get_close_matches(unknown.replace("-", "_"), fields, 1, cutoff=0.85):
        return f"Use {fields[close[0]]}."
    return "See shardmill build --help." if model is Job else f"The options are {', '.join(model.model_fields)}."
