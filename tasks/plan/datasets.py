"""What a job takes over from the shardmill datasets among its sources: their tokenizer, columns and packing."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.format.index import read_checked, read_receipts
from shardmill.format.manifest import Manifest, id_columns
from shardmill.format.paths import inside
from shardmill.options import EITHER_TOKENIZER_OR_NONE, Job, has_loss_mask, is_curated, needs_tokens
from shardmill.sources.listing import Listing
from shardmill.sources.types import TypedColumn, plain_type
from shardmill.storage import Location
from shardmill.tokenizer.resolve import TokenizerSpec

_TOKEN_COLUMNS = (INPUT_IDS, LOSS_MASK, DOC_LENGTHS)


@dataclass
class Inherited:
    job: Job  # with the options that the sources settle
    tokenizer: TokenizerSpec | None = None
    tokenizer_files: dict[str, bytes] = field(default_factory=dict)
    token_columns: tuple[tuple[str, bool], ...] = ()
    columns: dict[str, TypedColumn] = field(default_factory=dict)  # those whose Parquet type doesn't say it all


def inherit(job: Job, listing: Listing, given: TokenizerSpec | None) -> Inherited:
    """`given` is the job's own tokenizer."""
    datasets = [(layout.root, layout.manifest) for layout in listing.datasets if layout.manifest]
    roots = tuple(f"{root.url}/" for root, _ in datasets)
    others = [file.url for file in listing.files if not file.url.startswith(roots)]
    inherited = Inherited(job)
    for root, manifest in datasets if not others else ():
        if any(column.tensor or column.type == "json" for column in manifest.schema):
            inherited.columns |= {n: c for n, c in stored_columns(root, manifest).items() if c.tensor or c.json}
    tokenized = [(root, manifest) for root, manifest in datasets if manifest.tokenizer]
    if not tokenized or (given and _asks_for_text(job, given, tokenized)):
        if not (given or job.encode.no_tokenize):
            if others or needs_tokens(job.encode, is_curated=is_curated(job.curate)):
                raise UsageError(EITHER_TOKENIZER_OR_NONE)
            inherited.job = _with(job, encode={"no_tokenize": True})
        return inherited

    if others := others + [root.url for root, manifest in datasets if not manifest.tokenizer]:
        raise UsageError(
            f"{tokenized[0][0]} is tokenized, and {listed(others, 3)} is not. Build a dataset of that first, and then "
            "name both datasets as sources."
        )
    for root, manifest in tokenized:
        if id_columns(manifest.schema) != [INPUT_IDS] or "pair_column" in manifest.recipe:
            raise UsageError(
                f"{root} has two texts in a row, so it can't be a source. Name the files that it came from."
            )
    options = job.encode
    shapes = options.pair_column or options.target_column or options.stride is not None
    if has_loss_mask(options) or shapes or options.eos != "auto" or options.parse_special_tokens:
        raise UsageError(f"{tokenized[0][0]} is tokenized already. Leave out the options that say how to tokenize.")
    inherited.tokenizer = _common_tokenizer(tokenized, given)
    for file in inherited.tokenizer.info.files:
        inherited.tokenizer_files[file.path.rpartition("/")[2]] = read_checked(tokenized[0][0], file)
    schemas = [[column.name for column in manifest.schema] for _, manifest in tokenized]
    counts = {name: sum(name in schema for schema in schemas) for schema in schemas for name in schema}
    inherited.token_columns = tuple(
        (name, counts[name] == len(schemas))
        for name in _TOKEN_COLUMNS
        if name in counts and not (name == DOC_LENGTHS and job.read.transform)
    )
    packs, kept = {manifest.pack for _, manifest in tokenized}, [n for n in counts if n not in _TOKEN_COLUMNS]
    pack = job.encode.pack or (packs.pop() if len(packs) == 1 and not (job.read.keep or job.read.tensor) else None)
    if pack and kept:
        listing.notes.append(f"Packed rows have no place for the columns {listed(kept)}.")
    if not (pack or job.read.keep) and (partial := [name for name in kept if counts[name] < len(schemas)]):
        shared = [name for name in kept if name not in partial]
        remedy = f"--keep {','.join(shared) or ','} to keep only what all have"
        raise UsageError(f"only some of these datasets have {listed(partial)}. Pass {remedy}, or --pack N.")
    keep = job.read.keep or ([] if pack else kept)
    inherited.job = _with(job, encode={"no_tokenize": False, "pack": pack}, read={"keep": keep})
    return inherited


def stored_columns(root: Location, manifest: Manifest) -> dict[str, TypedColumn]:
    """The columns of a version, with their Arrow types."""
    file = next(file for receipt in read_receipts(root, manifest) for file in receipt.files)
    footer = inside(root, file.path).read_range(file.size - file.footer_size, file.size)
    schema, source = pq.read_schema(pa.BufferReader(footer)), f"version {manifest.version} of {root}"
    return {
        c.name: TypedColumn(c.name, kind if c.tensor else plain_type(kind), c.tensor, c.type == "json", source=source)
        for c, kind in zip(manifest.schema, schema.types, strict=True)
    }


def _asks_for_text(job: Job, given: TokenizerSpec, datasets: list[tuple[Location, Manifest]]) -> bool:
    """Datasets that kept their text can be tokenized again, with another tokenizer."""
    text = job.encode.messages_column or job.encode.prompt_column or job.read.text_column
    differs = any(m.tokenizer and m.tokenizer.vocabulary_hash != given.info.vocabulary_hash for _, m in datasets)
    asked = differs or has_loss_mask(job.encode) or "text_column" in job.read.model_dump(exclude_defaults=True)
    return asked and all(text in [column.name for column in manifest.schema] for _, manifest in datasets)


def _common_tokenizer(datasets: list[tuple[Location, Manifest]], given: TokenizerSpec | None) -> TokenizerSpec:
    infos = [(root.url, manifest.tokenizer) for root, manifest in datasets if manifest.tokenizer]
    for where, info in infos + ([("--tokenizer", given.info)] if given else []):
        if info.vocabulary_hash != infos[0][1].vocabulary_hash:
            raise UsageError(
                f"{infos[0][0]} has the tokenizer {infos[0][1].name}, and {where} has another, {info.name}. Ids can't "
                "be converted: build from the original text, with one tokenizer."
            )
    # Truncation keeps the closing tokens, if all documents have the same.
    ends = {
        ((), ()) if "chat_template" in m.recipe else (tuple(m.recipe["prefix"]), tuple(m.recipe["suffix"]))
        for _, m in datasets
    }
    prefix, suffix = ends.pop() if len(ends) == 1 else ((), ())
    return TokenizerSpec(infos[0][1], False, prefix, suffix, None, None)


def _with(job: Job, **groups: dict[str, Any]) -> Job:
    changed = {
        name: getattr(job, name).model_validate(dict(getattr(job, name)) | values) for name, values in groups.items()
    }
    return job.model_copy(update=changed)
