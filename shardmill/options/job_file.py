"""Job files: the build flow's parameters as YAML, with a name and a schedule."""

import copy
import glob
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from shardmill.errors import UsageError


@dataclass(frozen=True)
class JobFile:
    path: Path
    name: str
    cron: str | None
    timezone: str | None
    parameters: dict[str, Any]


def load_job_file(path: str | Path) -> JobFile:
    """Relative paths in the file are taken from the file's own folder."""
    path = Path(path).absolute()
    try:
        fields = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise UsageError(f"can't read the job file {path}: {error.strerror}. Check the path.") from None
    except yaml.YAMLError as error:
        raise UsageError(f"the job file {path} is not valid YAML: {error}") from None
    if not isinstance(fields, dict):
        raise UsageError(f"the job file {path} must map parameters to values, such as sources: and output:.")
    name, cron, timezone = (fields.pop(key, None) for key in ("name", "cron", "timezone"))
    parameters = _map_paths(fields, path.parent, lambda relative: os.path.normpath(path.parent / relative))
    if isinstance(read := parameters.get("read"), dict) and isinstance(patterns := read.get("exclude"), str | list):
        patterns = [patterns] if isinstance(patterns, str) else patterns
        read["exclude"] = [meant for pattern in patterns for meant in _exclusions(pattern, path.parent)]
    return JobFile(path, str(name or path.stem), cron, timezone, parameters)


def _exclusions(pattern: Any, folder: Path) -> list[Any]:
    """A relative pattern may be a tail of a file's name, or a path from the job file's folder."""
    if not isinstance(pattern, str) or "://" in pattern or pattern.startswith(("/", "~")):
        return [pattern]
    is_there = os.path.exists(folder / pattern)
    path = os.path.normpath(os.path.join(folder if is_there else glob.escape(str(folder)), pattern))
    if {".", ".."} & set(pattern.split("/")):
        return [path]
    return [pattern, path] if is_there or "/" in pattern else [pattern]


def refuse_relative_paths(parameters: dict[str, Any]) -> None:
    def refuse(path: str) -> str:
        raise UsageError(
            f'"{path}" is a relative path, and a deployment\'s run may start in any folder. '
            "Give an absolute path or a URL."
        )

    _map_paths(parameters, None, refuse)


def _map_paths(parameters: dict[str, Any], folder: Path | None, change: Callable[[str], str]) -> dict[str, Any]:
    """The parameters, with `change` applied to each relative local path."""

    def path(value: Any) -> Any:
        if isinstance(value, list):
            return [path(item) for item in value]
        if isinstance(value, dict):
            return {name: path(item) for name, item in value.items()}
        relative = isinstance(value, str) and value and "://" not in value and not value.startswith(("/", "~"))
        return change(value) if relative else value

    def tokenizer(value: Any) -> Any:  # it may be a Hub name
        local = (
            str(value).startswith(".") or str(value).endswith(".json") or (folder and (folder / str(value)).exists())
        )
        return path(value) if local else value

    def transform(value: Any) -> Any:
        target, _, function = str(value).rpartition(":")
        if folder and (folder / (beside := target.replace(".", "/") + ".py")).is_file():
            target = beside
        return f"{path(target)}:{function}" if target.endswith(".py") else value

    mapped = copy.deepcopy(parameters)
    places = [(mapped, name, path) for name in ("sources", "output", "splits")] + [
        (mapped, "tokenizer", tokenizer),
        (mapped.get("read"), "transform", transform),
        (mapped.get("curate"), "decontaminate", path),
        (mapped.get("encode"), "chat_template", path),
        (mapped.get("run"), "report", path),
    ]
    for group, name, convert in places:
        if isinstance(group, dict) and group.get(name):
            group[name] = convert(group[name])
    return mapped
