"""Job files: a flow's parameters as YAML, with a name and a schedule."""

import copy
import glob
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from shardmill.common.strict_yaml import load_job_yaml
from shardmill.errors import UsageError
from shardmill.options.declare import Options, holds_paths
from shardmill.options.job import GROUPS, Job
from shardmill.options.other_jobs import ExportJob
from shardmill.options.score_rule import parse_score_rule


@dataclass(frozen=True)
class JobFile:
    """A job file as it was read. Its `parameters` are not checked until `make_job` or `make_workflow` gets them."""

    path: Path
    name: str
    cron: str | None
    timezone: str | None
    parameters: dict[str, Any]

    @property
    def is_workflow(self) -> bool:
        """Whether it has any number of builds and exports, and not the options of one build."""
        return _is_workflow(self.parameters)


def load_job_file(path: str | Path) -> JobFile:
    """Read a job file. Relative paths in it are taken from the file's own folder."""
    path = Path(path).absolute()
    folder = path.parent
    fields = _read_yaml(path)
    name = fields.pop("name", None) or path.stem
    cron = fields.pop("cron", None)
    timezone = fields.pop("timezone", None)
    resolver = _PathRewriter(lambda relative: os.path.normpath(folder / relative), folder)
    parameters = resolver.rewrite(fields)
    for build in _nodes(parameters, "builds") if _is_workflow(parameters) else [parameters]:
        _resolve_exclusions(build, folder)
    return JobFile(path=path, name=str(name), cron=cron, timezone=timezone, parameters=parameters)


def with_absolute_paths(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return a job's parameters with each relative path taken from the working folder."""
    rewritten = _PathRewriter(os.path.abspath, Path.cwd()).rewrite(parameters)
    _resolve_exclusions(rewritten, Path.cwd())
    return rewritten


def refuse_relative_paths(parameters: dict[str, Any]) -> None:
    def refuse(path: str) -> str:
        raise UsageError(
            f'"{path}" is a relative path, and a deployment\'s run may start in any folder. '
            "Give an absolute path or a URL."
        )

    _PathRewriter(refuse, folder=None).rewrite(parameters)


def allow_replacing(parameters: dict[str, Any]) -> None:
    """Set write.replace in a job's parameters, or in those of each build of a workflow."""
    for build in _nodes(parameters, "builds") if _is_workflow(parameters) else [parameters]:
        write = build.get("write") or {}
        if isinstance(write, dict):
            build["write"] = write | {"replace": True}


def _is_workflow(parameters: dict[str, Any]) -> bool:
    return "builds" in parameters or "exports" in parameters


def _nodes(parameters: dict[str, Any], section: str) -> list[dict[str, Any]]:
    """Return the parameters of a workflow's builds, or of its exports, as far as they have the right form."""
    by_name = parameters.get(section)
    return [node for node in by_name.values() if isinstance(node, dict)] if isinstance(by_name, dict) else []


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        fields = load_job_yaml(path.read_bytes())
    except OSError as error:
        raise UsageError(f"can't read the job file {path}: {error.strerror}. Check the path.") from None
    except yaml.YAMLError as error:
        raise UsageError(f"the job file {path} is not valid YAML: {error}") from None
    if not isinstance(fields, dict):
        raise UsageError(f"the job file {path} must map parameters to values, such as sources: and output:.")
    return fields


def _is_relative(value: Any) -> bool:
    """Return whether a value is a relative path. An empty one isn't, or it would come to mean the job file's folder."""
    path = value.strip() if isinstance(value, str) else ""
    return bool(path) and "://" not in path and not path.startswith(("/", "~"))


@dataclass(frozen=True)
class _PathRewriter:
    """Applies `change` to each relative local path among a job's parameters.

    It finds them by the options' declared types. The parameters are not validated yet, so any may be of a wrong type.
    """

    change: Callable[[str], str]
    folder: Path | None  # where to look for a file, when a value may be either a path or a name

    def rewrite(self, parameters: dict[str, Any]) -> dict[str, Any]:
        rewritten = copy.deepcopy(parameters)
        groups: list[tuple[type[Options], Any]] = []
        for build in (rewritten, *_nodes(rewritten, "builds")):
            groups.append((Job, build))
            groups += [(model, build.get(group)) for group, model in GROUPS.items()]
        groups += [(ExportJob, export) for export in (rewritten, *_nodes(rewritten, "exports"))]
        for model, values in groups:
            if not isinstance(values, dict):
                continue
            for name, field in model.model_fields.items():
                if not values.get(name):
                    continue
                if name == "tokenizer":
                    values[name] = self._tokenizer(values[name])
                elif name == "transform":
                    values[name] = self._transform(values[name])
                elif name == "score":
                    values[name] = self._scores(values[name])
                elif holds_paths(field):
                    values[name] = self._paths(values[name])
        return rewritten

    def _paths(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._paths(item) for item in value]
        if isinstance(value, dict):
            return {name: self._paths(item) for name, item in value.items()}
        return self.change(value.strip()) if _is_relative(value) else value

    def _tokenizer(self, value: Any) -> Any:
        """Leave a Hub name as it is, although it looks like a relative path."""
        text = str(value).strip()
        looks_local = text.startswith(".") or text.endswith(".json")
        exists = self.folder is not None and (self.folder / text).exists()
        return self._paths(value) if looks_local or exists else value

    def _scores(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._scores(item) for item in value]
        if isinstance(value, dict):
            return [self._scores(f"{name}={model}") for name, model in value.items()]
        rule = parse_score_rule(str(value))
        exists = self.folder is not None and (self.folder / rule.model).exists()
        return str(replace(rule, model=self._paths(rule.model))) if exists or not rule.may_be_on_hub else value

    def _transform(self, value: Any) -> Any:
        """Rewrite FILE.py:FN, and also MODULE:FN if that module is a file in the folder."""
        target, _, function = str(value).rpartition(":")
        module_file = target.replace(".", "/") + ".py"
        if self.folder and (self.folder / module_file).is_file():
            target = module_file
        if not target.endswith(".py"):
            return value
        return f"{self._paths(target)}:{function}"


def _resolve_exclusions(parameters: dict[str, Any], folder: Path) -> None:
    read = parameters.get("read")
    if not isinstance(read, dict):
        return
    patterns = read.get("exclude")
    if isinstance(patterns, str):
        patterns = [patterns]
    if isinstance(patterns, list):
        meanings = [meaning for pattern in patterns for meaning in _meanings_of_exclusion(pattern, folder)]
        read["exclude"] = list({repr(meaning): meaning for meaning in meanings}.values())  # Each is listed once.


def _meanings_of_exclusion(pattern: Any, folder: Path) -> list[Any]:
    """Return what a pattern may mean: the end of any file's name, a path from the job file's folder, or both."""
    if not _is_relative(pattern):
        return [pattern]
    pattern = pattern.strip()
    exists = os.path.exists(folder / pattern)
    # A path that exists is taken literally. Any other is a glob, in which the folder's own name must not be one.
    base = str(folder) if exists else glob.escape(str(folder))
    path = os.path.normpath(os.path.join(base, pattern))
    steps = pattern.split("/")
    if "." in steps or ".." in steps:
        return [path]
    if exists or len(steps) > 1:
        return [pattern, path]
    return [pattern]
