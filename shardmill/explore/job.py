"""The job that built a version. An older version has no lineage, so its job is worked out from what it does have."""

import math
from typing import Any

import yaml

from shardmill.common.text import inert, parse_size
from shardmill.explore.upstream import Upstreams
from shardmill.explore.version import Version
from shardmill.format.columns import RESERVED
from shardmill.format.manifest import Manifest, id_columns
from shardmill.format.paths import dataset_of_file
from shardmill.format.splits import TRAIN, VALIDATION
from shardmill.options import GROUPS, ReadOptions, WriteOptions

# A recipe has these names of options, with the hash of a file or the like in place of the option's value.
_NO_OPTIONS = ("columns", "transform", "decontaminate", "chat_template", "extract")
_UNRECORDED = {
    "transform": "read.transform",
    "decontaminate": "curate.decontaminate",
    "chat_template": "encode.chat_template, if the tokenizer's own was not used",
}


def options_of(manifest: Manifest) -> dict[str, Any]:
    """Return the job without its sources: the tokenizer, and by group each option that differs from its default."""
    if manifest.lineage:
        return {name: value for name, value in manifest.lineage.job.items() if name in ("tokenizer", *GROUPS)}
    recipe = {name: value for name, value in manifest.recipe.items() if name not in _NO_OPTIONS}
    if recipe.get("max_record_size") == parse_size(ReadOptions().max_record_size):
        del recipe["max_record_size"]
    if recipe.get("parquet_encoding") == WriteOptions().parquet_encoding:
        del recipe["parquet_encoding"]
    if manifest.counts.rejected_share > WriteOptions().max_rejected:
        recipe["max_rejected"] = math.ceil(manifest.counts.rejected_share * 100) / 100
    if manifest.exclude:
        recipe["exclude"] = manifest.exclude
    if not recipe.get("keeps_all"):
        recipe |= _kept_columns(manifest)
    options: dict[str, Any] = {"tokenizer": manifest.tokenizer.name} if manifest.tokenizer else {}
    for group, model in GROUPS.items():
        if given := {name: value for name, value in recipe.items() if name in model.model_fields}:
            options[group] = given
    return options


def _kept_columns(manifest: Manifest) -> dict[str, list[str]]:
    made_by_us = {*RESERVED, *id_columns(manifest.schema)} if manifest.tokenizer else set()
    columns = [one for one in manifest.schema if one.name not in made_by_us and not one.name.endswith("_loss_mask")]
    options = {
        "keep": [column.name for column in columns if not column.tensor],
        "tensor": [
            f"{column.name}:{column.tensor.dtype}:{','.join(map(str, column.tensor.shape))}"
            for column in columns
            if column.tensor
        ],
    }
    return {name: values for name, values in options.items() if values}


def flat_options(job: dict[str, Any]) -> dict[str, Any]:
    """Return the options of a job by their names, without their groups or its sources."""
    options = {"tokenizer": job["tokenizer"]} if job.get("tokenizer") else {}
    for group in GROUPS:
        options |= job.get(group, {})
    return options


def job_of(version: Version) -> dict[str, Any]:
    """Return the job as a job file has it, but for its output."""
    if version.manifest.lineage:
        return version.manifest.lineage.job
    upstreams = Upstreams()
    by_split: dict[str, dict[str, None]] = {}
    for shard in version.shards:
        splits = {file.split for file in shard.receipt.files}
        if "validation_fraction" in version.manifest.recipe:
            splits.discard(VALIDATION)
        split = splits.pop() if len(splits) == 1 else TRAIN
        for source in shard.receipt.sources:
            if root_url := dataset_of_file(source.url):
                holder = upstreams.holder_of(source.url, version)
                by_split.setdefault(TRAIN, {})[str(holder) if isinstance(holder, Version) else root_url] = None
            else:
                by_split.setdefault(split, {})[source.url] = None
    job: dict[str, Any] = {"sources": list(by_split.pop(TRAIN, ()))}
    if by_split:
        job["splits"] = {split: list(urls) for split, urls in by_split.items()}
    return job | options_of(version.manifest)


def job_file(version: Version, warnings: list[str]) -> str:
    """Return a job file that builds the version again, into the same dataset."""
    manifest = version.manifest
    job: dict[str, Any] = {"output": version.root.url} | job_of(version)
    if version.root.options:
        job["output_options"] = version.root.options
    comments = [f"This job built {inert(str(version))}. Run it with: shardmill build --config FILE", *warnings]
    if manifest.lineage is None:
        missing = [what for key, what in _UNRECORDED.items() if key in manifest.recipe]
        comments.append("That version recorded no job, so this one is worked out from its recipe and its files.")
        comments.append("It lacks any read.subset and read.shard_size. The second changes rows only with encode.pack.")
        comments += [f"Fill in {what}." for what in missing]
    elif str(job.get("read", {}).get("transform")).startswith("<function"):
        comments.append("The transform was passed as a Python function. Fill in read.transform as FILE.py:FN.")
    return "".join(f"# {comment}\n" for comment in comments) + yaml.safe_dump(job, sort_keys=False, allow_unicode=True)
