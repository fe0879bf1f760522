"""A *workflow*: several builds and exports that run as one job. Each of them is a *node*.

A node comes after those whose outputs it reads. Nothing else sets their order, so this module needs no store.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from itertools import chain, combinations
from typing import Any

from pydantic import Field

from shardmill.common.text import inert, listed
from shardmill.errors import UsageError
from shardmill.format.versions import split_version
from shardmill.options.declare import Options, option
from shardmill.options.job import SPLIT_NAME, Job
from shardmill.options.messages import make_options, with_field_names
from shardmill.options.other_jobs import ExportJob
from shardmill.options.run import RunOptions
from shardmill.storage import Location
from shardmill.storage.patterns import compile_glob, is_glob

_MODELS: dict[str, type[Job] | type[ExportJob]] = {"builds": Job, "exports": ExportJob}


@dataclass(frozen=True)
class Node:
    """One build or export of a workflow."""

    name: str
    job: Job | ExportJob
    upstream: tuple[str, ...] = ()  # the names of the nodes whose outputs it reads

    @property
    def title(self) -> str:
        return f"the {'build' if isinstance(self.job, Job) else 'export'} {self.name}"

    @property
    def output(self) -> str:
        """Where it writes, spelt so that two names of one place are equal."""
        return _canonical(self.job.output)

    def inputs(self) -> list[str]:
        job = self.job
        if isinstance(job, ExportJob):
            return [job.dataset] if job.version is None else []
        return [*job.sources, *chain.from_iterable(job.splits.values()), *job.curate.decontaminate]

    def reading(self, replacements: dict[str, str]) -> Job | ExportJob:
        """Return its job with other inputs. The keys of `replacements` are nodes' outputs."""

        def replaced(url: str) -> str:
            return replacements.get(_canonical(url), url)

        return _with_inputs(self.job, replaced)

    def worded(self, message: str) -> str:
        """Return a message about this node with the names of its fields, in place of flags."""
        return with_field_names(message, type(self.job).model_fields)


@dataclass(frozen=True)
class Workflow:
    nodes: list[Node]  # in the order in which they run
    run: RunOptions

    def as_parameters(self) -> dict[str, Any]:
        """Return the flow's parameters for it, as JSON."""
        parameters: dict[str, Any] = {"run": self.run.model_dump(mode="json", exclude_unset=True)}
        for section, model in _MODELS.items():
            parameters[section] = {
                node.name: node.job.model_dump(mode="json", exclude_unset=True, exclude={"run"})
                for node in self.nodes
                if isinstance(node.job, model)
            }
        return parameters

    def upstream_of(self, node: Node) -> list[Node]:
        return [other for other in self.nodes if other.name in node.upstream]


class WorkflowOptions(Options):
    """The parameters of the run-workflow flow, before those of each node are checked."""

    builds: dict[str, Any] = option({}, "The builds by name, each with the parameters of build-dataset.")
    exports: dict[str, Any] = option({}, "The exports by name, each with the parameters of export-dataset.")
    run: RunOptions = Field(default_factory=RunOptions, description=RunOptions.__doc__)


def make_workflow(parameters: dict[str, Any], flags: dict[str, str] | None = None) -> Workflow:
    """Return the workflow that these parameters describe, or raise one message with the mistakes of all its nodes."""
    if misplaced := [name for name in parameters if name in Job.model_fields and name != "run"]:
        raise UsageError(f"a workflow has no {listed(misplaced)} of its own. Put that into each build that needs it.")
    options = make_options(WorkflowOptions, parameters, flags)
    if not options.builds and not options.exports:
        raise UsageError("there is nothing to run. List at least one build under builds:, or export under exports:.")
    if both := options.builds.keys() & options.exports.keys():
        raise UsageError(f"{listed(sorted(both))} names both a build and an export. Rename one.")

    nodes = []
    mistakes = []
    for section, model in _MODELS.items():
        for name, fields in getattr(options, section).items():
            try:
                nodes.append(_make_node(name, model, fields, options.run))
            except UsageError as error:
                lines = with_field_names(str(error), model.model_fields).splitlines()
                mistakes += [f"{section}.{inert(name)}: {line}" for line in lines]
    if mistakes := mistakes or list(_shared_outputs(nodes)):
        raise UsageError("\n".join(mistakes))
    nodes = [replace(node, upstream=_find_upstream(node, nodes)) for node in nodes]
    return Workflow(_in_order(nodes), options.run)


