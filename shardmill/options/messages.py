"""Explain a mistake in a job's options, in the words of whoever made it: flags, or the fields of a form or a file."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from shardmill.errors import UsageError
from shardmill.options.job import GROUPS, Job

_FLAG = re.compile(r"(?<![\w/-])--([a-z-]+)")


def make_job(parameters: dict[str, Any], flags: dict[str, str] | None = None) -> Job:
    """Return the job that a flow's parameters describe, or raise one plain message with all of their mistakes.

    A parameter that is None takes its default. `flags` has the flag of each field that was typed as one, such as
    --workers for run.workers.
    """
    given = {name: value for name, value in parameters.items() if value is not None}
    try:
        return Job.model_validate(given)
    except ValidationError as error:
        raise UsageError("\n".join(_explain(problem, flags or {}) for problem in error.errors())) from None


def with_field_names(message: str, own: Iterable[str] = ()) -> str:
    """Return the message with each flag replaced by its field, for someone who filled in a form or a job file.

    `own` names the flow's parameters that are in no group.
    """
    fields = _grouped_fields()
    fields |= {name: name for name in (*Job.model_fields, *own)}
    fields |= {"split": "splits", "threshold": "curate.thresholds"}

    def field_of(flag: re.Match[str]) -> str:
        return fields.get(flag[1].replace("-", "_"), flag[0])

    return _FLAG.sub(field_of, message)


def _grouped_fields() -> dict[str, str]:
    """Return the full name of each option that is in a group, such as run.workers for workers."""
    return {name: f"{group}.{name}" for group, model in GROUPS.items() for name in model.model_fields}


def _explain(problem: Any, flags: dict[str, str]) -> str:
    """Return one of pydantic's problems as a sentence."""
    field = ".".join(map(str, problem["loc"]))
    place = flags.get(field, field)
    if problem["type"] == "extra_forbidden":
        return f"{place} is not an option. {_suggest_option(str(problem['loc'][-1]))}"
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UsageError):
        concerns_one_field = place and place not in GROUPS
        return f"{place}: {cause}" if concerns_one_field else str(cause)
    wanted = "Input should map names to values" if problem["type"] == "model_type" else problem["msg"]
    if isinstance(problem["input"], int | float):  # Text is never repeated, since it may be a secret.
        return f"{place}: {wanted}, not {problem['input']}."
    return f"{place}: {wanted}."


def _suggest_option(unknown: str) -> str:
    fields = _grouped_fields()
    close = difflib.get_close_matches(unknown.replace("-", "_"), fields, 1, cutoff=0.85)
    return f"Use {fields[close[0]]}." if close else "See shardmill build --help."
