"""The means of declaring an option: its type, its help, and the base class of a group of options."""

import os
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from shardmill.common.text import parse_size
from shardmill.errors import EMPTY_PATH, UsageError
from shardmill.options.secrets import refuse_secrets


def _check_size(size: str) -> str:
    parse_size(size)
    return size


def _trimmed(value: Any) -> Any:
    """Return text without the spaces and line ends that forms and YAML leave around it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.strip() if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def refuse_empty(path: str) -> str:
    if not path.removeprefix("file://"):
        raise UsageError(EMPTY_PATH)
    return path


class _PathMarker:
    """Marks the type `Path`, so that `holds_paths` can find it within any other type."""


Size = Annotated[str, BeforeValidator(str), AfterValidator(_check_size)]
Path = Annotated[str, BeforeValidator(_trimmed), AfterValidator(refuse_secrets), _PathMarker]
"""A local path or a URL. In a job file, a relative one is taken from the file's own folder."""
Paths = Annotated[list[Annotated[Path, AfterValidator(refuse_empty)]], BeforeValidator(_as_list)]
"""Any number of paths. An empty `Path` means that its option is unset, but an empty one in a list is a mistake."""
Names = Annotated[list[str], BeforeValidator(_as_list)]
StoreOptions = Annotated[dict[str, Any], AfterValidator(refuse_secrets)]


def option(default: Any, description: str, metavar: str | None = None, *, in_key: bool = True, **limits: Any) -> Any:
    """Declare an option. `limits` are pydantic's, such as `ge=1`.

    A read, curate or encode option that differs from its default is part of every shard's key, so changing it rebuilds
    the dataset. Pass `in_key=False` where the key has what the option leads to, such as the content of the file that it
    names.
    """
    extra: dict[str, Any] = {}
    if metavar:
        extra["metavar"] = metavar
    if not in_key:
        extra["in_key"] = False
    return Field(default, description=description, json_schema_extra=extra, **limits)


def metavar_of(field: FieldInfo) -> str | None:
    """Return the word that stands for the option's value in the help, such as FILE."""
    metavar: str | None = _extra(field).get("metavar")
    return metavar


def holds_paths(field: FieldInfo) -> bool:
    """Return whether an option's type is `Path`, or has it within, as `Path | None` and `dict[str, Paths]` do."""

    def has_marker(annotation: Any) -> bool:
        return annotation is _PathMarker or any(has_marker(inner) for inner in get_args(annotation))

    return _PathMarker in field.metadata or has_marker(field.annotation)


def _extra(field: FieldInfo) -> dict[str, Any]:
    return field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}


def flag_of(name: str) -> str:
    """Return the usual flag of an option, such as --max-length for max_length."""
    return "--" + name.replace("_", "-")


def comma_separated(items: list[str]) -> list[str]:
    """Return the values of a repeatable option, each of whose items may list several with commas."""
    return [value.strip() for item in items for value in item.split(",")]


_WHITE_SPACE_MAY_BE_MEANT = ("delimiter", "eos", "transform_version")


class Options(BaseModel):
    """A group of options. It refuses unknown names, and can't be changed once it is made."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _trim(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name in _WHITE_SPACE_MAY_BE_MEANT:
            return value
        if isinstance(value, list):
            return [_trimmed(item) for item in value]
        return _trimmed(value)


def values_in_key(options: Options) -> dict[str, Any]:
    """Return the options of a group that are part of a shard's key.

    Those at their defaults are left out, so that declaring a new option changes no existing key.
    """
    left_out = {name for name, field in type(options).model_fields.items() if not _extra(field).get("in_key", True)}
    return options.model_dump(mode="json", exclude_defaults=True, exclude=left_out)