def _make_node(name: str, model: type[Job] | type[ExportJob], fields: Any, run: RunOptions) -> Node:
    if not SPLIT_NAME.fullmatch(name):
        raise UsageError('a name may have only letters, digits, "_", "-" and ".".')
    if not isinstance(fields, dict):
        raise UsageError("it must map options to values, such as output:.")
    if "run" in fields:
        raise UsageError("all builds and exports share their workers. Move run: to the top of the file.")
    job: Any = make_options(model, fields | {"run": run})
    if not job.output:
        raise UsageError("there is no output. Set output: to a folder or a URL.")
    return Node(name, job)


def _with_inputs(job: Job | ExportJob, change: Callable[[str], str]) -> Job | ExportJob:
    if isinstance(job, ExportJob):
        return job.model_copy(update={"dataset": change(job.dataset)}) if job.version is None else job
    changes = {
        "sources": [change(source) for source in job.sources],
        "splits": {split: [change(source) for source in sources] for split, sources in job.splits.items()},
        "curate": job.curate.model_copy(update={"decontaminate": [change(url) for url in job.curate.decontaminate]}),
    }
    return job.model_copy(update=changes)


def _shared_outputs(nodes: list[Node]) -> Iterator[str]:
    for one, other in combinations(nodes, 2):
        if _holds(one.output, other.output) or _holds(other.output, one.output):
            outer = min(one.job.output, other.job.output, key=len)
            yield f"{one.title} and {other.title} both write within {outer}. Give each an output of its own."


def _find_upstream(node: Node, nodes: list[Node]) -> tuple[str, ...]:
    """Return the names of the nodes whose outputs this one reads. Raise if it would read one without naming it."""
    upstream = []
    for url in node.inputs():
        place = _canonical(url)
        _, version = split_version(Location(url))
        for other in nodes:
            is_export = isinstance(other.job, ExportJob)
            if place == other.output or (is_export and _holds(other.output, place)):
                _check_can_read(node, other)
                upstream.append(other.name)
            elif other is not node and version is None and _overlaps(place, other.output):
                raise UsageError(
                    f"{node.title} reads {url}, which overlaps {other.job.output}, the output of {other.title}. "
                    "To read that output, name it exactly. Otherwise, move it elsewhere."
                )
    return tuple(dict.fromkeys(upstream))


def _check_can_read(node: Node, upstream: Node) -> None:
    """Raise if an output is no source, or would be looked for with other settings, and so perhaps in another store."""
    if isinstance(upstream.job, ExportJob) and upstream.job.to != "parquet":
        raise UsageError(
            f"{node.title} reads the output of {upstream.title}, which only a trainer can. Read its dataset."
        )
    reads_with = node.job.source_options
    lacking = [name for name, value in upstream.job.output_options.items() if reads_with.get(name) != value]
    if lacking:
        raise UsageError(
            f"{node.title} reads the output of {upstream.title}, which has the output_options {listed(lacking)}. "
            "Give it the same as source_options."
        )


def _in_order(nodes: list[Node]) -> list[Node]:
    """Return the nodes in the file's order, except that each comes after its upstream nodes."""
    try:
        TopologicalSorter({node.name: node.upstream for node in nodes}).prepare()
    except CycleError as error:
        cycle = " feeds ".join(error.args[1])
        raise UsageError(f"the sources and outputs form a cycle: {cycle}. Change one of them.") from None
    ordered: dict[str, Node] = {}
    while len(ordered) < len(nodes):
        ready = next(node for node in nodes if node.name not in ordered and ordered.keys() >= set(node.upstream))
        ordered[ready.name] = ready
    return list(ordered.values())


def _canonical(url: str) -> str:
    location = Location(url)
    return os.path.realpath(location.url) if location.is_local else location.url.replace("s3a://", "s3://", 1)


def _holds(folder: str, place: str) -> bool:
    """Return whether a place is this folder, or lies within it."""
    return f"{place}/".startswith(f"{folder.rstrip('/')}/")


def _overlaps(source: str, output: str) -> bool:
    """Return whether a source, which may be a glob, can name a file of an output."""
    if _holds(source, output) or _holds(output, source):
        return True
    if not is_glob(source):
        return False
    # These stand for the files that a build or an export writes.
    typical_files = ("data/train/0.parquet", "manifests/0.json", "rejects/0.jsonl", "train/0.parquet", "export.json")
    return any(compile_glob(source).match(f"{output}/{file}") for file in typical_files)
